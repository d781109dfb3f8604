"""A robot's readings: checked, turned into observations, and watched for a frozen camera."""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vlachunk.control.binding import Binding
from vlachunk.errors import InputError
from vlachunk.types import MAX_VALUE, Observation, finite_array

FROZEN_S = 1.0
_MOST_BUFFERS = 32
_SAMPLES_A_SIDE = 16
_NOISY_SHARE = 0.25  # of a frame's values. A sensor's noise changes more, and a small moving object fewer
_STILL = 1e-3  # in a joint's own units


def read_state(reading: Mapping[str, Any], binding: Binding) -> np.ndarray:
    """float32 [state], in the policy's order."""
    needed = (*binding.state_keys, *binding.cameras.values())
    if missing := [name for name in needed if reading.get(name) is None]:
        raise InputError(f"The robot's observation lacks {', '.join(missing)}; it has {list(reading)}.")
    state = [reading[name] for name in binding.state_keys]
    if all(type(value) is float and abs(value) <= MAX_VALUE for value in state):
        return np.array(state, np.float32)  # the usual case, at a third of the cost
    return finite_array("The robot's state", state, binding.state_keys, rows=False)


def read_pose(reading: Mapping[str, Any], binding: Binding) -> np.ndarray:
    """float32 [joints], NaN where the robot does not measure a joint that it takes."""
    return np.array([reading.get(key, np.nan) for key in binding.action_keys], np.float32)


class Observer:
    """Makes observations with copies of the frames, as a driver may refill its own while the policy reads."""

    def __init__(self, binding: Binding) -> None:
        self._cameras = binding.cameras
        # Memory is used again once its copy is gone. Fresh pages would cost a tick 1 ms for each frame.
        self._buffers: list[tuple[bytearray, Callable[[], object]]] = []

    def observe(self, reading: Mapping[str, Any], state: np.ndarray) -> Observation:
        pixels = {name: self._copy(_frame(reading, key)) for name, key in self._cameras.items()}
        return {"pixels": pixels, "agent_pos": state.copy()}

    def _copy(self, frame: np.ndarray) -> np.ndarray:
        free = (
            at
            for at, (memory, user) in enumerate(self._buffers)
            if len(memory) == frame.nbytes and user() is None
        )
        memory = bytearray(frame.nbytes) if (at := next(free, None)) is None else self._buffers.pop(at)[0]
        flat = np.frombuffer(memory, frame.dtype)  # every view of the copy keeps this one alive
        self._buffers.append((memory, weakref.ref(flat)))
        del self._buffers[:-_MOST_BUFFERS]
        (copy := flat.reshape(frame.shape))[...] = frame
        return copy


class CameraWatch:
    """Tells a camera that has frozen from a simulated one whose scene is still."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._sample = self._state = np.empty(0)
        self._changed_s = math.inf  # when the frame last did, if that was all over
        self._changed_at = np.empty(0)  # the state then
        self._changed_alone = False  # whether the robot was still then

    def is_frozen(self, reading: Mapping[str, Any], state: np.ndarray, now_s: float) -> bool:
        frame = _frame(reading, self.key)
        sample = frame[
            tuple(slice(None, None, 1 + side // _SAMPLES_A_SIDE) for side in frame.shape[:2])
        ].copy()
        earlier, self._sample, earlier_state, self._state = self._sample, sample, self._state, state
        if earlier.shape != sample.shape:
            return False
        if changed := np.count_nonzero(sample != earlier):
            self._changed_s = now_s if changed >= _NOISY_SHARE * sample.size else math.inf
            self._changed_at, self._changed_alone = state, not _has_moved(earlier_state, state)
        # A rendered view goes still along with the robot, which a frozen camera does not.
        return now_s - self._changed_s > FROZEN_S and (
            self._changed_alone or _has_moved(self._changed_at, state)
        )


def _has_moved(earlier: np.ndarray, state: np.ndarray) -> bool:
    return bool((np.abs(state - earlier) > _STILL).any())


def _frame(reading: Mapping[str, Any], key: str) -> np.ndarray:
    frame = np.asarray(reading[key])
    if frame.dtype.kind not in "uif":
        raise InputError(f"The camera {key!r} gave {type(reading[key]).__name__}, not an array of numbers.")
    return frame
