"""The layers of LeRobot's flow policies, as the engine's parts."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from vlachunk.errors import VlachunkError
from vlachunk.models.devices import has_fast_bfloat16
from vlachunk.models.linear import Joined, Linear, Stored, linear_for_rows
from vlachunk.policies.flow.backbone import Backbone
from vlachunk.policies.flow.layers import Block, Heads, Norm, tanh_gelu
from vlachunk.policies.flow.timing import TimeInInput
from vlachunk.policies.flow.vision import LayerNorm, VisionLayer
from vlachunk.policies.lerobot.widening import in_float32

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "gelu_pytorch_tanh": tanh_gelu}


class DeclinedError(VlachunkError):
    """Why the engine does not run a policy, whose own code then does."""


@dataclass(frozen=True)
class Part:
    """The vision tower, the backbone or the expert."""

    dtype: torch.dtype
    rows: int  # in a usual input


@dataclass(frozen=True)
class Reader:
    """If it `owns` the policy, it fuses and repacks each matrix, and frees LeRobot's. If not, it borrows."""

    device: torch.device
    dtype: torch.dtype | None  # None keeps each part's own, where the device is fast in it
    owns: bool

    def part(self, stored: torch.dtype, rows: int) -> Part:
        keeps = stored == torch.bfloat16 and has_fast_bfloat16(self.device)
        return Part(self.dtype or (stored if keeps else torch.float32), rows)

    def matrix(self, part: Part, *modules: Any) -> Linear:
        """One that gives the modules' outputs side by side."""
        pairs = list(map(_weight_and_bias, modules))
        if not self.owns:
            return Joined([Stored(*each) for each in pairs]) if len(pairs) > 1 else Stored(*pairs[0])
        weights, biases = zip(*pairs, strict=True)
        weight = torch.cat(weights) if len(pairs) > 1 else weights[0]
        matrix = linear_for_rows(
            weight, None if biases[0] is None else torch.cat(biases), part.dtype, part.rows
        )
        for module in modules:
            free_weights(module)
        return matrix

    def small(self, module: Any) -> Linear:
        """For float32 inputs."""
        return Stored(*_weight_and_bias(module))

    def block(self, part: Part, layer: Any, only_queries: bool = False) -> Block:
        attention, mlp = layer.self_attn, layer.mlp
        if (activation := mlp.config.hidden_act) not in _ACTIVATIONS:
            raise DeclinedError(f"the engine does not know the activation {activation}")
        memory = () if only_queries else (attention.k_proj, attention.v_proj)
        return Block(
            self.matrix(part, attention.q_proj, *memory),
            self.matrix(part, attention.o_proj),
            self.matrix(part, mlp.gate_proj, mlp.up_proj),
            self.matrix(part, mlp.down_proj),
            _ACTIVATIONS[activation],
        )

    def backbone(
        self,
        model: Any,
        layers: int,
        rows: int,
        norm: Callable[[Any], Norm],
        frequencies: Tensor,
        state_in: Any = None,
    ) -> Backbone:
        """Of a Llama's or a Gemma's first `layers`."""
        part, last = self.part(stored_dtype(model), rows), model.layers[layers - 1].self_attn
        return Backbone(
            model.embed_tokens.weight.detach(),
            state_in and self.small(state_in),
            [self.block(part, layer) for layer in model.layers[: layers - 1]],
            self.matrix(part, last.k_proj, last.v_proj),
            list(map(norm, norms_of(model)[: 2 * layers - 1])),
            heads_of(model),
            frequencies,
            part.dtype,
        )

    def time_in_input(self, flow: Any, norms: list[Norm]) -> TimeInInput:
        layers = flow.action_in_proj, flow.action_time_mlp_in, flow.action_time_mlp_out
        action_in, mix_in, mix_out = map(self.small, layers)
        return TimeInInput(
            action_in, mix_in, mix_out, (flow.config.min_period, flow.config.max_period), norms
        )

    def siglip(self, part: Part, tower: Any, embed_blank: Callable[[Any, Tensor], Tensor]) -> dict[str, Any]:
        """The shared fields of a `VisionTower`. `embed_blank` runs the tower's embeddings on an image."""
        if (activation := tower.config.hidden_act) != "gelu_pytorch_tanh":
            raise DeclinedError(f"the engine does not know the vision activation {activation}")
        embeddings = deepcopy(tower.embeddings).float().requires_grad_(False)

        @cache
        def places(height: int, width: int) -> Tensor:
            return embed_blank(embeddings, torch.zeros(1, 3, height, width, device=self.device))[
                0
            ].contiguous()

        return {
            "patch": tower.config.patch_size,
            "embed": Stored(embeddings.patch_embedding.weight.flatten(1).to(part.dtype), None),
            "places": places,
            "layers": [self._vision_layer(part, layer) for layer in tower.encoder.layers],
            "heads": tower.config.num_attention_heads,
            "norm": _layer_norm(tower.post_layernorm),
            "dtype": part.dtype,
        }

    def _vision_layer(self, part: Part, layer: Any) -> VisionLayer:
        attention = layer.self_attn
        return VisionLayer(
            _layer_norm(layer.layer_norm1),
            self.matrix(part, attention.q_proj, attention.k_proj, attention.v_proj),
            self.matrix(part, attention.out_proj),
            _layer_norm(layer.layer_norm2),
            self.matrix(part, layer.mlp.fc1),
            self.matrix(part, layer.mlp.fc2),
        )


def norms_of(model: Any) -> list[Any]:
    """A decoder's, in the order in which they run."""
    pairs = ((layer.input_layernorm, layer.post_attention_layernorm) for layer in model.layers)
    return [*(norm for pair in pairs for norm in pair), model.norm]


def heads_of(model: Any) -> Heads:
    return Heads(model.config.num_attention_heads, model.config.num_key_value_heads, model.config.head_dim)


def stored_dtype(model: Any) -> torch.dtype:
    return model.layers[0].mlp.down_proj.weight.dtype


def free_weights(module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.data = parameter.data.new_empty(0)


def _layer_norm(module: Any) -> LayerNorm:
    return LayerNorm(module.eps, module.weight.detach().float(), module.bias.detach().float())


def _weight_and_bias(module: Any) -> tuple[Tensor, Tensor | None]:
    if type(module) is nn.Linear:
        return module.weight.detach(), None if module.bias is None else module.bias.detach()
    # An adapted layer, such as LoRA's, is still a matrix, which its answers to the unit vectors spell out.
    with in_float32(module):
        answers = module(torch.eye(module.in_features + 1, module.in_features, device=module.weight.device))
    return (answers[:-1] - answers[-1]).T.contiguous(), None if module.bias is None else answers[-1].clone()
