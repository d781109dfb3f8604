"""LeRobot's pi0, for the flow engine, and pi0.5, with the state in its prompt and the time in its norms."""

from collections.abc import Hashable
from typing import Any

import torch
from lerobot.utils.constants import OBS_LANGUAGE_TOKENS
from torch import Tensor

from vlachunk.models.kernels.backend import Norm
from vlachunk.models.linear import Linear
from vlachunk.policies.flow.engine import Camera, FlowNetwork
from vlachunk.policies.flow.network import (
    Expert,
    ExpertLayer,
    Letterbox,
    NoisyRows,
    TimeEncoding,
    TimeInNorms,
    VisionTower,
)
from vlachunk.policies.lerobot.flow import FlowAdapter
from vlachunk.policies.lerobot.weights import WeightConverter, heads_of, norms_of, stored_dtype
from vlachunk.policies.stages import TensorBatch

_PATCHES, _TOKENS = 256, 560  # in a usual image, and a usual prompt


class Pi0(FlowAdapter):
    steps_setting = "num_inference_steps"
    read_at_each_chunk = (*FlowAdapter.read_at_each_chunk, steps_setting)
    settings = (
        *FlowAdapter.settings,
        *("paligemma_variant", "action_expert_variant", "num_inference_steps", "image_resolution"),
        *("use_relative_actions", "relative_exclude_joints", "action_feature_names", "text_tokenizer_name"),
    )

    @property
    def image_tokens(self) -> int:
        return self.policy.model.paligemma_with_expert.paligemma.model.vision_tower.embeddings.num_patches

    def network(self, converter: WeightConverter) -> FlowNetwork:
        text = self.policy.model.paligemma_with_expert.paligemma.model.language_model
        # In bfloat16 LeRobot rounds these two buffers, and the policy learned with them so.
        frequencies = text.rotary_emb.inv_freq.float()
        scale = float(text.embed_tokens.embed_scale)
        vision = self._vision(converter, stored_dtype(text))
        backbone = converter.backbone(text, len(text.layers), _TOKENS, _norm, frequencies)
        return FlowNetwork(vision, backbone, self._expert(converter), scale, self.config.tokenizer_max_length)

    def cameras(self, batch: TensorBatch) -> list[Camera]:
        frames = [batch[key] for key in self.config.image_features if key in batch]
        present = torch.ones(len(frames[0]), dtype=torch.bool)
        empty = len(self.config.image_features) - len(frames)
        return [Camera(frame, present) for frame in frames] + [Camera(None, ~present)] * empty

    def _timing(self, converter: WeightConverter, norms: list[Any]) -> TimeEncoding:
        return converter.time_in_input(self.policy.model, list(map(_norm, norms)))

    def _state_in(self, converter: WeightConverter) -> Linear | None:
        return converter.small(self.policy.model.state_proj)

    def _vision(self, converter: WeightConverter, text_dtype: torch.dtype) -> VisionTower:
        vlm = self.policy.model.paligemma_with_expert.paligemma.model
        # LeRobot keeps the tower in float32, but on CUDA runs it in the language model's precision. On a CPU
        # int16 will do, as it is far finer than the bfloat16 to which LeRobot rounds the tower's result.
        part = converter.part(text_dtype, _PATCHES)
        if converter.device.type != "cuda" and part.backend.precision == "bfloat16":
            part = converter.part(torch.float32, _PATCHES)
        return VisionTower(
            Letterbox(tuple(self.config.image_resolution), centred=True),
            merge=1,
            connector=converter.matrix(part.precise, vlm.multi_modal_projector.linear),
            scale=1.0,
            **converter.siglip(part, vlm.vision_tower, lambda embeddings, image: embeddings(image)),
        )

    def _expert(self, converter: WeightConverter) -> Expert:
        model = self.policy.model.paligemma_with_expert.gemma_expert.model
        part = converter.part(stored_dtype(model), self.config.chunk_size)
        heads = heads_of(model)
        return Expert(
            self._timing(converter, norms_of(model)),
            self._state_in(converter),
            [
                ExpertLayer(converter.block(part, heads, layer), index)
                for index, layer in enumerate(model.layers)
            ],
            converter.small(self.policy.model.action_out_proj),
            heads,
            model.rotary_emb.inv_freq.float(),
            is_causal=False,
            backend=part.backend,
        )


def _norm(module: Any) -> Norm:
    return Norm(module.eps, 1 + module.weight.detach().float())


class Pi05(Pi0):
    settings = (
        *Pi0.settings,
        "rtc_training_max_delay",
        *("memory_frames", "memory_stride", "memory_temporal_attention_every"),  # unused while memory is off
    )

    def state(self, batch: TensorBatch) -> Tensor:
        return torch.zeros(len(batch[OBS_LANGUAGE_TOKENS]), 1)

    def instruction(self, batch: TensorBatch) -> Hashable:
        """Return the instruction without the state, which the processor has appended to it."""
        tasks = batch.get("task") or ()
        return tuple(task.rpartition(", State:")[0] for task in tasks) or super().instruction(batch)

    def _timing(self, converter: WeightConverter, norms: list[Any]) -> TimeInNorms:
        flow = self.policy.model
        periods = (self.config.min_period, self.config.max_period)
        layers = (flow.action_in_proj, flow.time_mlp_in, flow.time_mlp_out)
        action_in, time_in, time_out = map(converter.small, layers)
        modulations = [converter.small(norm.dense) for norm in norms]
        width = flow.action_in_proj.out_features
        return TimeInNorms(action_in, width, periods, time_in, time_out, modulations, norms[0].eps)

    def _state_in(self, converter: WeightConverter) -> None:
        return None

    def _continuing(
        self, rows: NoisyRows, earlier: Tensor | None, delay: int | None, horizon: int | None
    ) -> NoisyRows:
        if self.rtc.mode != "trained":
            return super()._continuing(rows, earlier, delay, horizon)
        from lerobot.policies.pi05.modeling_pi05 import _prepare_trained_rtc_prefix

        limit = self.config.rtc_training_max_delay
        prefix, held = _prepare_trained_rtc_prefix(rows.prefix, earlier, delay or 0, limit)
        if prefix is None:  # with the same shapes as for a prefix, so that one graph serves both
            return rows._replace(held=torch.zeros(rows.noise.shape[:2], dtype=torch.bool))
        return rows._replace(prefix=prefix, held=held[..., 0].contiguous())
