"""From a batch to a flow policy's chunk, plain or exact, in sessions and `accelerate` alike."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from lerobot.utils.constants import OBS_LANGUAGE_TOKENS
from torch import Tensor

from vlachunk.policies.flow.engine import Camera, FlowEngine, FlowRequest
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.model import Batch
from vlachunk.types import Chunk, Work


class Delivery(NamedTuple):
    actions: Tensor  # [batch, rows so far, joints], in the model's own units, on any device
    about: Chunk  # all but its actions. Its work is that so far, for one request


def about(work: tuple[Work, ...], **others: Any) -> Chunk:
    passes, drafts = (sum(each.stage == stage for each in work) for stage in ("pass", "draft"))
    return Chunk(np.empty(0), passes, drafts=drafts, listed_work=work, **others)


class Sampler:
    """LeRobot's own code."""

    def __init__(self, layout: FlowLayout) -> None:
        self.layout = layout

    def deliveries(self, batch: Batch, first_rows: int = 0, **sampling: Any) -> Iterator[Delivery]:
        """The `first_rows` may come ahead of the rest. `sampling` is as `predict_action_chunk` takes it."""
        reading = self._reading(self.layout.cameras(batch), batch[OBS_LANGUAGE_TOKENS].shape[1])
        actions = self.layout.policy.predict_action_chunk(batch, **sampling)
        yield Delivery(actions, about((*reading, *self._steps(actions.shape[1]))))

    def reset(self) -> None:
        """For a new episode."""

    def _reading(self, cameras: Sequence[Camera], words: int) -> tuple[Work, ...]:
        return Work("encode", len(cameras)), Work("prefill", len(cameras) * self.layout.image_tokens + words)

    def _steps(self, rows: int) -> tuple[Work, ...]:
        return (Work("pass", rows),) * self.layout.steps


class ExactSampler(Sampler):
    def __init__(self, layout: FlowLayout, engine: FlowEngine) -> None:
        super().__init__(layout)
        self.engine = engine

    def deliveries(self, batch: Batch, first_rows: int = 0, **sampling: Any) -> Iterator[Delivery]:
        request = self.layout.request(batch, **sampling)
        return self.delivered(request, self.engine.sample(request, first_rows))

    def reading_work(self, request: FlowRequest) -> tuple[Work, ...]:
        seen = [each for each in request.cameras if each.frames is not None]
        return self._reading(seen, int(request.is_word.any(0).sum()))

    def delivered(self, request: FlowRequest, sampled: Iterable[Tensor]) -> Iterator[Delivery]:
        work = self.reading_work(request)
        done = 0
        for actions in sampled:
            work += self._steps(actions.shape[1] - done)
            done = actions.shape[1]
            is_last = done == request.rows.noise.shape[1]
            yield Delivery(self.layout.actions(actions), about(work, complete=is_last))
