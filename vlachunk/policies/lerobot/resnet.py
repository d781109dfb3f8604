"""torchvision's ResNets, converted to ours."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops.misc import FrozenBatchNorm2d

from vlachunk.models.devices import return_freed_memory
from vlachunk.models.kernels.backend import Backend, Convolution, ConvolutionWeights
from vlachunk.models.resnet import ResidualBlock, ResNet, normed_convolution
from vlachunk.policies.lerobot.weights import WeightConverter, group_norm_of, require_type

_LAYERS_IN_A_BLOCK = {BasicBlock: 2, Bottleneck: 3}


def convert_resnet(
    converter: WeightConverter, backend: Backend, children: Iterable[Any], pixels: int
) -> ResNet:
    """Convert a ResNet's children, up to `layer4`. `pixels` counts those of a usual batch of images."""
    return_freed_memory(converter.device)  # Winograd's filters are four times as large as these
    stem, stem_norm, activation, pool, *stages = children
    require_type(activation, nn.ReLU)
    require_type(pool, nn.MaxPool2d)
    pixels //= math.prod(stem.stride)
    first = _convolution(converter, backend, stem, stem_norm, pixels)
    pixels //= 4  # by the max pool
    blocks = []
    for block in (block for stage in stages for block in stage.children()):
        require_type(block, *_LAYERS_IN_A_BLOCK)
        require_type(block.relu, nn.ReLU)
        layers = []
        for number in range(1, _LAYERS_IN_A_BLOCK[type(block)] + 1):
            layer = block.get_submodule(f"conv{number}")
            pixels //= math.prod(layer.stride)
            layers.append(_convolution(converter, backend, layer, block.get_submodule(f"bn{number}"), pixels))
        shortcut = None
        if block.downsample is not None:
            layer, norm = block.downsample
            shortcut = _convolution(converter, backend, layer, norm, pixels, has_relu=False)
        blocks.append(ResidualBlock(layers, shortcut))
    return ResNet(backend, first, blocks)


def _convolution(
    converter: WeightConverter,
    backend: Backend,
    layer: nn.Module,
    norm: nn.GroupNorm | nn.BatchNorm2d | FrozenBatchNorm2d,
    pixels: int,
    has_relu: bool = True,
) -> Convolution:
    weights = converter.filters(layer, pixels)
    if type(norm) is nn.GroupNorm:
        return normed_convolution(backend, weights, group_norm_of(norm), has_relu)
    require_type(norm, nn.BatchNorm2d, FrozenBatchNorm2d)
    return normed_convolution(backend, _with_batch_norm(weights, norm), None, has_relu)


def _with_batch_norm(weights: ConvolutionWeights, norm: FrozenBatchNorm2d) -> ConvolutionWeights:
    gain = norm.weight.detach().float() * torch.rsqrt(norm.running_var.float() + norm.eps)
    mean = norm.running_mean.float() if weights.bias is None else norm.running_mean.float() - weights.bias
    bias = norm.bias.detach().float() - mean * gain
    return weights._replace(filters=weights.filters * gain[:, None, None, None], bias=bias)
