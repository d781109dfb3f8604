"""From a recording's spools to a LeRobotDataset. Each step is atomic, so a killed one is done again."""

import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.aggregate import aggregate_datasets

from vlachunk.errors import InputError
from vlachunk.files import LEFTOVER, atomic_folder, remove_own, write_json
from vlachunk.robots import spool
from vlachunk.types import REAL_TIMES

_LOCK, _MERGED, _REPLACED = "lock", "merged", "replaced"
_EPISODES = r"\d{6,}(\.frames)?"
_INFO = "meta/info.json"
_REWRITTEN = re.compile(r"(data|meta/episodes)/[^/]+/file-\d+\.parquet|videos/.+/file-\d+\.mp4")


class _NoEpisodeError(Exception):
    pass


@contextmanager
def locked(work: Path) -> Iterator[dict[str, Any]]:
    """Yields the arguments of `LeRobotDataset.create`."""
    try:
        stored = json.loads((work / spool.SETTINGS_FILE).read_bytes())
        if any(stored[key] != value for key, value in spool.FORMAT.items()):
            raise ValueError
        settings = stored["dataset"]
    except FileNotFoundError as error:
        raise InputError(f"There is no unfinished recording in {work}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{work / spool.SETTINGS_FILE} is damaged, or from a newer release.") from error
    for feature in settings["features"].values():
        feature["shape"] = tuple(feature["shape"])
    try:
        with FileLock(work / _LOCK, timeout=0):
            yield settings
    except Timeout as error:
        raise InputError(f"Another process is still writing {work}. Wait for it to end.") from error
    remove_own(work, f"{_LOCK}|{spool.SETTINGS_FILE}|{LEFTOVER}")


def write_dataset(work: Path, folder: Path, settings: dict[str, Any], is_live: Callable[[], bool]) -> int:
    """Add the episodes in `work` to the dataset, and count its frames. More come while it `is_live()`."""
    if not (work / _MERGED).exists():
        for episode in itertools.count():
            if not spool.await_spool(path := spool.spool_path(work, episode), is_live):
                break
            if not path.with_suffix("").exists():
                _write_episode(path, settings, is_live)
            path.write_bytes(b"")  # it stays, so that the numbers have no gap
        parts = sorted(path for path in work.glob("[0-9]*") if path.is_dir())
        if parts:
            _merge(folder, parts, work / _MERGED, settings["repo_id"])
    remove_own(work, _EPISODES)
    if (work / _MERGED).exists():
        if folder.exists():
            folder.rename(work / _REPLACED)
        shutil.move(work / _MERGED, folder)
    remove_own(work, _REPLACED)
    return _count(folder, "frames") if (folder / _INFO).exists() else 0


def _write_episode(path: Path, settings: dict[str, Any], is_live: Callable[[], bool]) -> None:
    """As a dataset of its own, since LeRobot's files are whole only once their dataset is closed."""
    videos = [key for key, feature in settings["features"].items() if feature["dtype"] == "video"]
    times_s = []
    with suppress(_NoEpisodeError), atomic_folder(path.with_suffix("")) as staging:
        dataset = LeRobotDataset.create(
            root=staging, streaming_encoding=True, encoder_drop_on_full=False, **settings
        )
        try:
            message = None
            for message in spool.read_spool(path, videos, is_live):
                if isinstance(message, dict):
                    times_s.append(message.pop(spool.WALL_TIME))
                    dataset.add_frame(message)
            if message == spool.DISCARD or not times_s:
                dataset.clear_episode_buffer()
                raise _NoEpisodeError
            dataset.save_episode()
        finally:
            dataset.finalize()
        write_json(staging / REAL_TIMES.format(0), {"format_version": 1, spool.WALL_TIME: times_s})


def _merge(folder: Path, parts: list[Path], merged: Path, repo_id: str) -> None:
    earlier = [folder] if (folder / _INFO).exists() else []
    if len(parts) == 1 and not any(folder.rglob("*")):
        parts[0].rename(merged)
        return
    first = sum(_count(each, "episodes") for each in earlier)
    with atomic_folder(merged) as staging:
        roots = earlier + parts
        try:
            aggregate_datasets(
                [repo_id] * len(roots),
                repo_id,
                roots,
                staging,
                concatenate_videos=False,
                concatenate_data=False,
            )
        except ValueError as error:
            raise InputError(
                f"The new episodes do not fit {folder}: {error} `vlachunk recover --out` writes them apart."
            ) from error
        for episode, part in enumerate(parts, first):
            (target := staging / REAL_TIMES.format(episode)).parent.mkdir(exist_ok=True)
            shutil.copyfile(part / REAL_TIMES.format(0), target)
        _carry_over(folder, staging)


def _carry_over(folder: Path, staging: Path) -> None:
    """All that LeRobot did not write again, such as the user's own notes."""
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.is_dir() and not path.is_symlink():
            continue
        if not _REWRITTEN.fullmatch(name.as_posix()) and not (staging / name).exists():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, staging / name, follow_symlinks=False)


def _count(dataset: Path, what: str) -> int:
    return json.loads((dataset / _INFO).read_bytes())[f"total_{what}"]
