"""A flow policy's draft on disk, and on an engine."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from vlachunk.errors import CheckpointError
from vlachunk.files import is_same_digest
from vlachunk.policies.configs import Width, read_config
from vlachunk.policies.flow.check import LEVEL_STEPS, Anchor, Check
from vlachunk.policies.flow.draft import DraftSize, FlowDraft
from vlachunk.policies.flow.engine import FlowEngine
from vlachunk.policies.flow.speculator import Drafter
from vlachunk.policies.parts import DRAFT_FOLDER, read_weights, target_digest, write_part
from vlachunk.policies.weights import blank, outline, shapes_of
from vlachunk.settings import Settings

_KIND = "vlachunk_flow_draft"


class FlowDraftConfig(Settings):
    cameras: int = Field(gt=0, le=16)
    state: Width
    words: Width
    gist: Width
    rows: int = Field(gt=0, le=1024)
    joints: int = Field(gt=0, le=1024)
    hidden: Width
    levels: tuple[Annotated[float, Field(ge=1 / LEVEL_STEPS, le=1)], ...] = Field(min_length=1, max_length=8)
    anchor: Anchor
    threshold: float = Field(ge=0)  # in standard deviations of a joint
    grippers: tuple[Annotated[int, Field(ge=0)], ...]  # indices of joints, like the next
    speeds: tuple[Annotated[int, Field(ge=0)], ...]  # those that are velocities or differences
    target_digest: str

    @model_validator(mode="after")
    def _indices_are_joints(self) -> Self:
        if any(each >= self.joints for each in self.grippers + self.speeds):
            raise ValueError(f"grippers and speeds must be indices of the {self.joints} joints")
        return self

    @property
    def size(self) -> DraftSize:
        return DraftSize(self.cameras, self.state, self.words, self.gist, self.rows, self.joints, self.hidden)


@dataclass(frozen=True)
class StoredDraft:
    config: FlowDraftConfig
    network: FlowDraft

    def on(self, engine: FlowEngine, action_size: int) -> Drafter:
        """`action_size` is the expert's, with its padding."""
        config, draft = self.config, self.network.to(engine.device)
        check = Check.at(engine.network, config.levels, config.rows, action_size, draft.actions.std)
        return Drafter(engine, draft, check, config.anchor, config.threshold, config.grippers, config.speeds)

    def save(self, folder: Path, held_out: dict[str, Any]) -> None:
        write_part(
            folder / DRAFT_FOLDER, _KIND, self.config, self.network.state_dict(), {"held_out": held_out}
        )


def load_flow_draft(folder: Path) -> StoredDraft:
    command = f"`vlachunk distill --policy {shlex.quote(str(folder))} --dataset DATA --out DIR`"
    if not (folder / DRAFT_FOLDER).exists():
        raise CheckpointError(f"{folder} has no draft, which relaxed and draft decoding need. Run {command}.")
    config, sha256 = read_config(folder / DRAFT_FOLDER, _KIND, FlowDraftConfig)
    if not is_same_digest(config.target_digest, target_digest(folder)):
        raise CheckpointError(f"The draft in {folder} was made for another target. Run {command}.")
    weights = read_weights(folder / DRAFT_FOLDER, shapes_of(outline(FlowDraft, config.size)), sha256)
    (network := blank(FlowDraft, config.size)).load_state_dict(weights)
    return StoredDraft(config, network.eval().requires_grad_(False))
