"""A policy on a server, as `load_policy` gives it. It needs no torch."""

import itertools
import time
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from threading import RLock
from typing import Any

import numpy as np

from vlachunk.control.boundary import Blueprint
from vlachunk.control.draft import Draft
from vlachunk.control.messages import Cancel, Delivery, Prepare, Request
from vlachunk.control.runners import await_reply
from vlachunk.errors import ChunkError, InputError, PolicyError
from vlachunk.policies.families import SERVED
from vlachunk.policies.loading import LoadedPolicy
from vlachunk.policies.session import BatchSession, Options
from vlachunk.serving.address import read_address
from vlachunk.serving.client import RECONNECT_S, RemoteRunner
from vlachunk.serving.link import LostError
from vlachunk.types import Chunk, Observation, decoding_label

_SETTINGS = ("decoding", "tolerance", "device", "dtype", "depth")  # which a local policy's arguments have too


class RemotePolicy(LoadedPolicy):
    def __init__(self, source: str, identity: str | None = None, **options: Any) -> None:
        """`identity` is that of the model which the server must have. `options` are as in `Options`."""
        address, usual = read_address(source), asdict(Options())
        self.arguments = {"source": source} | {name: usual[name] for name in _SETTINGS}
        self._resident = _Connection(self._blueprint(identity))
        try:
            self._hello = hello = self._resident.runner.greet()
            options.pop("trust_remote_code", None)
            if options.get("decoding") == hello.decoding:
                del options["decoding"]
            if chosen := [name for name, value in options.items() if value != usual.get(name)]:
                raise InputError(
                    f"The server at {address.url} chooses the {chosen[0]}, so give that to `vlachunk serve`."
                )
        except BaseException:
            self.close()
            raise
        self._resident.blueprint = self._blueprint(hello.identity)
        self._url, self._jpeg, self.spec = address.url, address.options.jpeg, hello.spec
        self.family, self.from_lerobot = replace(SERVED, stores_joints=hello.stores_joints), False
        frames = f", with frames as JPEG of quality {self._jpeg} (lossy)" if self._jpeg else ""
        self.description = f"{hello.description} It is served at {address.url}{frames}."

    batches = property(lambda self: self._hello.batches)
    is_lossy = property(lambda self: self._hello.lossy or bool(self._jpeg))
    fingerprint = property(lambda self: self._hello.identity)

    @property
    def decoding_name(self) -> str:
        name = self._hello.decoding
        return f"{decoding_label(name)} from JPEG (lossy)" if self._jpeg else name

    def assume_cost(self, pass_cost: object) -> None:
        """The server plans by its own machine, and by who else is asking."""

    def warm_up(self, task: str) -> None:
        """The server is warm."""

    def describe_weights(self) -> dict[str, Any]:
        named = {"policy": self._url, "decoding": self._hello.decoding, "lossy": self.is_lossy}
        return named | {"hash": self._hello.weights_hash}

    def hand_over(self) -> Blueprint:
        self.close()
        return self._blueprint(self._hello.identity)

    def close(self) -> None:
        """End the session on the server. A later request starts another."""
        if self._resident:
            self._resident.close()
        self._resident = None

    def resident(self) -> "_Connection":
        self._resident = self._resident or _Connection(self._blueprint(self._hello.identity))
        return self._resident

    def _blueprint(self, identity: str | None) -> Blueprint:
        arguments = {"source": self.arguments["source"], "identity": identity}
        return Blueprint(f"{__name__}:RemotePolicy", arguments, "vlachunk.serving.client:RemoteRunner")


class _Connection(BatchSession):
    """A session for a caller that waits for each answer."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self.runner = blueprint, RemoteRunner(blueprint)
        self.close = weakref.finalize(self, self.runner.close)
        self._ids = itertools.count()
        self._newest = -1
        self._turn = RLock()  # or one thread could take the reply that another waits for
        self._others: list[_Connection] = []  # for batches

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        yield from self._answers(self._ask(Request.of(observation, task, committed, streams=True)))

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        with self._turn:
            return self._whole(self._ask(Request.of(observation, task, committed, streams=False)))

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        """Each request has a session of its own, as on the server they are so many robots."""
        with self._turn:
            self._others += [_Connection(self.blueprint) for _ in range(len(tasks) - len(self._others))]
            asked = [
                (other, other._ask(Request(0, observation, task, None, streams=False)))
                for other, observation, task in zip(self._others, observations, tasks, strict=False)
            ]
            return [other._whole(request) for other, request in asked]

    def audit(self, request: Request) -> Iterator[Chunk]:
        yield from self._answers(self._ask(request))

    def draft_for(self, task: str, with_weights: bool) -> Draft | None:
        reply = self._prepare(Prepare(0, task, wants_draft=True, has_weights=not with_weights))
        return reply.draft if isinstance(reply, Prepare) else None

    def reset(self) -> None:
        with suppress(LostError):  # a new connection is a new session
            self._prepare(Prepare(0, None))

    def _prepare(self, message: Prepare) -> Prepare | Delivery:
        with self._turn:
            self._newest = next(self._ids)
            self.runner.send(replace(message, id=self._newest))
            return await_reply(self.runner, self._newest)

    def _ask(self, request: Request) -> Request:
        with self._turn:
            self._newest = next(self._ids)
            self.runner.send(request := replace(request, id=self._newest))
        return request

    def _await(self, request: Request) -> Prepare | Delivery:
        with self._turn:
            if request.id != self._newest:
                raise ChunkError("A newer request or a reset has replaced this one.")
            return await_reply(self.runner, request.id)

    def _whole(self, request: Request) -> Chunk:
        with closing(self._answers(request)) as chunks:
            return next(chunks)

    def _answers(self, request: Request) -> Generator[Chunk, None, None]:
        give_up_s, chunk = None, None
        try:
            while chunk is None or not chunk.complete:
                try:
                    reply = self._await(request)
                except LostError as error:
                    if chunk:  # another try might not continue the rows that were given
                        raise
                    give_up_s = give_up_s or time.monotonic() + RECONNECT_S
                    if time.monotonic() >= give_up_s:
                        raise PolicyError(str(error)) from None
                    request = self._ask(request)
                else:
                    if isinstance(reply, Delivery):
                        yield (chunk := reply.chunk)
        finally:
            with self._turn:
                if request.id == self._newest and not (chunk and chunk.complete) and self.close.alive:
                    self.runner.send(Cancel())
