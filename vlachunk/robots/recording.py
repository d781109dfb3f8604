"""From a recording's spools to a LeRobotDataset.

Each step is atomic, so a killed one is done again. Nothing is deleted until a copy of it has been read back,
and whatever cannot be read is set aside.
"""

import itertools
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import av.logging
import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout
from lerobot.configs.video import DepthEncoderConfig, RGBEncoderConfig
from lerobot.datasets import LeRobotDataset
from pyarrow import parquet

from vlachunk import files
from vlachunk.errors import InputError, VlachunkError
from vlachunk.robots import spool
from vlachunk.robots.append import append_episodes
from vlachunk.robots.dataset_checks import INFO, UNREADABLE, Copy, adds_frames, count, find_damage
from vlachunk.robots.report import read_report
from vlachunk.types import REAL_TIMES

_LOCK = "lock"
_MERGED = "merged"  # the new dataset, until it takes the old one's place
_ADDED = "added"  # the episodes that are in it
_REPLACED = "replaced"
_TRIAL_PREFIX = "trial-"
_TRIAL_FRAMES = 3
_APART = "Nothing was changed there, and `vlachunk recover --out DIR` writes the new episodes apart."


class NoRecordingError(InputError):
    pass


class _NoEpisodeError(Exception):
    pass


@contextmanager
def locked(work: Path, waits: bool) -> Iterator[spool.RecordingSettings]:
    """Yield the dataset's settings. If the block succeeds, the recording is finished."""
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
            files.remove_matching(work, f"{_LOCK}|{files.PARTIAL_NAME}|{_TRIAL_PREFIX}.+")


def write_dataset(
    work: Path, folder: Path, settings: spool.RecordingSettings, is_live: Callable[[], bool]
) -> int:
    """Add the episodes in `work` to the dataset, and return its frames. More may come while `is_live()`."""
    merged = work / _MERGED
    replaced = work / _REPLACED
    if merged.exists() and (damage := find_damage(merged)):
        _set_aside(work, merged, damage)
    if not merged.exists():
        if replaced.exists() and not folder.exists():
            shutil.move(replaced, folder)
        _write_episodes(work, settings, is_live)
        if parts := [part for part in _parts(work) if _is_complete(work, part)]:
            _merge(folder, parts, merged)
    if merged.exists():
        for part in _parts(work):
            part.rename(files.make_folder(work / _ADDED) / part.name)
        if folder.exists():
            _retire(work, [replaced], folder)
            folder.rename(replaced)
        shutil.move(merged, folder)
    _retire(work, [*(work / _ADDED).glob("*"), replaced], folder)
    files.remove_matching(work / _ADDED, "")
    for path in list(work.iterdir()):
        if re.fullmatch(files.PARTIAL_NAME, path.name) and adds_frames(path, folder):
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


def try_recording(work: Path, folder: Path, settings: spool.RecordingSettings) -> None:
    """Prove that episodes can be stored: encode a few frames, and add them to a copy of the dataset."""
    frame: spool.DatasetFrame = {
        "task": "trial",
        spool.WALL_TIME: 0.0,
        spool.DRAFTED: False,
        spool.INTERVENTION: False,
    }
    for key, feature in settings.dataset.features.items():
        frame.setdefault(key, np.ones(feature["shape"], spool.stored_dtypes(feature)[0]))
    with tempfile.TemporaryDirectory(prefix=_TRIAL_PREFIX, dir=work) as name:
        part = Path(name, "part")
        try:
            _write_episode((dict(frame) for _ in range(_TRIAL_FRAMES)), lambda: None, part, settings)
            if (folder / INFO).exists():
                _append(folder, [part], Path(name, _MERGED))
        except Exception as error:  # an encoder may raise any exception
            raise InputError(f"Cannot record into {folder}: {error}") from error


def _acquire(lock: FileLock, work: Path, waits: bool) -> None:
    work.stat()  # or the lock would make the folder
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        if not waits:
            raise InputError(f"Another process is still writing {work}. Wait for it to end.") from error
        print(f"Waiting for another process to finish {work}.", file=sys.stderr, flush=True)
        lock.acquire()


def _read_settings(work: Path) -> spool.RecordingSettings:
    path = work / spool.SETTINGS_FILE
    if not spool.is_unfinished(work):
        raise NoRecordingError(f"There is no unfinished recording in {work}.")
    try:
        return spool.RecordingSettings.model_validate(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError) as error:
        raise InputError(
            f"{path} is missing, damaged or from a newer release. Nothing was changed."
        ) from error


def _parts(work: Path) -> list[Path]:
    """Return the finished episodes. Each is a dataset, as LeRobot's files are complete only on close."""
    return sorted(path for path in work.iterdir() if path.name.isdecimal() and path.is_dir())


def _write_episodes(work: Path, settings: spool.RecordingSettings, is_live: Callable[[], bool]) -> None:
    done: set[Path] = set()
    while path := spool.await_spool(work, done, is_live):
        done.add(path)
        part = path.with_suffix("")
        if part.exists():  # a kill came between writing the one and emptying the other
            if path.stat().st_size:
                _set_aside(work, path, "its episode had been written already")
            continue
        reader = spool.SpoolReader(path, settings.dataset.features, is_live)
        _write_episode(reader.frames(), partial(_final_verdict, reader, settings.report), part, settings)
        if reader.unread_bytes:
            _set_aside(work, path, f"{reader.unread_bytes} of its bytes are no whole frame")
        else:
            path.write_bytes(b"")


def _final_verdict(reader: spool.SpoolReader, report: str | None) -> str | None:
    """Return the episode's verdict. The report gets each one first, so after a kill it has the last word."""
    if report and reader.attempt is not None and not reader.has_ended:
        with suppress(OSError, InputError):
            return read_report(Path(report)).verdicts_by_attempt().get(reader.attempt) or reader.verdict
    return reader.verdict


def _create(root: Path, settings: spool.RecordingSettings) -> LeRobotDataset:
    """Create a dataset whose videos are encoded as the features' `info` says, or else as LeRobot's are."""
    av.logging.set_libav_level(av.logging.ERROR)  # or x264 prints a page for each video
    features: dict[str, files.Fields] = {}
    encoders = {}
    for key, feature in settings.dataset.features.items():
        features[key] = {name: value for name, value in feature.items() if name != "info"}
        if feature["dtype"] in ("image", "video"):
            is_depth = feature["shape"][-1] == 1
            features[key]["info"] = {"is_depth_map": is_depth}
            name, kind = (
                ("depth_encoder", DepthEncoderConfig) if is_depth else ("rgb_encoder", RGBEncoderConfig)
            )
            encoders[name] = kind.from_video_info(feature.get("info"))
    plain = settings.dataset.model_dump(exclude={"features"})
    # Nothing is decoded, and LeRobot's search for a decoder may warn at each episode.
    streaming = {"streaming_encoding": True, "encoder_drop_on_full": False, "video_backend": "pyav"}
    return LeRobotDataset.create(root=root, features=features, **plain, **encoders, **streaming)


def _write_episode(
    frames: Iterable[spool.DatasetFrame],
    final_verdict: Callable[[], str | None],
    part: Path,
    settings: spool.RecordingSettings,
) -> None:
    notes: dict[str, list[object]] = {key: [] for key in spool.NOTES}
    with suppress(_NoEpisodeError), files.atomic_folder(part) as staging:
        dataset = _create(staging, settings)
        verdict = None
        try:
            for frame, following in itertools.pairwise(itertools.chain(frames, [None])):
                assert frame
                verdict = None if following else final_verdict()
                marks = frame[spool.INTERVENTION], verdict == spool.SUCCESS, verdict is not None
                for key, values in notes.items():
                    values.append(frame.pop(key))
                columns = zip(spool.MARKS, marks, strict=True)
                frame |= {key: np.array([mark]) for key, mark in columns if key in settings.dataset.features}
                dataset.add_frame(frame)
            if verdict == spool.DISCARD or not notes[spool.WALL_TIME]:
                dataset.clear_episode_buffer()
                raise _NoEpisodeError
            dataset.save_episode()
        finally:
            dataset.finalize()
        _make_statistics_numbers(staging)
        files.write_json(staging / REAL_TIMES.format(0), {"format_version": 1, **notes, "verdict": verdict})
        if damage := find_damage(staging, reads_rows=True, decodes=True):
            raise VlachunkError(f"The episode {part} did not read back: {damage}. Its frames are kept.")


def _make_statistics_numbers(dataset: Path) -> None:
    """Convert boolean statistics, which LeRobot writes for a one-frame episode and cannot merge."""
    for path in dataset.glob("meta/episodes/*/*.parquet"):
        table = parquet.read_table(path)
        truths = pa.list_(pa.bool_())
        fields = [
            column.with_type(pa.list_(pa.float64())) if column.type == truths else column
            for column in table.schema
        ]
        parquet.write_table(table.cast(pa.schema(fields)), path)


def _is_complete(work: Path, part: Path) -> bool:
    """Return whether an episode can be read, and set it aside if not."""
    if damage := find_damage(part, reads_rows=True):
        _set_aside(work, part, damage)
    return not damage


def _merge(folder: Path, parts: list[Path], merged: Path) -> None:
    first, *others = [folder, *parts] if any(files.files_in(folder)) else parts
    if not others:
        first.rename(merged)
        return
    try:
        _append(first, others, merged)
    except ValueError as error:
        raise InputError(f"The new episodes do not fit {folder}: {error}. {_APART}") from error


def _append(earlier: Path, parts: list[Path], merged: Path) -> None:
    """Add the episodes to a copy of the dataset, or raise a ValueError that says why they do not fit."""
    if damage := find_damage(earlier):
        raise ValueError(f"it cannot be read whole: {damage}")
    with files.atomic_folder(merged) as staging:
        try:
            append_episodes(earlier, parts, staging)
        except OSError:
            raise
        except UNREADABLE as error:
            raise ValueError(str(error)) from error
        frames = sum(count(source, "frames") for source in (earlier, *parts))
        if damage := find_damage(staging) or (
            "it lacks frames" if count(staging, "frames") != frames else None
        ):
            raise ValueError(f"the new copy did not read back: {damage}")


def _retire(work: Path, sources: list[Path], folder: Path) -> None:
    """Delete each dataset that the one in `folder` holds whole, and set the others aside."""
    sources = [source for source in sources if source.exists()]
    if not sources:
        return
    copy = Copy(folder, sources)
    for source in sources:
        if copy.holds(source):
            files.remove_folder(source, through=work)
        else:
            _set_aside(work, source, f"{folder} does not hold all of it")


def _set_aside(work: Path, path: Path, why: str) -> None:
    kept = files.make_folder(work.with_suffix(".unread"))
    shown = path.name.lstrip(".")
    names = (kept / (shown if number == 1 else f"{number}-{shown}") for number in itertools.count(1))
    target = path.rename(next(name for name in names if not name.exists()))
    print(f"{target} is kept, as {why}.", file=sys.stderr)
