"""Recording a run as a LeRobotDataset.

A thread saves the frames and a process encodes them, outside the tick.

As a program, this is that process. It finishes its dataset when its input ends, even if the run was killed.
"""

import json
import math
import os
import shlex
import sys
import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from subprocess import Popen
from threading import Thread

import numpy as np

from vlachunk.control.background import JobThread, notify, start_thread
from vlachunk.control.binding import Binding
from vlachunk.control.trace import Hold, Tick
from vlachunk.errors import InputError, VlachunkError, WriteError
from vlachunk.files import require_empty_folder, write_json
from vlachunk.remote.process import become_child, start_child
from vlachunk.robots import spool
from vlachunk.types import ACTION, IMAGE_PREFIX, REAL_TIMES, STATE

MAX_BACKLOG_BYTES = 2**31
_MIN_VIDEO_SIDE = 64  # the encoder's
_GAP_PERIODS = 3  # between two frames, from which the dataset's even timestamps mislead
_ANOTHER = "Choose another --dataset.root or --dataset.repo_id"
_LOWEST_PRIORITY = 19
_TIMINGS = 5
_MAX_BUSY_SHARE = 0.8  # of a tick
_TRY_FIRST = "try"
_READY = b"ready\n"


class Recorder:
    """A recorder of one frame for each tick from the first action on, except in pauses."""

    def __init__(
        self,
        folder: Path,
        repo_id: str,
        binding: Binding,
        robot_type: str,
        video: bool,
        resume: bool = False,
        report: Path | None = None,
    ) -> None:
        """Start a recording. `report` is the session's report.json, whose verdicts count after a kill."""
        fps = binding.fps
        if fps != int(fps):
            raise InputError(f"A LeRobotDataset needs a whole number of frames a second, not {fps:g}.")
        self._binding = binding
        self._folder = folder.resolve()
        self._fps = fps
        self._recover = f"`vlachunk recover {shlex.quote(str(folder))}`"
        self._cameras = {
            name: shape for name, shape in binding.robot.shapes.items() if shape[2:] in ((3,), (1,))
        }
        self._max_waiting = MAX_BACKLOG_BYTES // max(1, sum(map(math.prod, self._cameras.values())))
        video &= all(min(shape[:2]) >= _MIN_VIDEO_SIDE for shape in self._cameras.values())
        settings = spool.DatasetSettings(
            repo_id=repo_id,
            fps=int(fps),
            robot_type=robot_type,
            use_videos=video,
            features=self._features(video),
        )
        self._ended_episodes = 0  # with those that the dataset had
        work = spool.work_folder(self._folder)
        self._make_room(work, settings, resume)
        video_keys = [key for key, feature in settings.features.items() if spool.is_compressed(feature)]
        self._spool = spool.SpoolWriter(work, video_keys)
        self._require_fast_compression(video_keys)
        stored = {"dataset": settings.model_dump(), "report": report and str(report.resolve())}
        write_json(work / spool.SETTINGS_FILE, spool.FORMAT | stored)

        self.frames = self._episode_frames = self._gaps = 0
        self._last_s: float | None = None
        self._saving_s = 0.0  # in all
        self._cut_short = ""  # why, if it was
        self._is_finishing = self._is_discarded = False
        self._attempt: int | None = None
        self._jobs = JobThread()
        self._is_broken = False  # whether a write has failed
        self._process = self._start_process(_TRY_FIRST)

    def await_ready(self) -> None:
        """Wait until a trial episode has been stored, and raise if it could not be."""
        assert self._process.stdout
        if (answer := self._process.stdout.readline()) != _READY:
            problem = answer.decode(errors="replace").strip() or f"Cannot start a dataset in {self._folder}."
            raise InputError(f"{problem} {_ANOTHER}.")
        start_thread(self._watch, self._process)

    def add(self, tick: Tick) -> None:
        """Add a tick's frame. Raise a WriteError, which ends the run, once frames can no longer be saved."""
        if self._jobs.backlog > self._max_waiting:
            is_encoding = self._spool.encoding_s > self._saving_s / 2
            self._cut(f"{'compressing the frames' if is_encoding else 'the disk'} fell too far behind")
        if self._cut_short:
            raise WriteError(f"The run ends, since its recording has: {self._cut_short}.")
        if tick.hold is Hold.HANDING_OVER:  # a gap that the operator asked for
            self._last_s = None
        has_wrong_reading = tick.hold in (Hold.FROZEN_CAMERA, Hold.STRAYED)
        if tick.action is None or tick.reading is None or tick.paused or has_wrong_reading:
            return
        if self._last_s is not None and tick.time_s - self._last_s > _GAP_PERIODS / self._fps:
            self._gaps += 1
            if self._gaps == 1:
                notify(f"The recording has a gap of {tick.time_s - self._last_s:.1f} s. {self._real_times}")
        state = np.array([tick.reading[key] for key in self._binding.state_keys], np.float32)
        images = {IMAGE_PREFIX + name: np.array(tick.reading[name]) for name in self._cameras}
        frame = images | {
            STATE: state,
            ACTION: tick.action,
            "task": tick.task,
            spool.WALL_TIME: tick.wall_time_s,
            spool.ATTEMPT: self._attempt,
            spool.DRAFTED: tick.drafted,
            spool.INTERVENTION: tick.intervention,
        }
        self._jobs.put(self._save, self._spool.add, frame)
        self._last_s = tick.time_s
        self.frames += 1
        self._episode_frames += 1

    def begin_episode(self, attempt: int) -> None:
        self.end_episode()
        self._attempt = attempt

    @property
    def episodes(self) -> int:
        """The number of episodes in the dataset, counting the current one unless it is empty or discarded."""
        return self._ended_episodes + bool(self._episode_frames and not self._is_discarded)

    def flush(self) -> None:
        """Wait until every frame so far is saved."""
        self._jobs.wait()

    def judge(self, verdict: str) -> None:
        """Give the current episode one of `spool.VERDICTS`. A later one replaces it, until `end_episode`."""
        self._jobs.put(self._save, self._spool.judge, verdict)
        self._is_discarded = verdict == spool.DISCARD

    def end_episode(self) -> None:
        self._jobs.put(self._save, self._spool.end_episode)
        self._ended_episodes = self.episodes
        self.frames -= self._episode_frames if self._is_discarded else 0
        self._is_discarded = False
        self._last_s = None
        self._episode_frames = 0

    def finish(self) -> str:
        """Wait for the dataset to be whole, and say what became of it."""
        self.end_episode()
        self._jobs.wait()
        self._jobs.close()
        self._spool.close()
        self._is_finishing = True
        if _finish(self._process) and _finish(self._start_process()):
            raise VlachunkError(f"The recorder failed. Its frames are kept, and {self._recover} tries again.")
        if self._cut_short:
            raise VlachunkError(f"The recording in {self._folder} ends early, as {self._cut_short}.")
        if not self.frames:
            return "Nothing was recorded."
        gaps = f" Gaps between frames: {self._gaps}. {self._real_times}" if self._gaps else ""
        return f"Recorded {self.frames} frames in {self._folder}.{gaps}"

    @property
    def _notes(self) -> Path:
        return (self._folder / REAL_TIMES).parent

    @property
    def _real_times(self) -> str:
        return f"LeRobot's timestamps are even; the real times are in {self._notes}."

    def _make_room(self, work: Path, settings: spool.DatasetSettings, resume: bool) -> None:
        if spool.is_unfinished(work) and (not resume or _finish(self._start_process())):
            raise InputError(f"{work} holds an unfinished recording. Finish it with {self._recover}.")
        info_path = self._folder / "meta" / "info.json"
        if not info_path.exists() or not resume:
            adding = ", give --resume=true to add to it" if info_path.exists() else ""
            return require_empty_folder(self._folder, _ANOTHER + adding)
        try:
            info = json.loads(info_path.read_bytes())
            self._ended_episodes = int(info["total_episodes"])
            stored = {key: info[key] for key in ("fps", "robot_type")}
            for key in self._cameras:  # they are stored as the dataset stores them, by its own encoder
                if theirs := info["features"].get(IMAGE_PREFIX + key):
                    settings.features[IMAGE_PREFIX + key] |= {
                        "dtype": theirs["dtype"],
                        "info": theirs.get("info"),
                    }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{info_path} is damaged: {error!r}") from error
        settings.use_videos = any(feature["dtype"] == "video" for feature in settings.features.values())
        for key, value in stored.items():
            if value != (ours := getattr(settings, key)):
                raise InputError(f"The {key} of {self._folder} is {value}, not {ours}. {_ANOTHER}.")
        # A dataset from before we recorded depth goes on without it.
        for name in [name for name, shape in self._cameras.items() if shape[2] == 1]:
            if IMAGE_PREFIX + name not in info["features"]:
                notify(f"{self._folder} has no {name}, so that depth is not recorded.")
                del self._cameras[name], settings.features[IMAGE_PREFIX + name]
        if lacks := [key for key in spool.MARKS if key not in info["features"]]:
            notify(f"{self._folder} has no {', '.join(lacks)}, so those marks go to {self._notes} only.")
        for key in lacks:
            del settings.features[key]

    def _features(self, video: bool) -> dict[str, spool.Feature]:
        kind = "video" if video else "image"
        axes = ["height", "width", "channels"]
        joints = {STATE: self._binding.state_keys, ACTION: self._binding.action_keys}
        features: dict[str, spool.Feature] = {}
        for name, shape in self._cameras.items():
            features[IMAGE_PREFIX + name] = {"dtype": kind, "shape": shape, "names": axes}
        for key, keys in joints.items():
            features[key] = {"dtype": "float32", "shape": (len(keys),), "names": list(keys)}
        return features | {key: spool.Feature(dtype="bool", shape=(1,), names=None) for key in spool.MARKS}

    def _require_fast_compression(self, keys: list[str]) -> None:
        """Time the compression of frames that have a camera's noise."""
        rng = np.random.default_rng(0)
        shapes = {key: self._cameras[key.removeprefix(IMAGE_PREFIX)] for key in keys}
        frame = {key: rng.integers(124, 132, shape, np.uint8) for key, shape in shapes.items()}
        seconds = min(timeit.repeat(lambda: self._spool.compress(frame), number=1, repeat=_TIMINGS))
        self._spool.encoding_s = 0.0
        if seconds > _MAX_BUSY_SHARE / self._fps:
            self._spool.close()
            raise InputError(
                f"This machine takes {1000 * seconds:.0f} ms to compress one frame from each camera, and a "
                f"tick lasts {1000 / self._fps:.0f} ms, so the recording would fall behind. Give the cameras "
                "a lower width and height, or record fewer of them."
            )

    def _start_process(self, *options: str) -> Popen[bytes]:
        return start_child(__name__, os.fspath(self._folder), *options, threads=1)

    def _watch(self, process: Popen[bytes]) -> None:
        code = process.wait()
        if not self._is_finishing:
            notify(
                f"The recorder's process ended, with exit code {code}. Frames are still being saved, "
                "and the dataset will be written from them after the run."
            )

    def _save[*Values](self, write: Callable[[*Values], None], *values: *Values) -> None:
        started_s = time.perf_counter()
        try:
            if not self._is_broken:
                write(*values)
                self._saving_s += time.perf_counter() - started_s
        except Exception as error:  # a full disk, or a frame that is no image
            self._is_broken = True
            self._cut(f"a frame could not be saved: {error}")

    def _cut(self, cause: str) -> None:
        """End the recording, since a missing frame would give every later one a wrong timestamp."""
        self._cut_short = self._cut_short or cause


def _finish(process: Popen[bytes]) -> int:
    process.communicate()
    return process.returncode


def main(folder: str, *options: str) -> int:
    ready = become_child("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGTSTP")
    spool.silence_libraries()

    from vlachunk.robots.recording import NoRecordingError, locked, try_recording, write_dataset

    (parent := Thread(target=os.read, args=(0, 1), daemon=True)).start()
    try:
        with locked(work := spool.work_folder(Path(folder)), waits=True) as settings:
            answer = _READY
            try:
                if _TRY_FIRST in options:
                    try_recording(work, Path(folder), settings)
            except InputError as error:
                answer = " ".join(str(error).splitlines()).rstrip(".").encode(errors="replace") + b".\n"
            with suppress(BrokenPipeError), ready:
                ready.write(answer)
            _lower_priority()  # not before the imports, which the run waits for
            write_dataset(work, Path(folder), settings, parent.is_alive)
    except NoRecordingError:  # the process that it waited for has finished it
        pass
    except (VlachunkError, OSError) as error:
        print(f"The recorder stopped: {error}", file=sys.stderr)
        return 2
    return 0


def _lower_priority() -> None:
    if hasattr(os, "nice"):
        os.nice(_LOWEST_PRIORITY)
    if hasattr(os, "SCHED_IDLE"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
