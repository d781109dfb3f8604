"""One policy call for many episodes, each of which runs its own executor in its own thread."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Condition

from vlachunk.control.boundary import WrappedPolicy
from vlachunk.control.engine import Engine, Job, Outcome
from vlachunk.control.messages import Delivery, Failure, Request
from vlachunk.spec import PolicySpec
from vlachunk.types import Chunk, Observation


class SharedCall:
    """Answers when every episode still running has asked, so a batch does not depend on timing."""

    def __init__(self, policy: WrappedPolicy, members: int) -> None:
        self._policy, self._running = policy, members
        self._engine: Engine[int] = Engine(_WholeCalls(policy, members))
        self._changed = Condition()
        self._answers: dict[int, Delivery | Failure] = {}

    @contextmanager
    def member(self, index: int) -> Iterator["_BatchMember"]:
        """The policy as one episode sees it."""
        try:
            yield _BatchMember(self, index, self._policy.spec)
        finally:
            with self._changed:
                self._running -= 1
                self._answer_if_all_asked()

    def ask(self, index: int, observation: Observation, task: str) -> Chunk:
        request = Request(index, observation, task, None)
        with self._changed:
            self._engine.add(index, Job(self._policy, request, runs_out_s=index))  # which keeps their order
            self._answer_if_all_asked()
            self._changed.wait_for(lambda: index in self._answers)
            answer = self._answers.pop(index)
        if isinstance(answer, Failure):
            raise answer.error
        return answer.chunk

    def _answer_if_all_asked(self) -> None:
        if 0 < self._engine.waiting == self._running:
            self._answers |= self._engine.step()
            self._changed.notify_all()


class _WholeCalls:
    """The batcher for anything that has `predict_batch`."""

    running = ()

    def __init__(self, policy: WrappedPolicy, room: int) -> None:
        self._policy, self.room = policy, room

    def advance(self, joining: Sequence[Job]) -> list[Outcome]:
        requests = [job.request for job in joining]
        try:
            chunks = self._policy.predict_batch([r.observation for r in requests], [r.task for r in requests])
            return list(zip(joining, chunks, strict=True))
        except BaseException as error:  # even an exit, or the other episodes would wait for ever
            if len(joining) == 1:
                return [(joining[0], error)]
        # One by one, so that only the episode at fault ends.
        return [outcome for job in joining for outcome in self.advance([job])]

    def drop(self, job: Job) -> None:
        """Nothing outlasts a call."""


class _BatchMember:
    def __init__(self, shared: SharedCall, index: int, spec: PolicySpec) -> None:
        self._shared, self._index, self.spec = shared, index, spec

    def predict(self, observation: Observation, task: str, committed: object = None) -> Chunk:
        return self._shared.ask(self._index, observation, task)

    def reset(self) -> None:
        """A policy that answers batches keeps no state for an episode."""
