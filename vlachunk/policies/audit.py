"""The audit of a drafted chunk. It needs no torch.

The audit fades a drafted chunk as noise would, and asks the expert where that would end. The expert sees the
frame that the draft saw. It leaves alone any chunk that it might have given itself, and pulls a wrong one
away. Calibration says whether to add the noise itself, part of which stays in the answer and blurs it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vlachunk.policies.layout import HostDenoiser, as_array, predict_actions
from vlachunk.policies.schedules import Schedule
from vlachunk.speculation.acceptance import accepted_prefix

MIN_ROWS = 4  # fewer would not last until the next request
_WINDOW_ROWS = 32
_SPIKE = 5.0
_SLOW = 0.25  # standard deviations: a delta of this size may be off by twice as much as one at rest


@dataclass(eq=False)
class Auditor[Context]:
    """Audits the drafts of one policy. Sessions share it."""

    denoise: HostDenoiser[Context]
    schedule: Schedule | None
    levels: list[float]
    noise: np.ndarray  # [rows, size]
    scale: np.ndarray  # [joints]: each one's standard deviation

    @property
    def scored_rows(self) -> int:
        """The number of rows in the pass that an audit adds, or 0 if it adds none."""
        return len(self.levels) * len(self.noise) if self.schedule else 0

    def residuals(self, context: Context, actions: np.ndarray) -> np.ndarray:
        """Return how far the policy would move the actions [rows, joints].

        The result is [levels, rows, joints], in standard deviations.
        """
        joints = actions.shape[1]
        if self.schedule:
            padded = np.pad(actions, ((0, 0), (0, self.noise.shape[1] - joints)))
            noisy = np.stack([padded + level * (self.noise - padded) for level in self.levels])
            predicted = predict_actions(self.denoise, self.schedule, context, noisy, self.levels)
        else:
            predicted = as_array(context).repeat(len(self.levels), axis=0)  # type: ignore[arg-type]
        return (predicted[..., :joints] - actions) / self.scale


def distances(residuals: np.ndarray, actions: np.ndarray, speeds: Sequence[int]) -> np.ndarray:
    """Turn an audit's residuals [..., levels, rows, joints] into each row's distance [..., rows].

    It is the mean over the rows ahead, so that a turn taken one row early is no fault, while a small, steady
    drift is. No single row may be off by more than a few times that. The joints in `speeds` are velocities
    or differences, whose slow motions must be the most precise. `actions` are in standard deviations.
    """
    sizes = np.abs(residuals.mean(-3))
    sizes[..., list(speeds)] /= 1 + np.abs(actions[..., list(speeds)]) / _SLOW
    padding = [(0, 0)] * (sizes.ndim - 2) + [(0, _WINDOW_ROWS - 1), (0, 0)]
    sums = sliding_window_view(np.pad(sizes, padding), _WINDOW_ROWS, axis=-2).sum(-1)
    counts = np.arange(sizes.shape[-2], 0, -1, dtype=np.float32).clip(max=_WINDOW_ROWS)
    return np.maximum(sums / counts[:, None], sizes / _SPIKE).max(-1)


def accepted_rows(distance: Sequence[float], threshold: float) -> int:
    """Count the leading rows that are within the threshold. Return 0, a refusal, if there are too few."""
    rows = accepted_prefix(distance, repeat(threshold))
    return rows if rows >= min(MIN_ROWS, len(distance)) else 0
