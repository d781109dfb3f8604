"""Checkpoints as LeRobot really saves them, and observations as it really gives them."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny_flow import CAMERAS, KINDS, TASK, apart, observe, randomise, save_flow, seeded
from tiny_lerobot import Reference, edit_json, edit_tensors, save_policy

from vlachunk import VlachunkError, load_policy
from vlachunk.cli import main
from vlachunk.hub import cached_datasets


@pytest.fixture
def copy(flows, tmp_path):
    return shutil.copytree(flows["smolvla"], tmp_path / "copy")


def chunk_of(source, seen=None, **settings):
    policy = load_policy(source, device="cpu", dtype="float32", **settings)
    return seeded(policy.predict, seen or observe(), TASK).actions


def lerobots_chunk(folder, seen=None):
    return seeded(Reference(folder, dtype=torch.float32).chunk, seen or observe(), TASK)


def test_the_statistics_say_how_many_joints_there_are(tmp_path):
    folder, seen = save_flow(tmp_path / "seven", "smolvla", joints=7, listed_joints=6), observe(joints=7)
    assert apart(chunk_of(folder, seen), lerobots_chunk(folder, seen)) < 1e-4


def test_a_camera_that_training_put_in_an_empty_slot_reaches_the_model(tmp_path):
    folder = save_flow(tmp_path / "renamed", "smolvla", slots={"front": CAMERAS["front"]}, empty_cameras=1)
    renames = {"observation.images.wrist": "observation.images.empty_camera_0"}
    edit_json(
        folder / "policy_preprocessor.json",
        lambda stored: stored["steps"][0]["config"].update(rename_map=renames),
    )
    assert apart(chunk_of(folder), lerobots_chunk(folder)) < 1e-4


@pytest.mark.parametrize("decoding", ["exact", "plain"])
def test_nothing_compiles_and_the_processors_forget_their_gpu(decoding, copy, monkeypatch):
    expected = lerobots_chunk(copy)
    edit_json(copy / "config.json", lambda stored: stored.update(compile_model=True, device="cuda"))
    for path in copy.glob("policy_p*processor.json"):
        path.write_text(path.read_text().replace('"cpu"', '"cuda"'))
    monkeypatch.setattr(torch, "compile", None)
    assert apart(chunk_of(copy, decoding=decoding), expected) < 1e-4


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prefix", ["_orig_mod.model.", "model._orig_mod."])
def test_names_that_torch_compile_changed_load(kind, prefix, flows, tmp_path):
    path = shutil.copytree(flows[kind], tmp_path / "copy") / "model.safetensors"
    save_file(
        {prefix + key.removeprefix("model."): tensor.clone() for key, tensor in load_file(path).items()}, path
    )
    assert apart(chunk_of(path.parent), lerobots_chunk(flows[kind])) < 1e-4


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_a_lora_fine_tune_loads_on_its_base(kind, flows, tmp_path, caplog):
    folder = shutil.copytree(
        flows[kind], tmp_path / "lora", ignore=shutil.ignore_patterns("model.safetensors")
    )
    reference = Reference(flows[kind], dtype=torch.float32)
    reference.policy.name_or_path = str(flows[kind])
    adapted = get_peft_model(reference.policy, LoraConfig(**reference.policy._get_default_peft_targets()))
    seeded(randomise, (weight for weight in adapted.parameters() if weight.requires_grad))
    adapted.save_pretrained(folder)
    expected = seeded(reference.chunk, observe(), TASK)
    assert apart(chunk_of(folder), expected) < 1e-4 < 0.05 < apart(chunk_of(flows[kind]), expected)
    assert "runs plain" not in caplog.text

    edit_tensors(folder / "adapter_model.safetensors", lambda stored: stored.popitem())
    with pytest.raises(VlachunkError, match=r"differ in .*lora_"):
        load_policy(folder)
    edit_json(
        folder / "adapter_config.json", lambda stored: stored.update(base_model_name_or_path="/gone/base")
    )
    with pytest.raises(VlachunkError, match=r"adapter, and the base .* '/gone/base'"):
        load_policy(folder)


@pytest.mark.parametrize("within", ["", "checkpoints", "checkpoints/last", "checkpoints/000020"])
def test_a_runs_folder_stands_for_its_last_checkpoint(within, flows, tmp_path):
    for step, kind in (("000010", "pi05"), ("000020", "pi0")):
        shutil.copytree(flows[kind], tmp_path / "checkpoints" / step / "pretrained_model")
    (tmp_path / "checkpoints/last").symlink_to("000020")
    assert "pi0 policy" in load_policy(tmp_path / within, "plain", device="cpu").description


def test_a_checkpoint_from_before_processors_names_the_migration(copy):
    for path in copy.glob("policy_p*"):
        path.unlink()
    with pytest.raises(VlachunkError, match=r"vlachunk migrate"):
        load_policy(copy)


@pytest.mark.parametrize(("source", "revision"), [("me/arm@v2", None), ("me/arm", "v2")])
def test_the_hub_is_asked_for_one_revision_without_its_training_steps(source, revision, flows, monkeypatch):
    files, asked = ["model.safetensors", "checkpoints/000010/pretrained_model/model.safetensors"], []

    def download(name, revision, **patterns):
        asked.append((name, revision, list(huggingface_hub.utils.filter_repo_objects(files, **patterns))))
        return flows["pi0"]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    load_policy(source, "plain", device="cpu", revision=revision)
    assert asked == [("me/arm", "v2", files[:1])]


@pytest.mark.parametrize("root", [None, "/another/machine"])
def test_the_training_dataset_is_found_in_lerobots_cache(root, copy, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    meta = tmp_path / "hub/datasets--me--cubes/snapshots/abc/meta"
    meta.mkdir(parents=True)
    (meta / "info.json").write_text(json.dumps({"fps": 15}))
    (copy / "train_config.json").write_text(json.dumps({"dataset": {"repo_id": "me/cubes", "root": root}}))
    assert cached_datasets("me/cubes") == [meta.parent]
    assert load_policy(copy, "plain", device="cpu").spec.rate_hz == 15


def test_a_datasets_frame_and_a_robots_reading_are_observations_too(flows):
    policy, seen = load_policy(flows["pi0"], device="cpu"), observe()
    images = {f"observation.images.{name}": image for name, image in seen["pixels"].items()}
    recorded = images | {"observation.state": seen["agent_pos"]}
    read = {key: torch.from_numpy(image).permute(2, 0, 1) / 255 for key, image in images.items()}
    read |= {"observation.state": torch.from_numpy(seen["agent_pos"]), "task": TASK, "index": torch.tensor(3)}
    reading = {f"joint{index}.pos": float(value) for index, value in enumerate(seen["agent_pos"])} | seen[
        "pixels"
    ]
    expected = seeded(policy.predict, seen, TASK).actions
    for layout in (recorded, read, reading):
        assert apart(seeded(policy.predict, layout, TASK).actions, expected) < 1e-5
    with pytest.raises(VlachunkError, match="from 0 to 1"):
        policy.predict(read | {"observation.images.front": read["observation.images.front"] * 255}, TASK)


def test_only_a_policy_that_reads_no_task_takes_an_empty_one(flows, tmp_path):
    act = load_policy(save_policy(tmp_path, "act", CAMERAS), device="cpu")
    assert np.array_equal(act.predict(observe(), "").actions, act.predict(observe(), TASK).actions)
    with pytest.raises(VlachunkError, match="instruction is empty"):
        load_policy(flows["pi0"], device="cpu").predict(observe(), "")


@pytest.mark.slow
def test_bench_times_any_lerobot_policy_by_stage(flows, tmp_path, capsys):
    def rows(folder, *flags):
        main(
            [
                "bench",
                f"--policy={folder}",
                "--device=cpu",
                "--dtype=float32",
                "--observations=2",
                f"--out={tmp_path}",
                *flags,
            ]
        )
        return json.loads((tmp_path / "bench.json").read_text())["lerobot_policy"]

    lerobot_method, *ours = rows(flows["smolvla"])
    assert [row["mode"] for row in ours] == ["exact, float32", "exact, to its first rows"]
    assert all(0 < row["largest_difference"] < 1e-4 * row["largest_action"] for row in ours)
    assert all(
        row["stage_ms"][stage] > 0
        for row in (lerobot_method, *ours)
        for stage in ("encode", "prefill", "steps")
    )
    act, tuned = rows(save_policy(tmp_path / "act", "act", CAMERAS))
    assert act["speed_up"] == 1 and tuned["mode"].startswith("exact, float32")
    assert 0 < tuned["largest_difference"] < 1e-4 * tuned["largest_action"]
    assert "largest difference" in capsys.readouterr().out
    (in_a_scene, *_) = rows(flows["smolvla"], "--env=vlachunk/UnwrappedConveyorSort-v0")
    assert in_a_scene["largest_action"] != lerobot_method["largest_action"]
    assert "random frames" not in capsys.readouterr().out
