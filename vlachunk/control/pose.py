"""Where the robot is, by its own readings, and whether those can be trusted.

Real joints lag behind their commands, sag under load and get blocked, and now and then a reading is wrong.
This works on plain floats: after a tick's sleep, each NumPy call costs 20 us.
"""

import math

from vlachunk.control.binding import Joint

DOUBT_S = 0.25  # for which a surprising reading must last before it is believed
_REST_S = 0.15  # without motion
_SPEED_DECAY = 0.9  # at each reading


class JointTracker:
    """Follows one measured joint. Values are in the robot's unit."""

    def __init__(self, joint: Joint, position: float, time_s: float, fps: float, is_exact: bool) -> None:
        """A simulator's readings are exact, and are never doubted."""
        self.joint = joint
        self.position = position  # the last reading that was believed
        self.reading = position  # the last one of all
        self.is_trusted = True  # whether the commands can explain that reading
        self.doubted_s: float | None = None  # since when the readings have not been believed
        self.command = math.nan  # that stands
        self.sag = 0.0  # the command less the position, when the joint last came to rest
        self.is_at_rest = True
        self._period_s = 1 / fps
        self._tolerance = math.inf if is_exact else joint.tolerance
        self._noise = joint.tolerance if joint.is_gripper else joint.noise  # a soft object yields a little
        self._slack = max(joint.max_step, joint.max_sag)
        self._max_leap = joint.max_step + self._slack  # between two readings
        self._read_s = self._believed_s = time_s
        self._speed = 0.0  # per second, at the most, of late
        self._is_possible = False  # whether the doubted readings could be true
        self._gap = 0.0  # between the command and the position, as far as our own commands opened it
        self._moved_s = -math.inf
        self._moved_to = position
        self._moved_by = math.nan  # the command that stood then
        self._has_new_command = False  # since the joint last came to rest

    @property
    def has_moved(self) -> bool:
        """Whether the reading has ever changed. If not, it may be a placeholder."""
        return self._moved_s > -math.inf

    @property
    def is_displaced(self) -> bool:
        """Whether something other than our commands has moved the joint."""
        return abs(self.command - self.reading) > max(self._gap, abs(self.sag)) + 2 * self.joint.max_step

    @property
    def is_far_behind(self) -> bool:
        return abs(self.command - self.sag - self.position) > self._max_leap and not self.joint.is_gripper

    def set_command(self, command: float) -> None:
        if command != self.command:
            self.command = command
            self._gap = abs(command - self.position)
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
        if change <= reach or (change <= self._max_leap and abs(reading - goal) <= self._tolerance):
            return self._believe(change)

        off_course = max(min(self.position, goal) - reading, reading - max(self.position, goal))
        self.is_trusted = off_course <= reach + self._slack
        max_leap = self._max_leap * elapsed_s / self._period_s
        if self.doubted_s is None or since_last > max_leap:
            self.doubted_s = time_s
            self._is_possible = change <= max_leap or (may_be_moved_by_hand and self.joint.can_reach(reading))
        elif self._is_possible or self.is_trusted:
            is_speeding_up = off_course <= self._tolerance and change <= 2 * max_leap
            if is_speeding_up or time_s - self.doubted_s >= DOUBT_S:
                self._believe(change)

    def estimate(self, now_s: float) -> float:
        """Return where the joint is by now, if it has gone on towards its command since it was measured."""
        way = self.command - self.sag - self.position
        if self.is_at_rest or math.isnan(way):
            return self.position
        return self.position + math.copysign(min(abs(way), self._speed * (now_s - self._believed_s)), way)

    def holding_command(self, position: float) -> float:
        """Return the command that keeps the joint at this position. A gripper at rest keeps its grip."""
        command = position + self.sag
        if math.isnan(self.command):
            return command
        if abs(self.command - command) <= self.joint.noise:
            return self.command
        is_gripping = self.joint.is_gripper and self.is_at_rest
        push = self._gap if is_gripping else min(self._gap, self.joint.tolerance)
        return min(max(self.command, command - push), command + push)

    def _believe(self, change: float) -> None:
        position = self.reading
        time_s = self._read_s
        self._speed = max(change / max(time_s - self._believed_s, self._period_s), _SPEED_DECAY * self._speed)
        self.position = position
        self._believed_s = time_s
        self.doubted_s = None
        self.is_trusted = True
        gap = self.command - position
        if abs(gap) < self._gap:
            self._gap = abs(gap)
        if abs(position - self._moved_to) > self._noise:
            self._moved_s = time_s
            self._moved_to = position
            self._moved_by = self.command
        self.is_at_rest = time_s - self._moved_s >= _REST_S
        # If the command went on after the joint had stopped, the joint is blocked, and its gap is no sag.
        if (
            self.is_at_rest
            and abs(self.command - self._moved_by) <= self._noise
            and not self.joint.is_gripper
        ):
            if abs(gap) <= (self.joint.max_sag if self._has_new_command else abs(self.sag)):
                self.sag = gap
            self._has_new_command = False


class Pose:
    """The measured joints of one episode, by their index among the policy's actions."""

    def __init__(
        self,
        joints: tuple[Joint, ...],
        positions: dict[int, float],
        time_s: float,
        fps: float,
        is_exact: bool,
    ) -> None:
        self.trackers = {
            index: JointTracker(joints[index], position, time_s, fps, is_exact)
            for index, position in positions.items()
        }
        self.untrusted: JointTracker | None = None  # the first joint whose last reading is not trusted
        self.is_confirmed = True  # whether every joint's last reading was believed
        self._marks = dict(positions)

    def measure(self, positions: dict[int, float], time_s: float, may_be_moved_by_hand: bool) -> None:
        self.untrusted = None
        self.is_confirmed = True
        for index, tracker in self.trackers.items():
            tracker.measure(positions[index], time_s, may_be_moved_by_hand)
            if tracker.doubted_s is not None:
                self.is_confirmed = False
                self.untrusted = self.untrusted or (None if tracker.is_trusted else tracker)

    def distance_from(self, positions: dict[int, float]) -> float:
        """Return how far the furthest joint is, in its tolerances. A gripper may be closed on an object."""
        arm = [
            (tracker, positions[index])
            for index, tracker in self.trackers.items()
            if not tracker.joint.is_gripper
        ]
        return max(
            (abs(tracker.position - position) / tracker.joint.tolerance for tracker, position in arm),
            default=0,
        )

    def take_moved_joints(self) -> list[int]:
        """Return the joints that have moved since the last call."""
        marks = self._marks
        moved = [
            index
            for index, tracker in self.trackers.items()
            if abs(tracker.position - marks[index]) > tracker.joint.noise
        ]
        marks |= {index: self.trackers[index].position for index in moved}
        return moved
