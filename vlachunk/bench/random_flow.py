"""A full-size SmolVLA or pi0.5 with random weights, for its cost alone. It needs only torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlachunk.models.kernels.backend import Backend, LayerWeights, Norm
from vlachunk.models.linear import Linear
from vlachunk.policies.flow.engine import FlowNetwork
from vlachunk.policies.flow.network import (
    DecoderLayer,
    Expert,
    ExpertLayer,
    Heads,
    LanguageModel,
    Letterbox,
    TimeEncoding,
    TimeInInput,
    TimeInNorms,
    VisionLayer,
    VisionTower,
    rotary_frequencies,
)

CHUNK_ROWS = 50
ACTION_SIZE = 32
STEPS = 10
VOCABULARY = 1000
_PERIODS = (0.004, 4.0)
_EPS = 1e-6


@dataclass(frozen=True)
class Stack:
    layers: int
    width: int
    hidden: int  # of its MLP


@dataclass(frozen=True)
class FlowSizes:
    vision: Stack
    vision_heads: int
    image: int  # pixels a side, like the next
    patch: int
    merge: int
    backbone: Stack
    expert: Stack
    heads: Heads
    words: int  # in a usual prompt
    max_words: int
    is_smolvla: bool


SIZES = {
    "smolvla": FlowSizes(
        Stack(12, 768, 3072),
        12,
        512,
        16,
        4,
        Stack(16, 960, 2560),
        Stack(16, 720, 2048),
        Heads(15, 5, 64),
        13,
        48,
        True,
    ),
    "pi05": FlowSizes(
        Stack(27, 1152, 4304),
        16,
        224,
        14,
        1,
        Stack(18, 2048, 16384),
        Stack(18, 1024, 4096),
        Heads(8, 1, 256),
        48,
        200,
        False,
    ),
}


@dataclass(frozen=True)
class RandomFlow:
    sizes: FlowSizes
    device: torch.device
    backend: Backend

    def network(self) -> FlowNetwork:
        sizes = self.sizes
        text = sizes.backbone
        heads = sizes.heads
        frequencies = rotary_frequencies(heads.size).to(self.device)
        backbone = LanguageModel(
            self._weights(VOCABULARY, text.width),
            self._small(ACTION_SIZE, text.width) if sizes.is_smolvla else None,
            [self._block(text, is_cross=False) for _ in range(text.layers - 1)],
            self._matrix(text.width, 2 * heads.keys * heads.size),
            self._norms(text)[:-2],
            heads,
            frequencies,
            self.backend,
        )
        expert = self._expert(frequencies)
        return FlowNetwork(self._vision(), backbone, expert, text.width**0.5, sizes.max_words)

    def _vision(self) -> VisionTower:
        sizes, (layers, width, hidden) = self.sizes, vars(self.sizes.vision).values()
        ones = torch.ones(width, device=self.device)
        norm = Norm(_EPS, ones, ones, is_centred=True)
        position_embeddings = self._weights((sizes.image // sizes.patch) ** 2, width).float()

        def weights(inputs: int, outputs: int) -> LayerWeights:
            return LayerWeights(
                [self._weights(outputs, inputs)], [self._weights(1, outputs)[0]], len(position_embeddings)
            )

        def matrix(inputs: int, outputs: int) -> Linear:
            return self.backend.linear(weights(inputs, outputs))

        def layer() -> VisionLayer:
            attention = matrix(width, 3 * width), matrix(width, width)
            up = self.backend.activated(weights(width, hidden), "gelu_pytorch_tanh")
            return VisionLayer(norm, *attention, norm, up, matrix(hidden, width))

        return VisionTower(
            Letterbox((sizes.image, sizes.image), centred=not sizes.is_smolvla),
            sizes.patch,
            matrix(3 * sizes.patch**2, width),
            lambda *_: position_embeddings,
            [layer() for _ in range(layers)],
            sizes.vision_heads,
            norm,
            sizes.merge,
            matrix(width * sizes.merge**2, sizes.backbone.width),
            1.0,
            self.backend,
        )

    def _expert(self, frequencies: Tensor) -> Expert:
        stack = self.sizes.expert
        heads = self.sizes.heads
        is_smolvla = self.sizes.is_smolvla
        width = stack.width
        kv_size = heads.keys * heads.size
        layers = []
        for index in range(stack.layers):
            is_cross = is_smolvla and index % 2 == 1
            cross = (self._small(kv_size, kv_size), self._small(kv_size, kv_size)) if is_cross else None
            layers.append(ExpertLayer(self._block(stack, is_cross), index, cross))
        action_in = self._small(ACTION_SIZE, width)
        last = self._small(width, width)
        timing: TimeEncoding
        if is_smolvla:
            time_in = self._small(2 * width, width)
            norms = self._norms(stack)
            timing = TimeInInput(action_in, width, _PERIODS, time_in, last, norms, ACTION_SIZE, self.device)
        else:
            modulations = [self._small(width, 3 * width) for _ in self._norms(stack)]
            time_in = self._small(width, width)
            timing = TimeInNorms(action_in, width, _PERIODS, time_in, last, modulations, _EPS)
        action_out = self._small(width, ACTION_SIZE)
        return Expert(timing, None, layers, action_out, heads, frequencies, is_smolvla, self.backend)

    def _block(self, stack: Stack, is_cross: bool) -> DecoderLayer:
        heads = self.sizes.heads
        gate_up = LayerWeights([self._weights(stack.hidden, stack.width) for _ in range(2)], None, CHUNK_ROWS)
        return DecoderLayer(
            self.backend,
            heads,
            self._matrix(stack.width, heads.size * (heads.queries + (0 if is_cross else 2 * heads.keys))),
            self._matrix(heads.size * heads.queries, stack.width),
            self.backend.activated(gate_up, "silu" if self.sizes.is_smolvla else "gelu_pytorch_tanh"),
            self._matrix(stack.hidden, stack.width),
        )

    def _norms(self, stack: Stack) -> list[Norm]:
        return [Norm(_EPS, torch.ones(stack.width, device=self.device))] * (2 * stack.layers + 1)

    def _matrix(self, inputs: int, outputs: int) -> Linear:
        return self.backend.linear(LayerWeights([self._weights(outputs, inputs)], None, CHUNK_ROWS))

    def _small(self, inputs: int, outputs: int) -> Linear:
        return Backend(torch.float32).linear(LayerWeights([self._weights(outputs, inputs)], None, CHUNK_ROWS))

    def _weights(self, rows: int, columns: int) -> Tensor:
        return torch.empty(rows, columns, dtype=torch.bfloat16, device=self.device).normal_(std=columns**-0.5)
