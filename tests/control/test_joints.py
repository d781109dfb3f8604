"""What a joint means, and how a policy's joints meet a robot's."""

from types import SimpleNamespace

import numpy as np
import pytest
from fakes import TICK_S, Arm, Fixed, latencies
from hypothesis import given
from hypothesis import strategies as st

from vlachunk import Executor, Safety, VlachunkError
from vlachunk.control.traits import read_traits
from vlachunk.spec import PolicySpec, kind_by_name, listed_names


def run(policy, arm, ticks=4, **safety):
    safety = Safety(return_to_start=False, **safety)
    return Executor(policy, arm, clock=latencies(0, 99), safety=safety).run("go", ticks * TICK_S)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("move", "linear_velocity remote.lx remote.button.0 x.vel delta_x cmdVel wheel_speed vx gripper.vel"),
        ("position", "elbow.pos kLeftElbow.q joint_angle swivel.pos travel.pos throttle.pos"),
        ("gripper", "gripper.pos left_gripper"),
        ("unknown", "x j1 elbow.torque level ee.wz wrist_twist"),
    ],
)
def test_a_keys_kind(kind, keys):
    assert {kind_by_name(key).value for key in keys.split()} == {kind}


def test_lerobots_rover_and_humanoid_stand_still_in_a_hold():
    from lerobot.robots.earthrover_mini_plus import EarthRoverMiniPlus
    from lerobot.robots.unitree_g1.g1_utils import REMOTE_KEYS

    keys = [*EarthRoverMiniPlus.action_features.func(None), *REMOTE_KEYS]
    (arm := Arm([*keys, "kLeftElbow.q"])).supports_position_hold = False
    run(Fixed(np.ones((1, len(keys) + 1))), arm)
    assert arm.sent[-1] == dict.fromkeys(keys, 0) | {"kLeftElbow.q": 1}


def test_a_lerobot_robot_with_a_key_of_unknown_kind_does_not_move_until_it_is_told():
    (arm := Arm(["drive", "x.vel"])).supports_position_hold = False
    with pytest.raises(VlachunkError, match=r"each of drive a position.*x\.vel among them: --differences"):
        run(Fixed([[1, 1]]), arm)
    assert not arm.log
    run(Fixed([[1, 1]]), arm, differences=["drive", "x.vel"])
    assert arm.path("drive") == [1, 0, 0, 0]


def test_another_robots_unknown_key_is_a_position_only_if_it_is_measured(caplog, monkeypatch):
    monkeypatch.delattr(Arm, "supports_position_hold")
    run(Fixed([[1]]), arm := Arm(["j1"]))
    assert arm.path("j1") == [1] * 4 and "j1: held as positions" in caplog.text
    del arm.observation_features["j1"]
    with pytest.raises(VlachunkError, match="each of j1 a position"):
        run(Fixed([[1]]), arm)


@given(st.permutations(["a", "b", "c"]), st.lists(st.sampled_from(["", ".pos"]), min_size=6, max_size=6))
def test_joints_bind_by_name_with_or_without_pos_and_keep_the_robots_spelling(order, ends):
    arm, values = (
        Arm([name + end for name, end in zip(order, ends[:3], strict=True)]),
        {"a": 1, "b": 2, "c": 3},
    )
    arm.pose = {key: 10.0 * values[key[0]] for key in arm.pose}
    keys = [name + end for name, end in zip("abc", ends[3:], strict=True)]
    run(policy := Fixed([[1, 2, 3]], spec=PolicySpec(action_keys=keys)), arm, 1)
    assert arm.sent == [{key: values[key[0]] for key in arm.action_features}]
    assert policy.seen[0]["agent_pos"].tolist() == [10, 20, 30]


def test_binding_by_order_is_announced_and_a_refusal_shows_what_differs(caplog):
    run(Fixed([[1, 2]]), Arm(["b.pos", "a.pos"]))
    assert "by order: b.pos, a.pos" in caplog.text
    with pytest.raises(VlachunkError, match=r"does not take c\.pos\. The policy does not drive b\.pos\."):
        run(Fixed([[1, 2]], joints=("a", "c")), Arm(["b.pos", "a.pos"]))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a", "b"], ("a", "b")),
        ([["a", "b"]], ("a", "b")),
        ([["a"], ["b"]], ("a", "b")),
        ({"motors": ["a", "b"]}, ("a", "b")),
        ({"motors": [["a", "b"]]}, ("a", "b")),
        ({"b": 1, "a": 0}, ("a", "b")),
        ({"1": "b", "0": "a"}, ("a", "b")),
        ({"motors": {"b": 1, "a": 0}}, ("a", "b")),
        ({"left": ["a"], "right": ["a"]}, ("left_a", "right_a")),
        ({"a": None, "b": None}, ("a", "b")),
        (["a", "a.pos"], None),
        (["state"], None),
        ("ab", None),
        (None, None),
    ],
)
def test_a_datasets_names_however_they_are_nested(names, expected):
    assert listed_names(names, 2) == expected


def test_both_arms_calibrations_limit_a_bimanual_so101(tmp_path):
    from lerobot.robots.bi_so_follower import BiSOFollower, BiSOFollowerConfig
    from lerobot.robots.so_follower import SOFollowerConfig

    arms = {f"{side}_arm_config": SOFollowerConfig(port=str(tmp_path / side)) for side in ("left", "right")}
    robot = BiSOFollower(BiSOFollowerConfig(calibration_dir=tmp_path, **arms))
    for arm, steps in ((robot.left_arm, 1365), (robot.right_arm, 2730)):
        arm.bus.calibration = dict.fromkeys(arm.bus.motors, SimpleNamespace(range_min=0, range_max=steps))
    ranges = read_traits(robot).ranges
    assert ranges.keys() == robot.action_features.keys()
    assert [*ranges["left_elbow_flex.pos"], *ranges["right_elbow_flex.pos"]] == pytest.approx(
        [-60, 60, -120, 120]
    )


def test_a_key_that_says_nothing_has_the_kind_and_the_step_limit_of_the_policys_joint():
    spec = PolicySpec(
        action_keys=["a.pos", "x.vel", "gripper.pos"], action_range=np.float32([[-10] * 3, [10] * 3])
    )
    renames, safety = {"j1": "a", "j2": "x.vel", "j3": "gripper"}, Safety(return_to_start=False)
    arm = Arm(list(renames))
    executor = Executor(
        Fixed([[9, 9, 9]], spec=spec), arm, clock=latencies(0, 99), safety=safety, rename_map=renames
    )
    executor.run("go", 2 * TICK_S)
    assert arm.sent == [{"j1": 2, "j2": 9, "j3": 9}, {"j1": 2, "j2": 0, "j3": 9}]
