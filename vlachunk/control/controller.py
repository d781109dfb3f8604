"""`Controller`, for a loop that has its own clock, and the part of it that `Executor` shares."""

import itertools
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn, Self

import numpy as np

from vlachunk.cameras import CameraWatch
from vlachunk.control.background import flush_notices, notify, short_garbage_collections
from vlachunk.control.binding import Binding, bind, renamed, require_rename_map
from vlachunk.control.clocks import Clock, MonotonicClock, VirtualClock
from vlachunk.control.drafting import DraftingRunner, DraftSource
from vlachunk.control.leader import Leader
from vlachunk.control.limits import Limiter
from vlachunk.control.messages import Reset
from vlachunk.control.orders import Mode, OperatorState
from vlachunk.control.runners import InlineRunner, Runner, as_policy, await_reply
from vlachunk.control.safety import Safety, Timeouts
from vlachunk.control.scheduler import MODES, ChunkScheduler, PolicySource, ReplanRules
from vlachunk.control.tick import TickLoop
from vlachunk.control.trace import RunReport, Trace, new_run_folder
from vlachunk.errors import (
    CheckpointError,
    InputError,
    PolicyError,
    is_number,
    require_choice,
    require_positive,
    require_type,
)
from vlachunk.hardware import RobotSpec, Teleoperator
from vlachunk.observations import (
    ObservationReader,
    RobotObservation,
    find_environment,
    is_joint_key,
    require_task,
    split_observation,
)
from vlachunk.spec import RATE_TOLERANCE, PolicySpec, joint_name
from vlachunk.types import Observation, Policy

type TraceTarget = str | os.PathLike[str] | Trace | None
"""A folder, in which a new trace is made, or a trace that a command has set up."""
type Command = dict[str, float]

_STAMP_SLACK_S = 0.1
_EARLY_TICKS = 2.5  # by which a caller may be ahead of the rate, as it is when it catches up


class BaseController:
    def __init__(
        self,
        policy: Policy,
        fps: float | None,
        clock: Clock,
        mode: str,
        replan_ticks: int | None,
        safety: Safety | None,
        rename_map: Mapping[str, str] | None,
        trace: TraceTarget,
        leader: Teleoperator | Leader | None,
    ) -> None:
        require_type("safety", safety, Safety | None, "a vlachunk.Safety")
        require_type("trace", trace, str | os.PathLike | Trace | None, "a folder")
        require_type("clock", clock, Clock, "an object with `now` and `sleep_until`")
        require_rename_map({} if rename_map is None else rename_map)
        self._policy = as_policy(policy)
        self._clock = clock
        self._safety = safety or Safety()
        self._rename_map = rename_map
        spec = self._policy.spec
        self.fps = self._safety.choose_rate(fps, spec)
        replan_ticks = spec.replan_ticks if replan_ticks is None else replan_ticks
        require_positive("replan_ticks", replan_ticks)
        require_choice("executor mode", mode, MODES)
        self._timeouts = Timeouts(self._safety, self.fps, spec)
        is_sync = mode == "sync"
        self._rules = ReplanRules(
            replan_ticks, self._timeouts, is_sync, spec.chunk_steps if is_sync else None
        )
        self.report: RunReport | None = None  # of the latest run, even one that ended in an error
        self._operator = OperatorState()
        self._cameras = CameraWatch()
        if fps is None and spec.rate_hz is None and spec.state_range is not None:
            notify(f"The checkpoint does not state its rate, so `fps` is {self.fps:g}.")
        self._ids = itertools.count()
        self._runner: Runner | None = None
        self._close_runner: Callable[[], object] = lambda: None
        self._trace = trace if isinstance(trace, Trace | None) else Trace(new_run_folder(Path(trace)), {})
        self._identity = self._policy.describe_weights() if self._trace else {}
        self._announced: str | None = None
        self._owns_leader = not isinstance(leader, Leader)
        self._leader = leader if isinstance(leader, Leader | None) else Leader(leader)

    @property
    def trace_path(self) -> Path | None:
        return self._trace.path if self._trace else None

    @property
    def paused(self) -> bool:
        orders = self._operator.orders
        return orders.mode is Mode.PAUSED or (orders.mode is Mode.HOMING and not orders.resumes_at_home)

    @property
    def taken_over(self) -> bool:
        return self._operator.orders.mode is Mode.LEADING

    def take_over(self) -> None:
        """Drop the plan, and hand the robot to the leader once the two meet. Any thread may call this."""
        if self._leader is None:
            raise InputError("There is no leader to take over. Give one as `leader`, or with --teleop.type.")
        self._operator.take_over()

    def hand_back(self) -> None:
        """End a takeover, so that the policy goes on from a new observation. Any thread may call this."""
        if self.taken_over:
            self._operator.resume()

    def pause(self) -> None:
        """Drop the plan, and hold until `resume`, even into the next episode. Any thread may call this."""
        self._operator.pause()

    def resume(self) -> None:
        """Go on from a new observation, after the robot is home if it is homing. Any thread may call this."""
        self._operator.resume()

    def go_home(self) -> None:
        """Move slowly to the start pose, and pause there. Any thread may call this."""
        self._operator.go_home()

    def close(self) -> None:
        self._drop_worker()
        if self.taken_over:
            self.pause()
        if self._leader:
            self._leader.close() if self._owns_leader else self._leader.await_release()
        flush_notices()
        if self._trace:
            self._trace.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, task: str | None) -> Runner:
        """Wait until the policy is loaded, and warm for the instruction if there is one."""
        if self._runner is None:
            clock = self._clock
            if isinstance(clock, VirtualClock):
                self._runner = InlineRunner(self._policy, clock)
            else:
                self._runner = self._policy.make_runner()
            if self._policy.spec.is_audited and not self._rules.is_synchronous:
                self._runner = DraftingRunner(self._runner, self._policy.spec, self._clock)
            self._close_runner = weakref.finalize(self, self._runner.close)
        self._runner.send(message := Reset(next(self._ids), task))
        with self._dropping_a_failed_worker():
            await_reply(self._runner, message.id, self._is_stop_requested)
        return self._runner

    def _is_stop_requested(self) -> bool:
        """Return whether a stop has come. Loading may be slow, but a `reset` that is slow raises."""
        if time.monotonic() - self._policy.reset_started_s > self._timeouts.policy_s:
            raise PolicyError(f"The policy's reset has not returned after {self._timeouts.policy_s:g} s.")
        return self._operator.orders.is_stopped

    @contextmanager
    def _dropping_a_failed_worker(self) -> Iterator[None]:
        try:
            yield
        except (PolicyError, CheckpointError):
            self._drop_worker()  # it may be dead, so the next run starts another
            raise

    def _drop_worker(self) -> None:
        self._close_runner()
        self._runner = None

    def _bind(self, robot: RobotSpec) -> Binding:
        binding = bind(self._policy.spec, robot, self.fps, self._safety, self._rename_map)
        if self._leader:
            self._leader.match_joints(binding.joints)
        if binding.order_notice not in (None, self._announced):
            notify(str(binding.order_notice))
        self._announced = binding.order_notice
        return binding

    def _new_loop(
        self, binding: Binding, task: str, runner: Runner, is_warm: bool, home: dict[int, float] | None = None
    ) -> TickLoop:
        clock = self._clock
        self.report = RunReport(simulated=isinstance(clock, VirtualClock))
        policy = PolicySource(runner, self._rules, clock, binding.action_keys, self.report)
        draft = (
            DraftSource(policy, runner, self._ids, self.fps) if isinstance(runner, DraftingRunner) else None
        )
        scheduler = ChunkScheduler(policy, draft or policy, self._ids)
        if not is_warm:
            scheduler.restart(task)
        if self._trace:
            self._trace.begin_episode(binding, self._safety, self._identity)
        return TickLoop(
            binding,
            self._safety,
            self._timeouts,
            task,
            scheduler,
            self._operator,
            clock,
            self.report,
            self._cameras,
            home,
            self._leader,
        )

    def _record_fault(self, error: BaseException) -> None:
        if self.report:
            self.report.fault = f"{type(error).__name__}: {error}".removesuffix(": ")
            if self._trace:
                self._trace.add_fault(self.report.fault)


class Controller(BaseController):
    """The control loop as one call for each tick. The constructor waits for the policy to load."""

    def __init__(
        self,
        policy: Policy,
        fps: float | None = None,
        *,
        joints: Sequence[str] | None = None,
        safety: Safety | None = None,
        rename_map: Mapping[str, str] | None = None,
        replan_ticks: int | None = None,
        trace: TraceTarget = None,
        clock: Clock | None = None,
        leader: Teleoperator | None = None,
    ) -> None:
        """Load the policy. `joints` are the keys of the commands. Other arguments are as for `Executor`."""
        clock = clock or MonotonicClock()
        super().__init__(policy, fps, clock, "async", replan_ticks, safety, rename_map, trace, leader)
        self._loop: TickLoop | None = None
        self._limiter: Limiter | None = None  # of the last command, which stands even across a reset
        self._is_moving = False  # whether that has a velocity in it
        self._fault: Exception | None = None
        self._stepped_s = math.inf
        self._due_s = -math.inf  # when the next tick is
        self._is_open = True
        self._open = ExitStack()
        try:
            self._adapter = ObservationAdapter(self._policy.spec, joints, rename_map or {})
            self._prepare(None)
        except BaseException:
            self.close()
            raise
        self._open.enter_context(short_garbage_collections())

    @property
    def intervention(self) -> bool:
        """Whether the last step's command was the leader's, as a recording should mark it."""
        return bool(self._loop and self._loop.report.ticks and self._loop.report.last_ticks[-1].intervention)

    def step(self, observation: Observation, task: str = "", stamp: float | None = None) -> Command | None:
        """Return the command to send now, or None if there is nothing to send. It never blocks.

        `observation` is as `predict` takes it, and `stamp` is the `time.monotonic()` of its reading.
        A call that comes faster than `fps` returns None, so that the robot keeps the policy's pace.
        After a fault while a velocity is in force, this call returns a zero, and the next one raises.
        """
        with self._operator.sending:
            if self._fault:
                self._raise_fault()
            if not self._is_open:
                raise InputError("The controller is closed.")
            orders = self._operator.orders
            if self._is_early(task):
                return None
            try:
                action = self._tick(observation, task, stamp)
            except Exception as error:
                self._fault = error
                self._record_fault(error)
                if not self._is_moving:
                    self._raise_fault()
                assert self._limiter
                self._limiter.restart()
                action = None
            command = self._to_command(action)
            # The order may be from a signal's handler, which no lock keeps out.
            is_interrupted = self._operator.orders.interruptions != orders.interruptions
            return self._to_command(None) if is_interrupted and self._is_moving else command

    def stop(self) -> Command | None:
        """Return a last command that holds the robot. Later steps hold too. Any thread may call this."""
        self._operator.stop()
        with self._operator.sending:
            if self._limiter is None:
                return None
            self._limiter.restart()
            return self._to_command(self._limiter.hold())

    def reset(self) -> None:
        """Start a new episode, from the next observation's pose. It clears a stop or fault, but no pause.

        After a fault of the policy, this waits for it to load again.
        """
        with self._operator.sending:
            fault = self._fault
            if self._loop:
                self._loop.finish(may_go_home=False)
            self._loop = self._fault = None
            self._limiter = self._limiter if self._is_moving else None
            self._stepped_s = math.inf
            self._due_s = -math.inf
            self._operator.end_episode()
        if self._is_open and isinstance(fault, PolicyError | CheckpointError):
            self._drop_worker()
            try:
                self._prepare(None)
            except (PolicyError, CheckpointError) as error:
                self._fault = error  # so that the next reset tries again
                raise

    def close(self) -> None:
        self._is_open = False
        self._open.close()
        super().close()

    def _is_early(self, task: str) -> bool:
        """Return whether it is too soon for a tick. An order or a new instruction never waits."""
        loop = self._loop
        has_changed = loop is None or task != loop.task or loop.orders is not self._operator.orders
        return not has_changed and self._clock.now() < self._due_s - _EARLY_TICKS / self.fps

    def _raise_fault(self) -> NoReturn:
        """Raise the stored fault. Bad input is raised once, and any other fault until `reset`."""
        fault = self._fault
        assert fault
        if isinstance(fault, InputError):
            self._fault = None
            if self.report:
                self.report.fault = None
        raise fault

    def _tick(self, observation: Observation, task: str, stamp: float | None) -> np.ndarray | None:
        now_s = self._clock.now()
        has_passed = is_number(stamp) and -math.inf < stamp <= now_s + _STAMP_SLACK_S
        if stamp is not None and not has_passed:
            raise InputError(
                f"stamp must be a time.monotonic() that has passed, unlike {stamp!r}; it is {now_s:.1f}."
            )
        if self._loop is None or task != self._loop.task:
            require_task(task, self._policy.spec)
        if self._trace:
            self._trace.require_working()
        if self._loop is None:
            if self._runner is None:  # another thread's `reset` is loading the policy
                return None
            binding = self._bind(self._adapter.describe(observation))
            self._loop = self._new_loop(binding, task, self._runner, False)
        loop = self._loop
        observed_s = now_s if stamp is None else min(float(stamp), now_s)
        loop.begin(task)
        loop.observe(self._adapter.read(observation, loop.reader, observed_s))
        assert loop.limiter
        if self._limiter and self._limiter is not loop.limiter and self._limiter.last is not None:
            loop.limiter.inherit(self._limiter.last)
        self._limiter = loop.limiter
        decision = loop.decide(task)
        tick = loop.end(decision, max(0.0, now_s - self._stepped_s - 1 / self.fps))
        self._stepped_s = now_s
        self._due_s = max(self._due_s, now_s) + (1 - RATE_TOLERANCE) / self.fps
        if self._trace:
            self._trace.add(tick)
        loop.require_progress(tick)
        self._is_stop_requested()
        return decision.command

    def _to_command(self, action: np.ndarray | None) -> Command | None:
        """Turn an action into a command. With no action, a velocity that is still in force is set to zero."""
        if self._limiter is None:
            return None
        if action is None and self._is_moving:
            self._limiter.hold()
            action = self._limiter.last
        if action is not None:
            self._is_moving = self._limiter.is_moving
        return self._as_command(action)

    def _as_command(self, action: np.ndarray | None) -> Command | None:
        if action is None or self._limiter is None:
            return None
        return {joint.key: value for joint, value in zip(self._limiter.joints, action.tolist(), strict=True)}


class ObservationAdapter:
    """Describes and reads a robot that is known only from the caller's observations."""

    def __init__(self, spec: PolicySpec, joints: Sequence[str] | None, rename_map: Mapping[str, str]) -> None:
        self._spec = spec
        self._rename_map = dict(rename_map)
        self._joints = list(joints) if isinstance(joints, Iterable) and not isinstance(joints, str) else None
        self._reading_key = ""  # one by which a robot's own reading is known at a glance
        if joints is None:
            return
        names = [joint_name(key) for key in self._joints or () if isinstance(key, str)]
        if not names or len(set(names)) != len(self._joints or ()):
            raise InputError(f"joints must be a list of different names, not {joints!r}.")
        size = len(spec.action_keys or ()) or spec.action_size
        if size not in (None, len(names)):
            raise InputError(f"The policy drives {size} joints, but joints has {len(names)}: {self._joints}.")

    def read(self, observation: Observation, reader: ObservationReader, time_s: float) -> RobotObservation:
        if isinstance(observation, dict) and self._reading_key in observation:
            return reader.read(observation, time_s)
        if (parts := split_observation(observation)) is None:
            self._reading_key = next(iter(observation))
            return reader.read(observation, time_s)
        pixels, state = parts
        return reader.read_vector(state, pixels | find_environment(observation), time_s)

    def describe(self, observation: Observation) -> RobotSpec:
        """Describe the robot that gave its first observation."""
        parts = split_observation(observation)
        arrays = {key: np.asarray(value) for key, value in (parts[0] if parts else observation).items()}
        numbers = {str(key): array for key, array in arrays.items() if array.dtype.kind in "buif"}
        shapes = {key: array.shape for key, array in numbers.items() if array.ndim > 1}
        state_keys = [key for key, array in numbers.items() if array.ndim == 0]
        if parts and len(state_keys := self._name_state(len(parts[1]), list(shapes))) != len(parts[1]):
            raise InputError(
                f"The state has {len(parts[1])} values, but needs {len(state_keys)}: {', '.join(state_keys)}."
            )
        environment = next((array.shape for array in find_environment(observation).values()), None)
        return RobotSpec(self._action_keys(state_keys), state_keys, shapes, environment_shape=environment)

    def _action_keys(self, seen: Sequence[str]) -> list[str]:
        """Return the keys that were given, or else the policy's, spelled as the reading spells them."""
        if self._joints:
            return self._joints
        robot_keys = {joint_name(target): source for source, target in self._rename_map.items()}
        spelled = {joint_name(key): key for key in seen}
        keys = [robot_keys.get(joint_name(key), key) for key in self._spec.action_keys or ()]
        keys = [spelled.get(joint_name(key), key) for key in keys] or list(filter(is_joint_key, seen))
        if not keys:
            raise InputError("The policy does not name its joints, so give their keys as joints=[...].")
        return keys

    def _name_state(self, count: int, cameras: list[str]) -> list[str]:
        """Name the values of a state vector. A value that measures a joint gets that joint's key."""
        spec = self._spec
        joints = self._action_keys(())
        robot_keys = {
            joint_name(name): key for key, name in renamed([*joints, *cameras], self._rename_map).items()
        }
        keys = [robot_keys.get(joint_name(key), key) for key in spec.state_keys or spec.action_keys or joints]
        size = spec.state_size if spec.state_size is not None else len(keys) if spec.action_keys else count
        return keys if len(keys) == size else [f"state_{index}" for index in range(size)]
