"""Diffusion Policy's network: a keypoint encoder for each camera, and a U-Net over time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import mish, pad

from vlachunk.models.kernels.backend import Backend, Convolution, ConvolutionWeights, GroupNorm
from vlachunk.models.linear import Linear
from vlachunk.models.resnet import ResNet
from vlachunk.policies.stages import StageRunner, Stages


@dataclass(frozen=True)
class KeypointEncoder:
    """A ResNet, and a spatial softmax that finds where each of its keypoints lies."""

    resize_and_crop: Callable[[Tensor], Tensor]
    resnet: ResNet
    to_keypoints: Linear
    pixel_positions: Tensor  # [pixels of the features, 2]
    out: Linear

    def __call__(self, images: Tensor) -> Tensor:
        """Turn images [n, 3, H, W] into float32 features [n, 2 * keypoints]."""
        features = self.resnet(self.resize_and_crop(images))
        scores = self.to_keypoints(features.flatten(0, 2).float()).unflatten(0, (len(images), -1))
        return self.out((scores.mT.softmax(-1) @ self.pixel_positions).flatten(1)).relu_()


class NormedConvolution(NamedTuple):
    convolution: Convolution
    norm: GroupNorm


@dataclass(frozen=True)
class FilmBlock:
    """A residual block, whose hidden channels are shifted, and perhaps scaled, by the condition (FiLM)."""

    backend: Backend
    first: NormedConvolution
    second: NormedConvolution
    shortcut: Convolution | None  # where the block changes the number of channels
    scales: slice | None  # its columns of the condition, like the next
    shifts: slice

    def __call__(self, x: Tensor, condition: Tensor) -> Tensor:
        """Run on x [batch, 1, rows, channels], with a `condition` [batch, 1, 1, columns of all blocks]."""
        group_norm = self.backend.group_norm
        scale = condition[..., self.scales] if self.scales else None
        shift = condition[..., self.shifts]
        hidden = group_norm(self.first.convolution(x), self.first.norm, "mish", scale=scale, shift=shift)
        residual = self.shortcut(x) if self.shortcut else x
        return group_norm(self.second.convolution(hidden), self.second.norm, "mish", shift=residual)


class Level(NamedTuple):
    """The U-Net at one resolution."""

    blocks: Sequence[FilmBlock]
    resample: Callable[[Tensor], Tensor] | None


@dataclass(frozen=True)
class UNet:
    backend: Backend
    down: Sequence[Level]
    middle: Sequence[FilmBlock]
    up: Sequence[Level]
    last: NormedConvolution
    to_actions: Linear
    # Each block's FiLM layer is linear in the timestep's part and the observation's part, so they are split.
    timestep_conditions: Tensor  # float32 [training timesteps, columns of all blocks]
    to_condition: Linear

    def __call__(self, condition: Tensor, x: Tensor, timesteps: Tensor) -> Tensor:
        """Run on x [n, rows, joints], at int64 timesteps [n]. `condition` is [n or 1, columns]."""
        condition = (self.timestep_conditions[timesteps] + condition)[:, None, None]
        x = x[:, None].to(self.backend.dtype)
        skips = []
        for blocks, downsample in self.down:
            x = _run_blocks(blocks, x, condition)
            skips.append(x)
            x = downsample(x) if downsample else x
        x = _run_blocks(self.middle, x, condition)
        for blocks, upsample in self.up:
            x = _run_blocks(blocks, torch.cat([x, skips.pop()], dim=3), condition)
            x = upsample(x) if upsample else x
        x = self.backend.group_norm(self.last.convolution(x), self.last.norm, "mish")
        return self.to_actions(x.flatten(0, 2).float()).unflatten(0, (-1, x.shape[2]))


def _run_blocks(blocks: Sequence[FilmBlock], x: Tensor, condition: Tensor) -> Tensor:
    for block in blocks:
        x = block(x, condition)
    return x


def upsampling(backend: Backend, filters: Tensor, bias: Tensor, rows: int) -> Callable[[Tensor], Tensor]:
    """Return `ConvTranspose1d(kernel_size=4, stride=2, padding=1)`, for its filters [in, out, 4].

    Each two neighbouring input rows give the two output rows between them, which is an ordinary convolution.
    """
    by_output = filters.transpose(0, 1)
    both_rows = torch.cat([by_output[..., [2, 0]], by_output[..., [3, 1]]])[:, :, None]
    convolution = backend.convolution(ConvolutionWeights(both_rows, bias.repeat(2), rows, padding=(0, 1)))

    def upsample(x: Tensor) -> Tensor:
        return convolution(x).unflatten(3, (2, -1)).flatten(2, 3)[:, :, 1:-1].contiguous()

    return upsample


@dataclass(frozen=True)
class DiffusionNetwork:
    history: int  # observations that it reads, the present one included
    state_key: str
    encoders: Sequence[tuple[Sequence[str], KeypointEncoder]]  # each with its cameras' keys
    environment_key: str | None
    unet: UNet

    @property
    def keys(self) -> list[str]:
        cameras = [key for keys, _ in self.encoders for key in keys]
        return [self.state_key, *cameras, *filter(None, [self.environment_key])]

    def condition(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the observations' part of the U-Net's condition, [batch, columns].

        Each input is [batch, history, ...], though a history of 1 may be left out.
        """
        shape = len(inputs[self.state_key]), self.history, -1
        features = [inputs[self.state_key]]
        for keys, encoder in self.encoders:
            images = [inputs[key].reshape(-1, *inputs[key].shape[-3:]) for key in keys]
            features += encoder(torch.cat(images) if len(keys) > 1 else images[0]).chunk(len(keys))
        if self.environment_key:
            features.append(inputs[self.environment_key])
        joined = torch.cat([part.reshape(shape).float() for part in features], dim=2)
        return self.unet.to_condition(mish(joined.flatten(1)))


class DiffusionStages(Stages[Tensor]):
    def __init__(self, network: DiffusionNetwork, runner: StageRunner) -> None:
        self.network = network
        self.runner = runner
        self._condition = runner.stage(network.condition)
        self._unet = runner.stage(network.unet.__call__)

    def encode(self, batch: Mapping[str, Tensor]) -> Tensor:
        runner = self.runner
        with runner.running():
            return self._condition({key: runner.upload(batch[key]) for key in self.network.keys}).clone()

    def denoise(self, context: Tensor, x: Tensor, t: Tensor) -> Tensor:
        runner = self.runner
        count = x.shape[0]  # not `len`, which would fix it in an exported graph
        if runner.graphs and len(context) == 1:  # each size is a graph of its own, so only a few are used
            spare = (1 << (count - 1).bit_length()) - count
            x = pad(x, (0, 0, 0, 0, 0, spare))
            t = pad(t, (0, spare))
        with runner.running():
            return self._unet(context, runner.upload(x), runner.upload(t.long()))[:count].clone()
