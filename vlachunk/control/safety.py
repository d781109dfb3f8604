"""What the executor allows a policy to do to a robot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from vlachunk.errors import InputError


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

    def __post_init__(self) -> None:
        for name in ("max_age_s", "policy_timeout_s", "robot_timeout_s"):
            require_positive(name, getattr(self, name), finite=False)
        steps = self.max_step.values() if isinstance(self.max_step, Mapping) else [self.max_step]
        for step in [] if self.max_step is None else steps:
            require_positive("max_step", step, finite=False)
        if isinstance(self.differences, str):
            raise InputError(f"differences must be a list of joints, not the string {self.differences!r}.")
        if not isinstance(self.limits, Mapping):
            raise InputError(f"limits must map joints to [lowest, highest], unlike {self.limits!r}.")
        for joint, pair in self.limits.items():
            ends = list(pair) if hasattr(pair, "__iter__") else []
            if len(ends) != 2 or not all(isinstance(end, Real) for end in ends) or not ends[0] <= ends[1]:
                raise InputError(f"The limits of {joint!r} must be [lowest, highest], not {pair!r}.")


def require_positive(name: str, value: object, finite: bool = True) -> None:
    if not isinstance(value, Real) or not float(value) > 0 or (finite and math.isinf(value)):
        raise InputError(f"{name} must be a {'finite ' * finite}number above 0, not {value!r}.")
