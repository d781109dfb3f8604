"""`accelerate`, inside a script that uses LeRobot's own objects."""

import copy
import inspect

import pytest
import torch
from lerobot.policies import RTCConfig
from lerobot.policies.smolvla import smolvlm_with_expert
from peft import LoraConfig, get_peft_model
from tiny_flow import CAMERAS, KINDS, TASK, apart, observe, randomise, save_flow, seeded
from tiny_lerobot import Reference, save_policy

from vlachunk import VlachunkError, accelerate
from vlachunk.models.devices import float32_convolutions
from vlachunk.policies.flow.engine import FlowEngine


@pytest.fixture
def samples(monkeypatch):
    """Grows by one each time that the engine runs, its check included."""
    calls, sample = [], FlowEngine.sample
    monkeypatch.setattr(FlowEngine, "sample", lambda *each: calls.append(1) or sample(*each))
    with float32_convolutions():
        yield calls


def pair(folder, **settings):
    ours, theirs = (Reference(folder, dtype=torch.float32, **settings) for _ in range(2))
    assert accelerate(ours.policy) is ours.policy
    return ours, theirs


def chunks_apart(ours, theirs, **sampling):
    return apart(*(seeded(each.chunk, observe(), TASK, **sampling) for each in (ours, theirs)))


@pytest.mark.parametrize("kind", KINDS)
def test_its_methods_keep_their_signatures_and_their_actions(kind, flows, samples, device):
    ours, theirs = pair(flows[kind], device=device)
    for name in ("select_action", "predict_action_chunk"):
        assert inspect.signature(getattr(ours.policy, name)) == inspect.signature(
            getattr(theirs.policy, name)
        )
    assert apart(*(seeded(each.actions, observe(), TASK, 25) for each in (ours, theirs))) < 1e-4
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
    batch = {key: torch.cat([each, other[key]]) for key, each in one.items() if torch.is_tensor(each)}
    batch["observation.images.front_padding_mask"] = torch.tensor([False, True])
    assert apart(*(seeded(each.policy.predict_action_chunk, batch) for each in (ours, theirs))) < 1e-4
    assert len(samples) == 2


def test_the_policy_is_left_whole_and_its_later_changes_count(flows, samples, tmp_path):
    ours, before = Reference(flows["smolvla"]), Reference(flows["smolvla"]).policy.state_dict()
    accelerate(ours.policy, dtype="float32")
    ours.chunk(observe(), TASK)
    ours.policy.save_pretrained(tmp_path)
    after = type(ours.policy).from_pretrained(tmp_path).state_dict()
    assert all(
        torch.equal(each, after[key]) and each.dtype == after[key].dtype for key, each in before.items()
    )

    theirs, earlier = Reference(flows["smolvla"], dtype=torch.float32), copy.deepcopy(ours)
    assert chunks_apart(ours, theirs) < 1e-4
    for each in (ours, theirs):
        with torch.no_grad():
            each.policy.model.action_time_mlp_in.weight.mul_(-2)
    assert chunks_apart(ours, theirs) < 1e-4 < 0.05 < chunks_apart(earlier, theirs)


def test_an_adapter_that_is_added_later_counts_until_it_is_switched_off(flows, samples):
    ours, theirs = pair(flows["pi05"])
    base, wrappers = seeded(ours.chunk, observe(), TASK), []
    for each in (ours, theirs):
        wrappers.append(
            seeded(get_peft_model, each.policy, LoraConfig(**each.policy._get_default_peft_targets()))
        )
        seeded(randomise, (weight for weight in each.policy.parameters() if weight.requires_grad))
    assert accelerate(wrappers[0]) is wrappers[0]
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


def test_another_policy_comes_back_as_it_is_and_a_folder_is_refused(tmp_path, caplog):
    act = Reference(save_policy(tmp_path, "act", CAMERAS)).policy
    assert accelerate(act) is act and "This act policy runs as it is" in caplog.text
    with pytest.raises(VlachunkError, match="load_policy"):
        accelerate(tmp_path)
