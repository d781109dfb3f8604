"""Second stage: teach the decoder to write the chunk's tokens from the frozen encoder's features."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaModel

from vlachunk.models.devices import has_fast_bfloat16
from vlachunk.policies.native.action_tokens import bin_basis
from vlachunk.policies.native.config import PolicyConfig
from vlachunk.policies.native.network import PROMPT_TOKENS, Context, decoder_shape
from vlachunk.policies.native.weights import prefixed
from vlachunk.policies.weights import Weights
from vlachunk.training.examples import Wordings, view_key
from vlachunk.training.pretrained import Pretrained
from vlachunk.training.recipe import TrainRecipe
from vlachunk.training.store import Store

_INPUT_BASIS, _OUTPUT_BASIS = 8, 48
_REPLACED_SHARE = 0.2


class DecoderStage(nn.Module):
    """Trains `transformers`' Llama, whose weights the tuned decoder then runs."""

    input_basis: Tensor
    output_basis: Tensor
    soft_labels: Tensor

    def __init__(
        self, config: PolicyConfig, recipe: TrainRecipe, rows: Store, device: torch.device, llama: Any = None
    ) -> None:
        """`rows` have `features` and `tokens`. Without `llama`, the decoder starts at random."""
        super().__init__()
        bins, width = config.architecture.bins, decoder_shape(config).hidden_size
        self._rows, self._device = rows, device
        self._bins, self._joints, self._noise_bins = bins, len(config.joints), recipe.token_noise_bins
        self.own_rates: dict[str, float] = {}
        self.context = Context(config)
        self.llama = llama or _random_llama(config)
        # sdpa's backward pass is slow on a CPU.
        self.llama.set_attn_implementation("eager" if device.type == "cpu" else "sdpa")
        self.embed = nn.Linear(_INPUT_BASIS, width, bias=False)
        self.head = nn.Linear(width, _OUTPUT_BASIS, bias=False)
        self.register_buffer("input_basis", bin_basis(bins, _INPUT_BASIS), persistent=False)
        self.register_buffer("output_basis", bin_basis(bins, _OUTPUT_BASIS), persistent=False)
        apart = (torch.arange(bins) - torch.arange(bins)[:, None]) / recipe.label_smoothing_bins
        self.register_buffer("soft_labels", (-apart.square() / 2).softmax(-1), persistent=False)
        self.to(device)

    def loss(self, batch_size: int) -> Tensor:
        indices = torch.randint(len(self._rows), (batch_size,))
        rows, device = self._rows.take(indices), self._device
        tokens = rows["tokens"].long()
        logits = self.logits(
            rows["features"].to(device), self._corrupt(tokens).to(device), self._prefixes(indices)
        )
        return cross_entropy(logits.flatten(0, 1), self.soft_labels[tokens.flatten().to(device)])

    def logits(self, features: Tensor, tokens: Tensor, prefixes: Sequence[Tensor] = ()) -> Tensor:
        """For each of tokens [B, chunk_tokens], its logits given those before it: [B, chunk_tokens, bins]."""
        inputs = pad(self.embed(self.input_basis[tokens[:, :-1]]), (0, 0, PROMPT_TOKENS, 0))
        inputs = inputs + self.context(features)
        places = torch.arange(PROMPT_TOKENS - 1, inputs.shape[1]).expand(len(inputs), -1)
        if prefixes:  # padding goes at the end, where no real token attends to it
            inputs = pad_sequence([torch.cat(parts) for parts in zip(prefixes, inputs, strict=True)], True)
            places = places + torch.tensor([len(prefix) for prefix in prefixes])[:, None]
        with torch.autocast(self._device.type, torch.bfloat16, enabled=has_fast_bfloat16(self._device)):
            hidden = self.llama(inputs_embeds=inputs, use_cache=False).last_hidden_state
        return self.head(hidden[torch.arange(len(hidden))[:, None], places].float()) @ self.output_basis.T

    @torch.no_grad()
    def export(self) -> Weights:
        """The context's and the decoder's weights, with both tables over the bins written out."""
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
    """Fine-tunes a backbone's text tower, which first reads the images and the instruction in its own way."""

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
        self._cameras, self._examples, self._wordings = list(config.cameras), examples, wordings
        self._prefix = pretrained.frozen.prefix
        self.own_rates = {"llama.": recipe.backbone_rate}
        self._is_lora = recipe.fine_tuning == "lora"
        if self._is_lora:
            from peft import LoraConfig, LoraModel

            lora = LoraConfig(r=recipe.lora_rank, lora_alpha=recipe.lora_rank, target_modules=r".*_proj")
            self.llama = LoraModel(self.llama, lora, "default")

    def export(self) -> Weights:
        if self._is_lora:
            self.llama, self._is_lora = self.llama.merge_and_unload(), False
        return super().export()

    def _prefixes(self, indices: Tensor) -> Sequence[Tensor]:
        rows, wordings = self._examples.take(indices), self._wordings
        return [
            self._prefix([rows[view_key(name)][row] for name in self._cameras], wordings.sentences[wording])
            for row, wording in enumerate(wordings.draw(rows["task"]).tolist())
        ]


def _random_llama(config: PolicyConfig) -> LlamaModel:
    shape = asdict(decoder_shape(config))
    rope = {"rope_type": "default", "rope_theta": shape.pop("rope_theta")}
    llama = LlamaModel(LlamaConfig(**shape, rope_parameters=rope))
    del llama.embed_tokens
    return llama
