"""One policy call for many episodes, each of which runs its own executor in its own thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition

from vlachunk.control.boundary import WrappedPolicy
from vlachunk.spec import PolicySpec
from vlachunk.types import Chunk, Observation


class SharedCall:
    """Answers when every episode still running has asked, so a batch does not depend on timing."""

    def __init__(self, policy: WrappedPolicy, members: int) -> None:
        self._policy, self._running = policy, members
        self._changed = Condition()
        self._asked: dict[int, tuple[Observation, str]] = {}
        self._answers: dict[int, Chunk | BaseException] = {}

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
        with self._changed:
            self._asked[index] = observation, task
            self._answer_if_all_asked()
            self._changed.wait_for(lambda: index in self._answers)
            answer = self._answers.pop(index)
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def _answer_if_all_asked(self) -> None:
        if self._asked and len(self._asked) == self._running:
            asked, self._asked = dict(sorted(self._asked.items())), {}
            self._answers |= self._answer(asked)
            self._changed.notify_all()

    def _answer(self, asked: dict[int, tuple[Observation, str]]) -> dict[int, Chunk | BaseException]:
        try:
            observations, tasks = map(list, zip(*asked.values(), strict=True))
            return dict(zip(asked, self._policy.predict_batch(observations, tasks), strict=True))
        except BaseException as error:  # even an exit, or the other episodes would wait for ever
            if len(asked) == 1:
                return dict.fromkeys(asked, error)
        # One by one, so that only the episode at fault ends.
        return {index: self._answer({index: request})[index] for index, request in asked.items()}


class _BatchMember:
    def __init__(self, shared: SharedCall, index: int, spec: PolicySpec) -> None:
        self._shared, self._index, self.spec = shared, index, spec

    def predict(self, observation: Observation, task: str, committed: object = None) -> Chunk:
        return self._shared.ask(self._index, observation, task)

    def reset(self) -> None:
        """A policy that answers batches keeps no state for an episode."""
