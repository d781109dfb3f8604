"""The flags of `vlachunk robot`. Those that `lerobot-rollout` also has keep its spelling."""

from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING, Any

from vlachunk.cli.arguments import (
    REPLAN_HELP,
    add_decoding,
    add_out,
    add_policy,
    names,
    user_path,
    values,
    whole_number,
)

if TYPE_CHECKING:
    from vlachunk.control.safety import Safety

_TIMES = {
    "max_age_s": "of the observation behind an action (default: 5, or enough for a long chunk)",
    "policy_timeout_s": "with no action to send (default: 10)",
    "robot_timeout_s": "for one reading or command (default: 2)",
}
_SWITCHES = {
    "interactive": "wait for /start, and take LeRobot's /subtask, /reset and /stop, and /pause",
    "resume": "go on with the latest such run of --episodes in --out, and add to the dataset",
    "display_data": "show the cameras, and the proposed and sent actions, in Rerun",
    "display_compressed_images": "send Rerun JPEG",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Every --robot.* flag is LeRobot's, as in --robot.type=so101_follower --robot.port=PORT."
    add_policy(parser)
    add_decoding(parser)
    add = parser.add_argument
    add("--task", "--dataset.single_task", help="the instruction (default: a simulated arm's own)")
    add("--fps", type=float, help="(default: the policy's own rate, or 30)")
    add("--replan-ticks", type=whole_number(1), help=REPLAN_HELP)
    add(
        "--duration",
        "--dataset.episode_time_s",
        type=float,
        default=0,
        metavar="SECONDS",
        help="(default: 0, which is until Enter)",
    )
    add("--rename_map", "--rename-map", type=names, metavar="MAP", help="{robot's name: policy's name}")
    add("--joints", nargs="+", metavar="NAME", help="the policy's order, if its checkpoint does not say")
    add("--dry-run", "--dry_run", action="store_true", help="read and infer, but send nothing")
    add("--force", action="store_true", help="run at a rate or from a state unlike the policy's training")
    add("--discover_packages_path", action="append", default=[], metavar="PACKAGE", help="a LeRobot plugin")
    add_out(parser, "outputs/robot")

    add = parser.add_argument_group("the operator").add_argument
    meaning = "you judge each on a real robot; a simulated arm's are from --robot.seed on"
    add("--episodes", "--dataset.num_episodes", type=whole_number(1), default=1, help=meaning)
    for name, meaning in _SWITCHES.items():
        add(f"--{name}", type=_truth, nargs="?", const=True, default=False, metavar="BOOL", help=meaning)
    add("--display_ip", metavar="ADDRESS", help="of a Rerun viewer that is running (default: start one)")
    add("--display_port", type=whole_number(1, 65535), metavar="PORT", help="of that viewer")

    add = parser.add_argument_group("safety").add_argument
    add("--limits", type=values, action=_Merge, default={}, metavar="MAP", help="{joint: [lowest, highest]}")
    add(
        "--max-step",
        type=values,
        action=_Merge,
        metavar="STEP",
        help="in one tick: a number, or {joint: number}",
    )
    add("--differences", nargs="*", metavar="JOINT", help="those whose actions are velocities or changes")
    for name, meaning in _TIMES.items():
        add(f"--{name.replace('_', '-')}", type=float, metavar="SECONDS", help=meaning)
    add(
        "--max-failed-reads",
        type=whole_number(0),
        metavar="N",
        help="or commands, in a row, each held (default: 5)",
    )
    add(
        "--hold-on-frozen-camera",
        type=_truth,
        nargs="?",
        const=True,
        default=True,
        metavar="BOOL",
        help="(default: true)",
    )
    add("--return_to_initial_position", type=_truth, default=True, metavar="BOOL", help="(default: true)")

    add = parser.add_argument_group("recording, which either of the first two turns on").add_argument
    add("--dataset.repo_id", dest="repo_id", metavar="OWNER/NAME", help="nothing is uploaded")
    add(
        "--dataset.root",
        dest="root",
        type=user_path,
        metavar="DIR",
        help="(default: LeRobot's for that name)",
    )
    add("--dataset.video", dest="video", type=_truth, default=True, metavar="BOOL", help="(default: true)")


def chosen_safety(options: Namespace) -> "Safety":
    from vlachunk.control.safety import Safety

    return Safety(
        limits=options.limits,
        max_step=options.max_step,
        differences=options.differences,
        return_to_start=options.return_to_initial_position,
        refuse_untrained_state=not options.force,
        refuse_untrained_rate=not options.force,
        hold_on_frozen_camera=options.hold_on_frozen_camera,
        **{
            name: value
            for name in (*_TIMES, "max_failed_reads")
            if (value := getattr(options, name)) is not None
        },
    )


class _Merge(Action):
    """A second map adds to the first, as dropping one of its limits would go unseen."""

    def __call__(
        self, parser: ArgumentParser, options: Namespace, given: Any, flag: str | None = None
    ) -> None:
        earlier = getattr(options, self.dest)
        if isinstance(earlier, dict) and isinstance(given, dict):
            if repeated := earlier.keys() & given.keys():
                raise ArgumentError(self, f"names {', '.join(sorted(repeated))} twice")
            given = earlier | given
        setattr(options, self.dest, given)


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ArgumentTypeError(f"needs true or false, not {text!r}")
    return text.lower() == "true"
