"""LeRobot's SmolVLA, for the flow engine."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from vlachunk.models.kernels.backend import Norm
from vlachunk.policies.flow.engine import Camera, FlowNetwork
from vlachunk.policies.flow.network import Expert, ExpertLayer, Letterbox, VisionTower, rotary_frequencies
from vlachunk.policies.lerobot.flow import FlowAdapter
from vlachunk.policies.lerobot.weights import Part, WeightConverter, heads_of, norms_of, stored_dtype
from vlachunk.policies.stages import TensorBatch
from vlachunk.types import ACTION, STATE

_PATCHES, _TOKENS = 1024, 150  # in a usual image, and a usual prompt


class SmolVla(FlowAdapter):
    steps_setting = "num_steps"
    read_at_each_chunk = (*FlowAdapter.read_at_each_chunk, steps_setting)
    settings = (
        *FlowAdapter.settings,
        *("vlm_model_name", "load_vlm_weights", "num_vlm_layers", "num_expert_layers"),
        *("expert_width_multiplier", "attention_mode", "self_attn_every_n_layers", "num_steps"),
        *("resize_imgs_with_padding", "add_image_special_tokens", "prefix_length", "pad_language_to"),
        "adapt_to_pi_aloha",
    )

    @property
    def image_tokens(self) -> int:
        vlm = self.policy.model.vlm_with_expert.config
        width, height = self.config.resize_imgs_with_padding or (vlm.vision_config.image_size,) * 2
        return width * height // (vlm.vision_config.patch_size * vlm.scale_factor) ** 2

    def cast(self, dtype: torch.dtype) -> None:
        self.policy.model.vlm_with_expert.to(dtype)

    def network(self, converter: WeightConverter) -> FlowNetwork:
        flow = self.policy.model
        text = flow.vlm_with_expert.get_vlm_model().text_model
        scale = text.config.hidden_size**0.5
        # LeRobot ignores the language model's own base for these.
        frequencies = rotary_frequencies(text.config.head_dim).to(converter.device)
        expert = self._expert(converter, frequencies)
        read_layers = expert.layers[-1].reads + 1
        backbone = converter.backbone(text, read_layers, _TOKENS, _norm, frequencies, flow.state_proj)
        markers = flow.global_image_start_token.tolist(), flow.image_end_token.tolist()
        vision = self._vision(converter, scale)
        shown = markers if flow.add_image_special_tokens else ((), ())
        return FlowNetwork(vision, backbone, expert, scale, self.config.tokenizer_max_length, shown)

    def cameras(self, batch: TensorBatch) -> list[Camera]:
        cameras = []
        for key in filter(batch.__contains__, self.config.image_features):
            frames = batch[key][:, -1] if batch[key].ndim == 5 else batch[key]
            present = batch.get(f"{key}_padding_mask", torch.ones(len(frames)))
            cameras.append(Camera(frames, present.bool().cpu()))
        empty = min(self.config.empty_cameras, len(self.config.image_features) - len(cameras))
        return cameras + [Camera(None, torch.zeros_like(cameras[0].present))] * empty

    def takes(self, batch: TensorBatch) -> bool:
        if not any(key in batch for key in self.config.image_features):
            return False
        cameras = self.cameras(batch)
        is_usual = all(camera.frames is None or camera.frames.shape[1:-2] == (3,) for camera in cameras)
        return is_usual and any(camera.present.any() for camera in cameras)

    def bypassed_queue(self) -> deque[Tensor] | None:
        return None if self.policy._rtc_enabled() else self.policy._queues[ACTION]

    def state(self, batch: TensorBatch) -> Tensor:
        return self.policy.prepare_state(self.policy._prepare_batch({STATE: batch[STATE].clone()}))

    def actions(self, sampled: Tensor) -> Tensor:
        actions = super().actions(sampled)
        if self.config.adapt_to_pi_aloha:
            return self.policy._pi_aloha_encode_actions(actions.clone())
        return actions

    def _vision(self, converter: WeightConverter, scale: float) -> VisionTower:
        vlm = self.policy.model.vlm_with_expert.get_vlm_model()
        size = self.config.resize_imgs_with_padding
        part = converter.part(vlm.vision_model.dtype, _PATCHES)
        return VisionTower(
            Letterbox(size and (size[1], size[0]), centred=False),
            merge=vlm.connector.scale_factor,
            connector=converter.matrix(
                Part(part.backend.precise, _TOKENS), vlm.connector.modality_projection.proj
            ),
            scale=scale,
            **converter.siglip(part, vlm.vision_model, _embed_whole),
        )

    def _expert(self, converter: WeightConverter, frequencies: Tensor) -> Expert:
        flow = self.policy.model
        both = self.policy.model.vlm_with_expert
        model = both.lm_expert
        every = both.self_attn_every_n_layers
        part = converter.part(stored_dtype(model), self.config.chunk_size)
        heads = heads_of(model)
        layers = []
        for index, layer in enumerate(model.layers):
            reads = index * (both.num_vlm_layers // both.num_expert_layers)
            is_cross = "cross" in both.attention_mode and not (every > 0 and reads % every == 0)
            attention = layer.self_attn
            cross = (
                (converter.small(attention.k_proj), converter.small(attention.v_proj)) if is_cross else None
            )
            block = converter.block(part, heads, layer, only_queries=is_cross)
            layers.append(ExpertLayer(block, reads, cross))
        timing = converter.time_in_input(flow, list(map(_norm, norms_of(model))))
        action_out = converter.small(flow.action_out_proj)
        backend = part.backend
        return Expert(timing, None, layers, action_out, heads, frequencies, is_causal=True, backend=backend)


def _norm(module: Any) -> Norm:
    return Norm(module.variance_epsilon, module.weight.detach().float())


def _embed_whole(embeddings: Any, image: Tensor) -> Tensor:
    patches = (side // embeddings.patch_size for side in image.shape[2:])
    return embeddings(image, image.new_ones((1, *patches), dtype=torch.bool))
