"""The conveyor's physics: an arm, a belt and three cubes, with no notion of a task."""

from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from vlachunk.files import bundled
from vlachunk.sim.conveyor.arm import JAW_TRAVEL_M, JOINTS, OPEN
from vlachunk.sim.conveyor.cameras import RayCamera
from vlachunk.types import Observation, finite_array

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


class Snapshot(NamedTuple):
    """Enough to draw a moment later."""

    qpos: np.ndarray
    belt_travel_m: float


class ConveyorWorld:
    def __init__(self) -> None:
        self.model = mujoco.MjModel.from_xml_path(str(bundled("envs", "conveyor.xml")))
        self.data = mujoco.MjData(self.model)
        self.joint_low, self.joint_high = (
            (self.model.actuator_ctrlrange[:6].T / _UNITS_TO_SI).round(3).astype(np.float32)
        )
        self._servo_qpos = self.model.jnt_qposadr[self.model.actuator_trnid[:, 0]]
        self._belt = self.data.joint("belt")
        self._belt_speed_m_s = 0.0
        self._cube_names: dict[str, str] = {}
        self._cameras = {name: RayCamera(self.model, name, *shape[:2]) for name, shape in CAMERAS.items()}

    def reset(self, joints: Sequence[float], cubes: dict[str, np.ndarray], belt_speed_m_s: float) -> None:
        """Start afresh. `cubes` maps three colours to (x m, y m, yaw rad) on the belt."""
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
        limited = finite_array("The action", targets, JOINTS, rows=False).clip(
            self.joint_low, self.joint_high
        )
        self.data.ctrl[:6] = limited * _UNITS_TO_SI
        self.data.ctrl[6] = self.data.ctrl[5]
        return limited

    def step(self, steps: int) -> None:
        self._belt.qpos[0], self._belt.qvel[0] = 0.0, self._belt_speed_m_s
        mujoco.mj_step(self.model, self.data, steps)
        # mj_step leaves body and camera poses one step behind qpos.
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_camlight(self.model, self.data)

    def observe(self) -> Observation:
        return {"pixels": {name: self.frame(name) for name in self._cameras}, "agent_pos": self.joints}

    def frame(self, camera: str) -> np.ndarray:
        return self._cameras[camera].render(self.data)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.data.qpos.copy(), self._belt_speed_m_s * self.data.time)

    @property
    def joints(self) -> np.ndarray:
        """Measured positions, float32 [6]."""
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
