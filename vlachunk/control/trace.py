"""A run's trace: a line of JSON for each tick, written as it goes. docs/formats.md describes it."""

import itertools
import json
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Thread, current_thread
from typing import IO, Any

import numpy as np

from vlachunk.control.background import start_thread
from vlachunk.control.binding import Binding, Joint
from vlachunk.control.report import Tick
from vlachunk.control.safety import Safety
from vlachunk.errors import WriteError
from vlachunk.files import make_folder
from vlachunk.spec import joint_name

FORMAT, FORMAT_VERSION = "vlachunk.trace", 1
TRACE_FILE, RUNS_FOLDER = "trace.jsonl", "runs"
_SYNC_S = 1.0
_FLUSH_TIMEOUT_S = 60.0
_PATIENCE_S = 5.0  # with a disk that refuses
_MOST_WAITING = 100_000  # ticks, should the disk stall


def new_run_folder(out: Path) -> Path:
    """Named for the present time, and never an earlier run's."""
    runs, name = make_folder(out.expanduser() / RUNS_FOLDER), time.strftime("%Y-%m-%d_%H-%M-%S")
    for count in itertools.count(1):
        try:
            (folder := runs / (name if count == 1 else f"{name}_{count:03}")).mkdir()
            break
        except FileExistsError:
            continue
    return folder


@contextmanager
def run_folder(out: Path) -> Iterator[Path]:
    """A new one, which goes again if the run never began."""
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
    """A thread does the work, so that no tick waits for the disk. A trace that is there is added to."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], first_episode: int = 0) -> None:
        self.path = folder / TRACE_FILE
        self.labels: dict[str, Any] = {}  # for each line of the episodes that begin from now on
        # A simulator's way to give its joints at less cost than a reading.
        self.measure: Callable[[], Mapping[str, float]] | None = None
        self._settings = settings
        self._episodes = itertools.count(first_episode)
        self._file = _TraceFile(self.path)
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        writer = start_thread(self._file.write_trace, self._jobs)
        weakref.finalize(self, _finish, self._jobs, writer)

    @property
    def needs_readings(self) -> bool:
        return self.measure is None

    def begin_episode(self, binding: Binding, safety: Safety, identity: Mapping[str, Any]) -> None:
        state_keys = list(self.measure()) if self.measure else binding.state_keys
        header = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "joints": list(map(joint_name, binding.action_keys)),
            "settings": self._settings,
            "state_joints": list(map(joint_name, state_keys)),
            "differences": [joint_name(joint.key) for joint in binding.joints if joint.is_move],
            "fps": binding.fps,
            "weights": identity,
            "safety": vars(safety),
        }
        self._jobs.put(partial(self._file.begin, header, {"episode": next(self._episodes)} | self.labels))

    def add(self, tick: Tick) -> None:
        if self.measure:
            tick = replace(tick, state=np.array(list(self.measure().values())))
        self._jobs.put(partial(self._file.add, tick))

    def add_fault(self, fault: str) -> None:
        self._jobs.put(partial(self._file.add_fault, fault))

    def require_working(self) -> None:
        """Lines wait in memory while the disk stalls or is full, but not for ever."""
        if self._jobs.qsize() > _MOST_WAITING:
            raise WriteError(f"Cannot write the trace {self.path}: the disk has stalled.")
        if time.monotonic() - self._file.failing_since_s > _PATIENCE_S:
            raise WriteError(f"Cannot write the trace {self.path}: {self._file.failure}.")

    def flush(self) -> None:
        """Wait for all that was added to be on the disk."""
        self._jobs.put(self._file.close)
        self._jobs.put((done := Event()).set)
        cause = self._file.failure if done.wait(_FLUSH_TIMEOUT_S) else "the disk has stalled"
        if cause:
            raise WriteError(f"The trace {self.path} lacks its end: {cause}.")


def _finish(jobs: SimpleQueue[Callable[[], object] | None], writer: Thread) -> None:
    jobs.put(None)
    if jobs.qsize() > 1 and writer is not current_thread():  # as when a program ends without `close`
        writer.join(_FLUSH_TIMEOUT_S)


class _TraceFile:
    def __init__(self, path: Path) -> None:
        self.failure = ""  # why some lines are not yet written
        self.failing_since_s = math.inf
        self._path = path
        self._file: IO[bytes] | None = None
        self._unwritten = bytearray()
        self._first: dict[str, Any] | None = None  # line, which dates the header
        self._synced_s = time.monotonic()
        self.begin({}, {})

    def write_trace(self, jobs: SimpleQueue[Callable[[], object] | None]) -> None:
        while (job := jobs.get()) is not None:
            job()
        self.close()

    def begin(self, header: dict[str, Any], labels: dict[str, Any]) -> None:
        self._header = header
        self._labels = labels
        self._ticks = 0
        self._said: dict[str, Any] = {}

    def add(self, tick: Tick) -> None:
        line = self._labels | {"tick": self._ticks} | _describe_tick(tick)
        self._ticks += 1
        if self._said.get("task") != tick.task:
            line["task"] = tick.task
        if tick.limits and self._said.get("limits") is not tick.limits:
            line["limits"] = _describe_limits(tick.limits)
        self._said = {"task": tick.task, "limits": tick.limits}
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

    def _add_line(self, line: dict[str, Any]) -> None:
        self._first = self._first or line
        self._unwritten += json.dumps(line).encode() + b"\n"
        self._write(syncs=time.monotonic() - self._synced_s >= _SYNC_S)

    def _write(self, syncs: bool) -> None:
        """What does not fit is kept, to the byte, for the next try."""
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
        date = started_s and datetime.fromtimestamp(started_s).astimezone().isoformat(timespec="seconds")
        header = self._header | {"date": date, "limits": self._first.get("limits")}
        self._unwritten[:0] = json.dumps(_plain(header)).encode() + b"\n"
        return file


def _describe_tick(tick: Tick) -> dict[str, Any]:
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
        **({"seam": _plain(tick.seam._asdict())} if tick.seam else {}),
        "observation_age_s": tick.observation_age_s,
        "lead": tick.lead,
        "deliveries": [
            {"request": each.id, "inference_s": each.inference_s, "rows": len(each.chunk.actions)}
            | ({"verdict": verdict} if (verdict := each.chunk.verdict) else {})
            for each in tick.deliveries
        ],
        "chunks": [
            {
                "request": each.id,
                "inference_s": each.inference_s,
                "rounds": list(map(asdict, each.chunk.rounds)),
            }
            for each in tick.deliveries
            if each.chunk.complete
        ],
    }


def _describe_limits(joints: Iterable[Joint]) -> dict[str, Any]:
    names = ("low", "high", "max_step")
    return {joint_name(each.key): {name: _plain(getattr(each, name)) for name in names} for each in joints}


def _plain(value: Any) -> Any:
    """As strict JSON has it, with null for no limit."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(map(_plain, value))
    return value if isinstance(value, str | int | None) else str(value)
