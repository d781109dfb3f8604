"""LeRobot's token policies, nat_vla and pi0_fast, as writers whose caches roll back."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.policies import PreTrainedPolicy
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS
from torch import Tensor
from torch.nn.functional import linear, pad
from transformers import DynamicCache

from vlachunk.control.messages import Request
from vlachunk.errors import ChunkError
from vlachunk.models.devices import resolve_device_and_dtype
from vlachunk.models.linear import TOKEN_ROWS
from vlachunk.models.lowering import LoweredModule
from vlachunk.policies.layout import as_array
from vlachunk.policies.lerobot.loading import load_weights
from vlachunk.policies.lerobot.lowering import lowering_or_plain
from vlachunk.policies.lerobot.model import LeRobotModel, LeRobotSession
from vlachunk.policies.options import Options
from vlachunk.policies.session import Continuation
from vlachunk.policies.stages import TensorBatch
from vlachunk.policies.tokens.drafts import TokenDraft, load_token_draft
from vlachunk.policies.tokens.writers import ProbeResults, TokenPolicy
from vlachunk.types import ACTION, Chunk, Observation

type Finish = Callable[[Tensor], np.ndarray]
"""From the model's own units, [1, steps, joints], to the robot's."""


class CachedWriter:
    budget: int
    chunk_id: int | None = None
    features: Tensor  # [n, width], behind the last logits
    lowered: LoweredModule | None = None  # which then runs the policy's linear and convolution layers

    def __init__(self, policy: PreTrainedPolicy, head: Tensor, batch: TensorBatch, finish: Finish) -> None:
        """Start a request. `head` is `output_weights` in float32, as bfloat16 would make logits tie."""
        self._policy = policy
        self._head = head
        self._batch = batch
        self._finish = finish
        self._cache: Any = None
        self._held = 0

    @staticmethod
    def output_weights(policy: PreTrainedPolicy) -> Tensor:
        raise NotImplementedError

    def continue_from(self, continuation: Continuation) -> None:
        """Join the running chunk, if this policy has real-time chunking."""

    def logits(self, tokens: list[int], first: int) -> Tensor:
        with self.lowered.running() if self.lowered else nullcontext():
            if self._cache is None:
                features = self._prefill(self._ids(tokens))
            else:
                self._cache.crop(first - 1 - self._held)
                features = self._extend(self._ids(tokens[first - 1 :]), len(tokens))
        self._held = len(tokens)
        self.features = features[0, first - len(tokens) - 1 :]
        return linear(self.features.float(), self._head)

    def actions(self, tokens: list[int], done: bool) -> np.ndarray | None:
        raise NotImplementedError

    def _prefill(self, ids: Tensor) -> Tensor:
        """Start the cache, and return the features [1, n, width] of the prompt and then ids [1, m]."""
        raise NotImplementedError

    def _extend(self, ids: Tensor, written: int) -> Tensor:
        """Return the features [1, m, width] of ids [1, m], which bring the output to `written` tokens."""
        raise NotImplementedError

    def _ids(self, tokens: list[int]) -> Tensor:
        return torch.tensor([tokens], dtype=torch.long, device=self._head.device)


class NatVlaWriter(CachedWriter):
    """The writer for nat_vla. Its ids count from the first action token, as it never writes another."""

    def __init__(self, policy: PreTrainedPolicy, head: Tensor, batch: TensorBatch, finish: Finish) -> None:
        super().__init__(policy, head, batch, finish)
        self._tokenizer = tokenizer = policy.action_tokenizer
        self.budget = tokenizer.token_count(tokenizer.time_horizon, policy.action_dim)[0]
        self.forced: list[int] = []
        self._decoded: tuple[list[int], np.ndarray | None] = [], None

    def continue_from(self, continuation: Continuation) -> None:
        """Start the chunk with the whole latents that cover the delay."""
        tokenizer = self._tokenizer
        (rest, _), delay, horizon = continuation
        covering = next((steps for steps in tokenizer.prefix_token_counts if steps >= delay), 0)
        if delay and 0 < covering <= min(horizon, tokenizer.time_horizon - 1):
            rows = torch.arange(covering).clamp(max=len(rest) - 1)
            self.forced = tokenizer.tokens_starting_with(torch.from_numpy(rest)[rows][None])[0].tolist()

    @staticmethod
    def output_weights(policy: PreTrainedPolicy) -> Tensor:
        return policy.vlm.lm_head.weight[policy.vocabulary.first_action_token :]

    def actions(self, tokens: list[int], done: bool) -> np.ndarray | None:
        """Return the final steps. Actions wider than one group of joints do not stream."""
        tokenizer = self._tokenizer
        joints = self._policy.action_dim
        counts = (tokenizer.token_count(steps, joints) for steps in tokenizer.prefix_token_counts)
        count, steps = max((count for count in counts if count[0] <= len(tokens)), default=(0, 0))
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


class Pi0FastWriter(CachedWriter):
    """The writer for pi0_fast. Its tokens are frequencies of the whole chunk, so nothing streams."""

    def __init__(self, policy: PreTrainedPolicy, head: Tensor, batch: TensorBatch, finish: Finish) -> None:
        super().__init__(policy, head, batch, finish)
        config = policy.config
        words = policy._paligemma_tokenizer
        self.budget = config.max_decoding_steps
        self.temperature = config.temperature
        self.stop_tokens = {words.convert_tokens_to_ids("|")}
        self.guess = words.encode("Action: ", add_special_tokens=False)
        self._tower = policy.model.paligemma_with_expert
        self._dtype = self._tower.paligemma.model.language_model.layers[0].self_attn.q_proj.weight.dtype

    @staticmethod
    def output_weights(policy: PreTrainedPolicy) -> Tensor:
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
        policy = self._policy
        batch = self._batch
        words = pad(batch[OBS_LANGUAGE_TOKENS], (0, 1), value=policy._paligemma_tokenizer.bos_token_id)
        is_word = pad(batch[OBS_LANGUAGE_ATTENTION_MASK].bool(), (0, 1), value=True)
        drafted = (ids, torch.ones_like(ids, dtype=torch.bool)) if ids.numel() else ()
        images = policy._preprocess_images(batch)
        inputs, is_real, sees, *_ = policy.model.embed_prefix_fast(*images, words, is_word, *drafted)
        self._is_prompt = is_real[:, : is_real.shape[1] - ids.shape[1]]
        return self._forward(inputs, sees, is_real.cumsum(1) - 1)

    def _extend(self, ids: Tensor, written: int) -> Tensor:
        is_real = pad(self._is_prompt, (0, written), value=True)
        count = ids.shape[1]
        sees = is_real[:, None].expand(-1, count, -1).tril(is_real.shape[1] - count)
        return self._forward(self._tower.embed_language_tokens(ids), sees, is_real.cumsum(1)[:, -count:] - 1)

    def _forward(self, inputs: Tensor, sees: Tensor, positions: Tensor) -> Tensor:
        from lerobot.policies.pi0_fast.modeling_pi0_fast import prepare_attention_masks_4d

        mask = prepare_attention_masks_4d(sees, dtype=self._dtype)
        both = [inputs.to(self._dtype), None]
        (features, _), self._cache = self._tower.forward(mask, positions, self._cache, both, use_cache=True)
        return features


class _Strict:
    """A pi0_fast policy that refuses the tokens which LeRobot would pad, cut or turn into zeros."""

    def __init__(self, policy: PreTrainedPolicy) -> None:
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


class TokenModel(LeRobotModel):
    def __init__(self, folder: Path, options: Options, writer: type[CachedWriter]) -> None:
        device, dtype = resolve_device_and_dtype(options.device, options.dtype or "float32")
        super().__init__(folder, load_weights(folder, device, options, dtype), options)
        self._folder = folder
        self._options = options
        self._probe_results = ProbeResults()
        self.writer = writer
        self.head = writer.output_weights(self.policy).detach().float()
        self.lowered: LoweredModule | None = None
        if options.decoding != "plain" and dtype == torch.float32:
            self.lowered = lowering_or_plain(self.policy, dtype, self._trial)

    def _trial(self) -> Callable[[], Tensor]:
        """Prepare a prefill and one short pass. A whole chunk may not decode on made-up inputs."""
        writer = self.writer(self.policy, self.head, self.dummy_batch(), as_array)
        tokens = list(range(TOKEN_ROWS))
        return lambda: torch.cat([writer.logits([], 0), writer.logits(tokens, 1)])

    def session(self) -> TokenPolicy:
        start = LeRobotTokens(self)
        start.draft = self._draft
        session = _ContinuingPolicy(start, self._options.decoding, depth=self._options.depth)
        session.probe_results = self._probe_results
        return session

    @cached_property
    def _draft(self) -> TokenDraft | None:
        return load_token_draft(self._folder)


class LeRobotTokens(LeRobotSession):
    """Starts a `TokenPolicy`'s writers for one of LeRobot's token policies."""

    model: TokenModel
    draft: TokenDraft | None = None

    @torch.inference_mode()
    def lerobot_chunk(self, observation: Observation, task: str) -> Chunk:
        """Return the chunk from LeRobot's own decoding, to compare with."""
        batch, _, anchor, *_ = self.model.prepare(observation, task, None)
        try:
            actions = self.model.policy.predict_action_chunk(batch)
        except AssertionError as error:
            raise ChunkError(str(error)) from error
        return Chunk(as_array(self.model.postprocess(actions, anchor).in_robot_units))

    def __call__(self, observation: Observation, task: str, committed: np.ndarray | None) -> CachedWriter:
        return self.writer_for(Request(0, observation, task, committed))

    @torch.inference_mode()
    def writer_for(self, request: Request) -> CachedWriter:
        model = self.model
        continuation = self._continuation(request)
        batch, _, anchor, *_ = model.prepare(request.observation, request.task, None)

        def finish(actions: Tensor) -> np.ndarray:
            prediction = model.postprocess(actions, anchor)
            writer.chunk_id = self._remember(prediction, writer.chunk_id)
            return as_array(prediction.in_robot_units)

        writer = model.writer(model.policy, model.head, batch, finish)
        writer.lowered = model.lowered
        if continuation:
            writer.continue_from(continuation)
        return writer


class _ContinuingPolicy(TokenPolicy):
    """A token policy whose writers get the whole request, which names the running chunk and row."""

    start: LeRobotTokens

    def writer_for(self, request: Request) -> CachedWriter:
        return self.start.writer_for(request)
