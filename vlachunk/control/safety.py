"""What the executor allows a policy to do to a robot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from vlachunk.errors import InputError
from vlachunk.spec import joint_name

MAX_FPS = 10_000


@dataclass(frozen=True, kw_only=True)
class Safety:
    """Joints are named as the robot names them, with or without ".pos", and values are in its units.

    A limit that is not given comes from the policy's training and the robot's calibration.
    """

    limits: Mapping[str, Sequence[float]] = field(default_factory=dict)  # joint: lowest, highest
    max_step: float | Mapping[str, float] | None = None  # in one tick
    differences: Sequence[str] | None = None  # joints whose actions are velocities or changes
    max_age_s: float = 5.0  # of the observation behind an action
    policy_timeout_s: float = 10.0  # with no action to send
    robot_timeout_s: float = 2.0  # for one reading or command
    return_to_start: bool | None = None  # None: for a LeRobot robot that the run is about to disconnect
    refuse_untrained_state: bool = False  # otherwise a start outside the policy's training is a warning
    max_failed_reads: int = 5  # in a row, each a held tick; one more is a fault
    hold_on_frozen_camera: bool = False  # otherwise that is only a warning

    def __post_init__(self) -> None:
        for name in ("max_age_s", "policy_timeout_s", "robot_timeout_s"):
            require_positive(name, getattr(self, name), finite=False)
        if not isinstance(self.max_failed_reads, Integral) or self.max_failed_reads < 0:
            raise InputError(f"max_failed_reads must be a whole number, not {self.max_failed_reads!r}.")
        steps = self.max_step.values() if isinstance(self.max_step, Mapping) else [self.max_step]
        for step in [] if self.max_step is None else steps:
            require_positive("max_step", step, finite=False)
        if isinstance(self.differences, str):
            raise InputError(f"differences must be a list of joints, not the string {self.differences!r}.")
        if not isinstance(self.limits, Mapping):
            raise InputError(f"limits must map joints to [lowest, highest], unlike {self.limits!r}.")
        for joint, pair in self.limits.items():
            ends = list(pair) if hasattr(pair, "__iter__") else []
            if len(ends) != 2 or not all(map(_is_number, ends)) or not ends[0] <= ends[1]:
                raise InputError(f"The limits of {joint!r} must be [lowest, highest], not {pair!r}.")
        for what, joints in (("limits", self.limits), ("max_step", self.max_step)):
            names = [joint_name(str(joint)) for joint in joints] if isinstance(joints, Mapping) else []
            if repeated := {name for name in names if names.count(name) > 1}:
                raise InputError(f"{what} names {', '.join(sorted(repeated))} twice.")


def require_positive(name: str, value: Any, finite: bool = True) -> None:
    if not _is_number(value) or not value > 0 or (finite and value == math.inf):
        raise InputError(f"{name} must be a {'finite ' * finite}number above 0, not {value!r}.")


def require_rate(fps: Any) -> None:
    require_positive("fps", fps)
    if fps > MAX_FPS:
        raise InputError(f"fps is {fps}; the limit is {MAX_FPS}.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
