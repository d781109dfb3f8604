"""Report versions, the device, rendering, and whether this machine keeps up with a policy."""

import platform
from argparse import ArgumentParser, Namespace
from importlib.metadata import distributions
from importlib.util import find_spec

from vlachunk.cli.arguments import POLICY_FLAGS, add_flags, chosen_policy
from vlachunk.progress import stage
from vlachunk.sim import DEFAULT_SCENE
from vlachunk.sim.scenes import find_scene

_PACKAGES = ("vlachunk", "vlachunk-light", "torch", "transformers", "lerobot", "mujoco", "gymnasium", "numpy")


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, *POLICY_FLAGS)
    parser.add_argument("--fps", type=float, help="the control rate in Hz (default: the policy's, or 30)")
    parser.add_argument("--task", default="Put the red cube in the left bin.", help="the instruction to time")


def run(options: Namespace) -> None:
    from vlachunk.control.executor import Executor
    from vlachunk.control.safety import Safety

    versions = (
        f"{package.name} {package.version}" for name in _PACKAGES for package in distributions(name=name)
    )
    print(f"Versions: python {platform.python_version()}, {', '.join(dict.fromkeys(versions))}")
    if find_spec("torch"):  # which the robot's light install lacks
        _describe_machine(options.device)
    policy = chosen_policy(options)
    print(f"Policy: {policy.description}", flush=True)
    with Executor(policy, None, options.fps, safety=Safety(refuse_untrained_rate=False)) as executor:
        with stage("Loading and timing the policy"):
            speed = executor.describe_speed(options.task)
        print(speed)


def _describe_machine(device: str | None) -> None:
    from vlachunk.bench.timer import describe_machine
    from vlachunk.models.devices import resolve_device
    from vlachunk.sim.opengl import display_problem

    machine = describe_machine(resolve_device(device))
    print(f"Device: {machine['device']}, with {machine['cores']} cores of {machine['cpu']}")
    cameras = ", ".join(find_scene(DEFAULT_SCENE).make().reset()[0]["pixels"])
    print(f"Rendering: the simulator's cameras work ({cameras}), and need no OpenGL")
    problem = display_problem()
    print(f"Viewer: not available, as {problem}" if problem else "Viewer: available")
