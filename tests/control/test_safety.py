import os
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from fakes import TICK_S, UNLIMITED, Arm, Fixed, Numbered, latencies

from vlachunk import Executor, Safety, VlachunkError
from vlachunk.control.clocks import VirtualClock
from vlachunk.spec import PolicySpec


def run(policy, arm, ticks, clock=None, rename_map=None, **safety):
    safety = Safety(**{"return_to_start": False, "max_step": np.inf} | safety)
    executor = Executor(policy, arm, clock=clock or VirtualClock(), safety=safety, rename_map=rename_map)
    return executor.run("go", ticks * TICK_S)


def test_joints_and_cameras_are_bound_by_name_or_by_a_rename_map():
    policy = Fixed([[1, 2]], joints=("a", "b"), cameras={"wrist": (2, 2, 3)})
    arm = Arm(("b.pos", "x.pos"), ("top", "side"))
    arm.pose = {"b.pos": 20.0, "x.pos": 10.0}
    run(policy, arm, 1, rename_map={"x": "a", "observation.images.side": "observation.images.wrist"})
    assert arm.sent == [{"x.pos": 1, "b.pos": 2}]
    assert policy.seen[0]["agent_pos"].tolist() == [10, 20]
    assert {name: frame.max() for name, frame in policy.seen[0]["pixels"].items()} == {"wrist": 1}


@pytest.mark.parametrize(
    ("joints", "rename_map", "cause"),
    [
        (("a",), None, r"\['top', 'wrist'\].*\['top', 'side'\].*--rename_map"),
        (("a", "b"), {"side": "wrist"}, r"not take b\..*--rename_map"),
        (("a",), {"sid": "wrist"}, "Did you mean 'side'"),
        (("a",), {"side": "top"}, "one name"),
    ],
)
def test_names_that_do_not_bind_are_refused_before_connecting(joints, rename_map, cause):
    arm, cameras = Arm(cameras=("top", "side")), dict.fromkeys(("top", "wrist"), (2, 2, 3))
    with pytest.raises(VlachunkError, match=cause):
        run(Fixed([[1]], joints=joints, cameras=cameras), arm, 1, rename_map=rename_map)
    assert arm.log == []


def test_radians_for_degrees_are_caught_before_any_command(caplog):
    policy, arm = Fixed([[70]], spec=PolicySpec(state_range=np.float32([[45], [100]]))), Arm(start=1.2)
    with pytest.raises(VlachunkError, match=r"a\.pos is 1\.2, not 45 to 100.*radians where"):
        run(policy, arm, 3)
    assert arm.log == ["stop"]
    assert "outside the range" in run(policy, arm, 3, refuse_untrained_state=False).warnings[0]


def test_a_delivery_with_a_nan_sends_no_row_and_a_jump_is_limited_and_counted():
    arm = Arm()
    assert run(Fixed([[1], [2], [np.nan]]), arm, 5).rejected_deliveries > 0
    assert arm.sent == []
    report = run(Fixed([[1], [100], [100], [100]]), arm, 4, max_step=2, limits={"a": (-6, 6)})
    assert (arm.path(), report.limited_ticks) == ([1, 3, 5, 6], 3)


def test_the_step_is_limited_from_the_measured_pose_and_when_leaving_a_hold():
    arm = Arm(start=-10.0)
    run(Numbered(2), arm, 9, latencies(0, 5, 99), max_step={"a": 3})
    assert arm.path() == [-7, *[-4] * 6, -1, 2]


def test_limits_come_from_training_and_from_calibration_by_default():
    arm = Arm()
    run(Fixed([[99]] * 12, spec=PolicySpec(action_range=np.float32([[-10], [10]]))), arm, 12, max_step=None)
    assert arm.path() == [*range(1, 11), 10, 10]

    arm, motor = Arm(), SimpleNamespace(norm_mode=SimpleNamespace(name="DEGREES"), model="sts3215")
    arm.bus = SimpleNamespace(
        motors={"a": motor}, calibration={"a": SimpleNamespace(range_min=0, range_max=1365)}
    )
    run(Fixed([[99]] * 12), arm, 7, max_step=None)
    assert arm.path() == pytest.approx([10, 20, 30, 40, 50, 60, 60])


def test_a_start_outside_given_limits_and_bad_settings_are_refused():
    arm = Arm(start=9.0)
    for safety, cause in (
        ({"limits": {"a": (0, 5)}}, "rests at 9"),
        ({"limits": {"a": (5, 0)}}, "lowest, highest"),
        ({"limits": {"c": (0, 5)}}, "Unknown joint 'c'"),
        ({"max_step": 0}, "max_step"),
        ({"max_age_s": float("nan")}, "max_age_s"),
    ):
        with pytest.raises(VlachunkError, match=cause):
            run(Numbered(), arm, 1, **safety)
    assert arm.sent == []


@pytest.mark.parametrize(("key", "differences"), [("x.vel", None), ("x", ["x"])])
def test_a_hold_and_the_stop_zero_differences_and_keep_positions(key, differences):
    arm = Arm((key, "gripper.pos"))
    run(Fixed([[3, 7]] * 2), arm, 8, latencies(0, 5, 99), differences=differences)
    assert arm.path(key) == [3, 3, *[0] * 5, 3, 0]
    assert (set(arm.path("gripper.pos")), arm.log[-1]) == ({7}, "stop")


def test_a_robot_with_its_own_hold_is_asked_to_use_it():
    arm = Arm()
    arm.supports_command_hold, arm.hold = True, lambda: arm.log.append("hold")
    run(Numbered(1), arm, 2, latencies(0, 99))
    assert arm.log == [{"a.pos": 0}, "hold", "hold", "stop"]


def test_actions_expire_with_their_observation():
    arm = Arm()
    report = run(Numbered(50), arm, 20, latencies(0, 99), max_age_s=10.5 * TICK_S)
    assert arm.path() == [*range(11), *[10] * 9]
    assert report.expired_requests == 1


def test_a_late_reply_is_discarded_and_never_answers_a_later_request():
    expired, arm = threading.Event(), Arm()

    class LateOnce(Numbered):
        def predict(self, observation, task):
            expired.wait()
            return super().predict(observation, task)

    with Executor(
        LateOnce(), arm, safety=Safety(max_age_s=0.3, max_step=np.inf, return_to_start=False)
    ) as executor:
        report = executor.run(
            "go",
            until=lambda: bool(arm.sent),
            on_tick=lambda _: executor.report.expired_requests and expired.set(),
        )
    assert report.expired_requests >= 1
    assert arm.path()[0] >= 100


def test_a_stuck_policy_ends_in_a_hold_the_way_home_and_a_disconnect_with_the_last_ticks():
    arm = Arm()
    executor = Executor(
        Numbered(3), arm, clock=latencies(0, np.inf), safety=Safety(policy_timeout_s=1, max_step=9)
    )
    with pytest.raises(VlachunkError, match="no usable action for 1 s"):
        executor.run("go")
    assert arm.path()[:34] == [0, 1, *[2] * 32]
    assert (np.diff(arm.path()[33:]) < 0).all() and arm.log[-2:] == [{"a.pos": 0}, "stop"]
    assert "no usable action" in executor.report.fault
    assert [tick.index for tick in executor.report.last_ticks] == list(range(34))


@pytest.mark.sweep
@pytest.mark.parametrize("in_main_thread", [True, False])
def test_a_camera_that_never_returns_ends_in_one_disconnect(in_main_thread):
    arm, released, errors = Arm(), threading.Event(), []
    arm.on_read = lambda: arm.sent and released.wait()
    arm.disconnect = lambda: (arm.log.append("stop"), released.set())

    def go():
        with Executor(Numbered(), arm, safety=Safety(robot_timeout_s=0.3)) as executor:
            try:
                executor.run("go")
            except VlachunkError as error:
                errors.append(str(error))

    if in_main_thread:
        go()
    else:
        (thread := threading.Thread(target=go)).start()
        thread.join()
    assert "get_observation took over 0.3 s" in errors[0]
    assert (arm.log.count("stop"), arm.log[-1]) == (1, "stop")


@pytest.mark.parametrize(
    ("number", "kind"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_sends_the_robot_home_and_stops_it_once(number, kind, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    arm, handler = Arm(), signal.getsignal(signal.SIGTERM)
    arm.on_send = lambda: len(arm.sent) == 3 and os.kill(os.getpid(), number)
    with pytest.raises(kind):
        Executor(Numbered(), arm, clock=VirtualClock(), safety=UNLIMITED).run("go", 5)
    assert (arm.path()[:3], arm.log[-2:], arm.log.count("stop")) == ([0, 1, 2], [{"a.pos": 0}, "stop"], 1)
    assert (np.diff(arm.path()[2:]) < 0).all()
    assert signal.getsignal(signal.SIGTERM) == handler


def test_the_first_error_is_shown_when_stopping_fails_too():
    arm = Arm()
    arm.on_read, arm.disconnect = lambda: {}["camera"], lambda: 1 / 0
    with pytest.raises(KeyError, match="camera") as caught:
        run(Numbered(), arm, 3)
    assert "ZeroDivisionError" in caught.value.__notes__[0]


def test_a_normal_finish_returns_gently_to_the_start_and_then_disconnects():
    arm = Arm(start=5.0)
    report = Executor(Fixed([[50]] * 12), arm, clock=VirtualClock(), safety=Safety(max_step=1)).run("go", 2)
    back = arm.path()[report.ticks - 1 :]
    assert (back[0], back[-1], arm.log[-1]) == (50, 5, "stop")
    assert -0.51 < np.diff(back).min() <= np.diff(back).max() < 0


def test_a_dry_run_infers_and_sends_nothing():
    arm, policy = Arm(("x.vel", "a.pos")), Fixed([[1, 2]] * 12)
    report = Executor(policy, arm, clock=VirtualClock(), dry_run=True).run("go", 1)
    assert (arm.log, report.starved_ticks, len(policy.seen)) == (["stop"], 0, 8)


@pytest.mark.parametrize(("ticks", "verdict"), [(6, "keeps up"), (7, "hold between"), (200, "would expire")])
def test_the_verdict_on_speed_needs_no_connection(ticks, verdict):
    arm = Arm()
    safety = Safety(max_age_s=5)
    assert verdict in Executor(Numbered(), arm, clock=latencies(ticks - 0.1), safety=safety).describe_speed(
        "go"
    )
    assert arm.log == []
