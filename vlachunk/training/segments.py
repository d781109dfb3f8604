"""What an audited draft learns from: the policy's answers on recorded frames and on played ones."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from vlachunk.control.draft import DraftInput, DraftWeights, run_draft
from vlachunk.errors import InputError
from vlachunk.observations import History
from vlachunk.policies.flow.draft import DraftSize, FlowDraftNetwork
from vlachunk.policies.layout import ChunkLayout, as_array, predict_actions
from vlachunk.policies.lerobot.model import LeRobotModel, stacked_batches
from vlachunk.policies.stages import Stages, on_host
from vlachunk.sim.env import EnvOptions, Simulation, training_rng
from vlachunk.sim.scenes import find_scene
from vlachunk.spec import REPLAN_TICKS
from vlachunk.training.dataset import Dataset, spans, spread
from vlachunk.training.store import Columns, ProcessGroup, Store, build_store
from vlachunk.types import Query, SceneObservation

HELD_OUT_EVERY = 10  # episodes
MAX_HELD_OUT_FRAMES = 1200
_LONGEST_SEGMENT = 24
_EPISODE_FRAMES = 20  # at most
_MAX_PLAYED_ROWS = 3 * REPLAN_TICKS  # of a chunk, unless the policy plays more itself
_MAX_SHARDS = 200  # so that a slow policy loses little to an interruption, and a fast one opens few files
_BATCH = 20
_ROWS_AT_ONCE = 512
_VIEWS_FOR_THE_MEAN = 512
_LAST_ROW_WEIGHT = 0.25  # the first rows are those most often executed
_VIEW_NOISE = 3.0  # levels of 255
_RIDGE = 1e-3


class Answers(NamedTuple):
    """The policy's answers to a batch of frames."""

    queries: Sequence[Query]
    inputs: list[DraftInput]
    context: object  # for an audit, until the policy's next request
    chunks: Tensor  # [batch, rows, joints], in the policy's own units, on the host


type AnswerSegment = Callable[[int, bool], Iterator[Answers]]
"""It takes the most frames in a batch, and whether the policy samples `from_noise`."""


@dataclass(frozen=True)
class Segment:
    """Consecutive frames of an episode."""

    episode: int
    max_frames: int
    answers: AnswerSegment


def distillation_targets[Context](
    stages: Stages[Context], layout: ChunkLayout, context: Context, batch_size: int, from_noise: bool
) -> Tensor:
    """Return the policy's chunks [batch, rows, size] on the host, starting from noise or from zeros.

    The steps are Euler's, which are DDIM's too, and add no more noise.
    """
    if layout.schedule is None:
        assert isinstance(context, Tensor)
        return context.float().cpu()
    chunks = (torch.randn if from_noise else torch.zeros)(batch_size, layout.rows, layout.size)
    for level, lower in pairwise(torch.linspace(1, 0, layout.schedule.noiseless_steps + 1).tolist()):
        predicted = predict_actions(
            on_host(stages), layout.schedule, context, chunks.numpy(), [level] * batch_size
        )
        chunks = torch.from_numpy(predicted).lerp(chunks, lower / level)
    return chunks


@torch.inference_mode()
def answer_queries(model: LeRobotModel, queries: Sequence[Query], from_noise: bool) -> Answers:
    batches = [model.batch(*query) for query in queries]
    batch = stacked_batches(batches) if len(batches) > 1 else batches[0]
    context = model.target.stages.encode(batch)
    chunks = distillation_targets(model.target.stages, model.target.layout, context, len(queries), from_noise)
    return Answers(queries, model.draft_reader.inputs(batch), context, chunks[..., : model.spec.action_size])


def _answered(
    model: LeRobotModel, queries: Iterable[Query], batch: int, from_noise: bool
) -> Iterator[Answers]:
    size = batch if model.target.layout.takes_batches else 1
    return (answer_queries(model, some, from_noise) for some in batched(queries, size))


def dataset_segments(model: LeRobotModel, dataset: Dataset, max_frames: int) -> list[Segment]:
    """Return segments from all over the dataset, with frames as far apart as a flow policy's requests."""
    spec = model.spec
    if spec.history > 1 and dataset.ticks_a_frame != 1:
        raise InputError(f"{dataset.root} skips frames, but the policy reads those of consecutive ticks.")
    stride = max(1, round(REPLAN_TICKS / dataset.ticks_a_frame))
    longest = min(_LONGEST_SEGMENT, max(2, max_frames // 4))
    segments = []

    def read(episode_start: int, frames: range) -> Iterator[Query]:
        history = History[SceneObservation](spec)
        span = range(max(episode_start, frames[0] - (spec.history - 1) * spec.history_stride), frames[-1] + 1)
        for frame, (observation, task) in zip(span, dataset.requests(span), strict=True):
            history.add(observation)
            if frame in frames:
                yield history.latest(), task

    def answer(episode_start: int, frames: range, batch: int, from_noise: bool) -> Iterator[Answers]:
        return _answered(model, read(episode_start, frames), batch, from_noise)

    for episode, (start, stop) in enumerate(pairwise([*dataset.episode_starts, dataset.count])):
        frames = range(start, stop, stride)
        parts = -(-len(frames) // longest)
        for part in range(parts):
            part_frames = frames[part * len(frames) // parts : (part + 1) * len(frames) // parts]
            segments.append(Segment(episode, len(part_frames), partial(answer, start, part_frames)))
    return _within(segments, max_frames)


class EpisodePlayer:
    """A player of numbered episodes, each in its entry of `scenes`."""

    def __init__(
        self,
        model: LeRobotModel,
        scenes: Sequence[str],
        seed: int,
        max_frames: int,
        stack: ExitStack,
        env_options: EnvOptions | None = None,
    ) -> None:
        """Choose as many episodes as `max_frames` allows."""
        self.episodes = spread(range(len(scenes)), max(2, max_frames // _EPISODE_FRAMES))
        self._frames = min(_EPISODE_FRAMES, max_frames // len(self.episodes))
        self._model = model
        self._scenes = scenes
        self._seed = seed
        self._stack = stack
        self._env_options = env_options
        self._simulations: dict[str, Simulation] = {}

    def segments(self, episodes: Sequence[int], draft: DraftWeights | None = None) -> list[Segment]:
        """Return a segment for each episode. The `draft` drives if there is one, and otherwise the policy."""
        play = partial(self._by_draft, draft) if draft else self._by_policy
        return [Segment(episode, self._frames, partial(play, episode)) for episode in episodes]

    def _by_policy(self, episode: int, batch: int, from_noise: bool) -> Iterator[Answers]:
        found: list[Answers] = []

        def drive(query: Query) -> Tensor:
            found.append(answer_queries(self._model, [query], from_noise))
            return found[-1].chunks[0].clone()

        return (found.pop() for _ in self._play(episode, drive))

    def _by_draft(self, draft: DraftWeights, episode: int, batch: int, from_noise: bool) -> Iterator[Answers]:
        model = self._model

        def drive(query: Query) -> Tensor:
            (seen,) = model.draft_reader.inputs(model.batch(*query))
            return torch.from_numpy(run_draft(draft, *seen))

        return _answered(model, self._play(episode, drive), batch, from_noise)

    def _play(self, episode: int, drive: Callable[[Query], Tensor]) -> Iterator[Query]:
        model = self._model
        if (name := self._scenes[episode]) not in self._simulations:
            env = self._stack.enter_context(find_scene(name).make(self._env_options))
            self._simulations[name] = Simulation(env, list(model.spec.cameras))
        simulation = self._simulations[name]
        simulation.reset(training_rng("distill", self._seed, episode))
        history = History[SceneObservation](model.spec)
        played_rows = REPLAN_TICKS, max(_MAX_PLAYED_ROWS, model.spec.replan_ticks)
        for rows in np.random.default_rng(episode).integers(*played_rows, self._frames, endpoint=True):
            history.add(deepcopy(simulation.observe()))
            query = history.latest(), simulation.require_instruction() if model.spec.reads_task else ""
            with torch.inference_mode():
                (actions,) = as_array(model.after(model.target.actions(drive(query)[None])))
            yield query
            for row, action in enumerate(actions[:rows]):
                if row and model.spec.history > 1:
                    history.add(deepcopy(simulation.observe()))
                if simulation.step(action):
                    return


def split(segments: Sequence[Segment]) -> tuple[list[Segment], list[Segment]]:
    """Return the segments to train on, and those of every tenth episode to calibrate on."""
    episodes = list(dict.fromkeys(segment.episode for segment in segments))
    held = set(episodes[::-HELD_OUT_EVERY])
    if len(episodes) < 2:
        raise InputError("An audited draft needs two episodes or more, as one is held out to calibrate on.")
    held_out = _within([segment for segment in segments if segment.episode in held], MAX_HELD_OUT_FRAMES)
    return [segment for segment in segments if segment.episode not in held], held_out


def shards_of(segments: Sequence[Segment]) -> list[range]:
    return spans(len(segments), -(-len(segments) // _MAX_SHARDS))


def _within(segments: Sequence[Segment], max_frames: int) -> list[Segment]:
    """Return as many segments as fit in `max_frames`, evenly spaced."""
    count = len(segments) * max_frames // sum(segment.max_frames for segment in segments)
    while True:
        chosen = [segments[index] for index in spread(range(len(segments)), max(1, count))]
        if count <= 1 or sum(segment.max_frames for segment in chosen) <= max_frames:
            return chosen
        count = len(chosen) - 1


def store_answers(group: ProcessGroup, segments: Sequence[Segment], run_key: str) -> Store:
    """Store the fields of each frame's `DraftInput`, its `chunk` and its `task`.

    The policy starts from zeros in place of noise. Where several chunks are right, it then always gives the
    same one, whereas a draft that saw them all would learn their mean, which may be right in no way.
    """

    def answer(span: range) -> Columns:
        torch.manual_seed(span.start)
        rows = [
            (*seen, chunk.numpy(), np.int64(zlib.crc32(task.encode())))
            for index in span
            for found in segments[index].answers(_BATCH, False)
            for seen, chunk, (_, task) in zip(found.inputs, found.chunks, found.queries, strict=True)
        ]
        columns = map(np.stack, zip(*rows, strict=True))
        return dict(zip((*DraftInput._fields, "chunk", "task"), columns, strict=True))

    return build_store(group, "answers", run_key, shards_of(segments), answer, "segment")


class DistillDataset:
    """The stored answers. All but their views are kept in memory."""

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
        """The policy's chunks, [frames, rows, joints]."""
        return self._rows["chunk"]

    def new_draft(self, hidden: int) -> FlowDraftNetwork:
        """Return an untrained draft that has the statistics of these answers."""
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
        rows = {name: self._rows[name][frames].to(device) for name in ("state", "chunk")}
        seen = self._answers.take(frames)["views"] if draft.size.cameras else draft.mean_views[None]
        # pi0.5 spells its state among its words, but a robot gets those once. So they are another frame's.
        places = self._task_starts[frames] + (torch.rand(batch_size) * self._task_sizes[frames]).long()
        words = self._rows["words"][self._by_task[places]].to(device)
        views = seen.to(device) + _VIEW_NOISE * torch.randn_like(draft.mean_views)
        errors = (draft(views, rows["state"], words) - rows["chunk"]) / draft.actions.std
        weights = torch.linspace(1, _LAST_ROW_WEIGHT, errors.shape[1], device=device)[:, None]
        losses = smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.05)
        return (losses * weights).mean()
