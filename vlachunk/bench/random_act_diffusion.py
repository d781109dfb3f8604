"""What LeRobot's default ACT and Diffusion policies cost here, with random weights. It needs no LeRobot."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from vlachunk.bench.flow import CAMERAS, find_fault
from vlachunk.bench.inputs import random_requests
from vlachunk.bench.stages import BenchMode, StageRow, benchmark_stages
from vlachunk.models.devices import release_memory
from vlachunk.models.kernels.backend import (
    Backend,
    Convolution,
    ConvolutionWeights,
    GroupNorm,
    LayerWeights,
    Norm,
)
from vlachunk.models.kernels.choice import choose_backend
from vlachunk.models.linear import Linear, Stored
from vlachunk.models.resnet import ResidualBlock, ResNet
from vlachunk.policies.act import ActNetwork, ActStages, Attention, CameraEncoder, TransformerLayer
from vlachunk.policies.diffusion import network as diffusion
from vlachunk.policies.diffusion.sampler import DiffusionSampler
from vlachunk.policies.layout import ChunkLayout
from vlachunk.policies.schedules import DiffusionSchedule
from vlachunk.policies.stages import StageRunner, draw_noise, on_host
from vlachunk.types import STATE, Chunk, SceneObservation

_JOINTS = 6
_PIXELS = 480 * 640
_FEATURE_PIXELS = 15 * 20
_ACT_ROWS = 100
_ACT_WIDTH = 512
_ACT_HIDDEN = 3200
_HORIZON = 64
_DIFFUSION_ROWS = slice(1, 33)
_HISTORY = 2
_STEPS = 100
_KEYPOINTS = 32
_UNET_WIDTHS = (512, 1024, 2048)

type Predict = Callable[[dict[str, Tensor]], Tensor]
"""From the inputs of one request to its actions, [1, rows, joints]."""


def measure_random_policy(
    name: str, device: torch.device, dtype: torch.dtype | None, count: int, seed: int
) -> list[StageRow]:
    """Return a row for each way to run "act" or "diffusion". The baseline is torch's operators in float32.

    A row has a `fault` if its actions are not the baseline's, or its graphs were not captured.
    """
    release_memory(device)
    backend = choose_backend(device, torch.float32, dtype, has_convolutions=True)
    ways = {
        "torch, float32": (Backend(torch.float32), StageRunner(device, False)),
        f"exact, {backend.name}": (
            backend,
            StageRunner(device, device.type == "cuda", dtype != torch.float32),
        ),
    }
    build, history, played_rows = _POLICIES[name]
    modes: list[BenchMode] = []
    for label, (way_backend, runner) in ways.items():
        torch.manual_seed(seed)
        predict = build(_RandomLayers(way_backend, device), runner)
        modes.append(BenchMode(label, partial(_predict, predict, device, history), is_baseline=not modes))
    requests = random_requests(CAMERAS, np.zeros(_JOINTS, np.float32), count, seed)
    rows = benchmark_stages(modes, requests, seed, device, played_rows)
    if fault := find_fault(rows[-1], runner, [backend]):
        rows[-1]["fault"] = fault
    return rows


def _predict(
    predict: Predict, device: torch.device, history: int, observation: SceneObservation, _: str
) -> Chunk:
    inputs = {STATE: torch.from_numpy(observation["agent_pos"]).expand(history, -1).flatten()[None]}
    for key, frame in observation["pixels"].items():
        inputs[key] = (torch.from_numpy(frame).to(device) / 255).expand(history, -1, -1, -1).movedim(3, 1)
    return Chunk(predict(inputs)[0].numpy(force=True))


@dataclass(frozen=True)
class _RandomLayers:
    backend: Backend
    device: torch.device

    def weights(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device) / math.prod(shape[1:]) ** 0.5

    def small(self, inputs: int, outputs: int) -> Linear:
        return Stored(self.weights(outputs, inputs), None)

    def layer_weights(self, inputs: int, outputs: int, rows: int) -> LayerWeights:
        return LayerWeights([self.weights(outputs, inputs)], [self.weights(outputs) / 10], rows)

    def linear(self, inputs: int, outputs: int, rows: int) -> Linear:
        return self.backend.linear(self.layer_weights(inputs, outputs, rows))

    def convolution(
        self,
        inputs: int,
        outputs: int,
        kernel: tuple[int, int],
        pixels: int,
        stride: int = 1,
        has_relu: bool = False,
    ) -> Convolution:
        padding = kernel[0] // 2, kernel[1] // 2
        filters = self.weights(outputs, inputs, *kernel)
        weights = ConvolutionWeights(filters, self.weights(outputs) / 10, pixels, (stride, stride), padding)
        return self.backend.convolution(weights, has_relu)

    def ones(self, width: int) -> Tensor:
        return torch.ones(width, device=self.device)

    def resnet18(self, pixels: int) -> ResNet:
        stem = self.convolution(3, 64, (7, 7), pixels // 4, 2, has_relu=True)
        pixels //= 16
        blocks = []
        for inputs, outputs in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)):
            stride = outputs // inputs
            pixels //= stride**2
            first = self.convolution(inputs, outputs, (3, 3), pixels, stride, has_relu=True)
            second = self.convolution(outputs, outputs, (3, 3), pixels, has_relu=True)
            shortcut = self.convolution(inputs, outputs, (1, 1), pixels, stride) if stride > 1 else None
            blocks.append(ResidualBlock([first, second], shortcut))
        return ResNet(self.backend, stem, blocks)


def _random_act(layers: _RandomLayers, runner: StageRunner) -> Predict:
    width = _ACT_WIDTH
    tokens = 2 + len(CAMERAS) * _FEATURE_PIXELS
    norm = Norm(1e-5, layers.ones(width), 0 * layers.ones(width), is_centred=True)

    def attention(rows: int, attended: int) -> Attention:
        projections = (layers.linear(width, width, count) for count in (rows, attended, attended, rows))
        return Attention(layers.backend, 8, *projections)

    def layer(rows: int, cross_attention: Attention | None = None) -> TransformerLayer:
        up = layers.backend.activated(layers.layer_weights(width, _ACT_HIDDEN, rows), "relu")
        down = layers.linear(_ACT_HIDDEN, width, rows)
        return TransformerLayer(
            attention(rows, rows), cross_attention, up, down, [norm] * 3, is_pre_norm=False
        )

    positions = layers.weights(_FEATURE_PIXELS, width)
    resnet = layers.resnet18(len(CAMERAS) * _PIXELS)
    network = ActNetwork(
        layers.weights(width),
        {STATE: layers.small(_JOINTS, width)},
        layers.weights(2, width),
        CameraEncoder(list(CAMERAS), resnet, layers.linear(512, width, tokens), lambda *_: positions),
        [layer(tokens) for _ in range(4)],
        None,
        layers.weights(_ACT_ROWS, width),
        [layer(_ACT_ROWS, attention(_ACT_ROWS, tokens))],
        norm,
        layers.small(width, _JOINTS),
    )
    return ActStages(network, runner).encode


def _random_diffusion(layers: _RandomLayers, runner: StageRunner) -> Predict:
    def encoder() -> diffusion.KeypointEncoder:
        resnet = layers.resnet18(_HISTORY * _PIXELS)
        positions = layers.weights(_FEATURE_PIXELS, 2)
        out = layers.small(2 * _KEYPOINTS, 2 * _KEYPOINTS)
        return diffusion.KeypointEncoder(lambda x: x, resnet, layers.small(512, _KEYPOINTS), positions, out)

    encoders = [([key], encoder()) for key in CAMERAS]
    network = diffusion.DiffusionNetwork(_HISTORY, STATE, encoders, None, _random_unet(layers))
    stages = diffusion.DiffusionStages(network, runner)
    # An untrained network says nothing of how often guesses are right, so every step has a pass of its own.
    sampler = DiffusionSampler(on_host(stages), 1, "float32")
    alphas_cumprod = np.linspace(0.99, 0.01, _STEPS, dtype=np.float32)
    schedule = DiffusionSchedule(alphas_cumprod, np.arange(_STEPS)[::-1].copy(), True, True, 1.0)
    layout = ChunkLayout(_HORIZON, _JOINTS, _DIFFUSION_ROWS, schedule)

    def predict(inputs: Mapping[str, Tensor]) -> Tensor:
        actions, _ = sampler.sample(stages.encode(inputs), layout, draw_noise(layout, 1, layers.device))
        return torch.from_numpy(actions)

    return predict


def _random_unet(layers: _RandomLayers) -> diffusion.UNet:
    backend = layers.backend
    columns = 0

    def rows(width: int) -> int:
        return _HORIZON * _UNET_WIDTHS[0] // width

    def normed(inputs: int, outputs: int, rows: int) -> diffusion.NormedConvolution:
        norm = GroupNorm(8, 1e-5, layers.ones(outputs), 0 * layers.ones(outputs))
        return diffusion.NormedConvolution(layers.convolution(inputs, outputs, (1, 5), rows), norm)

    def block(inputs: int, outputs: int, rows: int) -> diffusion.FilmBlock:
        nonlocal columns
        columns += 2 * outputs
        shortcut = None if inputs == outputs else layers.convolution(inputs, outputs, (1, 1), rows)
        film = slice(columns - 2 * outputs, columns - outputs), slice(columns - outputs, columns)
        return diffusion.FilmBlock(
            backend, normed(inputs, outputs, rows), normed(outputs, outputs, rows), shortcut, *film
        )

    def two_blocks(inputs: int, outputs: int, rows: int) -> list[diffusion.FilmBlock]:
        return [block(inputs, outputs, rows), block(outputs, outputs, rows)]

    narrowest, *_, widest = _UNET_WIDTHS
    down = []
    for inputs, width in pairwise((_JOINTS, *_UNET_WIDTHS)):
        downsample = (
            None if width == widest else layers.convolution(width, width, (1, 3), rows(width) // 2, 2)
        )
        down.append(diffusion.Level(two_blocks(inputs, width, rows(width)), downsample))
    middle = two_blocks(widest, widest, rows(widest))
    up = []
    for inputs, width in pairwise(reversed(_UNET_WIDTHS)):
        upsample = diffusion.upsampling(
            backend, layers.weights(width, width, 4), layers.weights(width), rows(inputs)
        )
        up.append(diffusion.Level(two_blocks(2 * inputs, width, rows(inputs)), upsample))
    last = normed(narrowest, narrowest, _HORIZON)
    to_condition = layers.small(_HISTORY * (_JOINTS + len(CAMERAS) * 2 * _KEYPOINTS), columns)
    to_actions = layers.small(narrowest, _JOINTS)
    return diffusion.UNet(
        backend, down, middle, up, last, to_actions, layers.weights(_STEPS, columns), to_condition
    )


_POLICIES = {  # how to build each, the observations that it reads, and the actions that a robot plays
    "act": (_random_act, 1, _ACT_ROWS),
    "diffusion": (_random_diffusion, _HISTORY, _DIFFUSION_ROWS.stop - _DIFFUSION_ROWS.start),
}
