"""What the flow engine must know of one of LeRobot's flow policies. Each model's file has a subclass."""

from collections import deque
from collections.abc import Hashable
from dataclasses import MISSING, fields
from typing import Any, ClassVar

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS
from torch import Tensor

from vlachunk.policies.flow.engine import Camera, FlowNetwork, FlowRequest
from vlachunk.policies.flow.expert import Rows
from vlachunk.policies.lerobot.weights import UnsupportedModelError, WeightConverter
from vlachunk.types import ACTION

_FOR_TRAINING = ("optimizer_", "scheduler_", "time_sampling_", "compile_", "train_", "freeze_", "gradient_")
_READ_AT_EACH_CHUNK = ("n_action_steps", "rtc_config")


class FlowLayout:
    steps_setting: ClassVar[str]
    # Those that the engine follows, or that only LeRobot's own processors and queues read.
    settings: ClassVar[tuple[str, ...]] = (
        *(each.name for each in fields(PreTrainedConfig)),
        *("chunk_size", "n_action_steps", "max_state_dim", "max_action_dim", "min_period", "max_period"),
        *("normalization_mapping", "empty_cameras", "tokenizer_max_length", "rtc_config"),
    )

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    @property
    def config(self) -> Any:
        return self.policy.config

    @property
    def steps(self) -> int:
        return getattr(self.config, self.steps_setting)

    @steps.setter
    def steps(self, count: int) -> None:
        setattr(self.config, self.steps_setting, count)

    @property
    def image_tokens(self) -> int:
        """For one camera."""
        raise NotImplementedError

    @property
    def rtc(self) -> Any:
        """Its settings for real-time chunking, if that is on."""
        return self.policy.model.rtc_processor.rtc_config if self.policy._rtc_enabled() else None

    def cast(self, dtype: torch.dtype) -> None:
        """Make LeRobot's code run in this precision, where the config's `dtype` does not."""

    def network(self, converter: WeightConverter) -> FlowNetwork:
        raise NotImplementedError

    def cameras(self, batch: dict[str, Any]) -> list[Camera]:
        """The slots that LeRobot would encode, in its order."""
        raise NotImplementedError

    def takes(self, batch: dict[str, Any]) -> bool:
        """Whether the engine reads a user's own batch as LeRobot does."""
        frames = [batch[key] for key in self.config.image_features if key in batch]
        is_usual = all(each.ndim == 4 and each.shape[1] == 3 and each.is_floating_point() for each in frames)
        return bool(frames) and is_usual

    def bypassed_queue(self) -> deque[Tensor] | None:
        """`select_action`'s queue, if that fills it without calling `predict_action_chunk`."""
        return None

    def state(self, batch: dict[str, Any]) -> Tensor:
        """[batch, max_state_dim]"""
        return self.policy.prepare_state(batch)

    def instruction(self, batch: dict[str, Any]) -> Hashable:
        """Equal for two requests of one robot only if their instructions are."""
        return tuple(batch[OBS_LANGUAGE_TOKENS].flatten().tolist())

    def actions(self, sampled: Tensor) -> Tensor:
        """From [batch, rows, max_action_dim] to what `predict_action_chunk` returns."""
        return sampled[:, :, : self.config.output_features[ACTION].shape[0]]

    def fixed_settings(self) -> list[tuple[str, str]]:
        """Those that an engine is built and checked for."""
        # The rest of LeRobot's common settings say where the policy came from.
        common = {each.name for each in fields(PreTrainedConfig)} - {"input_features", "output_features"}
        skipped = {*common, *_READ_AT_EACH_CHUNK, self.steps_setting}
        names = (each.name for each in fields(self.config) if each.name not in skipped)
        rtc = self.config.rtc_config
        rtc = rtc and (rtc.enabled, rtc.mode, rtc.debug, bool(self.policy.model.rtc_processor))
        return [*((name, repr(getattr(self.config, name))) for name in names), ("rtc", repr(rtc))]

    def require_known_settings(self) -> None:
        for each in fields(self.config):
            default = each.default if each.default_factory is MISSING else each.default_factory()
            is_known = each.name in self.settings or each.name.startswith(_FOR_TRAINING)
            if not is_known and (value := getattr(self.config, each.name)) != default:
                raise UnsupportedModelError(f"the engine does not know the setting {each.name}={value!r}")
        if self.config.rtc_config and self.config.rtc_config.debug:
            raise UnsupportedModelError("the engine does not know the setting rtc_config.debug=True")

    def request(self, batch: dict[str, Any], **sampling: Any) -> FlowRequest:
        """From the arguments of `predict_action_chunk`."""
        # In one copy, as the host waits for each.
        words, is_word = torch.stack(
            [batch[OBS_LANGUAGE_TOKENS], batch[OBS_LANGUAGE_ATTENTION_MASK].long()]
        ).cpu()
        rows = self.rows(len(words), **sampling)
        return FlowRequest(self.cameras(batch), words, is_word.bool(), self.state(batch), rows)

    def rows(
        self,
        count: int,
        noise: Tensor | None = None,
        num_steps: int | None = None,
        inference_delay: int | None = None,
        prev_chunk_left_over: Tensor | None = None,
        execution_horizon: int | None = None,
    ) -> Rows:
        """For `count` requests. The noise is drawn as LeRobot draws it."""
        shape, steps = (count, self.config.chunk_size, self.config.max_action_dim), num_steps or self.steps
        noise = self.policy.model.sample_noise(shape, self.device) if noise is None else noise.float()
        rows = Rows(noise, torch.zeros(noise.shape), torch.zeros(*noise.shape[:2], steps), None)
        return (
            self._continuing(rows, prev_chunk_left_over, inference_delay, execution_horizon)
            if self.rtc
            else rows
        )

    @property
    def device(self) -> torch.device:
        return self.policy.model.action_in_proj.weight.device

    def _continuing(self, rows: Rows, earlier: Tensor | None, delay: int | None, horizon: int | None) -> Rows:
        """LeRobot's guidance takes no gradient through the expert, so it is a pull on each row by itself."""
        if earlier is None:
            return rows
        length, width = earlier.shape[-2:]
        prefix = rows.prefix.to(earlier.device)
        prefix[:, :length, :width] = earlier
        horizon = min(self.rtc.execution_horizon if horizon is None else horizon, length)
        by_row = self.policy.model.rtc_processor.get_prefix_weights(delay, horizon, prefix.shape[1])
        done = torch.arange(rows.pull.shape[2]) / rows.pull.shape[2]
        by_step = (((1 - done) ** 2 + done**2) / (done * (1 - done))).clamp(max=self.rtc.max_guidance_weight)
        return rows._replace(prefix=prefix, pull=rows.pull + by_row[:, None] * by_step)
