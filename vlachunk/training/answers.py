"""What a draft learns from: features [n, feature_size], and the target's tokens [n, chunk_tokens]."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import batched, groupby

import torch
from torch import Tensor

from vlachunk.policies.native.inputs import read_observation
from vlachunk.policies.native.model import Encoded, VlaModel
from vlachunk.sim.scenes import find_scene
from vlachunk.sim.simulation import Simulation, training_rng
from vlachunk.speculation.loop import decode
from vlachunk.speculation.protocols import DecodeRequest
from vlachunk.training.dataset import Dataset, spans
from vlachunk.training.store import Rows, Store, build_store
from vlachunk.training.team import Team

_EPISODES_A_SHARD, _FRAMES_A_SHARD = 100, 512
_BATCH, _BACKBONE_BATCH = 128, 32
_TICKS_A_CHUNK = (1, 2, 3)  # shorter than the executor's, for more answers from each episode


def answer_rollouts(team: Team, model: VlaModel, scenes: list[str], seed: int, run_key: str) -> Store:
    """Along the target's own closed-loop episodes, one in each of `scenes`."""

    def answer(span: range) -> Rows:
        runs = groupby(span, scenes.__getitem__)
        return _rows(
            batch for scene, episodes in runs for batch in _roll_out(model, scene, list(episodes), seed)
        )

    return build_store(team, "answers", run_key, spans(len(scenes), _EPISODES_A_SHARD), answer, "episode")


def answer_frames(team: Team, model: VlaModel, dataset: Dataset, count: int, run_key: str) -> Store:
    """For the dataset's first `count` frames."""
    config = model.config
    dataset.require_layout(config)

    def answer(span: range) -> Rows:
        encoded = (
            model.encode(*read_observation(seen, config), task) for seen, task in dataset.requests(span)
        )
        return _rows(
            _answer(model, some) for some in batched(encoded, _BACKBONE_BATCH if config.backbone else _BATCH)
        )

    return build_store(team, "answers", run_key, spans(count, _FRAMES_A_SHARD), answer)


def _rows(batches: Iterable[tuple[Tensor, Tensor]]) -> Rows:
    features, tokens = map(torch.cat, zip(*batches, strict=True))
    return {"features": features.numpy(), "tokens": tokens.short().numpy()}


def _answer(model: VlaModel, encoded: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
    tokens: list[list[int]] = [[] for _ in encoded]
    requests = [DecodeRequest(each.prompt, model.config.chunk_tokens) for each in encoded]
    for verified in decode(model.target(*encoded), requests):
        tokens[verified.row] += verified.tokens
    return torch.cat([each.features for each in encoded]).cpu(), torch.tensor(tokens)


def _roll_out(model: VlaModel, name: str, waiting: list[int], seed: int) -> list[tuple[Tensor, Tensor]]:
    """Run episodes side by side, so that the target answers them in batches."""
    scene, cameras = find_scene(name), list(model.config.cameras)
    answers: list[tuple[Tensor, Tensor]] = []
    with ExitStack() as stack:
        idle = [
            Simulation(stack.enter_context(scene.make()), cameras) for _ in waiting[: scene.parallel_episodes]
        ]
        running: list[Simulation] = []
        while waiting or running:
            while waiting and idle:
                running.append(idle.pop())
                running[-1].reset(training_rng("distill", seed, waiting.pop()))
            views = [read_observation(each.observe(), model.config) for each in running]
            ticks = _TICKS_A_CHUNK[len(answers) % len(_TICKS_A_CHUNK)]
            encoded = [
                model.encode(*view, each.require_instruction())
                for view, each in zip(views, running, strict=True)
            ]
            answers.append(_answer(model, encoded))
            for each, (_, state), tokens in zip(running, views, answers[-1][1].tolist(), strict=True):
                if any(map(each.step, model.tokenizer.decode(tokens, state)[:ticks])):
                    idle.append(each)
            running = [each for each in running if each not in idle]
    return answers
