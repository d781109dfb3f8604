"""The interface to a policy with continuous actions. Samplers, audits and distillation all use it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from threading import RLock
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vlachunk.models.devices import Graphs, cuda_precision, upload
from vlachunk.policies.layout import ChunkLayout, HostDenoiser, as_array

type TensorBatch = dict[str, Tensor]
"""A batch as LeRobot's policies annotate it. Only its tensors can be read."""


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


def on_host[Context](denoiser: Denoiser[Context]) -> HostDenoiser[Context]:
    """Return its passes as a function of NumPy arrays, which is how the samplers and the audit take them."""

    def denoise(context: Context, x: np.ndarray, t: np.ndarray) -> np.ndarray:
        return as_array(denoiser.denoise(context, torch.from_numpy(x), torch.from_numpy(t)))

    return denoise


def draw_noise(
    layout: ChunkLayout, batch_size: int, device: torch.device, start: Tensor | None = None
) -> np.ndarray:
    """Return a chunk's noise as LeRobot draws it, [draws, batch, rows, size]. `start` replaces the first."""
    shape = (batch_size, layout.rows, layout.size) if start is None else start.shape
    draw = partial(torch.randn, shape, dtype=torch.float32, device=device)
    # One call for each step, as a single large one would give other numbers.
    first = draw() if start is None else start.to(device, torch.float32)
    return torch.stack([first, *(draw() for _ in range(layout.noise_draws - 1))]).numpy(force=True)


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
        if torch.compiler.is_exporting():
            yield
            return
        without_autocast = torch.autocast(self.device.type, enabled=False)
        with (
            self._turn,
            torch.inference_mode(),
            without_autocast,
            cuda_precision(self.device, self._allows_tf32),
        ):
            yield
