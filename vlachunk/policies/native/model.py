"""A checkpoint's networks, on a device and ready to run, and the inputs that they take."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize
from torch.nn.utils.rnn import pad_sequence

from vlachunk.errors import VlachunkError, logger
from vlachunk.files import Fields
from vlachunk.models.devices import float32_convolutions, upload
from vlachunk.models.llama import Llama, join
from vlachunk.models.target import NO_TOKEN, FixedShapeTarget, LlamaTarget
from vlachunk.observations import as_bytes, read_inputs
from vlachunk.policies.native.network import (
    PROMPT_TOKENS,
    ContextProjection,
    NativeDraftNetwork,
    ObservationEncoder,
    decoder_shape,
)
from vlachunk.policies.native.tokenizer import ActionTokenizer
from vlachunk.policies.weights import Weights, blank, digest
from vlachunk.spec import PolicySpec
from vlachunk.speculation.costs import CostCurve
from vlachunk.speculation.depth import measure_costs
from vlachunk.speculation.types import Target
from vlachunk.types import Observation

if TYPE_CHECKING:
    from vlachunk.policies.native.backbone import Backbone
    from vlachunk.policies.native.config import Architecture, DraftConfig, PolicyConfig

_BATCH = 256
_CACHED_SENTENCES = 1024
PROMPT = (NO_TOKEN,) * PROMPT_TOKENS
# For choosing depth and delivering actions, which take about as long as a small decoder's pass.
_ROUND_OVERHEAD_S = 1e-3
_FIXED_TEXT_TOKENS = 80  # room in the fixed-shape cache for a backbone's instruction and markers


@dataclass(frozen=True)
class CheckpointDraft:
    config: "DraftConfig"
    weights: Weights
    held_out: Fields | None = None  # how it did, which is written for people and not read back


@dataclass(frozen=True)
class Checkpoint:
    config: "PolicyConfig"
    weights: Weights
    draft: CheckpointDraft | None = None
    tokenizer_json: str | None = None  # a backbone's

    def part(self, name: str) -> Weights:
        prefix = f"{name}."
        keys = [key for key in self.weights if key.startswith(prefix)]
        return {key.removeprefix(prefix): self.weights[key] for key in keys}

    def sha256(self) -> str:
        return digest(self.weights)


def prefixed(name: str, weights: Mapping[str, Tensor]) -> Weights:
    return {f"{name}.{key}": value for key, value in weights.items()}


def read_observation(
    observation: Observation, config: "PolicyConfig"
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the images, uint8 [H, W, 3] by camera, and the state, float32 [joints]."""
    keys = list(config.state) if config.names_its_joints else None
    spec = PolicySpec(len(config.state), state_keys=keys, cameras=config.cameras)
    images, state = read_inputs(observation, spec, config.state)
    return {name: as_bytes(image) for name, image in images.items()}, state


def resized(image: np.ndarray, size: "Architecture") -> np.ndarray:
    """Resize a uint8 image [H, W, 3] for the network: to a square for a backbone, and otherwise only down."""
    side = size.image_size
    longest = max(image.shape[:2])
    if not side or (longest <= side and not size.backbone):
        return image
    shape = [side if size.backbone else max(4, round(length * side / longest)) for length in image.shape[:2]]
    pixels = torch.from_numpy(image[None]).permute(0, 3, 1, 2)
    shrunk = interpolate(pixels, shape, mode="bilinear", antialias=True)[0]
    return shrunk.permute(1, 2, 0).contiguous().numpy()


class SentenceEncoder:
    """Loads its model only for an instruction whose embedding is not `stored`."""

    def __init__(self, model_id: str, stored: Mapping[str, Tensor] | None = None) -> None:
        self._model_id = str(Path(model_id).expanduser()) if model_id.startswith("~") else model_id
        self._stored = stored or {}
        self._loaded: tuple[Any, Any] | None = None
        self._failure: str | None = None
        self._embed_new = lru_cache(_CACHED_SENTENCES)(lambda sentence: self.embed_all([sentence])[0])

    def embed(self, sentence: str) -> Tensor:
        return self._stored[sentence] if sentence in self._stored else self._embed_new(sentence)

    def preload(self) -> None:
        """Load the model now or never, since a server must not stall all robots to wait for the Hub."""
        try:
            self.embed_all(["Go."])
        except VlachunkError as error:
            self._failure = str(error)
            logger.warning(f"Only the stored wordings will be served. {error}")

    @torch.no_grad()
    def embed_all(self, sentences: Sequence[str]) -> Tensor:
        """Return float32 [n, 2 * width]: the last layer's mean over tokens, then the first layer's maximum.

        The mean is the usual sentence embedding, but it barely tells near-antonyms such as "left" and
        "right" apart. The early maximum keeps each word distinct, however long the sentence is.
        """
        tokenizer, model = self._loaded = self._loaded or self._load()
        embeddings = []
        for start in range(0, len(sentences), _BATCH):
            batch = list(sentences[start : start + _BATCH])
            inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
            layers = model(**inputs, output_hidden_states=True).hidden_states
            padding = inputs["attention_mask"][..., None] == 0
            meaning = layers[-1].masked_fill(padding, 0).sum(1)
            words = layers[1].masked_fill(padding, -torch.inf).amax(1)
            embeddings.append(torch.cat([normalize(meaning), normalize(words)], dim=1))
        return torch.cat(embeddings).float()

    def _load(self) -> tuple[Any, Any]:
        if self._failure:
            raise VlachunkError(self._failure)
        from transformers import AutoModel, AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(self._model_id, trust_remote_code=False)
            model = AutoModel.from_pretrained(self._model_id, trust_remote_code=False, use_safetensors=True)
            return tokenizer, model.eval()
        except Exception as error:  # the Hub's client and transformers share no base class
            stored = next(iter(self._stored), None)
            example = f" Or use a stored wording, such as {stored!r}" if stored else ""
            raise VlachunkError(
                f"A new wording needs the sentence encoder {self._model_id}, which did not load. "
                f"Connect to the Hugging Face Hub once.{example} The cause: {error}"
            ) from error


class Embedded(NamedTuple):
    """The part of a request's encoding that it cannot share with others. Each tensor is a batch of one."""

    views: dict[str, Tensor]
    state: Tensor
    text: Tensor
    prefix: Tensor  # [n, hidden]


class Encoded(NamedTuple):
    features: Tensor  # [1, feature_size], for the context and the draft
    prefix: Tensor  # [n, hidden]: a backbone's images and words, or nothing

    @property
    def prompt(self) -> tuple[int, ...]:
        return (NO_TOKEN,) * len(self.prefix) + PROMPT


class VlaModel:
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        fixed_shapes: bool | None = None,
    ) -> None:
        """Load the decoder and the vision tower in `dtype`. The small layers stay in float32 at least.

        With `fixed_shapes`, as on CUDA by default, a lone request runs on a `FixedShapeTarget`.
        """
        self.config = config = checkpoint.config
        self._device = device
        self._dtype = torch.promote_types(dtype, torch.float32)
        self._encoder = self._ready(blank(ObservationEncoder, config), checkpoint.part("encoder"))
        self._context = self._ready(blank(ContextProjection, config), checkpoint.part("context"))
        self.decoder = Llama(decoder_shape(config), checkpoint.part("decoder").__getitem__, device, dtype)
        self.draft = None
        if draft := checkpoint.draft:
            drafter = blank(NativeDraftNetwork, config, draft.config.hidden_size)
            self.draft = self._ready(drafter, draft.weights)
        low, high = (checkpoint.weights[name].numpy() for name in ("action_low", "action_high"))
        bins = config.architecture.bins
        self.tokenizer = ActionTokenizer(low, high, config.is_offset, bins, config.state_columns)

        self._backbone: Backbone | None = None
        self._vision_in_bfloat16 = dtype == torch.bfloat16
        capacity = PROMPT_TOKENS + config.chunk_tokens
        if config.backbone:
            from vlachunk.policies.native import backbone

            blank_backbone = backbone.Backbone(config.backbone, checkpoint.tokenizer_json)
            self._backbone = blank_backbone.loaded(checkpoint.part("backbone"), device, self._dtype)
            capacity += len(config.cameras) * config.image_tokens + _FIXED_TEXT_TOKENS
        else:
            stored = dict(zip(config.instructions, checkpoint.weights["instruction_embeddings"], strict=True))
            self._sentences = SentenceEncoder(str(config.architecture.text_encoder), stored)
        is_fixed = device.type == "cuda" if fixed_shapes is None else fixed_shapes
        self._fixed = FixedShapeTarget(self.decoder, capacity) if is_fixed else None
        self._fixed_in_use = Lock()

    def encode(self, images: dict[str, np.ndarray], state: np.ndarray, task: str) -> Encoded:
        """Encode the result of `read_observation` for the decoder and the draft."""
        return self.encode_all([self.embed(images, state, task)])[0]

    @torch.inference_mode()
    def embed(self, images: dict[str, np.ndarray], state: np.ndarray, task: str) -> Embedded:
        size = self.config.architecture
        views = {
            name: upload(torch.from_numpy(resized(image, size)[None]), self._device)
            for name, image in images.items()
        }
        if backbone := self._backbone:
            with float32_convolutions():
                seen = backbone.encode_images(torch.cat(list(views.values())), self._vision_in_bfloat16)
            views = dict(zip(views, seen.split(1), strict=True))
            text = backbone.embed_all([task])
            prefix = backbone.prefix(seen.unbind(), task)
        else:
            text = upload(self._sentences.embed(task)[None].to(self._dtype), self._device)
            prefix = text.new_zeros(0, self.decoder.shape.hidden_size)
        measured = upload(torch.from_numpy(state[None]).to(self._dtype), self._device)
        return Embedded(views, measured, text, prefix)

    @torch.inference_mode()
    def encode_all(self, rows: Sequence[Embedded]) -> list[Encoded]:
        views = {name: join([row.views[name] for row in rows]) for name in rows[0].views}
        with float32_convolutions():
            features = self._encoder(views, join([r.state for r in rows]), join([r.text for r in rows]))
        return [
            Encoded(row_features, row.prefix)
            for row_features, row in zip(features.split(1), rows, strict=True)
        ]

    def load_for_any_wording(self) -> None:
        if not self._backbone:
            self._sentences.preload()

    def target(self, *rows: Encoded) -> LlamaTarget:
        """Return the decoder with an empty cache, and a row for each observation."""
        context = self.contexts(rows)
        target = LlamaTarget(self.decoder, *context.shape[:2])
        target.context = context
        return target

    @contextmanager
    def borrow_target(self, *rows: Encoded) -> Iterator[Target]:
        """Yield the fixed-shape target if it is free and the request fits, and otherwise a new `target`."""
        fixed = self._fixed
        length = len(rows[0].prompt) + self.config.chunk_tokens
        if (
            fixed
            and len(rows) == 1
            and length <= fixed.capacity
            and self._fixed_in_use.acquire(blocking=False)
        ):
            try:
                fixed.set_context(self.contexts(rows)[0])
                yield fixed
            finally:
                self._fixed_in_use.release()
        else:
            yield self.target(*rows)

    @cached_property
    def pass_s(self) -> CostCurve:
        """The cost of a round in seconds, which is measured on first use."""
        width = self.decoder.shape.hidden_size
        like = self._context.slots
        nothing = Encoded(like.new_zeros(1, self.config.architecture.feature_size), like.new_zeros(0, width))
        with self.borrow_target(nothing) as target:
            curve = measure_costs(target, PROMPT_TOKENS - 1 + self.config.chunk_tokens)
        return CostCurve(curve.tokens, tuple(pass_s + _ROUND_OVERHEAD_S for pass_s in curve.seconds))

    @torch.inference_mode()
    def contexts(self, rows: Sequence[Encoded]) -> Tensor:
        """Return each row's context, [rows, positions, hidden]."""
        contexts = self._context(torch.cat([row.features for row in rows]))
        if self._backbone:
            joined = [torch.cat([row.prefix, context]) for row, context in zip(rows, contexts, strict=True)]
            contexts = pad_sequence(joined, batch_first=True)
        return contexts.to(self.decoder.embeddings)

    def _ready[Module: nn.Module](self, module: Module, weights: Weights) -> Module:
        module.load_state_dict(weights)
        return module.to(self._device, self._dtype).eval().requires_grad_(False)
