"""A flow policy's stored answers, and a draft's loss on them."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from vlachunk.policies.draft_network import DraftNetwork, DraftSize
from vlachunk.policies.lerobot.auditing import DraftInput
from vlachunk.training.dataset import spans, spread
from vlachunk.training.flow.segments import Segment, shards_of
from vlachunk.training.store import Rows, Store, build_store
from vlachunk.training.team import Team

_BATCH = 20
_ROWS_AT_ONCE = 512
_VIEWS_FOR_THE_MEAN = 512
_LAST_ROW_WEIGHT = 0.25  # the first rows are those most often executed
_VIEW_NOISE = 3.0  # levels of 255
_RIDGE = 1e-3


def store_answers(team: Team, segments: Sequence[Segment], run_key: str) -> Store:
    """Rows of a `DraftInput`'s fields, `chunk` and `task`."""

    def answer(span: range) -> Rows:
        torch.manual_seed(span.start)
        rows = [
            (*seen, chunk.numpy(), np.int64(zlib.crc32(task.encode())))
            for index in span
            for found in segments[index].answers(_BATCH)
            for seen, chunk, (_, task) in zip(found.inputs, found.chunks, found.queries, strict=True)
        ]
        columns = map(np.stack, zip(*rows, strict=True))
        return dict(zip((*DraftInput._fields, "chunk", "task"), columns, strict=True))

    return build_store(team, "answers", run_key, shards_of(segments), answer, "segment")


class DistillDataset:
    """It holds all of the answers in memory but their views."""

    def __init__(self, answers: Store) -> None:
        self._answers = answers
        parts = [
            answers.take(span) | {"views": torch.empty(0)} for span in spans(len(answers), _ROWS_AT_ONCE)
        ]
        self._rows = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        tasks, self._by_task = self._rows["task"].sort()
        self._task_starts = torch.searchsorted(tasks, self._rows["task"])
        self._task_sizes = torch.searchsorted(tasks, self._rows["task"], right=True) - self._task_starts

    @property
    def chunks(self) -> Tensor:
        """[frames, rows, joints]"""
        return self._rows["chunk"]

    def new_draft(self, hidden: int) -> DraftNetwork:
        """Untrained, with the statistics of these answers."""
        views = self._answers.take(spread(range(len(self._answers)), _VIEWS_FOR_THE_MEAN))["views"]
        state = self._rows["state"]
        words = self._rows["words"]
        _, rows, joints = self.chunks.shape
        draft = DraftNetwork(DraftSize(views.shape[1], state.shape[1], words.shape[1], rows, joints, hidden))
        draft.mean_views.copy_(views.float().mean(0))
        draft.state.fit(state)
        draft.words.fit(words)
        draft.actions.fit(self.chunks.flatten(0, 1))
        poses = draft.state(state)
        spreads = poses.T @ poses + _RIDGE * len(poses) * torch.eye(poses.shape[1])
        draft.skip.copy_(torch.linalg.solve(spreads, poses.T @ draft.actions(self.chunks[:, 0])))
        return draft

    def loss(self, draft: DraftNetwork, batch_size: int) -> Tensor:
        device = draft.mean_views.device
        frames = torch.randint(len(self._answers), (batch_size,))
        rows = {name: each.to(device) for name, each in self._answers.take(frames).items()}
        # pi0.5 spells its state among its words, but a robot gets those once. So they are another frame's.
        places = self._task_starts[frames] + (torch.rand(batch_size) * self._task_sizes[frames]).long()
        words = self._rows["words"][self._by_task[places]].to(device)
        views = rows["views"] + _VIEW_NOISE * torch.randn_like(draft.mean_views)
        errors = (draft(views, rows["state"], words) - rows["chunk"]) / draft.actions.std
        weights = torch.linspace(1, _LAST_ROW_WEIGHT, errors.shape[1], device=device)[:, None]
        return (
            smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.05) * weights
        ).mean()
