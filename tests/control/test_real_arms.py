"""Arms that lag, sag, grip and get blocked, and readings that are wrong."""

from dataclasses import replace

import numpy as np
import pytest
from fakes import TICK_S, Fixed, MockLeader, latencies
from physics import PhysicalRobot, Servo

from vlachunk import Chunk, Controller, Executor, Safety, VlachunkError
from vlachunk.spec import PolicySpec

ELBOW, GRIPPER = "elbow.pos", "gripper.pos"
STAYS = Safety(return_to_start=False)


def arm(servo, gripper=None, clock=None):
    servos = {ELBOW: servo} | ({GRIPPER: gripper} if gripper else {})
    return PhysicalRobot(clock or latencies(2), servos)


def run(robot, policy, ticks, events=None, safety=None, leader=None):
    """Each event is called with the executor after its tick. Returns the report, and the true poses."""
    poses = []

    def on_tick(tick):
        poses.append(robot.pose)
        (events or {}).get(tick.index, id)(executor)

    with Executor(policy, robot, clock=robot.clock, safety=safety, leader=leader) as executor:
        report = executor.run("go", ticks * TICK_S, on_tick=on_tick)
    return report, poses


def rest(robot):
    robot.clock.sleep_until(robot.clock.now() + 10)
    return robot.pose[ELBOW]


LAGGING = [{"speed": 17}, {"speed": 60}, {"lag_s": 0.3}, {"speed": 100, "lag_s": 0.1, "sag": 3}]


@pytest.mark.sweep
@pytest.mark.parametrize("servo", LAGGING)
@pytest.mark.parametrize("order", ["pause", "stop", "a controller's stop"])
def test_an_arm_that_lags_rests_within_3_degrees_and_a_tick_of_where_it_was_stopped(order, servo):
    for at in range(4, 30):
        robot = arm(Servo(**servo))
        policy = Fixed([[170]] * 30)
        if order == "a controller's stop":
            controller = Controller(policy, safety=Safety(max_step=10), clock=robot.clock)
            for _ in range(at):
                if command := controller.step(robot.get_observation(), "go"):
                    robot.send_action(command)
                robot.clock.sleep_until(robot.clock.now() + TICK_S)
            stopped_at = robot.pose[ELBOW]
            robot.send_action(controller.stop())
        else:
            stopped_at = run(robot, policy, 120, {at: getattr(Executor, order)}, STAYS)[1][at][ELBOW]
        motion = min(servo.get("speed", 300), 100 / servo.get("lag_s", 1e-9)) * TICK_S
        assert abs(rest(robot) - stopped_at) <= 3 + motion


def test_a_heavy_arm_does_not_sink_however_often_it_is_paused():
    robot = arm(Servo(40, lag_s=0.05, sag=8))
    events = {tick: Executor.resume if tick % 40 else Executor.pause for tick in range(40, 400, 20)}
    report, poses = run(robot, Fixed([[48]] * 30), 400, events, STAYS)
    assert all(abs(pose[ELBOW] - 40) < 1 for pose in poses[30:]) and not report.warnings


def test_a_gripper_keeps_its_grip_in_a_pause_and_does_not_keep_the_arm_from_being_home():
    gripper = Servo(0, lag_s=0.05)
    robot = arm(Servo(lag_s=0.05), gripper)

    def put_an_object_in(executor):
        gripper.walls = (35, 100)

    class OpensAndCloses(Fixed):
        def predict(self, observation, task):
            return Chunk(np.float32([[30, 60 if gripper.walls[0] < 0 else 0]] * 30))

    grips = []
    events = {30: put_an_object_in, 60: Executor.pause, 120: Executor.resume}
    events |= {tick: lambda executor: grips.append(gripper.goal) for tick in (59, 119, 121, 125, 149)}
    report, _ = run(robot, OpensAndCloses([]), 150, events)
    assert grips == [0] * 5 and all("cut to it" in warning for warning in report.warnings)
    assert robot.cut_at == pytest.approx({ELBOW: 0, GRIPPER: 35}, abs=3)


def test_a_blocked_joint_does_not_spring_forwards_when_it_is_freed_in_a_pause():
    robot = arm(servo := Servo(lag_s=0.05))
    servo.walls = (-20, 20)
    events = {40: Executor.pause, 60: lambda executor: setattr(servo, "walls", (-180, 180))}
    assert max(pose[ELBOW] for pose in run(robot, Fixed([[150]] * 30), 120, events)[1]) < 23


@pytest.mark.parametrize("servo", [{"speed": 10}, {"sag": 8, "lag_s": 0.1}])
def test_the_torque_is_cut_only_once_the_arm_is_measured_at_home(servo):
    robot = arm(Servo(**servo))
    assert run(robot, Fixed([[70]] * 30), 200)[1][-1][ELBOW] > 55
    assert abs(robot.cut_at[ELBOW]) <= 3


@pytest.mark.parametrize("is_ordered", [False, True])
def test_an_arm_that_is_blocked_on_its_way_home_says_so_stops_pushing_and_keeps_its_torque(is_ordered):
    robot = arm(servo := Servo())
    events = {30: lambda executor: setattr(servo, "walls", (50, 180))}
    events |= {31: Executor.go_home, 32: Executor.resume} if is_ordered else {}
    report, _ = run(robot, Fixed([[90]] * 30), 200, events)
    assert "could not get home" in report.warnings[-1]
    assert robot.cut_at is None and servo.goal == pytest.approx(50, abs=2)


@pytest.mark.parametrize("fault", ["failed", "not a number", "impossible", "frozen camera"])
def test_after_a_fault_of_its_readings_the_arm_holds_where_it_is(fault):
    robot = arm(Servo(lag_s=0.05))

    def strike(executor):
        wrong = {"failed": OSError("no packet"), "not a number": {ELBOW: np.nan}, "impossible": {ELBOW: 150}}
        robot.wrong_readings = [wrong[fault]] * 999 if fault in wrong else []
        robot.frozen_s = robot.clock.now()

    with pytest.raises((OSError, VlachunkError)):
        run(robot, Fixed([[60]] * 30), 999, {60: strike})
    assert rest(robot) == pytest.approx(60, abs=1) and robot.cut_at is None


@pytest.mark.sweep
@pytest.mark.parametrize("offsets", [[120], [-120] * 4, [15], [120] * 30])
@pytest.mark.parametrize("at", [8, 9, 10, 11, 14, 15, 16, 17, 18])
@pytest.mark.parametrize("mode", ["running", "pause", "go_home", "take_over"])
def test_a_wrong_reading_moves_the_arm_in_no_mode(mode, at, offsets):
    if mode == "pause" and len(offsets) == 30 and 9 < at < 16:
        offsets = [300] * 30  # a pose that lasts in a pause may be a hand's, unless the joint cannot reach it
    robot = arm(Servo(lag_s=0.05))
    robot.config.joint_limits = {"elbow": (-130, 130)}
    orders = {} if mode == "running" else {10: getattr(Executor, mode), 15: Executor.resume}

    def strike(executor):
        robot.wrong_readings = [{ELBOW: offset} for offset in offsets]
        orders.get(at, id)(executor)

    events = orders | {at: strike}
    _, poses = run(robot, Fixed([[0]] * 30), 70, events, leader=MockLeader({ELBOW: 0.0}))
    assert max(abs(pose[ELBOW]) for pose in poses) < 1


def test_a_wrong_first_reading_is_not_taken_for_home():
    robot = arm(Servo(), clock=latencies(4))
    robot.wrong_readings = [{ELBOW: 120}]
    _, poses = run(robot, Fixed([[20]] * 30), 60)
    assert max(pose[ELBOW] for pose in poses) < 21 and abs(robot.cut_at[ELBOW]) < 1


@pytest.mark.parametrize("keep_torque", [True, False])
def test_an_arm_that_is_left_raised_keeps_its_torque_unless_the_user_says_otherwise(keep_torque):
    robot = arm(Servo())
    run(robot, Fixed([[60]] * 30), 30, safety=replace(STAYS, keep_torque=keep_torque))
    assert (robot.cut_at is None) == keep_torque


def test_a_joint_may_sag_past_a_given_limit_but_no_command_passes_it():
    robot = arm(Servo(-43, sag=3))
    events = {20: Executor.pause, 40: Executor.resume}
    report, _ = run(robot, Fixed([[-50]] * 30), 60, events, Safety(limits={"elbow": (-40, 60)}))
    assert min(command[ELBOW] for command in robot.commands) == -40 and report.ticks == 60


@pytest.mark.parametrize(
    ("elbow", "gripper", "runs"), [(8, 90, True), (25, 10, False), (-40, 10, False), (0.3, 10, False)]
)
def test_a_start_is_refused_only_if_it_is_far_from_the_training(elbow, gripper, runs):
    spec = PolicySpec(state_range=np.float32([[-20, 0], [0, 30]]))
    robot = arm(Servo(elbow), Servo(gripper))
    if runs:
        run(robot, Fixed([[0, 0]] * 30, spec=spec), 5)
    else:
        with pytest.raises(VlachunkError, match=r"trained on: elbow\.pos"):
            run(robot, Fixed([[0, 0]] * 30, spec=spec), 5)
    assert bool(robot.commands) == runs


class Waving(Fixed):
    """It swings each joint at up to 190 degrees a second, and snaps each gripper open and shut."""

    def __init__(self, robot):
        super().__init__([])
        self.robot = robot
        high = np.float32([0.3 if key in robot.velocities else 100 for key in robot.action_features])
        self.spec = PolicySpec(action_range=np.stack([-high, high]))

    def predict(self, observation, task):
        time_s = self.robot.clock.now() + np.arange(50) * TICK_S
        columns = [
            40 * (np.sin(time_s * 2) > 0)
            if "gripper" in key
            else 0.2 * np.sin(time_s)
            if "vel" in key
            else 60 * np.sin(time_s * np.pi / (1 + index))
            for index, key in enumerate(self.robot.action_features)
        ]
        return Chunk(np.stack(columns, 1).astype(np.float32))


@pytest.mark.sweep
@pytest.mark.parametrize("camera_hz", [5, 30])
@pytest.mark.parametrize(
    ("sides", "velocities", "servo"),
    [
        ([""], [], {"lag_s": 0.06, "sag": 1.5}),
        (["left_", "right_"], [], {"lag_s": 0.06, "sag": 1.5}),
        (["arm_"], ["x.vel", "y.vel", "theta.vel"], {"lag_s": 0.06}),
        ([""], [], {"lag_s": 0.2, "sag": 8, "speed": 90}),
        ([""], [], {"sag": 8}),
    ],
    ids=["SO-101", "two arms", "LeKiwi", "heavy", "heavy and stiff"],
)
def test_a_healthy_robot_is_never_held_or_refused(sides, velocities, servo, camera_hz):
    servos = {}
    for side in sides:
        servos |= {f"{side}joint_{index}.pos": Servo(**servo) for index in range(5)}
        servos[f"{side}gripper.pos"] = gripper = Servo(30, lag_s=0.03)
        gripper.walls = (20, 100)  # an object
    robot = PhysicalRobot(latencies(3), servos, velocities, camera_hz)
    holds = []

    def operate(tick):
        holds.append(tick.hold)
        {300: executor.pause, 400: executor.resume}.get(tick.index, bool)()

    with Executor(Waving(robot), robot, clock=robot.clock) as executor, executor.connected():
        for _ in range(2):
            report = executor.run("wave", 20, on_tick=operate)
            assert report.starved_ticks == 6 and all("cut to it" in warning for warning in report.warnings)
    assert set(holds) == {None, "starved", "paused"} and robot.cut_at
