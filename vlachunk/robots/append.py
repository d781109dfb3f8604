"""Adding episodes to a LeRobotDataset, in time that depends on the new episodes alone.

LeRobot's own `aggregate_datasets` copies every video, and reads all earlier episodes again for each new one.
Here the earlier files are hard links, and each new episode gets files of its own.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
from lerobot.datasets.compute_stats import aggregate_stats
from lerobot.datasets.io_utils import load_info, load_stats, load_tasks, write_info, write_stats, write_tasks
from lerobot.datasets.utils import DEFAULT_EPISODES_PATH, EPISODES_DIR, DatasetInfo, update_chunk_file_indices
from pyarrow import compute, parquet

from vlachunk import files
from vlachunk.robots.spool import Feature
from vlachunk.types import REAL_TIMES

_REWRITTEN = ("meta/info.json", "meta/stats.json", "meta/tasks.parquet")
_UNSHIFTED_STATISTICS = ("std", "count")


def append_episodes(earlier: Path, parts: Sequence[Path], out: Path) -> None:
    """Make `out` the dataset `earlier`, followed by `parts`, which are datasets of one episode each."""
    for name in files.files_in(earlier):
        if name.as_posix() not in _REWRITTEN and not _is_episodes_table(name):
            _link(earlier / name, out / name)
    dataset = _GrowingDataset(earlier, out)
    for part in parts:
        dataset.add(part)
    dataset.write_metadata()


def _describe_misfit(theirs: DatasetInfo, ours: DatasetInfo) -> str | None:
    """Say why an episode cannot be added to a dataset, if it cannot."""
    for what in ("codebase_version", "fps", "robot_type"):
        if getattr(theirs, what) != getattr(ours, what):
            return f"its {what} is {getattr(theirs, what)}, not {getattr(ours, what)}"
    for key in sorted(theirs.features.keys() | ours.features.keys()):
        stored, new = (_describe_feature(info.features.get(key)) for info in (theirs, ours))
        if stored != new:
            return f"its {key} is {stored}, and the recording's is {new}"
    return None


def _describe_feature(feature: Feature | None) -> str:
    """Return what two datasets must share of a column. LeRobot's releases differ on a camera's axes."""
    if feature is None:
        return "missing"
    names = None if feature["dtype"] in ("image", "video") else feature["names"]
    return f"{feature['dtype']} {list(feature['shape'])}" + (f", named {names}" if names else "")


class _GrowingDataset:
    def __init__(self, earlier: Path, root: Path) -> None:
        self._root = root
        self._info = load_info(earlier)
        self._statistics = [load_stats(earlier)]
        self._tasks: list[str] = load_tasks(earlier).sort_values("task_index").index.tolist()
        tables = sorted((earlier / EPISODES_DIR).glob("*/*.parquet"))
        self._episodes = [row for table in tables for row in parquet.read_table(table).to_pylist()]
        self._schema = parquet.read_schema(earlier / self._file_of(self._episodes[0], "data"))
        self._videos = [
            f"videos/{key}" for key, feature in self._info.features.items() if feature["dtype"] == "video"
        ]

    def add(self, part: Path) -> None:
        info = self._info
        part_info = load_info(part)
        if misfit := _describe_misfit(info, part_info):
            raise ValueError(misfit)
        (episode,) = parquet.read_table(
            part / DEFAULT_EPISODES_PATH.format(chunk_index=0, file_index=0)
        ).to_pylist()
        part_tasks = load_tasks(part).sort_values("task_index").index.tolist()
        self._tasks += [task for task in part_tasks if task not in self._tasks]
        task_indices = pa.array(map(self._tasks.index, part_tasks))
        shifts = {"index": info.total_frames, "episode_index": info.total_episodes}

        rows = parquet.read_table(part / self._file_of(episode, "data", part_info))
        columns = {name: compute.add(rows[name], shift) for name, shift in shifts.items()}
        columns["task_index"] = task_indices.take(rows["task_index"])
        table = pa.table({name: columns.get(name, rows[name]) for name in self._schema.names})
        parquet.write_table(table.cast(self._schema), self._next_file(episode, "data"))
        for video in self._videos:
            source = part / self._file_of(episode, video, part_info)
            _link(source, self._next_file(episode, video))
        if (notes := part / REAL_TIMES.format(0)).exists():
            _link(notes, self._root / REAL_TIMES.format(info.total_episodes))

        statistics = load_stats(part)
        for name, shift in (shifts | {"task_index": task_indices[0].as_py()}).items():
            for kind in statistics[name].keys() - _UNSHIFTED_STATISTICS:
                statistics[name][kind] = statistics[name][kind] + shift
                episode[f"stats/{name}/{kind}"] = statistics[name][kind].tolist()
        self._statistics.append(statistics)
        episode["episode_index"] = info.total_episodes
        episode["dataset_from_index"] = info.total_frames
        episode["dataset_to_index"] = info.total_frames = info.total_frames + len(rows)
        info.total_episodes += 1
        self._episodes.append(episode)

    def write_metadata(self) -> None:
        self._info.total_tasks = len(self._tasks)
        self._info.splits = {"train": f"0:{self._info.total_episodes}"}
        write_info(self._info, self._root)
        write_stats(aggregate_stats(self._statistics), self._root)
        tasks = pd.DataFrame(
            {"task_index": range(len(self._tasks))}, index=pd.Index(self._tasks, name="task")
        )
        write_tasks(tasks, self._root)
        place = {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        path = self._root / DEFAULT_EPISODES_PATH.format(chunk_index=0, file_index=0)
        files.make_folder(path.parent)
        pd.DataFrame([episode | place for episode in self._episodes]).to_parquet(path)

    def _file_of(self, episode: files.Fields, kind: str, info: DatasetInfo | None = None) -> str:
        """Return the name of an episode's file. `kind` is "data", or "videos/" and a camera's key."""
        info = info or self._info
        template = info.data_path if kind == "data" else info.video_path
        place = {name: episode[f"{kind}/{name}"] for name in ("chunk_index", "file_index")}
        return template.format(video_key=kind.removeprefix("videos/"), **place)

    def _next_file(self, episode: files.Fields, kind: str) -> Path:
        """Give the episode a file that follows the last episode's and is not taken."""
        keys = f"{kind}/chunk_index", f"{kind}/file_index"
        episode |= {key: self._episodes[-1][key] for key in keys}
        while (path := self._root / self._file_of(episode, kind)).exists():
            place = update_chunk_file_indices(*(episode[key] for key in keys), self._info.chunks_size)
            episode |= zip(keys, place, strict=True)
        files.make_folder(path.parent)
        return path


def _is_episodes_table(name: Path) -> bool:
    return name.suffix == ".parquet" and name.parent.parent.as_posix() == EPISODES_DIR


def _link(source: Path, target: Path) -> None:
    files.make_folder(target.parent)
    target.unlink(missing_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # exFAT has no hard links, and `recover --out` may be on another disk
        shutil.copy2(source, target, follow_symlinks=False)
