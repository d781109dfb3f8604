"""What a checkpoint records about its policy."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from vlachunk.control.safety import MAX_FPS
from vlachunk.policies.configs import Width
from vlachunk.policies.native.layout import Layout
from vlachunk.settings import Count, Settings

_FROM_SCRATCH = ("text_encoder", "hidden_size", "intermediate_size", "layers", "heads")

Thumbnail = Annotated[str, Field(pattern="^[0-9a-f]{384}$")]  # 8 by 8 RGB, in hexadecimal


class Architecture(Settings):
    """The choices that a recipe makes about the network."""

    chunk_steps: int = Field(gt=0, le=256)
    bins: int = Field(ge=3, le=4096)
    # Tokenized as positions, not offsets, and never relaxed. A recipe may leave them to the dataset.
    absolute_joints: tuple[str, ...] | None = None
    difference_joints: tuple[str, ...] = ()  # whose actions are moves already, and are tokenized as they are
    image_size: int | None = Field(None, ge=16, le=4096)  # a frame's longest side; a backbone's every side
    channels: Width
    feature_size: Width
    trunk_size: Width
    backbone: str | None = None  # a pretrained SmolVLM, in place of the settings below
    text_encoder: str | None = None
    hidden_size: Width | None = None
    intermediate_size: Width | None = None
    layers: int | None = Field(None, gt=0, le=128)
    heads: Width | None = None

    @model_validator(mode="after")
    def _has_one_decoder(self) -> Self:
        given = [name for name in _FROM_SCRATCH if getattr(self, name) is not None]
        if self.backbone and given:
            raise ValueError(f"a backbone brings its own {', '.join(given)}, so leave those out")
        if self.backbone and not self.image_size:
            raise ValueError("a backbone needs an image_size")
        if not self.backbone and (missing := [name for name in _FROM_SCRATCH if name not in given]):
            raise ValueError(f"without a backbone, these are required: {', '.join(missing)}")
        if self.hidden_size and self.heads and self.hidden_size % (2 * self.heads):
            raise ValueError("hidden_size must be a multiple of twice the number of heads")
        return self


class _Tower(Settings):
    """Under the names that `transformers` uses."""

    hidden_size: Width
    intermediate_size: Count
    num_hidden_layers: int = Field(gt=0, le=128)
    num_attention_heads: Width


class VisionTower(_Tower):
    image_size: Width
    patch_size: Width
    hidden_act: str
    layer_norm_eps: float


class TextTower(_Tower):
    num_key_value_heads: Width
    head_dim: Width
    rope_theta: float = Field(gt=0)
    rms_norm_eps: float


class BackboneConfig(Settings):
    vision: VisionTower
    text: TextTower
    scale_factor: Count  # the connector joins this many patches, each way, into a token
    words: Count
    tokenizer_sha256: str

    @property
    def token_pixels(self) -> int:
        """The side of the square that one image token covers."""
        return self.vision.patch_size * self.scale_factor


class PolicyConfig(Settings, Layout):
    architecture: Architecture
    cameras: dict[str, tuple[Width, Width, Width]]  # name: height, width, 3
    joints: tuple[str, ...]
    rate_hz: float = Field(gt=0, le=MAX_FPS)
    text_size: Width
    instructions: tuple[str, ...]  # those whose embeddings are stored
    force_committed: bool = False  # only for a policy that was trained to continue given actions
    state_names: tuple[str, ...] | None = None  # None if the state is the joints' positions
    first_views: dict[str, Thumbnail] = Field(default_factory=dict)  # each camera's mean as episodes start
    backbone: BackboneConfig | None = None

    @model_validator(mode="after")
    def _offsets_have_a_state(self) -> Self:
        kinds = zip(self.joints, self.is_offset, self.is_measured, strict=True)
        if unmeasured := [joint for joint, is_offset, is_measured in kinds if is_offset and not is_measured]:
            raise ValueError(
                f"the state {list(self.state)} does not measure the joints {unmeasured}, so each "
                "must be in absolute_joints or difference_joints"
            )
        return self

    @property
    def image_tokens(self) -> int:
        """A backbone's, for each camera."""
        return (
            ((self.architecture.image_size or 0) // self.backbone.token_pixels) ** 2 if self.backbone else 0
        )


class DraftConfig(Settings):
    hidden_size: Width
    bins: int
    target_sha256: str  # the target's weights_sha256
