"""Any object with `predict` and `reset`, as a whole policy. Only here is one asked what else it has."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vlachunk.control.draft import Draft
from vlachunk.control.messages import Request
from vlachunk.errors import InputError, PolicyError
from vlachunk.spec import PolicySpec
from vlachunk.types import Chunk, Observation, Policy


@dataclass(frozen=True)
class Blueprint:
    """How another process can build a policy."""

    factory: str  # "module:function"
    arguments: dict[str, Any]  # JSON values
    runner: str = "vlachunk.serving.process:ProcessRunner"  # the executor's end of that process


class WrappedPolicy:
    def __init__(self, policy: Any) -> None:
        self._policy = policy

    @property
    def spec(self) -> PolicySpec:
        """A user's policy may declare `joints`, `cameras` and `rate_hz` in its place."""
        if isinstance(spec := getattr(self._policy, "spec", None), PolicySpec):
            return spec
        joints, cameras, rate_hz = (
            getattr(self._policy, name, None) for name in ("joints", "cameras", "rate_hz")
        )
        return PolicySpec(action_keys=list(joints or ()) or None, cameras=cameras or {}, rate_hz=rate_hz)

    @property
    def batches(self) -> bool:
        return getattr(self._policy, "batches", hasattr(self._policy, "predict_batch")) is not False

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        *_, chunk = self.stream(observation, task, committed)
        return chunk

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        return [
            replace(_as_chunk(each), complete=True)
            for each in self._policy.predict_batch(observations, tasks)
        ]

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        """The growing chunk, which always ends complete."""
        stream = getattr(self._policy, "stream", None)
        method: Callable[..., Any] = stream or self._policy.predict
        parameters = inspect.signature(method).parameters.values()
        takes_committed = any(
            each.name == "committed" or each.kind is each.VAR_KEYWORD for each in parameters
        )
        result = method(observation, task, **({"committed": committed} if takes_committed else {}))
        chunk = None
        for given in result if stream else [result]:
            yield (chunk := _as_chunk(given))
        if chunk is None:
            raise PolicyError("The policy's `stream` yielded no chunk.")
        if not chunk.complete:
            yield replace(chunk, complete=True)

    def draft_for(self, task: str, with_weights: bool) -> Draft | None:
        return self._if_it_has("draft_for", task, with_weights)

    def audit(self, request: Request) -> Iterator[Chunk]:
        """Only for a policy that has given a draft."""
        return self._policy.audit(request)

    def reset(self) -> None:
        self._policy.reset()

    def load(self) -> None:
        """Read the weights now, so that a bad checkpoint fails here."""
        self._if_it_has("resident")

    def warm_up(self, task: str) -> None:
        self._if_it_has("warm_up", task)

    def assume_cost(self, pass_cost: Callable[[int], float] | None) -> None:
        self._if_it_has("assume_cost", pass_cost)

    def identity(self) -> dict[str, Any]:
        """For a trace: which weights these are, and how they decode."""
        return self._if_it_has("describe_weights") or {"policy": type(self._policy).__qualname__}

    def hand_over(self) -> Blueprint | None:
        """Free this process's copy of the weights. None for a policy that only this process can run."""
        return self._if_it_has("hand_over")

    def _if_it_has(self, method: str, *arguments: object) -> Any:
        found = getattr(self._policy, method, None)
        return found(*arguments) if found else None


def _as_chunk(given: Any) -> Chunk:
    if not hasattr(given, "actions"):
        raise PolicyError(f"The policy returned {type(given).__name__}, not a vlachunk.Chunk with `actions`.")
    return given if isinstance(given, Chunk) else Chunk(given.actions, getattr(given, "passes", 1))


def is_policy(given: object) -> bool:
    return all(callable(getattr(given, name, None)) for name in ("predict", "reset"))


def wrap(policy: Policy) -> WrappedPolicy:
    if not is_policy(policy):
        raise InputError(
            f"A policy needs `predict` and `reset`, as one from load_policy has, unlike {policy!r}."
        )
    return policy if isinstance(policy, WrappedPolicy) else WrappedPolicy(policy)
