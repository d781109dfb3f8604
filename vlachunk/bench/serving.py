"""`vlachunk bench serve`: how many robots one server carries, and what the wire costs.

The servers take turns, and only one works at a time. As a program, this serves a policy that does no work.
"""

import logging
import math
import os
import random
import re
import subprocess
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import count, groupby, islice, product, starmap, takewhile
from operator import itemgetter
from pathlib import Path
from statistics import median

import numpy as np
import torch
from tqdm import tqdm

from vlachunk.bench.families import loading_options, requests_for
from vlachunk.bench.inputs import recorded_requests
from vlachunk.bench.timer import interleave
from vlachunk.control.controller import Controller
from vlachunk.control.messages import Request, Session
from vlachunk.control.runners import BasePolicy
from vlachunk.control.safety import Safety
from vlachunk.errors import PolicyError, logger
from vlachunk.evaluation.charts import COLORS, drawing
from vlachunk.files import Fields, Json, write_text
from vlachunk.policies.engine import OneAtATime
from vlachunk.policies.loading import LoadedPolicy
from vlachunk.remote.codec import ServerInfo
from vlachunk.remote.connection import KEY_FILE_VARIABLE, KEY_VARIABLE
from vlachunk.remote.policy import RemotePolicy
from vlachunk.remote.process import await_exit
from vlachunk.serving.scheduler import ServedModel
from vlachunk.serving.server import Server, ServerSettings
from vlachunk.sim import DEFAULT_POLICY, DEFAULT_SCENE
from vlachunk.spec import DEFAULT_RATE_HZ, REPLAN_TICKS, PolicySpec
from vlachunk.tables import format_rows
from vlachunk.types import Chunk, Query

ROBOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
SECONDS = 10
_BASELINE = "plain, one at a time"
_IN_TURN = "exact, one at a time"
_OURS = "exact, shared"
_LOCAL = "local"
# The server's flags, and the client's options. The baseline gives whole chunks in order, as other servers do.
_SERVERS = {
    _BASELINE: (("--decoding", "plain", "--max-batch", "1"), "?keys=lerobot"),
    _IN_TURN: (("--max-batch", "1"), ""),
    _OURS: ((), ""),
}
_TURNS = 2
_FRAMES = 100
_MAX_STARVED_PERCENT = 1.0
# An overloaded server is a result, and no fault. No robot takes these commands.
_UNLIMITED_SAFETY = Safety(
    policy_timeout_s=3600, max_step=math.inf, differences=(), refuse_untrained_state=False
)
_SPEC = PolicySpec(6, 6, cameras={"front": (480, 640, 3), "wrist": (480, 640, 3)}, chunk_steps=50)
_CLIENTS = {"ours": "", "openpi's protocol": "?keys=lerobot", "ours, JPEG 90 (lossy)": "?jpeg=90"}
_WARM_UPS = 10
_COLUMNS = {
    "server": "{server}",
    "robots": "{robots}",
    "chunks/s": "{chunks_per_s:.1f}",
    "x exact, one at a time": "{against_one_at_a_time:.2f}",
    "x no server": "{against_no_server:.2f}",
    "first action ms": "{first_action_ms:.0f}",
    "starved %": "{starved_percent:.2f}",
    "depth": "{depth:.1f}",
}
_PANELS = {
    "chunks_per_s": "chunks a second, at full load",
    "first_action_ms": "median ms to the first action",
    "starved_percent": "starved ticks, %",
    "depth": "tokens drafted in a round",
}


def measure_serving(options: Namespace, device: torch.device) -> Iterator[Fields]:
    seconds = options.seconds or SECONDS
    counts = sorted(set(options.robots or ROBOTS))
    local = LoadedPolicy(options.policy, loading_options(options, device))
    is_bundled = (options.policy, options.env, options.dataset) == (DEFAULT_POLICY, [DEFAULT_SCENE], None)
    recorded = recorded_requests(_FRAMES) if is_bundled else requests_for(local.spec, options, _FRAMES)
    local.predict(*recorded[0])

    wire = measure_wire(20 * seconds, options.seed)
    print(format_wire(wire), end="\n\n")
    yield {"serving": {"wire": wire}}

    flags = ["--policy", str(local.folder), "--device", str(device)]
    flags += ["--threads", str(torch.get_num_threads())]
    flags += ["--port", "0", "--max-connections", str(2 * counts[-1] + 8), "--max-queue", str(counts[-1])]
    flags += ["--dtype", options.dtype] if options.dtype else []
    flags += ["--trust-remote-code"] if options.trust_remote_code else []
    with ExitStack() as stack:
        urls = {
            name: stack.enter_context(serving("vlachunk", "serve", *flags, *own_flags)) + end
            for name, (own_flags, end) in _SERVERS.items()
        }
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        order = random.Random(options.seed)
        fleets = tqdm(counts, "robots", leave=False)
        measured = [_measure(urls, local, n, recorded, seconds, order) for n in fleets]
    rows = [by_server[name] for name, by_server in product(_SERVERS, measured)]
    carried = {name: _carried([row for row in rows if row["server"] == name]) for name in _SERVERS}
    print(format_rows(rows, _COLUMNS), end="\n\n")
    listed = "; ".join(f"{name}: {count}" for name, count in carried.items())
    print(f"The most robots with under {_MAX_STARVED_PERCENT:g}% of ticks starved. {listed}.")
    plot_load(rows, path := options.out / "serving.svg")
    print(f"Wrote {path}")
    yield {"serving": {"wire": wire, "seconds": seconds, "load": rows, "robots_carried": carried}}


def _measure(
    urls: dict[str, str],
    local: LoadedPolicy,
    robots: int,
    recorded: Sequence[Query],
    seconds: float,
    order: random.Random,
) -> dict[str, Fields]:
    played: defaultdict[str, Played] = defaultdict(Played)

    def playing(name: str) -> Iterator[None]:
        for _ in range(_TURNS):
            play(urls[name], robots, recorded, seconds / _TURNS, played[name])
            yield

    def asking(name: str) -> Iterator[tuple[int, float]]:
        with ExitStack() as stack:
            remote = (stack.enter_context(closing(RemotePolicy(urls[name]))) for _ in range(robots))
            clients: list[BasePolicy] = [local] if name == _LOCAL else list(remote)
            for _ in range(_TURNS):
                yield saturate(clients, recorded, seconds / _TURNS / 4)

    interleave({name: playing(name) for name in urls}, order)
    asked = interleave({name: asking(name) for name in (*urls, _LOCAL)}, order)
    rates = {
        name: sum(n for n, _ in timing.results) / sum(s for _, s in timing.results)
        for name, timing in asked.items()
    }
    return {
        name: {
            "server": name,
            "robots": robots,
            "chunks_per_s": rates[name],
            "against_one_at_a_time": rates[name] / rates[_IN_TURN],
            "against_no_server": rates[name] / rates[_LOCAL],
            "first_action_ms": 1000 * median(totals.first_action_s) if totals.first_action_s else None,
            "starved_percent": 100 * totals.starved_ticks / max(1, totals.ticks),
            "depth": totals.drafted / max(1, totals.rounds),
        }
        for name, totals in played.items()
    }


def _carried(rows: list[Json]) -> int:
    kept_up = takewhile(lambda row: row["starved_percent"] < _MAX_STARVED_PERCENT, rows)
    return max((row["robots"] for row in kept_up), default=0)


@dataclass
class Played:
    """Totals over all robots and runs."""

    ticks: int = 0  # after each robot's first action
    starved_ticks: int = 0
    first_action_s: list[float] = field(default_factory=list)  # from each request's observation
    rounds: int = 0
    drafted: int = 0  # tokens or rows


def play(url: str, robots: int, recorded: Sequence[Query], seconds: float, played: Played) -> None:
    """Run a `Controller` for each robot, which loops over one episode. Their ticks are staggered."""
    episodes = [list(frames) for _, frames in groupby(recorded, itemgetter(1))]
    with ExitStack() as stack:
        spec = stack.enter_context(closing(RemotePolicy(url))).spec
        fps = spec.rate_hz or DEFAULT_RATE_HZ
        joints = spec.action_keys or [f"{n}.pos" for n in range(spec.action_size or 0)]
        fleet = [
            stack.enter_context(Controller(RemotePolicy(url), fps, joints=joints, safety=_UNLIMITED_SAFETY))
            for _ in range(robots)
        ]
        started_s = time.perf_counter()
        following = dict.fromkeys(fleet, -1)
        for turn in range(round(seconds * fps) * robots):
            tick, index = divmod(turn, robots)
            time.sleep(max(0.0, started_s + turn / robots / fps - time.perf_counter()))
            if tick < index % REPLAN_TICKS:  # so that they do not all ask in one tick
                continue
            robot = fleet[index]
            episode = episodes[index % len(episodes)]
            robot.step(*episode[((tick - index % REPLAN_TICKS) // REPLAN_TICKS + 3 * index) % len(episode)])
            assert robot.report
            last = robot.report.last_ticks[-1]
            if last.request_id is not None and last.request_id > following[robot]:
                following[robot] = last.request_id
                played.first_action_s.append(last.observation_age_s or 0.0)
        for report in filter(None, (robot.report for robot in fleet)):
            waited = report.startup_ticks if report.startup_ticks < report.ticks else 0  # else all count
            played.ticks += report.ticks - waited
            played.starved_ticks += report.starved_ticks - waited
            played.rounds += round(sum(report.chunk_passes))
            played.drafted += report.drafted


def saturate(policies: Sequence[BasePolicy], recorded: Sequence[Query], seconds: float) -> tuple[int, float]:
    """Ask each policy for a new chunk as soon as it gives one. Return the count, and the seconds."""
    started_s = time.perf_counter()
    turns = count()

    def ask(policy: BasePolicy) -> None:
        while time.perf_counter() < started_s + seconds:
            policy.predict(*recorded[next(turns) % len(recorded)])

    with ThreadPoolExecutor(len(policies)) as pool:
        others = [pool.submit(ask, client) for client in policies[1:]]
        ask(policies[0])  # a local model must run on the thread that loaded it
        for future in others:
            future.result()
    return next(turns), time.perf_counter() - started_s


@contextmanager
def serving(module: str, *arguments: str) -> Iterator[str]:
    """Run this module, and yield the address that it prints."""
    env = {name: value for name, value in os.environ.items() if name not in (KEY_VARIABLE, KEY_FILE_VARIABLE)}
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as child:
        try:
            matches = (re.match(r"Serving at (\S+)", line) for line in child.stdout or ())
            found = next(filter(None, matches), None)
            if not found:
                raise PolicyError(f"The server ended as it started, with exit code {child.wait()}.")
            yield found[1]
        finally:
            child.terminate()
            await_exit(child)


class _Instant(Session):
    def answer(self, request: Request) -> Iterator[Chunk]:
        yield Chunk(np.zeros((50, 6), np.float32))


def measure_wire(requests: int, seed: int) -> list[Fields]:
    """Time each client from the call of `predict` to its return."""
    queries = list(islice(_queries(seed), 8)) * ((requests + _WARM_UPS) // 8 + 1)
    with serving(__name__) as url, ExitStack() as stack:
        clients = {
            name: stack.enter_context(closing(RemotePolicy(url + end))) for name, end in _CLIENTS.items()
        }
        runs = {name: starmap(client.predict, queries) for name, client in clients.items()}
        timings = interleave(runs, random.Random(seed))
    ranks = {
        name: np.percentile(timing.ms[_WARM_UPS:], (50, 99)).tolist() for name, timing in timings.items()
    }
    return [{"client": name, "median_ms": p50, "p99_ms": p99} for name, (p50, p99) in ranks.items()]


def format_wire(rows: list[Fields]) -> str:
    columns = {"client": "{client}", "median ms": "{median_ms:.2f}", "p99 ms": "{p99_ms:.2f}"}
    return f"A round trip on loopback, with two 640x480 frames and no model:\n{format_rows(rows, columns)}"


def _queries(seed: int) -> Iterator[Query]:
    """Yield patches of colour with a sensor's noise, which JPEG encodes about as fast as a real scene."""
    rng = np.random.default_rng(seed)
    while True:
        patches = (rng.integers(240, size=(30, 40, 3)).repeat(16, 0).repeat(16, 1) for _ in _SPEC.cameras)
        frames = [(image + rng.integers(8, size=image.shape)).astype(np.uint8) for image in patches]
        yield {"pixels": dict(zip(_SPEC.cameras, frames, strict=True)), "agent_pos": np.zeros(6)}, "Go."


def plot_load(rows: list[Json], path: Path) -> None:
    counts = sorted({row["robots"] for row in rows})
    with drawing((9, 6)) as (figure, svg):
        for axes, (key, label) in zip(figure.subplots(2, 2).flat, _PANELS.items(), strict=True):
            for color, server in zip(COLORS, _SERVERS, strict=False):
                points = [(row["robots"], row[key]) for row in rows if row["server"] == server]
                points = [point for point in points if point[1] is not None]
                axes.plot(*np.reshape(points, (-1, 2)).T, "o-", ms=4, color=color, label=server)
            axes.set_xscale("log", base=2)
            axes.set_xticks(counts, map(str, counts))
            axes.set(xlabel="robots", ylabel=label, ylim=(0, None))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    write_text(path, svg.getvalue())


if __name__ == "__main__":
    server = Server(ServerSettings(port=0))
    served = ServedModel(ServerInfo(_SPEC, "instant", "A policy that does no work."), _Instant, OneAtATime())
    server.run(served, lambda: print(f"Serving at {server.url}", flush=True))
