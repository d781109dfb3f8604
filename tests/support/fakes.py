"""Small robots, and policies whose actions say where they came from."""

import itertools
import math
import os

import numpy as np

from vlachunk import Chunk, Safety
from vlachunk.control.clocks import VirtualClock
from vlachunk.control.runners import UserPolicy
from vlachunk.remote.process import ProcessRunner

TICK_S = 1 / 30
UNLIMITED = Safety(max_step=math.inf)  # as numbered actions leap


class FakeRobot:
    def __init__(self, on_send=None):
        self.action_features = {"a.pos": float}
        self.observation_features = {"a.pos": float, "top": (2, 2, 3)}
        self.is_connected, self.position, self.sent, self.events = False, 0.0, [], []
        self._on_send = on_send

    def connect(self):
        self.is_connected = True
        self.events.append("connect")

    def disconnect(self):
        self.is_connected = False
        self.events.append("disconnect")

    def get_observation(self):
        return {"a.pos": self.position, "top": np.zeros((2, 2, 3), np.uint8)}

    def send_action(self, action):
        self.sent.append(action["a.pos"])
        return (self._on_send and self._on_send(action)) or action


class Numbered:
    """Row r of the nth chunk is 100 n + r."""

    def __init__(self, steps=12):
        self.steps, self.calls, self.resets, self.committed = steps, 0, 0, []

    def predict(self, observation, task, committed=None):
        self.committed.append(None if committed is None else committed[:, 0].tolist())
        self.calls += 1
        return Chunk((100 * (self.calls - 1) + np.arange(self.steps, dtype=np.float32))[:, None])

    def reset(self):
        self.resets += 1


class Streaming(Numbered):
    """One more row with each pass."""

    def stream(self, observation, task, committed=None):
        actions = self.predict(observation, task, committed).actions
        for rows in range(1, self.steps + 1):
            yield Chunk(actions[:rows], passes=rows, complete=rows == self.steps)


class InWorker(UserPolicy):
    """Its action is the id of the process that it runs in."""

    def __init__(self):
        super().__init__(_ProcessId())

    def make_runner(self):
        return ProcessRunner(InWorker)


class _ProcessId:
    def predict(self, observation, task):
        print("a stray print")
        if task == "die":
            os._exit(7)
        if task == "raise":
            raise KeyError("lost")
        return Chunk(np.full((12, 1), os.getpid(), np.float32))

    def reset(self):
        pass


class Arm:
    """A LeRobot-like robot that follows its commands, and logs everything."""

    supports_position_hold = True

    def __init__(self, keys=("a.pos",), cameras=("top",), start=0.0):
        self.action_features = dict.fromkeys(keys, float)
        self.observation_features = self.action_features | dict.fromkeys(cameras, (2, 2, 3))
        self.frames = {name: np.full((2, 2, 3), index, np.uint8) for index, name in enumerate(cameras)}
        self.pose, self.is_connected, self.log = dict.fromkeys(keys, start), False, []
        self.on_read = self.on_send = lambda: None

    @property
    def sent(self):
        return [entry for entry in self.log if isinstance(entry, dict)]

    def path(self, key="a.pos"):
        return [command[key] for command in self.sent]

    def connect(self):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False
        self.log.append("stop")

    def get_observation(self):
        self.on_read()
        return self.pose | self.frames

    def send_action(self, action):
        self.log.append(dict(action))
        self.on_send()
        self.pose = dict(action)
        return action


class Fixed(Numbered):
    def __init__(self, rows, **declared):
        super().__init__()
        self.rows, self.seen = np.float32(rows), []
        vars(self).update(declared)

    def predict(self, observation, task):
        self.seen.append(observation)
        return Chunk(self.rows)


def latencies(*ticks):
    costs = itertools.chain(ticks, itertools.repeat(ticks[-1]))
    return VirtualClock(lambda chunk: next(costs) * TICK_S)


class MockLeader:
    """Passive, unless it is `motorised`. Then its motors go to their last goal whenever they have torque."""

    name = "mock"

    def __init__(self, pose, motorised=False):
        self.pose, self.goal = dict(pose), dict.fromkeys(pose, 999.0)
        self.action_features = dict.fromkeys(pose, float)
        self.feedback_features = self.action_features if motorised else {}
        self.is_connected = self.has_torque = False
        self.path = [dict(pose)]  # wherever its motors have taken it
        self.on_read = lambda: None

    def connect(self):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def get_action(self):
        self.on_read()
        return dict(self.pose)

    def send_feedback(self, goal):
        self.goal = dict(goal)
        self._drive()

    def enable_torque(self):
        self.has_torque = True
        self._drive()

    def disable_torque(self):
        self.has_torque = False

    def _drive(self):
        if self.has_torque:
            self.pose |= self.goal
            self.path.append(dict(self.pose))
