"""What the executor allows a policy to do to a robot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from vlachunk.errors import InputError
from vlachunk.spec import USUAL_RATE_HZ, PolicySpec, joint_name

MAX_FPS = 10_000
_SAME_RATE = 0.01  # as 29.97 Hz is to 30
_USUAL_MAX_AGE_S = 5.0
_CHUNK_AGES = 1.5  # one to be played, and the half in which it must arrive


@dataclass(frozen=True, kw_only=True)
class Safety:
    """Joints are named as the robot names them, with or without ".pos", and values are in its units.

    A limit that is not given comes from the policy's training and the robot's calibration.
    """

    limits: Mapping[str, Sequence[float]] = field(default_factory=dict)  # joint: lowest, highest
    max_step: float | Mapping[str, float] | None = None  # in one tick
    differences: Sequence[str] | None = None  # joints whose actions are velocities or changes
    max_age_s: float | None = None  # of the observation behind an action. None: 5, or enough for a long chunk
    policy_timeout_s: float = 10.0  # with no action to send
    robot_timeout_s: float = 2.0  # for one reading or command
    return_to_start: bool | None = None  # None: for a LeRobot robot that the run is about to disconnect
    refuse_untrained_state: bool = True  # at the start
    refuse_untrained_rate: bool = True
    max_failed_reads: int = 5  # in a row, each a held tick; one more is a fault. Likewise for commands
    hold_on_frozen_camera: bool = True

    def __post_init__(self) -> None:
        for name in ("policy_timeout_s", "robot_timeout_s"):
            require_positive(name, getattr(self, name), finite=False)
        if self.max_age_s is not None:
            require_positive("max_age_s", self.max_age_s, finite=False)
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

    def choose_rate(self, fps: float | None, policy: PolicySpec) -> float:
        fps = policy.rate_hz or USUAL_RATE_HZ if fps is None else fps
        require_positive("fps", fps)
        if fps > MAX_FPS:
            raise InputError(f"fps is {fps}; the limit is {MAX_FPS}.")
        if self.refuse_untrained_rate and not math.isclose(policy.rate_hz or fps, fps, rel_tol=_SAME_RATE):
            raise InputError(
                f"The policy was trained at {policy.rate_hz:g} Hz, so at {fps:g} Hz it would move at another "
                "speed. To run it so, pass --force, or `Safety(refuse_untrained_rate=False)`."
            )
        return fps

    def choose_max_age_s(self, fps: float, policy: PolicySpec) -> float:
        return self.max_age_s or max(_USUAL_MAX_AGE_S, _CHUNK_AGES * policy.replan_ticks / fps)


def require_positive(name: str, value: Any, finite: bool = True) -> None:
    if not _is_number(value) or not value > 0 or (finite and value == math.inf):
        raise InputError(f"{name} must be a {'finite ' * finite}number above 0, not {value!r}.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
