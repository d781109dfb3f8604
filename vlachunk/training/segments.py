"""What a flow policy's draft learns from: the policy's answers on recorded frames and on played ones."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import batched, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from vlachunk.control.draft import DraftWeights, run_draft
from vlachunk.errors import InputError
from vlachunk.policies.flow.draft import DraftSize, FlowDraftNetwork
from vlachunk.policies.flow.network import PrefixCache
from vlachunk.policies.lerobot.flow import ExactFlow, stacked_batches
from vlachunk.policies.lerobot.model import as_array
from vlachunk.policies.lerobot.relaxed import DraftInput, draft_inputs
from vlachunk.sim.env import Simulation, training_rng
from vlachunk.sim.scenes import find_scene
from vlachunk.spec import REPLAN_TICKS
from vlachunk.training.dataset import Dataset, spans, spread
from vlachunk.training.store import Columns, ProcessGroup, Store, build_store
from vlachunk.types import Query

HELD_OUT_EVERY = 10  # episodes
MOST_HELD_OUT_FRAMES = 1200
_LONGEST_SEGMENT = 24
_EPISODE_FRAMES = 20  # at most
_PLAYED_ROWS = (REPLAN_TICKS, 3 * REPLAN_TICKS)  # of a chunk: the least and the most
_MOST_SHARDS = 200  # so that a slow policy loses little to an interruption, and a fast one opens few files
_BATCH = 20
_ROWS_AT_ONCE = 512
_VIEWS_FOR_THE_MEAN = 512
_LAST_ROW_WEIGHT = 0.25  # the first rows are those most often executed
_VIEW_NOISE = 3.0  # levels of 255
_RIDGE = 1e-3


class Answers(NamedTuple):
    """To a batch of frames."""

    queries: Sequence[Query]
    inputs: list[DraftInput]
    context: PrefixCache  # valid until the engine's next request
    chunks: Tensor  # [batch, rows, joints], in the policy's own units, on the host


@dataclass(frozen=True)
class Segment:
    """Consecutive frames of an episode."""

    episode: int
    most_frames: int
    answers: Callable[[int], Iterator[Answers]]  # in batches of at most so many


@torch.inference_mode()
def answer_queries(model: ExactFlow, queries: Sequence[Query]) -> Answers:
    batch = stacked_batches([model.batch(*each) for each in queries])
    contexts: list[PrefixCache] = []

    def keep(context: PrefixCache) -> bool:
        contexts.append(context)
        return True

    (chunks,) = model.engine.sample(model.adapter.request(batch), needs_steps=keep)
    inputs = draft_inputs(model.adapter, model.engine, batch)
    return Answers(queries, inputs, contexts[0], chunks[..., : model.spec.action_size].cpu())


def dataset_segments(model: ExactFlow, dataset: Dataset, most_frames: int) -> list[Segment]:
    """Evenly over the dataset, with frames about as far apart as the executor's requests."""
    stride = max(1, round(REPLAN_TICKS / dataset.ticks_a_frame))
    longest = min(_LONGEST_SEGMENT, max(2, most_frames // 4))
    segments = []

    def read(frames: range, batch: int) -> Iterator[Answers]:
        queries = islice(dataset.requests(range(frames[0], frames[-1] + 1)), 0, None, stride)
        return (answer_queries(model, some) for some in batched(queries, batch))

    for episode, (start, stop) in enumerate(pairwise([*dataset.episode_starts, dataset.count])):
        frames = range(start, stop, stride)
        parts = -(-len(frames) // longest)
        for part in range(parts):
            own = frames[part * len(frames) // parts : (part + 1) * len(frames) // parts]
            segments.append(Segment(episode, len(own), partial(read, own)))
    return _within(segments, most_frames)


class EpisodePlayer:
    """Plays numbered episodes, each in its own one of `scenes`."""

    def __init__(
        self, model: ExactFlow, scenes: Sequence[str], seed: int, most_frames: int, stack: ExitStack
    ) -> None:
        """It leaves out the episodes for which `most_frames` has no room."""
        self.episodes = spread(range(len(scenes)), max(2, most_frames // _EPISODE_FRAMES))
        self._frames = min(_EPISODE_FRAMES, most_frames // len(self.episodes))
        self._model = model
        self._scenes = scenes
        self._seed = seed
        self._stack = stack
        self._simulations: dict[str, Simulation] = {}

    def segments(self, episodes: Sequence[int], draft: DraftWeights | None = None) -> list[Segment]:
        """The `draft` drives them, or else the policy."""
        play = partial(self._by_draft, draft) if draft else self._by_policy
        return [Segment(each, self._frames, partial(play, each)) for each in episodes]

    def _by_policy(self, episode: int, batch: int) -> Iterator[Answers]:
        found: list[Answers] = []

        def drive(query: Query) -> Tensor:
            found.append(answer_queries(self._model, [query]))
            return found[-1].chunks[0].clone()

        return (found.pop() for _ in self._play(episode, drive))

    def _by_draft(self, draft: DraftWeights, episode: int, batch: int) -> Iterator[Answers]:
        model = self._model

        def drive(query: Query) -> Tensor:
            (seen,) = draft_inputs(model.adapter, model.engine, model.batch(*query))
            return torch.from_numpy(run_draft(draft, *seen))

        return (answer_queries(model, some) for some in batched(self._play(episode, drive), batch))

    def _play(self, episode: int, drive: Callable[[Query], Tensor]) -> Iterator[Query]:
        model = self._model
        if (name := self._scenes[episode]) not in self._simulations:
            env = self._stack.enter_context(find_scene(name).make())
            self._simulations[name] = Simulation(env, list(model.spec.cameras))
        simulation = self._simulations[name]
        simulation.reset(training_rng("distill", self._seed, episode))
        for rows in np.random.default_rng(episode).integers(*_PLAYED_ROWS, self._frames, endpoint=True):
            query = deepcopy(simulation.observe()), simulation.require_instruction()
            with torch.inference_mode():
                (actions,) = as_array(model.after(model.adapter.actions(drive(query)[None])))
            yield query
            if any(map(simulation.step, actions[:rows])):
                return


def split(segments: Sequence[Segment]) -> tuple[list[Segment], list[Segment]]:
    """Those to learn from, and those of every tenth episode, to calibrate on."""
    episodes = list(dict.fromkeys(each.episode for each in segments))
    held = set(episodes[::-HELD_OUT_EVERY])
    if len(episodes) < 2:
        raise InputError(
            "A flow policy's draft needs two episodes or more, as one is held out to calibrate on."
        )
    held_out = _within([each for each in segments if each.episode in held], MOST_HELD_OUT_FRAMES)
    return [each for each in segments if each.episode not in held], held_out


def shards_of(segments: Sequence[Segment]) -> list[range]:
    return spans(len(segments), -(-len(segments) // _MOST_SHARDS))


def _within(segments: Sequence[Segment], most_frames: int) -> list[Segment]:
    """As many as fit, evenly apart."""
    count = len(segments) * most_frames // sum(each.most_frames for each in segments)
    while True:
        chosen = [segments[index] for index in spread(range(len(segments)), max(1, count))]
        if count <= 1 or sum(each.most_frames for each in chosen) <= most_frames:
            return chosen
        count = len(chosen) - 1


def store_answers(group: ProcessGroup, segments: Sequence[Segment], run_key: str) -> Store:
    """Columns of a `DraftInput`'s fields, `chunk` and `task`."""

    def answer(span: range) -> Columns:
        torch.manual_seed(span.start)
        rows = [
            (*seen, chunk.numpy(), np.int64(zlib.crc32(task.encode())))
            for index in span
            for found in segments[index].answers(_BATCH)
            for seen, chunk, (_, task) in zip(found.inputs, found.chunks, found.queries, strict=True)
        ]
        columns = map(np.stack, zip(*rows, strict=True))
        return dict(zip((*DraftInput._fields, "chunk", "task"), columns, strict=True))

    return build_store(group, "answers", run_key, shards_of(segments), answer, "segment")


class DistillDataset:
    """It holds all of the answers in memory but their views."""

    def __init__(self, answers: Store) -> None:
        self._answers = answers
        blocks = spans(len(answers), _ROWS_AT_ONCE)
        parts = [answers.take(span) | {"views": torch.empty(0)} for span in blocks]
        self._rows = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        tasks, self._by_task = self._rows["task"].sort()
        self._task_starts = torch.searchsorted(tasks, self._rows["task"])
        self._task_sizes = torch.searchsorted(tasks, self._rows["task"], right=True) - self._task_starts

    @property
    def chunks(self) -> Tensor:
        """[frames, rows, joints]"""
        return self._rows["chunk"]

    def new_draft(self, hidden: int) -> FlowDraftNetwork:
        """Untrained, with the statistics of these answers."""
        views = self._answers.take(spread(range(len(self._answers)), _VIEWS_FOR_THE_MEAN))["views"]
        state = self._rows["state"]
        words = self._rows["words"]
        _, rows, joints = self.chunks.shape
        size = DraftSize(views.shape[1], state.shape[1], words.shape[1], rows, joints, hidden)
        draft = FlowDraftNetwork(size)
        draft.mean_views.copy_(views.float().mean(0))
        draft.state.fit(state)
        draft.words.fit(words)
        draft.actions.fit(self.chunks.flatten(0, 1))
        poses = draft.state(state)
        spreads = poses.T @ poses + _RIDGE * len(poses) * torch.eye(poses.shape[1])
        draft.skip.copy_(torch.linalg.solve(spreads, poses.T @ draft.actions(self.chunks[:, 0])))
        return draft

    def loss(self, draft: FlowDraftNetwork, batch_size: int) -> Tensor:
        device = draft.mean_views.device
        frames = torch.randint(len(self._answers), (batch_size,))
        rows = {name: each.to(device) for name, each in self._answers.take(frames).items()}
        # pi0.5 spells its state among its words, but a robot gets those once. So they are another frame's.
        places = self._task_starts[frames] + (torch.rand(batch_size) * self._task_sizes[frames]).long()
        words = self._rows["words"][self._by_task[places]].to(device)
        views = rows["views"] + _VIEW_NOISE * torch.randn_like(draft.mean_views)
        errors = (draft(views, rows["state"], words) - rows["chunk"]) / draft.actions.std
        weights = torch.linspace(1, _LAST_ROW_WEIGHT, errors.shape[1], device=device)[:, None]
        losses = smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.05)
        return (losses * weights).mean()
