"""`Controller`, inside a loop that has its own clock."""

import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from fakes import TICK_S, UNLIMITED, Arm, Fixed, Numbered, latencies
from hypothesis import given
from hypothesis import strategies as st

import vlachunk
from vlachunk import Executor, Safety, VlachunkError
from vlachunk.control.clocks import VirtualClock

Controller = partial(vlachunk.Controller, safety=UNLIMITED)
FRAME = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)


def drive(controller, clock, observation, ticks, gap_s=TICK_S, task="go", age_s=0):
    commands = []
    for _ in range(ticks):
        commands.append(controller.step(observation, task, clock.now() - age_s))
        clock.sleep_until(clock.now() + gap_s)
    return commands


def path(commands, key="a.pos"):
    return [command and command[key] for command in commands]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5))
def test_it_commands_what_the_executor_does(delays):
    arm, clock, safety = Arm(), latencies(*delays), Safety(max_step=np.inf, return_to_start=False)
    Executor(Numbered(), arm, clock=latencies(*delays), safety=safety).run("go", 40 * TICK_S)
    commands = drive(Controller(Numbered(), clock=clock, safety=safety), clock, Arm().get_observation(), 40)
    assert list(filter(None, commands)) == arm.sent


@pytest.mark.parametrize(
    "observation",
    [
        {"b.pos": 20.0, "top": FRAME, "a.pos": 10.0, "battery": 3.0, "mode": "on", "imu": np.zeros(3)},
        {"a.pos": 10.0, "b.pos": 20.0, "top": FRAME, "observation.state": np.float32([10, 20])},
        {"pixels": {"top": FRAME}, "agent_pos": np.float32([10, 20])},
        {
            "observation.images.top": torch.from_numpy(FRAME).permute(2, 0, 1) / 255,
            "observation.state": torch.tensor([10.0, 20.0]),
            "task": "another",
        },
    ],
    ids=["a robot's", "a LeKiwi's", "ours", "a dataset's"],
)
@pytest.mark.parametrize("joints", [None, ["b.pos", "a.pos"]])
def test_it_takes_an_observation_as_predict_does(observation, joints):
    policy, clock = Fixed([[11, 99]], joints=("a.pos", "b.pos"), cameras={"top": (4, 4, 3)}), VirtualClock()
    controller = Controller(policy, joints=joints, safety=Safety(max_step=2), clock=clock)
    assert controller.step(observation, "go") == {"a.pos": 11, "b.pos": 22}
    assert policy.seen[0]["agent_pos"].tolist() == [10, 20]
    np.testing.assert_array_equal(policy.seen[0]["pixels"]["top"], FRAME)


def test_joints_of_other_names_are_refused_until_they_are_renamed():
    policy, joints, seen = (
        Fixed([[1, 2]], joints=("a", "b")),
        ["j2.pos", "j1.pos"],
        {"pixels": {}, "agent_pos": [0, 0]},
    )
    with pytest.raises(VlachunkError, match="--rename_map"):
        Controller(policy, joints=joints, clock=VirtualClock()).step(seen, "go")
    controller = Controller(policy, joints=joints, rename_map={"j1": "a", "j2": "b"}, clock=VirtualClock())
    assert controller.step(seen, "go") == {"j1.pos": 1, "j2.pos": 2}


def test_a_velocitys_key_is_spelled_as_the_policy_was_given_it():
    controller = Controller(Fixed([[1]], joints=["linear_velocity"]), clock=VirtualClock())
    assert controller.step({"pixels": {}, "agent_pos": [0]}, "go") == {"linear_velocity": 1}
    assert controller.stop() == {"linear_velocity": 0}


def test_the_caller_may_reuse_its_frame_and_the_policy_may_keep_its_own():
    policy, clock, frame = Fixed([[1]]), VirtualClock(), FRAME.copy()
    controller = Controller(policy, clock=clock)
    for shade in range(50):
        frame[:] = shade
        drive(controller, clock, {"a.pos": 0.0, "top": frame}, 1)
        policy.seen[-1] = policy.seen[-1]["pixels"]["top"][1:]
    assert [seen.max() for seen in policy.seen] == list(range(50))


def test_a_step_is_limited_from_the_last_command_however_late_the_caller_is():
    clock = VirtualClock()
    controller = Controller(Fixed([[50]] * 9), safety=Safety(max_step=2, policy_timeout_s=1), clock=clock)
    assert path(drive(controller, clock, {"a.pos": 0.0}, 4, gap_s=60)) == [2, 4, 6, 8]


def test_a_fast_caller_does_not_run_the_policy_out_of_time():
    clock = latencies(15)
    controller = Controller(Numbered(), safety=Safety(policy_timeout_s=1), clock=clock)
    assert any(drive(controller, clock, {"a.pos": 0.0}, 600, gap_s=0.001))


def test_an_observations_age_counts_from_its_stamp():
    clock = VirtualClock()
    controller = Controller(
        Numbered(50), safety=Safety(max_age_s=0.5, max_step=np.inf), replan_ticks=99, clock=clock
    )
    assert drive(controller, clock, {"a.pos": 0.0}, 5, age_s=0.6) == [None] * 5
    controller.reset()
    first = path(drive(controller, clock, {"a.pos": 0.0}, 1, age_s=0.41))[0]
    assert path(drive(controller, clock, {"a.pos": 0.0}, 4, age_s=9)) == [first + 1, *[first + 2] * 3]


def test_a_chunk_from_an_old_observation_starts_at_the_row_for_the_present():
    clock, policy = VirtualClock(), Numbered()
    commands = drive(Controller(policy, clock=clock), clock, {"a.pos": 0.0}, 6, age_s=2.5 * TICK_S)
    assert (path(commands), policy.committed[1]) == ([0, 1, 2, 3, 102, 103], [2, 3])


def test_a_new_wording_holds_until_its_own_actions_come():
    clock = latencies(2)
    controller = Controller(Numbered(), clock=clock)
    assert path(drive(controller, clock, {"a.pos": 0.0}, 4)) == [None, None, 0, 1]
    assert path(drive(controller, clock, {"a.pos": 0.0}, 4, task="come")) == [1, 1, 100, 101]


def test_a_fault_zeroes_a_velocity_before_it_is_raised():
    clock, policy, reading = VirtualClock(), Fixed([[1]] * 9), {"x.vel": 0.0}
    controller = Controller(policy, replan_ticks=1, clock=clock)
    assert controller.step(reading, "go") == {"x.vel": 1}
    policy.predict = lambda observation, task: 1 / 0
    assert controller.step(reading, "go") == {"x.vel": 0}
    for _ in range(2):
        with pytest.raises(VlachunkError, match="ZeroDivisionError"):
            controller.step(reading, "go")
    del policy.predict
    controller.reset()
    assert controller.step(reading, "go") == {"x.vel": 1}


def test_a_reset_leaves_no_velocity_standing():
    controller, reading = (
        Controller(Fixed([[1, 5]] * 9), clock=latencies(0, 99)),
        {"x.vel": 0.0, "a.pos": 0.0},
    )
    assert controller.step(reading, "go") == {"x.vel": 1, "a.pos": 5}
    controller.reset()
    assert [controller.step(reading, "go") for _ in range(2)] == [{"x.vel": 0, "a.pos": 0}] * 2


def test_a_policy_that_is_stuck_never_blocks_a_step():
    released, policy = threading.Event(), Numbered()
    policy.warm_up = lambda task: released.wait()
    with Controller(policy) as controller:
        assert [controller.step({"a.pos": 0.0}, "go") for _ in range(50)] == [None] * 50
        released.set()
        while (command := controller.step({"a.pos": 0.0}, "go", time.monotonic())) is None:
            time.sleep(0)
    assert command == {"a.pos": 0}
    with pytest.raises(VlachunkError, match="closed"):
        controller.step({"a.pos": 0.0}, "go")


def test_bad_input_is_named_and_may_be_mended():
    policy = Fixed([[1, 2]], joints=("a.pos", "b.pos"))
    for joints, cause in (("ab", "list of different"), (["a", "a.pos"], "different"), (["a"], "drives 2")):
        with pytest.raises(VlachunkError, match=cause):
            Controller(policy, joints=joints)
    with pytest.raises(VlachunkError, match="joints="):
        Controller(Numbered()).step({"pixels": {}, "agent_pos": [0]}, "go")
    controller, good = Controller(policy, clock=VirtualClock()), {"a.pos": 0.0, "b.pos": 0.0}
    for arguments, cause in (
        ((good, "go", time.time()), "time.monotonic"),
        ((good, "go", np.nan), "time.monotonic"),
        ((good, ""), "instruction is empty"),
        ((good, "caf\udce9"), "not valid Unicode"),
        ((None, "go"), "lacks 'pixels'"),
        (({"a.pos": 0.0}, "go"), r"does not report b"),
        (({"pixels": {}, "agent_pos": [0]}, "go"), "has 1 values"),
        ((good | {"b.pos": 3e38}, "go"), r"too large for b\.pos"),
    ):
        with pytest.raises(VlachunkError, match=cause):
            controller.step(*arguments)
    assert controller.step(good, "go") == {"a.pos": 1, "b.pos": 2}


@pytest.mark.slow
def test_the_example_drives_its_arm_to_an_outcome():
    script = Path(__file__).parents[2] / "examples" / "own_loop.py"
    outcome, actions = subprocess.check_output([sys.executable, script], text=True).split()[:2]
    assert outcome != "None:" and int(actions) > 10  # whether it succeeds depends on the machine's load
