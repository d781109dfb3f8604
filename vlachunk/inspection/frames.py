"""A run's recorded frames, which are matched to its ticks by their time of day."""

import io
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vlachunk.errors import InputError
from vlachunk.robots.spool import WALL_TIME
from vlachunk.training.dataset import Dataset
from vlachunk.types import REAL_TIMES

_TILE = (160, 120)  # the most pixels of one frame in a strip
_MAX_CAMERAS = 4
_JPEG_QUALITY = 70


class RecordedFrames:
    def __init__(self, source: Path) -> None:
        self.dataset = Dataset(source)
        # In seconds since 1970, and NaN for a frame that LeRobot recorded.
        self.times_s = np.full(self.dataset.count, np.nan)
        for episode, start in enumerate(self.dataset.episode_starts):
            if (path := self.dataset.root / REAL_TIMES.format(episode)).exists():
                try:
                    times_s = json.loads(path.read_bytes())[WALL_TIME]
                    self.times_s[start : start + len(times_s)] = times_s
                except (ValueError, KeyError, TypeError) as error:
                    raise InputError(f"{path} is damaged: {error!r}") from error

    def strip(self, start_s: float, end_s: float, count: int) -> bytes | None:
        """Return a JPEG of up to `count` frames, evenly spread over this time, with a row for each camera."""
        frames = np.flatnonzero((start_s <= self.times_s) & (self.times_s <= end_s))
        if not len(frames) or not self.dataset.cameras:
            return None
        chosen = np.unique(frames[np.linspace(0, len(frames) - 1, count).round().astype(int)])
        columns = [next(self.dataset.images(range(frame, frame + 1))) for frame in chosen.tolist()]
        names = list(self.dataset.cameras)[:_MAX_CAMERAS]
        rows = [_row([column[name] for column in columns], count) for name in names]
        Image.fromarray(np.vstack(rows)).save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
        return file.getvalue()


def _row(images: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Return the images side by side, as uint8 [height, count * width, 3]. Missing ones are white."""
    tiles = [np.asarray(ImageOps.pad(Image.fromarray(image), _TILE, color="white")) for image in images]
    return np.hstack(tiles + [np.full_like(tiles[0], 255)] * (count - len(tiles)))
