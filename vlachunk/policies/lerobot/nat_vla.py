"""One request to LeRobot's nat_vla."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from vlachunk.policies.lerobot.writers import CachedWriter, Finish


class NatVlaWriter(CachedWriter):
    """Its tokens count from the first action token, as it never writes another."""

    def __init__(
        self,
        policy: Any,
        head: Tensor,
        batch: dict[str, Any],
        finish: Finish,
        rtc_horizon: int = 0,
        inference_delay: int = 0,
        model_continuation: Tensor | None = None,
        **_: Any,
    ) -> None:
        """With real-time chunking, the chunk starts with the whole latents that cover the delay."""
        super().__init__(policy, head, batch, finish)
        self._tokenizer = tokenizer = policy.action_tokenizer
        self.budget = tokenizer.token_count(tokenizer.time_horizon, policy.action_dim)[0]
        self.forced: list[int] = []
        self._decoded: tuple[list[int], np.ndarray | None] = [], None
        covering = next((steps for steps in tokenizer.prefix_token_counts if steps >= inference_delay), 0)
        if (
            model_continuation is not None
            and inference_delay
            and 0 < covering <= min(rtc_horizon, tokenizer.time_horizon - 1)
        ):
            rows = torch.arange(covering).clamp(max=len(model_continuation) - 1)
            self.forced = tokenizer.tokens_starting_with(model_continuation[rows][None])[0].tolist()

    @staticmethod
    def output_weights(policy: Any) -> Tensor:
        return policy.vlm.lm_head.weight[policy.vocabulary.first_action_token :]

    def actions(self, tokens: list[int], done: bool) -> np.ndarray | None:
        """Wider actions are written a group of joints at a time, so they do not stream."""
        tokenizer, joints = self._tokenizer, self._policy.action_dim
        counts = (tokenizer.token_count(steps, joints) for steps in tokenizer.prefix_token_counts)
        count, steps = max((each for each in counts if each[0] <= len(tokens)), default=(0, 0))
        if steps and tokens[:count] != self._decoded[0]:
            actions = tokenizer.decode(self._ids(tokens[:count]), joints)[:, :steps]
            self._decoded = tokens[:count], self._finish(actions)
        return self._decoded[1] if steps else None

    def _prefill(self, ids: Tensor) -> Tensor:
        policy = self._policy
        self._cache = DynamicCache(config=policy.vlm.config.text_config)
        self._cache.activate_past_recording()  # or its convolutions could not roll back
        whole = torch.cat([self._batch["input_ids"], ids + policy.vocabulary.first_action_token], dim=1)
        return self._forward(whole, **policy.image_inputs(self._batch))

    def _extend(self, ids: Tensor, written: int) -> Tensor:
        return self._forward(ids + self._policy.vocabulary.first_action_token)

    def _forward(self, ids: Tensor, **images: Tensor) -> Tensor:
        outputs = self._policy.vlm.model(input_ids=ids, past_key_values=self._cache, use_cache=True, **images)
        return outputs.last_hidden_state
