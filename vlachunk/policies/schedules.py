"""How a denoiser's steps lead from noise to actions: Euler's for flow, and DDPM's or DDIM's for diffusion."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

_MAX_NOISELESS_STEPS = 10  # DDPM's hundred are only needed for the noise that it adds


class NoiseLevel(NamedTuple):
    """How to ask a denoiser for the clean actions at one level of noise.

    Its input is `x = input_scale * noisy`. The actions are `input_gain * x + output_gain * output`.
    """

    time: float
    input_scale: float
    input_gain: float
    output_gain: float
    limit: float = math.inf  # to which the actions are clipped


class Schedule(Protocol):
    time_dtype: ClassVar[type[np.number]]

    @property
    def steps(self) -> int:
        """The number of steps in an exact chunk."""
        ...

    @property
    def noiseless_steps(self) -> int:
        """The number of steps that are enough if no noise is added between them."""
        ...

    def at_level(self, level: float) -> NoiseLevel:
        """Describe the pass on `level * noise + (1 - level) * actions`."""
        ...


@dataclass(frozen=True)
class EulerSchedule:
    """A flow from noise at time 1 to actions at time 0. The network predicts the velocity."""

    time_dtype: ClassVar[type[np.number]] = np.float32
    steps: int

    @property
    def noiseless_steps(self) -> int:
        return self.steps

    def at_level(self, level: float) -> NoiseLevel:
        return NoiseLevel(level, 1.0, 1.0, -level)

    def time(self, step: int) -> float:
        return 1 + step * (-1 / self.steps)

    def advance[Array: ("Tensor", np.ndarray)](
        self, step: int, sample: Array, velocity: Array, prefix: Array, pull: Array
    ) -> Array:
        """Return the next step's input. Real-time chunking guides each row to the `prefix`, by its `pull`."""
        predicted = sample - self.time(step) * velocity
        return sample - (velocity + pull * (predicted - prefix)) / self.steps


class StepGains(NamedTuple):
    """The factors of the four terms whose sum is the next step's input."""

    actions: float
    sample: float
    output: float
    noise: float


@dataclass(frozen=True, eq=False)
class DiffusionSchedule:
    """The steps of diffusers' `DDPMScheduler` and `DDIMScheduler`. Samples are float32 arrays."""

    time_dtype: ClassVar[type[np.number]] = np.int64
    alphas_cumprod: np.ndarray  # float32 [training timesteps]
    timesteps: np.ndarray  # int64 [steps], falling
    adds_noise: bool  # DDPM does, and DDIM does not
    predicts_noise: bool  # or else the network predicts the clean actions
    limit: float  # to which those are clipped

    @property
    def steps(self) -> int:
        return len(self.timesteps)

    @property
    def noiseless_steps(self) -> int:
        return min(self.steps, _MAX_NOISELESS_STEPS)

    @property
    def noise_draws(self) -> int:
        """The number of steps that add noise. They are the first ones."""
        return int((self.timesteps > 0).sum()) if self.adds_noise else 0

    def noise_std(self, step: int) -> float:
        """Return the standard deviation of the noise in that step's input."""
        return self._signal_and_noise[step][1]

    def at_level(self, level: float) -> NoiseLevel:
        signals = np.sqrt(self.alphas_cumprod)
        noises = np.sqrt(1 - self.alphas_cumprod)
        # The timestep that mixes the two most nearly as this level does, of those that the policy takes.
        timestep = min(int(np.abs(noises / (signals + noises) - level).argmin()), int(self.timesteps[0]))
        signal = float(signals[timestep])
        noise = float(noises[timestep])
        gains = (1 / signal, -noise / signal) if self.predicts_noise else (0.0, 1.0)
        return NoiseLevel(timestep, signal + noise, *gains, self.limit)

    def actions(self, step: int, sample: np.ndarray, output: np.ndarray) -> np.ndarray:
        """Return the clean actions that the network's `output` stands for."""
        signal, noise = self._signal_and_noise[step]
        actions = (sample - noise * output) / signal if self.predicts_noise else output
        return np.minimum(np.maximum(actions, -self.limit), self.limit)

    def advance(
        self, step: int, sample: np.ndarray, actions: np.ndarray, output: np.ndarray, noise: np.ndarray
    ) -> np.ndarray:
        """Return the next step's input. `noise` is that of all steps, and only DDIM reads `output`."""
        gains = self._gains[step]
        following = gains.actions * actions + gains.sample * sample
        if gains.output:
            following += gains.output * output
        if gains.noise:
            following += gains.noise * noise[step]
        return following

    @cached_property
    def _signal_and_noise(self) -> list[list[float]]:
        kept = self.alphas_cumprod[self.timesteps]
        return np.sqrt(np.stack([kept, 1 - kept], axis=1)).tolist()

    @cached_property
    def _gains(self) -> list[StepGains]:
        # In float32, as diffusers computes them. Its rounding of `1 - kept` would show in the actions.
        kept = self.alphas_cumprod[self.timesteps]
        kept_next = np.append(kept[1:], np.float32(1))
        zeros = np.zeros_like(kept)
        if self.adds_noise:
            beta = 1 - kept / kept_next
            actions = np.sqrt(kept_next) * beta / (1 - kept)
            sample = np.sqrt(kept / kept_next) * (1 - kept_next) / (1 - kept)
            columns = actions, sample, zeros, np.sqrt((1 - kept_next) / (1 - kept) * beta)
        elif self.predicts_noise:
            columns = np.sqrt(kept_next), zeros, np.sqrt(1 - kept_next), zeros
        else:
            share = np.sqrt((1 - kept_next) / (1 - kept))
            columns = np.sqrt(kept_next), share, -share * np.sqrt(kept), zeros
        return [StepGains(*row) for row in np.stack(columns, axis=1).tolist()]
