"""Orders to a running executor, and how its runs end."""

import select
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from fakes import TICK_S, UNLIMITED, Arm, Fixed, InWorker, Numbered, latencies

from vlachunk import Executor, Safety, VlachunkError
from vlachunk.control.clocks import VirtualClock


def run_with_orders(arm, orders, ticks, policy=None, clock=None, **safety):
    safety = Safety(**{"return_to_start": False, "max_step": np.inf} | safety)
    executor = Executor(policy or Numbered(), arm, clock=clock or VirtualClock(), safety=safety)
    return executor.run("go", ticks * TICK_S, on_tick=lambda tick: orders.get(tick.index, id)(executor))


def test_a_pause_is_a_hold_that_outlasts_the_timeout_and_nothing_from_before_it_runs():
    arm, orders = Arm(), {4: Executor.pause, 64: Executor.resume}
    report = run_with_orders(arm, orders, 69, clock=latencies(2), policy_timeout_s=1)
    assert arm.path() == [0, 1, *[2] * 63, 200, 201]
    assert (report.paused_ticks, report.starved_ticks) == (60, 4)


def test_going_home_is_gentle_and_ends_in_a_pause():
    arm = Arm(start=5.0)
    run_with_orders(arm, {9: Executor.go_home, 99: Executor.resume}, 101, Fixed([[50]] * 9), max_step=1)
    assert (arm.path()[9], arm.path()[69:]) == (15, [*[5] * 31, 6])
    assert -0.51 < np.diff(arm.path()[9:70]).min() <= np.diff(arm.path()[9:70]).max() < 0


def test_a_new_instruction_is_held_for_and_a_bad_one_changes_nothing():
    def instruct(executor):
        with pytest.raises(VlachunkError, match="empty"):
            executor.set_task(" ")
        executor.set_task("come")

    arm = Arm()
    report = run_with_orders(arm, {3: instruct}, 8, clock=latencies(2))
    assert arm.path() == [0, 1, 1, 1, 100, 101]
    assert [tick.task for tick in report.last_ticks] == ["go"] * 4 + ["come"] * 4


def test_a_stop_between_runs_is_for_the_next_one_and_a_pause_for_all():
    executor = Executor(Numbered(), arm := Arm(), clock=VirtualClock(), safety=Safety(return_to_start=False))
    executor.stop()
    assert (executor.run("go").ticks, arm.log) == (0, [])
    executor.pause()
    assert (executor.run("go", 1).paused_ticks, arm.log) == (30, ["stop"])
    assert executor.run("go", 1).paused_ticks == 30
    executor.resume()
    assert executor.run("go", 1).paused_ticks == 0


@pytest.mark.parametrize("from_another_thread", [True, False])
def test_close_during_a_run_is_an_ordinary_stop(from_another_thread):
    executor = Executor(InWorker(), arm := Arm(("x.vel",)))
    closer = threading.Thread(target=executor.close)

    def on_tick(tick):
        if len(arm.sent) == 1:
            closer.start() if from_another_thread else executor.close()

    assert executor.run("go", on_tick=on_tick).fault is None
    assert arm.log[-2:] == [{"x.vel": 0}, "stop"]


def test_runs_on_one_connection_share_a_home_and_one_stop():
    arm = Arm(("a.pos", "x.vel"), start=0.0)
    executor = Executor(Fixed([[9, 1]] * 12), arm, clock=VirtualClock())
    with executor.connected():
        for _ in range(2):
            executor.run("go", 0.2)
            assert arm.log[-1] == {"a.pos": 0, "x.vel": 0}
            arm.pose["a.pos"] = -1.0  # it sags
    assert (arm.log.count("stop"), arm.log[-1]) == (1, "stop")


def test_a_second_ctrl_c_skips_the_way_home_and_a_third_cuts_nothing_short(ctrl_c):
    arm = Arm(("a.pos", "x.vel"))
    arm.on_send = lambda: len(arm.sent) in (3, 8) and ctrl_c()
    arm.disconnect = lambda: (ctrl_c(), arm.log.append("stop"))
    with pytest.raises(KeyboardInterrupt):
        Executor(Fixed([[9, 1]] * 12), arm, clock=VirtualClock(), safety=UNLIMITED).run("go")
    assert (arm.path("x.vel"), arm.log[-1]) == ([1] * 3 + [0] * 5, "stop")
    assert 8 < arm.pose["a.pos"] < 9


def test_ctrl_c_waits_for_the_drivers_call_and_ctrl_z_is_ignored(ctrl_c, caplog):
    arm, before = Arm(), signal.signal(signal.SIGTSTP, lambda *_: pytest.fail("suspended"))
    arm.on_send = lambda: (signal.raise_signal(signal.SIGTSTP), ctrl_c())
    with pytest.raises(KeyboardInterrupt):
        run_with_orders(arm, {}, 9, Fixed([[7]]))
    signal.signal(signal.SIGTSTP, before)
    assert arm.pose == {"a.pos": 7} and "Ctrl-Z is ignored" in caplog.text


def test_a_failed_zero_is_sent_again_by_the_stop():
    arm = Arm(("x.vel",))
    arm.on_send = lambda: len(arm.sent) == 2 and {}["bus"]
    with pytest.raises(KeyError):
        run_with_orders(arm, {0: Executor.pause}, 9, Fixed([[1]] * 9))
    assert (arm.pose, arm.log[-1]) == ({"x.vel": 0}, "stop")


def test_a_failed_reading_is_a_held_tick_and_only_many_in_a_row_are_a_fault():
    def fail_at(ticks):
        arm = Arm(("x.vel",))

        def read():
            if len(arm.sent) in ticks:
                raise ConnectionError("no status packet")

        arm.on_read = read
        return arm

    report = run_with_orders(arm := fail_at({4, 5}), {}, 8, Fixed([[1]] * 12), max_failed_reads=2)
    assert (arm.path("x.vel"), report.failed_reads) == ([1, 1, 1, 1, 0, 0, 1, 1, 0], 2)
    with pytest.raises(ConnectionError):
        run_with_orders(fail_at({4, 5, 6}), {}, 8, Fixed([[1]] * 12), max_failed_reads=2)
    with pytest.raises(ConnectionError):
        run_with_orders(fail_at({0}), {}, 2)


def test_a_slow_reading_is_a_stall_after_which_no_earlier_action_runs():
    arm, clock = Arm(), VirtualClock()
    arm.on_read = lambda: len(arm.sent) == 2 and clock.sleep_until(0.87)
    assert "stood still for 0.8 s" in run_with_orders(arm, {}, 40, clock=clock).warnings[0]
    assert arm.path()[:4] == [0, 1, 100, 101]


def filming(frame_at, keys=("x.vel",), follows=False):
    arm, clock = Arm(keys), VirtualClock()
    arm.observation_features["top"] = (32, 32, 3)

    def read():
        arm.frames = {"top": frame_at(clock.now(), arm)}
        arm.pose = arm.pose if follows else dict.fromkeys(keys, 0.0)

    arm.on_read = read
    return arm, clock


def noise(seed):
    return np.random.default_rng(int(1000 * seed)).integers(0, 256, (32, 32, 3), np.uint8)


@pytest.mark.parametrize("holds", [False, True])
def test_a_frozen_camera_is_a_hold_until_it_thaws_unless_that_is_off(holds):
    arm, clock = filming(lambda now_s, arm: noise(1 if 1 < now_s < 4 else now_s))
    report = run_with_orders(arm, {}, 150, Fixed([[1]] * 12), clock, hold_on_frozen_camera=holds)
    assert "'top' has repeated one frame" in report.warnings[0]
    speeds = arm.path("x.vel")
    assert (set(speeds[:60]), set(speeds[70:118]), set(speeds[125:150])) == ({1}, {not holds}, {1})


def test_a_camera_that_stays_frozen_ends_the_hold_in_a_fault():
    arm, clock = filming(lambda now_s, arm: noise(min(1, now_s)))
    with pytest.raises(VlachunkError, match="'top' stayed frozen"):
        run_with_orders(arm, {}, 999, Fixed([[1]] * 12), clock)


@pytest.mark.parametrize(
    "frame_at",
    [
        lambda now_s, arm: noise(0),
        lambda now_s, arm: noise(arm.pose["a.pos"]),
        lambda now_s, arm: np.concatenate([noise(min(1, now_s))[:4], noise(0)[4:]]),
    ],
    ids=["always still", "on the wrist", "a ball comes to rest"],
)
def test_a_rendered_scene_that_goes_still_is_no_frozen_camera(frame_at):
    arm, clock = filming(frame_at, ("a.pos",), follows=True)
    report = run_with_orders(arm, {}, 150, Fixed([[20]] * 12), clock, max_step=1)
    assert not [warning for warning in report.warnings if "camera" in warning]


def test_what_is_no_robot_is_refused_with_what_it_lacks():
    with pytest.raises(VlachunkError, match=r"lacks .*get_observation, send_action.*evaluate"):
        Executor(Numbered(), gym.make("CartPole-v1"))
    del (arm := Arm()).action_features
    with pytest.raises(VlachunkError, match="Arm lacks action_features"):
        Executor(Numbered(), arm).run("go")


STUCK = """
import os, signal, sys, time
from fakes import Arm, Fixed
from vlachunk import Executor, Safety

call, how = sys.argv[1:]
arm = Arm(("x.vel",))

def hang():
    if how == "for good":
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    time.sleep(1e6)

def fill_stderr():
    os.set_blocking(2, False)
    try:
        while True:
            os.write(2, b"x")
    except BlockingIOError:
        os.set_blocking(2, True)

arm.on_read = lambda: call == "get_observation" and len(arm.sent) > 3 and hang()
arm.on_send = lambda: call == "send_action" and len(arm.sent) > 3 and hang()
tell = lambda: os.write(1, b"stop at %.1f\\n" % arm.pose["x.vel"])
arm.disconnect = lambda: tell() and call == "disconnect" and hang()
if call == "stderr":
    fill_stderr()
Executor(Fixed([[9]] * 12), arm, safety=Safety(max_step=1, robot_timeout_s=0.3)).run("go", 2)
"""


def start_stuck(call, how):
    pipes, support = (
        {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE},
        Path(__file__).parents[1] / "support",
    )
    return subprocess.Popen([sys.executable, "-c", STUCK, call, how], cwd=support, text=True, **pipes)


@pytest.mark.parametrize("how", ["until interrupted", "for good"])
@pytest.mark.parametrize(
    ("call", "speed"), [("get_observation", 0.0), ("send_action", 1.0), ("disconnect", 0.0)]
)
@pytest.mark.slow
def test_a_call_that_never_returns_is_printed_and_the_process_ends(call, speed, how):
    printed, errors = (child := start_stuck(call, how)).communicate(timeout=60)
    assert (printed, child.returncode > 0) == (f"stop at {speed}\n", True)
    assert f"{call} took over" in errors


@pytest.mark.slow
def test_a_log_that_nobody_reads_does_not_hold_up_the_stop():
    with start_stuck("stderr", "") as child:
        has_spoken = select.select([child.stdout], [], [], 60)[0]
        child.kill()
        assert has_spoken and child.stdout.readline() == "stop at 0.0\n"


def test_a_speed_does_not_outlive_its_ticks_when_the_users_callback_blocks():
    arm = Arm(("x.vel",))
    rested = threading.Event()
    arm.on_send = lambda: arm.sent[-1]["x.vel"] or rested.set()
    waits = []

    def block(tick):
        if arm.pose["x.vel"] and not waits:
            waits.append(rested.wait(60))

    with Executor(Fixed([[1]] * 12), arm) as executor:
        executor.run("go", until=lambda: bool(waits), on_tick=block)
    assert waits == [True]
