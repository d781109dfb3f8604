"""A run's folder, and the file in it to which each episode is added as it finishes."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from vlachunk.errors import InputError
from vlachunk.evaluation.trial import Record
from vlachunk.files import atomic_file, make_folder

JOURNAL, RESULTS, REPORT, FIGURE, VIDEOS = (
    "episodes.jsonl",
    "results.json",
    "report.html",
    "success.svg",
    "videos",
)
_LOCK = ".lock"
_HEADER = {"format": "vlachunk.eval.episodes", "format_version": 1}
REMEDY = "Choose another --out, or give --overwrite to replace it."

type Key = tuple[int, str, int]
"""An episode's condition, environment and seed."""


class Journal:
    """Holds only where each episode's line is. A later line for an episode replaces an earlier one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: dict[Key, int] = {}
        self.finished: set[Key] = set()  # without a crash
        while (line := file.readline()).endswith(b"\n"):
            offset = file.tell() - len(line)
            try:
                self._index(json.loads(line), offset)
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f"{file.name} is damaged at byte {offset}. Delete that line to resume."
                ) from error
        file.truncate(file.tell() - len(line))  # a kill may have cut the last line short

    def add(self, record: Record) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(json.dumps(record, separators=(",", ":")).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())
        self._index(record, offset)

    def read(self, key: Key) -> Record | None:
        if key not in self._offsets:
            return None
        self._file.seek(self._offsets[key])
        return json.loads(self._file.readline())

    def _index(self, record: Record, offset: int) -> None:
        key = record["condition"], record["env"], record["seed"]
        self._offsets[key] = offset
        if record["error"] is None:
            self.finished.add(key)


def require_resumable(out: Path, identity: dict[str, Any], overwrite: bool) -> None:
    """Refuse a folder that holds anything but this run. Only the keys of `identity` are compared."""
    make_folder(out.parent)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Choose another --out.")
    if overwrite or not out.exists():
        return
    if not (out / JOURNAL).exists():
        if any(path.name != _LOCK and not path.name.startswith(".partial-") for path in out.iterdir()):
            raise InputError(f"{out} is not empty, and holds no evaluation to resume. {REMEDY}")
        return
    try:
        with (out / JOURNAL).open("rb") as file:
            header = json.loads(file.readline())
        stored = dict(header["run"]) if all(header[key] == value for key, value in _HEADER.items()) else None
    except (ValueError, KeyError, TypeError):
        stored = None
    if stored is None:
        raise InputError(f"{out / JOURNAL} is damaged, or from a newer release. {REMEDY}")
    for key, value in json.loads(json.dumps(identity)).items():
        if stored.get(key) != value:
            was, now = (json.dumps(each)[:200] for each in (stored.get(key), value))
            raise InputError(f"{out} holds another run: its {key} is {was}, not {now}. {REMEDY}")


@contextmanager
def open_journal(out: Path, identity: dict[str, Any], overwrite: bool) -> Iterator[Journal]:
    lock = FileLock(make_folder(out) / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another run is writing {out}. Wait for it, or choose another --out.") from error
    try:
        require_resumable(out, identity, overwrite)
        if overwrite or not (out / JOURNAL).exists():
            _clear(out)
            with atomic_file(out / JOURNAL) as staging:
                staging.write_text(json.dumps(_HEADER | {"run": identity}) + "\n")
        with (out / JOURNAL).open("rb+") as file:
            file.readline()
            yield Journal(file)
    finally:
        lock.release()


def _clear(out: Path) -> None:
    """Only what an evaluation writes."""
    if (out / JOURNAL).exists():
        for video in (out / VIDEOS).glob("*.webm"):
            video.unlink()
    for name in (RESULTS, REPORT, FIGURE):
        (out / name).unlink(missing_ok=True)
