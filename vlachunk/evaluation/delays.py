"""A policy made as slow as a stated cost, to check the virtual clock against the real one."""

from collections.abc import Iterator
from dataclasses import asdict
from pkgutil import resolve_name
from typing import Any

import numpy as np

from vlachunk.control.boundary import Blueprint, WrappedPolicy
from vlachunk.control.clocks import MeasuredCost, PassCost, WallClock
from vlachunk.control.messages import Request
from vlachunk.types import Chunk, Observation, Policy


class Delayed(WrappedPolicy):
    """No chunk comes before its cost has passed. If the real work takes longer, it comes late."""

    def __init__(self, policy: Policy, cost: PassCost | MeasuredCost) -> None:
        super().__init__(policy)
        self._cost = cost

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        return self._delayed(super().stream(observation, task, committed))

    def audit(self, request: Request) -> Iterator[Chunk]:
        return self._delayed(super().audit(request))

    def _delayed(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        clock = WallClock()
        started_s = clock.now()
        for chunk in chunks:
            clock.sleep_until(started_s + self._cost(chunk))
            yield chunk

    def reset(self) -> None:
        super().reset()
        self.assume_cost(self._cost.relative)

    def hand_over(self) -> Blueprint | None:
        inner = super().hand_over()
        if inner is None:
            return None
        arguments = {"factory": inner.factory, "arguments": inner.arguments, "cost": asdict(self._cost)}
        return Blueprint(f"{__name__}:rebuild", arguments)


def rebuild(factory: str, arguments: dict[str, Any], cost: dict[str, Any]) -> Delayed:
    kind = PassCost if "pass_ms" in cost else MeasuredCost
    return Delayed(resolve_name(factory)(**arguments), kind(**cost))
