"""Records a run as a LeRobotDataset. A process of its own does the work, so that no tick waits for it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import IO, Any

import numpy as np

from vlachunk.control.binding import Binding
from vlachunk.control.report import Tick
from vlachunk.errors import VlachunkError
from vlachunk.files import require_vacant
from vlachunk.serving.children import start_child
from vlachunk.serving.wire import write_message
from vlachunk.types import ACTION, IMAGE_PREFIX, STATE

MAX_BACKLOG_BYTES = 2**31
END_OF_EPISODE = "end"
_LEAST_VIDEO_SIDE = 64  # the encoder's


class Recorder:
    """A frame for each tick from the first action on, under the robot's own names."""

    def __init__(
        self, folder: Path, repo_id: str, binding: Binding, robot_type: str, fps: float, video: bool
    ) -> None:
        require_vacant(folder)
        if fps != int(fps):
            raise VlachunkError(f"A LeRobotDataset needs a whole number of frames a second, not {fps:g}.")
        self._binding, self._folder, self.frames = binding, folder, 0
        self._cameras = {name: shape for name, shape in binding.shapes.items() if shape[2:] == (3,)}
        frame_bytes = sum(int(np.prod(shape)) for shape in self._cameras.values())
        self._most_waiting = MAX_BACKLOG_BYTES // max(1, frame_bytes)
        self._queue: SimpleQueue[Any] = SimpleQueue()
        self._fell_behind = False
        video &= all(min(shape[:2]) >= _LEAST_VIDEO_SIDE for shape in self._cameras.values())
        settings = {"repo_id": repo_id, "fps": int(fps), "robot_type": robot_type, "use_videos": video}
        arguments = os.fspath(folder), json.dumps(settings | {"features": self._features(video)})
        self._process = start_child("vlachunk.robots.recorder_process", *arguments, threads=1)
        self._writer = Thread(target=self._write, args=(self._process.stdin,), daemon=True)
        self._writer.start()

    def await_ready(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            if not pipe.readline():
                raise VlachunkError(f"The recorder could not start a dataset in {self._folder}.")

    def add(self, tick: Tick, task: str) -> None:
        # A gap would misdate every later frame, so a recording that falls too far behind ends there.
        self._fell_behind |= self._queue.qsize() > self._most_waiting
        if tick.action is None or tick.reading is None or self._fell_behind:
            return
        state = np.array([tick.reading[key] for key in self._binding.state_keys], np.float32)
        images = {IMAGE_PREFIX + name: np.array(tick.reading[name]) for name in self._cameras}
        self._queue.put(images | {STATE: state, ACTION: tick.action, "task": task})
        self.frames += 1

    def end_episode(self) -> None:
        self._queue.put(END_OF_EPISODE)

    def finish(self) -> str:
        """Wait for the dataset to be whole, and say what became of it."""
        self._queue.put(None)
        self._writer.join()
        if self._process.wait():
            raise VlachunkError(f"The recorder failed. Whatever it had written is beside {self._folder}.")
        if not self.frames:
            return "Nothing was recorded, as no action was taken."
        cut = " It ends early, as writing fell too far behind." if self._fell_behind else ""
        return f"Recorded {self.frames} frames in {self._folder}.{cut}"

    def _features(self, video: bool) -> dict[str, Any]:
        kind, axes = "video" if video else "image", ["height", "width", "channels"]
        joints = {STATE: self._binding.state_keys, ACTION: self._binding.action_keys}
        return {
            IMAGE_PREFIX + name: {"dtype": kind, "shape": shape, "names": axes}
            for name, shape in self._cameras.items()
        } | {key: {"dtype": "float32", "shape": [len(keys)], "names": keys} for key, keys in joints.items()}

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(BrokenPipeError), pipe:  # `finish` reports it
            while (message := self._queue.get()) is not None:
                write_message(pipe, message)
