"""From a recording's spools to a LeRobotDataset.

Each step is atomic, so a killed one is done again. Nothing is deleted until a copy of it has been read back,
and whatever cannot be read is set aside.
"""

import itertools
import json
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.aggregate import aggregate_datasets

from vlachunk.errors import InputError, VlachunkError
from vlachunk.files import LEFTOVER, atomic_folder, make_folder, remove_folder, remove_own, write_json
from vlachunk.robots import spool
from vlachunk.robots.copies import INFO, adds_frames, count, files_in, find_damage, holds, is_rewritten
from vlachunk.types import REAL_TIMES

_LOCK = "lock"
_MERGED = "merged"  # the new dataset, until it takes the old one's place
_ADDED = "added"  # the episodes that are in it
_REPLACED = "replaced"
_VIDEO = re.compile(r"videos/.+/file-\d+\.mp4")
_APART = "Nothing was changed there, and `vlachunk recover --out DIR` writes the new episodes apart."


class NoRecordingError(InputError):
    pass


class _NoEpisodeError(Exception):
    pass


@contextmanager
def locked(work: Path, waits: bool) -> Iterator[dict[str, Any]]:
    """Yields the arguments of `LeRobotDataset.create`. If the block succeeds, the recording is finished."""
    lock = FileLock(work / _LOCK)
    try:
        _acquire(lock, work, waits)
    except FileNotFoundError as error:  # also if the process that we waited for has removed it
        raise NoRecordingError(f"There is no unfinished recording in {work}.") from error
    try:
        yield _read_settings(work)
        (work / spool.SETTINGS_FILE).unlink(missing_ok=True)
    finally:
        lock.release()
        if not spool.is_unfinished(work):
            remove_own(work, f"{_LOCK}|{LEFTOVER}")


def write_dataset(work: Path, folder: Path, settings: dict[str, Any], is_live: Callable[[], bool]) -> int:
    """Add the episodes in `work` to the dataset, and count its frames. More come while it `is_live()`."""
    merged = work / _MERGED
    replaced = work / _REPLACED
    if merged.exists() and (damage := find_damage(merged, decodes=False)):
        _set_aside(work, merged, damage)
    if not merged.exists():
        if replaced.exists() and not folder.exists():
            shutil.move(replaced, folder)
        _write_episodes(work, settings, is_live)
        if parts := [part for part in _parts(work) if _is_whole(work, part)]:
            _merge(folder, parts, merged, settings["repo_id"])
    if merged.exists():
        for part in _parts(work):
            part.rename(make_folder(work / _ADDED) / part.name)
        if folder.exists():
            _retire(work, replaced, folder)
            folder.rename(replaced)
        shutil.move(merged, folder)
    for source in (*(work / _ADDED).glob("*"), replaced):
        _retire(work, source, folder)
    remove_own(work / _ADDED, "")
    for path in list(work.iterdir()):
        if re.fullmatch(LEFTOVER, path.name) and adds_frames(path, folder):
            _set_aside(work, path, "it has frames that the dataset lacks")
    for path in spool.spools_in(work):
        if path.stat().st_size:
            _set_aside(work, path, "it may not be in the dataset")
        else:
            path.unlink()
    try:
        return count(folder, "frames") if (folder / INFO).exists() else 0
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder / INFO} is damaged: {error!r}") from error


def _acquire(lock: FileLock, work: Path, waits: bool) -> None:
    work.stat()  # or the lock would make the folder
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        if not waits:
            raise InputError(f"Another process is still writing {work}. Wait for it to end.") from error
        print(f"Waiting for another process to finish {work}.", file=sys.stderr, flush=True)
        lock.acquire()


def _read_settings(work: Path) -> dict[str, Any]:
    path = work / spool.SETTINGS_FILE
    if not spool.is_unfinished(work):
        raise NoRecordingError(f"There is no unfinished recording in {work}.")
    try:
        stored = json.loads(path.read_bytes())
        if any(stored[key] != value for key, value in spool.FORMAT.items()):
            raise ValueError
        settings = stored["dataset"]
        features = {
            key: {"dtype": each["dtype"], "shape": tuple(each["shape"]), "names": each["names"]}
            for key, each in settings["features"].items()
        }
        return {key: settings[key] for key in ("repo_id", "fps", "robot_type", "use_videos")} | {
            "features": features
        }
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is missing, damaged, or from a newer release. Nothing was changed."
        ) from error


def _parts(work: Path) -> list[Path]:
    """The episodes that are datasets of their own, since LeRobot's files are whole only once closed."""
    return sorted(path for path in work.iterdir() if path.name.isdecimal() and path.is_dir())


def _write_episodes(work: Path, settings: dict[str, Any], is_live: Callable[[], bool]) -> None:
    done: set[Path] = set()
    while path := spool.await_spool(work, done, is_live):
        done.add(path)
        part = path.with_suffix("")
        if part.exists():  # a kill came between writing the one and emptying the other
            if path.stat().st_size:
                _set_aside(work, path, "its episode had been written already")
            continue
        reader = spool.SpoolReader(path, settings["features"], is_live)
        _write_episode(reader, part, settings)
        if reader.unread_bytes:
            _set_aside(work, path, f"{reader.unread_bytes} of its bytes are no whole frame")
        else:
            path.write_bytes(b"")


def _write_episode(reader: spool.SpoolReader, part: Path, settings: dict[str, Any]) -> None:
    notes: dict[str, list[object]] = {spool.WALL_TIME: [], spool.DRAFTED: []}
    with suppress(_NoEpisodeError), atomic_folder(part) as staging:
        dataset = LeRobotDataset.create(
            root=staging, streaming_encoding=True, encoder_drop_on_full=False, **settings
        )
        try:
            for frame in reader.frames():
                for key, values in notes.items():
                    values.append(frame.pop(key))
                dataset.add_frame(frame)
            if reader.verdict == spool.DISCARD or not notes[spool.WALL_TIME]:
                dataset.clear_episode_buffer()
                raise _NoEpisodeError
            dataset.save_episode()
        finally:
            dataset.finalize()
        write_json(staging / REAL_TIMES.format(0), {"format_version": 1, **notes})
        if damage := find_damage(staging, decodes=True):
            raise VlachunkError(
                f"The episode in {reader.path} did not read back: {damage}. Its frames are kept."
            )


def _is_whole(work: Path, part: Path) -> bool:
    """If not, it is set aside."""
    if damage := find_damage(part, decodes=False):
        _set_aside(work, part, damage)
    return not damage


def _merge(folder: Path, parts: list[Path], merged: Path, repo_id: str) -> None:
    earlier = [folder] if any(files_in(folder)) else []
    if earlier and (damage := find_damage(folder, decodes=False)):
        raise InputError(f"{folder} is not a dataset that can be read whole: {damage}. {_APART}")
    roots = earlier + parts
    if len(roots) == 1:
        roots[0].rename(merged)
        return
    with atomic_folder(merged) as staging:
        try:
            aggregate_datasets(
                [repo_id] * len(roots),
                repo_id,
                roots,
                staging,
                concatenate_videos=False,
                concatenate_data=False,
            )
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"The new episodes do not fit {folder}: {error} {_APART}") from error
        for episode, part in enumerate(parts, sum(count(each, "episodes") for each in earlier)):
            with suppress(FileNotFoundError):
                target = staging / REAL_TIMES.format(episode)
                shutil.copyfile(part / REAL_TIMES.format(0), make_folder(target.parent) / target.name)
        _carry_over(folder, staging)
        is_short = count(staging, "frames") != sum(count(each, "frames") for each in roots)
        if damage := find_damage(staging, decodes=False) or "it lacks frames" * is_short:
            raise VlachunkError(f"The new copy of {folder} did not read back: {damage}. {_APART}")


def _carry_over(folder: Path, staging: Path) -> None:
    """All that LeRobot did not write again, such as the user's own notes."""
    for name in files_in(folder):
        if not (is_rewritten(name) or _VIDEO.fullmatch(name.as_posix()) or (staging / name).exists()):
            make_folder((staging / name).parent)
            shutil.copy2(folder / name, staging / name, follow_symlinks=False)


def _retire(work: Path, source: Path, copy: Path) -> None:
    if not source.exists():
        return
    if holds(copy, source) and not find_damage(copy, decodes=False):
        remove_folder(source, through=work)
    else:
        _set_aside(work, source, f"{copy} does not hold all of it")


def _set_aside(work: Path, path: Path, why: str) -> None:
    kept = make_folder(work.with_suffix(".unread"))
    shown = path.name.lstrip(".")
    names = (kept / (shown if number == 1 else f"{number}-{shown}") for number in itertools.count(1))
    target = path.rename(next(name for name in names if not name.exists()))
    print(f"{target} is kept, as {why}.", file=sys.stderr)
