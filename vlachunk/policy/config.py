"""What a checkpoint records about its policy."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from vlachunk.errors import CheckpointError
from vlachunk.settings import Settings, describe_invalid

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)  # version 2 only adds settings that have defaults
CONFIG_FILE = "config.json"
_MAX_CONFIG_BYTES = 10_000_000

Width = Annotated[int, Field(gt=0, le=16384)]
Thumbnail = Annotated[str, Field(pattern="^[0-9a-f]{384}$")]  # 8 by 8 RGB, in hexadecimal


class Architecture(Settings):
    """The choices that a recipe makes about the network."""

    chunk_steps: int = Field(gt=0, le=256)
    bins: int = Field(ge=3, le=4096)
    absolute_joints: tuple[str, ...]  # tokenized as positions, not offsets, and never relaxed
    difference_joints: tuple[str, ...] = ()  # whose actions are moves already, and are tokenized as they are
    text_encoder: str
    channels: Width
    feature_size: Width
    trunk_size: Width
    hidden_size: Width
    intermediate_size: Width
    layers: int = Field(gt=0, le=128)
    heads: Width

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.hidden_size % (2 * self.heads):
            raise ValueError("hidden_size must be a multiple of twice the number of heads")
        return self


class PolicyConfig(Settings):
    architecture: Architecture
    cameras: dict[str, tuple[Width, Width, int]]  # name: height, width, 3
    joints: tuple[str, ...]
    rate_hz: float = Field(gt=0)
    text_size: Width
    instructions: tuple[str, ...]  # those whose embeddings are stored
    force_committed: bool = False  # only for a policy that was trained to continue given actions
    state_names: tuple[str, ...] | None = None  # None if the state is the joints' positions
    first_views: dict[str, Thumbnail] = Field(default_factory=dict)  # each camera's mean as episodes start

    @model_validator(mode="after")
    def _offsets_have_a_state(self) -> Self:
        if self.state != self.joints and any(self.is_offset):
            raise ValueError(
                f"the state {list(self.state)} does not measure the joints {list(self.joints)}, so each "
                "joint must be in absolute_joints or difference_joints"
            )
        return self

    @property
    def state(self) -> tuple[str, ...]:
        return self.state_names or self.joints

    @property
    def chunk_tokens(self) -> int:
        return self.architecture.chunk_steps * len(self.joints)

    @property
    def is_absolute(self) -> list[bool]:
        return [joint in self.architecture.absolute_joints for joint in self.joints]

    @property
    def is_difference(self) -> list[bool]:
        return [joint in self.architecture.difference_joints for joint in self.joints]

    @property
    def is_offset(self) -> list[bool]:
        """Whether a joint's tokens count from its measured position."""
        return [not any(kinds) for kinds in zip(self.is_absolute, self.is_difference, strict=True)]


class DraftConfig(Settings):
    hidden_size: Width
    bins: int
    target_sha256: str  # the target's weights_sha256


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise CheckpointError(f"{path} is over the limit of {_MAX_CONFIG_BYTES} bytes.")
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}") from error


def read_config[Config: Settings](folder: Path, kind: str, schema: type[Config]) -> tuple[Config, str]:
    """A folder's settings, and the SHA-256 that its weights must have."""
    path = folder / CONFIG_FILE
    stored = read_json(path)
    found = stored.get("type") if isinstance(stored, dict) else None
    if found != kind:
        raise CheckpointError(f"{path} has type {found!r}; only type {kind!r} loads here.")
    if stored.get("format_version") not in _READABLE_VERSIONS:
        raise CheckpointError(
            f"{path} has format_version {stored.get('format_version')!r}, and this release reads "
            f"1 to {FORMAT_VERSION}. Upgrade vlachunk if the checkpoint is newer."
        )
    try:
        return schema.model_validate(stored["settings"]), stored["weights_sha256"]
    except KeyError as error:
        raise CheckpointError(f"{path} lacks the key {error}.") from error
    except ValidationError as error:
        raise CheckpointError(f"{path} has invalid settings. {describe_invalid(error)}") from error
