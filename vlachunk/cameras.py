"""Detection of a frozen camera.

A repeated frame proves nothing by itself, because a rendered or compressed view of a still scene repeats too.
So the watch learns what changes each camera's frames: sensor noise, or the motion of certain joints. The
camera is frozen when that has gone on for `FROZEN_S` and the frame has not changed.
"""

from collections.abc import Mapping, Sequence

import numpy as np

FROZEN_S = 1.0
BASE = -1  # among the moving joints, it stands for all velocities
_SAMPLES_PER_SIDE = 16
_DETAIL_ROW_STRIDE = 4
_NOISY_SHARE = 0.25  # of a frame's values. A sensor's noise changes more, and a small moving object fewer
_CHANGES_TO_LEARN = 3  # in a row, so that a video's keyframe teaches nothing
_NOISE_WEIGHT = 1 / 3  # of a change while the joints flicker, as they may be creeping
_MAX_CHANGE_GAP_S = 0.75  # between two changes in a row
_MAX_CAUSES = 64
_CHANNELS = 3
_STILL = 1e-3  # in a joint's own units
_NOISE = frozenset[int]()  # the cause that needs no joint to move


class CameraWatch:
    """Watches a robot's cameras, across episodes."""

    def __init__(self) -> None:
        self._cameras: dict[str, _Camera] = {}
        self._state = np.empty(0)

    def find_frozen(
        self, frames: Mapping[str, np.ndarray], state: np.ndarray, moving: Sequence[int], now_s: float
    ) -> list[str]:
        """Return the keys of the frozen cameras. `moving` are the joints that moved since the last call."""
        is_still = not moving and state.shape == self._state.shape and _is_same(state, self._state)
        self._state = state
        for key in frames.keys() - self._cameras.keys():
            self._cameras[key] = _Camera(now_s)
        motion = frozenset(moving)
        return [
            key
            for key, frame in frames.items()
            if self._cameras[key].is_frozen(frame, motion, is_still, now_s)
        ]


class _Camera:
    def __init__(self, now_s: float) -> None:
        self._sample = b""
        self._detail: bytes | None = None  # more of the frame, which is read only once the sample repeats
        self._looked_s = now_s
        self._quiet_s = 0.0  # for how long the frame has been seen to repeat
        self._can_be_quiet = False  # whether it has been still for a while, and then shown that it works
        self._causes: list[frozenset[int]] = []  # sets of joints whose motion has changed the frame
        self._motion = _NOISE  # the joints that have moved since the frame last changed
        self._motion_changes = self._noise_changes = 0.0  # in a row
        self._blind_s = 0.0  # for how long the frame should have changed

    def is_frozen(self, frame: np.ndarray, motion: frozenset[int], is_still: bool, now_s: float) -> bool:
        elapsed_s = now_s - self._looked_s
        self._looked_s = now_s
        self._motion |= motion
        earlier = self._sample
        rows, columns = (1 + side // _SAMPLES_PER_SIDE for side in frame.shape[:2])
        self._sample = frame[::rows, ::columns].tobytes()
        if len(earlier) != len(self._sample):
            return False
        if earlier != self._sample:
            self._detail = None
            is_noise = not self._motion and _differs_all_over(earlier, self._sample)
            self._on_change((1 if is_still else _NOISE_WEIGHT) if is_noise else 0)
            return False
        self._quiet_s += min(elapsed_s, FROZEN_S / 2)  # nobody looked between two episodes
        if self._should_change(motion):
            earlier_detail = self._detail
            self._detail = frame[::_DETAIL_ROW_STRIDE].tobytes()
            if earlier_detail in (None, self._detail):
                self._blind_s += elapsed_s if _NOISE in self._causes else min(elapsed_s, FROZEN_S / 2)
            else:
                self._on_change(0)
        return self._blind_s > FROZEN_S

    def _should_change(self, motion: frozenset[int]) -> bool:
        if self._causes or self._can_be_quiet:
            return any(cause <= motion for cause in self._causes)
        # It may have stopped before we could learn anything. A frame of one colour stands in for no camera.
        return bool(motion) and len(set(self._sample)) > _CHANNELS

    def _on_change(self, noise: float) -> None:
        """Learn from a new frame. `noise`, up to 1, is how much it counts as evidence of a noisy sensor."""
        if self._quiet_s > _MAX_CHANGE_GAP_S:
            self._can_be_quiet = True
            self._motion_changes = self._noise_changes = 0
        self._motion_changes = self._motion_changes + 1 if self._motion else 0
        self._noise_changes = self._noise_changes + noise if noise else 0
        is_learnt = max(self._motion_changes, self._noise_changes) >= _CHANGES_TO_LEARN
        motion = frozenset([BASE]) if BASE in self._motion else self._motion  # a base moves all that is on it
        if is_learnt and not any(cause <= motion for cause in self._causes):
            self._causes = [*self._causes[-_MAX_CAUSES:], motion]
        self._motion = _NOISE
        self._blind_s = self._quiet_s = 0.0


def _is_same(state: np.ndarray, earlier: np.ndarray) -> bool:
    return all(
        abs(now - before) <= _STILL for now, before in zip(state.tolist(), earlier.tolist(), strict=True)
    )


def _differs_all_over(earlier: bytes, sample: bytes) -> bool:
    changed = np.count_nonzero(np.frombuffer(earlier, np.uint8) != np.frombuffer(sample, np.uint8))
    return bool(changed >= _NOISY_SHARE * len(sample))
