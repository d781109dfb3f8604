"""What another policy would have done, asked about a run's recorded frames. The robot never followed it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from tqdm import tqdm

from vlachunk.control.binding import bind
from vlachunk.control.runners import BasePolicy
from vlachunk.control.safety import Safety
from vlachunk.errors import ChunkError, InputError, logger
from vlachunk.hardware import RobotSpec
from vlachunk.inspection.trace import RunTrace
from vlachunk.robots.spool import WALL_TIME
from vlachunk.spec import REPLAN_TICKS
from vlachunk.training.dataset import Dataset, spread
from vlachunk.types import REAL_TIMES


def replay(
    trace: RunTrace,
    policy: BasePolicy,
    source: Path,
    most_requests: int,
    rename_map: Mapping[str, str] | None,
) -> np.ndarray:
    """Its actions [ticks, joints]: each chunk's rows up to the next request, and NaN elsewhere."""
    dataset = Dataset(source)
    ticks = dict(_ticks_of_frames(trace, dataset))
    if not ticks:
        raise InputError(f"{dataset.root} holds no frame of this run. Give the dataset that it recorded.")
    parts = trace.joints, dataset.state_names, dataset.cameras
    recorded = RobotSpec(*parts, differences=(), is_simulated=True)
    binding = bind(policy.spec, recorded, dataset.rate_hz, Safety(), rename_map)
    if binding.order_notice:
        logger.warning(binding.order_notice)
    columns = [trace.joints.index(key) for key in binding.action_keys]
    actions = np.full_like(trace["action"], np.nan)
    reader = binding.make_reader()
    frames = spread(list(ticks)[::REPLAN_TICKS], most_requests)
    for frame in tqdm(frames, "replay", unit="chunk", mininterval=1):
        seen, task = next(dataset.requests(range(frame, frame + 1)))
        reading = dict(zip(dataset.state_names, seen["agent_pos"].tolist(), strict=True)) | seen["pixels"]
        policy.reset()
        with suppress(ChunkError):
            rows = policy.predict(reader.for_policy(reader.read(reading, 0.0)), task).actions
            tick = ticks[frame]
            count = int((trace["episode"][tick : tick + len(rows)] == trace["episode"][tick]).sum())
            actions[tick : tick + count, columns] = rows[:count]
    return actions


def _ticks_of_frames(trace: RunTrace, dataset: Dataset) -> Iterator[tuple[int, int]]:
    """A frame and its tick have the same time of day."""
    ticks = {time_s: tick for tick, time_s in enumerate(trace["wall_time_s"].tolist())}
    for episode, start in enumerate(dataset.episode_starts):
        if (path := dataset.root / REAL_TIMES.format(episode)).exists():
            try:
                times_s = json.loads(path.read_bytes())[WALL_TIME]
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{path} is damaged: {error!r}") from error
            yield from ((frame, ticks[each]) for frame, each in enumerate(times_s, start) if each in ticks)
