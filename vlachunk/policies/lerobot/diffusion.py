"""LeRobot's Diffusion policy, on our stages."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

import torch
from lerobot.utils.constants import OBS_IMAGES
from torch import Tensor, nn
from torch.nn.functional import mish

from vlachunk.control.messages import RelativeCost
from vlachunk.models.kernels.backend import Backend, Convolution
from vlachunk.models.linear import Stored
from vlachunk.policies.diffusion.network import (
    DiffusionNetwork,
    DiffusionStages,
    FilmBlock,
    KeypointEncoder,
    Level,
    NormedConvolution,
    UNet,
    upsampling,
)
from vlachunk.policies.diffusion.sampler import DiffusionSampler
from vlachunk.policies.layout import ChunkLayout
from vlachunk.policies.lerobot.adapter import Adapter, Cameras, TunedSampler
from vlachunk.policies.lerobot.resnet import convert_resnet
from vlachunk.policies.lerobot.sampler import LeRobotSampler
from vlachunk.policies.lerobot.weights import (
    UnsupportedModelError,
    WeightConverter,
    group_norm_of,
    require_type,
)
from vlachunk.policies.sampling import NeedsSteps, Sampled, Sampler, Sampling, metadata
from vlachunk.policies.schedules import DiffusionSchedule
from vlachunk.policies.stages import TensorBatch, draw_noise, on_host
from vlachunk.types import ENVIRONMENT_COLUMN, STATE, Work

if TYPE_CHECKING:  # importing it would load diffusers for every policy
    from lerobot.policies.diffusion.modeling_diffusion import (
        DiffusionConditionalResidualBlock1d,
        DiffusionConv1dBlock,
        DiffusionModel,
        DiffusionRgbEncoder,
    )

_TRIAL_STEPS = 3  # LeRobot may take a minute over all of them
_SCHEDULER_SETTINGS = {  # that LeRobot leaves as they are, though an owner may not
    "thresholding": False,
    "timestep_spacing": "leading",
    "steps_offset": 0,
    "variance_type": "fixed_small",
    "set_alpha_to_one": True,
}


class Diffusion(Adapter):
    settings = (
        *Adapter.settings,
        *("horizon", "vision_backbone", "pretrained_backbone_weights", "use_group_norm", "resize_shape"),
        *("crop_ratio", "crop_shape", "spatial_softmax_num_keypoints", "use_separate_rgb_encoder_per_camera"),
        *("down_dims", "kernel_size", "n_groups", "diffusion_step_embed_dim", "use_film_scale_modulation"),
        *("noise_scheduler_type", "num_train_timesteps", "num_inference_steps", "prediction_type"),
        *("beta_schedule", "beta_start", "beta_end", "clip_sample", "clip_sample_range"),
        *("drop_n_last_frames", "crop_is_random", "do_mask_loss_for_padding"),  # only training reads these
    )

    @property
    def layout(self) -> ChunkLayout:
        config = self.config
        model = self.policy.diffusion
        scheduler = model.noise_scheduler
        scheduler.set_timesteps(model.num_inference_steps)
        schedule = DiffusionSchedule(
            scheduler.alphas_cumprod.numpy(force=True),
            scheduler.timesteps.numpy(force=True),
            adds_noise=type(scheduler).__name__ == "DDPMScheduler",
            predicts_noise=scheduler.config.prediction_type == "epsilon",
            limit=scheduler.config.clip_sample_range if scheduler.config.clip_sample else math.inf,
        )
        first = config.n_obs_steps - 1
        executed = slice(first, min(first + config.n_action_steps, config.horizon))
        return ChunkLayout(config.horizon, config.action_feature.shape[0], executed, schedule)

    def build(self, converter: WeightConverter, fixed_shapes: bool) -> "DiffusionChunkSampler":
        backend = converter.backend_for_convolutions(self.policy)
        unet = _UNetConverter(converter, backend, self.policy.diffusion).unet()  # first, as that frees memory
        network = DiffusionNetwork(
            self.config.n_obs_steps,
            STATE,
            [
                (keys, _encoder(converter, backend, encoder, len(keys) * self._pixels()))
                for keys, encoder in self._encoders()
            ],
            ENVIRONMENT_COLUMN if self.config.env_state_feature else None,
            unet,
        )
        stages = DiffusionStages(network, converter.runner(fixed_shapes))
        return DiffusionChunkSampler(self, stages, converter.precision(backend))

    def inputs(self, batch: TensorBatch, sampling: Sampling) -> TensorBatch | None:
        """Return the stages' inputs. Once `select_action` has filled its queues, they replace the batch."""
        config = self.config
        cameras = list(config.image_features)
        queues = self.policy._queues
        if sampling.keys() - {"noise"}:
            return None
        if any(queues.values()):
            batch = {key: torch.stack(list(queues[key]), dim=1) for key in batch if queues.get(key)}
            if OBS_IMAGES in batch:
                batch |= dict(zip(cameras, batch[OBS_IMAGES].unbind(-4), strict=False))
        keys = [STATE, *cameras, ENVIRONMENT_COLUMN] if config.env_state_feature else [STATE, *cameras]
        if not all(isinstance(batch.get(key), Tensor) and batch[key].dtype == torch.float32 for key in keys):
            return None
        for key in keys:
            shape = batch[key].shape
            expected = len(batch[STATE]), config.n_obs_steps, *config.input_features[key].shape
            compared = 3 if key in cameras and config.resize_shape else len(expected)
            if len(shape) != len(expected) or shape[:compared] != expected[:compared]:
                return None
        noise = sampling.get("noise")
        return batch if noise is None or len(noise) == len(batch[STATE]) else None

    @contextmanager
    def trial(self, cameras: Cameras) -> Iterator[tuple[TensorBatch, Sampling]]:
        model = self.policy.diffusion
        steps = model.num_inference_steps
        queues = self.policy._queues
        model.num_inference_steps = min(steps, _TRIAL_STEPS)
        self.policy._queues = {}
        try:
            yield self.trial_batch(cameras, self.config.n_obs_steps), {}
        finally:
            model.num_inference_steps = steps
            self.policy._queues = queues

    def plain_sampler(self, lerobot_sampler: LeRobotSampler) -> Sampler:
        return replace(
            lerobot_sampler,
            passes=(Work("pass", self.config.horizon),) * self.policy.diffusion.num_inference_steps,
        )

    def fixed_settings(self) -> list[tuple[str, str]]:
        scheduler = self.policy.diffusion.noise_scheduler
        settings = {name: value for name, value in scheduler.config.items() if not name.startswith("_")}
        described = type(scheduler), sorted(settings.items()), "step" in vars(scheduler)
        return [*super().fixed_settings(), ("scheduler", repr(described))]

    def require_known_settings(self) -> None:
        from diffusers import DDIMScheduler, DDPMScheduler

        super().require_known_settings()
        scheduler = self.policy.diffusion.noise_scheduler
        if type(scheduler) not in (DDPMScheduler, DDIMScheduler) or "step" in vars(scheduler):
            raise UnsupportedModelError(f"the engine does not know the scheduler {type(scheduler).__name__}")
        for name, usual in _SCHEDULER_SETTINGS.items():
            if (value := scheduler.config.get(name, usual)) != usual:
                raise UnsupportedModelError(
                    f"the engine does not know the scheduler's setting {name}={value!r}"
                )

    def _encoders(self) -> list[tuple[list[str], nn.Module]]:
        cameras = list(self.config.image_features)
        if not cameras:
            return []
        encoders = self.policy.diffusion.rgb_encoder
        if self.config.use_separate_rgb_encoder_per_camera:
            return [([key], encoder) for key, encoder in zip(cameras, encoders, strict=True)]
        return [(cameras, encoders)]

    def _pixels(self) -> int:
        """Count the pixels that an encoder reads from one camera, over all observation steps."""
        config = self.config
        camera = next(iter(config.image_features.values()))
        size = config.crop_shape or config.resize_shape or camera.shape[1:]
        return config.n_obs_steps * math.prod(size)


def _encoder(
    converter: WeightConverter, backend: Backend, encoder: "DiffusionRgbEncoder", pixels: int
) -> KeypointEncoder:
    transforms = [encoder.resize, encoder.center_crop if encoder.do_crop else None]
    require_type(encoder.relu, nn.ReLU)
    to_keypoints = converter.filters(encoder.pool.nets, 0)
    return KeypointEncoder(
        deepcopy(nn.Sequential(*filter(None, transforms))),
        convert_resnet(converter, backend, encoder.backbone, pixels),
        Stored(to_keypoints.matrix(), to_keypoints.bias),
        encoder.pool.pos_grid.float(),
        converter.small(encoder.out),
    )


class _UNetConverter:
    def __init__(self, converter: WeightConverter, backend: Backend, model: "DiffusionModel") -> None:
        self._converter = converter
        self._backend = backend
        self._model = model
        self._rows = model.config.horizon  # at the level that is being converted
        self._film_layers: list[nn.Module] = []
        self._film_columns = 0

    def unet(self) -> UNet:
        unet = self._model.unet
        down = [
            Level(self._blocks(blocks), self._downsampling(layer)) for *blocks, layer in unet.down_modules
        ]
        middle = self._blocks(unet.mid_modules)
        up = [Level(self._blocks(blocks), self._upsampling(layer)) for *blocks, layer in unet.up_modules]
        last, head = unet.final_conv
        to_actions = self._converter.filters(head, self._rows)

        timesteps = torch.arange(self._model.noise_scheduler.config.num_train_timesteps)
        embedded = mish(unet.diffusion_step_encoder(timesteps.to(self._converter.device)))
        matrices, biases = zip(*map(self._converter.take, self._film_layers), strict=True)
        width = embedded.shape[1]
        return UNet(
            self._backend,
            down,
            middle,
            up,
            self._normed(last),
            Stored(to_actions.matrix(), to_actions.bias),
            torch.cat([embedded @ matrix[:, :width].T for matrix in matrices], dim=1),
            Stored(torch.cat([matrix[:, width:] for matrix in matrices]), torch.cat(biases)),
        )

    def _blocks(self, blocks: Sequence["DiffusionConditionalResidualBlock1d"]) -> list[FilmBlock]:
        return list(map(self._block, blocks))

    def _block(self, block: "DiffusionConditionalResidualBlock1d") -> FilmBlock:
        activation, film_layer = block.cond_encoder
        require_type(activation, nn.Mish)
        self._film_layers.append(film_layer)
        scales = self._take_columns(block.out_channels) if block.use_film_scale_modulation else None
        shifts = self._take_columns(block.out_channels)
        keeps_channels = isinstance(block.residual_conv, nn.Identity)
        shortcut = None if keeps_channels else self._convolution(block.residual_conv)
        return FilmBlock(
            self._backend, self._normed(block.conv1), self._normed(block.conv2), shortcut, scales, shifts
        )

    def _take_columns(self, count: int) -> slice:
        self._film_columns += count
        return slice(self._film_columns - count, self._film_columns)

    def _normed(self, block: "DiffusionConv1dBlock") -> NormedConvolution:
        layer, norm, activation = block.block
        require_type(activation, nn.Mish)
        return NormedConvolution(self._convolution(layer), group_norm_of(norm))

    def _convolution(self, layer: nn.Module) -> Convolution:
        return self._backend.convolution(self._converter.filters(layer, self._rows))

    def _downsampling(self, layer: nn.Module) -> Convolution | None:
        if isinstance(layer, nn.Identity):
            return None
        self._rows //= 2
        return self._convolution(layer)

    def _upsampling(self, layer: nn.ConvTranspose1d | nn.Identity) -> Callable[[Tensor], Tensor] | None:
        if isinstance(layer, nn.Identity):
            return None
        require_type(layer, nn.ConvTranspose1d)
        assert layer.bias is not None
        upsample = upsampling(self._backend, layer.weight.detach(), layer.bias.detach(), self._rows)
        self._rows *= 2
        return upsample


class DiffusionChunkSampler(TunedSampler[DiffusionStages]):
    def __init__(self, adapter: Diffusion, stages: DiffusionStages, precision: str) -> None:
        super().__init__(adapter, stages, [stages.network.unet.backend])
        self.sampler = DiffusionSampler(on_host(stages), adapter.options.depth, precision)

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        self.sampler.assume_cost(pass_cost, self.adapter.config.horizon)

    def sample(
        self,
        batch: TensorBatch,
        first_rows: int = 0,
        needs_steps: NeedsSteps | None = None,
        **sampling: Unpack[Sampling],
    ) -> Iterator[Sampled]:
        layout = self.layout
        context = self.stages.encode(batch)
        if needs_steps and not needs_steps(context):
            return
        noise = draw_noise(layout, len(context), self.stages.runner.device, sampling.get("noise"))
        actions, passes = self.sampler.sample(context, layout, noise)
        yield Sampled(torch.from_numpy(actions), metadata(self.encoding_work(batch) + passes))
