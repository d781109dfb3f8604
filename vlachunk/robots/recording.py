"""From a recording's spools to a LeRobotDataset.

Each step is atomic, so a killed one is done again. Nothing is deleted until a copy of it has been read back,
and whatever cannot be read is set aside.
"""

import itertools
import json
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock, Timeout
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.aggregate import aggregate_datasets
from pyarrow import ArrowException, parquet

from vlachunk import files
from vlachunk.errors import InputError, VlachunkError
from vlachunk.robots import spool
from vlachunk.types import REAL_TIMES

_LOCK = "lock"
_MERGED = "merged"  # the new dataset, until it takes the old one's place
_ADDED = "added"  # the episodes that are in it
_REPLACED = "replaced"
_VIDEO = re.compile(r"videos/.+/file-\d+\.mp4")
_APART = "Nothing was changed there, and `vlachunk recover --out DIR` writes the new episodes apart."
INFO = "meta/info.json"
_ROWS = re.compile(r"data/[^/]+/file-\d+\.parquet")
# LeRobot works these out again for a copy.
_SUMMARIES = re.compile(r"meta/(episodes/[^/]+/file-\d+\.parquet|tasks\.parquet|info\.json|stats\.json)")
_RENUMBERED = ("index", "episode_index", "task_index")
_ROWS_AT_ONCE = 64
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, ArrowException, av.FFmpegError)


class NoRecordingError(InputError):
    pass


class _NoEpisodeError(Exception):
    pass


@contextmanager
def locked(work: Path, waits: bool) -> Iterator[files.Json]:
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
            files.remove_own(work, f"{_LOCK}|{files.LEFTOVER}")


def write_dataset(work: Path, folder: Path, settings: files.Json, is_live: Callable[[], bool]) -> int:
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
            part.rename(files.make_folder(work / _ADDED) / part.name)
        if folder.exists():
            _retire(work, replaced, folder)
            folder.rename(replaced)
        shutil.move(merged, folder)
    for source in (*(work / _ADDED).glob("*"), replaced):
        _retire(work, source, folder)
    files.remove_own(work / _ADDED, "")
    for path in list(work.iterdir()):
        if re.fullmatch(files.LEFTOVER, path.name) and adds_frames(path, folder):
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


def _read_settings(work: Path) -> files.Json:
    path = work / spool.SETTINGS_FILE
    if not spool.is_unfinished(work):
        raise NoRecordingError(f"There is no unfinished recording in {work}.")
    try:
        stored = json.loads(path.read_bytes())
        versions = *spool.OLDER_VERSIONS, spool.FORMAT["format_version"]
        if stored["format"] != spool.FORMAT["format"] or stored["format_version"] not in versions:
            raise ValueError
        settings = stored["dataset"]
        features = {
            key: {"dtype": each["dtype"], "shape": tuple(each["shape"]), "names": each["names"]}
            for key, each in settings["features"].items()
        }
        kept = {key: settings[key] for key in ("repo_id", "fps", "robot_type", "use_videos")}
        return kept | {"features": features}
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is missing, damaged, or from a newer release. Nothing was changed."
        ) from error


def _parts(work: Path) -> list[Path]:
    """The episodes that are datasets of their own, since LeRobot's files are whole only once closed."""
    return sorted(path for path in work.iterdir() if path.name.isdecimal() and path.is_dir())


def _write_episodes(work: Path, settings: files.Json, is_live: Callable[[], bool]) -> None:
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


def _write_episode(reader: spool.SpoolReader, part: Path, settings: files.Json) -> None:
    notes: dict[str, list[object]] = {key: [] for key in spool.NOTES}
    with suppress(_NoEpisodeError), files.atomic_folder(part) as staging:
        encoding = {"streaming_encoding": True, "encoder_drop_on_full": False}
        dataset = LeRobotDataset.create(root=staging, **encoding, **settings)
        try:
            for frame, following in itertools.pairwise(itertools.chain(reader.frames(), [None])):
                assert frame
                verdict = None if following else reader.verdict
                marks = frame[spool.INTERVENTION], verdict == spool.SUCCESS, verdict is not None
                for key, values in notes.items():
                    values.append(frame.pop(key))
                columns = zip(spool.MARKS, marks, strict=True)
                frame |= {key: np.array([mark]) for key, mark in columns if key in settings["features"]}
                dataset.add_frame(frame)
            if reader.verdict == spool.DISCARD or not notes[spool.WALL_TIME]:
                dataset.clear_episode_buffer()
                raise _NoEpisodeError
            dataset.save_episode()
        finally:
            dataset.finalize()
        _make_statistics_numbers(staging)
        files.write_json(
            staging / REAL_TIMES.format(0), {"format_version": 1, **notes, "verdict": reader.verdict}
        )
        if damage := find_damage(staging, decodes=True):
            raise VlachunkError(
                f"The episode in {reader.path} did not read back: {damage}. Its frames are kept."
            )


def _make_statistics_numbers(dataset: Path) -> None:
    """LeRobot leaves a one-frame episode's as truth values, and then cannot join it to any other."""
    for path in dataset.glob("meta/episodes/*/*.parquet"):
        table = parquet.read_table(path)
        truths = pa.list_(pa.bool_())
        fields = [
            each.with_type(pa.list_(pa.float64())) if each.type == truths else each for each in table.schema
        ]
        parquet.write_table(table.cast(pa.schema(fields)), path)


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
    with files.atomic_folder(merged) as staging:
        try:
            apart = {"concatenate_videos": False, "concatenate_data": False}
            aggregate_datasets([repo_id] * len(roots), repo_id, roots, staging, **apart)
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"The new episodes do not fit {folder}: {error} {_APART}") from error
        for episode, part in enumerate(parts, sum(count(each, "episodes") for each in earlier)):
            with suppress(FileNotFoundError):
                target = staging / REAL_TIMES.format(episode)
                shutil.copyfile(part / REAL_TIMES.format(0), files.make_folder(target.parent) / target.name)
        _carry_over(folder, staging)
        is_short = count(staging, "frames") != sum(count(each, "frames") for each in roots)
        if damage := find_damage(staging, decodes=False) or "it lacks frames" * is_short:
            raise VlachunkError(f"The new copy of {folder} did not read back: {damage}. {_APART}")


def _carry_over(folder: Path, staging: Path) -> None:
    """All that LeRobot did not write again, such as the user's own notes."""
    for name in files_in(folder):
        if not (is_rewritten(name) or _VIDEO.fullmatch(name.as_posix()) or (staging / name).exists()):
            files.make_folder((staging / name).parent)
            shutil.copy2(folder / name, staging / name, follow_symlinks=False)


def _retire(work: Path, source: Path, copy: Path) -> None:
    if not source.exists():
        return
    if holds(copy, source) and not find_damage(copy, decodes=False):
        files.remove_folder(source, through=work)
    else:
        _set_aside(work, source, f"{copy} does not hold all of it")


def _set_aside(work: Path, path: Path, why: str) -> None:
    kept = files.make_folder(work.with_suffix(".unread"))
    shown = path.name.lstrip(".")
    names = (kept / (shown if number == 1 else f"{number}-{shown}") for number in itertools.count(1))
    target = path.rename(next(name for name in names if not name.exists()))
    print(f"{target} is kept, as {why}.", file=sys.stderr)


def count(dataset: Path, what: str) -> int:
    return json.loads((dataset / INFO).read_bytes())[f"total_{what}"]


def find_damage(dataset: Path, decodes: bool) -> str | None:
    """Why it cannot be read whole. Without `decodes`, its videos need only be there."""
    try:
        info = json.loads((dataset / INFO).read_bytes())
        frames = info["total_frames"]
        json.loads((dataset / "meta/stats.json").read_bytes())
        parquet.read_table(dataset / "meta/tasks.parquet").to_pylist()
        tables = map(parquet.read_table, dataset.glob("meta/episodes/*/*.parquet"))
        episodes = [episode for table in tables for episode in table.to_pylist()]
        listed = sum(each["length"] for each in episodes)
        counts = {"its episodes": listed, "its tables": _rows(dataset).total()}
        for key in (key for key, feature in info["features"].items() if feature["dtype"] == "video"):
            columns = f"videos/{key}/chunk_index", f"videos/{key}/file_index"
            places = {(each[columns[0]], each[columns[1]]) for each in episodes}
            paths = [
                dataset / info["video_path"].format(video_key=key, chunk_index=chunk, file_index=file)
                for chunk, file in places
            ]
            if missing := [path for path in paths if not path.is_file()]:
                return f"{missing[0]} is missing"
            if decodes:
                counts[f"the videos of {key}"] = sum(map(_decoded_frames, paths))
    except _UNREADABLE as error:
        return f"{type(error).__name__}: {error}"
    wrong = (f"{what} have {found} of {frames} frames" for what, found in counts.items() if found != frames)
    return next(wrong, None)


def holds(copy: Path, source: Path) -> bool:
    """Whether each of the source's frames, and each of its other files, is in the copy."""
    try:
        return _rows(source) <= _rows(copy) and _other_files(source) <= _other_files(copy)
    except _UNREADABLE:
        return False


def adds_frames(unfinished: Path, dataset: Path) -> bool:
    """Whether a copy that was cut short has a frame which the dataset has since lost."""
    return not _readable_rows(unfinished) <= _readable_rows(dataset)


def is_rewritten(name: Path) -> bool:
    """Whether LeRobot writes this file anew when it joins datasets."""
    return bool(_ROWS.fullmatch(name.as_posix()) or _SUMMARIES.fullmatch(name.as_posix()))


def files_in(folder: Path) -> Iterator[Path]:
    """By their names within it. A link counts as a file."""
    paths = sorted(folder.rglob("*"))
    return (path.relative_to(folder) for path in paths if path.is_symlink() or not path.is_dir())


def _rows(dataset: Path) -> Counter[bytes]:
    """A digest of each frame."""
    return Counter(digest for table in _tables(dataset) for digest in _row_digests(table))


def _readable_rows(dataset: Path) -> set[bytes]:
    digests: set[bytes] = set()
    for table in _tables(dataset):
        with suppress(*_UNREADABLE):
            digests.update(_row_digests(table))
    return digests


def _tables(dataset: Path) -> list[Path]:
    return [dataset / name for name in files_in(dataset) if _ROWS.fullmatch(name.as_posix())]


def _row_digests(table: Path) -> Iterator[bytes]:
    with parquet.ParquetFile(table) as file:
        columns = sorted(set(file.schema_arrow.names) - set(_RENUMBERED))
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns):
            yield from map(_row_digest, batch.to_pylist())


def _row_digest(row: dict[str, object]) -> bytes:
    digest = xxhash.xxh3_128()
    for value in row.values():
        image = value.get("bytes") if isinstance(value, dict) else None
        digest.update(image or repr(value).encode())
    return digest.digest()


def _other_files(dataset: Path) -> Counter[bytes]:
    paths = (dataset / name for name in files_in(dataset) if not is_rewritten(name))
    return Counter(
        bytes(path.readlink()) if path.is_symlink() else files.content_digest(path) for path in paths
    )


def _decoded_frames(path: Path) -> int:
    with av.open(path) as video:
        frames = sum(1 for _ in video.decode(video=0))
    return frames
