"""Second stage: teach the decoder to write the chunk's tokens from the frozen encoder's features."""

from dataclasses import asdict

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from transformers import LlamaConfig, LlamaModel

from vlachunk.policy.action_tokens import bin_basis
from vlachunk.policy.checkpoint import Weights, prefixed
from vlachunk.policy.config import PolicyConfig
from vlachunk.policy.network import PROMPT_TOKENS, Context, decoder_shape
from vlachunk.training.fitting import has_fast_bfloat16
from vlachunk.training.recipe import TrainRecipe

_INPUT_BASIS, _OUTPUT_BASIS = 8, 48
_REPLACED_SHARE = 0.2


class DecoderStage(nn.Module):
    """Trains `transformers`' Llama, whose weights the tuned decoder then runs."""

    input_basis: Tensor
    output_basis: Tensor
    soft_labels: Tensor

    def __init__(
        self,
        config: PolicyConfig,
        recipe: TrainRecipe,
        features: Tensor,
        tokens: Tensor,
        device: torch.device,
    ) -> None:
        super().__init__()
        size = config.architecture
        self._features, self._tokens, self._device = features, tokens, device
        self._bins, self._joints, self._noise_bins = size.bins, len(config.joints), recipe.token_noise_bins
        self.context = Context(config)
        shape = asdict(decoder_shape(config))
        rope = {"rope_type": "default", "rope_theta": shape.pop("rope_theta")}
        attention = "eager" if device.type == "cpu" else "sdpa"  # sdpa's backward pass is slow on a CPU
        self.llama = LlamaModel(
            LlamaConfig(**shape, rope_parameters=rope, use_cache=False, attn_implementation=attention)
        )
        del self.llama.embed_tokens
        self.embed = nn.Linear(_INPUT_BASIS, size.hidden_size, bias=False)
        self.head = nn.Linear(size.hidden_size, _OUTPUT_BASIS, bias=False)
        self.register_buffer("input_basis", bin_basis(size.bins, _INPUT_BASIS), persistent=False)
        self.register_buffer("output_basis", bin_basis(size.bins, _OUTPUT_BASIS), persistent=False)
        apart = (torch.arange(size.bins) - torch.arange(size.bins)[:, None]) / recipe.label_smoothing_bins
        self.register_buffer("soft_labels", (-apart.square() / 2).softmax(-1), persistent=False)
        self.to(device)

    def loss(self, batch_size: int) -> Tensor:
        indices = torch.randint(len(self._tokens), (batch_size,))
        tokens = self._tokens[indices]
        logits = self.logits(self._features[indices].to(self._device), self._corrupt(tokens).to(self._device))
        return cross_entropy(logits.flatten(0, 1), self.soft_labels[tokens.flatten().to(self._device)])

    def logits(self, features: Tensor, tokens: Tensor) -> Tensor:
        """For each of tokens [B, chunk_tokens], its logits given those before it: [B, chunk_tokens, bins]."""
        embedded = pad(self.embed(self.input_basis[tokens[:, :-1]]), (0, 0, PROMPT_TOKENS, 0))
        with torch.autocast(self._device.type, torch.bfloat16, enabled=has_fast_bfloat16(self._device)):
            hidden = self.llama(inputs_embeds=embedded + self.context(features)).last_hidden_state
        return self.head(hidden[:, PROMPT_TOKENS - 1 :].float()) @ self.output_basis.T

    @torch.no_grad()
    def export(self) -> Weights:
        """The context's and the decoder's weights, with both tables over the bins written out."""
        return {
            **prefixed("context", self.context.state_dict()),
            **prefixed("decoder.model", self.llama.state_dict()),
            "decoder.model.embed_tokens.weight": self.embed(self.input_basis),
            "decoder.lm_head.weight": self.output_basis @ self.head.weight,
        }

    def _corrupt(self, tokens: Tensor) -> Tensor:
        """Make earlier tokens unreliable, so that the decoder trusts the observation over its own past.

        Part of the noise is shared by all of a joint's steps; otherwise averaging over them would undo it.
        """
        steps = tokens.unflatten(1, (-1, self._joints))
        noise = torch.randn(steps.shape) + torch.randn(len(steps), 1, self._joints)
        noisy = (steps + self._noise_bins * noise).round().clamp(0, self._bins - 1).long().flatten(1)
        return torch.where(torch.rand(tokens.shape) < _REPLACED_SHARE, noisy.roll(1, dims=0), noisy)
