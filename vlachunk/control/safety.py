"""The safety settings that a user may give, and the timeouts that follow from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np

from vlachunk.errors import InputError, is_number, require_positive, require_type
from vlachunk.spec import DEFAULT_RATE_HZ, MAX_FPS, RATE_TOLERANCE, PolicySpec, joint_name

_DEFAULT_MAX_AGE_S = 5.0
_DEFAULT_POLICY_TIMEOUT_S = 10.0
_SWITCHES = (
    "return_to_start",
    "keep_torque",
    "refuse_untrained_state",
    "refuse_untrained_rate",
    "hold_on_frozen_camera",
)
_AGE_MARGIN = 1.5
_TIMEOUT_MARGIN = 3  # times a chunk's inference


@dataclass(frozen=True, kw_only=True)
class Safety:
    """The safety settings. Joints have the robot's names, with or without ".pos", and the robot's units.

    A limit that is not given comes from the policy's training and the robot's calibration.
    """

    limits: Mapping[str, Sequence[float]] = field(default_factory=dict)  # {joint: (lowest, highest)}
    max_step: float | Mapping[str, float] | None = None  # the largest change in one tick
    differences: Sequence[str] | None = None  # the joints whose actions are velocities or changes
    max_age_s: float | None = None  # the greatest age of an action's observation; None is 5 or more
    policy_timeout_s: float | None = None  # the longest time with no action; None is 10 or more
    robot_timeout_s: float = 2.0  # the longest time for one reading or command
    return_to_start: bool | None = None  # None means yes for a LeRobot robot that the run disconnects
    keep_torque: bool = True  # whether an arm that is disconnected away from home stays powered
    refuse_untrained_state: bool = True  # whether to refuse a start pose outside the training data
    refuse_untrained_rate: bool = True  # whether to refuse another rate than the policy's
    max_failed_reads: int = 5  # the readings or commands that may fail in a row
    hold_on_frozen_camera: bool = True

    def __post_init__(self) -> None:
        require_positive("robot_timeout_s", self.robot_timeout_s, finite=False)
        for name in ("max_age_s", "policy_timeout_s"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name), finite=False)
        if not isinstance(self.max_failed_reads, Integral) or self.max_failed_reads < 0:
            raise InputError(f"max_failed_reads must be a whole number, not {self.max_failed_reads!r}.")
        steps = self.max_step.values() if isinstance(self.max_step, Mapping) else [self.max_step]
        for step in [] if self.max_step is None else steps:
            require_positive("max_step", step, finite=False)
        for name in _SWITCHES:
            require_type(name, getattr(self, name), Integral | np.bool_ | None, "True or False")
        require_type("differences", self.differences, list | tuple | set | None, "a list of joints")
        require_type("limits", self.limits, Mapping, "a map from joints to [lowest, highest]")
        for joint, pair in self.limits.items():
            ends = list(pair) if np.iterable(pair) else []
            if len(ends) != 2 or not all(map(is_number, ends)) or not ends[0] <= ends[1]:
                raise InputError(f"The limits of {joint!r} must be [lowest, highest], not {pair!r}.")
        for what, joints in (("limits", self.limits), ("max_step", self.max_step)):
            names = [joint_name(str(joint)) for joint in joints] if isinstance(joints, Mapping) else []
            if repeated := {name for name in names if names.count(name) > 1}:
                raise InputError(f"{what} names {', '.join(sorted(repeated))} twice.")

    def choose_rate(self, fps: float | None, policy: PolicySpec) -> float:
        fps = policy.rate_hz or DEFAULT_RATE_HZ if fps is None else fps
        require_positive("fps", fps)
        if fps > MAX_FPS:
            raise InputError(f"fps is {fps}; the limit is {MAX_FPS}.")
        if self.refuse_untrained_rate and not math.isclose(
            policy.rate_hz or fps, fps, rel_tol=RATE_TOLERANCE
        ):
            raise InputError(
                f"The policy was trained at {policy.rate_hz:g} Hz, so at {fps:g} Hz it would move at another "
                "speed. To run it so, pass --force, or `Safety(refuse_untrained_rate=False)`."
            )
        return int(fps) if isinstance(fps, Integral) else float(fps)


class Timeouts:
    """How old an action may be, and how long the policy may take, in seconds.

    One that the user did not give follows the policy's measured speed. It is fixed once the robot has had an
    action, so that a policy which slows down later is still noticed.
    """

    def __init__(self, safety: Safety, fps: float, policy: PolicySpec) -> None:
        self.is_provisional = safety.max_age_s is None
        self._safety = safety
        self._fps = fps
        self._min_age_s = max(_DEFAULT_MAX_AGE_S, _AGE_MARGIN * policy.replan_ticks / fps)
        self.adapt(0.0, 0)

    def adapt(self, inference_s: float, rows: int) -> None:
        """Allow for a chunk of so many rows that took this long."""
        needed_s = _AGE_MARGIN * inference_s + min(rows / self._fps, self._min_age_s)
        self.max_age_s = self._safety.max_age_s or max(self._min_age_s, needed_s)
        self.policy_s = self._safety.policy_timeout_s or max(
            _DEFAULT_POLICY_TIMEOUT_S, _TIMEOUT_MARGIN * inference_s
        )
