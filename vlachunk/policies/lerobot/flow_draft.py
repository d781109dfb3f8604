"""A flow policy's draft on disk, with the settings of its audit."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field, model_validator

from vlachunk.errors import CheckpointError
from vlachunk.files import is_same_digest
from vlachunk.policies.configs import Width, read_config
from vlachunk.policies.draft_network import DraftNetwork, DraftSize
from vlachunk.policies.flow.audit import LEVEL_STEPS
from vlachunk.policies.parts import DRAFT_FOLDER, read_weights, target_digest, write_part
from vlachunk.policies.weights import Weights, blank, outline, shapes_of
from vlachunk.settings import Settings

_KIND = "vlachunk_flow_draft"
_FORMAT_VERSION = 4


class FlowDraftConfig(Settings):
    cameras: int = Field(gt=0, le=16)
    state: Width
    words: Width
    rows: int = Field(gt=0, le=1024)
    joints: int = Field(gt=0, le=1024)
    hidden: Width
    levels: tuple[Annotated[float, Field(ge=1 / LEVEL_STEPS, le=1)], ...] = Field(min_length=1, max_length=8)
    threshold: float = Field(ge=0)  # in standard deviations of a joint
    speeds: tuple[
        Annotated[int, Field(ge=0)], ...
    ]  # indices of the joints that are velocities or differences
    target_digest: str
    # Only version 3 has these. Its drafts could also read a summary of an older frame, of this width.
    gist: Width | None = Field(None, exclude=True)
    anchor: str | None = Field(None, exclude=True)
    grippers: tuple[int, ...] = Field((), exclude=True)

    @model_validator(mode="after")
    def _indices_are_joints(self) -> Self:
        if any(each >= self.joints for each in self.speeds):
            raise ValueError(f"speeds must be indices of the {self.joints} joints")
        return self

    @property
    def size(self) -> DraftSize:
        return DraftSize(self.cameras, self.state, self.words, self.rows, self.joints, self.hidden)


@dataclass(frozen=True)
class StoredDraft:
    config: FlowDraftConfig
    network: DraftNetwork

    def save(self, folder: Path, held_out: dict[str, Any]) -> None:
        extra = {"format_version": _FORMAT_VERSION, "held_out": held_out}
        write_part(folder / DRAFT_FOLDER, _KIND, self.config, self.network.state_dict(), extra)


def load_flow_draft(folder: Path) -> StoredDraft:
    command = f"`vlachunk distill --policy {shlex.quote(str(folder))} --dataset DATA --out DIR`"
    if not (folder / DRAFT_FOLDER).exists():
        raise CheckpointError(f"{folder} has no draft, which relaxed and draft decoding need. Run {command}.")
    config, sha256 = read_config(folder / DRAFT_FOLDER, _KIND, FlowDraftConfig, _FORMAT_VERSION)
    if not is_same_digest(config.target_digest, target_digest(folder)):
        raise CheckpointError(f"The draft in {folder} was made for another target. Run {command}.")
    network = blank(DraftNetwork, config.size)
    network.load_state_dict(_read_draft(folder / DRAFT_FOLDER, config, sha256))
    return StoredDraft(config, network.eval().requires_grad_(False))


def _read_draft(folder: Path, config: FlowDraftConfig, sha256: str) -> Weights:
    shapes = shapes_of(outline(DraftNetwork, config.size))
    if config.gist is None:
        return read_weights(folder, shapes, sha256)
    # Version 3 was trained to do without its summary too, and has no skip.
    skip = torch.zeros(shapes.pop("skip"))
    unused = {
        "gist.mean": (config.gist,),
        "gist.std": (config.gist,),
        "read_gist.weight": (config.hidden, config.gist),
        "read_gist.bias": (config.hidden,),
    }
    weights = read_weights(folder, shapes | unused, sha256)
    return {name: weights[name] for name in shapes} | {"skip": skip}
