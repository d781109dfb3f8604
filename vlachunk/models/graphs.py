"""CUDA graphs: a function's launches, recorded once and replayed as one."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

_WARM_UP_CALLS = 2
_MOST_GRAPHS = 32  # of one function; past that, all of them are dropped


class Pool:
    """Memory that graphs share. They only do so if they are captured on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)


def capture[Result](work: Callable[[], Result], device: torch.device, pool: Pool) -> Callable[[], Result]:
    """A function that replays `work`. Its result lasts until a graph in the same `pool` is replayed."""
    with torch.cuda.device(device):
        current = torch.cuda.current_stream()
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        untouched = generator.clone_state()
        pool.stream.wait_stream(current)
        try:
            # Also around the capture, which leaves its own stream current if it fails.
            with torch.cuda.stream(pool.stream):
                for _ in range(_WARM_UP_CALLS):  # kernels are compiled here, as a capture cannot do it
                    work()
                with torch.cuda.graph(graph, pool.handle, pool.stream, capture_error_mode="thread_local"):
                    result = work()
        except RuntimeError:
            # Before torch 2.12 the generator is left capturing, and the next noise that is drawn raises.
            generator.graphsafe_set_state(untouched)
            raise
        finally:
            current.wait_stream(pool.stream)

    def replay() -> Result:
        graph.replay()
        return result

    return replay


def warn_of_ordinary_passes(error: Exception) -> None:
    cause = str(error).strip().partition("\n")[0]
    logging.getLogger("vlachunk").warning(f"A CUDA graph was not captured, so ordinary passes run: {cause}")


class Graphs:
    """Functions on one device, which all return to ordinary passes if one cannot be captured."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.failed = False

    def of[**Given, Result](self, function: Callable[Given, Result]) -> Callable[Given, Result]:
        """With a graph for each set of shapes. Its result lasts until its next call."""
        graphs: dict[Any, tuple[list[Tensor], Callable[[], Result]]] = {}
        pool = Pool(self.device)

        def replayed(*arguments: Given.args, **named: Given.kwargs) -> Result:
            nonlocal pool
            if self.failed:
                return function(*arguments, **named)
            leaves, layout = tree_flatten((arguments, named))
            key = layout, *((each.shape, each.dtype) if isinstance(each, Tensor) else each for each in leaves)
            if (found := graphs.get(key)) is None:
                if len(graphs) >= _MOST_GRAPHS:
                    # Destroying one graph can free memory that the others in its pool still use.
                    graphs.clear()
                    pool = Pool(self.device)
                fixed = [each.clone() if isinstance(each, Tensor) else each for each in leaves]
                in_order, by_name = tree_unflatten(fixed, layout)
                try:
                    found = (
                        _tensors(fixed),
                        capture(lambda: function(*in_order, **by_name), self.device, pool),
                    )
                except RuntimeError as error:
                    self.failed = True
                    warn_of_ordinary_passes(error)
                    return function(*arguments, **named)
            inputs, replay = graphs[key] = found
            torch._foreach_copy_(inputs, _tensors(leaves))
            return replay()

        return replayed


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [each for each in leaves if isinstance(each, Tensor)]
