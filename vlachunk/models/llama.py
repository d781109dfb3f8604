"""A Llama-family decoder for inference, tuned for few operations a pass.

It takes weights under the names that `transformers` gives them in `LlamaForCausalLM`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu


@dataclass(frozen=True)
class LlamaShape:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rope_theta: float = 10000.0
    rms_norm_eps: float = 1e-6

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        width, inner = self.hidden_size, self.intermediate_size
        key_width = self.num_key_value_heads * self.head_size
        layer = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (key_width, width),
            "self_attn.v_proj": (key_width, width),
            "self_attn.o_proj": (width, width),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
        return {
            "model.embed_tokens.weight": (self.vocab_size, width),
            **{
                f"model.layers.{index}.{name}.weight": shape
                for index in range(self.num_hidden_layers)
                for name, shape in layer.items()
            },
            "model.norm.weight": (width,),
            "lm_head.weight": (self.vocab_size, width),
        }


class KvCache:
    """Keys and values, allocated once and written by position, so that rolling back only sets a length."""

    def __init__(self, shape: LlamaShape, rows: int, capacity: int, like: Tensor) -> None:
        self.capacity = capacity
        self.lengths = [0] * rows
        # One spare position takes the writes of padding that would fall past the end.
        heads, size, slots = shape.num_key_value_heads, shape.head_size, capacity + 1
        store = like.new_zeros(shape.num_hidden_layers, rows, slots, 2 * heads, size)
        self.slots = store.flatten(1, 2).unbind()  # a layer: [rows * slots, 2 * heads, size]
        self.keys, self.values = store.transpose(2, 3).chunk(2, dim=2)  # [layers, rows, heads, slots, size]
        self.positions = torch.arange(slots, device=like.device)
        self.row_starts = torch.arange(rows, device=like.device)[:, None] * slots

        frequencies = shape.rope_theta ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
        angles = torch.arange(slots)[:, None, None] * frequencies
        self.cos = torch.cat([angles.cos(), angles.cos()], dim=-1).to(like)  # [slots, 1, size]
        self.sin = torch.cat([-angles.sin(), angles.sin()], dim=-1).to(like)


class _Layer(NamedTuple):
    """Matrices [in, out], each with the weight of the norm before it folded in."""

    qkv: Tensor
    attention_out: Tensor
    gate_up: Tensor
    down: Tensor


class Llama:
    def __init__(
        self, shape: LlamaShape, weight: Callable[[str], Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        """`weight` fetches one tensor by name, so that a large model is never in memory twice."""
        self.shape = shape
        precise = torch.promote_types(dtype, torch.float32)
        # On a CPU, rms_norm is a chain of slow operations; dividing by the length takes three.
        self._divides_by_length = device.type == "cpu" and dtype == precise
        self._length_floor = torch.tensor(shape.hidden_size * shape.rms_norm_eps, dtype=precise).sqrt()
        norm_scale = shape.hidden_size**0.5 if self._divides_by_length else 1.0

        def matrix(prefix: str, *names: str, norm: str | None = None, dtype: torch.dtype = dtype) -> Tensor:
            joined = torch.cat([weight(f"{prefix}{name}.weight").to(device, precise) for name in names])
            if norm:
                joined *= weight(f"{prefix}{norm}.weight").to(device, precise) * norm_scale
            return joined.to(dtype).T.contiguous()

        self.embeddings = weight("model.embed_tokens.weight").to(device, dtype)
        self._layers = [
            _Layer(
                matrix(
                    at, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", norm="input_layernorm"
                ),
                matrix(at, "self_attn.o_proj"),
                matrix(at, "mlp.gate_proj", "mlp.up_proj", norm="post_attention_layernorm"),
                matrix(at, "mlp.down_proj"),
            )
            for at in (f"model.layers.{index}." for index in range(shape.num_hidden_layers))
        ]
        # A bfloat16 head would round neighbouring logits into exact ties.
        self._head = matrix("", "lm_head", norm="model.norm", dtype=precise)

    def new_cache(self, rows: int, capacity: int) -> KvCache:
        return KvCache(self.shape, rows, capacity, like=self.embeddings)

    def forward(
        self,
        inputs: Tensor,
        positions: Tensor,
        cache: KvCache,
        rows: Tensor | None = None,
        window: int | None = None,
        masked: bool = True,
    ) -> Tensor:
        """Features [B, T, width], before the final norm, of embeddings [B, T, width] at positions [B, T].

        With the defaults, no shape depends on a value and nothing is read back to the host, so a CUDA graph
        can capture the pass. Eager callers save work by naming the cache's `rows` [B] in use, the `window` of
        positions that can be seen, and `masked=False` if every token sees that whole window.
        """
        batch, count, width = inputs.shape
        heads, key_heads, size = (
            self.shape.num_attention_heads,
            self.shape.num_key_value_heads,
            self.shape.head_size,
        )
        keys, values = cache.keys[:, :, :, :window].unbind(), cache.values[:, :, :, :window].unbind()
        slots = ((cache.row_starts if rows is None else cache.row_starts[rows]) + positions).view(-1)
        flat_positions = positions.reshape(-1)
        cos, sin = cache.cos.index_select(0, flat_positions), cache.sin.index_select(0, flat_positions)
        mask = None
        if masked:
            ahead = cache.positions[:window] > positions[:, None, :, None]
            mask = inputs.new_zeros(ahead.shape).masked_fill_(ahead, -torch.inf)

        x = inputs.reshape(-1, width)
        for layer, store, key, value in zip(self._layers, cache.slots, keys, values, strict=True):
            qkv = torch.mm(self._normalize(x), layer.qkv).view(-1, heads + 2 * key_heads, size)
            rotary = qkv.narrow(1, 0, heads + key_heads)
            swapped = rotary.roll(size // 2, -1)
            rotary.mul_(cos).addcmul_(swapped, sin)
            store.index_copy_(0, slots, qkv.narrow(1, heads, 2 * key_heads))
            query = qkv.narrow(1, 0, heads).view(batch, count, heads, size).transpose(1, 2)
            if rows is not None:
                key, value = key[rows], value[rows]
            attended = scaled_dot_product_attention(query, key, value, mask, enable_gqa=heads != key_heads)
            x = torch.addmm(x, attended.transpose(1, 2).reshape(-1, width), layer.attention_out)
            gate, up = torch.mm(self._normalize(x), layer.gate_up).chunk(2, dim=-1)
            x = torch.addmm(x, silu(gate).mul_(up), layer.down)
        return x.view(batch, count, width)

    def logits(self, features: Tensor) -> Tensor:
        """[n, width] to [n, vocabulary], in float32 at least."""
        return torch.mm(self._normalize(features.to(self._head.dtype)), self._head)

    def _normalize(self, x: Tensor) -> Tensor:
        if self._divides_by_length:
            return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self._length_floor)
        return rms_norm(x, x.shape[-1:], eps=self.shape.rms_norm_eps)
