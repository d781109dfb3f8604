"""Limits on each command's position and step, and the check of a starting state."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vlachunk.control.binding import Binding, find_joint
from vlachunk.control.notices import notify
from vlachunk.control.safety import Safety
from vlachunk.control.traits import RobotTraits
from vlachunk.errors import InputError
from vlachunk.spec import JointKind, PolicySpec

_SPANS_A_SECOND = 3.0


@dataclass(frozen=True, eq=False)
class Limits:
    """Each array is [joints], in the policy's order. No limit is an infinite one."""

    low: np.ndarray
    high: np.ndarray
    max_step: np.ndarray
    is_difference: np.ndarray

    def apply(self, action: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
        """The allowed action, and for each joint that was cut, the limit that did it: "position" or "step".

        `last` is the previous command or the measured pose, and NaN where there is neither.
        """
        allowed, causes = action.tolist(), {}
        for index, (origin, (low, high, step, is_difference)) in enumerate(
            zip(last.tolist(), self._by_joint, strict=True)
        ):
            wanted = allowed[index]
            origin = min(max(wanted if math.isnan(origin) else 0.0 if is_difference else origin, low), high)
            allowed[index] = value = min(max(wanted, low, origin - step), high, origin + step)
            if value != wanted:
                causes[index] = "step" if low < value < high else "position"
        result = np.array(allowed, np.float32)
        return result, {index: cause for index, cause in causes.items() if result[index] != action[index]}

    @cached_property
    def _by_joint(self) -> list[tuple[float, float, float, bool]]:
        """Plain numbers, since after a tick's sleep the caches are cold, and each NumPy call costs 20 us."""
        arrays = (self.low, self.high, self.max_step, self.is_difference)
        return list(zip(*(each.tolist() for each in arrays), strict=True))

    def resting(self, last: np.ndarray) -> np.ndarray:
        """The command that keeps the robot where `last` left it."""
        return np.where(self.is_difference, np.float32(0), last)


def choose_differences(safety: Safety, spec: PolicySpec, binding: Binding, traits: RobotTraits) -> np.ndarray:
    """Which actions [joints] are velocities or changes. It refuses to guess what a hold should send."""
    keys = binding.action_keys
    if safety.differences is not None:
        return np.isin(keys, [find_joint(name, keys) for name in safety.differences])
    kinds = dict(zip(keys, spec.joint_kinds(keys), strict=True))
    unknown = [key for key, kind in kinds.items() if kind is JointKind.UNKNOWN]
    if unknown and not (traits.holds_itself or traits.holds_positions):
        moves = [key for key, kind in kinds.items() if kind is JointKind.MOVE]
        which = f"{', '.join(moves)} among them" if moves else "even if there are none"
        remedy = f"List the velocities and changes, {which}: --differences, or `Safety(differences=[...])`."
        if traits.is_lerobots or not set(unknown) <= set(binding.state_keys):
            raise InputError(
                f"Is each of {', '.join(unknown)} a position, which a hold repeats, or a velocity, "
                f"which it must set to zero? {remedy}"
            )
        notify(f"{', '.join(unknown)}: held as positions, as the robot reports them by those names. {remedy}")
    return np.array([kind is JointKind.MOVE for kind in kinds.values()], bool)


def choose_limits(
    safety: Safety,
    spec: PolicySpec,
    calibrated: Mapping[str, tuple[float, float]],
    keys: list[str],
    is_difference: np.ndarray,
    start: np.ndarray,
    fps: float,
) -> Limits:
    """`start` is the measured pose [joints], NaN where a joint is not measured."""
    start = np.where(is_difference, 0, start)
    low, high = np.array([calibrated.get(key, (-np.inf, np.inf)) for key in keys], np.float32).T.copy()
    if spec.action_range is not None:
        low, high = spec.action_range.clip(low, high)
    # Inferred limits never force a move, so they stretch to where the robot stands.
    low, high = np.fmin(low, start), np.fmax(high, start)

    steps = (high - low) * _SPANS_A_SECOND / fps if spec.max_step is None else spec.max_step
    # Grippers are often commanded fully open or shut.
    arm_kinds = (JointKind.POSITION, JointKind.UNKNOWN) if spec.action_keys else (JointKind.POSITION,)
    by_name = replace(spec, differences=None).joint_kinds(keys)  # as the user may have overruled the policy
    is_arm = np.array([kind in arm_kinds for kind in by_name]) & ~is_difference
    max_step = np.where(is_arm, steps, np.inf)
    if isinstance(safety.max_step, Mapping):
        for name, step in safety.max_step.items():
            max_step[keys.index(find_joint(name, keys))] = step
    elif safety.max_step is not None:
        max_step[:] = safety.max_step

    for name, (lowest, highest) in safety.limits.items():
        index = keys.index(find_joint(name, keys))
        low[index], high[index] = lowest, highest
        if start[index] < lowest or start[index] > highest:
            raise InputError(
                f"{name} rests at {start[index]:g}, outside its limits, {lowest:g} to {highest:g}."
            )
    return Limits(low, high, max_step, is_difference)


def describe_untrained_state(state: np.ndarray, keys: Sequence[str], spec: PolicySpec) -> str | None:
    """What is amiss with a state [joints], if it lies outside what the policy was trained on."""
    if spec.state_range is None:
        return None
    low, high = spec.state_range
    outside = np.flatnonzero((state < low) | (state > high)).tolist()
    if not outside:
        return None
    listed = "; ".join(f"{keys[i]} is {state[i]:.3g}, not {low[i]:.3g} to {high[i]:.3g}" for i in outside)
    message = f"The robot's state is outside the range that the policy was trained on: {listed}."
    for convert, given, wanted in ((np.degrees, "radians", "degrees"), (np.radians, "degrees", "radians")):
        small = (np.abs(state if given == "radians" else spec.state_range)[..., outside] < 7).all()
        if small and ((convert(state) >= low) & (convert(state) <= high))[outside].all():
            return f"{message} The robot may be reporting {given} where the policy expects {wanted}."
    return message
