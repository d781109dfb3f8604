"""When to ask the policy for a chunk, and which of its rows is for which tick."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from statistics import median_low
from typing import NamedTuple

import numpy as np

from vlachunk.control.clocks import Clock
from vlachunk.control.messages import Cancel, ChunkUpdate, Error, Ready, Request, Reset
from vlachunk.control.runners import Runner
from vlachunk.control.trace import RunReport, Seam
from vlachunk.errors import InputError, VlachunkError, policy_logger
from vlachunk.observations import finite_array, read_only
from vlachunk.spec import MOST_CHUNK_STEPS
from vlachunk.types import Chunk, ChunkRow, Observation

MODES = ("async", "sync")
_LATENCY_SAMPLES = 3
_MOST_TICKS_BEHIND = 256  # that an observation's stamp is lined up over


@dataclass(frozen=True)
class ReplanRules:
    replan_ticks: int
    max_age_s: float
    stops_to_think: bool = False  # the robot runs a whole chunk, then holds until all of the next has come
    most_rows: int | None = None  # of a chunk that are run


class RequestStamp(NamedTuple):
    """The moment at which a request's observation was taken."""

    request_id: int
    tick: int
    time_s: float
    executed: int  # actions executed by then: the place of its chunk's row 0


class Step(NamedTuple):
    action: np.ndarray
    stamp: RequestStamp
    chunk: Chunk
    row: int
    seam: Seam | None = None


class Timeline:
    """Verified actions, laid out by the count of actions executed.

    At each place the newest chunk that reaches it wins. Older ones cover what it has yet to verify.
    """

    def __init__(self) -> None:
        self.executed = 0
        self._chunks: dict[RequestStamp, tuple[np.ndarray, Chunk]] = {}  # oldest first

    def splice(self, stamp: RequestStamp, actions: np.ndarray, chunk: Chunk) -> None:
        """Set a request's rows so far, [steps, joints]. Those whose place has passed are never used."""
        self._chunks[stamp] = actions, chunk

    def cancel(self, stamp: RequestStamp) -> None:
        self._chunks.pop(stamp, None)

    def clear(self) -> None:
        self._chunks = {}

    def expire(self, oldest_s: float) -> None:
        """Drop the chunks whose observations were taken before this time."""
        self._chunks = {stamp: each for stamp, each in self._chunks.items() if stamp.time_s >= oldest_s}

    def lead_of(self, stamp: RequestStamp) -> int:
        rows = len(self._chunks[stamp][0]) if stamp in self._chunks else 0
        return max(0, stamp.executed + rows - self.executed)

    @property
    def lead(self) -> int:
        """Ticks for which there is a verified action."""
        return max(map(self.lead_of, self._chunks), default=0)

    def peek(self, ahead: int = 0) -> Step | None:
        for stamp, (actions, chunk) in reversed(self._chunks.items()):
            row = self.executed + ahead - stamp.executed
            if row < len(actions):
                return Step(actions[row], stamp, chunk, row)
        return None

    def seam_at(self, step: Step, earlier: RequestStamp) -> Seam:
        """For the next step, which is the first from its chunk."""
        rows = self._chunks[earlier][0] if earlier in self._chunks else ()
        row = self.executed - earlier.executed
        before = self._chunks[step.stamp][0][step.row - 1] if step.row else None
        return Seam(before, rows[row] if row < len(rows) else None)

    def advance(self) -> None:
        self.executed += 1
        self._chunks = {stamp: each for stamp, each in self._chunks.items() if self.lead_of(stamp)}


@dataclass(eq=False)
class ChunkScheduler:
    """For one run. Everything queued lives here, so nothing can outlast its episode."""

    _runner: Runner
    _ids: Iterator[int]
    _schedule: ReplanRules
    _clock: Clock
    _joints: Sequence[str]
    _report: RunReport

    def __post_init__(self) -> None:
        self._timeline = Timeline()
        self._taken: deque[tuple[float, np.ndarray]] = deque(maxlen=_MOST_TICKS_BEHIND)  # when, and what
        self._preparing: int | None = None  # the id of the message
        self._running: RequestStamp | None = None
        self._newest: RequestStamp | None = None
        self._is_listening = False  # to the newest request, like the next two
        self._is_in_flight = False
        self._is_timed = False
        self._latest: ChunkUpdate | None = None
        self._latencies: deque[int] = deque(maxlen=_LATENCY_SAMPLES)
        self._latency_ticks = 0
        self._chunk_steps = 0  # known once a chunk is complete

    @property
    def is_ready(self) -> bool:
        return self._preparing is None

    @property
    def lead(self) -> int:
        return self._timeline.lead

    @property
    def is_due(self) -> bool:
        if not self.is_ready or self._newest is None:
            return self.is_ready
        lead = self.lead
        if self._schedule.stops_to_think:
            return not (self._is_in_flight or lead)
        latency = self._latency_ticks
        is_stale = self._report.ticks - self._newest.tick >= self._schedule.replan_ticks
        if self._is_in_flight:
            # Once its verified rows cover the next request, the rest of this chunk would go unused.
            cover = 2 * latency + 2 if self._latest and self._latest.is_remote else latency
            return is_stale and self._timeline.lead_of(self._newest) > cover
        if self._outlasts_half_a_chunk and not (self._latest and self._latest.chunk.drafted):
            # Asked any sooner, most of the answer would be for ticks that have passed.
            return 2 * lead <= self._chunk_steps
        return is_stale or lead <= latency + (latency > 0)

    def request(self, observation: Observation, task: str, observed_s: float) -> None:
        stamp, request = self._new_request(observation, task, observed_s)
        self._runner.send(request)
        self._listen_to(stamp)

    def take(self) -> Step | None:
        """The action for this tick, if there is one."""
        if step := self._timeline.peek():
            if self._running and self._running != step.stamp:
                step = step._replace(seam=self._timeline.seam_at(step, self._running))
            self._running = step.stamp
            self._timeline.advance()
            self._taken.append((self._clock.now(), step.action))
        return step

    def drop(self) -> None:
        """Forget every action that is queued or on its way. A request is then due at once."""
        self._timeline.clear()
        self._timeline.executed += MOST_CHUNK_STEPS  # so that no policy blends the old plan into the new
        self._taken.clear()
        self._stop_listening()
        self._newest = None

    def restart(self, task: str) -> None:
        """Drop everything, and have the policy reset and warm up. No request is due until it has."""
        self.drop()
        self._preparing = next(self._ids)
        self._runner.send(Reset(self._preparing, task))

    def receive(self) -> Iterator[ChunkUpdate]:
        """Vet and splice what has arrived for the newest request, and yield what passed."""
        self._expire()
        while (reply := self._runner.receive()) is not None:
            if isinstance(reply, Error) and not reply.is_passing:
                raise reply.error
            if reply.id == self._preparing:
                self._preparing = None
            elif not isinstance(reply, Ready) and (delivery := self._hear(reply)):
                yield delivery

    @property
    def _outlasts_half_a_chunk(self) -> bool:
        return 0 < self._chunk_steps < 2 * self._latency_ticks

    def _new_request(
        self, observation: Observation, task: str, observed_s: float
    ) -> tuple[RequestStamp, Request]:
        """The chunk's first row is for the tick of the observation, which may be some ticks ago."""
        timeline = self._timeline
        since = [action for _, action in takewhile(lambda each: each[0] > observed_s, reversed(self._taken))]
        continues = None
        if (running := timeline.peek()) and running.chunk.id is not None:
            del since[running.row :]  # stamps jitter, and this one must not precede the running chunk's
            continues = ChunkRow(running.chunk.id, running.row - len(since))
        coming = filter(None, map(timeline.peek, range(self._latency_ticks)))
        steps = [*reversed(since), *(step.action for step in coming)]
        stamp = RequestStamp(next(self._ids), self._report.ticks, observed_s, timeline.executed - len(since))
        request = Request(stamp.request_id, observation, task, None, self.lead, executed=stamp.executed)
        # There is nothing to join if no action runs meanwhile.
        return stamp, replace(request, committed=np.array(steps), continues=continues) if steps else request

    def _listen_to(self, stamp: RequestStamp) -> None:
        self._newest = stamp
        self._is_listening = self._is_in_flight = True
        self._is_timed = False

    def _hear(self, reply: ChunkUpdate | Error) -> ChunkUpdate | None:
        """The reply, if it was awaited and is sound."""
        stamp = self._newest if self._is_listening else None
        if stamp is None or reply.id != stamp.request_id:
            return None
        if (actions := self._vetted(stamp, reply)) is None or isinstance(reply, Error):
            return None
        if self._schedule.stops_to_think and not reply.chunk.complete:
            return None
        self._use(stamp, reply, actions)
        return reply

    def _vetted(self, stamp: RequestStamp, reply: ChunkUpdate | Error) -> np.ndarray | None:
        """Its actions, or None if it is rejected."""
        if isinstance(reply, Error):
            self._reject(stamp, reply.error)
            return None
        try:
            return read_only(finite_array("The policy's chunk", reply.chunk.actions, self._joints, rows=True))
        except InputError as error:
            self._reject(stamp, error)
            return None

    def _use(self, stamp: RequestStamp, delivery: ChunkUpdate, actions: np.ndarray) -> None:
        self._timeline.splice(stamp, actions[: self._schedule.most_rows], delivery.chunk)
        self._time(stamp, delivery, len(actions))

    def _time(self, stamp: RequestStamp, delivery: ChunkUpdate, rows: int) -> None:
        """Follow how many ticks recent requests took to give a usable action."""
        chunk = delivery.chunk
        self._latest = delivery
        self._is_in_flight = not chunk.complete
        if chunk.drafted and not chunk.passes:  # which says nothing of how long the policy takes
            return
        if not self._is_timed and (chunk.complete or self._timeline.lead_of(stamp)):
            self._is_timed = True
            self._latencies.append(self._report.ticks - stamp.tick)
            # A low median, so that one slow warm-up is forgotten with the next request.
            self._latency_ticks = median_low(self._latencies)
        if chunk.complete and not chunk.drafted:
            self._chunk_steps = rows
        if self._outlasts_half_a_chunk and not self._schedule.stops_to_think:
            self._warn_of_holds()

    def _warn_of_holds(self) -> None:
        self._warn("Inference outlasts half a chunk, so the robot holds between chunks.")

    def _expire(self) -> None:
        max_age_s = self._schedule.max_age_s
        oldest_s = self._clock.now() - max_age_s
        stamp = self._newest if self._is_listening else None
        if stamp and stamp.time_s < oldest_s and (self._is_in_flight or self._timeline.lead_of(stamp)):
            self._timeline.cancel(stamp)
            self._stop_listening()
            self._report.expired_requests += 1
            self._warn(f"Actions expired, as their observation was over {max_age_s:g} s old.")
        self._timeline.expire(oldest_s)

    def _reject(self, stamp: RequestStamp, error: VlachunkError) -> None:
        self._timeline.cancel(stamp)
        self._stop_listening()
        self._report.rejected_deliveries += 1
        self._warn(f"A delivery was rejected, with its request's unsent actions. {error}")

    def _warn(self, message: str) -> None:
        self._report.warn(message, log=policy_logger)

    def _stop_listening(self) -> None:
        self._runner.send(Cancel())
        self._is_listening = self._is_in_flight = False
