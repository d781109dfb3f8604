"""A run's folder, and the file in it to which each episode is added as it finishes."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from vlachunk.errors import InputError
from vlachunk.evaluation.identity import Identity, grown
from vlachunk.evaluation.trial import Record
from vlachunk.files import LEFTOVER, atomic_file, make_folder, remove_own, writing

JOURNAL, RESULTS, REPORT, FIGURE, VIDEOS = (
    "episodes.jsonl",
    "results.json",
    "report.html",
    "success.svg",
    "videos",
)
CHART_FILES = {"success": FIGURE} | {
    name: f"chart_{name}.svg" for name in ("compute", "time", "age", "roughness", "acceptance")
}
TABLE_FILES = {
    name: f"table_{name}.csv" for name in ("conditions", "tasks", "comparisons", "slowest_pass", "episodes")
}
_OUTPUTS = (RESULTS, REPORT, *CHART_FILES.values(), *TABLE_FILES.values())
_LOCK = ".lock"
_HEADER = {"format": "vlachunk.eval.episodes", "format_version": 1}
REMEDY = "Choose another --out, or give --overwrite to replace it."

type Key = tuple[int, str, int]
"""An episode's condition, environment and seed."""


class Journal:
    """Holds only where each episode's line is. A later line for an episode replaces an earlier one."""

    def __init__(self, file: IO[bytes], places: Sequence[int]) -> None:
        """`places` has, for each of the plan's conditions, its index in the file, which may hold more."""
        self._file, self.places = file, places
        self._indices = {place: index for index, place in enumerate(places)}
        self._offsets: dict[Key, int] = {}
        self.finished: set[Key] = set()  # without a crash
        while (line := file.readline()).endswith(b"\n"):
            offset = file.tell() - len(line)
            try:
                if (record := json.loads(line))["condition"] in self._indices:
                    self._index(record | {"condition": self._indices[record["condition"]]}, offset)
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f"{file.name} is damaged at byte {offset}. Delete that line to resume."
                ) from error
        file.truncate(file.tell() - len(line))  # a kill may have cut the last line short

    def add(self, record: Record) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        stored = record | {"condition": self.places[record["condition"]]}
        with writing(Path(self._file.name)):
            self._file.write(json.dumps(stored, separators=(",", ":")).encode() + b"\n")
            self._file.flush()
            os.fsync(self._file.fileno())
        self._index(record, offset)

    def read(self, key: Key) -> Record | None:
        if key not in self._offsets:
            return None
        self._file.seek(self._offsets[key])
        return json.loads(self._file.readline()) | {"condition": key[0]}

    def _index(self, record: Record, offset: int) -> None:
        key = record["condition"], record["env"], record["seed"]
        self._offsets[key] = offset
        if record["error"] is None:
            self.finished.add(key)


def video_name(place: int, env: str, seed: int) -> str:
    return f"{VIDEOS}/{place}-{''.join(each if each.isalnum() else '_' for each in env[-80:])}-{seed}.webm"


def require_resumable(out: Path, identity: Identity, overwrite: bool) -> Identity:
    """Refuse a folder that holds anything that this run may not add to. Returns what it will hold."""
    make_folder(out.parent)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Choose another --out.")
    if not out.exists():
        return identity
    if not (out / JOURNAL).exists():
        if not overwrite and any(
            path.name != _LOCK and not re.fullmatch(LEFTOVER, path.name) for path in out.iterdir()
        ):
            raise InputError(f"{out} is not empty, and holds no evaluation to resume. {REMEDY}")
        _require_nothing_in_the_way(out)
    if overwrite or not (out / JOURNAL).exists():
        return identity
    try:
        with (out / JOURNAL).open("rb") as file:
            header = json.loads(file.readline())
        if all(header[key] == value for key, value in _HEADER.items()):
            return grown(header["run"], identity)
    except InputError as error:
        raise InputError(f"{out} holds another run: {error} {REMEDY}") from error
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"{out / JOURNAL} is damaged, or from a newer release. {REMEDY}")


@contextmanager
def open_journal(out: Path, identity: Identity, overwrite: bool) -> Iterator[Journal]:
    lock, path = FileLock(make_folder(out) / _LOCK, timeout=0), out / JOURNAL
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another run is writing {out}. Wait for it, or choose another --out.") from error
    try:
        whole = require_resumable(out, identity, overwrite)
        for folder in (out, out / VIDEOS):
            remove_own(folder, LEFTOVER)
        if overwrite:
            _clear(out)
        _write_header(
            path, json.dumps(_HEADER | {"run": whole}).encode() + b"\n", keeps_episodes=not overwrite
        )
        with path.open("rb+") as file:
            file.readline()
            yield Journal(file, [whole["conditions"].index(each) for each in identity["conditions"]])
    finally:
        lock.release()


def _write_header(path: Path, header: bytes, keeps_episodes: bool) -> None:
    with atomic_file(path) as staging, staging.open("wb") as file:
        file.write(header)
        if keeps_episodes and path.exists():
            with path.open("rb") as earlier:
                earlier.readline()
                shutil.copyfileobj(earlier, file)


def _require_nothing_in_the_way(out: Path) -> None:
    """In a folder with no journal, files with our names are the user's, unless results.json is ours."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if json.loads((out / RESULTS).read_bytes())["format"] == "vlachunk.eval":
            return
    if taken := [name for name in _OUTPUTS if (out / name).exists()]:
        raise InputError(f"{out / taken[0]} is not an evaluation's, and would be replaced. Move it away.")


def _clear(out: Path) -> None:
    """Only what an evaluation writes."""
    names = list(_OUTPUTS)
    if (out / JOURNAL).exists():
        with (out / JOURNAL).open("rb") as lines:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError):
                    record = json.loads(line)
                    names.append(video_name(int(record["condition"]), record["env"], int(record["seed"])))
    for name in names:
        (out / name).unlink(missing_ok=True)
