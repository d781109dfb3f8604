"""What a run did: tick by tick, in total, and as a trace on the disk, which docs/formats.md describes."""

import itertools
import json
import math
import os
import time
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from logging import Logger
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from vlachunk.control.background import JobThread, notify
from vlachunk.control.binding import Binding, Joint
from vlachunk.control.messages import ChunkUpdate
from vlachunk.control.safety import Safety
from vlachunk.errors import WriteError, logger
from vlachunk.files import Fields, make_folder
from vlachunk.spec import joint_name
from vlachunk.types import Reading

LAST_TICKS = 60
MAX_SAMPLES = 2**20  # ticks. Past that, the older half goes, so that a day's run fits in memory
_MAX_WARNINGS = 100
TRACE_FORMAT = "vlachunk.trace"
TRACE_VERSION = 1
TRACE_FILE = "trace.jsonl"
RUNS_FOLDER = "runs"
_SYNC_S = 1.0
_FLUSH_TIMEOUT_S = 60.0
_TIMEOUT_S = 5.0  # with a disk that refuses
_MAX_WAITING = 100_000  # ticks, should the disk stall


class Hold(StrEnum):
    """Why a tick sent none of the policy's actions."""

    STARVED = "starved"
    WARMING_UP = "new instruction"
    FAILED_READING = "failed reading"
    FROZEN_CAMERA = "frozen camera"
    PAUSED = "paused"
    HOMING = "going home"
    STALLED = "stalled"
    STRAYED = "strayed joint"
    LOST_COMMAND = "lost command"
    HANDING_OVER = "handing over"  # to the leader, which may include easing to it


class Seam(NamedTuple):
    """Where a new chunk takes over. Each is an action [joints], if its chunk has one there."""

    before: np.ndarray | None  # the new chunk's, for the tick before
    replaced: np.ndarray | None  # the old chunk's, for this tick


@dataclass(eq=False, slots=True)
class Tick:
    """What happened at one tick. Its arrays are read-only."""

    index: int
    time_s: float  # since the run's first deadline
    lateness_s: float  # from the deadline until the robot had taken the command
    action: np.ndarray | None  # as executed; None until the first action is verified
    request_id: int | None  # None on a starved tick, like the next two
    row: int | None
    observation_age_s: float | None
    lead: int  # verified actions left
    overrun: bool
    deliveries: tuple[ChunkUpdate, ...]
    limited: bool = False  # whether a limit changed the policy's action
    reading: Reading | None = None  # the robot's own observation, if this tick took one
    task: str = ""
    state: np.ndarray | None = None  # the policy's part of that observation
    proposed: np.ndarray | None = None  # the policy's action, before any limit
    sent: np.ndarray | None = None  # the command, before the robot's driver had its say
    limited_by: Mapping[str, str] = field(default_factory=dict)  # a joint's key: "position" or "step"
    hold: Hold | None = None
    wall_time_s: float | None = None  # since 1970; None on the virtual clock
    limits: tuple[Joint, ...] | None = None  # None until the first observation
    seam: Seam | None = None
    drafted: bool = False  # whether the action is a draft's, and not the policy's own
    intervention: bool = False  # whether the leader had the robot

    @property
    def paused(self) -> bool:
        return self.hold in (Hold.PAUSED, Hold.HOMING, Hold.HANDING_OVER)

    @property
    def starved(self) -> bool:
        return self.request_id is None and not (self.paused or self.intervention)


def _samples() -> array[float]:
    return array("d")


@dataclass
class RunReport:
    """What happened in one run. Past a million ticks, its lists lose their older half."""

    simulated: bool  # whether it ran on the virtual clock
    lossy: bool = False  # whether the actions may differ from the model's own
    ticks: int = 0
    starved_ticks: int = 0  # ticks with no action, including the startup ticks
    startup_ticks: int = 0  # ticks before the first action
    overruns: int = 0  # commands that were over half a tick late
    rejected_deliveries: int = 0  # chunks with a NaN or a wrong shape
    warnings: list[str] = field(default_factory=list)  # which also go to the "vlachunk" logger
    lateness_s: array[float] = field(default_factory=_samples, repr=False)  # for each tick
    observation_age_s: array[float] = field(default_factory=_samples, repr=False)  # for each action
    chunk_s: array[float] = field(default_factory=_samples, repr=False)  # each chunk's inference time
    chunk_passes: array[float] = field(default_factory=_samples, repr=False)  # for each chunk
    chunk_rows: array[float] = field(default_factory=_samples, repr=False)  # fewer, if one was cut short
    limited_ticks: int = 0  # ticks in which a limit cut the action
    expired_requests: int = 0  # chunks that passed `max_age_s`
    drafted: int = 0  # drafted tokens or rows, over all chunks
    accepted: int = 0  # those of them that the policy accepted
    fault: str | None = None  # the error that ended the run, if one did
    last_ticks: deque[Tick] = field(default_factory=lambda: deque(maxlen=LAST_TICKS), repr=False)
    paused_ticks: int = 0  # including the ticks on the way home
    failed_reads: int = 0
    stalls: int = 0
    drafted_ticks: int = 0  # ticks that an audited draft drove
    audits: int = 0
    refusals: int = 0  # audits that refused the draft
    takeovers: int = 0  # times that the leader got the robot
    intervention_ticks: int = 0  # ticks that the leader drove
    _warned_topics: set[str] = field(default_factory=set, repr=False)
    _rounds_counted: int = field(default=0, repr=False)  # of the newest chunk
    _newest_id: int | None = field(default=None, repr=False)

    @property
    def counts(self) -> dict[str, int]:
        """The fields that count something, by name."""
        return {name: value for name, value in vars(self).items() if type(value) is int and name[0] != "_"}

    def warn(self, message: str, topic: str | None = None, log: Logger = logger) -> None:
        """Log and store a warning once for each `topic`, which defaults to the message."""
        if (topic := topic or message) not in self._warned_topics and len(self.warnings) < _MAX_WARNINGS:
            self._warned_topics.add(topic)
            self.warnings.append(message)
            notify(message, log)

    def add(self, tick: Tick) -> None:
        self.ticks += 1
        self.starved_ticks += tick.starved
        self.paused_ticks += tick.paused
        self.startup_ticks += tick.starved and tick.action is None
        self.failed_reads += tick.hold is Hold.FAILED_READING
        self.overruns += tick.overrun
        self.drafted_ticks += tick.drafted
        self.intervention_ticks += tick.intervention
        self.limited_ticks += tick.limited
        self.last_ticks.append(tick)
        self.lateness_s.append(tick.lateness_s)
        if tick.observation_age_s is not None:
            self.observation_age_s.append(tick.observation_age_s)
        for delivery in tick.deliveries:
            self.lossy |= delivery.chunk.lossy
            if delivery.id != self._newest_id:
                self._newest_id = delivery.id
                self._rounds_counted = 0
                for samples in (self.chunk_s, self.chunk_passes, self.chunk_rows):
                    samples.append(0)
            self.chunk_s[-1] = delivery.inference_s
            self.chunk_passes[-1] = delivery.chunk.passes
            self.chunk_rows[-1] = len(delivery.chunk.actions)
            for verified in delivery.chunk.rounds[self._rounds_counted :]:
                self.drafted += verified.drafted
                self.accepted += verified.accepted
                self._rounds_counted += 1
                if delivery.chunk.verdict:
                    self.audits += 1
                    self.refusals += not verified.accepted
        if len(self.lateness_s) > MAX_SAMPLES:
            for samples in (value for value in vars(self).values() if isinstance(value, array)):
                del samples[: len(samples) // 2]


def new_run_folder(out: Path) -> Path:
    """Create a new folder for a run, named for the present time."""
    runs = make_folder(out.expanduser() / RUNS_FOLDER)
    name = time.strftime("%Y-%m-%d_%H-%M-%S")
    for count in itertools.count(1):
        try:
            (folder := runs / (name if count == 1 else f"{name}_{count:03}")).mkdir()
            break
        except FileExistsError:
            continue
    return folder


@contextmanager
def run_folder(out: Path) -> Iterator[Path]:
    """Yield a new folder for a run, and remove it again if the run never began."""
    folder = new_run_folder(out)
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()
            folder.parent.rmdir()


def latest_run_folder(out: Path) -> Path | None:
    paths = (out / RUNS_FOLDER).glob(f"*/{TRACE_FILE}")
    latest = max(paths, key=lambda path: (path.stat().st_mtime, path), default=None)
    return latest.parent if latest else None


class Trace:
    """Writes or extends a trace file from a thread, so that no tick waits for the disk."""

    def __init__(self, folder: Path, settings: Fields) -> None:
        self.path = folder / TRACE_FILE
        self.labels: Fields = {}  # for each line of the episodes that begin from now on
        # A simulator's way to give its joints at less cost than a reading.
        self.measure: Callable[[], Mapping[str, float]] | None = None
        self._settings = settings
        self._episodes = itertools.count()
        self._file = _TraceFile(self.path)
        self._jobs = JobThread()
        weakref.finalize(self, _finish, self._jobs, self._file)

    @property
    def needs_readings(self) -> bool:
        return self.measure is None

    def begin_episode(self, binding: Binding, safety: Safety, identity: Fields) -> None:
        state_keys = list(self.measure()) if self.measure else binding.state_keys
        header = {
            "format": TRACE_FORMAT,
            "format_version": TRACE_VERSION,
            "joints": list(map(joint_name, binding.action_keys)),
            "settings": self._settings,
            "state_joints": list(map(joint_name, state_keys)),
            "differences": [joint_name(joint.key) for joint in binding.joints if joint.is_delta],
            "fps": binding.fps,
            "weights": identity,
            "safety": vars(safety),
        }
        self._jobs.put(self._file.begin, header, {"episode": next(self._episodes)} | self.labels)

    def add(self, tick: Tick) -> None:
        if self.measure:
            tick = replace(tick, state=np.array(list(self.measure().values())))
        self._jobs.put(self._file.add, tick)

    def add_fault(self, fault: str) -> None:
        self._jobs.put(self._file.add_fault, fault)

    def require_working(self) -> None:
        """Raise a WriteError if the disk has stalled or been full for too long."""
        if error := self._jobs.error:
            raise WriteError(f"Cannot write the trace {self.path}: {error!r}.") from error
        if self._jobs.backlog > _MAX_WAITING:
            raise WriteError(f"Cannot write the trace {self.path}: the disk has stalled.")
        if time.monotonic() - self._file.failing_since_s > _TIMEOUT_S:
            raise WriteError(f"Cannot write the trace {self.path}: {self._file.failure}.")

    def flush(self) -> None:
        """Wait for all that was added to be on the disk."""
        self._jobs.put(self._file.close)
        is_done = self._jobs.wait(_FLUSH_TIMEOUT_S)
        if cause := (self._file.failure or self._jobs.error) if is_done else "the disk has stalled":
            raise WriteError(f"The trace {self.path} lacks its end: {cause}.")


class _TraceFile:
    def __init__(self, path: Path) -> None:
        self.failure = ""  # why some lines are not yet written
        self.failing_since_s = math.inf
        self._path = path
        self._file: IO[bytes] | None = None
        self._unwritten = bytearray()
        self._first: Fields | None = None  # line, which dates the header
        self._synced_s = time.monotonic()
        self.begin({}, {})

    def begin(self, header: Fields, labels: Fields) -> None:
        self._header = header
        self._labels = labels
        self._ticks = 0
        self._last_written: Fields = {}

    def add(self, tick: Tick) -> None:
        line = self._labels | {"tick": self._ticks} | _describe_tick(tick)
        self._ticks += 1
        if self._last_written.get("task") != tick.task:
            line["task"] = tick.task
        if tick.limits and self._last_written.get("limits") is not tick.limits:
            line["limits"] = _describe_limits(tick.limits)
        self._last_written = {"task": tick.task, "limits": tick.limits}
        self._add_line(line)

    def add_fault(self, fault: str) -> None:
        if self._ticks:
            self._add_line(self._labels | {"fault": fault})

    def close(self) -> None:
        if self._file or self._unwritten:
            self._write(syncs=True)
        if self._file and not self.failure:
            self._file.close()
            self._file = None

    def _add_line(self, line: Fields) -> None:
        self._first = self._first or line
        self._unwritten += json.dumps(line).encode() + b"\n"
        self._write(syncs=time.monotonic() - self._synced_s >= _SYNC_S)

    def _write(self, syncs: bool) -> None:
        """Write the pending bytes. Those that do not fit are kept for the next try."""
        try:
            file = self._file = self._file or self._open()
            while self._unwritten:
                del self._unwritten[: file.write(self._unwritten)]
            if syncs:
                os.fsync(file.fileno())
                self._synced_s = time.monotonic()
        except OSError as error:
            self.failure = error.strerror or repr(error)
            self.failing_since_s = min(self.failing_since_s, time.monotonic())
        else:
            self.failure = ""
            self.failing_since_s = math.inf

    def _open(self) -> IO[bytes]:
        file = self._path.open("ab+", buffering=0)
        if file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a kill cut the last line short
                self._unwritten[:0] = b"\n"
            return file
        assert self._first
        # A simulated run has no date, so that it repeats to the byte.
        started_s = self._first.get("wall_time_s")
        started = datetime.fromtimestamp(started_s).astimezone() if isinstance(started_s, float) else None
        date = started and started.isoformat(timespec="seconds")
        header = self._header | {"date": date, "limits": self._first.get("limits")}
        self._unwritten[:0] = json.dumps(_to_json(header)).encode() + b"\n"
        return file


def _finish(jobs: JobThread, file: _TraceFile) -> None:
    is_behind = jobs.backlog > 0  # as when a program ends without `close`
    jobs.put(file.close)
    if is_behind:
        jobs.wait(_FLUSH_TIMEOUT_S)
    jobs.close()


def _describe_tick(tick: Tick) -> Fields:
    arrays = {name: getattr(tick, name) for name in ("state", "proposed", "sent", "action")}
    return {
        **{
            name: getattr(tick, name)
            for name in ("time_s", "wall_time_s", "lateness_s", "overrun", "starved", "hold")
        },
        **{name: None if values is None else values.tolist() for name, values in arrays.items()},
        "limited": {joint_name(key): cause for key, cause in tick.limited_by.items()},
        "request": tick.request_id,
        "row": tick.row,
        **({"drafted": True} if tick.drafted else {}),
        **({"intervention": True} if tick.intervention else {}),
        **({"seam": _to_json(tick.seam._asdict())} if tick.seam else {}),
        "observation_age_s": tick.observation_age_s,
        "lead": tick.lead,
        "deliveries": [
            {"request": delivery.id, "inference_s": delivery.inference_s, "rows": len(delivery.chunk.actions)}
            | ({"verdict": verdict} if (verdict := delivery.chunk.verdict) else {})
            for delivery in tick.deliveries
        ],
        "chunks": [
            {
                "request": delivery.id,
                "inference_s": delivery.inference_s,
                "rounds": list(map(asdict, delivery.chunk.rounds)),
            }
            for delivery in tick.deliveries
            if delivery.chunk.complete
        ],
    }


def _describe_limits(joints: Iterable[Joint]) -> Fields:
    names = ("low", "high", "max_step")
    return {
        joint_name(joint.key): {name: _to_json(getattr(joint, name)) for name in names} for joint in joints
    }


def _to_json(value: object) -> object:
    """Convert a value to strict JSON, with null for an infinite number."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(map(_to_json, value))
    return value if isinstance(value, str | int | None) else str(value)
