"""The node's parameters: the joints, their units, and the controller that takes the commands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node

from vlachunk.control.safety import Safety
from vlachunk.errors import InputError, is_number, require_choice, require_positive
from vlachunk.spec import PolicySpec, is_gripper, is_velocity_key, joint_name, position_key

_SCALES = {"radians": 1.0, "degrees": 180 / math.pi}
CONTROLLERS = ("trajectory", "position")


@dataclass(frozen=True)
class RosJoint:
    """One joint. The policy's value is `scale` times ROS's, plus `offset`."""

    key: str  # as the policy has it
    ros_name: str
    scale: float
    offset: float

    def to_policy(self, position: float) -> float:
        return self.scale * position + self.offset

    def to_ros(self, value: float) -> float:
        return (value - self.offset) / self.scale


@dataclass(frozen=True)
class NodeParameters:
    measured: Sequence[RosJoint]
    driven: Sequence[RosJoint]  # in the policy's order
    commanded: Sequence[RosJoint]  # the same, in the controller's order
    controller: str  # one of `CONTROLLERS`
    is_compressed: bool
    stale_after_s: float
    fps: float
    task: str
    safety: Safety


class _Reader:
    """Declares each parameter as read-only. YAML writes 30 and 30.0 alike, so the types are checked here."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def get[Value](self, name: str, default: Value, kind: type, meaning: str) -> Value:
        descriptor = ParameterDescriptor(description=meaning, read_only=True, dynamic_typing=True)
        value = self._node.declare_parameter(name, default, descriptor).value
        if value is not None and not (is_number(value) if kind is float else isinstance(value, kind)):
            wanted = {float: "a number", str: "text", bool: "true or false"}.get(kind, "a list")
            raise InputError(f"The parameter {name} must be {wanted}, not {value!r}.")
        return cast(Value, value)

    def number(self, name: str, meaning: str) -> float | None:
        return self.get(name, None, float, meaning)

    def names(self, name: str, meaning: str) -> list[str]:
        return list(map(str, self.get(name, cast(list[object] | None, None), list, meaning) or ()))


def read_parameters(node: Node, spec: PolicySpec) -> NodeParameters:
    reader = _Reader(node)
    driven_names = _driven_names(reader, spec)
    units = reader.get("policy_units", "", str, "of the policy's angles: radians or degrees")
    if units not in _SCALES:
        raise InputError("State the units of the policy's angles, with -p policy_units:=degrees or radians.")
    names = dict.fromkeys([*driven_names, *map(joint_name, spec.state_keys or ())])
    joints = {name: _read_joint(reader, name, units) for name in names}
    driven = [joints[name] for name in driven_names]

    controller = reader.get("controller", CONTROLLERS[0], str, "trajectory or position")
    require_choice("controller", controller, CONTROLLERS)
    by_ros_name = {joint.ros_name: joint for joint in driven}
    order = reader.names("controller_joints", "the joints as a position controller lists them")
    order = order or ([] if controller == "position" else list(by_ros_name))
    if sorted(order) != sorted(joint.ros_name for joint in driven) or len(by_ros_name) < len(driven):
        raise InputError(
            f"controller_joints must list each of {', '.join(by_ros_name)} once, in the controller's own "
            "order. A position controller needs it, as its commands have no names."
        )

    stale_after_s = reader.get(
        "stale_after_s", 0.25, float, "of silence on a topic, after which the robot holds"
    )
    require_positive("stale_after_s", stale_after_s)
    fps = Safety().choose_rate(reader.number("fps", "by default the policy's own rate, or 30"), spec)
    return NodeParameters(
        list(joints.values()),
        driven,
        [by_ros_name[name] for name in order],
        controller,
        reader.get("compressed", False, bool, "whether the cameras publish CompressedImage"),
        stale_after_s,
        fps,
        reader.get("task", "", str, "the first instruction"),
        _read_safety(reader, driven, fps),
    )


def _driven_names(reader: _Reader, spec: PolicySpec) -> list[str]:
    given = reader.names("joints", "in the policy's order, if its checkpoint does not name them")
    policy_names = list(map(joint_name, spec.action_keys or ()))
    if given and policy_names and given != policy_names:
        raise InputError(
            f"The policy names its joints: {', '.join(policy_names)}. Leave out `joints`, and give "
            "joint.NAME.ros_name for each that ROS calls something else."
        )
    if not (names := policy_names or given):
        raise InputError(
            "The policy does not name its joints, so list them in its order: -p joints:=[a,b,c]."
        )
    if any(map(is_velocity_key, names)) or any(spec.differences or ()):
        raise InputError("This policy gives velocities or changes, and the node commands only positions.")
    return names


def _read_joint(reader: _Reader, name: str, units: str) -> RosJoint:
    prefix = f"joint.{name}"
    scale = reader.number(f"{prefix}.scale", "the policy's units in one of ROS's")
    if scale is None and is_gripper(name):
        raise InputError(
            f"{name} is a gripper, which a policy often has in percent. State its units with "
            f"{prefix}.scale and {prefix}.offset: the policy's value is scale times ROS's, plus offset."
        )
    scale = _SCALES[units] if scale is None else scale
    offset = reader.get(f"{prefix}.offset", 0.0, float, "the policy's value where ROS's is zero")
    if scale == 0 or not math.isfinite(scale + offset):
        raise InputError(f"{prefix}.scale and {prefix}.offset must be finite, and the scale must not be 0.")
    ros_name = reader.get(f"{prefix}.ros_name", name, str, "its name in joint_states")
    return RosJoint(position_key(name), ros_name, scale, offset)


def _read_safety(reader: _Reader, joints: Sequence[RosJoint], fps: float) -> Safety:
    """Read the limits, and convert them from ROS's units to the policy's."""
    limits = {}
    steps = {}
    for joint in joints:
        prefix = f"joint.{joint_name(joint.key)}"
        lowest, highest = (reader.number(f"{prefix}.{end}_position", "a limit") for end in ("min", "max"))
        if lowest is not None or highest is not None:
            if lowest is None or highest is None or lowest > highest:
                raise InputError(f"Give {prefix}.min_position and a {prefix}.max_position that is above it.")
            limits[joint.key] = sorted(map(joint.to_policy, (lowest, highest)))
        if (speed := reader.number(f"{prefix}.max_velocity", "a second")) is not None:
            require_positive(f"{prefix}.max_velocity", speed)
            steps[joint.key] = abs(joint.scale) * speed / fps
    is_forced = reader.get("force", False, bool, "run from a state unlike the policy's training")
    return Safety(limits=limits, max_step=steps or None, differences=[], refuse_untrained_state=not is_forced)
