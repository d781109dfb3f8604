"""A mock robot whose joints lag, sag and get blocked, and whose bus and camera can fail."""

import math
import random
from types import SimpleNamespace

import numpy as np

COUNT = 360 / 4095  # of an encoder, in degrees
_SUBSTEP_S = 1 / 240


class Servo:
    """It approaches its goal, less its sag, with a time constant and a top speed in degrees a second."""

    def __init__(self, position=0.0, speed=300.0, lag_s=0.0, sag=0.0):
        self.position, self.speed, self.lag_s, self.sag = position, speed, lag_s, sag
        self.goal = position + sag
        self.walls = (-math.inf, math.inf)

    @property
    def velocity(self):
        way = min(max(self.goal - self.sag, self.walls[0]), self.walls[1]) - self.position
        pull = (self.goal - self.sag - self.position) / max(self.lag_s, _SUBSTEP_S)
        return min(max(pull, -self.speed), self.speed) if way else 0.0

    def advance(self, seconds):
        steps = math.ceil(seconds / _SUBSTEP_S)
        for _ in range(steps):
            if abs(velocity := self.velocity) < 1e-3:
                break
            self.position = min(max(self.position + velocity * seconds / steps, self.walls[0]), self.walls[1])

    def move_by_hand(self, by):
        """It stays there until its next command, as a compliant joint does."""
        self.position += by
        self.goal = self.position + self.sag


class PhysicalRobot:
    """It has LeRobot's interface, and keeps time with a clock. Keys that are no servo's are velocities."""

    supports_position_hold = True
    is_connected = False

    def __init__(self, clock, servos, velocities=(), camera_hz=30, seed=0):
        self.clock, self.servos, self.camera_hz = clock, servos, camera_hz
        self.velocities = dict.fromkeys(velocities, 0.0)
        self.action_features = dict.fromkeys([*servos, *velocities], float)
        self.observation_features = dict.fromkeys(servos, float) | {"top": (16, 16, 3)}
        self.joint_units = {key: "percent" if "gripper" in key else "degrees" for key in servos}
        self.config = SimpleNamespace(disable_torque_on_disconnect=True)
        self.cut_at = None  # the pose in which its torque was last cut
        self.frozen_s = None  # since when its camera is frozen
        self.wrong_readings = []  # the next ones: an error to raise, or an offset for each key
        self.commands = []
        self.flicker = random.Random(seed)
        self._frames = np.random.default_rng(seed).integers(100, 110, (7, 16, 16, 3), np.uint8)
        self._time_s = clock.now()

    @property
    def pose(self):
        self.catch_up()
        return {key: servo.position for key, servo in self.servos.items()}

    def catch_up(self):
        for servo in self.servos.values():
            servo.advance(self.clock.now() - self._time_s)
        self._time_s = self.clock.now()

    def connect(self):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False
        self.cut_at = self.pose if self.config.disable_torque_on_disconnect else None

    def get_observation(self):
        wrong = self.wrong_readings.pop(0) if self.wrong_readings else {}
        if isinstance(wrong, Exception):
            raise wrong
        pose = {
            key: (round(value / COUNT) + self.flicker.randint(0, 1)) * COUNT + wrong.get(key, 0)
            for key, value in self.pose.items()
        }
        filmed_s = self.clock.now() if self.frozen_s is None else self.frozen_s
        number = int(filmed_s * self.camera_hz + 1e-6)
        return pose | {"top": self._frames[number % 7] + np.uint8(number % 101)}

    def send_action(self, command):
        self.catch_up()
        self.commands.append(dict(command))
        for key, servo in self.servos.items():
            servo.goal = command[key]
        self.velocities = {key: command[key] for key in self.velocities}
        return command
