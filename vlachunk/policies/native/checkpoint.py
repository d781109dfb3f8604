"""Checkpoints: LeRobot policy folders that are read and written without LeRobot.

docs/formats.md describes the files.
"""

import hashlib
from pathlib import Path

from torch import nn

from vlachunk.errors import CheckpointError
from vlachunk.files import Fields, atomic_folder, write_json
from vlachunk.policies.folders import CONFIG_FILE, DRAFT_FOLDER, read_config
from vlachunk.policies.native.config import DraftConfig, PolicyConfig
from vlachunk.policies.native.model import Checkpoint, CheckpointDraft
from vlachunk.policies.native.network import (
    ContextProjection,
    NativeDraftNetwork,
    ObservationEncoder,
    decoder_shape,
)
from vlachunk.policies.weights import build_unfilled, read_weights, shapes_of, write_part

_TOKENIZER = "tokenizer.json"


def save_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    config = checkpoint.config
    with atomic_folder(folder) as staging:
        write_part(staging, "vlachunk", config, checkpoint.weights, _lerobot_features(config))
        # The network scales its own inputs and outputs, so LeRobot's processors only batch and move them.
        to_cpu = ("device_processor", {"device": "cpu", "float_dtype": None})
        before = [("rename_observations_processor", {"rename_map": {}}), ("to_batch_processor", {}), to_cpu]
        for name, steps in (("policy_preprocessor", before), ("policy_postprocessor", [to_cpu])):
            entries = [{"registry_name": step, "config": settings} for step, settings in steps]
            write_json(staging / f"{name}.json", {"name": name, "steps": entries})
        if checkpoint.tokenizer_json:
            (staging / _TOKENIZER).write_bytes(checkpoint.tokenizer_json.encode())
        if draft := checkpoint.draft:
            extra: Fields = {"held_out": draft.held_out} if draft.held_out else {}
            write_part(staging / DRAFT_FOLDER, "vlachunk_draft", draft.config, draft.weights, extra)


def load_checkpoint(folder: Path) -> Checkpoint:
    config, sha256 = read_config(folder, "vlachunk", PolicyConfig)
    weights = read_weights(folder, expected_shapes(config), sha256)
    tokenizer_json = _read_tokenizer(folder, config.backbone.tokenizer_sha256) if config.backbone else None
    if not (folder / DRAFT_FOLDER).exists():
        return Checkpoint(config, weights, None, tokenizer_json)

    draft, draft_sha256 = read_config(folder / DRAFT_FOLDER, "vlachunk_draft", DraftConfig)
    remedy = "Run `vlachunk distill` on this policy without its draft folder."
    if draft.bins != config.architecture.bins:
        raise CheckpointError(
            f"The draft in {folder} was made for {draft.bins} bins, but its target has "
            f"{config.architecture.bins}. {remedy}"
        )
    if draft.target_sha256 != sha256:
        raise CheckpointError(f"The draft in {folder} was made for another target. {remedy}")
    shapes = shapes_of(build_unfilled(NativeDraftNetwork, config, draft.hidden_size))
    draft_weights = read_weights(folder / DRAFT_FOLDER, shapes, draft_sha256)
    return Checkpoint(config, weights, CheckpointDraft(draft, draft_weights), tokenizer_json)


def _lerobot_features(config: PolicyConfig) -> Fields:
    images = {
        f"observation.images.{name}": {"type": "VISUAL", "shape": [channels, height, width]}
        for name, (height, width, channels) in config.cameras.items()
    }
    return {
        "input_features": images | {"observation.state": {"type": "STATE", "shape": [len(config.state)]}},
        "output_features": {"action": {"type": "ACTION", "shape": [len(config.joints)]}},
    }


def _read_tokenizer(folder: Path, sha256: str) -> str:
    path = folder / _TOKENIZER
    if not path.is_file() or hashlib.sha256(text := path.read_bytes()).hexdigest() != sha256:
        raise CheckpointError(f"{path} is missing, or does not match tokenizer_sha256 in {CONFIG_FILE}.")
    return text.decode()


def expected_shapes(config: PolicyConfig) -> dict[str, tuple[int, ...]]:
    parts = {"encoder": ObservationEncoder, "context": ContextProjection}
    front = build_unfilled(lambda: nn.ModuleDict({name: build(config) for name, build in parts.items()}))
    ranges = (config.architecture.chunk_steps, len(config.joints))
    language: dict[str, tuple[int, ...]]
    if config.backbone:
        from vlachunk.policies.native.backbone import Backbone

        language = shapes_of(nn.ModuleDict({"backbone": build_unfilled(Backbone, config.backbone)}))
    else:
        language = {"instruction_embeddings": (len(config.instructions), config.text_size)}
    return {
        **shapes_of(front),
        **{f"decoder.{name}": shape for name, shape in decoder_shape(config).weight_shapes().items()},
        "action_low": ranges,
        "action_high": ranges,
        **language,
    }
