"""One request to a LeRobot token policy, as a pass over many tokens with a cache that rolls back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

type Finish = Callable[[Tensor], np.ndarray]
"""From the model's own units, [1, steps, joints], to the robot's."""


class CachedWriter:
    budget: int
    chunk_id: int | None = None
    features: Tensor  # [n, width], behind the last logits

    def __init__(self, policy: Any, head: Tensor, batch: dict[str, Any], finish: Finish) -> None:
        """`head` is what `output_weights` gave, in float32: bfloat16 would round logits into ties."""
        self._policy, self._head, self._batch, self._finish = policy, head, batch, finish
        self._cache: Any = None
        self._held = 0

    @staticmethod
    def output_weights(policy: Any) -> Tensor:
        raise NotImplementedError

    def logits(self, tokens: list[int], first: int) -> Tensor:
        if self._cache is None:
            features = self._prefill(self._ids(tokens))
        else:
            self._cache.crop(first - 1 - self._held)
            features = self._extend(self._ids(tokens[first - 1 :]), len(tokens))
        self._held, self.features = len(tokens), features[0, first - len(tokens) - 1 :]
        return linear(self.features.float(), self._head)

    def actions(self, tokens: list[int], done: bool) -> np.ndarray | None:
        raise NotImplementedError

    def _prefill(self, ids: Tensor) -> Tensor:
        """Features [1, n, width] of the prompt and then ids [1, m]. It starts the cache."""
        raise NotImplementedError

    def _extend(self, ids: Tensor, written: int) -> Tensor:
        """Features [1, m, width] of ids [1, m], which bring the output to `written` tokens."""
        raise NotImplementedError

    def _ids(self, tokens: list[int]) -> Tensor:
        return torch.tensor([tokens], dtype=torch.long, device=self._head.device)
