"""One run's commands, each within the limits of the one before. Arrays are [joints]."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from vlachunk.control.homing import way_home
from vlachunk.control.limits import Limits
from vlachunk.control.report import Hold
from vlachunk.control.timeline import Step


class Decision(NamedTuple):
    """What a tick is to send."""

    command: np.ndarray | None  # None until the first action is verified
    step: Step | None = None
    hold: Hold | None = None
    limited_by: Mapping[int, str] = MappingProxyType({})

    @property
    def moves(self) -> bool:
        return self.hold in (None, Hold.HOMING)


class Commands:
    def __init__(self, limits: Limits, pose: np.ndarray, home: np.ndarray, holds_itself: bool) -> None:
        """Poses are NaN where a joint is not measured."""
        self.limits, self.pose, self.home = limits, pose, home
        self.last: np.ndarray | None = None  # the command that stands
        self._holds_itself, self._is_holding = holds_itself, False

    def follow(self, step: Step) -> Decision:
        limited_by = self._move(step.action)
        return Decision(self.last, step, None, limited_by)

    def hold(self, cause: Hold) -> Decision:
        self.last, self._is_holding = self.resting(), True
        return Decision(self.last, None, cause)

    def go_home(self, fps: float) -> Iterator[Decision]:
        if self.last is not None:
            for pose in way_home(self._origin(), self.home, self.limits, fps):
                self._move(pose)
                yield Decision(self.last, None, Hold.HOMING)

    def resting(self) -> np.ndarray | None:
        """The command that keeps the robot where it is. None if it has had none yet."""
        last = self.last
        return None if last is None else self.limits.apply(self.limits.resting(last), last)[0]

    def _move(self, action: np.ndarray) -> dict[int, str]:
        self.last, limited_by = self.limits.apply(action, self._origin())
        self._is_holding = False
        return limited_by

    def _origin(self) -> np.ndarray:
        """What the next step is measured from. A robot's own hold may leave the last command behind."""
        if self.last is None:
            return self.pose
        if self._is_holding and self._holds_itself:
            return np.where(np.isfinite(self.pose), self.pose, self.last)
        return self.last
