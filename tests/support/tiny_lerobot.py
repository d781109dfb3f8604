"""LeRobot's real policy classes at a tiny size, saved and run by LeRobot itself."""

import json

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.policies import (
    get_policy_class,
    make_policy_config,
    make_pre_post_processors,
    prepare_observation_for_inference,
)
from safetensors.torch import load_file, save_file

_LOW, _HIGH = torch.tensor([-80.0, -35, -15, 50, -80, 0]), torch.tensor([80.0, 35, 45, 90, 80, 100])
_JOINTS = {"mean": (_LOW + _HIGH) / 2, "std": (_HIGH - _LOW) / 6, "min": _LOW, "max": _HIGH}
_PIXELS = {"mean": torch.full((3, 1, 1), 0.4), "std": torch.full((3, 1, 1), 0.2)}
_SETTINGS = {
    "act": {
        "chunk_size": 20,
        "n_action_steps": 20,
        "dim_model": 32,
        "dim_feedforward": 32,
        "n_encoder_layers": 1,
    }
    | {"use_vae": False, "pretrained_backbone_weights": None},
    "diffusion": {"down_dims": (16, 32), "num_inference_steps": 2, "pretrained_backbone_weights": None}
    | {"horizon": 16, "n_action_steps": 8},
}


def save_policy(folder, kind, cameras, joints=_JOINTS, **settings):
    size = joints["mean"].shape
    images = {
        f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, height, width))
        for name, (height, width, _) in cameras.items()
    }
    config = make_policy_config(
        kind,
        device="cpu",
        input_features=images | {"observation.state": PolicyFeature(FeatureType.STATE, size)},
        output_features={"action": PolicyFeature(FeatureType.ACTION, size)},
        **_SETTINGS[kind] | settings,
    )
    torch.manual_seed(0)
    policy = get_policy_class(kind)(config)
    for name, values in policy.state_dict().items():
        if name.endswith(("running_mean", "running_var")):  # or a batch norm that was left out would not show
            values.add_(0.2 * torch.rand_like(values))
    policy.save_pretrained(folder)
    statistics = {"observation.state": joints, "action": joints} | dict.fromkeys(images, _PIXELS)
    for pipeline in make_pre_post_processors(config, dataset_stats=statistics):
        pipeline.save_pretrained(folder)
    return folder


class Reference:
    """A folder as LeRobot's own commands load it."""

    def __init__(self, folder, **settings):
        config = PreTrainedConfig.from_pretrained(folder)
        vars(config).update(settings)
        self.policy = get_policy_class(config.type).from_pretrained(folder, config=config).eval()
        if config.dtype == torch.float32:
            self.policy.float()  # SmolVLA ignores that setting
        self.before, self.after = make_pre_post_processors(config, str(folder))

    def batch(self, observation, task):
        frame = {f"observation.images.{name}": image.copy() for name, image in observation["pixels"].items()}
        frame["observation.state"] = observation["agent_pos"].copy()
        if "environment_state" in observation:
            frame["observation.environment_state"] = observation["environment_state"].copy()
        batch = self.before(prepare_observation_for_inference(frame, torch.device("cpu"), task))
        device = self.policy.config.device
        return {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}

    def chunk(self, observation, task, **sampling):
        return self.after(self.policy.predict_action_chunk(self.batch(observation, task), **sampling))[0]

    def actions(self, observation, task, count):
        """What its sync engine would send."""
        with torch.inference_mode():
            steps = [
                self.after(self.policy.select_action(self.batch(observation, task))) for _ in range(count)
            ]
        return torch.cat(steps).numpy()


def lerobots_chunk(reference, observation, task="pick it up"):
    """What `select_action` plays from this observation, after those in its history."""
    policy = reference.policy
    policy.reset()
    for earlier in observation.get("history", ()) if policy.config.n_obs_steps > 1 else ():
        policy._queues["action"].append(torch.zeros(1, policy.config.action_feature.shape[0]))
        reference.actions(earlier, task, 1)
    first = reference.actions(observation, task, 1)
    rest = [reference.actions(observation, task, 1) for _ in range(policy.count_queued_actions())]
    return np.concatenate([first, *rest])


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def edit_json(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))
