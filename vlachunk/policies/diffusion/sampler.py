"""Samples a Diffusion policy's chunk from its stages, with the noise that LeRobot would draw."""

import time
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vlachunk.policies.diffusion.speculation import (
    MAX_DYNAMIC_WINDOW,
    DynamicWindow,
    WindowCost,
    denoise_chunk,
)
from vlachunk.policies.schedules import DiffusionSchedule
from vlachunk.policies.stages import ChunkLayout, Stages
from vlachunk.speculation.acceptance import DYNAMIC
from vlachunk.speculation.depth import CostCurve, measure_curve

# For a guessed step's input, as a share of the noise in it. Each adds less error than its precision allows.
TOLERANCES = {"float32": 5e-5, "int16": 2e-3, "tf32": 2e-3, "bfloat16": 1e-2, "int8": 1e-2}
_MIN_SPECULATED_STEPS = 20  # fewer lie too far apart for a guess to be right
_MIN_MEASURED_WINDOW = 4


class DiffusionSampler[Context]:
    def __init__(
        self, stages: Stages[Context], device: torch.device, depth: int | str, precision: str
    ) -> None:
        """`depth` is the number of steps in a pass, or "dynamic". `precision` is a key of `TOLERANCES`."""
        self.stages = stages
        self.assumed_cost: WindowCost | None = None  # in place of the measured one
        self._device = device
        self._depth = depth
        self._tolerance = TOLERANCES[precision]
        self._measured_costs: dict[tuple[int, ...], CostCurve] = {}  # by the shape of a chunk

    def sample(
        self, context: Context, layout: ChunkLayout, batch_size: int, noise: Tensor | None = None
    ) -> tuple[Tensor, list[int]]:
        """Return the chunks [batch, rows, size] on the host, and the number of steps in each pass."""
        schedule = layout.schedule
        assert isinstance(schedule, DiffusionSchedule)
        shape = (batch_size, layout.rows, layout.size) if noise is None else noise.shape
        draw = partial(torch.randn, shape, dtype=torch.float32, device=self._device)
        # One call for each step, as a single large one would give other numbers.
        start = draw() if noise is None else noise.to(self._device, torch.float32)
        drawn = torch.stack([start, *(draw() for _ in range(schedule.noise_draws))]).numpy(force=True)
        window = self._window(context, schedule, drawn[0])
        denoise = partial(self._denoise, context)
        actions, windows = denoise_chunk(schedule, denoise, drawn[0], drawn[1:], window, self._tolerance)
        return torch.from_numpy(actions), windows

    def _window(
        self, context: Context, schedule: DiffusionSchedule, start: np.ndarray
    ) -> int | DynamicWindow:
        if len(start) > 1 or not schedule.adds_noise:  # a batch already shares its passes
            return 1
        if self._depth != DYNAMIC:
            return max(1, int(self._depth))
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
        times = torch.from_numpy(timesteps.repeat(samples.shape[1]))
        outputs = self.stages.denoise(context, torch.from_numpy(samples).flatten(0, 1), times)
        return outputs.numpy(force=True).reshape(samples.shape)
