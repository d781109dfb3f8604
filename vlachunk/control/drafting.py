"""A draft on the robot's side. It drives while its licence holds, and the policy audits it meanwhile."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from vlachunk.control.background import JobThread
from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.control.draft import Draft, known_values
from vlachunk.control.messages import ChunkUpdate, Error, Message, Proposal, Ready, Reply, Request, Reset
from vlachunk.control.runners import Runner
from vlachunk.control.scheduler import ChunkScheduler, RequestStamp
from vlachunk.observations import read_inputs
from vlachunk.spec import PolicySpec
from vlachunk.speculation.acceptance import Licence
from vlachunk.types import Chunk, Observation, Work

_LEAST_PATIENCE_S = 0.5  # for a verdict
_PATIENCE_MARGIN = 3  # times the last one's latency


class DraftingRunner:
    """The policy's runner, with the draft beside it. A thread runs that, so that no tick waits for it."""

    def __init__(self, runner: Runner, spec: PolicySpec, clock: Clock) -> None:
        self.draft: Draft | None = None  # for the present instruction, if the policy has given one
        self._runner = runner
        self._spec = spec
        self._clock = clock
        self._weights: dict[str, np.ndarray] = {}
        self._guesses: deque[tuple[float, ChunkUpdate | Error]] = deque()  # each after its due time
        # Every message takes this way, so that none overtakes a request that waits for its draft.
        self._jobs = None if isinstance(clock, VirtualClock) else JobThread()

    def send(self, message: Message) -> None:
        if isinstance(message, Reset):
            self.draft = None
            message = replace(message, draft_for=message.task, has_weights=bool(self._weights))
        self._do(partial(self._runner.send, message))

    def guess(self, request: Request, audit: Request | None, drives: bool) -> None:
        """Draft for the request. The chunk is delivered if it `drives`, and goes to the policy in `audit`."""
        assert self.draft
        self._do(partial(self._guess, self.draft, request, audit, drives))

    def receive(self, timeout_s: float = 0.0) -> Reply | None:
        if self._guesses and self._guesses[0][0] <= self._clock.now():
            return self._guesses.popleft()[1]
        reply = self._runner.receive(timeout_s)
        if isinstance(reply, Ready) and reply.draft:
            self._weights = reply.draft.weights or self._weights
            self.draft = replace(reply.draft, weights=self._weights)
        return reply

    def close(self) -> None:
        if self._jobs:
            self._jobs.close()
        self._runner.close()

    def _do(self, job: Callable[[], None]) -> None:
        if self._jobs:
            self._jobs.put(job)
        else:
            job()

    def _guess(self, draft: Draft, request: Request, audit: Request | None, drives: bool) -> None:
        clock = self._clock
        started_s = clock.now()
        try:
            frames, _ = read_inputs(request.observation, self._spec, copies=False)
            own, actions = draft.guess(list(frames.values()), known_values(request.observation, self._spec))
        except Exception as error:
            self._guesses.append((started_s, Error.of(request.id, error)))
            return
        if drives:
            chunk = Chunk(actions, passes=0, drafts=1, lossy=True, listed_work=(Work("draft"),), drafted=True)
            took_s = clock.cost_s(chunk) if isinstance(clock, VirtualClock) else clock.now() - started_s
            self._guesses.append((started_s + took_s, ChunkUpdate(request.id, chunk, took_s)))
        if audit and audit.proposal:
            self._runner.send(replace(audit, proposal=replace(audit.proposal, actions=own)))


class DraftingScheduler(ChunkScheduler):
    """While the draft has no licence, the policy's chunks are asked for as usual, each with an audit."""

    _runner: DraftingRunner
    _licence: Licence | None = None  # from the first request on
    _guessed: RequestStamp | None = None  # the newest of the draft's requests
    _is_guessing = False
    _awaits_verdict = False
    _patience_s = _LEAST_PATIENCE_S

    @property
    def is_due(self) -> bool:
        if not self._draft_drives:
            return super().is_due
        if self._guessed is None:  # the chunk that won the licence has its turn first
            assert self._newest
            executed = self._timeline.executed - self._newest.executed
            return executed >= self._schedule.replan_ticks or self.lead <= 1
        is_stale = self._report.ticks - self._guessed.tick >= self._schedule.replan_ticks
        return not self._is_guessing and (is_stale or self.lead <= 1)

    def request(self, observation: Observation, task: str, observed_s: float) -> None:
        if (draft := self._runner.draft) is None:
            return super().request(observation, task, observed_s)
        self._licence = self._licence or Licence(draft.refresh, draft.audit_cost)
        turn = self._licence.next_turn(policy_is_free=not self._is_in_flight)
        stamp, request = self._new_request(observation, task, observed_s)
        if turn.draft_drives:
            self._guessed = stamp._replace(request_id=next(self._ids))
            self._is_guessing = True
        if turn.is_audited or not turn.draft_drives:
            self._listen_to(stamp)
            self._awaits_verdict = turn.is_audited
        # With no licence to follow, the accepted rows must last until the next answer comes.
        waited = 0 if request.committed is None else len(request.committed)
        least_rows = self._licence.least_rows(turn, 2 * waited + 1)
        asked = replace(request, proposal=Proposal(None, least_rows, turn.draft_drives))
        if turn.draft_drives and self._guessed:
            guessed = replace(request, id=self._guessed.request_id)
            self._runner.guess(guessed, asked if turn.is_audited else None, True)
        elif turn.is_audited:
            self._runner.guess(request, asked, False)
        else:
            self._runner.send(asked)

    def drop(self) -> None:
        super().drop()
        self._licence = None

    @property
    def _draft_drives(self) -> bool:
        return bool(self._licence and self._licence.is_valid)

    def _hear(self, reply: ChunkUpdate | Error) -> ChunkUpdate | None:
        if not (self._guessed and reply.id == self._guessed.request_id):
            return super()._hear(reply)
        self._is_guessing = False
        if (actions := self._vetted(self._guessed, reply)) is None or isinstance(reply, Error):
            return None
        self._timeline.splice(self._guessed, actions, reply.chunk)
        return reply

    def _use(self, stamp: RequestStamp, delivery: ChunkUpdate, actions: np.ndarray) -> None:
        drove = self._draft_drives
        if self._licence and self._awaits_verdict:
            self._awaits_verdict = False
            self._patience_s = max(_LEAST_PATIENCE_S, _PATIENCE_MARGIN * (self._clock.now() - stamp.time_s))
            self._licence.hear(delivery.chunk.verdict == "passed")
        if drove and not self._draft_drives:
            self._take_the_draft_off()
        if not (drove and self._draft_drives):  # or the draft has newer rows than these
            self._timeline.splice(stamp, actions, delivery.chunk)
        self._time(stamp, delivery, len(actions))
        if self._draft_drives and self._is_in_flight:
            super()._stop_listening()  # the rest of the exact chunk would go unused

    def _warn_of_holds(self) -> None:
        if not self._draft_drives:
            super()._warn_of_holds()

    def _expire(self) -> None:
        is_waiting = self._draft_drives and self._awaits_verdict
        if is_waiting and self._newest and self._clock.now() - self._newest.time_s > self._patience_s:
            self._warn("An audit is overdue, so the draft's licence expired, and the robot holds.")
            self._take_the_draft_off()
        super()._expire()

    def _stop_listening(self) -> None:
        """An answer was lost, spoilt or too old, or the plan is dropped."""
        if self._draft_drives:
            self._take_the_draft_off()
        self._awaits_verdict = False
        super()._stop_listening()

    def _take_the_draft_off(self) -> None:
        assert self._licence
        self._licence.expire()
        self._timeline.clear()
        self._guessed = None
        self._is_guessing = False
