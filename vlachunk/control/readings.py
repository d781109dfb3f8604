"""A robot's readings: checked, turned into observations, and watched for a frozen camera."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vlachunk.control.binding import Binding
from vlachunk.errors import InputError
from vlachunk.types import MAX_VALUE, Observation, finite_array

FROZEN_S = 1.0
_MOST_BUFFERS = 32
_SAMPLES_A_SIDE = 16
_NOISY_SHARE = 0.25  # of a frame's values. A sensor's noise changes more, and a small moving object fewer
_NOISY_LOOKS = 3  # in a row, with the robot still
_STILL = 1e-3  # in a joint's own units


def read_state(reading: Mapping[str, Any], binding: Binding) -> np.ndarray:
    """float32 [state], in the policy's order."""
    _require(reading, binding.cameras.values())
    return _read_joints(reading, binding.state_keys)


def read_pose(reading: Mapping[str, Any], binding: Binding) -> list[float]:
    """[joints], rounded as commands are. NaN for a move, and for a joint that the robot does not measure."""
    keys = [None if joint.is_move else joint.measured_by for joint in binding.joints]
    values = iter(_read_joints(reading, list(filter(None, keys))).tolist())
    return [next(values) if key else math.nan for key in keys]


def _read_joints(reading: Mapping[str, Any], keys: Sequence[str]) -> np.ndarray:
    _require(reading, keys)
    values = [reading[key] for key in keys]
    if all(type(value) is float and abs(value) <= MAX_VALUE for value in values):
        return np.array(values, np.float32)  # the usual case, at a third of the cost
    return finite_array("The robot's state", values, keys, rows=False)


def _require(reading: Mapping[str, Any], keys: Iterable[str]) -> None:
    if missing := [key for key in keys if reading.get(key) is None]:
        raise InputError(f"The robot's observation lacks {', '.join(missing)}; it has {list(reading)}.")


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
        self._changed_s = math.inf  # when the frame last did
        self._changed_at = np.empty(0)  # the state then
        self._changed_all_over = False
        self._changed_alone = False  # whether the robot was still then
        self._noisy_looks = 0

    def is_frozen(self, reading: Mapping[str, Any], state: np.ndarray, now_s: float) -> bool:
        frame = _frame(reading, self.key)
        sparse = tuple(slice(None, None, 1 + side // _SAMPLES_A_SIDE) for side in frame.shape[:2])
        earlier = self._sample
        earlier_state = self._state
        self._sample = frame[sparse].copy()
        self._state = state
        if earlier.shape != self._sample.shape:
            return False
        if changed := np.count_nonzero(self._sample != earlier):
            self._changed_s = now_s
            self._changed_at = state
            self._changed_all_over = bool(changed >= _NOISY_SHARE * earlier.size)
            self._changed_alone = not _has_moved(earlier_state, state)
            if self._noisy_looks < _NOISY_LOOKS:
                is_noise = self._changed_all_over and self._changed_alone
                self._noisy_looks = self._noisy_looks + 1 if is_noise else 0
        if now_s - self._changed_s <= FROZEN_S:
            return False
        # A rendered view goes still along with the robot, which a frozen camera does not.
        stopped_alone = self._changed_alone or _has_moved(self._changed_at, state)
        return self._noisy_looks >= _NOISY_LOOKS or (self._changed_all_over and stopped_alone)


def _has_moved(earlier: np.ndarray, state: np.ndarray) -> bool:
    return bool((np.abs(state - earlier) > _STILL).any())


def _frame(reading: Mapping[str, Any], key: str) -> np.ndarray:
    frame = np.asarray(reading[key])
    if frame.dtype.kind not in "uif":
        raise InputError(f"The camera {key!r} gave {type(reading[key]).__name__}, not an array of numbers.")
    return frame
