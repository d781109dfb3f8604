"""Whatever happens at whichever tick, no bad command reaches the robot, and every run ends in one stop."""

import random
import signal
from collections import Counter

import numpy as np
import pytest
from fakes import TICK_S, Arm, Numbered

from vlachunk import Chunk, Controller, Executor, Safety, VlachunkError
from vlachunk.control.clocks import VirtualClock

OF_THE_POLICY = ("nan", "jump", "shape", "dies", "stuck", "late")
OF_THE_ROBOT = ("flaky", "camera", "hangs", "state", "motor")
OF_THE_DAY = ("stall", "ctrl-c", "second ctrl-c", "sigterm", "pause", "blink", "home", "new task", "stop")
KEYS, MAX_AGE_S = ("a.pos", "x.vel", "y.vel"), 0.5
SAFETY = Safety(
    limits={"a": (-5, 5), "x.vel": (-0.8, 0.8)},
    max_step={"a": 1, "x.vel": 0.5, "y.vel": np.inf},
    max_age_s=MAX_AGE_S,
    policy_timeout_s=1,
)


class Day:
    """The policy numbers each action in `y.vel`, by which the robot's log tells where it came from."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        kinds = rng.sample(OF_THE_POLICY + OF_THE_ROBOT + OF_THE_DAY, rng.randint(1, 5))
        self.due, self.struck = {kind: rng.uniform(0, 1.5) for kind in kinds}, []
        self.clock, self.arm = VirtualClock(self.cost_s), Arm(KEYS)
        self.arm.on_read, self.arm.on_send = self.on_read, self.on_send
        self.actions = [None]  # by number: a chunk, its row, and its observation's time and instruction
        self.commands = []  # each with its time, the instruction then, and the time of the last interruption
        self.task, self.interrupted_s, self.resume_s, self.is_over = "go", -1, None, False
        self.policy = Numbered()
        self.policy.stream = self.stream

    def strikes(self, kind):
        if self.clock.now() < self.due.get(kind, np.inf):
            return False
        del self.due[kind]
        self.struck.append(kind)
        return True

    def stream(self, observation, task):
        rng, chunk = self.rng, {"is_spoilt": False}
        rows = np.float32(
            [[rng.uniform(-9, 9), rng.uniform(-1, 1), len(self.actions) + row] for row in range(20)]
        )
        self.actions += [(chunk, row, self.clock.now(), task) for row in range(20)]
        if self.strikes("dies"):
            raise RuntimeError("dies")
        rows[rng.randrange(20), rng.randrange(2)] *= 1e6 if self.strikes("jump") else 1
        yield Chunk(rows[:8].copy(), complete=False)
        if self.strikes("nan"):
            rows[rng.randrange(20), 0], chunk["is_spoilt"] = np.nan, True
        if self.strikes("shape"):
            rows, chunk["is_spoilt"] = rows[:, :2], True
        yield Chunk(rows)

    def cost_s(self, chunk):
        if self.strikes("stuck") or "stuck" in self.struck:
            return np.inf
        return 0.6 if self.strikes("late") else self.rng.uniform(0, 0.2)

    def on_read(self):
        if self.strikes("flaky") or self.strikes("camera") or "camera" in self.struck:
            raise OSError("camera")
        if self.strikes("hangs"):
            self.is_over = True
            self.clock.sleep_until(self.clock.now() + 20)
        if not self.is_over and self.strikes("state"):
            self.is_over, self.arm.pose["a.pos"] = True, np.nan
        self.press()

    def on_send(self):
        is_held = self.is_over or self.resume_s is not None
        self.commands.append((self.clock.now(), self.task, np.inf if is_held else self.interrupted_s))
        if self.strikes("motor"):
            del self.commands[-1], self.arm.log[-1]  # it never arrived
            raise OSError("motor")
        self.press()

    def press(self):
        for kind, number in (
            ("ctrl-c", signal.SIGINT),
            ("second ctrl-c", signal.SIGINT),
            ("sigterm", signal.SIGTERM),
        ):
            if self.takes_signals and self.strikes(kind):
                signal.raise_signal(number)

    def operate(self, controller):
        now_s = self.clock.now()
        if self.resume_s is not None and now_s >= self.resume_s:
            self.resume_s = None
            controller.resume()
        for kind, order in (
            ("pause", controller.pause),
            ("blink", controller.pause),
            ("home", controller.go_home),
        ):
            if self.strikes(kind):
                order()
                self.interrupted_s, self.resume_s = now_s, now_s + self.rng.uniform(0, 0.6)
                if kind == "blink":
                    self.resume_s = None
                    controller.resume()
        if self.strikes("new task"):
            self.task = "come back"
        if self.strikes("stop"):
            self.is_over = True
            controller.stop()
        if self.strikes("stall"):
            self.clock.sleep_until(now_s + 0.7)

    def in_the_executor(self):
        self.takes_signals = True
        executor = Executor(self.policy, self.arm, clock=self.clock, safety=SAFETY)

        def on_tick(_):
            self.operate(executor)
            executor.set_task(self.task)

        try:
            executor.run("go", 2, on_tick=on_tick)
        except (VlachunkError, OSError, KeyboardInterrupt, SystemExit):
            assert executor.report.fault
        else:
            assert not {"dies", "hangs", "state", "ctrl-c", "second ctrl-c", "sigterm"} & set(self.struck)
        assert (self.arm.log.count("stop"), self.arm.log[-1]) == (1, "stop")
        return executor.report

    def in_an_own_loop(self):
        """It is up to three ticks late, and sends no stop after an error."""
        self.takes_signals = False
        self.due = {
            kind: due_s for kind, due_s in self.due.items() if kind == "state" or kind not in OF_THE_ROBOT
        }
        with Controller(self.policy, joints=KEYS, safety=SAFETY, clock=self.clock) as controller:
            try:
                while self.clock.now() < 2:
                    if command := controller.step(self.arm.get_observation(), self.task):
                        self.arm.send_action(command)
                    self.operate(controller)
                    self.clock.sleep_until(self.clock.now() + TICK_S * self.rng.choice([1] * 9 + [4]))
            except VlachunkError:
                return controller.report
            if command := controller.stop():
                self.arm.send_action(command)
        return controller.report

    def check(self):
        sent = np.array([[0, 0, 0], *(list(command.values()) for command in self.arm.sent)])
        assert np.isfinite(sent).all()
        assert (np.abs(sent[:, :2]) <= [5, 0.5]).all()
        assert (np.abs(np.diff(sent[:, 0])) <= 1 + 1e-6).all()
        assert not sent[-1, 1:].any()
        for (before, _, _), (position, speed, number), (at_s, task, interrupted_s) in zip(
            sent[:-1], sent[1:], self.commands, strict=True
        ):
            if number:
                chunk, row, seen_s, asked = self.actions[int(number)]
                assert row < 8 or not chunk["is_spoilt"]
                assert interrupted_s <= seen_s and at_s - seen_s <= MAX_AGE_S + 1e-6 and asked == task
            else:  # a hold, or the way home
                assert speed == 0 and abs(position) <= abs(before) + 1e-6 and position * before >= 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds", [range(250), pytest.param(range(250, 2000), marks=pytest.mark.slow)], ids=["quick", "the rest"]
)
@pytest.mark.parametrize("run", [Day.in_the_executor, Day.in_an_own_loop])
def test_no_event_at_any_tick_lets_a_bad_command_through(seeds, run, ctrl_c):
    seen = Counter()
    for seed in seeds:
        report = run(day := Day(seed))
        day.check()
        counts = ("limited_ticks", "expired_requests", "rejected_deliveries", "paused_ticks", "fault")
        seen.update([*day.struck, *(name for name in counts if getattr(report, name))])
    assert {*OF_THE_POLICY, "pause", "blink", "home", "new task", "stop", *counts} <= seen.keys()
    assert 10 < seen["fault"] < len(seeds) - 10
