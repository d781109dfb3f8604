"""What a checkpoint records about its policy and the robot that it was trained on. It needs no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from PIL import Image
from pydantic import Field, model_validator
from safetensors import SafetensorError, safe_open

from vlachunk.errors import InputError
from vlachunk.policies.folders import read_config
from vlachunk.policies.native.tokenizer import JointLayout
from vlachunk.settings import Count, Settings, Width
from vlachunk.spec import MAX_FPS, PolicySpec, position_key, with_margin

_FROM_SCRATCH = ("text_encoder", "hidden_size", "intermediate_size", "layers", "heads")

Thumbnail = Annotated[str, Field(pattern="^[0-9a-f]{384}$")]  # 8 by 8 RGB, in hexadecimal
_TENSORS = ("encoder.state_mean", "encoder.state_std", "action_low", "action_high")
_DEVIATIONS = 3
_STATE_MARGIN, _ACTION_MARGIN = 1 / 6, 1 / 2  # which make 4 and 6 standard deviations
_ROUNDING_MARGIN = 1e-5
SIDE = 8
# A scene that is merely new fits no rearrangement much better, so only a clear gain counts.
_CLEAR_GAIN = 2.0
_NOISE_LEVELS = 3.0


class Architecture(Settings):
    """The choices that a recipe makes about the network."""

    chunk_steps: int = Field(gt=0, le=256)
    bins: int = Field(ge=3, le=4096)
    # Tokenized as positions, not offsets, and never relaxed. A recipe may leave them to the dataset.
    absolute_joints: tuple[str, ...] | None = None
    difference_joints: tuple[str, ...] = ()  # whose actions are deltas, and are tokenized as they are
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
    """A tower's sizes, under the names that `transformers` uses."""

    hidden_size: Width
    intermediate_size: Count
    num_hidden_layers: int = Field(gt=0, le=128)
    num_attention_heads: Width


class VisionConfig(_Tower):
    image_size: Width
    patch_size: Width
    hidden_act: str
    layer_norm_eps: float


class TextConfig(_Tower):
    num_key_value_heads: Width
    head_dim: Width
    rope_theta: float = Field(gt=0)
    rms_norm_eps: float


class BackboneConfig(Settings):
    vision: VisionConfig
    text: TextConfig
    scale_factor: Count  # the connector joins this many patches, each way, into a token
    words: Count
    tokenizer_sha256: str

    @property
    def token_pixels(self) -> int:
        """The side of the square that one image token covers."""
        return self.vision.patch_size * self.scale_factor


class PolicyConfig(Settings, JointLayout):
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
        """The number of a backbone's image tokens for each camera."""
        side = self.architecture.image_size or 0
        return (side // self.backbone.token_pixels) ** 2 if self.backbone else 0


class DraftConfig(Settings):
    hidden_size: Width
    bins: int
    target_sha256: str  # the target's weights_sha256


def read_native_spec(folder: Path) -> PolicySpec:
    config, _ = read_config(folder, "vlachunk", PolicyConfig)
    kinds = zip(config.joints, config.is_difference, strict=True)
    keys = [joint if is_delta else position_key(joint) for joint, is_delta in kinds]
    layout = PolicySpec(
        len(config.state),
        len(config.joints),
        state_keys=list(config.state) if config.state_names and config.names_its_joints else None,
        action_keys=keys if config.names_its_joints else None,
        cameras=config.cameras,
        rate_hz=config.rate_hz,
        chunk_steps=config.architecture.chunk_steps,
        differences=config.is_difference,
        first_views={
            name: np.frombuffer(bytes.fromhex(text), np.uint8).reshape(SIDE, SIDE, 3)
            for name, text in config.first_views.items()
        },
    )
    try:
        with safe_open(folder / "model.safetensors", "numpy") as file:
            mean, std, low, high = (file.get_tensor(name) for name in _TENSORS)
        bulk = np.broadcast_to([mean - _DEVIATIONS * std, mean + _DEVIATIONS * std], (2, len(config.state)))
        # Where bins are actions themselves, the joint may be sent any of them.
        actions = np.stack([low.min(0), high.max(0)])
        near = with_margin(bulk[0], bulk[1], _ACTION_MARGIN)[:, config.state_columns]
        either = np.stack([np.minimum(near[0], actions[0]), np.maximum(near[1], actions[1])])
        alone = with_margin(actions[0], actions[1], _ROUNDING_MARGIN)
        actions = np.where(config.is_offset, near, np.where(config.is_measured, either, alone))
    except (OSError, SafetensorError, TypeError, ValueError):
        return layout  # loading the weights will name the damage
    state_range = with_margin(bulk[0], bulk[1], _STATE_MARGIN)
    # An offset's bins also cover the way back from far off, so they say little of its speed.
    spans = np.ptp(state_range, axis=0)
    usual_steps = np.maximum(spans, np.median(spans))[config.state_columns] / config.rate_hz
    first_steps = np.ptp(with_margin(low[0], high[0], 0.1), axis=0)
    max_step = np.where(config.is_offset, np.minimum(first_steps, usual_steps), first_steps)
    return replace(layout, state_range=state_range, action_range=actions, max_step=max_step)


def thumbnail(image: np.ndarray) -> np.ndarray:
    """Shrink a uint8 image [H, W, 3] to [SIDE, SIDE, 3]."""
    return np.asarray(Image.fromarray(image).resize((SIDE, SIDE), Image.Resampling.BOX))


def mean_view(images: Iterable[np.ndarray]) -> str:
    """Return the mean thumbnail of some images, as a checkpoint stores it."""
    return np.mean([thumbnail(image) for image in images], axis=0).round().astype(np.uint8).tobytes().hex()


def require_trained_views(pixels: Mapping[str, np.ndarray], views: Mapping[str, np.ndarray]) -> None:
    """Refuse first frames that look turned, mirrored or swapped beside the training's thumbnails."""
    seen = {name: thumbnail(pixels[name]) for name in views}
    for name, view in views.items():
        frame = seen[name]
        rearranged = {
            "upside down": frame[::-1],
            "mirrored": frame[:, ::-1],
            "turned by half a circle": frame[::-1, ::-1],
            "turned to the right": np.rot90(frame),
            "turned to the left": np.rot90(frame, -1),
            **{f"swapped with {other!r}": seen[other] for other in seen if other != name},
        }
        distances = {how: _distance(candidate, view) for how, candidate in rearranged.items()}
        how = min(distances, key=distances.__getitem__)
        if _CLEAR_GAIN * distances[how] + _NOISE_LEVELS < _distance(frame, view):
            raise InputError(
                f"The camera {name!r} has another orientation than the policy was trained on: its picture "
                f"looks {how}. Correct the environment, or give --any-view to run it as it is."
            )


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(first.astype(np.float32) - second).mean())
