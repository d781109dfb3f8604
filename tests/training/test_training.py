"""The three training commands, end to end at a tiny size, with nothing downloaded."""

import numpy as np
import pytest
import torch
import yaml
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from processes import die
from tiny_recipe import command, save_recipe

import vlachunk
from vlachunk.policies.native.checkpoint import load_checkpoint
from vlachunk.policies.native.model import PROMPT, Checkpoint, Encoded, VlaModel
from vlachunk.sim.conveyor.task import COLORS
from vlachunk.training import collect
from vlachunk.training import fit as fitting
from vlachunk.training.dataset import future_actions
from vlachunk.training.fit import Muon
from vlachunk.training.recipe import load_recipe
from vlachunk.training.stages import DecoderStage


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder with a tiny sentence encoder, a recipe, a dataset of two shards and a policy."""
    work = tmp_path_factory.mktemp("training")
    save_recipe(work)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collect, "_SHARD_EPISODES", 2)
        assert command(work, "collect", "--workers", 2, "--out", work / "data") == 0
    assert train(work, work / "policy") == 0
    return work


def train(work, out, *arguments):
    return command(work, "train", "--dataset", work / "data", "--device", "cpu", "--out", out, *arguments)


@pytest.mark.slow
def test_lerobot_reads_the_dataset(work):
    dataset = LeRobotDataset("local/data", root=work / "data")
    frame = dataset[len(dataset) - 1]
    assert (dataset.num_episodes, dataset.fps, frame["episode_index"]) == (3, 30, 2)
    assert frame["observation.images.front"].shape == (3, 48, 64)
    assert any(color in frame["task"] for color in COLORS)
    assert not list(work.glob("*.progress"))


@pytest.mark.slow
def test_another_seed_collects_other_episodes(work, tmp_path):
    assert (
        command(work, "collect", "--episodes", 1, "--seed", 1, "--workers", 1, "--out", tmp_path / "data")
        == 0
    )
    other, first = (LeRobotDataset("local/data", root=root / "data")[0] for root in (tmp_path, work))
    assert not torch.equal(other["label.cube_offset"], first["label.cube_offset"])


@pytest.mark.slow
def test_a_dataset_is_never_overwritten(work, capsys):
    before = sorted((work / "data").rglob("*"))
    assert command(work, "collect", "--out", work / "data") == 2
    assert "already exists" in capsys.readouterr().err
    assert sorted((work / "data").rglob("*")) == before


@pytest.mark.slow
def test_an_interrupted_collection_keeps_its_finished_shards(work, tmp_path, monkeypatch):
    record, recorded = collect._record_shard, []

    def interrupted_once(job):
        recorded.append(job[2].start)
        if recorded == [0, 1]:
            raise KeyboardInterrupt
        return record(job)

    monkeypatch.setattr(collect, "_SHARD_EPISODES", 1)
    monkeypatch.setattr(collect, "_record_shard", interrupted_once)
    arguments = ("collect", "--workers", 1, "--out", tmp_path / "data")
    assert (command(work, *arguments), (tmp_path / "data").exists()) == (130, False)
    assert (command(work, *arguments), recorded) == (0, [0, 1, 1, 2])
    resumed, whole = (
        LeRobotDataset("local/data", root=root / "data").hf_dataset for root in (tmp_path, work)
    )
    assert resumed.data["action"].to_pylist() == whole.data["action"].to_pylist()


@pytest.mark.parametrize("killed_after", [3, 9], ids=["encoder", "decoder"])
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(work, tmp_path, monkeypatch, killed_after, capsys):
    save, saves = fitting.save_progress, []

    def save_then_die(*arguments):
        save(*arguments)
        saves.append(arguments[0])
        if len(saves) == killed_after:
            raise KeyboardInterrupt

    monkeypatch.setattr(fitting, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(fitting, "save_progress", save_then_die)
    assert train(work, tmp_path / "out") == 130
    (tmp_path / "other.yaml").write_text((work / "recipe.yaml").read_text().replace("0.01", "0.02"))
    assert train(work, tmp_path / "out", "--recipe", tmp_path / "other.yaml") == 2
    assert "other settings" in capsys.readouterr().err
    assert (train(work, tmp_path / "out"), len(saves)) == (0, 12)
    assert load_checkpoint(tmp_path / "out").sha256() == load_checkpoint(work / "policy").sha256()


@pytest.mark.slow
def test_distilling_adds_a_draft_and_leaves_the_target_alone(work, start):
    assert command(work, "distill", "--policy", work / "policy", "--out", work / "both") == 0
    plain = vlachunk.load_policy(work / "policy", "plain", device="cpu", dtype="float64").predict(*start)
    exact = vlachunk.load_policy(work / "both", device="cpu", dtype="float64").predict(*start)
    assert (exact.tokens, exact.drafts, exact.actions.shape) == (plain.tokens, 1, (3, 6))


@pytest.mark.slow
def test_the_exported_decoder_computes_what_was_trained(work, monkeypatch):
    monkeypatch.setattr("vlachunk.training.stages.has_fast_bfloat16", lambda device: False)
    stored, cpu = load_checkpoint(work / "policy"), torch.device("cpu")
    torch.manual_seed(0)
    features, tokens = torch.randn(1, 8), torch.randint(255, (1, 18))
    stage = DecoderStage(stored.config, load_recipe("conveyor").train, None, cpu)
    model = VlaModel(Checkpoint(stored.config, stored.weights | stage.export()), cpu, torch.float32)
    logits = model.target(Encoded(features, torch.zeros(0, 8))).score(
        [0], [[*PROMPT, *tokens[0, :-1].tolist()]], [18]
    )[0][0]
    torch.testing.assert_close(logits, stage.logits(features, tokens)[0], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_folder_that_is_no_dataset_is_named(work, tmp_path, capsys):
    assert train(work, tmp_path / "out", "--dataset", tmp_path) == 2
    assert "is not a LeRobotDataset" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_without_plans_a_chunk_is_the_next_actions_of_its_own_episode():
    chunks = future_actions(np.arange(5)[:, None], np.array([0, 0, 0, 1, 1]), 3)
    assert chunks[..., 0].tolist() == [[0, 1, 2], [1, 2, 2], [2, 2, 2], [3, 4, 4], [4, 4, 4]]


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_steps_the_way_torchs_does(shape):
    torch.manual_seed(0)
    ours, torchs = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    optimizers = Muon([ours], 0.01, 0.1), torch.optim.Muon([torchs], 0.01, adjust_lr_fn="match_rms_adamw")
    uneven = torch.logspace(0, -1, 16).diag()
    for _ in range(5):
        gradient = uneven @ torch.randn(16, 48)
        ours.grad = torchs.grad = gradient if shape == (16, 48) else gradient.T
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - torchs).norm() < 0.3 * torchs.norm()


@pytest.mark.slow
def test_the_same_commands_make_a_policy_for_meta_world(work, tmp_path, opengl):
    recipe = yaml.safe_load((work / "recipe.yaml").read_text())
    recipe["collect"] |= {
        "env": ["metaworld/reach-v3", "metaworld/push-v3"],
        "episodes": 2,
        "frame_every": 10,
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert command(tmp_path, "collect", "--workers", 1, "--out", tmp_path / "data") == 0
    recipe["policy"]["absolute_joints"] = ["gripper"]  # which makes the unmeasured joints offsets
    (tmp_path / "offsets.yaml").write_text(yaml.safe_dump(recipe))
    assert train(tmp_path, tmp_path / "target", "--recipe", tmp_path / "offsets.yaml") == 2
    assert train(tmp_path, tmp_path / "target") == 0
    data = ("--dataset", tmp_path / "data")
    assert (
        command(tmp_path, "distill", "--policy", tmp_path / "target", *data, "--out", tmp_path / "both") == 0
    )
    config = load_checkpoint(tmp_path / "both").config
    assert (config.rate_hz, len(config.instructions), config.state[0]) == (80, 2, "hand_x")
    assert config.architecture.difference_joints == ("delta_x", "delta_y", "delta_z")
    assert LeRobotDataset("local/data", root=tmp_path / "data").fps == 8


@pytest.mark.slow
def test_a_worker_that_dies_ends_a_collection_with_an_error(work, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(collect, "_SHARD_EPISODES", 1)
    monkeypatch.setattr(collect, "_record_shard", die)
    assert command(work, "collect", "--workers", 2, "--out", tmp_path / "data") == 2
    assert "A worker process died. Repeat" in capsys.readouterr().err
