"""The gentle return to the start pose, since an arm drops when it is disconnected."""

import math

import numpy as np

from vlachunk.control.clocks import Clock
from vlachunk.control.robots import GuardedRobot

_LEAST_S = 2.0
_SETTLE_S = 0.25
_SHARE_OF_STEP_LIMIT = 0.5
_EASED_PEAK_SPEED = math.pi / 2  # against an even one


def return_to_start(robot: GuardedRobot, clock: Clock, fps: float) -> None:
    if robot.last is None:
        return
    limits = robot.limits
    origin = limits.resting(robot.origin)
    way = np.nan_to_num(limits.resting(robot.start) - origin)
    if not way.any():
        return
    least_ticks = np.divide(np.abs(way), limits.max_step, where=way != 0, out=np.zeros_like(way)).max()
    ticks = math.ceil(max(_LEAST_S * fps, least_ticks * _EASED_PEAK_SPEED / _SHARE_OF_STEP_LIMIT))
    for tick in range(1, ticks + 1):
        robot.send(origin + way * (1 - math.cos(math.pi * tick / ticks)) / 2)
        clock.sleep_until(clock.now() + 1 / fps)
    clock.sleep_until(clock.now() + _SETTLE_S)
