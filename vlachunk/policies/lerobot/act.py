"""LeRobot's ACT, on our stages."""

import math
from collections.abc import Iterator
from copy import deepcopy
from functools import cache
from typing import Unpack

import torch
from lerobot.policies.act.modeling_act import ACTDecoderLayer, ACTEncoderLayer
from torch import Tensor, nn
from torch.nn import functional

from vlachunk.models.kernels.backend import Activation, Backend
from vlachunk.policies.act import ActNetwork, ActStages, Attention, CameraEncoder, TransformerLayer
from vlachunk.policies.layout import ChunkLayout
from vlachunk.policies.lerobot.adapter import Adapter, TunedSampler
from vlachunk.policies.lerobot.resnet import convert_resnet
from vlachunk.policies.lerobot.weights import (
    Part,
    UnsupportedModelError,
    WeightConverter,
    free_weights,
    layer_norm_of,
    require_type,
)
from vlachunk.policies.sampling import NeedsSteps, Sampled, Sampling, metadata
from vlachunk.policies.stages import TensorBatch
from vlachunk.types import ENVIRONMENT_COLUMN, STATE, Work

_ACTIVATIONS: dict[object, Activation] = {functional.relu: "relu", functional.gelu: "gelu"}
_PIXELS_PER_TOKEN = 32 * 32


class Act(Adapter):
    settings = (
        *Adapter.settings,
        *("vision_backbone", "pretrained_backbone_weights", "replace_final_stride_with_dilation"),
        *("chunk_size", "pre_norm", "dim_model", "n_heads", "dim_feedforward", "feedforward_activation"),
        *("n_encoder_layers", "n_decoder_layers", "latent_dim", "temporal_ensemble_coeff"),
        *("use_vae", "n_vae_encoder_layers", "dropout", "kl_weight"),  # only training reads these
    )
    read_at_each_chunk = ("n_action_steps", "temporal_ensemble_coeff")
    uncopied_weights = ("vae_encoder",)

    @property
    def layout(self) -> ChunkLayout:
        config = self.config
        executed = config.n_action_steps if config.temporal_ensemble_coeff is None else config.chunk_size
        return ChunkLayout(config.chunk_size, config.action_feature.shape[0], slice(0, executed))

    def build(self, converter: WeightConverter, fixed_shapes: bool) -> "ActSampler":
        backend = converter.backend_for_convolutions(self.policy)
        return ActSampler(
            self, ActStages(self._network(converter, backend), converter.runner(fixed_shapes)), [backend]
        )

    def inputs(self, batch: TensorBatch, sampling: Sampling) -> TensorBatch | None:
        self.policy.eval()
        dimensions = dict.fromkeys(self._vector_layers(), 2) | dict.fromkeys(self.config.image_features, 4)
        if (
            sampling
            or STATE not in batch
            or not all(isinstance(batch.get(key), Tensor) for key in dimensions)
        ):
            return None
        values = {key: batch[key] for key in dimensions}
        is_usual = all(
            value.ndim == dimensions[key]
            and value.shape[:2] == (len(batch[STATE]), self.config.input_features[key].shape[0])
            and value.dtype == torch.float32
            for key, value in values.items()
        )
        return values if is_usual else None

    def _vector_layers(self) -> dict[str, nn.Module]:
        model = self.policy.model
        layers = {}
        if self.config.robot_state_feature:
            layers[STATE] = model.encoder_robot_state_input_proj
        if self.config.env_state_feature:
            layers[ENVIRONMENT_COLUMN] = model.encoder_env_state_input_proj
        return layers

    def _network(self, converter: WeightConverter, backend: Backend) -> ActNetwork:
        model = self.policy.model
        config = self.config
        pixels = sum(math.prod(feature.shape[1:]) for feature in config.image_features.values())
        encoder = Part(backend, 2 + pixels // _PIXELS_PER_TOKEN)
        decoder = Part(backend, config.chunk_size)
        zero_latent = torch.zeros(1, config.latent_dim, device=converter.device)
        # What shrinks is converted first, which keeps the peak memory low.
        if converter.owns and config.use_vae:
            free_weights(model.vae_encoder)
        encoder_layers = [_layer(converter, encoder, layer) for layer in model.encoder.layers]
        decoder_layers = [_layer(converter, decoder, layer, encoder) for layer in model.decoder.layers]
        return ActNetwork(
            converter.small(model.encoder_latent_input_proj)(zero_latent)[0],
            {key: converter.small(layer) for key, layer in self._vector_layers().items()},
            model.encoder_1d_feature_pos_embed.weight.detach().float(),
            self._cameras(converter, encoder, pixels) if config.image_features else None,
            encoder_layers,
            None if isinstance(model.encoder.norm, nn.Identity) else layer_norm_of(model.encoder.norm),
            model.decoder_pos_embed.weight.detach().float(),
            decoder_layers,
            layer_norm_of(model.decoder.norm),
            converter.small(model.action_head),
        )

    def _cameras(self, converter: WeightConverter, part: Part, pixels: int) -> CameraEncoder:
        model = self.policy.model
        embed_positions = deepcopy(model.encoder_cam_feat_pos_embed)
        device = converter.device

        @cache
        def positions(height: int, width: int) -> Tensor:
            return (
                embed_positions(torch.zeros(1, 1, height, width, device=device))[0].flatten(1).T.contiguous()
            )

        projection = converter.filters(model.encoder_img_feat_input_proj, part.rows)
        return CameraEncoder(
            list(self.config.image_features),
            convert_resnet(converter, part.backend, model.backbone.values(), pixels),
            converter.linear(part, projection.matrix(), projection.bias),
            positions,
        )


def _layer(
    converter: WeightConverter,
    part: Part,
    layer: ACTEncoderLayer | ACTDecoderLayer,
    encoder: Part | None = None,
) -> TransformerLayer:
    """Convert a layer of the encoder, or one of the decoder, which attends to the `encoder`."""
    if layer.activation not in _ACTIVATIONS:
        raise UnsupportedModelError(f"the engine does not know the activation {layer.activation.__name__}")
    norms = [layer.norm1, layer.norm2, layer.norm3] if encoder else [layer.norm1, layer.norm2]
    return TransformerLayer(
        _attention(converter, layer.self_attn, part, part),
        _attention(converter, layer.multihead_attn, part, encoder) if encoder else None,
        converter.activated(part, _ACTIVATIONS[layer.activation], layer.linear1),
        converter.matrix(part, layer.linear2),
        list(map(layer_norm_of, norms)),
        layer.pre_norm,
    )


def _attention(
    converter: WeightConverter, attention: nn.MultiheadAttention, part: Part, attended: Part
) -> Attention:
    require_type(attention, nn.MultiheadAttention)
    matrices = attention.in_proj_weight.detach().chunk(3)
    biases = attention.in_proj_bias.detach().chunk(3)
    queries, keys, values = map(converter.linear, (part, attended, attended), matrices, biases)
    out = converter.linear(part, attention.out_proj.weight.detach(), attention.out_proj.bias.detach())
    if converter.owns:
        free_weights(attention)
    return Attention(part.backend, attention.num_heads, queries, keys, values, out)


class ActSampler(TunedSampler[ActStages]):
    def sample(
        self,
        batch: TensorBatch,
        first_rows: int = 0,
        needs_steps: NeedsSteps | None = None,
        **sampling: Unpack[Sampling],
    ) -> Iterator[Sampled]:
        actions = self.stages.encode(batch)
        if needs_steps:
            needs_steps(actions)  # the chunk is made already, so it is given whatever the answer
        yield Sampled(actions, metadata((*self.encoding_work(batch), Work("pass"))))
