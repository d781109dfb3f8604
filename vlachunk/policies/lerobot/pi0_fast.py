"""One request to LeRobot's pi0_fast."""

from typing import Any

import numpy as np
import torch
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.errors import ChunkError
from vlachunk.policies.lerobot.writers import CachedWriter, Finish
from vlachunk.types import ACTION


class Pi0FastWriter(CachedWriter):
    """Its tokens are compressed frequencies of the whole chunk, so nothing streams."""

    def __init__(self, policy: Any, head: Tensor, batch: dict[str, Any], finish: Finish, **_: Any) -> None:
        super().__init__(policy, head, batch, finish)
        config, words = policy.config, policy._paligemma_tokenizer
        self.budget, self.temperature = config.max_decoding_steps, config.temperature
        self.stop_tokens = {words.convert_tokens_to_ids("|")}
        self.guess = words.encode("Action: ", add_special_tokens=False)
        self._tower = policy.model.paligemma_with_expert
        self._dtype = self._tower.paligemma.model.language_model.layers[0].self_attn.q_proj.weight.dtype

    @staticmethod
    def output_weights(policy: Any) -> Tensor:
        return policy.model.paligemma_with_expert.paligemma.lm_head.weight

    def actions(self, tokens: list[int], done: bool) -> np.ndarray | None:
        if not done:
            return None
        config = self._policy.config
        shape = config.n_action_steps, config.output_features[ACTION].shape[0]
        try:
            actions = type(self._policy).detokenize_actions(_Strict(self._policy), self._ids(tokens), *shape)
        except AssertionError as error:
            raise ChunkError("The policy's tokens do not start with 'Action:'.") from error
        return self._finish(actions)

    def _prefill(self, ids: Tensor) -> Tensor:
        policy, batch = self._policy, self._batch
        words = pad(batch[OBS_LANGUAGE_TOKENS], (0, 1), value=policy._paligemma_tokenizer.bos_token_id)
        is_word = pad(batch[OBS_LANGUAGE_ATTENTION_MASK].bool(), (0, 1), value=True)
        drafted = (ids, torch.ones_like(ids, dtype=torch.bool)) if ids.numel() else ()
        inputs, is_real, sees, *_ = policy.model.embed_prefix_fast(
            *policy._preprocess_images(batch), words, is_word, *drafted
        )
        self._is_prompt = is_real[:, : is_real.shape[1] - ids.shape[1]]
        return self._forward(inputs, sees, is_real.cumsum(1) - 1)

    def _extend(self, ids: Tensor, written: int) -> Tensor:
        is_real, count = pad(self._is_prompt, (0, written), value=True), ids.shape[1]
        sees = is_real[:, None].expand(-1, count, -1).tril(is_real.shape[1] - count)
        return self._forward(self._tower.embed_language_tokens(ids), sees, is_real.cumsum(1)[:, -count:] - 1)

    def _forward(self, inputs: Tensor, sees: Tensor, positions: Tensor) -> Tensor:
        from lerobot.policies.pi0_fast.modeling_pi0_fast import prepare_attention_masks_4d

        mask = prepare_attention_masks_4d(sees, dtype=self._dtype)
        (features, _), self._cache = self._tower.forward(
            mask, positions, self._cache, [inputs.to(self._dtype), None], use_cache=True
        )
        return features


class _Strict:
    """A pi0_fast policy that refuses the tokens which LeRobot would pad, cut or turn into zeros."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)

    def decode_actions_with_fast(self, rows: list[Tensor], time_horizon: int, action_dim: int) -> np.ndarray:
        try:
            count = len(self._policy.action_tokenizer.bpe_tokenizer.decode(rows[0]))
        except Exception as error:  # it is the checkpoint's own code
            raise ChunkError(f"The policy's tokens are not FAST tokens: {error!r}") from error
        if count != time_horizon * action_dim:
            raise ChunkError(
                f"The policy's FAST tokens expand to {count} coefficients, "
                f"where {time_horizon * action_dim} are needed."
            )
        return self._policy.decode_actions_with_fast(rows, time_horizon, action_dim)
