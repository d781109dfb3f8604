"""A trace, read into arrays. It may be any release's, and may have been cut short by a kill."""

import json
import re
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from vlachunk.control.trace import TRACE_FILE, TRACE_FORMAT, TRACE_VERSION, Hold, latest_run_folder
from vlachunk.errors import InputError
from vlachunk.files import Json
from vlachunk.robots.report import REPORT_FILE, read_report
from vlachunk.spec import is_velocity_key, joint_name

PART_TICKS = 40_000  # of six joints, and fewer of more
_REFERENCE_JOINTS = 6
_LABELS = re.compile(rb'\{"episode": (\d+)(?:, "attempt": (\d+))?')
HOLDS = (None, *Hold)
LIMITS = (None, "position", "step")
_LONGEST_LINE = 2**22
_TIMES = "time_s", "wall_time_s", "lateness_s", "observation_age_s"
_NUMBERS = (*_TIMES, "request", "overrun", "lead", "drafted", "intervention")


@dataclass
class RunTrace:
    path: Path
    header: Json
    joints: list[str]
    state_joints: list[str]
    # By the trace's own keys, with NaN for null: [ticks], or [ticks, joints] for `state`, `proposed`, `sent`,
    # `action` and `limited`. `hold` and `limited` index HOLDS and LIMITS. `run_s` puts episodes end to end.
    # An episode that is done again keeps its number, and has another `attempt`.
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    tasks: dict[int, str] = field(default_factory=dict)  # by the tick from which each holds
    seams: dict[int, dict[str, list[float] | None]] = field(default_factory=dict)  # by tick
    faults: dict[int, str] = field(default_factory=dict)  # by attempt
    latencies: list[tuple[int, float]] = field(default_factory=list)  # a delivery's tick, and its inference_s
    verdicts: dict[tuple[int, int], tuple[int, str]] = field(default_factory=dict)  # by attempt and request
    damaged_lines: int = 0
    part: int = 1
    parts: int = 1

    def __getitem__(self, key: str) -> np.ndarray:
        return self.columns[key]

    def is_delta(self, joint: str) -> bool:
        return joint in (self.header.get("differences") or ()) or is_velocity_key(joint)

    @property
    def is_drafted(self) -> np.ndarray:
        return self["drafted"] == 1

    @property
    def note_of_drivers(self) -> str:
        if not (self.verdicts or self.is_drafted.any()):
            return ""
        refused = sum(verdict == "refused" for _, verdict in self.verdicts.values())
        drove = f"The draft drove {self.is_drafted.sum()} of {len(self.is_drafted)} ticks."
        return f"{drove} The policy refused {refused} of {len(self.verdicts)} audited chunks."

    @property
    def note_of_parts(self) -> str:
        return f"This is part {self.part} of {self.parts}. --part chooses another." if self.parts > 1 else ""

    def episodes(self) -> Iterator[slice]:
        starts = np.flatnonzero(np.diff(self["attempt"], prepend=-1)).tolist()
        return map(slice, starts, [*starts[1:], len(self["episode"])])


def find_trace(run: Path) -> Path:
    """Return the trace of a run's folder, of its report, or of the latest run in an --out folder."""
    folder = run.parent if run.is_file() and run.suffix == ".json" else run
    if folder.is_file():
        return folder
    for path in ((latest_run_folder(folder) or folder) / TRACE_FILE, folder / REPORT_FILE):
        if path.is_file():
            return path
    raise InputError(
        f"{run} holds no {TRACE_FILE}. Give the --out of `vlachunk robot` or `vlachunk rollout`."
    )


def read_trace(path: Path, episode: int | None = None, part: int | None = None) -> RunTrace:
    """Read a trace. A long one is read in parts, which count from 1, and None means the last."""
    lines = _lines_of_report(path) if path.name == REPORT_FILE else map(_parsed, _texts(path))
    header = next(lines, None) or {}
    if header.get("format") != TRACE_FORMAT or not isinstance(header.get("joints"), list):
        raise InputError(f"{path} is not a vlachunk trace, or its first line is damaged.")
    if header.get("format_version") != TRACE_VERSION:
        raise InputError(
            f"{path} has format_version {header.get('format_version')}. Upgrade vlachunk to read it."
        )
    trace = RunTrace(path, header, header["joints"], header.get("state_joints", []))
    if path.name != REPORT_FILE:
        lines = _lines_of_part(trace, episode, part)
    _fill(trace, lines, episode)
    if not trace.columns:
        raise InputError(f"{path} has no ticks{'' if episode is None else f' in episode {episode}'}.")
    steps_s = np.diff(trace["time_s"], prepend=0.0)
    is_first = np.diff(trace["attempt"], prepend=trace["attempt"][0]) != 0
    trace.columns["run_s"] = np.cumsum(np.where(is_first, np.median(np.abs(steps_s)), steps_s))
    return trace


def outline_lines(path: Path) -> Iterator[Json]:
    """Yield each episode's first and last lines, and those with an instruction or a fault, from all parts."""
    if path.name == REPORT_FILE:
        yield from filter(None, islice(_lines_of_report(path), 1, None))
        return

    def labels(text: bytes) -> bytes | None:
        return found[0] if (found := _LABELS.match(text)) else None

    for _, texts in groupby(islice(_texts(path), 1, None), labels):
        kept: list[bytes] = []
        latest = deque[bytes](maxlen=2)  # as a kill may have cut the last one short
        for text in texts:
            if not kept or b'"task": ' in text or b'"fault": ' in text:
                kept.append(text)
            else:
                latest.append(text)
        yield from filter(None, map(_parsed, [*kept, *latest]))


def _fill(trace: RunTrace, lines: Iterable[Json | None], wanted: int | None) -> None:
    values: dict[str, array[float]] = defaultdict(lambda: array("d"))
    by_seed: dict[object, int] = {}  # a trace that does not number its episodes has their seeds
    count = 0
    for line in lines:
        try:
            if line is None:
                raise ValueError
            episode = line["episode"] if "episode" in line else by_seed.setdefault(line["seed"], len(by_seed))
            if wanted not in (None, episode):
                continue
            attempt: int = line.get("attempt", int(episode))
            if "fault" in line:
                trace.faults[attempt] = str(line["fault"])
                continue
            row = _row(trace, line) | {"episode": array("d", [episode]), "attempt": array("d", [attempt])}
            deliveries = line["deliveries"] if "deliveries" in line else line.get("chunks", ())
            latencies = [(count, float(delivery["inference_s"])) for delivery in deliveries]
            verdicts = {
                delivery["request"]: (count, delivery["verdict"])
                for delivery in deliveries
                if "verdict" in delivery
            }
        except (ValueError, KeyError, TypeError, AttributeError):
            trace.damaged_lines += 1
            continue
        for key, numbers in row.items():
            values[key].extend(numbers)
        trace.latencies += latencies
        for request, verdict in verdicts.items():
            trace.verdicts.setdefault((attempt, request), verdict)
        if isinstance(seam := line.get("seam"), dict):
            trace.seams[count] = seam
        if "task" in line:
            trace.tasks[count] = str(line["task"])
        count += 1
    for key, numbers in values.items():
        column = np.frombuffer(numbers)
        is_flat = key in (*_NUMBERS, "episode", "attempt", "hold")
        trace.columns[key] = column if is_flat else column.reshape(count, -1)


def _row(trace: RunTrace, line: Json) -> dict[str, array[float]]:
    is_unnamed = "state_joints" not in trace.header and not trace.state_joints
    if is_unnamed and (size := len(line.get("state") or ())):
        numbered = [f"state_{at}" for at in range(size)]
        trace.state_joints = trace.joints if size == len(trace.joints) else numbered
    row = {key: [np.nan if line.get(key) is None else line[key]] for key in _NUMBERS}
    row["time_s"] = [line["time_s"]]
    action_sizes = dict.fromkeys(("proposed", "sent", "action"), len(trace.joints))
    sizes = {"state": len(trace.state_joints)} | action_sizes
    for key, size in sizes.items():
        row[key] = line.get(key) or [np.nan] * size
        if len(row[key]) != size:
            raise ValueError
    row["hold"] = [HOLDS.index(line.get("hold", Hold.STARVED if line.get("request") is None else None))]
    row["limited"] = [LIMITS.index(line.get("limited", {}).get(joint)) for joint in trace.joints]
    return {key: array("d", numbers) for key, numbers in row.items()}


def _lines_of_part(trace: RunTrace, episode: int | None, part: int | None) -> Iterator[Json | None]:
    """Parse the lines of one part. The others are only counted."""

    def texts() -> Iterator[bytes]:
        for text in islice(_texts(trace.path), 1, None):
            if episode is None or (found := _LABELS.match(text)) is None or int(found[1]) == episode:
                yield text

    size = max(1, PART_TICKS * _REFERENCE_JOINTS // max(_REFERENCE_JOINTS, len(trace.joints)))
    count = sum(1 for _ in texts())
    trace.parts = max(1, -(-count // size))
    trace.part = part or trace.parts
    if trace.part > trace.parts:
        raise InputError(f"{trace.path} has no part {part}. Its last is {trace.parts}.")
    start = (trace.part - 1) * count // trace.parts
    return map(_parsed, islice(texts(), start, trace.part * count // trace.parts))


def _texts(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while text := file.readline(_LONGEST_LINE):
            if not text.isspace():
                yield text


def _parsed(text: bytes) -> Json | None:
    """Parse a line, or return None if it is damaged."""
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) else None


def _lines_of_report(path: Path) -> Iterator[Json | None]:
    """Yield the lines of a trace from a report, which has only the last ticks before each fault."""
    report = read_report(path)
    if not any(episode.last_ticks for episode in report.episodes):
        raise InputError(f"{path} has no trace beside it, and its run had no fault, so it holds no ticks.")
    joints = list(map(joint_name, report.settings["joints"]))
    yield {
        "format": TRACE_FORMAT,
        "format_version": TRACE_VERSION,
        "joints": joints,
        "settings": report.settings,
    }
    for index, episode in enumerate(report.episodes):
        is_numbered = "episode" in episode.model_fields_set
        labels = {"episode": episode.episode, "attempt": episode.place} if is_numbered else {"episode": index}
        for tick in episode.last_ticks:
            yield tick | labels | {"request": tick["request_id"], "limited": {}}
        if episode.fault:
            yield labels | {"fault": episode.fault}
