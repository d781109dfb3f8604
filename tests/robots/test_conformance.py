"""Every pair of LeRobot's robots and teleoperators either works, or is refused before any motion.

The table in docs/robot.md is the expected result.
"""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from lerobot.robots import RobotConfig
from lerobot.teleoperators import TeleoperatorConfig
from lerobot_devices import FakeBus, Workbench, move_by_hand, parts

from vlachunk import Chunk, Executor, VlachunkError
from vlachunk.control.clocks import VirtualClock
from vlachunk.robots.lerobot import read_configs
from vlachunk.spec import PolicySpec, is_velocity_key

MANUAL = (Path(__file__).parents[2] / "docs" / "robot.md").read_text()
SECTION = MANUAL.partition("## LeRobot's robots and leaders")[2].partition("\n## ")[0]
NAME = re.compile(r"`(\w+)`")
TABLE = {
    robot: NAME.findall(leaders)
    for robots, leaders in re.findall(r"^\| (`.*) \| (.*) \|$", SECTION, re.MULTILINE)
    for robot in NAME.findall(robots)
}
UNTRIED = NAME.findall(SECTION.partition("We have not tried")[2].partition("\n\n")[0])
PAIRS = [(robot, leader) for robot, leaders in TABLE.items() for leader in leaders or [None]]
GAMEPAD_BASE = ["base.type=gamepad", "base.use_gripper=false"]


def lerobots_own(kind):
    read_configs(["--robot.type=vlachunk_so101", "--teleop.type=keyboard"])  # which imports every driver
    return {
        name for name, config in kind.get_known_choices().items() if config.__module__.startswith("lerobot.")
    }


@pytest.fixture
def workbench(monkeypatch, tmp_path):
    return Workbench(monkeypatch, tmp_path)


class Reaching:
    """It goes from zero to 4 on every position, and drives at 0.05. Its range is a checkpoint's."""

    def __init__(self, robot):
        keys = list(robot.action_features)
        self.is_delta = np.array(list(map(is_velocity_key, keys)))
        high = np.where(self.is_delta, 0.06, 45)
        self.spec = PolicySpec(0, action_keys=keys, action_range=np.float32([-high, high]), reads_task=False)

    def predict(self, observation, task):
        return Chunk(np.tile(np.where(self.is_delta, 0.05, 4), (30, 1)).astype(np.float32))

    def reset(self):
        pass


def positions(robot):
    return {key: value for key, value in robot.get_observation().items() if key.endswith(".pos")}


def run_pause_take_over_and_stop(robot, leader):
    policy = Reaching(robot)
    ticks = []
    poses = {}

    def operate(tick):
        ticks.append(tick)
        led = sum(tick.intervention for tick in ticks)
        if tick.index == 15:
            executor.pause()
        elif tick.index == 18:
            poses["paused"] = positions(robot)
            executor.take_over() if leader else executor.stop()
        elif tick.intervention and led == 1:
            move_by_hand(leader, 50.0)
        elif tick.intervention and led == 70:
            poses["led"] = positions(robot)
            poses["leader"] = leader.get_action()
            executor.hand_back()
        elif led == 70 and tick.hold is None:
            executor.stop()

    # The YAM's driver has a thread of its own, which keeps real time.
    clock = None if "yam" in robot.name else VirtualClock()
    with Executor(policy, robot, clock=clock, leader=leader) as executor:
        report = executor.run("", 20, on_tick=operate)
    return ticks, poses, report, policy


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("robot_type", "leader_type", "flags"),
    [*((*pair, None) for pair in PAIRS), ("lekiwi", "composite", GAMEPAD_BASE)],
)
def test_a_pair_in_the_table_runs_pauses_takes_over_and_stops(workbench, robot_type, leader_type, flags):
    robot, leader = workbench.build(robot_type, leader_type, flags)
    ticks, poses, report, policy = run_pause_take_over_and_stop(robot, leader)

    assert {tick.hold for tick in ticks} <= {None, "starved", "paused", "handing over"}
    assert all("cut to it" in warning for warning in report.warnings)
    assert ticks[14].action.any() and not ticks[17].action[policy.is_delta].any()
    assert not poses["paused"] or max(poses["paused"].values()) == pytest.approx(4, abs=0.5)
    assert not robot.is_connected and report.ticks < 600
    if not leader:
        return
    assert report.takeovers == 1 and not leader.is_connected
    last_led = [tick for tick in ticks if tick.intervention][-1]
    prefix = getattr(robot, "arm_action_prefix", "")
    for joint in last_led.limits:
        if joint.key in poses["led"]:  # as far as the robot can go, which is further than training went
            wanted = poses["leader"].get(joint.key, poses["paused"][joint.key])
            assert poses["led"][joint.key] == pytest.approx(np.clip(wanted, *joint.leader_range), abs=0.1)
            assert joint.leader_range != (-45, 45) or prefix or joint.robot_range[1] == np.inf
    assert not policy.is_delta.any() or last_led.action[policy.is_delta].max() >= 0.1
    assert not any(
        part.bus.has_torque for part in parts(leader) if isinstance(getattr(part, "bus", 0), FakeBus)
    )


def test_the_manual_names_every_type_that_lerobot_has():
    assert lerobots_own(RobotConfig) - {*TABLE, *UNTRIED} == set()
    assert lerobots_own(TeleoperatorConfig) - set(NAME.findall(SECTION)) == set()


@pytest.mark.slow
@pytest.mark.parametrize("robot_type", TABLE)
def test_every_other_pair_is_refused_before_any_motion_for_a_true_reason(workbench, robot_type):
    for leader_type in sorted(lerobots_own(TeleoperatorConfig) - {*UNTRIED, *TABLE[robot_type]}):
        robot, leader = workbench.build(robot_type, leader_type)
        robot.send_action = partial(pytest.fail, f"With {leader_type}, the robot was sent")
        with (
            pytest.raises(VlachunkError) as refusal,
            Executor(Reaching(robot), robot, leader=leader) as executor,
        ):
            executor.run("", 0.1)
        reason = str(refusal.value)
        if lacking := re.search(r"does not give the robot's (.*?)\. It gives", reason):
            leader.connect()
            assert set(lacking[1].split(", ")) <= robot.action_features.keys() - leader.get_action().keys()
        elif extra := re.search(r"is for another robot, which has (.*)\.$", reason):
            assert robot.action_features.keys().isdisjoint(extra[1].split(", "))
        else:
            assert re.search(r"in (degrees|percent), but the robot takes (degrees|percent)", reason), reason
