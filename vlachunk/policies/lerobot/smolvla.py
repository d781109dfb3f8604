"""LeRobot's SmolVLA, for the flow engine."""

from typing import Any

import torch
from torch import Tensor

from vlachunk.policies.flow.engine import Camera, FlowNetwork
from vlachunk.policies.flow.expert import Expert, ExpertLayer
from vlachunk.policies.flow.layers import Norm, rotary_frequencies
from vlachunk.policies.flow.vision import Letterbox, VisionTower
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.reader import Reader, heads_of, norms_of, stored_dtype
from vlachunk.types import STATE

_PATCHES, _TOKENS = 1024, 150  # in a usual image, and a usual prompt


class SmolVla(FlowLayout):
    steps_setting, reads_state_again = "num_steps", True
    settings = (
        *FlowLayout.settings,
        *(
            "vlm_model_name",
            "load_vlm_weights",
            "num_vlm_layers",
            "num_expert_layers",
            "expert_width_multiplier",
        ),
        *("attention_mode", "self_attn_every_n_layers", "num_steps", "resize_imgs_with_padding"),
        *("add_image_special_tokens", "prefix_length", "pad_language_to", "adapt_to_pi_aloha"),
    )

    @property
    def image_tokens(self) -> int:
        vlm = self.policy.model.vlm_with_expert.config
        width, height = self.config.resize_imgs_with_padding or (vlm.vision_config.image_size,) * 2
        return width * height // (vlm.vision_config.patch_size * vlm.scale_factor) ** 2

    def cast(self, dtype: torch.dtype) -> None:
        self.policy.model.vlm_with_expert.to(dtype)

    def network(self, reader: Reader) -> FlowNetwork:
        flow = self.policy.model
        text = flow.vlm_with_expert.get_vlm_model().text_model
        scale = text.config.hidden_size**0.5
        # LeRobot ignores the language model's own base for these.
        frequencies = rotary_frequencies(text.config.head_dim).to(reader.device)
        expert = self._expert(reader, frequencies)
        backbone = reader.backbone(
            text, expert.layers[-1].reads + 1, _TOKENS, _norm, frequencies, flow.state_proj
        )
        markers = flow.global_image_start_token.tolist(), flow.image_end_token.tolist()
        return FlowNetwork(
            self._vision(reader, scale),
            backbone,
            expert,
            scale,
            self.config.tokenizer_max_length,
            markers if flow.add_image_special_tokens else ((), ()),
        )

    def cameras(self, batch: dict[str, Any]) -> list[Camera]:
        cameras = []
        for key in filter(batch.__contains__, self.config.image_features):
            frames = batch[key][:, -1] if batch[key].ndim == 5 else batch[key]
            cameras.append(Camera(frames, torch.ones(len(frames), dtype=torch.bool)))
        empty = min(self.config.empty_cameras, len(self.config.image_features) - len(cameras))
        return cameras + [Camera(None, ~cameras[0].present)] * empty

    def state(self, batch: dict[str, Any]) -> Tensor:
        return self.policy.prepare_state(self.policy._prepare_batch({STATE: batch[STATE].clone()}))

    def actions(self, sampled: Tensor) -> Tensor:
        actions = super().actions(sampled)
        return (
            self.policy._pi_aloha_encode_actions(actions.clone())
            if self.config.adapt_to_pi_aloha
            else actions
        )

    def _vision(self, reader: Reader, scale: float) -> VisionTower:
        vlm, size = self.policy.model.vlm_with_expert.get_vlm_model(), self.config.resize_imgs_with_padding
        part = reader.part(vlm.vision_model.dtype, _PATCHES)
        return VisionTower(
            Letterbox(size and (size[1], size[0]), centred=False),
            merge=vlm.connector.scale_factor,
            connector=reader.matrix(reader.part(part.dtype, _TOKENS), vlm.connector.modality_projection.proj),
            scale=scale,
            **reader.siglip(part, vlm.vision_model, _embed_whole),
        )

    def _expert(self, reader: Reader, frequencies: Tensor) -> Expert:
        flow, both = self.policy.model, self.policy.model.vlm_with_expert
        model, every = both.lm_expert, both.self_attn_every_n_layers
        part, layers = reader.part(stored_dtype(model), self.config.chunk_size), []
        for index, layer in enumerate(model.layers):
            reads = index * (both.num_vlm_layers // both.num_expert_layers)
            is_cross = "cross" in both.attention_mode and not (every > 0 and reads % every == 0)
            cross = (
                (reader.small(layer.self_attn.k_proj), reader.small(layer.self_attn.v_proj))
                if is_cross
                else None
            )
            layers.append(ExpertLayer(reader.block(part, layer, only_queries=is_cross), reads, cross))
        timing = reader.time_in_input(flow, list(map(_norm, norms_of(model))))
        action_out = reader.small(flow.action_out_proj)
        return Expert(
            timing, None, layers, action_out, heads_of(model), frequencies, is_causal=True, dtype=part.dtype
        )


def _norm(module: Any) -> Norm:
    return Norm(module.variance_epsilon, module.weight.detach().float())


def _embed_whole(embeddings: Any, image: Tensor) -> Tensor:
    patches = (side // embeddings.patch_size for side in image.shape[2:])
    return embeddings(image, image.new_ones((1, *patches), dtype=torch.bool))
