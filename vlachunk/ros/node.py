"""The node: it gathers an observation from topics, steps a `Controller`, and publishes each command."""

import math
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from threading import Event

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.duration import Duration
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy, qos_profile_sensor_data
from rclpy.qos_overriding_options import QoSOverridingOptions
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import CompressedImage, Image, JointState
from std_msgs.msg import Float64MultiArray, String
from std_srvs.srv import Trigger
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

from vlachunk.control.controller import Controller
from vlachunk.control.runners import BasePolicy
from vlachunk.errors import InputError, VlachunkError
from vlachunk.observations import require_task
from vlachunk.progress import stage
from vlachunk.ros.messages import read_compressed_image, read_image
from vlachunk.ros.parameters import read_parameters

_RECOVERY_S = 0.5  # for which the topics must be back, so that the pose is trusted again
_DIAGNOSTICS_S = 1.0
_POLL_S = 0.1
_LATEST_FRAME = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
_OVERRIDABLE = QoSOverridingOptions.with_default_policies()
_COUNTS = ("ticks", "starved_ticks", "limited_ticks", "overruns")


class _NodeClock:
    """ROS's clock, which is simulated if `use_sim_time` is set."""

    def __init__(self, node: Node) -> None:
        self._clock = node.get_clock()

    def now(self) -> float:
        return self._clock.now().nanoseconds / 1e9

    def sleep_until(self, deadline_s: float) -> None:
        raise NotImplementedError("A controller never sleeps.")


class PolicyNode:
    """The node. It starts paused, and one thread runs all of its callbacks."""

    def __init__(self, node: Node, policy: BasePolicy) -> None:
        self._node = node
        self._spec = policy.spec
        self._parameters = parameters = read_parameters(node, policy.spec)
        self._time = _NodeClock(node)
        self._task = parameters.task
        self._reading: dict[str, float | np.ndarray] = {}
        self._received_s: dict[str, float] = {}  # when each key of the reading last came
        self._stale_s = -math.inf  # when a topic was last stale
        self._ticked_s = -math.inf
        self._is_started = False  # by the operator, though it may hold for a topic
        self._is_stopped = False  # by the operator or a fault, so that a start begins a new episode
        self._problem = ""
        with stage("Loading the policy"):
            keys = [joint.key for joint in parameters.driven]
            self._controller = Controller(
                policy, parameters.fps, joints=keys, safety=parameters.safety, clock=self._time
            )
        self._controller.pause()
        self._topics = self._connect()
        self._stale = list(self._topics)  # the keys that were stale at the last tick

    def close(self) -> None:
        """Send the stop, and wait for the controller to have it."""
        self._stop()
        self._commands.wait_for_all_acked(Duration(seconds=1))
        self._controller.close()

    def _connect(self) -> dict[str, str]:
        """Create the topics, services and timers. Return where each key of a reading comes from."""
        node = self._node
        parameters = self._parameters
        if parameters.controller == "position":
            self._commands = node.create_publisher(Float64MultiArray, "commands", 1)
        else:
            self._commands = node.create_publisher(JointTrajectory, "joint_trajectory", 1)
        self._diagnostics = node.create_publisher(DiagnosticArray, "/diagnostics", 1)
        states = node.create_subscription(
            JointState, "joint_states", self._on_joints, qos_profile_sensor_data
        )
        topics = {joint.key: f"{joint.ros_name} on {states.topic_name}" for joint in parameters.measured}
        for name in self._spec.cameras:
            kind, topic = Image, f"{name.replace('.', '/').replace('-', '_')}/image_raw"
            if parameters.is_compressed:
                kind, topic = CompressedImage, f"{topic}/compressed"
            on_image = partial(self._on_image, name)
            frames = node.create_subscription(
                kind, topic, on_image, _LATEST_FRAME, qos_overriding_options=_OVERRIDABLE
            )
            topics[name] = frames.topic_name
        node.create_subscription(String, "~/instruction", self._on_instruction, 1)
        orders = {"start": self._start, "pause": self._pause, "go_home": self._go_home, "stop": self._stop}
        for name, order in orders.items():
            node.create_service(Trigger, f"~/{name}", partial(self._serve, order))
        node.create_timer(1 / parameters.fps, self._tick)
        node.create_timer(_DIAGNOSTICS_S, self._publish_diagnostics)
        node.get_logger().info(f"Paused. Call {node.get_fully_qualified_name()}/start to run the policy.")
        return topics

    def _on_joints(self, message: JointState) -> None:
        """Store a message's joints. It may have only some of them, in any order."""
        positions = dict(zip(message.name, message.position, strict=False))
        for joint in self._parameters.measured:
            if math.isfinite(position := positions.get(joint.ros_name, math.nan)):
                self._store_reading(joint.key, joint.to_policy(position))

    def _on_image(self, name: str, message: Image | CompressedImage) -> None:
        try:
            self._store_reading(
                name, (read_image if isinstance(message, Image) else read_compressed_image)(message)
            )
        except InputError as error:
            text = f"A frame on {self._topics[name]} is ignored, as {error}."
            self._node.get_logger().warning(text, throttle_duration_sec=5)

    def _store_reading(self, key: str, value: float | np.ndarray) -> None:
        self._reading[key] = value
        self._received_s[key] = self._time.now()

    def _on_instruction(self, message: String) -> None:
        try:
            require_task(message.data, self._spec)
        except InputError as error:
            self._node.get_logger().warning(f"The instruction stays as it was. {error}")
        else:
            self._task = message.data

    def _tick(self) -> None:
        now_s = self._time.now()
        if now_s < self._ticked_s:  # a simulation was reset
            self._received_s.clear()
            self._stale_s = -math.inf
            self._stop()
        self._ticked_s = now_s
        self._watch_topics(now_s)
        if self._is_stopped or not self._knows_pose or self._reading.keys() != self._topics.keys():
            return
        try:
            self._publish(
                self._controller.step({key: self._reading[key] for key in self._topics}, self._task)
            )
            self._problem = ""
        except VlachunkError as error:
            if str(error) != self._problem:
                self._node.get_logger().error(str(error))
            self._problem = str(error)
            # Before any motion, bad input may yet be mended, as by moving the arm or giving an instruction.
            if self._is_started or not isinstance(error, InputError):
                self._stop()

    def _watch_topics(self, now_s: float) -> None:
        """Hold while a topic is stale, and go on once all are back."""
        was_stale = bool(self._stale)
        self._stale = [key for key in self._topics if self._is_stale(key, now_s)]
        if self._stale:
            self._stale_s = now_s
            if not was_stale:
                self._controller.pause()
                self._node.get_logger().warning(f"The robot holds. {self._describe_stale()}")
        elif self._is_started and self._controller.paused and now_s - self._stale_s > _RECOVERY_S:
            self._controller.resume()

    @property
    def _knows_pose(self) -> bool:
        """Whether the joints are fresh. If not, a hold at an old reading would pull the arm back."""
        now_s = self._time.now()
        return not any(self._is_stale(joint.key, now_s) for joint in self._parameters.measured)

    def _is_stale(self, key: str, now_s: float) -> bool:
        return self._received_s.get(key, -math.inf) < now_s - self._parameters.stale_after_s

    def _publish(self, command: Mapping[str, float] | None) -> None:
        if command is None:
            return
        joints = self._parameters.commanded
        positions = [joint.to_ros(command[joint.key]) for joint in joints]
        if self._parameters.controller == "position":
            self._commands.publish(Float64MultiArray(data=positions))
            return
        # A stamp of zero starts the trajectory as it arrives.
        period = Duration(seconds=1 / self._parameters.fps).to_msg()
        point = JointTrajectoryPoint(positions=positions, time_from_start=period)
        self._commands.publish(
            JointTrajectory(joint_names=[joint.ros_name for joint in joints], points=[point])
        )

    def _serve(
        self, order: Callable[[], None], request: Trigger.Request, response: Trigger.Response
    ) -> Trigger.Response:
        try:
            order()
        except VlachunkError as error:
            response.message = str(error)
        else:
            response.success = True
        return response

    def _start(self) -> None:
        if self._is_stopped:
            self._controller.reset()
            self._controller.pause()
            self._is_stopped = False
            self._problem = ""
        self._require_ready()
        self._is_started = True

    def _pause(self) -> None:
        self._is_started = False
        self._controller.pause()

    def _go_home(self) -> None:
        if self._is_stopped:
            raise InputError("The robot is stopped, so it has no home. `start` begins a new episode.")
        self._require_ready()
        self._is_started = False
        self._controller.go_home()

    def _stop(self) -> None:
        self._is_started = False
        self._is_stopped = True
        command = self._controller.stop()
        self._publish(command if self._knows_pose else None)

    def _require_ready(self) -> None:
        if self._ticked_s == -math.inf:
            raise InputError("The node's clock has not started.")
        if self._stale or self._problem:
            raise InputError(self._describe_stale() or self._problem)

    def _describe_stale(self) -> str:
        silent = ", ".join(self._topics[key] for key in self._stale)
        return f"Nothing is coming for {silent}." if silent else ""

    def _publish_diagnostics(self) -> None:
        state = "stopped" if self._is_stopped else "paused" if self._controller.paused else "running"
        level = DiagnosticStatus.WARN if self._stale else DiagnosticStatus.OK
        report = self._controller.report
        values = {"state": state, "instruction": self._task}
        if report:
            values |= {name: str(getattr(report, name)) for name in (*_COUNTS, "lossy")}
        status = DiagnosticStatus(
            level=DiagnosticStatus.ERROR if self._problem else level,
            name=f"{self._node.get_name()}: policy",
            message=self._problem or self._describe_stale() or state,
            values=[KeyValue(key=key, value=value) for key, value in values.items()],
        )
        message = DiagnosticArray(status=[status])
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._diagnostics.publish(message)


def run_node(policy: BasePolicy, ros_arguments: Sequence[str]) -> None:
    """Run until SIGINT or SIGTERM. rclpy's own handlers would shut it down before the stop could be sent."""
    try:
        rclpy.init(args=["--ros-args", *ros_arguments], signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        raise InputError(f"ROS did not accept its arguments: {error}") from error
    try:
        node = Node("vlachunk")
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        with closing(PolicyNode(node, policy)):
            is_ending = Event()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda *_: is_ending.set())
            while not is_ending.is_set():
                executor.spin_once(_POLL_S)
    finally:
        rclpy.try_shutdown()
