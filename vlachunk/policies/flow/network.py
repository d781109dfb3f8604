"""A flow policy's network: the vision tower, the language model, and the expert with its Euler steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad, silu

from vlachunk.models.kernels.backend import Activated, Backend, Norm, Rotation
from vlachunk.models.linear import Linear
from vlachunk.policies.schedules import EulerSchedule

_BIAS_ALIGNMENT = 16  # of its rows, or CUDA's fused attention copies it at every call
HIDDEN = -1  # the position of a token that nothing may attend to
type Periods = tuple[float, float]
"""The shortest and the longest of the sinusoids that encode a time."""


@dataclass(frozen=True)
class Heads:
    """The attention heads of a layer. Query head `i` reads key head `i % keys`.

    In that order, the queries that share a key head are its rows as they lie, so attention copies nothing.
    """

    queries: int
    keys: int
    size: int

    def reordered(self, weight: Tensor, dim: int) -> Tensor:
        """Reorder a weight's `dim` [queries * size] from the usual order, in which neighbours share a key
        head.
        """
        by_key_head = weight.unflatten(dim, (self.keys, -1, self.size))
        return by_key_head.transpose(dim, dim + 1).flatten(dim, dim + 2)

    def bias(self, visible: Tensor, dtype: torch.dtype) -> Tensor:
        """Return what attention adds to its scores, for a mask of bool [batch, rows or 1, keys]."""
        batch, rows, count = visible.shape
        group = self.queries // self.keys if rows > 1 else 1
        padded = -(-count // _BIAS_ALIGNMENT) * _BIAS_ALIGNMENT
        bias = visible.new_zeros((batch, rows, group, padded), dtype=dtype)
        bias[..., :count].masked_fill_(~visible[:, :, None], torch.finfo(dtype).min / 2)
        return bias.view(batch, 1, rows * group, padded)[..., :count]


@dataclass(frozen=True)
class DecoderLayer:
    """One decoder layer."""

    backend: Backend
    heads: Heads
    project: Linear  # to queries, and then keys and values if it has its own
    attention_out: Linear
    gate_up: Activated
    down: Linear

    def __call__(
        self,
        x: Tensor,
        normed: Tensor,
        norms: Sequence[Norm],
        rotation: Rotation,
        kv_cache: Tensor,
        bias: Tensor,
    ) -> Tensor:
        """Add to x [batch * rows, width] in place, and return the next layer's `normed`.

        `norms` are its own two and the next layer's first. `kv_cache` is the keys and values to attend to,
        [2, batch, heads, tokens, head size]. If it has its own, it writes them over the last tokens.
        """
        backend = self.backend
        heads = self.heads
        first, second, following = norms
        batch, rows = rotation.cos.shape[:2]
        projected = backend.project(self.project, normed).view(batch, rows, -1, heads.size)
        layer_caches = kv_cache[:, :, :, -rows:] if projected.shape[2] > heads.queries else None
        queries = backend.rotate(projected, rotation, layer_caches).reshape(batch, -1, heads.keys, heads.size)
        attended = backend.attend(queries.transpose(1, 2), kv_cache[0], kv_cache[1], bias)
        normed = backend.add_and_norm(x, self.attention_out, attended.reshape(len(x), -1), first, second)
        return backend.add_and_norm(x, self.down, self.gate_up(normed), second, following)


def rotary_frequencies(head_size: int) -> Tensor:
    """Return the rotary frequencies [head size / 2], at the usual base of 10,000."""
    return 1 / 10_000 ** (2 / head_size * torch.arange(head_size // 2))


class VisionLayer(NamedTuple):
    attention_norm: Norm
    project: Linear
    attention_out: Linear
    mlp_norm: Norm
    up: Activated
    down: Linear


@dataclass(frozen=True)
class Letterbox:
    """Fits a frame to the tower without distorting it, and fills the rest with black."""

    size: tuple[int, int] | None  # height and width; None leaves frames as they are
    centred: bool  # as pi0 does, which also clips. SmolVLA fills the top and the left

    def __call__(self, frames: Tensor) -> Tensor:
        """Turn frames [batch, 3, H, W], as uint8 or from 0 to 1, into float32 from -1 to 1."""
        frames = frames.float() / 255 if frames.dtype == torch.uint8 else frames.float()
        height, width = frames.shape[2:]
        if self.size and self.size != (height, width):
            shrink = max(width / self.size[1], height / self.size[0])
            frames = interpolate(frames, (int(height / shrink), int(width / shrink)), mode="bilinear")
            rows = self.size[0] - frames.shape[2]
            columns = self.size[1] - frames.shape[3]
            top, left = (rows // 2, columns // 2) if self.centred else (rows, columns)
            margins = (left, columns - left, top, rows - top)
            frames = pad(frames.clamp(0, 1) if self.centred else frames, margins)
        return frames * 2 - 1


@dataclass(frozen=True)
class VisionTower:
    letterbox: Letterbox
    patch: int  # pixels a side
    embed: Linear
    position_embeddings: Callable[
        [int, int], Tensor
    ]  # for an image's height and width, [patches, width] to add
    layers: Sequence[VisionLayer]
    heads: int
    norm: Norm
    merge: int  # patches a side that become one token
    connector: Linear
    scale: float
    backend: Backend

    def tokens(self, image: Tensor) -> int:
        return (image.shape[-2] // self.patch) * (image.shape[-1] // self.patch) // self.merge**2

    def __call__(self, images: Sequence[Tensor]) -> Tensor:
        """Encode each camera's images [batch, 3, H, W] as float32 [batch, all their tokens, width]."""
        if images[0].is_cpu:  # one image at a time stays in the caches
            seen = [torch.cat([self._encode_images(one) for one in camera.split(1)]) for camera in images]
        elif len({image.shape for image in images}) > 1:
            seen = list(map(self._encode_images, images))
        else:
            seen = list(self._encode_images(torch.cat(list(images))).chunk(len(images)))
        return torch.cat(seen, dim=1)

    def _encode_images(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        side = self.patch
        dtype = self.backend.dtype
        # A matmul and not a convolution, which CUDA would round to TF32.
        patches = images.to(dtype).unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5)
        position_embeddings = self.position_embeddings(height, width)
        embedded = self.embed(patches.reshape(count * len(position_embeddings), -1))
        x = (embedded.unflatten(0, (count, -1)) + position_embeddings).flatten(0, 1)
        self._transform(x, count)
        across = int(len(position_embeddings) ** 0.5) // self.merge
        merged = self.norm(x).to(dtype).view(count, across, self.merge, across, -1).transpose(2, 3)
        tokens = self.connector(merged.reshape(count * across**2, -1))
        return tokens.float().view(count, across**2, -1) * self.scale

    def _transform(self, x: Tensor, count: int) -> None:
        """Run the layers in place on the patches of `count` images, [count * patches, width]."""
        backend = self.backend
        norms = [*(layer.attention_norm for layer in self.layers), self.norm]
        normed = backend.norm(x, norms[0])
        for layer, following in zip(self.layers, norms[1:], strict=True):
            projected = backend.project(layer.project, normed).view(count, len(x) // count, 3, self.heads, -1)
            queries, keys, values = projected.permute(2, 0, 3, 1, 4)
            mixed = backend.attend(queries, keys, values, None).reshape(x.shape)
            normed = backend.add_and_norm(x, layer.attention_out, mixed, layer.attention_norm, layer.mlp_norm)
            normed = backend.add_and_norm(x, layer.down, layer.up(normed), layer.mlp_norm, following)


class PrefixTokens(NamedTuple):
    """The prompt. Its tokens are the images, the words, and then the state if the backbone reads it."""

    words: Tensor  # int64 [batch, words]
    word_scales: Tensor  # [words], for their embeddings
    positions: Tensor  # int64 [batch, tokens]
    state: Tensor  # [batch, state size]


@dataclass(frozen=True)
class LanguageModel:
    embeddings: Tensor  # [vocabulary, width]
    state_in: Linear | None  # SmolVLA's state is a last token, which no other attends to
    blocks: Sequence[DecoderLayer]
    last: Linear  # to the last layer's keys and values, as nothing reads its output
    norms: Sequence[Norm]  # two for each block, and one for `last`
    heads: Heads
    frequencies: Tensor
    backend: Backend

    def __call__(self, image_tokens: Tensor, prompt: PrefixTokens) -> list[Tensor]:
        """Return each layer's keys and values, [2, batch, heads, tokens, head size]."""
        words = torch.embedding(self.embeddings, prompt.words) * prompt.word_scales[:, None]
        state = [self.state_in(prompt.state)[:, None]] if self.state_in else []
        x = torch.cat([image_tokens, words, *state], 1)
        batch, tokens, _ = x.shape
        visible = prompt.positions[:, None] != HIDDEN
        if state:
            is_state = torch.arange(tokens, device=x.device) == tokens - 1
            visible = visible & (is_state[:, None] | ~is_state)
        shape = 2, batch, self.heads.keys, tokens, self.heads.size
        kv_caches = [x.new_empty(shape, dtype=self.backend.dtype) for _ in range(len(self.blocks) + 1)]
        x = x.flatten(0, 1)
        backend = self.backend
        rotation = Rotation.at(prompt.positions, self.frequencies)
        bias = self.heads.bias(visible, backend.dtype)
        normed = backend.norm(x, self.norms[0])
        for index, block in enumerate(self.blocks):
            normed = block(x, normed, self.norms[2 * index : 2 * index + 3], rotation, kv_caches[index], bias)
        projected = backend.project(self.last, normed).view(batch, tokens, -1, self.heads.size)
        backend.rotate(projected, rotation, kv_caches[-1])
        return kv_caches


@dataclass(eq=False)
class TimeEncoding:
    """Tells the expert the time. A subclass turns each time into a *code*, which its input reads."""

    _action_in: Linear
    _width: int
    _periods: Periods
    _tables: dict[int, Tensor] = field(default_factory=dict, init=False)

    def __call__(self, actions: Tensor, codes: Tensor) -> tuple[Tensor, Sequence[Norm]]:
        """Return the input [n, width] and the norms, for actions [n, size] and codes [n or 1, ...]."""
        raise NotImplementedError

    def codes(self, sinusoids: Tensor) -> Tensor:
        raise NotImplementedError

    def sinusoids(self, times: Tensor) -> Tensor:
        """Return float32 [n, width] for times [n]. It needs float64, so both are on the host."""
        shortest, longest = self._periods
        period = shortest * (longest / shortest) ** torch.linspace(
            0, 1, self._width // 2, dtype=torch.float64
        )
        angles = times[:, None] * (2 * torch.pi / period)
        return torch.cat([angles.sin(), angles.cos()], dim=1).float()

    def table(self, steps: int, device: torch.device) -> Tensor:
        """Return the codes [steps + 1, ...] for each step's time from 1 down, and then for 0."""
        if steps not in self._tables:
            times = torch.tensor([*map(EulerSchedule(steps).time, range(steps)), 0], dtype=torch.float32)
            self._tables[steps] = self.codes(self.sinusoids(times).to(device))
        return self._tables[steps]


@dataclass(eq=False)
class TimeInInput(TimeEncoding):
    """The time encoding of SmolVLA and pi0, in which a two-layer network mixes each action with the time.

    Up to its activation all is linear, so that is one small matrix for the action, and a bias for the time.
    """

    _mix_in: Linear
    _mix_out: Linear
    norms: Sequence[Norm]
    _action_size: int
    _device: torch.device

    def __post_init__(self) -> None:
        size = self._action_size
        embedded = self._action_in(torch.eye(size + 1, size).to(self._device))  # the last row is zero's
        mixed = self._mix_in(torch.cat([embedded, torch.zeros_like(embedded)], dim=1))
        self._embedded_zero = embedded[-1:]
        self._matrix = mixed[:-1] - mixed[-1]

    def __call__(self, actions: Tensor, codes: Tensor) -> tuple[Tensor, Sequence[Norm]]:
        return self._mix_out(silu(torch.addmm(codes, actions, self._matrix))), self.norms

    def codes(self, sinusoids: Tensor) -> Tensor:
        return self._mix_in(torch.cat([self._embedded_zero.expand_as(sinusoids), sinusoids], dim=1))


@dataclass(eq=False)
class TimeInNorms(TimeEncoding):
    """The time encoding of pi0.5, in which the time sets each norm's gain, shift and gate."""

    _time_in: Linear
    _time_out: Linear
    _modulations: Sequence[Linear]
    _eps: float

    def __call__(self, actions: Tensor, codes: Tensor) -> tuple[Tensor, Sequence[Norm]]:
        by_norm = codes[0] if len(codes) == 1 else codes.movedim(0, 2)
        return self._action_in(actions), [Norm(self._eps, gain, shift, gate) for gain, shift, gate in by_norm]

    def codes(self, sinusoids: Tensor) -> Tensor:
        """Return [n, norms, 3, width]."""
        condition = silu(self._time_out(silu(self._time_in(sinusoids))))
        codes = torch.stack([layer(condition) for layer in self._modulations], dim=1).unflatten(2, (3, -1))
        codes[:, :, 0] += 1
        return codes


class PrefixCache(NamedTuple):
    """All that the steps need of an observation."""

    kv_caches: list[Tensor]  # for each of the expert's layers, [2, batch, heads, tokens, head size]
    visible: Tensor  # bool [batch, tokens]


class NoisyRows(NamedTuple):
    """Consecutive rows of a chunk, with RTC's prefix for them. Without a prefix, `pull` is zero."""

    noise: Tensor  # [batch, rows, action size], like the next
    prefix: Tensor
    pull: Tensor  # [batch, rows, steps]: how hard each step is guided to the prefix
    held: Tensor | None  # bool [batch, rows]: those that are the prefix itself, for a policy trained so

    def part(self, start: int, end: int) -> "NoisyRows":
        held = None if self.held is None else self.held[:, start:end]
        return NoisyRows(self.noise[:, start:end], self.prefix[:, start:end], self.pull[:, start:end], held)


class ExpertLayer(NamedTuple):
    block: DecoderLayer
    reads: int  # the backbone's layer whose keys and values it attends to
    # In cross-attention it projects those again, and its rows do not see each other.
    cross: tuple[Linear, Linear] | None = None


class _AttentionInputs(NamedTuple):
    """Where some rows lie and what they attend to, in self-attention and in cross-attention."""

    rotation: Rotation
    bias: Tensor
    cross_rotation: Rotation
    cross_bias: Tensor


type PastKvCaches = list[list[Tensor]]
"""The keys and values of finished rows, at each step and in each layer that has any."""


@dataclass(frozen=True)
class Expert:
    timing: TimeEncoding
    state_in: Linear | None  # pi0's state is a first row, which attends to no action
    layers: Sequence[ExpertLayer]
    action_out: Linear
    heads: Heads
    frequencies: Tensor
    is_causal: bool  # whether a row attends only to those before it
    backend: Backend

    def context(self, kv_caches: list[Tensor], prompt: PrefixTokens) -> PrefixCache:
        """Build the steps' context from the backbone's keys and values, with all that no step changes."""
        layer_caches = [self._projected(kv_caches[layer.reads], layer.cross) for layer in self.layers]
        context = PrefixCache(layer_caches, prompt.positions != HIDDEN)
        return self._with_state(context, self.state_in(prompt.state)) if self.state_in else context

    def integrate(
        self, context: PrefixCache, rows: NoisyRows, earlier: PastKvCaches, start: int, is_last: bool = True
    ) -> tuple[Tensor, PastKvCaches]:
        """Return the actions [batch, rows, action size] from row `start` on, and what later rows need of
        them.

        `earlier` is from the rows before. Nothing is kept if this `is_last`.
        """
        _, count, steps = rows.pull.shape
        attention = self._attention_inputs(context, start, count)
        kv_caches = self._padded_caches(context, start + count)
        tokens = context.visible.shape[1]
        layer_caches = [cache[:, :, :, tokens:] for cache in kv_caches if cache.shape[3] > tokens]
        held = None if rows.held is None else rows.held[..., None]
        actions = rows.noise if held is None else torch.where(held, rows.prefix, rows.noise)
        table = self.timing.table(steps, actions.device)
        schedule = EulerSchedule(steps)
        written: PastKvCaches = []
        for step in range(steps):
            if earlier and layer_caches:
                torch._foreach_copy_([cache[:, :, :, :start] for cache in layer_caches], earlier[step])
            codes = table[step : step + 1]
            if held is not None:  # those rows have a clean action's time
                codes = table[torch.where(held.flatten(), steps, step)]
            x, norms = self.timing(actions.flatten(0, 1), codes)
            velocity = self._velocity(x, norms, kv_caches, attention).view(actions.shape)
            if not is_last:
                written.append([cache.clone() for cache in layer_caches])
            actions = schedule.advance(step, actions, velocity, rows.prefix, rows.pull[..., step, None])
            actions = actions if held is None else torch.where(held, rows.prefix, actions)
        return actions, written

    def velocities(self, context: PrefixCache, noisy: Tensor, times: Tensor) -> Tensor:
        """Run one pass on chunks [n, rows, action size], each with its own time's sinusoids [n, width]."""
        count, rows, _ = noisy.shape
        kv_caches = [cache.expand(-1, count, -1, -1, -1) for cache in context.kv_caches]
        context = PrefixCache(kv_caches, context.visible.expand(count, -1))
        codes = self.timing.codes(times)
        x, norms = self.timing(
            noisy.flatten(0, 1), codes[:, None].expand(-1, rows, *codes.shape[1:]).flatten(0, 1)
        )
        attention = self._attention_inputs(context, 0, rows)
        return self._velocity(x, norms, self._padded_caches(context, rows), attention).view(noisy.shape)

    def _attention_inputs(self, context: PrefixCache, start: int, count: int) -> _AttentionInputs:
        batch = len(context.visible)
        device = context.visible.device
        position_embeddings = torch.arange(start, start + count, device=device).expand(batch, -1)
        last = position_embeddings[..., None] if self.is_causal else start + count
        sees = torch.arange(start + count, device=device) <= (last)
        shape = batch, count if self.is_causal else 1, -1
        visible = torch.cat([context.visible[:, None].expand(shape), sees.expand(shape)], -1)
        return _AttentionInputs(
            Rotation.at(context.visible.sum(1, keepdim=True) + position_embeddings, self.frequencies),
            self.heads.bias(visible, self.backend.dtype),
            Rotation.at(position_embeddings, self.frequencies),  # these queries count from the chunk's start
            self.heads.bias(context.visible[:, None], self.backend.dtype),
        )

    def _padded_caches(self, context: PrefixCache, rows: int) -> list[Tensor]:
        """Return the KV caches, with room for so many rows in each self-attention layer."""
        pairs = zip(self.layers, context.kv_caches, strict=True)
        return [kv_cache if layer.cross else pad(kv_cache, (0, 0, 0, rows)) for layer, kv_cache in pairs]

    def _velocity(
        self, x: Tensor, norms: Sequence[Norm], kv_caches: list[Tensor], attention: _AttentionInputs
    ) -> Tensor:
        """Return the velocity [batch * rows, action size]."""
        self._run_layers(x, norms, kv_caches, attention)
        return self.action_out(norms[-1](x))

    def _run_layers(
        self, x: Tensor, norms: Sequence[Norm], kv_caches: list[Tensor], attention: _AttentionInputs
    ) -> None:
        """Run the layers in place on x [batch * rows, width]."""
        normed = self.backend.norm(x, norms[0])
        for index, (block, _, cross) in enumerate(self.layers):
            rotation = attention.cross_rotation if cross else attention.rotation
            bias = attention.cross_bias if cross else attention.bias
            normed = block(x, normed, norms[2 * index : 2 * index + 3], rotation, kv_caches[index], bias)

    def _projected(self, kv_cache: Tensor, cross: tuple[Linear, Linear] | None) -> Tensor:
        if not cross:
            return kv_cache.to(self.backend.dtype)
        _, batch, heads, tokens, size = kv_cache.shape
        flat = kv_cache.transpose(2, 3).reshape(2, batch * tokens, -1).float()
        both = torch.stack([project(part) for project, part in zip(cross, flat.unbind(), strict=True)])
        return both.view(2, batch, tokens, heads, size).transpose(2, 3).to(self.backend.dtype).contiguous()

    def _with_state(self, context: PrefixCache, x: Tensor) -> PrefixCache:
        assert isinstance(self.timing, TimeInInput)
        kv_caches = self._padded_caches(context, 1)
        self._run_layers(x, self.timing.norms, kv_caches, self._attention_inputs(context, 0, 1))
        return PrefixCache(kv_caches, pad(context.visible, (0, 1), value=True))
