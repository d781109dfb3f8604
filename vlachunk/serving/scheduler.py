"""The server's requests in flight. The network's thread posts them, and the model's thread answers."""

import asyncio
import hashlib
import itertools
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from threading import Condition
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from vlachunk.control.background import notify
from vlachunk.control.messages import ChunkUpdate, Error, Ready, Reply, Request, Reset, Session
from vlachunk.errors import ChunkError, PolicyError
from vlachunk.files import SAMPLED_DIGITS
from vlachunk.policies.engine import ANY_INSTRUCTION, Batcher, Engine, Job
from vlachunk.policies.loading import LoadedPolicy
from vlachunk.remote.codec import ServerInfo
from vlachunk.spec import DEFAULT_RATE_HZ, PolicySpec
from vlachunk.types import printable

_CHANGE_ACTIONS = ("tolerance", "dtype", "refresh", "flow_steps")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8)
_WAKE_S = 0.2  # on Windows, a signal's handler cannot run during a wait
_HUNG_S = 45.0  # in one pass or stage
_HUNG_MARGIN = 2  # times the longest that has ended
_PROBE_GAP_S = 5.0


@dataclass(frozen=True)
class ServedModel:
    """A policy, loaded and warm."""

    info: ServerInfo
    new_session: Callable[[], Session]
    batcher: Batcher
    task: str = ANY_INSTRUCTION  # one that it is warm for


def load_for_serving(policy: LoadedPolicy, max_batch: int | None) -> ServedModel:
    """Load and warm up a policy. Call it on the thread that will run it, as torch is slower on any other."""
    model = policy.load_model()
    weights_hash = str(policy.describe_weights()["hash"])
    batcher = model.batcher(max_batch)
    task = model.prepare_to_serve()
    _warm_up(batcher, model.session(), policy.spec, task)
    info = ServerInfo(
        policy.spec,
        policy.folder.name,
        policy.description,
        policy.decoding_name,
        policy.is_lossy,
        weights_hash,
        _identity(policy, weights_hash, model.backend_names),
        policy.batches,
        policy.stores_joints,
    )
    return ServedModel(info, model.session, batcher, task)


def _warm_up(batcher: Batcher, session: Session, spec: PolicySpec, task: str) -> None:
    """Run batches of 1, 2, 4 and so on, since a GPU records a graph for each size."""
    engine: Engine[int] = Engine(batcher)
    request = Request(0, spec.dummy_observation(), task, None)
    for power in range(batcher.room.bit_length()):
        for robot in range(2**power):
            engine.add(robot, Job(session, request))
        while not engine.is_idle:
            for _, reply in engine.step():
                # Grey frames may well get nonsense for an answer.
                if isinstance(reply, Error) and not reply.is_transient:
                    raise reply.error
    session.reset()


def _identity(policy: LoadedPolicy, weights_hash: str, backend_names: str = "") -> str:
    """Describe all that changes the actions. Tokens do not depend on the device, the depth or speculation."""
    settings = [policy.arguments.get(name) for name in _CHANGE_ACTIONS]
    settings += sorted((policy.options.overrides or {}).items())
    if backend_names:
        settings.append(backend_names)
    lossy = [policy.decoding_name, policy.arguments["depth"]] if policy.is_lossy else []
    fingerprint = policy.fingerprint
    sampled_hash = fingerprint[:SAMPLED_DIGITS] if weights_hash == fingerprint else weights_hash
    described = json.dumps([fingerprint[:SAMPLED_DIGITS], sampled_hash, settings, lossy])
    # In two halves, as the fingerprint is.
    return hashlib.sha256(described.encode()).hexdigest()[:SAMPLED_DIGITS] + fingerprint[SAMPLED_DIGITS:]


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.connections = Gauge("vlachunk_connections", "Open sessions.", registry=registry)
        self.in_flight = Gauge("vlachunk_requests_in_flight", "Requests that wait or run.", registry=registry)
        self.queued = Gauge("vlachunk_requests_queued", "Requests that wait for a pass.", registry=registry)
        self.requests = Counter(
            "vlachunk_requests", "Requests that have ended.", ["outcome"], registry=registry
        )
        self.refusals = Counter("vlachunk_refusals", "What was turned away.", ["reason"], registry=registry)
        times = partial(Histogram, buckets=_SECONDS, registry=registry)
        self.first_rows = times("vlachunk_first_rows_seconds", "From a request to its first new rows.")
        self.chunk = times("vlachunk_chunk_seconds", "From a request to its whole chunk.")
        self.busy = Counter("vlachunk_busy_seconds", "Time spent on inference.", registry=registry)
        self.rounds = Counter("vlachunk_rounds", "Checks of a draft, over all requests.", registry=registry)
        self.drafted = Counter("vlachunk_drafted", "Tokens or rows that were drafted.", registry=registry)
        self.accepted = Counter("vlachunk_accepted", "Those of them that were accepted.", registry=registry)

    def text(self) -> str:
        return generate_latest(self._registry).decode()


class SessionSlot:
    """Holds a robot's session. That is made with its first request, so a mere connection costs nothing."""

    session: Session | None = None
    asked = 0  # requests so far


class Client:
    """One connection's side of inference. A delivery holds all before it, so only the newest is kept."""

    def __init__(self) -> None:
        self.slot = SessionSlot()
        self._reply: Reply | None = None
        self._has_reply = asyncio.Event()

    @property
    def has_reply(self) -> bool:
        return self._has_reply.is_set()

    def offer(self, reply: Reply) -> None:
        self._reply = reply
        self._has_reply.set()

    async def next_reply(self) -> Reply:
        await self._has_reply.wait()
        self._has_reply.clear()
        assert self._reply
        return self._reply


class Posted(NamedTuple):
    slot: SessionSlot
    request: Request | Reset
    runs_out_s: float
    seed: int | None


type Replies = list[tuple[Client, Reply]]


class Inference:
    def __init__(self, served: ServedModel, metrics: Metrics) -> None:
        self._served = served
        self._metrics = metrics
        self._engine: Engine[Client] = Engine(served.batcher)
        self._changed = Condition()
        self._is_stopped = False
        self._posts: dict[Client, Posted | None] = {}
        self._busy_since_s = math.inf
        self._longest_s = 0.0

    @property
    def is_hung(self) -> bool:
        return time.perf_counter() - self._busy_since_s > max(_HUNG_S, _HUNG_MARGIN * self._longest_s)

    def post(self, robot: Client, posted: Posted | None) -> None:
        """Post a robot's request in place of its last one; None cancels. Any thread may call this."""
        with self._changed:
            self._posts[robot] = posted
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def run(self, deliver: Callable[[Replies], object]) -> None:
        """Answer requests until `stop` is called. `deliver` must not block."""
        while not self._is_stopped:
            replies = self._take_posts()
            if not self._engine.is_idle:
                self._busy_since_s = time.perf_counter()
                replies += self._engine.step()
                took_s = time.perf_counter() - self._busy_since_s
                self._busy_since_s = math.inf
                self._longest_s = max(self._longest_s, took_s)
                self._metrics.busy.inc(took_s)
            self._metrics.queued.set(self._engine.waiting)
            if replies:
                deliver(replies)

    def _take_posts(self) -> Replies:
        with self._changed:
            self._changed.wait_for(
                lambda: self._posts or self._is_stopped or not self._engine.is_idle, _WAKE_S
            )
            posts = self._posts
            self._posts = {}
        replies: Replies = []
        for robot, posted in posts.items():
            self._engine.cancel(robot)
            if posted is None:
                continue
            slot, request, runs_out_s, seed = posted
            try:
                slot.session = slot.session or self._served.new_session()
                if isinstance(request, Reset):
                    replies.append((robot, slot.session.ready(request)))
                else:
                    self._engine.add(robot, Job(slot.session, request, runs_out_s, seed))
            except Exception as error:
                replies.append((robot, Error.of(request.id, error)))
        return replies


@dataclass
class _InFlight:
    ticket: int  # stands for the client's own id, which it may use again
    id: int
    asked_s: float
    committed: int = 0  # rows
    has_rows: bool = False
    rounds: int = 0  # that are counted


class Dispatcher:
    def __init__(
        self,
        inference: Inference,
        metrics: Metrics,
        limit: int,
        rate_hz: float | None,
        seed: int | None,
    ) -> None:
        """Allow up to `limit` requests in flight."""
        self._inference = inference
        self._metrics = metrics
        self._limit = limit
        self._seed = seed
        self._rate_hz = rate_hz or DEFAULT_RATE_HZ
        self._flights: dict[Client, _InFlight] = {}
        self._tickets = itertools.count()
        self._reported: set[str] = set()
        self._needs_health_check = asyncio.Event()
        self._is_broken = False
        metrics.in_flight.set_function(self._flights.__len__)

    @property
    def fault(self) -> str | None:
        """Why this server should get no more robots, or None if it is healthy."""
        if self._inference.is_hung:
            return "The model has hung."
        return "The model fails its own test request." if self._is_broken else None

    async def watch_health(self, probe: Request) -> None:
        """Send a test request after each failure, since the failure may have been one client's fault."""
        while await self._needs_health_check.wait():
            self.ask(client := Client(), probe)
            reply = await client.next_reply()
            self._is_broken = isinstance(reply, Error) and not reply.is_transient
            if not self._is_broken:
                self._needs_health_check.clear()
            await asyncio.sleep(_PROBE_GAP_S)

    def ask(self, client: Client, request: Request | Reset) -> None:
        self.cancel(client)
        if len(self._flights) >= self._limit:
            self._metrics.refusals.labels("busy").inc()
            busy = f"The server is busy: it has {self._limit} requests in flight, which is its limit."
            return client.offer(Error(request.id, ChunkError(busy)))
        flight = self._flights[client] = _InFlight(next(self._tickets), request.id, time.perf_counter())
        runs_out_s = flight.asked_s
        seed = None
        if isinstance(request, Request):
            committed = request.committed
            flight.committed = 0 if committed is None or not committed.ndim else len(committed)
            runs_out_s += request.lead / self._rate_hz
            seed = None if self._seed is None else self._seed + client.slot.asked
            client.slot.asked += 1
        posted = Posted(client.slot, replace(request, id=flight.ticket), runs_out_s, seed)
        self._inference.post(client, posted)

    def cancel(self, client: Client) -> None:
        if client in self._flights:
            self._finish(client, "cancelled")
            self._inference.post(client, None)

    def is_in_flight(self, client: Client) -> bool:
        return client in self._flights

    def deliver(self, replies: Replies) -> None:
        for client, reply in replies:
            if (flight := self._flights.get(client)) is None or flight.ticket != reply.id:
                continue
            if isinstance(reply, ChunkUpdate):
                self._count(client, flight, reply)
            elif isinstance(reply, Ready):
                del self._flights[client]
            else:
                self._finish(client, "failed")
                if isinstance(reply.error, PolicyError):
                    self._needs_health_check.set()
                    self.report(f"A request failed. {reply.error}")
            client.offer(replace(reply, id=flight.id))

    def report(self, message: str) -> None:
        """Log a message once, and only so many in all, so that no client can fill the log."""
        if (message := message[:500]) not in self._reported and len(self._reported) < 100:
            self._reported.add(message)
            notify(printable(message))

    def _count(self, client: Client, flight: _InFlight, delivery: ChunkUpdate) -> None:
        metrics = self._metrics
        chunk = delivery.chunk
        seconds = time.perf_counter() - flight.asked_s
        if not flight.has_rows and (chunk.complete or len(chunk.actions) > flight.committed):
            flight.has_rows = True
            metrics.first_rows.observe(seconds)
        rounds = chunk.rounds[flight.rounds :]
        flight.rounds = len(chunk.rounds)
        metrics.rounds.inc(len(rounds))
        metrics.drafted.inc(sum(verified.drafted for verified in rounds))
        metrics.accepted.inc(sum(verified.accepted for verified in rounds))
        if chunk.complete:
            metrics.chunk.observe(seconds)
            self._finish(client, "complete")

    def _finish(self, client: Client, outcome: str) -> None:
        del self._flights[client]
        self._metrics.requests.labels(outcome).inc()
