"""A target or a draft on disk: a folder of config.json and model.safetensors."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save

from vlachunk.errors import CheckpointError
from vlachunk.files import atomic_folder, files_digest, write_json
from vlachunk.policies.configs import CONFIG_FILE, FORMAT_VERSION
from vlachunk.policies.weights import Weights, digest
from vlachunk.settings import Settings

DRAFT_FOLDER = "draft"
_WEIGHTS = "model.safetensors"


def write_part(folder: Path, kind: str, config: Settings, weights: Weights, extra: dict[str, Any]) -> None:
    header = {"type": kind, "format_version": FORMAT_VERSION, "weights_sha256": digest(weights)}
    write_json(folder / CONFIG_FILE, header | extra | {"settings": config.model_dump()})
    (folder / _WEIGHTS).write_bytes(save({name: value.cpu().contiguous() for name, value in weights.items()}))


def read_weights(folder: Path, shapes: Mapping[str, tuple[int, ...]], sha256: str) -> Weights:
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
    if digest(weights) != sha256:
        raise CheckpointError(f"{path} is damaged: it does not match weights_sha256 in {CONFIG_FILE}.")
    return weights


def target_digest(folder: Path) -> str:
    """Of the weights of one of LeRobot's policies, by which its draft knows it."""
    return files_digest(
        sorted([*folder.glob("model*.safetensors"), *folder.glob("adapter_model.safetensors")])
    )


@contextmanager
def copy_without_draft(folder: Path, out: Path) -> Iterator[Path]:
    """A copy of a policy's folder, which appears at `out` as the block ends."""
    with atomic_folder(out) as staging:
        unwanted = shutil.ignore_patterns(DRAFT_FOLDER, ".*")
        shutil.copytree(folder, staging, ignore=unwanted, copy_function=shutil.copyfile)
        yield staging
