"""`train` and `distill` on datasets that other people recorded."""

import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from tiny_recipe import command, save_recipe
from toy_dataset import JOINTS, episode, request, save_dataset

import vlachunk
from vlachunk.policies.native.checkpoint import load_checkpoint
from vlachunk.spec import joint_name
from vlachunk.training.dataset import Dataset

STILL = JOINTS.index("roll")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Its dataset has video, a joint that never moves, an episode shorter than a chunk, and a glitch."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "feature_size": 32, "trunk_size": 32}
    work = save_recipe(tmp_path_factory.mktemp("own"), **sizes)
    episodes = [episode(seed, frames) for seed, frames in enumerate([40, 2, 40, 40, 24])]
    for frame in (frame for frames in episodes for frame in frames):
        frame["action"][STILL] = frame["observation.state"][STILL] = 12.5
    episodes[2][7]["action"][0] = 1e6
    save_dataset(work / "data", episodes, kind="video")
    return work


def train(work, dataset, out, *arguments):
    return command(work, "train", "--dataset", dataset, "--device", "cpu", "--out", out, *arguments)


@pytest.mark.slow
def test_a_policy_and_draft_learn_an_awkward_dataset(work, tmp_path, capsys):
    assert train(work, work / "data", tmp_path / "target", "--steps", 150) == 0
    places = ("--policy", tmp_path / "target", "--dataset", work / "data", "--out", tmp_path / "both")
    assert command(work, "distill", *places, "--steps", 100) == 0
    assert "On 6 held-out frames" in capsys.readouterr().out
    held_out = json.loads((tmp_path / "both" / "draft" / "config.json").read_text())["held_out"]
    assert held_out["with_draft"]["passes"] < held_out["without_draft"]["passes"]

    policy = vlachunk.load_policy(tmp_path / "both", device="cpu")
    assert (tuple(map(joint_name, policy.spec.action_keys)), policy.spec.rate_hz) == (JOINTS, 10)
    frames, errors = episode(99, 63), []
    for at in range(0, 60, 6):
        frames[at]["observation.state"][STILL] = 12.5
        actions = policy.predict(*request(frames[at])).actions
        np.testing.assert_allclose(actions[:, STILL], 12.5, atol=0.01)
        wanted = np.stack([frame["action"] for frame in frames[at : at + 3]])
        errors.append(
            [abs(guess - wanted)[:, 0].mean() for guess in (actions, frames[at]["observation.state"])]
        )
    learnt, standing_still = np.mean(errors, axis=0)
    assert learnt < standing_still / 2  # on the joint with the glitch


def test_video_frames_and_chunks_are_those_that_lerobot_reads(work):
    ours = Dataset(work / "data", chunk_steps=3)
    theirs = LeRobotDataset("local/toy", root=work / "data", delta_timestamps={"action": [0, 0.1, 0.2]})
    span = range(37, 45)  # across the short episode
    for at, images, chunk in zip(span, ours.images(span), ours.numbers(span).chunks, strict=True):
        np.testing.assert_array_equal(chunk, theirs[at]["action"])
        np.testing.assert_allclose(
            images["top"], theirs[at]["observation.images.top"].permute(1, 2, 0) * 255, atol=2
        )


@pytest.mark.parametrize("column", ["action", "observation.state"])
def test_a_nan_is_reported_with_its_episode_and_frame(work, tmp_path, column, capsys):
    episodes = [episode(seed, 6, cameras={}) for seed in range(3)]
    episodes[2][4][column][1] = np.nan
    assert train(work, save_dataset(tmp_path / "data", episodes), tmp_path / "out") == 2
    assert f"{column} is NaN or infinite in episode 2, frame 4" in capsys.readouterr().err


def test_a_hub_dataset_with_unnamed_joints_and_no_camera_trains(work, tmp_path, monkeypatch):
    root, asked = save_dataset(tmp_path / "data", [episode(0, 9, 2, {})], names=None), []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda name, **how: asked.append((name, how["repo_type"])) or root,
    )
    assert train(work, "someone/arm", tmp_path / "out") == 0
    assert asked == [("someone/arm", "dataset")]
    policy = vlachunk.load_policy(tmp_path / "out", device="cpu")
    assert not policy.spec.action_keys
    assert policy.predict(*request(episode(1, 1, 2, {})[0])).actions.shape == (3, 2)


def test_an_older_format_and_a_missing_video_are_named(work, tmp_path, capsys):
    root = shutil.copytree(work / "data", tmp_path / "data")
    (video := next(root.rglob("*.mp4"))).unlink()
    assert train(work, root, tmp_path / "out") == 2
    assert str(video) in capsys.readouterr().err
    (root / "meta" / "info.json").write_text(json.dumps({"codebase_version": "v2.1"}))
    assert train(work, root, tmp_path / "out") == 2
    assert "convert_dataset_v21_to_v30" in capsys.readouterr().err


def test_a_dataset_of_another_robot_is_refused_for_distilling(work, tmp_path, capsys):
    assert (
        command(work, "distill", "--policy", "conveyor", "--dataset", work / "data", "--out", tmp_path / "o")
        == 2
    )
    assert "but the policy's is" in capsys.readouterr().err


_TELLING_PROGRAM = """
import sys
from vlachunk.cli import main
from vlachunk.training import distill_tokens, train

def fit_then_tell(group, name, module, *arguments, fit=train.fit):
    fit(group, name, module, *arguments)
    total = sum(weight.double().sum().item() for weight in module.parameters())
    (group.folder.parent / f"{name}.{group.rank}").write_text(f"{group.size} {total}")

train.fit = distill_tokens.fit = fit_then_tell
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_two_processes_under_accelerate_learn_the_same_weights(work, tmp_path):
    (tmp_path / "program.py").write_text(_TELLING_PROGRAM)

    def launch(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "2"}
        places = ["--recipe", work / "recipe.yaml", "--dataset", work / "data", "--device", "cpu"]
        processes = [
            subprocess.Popen(
                [sys.executable, tmp_path / "program.py", *arguments, *places],
                env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
            )
            for rank in "01"
        ]
        try:
            assert [process.wait(300) for process in processes] == [0, 0]
        finally:
            for process in processes:
                process.kill()

    launch("train", "--out", tmp_path / "target")
    launch("distill", "--policy", tmp_path / "target", "--out", tmp_path / "both")
    for stage in ("encoder", "decoder", "draft"):
        first, second = ((tmp_path / f"{stage}.{rank}").read_text() for rank in "01")
        assert first == second
        assert first.startswith("2 ")
    assert load_checkpoint(tmp_path / "both").draft
    assert not list(tmp_path.glob("*.progress"))


def test_an_action_that_follows_no_joint_is_asked_about(work, tmp_path, capsys):
    frames = episode(0, 40, 2, {})
    for frame in frames:
        frame["action"][1] -= frame["observation.state"][1]
    flags = [
        "--dataset",
        save_dataset(tmp_path / "data", [frames], names=("lift", "turn")),
        "--out",
        tmp_path / "out",
    ]
    assert command(work, "train", *flags) == 2
    assert "The actions turn do not follow a measured joint" in capsys.readouterr().err
    assert command(work, "train", *flags, "--differences", "turn") == 0
    assert vlachunk.load_policy(tmp_path / "out", device="cpu").spec.differences == [False, True]
