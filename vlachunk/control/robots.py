"""A robot with LeRobot's interface, seen through a policy's observations and actions."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from vlachunk.errors import InputError
from vlachunk.types import Observation, Policy, finite_array


class Robot(Protocol):
    """The part of `lerobot.robots.Robot` that the executor uses."""

    @property
    def observation_features(self) -> dict[str, Any]: ...
    @property
    def action_features(self) -> dict[str, Any]: ...
    @property
    def is_connected(self) -> bool: ...
    def connect(self) -> None: ...
    def disconnect(self) -> None: ...
    def get_observation(self) -> dict[str, Any]: ...
    def send_action(self, action: dict[str, float]) -> dict[str, float]: ...


class BoundRobot:
    """Binds by name if the policy declares `joints` and `cameras`, and otherwise keeps the robot's order."""

    def __init__(self, robot: Robot, policy: Policy) -> None:
        self._robot = robot
        features = robot.observation_features
        cameras = {name: tuple(shape) for name, shape in features.items() if isinstance(shape, tuple | list)}
        self.action_keys = list(robot.action_features)
        self._state_keys = [name for name in features if name not in cameras]
        self._cameras = list(cameras)

        if joints := getattr(policy, "joints", None):
            keys = [f"{joint}.pos" for joint in joints]
            if set(keys) != set(self.action_keys) or not set(keys) <= set(self._state_keys):
                raise InputError(
                    f"The policy drives {keys}, but the robot takes {self.action_keys} "
                    f"and reports {self._state_keys}."
                )
            self.action_keys = self._state_keys = keys
        if needed := getattr(policy, "cameras", None):
            for name, shape in needed.items():
                if name not in cameras:
                    raise InputError(
                        f"The robot lacks the camera {name!r}. "
                        f"The policy needs {list(needed)}; it has {self._cameras}."
                    )
                if cameras[name] != tuple(shape):
                    raise InputError(
                        f"The camera {name!r} has shape {cameras[name]}, but the policy needs {shape}."
                    )
            self._cameras = list(needed)

    def observe(self) -> Observation:
        reading = self._robot.get_observation()
        if missing := [name for name in (*self._state_keys, *self._cameras) if reading.get(name) is None]:
            raise InputError(f"The robot's observation lacks {', '.join(missing)}; it has {list(reading)}.")
        state = [reading[name] for name in self._state_keys]
        # Frames are copied because a driver may refill its buffer while the policy still reads it.
        return {
            "pixels": {name: _frame(name, reading[name]) for name in self._cameras},
            "agent_pos": finite_array("The robot's state", state, self._state_keys, rows=False),
        }

    def send(self, action: np.ndarray) -> np.ndarray:
        """Command [joints], and return what the robot says that it executed."""
        command = dict(zip(self.action_keys, action.tolist(), strict=True))
        executed = self._robot.send_action(command)
        if isinstance(executed, Mapping):
            command = command | dict(executed)
        return finite_array(
            "The executed action", [command[key] for key in self.action_keys], self.action_keys, rows=False
        )


def _frame(name: str, value: Any) -> np.ndarray:
    frame = np.array(value)
    if frame.dtype.kind not in "uif":
        raise InputError(f"The camera {name!r} gave {type(value).__name__}, not an array of numbers.")
    return frame
