"""Each of LeRobot's policy types, tick for tick against its own `select_action`."""

import json
from dataclasses import fields

import numpy as np
import pytest
import torch
from fakes import TICK_S, Arm
from lerobot.configs import PreTrainedConfig
from lerobot.policies import get_policy_class
from tiny_lerobot import Reference
from tiny_token_policies import save_token_policy
from tiny_types import (
    ENVIRONMENT,
    FREE,
    JOINTS,
    ROWS,
    SETTINGS,
    STATE,
    TASK,
    observe,
    ours,
    save_type,
    tiny_backbones,
)
from toy_dataset import episode

from vlachunk import Controller, Executor, VlachunkError, load_policy
from vlachunk.cli import main
from vlachunk.control.clocks import VirtualClock
from vlachunk.files import bundled
from vlachunk.policies.lerobot.folder import _LANGUAGE_SETTING, REFUSED_TYPES
from vlachunk.policies.loading import open_policy
from vlachunk.serving.scheduler import _identity

TICKS = 30
TOKEN_TYPES = ("pi0_fast", "nat_vla")
WORDLESS = ("act", "diffusion", "vqbet", "tdmpc", "gaussian_actor")
# Their backbones come from the Hub, or their sizes from a checkpoint.
NOT_BUILT = (
    "cosmos3_edge cosmos3_nano dm05 fastwam flux3 g05 groot lawam lingbot_vla_v2 molmoact2 wall_oss_05 wall_x"
)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def tiny():
    with tiny_backbones():
        yield


@pytest.fixture(scope="module")
def ensembling(tmp_path_factory):
    settings = {"temporal_ensemble_coeff": 0.1, "n_action_steps": 1}
    return save_type(tmp_path_factory.mktemp("act") / "policy", "act", (STATE, ENVIRONMENT), **settings)


def theirs(folder, observations, task=TASK, **settings):
    reference = Reference(folder, **settings)
    torch.manual_seed(1)
    return np.concatenate([reference.actions(seen, task, 1) for seen in observations])


def assert_same(folder, observations, task=TASK, **settings):
    expected = theirs(folder, observations, task, trust_remote_code=True, **settings)
    policy = load_policy(folder, device="cpu", dtype="float32", trust_remote_code=True, overrides=settings)
    actions = np.array([tick.proposed for tick in ours(policy, observations, task)])
    assert expected.std(0).max() > 1e-2
    np.testing.assert_allclose(actions, expected, atol=1e-4, rtol=0)


def lerobots_types():
    choices = PreTrainedConfig.get_known_choices()
    return {kind: choice for kind, choice in choices.items() if choice.__module__.startswith("lerobot.")}


def test_each_of_lerobots_types_is_accounted_for_here_and_in_the_manual():
    listed = [*SETTINGS, *TOKEN_TYPES, *REFUSED_TYPES, *NOT_BUILT.split()]
    assert sorted(listed) == sorted(lerobots_types())
    manual = bundled("docs", "loading.md").read_text()
    assert [kind for kind in listed if f"`{kind}`" not in manual] == []


def test_an_instruction_is_asked_for_by_every_type_that_reads_one():
    names = {kind: [field.name for field in fields(config)] for kind, config in lerobots_types().items()}
    assert {kind for kind in names if not any(map(_LANGUAGE_SETTING.search, names[kind]))} == {*WORDLESS}


@pytest.mark.parametrize(
    "kind", [kind if kind == "tdmpc" else pytest.param(kind, marks=slow) for kind in SETTINGS]
)
def test_a_type_gives_select_actions_own(kind, tmp_path):
    assert_same(save_type(tmp_path / kind, kind), list(map(observe, range(TICKS))))


@slow
@pytest.mark.parametrize("kind", TOKEN_TYPES)
def test_a_type_that_writes_tokens_gives_select_actions_own(kind, tmp_path):
    frames = episode(5, TICKS, 7)
    observations = [
        {
            "pixels": {key.rpartition(".")[2]: value for key, value in frame.items() if "images" in key},
            "agent_pos": frame[STATE],
        }
        for frame in frames
    ]
    assert_same(save_token_policy(tmp_path / kind, kind, 250), observations, frames[0]["task"])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "saved", "overrides"),
    [
        ("diffusion", {"inputs": (STATE, ENVIRONMENT)}, {}),
        ("diffusion", {"inputs": (STATE, ENVIRONMENT), "n_obs_steps": 1}, {"noise_scheduler_type": "DDIM"}),
        ("diffusion", {"inputs": (STATE, ENVIRONMENT)}, {"n_action_steps": 2, "num_inference_steps": 3}),
        ("act", {"inputs": (STATE, ENVIRONMENT, "observation.effort")}, {"n_action_steps": 3}),
        pytest.param("diffusion", {"resize_shape": (48, 48), "crop_ratio": 0.9}, {}, marks=slow),
        pytest.param("tdmpc", {"n_action_repeats": 1, "n_action_steps": 3}, {}, marks=slow),
        pytest.param(
            "multi_task_dit", {"objective": "flow_matching", "num_integration_steps": 2}, {}, marks=slow
        ),
        pytest.param("smolvla", {}, {"n_action_steps": 2, "num_steps": 2}, marks=slow),
    ],
)
def test_other_settings_and_overrides_give_select_actions_own(kind, saved, overrides, tmp_path):
    assert_same(save_type(tmp_path / kind, kind, **saved), list(map(observe, range(TICKS))), **overrides)


@pytest.mark.parametrize("mode", ["sync", "async", "predict"])
def test_act_ensembles_as_in_lerobot(mode, ensembling):
    observations, policy = (
        list(map(observe, range(TICKS))),
        load_policy(ensembling, device="cpu", dtype="float32"),
    )
    if mode == "predict":
        actions = np.concatenate([policy.predict(seen).actions for seen in observations])
    else:
        actions = [tick.proposed for tick in ours(policy, observations, mode=mode)]
    np.testing.assert_allclose(actions, theirs(ensembling, observations), atol=1e-5)


def test_a_late_ensemble_is_of_the_predictions_for_each_tick_and_never_starves(ensembling):
    observations, reference = list(map(observe, range(TICKS))), Reference(ensembling)
    ticks = ours(
        load_policy(ensembling, device="cpu", dtype="float32"),
        observations,
        mode="async",
        latency_s=1.5 * TICK_S,
    )
    assert [tick.starved for tick in ticks] == [True] * 2 + [False] * (TICKS - 2)
    # From the third request on, one is made each second tick, and answered two ticks later.
    chunks = [reference.chunk(observations[at], TASK).numpy()[20 - at] for at in (14, 16, 18)]
    weights = np.exp(-0.1 * np.arange(3))
    np.testing.assert_allclose(ticks[20].proposed, np.average(chunks, 0, weights), atol=1e-5)


def test_an_ensemble_forgets_a_plan_that_was_dropped(ensembling):
    clock, joints = VirtualClock(), [f"{name}.pos" for name in "abc"]
    policy = load_policy(ensembling, device="cpu", dtype="float32")
    with Controller(policy, joints=joints, safety=FREE, clock=clock) as controller:
        for tick, wait_s in enumerate([TICK_S] * 4 + [3.0, 0.0]):  # the long one is a stall
            command = controller.step(observe(tick))
            clock.sleep_until(clock.now() + wait_s)
    np.testing.assert_allclose(list(command.values()), theirs(ensembling, [observe(5)])[0], atol=1e-5)


@pytest.mark.parametrize("kind", REFUSED_TYPES)
def test_a_type_that_watches_every_tick_is_refused_at_load(kind, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"type": kind, "input_features": {}}))
    with pytest.raises(VlachunkError, match=f"A {kind} policy keeps a memory of every tick"):
        load_policy(tmp_path)


def test_a_policy_that_reads_another_column_is_refused_at_load(tmp_path, monkeypatch):
    folder = save_type(tmp_path / "tdmpc", "tdmpc", (STATE, ENVIRONMENT, "observation.effort"))
    monkeypatch.setattr(
        get_policy_class("tdmpc"), "select_action", lambda _, batch: batch["observation.effort"]
    )
    with pytest.raises(VlachunkError, match=r"reads 'observation\.effort'"):
        load_policy(folder, device="cpu")


@pytest.mark.parametrize(
    "known", [{}, {"environment_state": np.zeros(3)}, {"environment_state": [np.nan] * 4}]
)
def test_a_missing_or_bad_environment_state_is_named(known, ensembling):
    with pytest.raises(VlachunkError, match="environment_state"):
        load_policy(ensembling, device="cpu", dtype="float32").predict(
            {"pixels": {}, "agent_pos": np.zeros(JOINTS)} | known
        )


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--policy.n_action_steps", "many"], "n_action_steps must be a whole number"),
        (["--policy.n_action_steps"], "needs a value"),
        (["--policy.type=act"], "leave out --policy.type"),
        (["--policy=conveyor", "--policy.n_action_steps=4"], "--replan-ticks"),
    ],
)
def test_a_bad_override_is_named(flags, said, ensembling, capsys):
    assert main(["doctor", f"--policy.path={ensembling}", *flags]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "said"),
    [("n_action_step", "Did you mean 'n_action_steps'"), ("n_action_steps", "temporal ensembling")],
)
def test_an_override_that_lerobot_would_refuse_is_named(name, said, ensembling):
    with pytest.raises(VlachunkError, match=said):
        load_policy(ensembling, device="cpu", overrides={name: 4})


def test_an_override_can_turn_ensembling_off(ensembling):
    off = {"temporal_ensemble_coeff": None, "n_action_steps": ROWS}
    chunk = load_policy(ensembling, device="cpu", dtype="float32", overrides=off).predict(observe(0))
    np.testing.assert_allclose(chunk.actions, Reference(ensembling).chunk(observe(0), TASK), atol=1e-5)


def test_servers_with_other_overrides_are_not_replicas(ensembling):
    policies = (
        open_policy(ensembling, overrides=overrides) for overrides in (None, {"temporal_ensemble_coeff": 0.5})
    )
    assert len({_identity(policy, policy.fingerprint) for policy in policies}) == 2


def test_an_ensembled_act_is_timed_by_its_whole_chunk(ensembling):
    policy = load_policy(ensembling, device="cpu", dtype="float32")
    with Executor(policy, Arm(), fps=1, clock=VirtualClock()) as executor:
        assert "This machine keeps up" in (said := executor.describe_speed(""))
    assert "a chunk of 1 steps" not in said
