"""A leader takes the robot from the policy, and hands it back."""

import math
import threading
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from fakes import TICK_S, Arm, Fixed, MockLeader, latencies

from vlachunk import Chunk, Controller, Executor, Safety, VlachunkError
from vlachunk.control.trace import Hold
from vlachunk.hardware import Unit
from vlachunk.spec import PolicySpec

KEYS = ("a.pos", "b.pos")
STEP, REACH = 12.0, 80.0
SAFETY = Safety(max_step=STEP, limits=dict.fromkeys(KEYS, (-REACH, REACH)), return_to_start=False)


class Wandering:
    """Each chunk goes somewhere new, and often past the limits."""

    def __init__(self, rng):
        self.rng = rng

    def predict(self, observation, task):
        return Chunk(np.tile(self.rng.uniform(-100, 100, 2), (40, 1)).astype(np.float32))

    def reset(self):
        pass


def random_pose(rng):
    return dict(zip(KEYS, rng.uniform(-110, 110, 2).tolist(), strict=True))


def hand_over(seed, motorised):
    """Returns the ticks, the robot, the leader, and the ticks after which the two orders came."""
    rng = np.random.default_rng(seed)
    arm, leader = Arm(KEYS), MockLeader(random_pose(rng), motorised)
    taken, led_ticks, ticks, handed_back = int(rng.integers(1, 12)), int(rng.integers(1, 8)), [], []

    def operate(tick):
        ticks.append(tick)
        if tick.index == taken:
            executor.take_over()
        elif tick.intervention and not handed_back:
            leader.pose = random_pose(rng)
            if sum(tick.intervention for tick in ticks) == led_ticks:
                executor.hand_back()
                handed_back.append(tick.index)

    clock = latencies(int(rng.integers(0, 6)))
    with Executor(Wandering(rng), arm, clock=clock, safety=SAFETY, leader=leader) as executor:
        executor.run(
            "go", 20, until=lambda: handed_back and len(ticks) > handed_back[0] + 12, on_tick=operate
        )
    return ticks, arm, leader, taken, *handed_back


@pytest.mark.slow
@pytest.mark.parametrize("motorised", [False, True])
def test_200_hand_overs_each_way_stay_within_the_limits_and_use_no_older_chunk(motorised):
    for seed in range(200):
        ticks, arm, leader, taken, handed_back = hand_over(seed, motorised)
        path = np.array([[0, 0], *([command[key] for key in KEYS] for command in arm.sent)])
        assert np.abs(path).max() <= REACH and np.abs(np.diff(path, axis=0)).max() <= STEP + 1e-4

        assert all(tick.request_id is None for tick in ticks[taken + 1 : handed_back + 1])
        after = [tick for tick in ticks[handed_back + 1 :] if tick.request_id is not None]
        assert after and not any(tick.intervention for tick in ticks[handed_back + 1 :])
        assert min(tick.time_s - tick.observation_age_s for tick in after) > ticks[handed_back].time_s

        easing = [tick.sent for tick in ticks[taken + 1 :] if tick.hold is Hold.HANDING_OVER]
        steps = [
            np.abs(now - last).max() for last, now in pairwise(tick for tick in easing if tick is not None)
        ]
        assert max(steps, default=0) <= (0 if motorised else STEP / 2 + 1e-4)
        driven = np.array([list(goal.values()) for goal in leader.path])
        assert np.abs(np.diff(driven, axis=0)).max(initial=0) <= STEP / 2 + 1e-4
        assert (len(driven) > 1) <= motorised and not leader.has_torque and not leader.is_connected


def test_the_robot_eases_to_a_passive_leader_and_only_then_is_it_an_intervention():
    arm, leader, ticks = Arm(KEYS), MockLeader({"a.pos": 60, "b": -20}), []
    with Executor(Fixed([[0, 0]] * 9), arm, clock=latencies(0), safety=SAFETY, leader=leader) as executor:
        executor.take_over()
        report = executor.run("go", 40 * TICK_S, on_tick=ticks.append)
        assert executor.paused  # or the next run would start under the operator's hand
    assert [tick.intervention for tick in ticks] == [False] * 30 + [True] * 10
    assert arm.sent[-1] == {"a.pos": 60, "b.pos": -20} and arm.path()[14] == pytest.approx(30)
    assert (report.takeovers, report.intervention_ticks, report.starved_ticks) == (1, 10, 0)


def test_a_motorised_leader_is_let_go_if_the_takeover_ends_while_it_moves():
    arm, leader = Arm(KEYS), MockLeader(dict.fromkeys(KEYS, 60), motorised=True)

    def operate(tick):
        if tick.index == 10:
            assert leader.has_torque
            executor.pause()

    with Executor(Fixed([[0, 0]] * 9), arm, clock=latencies(0), safety=SAFETY, leader=leader) as executor:
        executor.take_over()
        executor.run("go", 1, on_tick=operate)
        assert not leader.has_torque and not arm.sent


def stall(leader, released):
    leader.on_read = released.wait


def unplug(leader, released):
    def fail():
        raise ConnectionError("no status packet")

    leader.on_read = fail


def garble(leader, released):
    leader.pose["a.pos"] = math.nan


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said"), [(stall, "has not answered for 0.25 s"), (unplug, "no status packet"), (garble, "NaN")]
)
def test_a_leader_that_fails_is_named_and_the_robot_holds(fault, said):
    arm, leader = Arm(("a.pos", "x.vel")), MockLeader({"a.pos": 0.0, "x.vel": 0.5})
    released, ticks = threading.Event(), []

    def operate(tick):
        ticks.append(tick)
        if tick.intervention and sum(tick.intervention for tick in ticks) == 2:
            fault(leader, released)

    safety = Safety(max_step=STEP, return_to_start=False)
    with Executor(Fixed([[0, 0]] * 9), arm, safety=safety, leader=leader) as executor:
        executor.take_over()
        report = executor.run("go", 30, until=lambda: executor.paused, on_tick=operate)
        released.set()
    assert any("The leader mock" in warning and said in warning for warning in report.warnings)
    assert 0.5 in arm.path("x.vel") and arm.sent[-1] == {"a.pos": 0, "x.vel": 0}
    # The ticks went on meanwhile, and at most a quarter of a second of them used its last reading.
    assert ticks[-1].hold is Hold.PAUSED and sum(tick.intervention for tick in ticks) <= 2 + 9


def test_a_few_failed_readings_are_held_ticks():
    arm, leader, ticks = Arm(KEYS), MockLeader(dict.fromkeys(KEYS, 0.0)), []

    def operate(tick):
        ticks.append(tick)
        leader.pose["a.pos"] = math.nan if 2 <= tick.index < 5 else 1.0

    with Executor(Fixed([[0, 0]] * 9), arm, clock=latencies(0), safety=SAFETY, leader=leader) as executor:
        executor.take_over()
        assert not executor.run("go", 8 * TICK_S, on_tick=operate).warnings
    assert [tick.intervention for tick in ticks] == [True] * 3 + [False] * 3 + [True] * 2


def test_a_controller_offers_the_same():
    clock, leader, pose, marks = latencies(0), MockLeader({"a.pos": 3.0}), {"a.pos": 0.0}, []
    with Controller(Fixed([[1]] * 9), clock=clock, safety=Safety(max_step=5), leader=leader) as controller:
        for tick in range(9):
            {3: controller.take_over, 6: controller.hand_back}.get(tick, bool)()
            pose = controller.step(pose, "go") or pose
            marks.append((pose["a.pos"], controller.intervention))
            clock.sleep_until(clock.now() + TICK_S)
    assert marks[2:6] == [(1, False), *[(3, True)] * 3] and marks[-1] == (1, False)


def test_a_leader_that_does_not_fit_is_refused_before_any_motion():
    arm, other_unit = Arm(KEYS), MockLeader(dict.fromkeys(KEYS, 0.0))
    arm.joint_units, other_unit.joint_units = {"a.pos": Unit.DEGREES}, {"a.pos": Unit.PERCENT}
    for leader, said in ((MockLeader({"a.pos": 0.0}), r"robot's b\.pos"), (other_unit, "use_degrees")):
        with (
            pytest.raises(VlachunkError, match=said),
            Executor(Fixed([[0, 0]]), arm, leader=leader) as executor,
        ):
            executor.run("go", 1)
    with pytest.raises(VlachunkError, match="no leader"):
        Executor(Fixed([[0, 0]]), arm).take_over()
    assert not arm.log


def take_over_at_once(arm, leader, seconds=3, on_tick=None, spec=None, **options):
    policy = Fixed([[0] * len(arm.pose)] * 9, **({"spec": spec} if spec else {}))
    with Executor(policy, arm, clock=latencies(0), leader=leader, **options) as executor:
        executor.take_over()
        return executor.run("go", seconds, on_tick=on_tick)


@pytest.mark.parametrize("losses", [0, 1, 99])
def test_a_leader_ends_limp_when_the_run_ends_while_it_moves_or_the_operator_is_told(losses, caplog):
    leader = MockLeader(dict.fromkeys(KEYS, 60), motorised=True)
    failures = [ConnectionError("no status packet")] * losses
    release = leader.disable_torque

    def release_or_fail():
        if failures:
            raise failures.pop()
        release()

    leader.disable_torque = release_or_fail
    take_over_at_once(Arm(KEYS), leader, 0.5, safety=SAFETY)
    assert len(leader.path) > 5
    assert leader.has_torque == ("may still be powered" in caplog.text) == (losses == 99)


def test_the_robot_stays_with_the_leader_when_the_time_runs_out():
    take_over_at_once(arm := Arm(KEYS), MockLeader(dict.fromkeys(KEYS, 60)), safety=Safety(max_step=STEP))
    assert arm.log[-2:] == [dict.fromkeys(KEYS, 60), "stop"]


def test_a_dry_run_does_not_move_a_motorised_leader():
    leader = MockLeader(dict.fromkeys(KEYS, 60), motorised=True)
    take_over_at_once(Arm(KEYS), leader, safety=SAFETY, dry_run=True)
    assert len(leader.path) == 1


def test_a_leader_has_the_robots_own_range_where_that_is_known():
    (arm := Arm(KEYS)).config = SimpleNamespace(joint_limits={"a": (-70, 70)})
    spec = PolicySpec(action_range=np.float32([[-20] * 2, [20] * 2]))
    take_over_at_once(arm, MockLeader(dict.fromkeys(KEYS, 90)), 5, spec=spec, safety=Safety(max_step=STEP))
    assert arm.pose == {"a.pos": 70, "b.pos": 20}


@pytest.mark.parametrize(("robot_at", "leader_at", "unit"), [(80, 1.4, "degrees"), (1.4, 80, "radians")])
def test_a_leader_that_seems_to_be_in_another_unit_moves_neither_arm(robot_at, leader_at, unit):
    (arm := Arm(KEYS, start=robot_at)).joint_units = dict.fromkeys(KEYS, unit)
    leader = MockLeader(dict.fromkeys(KEYS, leader_at), motorised=True)
    assert f"and the robot in {unit}" in take_over_at_once(arm, leader).warnings[0]
    assert not arm.sent and len(leader.path) == 1


def test_ticks_that_a_frozen_camera_holds_are_not_the_leaders():
    arm, leader, ticks = Arm(KEYS), MockLeader(dict.fromkeys(KEYS, 0.0)), []
    arm.frames["top"] = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)

    def operate(tick):
        ticks.append(tick)
        leader.pose["a.pos"] += 0.5

    take_over_at_once(arm, leader, on_tick=operate, safety=SAFETY)
    assert [(tick.hold, tick.intervention) for tick in (ticks[9], ticks[-1])] == [
        (None, True),
        ("frozen camera", False),
    ]
