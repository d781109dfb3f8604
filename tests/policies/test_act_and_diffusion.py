"""ACT and Diffusion on our stages, through `load_policy` and `accelerate`, against LeRobot's own code."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from cpu import needs_kernels
from diffusers import DDIMScheduler
from fakes import TICK_S
from tiny_flow import apart, seeded
from tiny_lerobot import Reference, lerobots_chunk, save_policy
from tiny_types import ENVIRONMENT, STATE, TASK, observe, ours, save_type

from vlachunk import VlachunkError, accelerate, load_policy
from vlachunk.control.clocks import MeasuredCost, PassCost, work_of
from vlachunk.files import bundled
from vlachunk.models.kernels import choice
from vlachunk.policies.act import ActStages
from vlachunk.policies.diffusion.network import DiffusionStages
from vlachunk.policies.stages import StageRunner
from vlachunk.serving.scheduler import load_for_serving

slow = pytest.mark.slow
BLIND = {"inputs": (STATE, ENVIRONMENT)}
TWO_ODD_CAMERAS = {"front": (67, 93, 3), "wrist": (67, 93, 3)}
SETTINGS = [
    ("act", TWO_ODD_CAMERAS, {}),
    (
        "act",
        {"front": (40, 50, 3), "wrist": (71, 33, 3)},
        {"pre_norm": True, "feedforward_activation": "gelu"},
    ),
    ("act", TWO_ODD_CAMERAS, {"n_decoder_layers": 2, "n_encoder_layers": 2, "use_vae": True, "n_heads": 1}),
    ("act", TWO_ODD_CAMERAS, {"vision_backbone": "resnet50", "replace_final_stride_with_dilation": True}),
    ("diffusion", TWO_ODD_CAMERAS, {"use_separate_rgb_encoder_per_camera": False, "use_group_norm": True}),
    (
        "diffusion",
        TWO_ODD_CAMERAS,
        {"crop_shape": (60, 70), "noise_scheduler_type": "DDIM", "n_obs_steps": 1},
    ),
    (
        "diffusion",
        {"top": (67, 93, 3)},
        {"resize_shape": (48, 56), "crop_ratio": 0.9, "vision_backbone": "resnet34"},
    ),
    (
        "diffusion",
        {"top": (40, 40, 3)},
        {"use_film_scale_modulation": False, "prediction_type": "sample", "kernel_size": 3},
    ),
    (
        "diffusion",
        {"top": (40, 40, 3)},
        {"down_dims": (256, 24, 512), "n_groups": 4, "clip_sample": False, "beta_schedule": "linear"},
    ),
    ("diffusion", {"top": (40, 40, 3)}, {"n_action_steps": 16, "down_dims": (32,), "num_train_timesteps": 9}),
]


@pytest.fixture(autouse=True)
def _no_silent_fallback(caplog, request):
    """Plain decoding would pass every comparison."""
    yield
    said = [record.message for record in caplog.get_records("call") if "runs plain" in record.message]
    assert len(said) == ("runs_plain" in request.node.name), said


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    work = tmp_path_factory.mktemp("policies")
    return {kind: save_type(work / kind, kind, **BLIND) for kind in ("act", "diffusion")}


def frames(cameras, seed):
    rng = np.random.default_rng(seed)
    pixels = {name: rng.integers(256, size=shape, dtype=np.uint8) for name, shape in cameras.items()}
    return {"pixels": pixels, "agent_pos": rng.uniform(0, 30, 6).astype(np.float32)}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "cameras", "settings"),
    [
        pytest.param(*case, id=f"{case[0]}-{'-'.join(case[2])}", marks=() if index in (0, 4) else slow)
        for index, case in enumerate(SETTINGS)
    ],
)
def test_every_setting_gives_lerobots_chunk(kind, cameras, settings, tmp_path, device):
    folder = save_policy(tmp_path, kind, cameras, **settings)
    seen = frames(cameras, 0) | {"history": [frames(cameras, 1)]}
    expected = seeded(lerobots_chunk, Reference(folder, device=device), seen)
    for dtype, limit in (("float32", 1e-4 if device == "cpu" else 1e-2), (None, 1e-2)):
        chunk = seeded(load_policy(folder, device=device, dtype=dtype).predict, seen)
        assert chunk.actions.shape == expected.shape and not chunk.lossy
        assert apart(chunk.actions, expected) < limit
    accelerated = Reference(folder, device=device)
    accelerate(accelerated.policy)
    assert apart(seeded(lerobots_chunk, accelerated, seen), chunk.actions) < (
        1e-6 if device == "cpu" else 1e-2
    )


@pytest.mark.parametrize("kind", ["act", "diffusion"])
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-4), ("bfloat16", 0.05)])
@slow
def test_without_our_kernels_the_stages_run_on_torch(kind, dtype, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "_cpu_times_s", dict)
    folder, seen = save_type(tmp_path / kind, kind), observe(0)
    policy = load_policy(folder, device="cpu", dtype=dtype)
    assert policy.session.model.backend_names == dtype
    assert (
        apart(seeded(policy.predict, seen).actions, seeded(lerobots_chunk, Reference(folder), seen)) < limit
    )


@pytest.mark.parametrize(("kind", "passes"), [("act", 1), ("diffusion", 4)])
def test_plain_is_lerobots_own_to_the_bit(kind, passes, folders):
    chunk = seeded(load_policy(folders[kind], "plain", device="cpu").predict, observe(0))
    assert np.array_equal(chunk.actions, seeded(lerobots_chunk, Reference(folders[kind]), observe(0)))
    assert chunk.passes == passes


def test_loading_leaves_a_seeded_chunk_as_lerobot_would_give_it(folders, empty_cache):
    accelerated, reference = Reference(folders["diffusion"]), Reference(folders["diffusion"])
    accelerate(accelerated.policy, dtype="float32")
    for _ in range(2):  # the first call has the check in it
        chunks = [
            (seeded(lerobots_chunk, one, observe(0)), torch.rand(())) for one in (accelerated, reference)
        ]
        assert apart(chunks[0][0], chunks[1][0]) < 1e-4 and chunks[0][1] == chunks[1][1]


def negate_a_weight(policy):
    list(policy.parameters())[-2].data.mul_(-1)


def fewer_steps(policy):
    policy.diffusion.num_inference_steps = 2


def to_ddim(policy):
    policy.diffusion.noise_scheduler = DDIMScheduler.from_config(policy.diffusion.noise_scheduler.config)


def another_epsilon(policy):
    policy.model.decoder.norm.eps = 1.0


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("act", negate_a_weight),
        ("act", another_epsilon),
        *(("diffusion", change) for change in (negate_a_weight, fewer_steps, to_ddim)),
    ],
)
def test_accelerate_follows_its_owners_changes_on_our_stages(kind, change, folders):
    accelerated, reference = Reference(folders[kind]), Reference(folders[kind])
    accelerate(accelerated.policy, dtype="float32")
    before = seeded(lerobots_chunk, accelerated, observe(0))
    untouched = copy.deepcopy(accelerated)
    for one in (accelerated, reference):
        change(one.policy)
    expected = seeded(lerobots_chunk, reference, observe(0))
    assert (
        0
        < apart(seeded(lerobots_chunk, accelerated, observe(0)), expected)
        < 1e-4
        < 1e-3
        < apart(before, expected)
    )
    assert apart(seeded(lerobots_chunk, untouched, observe(0)), before) == 0


def another_activation(policy):
    policy.model.encoder.layers[0].activation = torch.tanh


def another_norm(policy):
    policy.model.decoder.norm = torch.nn.RMSNorm(32)


def another_spacing(policy):
    scheduler = policy.diffusion.noise_scheduler
    policy.diffusion.noise_scheduler = type(scheduler).from_config(
        scheduler.config, timestep_spacing="trailing"
    )


def another_scheduler(policy):
    class Halved(DDIMScheduler):
        def step(self, output, *arguments, **named):
            return super().step(output / 2, *arguments, **named)

    policy.diffusion.noise_scheduler = Halved.from_config(policy.diffusion.noise_scheduler.config)


def another_unet_activation(policy):
    policy.diffusion.unet.final_conv[0].block[2] = torch.nn.SiLU().eval()


def training_mode(policy):
    policy.train()


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        *(("act", change) for change in (another_activation, another_norm)),
        *(
            ("diffusion", change)
            for change in (another_spacing, another_scheduler, another_unet_activation, training_mode)
        ),
    ],
)
def test_what_our_stages_do_not_know_runs_plain(kind, change, folders):
    accelerated, reference = Reference(folders[kind]), Reference(folders[kind])
    accelerate(accelerated.policy)
    for one in (accelerated, reference):
        change(one.policy)
    for _ in range(2):
        assert apart(*(seeded(lerobots_chunk, one, observe(0)) for one in (accelerated, reference))) == 0


def test_a_batch_and_given_noise_give_lerobots_chunks(folders):
    accelerated, reference = Reference(folders["diffusion"]), Reference(folders["diffusion"])
    accelerate(accelerated.policy, dtype="float32")
    batch = {STATE: torch.rand(5, 3, 3), ENVIRONMENT: torch.rand(5, 3, 4)}
    for sampling in ({}, {"noise": torch.randn(5, 8, 3)}):
        chunks = (
            seeded(one.policy.predict_action_chunk, batch, **sampling) for one in (accelerated, reference)
        )
        assert 0 < apart(*chunks) < 1e-4


@pytest.fixture(scope="module")
def pusht():
    """First observations of PushT, with the chunks that LeRobot makes in 100 DDPM steps."""
    with gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="environment_state_agent_pos") as env:
        starts = [env.reset(seed=seed)[0] for seed in range(2000, 2004)]
    seen = [
        {"pixels": {}} | {key: value.astype(np.float32) for key, value in start.items()} for start in starts
    ]
    reference = Reference(bundled("policies", "pusht"))
    return [(observation, seeded(lerobots_chunk, reference, observation)) for observation in seen]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "limit"), [(None, 1e-3), ("float32", 1e-4)])
def test_a_trained_policy_needs_a_third_of_its_passes_for_lerobots_chunk(dtype, limit, pusht):
    policy = load_policy("pusht", device="cpu", dtype=dtype, depth=8)
    chunks = [seeded(policy.predict, observation) for observation, _ in pusht]
    assert np.mean([chunk.passes for chunk in chunks]) <= 33
    for chunk, (_, expected) in zip(chunks, pusht, strict=True):
        assert np.abs(chunk.actions - expected).max() < limit * 256  # pixels, in an action of size 1
        assert max(work.size for work in work_of(chunk)) == 8 * 12 and not chunk.lossy


def test_the_window_follows_the_cost_of_a_pass_and_a_seed_repeats(pusht):
    policy, (observation, _) = load_policy("pusht", device="cpu"), pusht[0]
    instant = PassCost(0), MeasuredCost((1,), (3.0,), 1.0, 1.0, scale=0)
    for pass_cost in (lambda rows: 0.1 + rows, *(cost.relative for cost in instant)):
        policy.assume_cost(pass_cost)
        assert policy.predict(observation).passes == 100
    policy.assume_cost(PassCost(5).relative)
    first, second = (seeded(policy.predict, observation) for _ in range(2))
    assert first.passes < 33 and np.array_equal(first.actions, second.actions)
    assert load_policy("pusht", device="cpu", depth=0).predict(observation).passes == 100
    with pytest.raises(VlachunkError, match="depth must be"):
        load_policy("pusht", depth=-1)


@pytest.mark.parametrize("kind", ["act", "diffusion"])
@slow
def test_each_stage_is_a_graph_that_replays_on_new_inputs(kind, tmp_path, captures, monkeypatch):
    monkeypatch.setattr(choice, "_cpu_times_s", dict)  # as on a GPU, torch runs every operation
    model = load_policy(save_type(tmp_path / kind, kind), device="cpu", dtype="float32").session.model
    eager = model.target.stages
    graphed = {"act": ActStages, "diffusion": DiffusionStages}[kind](
        eager.network, StageRunner(torch.device("cpu"), True)
    )
    for seed, window in enumerate((4, 3, 4)):
        batch = model.batch(observe(seed), TASK)
        outputs = [stages.encode(batch) for stages in (eager, graphed)]
        if kind == "diffusion":
            x, t = torch.randn(window, 8, 3), torch.arange(window) + seed
            outputs = [
                stages.denoise(context, x, t)
                for stages, context in zip((eager, graphed), outputs, strict=True)
            ]
        assert apart(*outputs) < 1e-5
    assert len(captures) == (1 if kind == "act" else 2)


@needs_kernels
def test_servers_with_other_kernels_are_not_replicas(folders, monkeypatch):
    def identity(decoding="exact"):
        return load_for_serving(load_policy(folders["act"], decoding, device="cpu"), None).info.identity

    identities = [identity(), identity(), identity("plain")]
    monkeypatch.setattr(choice, "_cpu_times_s", dict)
    assert len({*identities, identity()}) == 3


def test_a_blend_leads_from_the_committed_actions_to_the_policys_own(tmp_path):
    folder = save_type(tmp_path / "act", "act", **BLIND, chunk_size=12, n_action_steps=12)
    own = load_policy(folder, device="cpu").predict(observe(0))
    policy = load_policy(folder, device="cpu", blend_ticks=3)
    chunk = policy.predict(observe(0), committed=own.actions[:2] + 1)
    np.testing.assert_allclose(
        chunk.actions[:, 0] - own.actions[:, 0], [1, 1, 0.854, 0.5, 0.146, *[0] * 7], atol=1e-3
    )
    assert np.array_equal(chunk.actions[5:], own.actions[5:])
    assert np.array_equal(policy.predict(observe(0)).actions, own.actions)
    assert np.array_equal(policy.predict(observe(0), committed=own.actions[:6] + 1).actions, own.actions)
    assert (chunk.lossy, own.lossy) == (True, False) and "blended over 3 ticks (lossy)" in policy.description


def test_a_blend_shrinks_the_jumps_between_chunks_on_a_robot(tmp_path):
    folder = save_type(tmp_path / "act", "act", **BLIND, chunk_size=12, n_action_steps=12)
    jumps = []
    for ticks in (None, 4):
        run = ours(
            load_policy(folder, device="cpu", blend_ticks=ticks),
            list(map(observe, range(60))),
            mode="async",
            latency_s=2.5 * TICK_S,
        )
        jumps.append(np.abs(np.diff([tick.proposed for tick in run[20:]], axis=0)).max())
    assert jumps[1] < 0.6 * jumps[0]


@pytest.mark.parametrize(
    ("source", "settings", "cause"),
    [
        ("conveyor", {"blend_ticks": 2}, "not for flow or token"),
        ("smolvla-mini", {"blend_ticks": 2}, "not for flow or token"),
        ("pusht", {"blend_ticks": 0}, "whole number from 1"),
        ("pusht", {"blend_ticks": 2, "decoding": "relaxed"}, "cannot go with relaxed"),
    ],
)
def test_a_blend_that_cannot_apply_is_refused(source, settings, cause):
    with pytest.raises(VlachunkError, match=cause):
        load_policy(source, **settings)
