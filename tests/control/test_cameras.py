"""A camera that has stopped holds the robot, and a working one does not."""

import numpy as np
import pytest
from fakes import TICK_S, Arm, Fixed, latencies

from vlachunk import Chunk, Executor, Safety, VlachunkError

KEYS = ("left.pos", "right.pos")
SAFETY = Safety(max_step=5, return_to_start=False)
TABLE = np.random.default_rng(0).integers(0, 200, (96, 128, 3), np.uint8)


class Sweeping(Fixed):
    """It moves the joints that `moving(seconds)` marks with a 1."""

    def __init__(self, clock, moving):
        super().__init__([])
        self.clock, self.moving = clock, moving

    def predict(self, observation, task):
        way = np.outer(np.arange(1, 31), self.moving(self.clock.now()))
        return Chunk((observation["agent_pos"] + way).astype(np.float32))


def film(frame_at, moving=lambda time_s: (1, 1), seconds=(8,)):
    """Returns the times of the ticks that moved the robot, and of those that a frozen camera held."""
    arm, clock = Arm(KEYS), latencies(0)
    arm.observation_features["top"] = TABLE.shape
    arm.on_read = lambda: arm.frames.update(top=frame_at(clock.now(), arm.pose))
    times_s = {None: [], "frozen camera": []}
    executor = Executor(Sweeping(clock, moving), arm, clock=clock, safety=SAFETY)
    for length_s in seconds:
        executor.run("go", length_s, on_tick=lambda tick: times_s[tick.hold].append(clock.now()))
    return times_s.values()


def with_a_speck(position):
    """A noiseless view, in which the arm covers four pixels."""
    frame = TABLE.copy()
    frame[4:6, (left := int(position) % 126) : left + 2] = 255
    return frame


def noisy(time_s):
    return TABLE + np.random.default_rng(round(time_s / TICK_S)).integers(0, 3, TABLE.shape, np.uint8)


def freezing(frame_at, at_s):
    kept = []

    def frozen(time_s, pose):
        kept[:] = [frame_at(time_s, pose)] if time_s <= at_s else kept
        return kept[0]

    return frozen


@pytest.mark.parametrize("at_s", [0, 0.2, 2, 3.1])
@pytest.mark.parametrize(
    "frame_at",
    [lambda time_s, pose: noisy(time_s), lambda time_s, pose: with_a_speck(pose["left.pos"])],
    ids=["noisy", "compressed"],
)
def test_a_camera_that_freezes_in_or_before_any_episode_holds_the_robot_within_2_s(frame_at, at_s):
    moved_s, held_s = film(freezing(frame_at, at_s), seconds=(3, 5))
    assert max(moved_s) < at_s + 2 and min(held_s) > at_s + 0.8


@pytest.mark.parametrize(
    ("frame_at", "moving"),
    [
        (lambda time_s, pose: with_a_speck(pose["left.pos"]), lambda time_s: (1, 1)),
        (lambda time_s, pose: np.roll(TABLE, int(pose["left.pos"]), 1), lambda time_s: (time_s < 2, 1)),
        (
            lambda time_s, pose: np.roll(TABLE, int(pose["left.pos"]), 1),
            lambda time_s: (not 2 < time_s < 6, 0),
        ),
        (lambda time_s, pose: noisy(time_s // 0.5), lambda time_s: (1, 1)),
        (lambda time_s, pose: np.zeros_like(TABLE), lambda time_s: (1, 1)),
    ],
    ids=["a small arm", "the other arm's wrist", "a wrist that rests", "at 2 Hz", "a placeholder"],
)
def test_a_working_camera_does_not(frame_at, moving):
    assert list(film(frame_at, moving))[1] == []


def test_a_camera_that_stays_frozen_is_named_in_the_fault():
    with pytest.raises(VlachunkError, match="'top' stayed frozen"):
        film(lambda time_s, pose: TABLE, seconds=(30,))
