"""Workers on a Ray cluster that is already running. Nothing here starts one."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from vlachunk.errors import InputError, VlachunkError
from vlachunk.evaluation.jobs import Job, start_job_runner
from vlachunk.evaluation.plan import Plan
from vlachunk.evaluation.workers import Reply

_CONNECT_TIMEOUT_S = 5
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class RayWorker:
    """An actor, replaced if it dies."""

    def __init__(self, ray: Any, plan: Plan) -> None:
        self._ray, self._plan = ray, on_rays_gpu(plan)
        self._actor = self._start()

    def do(self, job: Job) -> Reply:
        try:
            return self._ray.get(self._actor.do.remote(job))
        except self._ray.exceptions.RayError as error:
            self._actor = self._actor and self._start()
            return {"died": f"The Ray worker ended: {error}"}

    def close(self) -> None:
        actor, self._actor = self._actor, None
        self._ray.kill(actor)

    def _start(self) -> Any:
        return (
            self._ray.remote(_Actor)
            .options(num_cpus=1, num_gpus=_gpus(self._plan))
            .remote(self._plan.model_dump_json())
        )


class _Actor:
    def __init__(self, plan_json: str) -> None:
        self._jobs = start_job_runner(plan_json)

    def do(self, job: Job) -> Reply:
        return self._jobs.do(job)


@contextmanager
def ray_workers(plan: Plan, address: str) -> Iterator[list[RayWorker]]:
    """`address` is the head's HOST:PORT, or "auto". A connection that the caller made is used, and left."""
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
    """Ray chooses each worker's GPU, and shows it as the only one, whatever its number was."""
    policies = {
        label: each | {"arguments": each["arguments"] | {"device": "cuda"}} if _wants_cuda(each) else each
        for label, each in plan.policies.items()
    }
    return plan.model_copy(update={"policies": policies})


def _wants_cuda(description: dict[str, Any]) -> bool:
    return _is_cuda(description.get("arguments", {}).get("device"))


def _is_cuda(device: str | None) -> bool:
    return (device or "").startswith("cuda")


def _require_listening(address: str) -> None:
    """Ray itself tries for minutes."""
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
