"""Recordings of one joint and one camera, in which each frame is known by its value."""

import numpy as np
from lerobot.datasets import LeRobotDataset

from vlachunk import Safety
from vlachunk.control.binding import bind
from vlachunk.control.trace import Tick
from vlachunk.hardware import RobotSpec
from vlachunk.robots.recorder import Recorder
from vlachunk.spec import PolicySpec

IMAGE = "observation.images.top"


def start(folder, side=8, resume=False, fps=30, cameras=None, report=None):
    robot = RobotSpec(["a.pos"], ["a.pos"], cameras or {"top": (side, side, 3)})
    binding = bind(PolicySpec(), robot, fps, Safety())
    return Recorder(folder, "local/test", binding, "test", video=True, resume=resume, report=report)


def record(recorder, values, side=8, late_from=np.inf, **frames):
    for index, value in enumerate(values):
        reading, at_s = {"a.pos": value, "top": np.full((side, side, 3), value, np.uint8)}, index / 30
        at_s += 0.8 * (index >= late_from)
        tick = Tick(
            index,
            at_s,
            0,
            np.float32([value]),
            0,
            0,
            0,
            0,
            False,
            (),
            reading=reading | frames,
            task="go",
            wall_time_s=at_s,
        )
        recorder.add(tick)


def read(folder):
    dataset = LeRobotDataset("local/test", folder)
    return [
        (int(frame["episode_index"]), int(frame["action"]), round(255 * float(frame[IMAGE].mean())))
        for frame in dataset
    ]


def cut_the_power(recorder):
    recorder._jobs.wait()
    recorder._jobs.close()
    recorder._is_finishing = True
    recorder._process.kill()
    recorder._process.communicate()
