"""Drafts for Diffusion, ACT, and the policies whose Euler steps run on LeRobot's own modules."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from fakes import TICK_S
from tiny_flow import seeded
from tiny_lerobot import Reference
from tiny_types import ENVIRONMENT, JOINTS, STATE, TASK, observe, ours, save_type, tiny_backbones

from vlachunk import VlachunkError, load_policy
from vlachunk.control.clocks import work_of
from vlachunk.control.draft import state_history_values
from vlachunk.control.messages import Reset
from vlachunk.policies.flow.draft import FlowDraftNetwork, audit_noise, make_auditor
from vlachunk.policies.lerobot.stored_draft import FlowDraftConfig, StoredDraft
from vlachunk.policies.weights import copy_without_draft, target_digest
from vlachunk.training.segments import distillation_targets

slow = pytest.mark.slow
BLIND = {"inputs": (STATE, ENVIRONMENT)}
EULER_TYPES = [pytest.param(kind, {}, marks=slow) for kind in ("eo1", "evo1", "fineart_vla", "vla_jepa")]
TYPES = [("act", BLIND), ("diffusion", BLIND), pytest.param("diffusion", {}, marks=slow), *EULER_TYPES]


@pytest.fixture(autouse=True)
def tiny():
    with tiny_backbones():
        yield


def with_history(tick):
    return observe(tick) | {"history": [observe(tick + 1), observe(tick + 2)]}


def add_draft(folder, threshold):
    model = load_policy(folder, device="cpu").session.model
    (seen,) = model.draft_reader.inputs(model.dummy_batch())
    sizes = {"cameras": len(seen.views), "state": len(seen.state), "words": len(seen.words), "hidden": 16}
    sizes |= {"rows": model.target.layout.rows, "joints": JOINTS}
    audit = {"levels": (0.3,), "threshold": threshold, "speeds": ()}
    config = FlowDraftConfig(**sizes, **audit, target_digest=target_digest(folder))
    with copy_without_draft(folder, out := folder.with_name(f"drafted-{threshold}")) as staging:
        StoredDraft(config, FlowDraftNetwork(config.size)).save(staging, {})
    return out


@pytest.mark.parametrize(("kind", "settings"), EULER_TYPES)
def test_our_view_of_the_denoiser_takes_the_policys_own_euler_steps(kind, settings, tmp_path):
    """In either direction of time."""
    model = load_policy(save_type(tmp_path / kind, kind), device="cpu", dtype="float32").session.model
    prepared = model.prepare(observe(0), TASK, None)
    (own,) = seeded(list, model.sampler.sample(prepared.batch, **prepared.sampling))
    stages, layout = model.target.stages, model.target.layout
    context = seeded(stages.encode, prepared.batch)
    with patch.object(torch, "randn", lambda *_: context.noise.float()):
        chunk = distillation_targets(stages, layout, context, 1, from_noise=True)
    assert layout.steps in (3, 4)
    torch.testing.assert_close(chunk[..., :JOINTS], own.actions[..., :JOINTS], atol=1e-4, rtol=0)


@pytest.mark.parametrize("prediction", ["epsilon", "sample"])
@torch.no_grad()
def test_diffusions_audit_is_one_pass_and_its_schedulers_own_estimate(prediction, tmp_path):
    folder = save_type(tmp_path / "policy", "diffusion", **BLIND, prediction_type=prediction)
    model = load_policy(folder, device="cpu", dtype="float32").session.model
    diffusion, actions = Reference(folder).policy.diffusion, torch.rand(8, JOINTS)
    stages = model.target.stages
    context = stages.encode(batch := model.batch(with_history(0), TASK))
    auditor = make_auditor(stages, model.target.layout, [0.3], 1.0, torch.ones(JOINTS))
    with patch.object(stages, "denoise", wraps=stages.denoise) as passes:
        (moves,) = torch.tensor(auditor.residuals(context, actions.numpy()))
    ((_, noisy, timestep),) = (call.args for call in passes.call_args_list)

    scheduler = diffusion.noise_scheduler
    expected = scheduler.add_noise(actions[None], audit_noise(actions.shape)[None], timestep)
    torch.testing.assert_close(noisy, expected, atol=0.02, rtol=0)
    output = diffusion.unet(noisy, timestep, diffusion._prepare_global_conditioning(batch))
    scheduler.set_timesteps(100)
    torch.testing.assert_close(
        actions + moves, scheduler.step(output, int(timestep), noisy).pred_original_sample[0]
    )


def test_act_audits_by_its_own_chunk_at_no_extra_cost(tmp_path):
    folder = save_type(tmp_path / "act", "act", **BLIND)
    exact = load_policy(folder, device="cpu").predict(observe(0))
    policy = load_policy(add_draft(folder, 0.01), "relaxed", refresh=0, device="cpu")
    assert policy.predict(observe(0)).verdict == "refused"
    policy.reset()
    model = policy.session.model
    own = model.target.stages.encode(model.batch(observe(0), ""))[0].numpy()
    policy.session.sampler.drafted.guess = lambda batch: own + 0.005
    chunks = [policy.predict(observe(0)) for _ in range(2)]
    assert [(chunk.verdict, chunk.passes) for chunk in chunks] == [("passed", 1)] * 2
    assert np.array_equal(chunks[1].actions, exact.actions)


@pytest.mark.sweep
@pytest.mark.parametrize(("kind", "settings"), TYPES)
def test_a_draft_drives_on_the_robot_while_it_passes_and_never_if_it_is_refused(kind, settings, tmp_path):
    folder = save_type(tmp_path / kind, kind, **settings)
    observations = list(map(observe, range(24)))
    trusted, refused = (
        load_policy(add_draft(folder, threshold), "relaxed", device="cpu") for threshold in (1e3, 0.0)
    )
    ticks = ours(trusted, observations, mode="async", latency_s=TICK_S)
    assert not ticks[1].drafted and all(tick.drafted for tick in ticks[-12:])
    assert not any(tick.drafted for tick in ours(refused, observations, mode="async", latency_s=TICK_S))

    seen = with_history(3)
    draft = trusted.session.ready(Reset(0, draft_for=TASK)).draft
    frames = [seen["pixels"][name] for name in trusted.spec.cameras]
    alone = load_policy(trusted.folder, "draft", device="cpu").predict(seen, TASK)
    assert (draft is None) == (kind == "vla_jepa")  # whose postprocessor clips
    if draft:
        _, actions = draft.guess(frames, state_history_values(seen, trusted.spec))
        np.testing.assert_allclose(actions, alone.actions, atol=1e-4)

    refused.reset()
    exact, after_refusal = (
        seeded(policy.predict, seen, TASK) for policy in (load_policy(folder, device="cpu"), refused)
    )
    assert (after_refusal.verdict, after_refusal.lossy) == ("refused", True)
    assert np.array_equal(after_refusal.actions, exact.actions)
    assert after_refusal.passes == exact.passes + (kind != "act")


def test_a_passed_audit_leaves_out_the_steps(tmp_path):
    folder = add_draft(save_type(tmp_path / "policy", "diffusion", **BLIND), 1e3)
    policy = load_policy(folder, "relaxed", refresh=0, device="cpu")
    stages = policy.session.model.target.stages
    policy.predict(observe(0))
    with patch.object(stages, "denoise", wraps=stages.denoise) as passes:
        chunk = policy.predict(observe(1))
    assert (passes.call_count, chunk.drafted, len(chunk.actions)) == (1, True, 4)
    assert [work.stage for work in work_of(chunk)] == ["draft", "pass", "encode"]


def test_a_draft_for_another_horizon_is_refused(tmp_path):
    folder = add_draft(save_type(tmp_path / "policy", "diffusion", **BLIND), 1.0)
    with pytest.raises(VlachunkError, match="The draft predicts 8 rows"):
        load_policy(folder, "relaxed", device="cpu", overrides={"horizon": 16})
