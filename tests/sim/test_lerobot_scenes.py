"""LeRobot's own scenes in `vlachunk eval`, against `lerobot-eval`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors
from tiny_types import SETTINGS

from vlachunk import Chunk, VlachunkError, evaluate
from vlachunk.cli import main
from vlachunk.sim.env import Simulation
from vlachunk.sim.opengl import backend
from vlachunk.sim.scenes import expand, find_scene

TICKS = 16
STATE_ONLY = {"obs_type": "environment_state_agent_pos"}
VISUAL, STATE = FeatureType.VISUAL, FeatureType.STATE
SCENES = {  # their flags, their inputs, and the mean and deviation of their values
    "pusht": (
        [],
        {"observation.state": (STATE, (2,)), "observation.image": (VISUAL, (3, 96, 96))},
        (256.0, 100.0),
    ),
    "metaworld": (
        ["--env.task=reach-v3"],
        {"observation.state": (STATE, (4,)), "observation.image": (VISUAL, (3, 480, 480))},
        (0.0, 0.5),
    ),
}


def save_act(folder, inputs, mean, std, **settings):
    features = {key: PolicyFeature(*feature) for key, feature in inputs.items()}
    action = {"action": PolicyFeature(FeatureType.ACTION, inputs["observation.state"][1])}
    settings = SETTINGS["act"](folder) | settings
    config = make_policy_config(
        "act", device="cpu", input_features=features, output_features=action, **settings
    )
    shapes = {
        key: (3, 1, 1) if feature.type is VISUAL else feature.shape
        for key, feature in (features | action).items()
    }
    statistics = {
        key: {"mean": torch.full(shape, mean), "std": torch.full(shape, std)} for key, shape in shapes.items()
    }
    torch.manual_seed(0)
    for part in (
        get_policy_class("act")(config),
        *make_pre_post_processors(config, dataset_stats=statistics),
    ):
        part.save_pretrained(folder)
    return folder


def both_evaluations(policy, flags, episodes, work):
    """Each episode's sum of rewards, highest reward and success: LeRobot's, and then ours."""
    flags = [f"--policy.path={policy}", "--policy.device=cpu", f"--eval.n_episodes={episodes}", *flags]
    theirs = [sys.executable, "-m", "lerobot.scripts.lerobot_eval", *flags, "--eval.batch_size=1"]
    theirs += [f"--output_dir={work / 'theirs'}", f"--eval.max_episode_steps={TICKS}"]
    done = subprocess.run(theirs, capture_output=True, text=True, env=os.environ | {"MUJOCO_GL": backend()})
    assert done.returncode == 0, done.stderr[-3000:]
    assert (
        main(
            [
                "eval",
                *flags,
                "--executor=sync",
                "--decoding=plain",
                f"--max-ticks={TICKS}",
                "--videos=0",
                f"--out={work / 'ours'}",
            ]
        )
        == 0
    )
    info = json.loads((work / "theirs/eval_info.json").read_text())
    results = json.loads((work / "ours/results.json").read_text())
    for name in ("avg_sum_reward", "avg_max_reward", "pc_success"):
        assert results[name] == pytest.approx(info["overall"][name], rel=1e-4)
    metrics = info["per_task"][0]["metrics"]
    expected = np.array([metrics[name] for name in ("sum_rewards", "max_rewards", "successes")], float).T
    names = "sum_reward", "max_reward", "success"
    return expected, np.array([[episode[name] for name in names] for episode in results["episodes"]], float)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "episodes"), [("pusht", 6), ("metaworld", 2)])
def test_each_episode_has_lerobot_evals_reward_and_success(name, episodes, tmp_path):
    flags, inputs, scale = SCENES[name]
    policy = save_act(tmp_path / "act", inputs, *scale)
    flags = [f"--env.type={name}", *flags, "--policy.n_action_steps=8"]
    expected, ours = both_evaluations(policy, flags, episodes, tmp_path)
    assert np.count_nonzero(expected[:, 0]) >= 2
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "rate_hz", "moves"),
    [("aloha", {}, 50, [False] * 14), ("metaworld", {"task": "reach-v3"}, 80, [True, True, True, False])],
)
def test_the_rate_and_what_a_hold_does_come_from_the_descriptor(name, options, rate_hz, moves):
    (scene := find_scene(f"lerobot/{name}")).prepare_process()
    with scene.make(options) as env:
        (simulation := Simulation(env)).reset(0)
        assert (simulation.require_rate_hz(), simulation.delta_joints()) == (rate_hz, moves)
        assert simulation.instruction and simulation.view().ndim == 3
        simulation.step(np.float32(simulation.resting_action()))
        assert len(simulation.rewards) == 1


@pytest.mark.slow
def test_a_group_is_a_scene_for_each_of_its_tasks():
    names = expand(["lerobot/metaworld"], {"task": "very_hard,reach-v3"})
    assert names[0] == "lerobot/metaworld/very_hard/0" and names[-1] == "lerobot/metaworld/reach-v3/0"


class Watches:
    """Its joints' names are a dataset's, and not the scene's."""

    joints = ("motor_0", "motor_1")

    def __init__(self):
        self.seen = []

    def predict(self, observation, task):
        self.seen.append(observation)
        return Chunk(np.tile(observation["agent_pos"], (4, 1)))

    def reset(self):
        pass


def test_a_slow_policy_finds_the_agent_where_it_started():
    policy = Watches()
    results = evaluate(policy, "lerobot/pusht", env_options=STATE_ONLY, episodes=1, max_ticks=12, pass_ms=150)
    first, *_, last = policy.seen
    assert (results["errors"], results["starved_ticks"] > 0) == (0, True)
    assert first["environment_state"].shape == (16,)
    np.testing.assert_allclose(last["agent_pos"], first["agent_pos"], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("pushy", {}, "Did you mean 'pusht'"),
        ("pusht", {"obs": "state"}, "Unknown setting of pusht 'obs'"),
        ("pusht", {"episode_length": "long"}, "settings of pusht are not valid"),
        ("pusht/PushT-v0", {}, "lerobot/TYPE/GROUP/ID"),
    ],
)
def test_a_bad_scene_or_setting_is_named(name, options, said):
    with pytest.raises(VlachunkError, match=said):
        evaluate(Watches(), f"lerobot/{name}", env_options=options)


@pytest.mark.parametrize(
    ("name", "module", "line"),
    [
        ("aloha", "gym_aloha", r"pip install '\.\[aloha\]'"),
        ("libero", "libero", r"pip install 'lerobot\[libero\]'"),
    ],
)
def test_a_missing_package_gives_the_line_that_installs_it(name, module, line, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr("gymnasium.registry", {})
    with pytest.raises(VlachunkError, match=line):
        find_scene(f"lerobot/{name}").make()


@pytest.mark.slow
def test_the_bundled_policy_and_its_draft_solve_pusht():
    results = evaluate(suite="pusht", episodes=3, decoding=["exact", "relaxed"])
    exact, relaxed = results["conditions"]
    assert min(exact["avg_max_reward"], relaxed["avg_max_reward"]) > 0.75
    assert exact["drafted_tick_share"] == 0 < relaxed["audits"] and relaxed["drafted_tick_share"] > 0.5


def test_a_policy_that_needs_the_objects_says_how_to_get_them(tmp_path, capsys):
    assert main(["eval", "--policy=pusht", "--env=lerobot/pusht", "--env.type=pusht"]) == 2
    assert "not both" in capsys.readouterr().err
    with pytest.raises(VlachunkError, match=r"--env\.obs_type=environment_state_agent_pos"):
        evaluate("pusht", lambda: find_scene("lerobot/pusht").make())
