"""Checkpoints: LeRobot policy folders that are read and written without LeRobot.

docs/formats.md describes the files.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from vlachunk.errors import CheckpointError
from vlachunk.files import atomic_folder, write_json
from vlachunk.policy.config import (
    CONFIG_FILE,
    FORMAT_VERSION,
    DraftConfig,
    PolicyConfig,
    read_config,
)
from vlachunk.policy.network import Context, DraftNetwork, ObservationEncoder, blank, decoder_shape
from vlachunk.settings import Settings

_WEIGHTS, _DRAFT = "model.safetensors", "draft"

type Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Draft:
    config: DraftConfig
    weights: Weights


@dataclass(frozen=True)
class Checkpoint:
    config: PolicyConfig
    weights: Weights
    draft: Draft | None = None

    def part(self, name: str) -> Weights:
        prefix = f"{name}."
        return {
            key.removeprefix(prefix): value for key, value in self.weights.items() if key.startswith(prefix)
        }

    def sha256(self) -> str:
        return _digest(self.weights)


def prefixed(name: str, weights: Mapping[str, Tensor]) -> Weights:
    return {f"{name}.{key}": value for key, value in weights.items()}


def save_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    config = checkpoint.config
    with atomic_folder(folder) as staging:
        _write(staging, "vlachunk", config, checkpoint.weights, _lerobot_features(config))
        # The network scales its own inputs and outputs, so LeRobot's processors only batch and move them.
        to_cpu = ("device_processor", {"device": "cpu", "float_dtype": None})
        before = [("rename_observations_processor", {"rename_map": {}}), ("to_batch_processor", {}), to_cpu]
        for name, steps in (("policy_preprocessor", before), ("policy_postprocessor", [to_cpu])):
            entries = [{"registry_name": step, "config": settings} for step, settings in steps]
            write_json(staging / f"{name}.json", {"name": name, "steps": entries})
        if draft := checkpoint.draft:
            _write(staging / _DRAFT, "vlachunk_draft", draft.config, draft.weights, {})


def load_checkpoint(folder: Path) -> Checkpoint:
    config, sha256 = read_config(folder, "vlachunk", PolicyConfig)
    weights = _read_weights(folder, _expected_shapes(config), sha256)
    if not (folder / _DRAFT).exists():
        return Checkpoint(config, weights)

    draft, draft_sha256 = read_config(folder / _DRAFT, "vlachunk_draft", DraftConfig)
    remedy = "Run `vlachunk distill` on this policy without its draft folder."
    if draft.bins != config.architecture.bins:
        raise CheckpointError(
            f"The draft in {folder} was made for {draft.bins} bins, but its target has "
            f"{config.architecture.bins}. {remedy}"
        )
    if draft.target_sha256 != sha256:
        raise CheckpointError(f"The draft in {folder} was made for another target. {remedy}")
    shapes = _shapes(blank(DraftNetwork, config, draft.hidden_size))
    return Checkpoint(config, weights, Draft(draft, _read_weights(folder / _DRAFT, shapes, draft_sha256)))


def _write(folder: Path, kind: str, config: Settings, weights: Weights, extra: dict[str, Any]) -> None:
    header = {"type": kind, "format_version": FORMAT_VERSION, "weights_sha256": _digest(weights)}
    write_json(folder / CONFIG_FILE, header | extra | {"settings": config.model_dump()})
    (folder / _WEIGHTS).write_bytes(save({name: value.cpu().contiguous() for name, value in weights.items()}))


def _lerobot_features(config: PolicyConfig) -> dict[str, Any]:
    images = {
        f"observation.images.{name}": {"type": "VISUAL", "shape": [channels, height, width]}
        for name, (height, width, channels) in config.cameras.items()
    }
    return {
        "input_features": images | {"observation.state": {"type": "STATE", "shape": [len(config.state)]}},
        "output_features": {"action": {"type": "ACTION", "shape": [len(config.joints)]}},
    }


def _read_weights(folder: Path, shapes: Mapping[str, tuple[int, ...]], sha256: str) -> Weights:
    path = folder / _WEIGHTS
    try:
        weights = load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} is missing, cut short or damaged: {error}") from error
    if missing := sorted(shapes.keys() - weights.keys()):
        raise CheckpointError(f"{path} lacks these tensors: {', '.join(missing)}.")
    if unexpected := sorted(weights.keys() - shapes.keys()):
        raise CheckpointError(
            f"{path} has tensors that {CONFIG_FILE} has no place for: {', '.join(unexpected)}."
        )
    for name, shape in shapes.items():
        if weights[name].shape != shape:
            raise CheckpointError(f"{path}: {name} has shape {tuple(weights[name].shape)}, not {shape}.")
        if not weights[name].isfinite().all():
            raise CheckpointError(f"{path}: {name} holds NaN or infinity.")
    if _digest(weights) != sha256:
        raise CheckpointError(f"{path} is damaged: it does not match weights_sha256 in {CONFIG_FILE}.")
    return weights


def _expected_shapes(config: PolicyConfig) -> dict[str, tuple[int, ...]]:
    front = blank(lambda: nn.ModuleDict({"encoder": ObservationEncoder(config), "context": Context(config)}))
    ranges = (config.architecture.chunk_steps, len(config.joints))
    return {
        **_shapes(front),
        **{f"decoder.{name}": shape for name, shape in decoder_shape(config).weight_shapes().items()},
        "action_low": ranges,
        "action_high": ranges,
        "instruction_embeddings": (len(config.instructions), config.text_size),
    }


def _shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in module.state_dict().items()}


def _digest(weights: Weights) -> str:
    """Over names and values, not the file's bytes, so that it outlasts changes to safetensors' layout."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
