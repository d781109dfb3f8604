"""A policy made as slow as a stated cost, to check the virtual clock against the real one."""

from collections.abc import Iterator
from dataclasses import asdict
from pkgutil import resolve_name
from typing import Any

import numpy as np

from vlachunk.control.clocks import MeasuredCost, PassCost, WallClock
from vlachunk.control.runners import Blueprint, Portable
from vlachunk.control.serving import Request, growing_chunks
from vlachunk.types import Chunk, Observation, Policy


class Delayed:
    """No chunk comes before its cost has passed. If the real work takes longer, it comes late."""

    def __init__(self, policy: Policy, cost: PassCost | MeasuredCost) -> None:
        self._policy, self._cost = policy, cost

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        clock = WallClock()
        started_s = clock.now()
        for chunk in growing_chunks(self._policy, Request(0, observation, task, committed)):
            clock.sleep_until(started_s + self._cost(chunk))
            yield chunk

    def reset(self) -> None:
        self._policy.reset()
        if assume_cost := getattr(self._policy, "assume_cost", None):
            assume_cost(self._cost.relative)


class _PortableDelayed(Delayed):
    def hand_over(self) -> Blueprint:
        assert isinstance(self._policy, Portable)
        return Blueprint(
            f"{__name__}:rebuild", asdict(self._policy.hand_over()) | {"cost": asdict(self._cost)}
        )


def delayed(policy: Policy, cost: PassCost | MeasuredCost) -> Any:
    return (_PortableDelayed if isinstance(policy, Portable) else Delayed)(policy, cost)


def rebuild(factory: str, arguments: dict[str, Any], cost: dict[str, Any]) -> Delayed:
    kind = PassCost if "pass_ms" in cost else MeasuredCost
    return Delayed(resolve_name(factory)(**arguments), kind(**cost))
