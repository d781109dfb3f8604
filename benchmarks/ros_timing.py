"""How punctual `vlachunk ros` is, and how soon it holds when a topic goes silent.

    python benchmarks/ros_timing.py outputs/act-full-exported

Run it with a sourced ROS 2 and the light install. The policy has six joints and the cameras front and wrist,
as `runtimes.py export` makes it. Times are taken where the mock arm receives each command.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import rclpy
from rcl_interfaces.msg import Log
from rclpy.node import Node
from std_msgs.msg import String
from std_srvs.srv import Trigger

ARM = Path(__file__).parents[1] / "examples/mock_ros_arm.py"
JOINTS = ("a", "b", "c", "d", "e", "f")
TICK_S = 1 / 30


def start(node: Node) -> None:
    client = node.create_client(Trigger, "/vlachunk/start")
    while True:
        client.wait_for_service()
        rclpy.spin_until_future_complete(node, answer := client.call_async(Trigger.Request()), timeout_sec=5)
        if answer.done() and answer.result().success:
            return
        time.sleep(0.2)


def describe_lateness(times_s: np.ndarray) -> str:
    """A tick with no command counts as a miss."""
    ticks = np.round((times_s - times_s[0]) / TICK_S)
    errors_s = times_s - ticks * TICK_S
    errors_s = np.abs(errors_s - np.median(errors_s))
    on_time = len(np.unique(ticks[errors_s < TICK_S / 2])) / (ticks[-1] + 1)
    p50, p99, limit = np.quantile(errors_s, [0.5, 0.99, 1]) * 1000
    return (
        f"{on_time:.2%} of {ticks[-1] + 1:.0f} ticks had a command within half a tick. "
        f"The error's median is {p50:.1f} ms, its p99 {p99:.1f} ms, and its most {limit:.1f} ms."
    )


def time_holds(node: Node) -> None:
    holds_s: list[float] = []

    def on_log(message: Log) -> None:
        if "The robot holds" in message.msg:
            holds_s.append(message.stamp.sec + message.stamp.nanosec / 1e9)

    node.create_subscription(Log, "/rosout", on_log, 10)
    silence = node.create_publisher(String, "/mock_arm/silence", 1)
    for topic in ("front", "joint_states"):
        time.sleep(3)
        silent_s = time.time()
        silence.publish(String(data=topic))
        while not holds_s or holds_s[-1] < silent_s:
            rclpy.spin_once(node)
        print(f"The robot held {holds_s[-1] - silent_s:.2f} s after {topic} went silent.")
        silence.publish(String(data=""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policy")
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    os.environ |= {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_STATIC_PEERS": ""}
    with ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "commands.jsonl"
        parameters = ["-p", f"joints:=[{','.join(JOINTS)}]", "-p", "policy_units:=radians"]
        for command in (
            [ARM, "--joints", *JOINTS, "--log", log],
            ["-m", "vlachunk", "ros", "--policy", options.policy, "--ros-args", *parameters],
        ):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, *command])).terminate)
        rclpy.init()
        node = Node("timer")
        start(node)
        while not log.stat().st_size:
            time.sleep(0.1)
        time.sleep(options.seconds)
        lines = log.read_text().split("\n")[:-1]
        print(describe_lateness(np.array([json.loads(line)["time_s"] for line in lines])))
        time_holds(node)


if __name__ == "__main__":
    main()
