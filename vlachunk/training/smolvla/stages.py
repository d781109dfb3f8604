"""SmolVLA's two stages. Regressing the chunk teaches it to see far sooner than the flow's own loss does."""

from typing import Any

import torch
from lerobot.policies.common.vla_utils import make_att_2d_masks
from torch import Tensor, nn
from torch.nn.functional import conv2d, mse_loss, smooth_l1_loss

from vlachunk.training.store import Rows, Store

_SIDE_LOSS_WEIGHT = 0.5
_CONTRAST = 4.0  # what differs from the mean view is faint
_ROW_SHARES = (0.25, 0.5, 1.0)  # the expert is causal, so a chunk's first rows can be learnt alone


class Prompts:
    """Each task's words, [tasks, words], and the passes that read them."""

    def __init__(self, flow: Any, words: Tensor, is_word: Tensor) -> None:
        self._flow, self._words, self._is_word = flow, words, is_word

    def run(self, image_tokens: Tensor, rows: dict[str, Tensor], suffix: Tensor | None) -> list[Tensor]:
        """The outputs of the language model and of the expert, laid out as in SmolVLA's own `forward`."""
        both, (batch, tokens, width) = self._flow.vlm_with_expert, image_tokens.shape
        words = both.embed_language_tokens(self._words[rows["task"]])
        state = self._flow.state_proj(rows["state"])[:, None]
        prefix = torch.cat([image_tokens * width**0.5, words * width**0.5, state], dim=1)
        causal = 1 + (0 if suffix is None else suffix.shape[1])
        always = self._is_word.new_ones(batch, tokens + causal)
        is_real = torch.cat([always[:, :tokens], self._is_word[rows["task"]], always[:, tokens:]], dim=1)
        starts_block = torch.arange(is_real.shape[1], device=prefix.device) >= is_real.shape[1] - causal
        mask = make_att_2d_masks(is_real, starts_block.expand(batch, -1))
        return both.forward(mask, is_real.cumsum(1) - 1, None, [prefix, suffix], use_cache=suffix is None)[0]


class SeeingStage(nn.Module):
    """The vision tower and the language model. A head, which is then dropped, reads the state's token."""

    def __init__(self, flow: Any, prompts: Prompts, examples: Store, mean_view: Tensor) -> None:
        super().__init__()
        self._both = [flow.vlm_with_expert]  # in a list, so that the expert is not among the parameters
        self._prompts, self._examples, self._mean_view = prompts, examples, mean_view
        self.vlm, self.state_proj = flow.vlm_with_expert.get_vlm_model().requires_grad_(), flow.state_proj
        self.head = nn.Linear(flow.state_proj.out_features, self._labels(examples.take([0])).shape[1])
        self.to(mean_view.device)

    def loss(self, batch_size: int) -> Tensor:
        rows = {
            name: each.to(self._mean_view.device) for name, each in self._examples.draw(batch_size).items()
        }
        outputs, _ = self._prompts.run(self._see(rows["view"]), rows, None)
        errors = smooth_l1_loss(self.head(outputs[:, -1]), self._labels(rows), reduction="none", beta=0.05)
        chunk, side = errors.tensor_split([rows["chunk"][0].numel()], dim=1)
        return chunk.mean() + _SIDE_LOSS_WEIGHT * side.sum() / max(1, side.numel())

    @torch.no_grad()
    def features(self, span: range) -> Rows:
        rows = self._examples.take(span)
        seen = self._see(rows["view"].to(self._mean_view.device)).cpu()
        return {"image_tokens": seen.numpy()} | {key: rows[key].numpy() for key in ("state", "chunk", "task")}

    @torch.no_grad()
    def absorb_mean_view(self) -> None:
        """After this, the tower takes frames as LeRobot gives them, and sees what it saw in training."""
        embeddings = self.vlm.vision_model.embeddings
        patches, side = embeddings.patch_embedding, len(self._mean_view[0])
        patches.weight *= _CONTRAST
        seen = conv2d(self._mean_view[None], patches.weight, stride=patches.stride).flatten(2).mT
        # The patches' places in the table, as the tower itself looks them up.
        looked_up: list[Tensor] = []
        with embeddings.position_embedding.register_forward_pre_hook(lambda _, ids: looked_up.append(ids[0])):
            self._both[0].embed_image(self._mean_view[None])
        assert looked_up[0].unique().numel() == (side // patches.stride[0]) ** 2
        embeddings.position_embedding.weight[looked_up[0][0]] -= seen[0]

    def _see(self, views: Tensor) -> Tensor:
        return self._both[0].embed_image((signed(views) - self._mean_view) * _CONTRAST)

    @staticmethod
    def _labels(rows: dict[str, Tensor]) -> Tensor:
        return torch.cat([rows["chunk"].flatten(1), rows["side_labels"]], dim=1)


class FlowStage(nn.Module):
    """The expert and the language model, by SmolVLA's own loss, on stored image tokens."""

    def __init__(self, flow: Any, prompts: Prompts, features: Store) -> None:
        super().__init__()
        self.flow, self._prompts, self._features = flow, prompts, features
        vlm = flow.vlm_with_expert.get_vlm_model()
        last = vlm.text_model.layers[-1]
        # The expert reads only the last layer's keys and values.
        unread = last.self_attn.q_proj, last.self_attn.o_proj, last.post_attention_layernorm, last.mlp
        head = vlm.text_model.norm, flow.vlm_with_expert.vlm.lm_head
        for part in (vlm.vision_model, vlm.connector, *unread, *head):
            part.requires_grad_(False)

    def loss(self, batch_size: int) -> Tensor:
        device = self.flow.state_proj.weight.device
        rows = {name: each.to(device) for name, each in self._features.draw(batch_size).items()}
        share = _ROW_SHARES[int(torch.randint(len(_ROW_SHARES), ()))]
        actions = rows["chunk"][:, : max(1, int(share * rows["chunk"].shape[1]))]
        noise, time = torch.randn_like(actions), self.flow.sample_time(batch_size, device)
        suffix, *_ = self.flow.embed_suffix(torch.lerp(actions, noise, time[:, None, None]), time)
        _, outputs = self._prompts.run(rows["image_tokens"], rows, suffix)
        return mse_loss(self.flow.action_out_proj(outputs), noise - actions)


def signed(views: Tensor) -> Tensor:
    """uint8 [batch, H, W, 3] to [batch, 3, H, W] from -1 to 1."""
    return views.permute(0, 3, 1, 2) / 127.5 - 1
