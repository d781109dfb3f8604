import json
import resource
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load, save

import vlachunk
from vlachunk import VlachunkError
from vlachunk.files import atomic_file, bundled
from vlachunk.policies.native.checkpoint import load_checkpoint, save_checkpoint


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(bundled("policies", "conveyor"), tmp_path / "policy")


def edit_weights(change, name="model.safetensors"):
    def spoil(folder):
        weights = load((folder / name).read_bytes())
        change(weights)
        (folder / name).write_bytes(save(weights))

    return spoil


def edit_config(change, name="config.json"):
    def spoil(folder):
        config = json.loads((folder / name).read_text())
        change(config)
        (folder / name).write_text(json.dumps(config))

    return spoil


def cut_short(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-40])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (edit_weights(lambda w: w.pop("decoder.lm_head.weight")), "lacks.*decoder.lm_head.weight"),
        (edit_weights(lambda w: w.pop("encoder.state_std")), "lacks.*state_std"),
        (edit_weights(lambda w: w.pop("action_low")), "lacks.*action_low"),
        (edit_weights(lambda w: w.update(action_low=torch.zeros(3))), "action_low has shape"),
        (edit_weights(lambda w: w["action_high"].fill_(torch.nan)), "action_high holds NaN"),
        (edit_weights(lambda w: w["context.slots"][0].add_(1)), "damaged"),
        (edit_weights(lambda w: w.pop("head.bias"), "draft/model.safetensors"), "draft.*lacks.*head.bias"),
        (cut_short("model.safetensors"), "model.safetensors is missing, cut short"),
        (cut_short("config.json"), "Cannot read.*config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
        (edit_config(lambda c: c.update(format_version=99)), "format_version 99"),
        (edit_config(lambda c: c.update(type="act")), "not valid for ACTConfig"),
        (edit_config(lambda c: c["settings"].pop("joints")), "joints: Field required"),
        (edit_config(lambda c: c["settings"].update(bins=127), "draft/config.json"), "made for 127 bins"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(folder, spoil, cause):
    spoil(folder)
    with pytest.raises(VlachunkError, match=cause):
        vlachunk.load_policy(folder)


def test_a_draft_for_another_target_is_refused(folder, tmp_path):
    checkpoint = load_checkpoint(folder)
    checkpoint.weights["context.slots"] += 0.01
    save_checkpoint(checkpoint, tmp_path / "other")
    with pytest.raises(VlachunkError, match="made for another target"):
        vlachunk.load_policy(tmp_path / "other")


def test_without_a_draft_exact_decoding_recycles(folder, tmp_path, exact, start):
    save_checkpoint(replace(load_checkpoint(folder), draft=None), tmp_path / "bare")
    chunk = vlachunk.load_policy(tmp_path / "bare").predict(*start)
    assert (chunk.tokens, chunk.drafts) == (exact.predict(*start).tokens, 0)
    assert chunk.passes < 20
    with pytest.raises(VlachunkError, match="no draft"):
        vlachunk.load_policy(tmp_path / "bare", "draft")


def test_a_hub_id_downloads_no_pickle(folder, monkeypatch, exact, start):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *a, **k: asked.append((a, k)) or str(folder)
    )
    assert vlachunk.load_policy("someone/sorter").predict(*start).tokens == exact.predict(*start).tokens
    ((names, how),) = asked
    assert names == ("someone/sorter",)
    needed = ["config.json", "model.safetensors", "draft/model.safetensors"]
    unsafe = ["pytorch_model.bin", "model.pt", "model.pth", "last.ckpt", "stats.pkl", "modeling.py"]
    assert list(filter_repo_objects(needed + unsafe, **how)) == needed


def test_loading_leaves_torchs_generator_alone():
    before = torch.get_rng_state()
    vlachunk.load_policy("conveyor")
    assert torch.equal(torch.get_rng_state(), before)


def test_lerobot_reads_the_processor_files(folder):
    from lerobot.processor import PolicyProcessorPipeline

    before = PolicyProcessorPipeline.from_pretrained(folder, config_filename="policy_preprocessor.json")
    assert before({"observation.state": torch.ones(6)})["observation.state"].shape == (1, 6)
    assert (
        len(PolicyProcessorPipeline.from_pretrained(folder, config_filename="policy_postprocessor.json")) == 1
    )


def test_saving_never_replaces_or_half_writes_a_checkpoint(folder, tmp_path, monkeypatch):
    checkpoint = load_checkpoint(folder)
    with pytest.raises(VlachunkError, match="already exists"):
        save_checkpoint(checkpoint, folder)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_bytes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(checkpoint, tmp_path / "new")
    assert list(tmp_path.iterdir()) == [folder]
    assert load_checkpoint(folder).sha256() == checkpoint.sha256()


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_file(path) as staging:
        staging.write_text("ne")
        raise KeyboardInterrupt
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(path, "old")]


def test_a_checkpoint_of_format_version_1_decodes_as_it_did(folder, start):
    def as_version_1(config):
        config["format_version"], settings = 1, config["settings"]
        for key in ("first_views", "state_names"):
            settings.pop(key, None)
        settings["architecture"].pop("difference_joints", None)

    edit_config(as_version_1)(folder)
    old = vlachunk.load_policy(folder, "draft", device="cpu")
    assert (
        old.predict(*start).tokens
        == vlachunk.load_policy("conveyor", "draft", device="cpu").predict(*start).tokens
    )
    assert not old.spec.first_views


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda settings: settings["architecture"].update(trunk_size=16384), "16384|memory"),
        (lambda settings: settings["cameras"].update(front=[16384, 16384, 3]), "limit"),
        (lambda settings: settings.update(rate_hz=1e12), "rate_hz.*10000"),
    ],
)
def test_huge_sizes_are_refused_before_memory_is_taken(tmp_path, change, cause):
    shutil.copytree(bundled("policies", "conveyor"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    change(config["settings"])
    (tmp_path / "config.json").write_text(json.dumps(config))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(VlachunkError, match=cause):
        vlachunk.load_policy(tmp_path)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * before
