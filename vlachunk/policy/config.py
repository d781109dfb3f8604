"""What a checkpoint records about its policy."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from vlachunk.errors import describe_unknown

Count = Annotated[int, Field(gt=0)]
Width = Annotated[int, Field(gt=0, le=16384)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(describe_unknown("key", key, list(cls.model_fields)))
        return values


def describe_invalid(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        place = ".".join(map(str, problem["loc"])) or "top level"
        given = f", not {problem['input']!r}" if isinstance(problem["input"], str | int | float) else ""
        problems.append(f"{place}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}{given}.")
    return " ".join(problems)


class Architecture(Settings):
    """The choices that a recipe makes about the network."""

    chunk_steps: int = Field(gt=0, le=256)
    bins: int = Field(ge=3, le=4096)
    absolute_joints: tuple[str, ...]  # tokenized as positions, not offsets, and never relaxed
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

    @property
    def chunk_tokens(self) -> int:
        return self.architecture.chunk_steps * len(self.joints)

    @property
    def is_absolute(self) -> list[bool]:
        return [joint in self.architecture.absolute_joints for joint in self.joints]


class DraftConfig(Settings):
    hidden_size: Width
    bins: int
    target_sha256: str  # the target's weights_sha256
