"""The interface to a policy with continuous actions. Samplers, audits and distillation all use it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from threading import RLock
from typing import Protocol

import torch
from torch import Tensor

from vlachunk.models.devices import Graphs, cuda_precision, upload
from vlachunk.policies.schedules import Schedule


class Denoiser[Context](Protocol):
    def denoise(self, context: Context, x: Tensor, t: Tensor) -> Tensor:
        """Run one pass on x [n, rows, size] at the times t [n], and return the network's output like x.

        `n` is the context's batch size, or any number if that is 1. The inputs may be on the host.
        """
        ...


class Stages[Context](Denoiser[Context], Protocol):
    def encode(self, batch: Mapping[str, Tensor]) -> Context:
        """Run everything that does not depend on the denoising step. The result lasts until the next call.

        For a policy that takes no steps, such as ACT, the context is its actions, [batch, rows, size].
        """
        ...


@dataclass(frozen=True)
class ChunkLayout:
    """What a policy's stages work on."""

    rows: int
    size: int  # of a row, which may be padded beyond the robot's joints
    executed: slice  # the rows that are the chunk, from the observation's own tick on
    schedule: Schedule | None = None  # None if the policy takes no steps
    max_audit_levels: int = 1  # the levels of noise that an audit may try at once
    takes_batches: bool = True  # whether observations with different instructions can share a batch

    @property
    def steps(self) -> int:
        return self.schedule.steps if self.schedule else 0


def predict_actions[Context](
    denoiser: Denoiser[Context], schedule: Schedule, context: Context, noisy: Tensor, levels: list[float]
) -> Tensor:
    """Return the clean actions that one pass predicts, for chunks [n, rows, size] at n levels of noise.

    At a level from 0 to 1, a noisy chunk is `level * noise + (1 - level) * actions`. Both are on the host.
    """
    times, *factors = zip(*map(schedule.at_level, levels), strict=True)
    input_scale, input_gain, output_gain, limit = torch.tensor(factors)[..., None, None]
    x = noisy * input_scale
    output = denoiser.denoise(context, x, torch.tensor(times)).float().cpu()
    return (input_gain * x + output_gain * output).clamp(-limit, limit)


class StageRunner:
    """Runs one network's stages, for one thread at a time. With `fixed_shapes`, each is a CUDA graph."""

    def __init__(self, device: torch.device, fixed_shapes: bool, allows_tf32: bool = True) -> None:
        self.device = device
        self.graphs = Graphs(device) if fixed_shapes else None
        self._allows_tf32 = allows_tf32
        self._turn = RLock()

    def stage[**Given, Result](self, function: Callable[Given, Result]) -> Callable[Given, Result]:
        """Return the function, or one that replays it as a graph. Call that only while `running`."""
        return self.graphs.of(function) if self.graphs else function

    def upload(self, values: Tensor | None) -> Tensor:
        assert values is not None
        return upload(values, self.device)

    @contextmanager
    def running(self) -> Iterator[None]:
        without_autocast = torch.autocast(self.device.type, enabled=False)
        with (
            self._turn,
            torch.inference_mode(),
            without_autocast,
            cuda_precision(self.device, self._allows_tf32),
        ):
            yield
