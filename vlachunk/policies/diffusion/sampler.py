"""Samples a Diffusion policy's chunk from its denoiser and its noise. It needs no torch."""

import time
from functools import partial

import numpy as np

from vlachunk.control.messages import RelativeCost
from vlachunk.policies.diffusion.speculation import (
    MAX_DYNAMIC_WINDOW,
    DynamicWindow,
    WindowCost,
    denoise_chunk,
)
from vlachunk.policies.layout import ChunkLayout, HostDenoiser
from vlachunk.policies.schedules import DiffusionSchedule
from vlachunk.speculation.acceptance import DYNAMIC
from vlachunk.speculation.costs import CostCurve, measure_curve
from vlachunk.types import Work

# For a guessed step's input, as a share of the noise in it. Each adds less error than its precision allows.
TOLERANCES = {"float32": 5e-5, "int16": 2e-3, "tf32": 2e-3, "bfloat16": 1e-2, "int8": 1e-2}
_MIN_SPECULATED_STEPS = 20  # fewer lie too far apart for a guess to be right
_MIN_MEASURED_WINDOW = 4


class DiffusionSampler[Context]:
    def __init__(self, denoise: HostDenoiser[Context], depth: int | str, precision: str) -> None:
        """Take `depth` steps in a pass, or a "dynamic" number. `precision` is a key of `TOLERANCES`."""
        self.assumed_cost: WindowCost | None = None  # in place of the measured one
        self._denoiser = denoise
        self.depth = depth
        self._tolerance = TOLERANCES[precision]
        self._measured_costs: dict[tuple[int, ...], CostCurve] = {}  # by the shape of a chunk

    def assume_cost(self, pass_cost: RelativeCost | None, rows: int) -> None:
        """Plan by this cost of a pass over so many rows, of which a step has `rows`."""
        if pass_cost is None:
            self.assumed_cost = None
        elif pass_cost(0) == 0:
            # With no simulated latency there is nothing to save, and a measured cost would not repeat.
            # A cost that grows in step with the window makes the sampler take single steps.
            self.assumed_cost = float
        else:
            self.assumed_cost = lambda window: pass_cost(window * rows)

    def sample(
        self, context: Context, layout: ChunkLayout, noise: np.ndarray
    ) -> tuple[np.ndarray, tuple[Work, ...]]:
        """Return the executed rows [batch, rows, size] and the passes. `noise` is [draws, batch, ...]."""
        schedule = layout.schedule
        assert isinstance(schedule, DiffusionSchedule)
        window = self._window(context, schedule, noise[0])
        denoise = partial(self._denoise, context)
        actions, windows = denoise_chunk(schedule, denoise, noise[0], noise[1:], window, self._tolerance)
        return actions[:, layout.executed], tuple(Work("pass", steps * layout.rows) for steps in windows)

    def _window(
        self, context: Context, schedule: DiffusionSchedule, start: np.ndarray
    ) -> int | DynamicWindow:
        if len(start) > 1 or not schedule.adds_noise:  # a batch already shares its passes
            return 1
        if self.depth != DYNAMIC:
            return max(1, int(self.depth))
        if schedule.steps < _MIN_SPECULATED_STEPS:
            return 1
        return DynamicWindow(self.assumed_cost or self.measured_cost(context, start))

    def measured_cost(self, context: Context, sample: np.ndarray) -> CostCurve:
        """Return the seconds of a pass by its window, for a sample [1, rows, size]. It is measured once."""

        def time_pass_s(window: int) -> float:
            started_s = time.perf_counter()
            self._denoise(context, np.stack([sample] * window), np.zeros(window, np.int64))
            return time.perf_counter() - started_s

        if sample.shape not in self._measured_costs:
            curve = measure_curve(time_pass_s, MAX_DYNAMIC_WINDOW, _MIN_MEASURED_WINDOW)
            self._measured_costs[sample.shape] = curve
        return self._measured_costs[sample.shape]

    def _denoise(self, context: Context, samples: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
        flat = samples.reshape(-1, *samples.shape[2:])
        return self._denoiser(context, flat, timesteps.repeat(samples.shape[1])).reshape(samples.shape)
