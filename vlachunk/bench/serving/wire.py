"""The wire's cost: a round trip to a policy that does no work. As a program, it serves that policy."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice, starmap
from typing import Any

import numpy as np

from vlachunk.bench.serving.servers import serving
from vlachunk.bench.timer import interleave
from vlachunk.control.engine import OneAtATime
from vlachunk.policies.session import Session
from vlachunk.serving.remote import RemotePolicy
from vlachunk.serving.served import Served
from vlachunk.serving.server import Server, ServerSettings
from vlachunk.spec import PolicySpec
from vlachunk.tables import format_rows
from vlachunk.types import Chunk, Observation, Query

_SPEC = PolicySpec(6, 6, cameras={"front": (480, 640, 3), "wrist": (480, 640, 3)}, chunk_steps=50)
_CLIENTS = {"ours": "", "openpi's protocol": "?keys=lerobot", "ours, JPEG 90 (lossy)": "?jpeg=90"}
_WARM_UPS = 10


class _Instant(Session):
    def stream(self, observation: Observation, task: str, committed: object = None) -> Iterator[Chunk]:
        yield Chunk(np.zeros((50, 6), np.float32))


def measure_wire(requests: int, seed: int) -> list[dict[str, Any]]:
    """From the call of `predict` to its return."""
    queries = list(islice(_queries(seed), 8)) * ((requests + _WARM_UPS) // 8 + 1)
    with serving(__name__) as url, ExitStack() as stack:
        clients = {
            name: stack.enter_context(closing(RemotePolicy(url + end))) for name, end in _CLIENTS.items()
        }
        runs = {name: starmap(each.predict, queries) for name, each in clients.items()}
        timings = interleave(runs, random.Random(seed))
    return [
        {"client": name, "median_ms": median, "p99_ms": p99}
        for name, each in timings.items()
        for median, p99 in [np.percentile(each.ms[_WARM_UPS:], (50, 99)).tolist()]
    ]


def format_wire(rows: list[dict[str, Any]]) -> str:
    columns = {"client": "{client}", "median ms": "{median_ms:.2f}", "p99 ms": "{p99_ms:.2f}"}
    return f"A round trip on loopback, with two 640x480 frames and no model:\n{format_rows(rows, columns)}"


def _queries(seed: int) -> Iterator[Query]:
    """Patches of colour with a sensor's noise, which JPEG takes about as long over as a real scene."""
    rng = np.random.default_rng(seed)
    while True:
        patches = (rng.integers(240, size=(30, 40, 3)).repeat(16, 0).repeat(16, 1) for _ in _SPEC.cameras)
        frames = [(each + rng.integers(8, size=each.shape)).astype(np.uint8) for each in patches]
        yield {"pixels": dict(zip(_SPEC.cameras, frames, strict=True)), "agent_pos": np.zeros(6)}, "Go."


if __name__ == "__main__":
    server = Server(ServerSettings(port=0))
    served = Served(_SPEC, _Instant, OneAtATime(), "instant", "A policy that does no work.")
    server.run(served, lambda: print(f"Serving at {server.url}", flush=True))
