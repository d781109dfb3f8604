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
from threading import Event
from typing import IO, Any

import numpy as np

from vlachunk.control.background import start_thread
from vlachunk.control.limits import Limits
from vlachunk.control.notices import notify
from vlachunk.control.report import Tick
from vlachunk.control.ticks import Setup
from vlachunk.files import make_folder
from vlachunk.spec import joint_name

FORMAT, FORMAT_VERSION = "vlachunk.trace", 1
TRACE_FILE, RUNS_FOLDER = "trace.jsonl", "runs"
_SYNC_S = 1.0
_FLUSH_TIMEOUT_S = 5.0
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
        self._settings, self._episodes = settings, itertools.count(first_episode)
        self._file = _TraceFile(self.path)
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        start_thread(self._file.write_trace, self._jobs)
        weakref.finalize(self, self._jobs.put, None)

    @property
    def needs_readings(self) -> bool:
        return self.measure is None

    def begin_episode(self, setup: Setup, identity: Mapping[str, Any]) -> None:
        state_keys = list(self.measure()) if self.measure else setup.binding.state_keys
        header = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "joints": list(map(joint_name, setup.binding.action_keys)),
            "settings": self._settings,
            "state_joints": list(map(joint_name, state_keys)),
            "differences": list(
                map(joint_name, itertools.compress(setup.binding.action_keys, setup.is_difference))
            ),
            "fps": setup.fps,
            "weights": identity,
            "safety": vars(setup.safety),
        }
        self._jobs.put(partial(self._file.begin, header, {"episode": next(self._episodes)} | self.labels))

    def add(self, tick: Tick) -> None:
        if self.measure:
            tick = replace(tick, state=np.array(list(self.measure().values())))
        if self._jobs.qsize() < _MOST_WAITING:
            self._jobs.put(partial(self._file.add, tick))

    def add_fault(self, fault: str) -> None:
        self._jobs.put(partial(self._file.add_fault, fault))

    def flush(self) -> None:
        """Wait a little for all that was added to be on the disk."""
        self._jobs.put(self._file.close)
        self._jobs.put((done := Event()).set)
        done.wait(_FLUSH_TIMEOUT_S)


class _TraceFile:
    def __init__(self, path: Path) -> None:
        self._path, self._synced_s, self._has_failed = path, time.monotonic(), False
        self._file: IO[bytes] | None = None
        self.begin({}, {})

    def write_trace(self, jobs: SimpleQueue[Callable[[], object] | None]) -> None:
        while (job := jobs.get()) is not None:
            try:
                job()
            except OSError as error:
                if not self._has_failed:
                    notify(f"Cannot write {self._path}: {error.strerror}. The run goes on without its trace.")
                self._has_failed, self._file = True, None
        self.close()

    def begin(self, header: dict[str, Any], labels: dict[str, Any]) -> None:
        self._header, self._labels, self._ticks = header, labels, 0
        self._said: dict[str, Any] = {}

    def add(self, tick: Tick) -> None:
        line = self._labels | {"tick": self._ticks} | _describe_tick(tick)
        self._ticks += 1
        if self._said.get("task") != tick.task:
            line["task"] = tick.task
        if tick.limits and self._said.get("limits") is not tick.limits:
            line["limits"] = _describe_limits(tick.limits, self._header["joints"])
        self._said = {"task": tick.task, "limits": tick.limits}
        self._write(line)

    def add_fault(self, fault: str) -> None:
        if self._ticks:
            self._write(self._labels | {"fault": fault})

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with file:
                os.fsync(file.fileno())

    def _write(self, line: dict[str, Any]) -> None:
        if self._has_failed:
            return
        file = self._file = self._file or self._open(line)
        file.write(json.dumps(line).encode() + b"\n")
        file.flush()
        if time.monotonic() - self._synced_s >= _SYNC_S:
            os.fsync(file.fileno())
            self._synced_s = time.monotonic()

    def _open(self, first: dict[str, Any]) -> IO[bytes]:
        file = self._path.open("ab+")
        if file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a kill cut the last line short
                file.write(b"\n")
            return file
        # A simulated run has no date, so that it repeats to the byte.
        started_s = first.get("wall_time_s")
        date = started_s and datetime.fromtimestamp(started_s).astimezone().isoformat(timespec="seconds")
        header = self._header | {"date": date, "limits": first.get("limits")}
        file.write(json.dumps(_plain(header)).encode() + b"\n")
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
        "observation_age_s": tick.observation_age_s,
        "lead": tick.lead,
        "deliveries": [
            {"request": each.id, "inference_s": each.inference_s, "rows": len(each.chunk.actions)}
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


def _describe_limits(limits: Limits, joints: list[str]) -> dict[str, Any]:
    return {
        joint: {name: _plain(getattr(limits, name)[index]) for name in ("low", "high", "max_step")}
        for index, joint in enumerate(joints)
    }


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
