"""The flow engine through `load_policy`, against LeRobot's own code."""

import dataclasses
from copy import deepcopy

import numpy as np
import pytest
import torch
from cpu import needs_kernels
from lerobot.configs import NormalizationMode, RTCAttentionSchedule
from lerobot.policies import RTCConfig
from lerobot.policies.smolvla import smolvlm_with_expert
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from tiny_flow import CAMERAS, KINDS, ROWS, TASK, apart, observe, save_flow, seeded
from tiny_lerobot import Reference

from vlachunk import VlachunkError, load_policy
from vlachunk.control.clocks import work_of
from vlachunk.models.devices import float32_convolutions
from vlachunk.models.kernels.backend import Rotation
from vlachunk.policies.flow.network import Heads
from vlachunk.policies.lerobot import checking, loading
from vlachunk.policies.lerobot import weights as widening
from vlachunk.policies.lerobot.smolvla import SmolVla

_THREE_SLOTS = {"slots": {"unused": (8, 8, 3)} | CAMERAS}
_SHARED = [
    {},
    _THREE_SLOTS,
    {"empty_cameras": 1},
    {"chunk_size": 7, "n_action_steps": 7, "max_state_dim": 9, "max_action_dim": 6},
    {"min_period": 0.05, "max_period": 2.0, "tokenizer_max_length": 5},
    {"normalization_mapping": dict.fromkeys(("VISUAL", "STATE", "ACTION"), NormalizationMode.MEAN_STD)},
    {"n_action_steps": 5, "rtc_config": RTCConfig(enabled=False)},
]
_PI = [
    {"num_inference_steps": 1, "image_resolution": (42, 42)},
    {"paligemma_variant": "gemma_300m", "action_expert_variant": "gemma_2b"},
    {"use_relative_actions": True, "gradient_checkpointing": True},
]
_SMOLVLA = [
    {"attention_mode": "self_attn"},
    {"self_attn_every_n_layers": -1},
    {"self_attn_every_n_layers": 3, "num_vlm_layers": -1},
    {"num_expert_layers": 2, "self_attn_every_n_layers": -1},
    {"num_expert_layers": 2, "self_attn_every_n_layers": 4},
    {"expert_width_multiplier": 0.5, "num_steps": 1},
    {"add_image_special_tokens": True},
    {"add_image_special_tokens": True, "empty_cameras": 2, **_THREE_SLOTS},
    {"n_obs_steps": 2, "n_action_steps": 5},
    {"prefix_length": 90, "pad_language_to": "max_length"},
    {"resize_imgs_with_padding": (64, 64)},
    {"resize_imgs_with_padding": (256, 64)},
    {"adapt_to_pi_aloha": True, "joints": 14},
]
_SETTINGS = {"smolvla": _SHARED + _SMOLVLA, "pi0": _SHARED + _PI, "pi05": _SHARED + _PI}


@pytest.fixture(autouse=True)
def _no_silent_fallback(flows, caplog, request):
    """Plain decoding would pass every comparison."""
    with float32_convolutions():
        yield
    said = [record.message for record in caplog.get_records("call") if record.name == "vlachunk"]
    assert len(said) == ("runs_plain" in request.node.name), said


def in_float32(folder, device="cpu", **settings):
    reference = Reference(folder, dtype=torch.float32, device=device, **settings)
    return load_policy(folder, device=device, dtype="float32"), reference


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param(
            kind,
            settings,
            id=f"{kind}-{'-'.join(settings)}",
            marks=() if settings in _SHARED[:3] else pytest.mark.slow,
        )
        for kind in KINDS
        for settings in _SETTINGS[kind]
    ],
)
def test_every_setting_gives_lerobots_chunk(kind, settings, tmp_path, device):
    policy, reference = in_float32(save_flow(tmp_path / kind, kind, **settings), device)
    seen = observe(joints=settings.get("joints", 6))
    expected = seeded(reference.chunk, seen, TASK)[: settings.get("n_action_steps")]
    assert apart(seeded(policy.predict, seen, TASK).actions, expected) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_the_tiny_weights_would_show_a_wrong_position_or_mask(kind, flows, monkeypatch):
    policy, at, bias = load_policy(flows[kind], device="cpu", dtype="float32"), Rotation.at, Heads.bias
    right = seeded(policy.predict, observe(), TASK).actions

    def one_key_hidden(heads, visible, dtype):
        return bias(heads, visible & (torch.arange(visible.shape[-1]) != 3), dtype)

    def rows_one_place_late(positions, frequencies):
        return at(positions + (positions.shape[1] == ROWS), frequencies)

    for fault in ((Heads, "bias", one_key_hidden), (Rotation, "at", rows_one_place_late)):
        with monkeypatch.context() as patch:
            patch.setattr(*fault)
            assert apart(seeded(policy.predict, observe(), TASK).actions, right) > 1e-3


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {"rtc_config": RTCConfig()}) for kind in KINDS),
        *(
            pytest.param(
                "smolvla", {"rtc_config": RTCConfig(True, "guided", schedule, 4.0, 7)}, marks=pytest.mark.slow
            )
            for schedule in RTCAttentionSchedule
        ),
        ("pi05", {"rtc_config": RTCConfig(mode="trained"), "rtc_training_max_delay": 4}),
    ],
)
def test_committed_actions_become_rtcs_prefix(kind, settings, tmp_path, device):
    policy, reference = in_float32(save_flow(tmp_path / kind, kind, **settings), device)
    first = seeded(policy.predict, observe(), TASK).actions
    raw = seeded(reference.policy.predict_action_chunk, reference.batch(observe(), TASK))
    rest = raw[0, 4 : 4 + settings["rtc_config"].execution_horizon]
    expected = seeded(reference.chunk, observe(1), TASK, inference_delay=3, prev_chunk_left_over=rest)
    *_, guided = seeded(list, policy.stream(observe(1), TASK, first[4:7]))
    assert apart(guided.actions, expected) < 1e-4
    assert apart(seeded(policy.predict, observe(1), TASK).actions, expected) > 0.05


@pytest.mark.sweep
@pytest.mark.parametrize("decoding", ["exact", "plain"])
@pytest.mark.parametrize(
    ("kind", "settings"), [("smolvla", {}), ("pi0", {"use_relative_actions": True}), ("pi05", {})]
)
def test_each_request_of_a_batch_has_its_own_context(kind, settings, decoding, tmp_path, device):
    folder, tasks = save_flow(tmp_path / kind, kind, **settings), [TASK, "Go", "Stack the two cups."]
    policy = load_policy(folder, decoding, device=device, dtype="float32")
    reference, seen = Reference(folder, dtype=torch.float32, device=device), list(map(observe, range(3)))
    noise = seeded(reference.policy.model.sample_noise, (3, ROWS, 32), device)
    for chunk, *request, own in zip(
        seeded(policy.predict_batch, seen, tasks), seen, tasks, noise, strict=True
    ):
        assert apart(chunk.actions, reference.chunk(*request, noise=own[None])) < 1e-4


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [pytest.param(None, marks=pytest.mark.slow), "bfloat16"])
def test_bfloat16_is_within_twice_lerobots_own_distance_from_float32(kind, dtype, tmp_path, device):
    folder = save_flow(tmp_path / kind, kind, dtype=torch.bfloat16)
    ours, theirs = (
        load_policy(folder, decoding, device=device, dtype=dtype) for decoding in ("exact", "plain")
    )
    reference, distances = Reference(folder, dtype=torch.float32, device=device), []
    for seen in map(observe, range(4)):
        expected = seeded(reference.chunk, seen, TASK)
        distances.append(
            [apart(seeded(side.predict, seen, TASK).actions, expected) for side in (ours, theirs)]
        )
    assert np.max(distances, 0)[0] <= 2 * np.max(distances, 0)[1] < 0.2


@pytest.mark.parametrize("kind", KINDS)
def test_plain_is_lerobots_own_to_the_bit(kind, flows):
    actions = seeded(load_policy(flows[kind], "plain", device="cpu").predict, observe(), TASK).actions
    assert apart(actions, seeded(Reference(flows[kind]).chunk, observe(), TASK)) == 0


def test_smolvla_streams_its_first_rows_and_they_do_not_change(flows):
    policy = load_policy(flows["smolvla"], device="cpu", dtype="float32")
    first, whole = seeded(list, policy.stream(observe(), TASK))
    assert [(len(chunk.actions), chunk.complete) for chunk in (first, whole)] == [(8, False), (ROWS, True)]
    assert np.array_equal(first.actions, whole.actions[:8])
    assert apart(whole.actions, seeded(policy.predict, observe(), TASK).actions) < 1e-5
    passes = [("pass", 8)] * 3 + [("pass", ROWS - 8)] * 3
    assert [dataclasses.astuple(work) for work in work_of(whole)] == [
        ("encode", 2),
        ("prefill", 2 * 4 + len(TASK) + 1),  # a token for each letter, and a newline
        *passes,
    ]
    assert len(next(policy.stream(observe(), TASK, whole.actions[2:5])).actions) == 3 + 8


def test_exact_lists_less_work_than_plain_for_an_empty_slot_and_padding(tmp_path):
    folder = save_flow(tmp_path / "pi0", "pi0", **_THREE_SLOTS)
    plain, exact = (
        load_policy(folder, decoding, device="cpu").predict(observe(), "Go")
        for decoding in ("plain", "exact")
    )
    assert [work.size for work in work_of(plain)] == [3, 3 * 4 + 100, ROWS, ROWS, ROWS]
    assert [work.size for work in work_of(exact)] == [2, 2 * 4 + len("Go\n"), ROWS, ROWS, ROWS]


def test_a_chunk_that_was_never_finished_is_still_continued(flows):
    policy = load_policy(flows["smolvla"], device="cpu", dtype="float32")
    committed = next(policy.stream(observe(), TASK)).actions[1:4]
    guided = seeded(policy.predict, observe(1), TASK, committed).actions
    assert apart(guided, seeded(policy.predict, observe(1), TASK).actions) > 0.05


def test_nothing_streams_where_rows_see_later_ones_or_cost_nothing(flows):
    assert len(list(load_policy(flows["pi0"], device="cpu").stream(observe(), TASK))) == 1
    policy = load_policy(flows["smolvla"], device="cpu")
    policy.assume_cost(lambda rows: 1 + rows / 200)
    assert len(list(policy.stream(observe(), TASK))) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_int16_is_closer_to_float32_than_lerobots_bfloat16_is(kind, tmp_path):
    folder = save_flow(tmp_path / kind, kind, dtype=torch.bfloat16)
    ours, theirs = (load_policy(folder, decoding, device="cpu") for decoding in ("exact", "plain"))
    if "int16" not in ours.session.model.backend_names:
        pytest.skip("this machine runs other kernels")
    reference = Reference(folder, dtype=torch.float32)
    for seen in map(observe, range(4)):
        expected = seeded(reference.chunk, seen, TASK)
        *_, streamed = seeded(list, ours.stream(seen, TASK))
        assert 3 * apart(streamed.actions, expected) < apart(
            seeded(theirs.predict, seen, TASK).actions, expected
        )


@pytest.mark.parametrize(
    ("dtype", "precision", "limit"), [(None, "int16", 1e-3), ("float32", "float32", 1e-5)]
)
@needs_kernels
def test_a_float32_checkpoint_runs_in_int16_unless_float32_is_asked_for(dtype, precision, limit, flows):
    policy, reference = load_policy(flows["pi0"], device="cpu", dtype=dtype), Reference(flows["pi0"])
    assert policy.session.model.backend_names.startswith(precision)
    expected = seeded(reference.chunk, observe(), TASK)
    assert apart(seeded(policy.predict, observe(), TASK).actions, expected) < limit


@pytest.mark.slow
def test_a_checkpoint_is_checked_once_until_it_or_the_cache_changes(tmp_path, empty_cache, monkeypatch):
    folder, checks, compared = save_flow(tmp_path / "pi0", "pi0"), [], checking._compared
    monkeypatch.setattr(checking, "_compared", lambda *args: checks.append(1) or compared(*args))

    def checks_so_far():
        load_policy(folder, device="cpu")
        return len(checks)

    assert [checks_so_far(), checks_so_far()] == [1, 1]
    for path in empty_cache.iterdir():
        path.write_bytes(path.read_bytes()[1:])
    assert [checks_so_far(), checks_so_far()] == [2, 2]
    with (folder / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(bytes(4))
    assert checks_so_far() == 3
    save_flow(folder, "pi0", min_period=0.05)
    assert checks_so_far() == 4


def test_a_mismatch_runs_plain(flows, monkeypatch, caplog):
    in_float32(flows["smolvla"])  # a verdict for other code must not count
    monkeypatch.setattr(smolvlm_with_expert.apply_rope, "__defaults__", (100,))
    policy, reference = in_float32(flows["smolvla"])
    assert (
        apart(seeded(policy.predict, observe(), TASK).actions, seeded(reference.chunk, observe(), TASK)) == 0
    )
    assert "differs from LeRobot's" in caplog.text


def test_a_setting_that_the_engine_does_not_know_runs_plain(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(SmolVla, "settings", tuple(set(SmolVla.settings) - {"prefix_length"}))
    policy = load_policy(save_flow(tmp_path / "new", "smolvla", prefix_length=70), device="cpu")
    assert policy.predict(observe(), TASK).actions.shape == (ROWS, 6)
    assert "does not know the setting prefix_length=70" in caplog.text


@pytest.mark.sweep
@pytest.mark.parametrize("setting", ["use_visual_memory", "use_proprioceptive_memory"])
def test_pi05s_memory_runs_plain_on_the_moments_that_lerobot_would_keep(setting, tmp_path, caplog):
    memory = {setting: True, "memory_frames": 3, "memory_stride": 2, "memory_temporal_attention_every": 2}
    policy, reference = in_float32(save_flow(tmp_path / "memory", "pi05", **memory))
    expected = [seeded(reference.chunk, observe(tick), TASK) for tick in range(4)]
    assert apart(seeded(policy.predict, observe(0), TASK).actions, expected[0]) == 0
    assert (
        apart(seeded(policy.predict, observe(3) | {"history": [observe(1)]}, TASK).actions, expected[3]) == 0
    )
    assert (policy.spec.history, policy.spec.history_stride) == (3, 2)
    assert f"does not know the setting {setting}=True" in caplog.text


def test_the_engine_keeps_the_only_copy_of_the_weights(flows):
    model = load_policy(flows["smolvla"], device="cpu").session.model
    assert isinstance(model.config, SmolVLAConfig)
    assert sum(weight.numel() for weight in model.policy.parameters()) == 0


def test_only_large_new_matrices_go_undrawn():
    with loading.WithoutRandomWeights():
        large, small = torch.nn.Linear(1024, 512), torch.nn.Linear(32, 2048)
    assert large.weight.isnan().all()
    assert small.weight.std() > 0 and large.bias.std() > 0


def test_widening_reuses_one_buffer_for_layers_of_one_shape():
    layers, seen = torch.nn.Sequential(*(torch.nn.Linear(4, 4, False) for _ in range(3))).bfloat16(), []
    expected = deepcopy(layers).float()(torch.eye(4))
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: seen.append(module.weight.data))
    with torch.no_grad(), widening.in_float32(layers):
        assert torch.equal(layers(torch.eye(4)), expected)
    assert (len({tensor.data_ptr() for tensor in seen}), layers[0].weight.dtype) == (1, torch.bfloat16)


def test_sessions_share_a_model_but_not_their_last_chunk(flows):
    one = load_policy(flows["pi0"], device="cpu").session
    other, committed = one.model.session(), one.predict(observe(), TASK).actions[2:5]
    fresh = seeded(other.predict, observe(1), TASK).actions
    assert apart(seeded(other.predict, observe(1), TASK, committed).actions, fresh) == 0
    assert apart(seeded(one.predict, observe(1), TASK, committed).actions, fresh) > 0.05


@pytest.mark.parametrize(
    ("asked", "cause"), [({"decoding": "relaxed"}, "no draft"), ({"dtype": "float64"}, "bfloat16")]
)
def test_what_a_flow_policy_cannot_do_is_refused(flows, asked, cause):
    with pytest.raises(VlachunkError, match=cause):
        load_policy(flows["smolvla"], **asked)


def test_pi0s_own_code_is_charged_for_every_camera_slot(tmp_path):
    folder = save_flow(tmp_path / "pi0", "pi0", **_THREE_SLOTS)
    works = [
        work_of(load_policy(folder, decoding, device="cpu").predict(observe(), TASK))
        for decoding in ("plain", "exact")
    ]
    assert [work[0].size for work in works] == [3, 2]
