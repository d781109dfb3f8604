"""LeRobot's real policy classes at a tiny size, saved and run by LeRobot itself."""

import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.policies import (
    get_policy_class,
    make_policy_config,
    make_pre_post_processors,
    prepare_observation_for_inference,
)
from transformers import AutoConfig, AutoProcessor

from vlachunk.sim.world import CAMERAS

VLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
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
    "smolvla": {"chunk_size": 20, "n_action_steps": 20, "num_steps": 3, "num_vlm_layers": 2}
    | {"resize_imgs_with_padding": (64, 64)},
}


def save_policy(folder, kind, cameras=CAMERAS):
    settings = _SETTINGS[kind] | ({"vlm_model_name": _tiny_vlm(folder / "vlm")} if kind == "smolvla" else {})
    images = {
        f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, height, width))
        for name, (height, width, _) in cameras.items()
    }
    config = make_policy_config(
        kind,
        device="cpu",
        input_features=images | {"observation.state": PolicyFeature(FeatureType.STATE, (6,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (6,))},
        **settings,
    )
    torch.manual_seed(0)
    get_policy_class(kind)(config).save_pretrained(folder)
    statistics = {"observation.state": _JOINTS, "action": _JOINTS} | dict.fromkeys(images, _PIXELS)
    for pipeline in make_pre_post_processors(config, dataset_stats=statistics):
        pipeline.save_pretrained(folder)
    return folder


class Reference:
    """A folder as LeRobot's own commands load it."""

    def __init__(self, folder, **settings):
        config = PreTrainedConfig.from_pretrained(folder)
        vars(config).update(settings)
        self.policy = get_policy_class(config.type).from_pretrained(folder, config=config)
        self.before, self.after = make_pre_post_processors(config, str(folder))

    def batch(self, observation, task):
        frame = {f"observation.images.{name}": image.copy() for name, image in observation["pixels"].items()}
        frame["observation.state"] = observation["agent_pos"].copy()
        return self.before(prepare_observation_for_inference(frame, torch.device("cpu"), task))

    def actions(self, observation, task, count):
        """What its sync engine would send."""
        with torch.inference_mode():
            steps = [
                self.after(self.policy.select_action(self.batch(observation, task))) for _ in range(count)
            ]
        return torch.cat(steps).numpy()


def _tiny_vlm(folder):
    """SmolVLM2's own config and tokenizer, with narrow layers."""
    config = AutoConfig.from_pretrained(VLM)
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config.text_config.update(narrow | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16})
    config.vision_config.update(narrow | {"num_hidden_layers": 1, "image_size": 64})
    config.save_pretrained(folder)
    AutoProcessor.from_pretrained(VLM).save_pretrained(folder)
    return str(folder)
