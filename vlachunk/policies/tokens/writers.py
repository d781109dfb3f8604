"""What a token policy must offer, and that as the core's target. docs/your-model.md is the guide."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vlachunk.errors import PolicyError
from vlachunk.speculation.protocols import DecodeRequest
from vlachunk.types import Observation

MAX_BUDGET = 4096
_PROMPT = (0,)  # stands for the whole observation, which only the writer knows


class Writer(Protocol):
    """Writes one request's chunk. It may also have `stop_tokens`, `forced`, `guess` and `temperature`."""

    budget: int  # the most tokens in a chunk

    def logits(self, tokens: list[int], first: int) -> Tensor:
        """In one pass, [len(tokens) + 1 - first, vocabulary]: for tokens[first:], then for the next token.

        After the first call, `first` is 1 or more and never falls, and tokens[: first - 1] are as they were.
        """
        ...

    def actions(self, tokens: list[int], done: bool) -> np.ndarray | None:
        """[steps, joints]. Before `done`, only the steps that no later token can change, or None."""
        ...


type Start = Callable[[Observation, str, np.ndarray | None], Writer]


class WriterTarget:
    def __init__(self, writer: Writer) -> None:
        if type(budget := getattr(writer, "budget", None)) is not int or not 0 < budget <= MAX_BUDGET:
            raise PolicyError(f"A writer's budget is a whole number from 1 to {MAX_BUDGET}, not {budget!r}.")
        self.writer = writer
        self._read: list[int] = []

    def request(self, samples: bool = True) -> DecodeRequest:
        """If it `samples` at a temperature, the seed comes from torch's generator, as LeRobot's does."""
        writer = self.writer
        temperature = getattr(writer, "temperature", 0.0) if samples else 0.0
        return DecodeRequest(
            _PROMPT,
            writer.budget,
            list(getattr(writer, "forced", ())),
            frozenset(getattr(writer, "stop_tokens", ())),
            temperature,
            seed=int(torch.randint(2**62, ())) if temperature else 0,
        )

    def score(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        self._read += tokens[0]
        logits = self.logits(self._read[len(_PROMPT) :], len(self._read) - last[0])
        return [logits], [getattr(self.writer, "features", logits[:, :0])]

    def rollback(self, row: int, length: int) -> None:
        del self._read[length:]

    @torch.inference_mode()
    def logits(self, tokens: list[int], first: int) -> Tensor:
        logits, count = self.writer.logits(tokens, first), len(tokens) + 1 - first
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != count:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise PolicyError(
                f"For {len(tokens)} tokens and first={first}, `logits` must return a tensor of shape "
                f"({count}, vocabulary), not {found}."
            )
        return logits

    @torch.inference_mode()
    def actions(self, tokens: list[int], done: bool) -> np.ndarray | None:
        given = self.writer.actions(list(tokens), done)
        if given is None and not done:
            return None
        actions = np.array(given.float().cpu().numpy() if isinstance(given, Tensor) else given, np.float32)
        if actions.ndim != 2:
            raise PolicyError(f"`actions` must return an array [steps, joints], not shape {actions.shape}.")
        return actions
