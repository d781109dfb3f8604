"""When to ask the policy for a chunk, and which of its rows is for which tick."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import median_low
from typing import NamedTuple, Protocol

import numpy as np

from vlachunk.control.clocks import Clock
from vlachunk.control.messages import Cancel, ChunkUpdate, Error, Ready, Request, Reset
from vlachunk.control.runners import Runner
from vlachunk.control.safety import Timeouts
from vlachunk.control.trace import RunReport, Seam
from vlachunk.errors import InputError, policy_logger
from vlachunk.observations import finite_array, read_only
from vlachunk.spec import MAX_CHUNK_STEPS
from vlachunk.types import Chunk, ChunkRow, Observation

MODES = ("async", "sync")
_LATENCY_SAMPLES = 3
_MAX_TICKS_BEHIND = 256  # that an observation's stamp is lined up over


@dataclass(frozen=True)
class ReplanRules:
    replan_ticks: int
    timeouts: Timeouts
    is_synchronous: bool = False  # the robot runs a whole chunk, then holds until all of the next has come
    max_rows: int | None = None  # of a chunk that are run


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
        self._chunks = {stamp: chunk for stamp, chunk in self._chunks.items() if stamp.time_s >= oldest_s}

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
        """Return the seam for the next step, which is the first from its chunk."""
        rows = self._chunks[earlier][0] if earlier in self._chunks else ()
        row = self.executed - earlier.executed
        before = self._chunks[step.stamp][0][step.row - 1] if step.row else None
        return Seam(before, rows[row] if row < len(rows) else None)

    def advance(self) -> None:
        self.executed += 1
        self._chunks = {stamp: chunk for stamp, chunk in self._chunks.items() if self.lead_of(stamp)}


class ChunkSource(Protocol):
    """Fills a timeline with chunks. The policy is one source, and an audited draft is another."""

    @property
    def is_due(self) -> bool:
        """Whether it needs an observation now."""
        ...

    def request(self, stamp: RequestStamp, request: Request) -> None: ...

    def accept(self, reply: ChunkUpdate | Error) -> bool:
        """Splice a reply in if it was awaited and is valid, and return whether it was."""
        ...

    def expire(self) -> None:
        """Give up on what is too old."""
        ...

    def drop(self) -> None:
        """Forget every request."""
        ...


@dataclass(eq=False)
class PolicySource:
    """Asks the policy for chunks, one request at a time."""

    runner: Runner
    rules: ReplanRules
    clock: Clock
    joints: Sequence[str]
    report: RunReport

    def __post_init__(self) -> None:
        self.timeline = Timeline()
        self.newest: RequestStamp | None = None
        self.is_in_flight = False  # the newest request, like the next two
        self._is_awaited = False
        self._is_timed = False
        self.latency_ticks = 0
        self._latencies: deque[int] = deque(maxlen=_LATENCY_SAMPLES)
        self._latest: ChunkUpdate | None = None
        self._chunk_steps = 0  # known once a chunk is complete

    @property
    def is_due(self) -> bool:
        if self.newest is None:
            return True
        lead = self.timeline.lead
        if self.rules.is_synchronous:
            return not (self.is_in_flight or lead)
        latency = self.latency_ticks
        is_stale = self.report.ticks - self.newest.tick >= self.rules.replan_ticks
        if self.is_in_flight:
            # Once its verified rows cover the next request, the rest of this chunk would go unused.
            cover = 2 * latency + 2 if self._latest and self._latest.is_remote else latency
            return is_stale and self.timeline.lead_of(self.newest) > cover
        if self._outlasts_half_a_chunk and not (self._latest and self._latest.chunk.drafted):
            # Asked any sooner, most of the answer would be for ticks that have passed.
            return 2 * lead <= self._chunk_steps
        return is_stale or lead <= latency + (latency > 0)

    def request(self, stamp: RequestStamp, request: Request) -> None:
        self.runner.send(request)
        self.await_reply(stamp)

    def accept(self, reply: ChunkUpdate | Error) -> bool:
        if (actions := self.take_actions(reply)) is not None and isinstance(reply, ChunkUpdate):
            self.splice(actions, reply)
        return actions is not None

    def expire(self) -> None:
        timeouts = self.rules.timeouts
        oldest_s = self.clock.now() - timeouts.max_age_s
        stamp = self.newest if self._is_awaited and not timeouts.is_provisional else None
        if stamp and stamp.time_s < oldest_s and (self.is_in_flight or self.timeline.lead_of(stamp)):
            self._expire(stamp, timeouts.max_age_s)
        self.timeline.expire(oldest_s)

    def drop(self) -> None:
        self.cancel()
        self.newest = None

    def await_reply(self, stamp: RequestStamp) -> None:
        self.newest = stamp
        self._is_awaited = self.is_in_flight = True
        self._is_timed = False

    def cancel(self) -> None:
        self.runner.send(Cancel())
        self._is_awaited = self.is_in_flight = False

    def take_actions(self, reply: ChunkUpdate | Error) -> np.ndarray | None:
        """Return the actions [rows, joints] of a reply to the newest request, unless they cannot be used."""
        stamp = self.newest
        if not (stamp and self._is_awaited and reply.id == stamp.request_id):
            return None
        if (actions := self.check(stamp, reply)) is None or isinstance(reply, Error):
            return None
        if self.rules.is_synchronous and not reply.chunk.complete:
            return None
        if (timeouts := self.rules.timeouts).is_provisional:
            # A slow first answer may have compiled something, so it only sets the limit for the next.
            max_age_s = timeouts.max_age_s
            timeouts.adapt(reply.inference_s, len(actions))
            if self.clock.now() - stamp.time_s > max_age_s:
                self._expire(stamp, max_age_s)
                return None
            timeouts.is_provisional = False
        self._time(stamp, reply, len(actions))
        return actions

    def splice(self, actions: np.ndarray, reply: ChunkUpdate) -> None:
        assert self.newest
        self.timeline.splice(self.newest, actions[: self.rules.max_rows], reply.chunk)
        if self._outlasts_half_a_chunk and not self.rules.is_synchronous and reply.chunk.verdict != "passed":
            self.warn("Inference outlasts half a chunk, so the robot holds between chunks.")

    def check(self, stamp: RequestStamp, reply: ChunkUpdate | Error) -> np.ndarray | None:
        """Return a reply's actions if they are valid, or else reject it."""
        try:
            if isinstance(reply, ChunkUpdate):
                return read_only(
                    finite_array("The policy's chunk", reply.chunk.actions, self.joints, rows=True)
                )
            problem = reply.error
        except InputError as error:
            problem = error
        self.timeline.cancel(stamp)
        self.cancel()
        self.report.rejected_deliveries += 1
        self.warn(f"A delivery was rejected, with its request's unsent actions. {problem}")
        return None

    def warn(self, message: str) -> None:
        self.report.warn(message, log=policy_logger)

    @property
    def _outlasts_half_a_chunk(self) -> bool:
        return 0 < self._chunk_steps < 2 * self.latency_ticks

    def _time(self, stamp: RequestStamp, reply: ChunkUpdate, rows: int) -> None:
        """Follow how many ticks recent requests took to give a usable action."""
        chunk = reply.chunk
        self._latest = reply
        self.is_in_flight = not chunk.complete
        if chunk.drafted and not chunk.passes:  # which says nothing of how long the policy takes
            return
        if not self._is_timed and (chunk.complete or stamp.executed + rows > self.timeline.executed):
            self._is_timed = True
            self._latencies.append(self.report.ticks - stamp.tick)
            # A low median, so that one slow warm-up is forgotten with the next request.
            self.latency_ticks = median_low(self._latencies)
        if chunk.complete and not chunk.drafted:
            self._chunk_steps = rows

    def _expire(self, stamp: RequestStamp, max_age_s: float) -> None:
        self.timeline.cancel(stamp)
        self.cancel()
        self.report.expired_requests += 1
        self.warn(f"Actions expired, as their observation was over {max_age_s:g} s old.")


class ChunkScheduler:
    """Gives each tick its action, for one run. Nothing that is queued can outlast it."""

    def __init__(self, policy: PolicySource, source: ChunkSource, ids: Iterator[int]) -> None:
        """Take chunks from `source`, which is the policy itself or a draft in front of it."""
        self.timeline = policy.timeline
        self._policy = policy
        self._source = source
        self._ids = ids
        self._taken: deque[tuple[float, np.ndarray]] = deque(maxlen=_MAX_TICKS_BEHIND)  # when, and what
        self._reset_id: int | None = None  # until the policy has answered it
        self._running: RequestStamp | None = None

    @property
    def is_ready(self) -> bool:
        return self._reset_id is None

    @property
    def is_due(self) -> bool:
        return self.is_ready and self._source.is_due

    def request(self, observation: Observation, task: str, observed_s: float) -> None:
        """Ask for a chunk whose first row is for the observation's tick, which may be some ticks ago."""
        timeline = self.timeline
        since = [
            action for _, action in takewhile(lambda taken: taken[0] > observed_s, reversed(self._taken))
        ]
        continues = None
        if (running := timeline.peek()) and running.chunk.id is not None:
            del since[running.row :]  # stamps jitter, and this one must not precede the running chunk's
            continues = ChunkRow(running.chunk.id, running.row - len(since))
        coming = filter(None, map(timeline.peek, range(self._policy.latency_ticks)))
        steps = [*reversed(since), *(step.action for step in coming)]
        executed = timeline.executed - len(since)
        stamp = RequestStamp(next(self._ids), self._policy.report.ticks, observed_s, executed)
        # There is nothing to join if no action runs meanwhile.
        committed, continues = (np.array(steps), continues) if steps else (None, None)
        request = Request(
            stamp.request_id, observation, task, committed, timeline.lead, True, continues, None, executed
        )
        self._source.request(stamp, request)

    def take(self) -> Step | None:
        """Return the action for this tick, if there is one."""
        if step := self.timeline.peek():
            if self._running and self._running != step.stamp:
                step = step._replace(seam=self.timeline.seam_at(step, self._running))
            self._running = step.stamp
            self.timeline.advance()
            self._taken.append((self._policy.clock.now(), step.action))
        return step

    def drop(self) -> None:
        """Forget every action that is queued or on its way. A request is then due at once."""
        self.timeline.clear()
        self.timeline.executed += MAX_CHUNK_STEPS  # so that no policy blends the old plan into the new
        self._taken.clear()
        self._source.drop()

    def restart(self, task: str) -> None:
        """Drop everything, and have the policy reset and warm up. No request is due until it has."""
        self.drop()
        self._reset_id = next(self._ids)
        self._policy.runner.send(Reset(self._reset_id, task))

    def receive(self) -> Iterator[ChunkUpdate]:
        """Pass what has arrived to the source, and yield what it accepted."""
        self._source.expire()
        while (reply := self._policy.runner.receive()) is not None:
            if isinstance(reply, Error) and not reply.is_transient:
                raise reply.error
            if reply.id == self._reset_id:
                self._reset_id = None
            elif (
                not isinstance(reply, Ready) and self._source.accept(reply) and isinstance(reply, ChunkUpdate)
            ):
                yield reply
