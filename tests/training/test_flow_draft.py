"""`distill` for flow policies, and `train` for a small SmolVLA."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toy_dataset
import yaml
from lerobot.policies import get_policy_class
from tiny_flow import CAMERAS, KINDS

from vlachunk import load_policy
from vlachunk.cli import main
from vlachunk.files import bundled
from vlachunk.spec import PolicySpec, joint_name
from vlachunk.training import distill_flow as calibration
from vlachunk.training import fit as fitting
from vlachunk.training import segments
from vlachunk.training import smolvla as stages
from vlachunk.training.distill_flow import LEVELS
from vlachunk.training.draft_verdict import DraftVerdict
from vlachunk.training.segments import DistillDataset


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    episodes = [toy_dataset.episode(seed, 20, 6, CAMERAS) for seed in range(4)]
    return toy_dataset.save_dataset(tmp_path_factory.mktemp("toy") / "data", episodes, toy_dataset.JOINTS[1:])


def distill(policy, out, *flags):
    return main(["distill", "--policy", str(policy), "--out", str(out), "--device", "cpu", *map(str, flags)])


def stored(folder):
    return json.loads((folder / "draft" / "config.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_distilled_folder_loads_here_and_in_lerobot(kind, flows, data, tmp_path, capsys):
    assert distill(flows[kind], tmp_path / "out", "--dataset", data, "--steps", 3) == 0
    said = capsys.readouterr().out
    assert all(
        phrase in said for phrase in ("of drafts pass", "flipped are refused", "fewer drafts may pass")
    )
    assert "own units" in said and "95% interval" in said and "unchecked for up to" in said
    request = toy_dataset.request(toy_dataset.episode(9, 1, 6, CAMERAS)[0])
    policy = load_policy(tmp_path / "out", "relaxed", device="cpu")
    assert policy.predict(*request).verdict
    get_policy_class(kind).from_pretrained(tmp_path / "out", strict=True)


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_draft(flows, data, tmp_path, monkeypatch):
    flags = "--dataset", data, "--steps", 6
    assert distill(flows["smolvla"], tmp_path / "whole", *flags) == 0
    loss, calls = DistillDataset.loss, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return loss(*arguments)

    monkeypatch.setattr(fitting, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(DistillDataset, "loss", interrupted)
    assert distill(flows["smolvla"], tmp_path / "resumed", *flags) != 0
    assert distill(flows["smolvla"], tmp_path / "resumed", *flags) == 0
    whole, resumed = stored(tmp_path / "whole"), stored(tmp_path / "resumed")
    assert (len(calls), resumed["weights_sha256"]) == (7, whole["weights_sha256"])
    assert resumed["settings"] == whole["settings"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "whole"]


@pytest.mark.slow
def test_one_episode_is_refused(flows, data, tmp_path, capsys):
    assert distill(flows["smolvla"], tmp_path / "out", "--dataset", data, "--episodes", 0) == 2
    assert "two episodes or more" in capsys.readouterr().err


@pytest.mark.parametrize("limit", [8, 50, 333, 10**6])
@pytest.mark.parametrize("lengths", [[900, 900], [3, 700, 41, 5] * 9])
def test_frames_bounds_the_work_and_no_episode_is_on_both_sides(lengths, limit):
    starts = np.cumsum([0, *lengths]).tolist()
    dataset = SimpleNamespace(ticks_a_frame=1, episode_starts=starts[:-1], count=starts[-1])
    chosen = segments.dataset_segments(SimpleNamespace(spec=PolicySpec()), dataset, limit)
    assert min(limit, starts[-1] / 4) / 2 <= sum(segment.max_frames for segment in chosen) <= limit
    learnt, held_out = ({segment.episode for segment in side} for side in segments.split(chosen))
    assert learnt and held_out and not learnt & held_out


def trials_with(spoilers):
    """The expert moves every chunk a little. Only at 0.3, with no noise, does it pull a wrong one back."""
    rng, count = torch.Generator().manual_seed(0), 400
    chunks = torch.randn(count, 1, 8, 2, generator=rng) + spoilers[..., None, None]
    moves = 0.1 * torch.randn(count, 5, 2, len(LEVELS), 8, 2, generator=rng)
    moves[:, :, 1, LEVELS.index(0.3)] += chunks[:, :1] - chunks
    return {"chunks": chunks, "residuals": moves, "segment": torch.arange(count)}


def test_calibration_takes_the_audit_that_tells_spoiled_chunks_apart():
    trials = trials_with(torch.tensor([0, 0.01, 2, -2, 2]))
    chosen, report = calibration.calibrate(trials, torch.ones(2), (), 2)
    assert 0.3 in chosen.levels and chosen.noise == 0
    assert (report["frames"], report["other_scene_refused"], report["flipped_refused"]) == (200, 1, 1)
    assert report["own_passed"] > 0.9 and chosen.threshold < 0.2  # no wider than its own chunks need

    trials["residuals"][:, :, 1] = trials["residuals"][:, :, 0]  # now none does, and safety wins over speed
    _, report = calibration.calibrate(trials, torch.ones(2), (), 2)
    assert report["flipped_refused"] > 0.9 and report["drafts_passed"] < 0.15


def test_a_chunk_that_only_starts_in_the_right_place_is_refused():
    """Where actions are positions, the other spoiled chunks lie so far off that any audit refuses them."""
    trials = trials_with(torch.tensor([0, 0.01, 9, -9, 0.2]))
    _, report = calibration.calibrate(trials, torch.ones(2), (), 1)
    assert report["other_motion_refused"] > 0.9 and report["drafts_passed"] > 0.5


def test_a_policy_that_agrees_with_itself_exactly_still_passes_a_close_draft():
    """As ACT does, whose audit compares a draft with its one answer."""
    trials = trials_with(torch.tensor([0, 0.05, 2, -2, 2]))
    trials["residuals"][:, 0] = 0
    chosen, report = calibration.calibrate(trials, torch.ones(2), (), 1)
    assert report["drafts_passed"] > 0.9 and 0 < chosen.threshold < 0.3
    assert report["other_scene_refused"] == report["flipped_refused"] == report["other_motion_refused"] == 1


def test_flips_that_change_nothing_do_not_close_the_audit():
    spoilers = torch.tensor([0, 0.01, 2, -2, 2]).repeat(400, 1)
    spoilers[:200, 3] = 0
    _, report = calibration.calibrate(trials_with(spoilers), torch.ones(2), (), 2)
    assert report["drafts_passed"] > 0.4
    assert report["flipped_refused"] < report["flipped_clearly_wrong_refused"] == 1


@pytest.mark.slow
def test_a_smolvla_is_collected_for_trained_and_distilled_on_its_own_episodes(tmp_path, monkeypatch):
    recipe = yaml.safe_load(bundled("configs", "smolvla-mini.yaml").read_text())
    tower = {"layers": 2, "hidden_size": 16, "intermediate_size": 16, "heads": 2}
    recipe["collect"] = {"env": "toy_scene:Taught-v0", "episodes": 2}
    recipe["policy"] |= {
        "camera": "image",
        "chunk_steps": 8,
        "scale_factor": 2,
        "vision": tower,
        "text": tower,
    }
    recipe["distill"] |= {"episodes": 4, "hidden_size": 8}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    monkeypatch.chdir(tmp_path)
    absorb, seen = stages.VisionStage.absorb_mean_view, []

    def watched(stage):
        views = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
        seen.append(stage._embed_views(views))
        absorb(stage)
        seen.append(stage._embed_image(stages.signed(views)))

    monkeypatch.setattr(stages.VisionStage, "absorb_mean_view", watched)
    by_draft, driven = segments.EpisodePlayer._by_draft, {}

    def noting(player, draft, episode, *asked):
        driven[episode] = draft["head.bias"]
        return by_draft(player, draft, episode, *asked)

    monkeypatch.setattr(segments.EpisodePlayer, "_by_draft", noting)
    for command in (
        "collect --workers 1 --out data",
        "train --dataset data --steps 3 --out target",
        "distill --policy target --dataset data --env toy_scene:Taught-v0 --steps 3 --out drafted",
    ):
        assert main([*command.split(), "--recipe", "recipe.yaml"]) == 0
    torch.testing.assert_close(*seen, atol=1e-5, rtol=1e-4)
    monkeypatch.chdir(tmp_path / "data")  # the backbone's folder is found from anywhere
    policy = load_policy(tmp_path / "drafted", "draft")
    assert (policy.spec.rate_hz, tuple(map(joint_name, policy.spec.action_keys))) == (10, ("delta_x", "grip"))
    assert stored(tmp_path / "drafted")["held_out"]["unseen_by_policy"]
    assert list(driven) == [1, 2]  # after the policy's episode, each by the draft so far
    assert not np.array_equal(*driven.values())


@pytest.mark.slow
def test_lerobot_alone_runs_the_bundled_smolvla_as_we_do(tmp_path):
    script = f"""
import sys, numpy, torch
from lerobot.policies import make_pre_post_processors
from lerobot.policies.smolvla import SmolVLAPolicy

policy = SmolVLAPolicy.from_pretrained("policies/smolvla-mini", strict=True)
before, after = make_pre_post_processors(policy.config, "policies/smolvla-mini")
frame = {{"observation.images.corner2": torch.full((3, 96, 96), 0.4), "observation.state": torch.ones(4) / 2}}
batch = before(frame | {{"task": "Open a drawer"}})
torch.manual_seed(0)
numpy.save({str(tmp_path / "chunk.npy")!r}, after(policy.predict_action_chunk(batch))[0].numpy())
assert "vlachunk" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=bundled("policies").parent, check=True)
    policy = load_policy("smolvla-mini", device="cpu")
    torch.manual_seed(0)
    observation = {"pixels": {"corner2": np.full((96, 96, 3), 102, np.uint8)}, "agent_pos": np.full(4, 0.5)}
    chunk = policy.predict(observation, "Open a drawer")
    np.testing.assert_allclose(chunk.actions, np.load(tmp_path / "chunk.npy"), atol=1e-3)


def test_the_bundled_smolvla_and_its_draft_are_under_15_mb():
    files = [path for path in bundled("policies", "smolvla-mini").rglob("*") if path.is_file()]
    assert 1e6 < sum(path.stat().st_size for path in files) < 15e6


@pytest.mark.parametrize(
    ("passes", "segments", "inference_s", "said"),
    [
        (True, 20, 3.0, "Worth using"),
        (True, 2, 3.0, "too few to tell"),
        (True, 20, 0.1, "Not needed"),
        (False, 20, 3.0, "Not worth using"),
    ],
)
def test_the_verdict_on_a_draft_follows_its_interval_and_this_machine(passes, segments, inference_s, said):
    errors = np.broadcast_to([0.5, 3.0], (100, 50, 2))
    spec = PolicySpec(action_keys=("elbow.pos", "gripper.pos"), rate_hz=30)
    verdict = DraftVerdict(spec, errors, np.full(100, passes), segments, inference_s, audit_cost=0.1)
    assert verdict.drive_share == (0.99 if passes else 0)  # an episode's first chunk is the policy's
    assert verdict.unchecked_s == pytest.approx(6.6 if inference_s > 1 else 5 * 4 / 30 + 0.11)
    assert said in verdict.describe() and "gripper: 3, 3" in verdict.describe()
