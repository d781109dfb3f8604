"""Report versions, the device, rendering, and whether this machine keeps up with a policy."""

import platform
from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import add_decoding, add_policy, chosen_policy

_PACKAGES = ("vlachunk", "torch", "transformers", "lerobot", "mujoco", "gymnasium", "numpy")


def add_arguments(parser: ArgumentParser) -> None:
    add_policy(parser)
    add_decoding(parser)
    parser.add_argument("--fps", type=float, help="(default: the policy's own rate, or 30)")
    parser.add_argument("--task", default="Put the red cube in the left bin.", help="the instruction to time")


def run(options: Namespace) -> None:
    from vlachunk.bench.machine import describe_machine
    from vlachunk.control.clocks import WallClock
    from vlachunk.control.executor import Executor
    from vlachunk.models.devices import resolve_device
    from vlachunk.robots.gym_robot import SCENE_SAFETY, GymRobot
    from vlachunk.sim.scenes import DEFAULT_SCENE, find_scene
    from vlachunk.sim.viewer import display_problem

    print(f"Versions: python {platform.python_version()}, {', '.join(map(_version, _PACKAGES))}")
    machine = describe_machine(resolve_device(options.device))
    print(f"Device: {machine['device']}, with {machine['cores']} cores of {machine['cpu']}")
    env, problem = find_scene(DEFAULT_SCENE).make(), display_problem()
    cameras = ", ".join(env.reset()[0]["pixels"])
    print(f"Rendering: the simulator's cameras work ({cameras}), and need no OpenGL")
    print(f"Viewer: not available, as {problem}" if problem else "Viewer: available")

    policy = chosen_policy(options)
    print(f"Policy: {policy.description}", flush=True)
    arm = GymRobot(env, policy.spec, WallClock())  # never read or moved
    with Executor(policy, arm, options.fps, safety=SCENE_SAFETY) as executor:
        print(executor.describe_speed(options.task))


def _version(package: str) -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"{package} not installed"
