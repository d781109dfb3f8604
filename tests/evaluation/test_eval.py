"""What an evaluation measures."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toy_scene import Batching, Forward, Line

import vlachunk
from vlachunk import Chunk, VlachunkError, evaluate
from vlachunk.control.clocks import MeasuredCost, PassCost, VirtualClock
from vlachunk.control.messages import ChunkUpdate
from vlachunk.control.runners import as_policy
from vlachunk.control.trace import RunReport, Tick
from vlachunk.evaluation import episodes as delays
from vlachunk.evaluation.rollouts import open_rollouts
from vlachunk.evaluation.statistics import TickTally
from vlachunk.evaluation.suite import Suite
from vlachunk.sim.robot import GymRobot
from vlachunk.types import Round

CONVEYOR = "vlachunk/ConveyorSort-v0"


def conveyor():
    """As a function, it keeps an evaluation in this process."""
    return gym.make(CONVEYOR).unwrapped


def test_success_is_the_environments_and_the_world_runs_on_while_the_policy_thinks():
    results = evaluate(Forward(), "Line-v0", episodes=20, pass_ms=[0, 250])
    goals = [np.random.default_rng(seed).uniform(5, 35) for seed in range(20)]
    free, slow = results["conditions"]
    assert [episode["success"] for episode in results["episodes"][:20]] == [goal <= 30 for goal in goals]
    assert [episode["ticks"] for episode in results["episodes"][:20]] == [
        min(30, np.ceil(goal)) for goal in goals
    ]
    assert (free["starved_ticks"], free["latency_ms"]["p99"], free["observation_age_ms"]["p99"]) == (
        0,
        0,
        300,
    )
    assert slow["latency_ms"]["p50"] == 500  # encoding and one pass
    assert all(episode["starved_ticks"] >= 5 for episode in results["episodes"][20:])
    assert slow["success_interval"][0] < slow["success_rate"] < free["success_rate"]


def test_stopping_to_think_runs_whole_chunks_and_holds_differences_at_zero():
    env, policy = Line(), Forward()
    evaluate(policy, env, episodes=1, seed=4, executor="sync", pass_ms=150)
    assert env.actions[:16] == [[0, 0]] * 3 + [[1, 0.5]] * 8 + [[0, 0.5]] * 3 + [[1, 0.5]] * 2
    assert policy.asked_at == [0, 8, 16]


def test_stopping_to_think_waits_for_the_end_of_a_stream():
    class Streaming(Forward):
        def stream(self, observation, task):
            for rows in range(1, 5):
                yield Chunk(np.ones((rows, 2)), passes=rows, complete=rows == 4)

    first_move = {}
    for mode in ("async", "sync"):
        evaluate(Streaming(), env := Line(), episodes=1, executor=mode, pass_ms=100)
        first_move[mode] = env.actions.index([1, 1])
    assert first_move == {"async": 2, "sync": 5}


def test_the_conveyor_runs_as_it_does_in_a_rollout(exact):
    with open_rollouts(exact, Suite(env=CONVEYOR), PassCost(25)) as runs:
        rollout = runs.run(seed=3)
    (episode,) = evaluate(exact, conveyor, episodes=1, seed=3, pass_ms=25)["episodes"]
    assert (episode["success"], episode["task"]) == (rollout.success, rollout.task)
    assert (episode["ticks"], episode["starved_ticks"]) == (
        rollout.report.ticks,
        rollout.report.starved_ticks,
    )


def test_an_episode_does_not_depend_on_those_before_it(exact):
    among = evaluate(exact, conveyor, episodes=3, pass_ms=25)["episodes"][2]
    alone = evaluate(exact, conveyor, episodes=1, seed=2, pass_ms=25)["episodes"][0]
    assert among == alone


@pytest.mark.slow
def test_exact_plain_and_batches_act_alike_without_latency():
    settings = {"episodes": 3, "max_ticks": 12, "dtype": "float64", "device": "cpu"}
    single = evaluate("conveyor", conveyor, decoding=["plain", "exact", "relaxed"], **settings)
    batched = evaluate("conveyor", conveyor, decoding=["plain", "exact", "relaxed"], batch=3, **settings)
    assert batched["episodes"] == single["episodes"]
    assert [comparison["same_actions"] for comparison in single["comparisons"]] == [3, 0, 0]
    assert [condition["lossy"] for condition in single["conditions"]] == [False, False, True]
    assert [len(condition["acceptance"]["by_step"]) for condition in single["conditions"]] == [0, 12, 12]


def test_a_batch_shrinks_as_episodes_end_and_a_crash_takes_only_its_own():
    policy = Batching()
    batched = evaluate(policy, Line, episodes=8, batch=4)["episodes"]
    assert batched == evaluate(Batching(), Line, episodes=8)["episodes"]
    assert {1, 4} < set(policy.sizes) and 0 < sum(episode["error"] is not None for episode in batched) < 8


def test_a_crash_is_an_error_and_not_a_failure():
    results = evaluate(Forward(), "Line-v0", episodes=4, env_options={"raises_on": [1]})
    crashed = results["episodes"][1]
    assert crashed["success"] is None and "ZeroDivisionError: the physics blew up" in crashed["error"]
    assert (results["errors"], results["failures"], results["success_rate"]) == (1, 0, 1.0)


def test_a_policy_that_never_gives_a_usable_action_has_crashed():
    results = evaluate(Forward(action=(np.nan, 0)), "Line-v0", episodes=1)
    assert results["success_rate"] is None and "NaN" in results["episodes"][0]["error"]


def test_an_environment_that_never_says_if_it_succeeded_has_no_success_rate():
    class Silent(Line):
        def step(self, action):
            return *super().step(action)[:4], {}

    assert "is_success" in evaluate(Forward(), Silent, episodes=1)["episodes"][0]["error"]


def test_modes_are_compared_on_the_same_seeds():
    results = evaluate({"slow": Forward(action=(0.5, 0)), "fast": Forward()}, "Line-v0", episodes=30)
    goals = np.array([np.random.default_rng(seed).uniform(5, 35) for seed in range(30)])
    (pair,) = results["comparisons"]
    assert (pair["pairs"], pair["gained"], pair["lost"]) == (30, sum((goals > 15) & (goals <= 30)), 0)
    assert [condition["mode"] for condition in results["conditions"]] == ["slow", "fast"]


def test_acceptance_counts_each_judged_token_at_its_own_step():
    rounds = (Round(9, 5, 3), Round(2, 1, 1))  # the fourth token of six is rejected
    growing = [Chunk(np.zeros((2, 2)), 1, (0,) * 4, rounds[:1]), Chunk(np.zeros((3, 2)), 2, (0,) * 6, rounds)]
    tally = TickTally()
    for chunk in growing:
        tally.add(Tick(0, 0, 0, None, None, None, None, 0, False, (ChunkUpdate(1, chunk, 0.01),)))
    counts = tally.finish(RunReport(simulated=True))
    assert (counts["reached"], counts["kept"]) == ({"0": 2, "1": 2, "2": 1}, {"0": 2, "1": 1, "2": 1})


def write_bench(path, **parts):
    path.write_text(json.dumps({"format": "vlachunk.bench", "format_version": 1, **parts}))
    return str(path)


def test_a_measured_profile_stands_in_for_the_simple_cost(tmp_path):
    small, large = (
        {"decoder": name, "tokens": [1, 9], "ms": [ms, 2 * ms]} for name, ms in (("a", 5), ("b", 40))
    )
    own = {"decoder": "policy", "tokens": [1, 9], "ms": [10, 20], "encode_ms": 70, "draft_ms": 1}
    bench = write_bench(tmp_path / "bench.json", pass_cost=[small, large], policy_cost=own)
    results = evaluate(Forward(passes=3), "Line-v0", episodes=1, cost_profile=[bench, f"{bench}:b"])
    assert [condition["latency_ms"]["p50"] for condition in results["conditions"]] == [70 + 30, 40 + 120]
    with pytest.raises(VlachunkError, match="has costs for a, b"):
        evaluate(
            Forward(), "Line-v0", cost_profile=write_bench(tmp_path / "b.json", pass_cost=[small, large])
        )
    with pytest.raises(VlachunkError, match="rising from 1"):
        evaluate(
            Forward(), "Line-v0", cost_profile=write_bench(tmp_path / "b.json", pass_cost=[own | {"ms": []}])
        )


def test_a_profile_charges_each_pass_by_its_tokens():
    chunk = Chunk(np.zeros((1, 1)), 2, rounds=(Round(5, 4, 0), Round(17, 16, 16)), drafts=1)
    assert MeasuredCost((1, 9), (10, 18), 30, 2)(chunk) == pytest.approx((30 + 2 + 14 + 26) / 1000)


def test_on_the_wall_clock_a_chunk_waits_for_its_cost(monkeypatch):
    clock = VirtualClock()
    monkeypatch.setattr(delays, "WallClock", lambda: clock)
    stream = delays.Delayed(as_policy(Forward(passes=3)), PassCost(10)).stream(Line().reset(seed=0)[0], "Go.")
    assert [clock.now() for _ in stream] == [pytest.approx(0.04)]


@pytest.mark.slow
def test_the_wall_clock_runs_a_checkpoint_in_its_worker_with_the_delay():
    results = evaluate("conveyor", conveyor, episodes=1, clock="wall", pass_ms=20, max_ticks=30, device="cpu")
    assert (results["simulated"], results["errors"], results["episodes"][0]["seconds"]) == (False, 0, 1.0)
    assert results["episodes"][0]["starved_ticks"] >= 2


def test_a_late_tick_holds_and_an_early_command_is_not_lost():
    env, clock = Line(), VirtualClock()
    robot = GymRobot(env, as_policy(Forward()).spec, clock, 10, 99)
    robot.reset(seed=4)
    robot.get_observation()
    for time_s, move in ((0, 0.25), (0.3, 0.5), (0.34, 0.75)):
        clock.sleep_until(time_s)
        robot.send_action({"delta_x": move, "grip": 1})
    clock.sleep_until(0.5)
    assert robot.outcome is None
    assert env.actions == [[0.25, 1], [0, 1], [0, 1], [0.5, 1], [0.75, 1]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pixels: pixels | {"front": pixels["front"][::-1]}, "'front'.*upside down"),
        (lambda pixels: pixels | {"wrist": pixels["wrist"][::-1, ::-1]}, "'wrist' has another orientation"),
        (lambda pixels: pixels | {"front": pixels["front"][::2, ::2]}, r"'front' has shape \(24, 32, 3\)"),
        (lambda pixels: {"side": pixels["front"], "wrist": pixels["wrist"]}, "lacks the camera 'front'"),
    ],
)
def test_another_camera_size_or_orientation_is_refused_before_anything_is_written(
    exact, tmp_path, change, cause
):
    env = gym.wrappers.TransformObservation(
        conveyor(), lambda seen: seen | {"pixels": change(seen["pixels"])}, None
    )
    with pytest.raises(VlachunkError, match=cause):
        evaluate(exact, env, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_example_runs_a_users_own_scene_as_a_script_and_through_the_command(tmp_path, opengl):
    examples = Path(vlachunk.__file__).parents[1] / "examples"
    script = [sys.executable, "own_scene.py", tmp_path / "script"]
    subprocess.run(script, check=True, cwd=examples, env=os.environ | {"MUJOCO_GL": opengl})
    results = json.loads((tmp_path / "script" / "results.json").read_text())
    rates = [condition["success_rate"] for condition in results["conditions"]]
    assert (rates[0], rates[-1], {video["success"] for video in results["videos"]}) == (1, 0, {True, False})

    flags = ["--policy=own_scene:Chaser", "--env=own_scene:Puck-v0", "--episodes=3", "--videos=0"]
    bare = {
        name: value for name, value in os.environ.items() if name not in ("MUJOCO_GL", "PYOPENGL_PLATFORM")
    }
    command = [sys.executable, "-Pm", "vlachunk", "eval", *flags, "--out", tmp_path / "command"]
    subprocess.run(command, check=True, cwd=examples, env=bare)
    assert json.loads((tmp_path / "command" / "results.json").read_text())["success_rate"] == 1


@pytest.mark.parametrize("passes", [1, 30])
def test_latency_ms_delays_a_whole_chunk_whatever_its_passes(passes, tmp_path):
    results = evaluate(
        Forward(passes), "Line-v0", episodes=3, latency_ms=[0, 200, 1500], out=tmp_path, videos=0
    )
    assert [condition["latency_ms"]["p50"] for condition in results["conditions"]] == [0, 200, 1500]
    page = (tmp_path / "report.html").read_text()
    assert "chunk ms" in page and "<h2>Reward" not in page
    assert results["conditions"][0]["success_rate"] > 0.8 > results["conditions"][2]["success_rate"]
    assert "crosses 80%" not in page  # as three episodes cannot show that
    with pytest.raises(VlachunkError, match="leave out pass_ms"):
        evaluate(Forward(), "Line-v0", latency_ms=100, pass_ms=10)


def test_a_scenes_reward_is_charted_with_its_interval(tmp_path):
    env = gym.wrappers.TransformReward(Line(), lambda _: 0.5)
    results = evaluate(Forward(), env, episodes=6, out=tmp_path, videos=0)
    sums = [episode["ticks"] / 2 for episode in results["episodes"]]
    half = 2.571 * np.std(sums, ddof=1) / np.sqrt(6)
    assert results["avg_sum_reward_interval"] == pytest.approx(
        np.mean(sums) + np.array([-half, half]), abs=0.01
    )
    assert "summed reward" in (tmp_path / "chart_sum_reward.svg").read_text()
