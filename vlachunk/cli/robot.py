"""Run a policy on any LeRobot robot, through the executor."""

import os
import sys
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

from vlachunk.cli.arguments import chosen_fps, chosen_policy
from vlachunk.cli.robot_flags import add_arguments as add_arguments
from vlachunk.cli.robot_flags import chosen_safety
from vlachunk.errors import InputError, RobotError, VlachunkError

if TYPE_CHECKING:
    from vlachunk.control.binding import Binding
    from vlachunk.control.report import Tick
    from vlachunk.evaluation.episodes import EpisodeRunner
    from vlachunk.policies.loading import LoadedPolicy
    from vlachunk.robots.recorder import Recorder
    from vlachunk.sim.simulated_robot import SimulatedRobot

_FORMAT_VERSION = 1
_SETTINGS = ("policy", "decoding", "tolerance", "depth", "dtype", "fps", "dry_run")


def run(options: Namespace) -> None:
    from vlachunk.control.binding import bind
    from vlachunk.control.executor import Executor
    from vlachunk.evaluation.episodes import EpisodeRunner
    from vlachunk.files import make_folder, write_json
    from vlachunk.robots.lerobot_robots import make_robot, simulation_of
    from vlachunk.robots.status import live_line

    safety = chosen_safety(options)
    robot = make_robot(options.robot_flags, options.discover_packages_path)
    policy, arm = chosen_policy(options), simulation_of(robot)
    _settle(options, policy, arm)
    binding = bind(robot, policy.spec, options.rename_map)
    path = make_folder(options.out) / "report.json"
    settings = {name: getattr(options, name) for name in _SETTINGS}
    settings |= {"robot": robot.config.type, "joints": binding.action_keys, "simulated": arm is not None}
    episodes: list[dict[str, Any]] = []

    def save() -> None:
        if episodes:
            header = {"format": "vlachunk.robot", "format_version": _FORMAT_VERSION}
            write_json(path, header | {"settings": settings, "episodes": episodes})
            if arm:
                print(f"Success (simulated): {sum(each['success'] for each in episodes)}/{len(episodes)}")
            print(f"Wrote {path}")

    with ExitStack() as stack:
        executor = stack.enter_context(
            Executor(
                policy,
                robot,
                options.fps,
                safety=safety,
                rename_map=options.rename_map,
                dry_run=options.dry_run,
            )
        )
        print(policy.description, _describe(binding), sep="\n", flush=True)
        if policy.rate_hz is None:
            print(f"The checkpoint does not state its rate. Check that it was trained at {options.fps:g} Hz.")
        if policy.spec.state_range is None:
            print("The checkpoint does not state a range of states, so the robot's units go unchecked.")
        if recorder := _start_recorder(options, robot, binding):
            stack.push(lambda kind, error, traceback: _finish(recorder, error))
            recorder.await_ready()
        runner = EpisodeRunner(executor, policy.spec, arm, options.task)
        seeds = [robot.config.seed + index for index in range(options.episodes)] if arm else [None]
        print(executor.describe_speed(runner.begin(seeds[0])))
        print(
            "Dry run: nothing is sent." if options.dry_run else "Keep the robot's power switch within reach."
        )
        print("Enter finishes normally. Ctrl-C stops at once, and an arm then drops.", flush=True)
        stack.callback(save)
        stack.enter_context(live_line(lambda: executor.report))
        enter = _EnterKey()
        for seed in seeds:
            _run_episode(options, runner, seed, recorder, enter, episodes)
            if enter.is_set():
                break


def _settle(options: Namespace, policy: "LoadedPolicy", arm: "SimulatedRobot | None") -> None:
    """Fill in the defaults that depend on the policy, and refuse flags that do not fit it."""
    from vlachunk.control.safety import require_positive

    if options.duration:
        require_positive("--duration", options.duration)
    if arm is None and not options.task and policy.spec.reads_task:
        raise InputError("Give the policy its instruction, with --task.")
    if arm is None and options.episodes > 1:
        raise InputError("--episodes needs a simulated arm, whose scene can be reset.")
    options.fps = chosen_fps(options, policy)
    if policy.rate_hz not in (None, options.fps) and not options.force:
        raise InputError(
            f"The policy was trained at {policy.rate_hz:g} Hz, so at --fps={options.fps:g} it would move at "
            "another speed. Pass --force to run it so."
        )
    if options.joints:
        if len(set(options.joints)) != policy.spec.action_size or policy.family.stores_joints:
            raise InputError(f"--joints needs a LeRobot policy, and its {policy.spec.action_size} joints.")
        keys = [name if "." in name else f"{name}.pos" for name in options.joints]
        policy.spec = replace(policy.spec, action_keys=keys, state_keys=None)


def _run_episode(
    options: Namespace,
    runner: "EpisodeRunner",
    seed: int | None,
    recorder: "Recorder | None",
    enter: "_EnterKey",
    episodes: list[dict[str, Any]],
) -> None:
    """`seed` is None for a real robot."""
    from vlachunk.robots.status import describe_run, format_last_ticks

    def on_tick(tick: "Tick") -> None:
        enter.listen()
        if recorder:
            recorder.add(tick, runner.task)

    try:
        seconds = options.duration or None
        runner.run(seed, seconds=seconds, until=enter.is_set, on_tick=on_tick, read_every_tick=bool(recorder))
    except VlachunkError:
        raise
    except Exception as error:  # a driver raises what it likes
        raise RobotError(f"The robot raised {type(error).__name__}: {error}") from error
    finally:
        if recorder:
            recorder.end_episode()
        if episode := runner.latest:
            success = None if seed is None else episode.success
            episodes.append({"task": episode.task, "success": success} | describe_run(episode.report))
            if episode.report.fault and episode.report.ticks:
                print(format_last_ticks(episode.report), file=sys.stderr)


def _describe(binding: "Binding") -> str:
    order = "by name" if binding.by_name else "in the robot's order, as the policy names none (see --joints)"
    cameras = [name if name == own else f"{own} as {name}" for name, own in binding.cameras.items()]
    return f"Joints, {order}: {', '.join(binding.action_keys)}\nCameras: {', '.join(cameras)}"


def _start_recorder(options: Namespace, robot: Any, binding: "Binding") -> "Recorder | None":
    from lerobot.utils.constants import HF_LEROBOT_HOME

    from vlachunk.robots.recorder import Recorder

    if not (options.repo_id or options.root):
        return None
    if options.dry_run:
        raise InputError("A dry run cannot be recorded, since its actions are never executed.")
    folder, repo_id = options.root or HF_LEROBOT_HOME / options.repo_id, options.repo_id or "local/rollout"
    return Recorder(folder, repo_id, binding, robot.name, options.fps, options.video)


def _finish(recorder: "Recorder", first_error: BaseException | None) -> None:
    try:
        print(recorder.finish())
    except VlachunkError as error:
        if first_error is None:
            raise
        print(error, file=sys.stderr)


class _EnterKey(Event):
    _reader: Thread | None = None

    def listen(self) -> None:
        """Not before the first tick, since connecting may ask about calibration."""
        if self._reader is None:
            self._reader = Thread(target=self._read, daemon=True)
            self._reader.start()

    def _read(self) -> None:
        if os.isatty(0) and os.read(0, 1):
            self.set()
