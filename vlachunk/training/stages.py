"""A token policy's two stages, and the examples that they draw.

The first teaches the observation encoder by regressing the chunk, which is far cheaper than decoding it. The
second teaches the decoder to write the chunk's tokens from the frozen encoder's features.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad, smooth_l1_loss
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoTokenizer, LlamaConfig, LlamaModel

from vlachunk.errors import CheckpointError, InputError
from vlachunk.models.devices import has_fast_bfloat16
from vlachunk.models.pretrained import read_model_config, reading, require_every_tensor, tuned_shape
from vlachunk.policies.native import network
from vlachunk.policies.native.backbone import Backbone
from vlachunk.policies.native.config import (
    Architecture,
    BackboneConfig,
    PolicyConfig,
    TextConfig,
    VisionConfig,
)
from vlachunk.policies.native.model import prefixed, read_observation, resized
from vlachunk.policies.native.tokenizer import ActionTokenizer, outlier_bounds
from vlachunk.policies.weights import Weights
from vlachunk.text.checkpoint import find_text_model_folder
from vlachunk.training.dataset import Dataset, FrameValues, spans, spread
from vlachunk.training.recipe import TrainRecipe
from vlachunk.training.store import Columns, ProcessGroup, Store, build_store

MIN_STD = 1e-3
_SHARD_FRAMES = 256
_SEEN_AT_ONCE = 16
_ORIGINAL_WORDING_SHARE = 0.15
_TYPES = ("idefics3", "smolvlm")
_TEXT_NOISE = 0.8  # of the embeddings' spread; it stands in for wordings that training lacks
_SIDE_LOSS_WEIGHT = 0.25
_VIEWS_FOR_STATISTICS = 256
_INPUT_BASIS = 8
_OUTPUT_BASIS = 48
_REPLACED_SHARE = 0.2


def view_key(camera: str) -> str:
    return f"view.{camera}"


class Wordings:
    """Each task and its paraphrases."""

    def __init__(self, dataset: Dataset, embed_all: Callable[[Sequence[str]], Tensor]) -> None:
        groups = [dataset.paraphrases.get(task) or [task] for task in dataset.tasks]
        self.sentences = list(
            dict.fromkeys([*dataset.tasks, *(wording for group in groups for wording in group)])
        )
        row = {sentence: index for index, sentence in enumerate(self.sentences)}
        self.embeddings = embed_all(self.sentences).cpu()  # the tasks' own come first
        self._members = torch.tensor([row[sentence] for group in groups for sentence in group])
        self._sizes = torch.tensor([len(group) for group in groups])
        self._starts = self._sizes.cumsum(0) - self._sizes

    def draw(self, tasks: Tensor) -> Tensor:
        """Return a random wording for each task index [B], as indices of `sentences`."""
        other = self._members[self._starts[tasks] + (torch.rand(len(tasks)) * self._sizes[tasks]).long()]
        return torch.where(torch.rand(len(tasks)) < _ORIGINAL_WORDING_SHARE, tasks, other)


class StateScale:
    """The statistics of the state, without its outliers."""

    def __init__(self, states: np.ndarray) -> None:
        self._low, self._high = outlier_bounds(states)
        usual = np.where((self._low <= states) & (states <= self._high), states.astype(np.float64), np.nan)
        self.mean, std = (
            statistic(usual, axis=0).astype(np.float32) for statistic in (np.nanmean, np.nanstd)
        )
        self.std = std.clip(MIN_STD)
        self.is_still = std < MIN_STD

    def clipped(self, states: np.ndarray) -> np.ndarray:
        return np.where(self.is_still, self.mean, states.clip(self._low, self._high))


def store_examples(
    group: ProcessGroup,
    dataset: Dataset,
    config: PolicyConfig,
    tokenizer: ActionTokenizer,
    backbone: Backbone | None,
    key: str,
) -> Store:
    """Store each frame's `state`, `tokens`, `side_labels` and `task`, and each camera's `view_key`."""
    scale = StateScale(dataset.sample.states)

    @torch.no_grad()
    def views(images: list[np.ndarray]) -> np.ndarray:
        pixels = np.stack([resized(image, config.architecture) for image in images])
        if backbone is None:
            return pixels
        seen = backbone.encode_images(
            torch.from_numpy(pixels).to(group.device), has_fast_bfloat16(group.device)
        )
        return seen.half().cpu().numpy()

    def compute(span: range) -> Columns:
        numbers = dataset.numbers(span)
        frames = (read_observation(observation, config)[0] for observation, _ in dataset.requests(span))
        parts = [
            {name: views([frame[name] for frame in some]) for name in config.cameras}
            for some in batched(frames, _SEEN_AT_ONCE)
        ]
        return {
            "state": scale.clipped(numbers.states),
            "tokens": tokenizer.encode(numbers.chunks, numbers.states).astype(np.int16),
            "side_labels": numbers.side_labels,
            "task": numbers.tasks,
            **{view_key(name): np.concatenate([part[name] for part in parts]) for name in config.cameras},
        }

    return build_store(group, "frames", key, spans(dataset.count, _SHARD_FRAMES), compute)


@dataclass(frozen=True)
class Pretrained:
    config: BackboneConfig
    tokenizer_json: str
    frozen_weights: Weights  # in their published precision
    frozen: Backbone
    text_tower: nn.Module


def load_pretrained(size: Architecture, device: torch.device) -> Pretrained:
    folder = find_text_model_folder(str(size.backbone), role="backbone")
    whole = read_model_config(folder)
    if whole.model_type not in _TYPES:
        raise CheckpointError(f"The backbone {size.backbone} is a {whole.model_type}, and not a SmolVLM.")
    text = whole.text_config
    if text.model_type != "llama" or not tuned_shape(text) or text.rope_parameters["rope_type"] != "default":
        raise CheckpointError(
            f"The text tower of {size.backbone} is no plain Llama, so it cannot be verified exactly."
        )
    with reading("tokenizer", folder):
        tokenizer_json = AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str()
    config = BackboneConfig(
        vision=_read_tower(VisionConfig, whole.vision_config),
        text=_read_tower(TextConfig, text, rope_theta=text.rope_parameters["rope_theta"]),
        scale_factor=whole.scale_factor,
        words=text.vocab_size,
        tokenizer_sha256=hashlib.sha256(tokenizer_json.encode()).hexdigest(),
    )
    side = size.image_size or 0
    step = config.token_pixels
    limit = config.vision.image_size
    if side % step or side > limit:
        raise InputError(
            f"For {size.backbone}, image_size is a multiple of {step} up to {limit}, not {side}."
        )
    with reading("weights", folder):
        checked = {"use_safetensors": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
        model, found = AutoModel.from_pretrained(folder, dtype="auto", **checked)
    require_every_tensor(found, folder)
    weights = {
        **prefixed("vision_model", model.vision_model.state_dict()),
        **prefixed("connector", model.connector.state_dict()),
        "words.weight": model.text_model.embed_tokens.weight.detach(),
    }
    del model.text_model.embed_tokens
    frozen = Backbone(config, tokenizer_json).loaded(weights, device, torch.float32)
    return Pretrained(config, tokenizer_json, weights, frozen, model.text_model.float())


def _read_tower[Tower: (VisionConfig, TextConfig)](
    kind: type[Tower], config: object, **known: float
) -> Tower:
    return kind.model_validate({name: getattr(config, name, None) for name in kind.model_fields} | known)


class EncoderStage(nn.Module):
    def __init__(
        self,
        config: PolicyConfig,
        examples: Store,
        sample: FrameValues,
        wordings: Wordings,
        device: torch.device,
    ) -> None:
        super().__init__()
        self._config = config
        self._examples = examples
        self._wordings = wordings
        self._device = device
        labels = sample.side_labels
        self._label_mean = torch.from_numpy(labels.mean(0))
        self._label_std = torch.from_numpy(labels.std(0).clip(MIN_STD))
        self.encoder = network.ObservationEncoder(config)
        self._set_statistics(StateScale(sample.states))
        self.head = nn.Linear(config.architecture.feature_size, config.chunk_tokens + labels.shape[1])
        self.to(device)

    def loss(self, batch_size: int) -> Tensor:
        rows = self._examples.draw(batch_size)
        chunks = rows["tokens"].to(self._device) / (self._config.architecture.bins - 1) * 2 - 1
        labels = ((rows["side_labels"] - self._label_mean) / self._label_std).to(self._device)
        predicted = self.head(self._encode(rows, _TEXT_NOISE)) / 4
        predicted_chunks, predicted_labels = predicted.split([chunks.shape[1], labels.shape[1]], dim=1)
        loss = smooth_l1_loss(predicted_chunks, chunks, beta=0.02)
        if labels.numel():
            loss = loss + _SIDE_LOSS_WEIGHT * smooth_l1_loss(predicted_labels, labels, beta=0.05)
        return loss

    @torch.no_grad()
    def features(self, span: range) -> Columns:
        """Return these frames' `features`, each for a random wording, and their `tokens`."""
        torch.manual_seed(span.start)
        rows = self._examples.take(span)
        return {"features": self._encode(rows, 0.0).cpu().numpy(), "tokens": rows["tokens"].numpy()}

    def _encode(self, rows: dict[str, Tensor], text_noise: float) -> Tensor:
        device = self._device
        views = {name: rows[view_key(name)].to(device) for name in self._config.cameras}
        text = self._wordings.embeddings[self._wordings.draw(rows["task"])].to(device)
        text = text + text_noise * self.encoder.text_std * torch.randn_like(text)
        return self.encoder(views, rows["state"].to(device), text, fast=has_fast_bfloat16(device))

    @torch.no_grad()
    def _set_statistics(self, scale: StateScale) -> None:
        encoder = self.encoder
        embeddings = self._wordings.embeddings
        encoder.state_mean.copy_(torch.from_numpy(scale.mean))
        encoder.state_std.copy_(torch.from_numpy(scale.std))
        encoder.text_mean.copy_(embeddings.mean(0))
        encoder.text_std.copy_(embeddings.std(0, correction=0).clamp(MIN_STD))
        # These weights get no gradient. Left at random, they would turn a still joint's jitter into noise.
        encoder.state_weights[:, torch.from_numpy(scale.is_still)] = 0
        for name, reader in zip(encoder.camera_names, encoder.cameras, strict=True):
            if isinstance(reader, network.TokenReader):
                rows = self._examples.take(spread(range(len(self._examples)), _VIEWS_FOR_STATISTICS))
                views = rows[view_key(name)].float()
                reader.mean.copy_(views.mean(0))
                reader.std.copy_(views.var(0, correction=0).mean(1, keepdim=True).sqrt().clamp(MIN_STD))


class DecoderStage(nn.Module):
    """The second stage. It trains `transformers`' Llama, whose weights our decoder then runs."""

    input_basis: Tensor
    output_basis: Tensor
    soft_labels: Tensor

    def __init__(
        self,
        config: PolicyConfig,
        recipe: TrainRecipe,
        rows: Store,
        device: torch.device,
        llama: Any = None,
    ) -> None:
        """Train on `rows` of `features` and `tokens`. Without `llama`, start from random weights."""
        super().__init__()
        bins = config.architecture.bins
        width = network.decoder_shape(config).hidden_size
        self._rows = rows
        self._device = device
        self._bins = bins
        self._joints = len(config.joints)
        self._noise_bins = recipe.token_noise_bins
        self.pretrained_rates: dict[str, float] = {}
        self.context = network.ContextProjection(config)
        self.llama = llama or _random_llama(config)
        # sdpa's backward pass is slow on a CPU.
        self.llama.set_attn_implementation("eager" if device.type == "cpu" else "sdpa")
        self.embed = nn.Linear(_INPUT_BASIS, width, bias=False)
        self.head = nn.Linear(width, _OUTPUT_BASIS, bias=False)
        self.register_buffer("input_basis", network.bin_basis(bins, _INPUT_BASIS), persistent=False)
        self.register_buffer("output_basis", network.bin_basis(bins, _OUTPUT_BASIS), persistent=False)
        apart = (torch.arange(bins) - torch.arange(bins)[:, None]) / recipe.label_smoothing_bins
        self.register_buffer("soft_labels", (-apart.square() / 2).softmax(-1), persistent=False)
        self.to(device)

    def loss(self, batch_size: int) -> Tensor:
        indices = torch.randint(len(self._rows), (batch_size,))
        rows = self._rows.take(indices)
        device = self._device
        tokens = rows["tokens"].long()
        noisy = self._corrupt(tokens).to(device)
        logits = self.logits(rows["features"].to(device), noisy, self._prefixes(indices))
        return cross_entropy(logits.flatten(0, 1), self.soft_labels[tokens.flatten().to(device)])

    def logits(self, features: Tensor, tokens: Tensor, prefixes: Sequence[Tensor] = ()) -> Tensor:
        """Return the logits [B, chunk_tokens, bins] for `tokens` [B, chunk_tokens], by teacher forcing."""
        inputs = pad(self.embed(self.input_basis[tokens[:, :-1]]), (0, 0, network.PROMPT_TOKENS, 0))
        inputs = inputs + self.context(features)
        places = torch.arange(network.PROMPT_TOKENS - 1, inputs.shape[1]).expand(len(inputs), -1)
        if prefixes:  # padding goes at the end, where no real token attends to it
            inputs = pad_sequence([torch.cat(parts) for parts in zip(prefixes, inputs, strict=True)], True)
            places = places + torch.tensor([len(prefix) for prefix in prefixes])[:, None]
        with torch.autocast(self._device.type, torch.bfloat16, enabled=has_fast_bfloat16(self._device)):
            hidden = self.llama(inputs_embeds=inputs, use_cache=False).last_hidden_state
        return self.head(hidden[torch.arange(len(hidden))[:, None], places].float()) @ self.output_basis.T

    @torch.no_grad()
    def export(self) -> Weights:
        """Return the context's and the decoder's weights, with both tables expanded over the bins."""
        return {
            **prefixed("context", self.context.state_dict()),
            **prefixed("decoder.model", self.llama.state_dict()),
            "decoder.model.embed_tokens.weight": self.embed(self.input_basis),
            "decoder.lm_head.weight": self.output_basis @ self.head.weight,
        }

    def _prefixes(self, indices: Tensor) -> Sequence[Tensor]:
        return ()

    def _corrupt(self, tokens: Tensor) -> Tensor:
        """Make earlier tokens unreliable, so that the decoder trusts the observation over its own past.

        Part of the noise is shared by all of a joint's steps; otherwise averaging over them would undo it.
        """
        steps = tokens.unflatten(1, (-1, self._joints))
        noise = torch.randn(steps.shape) + torch.randn(len(steps), 1, self._joints)
        noisy = (steps + self._noise_bins * noise).round().clamp(0, self._bins - 1).long().flatten(1)
        return torch.where(torch.rand(tokens.shape) < _REPLACED_SHARE, noisy.roll(1, dims=0), noisy)


class TunedStage(DecoderStage):
    """The second stage with a backbone. It fine-tunes the text tower, which reads images and the task."""

    def __init__(
        self,
        config: PolicyConfig,
        recipe: TrainRecipe,
        rows: Store,
        device: torch.device,
        pretrained: Pretrained,
        examples: Store,
        wordings: Wordings,
    ) -> None:
        super().__init__(config, recipe, rows, device, pretrained.text_tower)
        self._cameras = list(config.cameras)
        self._examples = examples
        self._wordings = wordings
        self._prefix = pretrained.frozen.prefix
        self.pretrained_rates = {"llama.": recipe.backbone_rate}
        self._is_lora = recipe.fine_tuning == "lora"
        if self._is_lora:
            from peft import LoraConfig, LoraModel

            lora = LoraConfig(r=recipe.lora_rank, lora_alpha=recipe.lora_rank, target_modules=r".*_proj")
            self.llama = LoraModel(self.llama, lora, "default")

    def export(self) -> Weights:
        if self._is_lora:
            self.llama = self.llama.merge_and_unload()
            self._is_lora = False
        return super().export()

    def _prefixes(self, indices: Tensor) -> Sequence[Tensor]:
        rows = self._examples.take(indices)
        wordings = self._wordings
        return [
            self._prefix([rows[view_key(name)][row] for name in self._cameras], wordings.sentences[wording])
            for row, wording in enumerate(wordings.draw(rows["task"]).tolist())
        ]


def _random_llama(config: PolicyConfig) -> LlamaModel:
    shape = asdict(network.decoder_shape(config))
    rope = {"rope_type": "default", "rope_theta": shape.pop("rope_theta")}
    llama = LlamaModel(LlamaConfig(**shape, rope_parameters=rope))
    del llama.embed_tokens
    return llama
