"""A mock arm for `vlachunk ros`, with lagging joints and noisy cameras. It needs ROS 2, NumPy and Pillow.

    python examples/mock_ros_arm.py --joints shoulder_pan shoulder_lift elbow_flex --cameras front

It takes both kinds of command. To stop a topic, publish a camera's name or "joint_states"
on /mock_arm/silence.
"""

import argparse
import array
import contextlib
import io
import itertools
import json
import os
import time
from pathlib import Path

import numpy as np
import rclpy
from PIL import Image as Picture
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import CompressedImage, Image, JointState
from std_msgs.msg import Float64MultiArray, String
from trajectory_msgs.msg import JointTrajectory

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
FRAMES = 7
PROFILE = str(Path(__file__).with_name("fastdds_large_frames.xml"))
FOLLOWING = 0.3  # the share of the way to its goal that a joint covers in 10 ms


class MockArm(Node):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__("mock_arm")
        self.positions = dict.fromkeys(options.joints, 0.0)  # in radians
        self.goals = dict(self.positions)
        self.silent = ""
        self.log = options.log and options.log.open("w", buffering=1)
        self.states = self.create_publisher(JointState, "joint_states", 10)
        self.create_timer(0.01, self.move)
        self.create_subscription(JointTrajectory, "joint_trajectory", self.on_trajectory, 10)
        self.create_subscription(Float64MultiArray, "commands", self.on_positions, 10)
        self.create_subscription(
            String, "~/silence", lambda message: setattr(self, "silent", message.data), 1
        )
        for name in options.cameras:
            self.add_camera(name, options.size, options.compressed)

    def add_camera(self, name: str, size: list[int], is_compressed: bool) -> None:
        """It sees a noisy red wall, in bgr8."""
        width, height = size
        messages = []
        noise = np.random.default_rng(0).integers(0, 9, (FRAMES, height, width, 3), np.uint8)
        for rgb in noise + np.uint8([200, 90, 20]):
            if is_compressed:
                Picture.fromarray(rgb).save(file := io.BytesIO(), "JPEG")
                messages.append(CompressedImage(format="jpeg", data=array.array("B", file.getvalue())))
            else:
                data = array.array("B", rgb[..., ::-1].tobytes())
                messages.append(Image(height=height, width=width, encoding="bgr8", step=3 * width, data=data))
        topic = f"{name}/image_raw/compressed" if is_compressed else f"{name}/image_raw"
        publisher = self.create_publisher(type(messages[0]), topic, qos_profile_sensor_data)
        frames = itertools.cycle(messages)
        self.create_timer(1 / 30, lambda: self.silent == name or publisher.publish(next(frames)))

    def move(self) -> None:
        for name, goal in self.goals.items():
            self.positions[name] += FOLLOWING * (goal - self.positions[name])
        if self.silent == "joint_states":
            return
        # As on a robot whose gripper has a driver of its own, no message has all of the joints.
        *arm, last = self.positions
        for names in (arm[::-1], [last]):
            self.states.publish(JointState(name=names, position=[self.positions[name] for name in names]))

    def on_trajectory(self, message: JointTrajectory) -> None:
        self.follow(dict(zip(message.joint_names, message.points[-1].positions, strict=True)))

    def on_positions(self, message: Float64MultiArray) -> None:
        self.follow(dict(zip(self.goals, message.data, strict=True)))

    def follow(self, goals: dict[str, float]) -> None:
        self.goals |= goals
        if self.log:
            print(json.dumps({"time_s": time.time(), "goals": goals}), file=self.log)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--joints", nargs="+", default=JOINTS)
    parser.add_argument("--cameras", nargs="*", default=["front", "wrist"])
    parser.add_argument("--size", nargs=2, type=int, default=[640, 480], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--compressed", action="store_true")
    parser.add_argument("--log", type=Path, help="a file for each command, as JSON lines")
    options, ros_arguments = parser.parse_known_args()
    os.environ.setdefault("FASTDDS_DEFAULT_PROFILES_FILE", PROFILE)
    os.environ.setdefault("FASTRTPS_DEFAULT_PROFILES_FILE", PROFILE)  # its name up to ROS 2 Jazzy
    rclpy.init(args=ros_arguments, signal_handler_options=SignalHandlerOptions.NO)
    with contextlib.suppress(KeyboardInterrupt):
        rclpy.spin(MockArm(options))


if __name__ == "__main__":
    main()
