"""Records a run as a LeRobotDataset. A thread saves its frames and a process encodes them, off the tick.

As a program, this is that process. It finishes its dataset when its input ends, even if the run was killed.
"""

import json
import math
import os
import shlex
import sys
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
from vlachunk.files import Json, require_vacant, write_json
from vlachunk.remote.process import become_child, start_child
from vlachunk.robots import spool
from vlachunk.types import ACTION, IMAGE_PREFIX, REAL_TIMES, STATE

MAX_BACKLOG_BYTES = 2**31
_LEAST_VIDEO_SIDE = 64  # the encoder's
_GAP_PERIODS = 3  # between two frames, from which the dataset's even timestamps mislead
_ANOTHER = "Choose another --dataset.root or --dataset.repo_id"
_LEAST_PRIORITY = 19


class Recorder:
    """A frame for each tick from the first action on, bar pauses, under the robot's own names."""

    def __init__(
        self,
        folder: Path,
        repo_id: str,
        binding: Binding,
        robot_type: str,
        video: bool,
        resume: bool = False,
    ) -> None:
        fps = binding.fps
        if fps != int(fps):
            raise InputError(f"A LeRobotDataset needs a whole number of frames a second, not {fps:g}.")
        self._binding = binding
        self._folder = folder.resolve()
        self._fps = fps
        self._recover = f"`vlachunk recover {shlex.quote(str(folder))}`"
        self._cameras = {name: shape for name, shape in binding.robot.shapes.items() if shape[2:] == (3,)}
        self._most_waiting = MAX_BACKLOG_BYTES // max(1, sum(map(math.prod, self._cameras.values())))
        video &= all(min(shape[:2]) >= _LEAST_VIDEO_SIDE for shape in self._cameras.values())
        settings = {"repo_id": repo_id, "fps": int(fps), "robot_type": robot_type, "use_videos": video}
        settings["features"] = features = self._features(video)
        work = spool.work_folder(self._folder)
        self._make_room(work, settings, resume)
        write_json(work / spool.SETTINGS_FILE, spool.FORMAT | {"dataset": settings})

        self.frames = self._episode_frames = self._gaps = 0
        self._last_s: float | None = None
        self._cut_short = ""  # why, if it was
        self._is_finishing = self._is_discarded = False
        video_keys = [key for key, each in features.items() if each["dtype"] == "video"]
        self._spool = spool.SpoolWriter(work, video_keys)
        self._jobs = JobThread()
        self._is_broken = False  # whether a write has failed
        self._process = self._start_process()

    def await_ready(self) -> None:
        assert self._process.stdout
        if not self._process.stdout.readline():
            raise VlachunkError(f"The recorder could not start a dataset in {self._folder}.")
        start_thread(self._watch, self._process)

    def add(self, tick: Tick) -> None:
        """It raises once frames can no longer be saved, and so ends the run."""
        if self._jobs.backlog > self._most_waiting:
            self._cut("the disk fell too far behind")
        if self._cut_short:
            raise WriteError(f"The run ends, since its recording has: {self._cut_short}.")
        if tick.hold is Hold.HANDING_OVER:  # a gap that the operator asked for
            self._last_s = None
        is_false = tick.hold in (
            Hold.FROZEN_CAMERA,
            Hold.STRAYED,
        )  # the reading, which no policy should learn from
        if tick.action is None or tick.reading is None or tick.paused or is_false:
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
            spool.DRAFTED: tick.drafted,
            spool.INTERVENTION: tick.intervention,
        }
        self._jobs.put(self._save, self._spool.add, frame)
        self._last_s = tick.time_s
        self.frames += 1
        self._episode_frames += 1

    def judge(self, verdict: str) -> None:
        """One of `spool.VERDICTS`, for the episode so far. A later one replaces it, until `end_episode`."""
        self._jobs.put(self._save, self._spool.judge, verdict)
        self._is_discarded = verdict == spool.DISCARD

    def end_episode(self) -> None:
        self._jobs.put(self._save, self._spool.end_episode)
        self.frames -= self._episode_frames if self._is_discarded else 0
        self._is_discarded = False
        self._last_s = None
        self._episode_frames = 0

    def finish(self) -> str:
        """Wait for the dataset to be whole, and say what became of it."""
        self.end_episode()
        self._jobs.wait()
        self._jobs.close()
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

    def _make_room(self, work: Path, settings: Json, resume: bool) -> None:
        if spool.is_unfinished(work) and (not resume or _finish(self._start_process())):
            raise InputError(f"{work} holds an unfinished recording. Finish it with {self._recover}.")
        info_path = self._folder / "meta" / "info.json"
        if not info_path.exists() or not resume:
            adding = ", give --resume=true to add to it" if info_path.exists() else ""
            return require_vacant(self._folder, _ANOTHER + adding)
        try:
            info = json.loads(info_path.read_bytes())
            stored = {key: info[key] for key in ("fps", "robot_type")} | _layout(info["features"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{info_path} is damaged: {error!r}") from error
        ours = {key: settings[key] for key in ("fps", "robot_type")} | _layout(settings["features"])
        for key in sorted(stored.keys() | ours.keys()):
            if stored.get(key) != ours.get(key):
                raise InputError(
                    f"The {key} of {self._folder} is {stored.get(key)}, not {ours.get(key)}. {_ANOTHER}."
                )
        if lacks := [key for key in spool.MARKS if key not in info["features"]]:
            notify(f"{self._folder} has no {', '.join(lacks)}, so those marks go to {self._notes} only.")
            settings["features"] = {
                key: each for key, each in settings["features"].items() if key not in lacks
            }

    def _features(self, video: bool) -> Json:
        kind = "video" if video else "image"
        axes = ["height", "width", "channels"]
        joints = {STATE: self._binding.state_keys, ACTION: self._binding.action_keys}
        features: Json = {}
        for name, shape in self._cameras.items():
            features[IMAGE_PREFIX + name] = {"dtype": kind, "shape": shape, "names": axes}
        for key, keys in joints.items():
            features[key] = {"dtype": "float32", "shape": [len(keys)], "names": list(keys)}
        return features | {key: {"dtype": "bool", "shape": [1], "names": None} for key in spool.MARKS}

    def _start_process(self) -> Popen[bytes]:
        return start_child(__name__, os.fspath(self._folder), threads=1)

    def _watch(self, process: Popen[bytes]) -> None:
        code = process.wait()
        if not self._is_finishing:
            notify(
                f"The recorder's process ended, with exit code {code}. Frames are still being saved, "
                "and the dataset will be written from them after the run."
            )

    def _save[*Values](self, write: Callable[[*Values], None], *values: *Values) -> None:
        try:
            if not self._is_broken:
                write(*values)
        except Exception as error:  # a full disk, or a frame that is no image
            self._is_broken = True
            self._cut(f"a frame could not be saved: {error}")

    def _cut(self, cause: str) -> None:
        """A frame that was left out would misdate every later one, so the recording ends here."""
        self._cut_short = self._cut_short or cause


def _finish(process: Popen[bytes]) -> int:
    process.communicate()
    return process.returncode


def _layout(features: Json) -> Json:
    return {
        key: [each["dtype"], list(each["shape"]), list(each["names"] or ())]
        for key, each in features.items()
        if key.startswith((ACTION, "observation."))
    }


def main(folder: str) -> int:
    ready = become_child("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGTSTP")
    spool.quieten_libraries()

    from vlachunk.robots.recording import NoRecordingError, locked, write_dataset

    (parent := Thread(target=os.read, args=(0, 1), daemon=True)).start()
    try:
        with locked(work := spool.work_folder(Path(folder)), waits=True) as settings:
            with suppress(BrokenPipeError), ready:
                ready.write(b"ready\n")
            _give_way()  # not before the imports, which the run waits for
            write_dataset(work, Path(folder), settings, parent.is_alive)
    except NoRecordingError:  # the process that it waited for has finished it
        pass
    except (VlachunkError, OSError) as error:
        print(f"The recorder stopped: {error}", file=sys.stderr)
        return 2
    return 0


def _give_way() -> None:
    if hasattr(os, "nice"):
        os.nice(_LEAST_PRIORITY)
    if hasattr(os, "SCHED_IDLE"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
