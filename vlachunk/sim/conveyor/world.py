"""The conveyor's physics: an arm, a belt and three cubes, with no notion of a task.

Angles are degrees, and the gripper runs from 0 (closed) to 100. The cameras cast rays, and so need no OpenGL.
"""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from vlachunk.files import bundled
from vlachunk.observations import finite_array
from vlachunk.types import SceneObservation

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
JOINT_KEYS = tuple(f"{joint}.pos" for joint in JOINTS)
OPEN = 100.0
CLOSED = 0.0
JAW_TRAVEL_M = 0.03

_SHOULDER_RADIUS_M = 0.03
_SHOULDER_HEIGHT_M = 0.11
_UPPER_ARM_M = 0.116
_FOREARM_M = 0.135
_HAND_M = 0.11
_HIGHEST_RISE_M, _SHORTEST_RUN_M = 0.2, 0.03  # of the wrist, from the shoulder
SKY_RGB = (214, 222, 232)
_FAR_M = 3.0
# Later MuJoCo releases take a required `normal` output, which 3.3 does not have.
_NO_NORMALS = {"normal": None} if "normal" in mujoco.mj_multiRay.__doc__ else {}
RATE_HZ = 30
STEPS_PER_TICK = 10
CAMERAS = {"front": (48, 64, 3), "wrist": (48, 48, 3)}
BELT_X_M = 0.17
CUBE_REST_Z_M = 0.0325

_RGB = {
    "red": (0.88, 0.16, 0.14),
    "green": (0.15, 0.72, 0.25),
    "blue": (0.15, 0.38, 0.95),
    "yellow": (0.98, 0.83, 0.12),
}
_UNITS_TO_SI = np.array([np.pi / 180] * 5 + [JAW_TRAVEL_M / OPEN])


def joints_for(x: float, y: float, z: float) -> list[float]:
    """Return the five arm angles that put the grasp point at (x, y, z) metres, or as near as the arm reaches.

    The hand points down, with its jaws closing across the belt.
    """
    pan = -math.atan2(y, x)
    rise = min(max(z + _HAND_M - _SHOULDER_HEIGHT_M, 0.0), _HIGHEST_RISE_M)
    longest_run = math.sqrt((0.99 * (_UPPER_ARM_M + _FOREARM_M)) ** 2 - rise**2)
    run = min(max(math.hypot(x, y) - _SHOULDER_RADIUS_M, _SHORTEST_RUN_M), longest_run)
    bend = math.acos((run**2 + rise**2 - _UPPER_ARM_M**2 - _FOREARM_M**2) / (2 * _UPPER_ARM_M * _FOREARM_M))
    inner = math.atan2(_FOREARM_M * math.sin(bend), _UPPER_ARM_M + _FOREARM_M * math.cos(bend))
    lift = math.atan2(run, rise) - inner
    elbow = bend - math.pi / 2
    return [math.degrees(angle) for angle in (pan, lift, elbow, math.pi / 2 - lift - elbow, pan)]


def copy_for_rays(model: mujoco.MjModel) -> mujoco.MjModel:
    """Return a copy for `cast_rays`, without the bounding volumes with which MuJoCo 3.3 misses some hits."""
    shapes = copy.copy(model)
    shapes.body_bvhadr[:] = -1
    return shapes


def cast_rays(
    model: mujoco.MjModel, data: mujoco.MjData, origin: np.ndarray, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Cast rays [n, 3] from one point. Return the geoms hit [n] (-1 for none), and the distances [n]."""
    count = len(directions)
    geoms = np.empty(count, np.int32)
    distances = np.empty(count)
    mujoco.mj_multiRay(
        model,
        data,
        pnt=origin,
        vec=directions.ravel(),
        geomgroup=None,
        flg_static=True,
        bodyexclude=-1,
        geomid=geoms,
        dist=distances,
        nray=count,
        cutoff=_FAR_M,
        **_NO_NORMALS,
    )
    return geoms, distances


def palette(model: mujoco.MjModel) -> np.ndarray:
    """Return each geom's colour and then the sky's, which has index -1, as uint8 [geoms + 1, 3]."""
    return np.vstack([model.geom_rgba[:, :3] * 255, SKY_RGB]).astype(np.uint8)


class RayCamera:
    """One of the model's cameras, rendered in flat colours."""

    def __init__(self, model: mujoco.MjModel, name: str, height: int, width: int) -> None:
        self.shape = (height, width, 3)
        self._model = model
        self._shapes = copy_for_rays(model)
        self._id = model.camera(name).id
        focal_px = height / 2 / np.tan(np.radians(model.cam_fovy[self._id]) / 2)
        right, up = np.meshgrid(np.arange(width) - (width - 1) / 2, (height - 1) / 2 - np.arange(height))
        rays = np.stack([right, up, np.full_like(up, -focal_px)], axis=-1).reshape(-1, 3)
        self._rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)

    def rays(self, data: mujoco.MjData) -> tuple[np.ndarray, np.ndarray]:
        """Return the camera's position [3], and a unit direction for each pixel [height * width, 3]."""
        return data.cam_xpos[self._id].copy(), self._rays @ data.cam_xmat[self._id].reshape(3, 3).T

    def render(self, data: mujoco.MjData) -> np.ndarray:
        """Return the image as uint8 [height, width, 3]."""
        geoms, _ = cast_rays(self._shapes, data, *self.rays(data))
        return palette(self._model).take(geoms, axis=0).reshape(self.shape)


class Snapshot(NamedTuple):
    """The state that is needed to draw a moment later."""

    qpos: np.ndarray
    belt_travel_m: float


class ConveyorWorld:
    def __init__(self) -> None:
        self.model = mujoco.MjModel.from_xml_path(str(bundled("envs", "conveyor.xml")))
        self.data = mujoco.MjData(self.model)
        ranges = self.model.actuator_ctrlrange[:6].T / _UNITS_TO_SI
        self.joint_low, self.joint_high = (ranges).round(3).astype(np.float32)
        self._servo_qpos = self.model.jnt_qposadr[self.model.actuator_trnid[:, 0]]
        self._belt = self.data.joint("belt")
        self._belt_speed_m_s = 0.0
        self._cube_names: dict[str, str] = {}
        self._cameras = {name: RayCamera(self.model, name, *shape[:2]) for name, shape in CAMERAS.items()}

    def reset(self, joints: Sequence[float], cubes: dict[str, np.ndarray], belt_speed_m_s: float) -> None:
        """Reset the world. `cubes` maps three colours to (x in m, y in m, yaw in rad) on the belt."""
        mujoco.mj_resetData(self.model, self.data)
        self.command(joints)
        self.data.qpos[self._servo_qpos] = self.data.ctrl
        self._belt_speed_m_s = belt_speed_m_s
        self._cube_names = {color: f"cube{index}" for index, color in enumerate(cubes)}
        for color, (x, y, yaw) in cubes.items():
            name = self._cube_names[color]
            self.model.geom(name).rgba[:3] = _RGB[color]
            self.data.joint(name).qpos = [x, y, CUBE_REST_Z_M, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]
            self.data.joint(name).qvel[1] = -belt_speed_m_s
        mujoco.mj_forward(self.model, self.data)

    def command(self, targets: Sequence[float] | np.ndarray) -> np.ndarray:
        """Set the servos' targets [6], and return them as limited to the joints' ranges."""
        checked = finite_array("The action", targets, JOINTS, rows=False)
        limited = checked.clip(self.joint_low, self.joint_high)
        self.data.ctrl[:6] = limited * _UNITS_TO_SI
        self.data.ctrl[6] = self.data.ctrl[5]
        return limited

    def step(self, steps: int) -> None:
        self._belt.qpos[0] = 0.0
        self._belt.qvel[0] = self._belt_speed_m_s
        mujoco.mj_step(self.model, self.data, steps)
        # mj_step leaves body and camera poses one step behind qpos.
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_camlight(self.model, self.data)

    def observe(self) -> SceneObservation:
        return {"pixels": {name: self.frame(name) for name in self._cameras}, "agent_pos": self.joints}

    def frame(self, camera: str) -> np.ndarray:
        return self._cameras[camera].render(self.data)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.data.qpos.copy(), self._belt_speed_m_s * self.data.time)

    @property
    def joints(self) -> np.ndarray:
        """The measured positions, float32 [6]."""
        positions = self.data.qpos[self._servo_qpos]
        positions[5] = positions[5:].mean()
        return (positions[:6] / _UNITS_TO_SI).astype(np.float32).clip(self.joint_low, self.joint_high)

    @property
    def grasp_point(self) -> np.ndarray:
        return self.data.site("grasp").xpos.copy()

    @property
    def colors(self) -> tuple[str, ...]:
        return tuple(self._cube_names)

    def cube_position(self, color: str) -> np.ndarray:
        return self.data.joint(self._cube_names[color]).qpos[:3].copy()

    def cube_speed_m_s(self, color: str) -> float:
        return float(np.linalg.norm(self.data.joint(self._cube_names[color]).qvel[:3]))

    def push_cube(self, color: str, force_n: np.ndarray) -> None:
        """Apply a horizontal force [2] until it is set again."""
        self.data.body(self._cube_names[color]).xfrc_applied[:2] = force_n

    def bin_position(self, side: str) -> np.ndarray:
        return self.model.body(f"{side}_bin").pos.copy()
