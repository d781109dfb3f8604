"""A LeRobotDataset from a folder or the Hub, read a part at a time, so that its length costs no memory."""

import hashlib
import io
import json
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, chain, groupby, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from lerobot.datasets.dataset_metadata import CODEBASE_VERSION, LeRobotDatasetMetadata
from lerobot.datasets.video_utils import decode_video_frames
from PIL import Image
from pyarrow import parquet

from vlachunk.errors import InputError, VlachunkError, describe_unknown, logger
from vlachunk.hub import HUB_ID, cached_datasets, find_folder
from vlachunk.observations import require_instruction, scene_observation
from vlachunk.policies.native.tokenizer import JointLayout, placeholder_names
from vlachunk.spec import joint_name, listed_names
from vlachunk.types import (
    ACTION,
    ENVIRONMENT,
    ENVIRONMENT_COLUMN,
    IMAGE_PREFIX,
    STATE,
    SceneObservation,
    camera_name,
)

LABEL_PREFIX = "label."  # then "plan", or one of the scene's own labels
PLAN = "label.plan"  # the expert's whole chunk from this frame, flat and time-major, whatever was executed
PARAPHRASES_FILE = "meta/paraphrases.json"
DELTA_JOINTS_FILE = "meta/moves.json"  # the actions that the scene states to be velocities or changes
PLAN_FILE = "meta/plan.json"  # the plan's rate, which is above the dataset's if frames were skipped
_COMMON_NAMES = {ACTION: ("actions",), STATE: ("state", "observation/state", "proprio")}
_INFO = "meta/info.json"
_FILES = ["meta/*", "data/*", "videos/*"]
_SCAN_FRAMES = 4096
_IMAGES_AT_ONCE = 16
_READ_BYTES = 2**20
_SAMPLE_FRAMES = 16_384
NO_INSTRUCTION = "Do the task."  # since a policy takes no empty one


def side_labels(features: Collection[str]) -> list[str]:
    """Return the scene's labels, in a dataset that `collect` wrote."""
    labels = [name for name in features if name.startswith(LABEL_PREFIX) and name != PLAN]
    return labels if PLAN in features else []


@dataclass(frozen=True)
class DatasetSource:
    name: str | Path  # a folder or a Hub id
    rename_map: Mapping[str, str] = field(default_factory=dict)  # from its columns to LeRobot's keys
    episodes: Sequence[range] | None = None  # None is all

    def columns(self, stored: Collection[str], cameras: Collection[str]) -> dict[str, str]:
        """Return the stored column behind the state, the action, and each camera's key."""
        renames = self.rename_map
        if not isinstance(renames, Mapping) or not all(isinstance(name, str) for name in renames.values()):
            raise InputError(f"--rename-map must map columns to names, unlike {renames!r}.")
        for column in renames.keys() - set(stored):
            raise InputError(describe_unknown("column in --rename-map", column, stored))
        found: dict[str, str] = {}
        for column in stored:
            key = renames.get(column, column)
            if column in cameras:
                key = IMAGE_PREFIX + camera_name(key)
            elif key not in _COMMON_NAMES or (column not in renames and key in renames.values()):
                continue
            if found.setdefault(key, column) != column:
                raise InputError(
                    f"The columns {found[key]} and {column} would both be {key}. Change --rename-map."
                )
        if missing := [key for key in _COMMON_NAMES if key not in found]:
            present = {key: [name for name in _COMMON_NAMES[key] if name in stored] for key in missing}
            guesses = {key: names[0] if names else "COLUMN" for key, names in present.items()}
            example = ", ".join(f'"{column}": "{key}"' for key, column in guesses.items())
            raise InputError(
                f"{self.name} has no {' or '.join(missing)}; it has {', '.join(stored)}. "
                f"To use other columns, give --rename-map='{{{example}}}'."
            )
        return found


def find_dataset(source: str | Path) -> Path:
    """Return a dataset's folder. As in LeRobot, an id means a local copy, or else the Hub's current tag."""
    unknown = f"Unknown dataset {str(source)!r}. Give a folder or a Hub id (owner/name)."
    cached = [] if Path(source).expanduser().exists() else cached_datasets(str(source))
    if whole := next((folder for folder in cached if _is_complete(folder)), None):
        return whole
    wanted: dict[str, Any] = {"repo_type": "dataset", "allow_patterns": _FILES}
    try:
        return find_folder(source, HUB_ID, unknown, revision=CODEBASE_VERSION, **wanted)
    except InputError:
        return find_folder(source, HUB_ID, unknown, **wanted)


def _is_complete(folder: Path) -> bool:
    """Return whether all episodes are there, as LeRobot downloads only those that it was asked for."""
    if folder.parent.name != "snapshots":
        return True
    try:
        meta = read_metadata(folder)
        episodes = range(meta.total_episodes)
        videos = (meta.get_video_file_path(episode, key) for episode in episodes for key in meta.video_keys)
        return all((folder / path).is_file() for path in {*map(meta.get_data_file_path, episodes), *videos})
    except (InputError, OSError, ValueError):
        return False


def read_metadata(root: Path) -> LeRobotDatasetMetadata:
    patterns = _INFO, "meta/stats.json", "meta/**/*.parquet", "data/*/*.parquet"
    for path in chain.from_iterable(map(root.glob, patterns)):
        try:  # LeRobot's own errors do not say which file is at fault
            parquet.read_metadata(path) if path.suffix == ".parquet" else json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is cut short or damaged: {error}") from error
    info = json.loads((root / _INFO).read_bytes()) if (root / _INFO).exists() else {}
    version = info.get("codebase_version")
    if str(version).startswith(("v1", "v2")):
        raise InputError(
            f"{root} has LeRobot's format {version}, not {CODEBASE_VERSION}. Convert it with "
            "`python -m lerobot.scripts.convert_dataset_v21_to_v30 --repo-id=local/dataset "
            f"--root={shlex.quote(str(root))} --push-to-hub=false`. Without that last flag, it uploads."
        )
    # LeRobot answers a missing file by looking on the Hub, which would hide the real cause.
    for pattern in (_INFO, "meta/tasks.parquet", "meta/episodes/*/*.parquet", "data/*/*.parquet"):
        if not any(root.glob(pattern)):
            raise InputError(
                f"{root} is not a LeRobotDataset: it has no {pattern}. `vlachunk collect` makes one."
            )
    return LeRobotDatasetMetadata("local/dataset", root=root)


class FrameValues(NamedTuple):
    """The values of some frames, without their images."""

    states: np.ndarray  # [n, state]
    chunks: np.ndarray  # [n, steps, joints]
    side_labels: np.ndarray  # [n, k]; k is 0 if the dataset has none
    tasks: np.ndarray  # [n], indices


class Dataset:
    def __init__(self, source: DatasetSource | str | Path, chunk_steps: int = 1) -> None:
        """Open a folder or a Hub id, and check every number and instruction that will be used."""
        source = source if isinstance(source, DatasetSource) else DatasetSource(source)
        self.root = find_dataset(source.name)
        self._steps = chunk_steps
        with self._reading():
            self._meta = meta = read_metadata(self.root)
            self._files = sorted(self.root.glob("data/*/*.parquet"))
            sizes = (parquet.read_metadata(path).num_rows for path in self._files)
            self._file_starts = list(accumulate(sizes, initial=0))
        self._columns = source.columns(meta.features, set(meta.camera_keys) - set(meta.depth_keys))
        self._segments = [range(self._file_starts[-1])]  # of the stored frames
        if source.episodes is not None and self.count:
            self._segments = self._frames_of(source.episodes)
        if not self.count:
            raise InputError(f"{self.root} has no frames.")
        self._cameras = {key: column for key, column in self._columns.items() if key.startswith(IMAGE_PREFIX)}
        if meta.depth_keys:
            logger.warning(f"Depth maps are not used: {', '.join(meta.depth_keys)}.")
        self.joints, self.state_names = (self._names(key) for key in (ACTION, STATE))
        self.tasks, self._task_numbers = self._read_tasks(keeps_unused=source.episodes is None)
        wordings_path = self.root / PARAPHRASES_FILE
        self.paraphrases: dict[str, list[str]] = _read_extra(wordings_path, "paraphrases", dict, {})
        self.rate_hz = _read_extra(self.root / PLAN_FILE, "rate_hz", float, meta.fps)
        self.stated_delta_joints: list[int] | None = _read_extra(
            self.root / DELTA_JOINTS_FILE, "moves", list, None
        )
        self._scan()
        self.cameras = {name: image.shape for name, image in next(self.images(range(1))).items()}

    @property
    def count(self) -> int:
        return sum(map(len, self._segments))

    @property
    def ticks_a_frame(self) -> float:
        """The ticks between two frames, which is more than 1 if `collect` skipped frames."""
        return self.rate_hz / self._meta.fps

    def require_layout(self, policy: JointLayout) -> None:
        pairs = {"state": (self.state_names, policy.state), "action": (self.joints, policy.joints)}
        for what, (ours, theirs) in pairs.items():
            if theirs not in (ours, placeholder_names(len(ours))):
                raise InputError(f"The dataset's {what} is {ours}, but the policy's is {theirs}.")

    def numbers(self, span: range) -> FrameValues:
        states, tasks = (self._column(name, span) for name in (STATE, "task_index"))
        if PLAN in self._meta.features:
            plans = self._column(PLAN, span).reshape(len(span), -1, len(self.joints))
            if plans.shape[1] < self._steps:
                raise InputError(
                    f"{self.root} has plans of {plans.shape[1]} steps, but chunk_steps is {self._steps}."
                )
            chunks = plans[:, : self._steps]
        else:
            ahead = range(span.start, min(span.stop + self._steps, self.count))
            actions, episodes = (self._column(name, ahead) for name in (ACTION, "episode_index"))
            chunks = future_actions(actions, episodes[:, 0], self._steps)[: len(span)]
        labels = [self._column(name, span) for name in side_labels(self._meta.features)]
        side = np.hstack([states[:, :0], *labels])
        return FrameValues(states, chunks, side, self._task_numbers[tasks[:, 0]])

    def images(self, span: range) -> Iterator[dict[str, np.ndarray]]:
        """Yield each frame's images, uint8 [H, W, 3] by camera."""
        streams = [
            self._video(key, span) if key in self._meta.video_keys else self._stills(key, span)
            for key in self._cameras.values()
        ]
        for _ in span:
            with self._reading():
                images = [next(stream) for stream in streams]
                frame = dict(zip(map(camera_name, self._cameras), images, strict=True))
            yield frame

    def requests(self, span: range) -> Iterator[tuple[SceneObservation, str]]:
        """Yield each frame's observation and instruction."""
        numbers = self.numbers(span)
        has_environment = ENVIRONMENT_COLUMN in self._meta.features
        known = {ENVIRONMENT: self._column(ENVIRONMENT_COLUMN, span)} if has_environment else {}
        for frame, pixels in enumerate(self.images(span)):
            environment = {key: values[frame] for key, values in known.items()}
            yield (
                scene_observation(pixels, numbers.states[frame], environment),
                self.tasks[numbers.tasks[frame]],
            )

    def _scan(self) -> None:
        """Find the episodes, and keep an even sample of frames, with their state changes, for statistics."""
        digest = hashlib.sha256()
        stride = -(-self.count // _SAMPLE_FRAMES)
        for path in sorted([*self._files, *self.root.glob("videos/**/*.mp4")]):
            digest.update(str(path.stat().st_size).encode())
        digest.update(json.dumps([self.tasks, self.paraphrases, list(self._cameras.values())]).encode())
        starts = []
        samples = []
        state_changes = []
        for span in spans(self.count, _SCAN_FRAMES):
            numbers = self.numbers(span)
            is_first = self._column("frame_index", span)[:, 0] == 0
            for values in numbers:
                digest.update(values.tobytes())
            starts += (span.start + np.flatnonzero(is_first)).tolist()
            kept = np.arange(-span.start % stride, len(span), stride)
            samples.append([values[kept] for values in numbers])
            after = np.minimum(kept + 1, len(span) - 1)
            state_changes.append((numbers.states[after] - numbers.states[kept]) * ~is_first[after, None])
        self.fingerprint = digest.hexdigest()[:16]
        self.episode_starts: list[int] = sorted({0, *starts})
        self.sample = FrameValues(*map(np.concatenate, zip(*samples, strict=True)))
        self.sample_state_changes = np.concatenate(state_changes)

    def _column(self, name: str, span: range) -> np.ndarray:
        """Return a column's values [n, width], in float32 unless they are indices or times."""
        with self._reading():
            blocks = []
            for block in self._blocks(self._columns.get(name, name), span, _SCAN_FRAMES):
                count = len(block)
                while pa.types.is_nested(block.type):
                    block = block.flatten()
                blocks.append(block.to_numpy(zero_copy_only=False).reshape(count, -1))
            values = np.concatenate(blocks)
        if name.endswith("index"):
            return values
        with np.errstate(over="ignore"):
            values = values.astype(np.float64 if name == "timestamp" else np.float32)
        if len(bad := np.flatnonzero(~np.isfinite(values).all(axis=1))):
            episode, frame = (self._column(key, span)[bad[0], 0] for key in ("episode_index", "frame_index"))
            raise InputError(f"{self.root}: {name} is NaN or infinite in episode {episode}, frame {frame}.")
        return values

    def _blocks(self, name: str, span: range, size: int) -> Iterator[pa.Array]:
        """Yield the Arrow arrays that hold a column's values for `span` of the chosen frames."""
        passed = 0
        for segment in self._segments:
            if part := segment[max(0, span.start - passed) : max(0, span.stop - passed)]:
                yield from self._stored_blocks(name, part, size)
            passed += len(segment)

    def _stored_blocks(self, name: str, span: range, size: int) -> Iterator[pa.Array]:
        for path, at, end in zip(self._files, self._file_starts, self._file_starts[1:], strict=False):
            if at >= span.stop or end <= span.start:
                continue
            with parquet.ParquetFile(path, buffer_size=_READ_BYTES, pre_buffer=False) as file:
                for group in range(file.num_row_groups):
                    first = at
                    at += file.metadata.row_group(group).num_rows
                    if at <= span.start:
                        continue
                    for batch in file.iter_batches(size, [group], [name], use_threads=False):
                        if len(block := batch[0][max(0, span.start - first) : span.stop - first]):
                            yield block
                        if (first := first + len(batch)) >= span.stop:
                            return

    def _stills(self, key: str, span: range) -> Iterator[np.ndarray]:
        for block in self._blocks(key, span, _IMAGES_AT_ONCE):
            for cell in block.to_pylist():
                source = io.BytesIO(cell["bytes"]) if cell["bytes"] else self.root / cell["path"]
                yield np.array(Image.open(source).convert("RGB"))

    def _video(self, key: str, span: range) -> Iterator[np.ndarray]:
        episodes = self._column("episode_index", span)[:, 0].tolist()
        times_s = self._column("timestamp", span)[:, 0].tolist()
        for episode, frames in groupby(zip(episodes, times_s, strict=True), lambda frame: frame[0]):
            path = self.root / self._meta.get_video_file_path(episode, key)
            start_s = self._meta.episodes[episode][f"videos/{key}/from_timestamp"]
            wanted_s = [start_s + time_s for _, time_s in frames]
            for part in spans(len(wanted_s), _IMAGES_AT_ONCE):
                some_s = wanted_s[part.start : part.stop]
                decoded = decode_video_frames(path, some_s, 0.5 / self._meta.fps, "pyav", return_uint8=True)
                yield from decoded.permute(0, 2, 3, 1).contiguous().numpy()

    def _names(self, key: str) -> tuple[str, ...]:
        count = self._column(key, range(1)).shape[1]
        stored = self._meta.features[self._columns[key]].get("names")
        if names := listed_names(stored, count):
            return tuple(map(joint_name, names))
        if stored:
            logger.warning(
                f"The names of {key}, {stored}, do not fit its {count} values, so those go by their order."
            )
        return placeholder_names(count)

    def _frames_of(self, wanted: Sequence[range]) -> list[range]:
        episodes = self._column("episode_index", range(self.count))[:, 0]
        starts = np.flatnonzero(np.diff(episodes, prepend=-1)).tolist()
        bounds = pairwise([*starts, self.count])
        segments = {int(episodes[start]): range(start, stop) for start, stop in bounds}
        if absent := list(
            islice((episode for some in wanted for episode in some if episode not in segments), 1)
        ):
            raise InputError(
                f"{self.root} has no episode {absent[0]}; it has {min(segments)} to {max(segments)}."
            )
        return [segment for episode, segment in segments.items() if any(episode in some for some in wanted)]

    def _read_tasks(self, keeps_unused: bool) -> tuple[list[str], np.ndarray]:
        """Return the instructions, and each stored task_index's position among them."""
        stored = list(self._meta.tasks.sort_values("task_index").index)
        first_episodes: dict[int, int] = {}
        for span in reversed(spans(self.count, _SCAN_FRAMES)):
            numbers = self._column("task_index", span)[::-1, 0].tolist()
            episodes = self._column("episode_index", span)[::-1, 0].tolist()
            first_episodes |= dict(zip(numbers, episodes, strict=True))
        tasks = [task if isinstance(task, str) and task.strip() else NO_INSTRUCTION for task in stored]
        for number, episode in first_episodes.items():
            try:
                require_instruction(tasks[number] if 0 <= number < len(tasks) else None)
            except InputError as error:
                raise InputError(
                    f"{self.root}, episode {episode}: {error} --episodes can leave it out."
                ) from error
        blank = [episode for number, episode in first_episodes.items() if tasks[number] != stored[number]]
        if blank:
            logger.warning(f"Episodes with no instruction, such as {min(blank)}, get {NO_INSTRUCTION!r}.")
        used = [task for number, task in enumerate(tasks) if keeps_unused or number in first_episodes]
        kept = dict.fromkeys(used)
        places = {task: place for place, task in enumerate(kept)}
        return list(kept), np.array([places.get(task, -1) for task in tasks], np.int64)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except VlachunkError:
            raise
        except Exception as error:  # LeRobot, Arrow, Pillow and FFmpeg share no base class
            raise InputError(f"Cannot read the dataset {self.root}: {error}") from error


def spans(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def spread(frames: Sequence[int], limit: int) -> list[int]:
    """Return up to `limit` of the frames, evenly spaced."""
    count = min(limit, len(frames))
    return [frames[index * len(frames) // count] for index in range(count)]


def future_actions(actions: np.ndarray, episodes: np.ndarray, steps: int) -> np.ndarray:
    """Return each frame's next actions [n, steps, joints], padded with its episode's last action."""
    runs = np.cumsum(np.diff(episodes, prepend=episodes[0]) != 0)
    last = np.searchsorted(runs, runs, side="right") - 1
    return actions[np.minimum(np.arange(len(actions))[:, None] + np.arange(steps), last[:, None])]


def _read_extra[Value](path: Path, key: str, convert: Callable[[Any], Value], default: Value) -> Value:
    """Read a value from one of the files that `collect` adds."""
    if not path.exists():
        return default
    try:
        return convert(json.loads(path.read_bytes())[key])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the {key} in {path}: {error!r}") from error
