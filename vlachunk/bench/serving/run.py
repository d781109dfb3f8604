"""Each way to serve one model, under more and more robots. They take turns, and only one works at a time."""

import logging
import random
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import product, takewhile
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tqdm import tqdm

from vlachunk.bench import policies
from vlachunk.bench.recorded import recorded_requests
from vlachunk.bench.serving.fleet import Played, play, saturate
from vlachunk.bench.serving.plots import plot_load
from vlachunk.bench.serving.servers import serving
from vlachunk.bench.serving.wire import format_wire, measure_wire
from vlachunk.bench.timer import interleave
from vlachunk.policies.loading import LoadedPolicy
from vlachunk.serving.remote import RemotePolicy
from vlachunk.sim.scenes import DEFAULT_POLICY, DEFAULT_SCENE
from vlachunk.tables import format_number, format_table
from vlachunk.types import Query

ROBOTS, SECONDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32), 10
_BASELINE, _IN_TURN, _OURS, _LOCAL = "plain, one at a time", "exact, one at a time", "exact, shared", "local"
# The server's flags, and the client's options. The baseline gives whole chunks in order, as other servers do.
_SERVERS = {
    _BASELINE: (("--decoding", "plain", "--max-batch", "1"), "?keys=lerobot"),
    _IN_TURN: (("--max-batch", "1"), ""),
    _OURS: ((), ""),
}
_TURNS, _FRAMES, _MOST_STARVED_PERCENT = 2, 100, 1.0


def measure_serving(options: Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    seconds, counts = options.seconds or SECONDS, sorted(set(options.robots or ROBOTS))
    local = LoadedPolicy(
        options.policy, "exact", None, device, options.dtype, trust_remote_code=options.trust_remote_code
    )
    folder = Path(local.arguments["source"])
    is_bundled = (options.policy, options.env, options.dataset) == (DEFAULT_POLICY, [DEFAULT_SCENE], None)
    recorded = recorded_requests(_FRAMES) if is_bundled else policies.requests_for(folder, options, _FRAMES)
    local.predict(*recorded[0])

    wire = measure_wire(20 * seconds, options.seed)
    print(format_wire(wire), end="\n\n")
    yield {"serving": {"wire": wire}}

    flags = ["--policy", str(folder), "--device", str(device), "--threads", str(torch.get_num_threads())]
    flags += ["--port", "0", "--max-connections", str(2 * counts[-1] + 8), "--max-queue", str(counts[-1])]
    flags += ["--dtype", options.dtype] if options.dtype else []
    flags += ["--trust-remote-code"] if options.trust_remote_code else []
    with ExitStack() as stack:
        urls = {
            name: stack.enter_context(serving("vlachunk", "serve", *flags, *own)) + end
            for name, (own, end) in _SERVERS.items()
        }
        logger = logging.getLogger("vlachunk")  # whose warnings would be of robots that are not there
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        order = random.Random(options.seed)
        measured = [
            _measure(urls, local, n, recorded, seconds, order) for n in tqdm(counts, "robots", leave=False)
        ]
    rows = [each[name] for name, each in product(_SERVERS, measured)]
    carried = {name: _carried([row for row in rows if row["server"] == name]) for name in _SERVERS}
    print(_format(rows), end="\n\n")
    listed = "; ".join(f"{name}: {count}" for name, count in carried.items())
    print(f"The most robots with under {_MOST_STARVED_PERCENT:g}% of ticks starved. {listed}.")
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
) -> dict[str, dict[str, Any]]:
    played: defaultdict[str, Played] = defaultdict(Played)

    def playing(name: str) -> Iterator[None]:
        for _ in range(_TURNS):
            play(urls[name], robots, recorded, seconds / _TURNS, played[name])
            yield

    def asking(name: str) -> Iterator[tuple[int, float]]:
        with ExitStack() as stack:
            remote = (stack.enter_context(closing(RemotePolicy(urls[name]))) for _ in range(robots))
            clients = [local] if name == _LOCAL else list(remote)
            for _ in range(_TURNS):
                yield saturate(clients, recorded, seconds / _TURNS / 4)

    interleave({name: playing(name) for name in urls}, order)
    asked = interleave({name: asking(name) for name in (*urls, _LOCAL)}, order)
    rates = {
        name: sum(n for n, _ in each.results) / sum(s for _, s in each.results)
        for name, each in asked.items()
    }
    return {
        name: {
            "server": name,
            "robots": robots,
            "chunks_per_s": rates[name],
            "against_one_at_a_time": rates[name] / rates[_IN_TURN],
            "against_no_server": rates[name] / rates[_LOCAL],
            "first_action_ms": 1000 * median(each.first_action_s) if each.first_action_s else None,
            "starved_percent": 100 * each.starved_ticks / max(1, each.ticks),
            "depth": each.drafted / max(1, each.rounds),
        }
        for name, each in played.items()
    }


def _carried(rows: list[dict[str, Any]]) -> int:
    kept_up = takewhile(lambda row: row["starved_percent"] < _MOST_STARVED_PERCENT, rows)
    return max((row["robots"] for row in kept_up), default=0)


def _format(rows: list[dict[str, Any]]) -> str:
    columns = {
        "robots": ("robots", 0),
        "chunks/s": ("chunks_per_s", 1),
        "x exact, one at a time": ("against_one_at_a_time", 2),
        "x no server": ("against_no_server", 2),
        "first action ms": ("first_action_ms", 0),
        "starved %": ("starved_percent", 2),
        "depth": ("depth", 1),
    }
    cells = [
        [row["server"], *(format_number(row[key], digits) for key, digits in columns.values())]
        for row in rows
    ]
    return format_table(["server", *columns], cells)
