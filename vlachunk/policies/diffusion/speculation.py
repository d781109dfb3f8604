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
    guesses: list[np.ndarray] = []  # the clean actions that this step and those after it will predict
    windows = []
    while step < schedule.steps:
        wanted = window.choose() if isinstance(window, DynamicWindow) else window
        count = min(wanted if guesses else 1, schedule.steps - step)
        guesses += guesses[-1:] * (count - len(guesses))
        # A lone step's guess is checked too, which tells for free when to start speculating again.
        checked = min(max(1, count - 1), schedule.steps - step - 1)
        inputs = [sample]
        for offset, guess in enumerate(guesses[:checked]):
            inputs.append(schedule.advance(step + offset, inputs[-1], guess, guess, noise))
        outputs = denoise(np.stack(inputs[:count]), schedule.timesteps[step : step + count])

        predictions = []
        corrected = [sample]
        for offset, output in enumerate(outputs):
            predictions.append(schedule.actions(step + offset, inputs[offset], output))
            corrected.append(schedule.advance(step + offset, corrected[-1], predictions[-1], output, noise))
        guessed = range(1, len(inputs))
        distances = (float(np.abs(inputs[offset] - corrected[offset]).max()) for offset in guessed)
        accepted = accepted_prefix(
            distances, (tolerance * schedule.noise_std(step + offset) for offset in guessed)
        )
        if isinstance(window, DynamicWindow):
            window.record(len(guessed), accepted)

        kept = min(count, 1 + accepted)
        windows.append(count)
        sample = corrected[kept]
        guesses = predictions[kept:] + guesses[count:] or predictions[-1:]
        step += kept
    return Denoised(sample, windows)
