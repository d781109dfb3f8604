"""LeRobot's pi0.5, for the flow engine: a pi0 with the state in its prompt, and the time in its norms."""

from collections.abc import Hashable
from typing import Any

import torch
from lerobot.policies.pi05.modeling_pi05 import _prepare_trained_rtc_prefix
from lerobot.utils.constants import OBS_LANGUAGE_TOKENS
from torch import Tensor

from vlachunk.policies.flow.expert import Rows
from vlachunk.policies.flow.timing import TimeInNorms
from vlachunk.policies.lerobot.pi0 import Pi0
from vlachunk.policies.lerobot.weights import WeightConverter


class Pi05(Pi0):
    settings = (
        *Pi0.settings,
        "rtc_training_max_delay",
        *("memory_frames", "memory_stride", "memory_temporal_attention_every"),  # unused while memory is off
    )

    def state(self, batch: dict[str, Any]) -> Tensor:
        return torch.zeros(len(batch[OBS_LANGUAGE_TOKENS]), 1)

    def instruction(self, batch: dict[str, Any]) -> Hashable:
        """Its processor has rewritten the task, with the state after it."""
        tasks = batch.get("task") or ()
        return tuple(each.rpartition(", State:")[0] for each in tasks) or super().instruction(batch)

    def _timing(self, converter: WeightConverter, norms: list[Any]) -> TimeInNorms:
        flow, periods = self.policy.model, (self.config.min_period, self.config.max_period)
        action_in, time_in, time_out = map(
            converter.small, (flow.action_in_proj, flow.time_mlp_in, flow.time_mlp_out)
        )
        modulations = [converter.small(each.dense) for each in norms]
        return TimeInNorms(action_in, time_in, time_out, periods, modulations, norms[0].eps)

    def _state_in(self, converter: WeightConverter) -> None:
        return None

    def _continuing(self, rows: Rows, earlier: Tensor | None, delay: int | None, horizon: int | None) -> Rows:
        if self.rtc.mode != "trained":
            return super()._continuing(rows, earlier, delay, horizon)
        most = self.config.rtc_training_max_delay
        prefix, held = _prepare_trained_rtc_prefix(rows.prefix, earlier, delay or 0, most)
        if prefix is None:  # with the same shapes as for a prefix, so that one graph serves both
            return rows._replace(held=torch.zeros(rows.noise.shape[:2], dtype=torch.bool))
        return rows._replace(prefix=prefix, held=held[..., 0].contiguous())
