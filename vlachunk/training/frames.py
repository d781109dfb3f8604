"""A LeRobotDataset as arrays that training can draw from at random."""

import hashlib
import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from PIL import Image
from tqdm import tqdm

from vlachunk.errors import InputError
from vlachunk.files import atomic_file
from vlachunk.training import columns

_NAMED = (columns.ACTION, columns.STATE)


@dataclass(frozen=True)
class Frames:
    images: dict[str, np.ndarray]  # uint8 [n, H, W, 3], mapped from disk
    states: np.ndarray  # [n, state]
    chunks: np.ndarray  # [n, steps, joints]
    side_labels: np.ndarray  # [n, k]; k is 0 if the dataset has none
    task_indices: np.ndarray  # [n]
    tasks: list[str]
    paraphrases: dict[str, list[str]]
    joints: tuple[str, ...]
    state_names: tuple[str, ...]
    episode_starts: np.ndarray  # indices of frames
    rate_hz: float
    fingerprint: str


def load_frames(root: Path, chunk_steps: int, cache: Path) -> Frames:
    """Read a local dataset. Its images are decoded once, into `cache`."""
    dataset = _open(root)
    table = dataset.hf_dataset.with_format("arrow")

    def column(name: str) -> np.ndarray:
        values = np.stack(table.data.column(name).to_numpy())
        bad = np.flatnonzero(~np.isfinite(values.reshape(len(values), -1)).all(axis=1))
        if len(bad):
            episode, frame = (column(key)[bad[0]] for key in ("episode_index", "frame_index"))
            raise InputError(f"{root}: {name} is NaN or infinite in episode {episode}, frame {frame}.")
        return values

    states, task_indices = column(columns.STATE), column("task_index")
    count, (joints, state_names) = len(states), (_names(dataset, key) for key in _NAMED)
    if columns.PLAN in dataset.features:
        chunks = column(columns.PLAN).reshape(count, -1, len(joints))[:, :chunk_steps]
        if chunks.shape[1] < chunk_steps:
            raise InputError(
                f"{root} has plans of {chunks.shape[1]} steps, but chunk_steps is {chunk_steps}."
            )
    else:
        chunks = _future_actions(column(columns.ACTION), column("episode_index"), chunk_steps)
    labels = [column(name) for name in columns.SIDE_LABELS if name in dataset.features]
    fingerprint = hashlib.sha256(states.tobytes() + chunks.tobytes() + task_indices.tobytes()).hexdigest()[
        :16
    ]
    return Frames(
        images={
            key.removeprefix(columns.IMAGE_PREFIX): _decode_images(
                table, key, cache / f"{fingerprint}.{key}.npy"
            )
            for key in dataset.meta.camera_keys
        },
        states=states,
        chunks=chunks,
        side_labels=np.hstack([np.zeros((count, 0), np.float32), *labels]),
        task_indices=task_indices,
        tasks=list(dataset.meta.tasks.sort_values("task_index").index),
        paraphrases=_read_extra(root / columns.PARAPHRASES_FILE, "paraphrases", dict, {}),
        joints=joints,
        state_names=state_names,
        episode_starts=np.flatnonzero(column("frame_index") == 0),
        rate_hz=_read_extra(root / columns.PLAN_FILE, "rate_hz", float, dataset.fps),
        fingerprint=fingerprint,
    )


def _open(root: Path) -> LeRobotDataset:
    # LeRobot answers a missing file by looking on the Hub, which would hide the real cause.
    for pattern in ("meta/info.json", "meta/tasks.parquet", "meta/episodes/*/*.parquet", "data/*/*.parquet"):
        if not any(root.glob(pattern)):
            raise InputError(
                f"{root} is not a LeRobotDataset: it has no {pattern}. `vlachunk collect` makes one."
            )
    try:
        dataset = LeRobotDataset(f"local/{root.resolve().name}", root=root)
    except Exception as error:  # LeRobot passes on whatever its readers raise
        raise InputError(f"Cannot read the dataset {root}: {error}") from error
    if dataset.meta.video_keys:
        raise InputError(
            f"{root} stores {', '.join(dataset.meta.video_keys)} as video; `train` reads images."
        )
    for key in _NAMED:
        if not isinstance(dataset.features.get(key, {}).get("names"), list):
            raise InputError(f"{root} must have {key}, and list the names of its values.")
    return dataset


def _names(dataset: LeRobotDataset, key: str) -> tuple[str, ...]:
    return tuple(name.removesuffix(".pos") for name in dataset.features[key]["names"])


def _future_actions(actions: np.ndarray, episodes: np.ndarray, steps: int) -> np.ndarray:
    """Each frame's next actions [n, steps, joints], repeating its episode's last."""
    last = np.searchsorted(episodes, episodes, side="right") - 1
    return actions[np.minimum(np.arange(len(actions))[:, None] + np.arange(steps), last[:, None])]


def _decode_images(table: Any, key: str, path: Path) -> np.ndarray:
    if not path.exists():
        cells = (cell for block in table.data.column(key).chunks for cell in block.to_pylist())
        with atomic_file(path) as staging:
            for index, cell in enumerate(tqdm(cells, key, len(table), unit="frame", mininterval=1)):
                image = np.asarray(Image.open(io.BytesIO(cell["bytes"])).convert("RGB"))
                if index == 0:
                    images = np.lib.format.open_memmap(staging, "w+", np.uint8, (len(table), *image.shape))
                images[index] = image
            images.flush()
    return np.load(path, mmap_mode="r", allow_pickle=False)


def _read_extra[Value](path: Path, key: str, convert: Callable[[Any], Value], default: Value) -> Value:
    """From one of the files that `collect` adds."""
    if not path.exists():
        return default
    try:
        return convert(json.loads(path.read_bytes())[key])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the {key} in {path}: {error!r}") from error
