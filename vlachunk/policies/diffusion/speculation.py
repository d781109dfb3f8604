"""Diffusion's steps, several to a pass.

A step at batch size 1 waits for memory, so a few of them cost little more than one. With the noise drawn
beforehand, a step's input depends only on the clean actions that the earlier steps predict, and those change
slowly. So a pass guesses them, runs the network on the inputs that follow from the guesses, and keeps the
steps whose input was right. The predictions of the other steps are the next pass's guesses.
"""

from collections.abc import Callable
from itertools import accumulate, repeat
from operator import mul
from typing import NamedTuple

import numpy as np

from vlachunk.policies.schedules import DiffusionSchedule
from vlachunk.speculation.acceptance import Acceptance, DraftSource, accepted_prefix, best_depth

MAX_DYNAMIC_WINDOW = 16
_GUESSED_STEP = DraftSource("denoising step", 0.75)

type Denoise = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Runs the network on samples [steps, batch, rows, size] at the timesteps [steps]."""
type WindowCost = Callable[[int], float]
"""The time of a pass over so many steps, in any unit."""


class Denoised(NamedTuple):
    actions: np.ndarray  # [batch, rows, size]
    windows: list[int]  # the number of steps in each pass


class DynamicWindow:
    """Chooses the window that promises the most steps a second. It learns within one chunk only.

    A chunk then depends on nothing but its observation, its noise and the cost curve.
    """

    row = 0  # in its record of acceptance

    def __init__(self, cost: WindowCost) -> None:
        self._costs = [cost(window) for window in range(1, MAX_DYNAMIC_WINDOW + 1)]
        self._acceptance = Acceptance()

    def choose(self) -> int:
        chances = accumulate(repeat(self._acceptance.rate(self, _GUESSED_STEP)), mul)
        expected_steps = accumulate(chances, initial=1.0)
        _, guesses = best_depth(zip(expected_steps, self._costs, strict=False))
        return 1 + guesses

    def record(self, guessed: int, accepted: int) -> None:
        outcomes = [True] * accepted if accepted == guessed else [*[True] * accepted, False]
        self._acceptance.record([(self, zip(repeat(_GUESSED_STEP), outcomes))])


def denoise_chunk(
    schedule: DiffusionSchedule,
    denoise: Denoise,
    start: np.ndarray,
    noise: np.ndarray,
    window: int | DynamicWindow = 1,
    tolerance: float = 0.0,
) -> Denoised:
    """Take all steps from `start` [batch, rows, size], adding `noise` [noise draws, batch, rows, size].

    A step is kept if its input was right to within `tolerance` times the noise in it.
    DDIM needs a window of 1.
    """
    sample = start
    step = 0
    latest: np.ndarray | None = None  # the clean actions that the last kept step predicted
    guesses: list[np.ndarray] = []  # the same for this step and those after it, from earlier passes
    windows = []
    while step < schedule.steps:
        wanted = window.choose() if isinstance(window, DynamicWindow) else window
        count = 1 if latest is None else min(wanted, schedule.steps - step)
        if latest is not None:
            guesses += [guesses[-1] if guesses else latest] * (count - len(guesses))
        inputs = [sample]
        for offset, guess in enumerate(guesses[: count - 1]):
            inputs.append(schedule.advance(step + offset, inputs[-1], guess, guess, noise))
        outputs = denoise(np.stack(inputs), schedule.timesteps[step : step + count])

        predictions = []
        corrected = [sample]
        for offset, (fed, output) in enumerate(zip(inputs, outputs, strict=True)):
            predictions.append(schedule.actions(step + offset, fed, output))
            corrected.append(schedule.advance(step + offset, corrected[-1], predictions[-1], output, noise))
        distances = (
            float(np.abs(fed - right).max()) for fed, right in zip(inputs[1:], corrected[1:], strict=False)
        )
        tolerances = (tolerance * schedule.noise_std(later) for later in range(step + 1, step + count))
        kept = 1 + accepted_prefix(distances, tolerances)

        if isinstance(window, DynamicWindow) and count > 1:
            window.record(count - 1, kept - 1)
        windows.append(count)
        sample = corrected[kept]
        latest = predictions[kept - 1]
        guesses = predictions[kept:] + guesses[count:]
        step += kept
    return Denoised(sample, windows)
