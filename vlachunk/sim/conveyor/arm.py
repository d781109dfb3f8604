"""The arm's joints and kinematics. Angles are degrees; the gripper runs from 0 (closed) to 100."""

import math

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
JOINT_KEYS = tuple(f"{joint}.pos" for joint in JOINTS)
OPEN, CLOSED = 100.0, 0.0
JAW_TRAVEL_M = 0.03

_SHOULDER_RADIUS_M, _SHOULDER_HEIGHT_M = 0.03, 0.11
_UPPER_ARM_M, _FOREARM_M, _HAND_M = 0.116, 0.135, 0.11
_HIGHEST_RISE_M, _SHORTEST_RUN_M = 0.2, 0.03  # of the wrist, from the shoulder


def joints_for(x: float, y: float, z: float) -> list[float]:
    """The five arm angles that put the grasp point at (x, y, z) metres, or as near as the arm reaches.

    The hand points down, with its jaws closing across the belt.
    """
    pan = -math.atan2(y, x)
    rise = min(max(z + _HAND_M - _SHOULDER_HEIGHT_M, 0.0), _HIGHEST_RISE_M)
    longest_run = math.sqrt((0.99 * (_UPPER_ARM_M + _FOREARM_M)) ** 2 - rise**2)
    run = min(max(math.hypot(x, y) - _SHOULDER_RADIUS_M, _SHORTEST_RUN_M), longest_run)
    bend = math.acos((run**2 + rise**2 - _UPPER_ARM_M**2 - _FOREARM_M**2) / (2 * _UPPER_ARM_M * _FOREARM_M))
    lift = math.atan2(run, rise) - math.atan2(
        _FOREARM_M * math.sin(bend), _UPPER_ARM_M + _FOREARM_M * math.cos(bend)
    )
    elbow = bend - math.pi / 2
    return [math.degrees(angle) for angle in (pan, lift, elbow, math.pi / 2 - lift - elbow, pan)]
