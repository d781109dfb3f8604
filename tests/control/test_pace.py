"""Speeds in real seconds, whatever the rate of the loop and the speed of the policy."""

import numpy as np
import pytest
from fakes import TICK_S, UNLIMITED, Arm, Fixed, Numbered, latencies

from vlachunk import Controller, Executor, VlachunkError


def drive(gaps_s, seconds=6):
    """Returns how many actions a 30 Hz controller gives a second, and its warnings."""
    clock = latencies(0)
    controller = Controller(Numbered(50), safety=UNLIMITED, clock=clock)
    commands = 0
    for gap_s in np.resize(gaps_s, 10_000):
        commands += controller.step({"a.pos": 0.0}, "go") is not None
        clock.sleep_until(clock.now() + gap_s)
        if clock.now() >= seconds:
            return commands / clock.now(), controller.report.warnings


@pytest.mark.parametrize("rate_hz", [30, 31, 45, 100, 1000])
def test_a_fast_caller_gets_actions_at_the_policys_rate(rate_hz):
    assert drive([1 / rate_hz]) == (pytest.approx(30, rel=0.03), [])


def test_a_caller_that_is_late_and_catches_up_loses_no_tick():
    assert drive([3 * TICK_S, 0, 0, TICK_S, TICK_S, TICK_S, TICK_S]) == (pytest.approx(30, rel=0.01), [])


def test_a_slow_caller_is_told():
    assert drive([1 / 15])[1] == ["The loop runs at 15 Hz, not 30, so the robot is slower than the policy."]


def test_an_order_does_not_wait_for_a_fast_callers_next_tick():
    controller = Controller(Fixed([[1]] * 50), clock=latencies(0))
    assert [controller.step({"x.vel": 0.0}, "go") for _ in range(5)][-1] is None
    controller.pause()
    assert controller.step({"x.vel": 0.0}, "go") == {"x.vel": 0}


@pytest.mark.parametrize(("name", "limit"), [("mine", 1), ("lekiwi", 0.5)])
def test_a_velocity_with_no_trained_range_is_limited(name, limit):
    (arm := Arm(["x.vel"])).name = name
    report = Executor(Fixed([[1e6]] * 9), arm, clock=latencies(0)).run("go", 0.1)
    assert max(arm.path("x.vel")) == limit and ("--max-step" in report.warnings[0]) == (name == "mine")


@pytest.mark.sweep
@pytest.mark.parametrize("is_timed_first", [False, True])
@pytest.mark.parametrize("chunk_s", [4.5, 8, 25])
def test_a_slow_policy_runs_with_no_flag(chunk_s, is_timed_first):
    executor = Executor(Numbered(50), arm := Arm(), clock=latencies(30 * chunk_s), safety=UNLIMITED)
    if is_timed_first:
        assert "hold between chunks" in executor.describe_speed("go")
    report = executor.run("go", 6 * chunk_s)
    assert report.expired_requests <= (0 if is_timed_first else 1)
    assert len(set(arm.path())) > 100


def test_neither_a_slow_first_chunk_nor_a_late_slowdown_lets_old_actions_through():
    for delays in ((600, 2, 2, 240), (2, 2, 240)):
        executor = Executor(Numbered(50), Arm(), clock=latencies(*delays), safety=UNLIMITED)
        with pytest.raises(VlachunkError, match="no usable action for 10 s"):
            executor.run("go", 60)
        assert max(executor.report.observation_age_s) <= 5
