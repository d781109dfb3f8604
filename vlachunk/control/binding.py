"""Matching a policy's joints and cameras to a robot's, and choosing each joint's limits."""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType

import numpy as np

from vlachunk.control.safety import Safety
from vlachunk.errors import InputError, describe_unknown
from vlachunk.hardware import Range, RobotSpec, Unit
from vlachunk.observations import ObservationReader, is_joint_key, renamed_cameras, require_environment
from vlachunk.spec import PolicySpec, is_gripper, is_position_key, is_velocity_key, joint_name
from vlachunk.types import IMAGE_PREFIX

_HOW_TO_RENAME = """To match names, give a rename map: --rename_map='{"robot name": "policy name"}'."""
_UNITS_PER_DEGREE = {Unit.DEGREES: 1.0, Unit.PERCENT: 1.0, Unit.RADIANS: math.radians(1)}
_DEGREES_PER_S = 300.0  # which is about an SO-101's own best
_SPANS_A_SECOND = 1.5
FALLBACK_SPEED = 2.0  # units a second, which is slow even in radians
FALLBACK_VELOCITY = 1.0  # units, which is a walk in m/s
_TOLERANCE_DEGREES = 2.0
_MAX_SAG_TOLERANCES = 5
MAX_RADIANS = 7.0  # a turn, and a margin
_TURNS = (2 * math.pi, 360.0)
_MAX_TURNS = 5  # that a trained range spans, with its margins, if its angle wraps
_GRIPPER_START_SPANS = 10  # by which a gripper may start outside its trained range
_UNLIMITED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Joint:
    """One of the policy's actions. Values are in the robot's unit, and no limit is an infinite one."""

    key: str  # by which the robot takes it
    measured_by: str | None  # the key of its reading
    is_delta: bool  # a velocity or a difference, which is zero at rest, and not a position
    unit: Unit | None
    is_gripper: bool
    robot_range: Range  # as the robot's calibration or driver states it
    low: float = -math.inf
    high: float = math.inf
    leader_range: Range = _UNLIMITED
    max_step: float = math.inf  # in a tick. For a delta, it is the size of the command
    tolerance: float = _TOLERANCE_DEGREES  # a small distance for this joint: 2 degrees, or the like
    has_given_range: bool = False  # by the user
    has_fallback_limit: bool = False  # as nothing says how fast it may go
    step_origin: str = ""  # where `max_step` came from, for messages

    @cached_property
    def noise(self) -> float:
        """The most by which a reading changes while the joint is still."""
        return self.tolerance / 4

    @cached_property
    def max_sag(self) -> float:
        """The most by which a loaded joint rests short of its command. Any further, and it is blocked."""
        return _MAX_SAG_TOLERANCES * self.tolerance

    def describe_range_origin(self, end: float) -> str:
        """Say where one end of the joint's range came from."""
        if self.has_given_range:
            return "--limits, or `Safety(limits=...)`"
        return "the robot's own range" if end in self.robot_range else "the policy's training data"

    def can_reach(self, position: float) -> bool:
        return self.robot_range[0] - self.max_sag <= position <= self.robot_range[1] + self.max_sag


@dataclass(frozen=True, eq=False)
class Binding:
    policy: PolicySpec
    robot: RobotSpec
    fps: float
    joints: tuple[Joint, ...]  # in the policy's order, like the next
    state_keys: tuple[str, ...]
    cameras: Mapping[str, str]  # the policy's name: the robot's

    @cached_property
    def action_keys(self) -> list[str]:
        return [joint.key for joint in self.joints]

    def make_reader(self) -> ObservationReader:
        measured = enumerate(None if joint.is_delta else joint.measured_by for joint in self.joints)
        return ObservationReader(
            self.state_keys, {index: key for index, key in measured if key}, self.cameras
        )

    def describe_untrained_state(self, state: np.ndarray) -> str | None:
        """Say what is wrong with a state [joints] that is unlike the policy's training.

        A joint may sag a little past its trained range, and a gripper may have been left wide open.
        """
        if (trained := self.policy.state_range) is None:
            return None
        low, high = trained
        keys = self.state_keys
        margins = np.zeros(len(keys))
        arm = [not is_gripper(key) for key in keys]
        may_be_radians = (
            np.abs(state[arm]).max(initial=0) < MAX_RADIANS < np.abs(trained[:, arm]).max(initial=0)
        )
        for joint in self.joints:
            if joint.measured_by in keys and not joint.is_delta:
                index = keys.index(joint.measured_by)
                wide_open = _GRIPPER_START_SPANS * (high[index] - low[index])
                margins[index] = wide_open if joint.is_gripper else 0 if may_be_radians else joint.max_sag
        outside = np.flatnonzero((state < low - margins) | (state > high + margins)).tolist()
        if not outside:
            return None
        listed = "; ".join(f"{keys[i]} is {state[i]:.3g}, not {low[i]:.3g} to {high[i]:.3g}" for i in outside)
        message = f"The robot's state is outside the range that the policy was trained on: {listed}."
        for convert, given, wanted in (
            (np.degrees, "radians", "degrees"),
            (np.radians, "degrees", "radians"),
        ):
            small = (np.abs(state if given == "radians" else trained)[..., outside] < MAX_RADIANS).all()
            if small and ((convert(state) >= low) & (convert(state) <= high))[outside].all():
                return f"{message} The robot may be reporting {given} where the policy expects {wanted}."
        return message

    @property
    def order_notice(self) -> str | None:
        """A notice for a policy that names no joints, and so gets the robot's order as in LeRobot."""
        if not self.policy.action_keys and len(self.joints) > 1:
            return f"The policy has no names for these, so they go by order: {', '.join(self.action_keys)}."
        if not _state_names(self.policy) and len(self.state_keys) > 1:
            return f"The policy does not name its state, so that goes by order: {', '.join(self.state_keys)}."
        return None


def bind(
    policy: PolicySpec,
    robot: RobotSpec,
    fps: float,
    safety: Safety,
    rename_map: Mapping[str, str] | None = None,
) -> Binding:
    """Match the policy's joints and cameras to the robot's. A policy that names none takes them all."""
    names = renamed([*robot.state_keys, *robot.shapes, *robot.action_keys], rename_map or {})
    action_keys, state_keys = _match_joints(policy, robot, names)
    cameras = _match_cameras(policy, robot, names)
    require_environment(robot.environment_shape, policy)
    delta_keys = _find_delta_keys(policy, robot, action_keys, safety)
    readings = {joint_name(names[key]): key for key in robot.state_keys}
    joints = []
    for key in action_keys:
        measured_by = key if key in robot.state_keys else readings.get(joint_name(names[key]))
        grips = is_gripper(key) or is_gripper(names[key])
        robot_range = robot.ranges.get(key, _UNLIMITED)
        joints.append(Joint(key, measured_by, key in delta_keys, robot.units.get(key), grips, robot_range))
    joints = list(_with_ranges(joints, policy, safety))
    joints = list(_with_steps(joints, policy, robot, safety, fps, state_keys))
    return Binding(policy, robot, fps, tuple(joints), tuple(state_keys), MappingProxyType(cameras))


def require_same_robot(binding: Binding, other: Binding) -> None:
    """Check that two policies use the robot alike, so that they can share a connection and a recording."""
    for what, ours, theirs in (
        ("joints", binding.action_keys, other.action_keys),
        ("states", list(binding.state_keys), list(other.state_keys)),
        ("rates", binding.fps, other.fps),
        (
            "velocities",
            *([joint.key for joint in side.joints if joint.is_delta] for side in (binding, other)),
        ),
    ):
        if ours != theirs:
            raise InputError(
                f"The policies must use the robot alike, but their {what} are {ours} and {theirs}."
            )


def renamed(keys: Sequence[str], rename_map: Mapping[str, str]) -> dict[str, str]:
    """Map each of the robot's keys to the policy's name for it."""
    require_rename_map(rename_map)
    names = {key: key for key in keys}
    for source, target in rename_map.items():
        for key in _keys_named(source.removeprefix(IMAGE_PREFIX), names, "name in the rename map"):
            names[key] = target.removeprefix(IMAGE_PREFIX)
    if len(set(map(joint_name, names.values()))) < len(set(map(joint_name, names))):
        raise InputError(f"The rename map gives two of the robot's parts one name: {list(names.values())}.")
    return names


def require_rename_map(rename_map: object) -> None:
    pairs = rename_map.items() if isinstance(rename_map, Mapping) else [(None,)]
    if not all(isinstance(name, str) for pair in pairs for name in pair):
        raise InputError(f"The rename map must map names to names, unlike {rename_map!r}.")


def _keys_named(name: str, keys: Collection[str], kind: str = "joint") -> list[str]:
    if found := [key for key in keys if joint_name(key) == joint_name(str(name))]:
        return found
    raise InputError(describe_unknown(kind, name, keys))


def _by_key[Value](given: Mapping[str, Value], keys: Sequence[str]) -> dict[str, Value]:
    return {key: value for name, value in given.items() for key in _keys_named(name, keys)}


def _state_names(policy: PolicySpec) -> Sequence[str]:
    names = policy.state_keys or policy.action_keys or ()
    return names if policy.state_size in (None, len(names)) else ()


def _match_joints(
    policy: PolicySpec, robot: RobotSpec, names: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Return the robot's keys for the policy's actions, and for its state."""
    takes = {joint_name(names[key]): key for key in robot.action_keys}
    reports = {joint_name(names[key]): key for key in robot.state_keys}
    actions = list(map(joint_name, policy.action_keys or ()))
    states = list(map(joint_name, _state_names(policy)))
    unmatched = {
        "The robot does not take": [name for name in actions if name not in takes],
        "The policy does not drive": [name for name in takes if actions and name not in actions],
        "The robot does not report": [name for name in states if name not in reports],
    }
    if any(unmatched.values()):
        listed = " ".join(f"{what} {', '.join(items)}." for what, items in unmatched.items() if items)
        raise InputError(
            f"{listed} The policy drives {actions}; the robot takes {list(takes)} "
            f"and reports {list(reports)}. {_HOW_TO_RENAME}"
        )
    action_keys = [takes[name] for name in actions] or _sized("takes", robot.action_keys, policy.action_size)
    state_keys = [reports[name] for name in states] or _sized("reports", robot.state_keys, policy.state_size)
    return action_keys, state_keys


def _sized(verb: str, keys: Sequence[str], size: int | None) -> list[str]:
    """Return all of the keys, or else those that LeRobot would record, whichever has the policy's size."""
    for choice in (list(keys), list(filter(is_joint_key, keys)), []):
        if size in (None, len(choice)):
            return choice
    raise InputError(f"The policy has {size} joints, but the robot {verb} {len(keys)}: {list(keys)}.")


def _match_cameras(policy: PolicySpec, robot: RobotSpec, names: Mapping[str, str]) -> dict[str, str]:
    cameras = renamed_cameras({names[key]: key for key in robot.shapes}, policy)
    for name, shape in policy.cameras.items():
        if name not in cameras:
            raise InputError(
                f"The robot lacks the camera {name!r}. The policy needs {list(policy.cameras)}; "
                f"it has {list(cameras)}. {_HOW_TO_RENAME}"
            )
        if (robot_shape := robot.shapes[cameras[name]]) != tuple(shape) and not policy.resizes:
            height, width = shape[:2]
            remedy = f"Give it `width: {width}, height: {height}` in --robot.cameras."
            if robot.is_simulated:
                remedy = (
                    "Have the scene draw that size. In LeRobot's scenes, give "
                    f"--env.observation_height={height} --env.observation_width={width}. "
                    "In others, give its own arguments as --env-options."
                )
            raise InputError(
                f"The camera {name!r} has shape {robot_shape}, but the policy needs {shape}. {remedy}"
            )
    return {name: cameras[name] for name in policy.cameras or cameras}


def _find_delta_keys(policy: PolicySpec, robot: RobotSpec, keys: list[str], safety: Safety) -> set[str]:
    """Return the keys that a hold sets to zero. Refuse a joint if nothing states its kind."""
    listed = {key for name in safety.differences or () for key in _keys_named(name, keys)}
    delta_keys = set()
    unknown = []
    for index, key in enumerate(keys):
        policy_key = policy.action_keys[index] if policy.action_keys else ""
        is_trained_delta = is_velocity_key(policy_key) or bool(
            policy.differences and policy.differences[index]
        )
        if robot.differences is not None:
            is_delta = key in robot.differences
            disagrees = key in listed and not is_delta
        elif is_velocity_key(key):
            is_delta = True
            disagrees = is_position_key(policy_key)
        elif is_position_key(key):
            # LeRobot records only keys with a suffix, so a robot may take a move as "x.pos".
            is_delta = key in listed and key not in robot.state_keys
            disagrees = not is_delta and (key in listed or (is_trained_delta and safety.differences is None))
        else:
            is_delta = key in listed or is_trained_delta
            disagrees = False
            is_listed_in_full = safety.differences is not None or policy.differences is not None
            if not (is_delta or is_listed_in_full or robot.holds_positions):
                unknown.append(key)
        if disagrees:
            raise InputError(
                f"The robot takes {key} as {'a velocity' if is_delta else 'a position'}, but "
                f"{'`differences`' if key in listed else 'the policy'} says otherwise. Check the rename "
                "map, and list only velocities and changes: --differences, or `Safety(differences=[...])`."
            )
        if is_delta:
            delta_keys.add(key)
    if unknown:
        in_a_scene = ' A scene can state metadata["control_mode"] instead.' * robot.is_simulated
        raise InputError(
            f"Is each of {', '.join(unknown)} a position, which a hold repeats, or a velocity or change, "
            "which it must set to zero? List those of the second kind, even if there are none: "
            f"--differences, or `Safety(differences=[...])`.{in_a_scene}"
        )
    return delta_keys


def _with_ranges(joints: list[Joint], policy: PolicySpec, safety: Safety) -> Iterator[Joint]:
    given = _by_key(safety.limits, [joint.key for joint in joints])
    for index, joint in enumerate(joints):
        low, high = joint.robot_range
        if joint.key in given:
            low, high = given[joint.key]
        elif policy.action_range is not None:
            low, high = policy.action_range[:, index].clip(low, high)
        if joint.is_delta and not low <= 0 <= high and joint.key in given:
            raise InputError(f"{joint.key} rests at 0, outside its limits, {low:g} to {high:g}.")
        limits = float(low), float(high)
        # An operator may show what training lacked, as far as the robot itself can go.
        leader_range = limits if joint.key in given or joint.robot_range == _UNLIMITED else joint.robot_range
        joint = replace(joint, leader_range=leader_range, has_given_range=joint.key in given)
        yield replace(joint, low=limits[0], high=limits[1])


def _with_steps(
    joints: list[Joint],
    policy: PolicySpec,
    robot: RobotSpec,
    safety: Safety,
    fps: float,
    state_keys: list[str],
) -> Iterator[Joint]:
    keys = [joint.key for joint in joints]
    given = safety.max_step or {}
    given = _by_key(given, keys) if isinstance(given, Mapping) else dict.fromkeys(keys, given)
    spans = _spans(joints, policy, state_keys)
    for index, joint in enumerate(joints):
        origin = "the policy's training data"
        if joint.key in given:
            step = float(given[joint.key])
            origin = "--max-step, or `Safety(max_step=...)`"
        elif joint.is_delta:
            is_bounded = robot.is_simulated or joint.has_given_range or math.isfinite(joint.high - joint.low)
            step = math.inf if is_bounded else FALLBACK_VELOCITY
            joint = replace(joint, has_fallback_limit=not is_bounded)
        elif joint.unit:
            step = _DEGREES_PER_S * _UNITS_PER_DEGREE[joint.unit] / fps
            origin = f"the default of {step * fps:.3g} {joint.unit} a second"
        elif robot.is_simulated:
            step = joint.high - joint.low  # a scene's own physics limits its speed
        elif _may_wrap(joint):
            raise InputError(
                f"{joint.key} spans a whole turn, so it may wrap around, and a speed limit would then spin "
                f"it the long way. Give its limit, or inf if it wraps: --max-step='{{{joint.key}: .inf}}', "
                "or `Safety(max_step=...)`."
            )
        elif policy.max_step is not None:
            step = float(policy.max_step[index])
        elif joint.key in spans:
            step = _SPANS_A_SECOND * spans[joint.key] / fps
            origin = f"the default of {_SPANS_A_SECOND:g} times its range a second"
        else:
            step = FALLBACK_SPEED / fps
            joint = replace(joint, has_fallback_limit=True)
        if not (joint.is_delta or joint.measured_by) and step < joint.high - joint.low:
            raise InputError(
                f"The robot does not report {joint.key}, so its first command could leap. Rename the reading "
                f"that measures it, with --rename_map, or let it leap: --max-step='{{{joint.key}: .inf}}', "
                "or `Safety(max_step=...)`."
            )
        tolerance = _tolerance(joint, step, spans.get(joint.key))
        yield replace(joint, max_step=step, step_origin=origin, tolerance=tolerance)


def _tolerance(joint: Joint, max_step: float, span: float | None) -> float:
    """Return 2 degrees in the joint's unit. With no unit, its span or its speed limit gives the scale."""
    if joint.is_delta:
        return min(joint.high - joint.low, 2 * max_step) / 50
    if joint.unit:
        return _TOLERANCE_DEGREES * _UNITS_PER_DEGREE[joint.unit]
    if span is None:
        return min(max_step / 2, _TOLERANCE_DEGREES)
    return min(span / 50, max(_TOLERANCE_DEGREES, span / 200))  # the last is for an encoder's raw counts


def _spans(joints: list[Joint], policy: PolicySpec, state_keys: list[str]) -> dict[str, float]:
    """Return how far each position is known to travel, and at least the median over the joints."""
    trained = {}
    if policy.state_range is not None:
        trained = dict(zip(state_keys, np.ptp(policy.state_range, axis=0).tolist(), strict=True))
    spans = {}
    for joint in joints:
        span = joint.high - joint.low
        span = span if math.isfinite(span) else trained.get(joint.measured_by or "", 0)
        if span and not joint.is_delta:
            spans[joint.key] = span
    return {key: max(span, statistics.median(spans.values())) for key, span in spans.items()}


def _may_wrap(joint: Joint) -> bool:
    """Return whether an angle may wrap around. A motor's position cannot, but a hand's orientation may."""
    span = joint.high - joint.low
    is_doubtful = not (is_position_key(joint.key) or joint.has_given_range)
    return is_doubtful and any(turn <= span < _MAX_TURNS * turn for turn in _TURNS)
