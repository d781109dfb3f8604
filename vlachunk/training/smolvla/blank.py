"""LeRobot's SmolVLA at a recipe's size, untrained. Nothing is downloaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies import get_policy_class, make_policy_config
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast, SmolVLMConfig, SmolVLMProcessor
from transformers.models.smolvlm import SmolVLMImageProcessor, SmolVLMVideoProcessor

from vlachunk.errors import InputError, require_choice
from vlachunk.training.dataset import Dataset
from vlachunk.training.recipe import SmolVlaSize, Tower
from vlachunk.types import ACTION, IMAGE_PREFIX, STATE

_MOST_WORDS = 1024
_PADDING = "<pad>"
_MARKERS = {name: f"<{name}>" for name in ("fake_image_token", "global_image_token", "image_token")}
_SHORTEST_PERIOD = 0.1  # of the time's sinusoids. A small expert learns sooner without the fastest


def write_vlm(folder: Path, size: SmolVlaSize, dataset: Dataset) -> None:
    """The config and processor that LeRobot reads from its `vlm_model_name`."""
    require_choice("camera", size.camera, dataset.cameras)
    height, width, _ = dataset.cameras[size.camera]
    if height != width or width % (size.patch_size * size.scale_factor):
        raise InputError(
            f"The camera {size.camera} is {width}x{height}. It must be square, and a multiple of patch_size "
            f"times scale_factor, which is {size.patch_size * size.scale_factor}."
        )
    tokenizer, heads = _tokenizer(dataset.tasks), size.text.heads
    words = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    attention = {"num_key_value_heads": heads, "head_dim": size.text.hidden_size // heads}
    SmolVLMConfig(
        vision_config=_tower(size.vision) | {"image_size": width, "patch_size": size.patch_size},
        text_config=_tower(size.text) | attention | words | {"model_type": "llama"},
        scale_factor=size.scale_factor,
        pad_token_id=tokenizer.pad_token_id,
        image_token_id=tokenizer.convert_tokens_to_ids(_MARKERS["image_token"]),
    ).save_pretrained(folder)
    SmolVLMProcessor(SmolVLMImageProcessor(), tokenizer, SmolVLMVideoProcessor()).save_pretrained(folder)


def blank_policy(vlm: Path, size: SmolVlaSize, dataset: Dataset) -> Any:
    (side, *_), states, joints = dataset.cameras[size.camera], len(dataset.state_names), len(dataset.joints)
    config = make_policy_config(
        "smolvla",
        device="cpu",
        input_features={
            IMAGE_PREFIX + size.camera: PolicyFeature(FeatureType.VISUAL, (3, side, side)),
            STATE: PolicyFeature(FeatureType.STATE, (states,)),
        },
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, (joints,))},
        chunk_size=size.chunk_steps,
        n_action_steps=size.chunk_steps,
        max_state_dim=states,
        max_action_dim=joints,
        resize_imgs_with_padding=(side, side),
        vlm_model_name=str(vlm),
        num_vlm_layers=size.text.layers,
        min_period=_SHORTEST_PERIOD,
        freeze_vision_encoder=False,
        train_expert_only=False,
    )
    policy = get_policy_class("smolvla")(config)
    for name, weight in policy.named_parameters():
        if weight.ndim > 1:  # transformers' own scale suits a far wider model
            torch.nn.init.normal_(
                weight, std=(0.5 if "position" in name else 0.7 * weight[0].numel() ** -0.5)
            )
            if "modality_projection" in name:  # SmolVLA multiplies its output by the root of the width
                weight.data *= size.text.hidden_size**-0.5
    return policy


def _tower(tower: Tower) -> dict[str, Any]:
    return {
        "num_hidden_layers": tower.layers,
        "hidden_size": tower.hidden_size,
        "intermediate_size": tower.intermediate_size,
        "num_attention_heads": tower.heads,
    }


def _tokenizer(instructions: Sequence[str]) -> Any:
    """Each of their words is a token, and any other text is spelt in bytes."""
    pairs = ByteLevelBPETokenizer()
    pairs.train_from_iterator(
        instructions, _MOST_WORDS, min_frequency=1, show_progress=False, special_tokens=[_PADDING]
    )
    return PreTrainedTokenizerFast(tokenizer_object=pairs, pad_token=_PADDING, extra_special_tokens=_MARKERS)
