"""A checkpoint's networks, on a device and ready to run."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from vlachunk.models.llama import Llama
from vlachunk.models.target import NO_TOKEN, LlamaTarget
from vlachunk.policy.action_tokens import ActionTokenizer
from vlachunk.policy.checkpoint import Checkpoint, Weights
from vlachunk.policy.network import (
    PROMPT_TOKENS,
    Context,
    DraftNetwork,
    ObservationEncoder,
    blank,
    decoder_shape,
)
from vlachunk.policy.sentences import SentenceEncoder
from vlachunk.speculation.costs import CostCurve, measure_costs

PROMPT = (NO_TOKEN,) * PROMPT_TOKENS
# For choosing depth and delivering actions, which take about as long as a small decoder's pass.
_ROUND_OVERHEAD_S = 1e-3


class VlaModel:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is the decoder's. The layers around it are small, and stay in float32 at least."""
        self.config = config = checkpoint.config
        self._device, self._dtype = device, torch.promote_types(dtype, torch.float32)
        self._encoder = self._ready(blank(ObservationEncoder, config), checkpoint.part("encoder"))
        self._context = self._ready(blank(Context, config), checkpoint.part("context"))
        self.decoder = Llama(decoder_shape(config), checkpoint.part("decoder").__getitem__, device, dtype)
        self.draft = None
        if draft := checkpoint.draft:
            self.draft = self._ready(blank(DraftNetwork, config, draft.config.hidden_size), draft.weights)
        low, high = (checkpoint.weights[name].numpy() for name in ("action_low", "action_high"))
        self.tokenizer = ActionTokenizer(low, high, config.is_offset, config.architecture.bins)
        stored = dict(zip(config.instructions, checkpoint.weights["instruction_embeddings"], strict=True))
        self._sentences = SentenceEncoder(config.architecture.text_encoder, stored)

    @torch.inference_mode()
    def encode(self, images: dict[str, np.ndarray], state: np.ndarray, task: str) -> Tensor:
        """The features of what `read_observation` returned, [1, feature_size]."""
        text = self._sentences.embed(task)[None].to(self._device, self._dtype)
        pixels = {name: torch.from_numpy(image[None]).to(self._device) for name, image in images.items()}
        return self._encoder(pixels, torch.from_numpy(state[None]).to(text), text)

    @torch.inference_mode()
    def target(self, features: Tensor) -> LlamaTarget:
        """The decoder with an empty cache, a row for each of features [B, feature_size]."""
        context = self._context(features).to(self.decoder.embeddings)
        target = LlamaTarget(self.decoder, *context.shape[:2])
        target.context = context
        return target

    @cached_property
    def pass_s(self) -> CostCurve:
        """A round's, measured on first use."""
        most = PROMPT_TOKENS + self.config.chunk_tokens
        curve = measure_costs(LlamaTarget(self.decoder, 1, most), most)
        return CostCurve(curve.tokens, tuple(each + _ROUND_OVERHEAD_S for each in curve.seconds))

    def _ready[Module: nn.Module](self, module: Module, weights: Weights) -> Module:
        module.load_state_dict(weights)
        return module.to(self._device, self._dtype).eval().requires_grad_(False)
