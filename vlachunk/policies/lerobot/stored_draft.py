"""An audited draft in a LeRobot policy's folder."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator

from vlachunk.errors import CheckpointError
from vlachunk.files import Fields, is_same_digest
from vlachunk.policies.flow.draft import DraftSize, FlowDraftNetwork, audit_noise
from vlachunk.policies.folders import DRAFT_FOLDER, read_config
from vlachunk.policies.layout import ChunkLayout
from vlachunk.policies.relaxed import AuditSettings, CalibratedDraft
from vlachunk.policies.weights import (
    Weights,
    blank,
    build_unfilled,
    read_weights,
    shapes_of,
    target_digest,
    write_part,
)
from vlachunk.settings import Settings, Width

_KIND = "vlachunk_flow_draft"
_FORMAT_VERSION = 5
_MIN_LEVEL = 0.05  # of noise


class FlowDraftConfig(Settings):
    cameras: int = Field(ge=0, le=16)
    state: Width
    words: Width
    rows: int = Field(gt=0, le=1024)
    joints: int = Field(gt=0, le=1024)
    hidden: Width
    levels: tuple[Annotated[float, Field(ge=_MIN_LEVEL, le=1)], ...] = Field(min_length=1, max_length=8)
    threshold: float = Field(ge=0)  # in standard deviations of a joint
    speeds: tuple[Annotated[int, Field(ge=0)], ...]  # the joints that are velocities or differences
    target_digest: str
    noise: float = Field(1.0, ge=0, le=1)  # that the audit adds, as a share of its level's. From version 5
    # Only version 3 has these. Its drafts could also read a summary of an older frame, of this width.
    gist: Width | None = Field(None, exclude=True)
    anchor: str | None = Field(None, exclude=True)
    grippers: tuple[int, ...] = Field((), exclude=True)

    @model_validator(mode="after")
    def _indices_are_joints(self) -> Self:
        if any(joint >= self.joints for joint in self.speeds):
            raise ValueError(f"speeds must be indices of the {self.joints} joints")
        return self

    @property
    def size(self) -> DraftSize:
        return DraftSize(self.cameras, self.state, self.words, self.rows, self.joints, self.hidden)


@dataclass(frozen=True)
class StoredDraft:
    config: FlowDraftConfig
    network: FlowDraftNetwork

    def save(self, folder: Path, held_out: Fields) -> None:
        extra = {"format_version": _FORMAT_VERSION, "held_out": held_out}
        write_part(folder / DRAFT_FOLDER, _KIND, self.config, self.network.state_dict(), extra)

    def for_layout(self, layout: ChunkLayout) -> CalibratedDraft:
        config = self.config
        if config.rows != layout.rows:
            raise CheckpointError(
                f"The draft predicts {config.rows} rows, but the policy is set to {layout.rows}."
            )
        noise = config.noise * audit_noise((layout.rows, layout.size)).numpy()
        settings = AuditSettings(**config.model_dump(include=set(AuditSettings.model_fields)))
        return CalibratedDraft(settings, self.network.arrays(), noise)


def load_flow_draft(folder: Path) -> StoredDraft:
    command = f"`vlachunk distill --policy {shlex.quote(str(folder))} --dataset DATA --out DIR`"
    if not (folder / DRAFT_FOLDER).exists():
        raise CheckpointError(f"{folder} has no draft, which relaxed and draft decoding need. Run {command}.")
    config, sha256 = read_config(folder / DRAFT_FOLDER, _KIND, FlowDraftConfig, _FORMAT_VERSION)
    if not is_same_digest(config.target_digest, target_digest(folder)):
        raise CheckpointError(f"The draft in {folder} was made for another target. Run {command}.")
    network = blank(FlowDraftNetwork, config.size)
    network.load_state_dict(_read_draft(folder / DRAFT_FOLDER, config, sha256))
    return StoredDraft(config, network.eval().requires_grad_(False))


def _read_draft(folder: Path, config: FlowDraftConfig, sha256: str) -> Weights:
    shapes = shapes_of(build_unfilled(FlowDraftNetwork, config.size))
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
