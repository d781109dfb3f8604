"""Checkpoints from older releases of LeRobot, and from other machines. Each piece of advice is followed."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.envs.utils import preprocess_observation
from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors
from safetensors.torch import load_file, save_file

from vlachunk import VlachunkError, load_policy
from vlachunk.cli import main

STATE = "observation.state"
OBSERVATION = {"agent_pos": np.float32([0.2, -0.4])}
IMAGE = np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)


def save_diffusion(folder, camera):
    """Return the statistics, and LeRobot's own first chunk from seed 0."""
    features = {
        camera: PolicyFeature(FeatureType.VISUAL, (3, 48, 48)),
        STATE: PolicyFeature(FeatureType.STATE, (2,)),
    }
    config = make_policy_config(
        "diffusion",
        device="cpu",
        crop_shape=(40, 40),
        horizon=8,
        n_action_steps=8,
        down_dims=(16, 32),
        num_inference_steps=2,
        pretrained_backbone_weights=None,
        input_features=features,
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
    )
    policy = get_policy_class("diffusion")(config).eval()
    statistics = {
        key: {"min": torch.tensor([-1.0, -3]), "max": torch.tensor([2.0, 5])} for key in (STATE, "action")
    }
    statistics[camera] = {"mean": torch.full((3, 1, 1), 0.4), "std": torch.full((3, 1, 1), 0.2)}
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    for part in (policy, before, after):
        part.save_pretrained(folder)
    pixels = IMAGE if camera == "observation.image" else {camera.rpartition(".")[2]: IMAGE}
    batch = before(preprocess_observation(OBSERVATION | {"pixels": pixels}))
    torch.manual_seed(0)
    actions = [after(policy.select_action(dict(batch)))]
    while policy._queues["action"]:
        actions.append(after(policy.select_action(dict(batch))))
    return statistics, torch.cat(actions).numpy()


def first_chunk(folder, pixels):
    policy = load_policy(folder, "plain", device="cpu")
    policy.predict(OBSERVATION | {"pixels": pixels}, "Push.")
    torch.manual_seed(0)
    return policy.predict(OBSERVATION | {"pixels": pixels}, "Push.").actions


def test_pushts_one_image_is_taken_and_a_whole_horizon_is_cut_as_in_lerobot(tmp_path):
    _, expected = save_diffusion(tmp_path, "observation.image")
    assert len(expected) == 7
    np.testing.assert_allclose(first_chunk(tmp_path, IMAGE), expected, atol=1e-4)


def test_a_checkpoint_from_lerobot_0_3_gives_its_actions_after_the_advised_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    statistics, expected = save_diffusion(old := tmp_path / "old one", "observation.images.left_wrist")
    for path in old.glob("policy_p*"):
        path.unlink()
    weights = load_file(old / "model.safetensors")
    for key, values in statistics.items():
        module = "unnormalize_outputs" if key == "action" else "normalize_inputs"
        weights |= {
            f"{module}.buffer_{key.replace('.', '_')}.{name}": value for name, value in values.items()
        }
    save_file({name: value.clone() for name, value in weights.items()}, old / "model.safetensors")
    with pytest.raises(VlachunkError) as refusal:
        load_policy(old)
    assert main(shlex.split(re.search("`python -m vlachunk (.*)`", str(refusal.value))[1])) == 0
    np.testing.assert_allclose(first_chunk("old one_migrated", {"left_wrist": IMAGE}), expected, atol=1e-4)
    assert main(["migrate", "old one_migrated"]) == 2


def test_lerobot_0_5_1s_relative_step_runs_as_todays(tmp_path):
    chunks = []
    save_diffusion(tmp_path / "saved", "observation.image")
    for name in ("relative_actions_processor", "delta_actions_processor", None):
        folder = shutil.copytree(tmp_path / "saved", tmp_path / str(name))
        for side, step in (("pre", name), ("post", "absolute_actions_processor")) if name else ():
            stored = json.loads((path := folder / f"policy_{side}processor.json").read_text())
            stored["steps"].insert(1, {"registry_name": step, "config": {"enabled": True}})
            path.write_text(json.dumps(stored))
        chunks.append(first_chunk(folder, IMAGE))
    assert np.array_equal(chunks[0], chunks[1])
    np.testing.assert_allclose(chunks[1], chunks[2] + OBSERVATION["agent_pos"], atol=1e-4)


def test_a_backbone_on_the_training_machine_is_named_and_can_be_replaced(flows, tmp_path):
    folder = shutil.copytree(flows["smolvla"], tmp_path / "policy")
    backbone = json.loads((folder / "config.json").read_text())["vlm_model_name"]
    for path in folder.glob("*.json"):
        path.write_text(path.read_text().replace(backbone, "/training-box/models/SmolVLM2"))
    with pytest.raises(VlachunkError, match=r"--policy\.vlm_model_name="):
        load_policy(folder, device="cpu")
    policy = load_policy(folder, "plain", device="cpu", overrides={"vlm_model_name": backbone})
    assert policy.predict(policy.spec.dummy_observation(), "Lift it.").actions.size
