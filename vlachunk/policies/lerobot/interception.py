"""The stages of any LeRobot policy, found by intercepting its call of `euler_integrate`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lerobot.policies import PreTrainedPolicy
from lerobot.policies.common.flow_matching import FlowConvention, euler_integrate
from torch import Tensor

from vlachunk.policies.stages import Stages


class CapturedDenoiser:
    """The arguments of one call of `euler_integrate`. Its velocity has the batch's observations encoded."""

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
        self.noise = noise  # [batch, rows, size]
        self.steps = (num_steps or 0) if time_grid is None else len(time_grid) - 1
        self._velocity = velocity
        self._has_noise_at_one = convention is FlowConvention.NOISE_AT_ONE
        self._takes_step = step_aware
        device = noise.device.type
        autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._inference_mode = partial(torch.inference_mode, torch.is_inference_mode_enabled())
        self._autocast = partial(torch.autocast, *autocast)

    def velocity(self, x: Tensor, time: float) -> Tensor:
        """Return the velocity at x, shaped like `noise`, in a flow that has its noise at time 1."""
        own_time = torch.full(
            (len(x),), time if self._has_noise_at_one else 1 - time, device=self.noise.device
        )
        # Those that take the step only divide it by their count, so it need not be whole.
        step = [(1 - time) * self.steps] if self._takes_step else []
        with self._inference_mode(), torch.no_grad(), self._autocast():
            velocity = self._velocity(x.to(self.noise), own_time, *step).float()
        return velocity if self._has_noise_at_one else -velocity


type Context = CapturedDenoiser | Tensor
"""A policy that never calls `euler_integrate` has its actions for a context."""


class _StepsSkippedError(Exception):
    """Leaves LeRobot's code once it has encoded."""


@dataclass(frozen=True)
class InterceptedStages(Stages[Context]):
    predict: Callable[..., Tensor]  # LeRobot's own code, from a batch to its chunk

    def encode(self, batch: Mapping[str, Tensor]) -> Context:
        return self.run(batch, lambda _: False)[0]

    def denoise(self, context: Context, x: Tensor, t: Tensor) -> Tensor:
        assert isinstance(context, CapturedDenoiser)
        size = len(context.noise)  # the policy's code takes one time, and the batch that it encoded
        parts = zip(x.split(size), t[::size].tolist(), strict=True)
        return torch.cat([context.velocity(part, time) for part, time in parts])

    def run(
        self, batch: Mapping[str, Tensor], needs_steps: Callable[[Context], bool] | None, **sampling: object
    ) -> tuple[Context, Tensor | None]:
        """Return the context, and the chunk unless `needs_steps` declined the steps."""
        captured: list[CapturedDenoiser] = []

        def on_steps(denoiser: CapturedDenoiser) -> None:
            captured.append(denoiser)
            if needs_steps and not needs_steps(denoiser):
                raise _StepsSkippedError

        actions = None
        with suppress(_StepsSkippedError), _capturing(on_steps):
            actions = self.predict(batch, **sampling)
        if captured:
            return captured[0], actions
        assert actions is not None
        if needs_steps:
            needs_steps(actions)
        return actions, actions


_callback: ContextVar[Callable[[CapturedDenoiser], None] | None] = ContextVar("callback", default=None)


def intercept_euler_steps(policy: PreTrainedPolicy) -> None:
    """Route a policy's calls of `euler_integrate` through us. Only `InterceptedStages` is affected."""
    for name in {kind.__module__ for module in policy.modules() for kind in type(module).__mro__}:
        if vars(source := sys.modules[name]).get("euler_integrate") is euler_integrate:
            vars(source)["euler_integrate"] = _euler_integrate


@contextmanager
def _capturing(callback: Callable[[CapturedDenoiser], None]) -> Iterator[None]:
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


def _euler_integrate(*arguments: Any, **settings: Any) -> Tensor:
    if callback := _callback.get():
        _callback.set(None)  # only a chunk's first call counts
        callback(CapturedDenoiser(*arguments, **settings))
    return euler_integrate(*arguments, **settings)
