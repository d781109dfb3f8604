"""Evaluate your own policy in your own MuJoCo scene: a puck has to catch a target that circles.

Run `python examples/own_scene.py OUT`. The same from the command line, in this folder, with two workers:

    vlachunk eval --policy own_scene:Chaser --env own_scene:Puck-v0 --pass-ms 0 10 40 160 --workers 2

It draws with MuJoCo's own renderer. Without a display the command finds a backend, and the script needs
MUJOCO_GL set to osmesa or egl.
"""

import sys
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np

import vlachunk

RATE_HZ, SIZE = 20, 64
VIEW_M = 2 * np.tan(np.radians(30))  # the width of floor that the camera sees


class PuckEnv(gym.Env):
    metadata = {  # noqa: RUF012
        "render_modes": [],
        "render_fps": RATE_HZ,
        "action_names": ["x", "y"],
        "control_mode": "position",
    }

    def __init__(self, speed_m_s: float = 0.2) -> None:
        self.model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("puck.xml")))
        self.model.vis.quality.shadowsize = 0  # shadows are slow without a GPU
        self.data, self.renderer = mujoco.MjData(self.model), mujoco.Renderer(self.model, SIZE, SIZE)
        self.speed_m_s = speed_m_s
        self.action_space = gym.spaces.Box(-0.5, 0.5, (2,))
        pixels = gym.spaces.Dict({"top": gym.spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8)})
        self.observation_space = gym.spaces.Dict({"pixels": pixels, "agent_pos": gym.spaces.Box(-1, 1, (2,))})

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.radius_m, self.phase = self.np_random.uniform((0.2, 0), (0.4, 2 * np.pi))
        return self._observe(), {"task": "Catch the green target."}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.data.ctrl[:] = action
        mujoco.mj_step(self.model, self.data, round(1 / RATE_HZ / self.model.opt.timestep))
        observation = self._observe()
        caught = bool(np.linalg.norm(self.data.qpos - self.data.mocap_pos[0, :2]) < 0.06)
        return observation, float(caught), caught, False, {"is_success": caught}

    def expert_plan(self, steps: int) -> np.ndarray:
        """Only `vlachunk collect` needs this. It heads for where the target is now."""
        return np.tile(self.data.mocap_pos[0, :2], (steps, 1))

    def close(self) -> None:
        self.renderer.close()

    def _observe(self) -> dict:
        angle = self.phase + self.speed_m_s * self.data.time / self.radius_m
        self.data.mocap_pos[0, :2] = self.radius_m * np.cos(angle), self.radius_m * np.sin(angle)
        mujoco.mj_forward(self.model, self.data)
        self.renderer.update_scene(self.data, "top")
        return {"pixels": {"top": self.renderer.render()}, "agent_pos": self.data.qpos.astype(np.float32)}


class Chaser:
    """Heads for where the camera last saw green."""

    def predict(self, observation: dict, task: str) -> vlachunk.Chunk:
        red, green, blue = observation["pixels"]["top"].astype(int).transpose(2, 0, 1)
        row, column = np.argwhere(green > np.maximum(red, blue) + 30).mean(0) + 0.5
        target = np.array([column / SIZE - 0.5, 0.5 - row / SIZE]) * VIEW_M
        return vlachunk.Chunk(np.tile(target, (16, 1)))

    def reset(self) -> None:
        pass


gym.register("Puck-v0", PuckEnv, max_episode_steps=2 * RATE_HZ)

if __name__ == "__main__":
    results = vlachunk.evaluate(Chaser(), "Puck-v0", pass_ms=[0, 10, 40, 160], episodes=10, out=sys.argv[1])
    for condition in results["conditions"]:
        print(f"{condition['pass_ms']:g} ms a pass: {condition['success_rate']:.0%}")
