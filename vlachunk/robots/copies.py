"""Whether a dataset can be read whole, and whether a copy holds all of it. Only then may it be deleted."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import av
import xxhash
from pyarrow import ArrowException, parquet

from vlachunk.files import content_digest

INFO = "meta/info.json"
_ROWS = re.compile(r"data/[^/]+/file-\d+\.parquet")
# LeRobot works these out again for a copy.
_SUMMARIES = re.compile(r"meta/(episodes/[^/]+/file-\d+\.parquet|tasks\.parquet|info\.json|stats\.json)")
_RENUMBERED = ("index", "episode_index", "task_index")
_ROWS_AT_ONCE = 64
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, ArrowException, av.FFmpegError)


def count(dataset: Path, what: str) -> int:
    return json.loads((dataset / INFO).read_bytes())[f"total_{what}"]


def find_damage(dataset: Path, decodes: bool) -> str | None:
    """Why it cannot be read whole. Without `decodes`, its videos need only be there."""
    try:
        info = json.loads((dataset / INFO).read_bytes())
        frames = info["total_frames"]
        json.loads((dataset / "meta/stats.json").read_bytes())
        parquet.read_table(dataset / "meta/tasks.parquet").to_pylist()
        episodes = [
            episode
            for path in dataset.glob("meta/episodes/*/*.parquet")
            for episode in parquet.read_table(path).to_pylist()
        ]
        counts = {
            "its episodes": sum(each["length"] for each in episodes),
            "its tables": _rows(dataset).total(),
        }
        for key in (key for key, feature in info["features"].items() if feature["dtype"] == "video"):
            places = {
                (each[f"videos/{key}/chunk_index"], each[f"videos/{key}/file_index"]) for each in episodes
            }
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
    return Counter(bytes(path.readlink()) if path.is_symlink() else content_digest(path) for path in paths)


def _decoded_frames(path: Path) -> int:
    with av.open(path) as video:
        frames = sum(1 for _ in video.decode(video=0))
    return frames
