"""Where jobs are done: in this process, in local child processes, or on a Ray cluster that is running."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from io import BufferedReader
from types import ModuleType
from typing import IO, Any, Protocol, cast

from vlachunk.errors import InputError, VlachunkError
from vlachunk.evaluation.jobs import EvalJob, JobResult, JobRunner, start_job_runner
from vlachunk.evaluation.plan import Plan
from vlachunk.files import Fields, Json
from vlachunk.remote.codec import read_error, read_pipe
from vlachunk.remote.process import await_exit, start_child, write_pipe

_POLL_S = 0.2  # Ctrl-C may land in another thread, and this one sees it only when it wakes

_CONNECT_TIMEOUT_S = 5
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class Worker(Protocol):
    def do(self, job: EvalJob) -> JobResult: ...
    def close(self) -> None: ...


class ChildWorker:
    """A worker process. If it dies, as a simulator can make it, the next job starts another."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._is_closed = False
        self._start()

    def do(self, job: EvalJob) -> JobResult:
        with suppress(BrokenPipeError, ValueError):  # the reply's absence says so
            write_pipe(self._jobs, job)
        if (reply := next(self._replies, None)) is not None:
            if "refusal" in reply:
                raise read_error(cast(Fields, reply["refusal"]))
            return cast(JobResult, reply)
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
        self._replies = read_pipe(cast(BufferedReader, self._process.stdout))
        write_pipe(self._jobs, {"plan": self._plan.model_dump_json()})

    def _stop(self) -> int:
        with suppress(BrokenPipeError):
            self._jobs.close()
        return await_exit(self._process)


def distribute(
    workers: Sequence[Worker], jobs: Iterable[EvalJob], take: Callable[[EvalJob, JobResult], None]
) -> None:
    """Give each job to the next free worker, and `take` each reply in this thread as it comes."""
    if isinstance(workers[0], JobRunner):  # the caller's objects stay in the caller's thread
        for job in jobs:
            take(job, workers[0].do(job))
        return
    waiting = iter(jobs)
    idle = list(reversed(workers))
    running: dict[Future[JobResult], tuple[Worker, EvalJob]] = {}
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


class RayWorker:
    """A Ray actor, which is replaced if it dies."""

    def __init__(self, ray: ModuleType, plan: Plan) -> None:
        self._ray = ray
        self._plan = on_rays_gpu(plan)
        self._actor = self._start()

    def do(self, job: EvalJob) -> JobResult:
        try:
            return self._ray.get(self._actor.do.remote(job))
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), VlachunkError):
                raise cause from None
            self._actor = self._actor and self._start()
            return {"died": f"The Ray worker ended: {error}"}

    def close(self) -> None:
        actor = self._actor
        self._actor = None
        self._ray.kill(actor)

    def _start(self) -> Any:
        actor = self._ray.remote(_Actor).options(num_cpus=1, num_gpus=_gpus(self._plan))
        return actor.remote(self._plan.model_dump_json())


class _Actor:
    def __init__(self, plan_json: str) -> None:
        self._jobs = start_job_runner(plan_json)

    def do(self, job: EvalJob) -> JobResult:
        return self._jobs.do(job)


@contextmanager
def ray_workers(plan: Plan, address: str) -> Iterator[list[RayWorker]]:
    """Start actors on the cluster at HOST:PORT or "auto". A connection that the caller made stays open."""
    if not find_spec("ray"):
        raise VlachunkError("Ray is not installed. Install vlachunk with its `ray` extra.")
    if address != "auto":
        _require_listening(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # or under `uv run` it uploads this folder
    ray = import_module("ray")
    is_ours = not ray.is_initialized()
    if is_ours:
        try:
            ray.init(address, log_to_driver=False, logging_level="ERROR")
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from error
    workers: list[RayWorker] = []
    try:
        resources = ray.cluster_resources()
        room = int(min(resources.get("CPU", 0), resources.get("GPU", 0) if _gpus(plan) else 1e6))
        if room < plan.suite.workers:  # the rest would wait for ever
            raise InputError(f"The Ray cluster has room for {room} workers, not {plan.suite.workers}.")
        workers += [RayWorker(ray, plan) for _ in range(plan.suite.workers)]
        yield workers
    finally:
        for worker in workers:
            worker.close()
        if is_ours:
            ray.shutdown()


def _gpus(plan: Plan) -> int:
    return int(_is_cuda(plan.suite.device) or any(map(_wants_cuda, plan.policies.values())))


def on_rays_gpu(plan: Plan) -> Plan:
    """Return the plan with every CUDA device as "cuda", since Ray shows each worker only its own GPU."""
    policies = {
        label: policy | {"arguments": policy["arguments"] | {"device": "cuda"}}
        if _wants_cuda(policy)
        else policy
        for label, policy in plan.policies.items()
    }
    return plan.model_copy(update={"policies": policies})


def _wants_cuda(description: Json) -> bool:
    return _is_cuda(description.get("arguments", {}).get("device"))


def _is_cuda(device: str | None) -> bool:
    return (device or "").startswith("cuda")


def _require_listening(address: str) -> None:
    """Fail quickly if nothing listens at the address, as Ray itself tries for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    host = host.strip("[]")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"A Ray address is HOST:PORT or auto, not {address!r}.")
    try:
        socket.create_connection((host, int(port)), _CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise InputError(f"No Ray cluster answers at {address}: {error}") from error
    if host in _LOOPBACK:
        # Otherwise Ray swaps loopback for the address by which this machine would reach the internet.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
