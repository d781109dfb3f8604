"""LeRobot's own robot classes, on mock buses. Each runs its own checkpoint with no flag."""

import numpy as np
import pytest
import torch
from lerobot.motors import MotorCalibration
from lerobot.robots.bi_so_follower import BiSOFollower, BiSOFollowerConfig
from lerobot.robots.lekiwi import LeKiwi, LeKiwiConfig
from lerobot.robots.so_follower import SO101Follower, SO101FollowerConfig, SOFollowerConfig
from tiny_lerobot import save_policy

from vlachunk import Executor, load_policy
from vlachunk.control.clocks import VirtualClock

SHAPE = (32, 32, 3)


class Bus:
    """Its servos follow at once."""

    is_connected = is_calibrated = True

    def __init__(self, motors):
        self.motors = motors
        self.calibration = {name: MotorCalibration(1, 0, 0, 800, 3300) for name in motors}
        self.values = dict.fromkeys(motors, 0)

    def sync_read(self, register, motors=None, **_):
        return {name: self.values[name] for name in motors or self.motors}

    def sync_write(self, register, values, **_):
        self.values |= values


def so101(**own):
    return SO101Follower(SO101FollowerConfig("port", **own))


def lekiwi(**own):
    return LeKiwi(LeKiwiConfig(cameras={}, **own))


def two_arms(**own):
    arms = {f"{side}_arm_config": SOFollowerConfig(side) for side in ("left", "right")}
    return BiSOFollower(BiSOFollowerConfig(**arms, **own))


@pytest.mark.sweep
@pytest.mark.parametrize("make", [so101, lekiwi, two_arms])
def test_it_moves_within_its_speed_and_ends_at_rest(make, tmp_path, monkeypatch):
    robot = make(id="mine", calibration_dir=tmp_path)
    for arm in (robot.left_arm, robot.right_arm) if make is two_arms else (robot,):
        arm.bus = Bus(arm.bus.motors)
        monkeypatch.setattr(type(arm), "is_connected", True)
    keys = list(robot.action_features)
    robot.observation_features |= {"top": SHAPE}
    read = robot.get_observation
    robot.get_observation = lambda: read() | {"top": np.zeros(SHAPE, np.uint8)}

    is_speed = np.array([key.endswith(".vel") for key in keys])
    high = torch.tensor(np.where(is_speed, 0.3, 90), dtype=torch.float32)
    statistics = {"mean": high / 2, "std": high / 2, "min": -high, "max": high}
    policy = load_policy(save_policy(tmp_path / "policy", "act", {"top": SHAPE}, statistics), device="cpu")
    ticks = []
    with Executor(policy, robot, clock=VirtualClock()) as executor:
        executor.run("Pick up the cube.", 1, on_tick=ticks.append)

    sent = np.array([np.zeros(len(keys)), *(tick.sent for tick in ticks if tick.sent is not None)])
    steps = np.abs(np.diff(sent[:, ~is_speed], axis=0))
    assert steps.max() == pytest.approx(10)
    assert np.abs(sent).max(0).all()
    assert not any(value for key, value in read().items() if key.endswith(".vel"))
