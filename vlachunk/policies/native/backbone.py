"""The frozen parts of a pretrained SmolVLM: its vision tower, its connector and its words."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import Idefics3Config
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

if TYPE_CHECKING:
    from vlachunk.policies.native.config import BackboneConfig

# SmolVLM's own layout of a user's turn, with images that are not split into tiles.
_OPENING = "<|im_start|>User:"
_CLOSING = "<end_of_utterance>"
_BEFORE_IMAGE = "<fake_token_around_image><global-img>"
_AFTER_IMAGE = "<fake_token_around_image>"


class Backbone(nn.Module):
    def __init__(self, config: "BackboneConfig", tokenizer_json: str | None = None) -> None:
        """Build the layers. Their weights are only shapes until `loaded` is called."""
        super().__init__()
        whole = Idefics3Config(
            vision_config=config.vision.model_dump(),
            text_config={"model_type": "llama", **config.text.model_dump()},
            scale_factor=config.scale_factor,
            attn_implementation="sdpa",
        )
        with torch.device("meta"):
            self.vision_model = Idefics3VisionTransformer(whole.vision_config)
            self.connector = Idefics3Connector(whole)
            self.words = nn.Embedding(config.words, config.text.hidden_size)
        self._tokenizer = Tokenizer.from_str(tokenizer_json) if tokenizer_json else None

    def loaded(self, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> Self:
        self.load_state_dict(weights, assign=True)
        return self.to(device, dtype).eval().requires_grad_(False)

    def encode_images(self, images: Tensor, fast: bool) -> Tensor:
        """Encode uint8 images [B, side, side, 3] as tokens [B, n, hidden]. `fast` computes in bfloat16."""
        pixels = images.permute(0, 3, 1, 2).to(self.words.weight.dtype) / 127.5 - 1
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=fast):
            return self.connector(self.vision_model(pixels).last_hidden_state).to(pixels.dtype)

    def embed_all(self, sentences: Sequence[str]) -> Tensor:
        """Return [n, 2 * hidden]: the mean of each sentence's word embeddings, and then their maximum."""
        return torch.stack(
            [torch.cat([words.mean(0), words.amax(0)]) for words in map(self._words, sentences)]
        )

    def prefix(self, views: Sequence[Tensor], task: str) -> Tensor:
        """Return the text tower's prompt [m, hidden], for each camera's image tokens [n, hidden]."""
        before = self._words(_BEFORE_IMAGE)
        after = self._words(_AFTER_IMAGE)
        images = [part for view in views for part in (before, view.to(before), after)]
        return torch.cat([self._words(_OPENING), *images, self._words(task + _CLOSING)])

    def _words(self, text: str) -> Tensor:
        assert self._tokenizer
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return self.words(torch.tensor(ids, device=self.words.weight.device))
