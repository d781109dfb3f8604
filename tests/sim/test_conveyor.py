import subprocess
import sys

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from vlachunk import VlachunkError
from vlachunk.control.clocks import VirtualClock
from vlachunk.sim.conveyor import expert
from vlachunk.sim.conveyor.env import SimulatedArm
from vlachunk.sim.conveyor.spectator import Spectator
from vlachunk.sim.conveyor.task import GOALS, MAX_TICKS, WORDINGS, Goal, SortingTask, episode_rng, paraphrases
from vlachunk.sim.conveyor.world import JOINT_KEYS, RayCamera, joints_for, palette
from vlachunk.sim.env import training_rng


def play(task, goal=None):
    while task.outcome is None:
        task.world.command(expert.expert_plan(task, 1, goal)[0])
        task.advance()
    return task.outcome


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
def test_the_environment_passes_gymnasiums_checks():
    check_env(gym.make("vlachunk/ConveyorSort-v0", render_mode="rgb_array").unwrapped)


@pytest.mark.parametrize(
    "imports",
    [
        "import gymnasium, vlachunk",
        "import vlachunk, gymnasium",
    ],
)
def test_importing_the_package_registers_the_scene_without_torch(imports):
    code = f"import sys; {imports}"
    code += "; gymnasium.make('vlachunk/ConveyorSort-v0').reset()"
    subprocess.run(
        [sys.executable, "-c", f"{code}; vlachunk.Executor; assert 'torch' not in sys.modules"], check=True
    )


def test_the_instruction_names_the_goal_and_the_cameras_see_the_cubes(env):
    observation, info = env.reset(seed=3)
    assert info["task"] == env.unwrapped.task_description
    assert all(word in info["task"] for word in info["goal"].values())
    model, seen = env.unwrapped.sorting.world.model, observation["pixels"]["front"].reshape(-1, 3).tolist()
    for cube in range(3):
        assert (model.geom(f"cube{cube}").rgba[:3] * 255).astype(np.uint8).tolist() in seen


@pytest.mark.slow
def test_the_expert_solves_98_percent_by_contact_alone():
    task, outcomes, nudged = SortingTask(), [], 0
    assert task.world.model.neq == 0
    for seed in range(200):
        task.reset(episode_rng(seed))
        outcomes.append(play(task))
        nudged += task.nudged
    assert outcomes.count("success") >= 196
    assert 40 < nudged < 80


def test_a_nudge_slides_the_cube():
    task, slides = SortingTask(), []
    for seed in range(20):
        task.reset(episode_rng(seed))
        while not (task.nudged or task.outcome):
            task.world.command(expert.expert_plan(task, 1)[0])
            task.advance()
        if task.nudged:
            task.world.command([*joints_for(0.15, 0, 0.12), 100])
            before, travel = task.world.cube_position(task.goal.color), task.world.snapshot().belt_travel_m
            task.advance(50)
            carried = np.array([0, travel - task.world.snapshot().belt_travel_m, 0])
            slides.append(np.linalg.norm(task.world.cube_position(task.goal.color) - before - carried))
    assert 0.005 < np.median(slides) < 0.02


def test_an_episode_ends_on_a_mistake_or_the_time_limit(env):
    task = SortingTask()
    task.reset(episode_rng(1), {"bin": "left"})
    assert play(task, Goal(task.goal.color, "right")) == "wrong_bin"
    task.reset(episode_rng(1))
    assert (
        play(task, Goal(next(c for c in task.world.colors if c != task.goal.color), "left")) == "wrong_cube"
    )
    still = env.reset(seed=1)[0]["agent_pos"]
    ends = [env.step(still)[1:4] for _ in range(MAX_TICKS)]
    assert ends == [(0, False, False)] * (MAX_TICKS - 1) + [(0, False, True)]


def test_options_change_the_instruction_and_not_the_scene(env):
    first, info = env.reset(seed=5)
    other = next(color for color in env.unwrapped.sorting.world.colors if color != info["goal"]["color"])
    second, changed = env.reset(seed=5, options={"color": other, "wording": "unseen"})
    assert other in changed["task"]
    np.testing.assert_array_equal(first["pixels"]["front"], second["pixels"]["front"])
    with pytest.raises(VlachunkError, match=r"'purple'.*Valid choices"):
        env.reset(seed=5, options={"color": "purple"})


@pytest.mark.parametrize("action", [np.zeros(5), [0, 0, np.nan, 0, 0, 0], "up"])
def test_bad_actions_are_refused(env, action):
    env.reset(seed=0)
    with pytest.raises(VlachunkError, match="The action"):
        env.unwrapped.step(action)


def test_kinematics_agree_with_mujoco():
    world = SortingTask().world
    for point in [(0.17, 0.1, 0.04), (0.03, -0.17, 0.08)]:
        world.data.qpos[1:6] = np.radians(joints_for(*point))
        mujoco.mj_forward(world.model, world.data)
        np.testing.assert_allclose(world.grasp_point, point, atol=1e-6)


@given(st.tuples(*[st.floats(-1, 1)] * 3))
def test_a_point_out_of_reach_still_has_joint_angles(point):
    assert np.isfinite(joints_for(*point)).all()


def test_training_sees_no_evaluation_wording_or_episode():
    for goal in GOALS:
        trained = {*paraphrases(goal), *map(goal.phrase, WORDINGS["scene"])}
        assert trained.isdisjoint(map(goal.phrase, WORDINGS["unseen"]))
    trained = {training_rng(purpose, 0, n).random() for purpose in ("collect", "distill") for n in range(500)}
    assert len(trained) == 1000
    assert trained.isdisjoint(episode_rng(seed).random() for seed in range(1000))


def test_the_robots_world_follows_the_clock_and_matches_the_environment(env):
    clock = VirtualClock()
    arm = SimulatedArm(seed=4, clock=clock)
    action = env.reset(seed=4)[0]["agent_pos"] + np.float32([20, 0, 0, 0, 0, 0])
    clock.sleep_until(100)
    arm.connect()
    arm.send_action(dict(zip(JOINT_KEYS, action, strict=True)))
    clock.sleep_until(101)
    for _ in range(30):
        observation = env.step(action)[0]
    reading = arm.get_observation()
    np.testing.assert_array_equal([reading[key] for key in JOINT_KEYS], observation["agent_pos"])
    np.testing.assert_array_equal(reading["front"], observation["pixels"]["front"])
    assert arm.sorting.world.snapshot().belt_travel_m > 0.02


def test_the_scene_is_a_lerobot_robot():
    from lerobot.robots import Robot, make_robot_from_config

    from vlachunk.sim.conveyor.lerobot import ConveyorRobotConfig

    robot = make_robot_from_config(ConveyorRobotConfig(seed=2))
    assert isinstance(robot, Robot)
    with robot:
        assert robot.get_observation().keys() == robot.observation_features.keys()
        assert robot.send_action(dict.fromkeys(JOINT_KEYS, 500.0))["gripper.pos"] == 100
    with pytest.raises(VlachunkError, match="not connected"):
        robot.get_observation()


@pytest.mark.parametrize("name", ["front", "wrist"])
def test_a_camera_shows_what_each_ray_hits_when_cast_alone(name):
    world = SortingTask().world
    camera, hit = RayCamera(world.model, name, 48, 48), np.zeros(1, np.int32)
    origin, rays = camera.rays(world.data)
    expected = []
    for ray in rays:
        mujoco.mj_ray(world.model, world.data, origin, ray, None, True, -1, hit)
        expected.append(palette(world.model)[hit[0]].tolist())
    assert camera.render(world.data).reshape(-1, 3).tolist() == expected


def test_the_environment_reports_success_only_once_it_has_come(env):
    said, ended = [env.reset(seed=0)[1]["is_success"]], False
    while not ended:
        _, ended, _, info = env.unwrapped.advance(expert.expert_plan(env.unwrapped.sorting, 1)[0])
        said.append(info["is_success"])
    assert said == [False] * (len(said) - 1) + [True]


def test_a_picture_keeps_its_own_episodes_colours():
    arm = SimulatedArm(seed=0)
    picture = arm.picture()
    before = picture(200, 150).tobytes()
    arm.reset(1)
    assert arm.picture()(200, 150).tobytes() != before == picture(200, 150).tobytes()


def test_the_belts_slats_move_with_it_and_only_shade_it():
    world = SortingTask().world
    spectator, start = Spectator(world.model, 60, 80), world.snapshot()
    first, half, whole = (
        spectator.render(start._replace(belt_travel_m=m)).astype(int) for m in (0, 0.02, 0.04)
    )
    assert np.abs(whole - first).max() <= 1 and 10 < np.abs(half - first).max() < 40
