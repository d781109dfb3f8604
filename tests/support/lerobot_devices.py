"""LeRobot's own robots and teleoperators, with fakes in place of their buses, sockets and keyboards."""

import json
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
from lerobot.motors import MotorCalibration
from lerobot.teleoperators.keyboard import teleop_keyboard

from vlachunk.robots.lerobot import make_leader, make_robot, read_configs


def _pair(side_flags):
    return [
        f"{side}_arm_config.{flag}".replace("SIDE", side) for side in ("left", "right") for flag in side_flags
    ]


_PORT = ["port=none"]
_YAM = [*_PORT, "gravity_compensation=false", "max_joint_speed_deg_s=100"]
# The flags that each type cannot do without. Every other one takes a port.
_FLAGS = {
    "lekiwi": ["cameras={}"],
    "lekiwi_client": ["remote_ip=127.0.0.1", "cameras={}"],
    "earthrover_mini_plus": [],
    "hope_jr_hand": [*_PORT, "side=right"],
    "homunculus_glove": [*_PORT, "side=right"],
    "openarm_follower": [*_PORT, "side=right"],
    "bi_openarm_follower": _pair([*_PORT, "side=SIDE"]),
    "openarm_mini": [*_PORT, "side=right"],
    "yam_follower": _YAM,
    "bi_yam_follower": _pair(["port=SIDE", *_YAM[1:]]),
    "composite": ["base.type=keyboard", "arm.type=so101_leader", "arm.port=none"],
    **{name: [] for name in ("gamepad", "keyboard", "keyboard_ee", "keyboard_rover")},
}


class FakeBus:
    """It stands in for a serial or a CAN bus. Its motors reach their goals at once, if they have torque."""

    is_calibrated = True

    def __init__(self, motors):
        self.motors = motors
        self.calibration = {name: MotorCalibration(1, 0, 0, 800, 3300) for name in motors}
        self.values = dict.fromkeys(motors, 0.0)
        self.is_connected = self.has_torque = False

    def __getattr__(self, name):
        if name in ("write", "configure_motors", "set_operating_mode"):
            return lambda *settings, **more: None
        raise AttributeError(name)

    def connect(self, **options):
        self.is_connected = True

    def disconnect(self, disable_torque=True):
        self.is_connected = False
        self.has_torque &= not disable_torque

    def enable_torque(self, motors=None):
        self.has_torque |= motors is None  # a leader's gripper alone is only a spring

    def disable_torque(self):
        self.has_torque = False

    def torque_disabled(self):
        self.has_torque = True  # once the block ends
        return nullcontext()

    def read(self, register, motor):
        return self.values[motor]

    def sync_read(self, register, motors=None, **options):
        return {name: self.values[name] for name in motors or self.motors}

    def sync_write(self, register, values, **options):
        if self.has_torque:
            self.values |= values

    def sync_read_all_states(self):
        return {name: {"position": value} for name, value in self.values.items()}

    def _mit_control_batch(self, commands):
        self.sync_write("", {name: command[2] for name, command in commands.items()})


class _RebotMotor(MagicMock):
    position = 0.0

    def _send(self, position, *gains):
        self.position = position

    send_mit = send_pos_vel = send_force_pos = _send

    def get_state(self):
        return SimpleNamespace(pos=self.position, vel=0.0)


class _YamBus:
    def __init__(self, *settings):
        from lerobot.robots.yam_follower.config_yam_follower import MOTOR_NAMES

        self.motor_names = MOTOR_NAMES
        self.pose = np.zeros(7)
        self.enabled = False

    connect = set_mit_mode = lambda self: None

    def can_timeouts(self):
        return dict.fromkeys(self.motor_names, 8000)

    def read_states(self):
        from lerobot.robots.yam_follower.mit_control import MotorStates

        return MotorStates(self.pose.copy(), np.zeros(7), np.zeros(7))

    def enable_torque_at(self, hold):
        self.enabled = True

    def send_mit(self, motor, command):
        self.pose[self.motor_names.index(motor)] = command.position

    def disable_torque(self):
        self.enabled = False

    disconnect = disable_torque


class _Listener:
    def __init__(self, **callbacks):
        self._is_alive = False

    def start(self):
        self._is_alive = True

    def stop(self):
        self._is_alive = False

    def join(self, timeout):
        pass

    def is_alive(self):
        return self._is_alive


class _LeKiwiHost:
    """It stands in for both sockets, and reports the last command as the robot's state."""

    def __init__(self):
        self.state = {"_cams": []}

    def send_string(self, text):
        self.state |= json.loads(text)

    def close(self):
        pass

    term = close


class Workbench:
    """Builds devices from their flags, as `vlachunk robot` does."""

    def __init__(self, monkeypatch, folder):
        self._folder = folder
        patch = monkeypatch.setattr
        for module in (
            "motors.damiao.damiao",
            "robots.lekiwi.lekiwi_client",
            "robots.rebot_b601_follower.rebot_b601_follower",
            "robots.yam_follower.yam_follower",
            "teleoperators.rebot_102_leader.rebot_102_leader",
            "teleoperators.keyboard.teleop_keyboard",
        ):
            patch(f"lerobot.{module}.require_package", lambda *names, **options: None)
        patch("lerobot.robots.yam_follower.yam_follower._YamMotorsBus", _YamBus)
        rebot = "lerobot.robots.rebot_b601_follower.rebot_b601_follower"
        controller = MagicMock(**{"add_damiao_motor.side_effect": lambda *ids: _RebotMotor()})
        patch(f"{rebot}.MotorBridgeController", MagicMock(**{"from_dm_serial.return_value": controller}))
        patch(f"{rebot}.MotorBridgeMode", MagicMock())
        patch("lerobot.teleoperators.rebot_102_leader.rebot_102_leader.FashionStarServo", MagicMock())
        patch("lerobot.teleoperators.rebot_102_leader.rebot_102_leader._SETTLE_SEC", 0)
        patch("serial.Serial", MagicMock())
        patch(teleop_keyboard, "PYNPUT_AVAILABLE", True)
        patch(teleop_keyboard, "pynput_can_capture", lambda: True)
        patch(teleop_keyboard, "keyboard", MagicMock(Listener=_Listener))
        stick = MagicMock(
            **{"get_deltas.return_value": (0.0, 0.0, 0.0), "gripper_command.return_value": "stay"}
        )
        patch("lerobot.teleoperators.gamepad.gamepad_utils.GamepadController", lambda **options: stick)
        rover = "lerobot.robots.earthrover_mini_plus.robot_earthrover_mini_plus.requests"
        patch(
            rover,
            MagicMock(**{"get.return_value.status_code": 200, "get.return_value.json.side_effect": OSError}),
        )

    def build(self, robot_type, leader_type=None, leader_flags=None):
        flags = self._flags("robot", robot_type, None)
        flags += self._flags("teleop", leader_type, leader_flags) if leader_type else []
        configs = read_configs(flags)
        robot = make_robot(configs.robot)
        leader = configs.teleop and make_leader(configs.teleop, robot)
        for part in [*parts(robot), *(parts(leader) if leader else ())]:
            _wire(part)
        return robot, leader

    def _flags(self, owner, kind, given):
        own = given or _FLAGS.get(kind, _pair(_PORT) if kind.startswith("bi_") else _PORT)
        if kind == "composite":
            own = [
                *own,
                *(
                    f"{part}.calibration_dir={self._folder}"
                    for part in ("base", "arm")
                    if f"{part}.type" in str(own)
                ),
            ]
        return [f"--{owner}.{flag}" for flag in (f"type={kind}", f"calibration_dir={self._folder}", *own)]


def parts(device):
    if hasattr(device, "devices"):
        return [part for member, _ in device.devices for part in parts(member)]
    return [device.left_arm, device.right_arm] if hasattr(device, "left_arm") else [device]


def move_by_hand(leader, value):
    """Put each of a leader's motors at this value, and hold the key or the stick that drives forwards."""
    for part in parts(leader):
        if isinstance(getattr(part, "bus", None), FakeBus):
            part.bus.values = dict.fromkeys(part.bus.values, value)
        elif hasattr(part, "event_queue"):
            part.event_queue.put(("w", True))
        elif hasattr(part, "gamepad"):
            part.gamepad.get_deltas.return_value = (1.0, 0.0, 0.0)
        else:
            part.angle = value


def _wire(part):
    part.calibrate = lambda: None
    bus = getattr(part, "bus", None)
    if isinstance(bus, _YamBus):
        from lerobot.robots.yam_follower.yam_follower import _yam_gripper_params

        part.calibration = {"gripper": MotorCalibration(7, 0, 0, 0, 300)}
        part.controller.set_gripper_params(_yam_gripper_params(part.config, part.calibration["gripper"]))
    elif bus is not None:
        part.bus = FakeBus(bus.motors)
    elif part.name == "lekiwi_client":
        host = _LeKiwiHost()
        sockets = dict.fromkeys(("zmq_context", "zmq_cmd_socket", "zmq_observation_socket"), host)
        part.connect = partial(vars(part).update, sockets, _is_connected=True)
        part._poll_and_get_latest_message = lambda: [json.dumps(host.state).encode()]
    elif part.name.startswith("homunculus"):
        part.angle = 0.0
        part.thread = part.serial = _Listener()
        part.serial.is_open = True
        part.serial.close = part.serial.stop
        part.new_state_event.set()
        part._read = lambda: dict.fromkeys(part.joints, part.angle)
    elif part.name == "rebot_102_leader":
        part.angle = 0.0
        part._read_raw_positions = lambda: dict.fromkeys(part.motor_names, part.angle)
