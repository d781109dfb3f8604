"""A Llama-family decoder for inference, tuned for few operations a pass.

It takes weights under the names that `transformers` gives them in `LlamaForCausalLM`.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from vlachunk.models.kernels.backend import Backend, LayerWeights
from vlachunk.models.linear import KERNELS, TOKEN_ROWS, Linear

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_MAX_PACKING_THREADS = 4  # each holds a few float32 copies of a matrix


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
    head_dim: int | None = None
    qkv_bias: bool = False
    rope_frequencies: tuple[float, ...] | None = None  # radians a position, in place of `rope_theta`'s

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def qkv_width(self) -> int:
        return (self.num_attention_heads + 2 * self.num_key_value_heads) * self.head_size

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        width = self.hidden_size
        inner = self.intermediate_size
        query_width = self.num_attention_heads * self.head_size
        key_width = self.num_key_value_heads * self.head_size
        qkv = dict(zip(_QKV, (query_width, key_width, key_width), strict=True))
        layer = {
            "input_layernorm.weight": (width,),
            **{f"{name}.weight": (out, width) for name, out in qkv.items()},
            **{f"{name}.bias": (out,) for name, out in qkv.items() if self.qkv_bias},
            "self_attn.o_proj.weight": (width, query_width),
            "post_attention_layernorm.weight": (width,),
            "mlp.gate_proj.weight": (inner, width),
            "mlp.up_proj.weight": (inner, width),
            "mlp.down_proj.weight": (width, inner),
        }
        return {
            "model.embed_tokens.weight": (self.vocab_size, width),
            **{
                f"model.layers.{index}.{name}": shape
                for index in range(self.num_hidden_layers)
                for name, shape in layer.items()
            },
            "model.norm.weight": (width,),
            "lm_head.weight": (self.vocab_size, width),
        }

    def rotation_angles(self, count: int) -> Tensor:
        """Return the rotary angles in radians, [count, head_size / 2]."""
        if self.rope_frequencies:
            # In float32, as `transformers` does: far into a text, its rounding would show in the logits.
            return torch.arange(count)[:, None] * torch.tensor(self.rope_frequencies, dtype=torch.float32)
        exponents = torch.arange(0, self.head_size, 2, dtype=torch.float64) / self.head_size
        return torch.arange(count)[:, None] * self.rope_theta**-exponents


class KvCache:
    """Keys and values, allocated once and written by position, so that rolling back only sets a length."""

    def __init__(self, shape: LlamaShape, rows: int, capacity: int, like: Tensor) -> None:
        self.capacity = capacity
        self.lengths = [0] * rows
        # A head's positions are adjacent, so that attention reads them in order.
        heads = shape.num_key_value_heads
        size = shape.head_size
        store = like.new_zeros(shape.num_hidden_layers, 2 * heads, rows, capacity, size)
        self.slots = store.flatten(2, 3).unbind()  # a layer: [2 * heads, rows * capacity, size]
        by_row = store.transpose(1, 2)
        self.keys, self.values = by_row.chunk(2, dim=2)  # [layers, rows, heads, capacity, size]
        self.positions = torch.arange(capacity, device=like.device)
        self.row_starts = torch.arange(rows, device=like.device)[:, None] * capacity

        angles = shape.rotation_angles(capacity)[:, None]
        self.cos = torch.cat([angles.cos(), angles.cos()], dim=-1).to(like)  # [capacity, 1, size]
        self.sin = torch.cat([-angles.sin(), angles.sin()], dim=-1).to(like)


class RowBlock(NamedTuple):
    """Adjacent rows of a cache that each read as many tokens, so that one call attends for them all."""

    first_row: int
    positions: Tensor  # [rows, tokens]
    window: int | None = None  # no token sees a position past this one
    masked: bool = True  # False if every token sees the whole window


class _Layer(NamedTuple):
    """A decoder layer's matmuls. Each includes the weight of the norm before it."""

    qkv: Linear
    attention_out: Linear
    gate_up: Linear
    down: Linear


class Llama:
    def __init__(
        self,
        shape: LlamaShape,
        weight: Callable[[str], Tensor],
        device: torch.device,
        dtype: torch.dtype,
        kernel: str = KERNELS[0],
    ) -> None:
        """Get each tensor by name from `weight`, on any thread, so that a model is never in memory twice."""
        self.shape = shape
        self._precise = precise = torch.promote_types(dtype, torch.float32)
        # On a CPU, rms_norm is a chain of slow operations; dividing by the length takes three.
        self._divides_by_length = device.type == "cpu" and dtype == precise
        self._length_floor = torch.tensor(shape.hidden_size * shape.rms_norm_eps, dtype=precise).sqrt()
        norm_scale = shape.hidden_size**0.5 if self._divides_by_length else 1.0

        def joined(prefix: str, names: Sequence[str], part: str = "weight") -> Tensor:
            return torch.cat([weight(f"{prefix}{name}.{part}") for name in names]).to(device, precise)

        def linear(prefix: str, names: Sequence[str], norm: str = "", dtype: torch.dtype = dtype) -> Linear:
            gain = joined(prefix, [norm]) * norm_scale if norm else None
            biases = [joined(prefix, names, "bias")] if shape.qkv_bias and names == _QKV else None
            weights = LayerWeights([joined(prefix, names)], biases, TOKEN_ROWS, gain=gain)
            return Backend(dtype, kernel).linear(weights)

        def layer(index: int) -> _Layer:
            at = f"model.layers.{index}."
            return _Layer(
                linear(at, _QKV, "input_layernorm"),
                linear(at, ["self_attn.o_proj"]),
                linear(at, ["mlp.gate_proj", "mlp.up_proj"], "post_attention_layernorm"),
                linear(at, ["mlp.down_proj"]),
            )

        # A bfloat16 head would round neighbouring logits into exact ties.
        self._head = linear("", ["lm_head"], "model.norm", precise)
        with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_PACKING_THREADS)) as pool:
            # Only a CPU packs, and several threads on mps can kill the process.
            apply = pool.map if device.type == "cpu" else map
            self._layers: list[_Layer] = list(apply(layer, range(shape.num_hidden_layers)))
        self.embeddings = weight("model.embed_tokens.weight").to(device, dtype)

    def new_cache(self, rows: int, capacity: int) -> KvCache:
        return KvCache(self.shape, rows, capacity, like=self.embeddings)

    def forward(self, inputs: Tensor, positions: Tensor, cache: KvCache) -> Tensor:
        """Return features [B, T, width] before the final norm, for embeddings like them at positions [B, T].

        No shape depends on a value and nothing is read back to the host, so a CUDA graph can capture it.
        """
        return self.forward_blocks(inputs.flatten(0, 1), [RowBlock(0, positions)], cache).view(inputs.shape)

    def forward_blocks(self, x: Tensor, blocks: Sequence[RowBlock], cache: KvCache) -> Tensor:
        """Return the features [n, width] for the embeddings [n, width] of the blocks' tokens, with no
        padding.
        """
        shape = self.shape
        heads = shape.num_attention_heads
        key_heads = shape.num_key_value_heads
        size = shape.head_size
        firsts = accumulate((block.positions.numel() for block in blocks), initial=0)
        views = [_BlockView(block, first, shape, cache) for block, first in zip(blocks, firsts, strict=False)]
        slots = join([view.slots for view in views])
        positions = join([block.positions.reshape(-1) for block in blocks])
        cos = cache.cos.index_select(0, positions)
        sin = cache.sin.index_select(0, positions)
        # One strided view stands for several, as a small model's pass is mostly the overhead of its calls.
        keys_and_values = (2 * key_heads, len(x), size), (size, shape.qkv_width, 1), heads * size

        for index, (layer, store) in enumerate(zip(self._layers, cache.slots, strict=True)):
            qkv = layer.qkv(self._normalize(x)).view(-1, heads + 2 * key_heads, size)
            rotary = qkv.narrow(1, 0, heads + key_heads)
            swapped = rotary.roll(size // 2, -1)
            rotary.mul_(cos).addcmul_(swapped, sin)
            store.index_copy_(1, slots, qkv.as_strided(*keys_and_values))
            x = layer.attention_out.add_to(x, join([view.attend(index, qkv) for view in views]))
            gate, up = layer.gate_up(self._normalize(x)).chunk(2, dim=-1)
            x = layer.down.add_to(x, silu(gate).mul_(up))
        return x

    def logits(self, features: Tensor) -> Tensor:
        """Turn features [n, width] into logits [n, vocabulary], in float32 at least."""
        return self._head(self._normalize(features.to(self._precise)))

    def _normalize(self, x: Tensor) -> Tensor:
        if self._divides_by_length:
            return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self._length_floor)
        return rms_norm(x, x.shape[-1:], eps=self.shape.rms_norm_eps)


class _BlockView:
    """A block's part of the cache and of a pass's queries, neither of which is copied."""

    def __init__(self, block: RowBlock, first_token: int, shape: LlamaShape, cache: KvCache) -> None:
        rows, count = block.positions.shape
        chosen = slice(block.first_row, block.first_row + rows)
        self.slots = (cache.row_starts[chosen] + block.positions).view(-1)
        self._keys = cache.keys[:, chosen, :, : block.window].unbind()
        self._values = cache.values[:, chosen, :, : block.window].unbind()
        self._mask = None
        if block.masked:
            ahead = cache.positions[: block.window] > block.positions[:, None, :, None]
            self._mask = cache.cos.new_zeros(ahead.shape).masked_fill_(ahead, -torch.inf)

        size = shape.head_size
        width = shape.qkv_width
        key_heads = shape.num_key_value_heads
        sharing = shape.num_attention_heads // key_heads
        self._tokens = rows * count
        self._has_one_token = count == 1
        self._repeats_keys = count > 1 and sharing > 1
        # CUDA's fused attention may refuse a mask beside shared keys, so a fixed-shape pass stacks its heads.
        self._stacked = None
        if self._repeats_keys and block.window is None and self._mask is not None:
            self._stacked = (rows, key_heads, sharing * count, size)
            self._repeats_keys = False
            self._mask = self._mask.repeat(1, 1, sharing, 1)
        if (
            self._has_one_token
        ):  # heads that share keys go as one head's queries, so that the keys are read once
            sizes = (rows, key_heads, sharing, size)
            strides = (width, sharing * size, size, 1)
        else:
            sizes = (rows, key_heads * sharing, count, size)
            strides = (count * width, size, width, 1)
        self._queries = sizes, strides, first_token * width

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        """Attend for the block, from the pass's [n, heads + 2 * key heads, size] to [m, heads * size]."""
        query = qkv.as_strided(*self._queries)
        key = self._keys[layer]
        value = self._values[layer]
        if self._stacked:
            attended = scaled_dot_product_attention(query.reshape(self._stacked), key, value, self._mask)
            attended = attended.reshape(query.shape)
        else:
            gqa = self._repeats_keys
            attended = scaled_dot_product_attention(query, key, value, self._mask, enable_gqa=gqa)
        return (attended if self._has_one_token else attended.transpose(1, 2)).reshape(self._tokens, -1)


def join(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors, without copying a lone one."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
