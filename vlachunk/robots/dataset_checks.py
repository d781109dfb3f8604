"""Whether a dataset on the disk can be read, and whether a copy of it is complete."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import av
import xxhash
from pyarrow import ArrowException, parquet

from vlachunk.files import content_digest, files_in

INFO = "meta/info.json"
UNREADABLE = (OSError, ValueError, LookupError, TypeError, ArrowException, av.FFmpegError)
_ROWS = re.compile(r"data/[^/]+/file-\d+\.parquet")
# These are worked out again for a copy.
_SUMMARIES = re.compile(r"meta/(episodes/[^/]+/file-\d+\.parquet|tasks\.parquet|info\.json|stats\.json)")
_RENUMBERED = ("index", "episode_index", "task_index")
_ROWS_AT_ONCE = 64


def count(dataset: Path, what: str) -> int:
    return json.loads((dataset / INFO).read_bytes())[f"total_{what}"]


def find_damage(dataset: Path, reads_rows: bool = False, decodes: bool = False) -> str | None:
    """Say why a dataset cannot be read whole. By default, its rows and videos need only be there."""
    try:
        info = json.loads((dataset / INFO).read_bytes())
        frames = info["total_frames"]
        json.loads((dataset / "meta/stats.json").read_bytes())
        parquet.read_table(dataset / "meta/tasks.parquet").to_pylist()
        episodes = []
        for table in map(parquet.read_table, dataset.glob("meta/episodes/*/*.parquet")):
            episodes += table.select(
                [name for name in table.column_names if "stats/" not in name]
            ).to_pylist()
        listed = sum(episode["length"] for episode in episodes)
        tables = _tables(dataset)
        rows = (
            _rows(tables).total()
            if reads_rows
            else sum(parquet.read_metadata(table).num_rows for table in tables)
        )
        counts = {"its episodes": listed, "its tables": rows}
        for key in (key for key, feature in info["features"].items() if feature["dtype"] == "video"):
            columns = f"videos/{key}/chunk_index", f"videos/{key}/file_index"
            places = {(episode[columns[0]], episode[columns[1]]) for episode in episodes}
            paths = [
                dataset / info["video_path"].format(video_key=key, chunk_index=chunk, file_index=file)
                for chunk, file in places
            ]
            if missing := [path for path in paths if not path.is_file()]:
                return f"{missing[0]} is missing"
            if decodes:
                counts[f"the videos of {key}"] = sum(map(_decoded_frames, paths))
    except UNREADABLE as error:
        return f"{type(error).__name__}: {error}"
    wrong = (f"{what} have {found} of {frames} frames" for what, found in counts.items() if found != frames)
    return next(wrong, None)


class Copy:
    """A dataset that was made from others. A file that it shares with them by a hard link is never read."""

    def __init__(self, folder: Path, sources: Iterable[Path]) -> None:
        self._shared = {_inode(source / name) for source in sources for name in files_in(source)}
        self._shared &= {_inode(folder / name) for name in files_in(folder)}
        self._contents: Counter[bytes] | None = None
        with suppress(*UNREADABLE):
            self._contents = None if find_damage(folder) else self._digests(folder)

    def holds(self, source: Path) -> bool:
        """Return whether each of the source's frames, and each of its other files, is in the copy."""
        try:
            contents = self._contents
            return contents is not None and all(
                contents[key] >= count for key, count in self._digests(source).items()
            )
        except UNREADABLE:
            return False

    def _digests(self, dataset: Path) -> Counter[bytes]:
        digests = Counter[bytes]()
        for name in files_in(dataset):
            path = dataset / name
            if _inode(path) in self._shared or _SUMMARIES.fullmatch(name.as_posix()):
                continue
            if _ROWS.fullmatch(name.as_posix()):
                digests.update(_row_digests(path))
            else:
                digests[bytes(path.readlink()) if path.is_symlink() else content_digest(path)] += 1
        return digests


def adds_frames(unfinished: Path, dataset: Path) -> bool:
    """Return whether a copy that was cut short has a frame which the dataset has since lost."""
    return not _readable_rows(unfinished) <= _readable_rows(dataset)


def _inode(path: Path) -> tuple[int, int]:
    status = path.lstat()
    return status.st_dev, status.st_ino


def _rows(tables: Iterable[Path]) -> Counter[bytes]:
    """Return a digest of each frame."""
    return Counter(digest for table in tables for digest in _row_digests(table))


def _readable_rows(dataset: Path) -> set[bytes]:
    digests: set[bytes] = set()
    for table in _tables(dataset):
        with suppress(*UNREADABLE):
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


def _decoded_frames(path: Path) -> int:
    with av.open(path) as video:
        frames = sum(1 for _ in video.decode(video=0))
    return frames
