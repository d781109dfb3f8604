"""A draft on the robot's side. It drives while its licence holds, and the policy audits it meanwhile."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from vlachunk.control.background import JobThread
from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.control.draft import Draft, state_history_values
from vlachunk.control.messages import ChunkUpdate, Error, Message, Proposal, Ready, Reply, Request, Reset
from vlachunk.control.runners import Runner
from vlachunk.control.scheduler import PolicySource, RequestStamp
from vlachunk.observations import read_inputs
from vlachunk.spec import PolicySpec
from vlachunk.speculation.acceptance import Licence
from vlachunk.types import Chunk, Work

_MIN_AUDIT_TIMEOUT_S = 0.5
_AUDIT_TIMEOUT_MARGIN = 3  # times the last one's latency


class DraftingRunner:
    """The policy's runner together with its draft, which runs in a thread so that no tick waits for it."""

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
        """Run the draft.

        Its chunk goes to the robot if it `drives`, and to the policy if there is an `audit`.
        """
        assert self.draft
        self._do(partial(self._guess, self.draft, request, audit, drives))

    def receive(self, timeout_s: float = 0.0) -> Reply | None:
        if self._jobs and self._jobs.error:
            return Error.of(None, self._jobs.error)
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
            policy_actions, actions = draft.guess(
                list(frames.values()), state_history_values(request.observation, self._spec)
            )
        except Exception as error:
            self._guesses.append((started_s, Error.of(request.id, error)))
            return
        if drives:
            chunk = Chunk(actions, passes=0, drafts=1, lossy=True, listed_work=(Work("draft"),), drafted=True)
            took_s = clock.cost_s(chunk) if isinstance(clock, VirtualClock) else clock.now() - started_s
            self._guesses.append((started_s + took_s, ChunkUpdate(request.id, chunk, took_s)))
        if audit and audit.proposal:
            self._runner.send(replace(audit, proposal=replace(audit.proposal, actions=policy_actions)))


class DraftSource:
    """Gives the draft's chunks while it has a licence, and otherwise the policy's, each with an audit."""

    def __init__(self, policy: PolicySource, runner: DraftingRunner, ids: Iterator[int], fps: float) -> None:
        self._policy = policy
        self._runner = runner
        self._ids = ids
        self._fps = fps
        self._timeline = policy.timeline
        self._licence: Licence | None = None  # from the first request on
        self._guessed: RequestStamp | None = None  # the newest of the draft's requests
        self._is_guessing = False
        self._awaits_verdict = False
        self._audit_timeout_s = _MIN_AUDIT_TIMEOUT_S

    @property
    def is_due(self) -> bool:
        policy = self._policy
        if not (self._licence and self._licence.is_valid and policy.newest):
            return policy.is_due
        is_running_out = self._timeline.lead <= 1
        if self._guessed is None:  # the chunk that won the licence has its turn first
            return (
                is_running_out
                or self._timeline.executed - policy.newest.executed >= policy.rules.replan_ticks
            )
        ticks = policy.report.ticks
        is_stale = ticks - self._guessed.tick >= policy.rules.replan_ticks
        needs_audit = (
            not policy.is_in_flight and ticks - policy.newest.tick >= self._licence.max_gap_s * self._fps
        )
        return not self._is_guessing and (is_stale or is_running_out or needs_audit)

    def request(self, stamp: RequestStamp, request: Request) -> None:
        policy = self._policy
        if (draft := self._runner.draft) is None:
            return policy.request(stamp, request)
        chunk_s = policy.rules.replan_ticks / self._fps
        self._licence = self._licence or Licence(draft.refresh, draft.audit_cost, chunk_s)
        turn = self._licence.next_turn(policy_is_free=not policy.is_in_flight)
        if turn.is_audited or not turn.draft_drives:
            policy.await_reply(stamp)
            self._awaits_verdict = turn.is_audited
        # With no licence to follow, the accepted rows must last until the next answer comes.
        waited = 0 if request.committed is None else len(request.committed)
        least_rows = self._licence.least_rows(turn, 2 * waited + 1)
        asked = replace(request, proposal=Proposal(None, least_rows, turn.draft_drives))
        if turn.draft_drives:
            self._guessed = stamp._replace(request_id=next(self._ids))
            self._is_guessing = True
            guessed = replace(request, id=self._guessed.request_id)
            self._runner.guess(guessed, asked if turn.is_audited else None, True)
        elif turn.is_audited:
            self._runner.guess(request, asked, False)
        else:
            self._runner.send(asked)

    def accept(self, reply: ChunkUpdate | Error) -> bool:
        policy = self._policy
        if self._guessed and reply.id == self._guessed.request_id:
            self._is_guessing = False
            if (actions := policy.check(self._guessed, reply)) is None or isinstance(reply, Error):
                self._revoke_licence()
                return False
            self._timeline.splice(self._guessed, actions, reply.chunk)
            return True
        if (actions := policy.take_actions(reply)) is None or isinstance(reply, Error):
            self._notice_a_lost_verdict()
            return False
        drove = self._draft_drives
        if self._licence and self._awaits_verdict and policy.newest:
            self._awaits_verdict = False
            latency_s = policy.clock.now() - policy.newest.time_s
            self._audit_timeout_s = max(_MIN_AUDIT_TIMEOUT_S, _AUDIT_TIMEOUT_MARGIN * latency_s)
            self._licence.record_verdict(reply.chunk.verdict == "passed")
        if drove and not self._draft_drives:
            self._revoke_licence()
        if not (drove and self._draft_drives):  # or the draft has newer rows than these
            policy.splice(actions, reply)
        if self._draft_drives and policy.is_in_flight:
            policy.cancel()  # the rest of the exact chunk would go unused
        return True

    def expire(self) -> None:
        policy = self._policy
        audit = policy.newest if self._draft_drives and self._awaits_verdict else None
        if audit and policy.clock.now() - audit.time_s > self._audit_timeout_s:
            policy.warn("An audit is overdue, so the draft's licence expired, and the robot holds.")
            self._revoke_licence()
        policy.expire()
        self._notice_a_lost_verdict()

    def drop(self) -> None:
        self._policy.drop()
        self._revoke_licence()
        self._licence = None

    @property
    def _draft_drives(self) -> bool:
        return bool(self._licence and self._licence.is_valid)

    def _notice_a_lost_verdict(self) -> None:
        if self._awaits_verdict and not self._policy.is_in_flight:
            self._awaits_verdict = False
            if self._draft_drives:
                self._revoke_licence()

    def _revoke_licence(self) -> None:
        if self._licence:
            self._licence.expire()
        self._timeline.clear()
        self._guessed = None
        self._is_guessing = False
