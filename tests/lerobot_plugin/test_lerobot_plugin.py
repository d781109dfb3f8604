"""Our policies in LeRobot's own commands."""

import json
import re
import socket
from dataclasses import replace
from itertools import takewhile

import numpy as np
import pytest
import torch
from fakes import FakeRobot
from lerobot.configs import PreTrainedConfig
from lerobot.envs.utils import preprocess_observation
from processes import output_of, running
from tiny_flow import save_flow
from tiny_lerobot import Reference, save_policy
from tiny_types import save_type

import vlachunk.lerobot_plugin  # noqa: F401
from vlachunk import Executor, VlachunkError, load_policy
from vlachunk.control.clocks import VirtualClock
from vlachunk.files import bundled
from vlachunk.policies.native.checkpoint import load_checkpoint, save_checkpoint
from vlachunk.policies.native.model import VlaModel
from vlachunk.sim.conveyor.world import CAMERAS, JOINT_KEYS

CONVEYOR = bundled("policies", "conveyor")
TASK = "Sort the green cube into the left bin."  # seed 0's
PLUGIN = "--discover_packages_path=vlachunk.lerobot_plugin"
ARM = [
    "--robot.type=vlachunk_conveyor",
    f"--task={TASK}",
    "--duration=1",
    "--return_to_initial_position=false",
]
# LeRobot's command, which then says what the arm was sent.
WATCHED = """
from lerobot.scripts.lerobot_rollout import main
from vlachunk.sim.conveyor.env import SimulatedArm as Arm
sent, send = set(), Arm.send_action
Arm.send_action = lambda arm, action: sent.add(tuple(action.values())) or send(arm, action)
main()
print("Distinct commands:", len(sent))
"""
# One of LeRobot's commands, which says each time that the flow engine runs, its check included.
TELLING = """
from lerobot.scripts.{} import main
from vlachunk.policies.flow.engine import FlowEngine
sample = FlowEngine.sample
FlowEngine.sample = lambda *args: print("On the engine", flush=True) or sample(*args)
main()
"""


@pytest.fixture(scope="module")
def smolvla(tmp_path_factory):
    return save_flow(tmp_path_factory.mktemp("plugin") / "smolvla", "smolvla", slots=CAMERAS)


def engine_runs(script, *arguments):
    return output_of(TELLING.format(script), PLUGIN, *arguments).count("On the engine")


def distinct_commands(*arguments):
    return int(re.search(r"Distinct commands: (\d+)", output_of(WATCHED, PLUGIN, *ARM, *arguments))[1])


@pytest.mark.slow
def test_lerobot_eval_solves_the_conveyor(tmp_path):
    flags = [
        "--env.type=vlachunk_conveyor",
        "--eval.n_episodes=2",
        "--eval.batch_size=2",
        "--eval.use_async_envs=false",
        f"--output_dir={tmp_path}",
    ]
    assert engine_runs("lerobot_eval", f"--policy.path={CONVEYOR}", *flags) == 0
    assert json.loads((tmp_path / "eval_info.json").read_text())["overall"]["n_success"] == 2


@pytest.mark.parametrize("engine", ["sync", "rtc"])
@pytest.mark.slow
def test_lerobot_rollout_drives_the_simulated_arm(engine):
    assert distinct_commands(f"--policy.path={CONVEYOR}", f"--inference.type={engine}") > 3


@pytest.mark.parametrize("engine", ["sync", "rtc"])
@pytest.mark.slow
def test_lerobot_rollout_runs_an_unedited_smolvla_on_the_engine(engine, smolvla):
    flags = [f"--policy.path={smolvla}", f"--inference.type={engine}", *ARM, "--duration=4"]
    assert engine_runs("lerobot_rollout", *flags) > 1


@pytest.mark.slow
def test_lerobot_eval_runs_an_unedited_smolvla_on_the_engine(smolvla, tmp_path):
    flags = ["--env.type=vlachunk_conveyor", "--eval.n_episodes=2", "--eval.batch_size=2"]
    flags += ["--eval.use_async_envs=false", f"--output_dir={tmp_path}"]
    assert engine_runs("lerobot_eval", f"--policy.path={smolvla}", *flags) > 1


@pytest.mark.parametrize("kind", ["act", "diffusion"])
@pytest.mark.slow
def test_lerobot_eval_runs_an_unedited_act_or_diffusion_on_our_stages(kind, tmp_path):
    program = """
from lerobot.scripts.lerobot_eval import main
from vlachunk.models.resnet import ResNet
encode = ResNet.__call__
ResNet.__call__ = lambda *args: print("On our stages", flush=True) or encode(*args)
main()
"""
    folder = save_policy(tmp_path / kind, kind, {"wrist": CAMERAS["wrist"]})
    flags = ["--env.type=vlachunk_conveyor", "--eval.n_episodes=1", "--eval.batch_size=1"]
    output = output_of(program, PLUGIN, f"--policy.path={folder}", *flags, f"--output_dir={tmp_path}/out")
    assert output.count("On our stages") > 2 and "runs plain" not in output


@pytest.mark.slow
def test_the_plugin_accelerates_types_from_before_and_after_its_import(tmp_path):
    program = """
import sys
from lerobot.policies.tdmpc.modeling_tdmpc import TDMPCPolicy
import vlachunk.lerobot_plugin.patches

class Later(TDMPCPolicy):
    pass

for kind in (TDMPCPolicy, Later):
    print("Accelerated:", "select_action" in vars(kind.from_pretrained(sys.argv[1])))
"""
    output = output_of(program, str(save_type(tmp_path / "tdmpc", "tdmpc")))
    assert output.count("Accelerated: True") == 2


@pytest.mark.parametrize("is_flow", [False, True])
@pytest.mark.slow
def test_lerobot_policy_server_serves_a_robot_over_loopback(is_flow, smolvla):
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"tcp/127.0.0.1:{free.getsockname()[1]}"
    serve = running(
        TELLING.format("lerobot_policy_server"),
        PLUGIN,
        f"--config_path={bundled('configs', 'robot', 'conveyor_server.yaml')}",
        *[f"--model.repo_or_path={smolvla}"] * is_flow,
        f"--zenoh.listen_endpoints=[{endpoint}]",
    )
    remote = {
        "type": "remote",
        "endpoint": endpoint,
        "deployment": "conveyor",
        "semantics": "vlachunk-conveyor-v1",
    }
    with serve as (server, lines):
        warming_up = "".join(takewhile(lambda line: "Deployment warmed" not in line, lines))
        assert server.is_alive(), warming_up[-3000:]
        assert (warming_up.count("On the engine") > 1) == is_flow
        assert distinct_commands(*(f"--inference.{key}={value}" for key, value in remote.items())) > 3


def test_lerobot_gets_the_same_actions_with_speculation_and_can_save_the_policy(exact, start, tmp_path):
    Reference(CONVEYOR).policy.save_pretrained(tmp_path)
    reference, passes = Reference(tmp_path), []
    predict = reference.policy._policy.predict
    reference.policy._policy.predict = lambda *args: passes.append((chunk := predict(*args)).passes) or chunk
    assert (reference.actions(*start, 4) == exact.predict(*start).actions[:4]).all()
    assert len(passes) == 1
    assert passes[0] < 36


def test_one_large_frame_is_the_same_input_on_every_path(tmp_path, start, monkeypatch):
    checkpoint, shape = load_checkpoint(CONVEYOR), (720, 1280, 3)
    config = checkpoint.config.model_copy(update={"cameras": checkpoint.config.cameras | {"front": shape}})
    save_checkpoint(replace(checkpoint, config=config), tmp_path / "wide")
    policy, reference = load_policy(tmp_path / "wide", device="cpu"), Reference(tmp_path / "wide")
    observation, frame, seen = start[0], np.random.default_rng(0).integers(0, 256, shape, np.uint8), []
    observation["pixels"]["front"] = frame
    policy.warm_up(TASK)
    embed = VlaModel.embed
    monkeypatch.setattr(VlaModel, "embed", lambda *args: seen.append(args[1]["front"]) or embed(*args))

    robot = FakeRobot()
    robot.action_features = dict.fromkeys(JOINT_KEYS, float)
    robot.observation_features, robot.send_action = robot.action_features | config.cameras, dict
    robot.get_observation = lambda: (
        dict(zip(JOINT_KEYS, observation["agent_pos"], strict=True)) | observation["pixels"]
    )
    policy.predict(observation, TASK)
    Executor(policy, robot, clock=VirtualClock()).run(TASK, 0.01)
    reference.actions(observation, TASK, 1)
    batch = reference.before(preprocess_observation(observation) | {"task": [TASK]})
    reference.policy.predict_action_chunk(batch)
    assert [np.array_equal(image, frame) for image in seen] == [True] * 4

    with pytest.raises(VlachunkError, match="floats from 0 to 1"):
        reference.policy.predict_action_chunk(
            batch | {"observation.images.front": torch.full((1, 3, 720, 1280), 200.0)}
        )


def test_n_action_steps_must_fit_the_chunk():
    config = PreTrainedConfig.from_pretrained(CONVEYOR)
    assert replace(config, n_action_steps=12).n_action_steps == 12
    with pytest.raises(VlachunkError, match="from 1 to 12, not 13"):
        replace(config, n_action_steps=13)
