"""A recording's frames on their way to a dataset: a file for each episode, which a power cut leaves readable.

docs/formats.md describes the folder that holds them.
"""

import io
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from vlachunk.hub import hide_dataset_bars
from vlachunk.serving.wire import read_messages, write_message

FORMAT = {"format": "vlachunk.recording", "format_version": 1}
SETTINGS_FILE = "recording.json"
KEEP, DISCARD = "keep", "discard"  # an episode's last message
WALL_TIME = "wall_time_s"
_SYNC_S, _POLL_S = 1.0, 0.1
_JPEG: dict[str, Any] = {"quality": 95, "subsampling": 0}  # far finer than the video that is made of it


def quieten_libraries() -> None:
    """Before LeRobot is imported. It would draw several progress bars for each episode."""
    for name in ("SVT_LOG", "TQDM_DISABLE"):
        os.environ.setdefault(name, "1")
    hide_dataset_bars()


def work_folder(dataset: Path) -> Path:
    return dataset.with_name(f"{dataset.name}.recording")


def spool_path(work: Path, episode: int) -> Path:
    return work / f"{episode:06}.frames"


class SpoolWriter:
    def __init__(self, work: Path, video_keys: Collection[str]) -> None:
        self._work, self._video_keys = work, video_keys
        self._episodes, self._synced_s = 0, 0.0
        self._file: IO[bytes] | None = None

    def add(self, frame: dict[str, Any]) -> None:
        self._file = self._file or spool_path(self._work, self._episodes).open("xb")
        write_message(self._file, frame | {key: _as_jpeg(frame[key]) for key in self._video_keys})
        if time.monotonic() - self._synced_s >= _SYNC_S:
            os.fsync(self._file.fileno())
            self._synced_s = time.monotonic()

    def end_episode(self, verdict: str) -> None:
        file, self._file = self._file, None
        if file:
            with file:
                write_message(file, verdict)
                os.fsync(file.fileno())
            self._episodes += 1


def read_spool(path: Path, video_keys: Collection[str], may_grow: Callable[[], bool]) -> Iterator[Any]:
    """Its frames, and then its verdict if it has one. It follows the file while that `may_grow()`."""
    with path.open("rb") as file, suppress(ValueError, UnidentifiedImageError):  # a power cut spoils the end
        for message in read_messages(_Following(file, may_grow)):
            if isinstance(message, str):
                yield message
                return
            yield message | {key: np.array(Image.open(io.BytesIO(message[key]))) for key in video_keys}


def await_spool(path: Path, may_come: Callable[[], bool]) -> bool:
    while may_come() and not path.exists():
        time.sleep(_POLL_S)
    return path.exists()


class _Following:
    def __init__(self, file: IO[bytes], may_grow: Callable[[], bool]) -> None:
        self._file, self._may_grow = file, may_grow

    def read(self, size: int, /) -> bytes:
        end = self._file.tell() + size
        while self._may_grow() and os.fstat(self._file.fileno()).st_size < end:
            time.sleep(_POLL_S)
        return self._file.read(size) if os.fstat(self._file.fileno()).st_size >= end else b""


def _as_jpeg(image: np.ndarray) -> np.ndarray:
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", **_JPEG)
    return np.frombuffer(file.getvalue(), np.uint8)
