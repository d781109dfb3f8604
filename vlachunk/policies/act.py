"""ACT's network: a ResNet for the cameras, and a transformer that writes the whole chunk in one pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vlachunk.models.kernels.backend import Activated, Backend, Norm
from vlachunk.models.linear import Linear
from vlachunk.models.resnet import ResNet
from vlachunk.policies.stages import StageRunner, Stages


class Tokens(NamedTuple):
    values: Tensor  # float32 [batch, tokens, width]
    positions: Tensor  # [tokens, width], which attention adds for its queries and keys, but not its values


@dataclass(frozen=True)
class Attention:
    backend: Backend
    heads: int
    to_queries: Linear
    to_keys: Linear
    to_values: Linear
    out: Linear

    def __call__(self, tokens: Tokens, attended: Tokens) -> Tensor:
        """Return what `tokens` read from the `attended` ones, [batch, tokens, width]."""
        positioned = tokens.values + tokens.positions
        attended_positioned = positioned if attended is tokens else attended.values + attended.positions
        queries = self._project(self.to_queries, positioned)
        keys = self._project(self.to_keys, attended_positioned)
        values = self._project(self.to_values, attended.values)
        mixed = self.backend.attend(queries, keys, values, None)
        return self.out(mixed.reshape(-1, positioned.shape[2])).view(positioned.shape)

    def _project(self, linear: Linear, x: Tensor) -> Tensor:
        projected = linear(x.flatten(0, 1).to(self.backend.dtype))
        return projected.view(*x.shape[:2], self.heads, -1).transpose(1, 2)


@dataclass(frozen=True)
class TransformerLayer:
    self_attention: Attention
    cross_attention: Attention | None  # in the decoder
    up: Activated
    down: Linear
    norms: Sequence[Norm]  # one for each attention, and one for the MLP
    is_pre_norm: bool

    def __call__(self, tokens: Tokens, encoded: Tokens | None = None) -> Tokens:
        def attend_to_self(x: Tensor) -> Tensor:
            inputs = Tokens(x, tokens.positions)
            return self.self_attention(inputs, inputs)

        def attend_to_encoder(x: Tensor) -> Tensor:
            assert self.cross_attention and encoded
            return self.cross_attention(Tokens(x, tokens.positions), encoded)

        x = self._add(tokens.values, attend_to_self, self.norms[0])
        if self.cross_attention:
            x = self._add(x, attend_to_encoder, self.norms[1])
        return Tokens(self._add(x, self._mlp, self.norms[-1]), tokens.positions)

    def _mlp(self, x: Tensor) -> Tensor:
        return self.down(self.up(x.flatten(0, 1).to(self.self_attention.backend.dtype))).view(x.shape)

    def _add(self, x: Tensor, block: Callable[[Tensor], Tensor], norm: Norm) -> Tensor:
        if self.is_pre_norm:
            return block(norm(x)).float().add_(x)
        return norm(block(x).float().add_(x))


@dataclass(frozen=True)
class CameraEncoder:
    keys: Sequence[str]
    resnet: ResNet
    to_tokens: Linear
    positions: Callable[[int, int], Tensor]  # [height * width, width of a token], for features of that size

    def __call__(self, images: Sequence[Tensor]) -> list[Tokens]:
        """Return each camera's tokens, from its images [batch, 3, H, W]."""
        if len({image.shape for image in images}) > 1:
            return [tokens for image in images for tokens in self([image])]
        # In one batch, the cameras share each read of the weights.
        features = self.resnet(torch.cat([image.movedim(1, 3) for image in images]).movedim(3, 1))
        _, height, width, _ = features.shape
        tokens = self.to_tokens(features.flatten(0, 2)).float()
        values = tokens.unflatten(0, (len(images), -1, height * width))
        return [Tokens(camera, self.positions(height, width)) for camera in values]


@dataclass(frozen=True)
class ActNetwork:
    latent_token: Tensor  # [width]. At inference the latent is zero, so its token is constant
    vectors: Mapping[str, Linear]  # by their keys, each to one token
    vector_positions: Tensor  # [1 + vectors, width], the latent's first
    cameras: CameraEncoder | None
    encoder: Sequence[TransformerLayer]
    encoder_norm: Norm | None
    action_positions: Tensor  # [rows, width]
    decoder: Sequence[TransformerLayer]
    decoder_norm: Norm
    to_actions: Linear

    @property
    def keys(self) -> list[str]:
        return [*self.vectors, *(self.cameras.keys if self.cameras else ())]

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the actions, float32 [batch, rows, joints]."""
        encoded = self._embed(inputs)
        for layer in self.encoder:
            encoded = layer(encoded)
        if self.encoder_norm:
            encoded = Tokens(self.encoder_norm(encoded.values), encoded.positions)
        batch_size = len(encoded.values)
        positions = self.action_positions
        actions = Tokens(positions.new_zeros(batch_size, *positions.shape), positions)
        for layer in self.decoder:
            actions = layer(actions, encoded)
        return self.to_actions(self.decoder_norm(actions.values).flatten(0, 1)).unflatten(0, (batch_size, -1))

    def _embed(self, inputs: Mapping[str, Tensor]) -> Tokens:
        latent = self.latent_token.expand(len(inputs[self.keys[0]]), -1)
        vectors = [embed(inputs[key].float()) for key, embed in self.vectors.items()]
        parts = [Tokens(torch.stack([latent, *vectors], dim=1), self.vector_positions)]
        if self.cameras:
            parts += self.cameras([inputs[key] for key in self.cameras.keys])
        values, positions = zip(*parts, strict=True)
        return Tokens(torch.cat(values, dim=1), torch.cat(positions))


class ActStages(Stages[Tensor]):
    """ACT's stages. It takes no denoising steps, so its context is its actions."""

    def __init__(self, network: ActNetwork, runner: StageRunner) -> None:
        self.network = network
        self.runner = runner
        self._predict = runner.stage(network.__call__)

    def encode(self, batch: Mapping[str, Tensor]) -> Tensor:
        runner = self.runner
        with runner.running():
            return self._predict({key: runner.upload(batch[key]) for key in self.network.keys}).clone()

    def denoise(self, context: Tensor, x: Tensor, t: Tensor) -> Tensor:
        raise NotImplementedError("ACT takes no denoising steps.")
