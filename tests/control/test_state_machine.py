"""Whatever the operator, the clock, the bus and a hand do, each command is judged as the robot gets it.

It starts from the measured pose and concerns the present scene. Only the operator ends a pause, and nothing
ends a stop.
"""

import math
import os
import random
import time
from collections import Counter
from threading import Semaphore, Thread

import numpy as np
import pytest
from fakes import TICK_S
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from vlachunk import Chunk, Controller, Executor, Safety, VlachunkError
from vlachunk.control.clocks import VirtualClock

POSITION = "elbow.pos"
NUMBER = "number.vel"  # of the policy's row, and so zero in a command that is not the policy's
MOVES = ("x.vel", "dz", NUMBER)
MAX_STEP = 2.0
MAX_AGE_S = 0.6
ROUNDING = 1e-3
SAFETY = Safety(max_step={POSITION: MAX_STEP}, differences=["dz"], max_age_s=MAX_AGE_S, policy_timeout_s=60)
MOMENTS = st.sampled_from(["between ticks", "reading", "sending"])


class Rig:
    """The robot, the policy, and the judge, which knows only what was ordered and what was sent."""

    supports_position_hold = True
    is_connected = has_time_limits = False
    action_features = dict.fromkeys((POSITION, *MOVES), float)
    observation_features = {POSITION: float}  # noqa: RUF012

    def __init__(self, seed, stiffness, seen):
        self.rng = random.Random(seed)
        self.clock = VirtualClock(lambda chunk: self.rng.uniform(0, 0.15))
        self.stiffness = stiffness
        self.seen = seen
        self.waiting = {"reading": [], "sending": []}
        self.losses = []  # of the next commands: whether each arrives although its call fails
        self.faults = []
        self.asked_s = [None]  # by each row's number
        self.pose = self.measured = 0.0
        self.is_paused = self.is_homing = self.resumes_at_home = self.is_stopped = False
        self.has_speed = False
        self.targets = []  # one of which the servo has: several, if a command is in doubt
        self.begin()

    def begin(self):
        self.own_gap = 0.0  # between the target and the pose, as far as commands opened it
        self.is_ending = False
        self.break_off()

    def break_off(self):
        self.broken_s = self.clock.now()
        self.is_restarting = True

    def end(self):
        self.is_paused = self.is_paused and not self.resumes_at_home
        self.is_homing = self.resumes_at_home = self.is_stopped = False

    def note(self, order):
        if order == "resume" and not self.is_stopped:
            self.resumes_at_home = self.is_homing
            self.is_paused = self.is_homing
        elif order == "stop":
            self.is_stopped = True
            self.break_off()
        elif order == "pause" or (order == "go_home" and not self.is_stopped):
            self.is_paused = True
            self.is_homing = order == "go_home"
            self.resumes_at_home = False
            self.break_off()

    def predict(self, observation, task):
        numbers = range(len(self.asked_s), len(self.asked_s) + 12)
        self.asked_s += [self.clock.now()] * 12
        goal = self.rng.uniform(-90, 90)
        return Chunk(np.float32([[goal, self.rng.uniform(0.1, 1), 0.01, number] for number in numbers]))

    def reset(self):
        pass

    def connect(self):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def get_observation(self):
        if self.happen("reading"):
            return {}
        self.measured = self.pose
        if self.targets:
            self.own_gap = min(self.own_gap, max(abs(each - self.pose) for each in self.targets))
        return {POSITION: self.pose}

    def send_action(self, command):
        self.judge(command)
        is_lost = bool(self.losses)
        arrives = not is_lost or self.losses.pop()
        self.targets = [*self.targets * is_lost, command[POSITION], *[self.measured] * is_lost]
        if arrives:
            self.has_speed = any(command[key] for key in MOVES)
            self.pose += self.stiffness * (command[POSITION] - self.pose)
        self.happen("sending")
        if is_lost:
            self.seen["lost command"] += 1
            raise ConnectionError("There is no status packet!")
        return command

    def happen(self, moment):
        """Returns whether the call took too long."""
        started_s = self.clock.now()
        while self.waiting[moment]:
            self.waiting[moment].pop(0)()
        is_too_slow = self.has_time_limits and self.clock.now() - started_s > SAFETY.robot_timeout_s
        self.is_ending |= is_too_slow
        return is_too_slow

    def require(self, holds, rule):
        """Not an assertion, which the run would take for the robot's own error."""
        if not holds:
            self.faults.append(rule)

    def judge(self, command):
        target = command[POSITION]
        from_pose = abs(target - self.measured)
        step = min([from_pose, *(abs(target - each) for each in self.targets)])
        reach = [self.measured, *self.targets]  # the servo is on its way from the one to the other
        beyond = max(min(reach) - target, target - max(reach))
        self.require(beyond <= MAX_STEP + ROUNDING, "no command leaps")
        if number := int(command[NUMBER]):
            self.seen["policy"] += 1
            self.require(not self.is_stopped, "nothing ends a stop")
            self.require(not self.is_paused or self.resumes_at_home, "only the operator ends a pause")
            self.require(self.asked_s[number] >= self.broken_s, "no plan outlasts a pause or a stall")
            self.require(self.clock.now() - self.asked_s[number] <= MAX_AGE_S + 1e-6, "actions expire")
            self.is_paused = self.is_homing = self.resumes_at_home = False
        else:
            self.require(not any(command[key] for key in MOVES), "a hold has no speed")
            is_in_doubt = len(self.targets) > 1 and min(self.targets) <= target <= max(self.targets)
            if step <= ROUNDING or is_in_doubt:
                self.own_gap = max(self.own_gap, from_pose)
                return
            self.seen["way home"] += 1
            may_go_home = self.is_homing or (self.is_ending and not self.is_paused)
            self.require(may_go_home, "a held arm stays where it is")
        if self.is_restarting:
            self.seen["restart after a hand"] += all(abs(each - self.measured) > 1 for each in self.targets)
            self.require(from_pose <= MAX_STEP + self.own_gap + ROUNDING, "a start is from the measured pose")
        self.is_restarting = False
        self.own_gap = from_pose


class ExecutorFront:
    """It runs in a thread of its own, and is let through one tick at a time."""

    def __init__(self, rig):
        self.rig = rig
        self.orders = Executor(rig, rig, clock=rig.clock, safety=SAFETY)
        rig.has_time_limits = True
        self.thread = None
        self.is_time_up = False
        self.may_tick = Semaphore(0)
        self.has_ticked = Semaphore(0)

    def wait(self):
        self.has_ticked.release()
        self.may_tick.acquire()
        self.rig.is_ending = self.is_time_up or self.rig.is_stopped
        return self.is_time_up

    def run(self):
        try:
            self.orders.run("go", until=self.wait)
        except (VlachunkError, ConnectionError):
            self.rig.seen["fault"] += 1
        finally:
            self.rig.end()
            self.thread = None
            self.has_ticked.release()

    def tick(self):
        if self.thread is None:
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
    def __init__(self, rig):
        self.rig = rig
        self.orders = Controller(rig, joints=list(rig.action_features), safety=SAFETY, clock=rig.clock)

    def tick(self):
        self.send(self.orders.step(self.rig.get_observation(), "go"))
        self.rig.clock.sleep_until(self.rig.clock.now() + TICK_S)

    def send(self, command):
        self.rig.losses.clear()  # a loop of one's own has its own bus
        if command:
            self.rig.send_action(command)

    def time_out(self):
        self.rig.note("stop")
        self.send(self.orders.stop())
        self.orders.reset()
        self.rig.end()
        self.rig.begin()


def machine(make_front, seen):
    class Day(RuleBasedStateMachine):
        front = None

        @initialize(seed=st.integers(0, 2**16), stiffness=st.sampled_from([1.0, 0.5]))
        def set_up(self, seed, stiffness):
            self.rig = Rig(seed, stiffness, seen)
            self.front = make_front(self.rig)
            self.threads = []
            self.tick(8)

        def at(self, moment, event):
            if moment == "between ticks":
                event()
            else:
                self.rig.waiting[moment].append(event)

        @rule(count=st.sampled_from([1, 2, 8, 8, 70]))
        def tick(self, count):
            for _ in range(count):
                self.front.tick()
                while self.threads:
                    self.threads.pop().join()
                assert not self.rig.faults

        @rule(order=st.sampled_from(["pause", "resume", "resume", "go_home", "stop"]), moment=MOMENTS)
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

            self.at(moment, give)

        @rule(seconds=st.floats(0.6, 1.9), moment=MOMENTS)
        def stall(self, seconds, moment):
            def stand_still():
                self.rig.clock.sleep_until(self.rig.clock.now() + seconds)
                self.rig.break_off()

            self.at(moment, stand_still)

        @rule(arrivals=st.lists(st.booleans(), min_size=1, max_size=4))
        def lose_commands(self, arrivals):
            self.rig.losses = arrivals

        @rule(by=st.floats(-60, 60) | st.floats(-5, 5))
        def move_by_hand(self, by):
            self.rig.pose += by

        @rule(by=st.floats(-60, 60) | st.floats(-5, 5), before=st.integers(0, 3), after=st.integers(0, 3))
        def take_over_in_a_pause(self, by, before, after):
            self.order_from_another_thread("pause", "between ticks")
            self.tick(before)
            self.move_by_hand(by)
            self.tick(after)
            self.order_from_another_thread("resume", "between ticks")
            self.tick(8)

        @rule()
        def time_out(self):
            self.front.time_out()
            assert not self.rig.faults
            assert not self.rig.has_speed

        def teardown(self):
            if self.front:
                try:
                    self.tick(10)
                finally:
                    self.front.time_out()
                    self.front.orders.close()
                assert not self.rig.faults
                assert not self.rig.has_speed
                assert math.isfinite(self.rig.pose)

    return Day


@pytest.mark.parametrize("front", [ExecutorFront, ControllerFront])
def test_no_order_or_mishap_breaks_the_rules(front):
    """VLACHUNK_SEEDS=1000 makes that many runs, for each front."""
    runs = int(os.environ.get("VLACHUNK_SEEDS", 60))
    seen = Counter()
    seeded = settings(
        max_examples=runs,
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine(front, seen), settings=seeded)
    assert {"policy", "pause", "resume"} <= set(+seen)
    if runs >= 1000:  # a few may miss the rarer events
        rarer = ["way home", "restart after a hand", "go_home", "stop"]
        assert {*rarer, *["lost command"] * (front is ExecutorFront)} <= set(+seen)
