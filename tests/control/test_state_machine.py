"""Whatever the operator, the clock, the bus, the camera and a hand do, the true motion keeps the rules.

A. The robot is where its readings say: it stops where it was stopped, a wrong reading does not move it, and
   its torque is cut only at home.
B. Every joint keeps to its range and its speed, in real seconds.
C. A frozen camera holds the robot, and a working one does not.
D. The leader ends limp, and the robot does not go home from a takeover.

Also, only the operator ends a pause, nothing ends a stop, and every action concerns the present scene.
"""

import logging
import math
import os
import random
import time
from collections import Counter, deque
from dataclasses import dataclass, replace
from threading import Semaphore, Thread

import numpy as np
import pytest
from fakes import TICK_S, MockLeader
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from physics import PhysicalRobot, Servo

from vlachunk import Chunk, Controller, Executor, Safety, VlachunkError
from vlachunk.control.clocks import VirtualClock

ELBOW = "elbow.pos"
NUMBER = "number.vel"  # of the policy's row, and so zero in a command that is not the policy's
MOVES = ("x.vel", "dz", NUMBER)
MAX_STEP, REACH, MAX_AGE_S = 4.0, 80.0, 0.6
NEAR, MAX_SAG = 3.0, 10.0  # degrees
SETTLED_S = 2.5
SAFETY = Safety(
    max_step={ELBOW: MAX_STEP, NUMBER: math.inf},
    limits={ELBOW: (-REACH, REACH)},
    differences=["dz"],
    max_age_s=MAX_AGE_S,
    policy_timeout_s=60,
)
MOMENTS = st.sampled_from(["between ticks", "reading", "sending"])
ORDERS = st.sampled_from(["pause", "pause", "resume", "resume", "go_home", "stop", "take_over"])
SERVOS = st.builds(
    Servo,
    speed=st.sampled_from([17.0, 60.0, 300.0]),
    lag_s=st.sampled_from([0.0, 0.05, 0.2]),
    sag=st.sampled_from([0.0, 0.0, 3.0, 7.0]),
)


@dataclass
class Halt:
    """Where the arm was when it should have stopped."""

    position: float
    time_s: float
    allowed: float  # degrees
    is_watched: bool  # whether the readings that follow show a sag that was not known before
    is_blind: bool = False


class Rig(PhysicalRobot):
    """The robot, the policy, and the judge, which knows only what was ordered and how the arm truly moves."""

    has_time_limits = False
    tick_s = TICK_S
    was_disturbed = False  # by an obstacle or a hand

    def __init__(self, seed, servo, camera_hz, seen):
        self.rng = random.Random(seed)
        clock = VirtualClock(lambda chunk: self.rng.uniform(0, 0.15))
        super().__init__(clock, {ELBOW: servo}, MOVES, camera_hz, seed)
        self.servo = servo
        self.leader = MockLeader({ELBOW: self.rng.uniform(-100, 100)}, motorised=self.rng.random() < 0.5)
        self.seen = seen
        self.waiting = {"reading": [], "sending": []}
        self.losses = []  # of the next commands: whether each arrives although its call fails
        self.faults = []
        self.asked_s = [None]  # by each row's number
        self.goal = 0.0
        self.mode = "running"
        self.resumes_at_home = self.is_stopped = False
        self.halt = None
        self.path = deque()  # recent times, positions and velocities
        self.mishap_s = -math.inf  # when a reading or a command last failed, or the loop stalled
        self.blind_since_s = -math.inf  # when that series of mishaps began
        self.driven_blind_s = 0.0
        self.home = None
        self.inherited_way = 0
        self.broken_s = self.unsettled_s = -math.inf
        self.actions_s = []  # when each of the last second's was sent
        self.break_off()

    def begin(self):
        self.home_is_blocked = False  # as the operator was told
        self.home = self.pose[ELBOW]
        self.wrong_readings = []  # nothing could tell that all of the first readings are wrong
        # A joint that was blocked while nothing could be read still has a command from the last episode.
        was_blind = self.halt and self.halt.is_blind
        self.inherited_way = abs(self.servo.goal - self.servo.sag - self.home) if was_blind else 0
        self.halt = None
        self.break_off()

    def break_off(self):
        self.broken_before_s = max(self.broken_s, self.mishap_s)
        self.broken_s = self.clock.now()

    def end(self):
        is_running = self.mode == "running" or (self.mode == "homing" and self.resumes_at_home)
        self.mode = "running" if is_running else "paused"
        self.resumes_at_home = self.is_stopped = False

    def note(self, order):
        if order == "resume" and not self.is_stopped:
            self.resumes_at_home = self.mode == "homing"
            if self.mode == "leading":
                self.break_off()
            self.mode = "homing" if self.resumes_at_home else "running"
            self.halt = None
        elif order == "stop":
            self.is_stopped = True
            self.break_off()
            self.must_halt()
        elif order == "pause":
            self.mode = "paused"
            self.resumes_at_home = False
            self.break_off()
            self.must_halt()
        elif order == "take_over" or (order == "go_home" and not self.is_stopped):
            self.mode = "leading" if order == "take_over" else "homing"
            self.resumes_at_home = False
            self.halt = self.halt if self.is_stopped else None
            self.break_off()

    def must_halt(self):
        if self.halt is None:
            last_hold_s = max(self.broken_before_s, self.unsettled_s)
            is_settling = self.clock.now() - last_hold_s < SETTLED_S
            allowed = NEAR + self.motion_in(self.tick_s) + self.inherited_way
            is_watched = not is_settling and bool(self.commands) and self.servo.walls[0] == -math.inf
            self.halt = Halt(
                self.pose[ELBOW], self.clock.now(), allowed, is_watched, bool(self.inherited_way)
            )
            self.allow_for_mishaps()

    def motion_in(self, seconds):
        """Return how far the arm goes in so long, at the highest speed that it has just had."""
        recent = [abs(velocity) for time_s, _, velocity in self.path if time_s > self.clock.now() - 0.1]
        return seconds * max([abs(self.servo.velocity), *recent])

    def allow_for_mishaps(self):
        """While nothing can be read or sent, the arm goes on to its last command, and may be taken back."""
        if self.halt and (self.clock.now() - self.mishap_s < 0.3 or self.losses or self.wrong_readings):
            self.halt.is_blind = True
            lately = self.since_last_seen()
            reach = [self.servo.goal - self.servo.sag, self.servo.position, *lately]
            self.halt.allowed = max(
                self.halt.allowed, NEAR + max(abs(self.halt.position - end) for end in reach)
            )

    def since_last_seen(self):
        """Return the positions that the arm has had since its readings could last be relied on."""
        now_s = self.clock.now()
        since_s = (self.blind_since_s if now_s - self.mishap_s < 0.4 else now_s) - 2 * self.tick_s - 1e-6
        return [position for time_s, position, _ in self.path if time_s >= since_s]

    def mishap(self):
        self.watch()
        if self.clock.now() - self.mishap_s >= 0.4:
            self.blind_since_s = self.clock.now()
        self.mishap_s = self.clock.now()
        if self.halt and self.clock.now() - self.halt.time_s < SETTLED_S:
            self.halt.is_watched = False
            if self.clock.now() - self.halt.time_s < 0.3:
                self.allow_for_mishaps()

    def predict(self, observation, task):
        numbers = range(len(self.asked_s), len(self.asked_s) + 12)
        self.asked_s += [self.clock.now()] * 12
        self.goal = self.rng.uniform(-100, 100) if self.rng.random() < 0.3 else self.goal
        speed = self.rng.choice([0.1, 1e6])
        return Chunk(np.float32([[self.goal, speed, 0.01, number] for number in numbers]))

    def reset(self):
        pass

    def get_observation(self):
        if self.happen("reading"):
            return {}
        if self.wrong_readings:
            self.mishap()
        self.watch()
        return super().get_observation()

    def send_action(self, command):
        self.judge(command)
        is_lost = bool(self.losses)
        if not is_lost or self.losses.pop():
            super().send_action(command)
            self.inherited_way = 0
        self.watch()
        self.happen("sending")
        if is_lost:
            self.seen["lost command"] += 1
            self.mishap()
            raise ConnectionError("There is no status packet!")
        return command

    def disconnect(self):
        super().disconnect()
        if self.cut_at and self.commands:
            self.seen["torque cut"] += 1
            self.require(abs(self.cut_at[ELBOW] - self.home) <= NEAR + 0.3, "the torque is cut only at home")
        self.commands.clear()

    def happen(self, moment):
        """Return whether the call took too long."""
        started_s = self.clock.now()
        while self.waiting[moment]:
            self.waiting[moment].pop(0)()
        return self.has_time_limits and self.clock.now() - started_s > SAFETY.robot_timeout_s

    def require(self, holds, rule):
        """It is no assertion, which the run would take for the robot's own error."""
        if not holds:
            self.faults.append(rule)

    def watch(self):
        now_s = self.clock.now()
        position = self.pose[ELBOW]
        self.path.append((now_s, position, self.servo.velocity))
        if self.frozen_s is not None:  # which may begin a hold at any time
            self.unsettled_s = now_s
        while self.path[0][0] < now_s - 8:
            self.path.popleft()
        if self.halt and now_s - self.halt.time_s >= SETTLED_S:
            self.seen["halt"] += 1
            # Nothing can make up for a sag that was never measured.
            allowed = self.halt.allowed + (
                0 if self.halt.is_watched else MAX_SAG if self.was_disturbed else self.servo.sag
            )
            self.require(
                abs(position - self.halt.position) <= allowed,
                f"it stops where it was: {self.halt}, {position}",
            )

    def judge(self, command):
        now_s = self.clock.now()
        target = command[ELBOW]
        servo = self.servo
        reach = [self.pose[ELBOW], servo.goal - servo.sag]
        if abs(target - servo.goal) > MAX_STEP + 1e-3:
            reach += self.since_last_seen()
        beyond = max(min(reach) - target, target - max(reach) - servo.sag)
        # A joint that was blocked near its goal looks like one that sags, until it next comes to rest.
        allowed = 2 * MAX_STEP + NEAR + (MAX_SAG if self.was_disturbed else 0)
        self.require(beyond <= allowed, "no command leaps")
        self.require(abs(target) <= REACH, "a joint keeps to its range")
        self.require(abs(command["x.vel"]) <= 1, "a velocity has a limit")
        if number := int(command[NUMBER]):
            self.seen["policy"] += 1
            self.require(not self.is_stopped, "nothing ends a stop")
            self.require(
                self.mode == "running" or self.resumes_at_home, "only the operator ends a pause or a takeover"
            )
            self.require(self.asked_s[number] >= self.broken_s, "no plan outlasts a pause or a stall")
            self.require(now_s - self.asked_s[number] <= MAX_AGE_S + 1e-6, "actions expire")
            if self.resumes_at_home and not self.home_is_blocked:
                self.require(
                    abs(self.pose[ELBOW] - self.home) <= 2 * NEAR + servo.sag, "home is a measured pose"
                )
            self.mode = "running"
            self.resumes_at_home = False
            self.driven_blind_s = 0 if self.frozen_s is None else self.driven_blind_s + TICK_S
            self.require(self.driven_blind_s <= 2, "a frozen camera holds the robot")
            self.actions_s = [time_s for time_s in self.actions_s if time_s > now_s - 1] + [now_s]
            self.require(len(self.actions_s) <= 34, "actions keep the policy's pace")
        else:
            self.require(not any(command[key] for key in MOVES), "a hold has no speed")


class ExecutorFront:
    """It runs in a thread of its own, and is let through one tick at a time."""

    def __init__(self, rig, goes_home, period_s):
        self.rig = rig
        safety = replace(SAFETY, return_to_start=goes_home)
        self.orders = Executor(rig, rig, clock=rig.clock, safety=safety, leader=rig.leader)
        self.goes_home = goes_home
        rig.has_time_limits = True
        self.thread = None
        self.is_time_up = False
        self.may_tick = Semaphore(0)
        self.has_ticked = Semaphore(0)

    def wait(self):
        self.has_ticked.release()
        self.may_tick.acquire()
        rig = self.rig
        if self.is_time_up or rig.is_stopped:
            rig.waiting = {"reading": [], "sending": []}
            stays = not self.goes_home or self.orders.paused or self.orders.taken_over
            if not stays or rig.mode == "homing":
                rig.halt = None
            else:
                rig.must_halt()
        return self.is_time_up

    def run(self):
        rig = self.rig
        try:
            self.orders.run("go", until=self.wait)
        except (VlachunkError, ConnectionError):
            rig.seen["fault"] += 1
            if rig.halt:
                rig.halt.is_watched = False
                rig.mishap_s = rig.clock.now()
                rig.allow_for_mishaps()
        finally:
            rig.end()
            self.thread = None
            self.has_ticked.release()

    def tick(self):
        if self.thread is None:
            self.rig.clock.sleep_until(self.rig.clock.now() + SETTLED_S)
            self.rig.watch()
            if abs(self.rig.pose[ELBOW]) > REACH or self.rig.servo.velocity > 0.1:
                self.rig.servo.move_by_hand(-self.rig.servo.position)
                self.rig.servo.walls = (-math.inf, math.inf)
            self.is_time_up = False
            self.rig.begin()
            self.thread = Thread(target=self.run)
            self.thread.start()
        else:
            self.may_tick.release()
        assert self.has_ticked.acquire(timeout=60)

    def time_out(self):
        self.is_time_up = True
        if self.thread:
            self.tick()


class ControllerFront:
    def __init__(self, rig, goes_home, period_s):
        self.rig = rig
        self.period_s = period_s
        rig.tick_s = max(TICK_S, period_s)
        joints = list(rig.action_features)
        self.orders = Controller(rig, joints=joints, safety=SAFETY, clock=rig.clock, leader=rig.leader)
        rig.begin()

    def tick(self):
        rig = self.rig
        try:
            self.send(self.orders.step(rig.get_observation(), "go"))
        except ConnectionError:  # the reading's
            pass
        except VlachunkError:
            rig.seen["fault"] += 1
            self.time_out()
        rig.clock.sleep_until(rig.clock.now() + self.period_s)

    def send(self, command):
        self.rig.losses.clear()  # a loop of one's own has its own bus
        if command:
            self.rig.send_action(command)

    def time_out(self):
        rig = self.rig
        rig.waiting = {"reading": [], "sending": []}
        rig.note("stop")
        rig.halt.is_watched &= rig.clock.now() - rig.halt.time_s >= SETTLED_S
        self.send(self.orders.stop())
        rig.clock.sleep_until(rig.clock.now() + SETTLED_S)
        rig.watch()
        self.orders.reset()
        if abs(rig.pose[ELBOW]) > REACH:
            rig.servo.move_by_hand(-rig.servo.position)
            rig.servo.walls = (-math.inf, math.inf)
        rig.end()
        rig.begin()


def machine(make_front, seen):
    class Day(RuleBasedStateMachine):
        front = None

        @initialize(
            seed=st.integers(0, 2**16),
            servo=SERVOS,
            camera_hz=st.sampled_from([30, 30, 5]),
            goes_home=st.booleans(),
            caller_hz=st.sampled_from([30, 30, 100, 20]),
        )
        def set_up(self, seed, servo, camera_hz, goes_home, caller_hz):
            self.rig = Rig(seed, servo, camera_hz, seen)
            self.front = make_front(self.rig, goes_home, 1 / caller_hz)
            self.threads = []
            self.has_frozen = False
            self.tick(40)

        def at(self, moment, event):
            if moment == "between ticks":
                event()
            else:
                self.rig.waiting[moment].append(event)

        @rule(count=st.sampled_from([1, 2, 8, 8, 30, 80]))
        def tick(self, count):
            for _ in range(count):
                self.front.tick()
                while self.threads:
                    self.threads.pop().join()
                self.check()

        def check(self):
            rig = self.rig
            assert not rig.faults
            has_just_changed = rig.clock.now() - max(rig.broken_s, rig.mishap_s) < 0.11
            may_be_powered = has_just_changed or (rig.mode == "leading" and not rig.is_stopped)
            assert may_be_powered or not rig.leader.has_torque
            if (report := self.front.orders.report) and report.ticks:
                tick = report.last_ticks[-1]
                if rig.mode == "homing" and "could not get home" in "".join(report.warnings):
                    rig.home_is_blocked = True
                seen[tick.hold or ("leader" if tick.intervention else "action")] += 1
                assert self.has_frozen or tick.hold != "frozen camera"
                assert not tick.intervention or abs(tick.sent[0] - tick.proposed[0]) < 1e-3 or tick.limited

        @rule(order=ORDERS, moment=MOMENTS)
        def order_from_another_thread(self, order, moment):
            def give():
                operator = self.front.orders._operator
                before = operator.orders
                self.threads.append(thread := Thread(target=getattr(self.front.orders, order)))
                thread.start()
                while thread.is_alive() and operator.orders is before:  # it then waits for a command to leave
                    time.sleep(0)
                self.rig.note(order)
                seen[order] += 1

            if order == "stop" and isinstance(self.front, ControllerFront):
                self.front.time_out()
            else:
                self.at(moment, give)

        @rule(before=st.sampled_from([1, 8, 30]))
        def pause_in_motion(self, before):
            self.order_from_another_thread("resume", "between ticks")
            self.tick(before)
            self.order_from_another_thread("pause", "between ticks")
            self.tick(80)

        @rule(seconds=st.floats(0.6, 1.9), moment=MOMENTS)
        def stall(self, seconds, moment):
            def stand_still():
                self.rig.mishap()
                self.rig.clock.sleep_until(self.rig.clock.now() + seconds)
                self.rig.mishap_s = self.rig.clock.now()
                self.rig.break_off()

            self.at(moment, stand_still)

        @rule(arrivals=st.lists(st.booleans(), min_size=1, max_size=4))
        def lose_commands(self, arrivals):
            self.rig.losses = arrivals

        @rule(count=st.sampled_from([1, 3, 9]))
        def lose_readings(self, count):
            self.rig.wrong_readings = [ConnectionError("There is no status packet!")] * count

        @precondition(lambda self: self.rig.commands)
        @rule(by=st.sampled_from([-300, -120, -15, -6, 6, 15, 120, 300]), count=st.sampled_from([1, 1, 4]))
        def misread(self, by, count):
            self.tick(1)
            self.rig.wrong_readings = [{ELBOW: by}] * (count if abs(by) > 100 else 1)
            self.tick(1)

        @rule(by=st.sampled_from([-300, 300]), count=st.sampled_from([20, 90]))
        def misread_for_long(self, by, count):
            self.order_from_another_thread("resume", "between ticks")
            self.tick(12)
            if self.rig.commands and self.front.orders.report.last_ticks[-1].hold is None:
                self.rig.wrong_readings = [{ELBOW: by}] * count
                self.tick(count)

        @rule(is_blocked=st.booleans())
        def block(self, is_blocked):
            position = self.rig.pose[ELBOW]
            self.rig.was_disturbed |= is_blocked
            if self.rig.servo.walls[0] > -math.inf:
                self.rig.unsettled_s = self.rig.clock.now()
            self.rig.servo.walls = (position, position) if is_blocked else (-math.inf, math.inf)
            if is_blocked and self.rig.halt:
                self.rig.halt.is_watched = False
                self.rig.halt.allowed = max(
                    self.rig.halt.allowed, abs(position - self.rig.halt.position) + NEAR
                )

        @rule(is_frozen=st.booleans())
        def freeze(self, is_frozen):
            self.has_frozen |= is_frozen
            self.rig.driven_blind_s *= is_frozen
            self.rig.frozen_s = (self.rig.frozen_s or self.rig.clock.now()) if is_frozen else None

        @rule(to=st.floats(-70, 70), after=st.integers(0, 12))
        def move_by_hand_in_a_pause(self, to, after):
            self.order_from_another_thread("pause", "between ticks")
            self.tick(80)
            rig = self.rig
            if rig.mode == "paused" and not (rig.is_stopped or rig.losses or rig.wrong_readings):
                self.block(False)
                rig.servo.move_by_hand(to - rig.pose[ELBOW])
                rig.halt = None
                rig.path.clear()
                rig.was_disturbed = True  # a small move is undone by the servo, which is still held
                rig.unsettled_s = rig.clock.now()
                self.tick(after)
                self.order_from_another_thread("resume", "between ticks")
                self.tick(16)

        @rule()
        def time_out(self):
            self.front.time_out()
            self.check()
            assert not self.rig.leader.has_torque
            assert not any(self.rig.velocities.values())

        def teardown(self):
            if self.front:
                try:
                    self.tick(10)
                finally:
                    self.front.time_out()
                    self.front.orders.close()
                self.check()
                assert not any(self.rig.velocities.values())

    return Day


@pytest.mark.sweep
@pytest.mark.parametrize("front", [ExecutorFront, ControllerFront])
def test_no_order_or_mishap_breaks_the_rules(front, caplog):
    """VLACHUNK_SEEDS=2500 makes that many runs, for each front."""
    caplog.set_level(logging.ERROR, "vlachunk")
    runs = int(os.environ.get("VLACHUNK_SEEDS", 40))
    seen = Counter()
    seeded = settings(
        max_examples=runs,
        stateful_step_count=25,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine(front, seen), settings=seeded)
    print(seen)
    assert {"policy", "pause", "resume", "halt", "strayed joint"} <= set(+seen)
    if runs >= 1000:  # a few may miss the rarer events
        rarer = {"going home", "leader", "frozen camera", "fault"}
        assert {*rarer, *(["lost command", "torque cut"] if front is ExecutorFront else [])} <= set(+seen)
