"""A flow policy's chunks for some frames, beside what its draft would see of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vlachunk.policies.flow.check import Memory
from vlachunk.policies.flow.draft import Glimpse, gist_of
from vlachunk.policies.flow.engine import FlowRequest, Reading
from vlachunk.policies.flow.speculator import glimpse_of
from vlachunk.policies.lerobot.flow import ExactFlow, stacked_batches
from vlachunk.types import STATE, Query


class Answer(NamedTuple):
    queries: Sequence[Query]
    request: FlowRequest
    glimpse: Glimpse
    reading: Reading
    gist: Tensor
    chunk: Tensor  # [batch, rows, joints], in the policy's own units

    @property
    def memory(self) -> Memory:
        """For a batch of one."""
        return Memory(self.reading, self.gist, self.chunk[0].cpu())


@torch.inference_mode()
def answer(model: ExactFlow, queries: Sequence[Query]) -> Answer:
    batch, engine = stacked_batches([model.batch(*each) for each in queries]), model.engine
    request, kept = model.layout.request(batch), list[Reading]()
    (chunk,) = engine.sample(request, keep=kept.append)
    glimpse = glimpse_of(engine, request, batch[STATE])
    gist = gist_of(kept[0], glimpse.state)
    return Answer(queries, request, glimpse, kept[0], gist, chunk[..., : model.spec.action_size])
