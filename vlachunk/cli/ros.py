"""Run a policy as a ROS 2 node, which commands a ros2_control trajectory or position controller."""

from argparse import REMAINDER, ArgumentParser, Namespace
from importlib.util import find_spec

from vlachunk.cli.arguments import POLICY_FLAGS, add_flags, chosen_policy
from vlachunk.errors import InputError, InstallError

_PACKAGES = ("rclpy", "diagnostic_msgs", "sensor_msgs", "std_msgs", "std_srvs", "trajectory_msgs")


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, *POLICY_FLAGS, policy="an exported folder, ws://HOST:PORT, or any other policy")
    parser.set_defaults(policy=None)
    meaning = "all that follows goes to ROS: -p NAME:=VALUE, -r FROM:=TO and --params-file FILE"
    parser.add_argument("--ros-args", nargs=REMAINDER, default=[], help=meaning)


def run(options: Namespace) -> None:
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        raise InstallError(
            f"{missing[0]} was not found. Source your ROS 2, as in `source /opt/ros/jazzy/setup.bash`."
        )
    if options.policy is None:
        raise InputError("Give the policy, with --policy.")
    from vlachunk.ros.node import run_node

    policy = chosen_policy(options)
    print(policy.description, flush=True)
    run_node(policy, options.ros_args)
