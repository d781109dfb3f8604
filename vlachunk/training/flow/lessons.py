"""What a flow policy's draft is asked in training, and its loss."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from vlachunk.policies.flow.draft import DraftSize, FlowDraft, Glimpse
from vlachunk.training.dataset import spans, spread
from vlachunk.training.flow.stretches import Stretch, shards_of
from vlachunk.training.store import Rows, Store, build_store
from vlachunk.training.team import Team

_BATCH, _ROWS_AT_ONCE, _VIEWS_FOR_THE_MEAN = 16, 512, 512
# With only its own episode's context, a draft would copy the old plan, and miss an object that has moved.
_OTHER_CONTEXT_SHARE, _NO_CONTEXT_SHARE = 0.25, 0.25
_LAST_ROW_WEIGHT = 0.25  # the first rows are those most often executed
_VIEW_NOISE = 3.0  # levels of 255


def store_answers(team: Team, stretches: Sequence[Stretch], run_key: str) -> Store:
    """Rows of a `Glimpse`'s fields, `gist`, `chunk`, `task`, and `reach`: how far back its context may be."""

    def rows_of(stretch: Stretch) -> Iterator[Rows]:
        places = count()
        for found in stretch.answers(_BATCH):
            tensors = found.glimpse._asdict() | {"gist": found.gist, "chunk": found.chunk}
            yield {name: each.cpu().numpy() for name, each in tensors.items()} | {
                "task": np.array([zlib.crc32(task.encode()) for _, task in found.queries], np.int64),
                "reach": np.array([min(next(places), stretch.reach) for _ in found.queries], np.int64),
            }

    def answer(span: range) -> Rows:
        torch.manual_seed(span.start)
        parts = [rows for index in span for rows in rows_of(stretches[index])]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    return build_store(team, "answers", run_key, shards_of(stretches), answer, "stretch")


class Lessons:
    """It holds all of the answers but their views."""

    def __init__(self, answers: Store) -> None:
        self._answers = answers
        parts = [
            answers.take(span) | {"views": torch.empty(0)} for span in spans(len(answers), _ROWS_AT_ONCE)
        ]
        self._rows = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        self._by_task = self._rows["task"].argsort()
        tasks = self._rows["task"][self._by_task]
        self._task_starts, self._task_stops = (
            torch.searchsorted(tasks, self._rows["task"], right=right) for right in (False, True)
        )

    @property
    def chunks(self) -> Tensor:
        """[frames, rows, joints]"""
        return self._rows["chunk"]

    def new_draft(self, hidden: int) -> FlowDraft:
        """Untrained, with the statistics of these answers."""
        views = self._answers.take(spread(range(len(self._answers)), _VIEWS_FOR_THE_MEAN))["views"]
        state, words, gist = (self._rows[name] for name in ("state", "words", "gist"))
        cameras, (_, rows, joints) = views.shape[1], self.chunks.shape
        draft = FlowDraft(
            DraftSize(cameras, state.shape[1], words.shape[1], gist.shape[1], rows, joints, hidden)
        )
        draft.mean_views.copy_(views.float().mean(0))
        for scale, values in ((draft.state, state), (draft.words, words), (draft.gist, gist)):
            scale.fit(values)
        draft.actions.fit(self.chunks.flatten(0, 1))
        return draft

    def loss(self, draft: FlowDraft, batch_size: int) -> Tensor:
        device, now = draft.mean_views.device, torch.randint(len(self._answers), (batch_size,))
        reach, lot = self._rows["reach"][now], torch.rand(batch_size)
        earlier = now - (torch.rand(batch_size) * reach).ceil().long()
        starts, stops = self._task_starts[now], self._task_stops[now]
        other = self._by_task[starts + (torch.rand(batch_size) * (stops - starts)).long()]
        gist = self._rows["gist"][torch.where(lot < _OTHER_CONTEXT_SHARE, other, earlier)]
        has_gist = (lot < 1 - _NO_CONTEXT_SHARE).float()[:, None]

        rows = {name: each.to(device) for name, each in self._answers.take(now).items()}
        views = rows["views"] + _VIEW_NOISE * torch.randn_like(draft.mean_views)
        drafted = draft(Glimpse(views, rows["state"], rows["words"]), gist.to(device), has_gist.to(device))
        errors = (drafted - rows["chunk"]) / draft.actions.std
        weights = torch.linspace(1, _LAST_ROW_WEIGHT, errors.shape[1], device=device)[:, None]
        return (
            smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.05) * weights
        ).mean()
