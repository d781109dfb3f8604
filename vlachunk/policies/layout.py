"""The shape of a policy's chunk, and one pass of its denoiser. Neither needs torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from vlachunk.policies.schedules import DiffusionSchedule, Schedule

if TYPE_CHECKING:
    from torch import Tensor

type HostDenoiser[Context] = Callable[[Context, np.ndarray, np.ndarray], np.ndarray]
"""Runs one pass on x, float32 [n, rows, size], at the times t [n]. The result is like x."""


@dataclass(frozen=True)
class ChunkLayout:
    """The shape of a policy's chunk, and the schedule of its denoising steps."""

    rows: int
    size: int  # of a row, which may be padded beyond the robot's joints
    executed: slice  # the rows that are the chunk, from the observation's own tick on
    schedule: Schedule | None = None  # None if the policy takes no steps
    max_audit_levels: int = 1  # the levels of noise that an audit may try at once
    takes_batches: bool = True  # whether observations with different instructions can share a batch

    @property
    def steps(self) -> int:
        return self.schedule.steps if self.schedule else 0

    @property
    def noise_draws(self) -> int:
        """The number of arrays [rows, size] of noise that a chunk needs."""
        if isinstance(self.schedule, DiffusionSchedule):
            return 1 + self.schedule.noise_draws
        return 1 if self.schedule else 0


def as_array(values: "Tensor | np.ndarray") -> np.ndarray:
    """Return a float32 copy on the host."""
    return np.array(
        values if isinstance(values, np.ndarray) else values.float().numpy(force=True), np.float32
    )


def predict_actions[Context](
    denoise: HostDenoiser[Context],
    schedule: Schedule,
    context: Context,
    noisy: np.ndarray,
    levels: list[float],
) -> np.ndarray:
    """Return the clean actions that one pass predicts, for chunks [n, rows, size] at n levels of noise.

    At a level from 0 to 1, a noisy chunk is `level * noise + (1 - level) * actions`.
    """
    times, *factors = zip(*map(schedule.at_level, levels), strict=True)
    input_scale, input_gain, output_gain, limit = np.array(factors, np.float32)[..., None, None]
    x = noisy * input_scale
    output = denoise(context, x, np.array(times, schedule.time_dtype))
    return (input_gain * x + output_gain * output).clip(-limit, limit)
