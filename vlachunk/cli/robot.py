"""Run a policy on any LeRobot robot, through the executor."""

import logging
import re
import sys
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, NamedTuple

from vlachunk.cli.arguments import (
    POLICY_FLAGS,
    STORED_SETTINGS,
    add_flags,
    add_out,
    chosen_policy,
    flag,
    given,
    read_candidate,
    user_path,
    values,
    whole_number,
)
from vlachunk.errors import InputError, RobotError, VlachunkError, muted, policy_logger
from vlachunk.progress import stage

if TYPE_CHECKING:
    from vlachunk.control.binding import Binding
    from vlachunk.control.safety import Safety
    from vlachunk.files import Fields
    from vlachunk.policies.loading import OpenedPolicy
    from vlachunk.robots.recorder import Recorder
    from vlachunk.robots.report import RobotReport
    from vlachunk.robots.trials import SessionPlan

_TIMES = {
    "max_age_s": "the greatest age of an action's observation (default: 5, or more for a slow policy)",
    "policy_timeout_s": "the longest time with no action (default: 10, or more for a slow policy)",
    "robot_timeout_s": "the longest time for one reading or command (default: 2)",
}
_SETTINGS = (*STORED_SETTINGS, "fps", "replan_ticks", "dry_run")
_IGNORED_FLAG = re.compile(
    r"--dataset\.(num_image_writer_\w+|video_encoding_batch_size|streaming_encoding|encoder_\w+|no_stamp)"
)
_MAX_CANDIDATES = 8  # each keeps its weights loaded


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags. Those that `lerobot-rollout` also has keep its spelling."""
    parser.epilog = "Every --robot.* and --teleop.* flag is LeRobot's, as in --robot.type=so101_follower."

    def add_switch(name: str, meaning: str, default: bool = False, **others: Any) -> None:
        add(name, type=_truth, nargs="?", const=True, default=default, metavar="BOOL", help=meaning, **others)

    add_flags(parser, *POLICY_FLAGS, "replan_ticks", "rename_map")
    add = parser.add_argument
    add("--task", "--dataset.single_task", help="the instruction (default: a simulated arm's own)")
    add("--fps", "--dataset.fps", type=float, help="the control rate in Hz (default: the policy's, or 30)")
    add("--duration", "--dataset.episode_time_s", type=float, default=0, help="the seconds of each episode")
    add("--joints", nargs="+", metavar="NAME", help="the policy's joints in order, if it does not name them")
    add("--dry-run", "--dry_run", action="store_true", help="read and infer, but send nothing")
    add("--force", action="store_true", help="run even if the rate or the state is unlike the training data")
    add("--discover_packages_path", action="append", default=[], metavar="PACKAGE", help="a LeRobot plugin")
    add_out(parser, "outputs/robot")

    add = parser.add_argument_group("the operator").add_argument
    meaning = "the number of episodes; on a real robot, you judge each one"
    add("--episodes", "--dataset.num_episodes", type=whole_number(1), default=1, help=meaning)
    meaning = "compare policies, or settings such as '{decoding: relaxed}', in a blind trial"
    add("--compare", nargs="+", metavar="CANDIDATE", help=meaning)
    add_switch("--interactive", "wait for /start, and accept commands from a pipe as well as a terminal")
    add_switch("--rehearse", "have the simulated arm ask for resets and verdicts, as a real session does")
    add_switch("--resume", "add to the dataset, and continue the latest matching session in --out")
    add_switch("--display_data", "show the cameras, and the proposed and sent actions, in Rerun")
    add_switch("--display_compressed_images", "send frames to Rerun as JPEG")
    add("--display_ip", metavar="ADDRESS", help="the address of a running Rerun viewer (default: start one)")
    add("--display_port", type=whole_number(1, 65535), metavar="PORT", help="the port of that viewer")

    add = parser.add_argument_group("safety").add_argument
    add("--limits", type=values, action=_Merge, default={}, metavar="MAP", help="{joint: [lowest, highest]}")
    add("--max-step", type=values, action=_Merge, help="the largest step in a tick, or a map of them")
    add(
        "--differences", nargs="*", metavar="JOINT", help="the joints whose actions are velocities or changes"
    )
    for name, meaning in _TIMES.items():
        add(flag(name), type=float, metavar="SECONDS", help=meaning)
    meaning = "the most readings or commands that may fail in a row (default: 5)"
    add("--max-failed-reads", type=whole_number(0), metavar="N", help=meaning)
    add_switch("--hold-on-frozen-camera", "hold while a camera is frozen (default: true)", True)
    add_switch("--return_to_initial_position", "return to the start pose at the end (default: true)", True)

    add = parser.add_argument_group(
        "recording, which --dataset.repo_id or --dataset.root turns on"
    ).add_argument
    add(
        "--dataset.repo_id",
        dest="repo_id",
        metavar="OWNER/NAME",
        help="the dataset's id; nothing is uploaded",
    )
    add("--dataset.root", dest="root", type=user_path, metavar="DIR", help="the dataset's folder")
    add_switch("--dataset.push_to_hub", "must be false, as nothing is uploaded", dest="push_to_hub")
    add_switch("--dataset.video", "store the cameras as video (default: true)", True, dest="video")


def chosen_safety(options: Namespace, robot_flags: Sequence[str] = ()) -> "Safety":
    from vlachunk.control.safety import Safety

    # LeRobot's default is to cut the torque, so only the flag itself is the user's word.
    cuts_torque = re.search(r"disable_torque_on_disconnect[= ]true", " ".join(robot_flags).lower())
    return Safety(
        **given(Safety, options),
        return_to_start=options.return_to_initial_position,
        keep_torque=options.return_to_initial_position or not cuts_torque,
        refuse_untrained_state=not options.force,
        refuse_untrained_rate=not options.force,
    )


class _Merge(Action):
    """An action that merges a second map into the first, so that no limit is dropped silently."""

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


def run(options: Namespace) -> None:
    # The operator reads the log, so it is set up before LeRobot's. A message first clears the status line.
    logging.basicConfig(format="\x1b[K%(message)s" if sys.stderr.isatty() else "%(message)s")

    safety = chosen_safety(options, options.robot_flags)
    robot_flags = _without_dataset_flags(options.robot_flags)
    with stage("Loading LeRobot"):
        from vlachunk.control.binding import bind, require_same_robot
        from vlachunk.control.executor import Executor
        from vlachunk.control.leader import Leader
        from vlachunk.control.trace import Trace, run_folder
        from vlachunk.evaluation.episodes import EpisodeRunner
        from vlachunk.hardware import describe_robot, keyboards
        from vlachunk.robots import lerobot
        from vlachunk.robots.display import Display
        from vlachunk.robots.recorder import Recorder
        from vlachunk.robots.report import RobotReport, find_run_to_resume, locked_session, stored_dtypes
        from vlachunk.robots.trials import RobotSession, SessionPlan

        dataset = _dataset_folder(options)
        configs = lerobot.read_configs(robot_flags, options.discover_packages_path)
        robot = lerobot.make_robot(configs.robot)
    arm = lerobot.simulation_of(robot)
    if options.rehearse and arm is None:
        raise InputError("--rehearse needs the simulated arm: --robot.type=vlachunk_so101.")
    with stage("Reading the checkpoint"):
        candidates = _candidates(options, safety, is_simulated=arm is not None)
    lerobot.fit_simulated_cameras(robot, candidates[0].policy.spec, options.rename_map or {})
    names = [candidate.name for candidate in candidates]
    bindings = [
        bind(candidate.policy.spec, describe_robot(robot), candidate.flags.fps, safety, options.rename_map)
        for candidate in candidates
    ]
    binding, *others = bindings
    for other in others:
        require_same_robot(binding, other)
    settings = _stored_settings(candidates)
    settings |= {"robot": configs.robot.type, "joints": binding.action_keys, "simulated": arm is not None}
    settings["dataset"] = dataset and str(dataset)
    first_seed = getattr(configs.robot, "seed", 0) if arm else None
    episodes = options.episodes * len(candidates)
    settings |= {"episodes": episodes, "task": options.task, "duration": options.duration}
    has_leader = configs.teleop is not None
    plan = SessionPlan(episodes, options.duration, binding.fps, first_seed, options.interactive, has_leader)
    plan = replace(plan, is_rehearsal=options.rehearse)

    with ExitStack() as stack:
        has_dataset = bool(dataset and (dataset / "meta").exists())
        may_resume = options.resume and plan.episodes > 1
        if may_resume and (folder := find_run_to_resume(options.out, settings, has_dataset)):
            candidates = list(map(_in_dtype, candidates, stored_dtypes(folder)))
            settings |= _stored_settings(candidates)
        else:
            folder = stack.enter_context(run_folder(options.out))
        stack.enter_context(locked_session(folder))
        report = RobotReport(options.out, folder, settings)
        trace = Trace(folder, settings)
        leader = configs.teleop and stack.enter_context(
            closing(Leader(lerobot.make_leader(configs.teleop, robot)))
        )
        if leader:
            leader.match_joints(binding.joints)
        runners = []
        for (name, flags, policy, _), own in zip(candidates, bindings, strict=True):
            executor = Executor(
                policy,
                robot,
                binding.fps,
                replan_ticks=flags.replan_ticks,
                safety=safety,
                rename_map=options.rename_map,
                dry_run=options.dry_run,
                trace=trace,
                leader=leader,
            )
            runners.append(EpisodeRunner(stack.enter_context(executor), policy.spec, arm, options.task))
            print(_labelled(name, _describe(policy, own, binding.fps)), flush=True)
        recorder = None
        watchers = []
        if dataset:
            repo_id = options.repo_id or "local/rollout"
            robot_type = getattr(robot, "name", configs.robot.type)
            with stage("Trying the recording"):
                recorder = Recorder(
                    dataset, repo_id, binding, robot_type, options.video, options.resume, report.path
                )
                stack.enter_context(_finishing(recorder)).await_ready()
        if options.display_data:
            viewer = options.display_ip, options.display_port, options.display_compressed_images
            watchers.append(stack.enter_context(closing(Display(binding.action_keys, *viewer))).add)
        for name, runner in zip(names, runners, strict=True):
            with stage(f"Loading and timing {name or 'the policy'}"):
                speed = runner.executor.describe_speed(runner.begin(first_seed))
            print(_labelled(name, speed))
        print(_describe_controls(plan, options.dry_run), flush=True)
        stack.callback(_print_summary, report, plan, names)
        stack.enter_context(_as_robot_error())
        if len(runners) > 1:
            stack.enter_context(muted(policy_logger))
        if arm is None:  # a simulated one is connected for each episode, which is when its time runs
            print("Connecting the robot...", file=sys.stderr, flush=True)  # it may ask about its calibration
            stack.enter_context(runners[0].executor.connected(*(runner.executor for runner in runners[1:])))
        has_keyboard = bool(leader and keyboards(leader.device))
        RobotSession(
            replace(plan, has_keyboard=has_keyboard), runners, report, trace, recorder, watchers
        ).run()


class _Candidate(NamedTuple):
    name: str  # empty outside a comparison
    flags: Namespace
    policy: "OpenedPolicy"
    weights: "Fields"  # as the policy describes them, which reads its files


def _candidates(options: Namespace, safety: "Safety", is_simulated: bool) -> list[_Candidate]:
    """Return the candidates of --compare, or the one policy."""
    from vlachunk.types import printable

    texts = options.compare or []
    if len(texts) == 1 or len(texts) > _MAX_CANDIDATES:
        raise InputError(f"--compare needs 2 to {_MAX_CANDIDATES} policies or settings, not {len(texts)}.")
    candidates = []
    for index, text in enumerate(texts or [None]):
        flags = options if text is None else read_candidate(text, options)
        _resolve_policy_flags(flags, policy := chosen_policy(flags), is_simulated)
        flags.fps = safety.choose_rate(flags.fps, policy.spec)
        weights = policy.describe_weights()
        lossy = " (lossy)" if weights["lossy"] else ""
        name = "" if text is None else f"{ascii_uppercase[index]}, {printable(text)}{lossy}"
        candidates.append(_Candidate(name, flags, policy, weights))
    return candidates


def _in_dtype(candidate: _Candidate, dtype: str | None) -> _Candidate:
    if candidate.flags.dtype == dtype:
        return candidate
    candidate.flags.dtype = dtype
    return candidate._replace(policy=chosen_policy(candidate.flags))


def _stored_settings(candidates: list[_Candidate]) -> "Fields":
    """Return the first candidate's settings, and in a comparison, those of all candidates too."""
    own = []
    for _, flags, _, weights in candidates:
        settings = {name: getattr(flags, name) for name in _SETTINGS}
        own.append(settings | {"lossy": weights["lossy"], "weights_hash": weights["hash"]})
    if len(own) == 1:
        return own[0] | {"compare": None}
    return own[0] | {
        "lossy": any(stored["lossy"] for stored in own),
        "candidates": [candidate.name for candidate in candidates],
        "compare": [{key: value for key, value in stored.items() if key != "policy"} for stored in own],
    }


def _resolve_policy_flags(options: Namespace, policy: "OpenedPolicy", is_simulated: bool) -> None:
    """Fill in the defaults that depend on the policy, and refuse flags that do not fit it."""
    from vlachunk.errors import require_positive

    if options.duration:
        require_positive("--duration", options.duration)
    if not is_simulated and not options.task and policy.spec.reads_task:
        raise InputError("Give the policy its instruction, with --task.")
    if bool(options.display_ip) != bool(options.display_port):
        raise InputError("Give --display_ip and --display_port together.")
    if options.joints:
        count = len(options.joints)
        is_whole = len(set(options.joints)) == count and policy.spec.action_size in (None, count)
        if not is_whole or policy.stores_joints:
            raise InputError(f"--joints needs a LeRobot policy, and its {policy.spec.action_size} joints.")
        policy.spec = replace(policy.spec, action_keys=options.joints, state_keys=None)


def _without_dataset_flags(flags: Sequence[str]) -> list[str]:
    """Return the robot's and the leader's flags. Those that only tune LeRobot's recorder are dropped."""
    kept = []
    is_dropped = False
    for word in flags:
        if word.startswith("--"):
            name = word.partition("=")[0]
            is_dropped = bool(_IGNORED_FLAG.fullmatch(name))
            if not (is_dropped or name.startswith(("--robot", "--teleop"))):
                raise InputError(f"`vlachunk robot` has no flag {name}. `--help` lists those that it has.")
        if not is_dropped:
            kept.append(word)
    return kept


def _dataset_folder(options: Namespace) -> Path | None:
    from lerobot.utils.constants import HF_LEROBOT_HOME

    if options.push_to_hub:
        raise InputError(
            "Nothing is uploaded, so give --dataset.push_to_hub=false. Afterwards, use `hf upload`."
        )
    if not (options.repo_id or options.root):
        if options.resume and options.episodes == 1 and not options.compare:
            raise InputError("--resume needs --episodes, or a dataset to add to.")
        return None
    if options.dry_run:
        raise InputError("A dry run cannot be recorded, since its actions are never executed.")
    return (options.root or HF_LEROBOT_HOME / options.repo_id).resolve()


def _labelled(name: str, text: str) -> str:
    return f"{name}: {text}" if name else text


def _describe(policy: "OpenedPolicy", binding: "Binding", fps: float) -> str:
    by_order = "in the robot's order, as the policy names none (see --joints)"
    order = "by name" if policy.spec.action_keys else by_order
    cameras = [name if name == own else f"{own} as {name}" for name, own in binding.cameras.items()]
    lines = [policy.description, f"Joints, {order}: {', '.join(binding.action_keys)}"]
    lines.append(f"Cameras: {', '.join(cameras)}")
    if policy.spec.rate_hz is None:
        lines.append(f"The checkpoint does not state its rate. Check that it was trained at {fps:g} Hz.")
    if policy.spec.state_range is None:
        lines.append("The checkpoint does not state a range of states, so the robot's units go unchecked.")
    return "\n".join(lines)


def _describe_controls(plan: "SessionPlan", is_dry_run: bool) -> str:
    from vlachunk.robots.trials import COMMANDS

    lines = ["Dry run: nothing is sent." if is_dry_run else "Keep the robot's power switch within reach."]
    if plan.is_judged:
        lines.append("Enter ends an episode. So does its verdict: [s]uccess, [f]ailure or [d]iscard.")
    elif plan.is_interactive:
        lines.append("The robot will not move until you type /start.")
    else:
        lines.append("Enter finishes.")
    if plan.has_leader:
        lines.append("Tab hands the robot to the leader, and Space hands it back.")
    lines.append("Ctrl-C finishes too. A second Ctrl-C stops the arm where it is.")
    return "\n".join([*lines, COMMANDS if plan.is_interactive else "/help lists the other commands."])


def _print_summary(report: "RobotReport", plan: "SessionPlan", names: list[str]) -> None:
    from vlachunk.control.background import flush_notices
    from vlachunk.robots.comparison import compare, describe_comparison

    flush_notices()
    if success := report.describe_success():
        print(success)
    if len(names) > 1 and len(report.judged) >= plan.episodes:
        report.comparison = compare(names, report.judged)
        report.save()
        print(describe_comparison(report.comparison))
    elif len(names) > 1:
        print("Which candidate ran when stays hidden until the end. Give --resume=true to go on.")
    if report.episodes or report.discarded:
        print(f"Wrote {report.path}, and a trace beside it, which `vlachunk inspect` explains.")


@contextmanager
def _as_robot_error() -> Iterator[None]:
    try:
        yield
    except VlachunkError:
        raise
    except Exception as error:  # a driver may raise any exception
        notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
        raise RobotError(f"The robot raised {type(error).__name__}: {error}{notes}") from error


@contextmanager
def _finishing(recorder: "Recorder") -> Iterator["Recorder"]:
    def finish() -> str:
        with stage("Finishing the dataset"):
            return recorder.finish()

    try:
        yield recorder
    except BaseException:
        try:
            print(finish())
        except VlachunkError as second:  # the first error is the one to end with
            print(second, file=sys.stderr)
        raise
    print(finish())
