"""A scene and a policy that take no time, for evaluations in any process."""

import os
import signal

import gymnasium as gym
import numpy as np

from vlachunk import Chunk


class Line(gym.Env):
    """A point moves along a line, and succeeds by passing a goal within 30 ticks."""

    metadata = {  # noqa: RUF012
        "render_modes": [],
        "render_fps": 10,
        "action_names": ["delta_x", "grip"],
        "control_mode": ["delta", "position"],
    }
    action_space = gym.spaces.Box(-1, 1, (2,))
    observation_space = gym.spaces.Dict(
        {"pixels": gym.spaces.Box(0, 255, (8, 8, 3), np.uint8), "agent_pos": gym.spaces.Box(-99, 99, (1,))}
    )

    def __init__(self, raises_on=(), dies_on=(), kills_on=(), task=None, global_generator=False):
        self.raises_on, self.dies_on, self.kills_on = raises_on, dies_on, kills_on
        self.instruction, self.global_generator = task, global_generator

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = (np.random if self.global_generator else self.np_random).uniform(5, 35)
        self.x, self.episode, self.actions = 0.0, seed, []
        return self.observe(), {"task": self.instruction or f"Go to {self.goal:.6f}."}

    def step(self, action):
        if self.episode in self.raises_on:
            raise ZeroDivisionError("the physics blew up")
        if self.episode in self.dies_on:
            os._exit(9)
        if self.episode in self.kills_on and (victim := os.environ.get("TOY_KILLS_PARENT")):
            os.kill(os.getppid(), getattr(signal, victim))
            signal.pause()
        self.x += float(action[0])
        self.actions.append(action.tolist())
        return self.observe(), 0.0, False, len(self.actions) == 30, {"is_success": self.x >= self.goal}

    def observe(self):
        return {"pixels": np.full((8, 8, 3), self.x * 8, np.uint8), "agent_pos": np.float32([self.x])}


class Forward:
    """Eight steps at full speed, in `passes` passes."""

    def __init__(self, passes=1, action=(1.0, 0.5)):
        self.passes, self.action, self.asked_at = passes, action, []

    def predict(self, observation, task):
        self.asked_at.append(float(observation["agent_pos"][0]))
        return Chunk(np.tile(self.action, (8, 1)), self.passes)

    def reset(self):
        pass


class Batching(Forward):
    """It cannot answer a goal between 20 and 25."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def predict(self, observation, task):
        if 20 < float(task.removeprefix("Go to ").removesuffix(".")) < 25:
            raise KeyError("no such place")
        return super().predict(observation, task)

    def predict_batch(self, observations, tasks):
        self.sizes.append(len(tasks))
        return list(map(self.predict, observations, tasks))


class Taught(Line):
    """With an expert, and a camera large enough to train on."""

    def observe(self):
        return super().observe() | {"pixels": np.full((32, 32, 3), abs(self.x) * 8, np.uint8)}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"task": "Go right."}

    def expert_plan(self, steps):
        return np.stack([1 - np.arange(steps) / 10, np.full(steps, 0.5)], axis=1)


gym.register("Line-v0", Line)
gym.register("Taught-v0", Taught)
