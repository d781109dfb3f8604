"""Where jobs are done: in this process, in local child processes, or on a Ray cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import IO, Any, Protocol, cast

from vlachunk.evaluation.jobs import Job, JobRunner
from vlachunk.evaluation.plan import Plan
from vlachunk.serving.children import await_exit, start_child
from vlachunk.serving.wire import read_messages, write_message

_POLL_S = 0.2  # Ctrl-C may land in another thread, and this one sees it only when it wakes

type Reply = dict[str, Any]
"""A job runner's, or one with "died", which says how."""


class Worker(Protocol):
    def do(self, job: Job) -> Reply: ...
    def close(self) -> None: ...


class ChildWorker:
    """If its process dies, as a simulator's can, the next job starts another."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._is_closed = plan, False
        self._start()

    def do(self, job: Job) -> Reply:
        with suppress(BrokenPipeError, ValueError):  # the reply's absence says so
            write_message(self._jobs, job)
        if (reply := next(self._replies, None)) is not None:
            return reply
        code = self._stop()
        if not self._is_closed:
            self._start()
        return {"died": f"The worker process ended, with exit code {code}."}

    def close(self) -> None:
        self._is_closed = True
        self._stop()

    def _start(self) -> None:
        # One thread whatever the count of workers, since sums round differently on more.
        self._process = start_child(JobRunner.__module__, threads=1)
        self._jobs = cast(IO[bytes], self._process.stdin)
        self._replies = _read_and_close(cast(IO[bytes], self._process.stdout))
        write_message(self._jobs, {"plan": self._plan.model_dump_json()})

    def _stop(self) -> int:
        with suppress(BrokenPipeError):
            self._jobs.close()
        return await_exit(self._process)


def _read_and_close(pipe: IO[bytes]) -> Iterator[Reply]:
    with pipe:
        yield from read_messages(pipe)


def distribute(workers: Sequence[Worker], jobs: Iterable[Job], take: Callable[[Job, Reply], None]) -> None:
    """Give each job to the next free worker, and `take` each reply in this thread as it comes."""
    if isinstance(workers[0], JobRunner):  # the caller's objects stay in the caller's thread
        for job in jobs:
            take(job, workers[0].do(job))
        return
    waiting, idle = iter(jobs), list(reversed(workers))
    running: dict[Future[Reply], tuple[Worker, Job]] = {}
    threads = ThreadPoolExecutor(len(workers))
    try:
        while True:
            while idle and (next_job := next(waiting, None)):
                worker = idle.pop()
                running[threads.submit(worker.do, next_job)] = worker, next_job
            if not running:
                return
            for future in wait(running, _POLL_S, FIRST_COMPLETED).done:
                worker, job = running.pop(future)
                idle.append(worker)
                take(job, future.result())
    finally:
        threads.shutdown(wait=False)  # closing the workers ends what is left
