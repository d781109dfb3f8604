"""Where the robot is, by its own readings, and whether those can be trusted.

Real joints lag behind their commands, sag under load and get blocked, and now and then a reading is wrong.
This works on plain floats: after a tick's sleep, each NumPy call costs 20 us.
"""

import math

from vlachunk.control.binding import Binding, Joint
from vlachunk.observations import RobotObservation

DOUBT_S = 0.25  # for which a surprising reading must last before it is believed
_REST_S = 0.15  # without motion
_SPEED_DECAY = 0.9  # at each reading


class JointTracker:
    """Follows one measured joint. Values are in the robot's unit."""

    def __init__(self, joint: Joint, position: float, time_s: float, fps: float, is_exact: bool) -> None:
        """Start at `position`. Every reading is believed if `is_exact`, or if there is no speed limit."""
        self.joint = joint
        self.position = position  # the last reading that was believed
        self.reading = position  # the last one of all
        self.is_trusted = True  # whether the commands can explain that reading
        self.doubted_s: float | None = None  # since when the readings have not been believed
        self.command = math.nan  # the one in force
        self.sag = 0.0  # the command less the position, when the joint last came to rest
        self.is_at_rest = True
        self._period_s = 1 / fps
        self._tolerance = math.inf if is_exact or joint.max_step == math.inf else joint.tolerance
        self._noise = joint.tolerance if joint.is_gripper else joint.noise  # a soft object yields a little
        self._slack = max(joint.max_step, joint.max_sag)
        self._max_leap = joint.max_step + self._slack  # between two readings
        self._read_s = self._believed_s = time_s
        self._velocity = 0.0  # per second
        self._speed = 0.0  # the highest of late
        self._has_lagged = False  # ever, behind a command
        self._is_possible = False  # whether the doubted readings could be true
        self._gap = 0.0  # the command less the position, as far as our own commands opened it
        self._sagged_s = -math.inf  # when the sag was measured
        self._moved_s = -math.inf
        self._moved_to = position
        self._commanded_s = -math.inf  # when the command last changed by more than noise
        self._commanded_to = math.nan
        self._has_new_command = False  # since the joint last came to rest

    @property
    def has_moved(self) -> bool:
        """Whether the reading has ever changed. If not, it may be a placeholder."""
        return self._moved_s > -math.inf

    @property
    def is_displaced(self) -> bool:
        """Whether something other than our commands has moved the joint."""
        ends = self.command - self.sag, self.command - self._gap
        distance = max(_distance_outside(self.reading, *ends), _distance_outside(self.position, *ends))
        return distance > 2 * self.joint.max_step

    @property
    def is_far_behind(self) -> bool:
        return abs(self.command - self.sag - self.position) > self._max_leap and not self.joint.is_gripper

    def set_command(self, command: float) -> None:
        if command != self.command:
            self.command = command
            self._gap = command - self.position
        if not abs(command - self._commanded_to) <= self._noise:
            self._commanded_s = self._read_s
            self._commanded_to = command
            self._has_new_command = True

    def measure(self, reading: float, time_s: float, may_be_moved_by_hand: bool) -> None:
        """Take a reading. One that the joint's speed or command does not explain must last to be believed."""
        elapsed_s = max(time_s - self._read_s, self._period_s)
        since_last = abs(reading - self.reading)
        self.reading = reading
        self._read_s = time_s
        change = abs(reading - self.position)
        reach = self._tolerance + self._speed * min(elapsed_s, 2 * self._period_s)
        goal = self.position if math.isnan(self.command) else self.command - self.sag
        self._has_lagged = self._has_lagged or abs(reading - goal) > self.joint.noise
        if change <= reach or (change <= self._max_leap and abs(reading - goal) <= self._tolerance):
            return self._believe()

        off_course = _distance_outside(reading, self.position, goal)
        self.is_trusted = off_course <= reach + self._slack
        max_leap = self._max_leap * elapsed_s / self._period_s
        if self.doubted_s is None or since_last > self._max_leap:
            self.doubted_s = time_s
            self._is_possible = (change <= max_leap or may_be_moved_by_hand) and self.joint.can_reach(reading)
        elif self._is_possible or self.is_trusted:
            heads_for_goal = (reading - self.position) * (goal - self.position) > 0
            is_speeding_up = heads_for_goal and off_course <= self.joint.max_sag and change <= 2 * max_leap
            if is_speeding_up or time_s - self.doubted_s >= DOUBT_S:
                self._believe()

    def estimate(self, now_s: float) -> float:
        """Return where the joint is by now, if it has gone on towards its command since it was measured."""
        position = self.position
        remaining = self.command - self.sag - position
        age_s = now_s - self._believed_s
        is_approaching = not self.is_at_rest and remaining * self._velocity > 0
        is_blocked = self.is_at_rest and self.is_far_behind
        is_unknown = age_s > DOUBT_S and not (is_approaching or is_blocked)  # so its command is safest
        if not math.isnan(remaining) and (is_unknown or (self.has_moved and not self._has_lagged)):
            return position + remaining
        if remaining * (self.reading - position) > 0 and abs(self.reading - position) <= self.joint.max_step:
            return self.reading  # it has just set off, so that this reading is not yet believed
        covered = min(abs(remaining), abs(self._velocity) * age_s) if is_approaching else 0.0
        return position + math.copysign(covered, remaining)

    def holding_command(self, position: float) -> float:
        """Return the command that keeps the joint at this position.

        A joint at rest goes on carrying its load, and a gripper keeps its grip. A blocked one stops pushing.
        """
        command = position + self.sag
        if math.isnan(self.command):
            return command
        if abs(self.command - command) <= self.joint.noise:
            return self.command
        push = max(0.0, abs(self._gap) - abs(self.sag))
        is_loaded = self._is_steady and abs(self._gap) <= self.joint.max_sag
        if not (is_loaded or (self.joint.is_gripper and self.is_at_rest)):
            push = min(push, self.joint.tolerance / 2)
        return min(max(self.command, command - push), command + push)

    @property
    def _is_steady(self) -> bool:
        """Whether neither the joint nor its command has changed for a while."""
        return self.is_at_rest and self._believed_s - self._commanded_s >= _REST_S

    def _believe(self) -> None:
        position = self.reading
        time_s = self._read_s
        self._velocity = (position - self.position) / max(time_s - self._believed_s, self._period_s)
        self._speed = max(abs(self._velocity), _SPEED_DECAY * self._speed)
        self.position = position
        self._believed_s = time_s
        self.doubted_s = None
        self.is_trusted = True
        gap = self.command - position
        if gap * self._gap < self._gap**2:
            self._gap = gap if gap * self._gap > 0 else 0.0
        if abs(position - self._moved_to) > self._noise:
            self._moved_s = time_s
            self._moved_to = position
        self.is_at_rest = time_s - self._moved_s >= _REST_S
        if abs(gap) > 2 * self.joint.max_sag and self._sagged_s > self._moved_s and self._has_new_command:
            self.sag = 0.0  # what stopped it short was an obstacle
        elif self._is_steady and not self.joint.is_gripper:
            self._measure_sag(gap)

    def _measure_sag(self, gap: float) -> None:
        """Take the sag from the first rest after a command. Whatever moves the joint later is a hand."""
        is_blocked = self._moved_s <= self._commanded_s  # it has not answered its last command
        if not is_blocked and abs(gap) <= (self.joint.max_sag if self._has_new_command else abs(self.sag)):
            self.sag = self._gap = gap
            self._sagged_s = self._read_s
        self._has_new_command = False


class Pose:
    """The measured joints of one episode, by their index among the policy's actions."""

    def __init__(self, binding: Binding, first: RobotObservation) -> None:
        settings = first.time_s, binding.fps, binding.robot.is_simulated
        self.trackers = {
            index: JointTracker(binding.joints[index], position, *settings)
            for index, position in first.positions.items()
        }
        self.untrusted: JointTracker | None = None  # the first joint whose last reading is not trusted
        self.is_confirmed = True  # whether every joint's last reading was believed
        self.is_fresh = True  # until the robot is sent on, a reading fails or the loop stalls
        self._marks = dict(first.positions)

    @property
    def is_at_rest(self) -> bool:
        return all(tracker.is_at_rest for tracker in self.trackers.values())

    @property
    def is_displaced(self) -> bool:
        return any(tracker.is_displaced for tracker in self.trackers.values())

    @property
    def is_far_behind(self) -> bool:
        return any(tracker.is_far_behind for tracker in self.trackers.values())

    def measure(self, observation: RobotObservation, may_be_moved_by_hand: bool) -> None:
        self.untrusted = None
        self.is_confirmed = self.is_fresh = True
        for index, tracker in self.trackers.items():
            tracker.measure(observation.positions[index], observation.time_s, may_be_moved_by_hand)
            if tracker.doubted_s is not None:
                self.is_confirmed = False
                self.untrusted = self.untrusted or (None if tracker.is_trusted else tracker)

    def estimate(self, now_s: float) -> dict[int, float]:
        """Return where the joints are by now. One that may leap and has never moved may have no sensor."""
        return {
            index: tracker.estimate(now_s)
            for index, tracker in self.trackers.items()
            if tracker.has_moved or tracker.joint.max_step < math.inf
        }

    def distance_from(self, positions: dict[int, float]) -> float:
        """Return how far the furthest joint is, in its tolerances. A gripper may be closed on an object."""
        distances = (
            abs(tracker.position - positions[index]) / tracker.joint.tolerance
            for index, tracker in self.trackers.items()
            if not tracker.joint.is_gripper
        )
        return max(distances, default=0)

    def take_moved_joints(self) -> list[int]:
        """Return the joints that have moved since the last call."""
        moved = []
        for index, tracker in self.trackers.items():
            if abs(tracker.position - self._marks[index]) > tracker.joint.noise:
                self._marks[index] = tracker.position
                moved.append(index)
        return moved


def _distance_outside(value: float, one_end: float, other_end: float) -> float:
    return max(min(one_end, other_end) - value, value - max(one_end, other_end))
