"""What a joint means, and how a policy's joints meet a robot's."""

from types import SimpleNamespace

import numpy as np
import pytest
from fakes import TICK_S, Arm, Fixed, latencies
from hypothesis import given
from hypothesis import strategies as st

from vlachunk import Controller, Executor, Safety, VlachunkError
from vlachunk.control.binding import bind
from vlachunk.hardware import RobotSpec, describe_robot
from vlachunk.spec import PolicySpec, listed_names


def run(policy, arm, ticks=4, **safety):
    safety = Safety(**{"return_to_start": False, "max_step": np.inf} | safety)
    return Executor(policy, arm, clock=latencies(0, 99), safety=safety).run("go", ticks * TICK_S)


def table(keys, policy=None, measured=None, stated=None, **safety):
    robot = RobotSpec(keys, keys if measured is None else measured, {}, **(stated or {}))
    renames = dict(zip(keys, policy.action_keys, strict=True)) if policy and policy.action_keys else {}
    return bind(policy or PolicySpec(), robot, 30, Safety(**safety), renames).joints


WORDS = st.sampled_from(
    [
        "x",
        "delta",
        "vel",
        "velocity",
        "speed",
        "gripper",
        "pos",
        "angle",
        "q",
        "vx",
        "omega",
        "throttle",
        "remote",
    ]
)
NAMES = st.lists(WORDS, min_size=1, max_size=3).map("-".join)


@given(NAMES)
def test_only_a_suffix_states_a_kind_and_no_word_does(name):
    for suffix, is_delta in ((".pos", False), (".q", False), (".vel", True), ("_velocity", True)):
        assert table([name + suffix])[0].is_delta == is_delta
    with pytest.raises(VlachunkError, match=r"Is each of .* --differences"):
        table([name])


@pytest.mark.parametrize(
    ("key", "given", "is_delta"),
    [
        ("j", {"differences": []}, False),
        ("j", {"differences": ["j"]}, True),
        ("j.vel", {"differences": []}, True),
        ("j.pos", {"differences": ["j"], "measured": []}, True),
        ("j", {"stated": {"holds_positions": True}}, False),
        ("j.pos", {"stated": {"differences": ["j.pos"]}}, True),
        ("j", {"policy": PolicySpec(differences=[True]), "differences": []}, True),
        ("j", {"policy": PolicySpec(action_keys=["x.vel"])}, True),
        ("j.pos", {"policy": PolicySpec(differences=[True]), "differences": []}, False),
    ],
)
def test_what_else_states_a_kind(key, given, is_delta):
    assert table([key], **given)[0].is_delta == is_delta


@pytest.mark.parametrize(
    ("key", "given", "cause"),
    [
        ("j", {"policy": PolicySpec(action_keys=["x.pos"])}, "Is each of j"),
        ("j", {"stated": {"has_hold_method": True}}, "Is each of j"),
        ("j.pos", {"differences": ["j"]}, "as a position, but `differences`"),
        ("j", {"differences": ["j"], "stated": {"differences": []}}, "as a position, but `differences`"),
        ("j.pos", {"policy": PolicySpec(action_keys=["x.vel"])}, "as a position, but the policy"),
        ("j.vel", {"policy": PolicySpec(action_keys=["x.pos"])}, "as a velocity, but the policy"),
        ("j.pos", {"measured": []}, r"does not report j\.pos.*--max-step"),
        ("j.vel", {"limits": {"j.vel": (1, 2)}}, "rests at 0"),
        (
            "ee.wx",
            {"policy": PolicySpec(action_range=np.float32([[-3.7], [3.7]])), "differences": []},
            r"ee\.wx spans a whole turn.*--max-step",
        ),
    ],
)
def test_what_is_unknown_or_disputed_is_refused_with_the_line_to_add(key, given, cause):
    with pytest.raises(VlachunkError, match=cause):
        table([key], **given)


def test_every_position_has_a_speed_limit_from_the_best_source():
    ranges = np.float32([[-100, -50, -1], [100, 50, 1]])
    keys = ["a.pos", "b.pos", "gripper.pos"]
    for sources, steps in (
        ({"max_step": 4, "stated": {"units": dict.fromkeys(keys, "degrees")}}, [4, 4, 4]),
        ({"policy": PolicySpec(action_range=ranges), "stated": {"units": {"b.pos": "degrees"}}}, [10, 10, 5]),
        ({"policy": PolicySpec(action_range=ranges, max_step=np.float32([1, 2, 3]))}, [1, 2, 3]),
        ({"policy": PolicySpec(state_range=ranges)}, [10, 5, 5]),
        ({}, [2 / 30] * 3),
    ):
        assert [joint.max_step for joint in table(keys, **sources)] == pytest.approx(steps)


def test_a_policy_runs_at_its_own_rate_and_at_another_only_if_told_to():
    policy = Fixed([[1]], rate_hz=10)
    assert Executor(policy, Arm()).fps == Controller(policy, clock=latencies(0)).fps == 10
    with pytest.raises(VlachunkError, match=r"trained at 10 Hz.*--force"):
        Executor(policy, Arm(), 30)
    assert Executor(policy, Arm(), 30, safety=Safety(refuse_untrained_rate=False)).fps == 30


def test_lerobots_rover_and_humanoid_stand_still_in_a_hold():
    from lerobot.robots.earthrover_mini_plus import EarthRoverMiniPlus
    from lerobot.robots.unitree_g1.g1_utils import REMOTE_KEYS

    keys = [*EarthRoverMiniPlus.action_features.func(None), *REMOTE_KEYS]
    (arm := Arm([*keys, "kLeftElbow.q"])).supports_position_hold = False
    run(Fixed(np.ones((1, len(keys) + 1))), arm, differences=REMOTE_KEYS)
    assert arm.sent[-1] == dict.fromkeys(keys, 0) | {"kLeftElbow.q": 1}


def test_a_lerobot_robot_with_a_key_of_unknown_kind_does_not_move_until_it_is_told():
    (arm := Arm(["drive", "x.vel"])).supports_position_hold = False
    with pytest.raises(VlachunkError, match=r"each of drive a position.*--differences"):
        run(Fixed([[1, 1]]), arm)
    assert not arm.log
    run(Fixed([[1, 1]]), arm, differences=["drive"])
    assert arm.path("drive") == [1, 0, 0, 0]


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
    with pytest.raises(VlachunkError, match=r"does not take c\. The policy does not drive b\."):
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
    ranges = describe_robot(robot).ranges
    assert ranges.keys() == robot.action_features.keys()
    assert [*ranges["left_elbow_flex.pos"], *ranges["right_elbow_flex.pos"]] == pytest.approx(
        [-60, 60, -120, 120]
    )


def test_a_key_that_says_nothing_has_the_kind_and_the_step_limit_of_the_policys_joint():
    spec = PolicySpec(
        action_keys=["a.pos", "x.vel", "gripper.pos"], action_range=np.float32([[-20] * 3, [20] * 3])
    )
    renames, safety = {"j1": "a", "j2": "x.vel", "j3": "gripper"}, Safety(return_to_start=False)
    arm = Arm(list(renames))
    executor = Executor(
        Fixed([[9, 9, 9]], spec=spec), arm, clock=latencies(0, 99), safety=safety, rename_map=renames
    )
    executor.run("go", 2 * TICK_S)
    assert arm.sent == [{"j1": 2, "j2": 9, "j3": 2}, {"j1": 2, "j2": 0, "j3": 2}]
