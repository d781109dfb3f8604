"""Requests to a flow policy that are sampled together, each from its own noise and its own last chunk."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from vlachunk.control.engine import Job, OneAtATime, Outcome
from vlachunk.policies.flow.engine import Camera, FlowRequest
from vlachunk.policies.flow.expert import Rows
from vlachunk.policies.lerobot.model import seed_for, seeded_stream
from vlachunk.policies.lerobot.samplers import Delivery
from vlachunk.types import Chunk

if TYPE_CHECKING:
    from vlachunk.policies.lerobot.flow import ExactFlow


class _Deferred(NamedTuple):
    job: Job
    request: FlowRequest
    finish: Callable[[Delivery], Chunk]


class FlowBatcher(OneAtATime):
    """A lone request streams. Those that wait meanwhile make the next batch."""

    def __init__(self, model: "ExactFlow", most: int) -> None:
        super().__init__(seeded_stream)
        self._model, self._most = model, most

    @property
    def room(self) -> int:
        return 0 if self.running else self._most

    def advance(self, joining: Sequence[Job]) -> Iterable[Outcome]:
        return self._together(joining) if len(joining) > 1 else super().advance(joining)

    def _together(self, jobs: Sequence[Job]) -> Iterator[Outcome]:
        alike: defaultdict[Hashable, list[_Deferred]] = defaultdict(list)
        for job in jobs:
            try:
                seed_for(job)
                deferred = _Deferred(job, *job.session.defer(job.request))
                alike[_frame_kinds(deferred.request)].append(deferred)
            except Exception as error:
                yield job, error
        for group in alike.values():
            while group:
                # Each size of batch is a graph of its own, so only a few sizes are used.
                size = 2 ** (len(group).bit_length() - 1) if self._model.engine.graphs else len(group)
                yield from self._sample(group[:size])
                del group[:size]

    def _sample(self, group: list[_Deferred]) -> Iterator[Outcome]:
        model = self._model
        try:
            (sampled,) = model.engine.sample(_stacked([each.request for each in group]))
        except Exception as error:  # the group's frames are alike, so they are all at fault
            yield from ((each.job, error) for each in group)
            return
        for (job, request, finish), actions in zip(group, sampled.cpu().split(1), strict=True):
            try:
                yield job, finish(*model.sampler.delivered(request, [actions]))
            except Exception as error:
                yield job, error


def _frame_kinds(request: FlowRequest) -> Hashable:
    return tuple(None if c.frames is None else (c.frames.shape, c.frames.dtype) for c in request.cameras)


def _stacked(requests: list[FlowRequest]) -> FlowRequest:
    cameras, words, is_word, states, rows = zip(*requests, strict=True)
    noise, prefix, pull, held = zip(*rows, strict=True)

    def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([each.to(parts[0].device) for each in parts])

    def camera(slot: Sequence[Camera]) -> Camera:
        frames = [each.frames for each in slot if each.frames is not None]
        return Camera(joined(frames) if frames else None, joined([each.present for each in slot]))

    return FlowRequest(
        [camera(slot) for slot in zip(*cameras, strict=True)],
        pad_sequence([each[0] for each in words], batch_first=True),
        pad_sequence([each[0] for each in is_word], batch_first=True),
        joined(states),
        Rows(joined(noise), joined(prefix), joined(pull), None if held[0] is None else joined(held)),
    )
