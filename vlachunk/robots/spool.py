"""A recording's frames on their way to a dataset: a file for each episode, which a power cut leaves readable.

docs/formats.md describes the folder that holds them.
"""

import io
import json
import math
import mmap
import os
import struct
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Literal, NotRequired, TypedDict

import numpy as np
from PIL import Image
from pydantic import BaseModel

from vlachunk.files import Fields, Json
from vlachunk.hub import hide_dataset_bars

FORMAT = {"format": "vlachunk.recording", "format_version": 3}
SETTINGS_FILE = "recording.json"
SUCCESS, FAILURE, DISCARD = VERDICTS = "success", "failure", "discard"  # messages, of which the last counts
END = "keep"  # an episode's last message
INTERVENTION = "intervention"
MARKS = INTERVENTION, "next.success", "next.done"  # LeRobot's columns
WALL_TIME = "wall_time_s"
DRAFTED = "drafted"
ATTEMPT = "attempt"  # by which the report knows the episode
NOTES = WALL_TIME, DRAFTED, INTERVENTION
_SYNC_S = 1.0
_POLL_S = 0.1
_JPEG_QUALITY = 95  # finer than the video that is made of it
_SIZES = struct.Struct("<II")  # of a message's JSON, and of the arrays after it
type DatasetFrame = dict[str, Any]
"""As `LeRobotDataset.add_frame` takes it, with `NOTES` in place of the `MARKS`."""


class Feature(TypedDict):
    """A column of a LeRobotDataset."""

    dtype: str
    shape: tuple[int, ...]
    names: list[str] | None
    info: NotRequired[Fields | None]  # of a video's encoder


class DatasetSettings(BaseModel):
    repo_id: str
    fps: int
    robot_type: str | None
    use_videos: bool
    features: dict[str, Feature]


class RecordingSettings(BaseModel):
    """The contents of `SETTINGS_FILE`."""

    format: Literal["vlachunk.recording"]
    format_version: Literal[1, 2, 3]
    dataset: DatasetSettings
    report: str | None = None  # the path of the session's report.json


def silence_libraries() -> None:
    """Turn off LeRobot's progress bars for each episode. Call it before LeRobot is imported."""
    for name in ("SVT_LOG", "TQDM_DISABLE"):
        os.environ.setdefault(name, "1")
    hide_dataset_bars()


def work_folder(dataset: Path) -> Path:
    return dataset.with_name(f"{dataset.name}.recording")


def spool_path(work: Path, episode: int) -> Path:
    return work / f"{episode:06}.frames"


class SpoolWriter:
    def __init__(self, work: Path, video_keys: Sequence[str]) -> None:
        self._work = work
        self._video_keys = video_keys
        self._episodes = 0
        self._synced_s = 0.0
        self._file: IO[bytes] | None = None
        self._encoders = ThreadPoolExecutor(thread_name_prefix="vlachunk-jpeg")
        self.encoding_s = 0.0  # in all

    def compress(self, frame: DatasetFrame) -> DatasetFrame:
        """Return the frame with its video cameras' images as JPEG, which are encoded side by side."""
        started_s = time.perf_counter()
        images = self._encoders.map(_as_jpeg, [frame[key] for key in self._video_keys])
        frame = frame | dict(zip(self._video_keys, images, strict=True))
        self.encoding_s += time.perf_counter() - started_s
        return frame

    def close(self) -> None:
        self._encoders.shutdown()

    def add(self, frame: DatasetFrame) -> None:
        self._file = self._file or spool_path(self._work, self._episodes).open("xb")
        _write_message(self._file, self.compress(frame))
        if time.monotonic() - self._synced_s >= _SYNC_S:
            os.fsync(self._file.fileno())
            self._synced_s = time.monotonic()

    def judge(self, verdict: str) -> None:
        if self._file:
            _write_message(self._file, verdict)
            os.fsync(self._file.fileno())

    def end_episode(self) -> None:
        file = self._file
        self._file = None
        if file:
            with file:
                _write_message(file, END)
                os.fsync(file.fileno())
            self._episodes += 1


class SpoolReader:
    """A reader that follows the file while `may_grow()` is true, and skips to the next frame after damage."""

    def __init__(self, path: Path, features: Mapping[str, Feature], may_grow: Callable[[], bool]) -> None:
        self.path = path
        self.verdict: str | None = None
        self.attempt: int | None = None
        self.unread_bytes = 0
        self.has_ended = False
        self._features = {key: feature for key, feature in features.items() if key not in MARKS}
        self._may_grow = may_grow

    def frames(self) -> Iterator[DatasetFrame]:
        with self.path.open("rb") as file:
            growing = _GrowingFile(file, lambda: not self.has_ended and self._may_grow())
            while growing.has(1):
                start = file.tell()
                try:
                    message = _read_message(growing)
                    if message in (*VERDICTS, END):
                        self.verdict = self.verdict if message == END else message
                        self.has_ended = message == END
                        continue
                    frame = self._checked(message)
                except Exception:  # damaged bytes can raise anything
                    self.unread_bytes += file.seek(_next_frame(file, start)) - start
                else:
                    yield frame

    def _checked(self, message: DatasetFrame) -> DatasetFrame:
        frame = {"task": message["task"], WALL_TIME: message[WALL_TIME]}
        frame |= {key: message.get(key) is True for key in (DRAFTED, INTERVENTION)}
        frame["task"].encode()
        json.dumps(frame[WALL_TIME], allow_nan=False)
        for key, feature in self._features.items():
            is_jpeg = is_compressed(feature)
            value = frame[key] = np.array(Image.open(io.BytesIO(message[key]))) if is_jpeg else message[key]
            has_layout = value.shape == feature["shape"] and value.dtype in stored_dtypes(feature)
            if not (has_layout and np.isfinite(value).all()):
                raise ValueError
        self.attempt = message.get(ATTEMPT)
        return frame


def is_compressed(feature: Feature) -> bool:
    """Return whether a column's frames are spooled as JPEG. Depth never is."""
    return feature["dtype"] == "video" and feature["shape"][-1] == 3


def stored_dtypes(feature: Feature) -> tuple[str, ...]:
    """Return the dtypes that a column's values may have. Depth is in whole millimetres, or in metres."""
    if feature["dtype"] not in ("video", "image"):
        return (feature["dtype"],)
    return ("uint16", "float32") if feature["shape"][-1] == 1 else ("uint8",)


def spools_in(work: Path) -> list[Path]:
    return sorted(path for path in work.glob("*.frames") if path.stem.isdecimal())


def is_unfinished(work: Path) -> bool:
    """Return whether the folder holds a recording, even one that has lost its settings."""
    return (work / SETTINGS_FILE).exists() or any(work.glob("[0-9]" * 6 + "*"))


def await_spool(work: Path, done: Collection[Path], may_come: Callable[[], bool]) -> Path | None:
    """Return the first spool that is not `done`, waiting for one while `may_come()` is true."""
    while True:
        is_waiting = may_come()
        if (path := next((spool for spool in spools_in(work) if spool not in done), None)) or not is_waiting:
            return path
        time.sleep(_POLL_S)


class _GrowingFile:
    def __init__(self, file: IO[bytes], may_grow: Callable[[], bool]) -> None:
        self._file = file
        self._may_grow = may_grow

    def has(self, size: int) -> bool:
        end = self._file.tell() + size
        while self._may_grow() and os.fstat(self._file.fileno()).st_size < end:
            time.sleep(_POLL_S)
        return os.fstat(self._file.fileno()).st_size >= end

    def read(self, size: int, /) -> bytes:
        return self._file.read(size) if self.has(size) else b""


def _write_message(file: IO[bytes], message: Fields | str) -> None:
    data = bytearray()

    def place(array: np.ndarray) -> Fields:
        start = len(data)
        data.extend(array.tobytes())
        return {"@array": start, "dtype": array.dtype.str, "shape": array.shape}

    text = json.dumps(message, default=place).encode()
    file.write(_SIZES.pack(len(text), len(data)) + text + data)
    file.flush()


def _read_message(file: _GrowingFile) -> Any:
    text_size, data_size = _SIZES.unpack(file.read(_SIZES.size))
    text = file.read(text_size)
    data = file.read(data_size)
    arrays: list[np.ndarray] = []

    def restore(fields: Json) -> object:
        if "@array" not in fields:
            return fields
        values = np.frombuffer(data, fields["dtype"], math.prod(fields["shape"]), fields["@array"])
        arrays.append(values.reshape(fields["shape"]).copy())
        return arrays[-1]

    message = json.loads(text, object_hook=restore)
    if data_size != sum(array.nbytes for array in arrays):  # or a changed size could hide the next frames
        raise ValueError
    return message


def _next_frame(file: IO[bytes], after: int) -> int:
    """Return the next offset at which a frame may start, or the file's end."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        found = data.find(b'{"', after + _SIZES.size + 1)
        return len(data) if found < 0 else found - _SIZES.size


def _as_jpeg(image: np.ndarray) -> np.ndarray:
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY, subsampling="4:2:0")
    return np.frombuffer(file.getvalue(), np.uint8)
