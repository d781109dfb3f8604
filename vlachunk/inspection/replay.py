"""What another policy would have done, asked about a run's recorded frames. The robot never followed it."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from tqdm import tqdm

from vlachunk.control.binding import bind
from vlachunk.control.runners import BasePolicy
from vlachunk.control.safety import Safety
from vlachunk.errors import ChunkError, InputError, logger
from vlachunk.hardware import RobotSpec
from vlachunk.inspection.frames import RecordedFrames
from vlachunk.inspection.trace import RunTrace
from vlachunk.spec import REPLAN_TICKS
from vlachunk.training.dataset import spread


def replay(
    trace: RunTrace,
    policy: BasePolicy,
    recorded_frames: RecordedFrames,
    max_requests: int,
    rename_map: Mapping[str, str] | None,
) -> np.ndarray:
    """Return the policy's actions [ticks, joints]: each chunk up to the next request, and NaN elsewhere."""
    dataset = recorded_frames.dataset
    by_time = {time_s: tick for tick, time_s in enumerate(trace["wall_time_s"].tolist())}
    times_s = recorded_frames.times_s.tolist()
    ticks = {frame: by_time[time_s] for frame, time_s in enumerate(times_s) if time_s in by_time}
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
    frames = spread(list(ticks)[::REPLAN_TICKS], max_requests)
    for frame in tqdm(frames, "replay", unit="chunk", mininterval=1):
        seen, task = next(dataset.requests(range(frame, frame + 1)))
        reading = dict(zip(dataset.state_names, seen["agent_pos"].tolist(), strict=True)) | seen["pixels"]
        policy.reset()
        with suppress(ChunkError):
            rows = policy.predict(reader.for_policy(reader.read(reading, 0.0)), task).actions
            tick = ticks[frame]
            count = int((trace["attempt"][tick : tick + len(rows)] == trace["attempt"][tick]).sum())
            actions[tick : tick + count, columns] = rows[:count]
    return actions
