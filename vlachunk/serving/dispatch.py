"""The server's requests in flight, as the network's thread sees them."""

import asyncio
import itertools
import time
from dataclasses import dataclass, replace

from vlachunk.control.messages import Delivery, Failure, Prepare, Reply, Request
from vlachunk.control.notices import notify
from vlachunk.errors import ChunkError, PolicyError
from vlachunk.serving.inference import Episode, Inference, Order, Replies
from vlachunk.serving.metrics import Metrics
from vlachunk.spec import USUAL_RATE_HZ
from vlachunk.types import printable

_PROBE_GAP_S = 5.0


class Client:
    """One connection's side of inference. A delivery holds all before it, so only the newest is kept."""

    def __init__(self) -> None:
        self.episode = Episode()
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


@dataclass
class _Flight:
    ticket: int  # stands for the client's own id, which it may use again
    id: int
    committed: int  # rows
    asked_s: float
    has_rows: bool = False
    rounds: int = 0  # that are counted


class Dispatcher:
    def __init__(
        self,
        inference: Inference[Client],
        metrics: Metrics,
        most: int,
        rate_hz: float | None,
        seed: int | None,
    ) -> None:
        """`most` is how many requests may be in flight."""
        self._inference, self._metrics, self._most, self._seed = inference, metrics, most, seed
        self._rate_hz = rate_hz or USUAL_RATE_HZ
        self._flights: dict[Client, _Flight] = {}
        self._tickets = itertools.count()
        self._reported: set[str] = set()
        self._is_in_doubt = asyncio.Event()
        self._is_broken = False
        metrics.in_flight.set_function(self._flights.__len__)

    @property
    def fault(self) -> str | None:
        """Why this server should get no more robots."""
        if self._inference.is_hung:
            return "The model has hung."
        return "The model fails its own test request." if self._is_broken else None

    async def watch_health(self, probe: Request) -> None:
        """A failure may be one client's doing, so the verdict comes from a request of the server's own."""
        while await self._is_in_doubt.wait():
            self.ask(client := Client(), probe)
            reply = await client.next_reply()
            self._is_broken = isinstance(reply, Failure) and not isinstance(reply.error, ChunkError)
            if not self._is_broken:
                self._is_in_doubt.clear()
            await asyncio.sleep(_PROBE_GAP_S)

    def ask(self, client: Client, request: Request | Prepare) -> None:
        self.cancel(client)
        if len(self._flights) >= self._most:
            self._metrics.refusals.labels("busy").inc()
            busy = ChunkError(
                f"The server is busy: it has {self._most} requests in flight, which is its limit."
            )
            return client.offer(Failure(request.id, busy))
        now_s = time.perf_counter()
        ticket = next(self._tickets)
        if isinstance(request, Prepare):
            self._flights[client] = _Flight(ticket, request.id, 0, now_s)
            return self._inference.post(
                client, Order(client.episode, replace(request, id=ticket), now_s, None)
            )
        committed = request.committed
        rows = 0 if committed is None or not committed.ndim else len(committed)
        self._flights[client] = _Flight(ticket, request.id, rows, now_s)
        seed = None if self._seed is None else self._seed + client.episode.asked
        client.episode.asked += 1
        runs_out_s = now_s + request.lead / self._rate_hz
        self._inference.post(client, Order(client.episode, replace(request, id=ticket), runs_out_s, seed))

    def cancel(self, client: Client) -> None:
        if client in self._flights:
            self._land(client, "cancelled")
            self._inference.post(client, None)

    def is_in_flight(self, client: Client) -> bool:
        return client in self._flights

    def deliver(self, replies: Replies[Client]) -> None:
        for client, reply in replies:
            if (flight := self._flights.get(client)) is None or flight.ticket != reply.id:
                continue
            if isinstance(reply, Delivery):
                self._count(client, flight, reply)
            elif isinstance(reply, Prepare):
                del self._flights[client]
            else:
                self._land(client, "failed")
                if isinstance(reply.error, PolicyError):
                    self._is_in_doubt.set()
                    self.report(f"A request failed. {reply.error}")
            client.offer(replace(reply, id=flight.id))

    def report(self, message: str) -> None:
        """Log it once, and only so many in all, so that no client can fill the log."""
        if (message := message[:500]) not in self._reported and len(self._reported) < 100:
            self._reported.add(message)
            notify(printable(message))

    def _count(self, client: Client, flight: _Flight, delivery: Delivery) -> None:
        metrics, chunk, seconds = self._metrics, delivery.chunk, time.perf_counter() - flight.asked_s
        if not flight.has_rows and (chunk.complete or len(chunk.actions) > flight.committed):
            flight.has_rows = True
            metrics.first_rows.observe(seconds)
        rounds, flight.rounds = chunk.rounds[flight.rounds :], len(chunk.rounds)
        metrics.rounds.inc(len(rounds))
        metrics.drafted.inc(sum(each.drafted for each in rounds))
        metrics.accepted.inc(sum(each.accepted for each in rounds))
        if chunk.complete:
            metrics.chunk.observe(seconds)
            self._land(client, "complete")

    def _land(self, client: Client, outcome: str) -> None:
        del self._flights[client]
        self._metrics.requests.labels(outcome).inc()
