"""Run a policy on any LeRobot robot, through the executor."""

import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from vlachunk.cli.arguments import chosen_policy
from vlachunk.cli.robot_flags import add_arguments as add_arguments
from vlachunk.cli.robot_flags import chosen_safety
from vlachunk.errors import InputError, RobotError, VlachunkError

if TYPE_CHECKING:
    from vlachunk.control.binding import Binding
    from vlachunk.evaluation.robot_report import RobotReport
    from vlachunk.evaluation.robot_session import SessionPlan
    from vlachunk.policies.loading import LoadedPolicy
    from vlachunk.robots.recorder import Recorder

_SETTINGS = (
    "policy",
    "decoding",
    "tolerance",
    "refresh",
    "flow_steps",
    "depth",
    "dtype",
    "fps",
    "replan_ticks",
    "dry_run",
)


def run(options: Namespace) -> None:
    # Before LeRobot does, as the operator is answered through the log. A message clears the live line's row.
    logging.basicConfig(format="\x1b[K" * sys.stderr.isatty() + "%(message)s")

    from vlachunk.control.binding import bind
    from vlachunk.control.executor import Executor
    from vlachunk.control.robot_spec import describe_robot
    from vlachunk.control.trace import Trace, run_folder
    from vlachunk.evaluation.episodes import EpisodeRunner
    from vlachunk.evaluation.robot_report import RobotReport, find_run_to_resume
    from vlachunk.evaluation.robot_session import RobotSession, SessionPlan
    from vlachunk.robots.display import Display
    from vlachunk.robots.lerobot_robots import make_robot, read_robot_config, simulation_of
    from vlachunk.robots.recorder import Recorder

    safety, dataset = chosen_safety(options), _dataset_folder(options)
    robot = make_robot(config := read_robot_config(options.robot_flags, options.discover_packages_path))
    policy, arm = chosen_policy(options), simulation_of(robot)
    _settle(options, policy, is_simulated=arm is not None)
    options.fps = safety.choose_rate(options.fps, policy.spec)
    binding = bind(policy.spec, describe_robot(robot), options.fps, safety, options.rename_map)
    weights = policy.describe_weights()
    settings = {name: getattr(options, name) for name in _SETTINGS}
    settings |= {"robot": config.type, "joints": binding.action_keys, "simulated": arm is not None}
    settings |= {
        "lossy": weights["lossy"],
        "weights_hash": weights["hash"],
        "dataset": dataset and str(dataset),
    }
    first_seed = getattr(config, "seed", 0) if arm else None
    plan = SessionPlan(options.episodes, options.duration, options.fps, first_seed, options.interactive)

    with ExitStack() as stack:
        if options.resume and plan.episodes > 1:
            folder = find_run_to_resume(options.out, settings)
        else:
            folder = stack.enter_context(run_folder(options.out))
        report = RobotReport(options.out, folder, settings)
        executor = Executor(
            policy,
            robot,
            options.fps,
            replan_ticks=options.replan_ticks,
            safety=safety,
            rename_map=options.rename_map,
            dry_run=options.dry_run,
            trace=Trace(folder, settings, first_episode=report.begun),
        )
        stack.enter_context(executor)
        print(_describe(policy, binding, options.fps), flush=True)
        recorder, watchers = None, []
        if dataset:
            repo_id, robot_type = options.repo_id or "local/rollout", getattr(robot, "name", config.type)
            recorder = Recorder(dataset, repo_id, binding, robot_type, options.video, options.resume)
            stack.enter_context(_finishing(recorder)).await_ready()
        if options.display_data:
            viewer = options.display_ip, options.display_port, options.display_compressed_images
            watchers.append(stack.enter_context(closing(Display(binding.action_keys, *viewer))).add)
        runner = EpisodeRunner(executor, policy.spec, arm, options.task)
        print(executor.describe_speed(runner.begin(first_seed)))
        print(_describe_controls(plan, options.dry_run), flush=True)
        stack.callback(_print_summary, report)
        stack.enter_context(_as_robot_error())
        if arm is None:  # a simulated one is connected for each episode, which is when its time runs
            stack.enter_context(executor.connected())
        RobotSession(plan, executor, runner, report, recorder, watchers).run()


def _settle(options: Namespace, policy: "LoadedPolicy", is_simulated: bool) -> None:
    """Fill in the defaults that depend on the policy, and refuse flags that do not fit it."""
    from vlachunk.control.safety import require_positive

    if options.duration:
        require_positive("--duration", options.duration)
    if not is_simulated and not options.task and policy.spec.reads_task:
        raise InputError("Give the policy its instruction, with --task.")
    if bool(options.display_ip) != bool(options.display_port):
        raise InputError("Give --display_ip and --display_port together.")
    if options.joints:
        count = len(options.joints)
        is_whole = len(set(options.joints)) == count and policy.spec.action_size in (None, count)
        if not is_whole or policy.family.stores_joints:
            raise InputError(f"--joints needs a LeRobot policy, and its {policy.spec.action_size} joints.")
        policy.spec = replace(policy.spec, action_keys=options.joints, state_keys=None)


def _dataset_folder(options: Namespace) -> Path | None:
    from lerobot.utils.constants import HF_LEROBOT_HOME

    if not (options.repo_id or options.root):
        if options.resume and options.episodes == 1:
            raise InputError("--resume needs --episodes, or a dataset to add to.")
        return None
    if options.dry_run:
        raise InputError("A dry run cannot be recorded, since its actions are never executed.")
    return (options.root or HF_LEROBOT_HOME / options.repo_id).resolve()


def _describe(policy: "LoadedPolicy", binding: "Binding", fps: float) -> str:
    order = (
        "by name"
        if policy.spec.action_keys
        else "in the robot's order, as the policy names none (see --joints)"
    )
    cameras = [name if name == own else f"{own} as {name}" for name, own in binding.cameras.items()]
    lines = [
        policy.description,
        f"Joints, {order}: {', '.join(binding.action_keys)}",
        f"Cameras: {', '.join(cameras)}",
    ]
    if policy.rate_hz is None:
        lines.append(f"The checkpoint does not state its rate. Check that it was trained at {fps:g} Hz.")
    if policy.spec.state_range is None:
        lines.append("The checkpoint does not state a range of states, so the robot's units go unchecked.")
    return "\n".join(lines)


def _describe_controls(plan: "SessionPlan", is_dry_run: bool) -> str:
    from vlachunk.evaluation.robot_session import HELP

    lines = ["Dry run: nothing is sent." if is_dry_run else "Keep the robot's power switch within reach."]
    if plan.is_judged:
        lines.append("Enter ends an episode, as does s, f or d: success, failure or discard.")
    elif plan.is_interactive:
        lines.append("The robot will not move until you type /start.")
    else:
        lines.append("Enter finishes.")
    lines.append("Ctrl-C finishes too. A second Ctrl-C skips the way home.")
    return "\n".join([*lines, HELP if plan.is_interactive else "/help lists the other commands."])


def _print_summary(report: "RobotReport") -> None:
    from vlachunk.control.notices import flush_notices

    flush_notices()
    if success := report.describe_success():
        print(success)
    if report.episodes or report.discarded:
        print(f"Wrote {report.path}, and a trace beside it, which `vlachunk inspect` explains.")


@contextmanager
def _as_robot_error() -> Iterator[None]:
    try:
        yield
    except VlachunkError:
        raise
    except Exception as error:  # a driver raises what it likes
        notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
        raise RobotError(f"The robot raised {type(error).__name__}: {error}{notes}") from error


@contextmanager
def _finishing(recorder: "Recorder") -> Iterator["Recorder"]:
    try:
        yield recorder
    except BaseException:
        try:
            print(recorder.finish())
        except VlachunkError as second:  # the first error is the one to end with
            print(second, file=sys.stderr)
        raise
    print(recorder.finish())
