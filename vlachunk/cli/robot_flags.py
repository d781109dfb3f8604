"""The flags of `vlachunk robot`. Those that `lerobot-rollout` also has keep its spelling."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlachunk.cli.arguments import add_decoding, add_out, add_policy, whole_number

if TYPE_CHECKING:
    from vlachunk.control.safety import Safety

_TIMES = {
    "max_age_s": "of the observation behind an action (default: 5)",
    "policy_timeout_s": "with no action to send (default: 10)",
    "robot_timeout_s": "for one reading or command (default: 2)",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Every --robot.* flag is LeRobot's, as in --robot.type=so101_follower --robot.port=PORT."
    add_policy(parser)
    add_decoding(parser)
    add = parser.add_argument
    add("--task", "--dataset.single_task", help="the instruction (default: a simulated arm's own)")
    add("--fps", type=float, help="(default: the policy's own rate, or 30)")
    add("--duration", type=float, default=0, metavar="SECONDS", help="(default: 0, which is until Enter)")
    add("--rename_map", "--rename-map", type=_yaml, metavar="MAP", help="{robot's name: policy's name}")
    add("--joints", nargs="+", metavar="NAME", help="the policy's order, if its checkpoint does not say")
    add("--episodes", type=whole_number(1), default=1, help="on a simulated arm, from --robot.seed on")
    add("--dry-run", "--dry_run", action="store_true", help="read and infer, but send nothing")
    add("--force", action="store_true", help="run at a rate or from a state unlike the policy's training")
    add("--discover_packages_path", action="append", default=[], metavar="PACKAGE", help="a LeRobot plugin")
    add_out(parser, "outputs/robot")

    add = parser.add_argument_group("safety").add_argument
    add("--limits", type=_yaml, default={}, metavar="MAP", help="{joint: [lowest, highest]}")
    add("--max-step", type=_yaml, metavar="STEP", help="in one tick: a number, or {joint: number}")
    add("--differences", nargs="*", metavar="JOINT", help="those whose actions are velocities or changes")
    for name, meaning in _TIMES.items():
        add(f"--{name.replace('_', '-')}", type=float, metavar="SECONDS", help=meaning)
    add("--return_to_initial_position", type=_truth, default=True, metavar="BOOL", help="(default: true)")

    add = parser.add_argument_group("recording, which either of the first two turns on").add_argument
    add("--dataset.repo_id", dest="repo_id", metavar="OWNER/NAME", help="nothing is uploaded")
    add("--dataset.root", dest="root", type=Path, metavar="DIR", help="(default: LeRobot's for that name)")
    add("--dataset.video", dest="video", type=_truth, default=True, metavar="BOOL", help="(default: true)")


def chosen_safety(options: Namespace) -> "Safety":
    from vlachunk.control.safety import Safety

    return Safety(
        limits=options.limits,
        max_step=options.max_step,
        differences=options.differences,
        return_to_start=options.return_to_initial_position,
        refuse_untrained_state=not options.force,
        **{name: value for name in _TIMES if (value := getattr(options, name)) is not None},
    )


def _yaml(text: str) -> Any:
    import yaml

    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ArgumentTypeError(f"needs JSON or YAML, not {text!r}") from error


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ArgumentTypeError(f"needs true or false, not {text!r}")
    return text.lower() == "true"
