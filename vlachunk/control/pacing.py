"""When to ask the policy for the next chunk."""

from collections import deque
from statistics import median_low

from vlachunk.control.messages import Delivery
from vlachunk.control.timeline import Anchor, Timeline

REPLAN_TICKS = 4
_LATENCY_SAMPLES = 3


class Pacer:
    """Follows the newest request, and how many ticks recent ones took to give a usable action."""

    streams = True  # whether the robot may start on a chunk that is not complete

    def __init__(self, timeline: Timeline, replan_ticks: int) -> None:
        self.newest: Anchor | None = None
        self.chunk_steps = 0  # known once a chunk is complete
        self._timeline, self._replan_ticks = timeline, replan_ticks
        self.in_flight = self._timed = False
        self._latencies: deque[int] = deque(maxlen=_LATENCY_SAMPLES)
        self.latency_ticks = 0  # of a chunk that is not drafted, as any request may turn out to need one
        self._drafted_ticks, self._drafts_next = 0, False
        self._is_remote = False

    @property
    def outlasts_half_a_chunk(self) -> bool:
        return 0 < self.chunk_steps < 2 * self.latency_ticks

    def is_due(self, tick: int) -> bool:
        if self.newest is None:
            return True
        latency, lead = self.latency_ticks, self._timeline.lead
        is_stale = tick - self.newest.tick >= self._replan_ticks
        if self.in_flight:
            # Once its verified rows cover the next request, the rest of this chunk would go unused.
            cover = 2 * latency + 2 if self._is_remote else latency
            return is_stale and self._timeline.lead_of(self.newest) > cover
        if self._drafts_next:
            return is_stale or lead <= self._drafted_ticks + (self._drafted_ticks > 0)
        if self.outlasts_half_a_chunk:
            # Asked any sooner, most of the answer would be for ticks that have passed.
            return 2 * lead <= self.chunk_steps
        return is_stale or lead <= latency + (latency > 0)

    def requested(self, anchor: Anchor) -> None:
        self.newest, self.in_flight, self._timed = anchor, True, False

    def delivered(self, tick: int, steps: int, delivery: Delivery) -> None:
        assert self.newest is not None
        chunk, self._is_remote = delivery.chunk, delivery.is_remote
        complete, self._drafts_next = chunk.complete, chunk.drafts_next
        if chunk.drafted:
            self.in_flight, self._drafted_ticks = False, tick - self.newest.tick
            return
        if not self._timed and (complete or self._timeline.lead_of(self.newest)):
            self._latencies.append(tick - self.newest.tick)
            # A low median, so that one slow warm-up is forgotten with the next request.
            self.latency_ticks, self._timed = median_low(self._latencies), True
        if complete:
            self.in_flight, self.chunk_steps = False, steps

    def abandoned(self) -> None:
        self.in_flight = False

    def restarted(self) -> None:
        """The timeline is empty, so a request is due at once."""
        self.newest, self.in_flight = None, False


class StopAndThink(Pacer):
    """The robot runs a whole chunk, then holds until all of the next has come."""

    streams = False

    @property
    def outlasts_half_a_chunk(self) -> bool:
        return False  # holding between chunks is the plan

    def is_due(self, tick: int) -> bool:
        return not self.in_flight and not self._timeline.lead


PACERS = {"async": Pacer, "sync": StopAndThink}
