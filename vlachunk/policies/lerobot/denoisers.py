"""The denoiser inside one of LeRobot's policies, caught as its steps begin.

Each is seen as a flow: at a `level` from 0 to 1, the noisy chunk is `level * noise + (1 - level) * actions`.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from lerobot.policies import PreTrainedPolicy
from lerobot.policies.common.flow_matching import FlowConvention, euler_integrate
from torch import Tensor, nn

_MOST_STEPS = 10  # for a draft to learn from. DDPM's hundred are for its own noise


class Denoiser:
    """For one batch, whose observations it has encoded."""

    first_row = 0  # the one for the observation's own tick

    def __init__(self, noise: Tensor, steps: int) -> None:
        """`noise` [batch, rows, size] is what the policy's own steps start from."""
        self.noise = noise
        self.steps = steps
        device = noise.device.type
        autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._inference_mode = partial(torch.inference_mode, torch.is_inference_mode_enabled())
        self._autocast = partial(torch.autocast, *autocast)

    def ending(self, noisy: Tensor, level: float) -> Tensor:
        """Where the policy says that this chunk would end, after one pass. Both are shaped like `noise`."""
        with self._inference_mode(), torch.no_grad(), self._autocast():
            return self._ending(noisy.to(self.noise), level).float()

    def integrate(self, noise: Tensor) -> Tensor:
        """Euler's steps, which are DDIM's too, and draw no more noise."""
        chunk = noise.float()
        for level, lower in pairwise(self._levels()):
            chunk = self.ending(chunk, level).lerp(chunk, lower / level)
        return chunk

    def _levels(self) -> list[float]:
        return torch.linspace(1, 0, min(self.steps, _MOST_STEPS) + 1).tolist()

    def _ending(self, noisy: Tensor, level: float) -> Tensor:
        raise NotImplementedError


class EulerDenoiser(Denoiser):
    def __init__(
        self,
        velocity: Callable[..., Tensor],
        noise: Tensor,
        num_steps: int | None = None,
        convention: FlowConvention = FlowConvention.NOISE_AT_ONE,
        step_aware: bool = False,
        time_grid: Tensor | None = None,
        **guidance: object,
    ) -> None:
        """From the arguments of `euler_integrate`."""
        super().__init__(noise, (num_steps or 0) if time_grid is None else len(time_grid) - 1)
        self._velocity = velocity
        self._runs_backwards = convention is FlowConvention.NOISE_AT_ONE
        self._takes_step = step_aware

    def _ending(self, noisy: Tensor, level: float) -> Tensor:
        time = torch.full((len(noisy),), level if self._runs_backwards else 1 - level, device=noisy.device)
        # Those that take the step only divide it by their count, so it need not be whole.
        step = [(1 - level) * self.steps] if self._takes_step else []
        velocity = self._velocity(noisy, time, *step)
        return noisy - level * velocity if self._runs_backwards else noisy + level * velocity


class DiffusionDenoiser(Denoiser):
    def __init__(self, model: Any, noise: Tensor, condition: Tensor) -> None:
        """`model` is LeRobot's `DiffusionModel`."""
        super().__init__(noise, model.num_inference_steps)
        self.first_row = model.config.n_obs_steps - 1
        self._model = model
        self._condition = condition

    def _ending(self, noisy: Tensor, level: float) -> Tensor:
        config = self._model.config
        kept = self._model.noise_scheduler.alphas_cumprod
        signals = kept.sqrt()
        noises = (1 - kept).sqrt()
        # The timestep that mixes the two most nearly as this level does, of those that the policy takes.
        mixes = noises / (signals + noises)
        noisiest = int(self._model.noise_scheduler.timesteps[0])
        timestep = min(int((mixes - level).abs().argmin()), noisiest)
        signal = float(signals[timestep])
        noise = float(noises[timestep])
        sample = noisy * (signal + noise)
        timesteps = torch.full((len(noisy),), timestep, device=noisy.device)
        output = self._model.unet.forward(sample, timesteps, global_cond=self._condition)  # past our hook
        ending = output if config.prediction_type == "sample" else (sample - noise * output) / signal
        return (
            ending.clamp(-config.clip_sample_range, config.clip_sample_range)
            if config.clip_sample
            else ending
        )


type Listener = Callable[[Denoiser], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(policy: PreTrainedPolicy, hear: Listener) -> Iterator[None]:
    """Within the block, and in this thread, `hear` gets the policy's denoiser before its first step."""
    with ExitStack() as stack:
        stack.callback(_listener.reset, _listener.set(hear))
        if policy.config.type == "diffusion":
            hook = partial(_before_unet, policy.diffusion)
            stack.enter_context(policy.diffusion.unet.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def tap_euler_steps(policy: PreTrainedPolicy) -> None:
    """Have its modules call `euler_integrate` through us. That changes nothing unless we are `listening`."""
    for name in {kind.__module__ for each in policy.modules() for kind in type(each).__mro__}:
        if vars(module := sys.modules[name]).get("euler_integrate") is euler_integrate:
            vars(module)["euler_integrate"] = _before_euler_steps


def _before_euler_steps(*arguments: Any, **settings: Any) -> Tensor:
    if hear := _take_listener():
        hear(EulerDenoiser(*arguments, **settings))
    return euler_integrate(*arguments, **settings)


def _before_unet(model: nn.Module, unet: nn.Module, arguments: tuple, named: dict[str, Tensor]) -> None:
    if hear := _take_listener():
        hear(DiffusionDenoiser(model, arguments[0], named["global_cond"]))


def _take_listener() -> Listener | None:
    """It hears once a chunk."""
    hear = _listener.get()
    _listener.set(None)
    return hear
