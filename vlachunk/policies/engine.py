"""The engine: it holds the requests in flight, and lets them join and leave a model's passes."""

import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

from vlachunk.control.messages import ChunkUpdate, Error, Request, Session
from vlachunk.types import Chunk

ANY_INSTRUCTION = "Pick up the cup."


@dataclass(eq=False)
class Job:
    """A request, from its arrival to its last row."""

    session: Session  # of the robot that asks
    request: Request
    runs_out_s: float = 0.0  # when that robot will have no action left
    seed: int | None = None  # for a policy that samples
    started_s: float = 0.0


type Outcome = tuple[Job, Chunk | BaseException]


class Batcher(Protocol):
    """How one kind of model shares its passes."""

    @property
    def running(self) -> Collection[Job]: ...

    @property
    def room(self) -> int:
        """The number of requests that may join now."""
        ...

    def advance(self, joining: Sequence[Job]) -> Iterable[Outcome]:
        """Admit these jobs and do the next piece of work. Return each chunk that grew, or its job's error."""
        ...

    def drop(self, job: Job) -> None:
        """Stop working on a job, if it is running."""
        ...


class Model(Protocol):
    @property
    def backend_names(self) -> str:
        """The kernels that it runs on, where they affect its actions."""
        return ""

    def session(self) -> Session:
        """Return a new session on the same weights."""
        ...

    def batcher(self, limit: int | None) -> Batcher:
        """Return a batcher in which up to `limit` requests share a pass. None leaves that to the model."""
        return OneAtATime()

    def prepare_to_serve(self) -> str:
        """Load whatever a later request would make others wait for. Return an instruction to warm up on."""
        return ANY_INSTRUCTION


class Engine[Robot: Hashable]:
    """Schedules the requests in flight, of which a robot has one at most. Call it from one thread."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self._waiting: dict[Job, Robot] = {}
        self._running: dict[Job, Robot] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, robot: Robot, job: Job) -> None:
        """Add a request, in place of the robot's earlier one."""
        self.cancel(robot)
        self._waiting[job] = robot

    def cancel(self, robot: Robot) -> None:
        for jobs in (self._waiting, self._running):
            for job in [job for job, owner in jobs.items() if owner == robot]:
                self._batcher.drop(job)
                del jobs[job]

    def step(self) -> list[tuple[Robot, ChunkUpdate | Error]]:
        """Admit the robots that will run out of actions first, and run one pass or stage."""
        batcher = self._batcher
        replies = []
        joining = sorted(self._waiting, key=attrgetter("runs_out_s"))[: batcher.room]
        for job in joining:
            job.started_s = time.perf_counter()
            self._running[job] = self._waiting.pop(job)
        for job, outcome in self._advance(joining):
            if not isinstance(outcome, Chunk) or outcome.complete or job.request.streams:
                replies.append((self._running[job], _reply(job, outcome)))
        self._running = {job: robot for job, robot in self._running.items() if job in batcher.running}
        return replies

    def _advance(self, joining: list[Job]) -> Iterator[Outcome]:
        answered = set()
        try:
            for job, outcome in self._batcher.advance(joining):
                if not isinstance(outcome, Chunk) or outcome.complete:
                    answered.add(job)
                yield job, outcome
        except (Exception, SystemExit) as error:  # the pass itself failed, for all who shared it
            for job in self._running:
                self._batcher.drop(job)
                if job not in answered:
                    yield job, error


def _reply(job: Job, outcome: Chunk | BaseException) -> ChunkUpdate | Error:
    if isinstance(outcome, Chunk):
        return ChunkUpdate(job.request.id, outcome, time.perf_counter() - job.started_s)
    return Error.of(job.request.id, outcome)


class OneAtATime:
    """A batcher for any policy. It finishes each request before it begins the next."""

    def __init__(self) -> None:
        self.running: dict[Job, Iterator[Chunk]] = {}

    @property
    def room(self) -> int:
        return 1 - len(self.running)

    def advance(self, joining: Sequence[Job]) -> Iterable[Outcome]:
        self.running |= {job: self._answer(job) for job in joining}
        for job, chunks in list(self.running.items()):
            try:
                chunk = next(chunks, None)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # even an exit, as a user's policy may call for
                self.drop(job)
                return [(job, error)]
            if chunk:
                return [(job, chunk)]
            self.drop(job)
        return []

    def drop(self, job: Job) -> None:
        self.running.pop(job, None)

    def _answer(self, job: Job) -> Iterator[Chunk]:
        yield from job.session.answer(job.request)


class SeededTurns(OneAtATime):
    """A batcher that seeds a policy's global generator before each request."""

    def __init__(self, set_seed: Callable[[int], object]) -> None:
        super().__init__()
        self._set_seed = set_seed

    def _answer(self, job: Job) -> Iterator[Chunk]:
        self._seed(job)
        yield from super()._answer(job)

    def _seed(self, job: Job) -> None:
        if job.seed is not None:
            self._set_seed(job.seed)
