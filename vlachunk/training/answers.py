"""What a draft learns from: features [n, feature_size], and the target's tokens [n, chunk_tokens]."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from vlachunk.errors import InputError
from vlachunk.policy.checkpoint import Weights
from vlachunk.policy.model import PROMPT, VlaModel
from vlachunk.policy.observations import read_observation
from vlachunk.sim import catalog
from vlachunk.sim.task import training_rng
from vlachunk.speculation.loop import decode
from vlachunk.speculation.protocols import Request
from vlachunk.training.fitting import load_progress, save_progress
from vlachunk.training.frames import Frames

_EPISODES_A_SHARD, _FRAMES_A_SHARD = 100, 4096
_PARALLEL_CONVEYORS, _PARALLEL_OTHERS = 50, 8  # a Meta-World scene takes far more memory
_BATCH = 128
_TICKS_A_CHUNK = (1, 2, 3)  # shorter than the executor's, for more answers from each episode


def answer_rollouts(model: VlaModel, scenes: list[str], seed: int, progress: Path, run_key: str) -> Weights:
    """Along the target's own closed-loop episodes, one in each of `scenes`."""

    def answer(span: range) -> list[tuple[Tensor, Tensor]]:
        runs = groupby(span, scenes.__getitem__)
        return [batch for scene, episodes in runs for batch in _roll_out(model, scene, list(episodes), seed)]

    return _in_shards(answer, len(scenes), _EPISODES_A_SHARD, "episode", progress, run_key)


def answer_frames(model: VlaModel, frames: Frames, progress: Path, run_key: str) -> Weights:
    if frames.state_names != model.config.state:
        raise InputError(
            f"The dataset's state is {frames.state_names}, but the policy's is {model.config.state}."
        )

    def encode(index: int) -> Tensor:
        pixels = {name: images[index] for name, images in frames.images.items()}
        view = read_observation({"pixels": pixels, "agent_pos": frames.states[index]}, model.config)
        return model.encode(*view, frames.tasks[frames.task_indices[index]])

    def answer(span: range) -> list[tuple[Tensor, Tensor]]:
        return [_answer(model, list(map(encode, indices))) for indices in batched(span, _BATCH)]

    return _in_shards(answer, len(frames.states), _FRAMES_A_SHARD, "frame", progress, run_key)


def _in_shards(
    answer: Callable[[range], list[tuple[Tensor, Tensor]]],
    count: int,
    shard_size: int,
    unit: str,
    progress: Path,
    run_key: str,
) -> Weights:
    shards = []
    with tqdm(total=count, desc="answers", unit=unit) as bar:
        for start in range(0, count, shard_size):
            span, path = (
                range(start, min(start + shard_size, count)),
                progress / f"answers-{start}.safetensors",
            )
            shard = load_progress(path, run_key)
            if shard is None:
                features, tokens = map(torch.cat, zip(*answer(span), strict=True))
                save_progress(path, shard := {"features": features, "tokens": tokens}, run_key)
            shards.append(shard)
            bar.update(len(span))
    return {name: torch.cat([shard[name] for shard in shards]) for name in shards[0]}


def _answer(model: VlaModel, encoded: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    features = torch.cat(list(encoded))
    tokens: list[list[int]] = [[] for _ in encoded]
    for verified in decode(
        model.target(features), [Request(PROMPT, model.config.chunk_tokens)] * len(tokens)
    ):
        tokens[verified.row] += verified.tokens
    return features.cpu(), torch.tensor(tokens)


def _roll_out(model: VlaModel, scene: str, waiting: list[int], seed: int) -> list[tuple[Tensor, Tensor]]:
    """Run episodes side by side, so that the target answers them in batches."""
    parallel = _PARALLEL_CONVEYORS if scene == catalog.CONVEYOR else _PARALLEL_OTHERS
    answers: list[tuple[Tensor, Tensor]] = []
    with ExitStack() as stack:
        idle: list[Any] = [stack.enter_context(catalog.make(scene)) for _ in waiting[:parallel]]
        running: list[Any] = []
        while waiting or running:
            while waiting and idle:
                running.append(env := idle.pop())
                env.np_random = training_rng("distill", seed, waiting.pop())
                env.reset()
            views = [read_observation(env.observe(), model.config) for env in running]
            ticks = _TICKS_A_CHUNK[len(answers) % len(_TICKS_A_CHUNK)]
            encoded = [
                model.encode(*view, env.task_description) for view, env in zip(views, running, strict=True)
            ]
            answers.append(_answer(model, encoded))
            for env, (_, state), tokens in zip(running, views, answers[-1][1].tolist(), strict=True):
                actions = model.tokenizer.decode(tokens, state)[:ticks]
                if any(any(env.advance(action)[1:3]) for action in actions):
                    idle.append(env)
            running = [env for env in running if env not in idle]
    return answers
