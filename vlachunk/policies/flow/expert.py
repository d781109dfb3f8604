"""The action expert, and the Euler steps from noise to actions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.models.kernels.operators import Kernels, Norm, Rotation
from vlachunk.models.linear import Linear
from vlachunk.policies.flow.backbone import HIDDEN, Prompt
from vlachunk.policies.flow.layers import Block, Heads
from vlachunk.policies.flow.timing import TimeInInput, TimeInNorms


class Context(NamedTuple):
    """All that the steps need of an observation."""

    memories: list[Tensor]  # for each of the expert's layers, [2, batch, heads, tokens, head size]
    visible: Tensor  # bool [batch, tokens]


class Rows(NamedTuple):
    """Consecutive rows of a chunk, with RTC's prefix for them. Without a prefix, `pull` is zero."""

    noise: Tensor  # [batch, rows, action size], like the next
    prefix: Tensor
    pull: Tensor  # [batch, rows, steps]: how hard each step is guided to the prefix
    held: Tensor | None  # bool [batch, rows]: those that are the prefix itself, for a policy trained so

    def part(self, start: int, end: int) -> "Rows":
        held = None if self.held is None else self.held[:, start:end]
        return Rows(self.noise[:, start:end], self.prefix[:, start:end], self.pull[:, start:end], held)


class ExpertLayer(NamedTuple):
    block: Block
    reads: int  # the backbone's layer whose keys and values it attends to
    # In cross-attention it projects those again, and its rows do not see each other.
    cross: tuple[Linear, Linear] | None = None


class _Sight(NamedTuple):
    """Where some rows lie and what they attend to, in self-attention and in cross-attention."""

    rotation: Rotation
    bias: Tensor
    cross_rotation: Rotation
    cross_bias: Tensor


type Earlier = list[list[Tensor]]
"""The keys and values of finished rows, at each step and in each layer that has any."""


@dataclass(frozen=True)
class Expert:
    timing: TimeInInput | TimeInNorms
    state_in: Linear | None  # pi0's state is a first row, which attends to no action
    layers: Sequence[ExpertLayer]
    action_out: Linear
    heads: Heads
    frequencies: Tensor
    is_causal: bool  # whether a row attends only to those before it
    kernels: Kernels

    def context(self, memories: list[Tensor], prompt: Prompt) -> Context:
        """From the backbone's keys and values. What is the same at every step is done here."""
        own = [self._projected(memories[layer.reads], layer.cross) for layer in self.layers]
        context = Context(own, prompt.positions != HIDDEN)
        return self._with_state(context, self.state_in(prompt.state)) if self.state_in else context

    def integrate(
        self, context: Context, rows: Rows, earlier: Earlier, start: int, is_last: bool = True
    ) -> tuple[Tensor, Earlier]:
        """The actions [batch, rows, action size] from row `start` on, and what the rows after them need.

        `earlier` is from the rows before. Nothing is kept if this `is_last`.
        """
        _, count, steps = rows.pull.shape
        sight = self._sight(context, start, count)
        memories = self._with_room(context, start + count)
        tokens = context.visible.shape[1]
        own = [each[:, :, :, tokens:] for each in memories if each.shape[3] > tokens]
        held = None if rows.held is None else rows.held[..., None]
        actions = rows.noise if held is None else torch.where(held, rows.prefix, rows.noise)
        written: Earlier = []
        for step in range(steps):
            if earlier and own:
                torch._foreach_copy_([each[:, :, :, :start] for each in own], earlier[step])
            x, norms = self.timing(actions.flatten(0, 1), step, steps, rows.held)
            velocity = self._velocity(x, norms, memories, sight).view(actions.shape)
            if not is_last:
                written.append([each.clone() for each in own])
            ending = torch.add(actions, velocity, alpha=step / steps - 1)
            velocity = torch.addcmul(velocity, ending - rows.prefix, rows.pull[..., step, None])
            actions = torch.add(actions, velocity, alpha=-1 / steps)
            actions = actions if held is None else torch.where(held, rows.prefix, actions)
        return actions, written

    def velocities(self, context: Context, noisy: Tensor, step: Tensor, steps: int) -> Tensor:
        """For one request's chunks [n, rows, action size], each at its own `step`, int64 [n], in one pass."""
        count, rows, _ = noisy.shape
        memories = [each.expand(-1, count, -1, -1, -1) for each in context.memories]
        context = Context(memories, context.visible.expand(count, -1))
        x, norms = self.timing(noisy.flatten(0, 1), step[:, None].expand(-1, rows).flatten(), steps, None)
        sight = self._sight(context, 0, rows)
        return self._velocity(x, norms, self._with_room(context, rows), sight).view(noisy.shape)

    def _sight(self, context: Context, start: int, count: int) -> _Sight:
        batch, device = len(context.visible), context.visible.device
        places = torch.arange(start, start + count, device=device).expand(batch, -1)
        sees = torch.arange(start + count, device=device) <= (
            places[..., None] if self.is_causal else start + count
        )
        shape = batch, count if self.is_causal else 1, -1
        visible = torch.cat([context.visible[:, None].expand(shape), sees.expand(shape)], -1)
        return _Sight(
            Rotation.at(context.visible.sum(1, keepdim=True) + places, self.frequencies),
            self.heads.bias(visible, self.kernels.dtype),
            Rotation.at(places, self.frequencies),  # these queries count from the chunk's start
            self.heads.bias(context.visible[:, None], self.kernels.dtype),
        )

    def _with_room(self, context: Context, rows: int) -> list[Tensor]:
        """The memories, with room for so many rows' keys and values in each layer that has its own."""
        pairs = zip(self.layers, context.memories, strict=True)
        return [memory if layer.cross else pad(memory, (0, 0, 0, rows)) for layer, memory in pairs]

    def _velocity(self, x: Tensor, norms: Sequence[Norm], memories: list[Tensor], sight: _Sight) -> Tensor:
        """[batch * rows, action size]"""
        self._run_layers(x, norms, memories, sight)
        return self.action_out(norms[-1](x))

    def _run_layers(self, x: Tensor, norms: Sequence[Norm], memories: list[Tensor], sight: _Sight) -> None:
        """On x [batch * rows, width], in place."""
        normed = self.kernels.norm(x, norms[0])
        for index, (block, _, cross) in enumerate(self.layers):
            rotation = sight.cross_rotation if cross else sight.rotation
            bias = sight.cross_bias if cross else sight.bias
            normed = block(x, normed, norms[2 * index : 2 * index + 3], rotation, memories[index], bias)

    def _projected(self, memory: Tensor, cross: tuple[Linear, Linear] | None) -> Tensor:
        if not cross:
            return memory.to(self.kernels.dtype)
        _, batch, heads, tokens, size = memory.shape
        flat = memory.transpose(2, 3).reshape(2, batch * tokens, -1).float()
        both = torch.stack([project(each) for project, each in zip(cross, flat.unbind(), strict=True)])
        return both.view(2, batch, tokens, heads, size).transpose(2, 3).to(self.kernels.dtype).contiguous()

    def _with_state(self, context: Context, x: Tensor) -> Context:
        assert isinstance(self.timing, TimeInInput)
        memories = self._with_room(context, 1)
        self._run_layers(x, self.timing.norms, memories, self._sight(context, 0, 1))
        return Context(memories, pad(context.visible, (0, 1), value=True))
