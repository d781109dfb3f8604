"""`vlachunk ros` in the light install, with the real rclpy and a mock arm in another process, on loopback."""

import json
import math
import os
import platform
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from environments import LIGHT, make_environment
from servers import counting, eventually, in_thread

from vlachunk import Chunk, VlachunkError
from vlachunk.cli import main
from vlachunk.control.messages import Session
from vlachunk.ros.messages import read_image
from vlachunk.spec import PolicySpec

ROOT = Path(__file__).parents[2]
MESSAGES = ("diagnostic-msgs", "rosgraph-msgs", "sensor-msgs", "std-msgs", "std-srvs", "trajectory-msgs")
UNITS = ["policy_units:=degrees", "joint.gripper.scale:=-50", "joint.gripper.offset:=10"]
PARAMETERS = [*UNITS, "joint.pan.ros_name:=joint_1", "task:=Go."]


JOINTS = ["pan.pos", "gripper.pos"]
SPEC = PolicySpec(2, 2, JOINTS, JOINTS, cameras={"top": (48, 64, 3)}, rate_hz=30)


class Reaching(Session):
    """Pan goes to the instruction's length in degrees, and the gripper to the frame's red minus its blue."""

    def answer(self, request):
        observation, task = request.observation, request.task
        red, _, blue = observation["observation.images.top"].mean((0, 1))
        yield Chunk(np.tile(np.float32([len(task), round((red - blue) / 10)]), (12, 1)))


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("ROS's wheels are for Linux on x86-64")
    packages = [LIGHT, "ros-rclpy[fastrtps]==9.1.2", *(f"ros-{name}" for name in MESSAGES)]
    return make_environment(tmp_path_factory.mktemp("ros"), *packages) / "python"


@pytest.fixture
def rig(python, tmp_path):
    """Starts the arm, the node and an operator, which find no other ROS."""
    ros = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_STATIC_PEERS": "", "ROS_HOME": str(tmp_path)}
    ros["ROS_DOMAIN_ID"] = str(1 + os.getpid() % 100)
    log = tmp_path / "commands.jsonl"
    log.touch()
    with ExitStack() as stack:

        def launch(*arguments, **pipes):
            process = subprocess.Popen([python, "-I", *arguments], env=os.environ | ros, text=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        def start(parameters=PARAMETERS, arm_flags=()):
            server = stack.enter_context(in_thread(counting(new_session=Reaching, spec=SPEC)))
            flags = ["--joints", "gripper", "joint_1", "--cameras", "top", "--size", "64", "48", *arm_flags]
            launch(ROOT / "examples/mock_ros_arm.py", *flags, f"--log={log}")
            speeds = ["joint.pan.max_velocity:=0.5", "joint.gripper.max_velocity:=1"]
            given = [word for parameter in (*parameters, *speeds) for word in ("-p", parameter)]
            command = ["-m", "vlachunk", "ros", f"--policy={server.url}", "--ros-args", *given]
            node = launch(*command, stderr=subprocess.PIPE)
            operator = launch(
                ROOT / "tests/support/ros_operator.py", stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )

            def do(*words):
                print(json.dumps(words), file=operator.stdin, flush=True)
                return json.loads(operator.stdout.readline())

            def commands():
                return [json.loads(line) for line in log.read_text().split("\n")[:-1]]

            def pan():
                return [round(math.degrees(command["goals"]["joint_1"]), 3) for command in commands()]

            return SimpleNamespace(node=node, do=do, commands=commands, pan=pan)

        yield start


def started(robot):
    eventually(lambda: robot.do("call", "start")[0])
    return robot


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parameters", "arm_flags"),
    [
        ([], []),
        (
            ["controller:=position", "controller_joints:=[gripper,joint_1]", "compressed:=true"],
            ["--compressed"],
        ),
    ],
)
def test_it_starts_paused_and_drives_by_name_in_the_stated_units(rig, parameters, arm_flags):
    robot = rig([*PARAMETERS, *parameters], arm_flags)
    eventually(lambda: robot.do("status")["message"] == "paused")
    assert robot.commands() == []
    started(robot)
    goals = {"joint_1": math.radians(len("Go.")), "gripper": (18 - 10) / -50}
    eventually(lambda: robot.commands() and robot.commands()[-1]["goals"] == pytest.approx(goals, abs=1e-5))
    robot.do("publish", "/vlachunk/instruction", "Go further.")
    eventually(lambda: robot.pan()[-1] == len("Go further."))
    assert np.abs(np.diff(robot.pan())).max() <= math.degrees(0.5 / 30) + 1e-3
    assert robot.do("call", "go_home")[0]
    eventually(lambda: abs(robot.pan()[-1]) < 0.01 and robot.do("status")["state"] == "paused")


@pytest.mark.slow
@pytest.mark.parametrize("topic", ["top", "joint_states"])
def test_a_silent_topic_is_a_hold_until_it_is_back_and_a_shutdown_sends_the_stop(rig, topic):
    robot = started(rig())
    robot.do("publish", "/vlachunk/instruction", "x" * 900)
    eventually(lambda: robot.pan() and robot.pan()[-1] > 8)
    robot.do("publish", "/mock_arm/silence", topic)
    eventually(lambda: topic in robot.do("status")["message"])
    held = robot.pan()[-1]
    assert topic in robot.do("call", "start")[1] and robot.do("status")["state"] == "paused"
    assert robot.pan()[-1] == pytest.approx(held, abs=1)
    robot.do("publish", "/mock_arm/silence", "")
    eventually(lambda: robot.pan()[-1] > held + 10)
    robot.node.send_signal(signal.SIGINT)
    assert robot.node.wait(30) == 0
    eventually(lambda: robot.pan()[-1] <= robot.pan()[-2])  # where it was measured, behind its last command


@pytest.mark.slow
def test_it_keeps_simulated_time_and_stops_when_that_is_reset(rig):
    robot = rig([*PARAMETERS, "use_sim_time:=true"])
    assert robot.do("call", "start") == [False, "The node's clock has not started."]
    now_s = 100
    while not robot.commands():
        robot.do("run_clock", now_s, 1)
        robot.do("call", "start")
        now_s += 1
        assert now_s < 160
    time.sleep(0.5)
    count = len(robot.commands())
    time.sleep(0.5)
    assert len(robot.commands()) == count
    robot.do("run_clock", 0, 2.5)
    assert len(robot.commands()) == count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parameters", "said"),
    [
        (UNITS[1:], "policy_units:=degrees or radians"),
        (UNITS[:1], "joint.gripper.scale"),
        ([*UNITS, "controller:=position"], "controller_joints must list"),
    ],
)
def test_a_unit_or_an_order_is_never_guessed(rig, parameters, said):
    robot = rig(parameters)
    assert said in robot.node.stderr.read() and (robot.node.wait(), robot.commands()) == (2, [])


def test_without_ros_one_line_says_what_to_source(capsys):
    assert main(["ros", "--policy=conveyor"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "source /opt/ros" in line


@pytest.mark.parametrize("encoding", ["rgb8", "bgr8", "rgba8", "bgra8"])
def test_a_frame_with_padded_rows_is_read_as_rgb(encoding):
    rgba = np.random.default_rng(0).integers(0, 256, (3, 5, 4), np.uint8)
    pixels = rgba[..., ["rgba".index(letter) for letter in encoding[:-1]]]
    rows = np.pad(pixels.reshape(3, -1), ((0, 0), (0, 7)))
    message = SimpleNamespace(encoding=encoding, height=3, width=5, step=rows.shape[1], data=rows.tobytes())
    assert np.array_equal(read_image(message), rgba[..., :3])
    message.data = message.data[:-1]
    with pytest.raises(VlachunkError, match="size"):
        read_image(message)
