"""`accelerate`, inside a script that uses LeRobot's own objects."""

import copy
import inspect
from functools import wraps

import pytest
import torch
from lerobot.policies import RTCConfig
from lerobot.policies.smolvla import smolvlm_with_expert
from peft import LoraConfig, get_peft_model
from tiny_flow import KINDS, TASK, apart, observe, randomise, save_flow, seeded
from tiny_lerobot import Reference

from vlachunk import VlachunkError, accelerate, load_policy
from vlachunk.models.devices import float32_convolutions
from vlachunk.policies.flow.engine import FlowEngine
from vlachunk.policies.lerobot.changes import _checksums


@pytest.fixture
def samples(monkeypatch, empty_cache):
    """Grows by one each time that the engine runs, its check included."""
    calls, sample = [], FlowEngine.sample
    monkeypatch.setattr(FlowEngine, "sample", lambda *args: calls.append(1) or sample(*args))
    with float32_convolutions():
        yield calls


def pair(folder, **settings):
    ours, theirs = (Reference(folder, dtype=torch.float32, **settings) for _ in range(2))
    assert accelerate(ours.policy, dtype="float32") is ours.policy
    return ours, theirs


def chunks_apart(ours, theirs, **sampling):
    return apart(*(seeded(side.chunk, observe(), TASK, **sampling) for side in (ours, theirs)))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_its_methods_keep_their_signatures_and_their_actions(kind, flows, samples, device):
    ours, theirs = pair(flows[kind], device=device)
    for name in ("select_action", "predict_action_chunk"):
        assert inspect.signature(getattr(ours.policy, name)) == inspect.signature(
            getattr(theirs.policy, name)
        )
    assert apart(*(seeded(side.actions, observe(), TASK, 25) for side in (ours, theirs))) < 1e-4
    assert chunks_apart(ours, theirs, noise=torch.ones(1, 20, 32)) < 1e-4
    assert len(samples) == 1 + 3


@pytest.mark.parametrize("kind", KINDS)
def test_rtcs_arguments_still_work(kind, flows, samples, device):
    prefix = {
        "inference_delay": 2,
        "prev_chunk_left_over": torch.ones(12, 6, device=device),
        "execution_horizon": 7,
    }
    assert chunks_apart(*pair(flows[kind], rtc_config=RTCConfig(), device=device), **prefix) < 1e-4
    assert len(samples) == 2


def test_a_camera_that_one_request_of_a_batch_lacks_is_masked_for_it_alone(flows, samples):
    ours, theirs = pair(flows["smolvla"])
    one, other = (ours.batch(observe(seed), TASK) for seed in range(2))
    batch = {key: torch.cat([tensor, other[key]]) for key, tensor in one.items() if torch.is_tensor(tensor)}
    batch["observation.images.front_padding_mask"] = torch.tensor([False, True])
    assert apart(*(seeded(side.policy.predict_action_chunk, batch) for side in (ours, theirs))) < 1e-4
    assert len(samples) == 2


def test_the_policy_is_left_whole_and_its_later_changes_count(flows, samples, tmp_path):
    ours, before = Reference(flows["smolvla"]), Reference(flows["smolvla"]).policy.state_dict()
    accelerate(ours.policy, dtype="float32")
    ours.chunk(observe(), TASK)
    ours.policy.save_pretrained(tmp_path)
    after = type(ours.policy).from_pretrained(tmp_path).state_dict()
    assert all(
        torch.equal(tensor, after[key]) and tensor.dtype == after[key].dtype for key, tensor in before.items()
    )

    theirs, earlier = Reference(flows["smolvla"], dtype=torch.float32), copy.deepcopy(ours)
    assert chunks_apart(ours, theirs) < 1e-4
    for side in (ours, theirs):
        with torch.no_grad():
            side.policy.model.action_time_mlp_in.weight.mul_(-2)
    assert chunks_apart(ours, theirs) < 1e-4 < 0.05 < chunks_apart(earlier, theirs)


def through_data(policy):
    policy.model.action_time_mlp_in.weight.data.mul_(-1)


def through_numpy(policy):
    weight = policy.model.vlm_with_expert.lm_expert.layers[0].mlp.down_proj.weight.detach().numpy()
    weight[:] = weight[::-1].copy()


def in_inference_mode(policy):
    with torch.inference_mode():
        policy.model.vlm_with_expert.lm_expert.layers[1].self_attn.q_proj.weight.data.mul_(3)


def by_a_fused_optimizer(policy):
    weights = list(policy.model.vlm_with_expert.lm_expert.parameters())
    for weight in weights:
        weight.grad = weight.detach().sign()
    torch.optim.AdamW(weights, lr=0.05, fused=True).step()


def other_embeddings(policy):
    embeddings = policy.model.vlm_with_expert.get_vlm_model().text_model.embed_tokens
    embeddings.weight.data = -embeddings.weight.data


def another_epsilon(policy):
    policy.model.vlm_with_expert.lm_expert.norm.variance_epsilon = 10.0


def a_pre_hook(policy):
    policy.model.action_in_proj.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])


def a_hook_that_ignores_its_arguments(policy):
    bias = policy.model.action_out_proj.bias
    policy.model.action_in_proj.register_forward_hook(lambda *_: bias.data.add_(0.1) is None or None)


def a_replaced_method(policy):
    embed = policy.model.vlm_with_expert.embed_image
    policy.model.vlm_with_expert.embed_image = wraps(embed)(lambda image: embed(-image))


def a_subclass(policy):
    class Inverted(type(policy)):
        def prepare_images(self, batch):
            images, masks = super().prepare_images(batch)
            return [-image for image in images], masks

    policy.__class__ = Inverted


def another_layer(policy):
    policy.model.action_out_proj = torch.nn.Sequential(policy.model.action_out_proj, torch.nn.Tanh())


class Quantised(torch.Tensor):
    pass


def another_kind_of_tensor(policy):
    layer = policy.model.action_out_proj
    layer.weight = torch.nn.Parameter(layer.weight.detach().mul(4).round().div(4).as_subclass(Quantised))


ON_THE_ENGINE = [
    through_data,
    through_numpy,
    in_inference_mode,
    by_a_fused_optimizer,
    other_embeddings,
    another_epsilon,
    lambda policy: setattr(policy.config, "num_steps", 1),
    lambda policy: setattr(policy.config, "min_period", 0.5),
    lambda policy: setattr(policy.config, "resize_imgs_with_padding", (64, 64)),
]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "change",
    [
        *ON_THE_ENGINE,
        a_pre_hook,
        a_hook_that_ignores_its_arguments,
        a_replaced_method,
        a_subclass,
        another_layer,
        another_kind_of_tensor,
    ],
)
def test_after_any_change_the_next_chunk_is_lerobots(change, flows, samples, caplog):
    ours, theirs = pair(flows["smolvla"])
    before = seeded(ours.chunk, observe(), TASK)
    for side in (ours, theirs):
        change(side.policy)
    assert chunks_apart(ours, theirs) < 1e-4
    assert min(apart(seeded(side.chunk, observe(), TASK), before) for side in (ours, theirs)) > 1e-3
    samples.clear()
    assert apart(*(seeded(side.actions, observe(), TASK, 2) for side in (ours, theirs))) < 1e-4
    is_fast = change in ON_THE_ENGINE
    assert (len(samples), caplog.text.count("runs plain")) == (is_fast, not is_fast)


@pytest.mark.sweep
@pytest.mark.parametrize("change", [lambda policy: None, through_data, another_epsilon, a_pre_hook])
def test_a_chunk_that_overlaps_the_scan_as_on_a_gpu_is_used_only_if_nothing_changed(
    change, flows, samples, monkeypatch
):
    monkeypatch.setattr("vlachunk.policies.lerobot.accelerate._Staged._overlaps_its_scan", True)
    ours, theirs = pair(flows["smolvla"])
    ours.chunk(observe(), TASK)
    for reference in (ours, theirs):
        change(reference.policy)
    assert chunks_apart(ours, theirs) < 1e-4  # from the same seed, so the early chunk's noise was put back
    samples.clear()
    assert chunks_apart(ours, theirs) < 1e-4 and len(samples) == 1


def test_patching_lerobot_between_two_chunks_counts_too(flows, monkeypatch):
    ours, theirs = pair(flows["smolvla"])
    ours.chunk(observe(), TASK)
    monkeypatch.setattr(smolvlm_with_expert.apply_rope, "__defaults__", (100,))
    assert chunks_apart(ours, theirs) == 0


def test_a_hook_that_watches_is_called_until_it_is_removed(flows, samples):
    ours, seen = Reference(flows["pi0"]), []
    hook = ours.policy.model.action_out_proj.register_forward_hook(lambda *values: seen.append(values[-1]))
    accelerate(ours.policy)
    ours.chunk(observe(), TASK)
    assert (len(seen), len(samples)) == (3, 0)
    hook.remove()
    ours.chunk(observe(), TASK)
    assert (len(seen), len(samples)) == (3, 2)


def test_a_wrapper_of_its_owners_is_kept(flows, samples, caplog):
    ours = Reference(flows["pi0"])
    ours.policy.predict_action_chunk = wrapper = lambda batch: torch.zeros(1, 20, 6)
    assert accelerate(ours.policy).predict_action_chunk is wrapper
    assert "Call accelerate before you replace it" in caplog.text


@pytest.mark.sweep
@pytest.mark.parametrize("form", [lambda frames: frames.permute(0, 2, 3, 1), lambda frames: frames[:, None]])
@pytest.mark.parametrize("kind", KINDS)
def test_frames_in_another_form_give_lerobots_chunk_or_its_error(kind, form, flows):
    def outcome(reference):
        batch = reference.batch(observe(), TASK)
        batch |= {key: form(value) for key, value in batch.items() if "images" in key}
        try:
            return seeded(reference.policy.predict_action_chunk, batch)
        except (RuntimeError, ValueError) as error:
            return torch.tensor(hash(str(error)) % 1000 + 1.0)

    assert apart(*map(outcome, pair(flows[kind]))) < 1e-4


def test_tf32_widens_the_check(flows, samples, monkeypatch):
    """As it rounds on a GPU, where LeRobot's commands turn it on."""
    ours, sample = pair(flows["pi0"])[0], FlowEngine.sample
    monkeypatch.setattr(FlowEngine, "sample", lambda *args: (1.004 * rows for rows in sample(*args)))
    counts = []
    try:
        for precision in ("ieee", "tf32"):
            torch.backends.cuda.matmul.fp32_precision = precision
            ours.chunk(observe(), TASK)
            counts.append(len(samples))
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    assert counts == [1, 1 + 2]


def test_it_gives_load_policys_chunk_to_the_bit(flows):
    ours = Reference(flows["smolvla"])
    accelerate(ours.policy)
    expected = seeded(load_policy(flows["smolvla"], device="cpu").predict, observe(), TASK).actions
    assert apart(seeded(ours.chunk, observe(), TASK), expected) == 0


def test_a_devices_checksums_notice_a_sign_or_a_swap():
    values = torch.randn(300, 64).bfloat16()
    changed = -values, values.flip(0), values.flip(1), values.roll(1, 0)
    assert not any(torch.equal(_checksums(tensor), _checksums(values)) for tensor in changed)


def test_an_adapter_that_is_added_later_counts_until_it_is_switched_off(flows, samples):
    ours, theirs = pair(flows["pi05"])
    base, wrappers = seeded(ours.chunk, observe(), TASK), []
    for side in (ours, theirs):
        wrappers.append(
            seeded(get_peft_model, side.policy, LoraConfig(**side.policy._get_default_peft_targets()))
        )
        seeded(randomise, (weight for weight in side.policy.parameters() if weight.requires_grad))
    assert accelerate(wrappers[0], dtype="float32") is wrappers[0]
    assert chunks_apart(ours, theirs) < 1e-4 < 0.05 < apart(seeded(ours.chunk, observe(), TASK), base)
    with wrappers[0].disable_adapter():
        assert apart(seeded(ours.chunk, observe(), TASK), base) < 1e-4
    assert len(samples) == 3 + 4


@pytest.mark.parametrize("setting", ["use_visual_memory", "use_proprioceptive_memory"])
def test_pi05s_memory_runs_plain_with_one_line(setting, flows, tmp_path, samples, caplog):
    memory = {setting: True, "memory_frames": 2, "memory_temporal_attention_every": 2}
    ours, theirs = pair(save_flow(tmp_path / "memory", "pi05", **memory))
    assert [chunks_apart(ours, theirs) for _ in range(2)] == [0, 0]
    assert (len(samples), caplog.text.count(f"does not know the setting {setting}=True")) == (0, 1)


def test_a_mismatch_runs_plain_with_one_line(flows, monkeypatch, caplog):
    monkeypatch.setattr(smolvlm_with_expert.apply_rope, "__defaults__", (100,))
    ours, theirs = pair(flows["smolvla"])
    assert [chunks_apart(ours, theirs) for _ in range(2)] == [0, 0]
    assert caplog.text.count("differs from LeRobot's") == 1


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(VlachunkError, match="load_policy"):
        accelerate(tmp_path)
