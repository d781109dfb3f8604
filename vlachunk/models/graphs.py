"""CUDA graphs: a function's launches, recorded once and replayed as one."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

_WARM_UP_CALLS = 2
_MOST_GRAPHS = 32  # of one function; the one that was used longest ago makes room


def capture[Result](work: Callable[[], Result], device: torch.device, pool: Any) -> Callable[[], Result]:
    """A function that replays `work`. Its result lasts until a graph in the same `pool` is replayed."""
    with torch.cuda.device(device):
        current, stream, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(current)
        # Also around the capture, which leaves its own stream current if it fails.
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):
                work()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = work()
        current.wait_stream(stream)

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
        self.device, self.failed = device, False

    def of[**Given, Result](self, function: Callable[Given, Result]) -> Callable[Given, Result]:
        """With a graph for each set of shapes. Its result lasts until its next call."""
        graphs: dict[Any, tuple[list[Tensor], Callable[[], Result]]] = {}
        pool = torch.cuda.graph_pool_handle()

        def replayed(*arguments: Given.args, **named: Given.kwargs) -> Result:
            if self.failed:
                return function(*arguments, **named)
            leaves, layout = tree_flatten((arguments, named))
            key = layout, *((each.shape, each.dtype) if isinstance(each, Tensor) else each for each in leaves)
            if (found := graphs.pop(key, None)) is None:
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
            if len(graphs) > _MOST_GRAPHS:
                del graphs[next(iter(graphs))]
            torch._foreach_copy_(inputs, _tensors(leaves))
            return replay()

        return replayed


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [each for each in leaves if isinstance(each, Tensor)]
