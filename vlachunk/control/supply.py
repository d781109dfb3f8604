"""The supply of actions: asking the policy for chunks, and vetting, splicing and expiring what it sends."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import takewhile

import numpy as np

from vlachunk.control.clocks import Clock
from vlachunk.control.messages import Cancel, ChunkRequest, Delivery, Failure, Prepare
from vlachunk.control.pacing import Pacer
from vlachunk.control.report import RunReport
from vlachunk.control.runners import Runner
from vlachunk.control.timeline import Anchor, Step, Timeline
from vlachunk.errors import ChunkError, InputError, VlachunkError
from vlachunk.types import Observation, finite_array

_MOST_TICKS_BEHIND = 256  # that an observation's stamp is lined up over


class ActionSupply:
    """For one run. Everything queued lives here, so nothing can outlast its episode."""

    def __init__(
        self,
        runner: Runner,
        ids: Iterator[int],
        pacing: Callable[[Timeline], Pacer],
        clock: Clock,
        max_age_s: float,
        joints: list[str],
        report: RunReport,
    ) -> None:
        self._runner, self._ids, self._clock, self._report = runner, ids, clock, report
        self._max_age_s, self._joints = max_age_s, joints
        self._timeline = Timeline()
        self._pacer = pacing(self._timeline)
        self._listening_to: Anchor | None = None
        self._preparing: int | None = None  # the id of the message
        self._taken: deque[tuple[float, np.ndarray]] = deque(maxlen=_MOST_TICKS_BEHIND)  # when, and what

    @property
    def is_ready(self) -> bool:
        return self._preparing is None

    @property
    def is_due(self) -> bool:
        return self.is_ready and self._pacer.is_due(self._report.ticks)

    @property
    def lead(self) -> int:
        return self._timeline.lead

    def request(self, observation: Observation, task: str, observed_s: float) -> None:
        """The chunk's first row is for the tick of the observation, which may be some ticks ago."""
        since = [action for _, action in takewhile(lambda each: each[0] > observed_s, reversed(self._taken))][
            ::-1
        ]
        anchor = Anchor(next(self._ids), self._report.ticks, observed_s, self._timeline.executed - len(since))
        coming = (self._timeline.peek(ahead) for ahead in range(self._pacer.latency_ticks))
        steps = since + [step.action for step in coming if step]
        committed = np.array(steps) if steps else None
        self._runner.send(ChunkRequest(anchor.request_id, observation, task, committed, self.lead))
        self._listening_to = anchor
        self._pacer.requested(anchor)

    def take(self) -> Step | None:
        """The action for this tick, if there is one."""
        if step := self._timeline.peek():
            self._timeline.advance()
            self._taken.append((self._clock.now(), step.action))
        return step

    def drop(self) -> None:
        """Forget every action that is queued or on its way."""
        self._timeline.clear()
        self._taken.clear()
        self._runner.send(Cancel())
        self._listening_to = None
        self._pacer.restarted()

    def restart(self, task: str) -> None:
        """Drop everything, and have the policy reset and warm up. No request is due until it has."""
        self.drop()
        self._preparing = next(self._ids)
        self._runner.send(Prepare(self._preparing, task))

    def receive(self) -> Iterator[Delivery]:
        """Vet and splice what has arrived for the newest request, and yield what passed."""
        self._expire()
        while (reply := self._runner.receive()) is not None:
            if isinstance(reply, Failure) and not isinstance(reply.error, ChunkError):
                raise reply.error
            if reply.id == self._preparing:
                self._preparing = None
            anchor = self._listening_to
            if isinstance(reply, Prepare) or anchor is None or reply.id != anchor.request_id:
                continue
            if isinstance(reply, Failure):
                self._reject(anchor, reply.error)
                continue
            try:
                actions = finite_array("The policy's chunk", reply.chunk.actions, self._joints, rows=True)
            except InputError as error:
                self._reject(anchor, error)
                continue
            if not (reply.chunk.complete or self._pacer.streams):
                continue
            self._timeline.splice(anchor, actions)
            self._pacer.delivered(self._report.ticks, len(actions), reply)
            if self._pacer.outlasts_half_a_chunk:
                self._report.warn("Inference outlasts half a chunk, so the robot holds between chunks.")
            yield reply

    def _expire(self) -> None:
        oldest_s, anchor = self._clock.now() - self._max_age_s, self._listening_to
        if anchor and anchor.time_s < oldest_s and (self._pacer.in_flight or self._timeline.lead_of(anchor)):
            self._abandon(anchor)
            self._report.expired_requests += 1
            self._report.warn(f"Actions expired, as their observation was over {self._max_age_s:g} s old.")
        self._timeline.expire(oldest_s)

    def _abandon(self, anchor: Anchor) -> None:
        self._timeline.cancel(anchor)
        self._runner.send(Cancel())
        self._listening_to = None
        self._pacer.abandoned()

    def _reject(self, anchor: Anchor, error: VlachunkError) -> None:
        self._abandon(anchor)
        self._report.rejected_deliveries += 1
        self._report.warn(f"A delivery was rejected, with its request's unsent actions. {error}")
