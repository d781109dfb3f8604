"""A pretrained SmolVLM, split into the frozen parts and the text tower that is fine-tuned."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

from vlachunk.errors import CheckpointError, InputError
from vlachunk.models.pretrained import read_model_config, reading, require_every_tensor, tuned_shape
from vlachunk.policies.native.backbone import Backbone
from vlachunk.policies.native.config import Architecture, BackboneConfig, TextTower, VisionTower
from vlachunk.policies.native.weights import prefixed
from vlachunk.policies.weights import Weights
from vlachunk.text.loading import find_text_model_folder

_TYPES = ("idefics3", "smolvlm")


@dataclass(frozen=True)
class Pretrained:
    config: BackboneConfig
    tokenizer_json: str
    frozen_weights: Weights  # in their published precision
    frozen: Backbone
    text_tower: nn.Module


def load_pretrained(size: Architecture, device: torch.device) -> Pretrained:
    folder = find_text_model_folder(str(size.backbone), role="backbone")
    whole = read_model_config(folder)
    if whole.model_type not in _TYPES:
        raise CheckpointError(f"The backbone {size.backbone} is a {whole.model_type}, and not a SmolVLM.")
    text = whole.text_config
    if text.model_type != "llama" or not tuned_shape(text) or text.rope_parameters["rope_type"] != "default":
        raise CheckpointError(
            f"The text tower of {size.backbone} is no plain Llama, so it cannot be verified exactly."
        )
    with reading("tokenizer", folder):
        tokenizer_json = AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str()
    config = BackboneConfig(
        vision=VisionTower(**_settings(whole.vision_config, VisionTower)),
        text=TextTower(**_settings(text, TextTower) | {"rope_theta": text.rope_parameters["rope_theta"]}),
        scale_factor=whole.scale_factor,
        words=text.vocab_size,
        tokenizer_sha256=hashlib.sha256(tokenizer_json.encode()).hexdigest(),
    )
    side, step, most = size.image_size or 0, config.token_pixels, config.vision.image_size
    if side % step or side > most:
        raise InputError(f"For {size.backbone}, image_size is a multiple of {step} up to {most}, not {side}.")
    with reading("weights", folder):
        model, found = AutoModel.from_pretrained(
            folder, dtype="auto", use_safetensors=True, output_loading_info=True, ignore_mismatched_sizes=True
        )
    require_every_tensor(found, folder)
    weights = {
        **prefixed("vision_model", model.vision_model.state_dict()),
        **prefixed("connector", model.connector.state_dict()),
        "words.weight": model.text_model.embed_tokens.weight.detach(),
    }
    del model.text_model.embed_tokens
    frozen = Backbone(config, tokenizer_json).loaded(weights, device, torch.float32)
    return Pretrained(config, tokenizer_json, weights, frozen, model.text_model.float())


def _settings(config: Any, tower: type[VisionTower | TextTower]) -> dict[str, Any]:
    return {name: getattr(config, name, None) for name in tower.model_fields}
