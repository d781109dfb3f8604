"""The frames that a flow policy answers for its draft: stretches of a dataset's episodes, or of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import batched, islice, pairwise

import torch

from vlachunk.errors import InputError
from vlachunk.policies.flow.speculator import DEFAULT_REFRESH
from vlachunk.policies.lerobot.flow import ExactFlow
from vlachunk.policies.lerobot.model import as_array
from vlachunk.sim.scenes import find_scene
from vlachunk.sim.simulation import Simulation, training_rng
from vlachunk.spec import REPLAN_TICKS
from vlachunk.training.dataset import Dataset, spans, spread
from vlachunk.training.flow.answers import Answer, answer

_HELD_OUT_EVERY = 10  # episodes
_MOST_HELD_OUT_FRAMES = 1200
_LONGEST_STRETCH, _ROLLOUT_FRAMES = 24, 50
_MOST_SHARDS = 200  # so that a slow policy loses little to an interruption, and a fast one opens few files


@dataclass(frozen=True)
class Stretch:
    """Frames in the order of their time."""

    episode: int
    most_frames: int
    ticks_apart: float
    answers: Callable[[int], Iterator[Answer]]  # in batches of at most so many

    @property
    def reach(self) -> int:
        """How many of its frames back the last exact chunk may lie."""
        return max(1, round(DEFAULT_REFRESH * REPLAN_TICKS / self.ticks_apart))


def from_dataset(model: ExactFlow, dataset: Dataset, most_frames: int) -> list[Stretch]:
    """Evenly over the dataset, with frames about as far apart as the executor's requests."""
    stride = max(1, round(REPLAN_TICKS / dataset.ticks_a_frame))
    longest, stretches = min(_LONGEST_STRETCH, max(2, most_frames // 4)), []

    def read(frames: range, batch: int) -> Iterator[Answer]:
        queries = islice(dataset.requests(range(frames[0], frames[-1] + 1)), 0, None, stride)
        return (answer(model, some) for some in batched(queries, batch))

    for episode, (start, stop) in enumerate(pairwise([*dataset.episode_starts, dataset.count])):
        frames = range(start, stop, stride)
        parts = -(-len(frames) // longest)
        for part in range(parts):
            own = frames[part * len(frames) // parts : (part + 1) * len(frames) // parts]
            stretches.append(Stretch(episode, len(own), stride * dataset.ticks_a_frame, partial(read, own)))
    return _within(stretches, most_frames)


def from_rollouts(
    model: ExactFlow, scenes: Sequence[str], seed: int, most_frames: int, stack: ExitStack
) -> list[Stretch]:
    """The policy's own episodes, one in each of `scenes`, or in as many of them as the frames allow."""
    episodes = spread(range(len(scenes)), max(2, most_frames // _ROLLOUT_FRAMES))
    frames = min(_ROLLOUT_FRAMES, most_frames // len(episodes))
    simulations: dict[str, Simulation] = {}

    def play(episode: int, batch: int) -> Iterator[Answer]:
        if (name := scenes[episode]) not in simulations:
            env = stack.enter_context(find_scene(name).make())
            simulations[name] = Simulation(env, list(model.spec.cameras))
        (simulation := simulations[name]).reset(training_rng("distill", seed, episode))
        for _ in range(frames):
            found = answer(model, [(deepcopy(simulation.observe()), simulation.require_instruction())])
            with torch.inference_mode():
                (actions,) = as_array(model.after(model.layout.actions(found.chunk.to("cpu", copy=True))))
            yield found
            if any(map(simulation.step, actions[:REPLAN_TICKS])):
                return

    return [Stretch(each, frames, REPLAN_TICKS, partial(play, each)) for each in episodes]


def split(stretches: Sequence[Stretch]) -> tuple[list[Stretch], list[Stretch]]:
    """Those to learn from, and those of every tenth episode, to calibrate on."""
    episodes = list(dict.fromkeys(each.episode for each in stretches))
    held = set(episodes[::-_HELD_OUT_EVERY])
    if len(episodes) < 2:
        raise InputError(
            "A flow policy's draft needs two episodes or more, as one is held out to calibrate on."
        )
    held_out = _within([each for each in stretches if each.episode in held], _MOST_HELD_OUT_FRAMES)
    return [each for each in stretches if each.episode not in held], held_out


def shards_of(stretches: Sequence[Stretch]) -> list[range]:
    return spans(len(stretches), -(-len(stretches) // _MOST_SHARDS))


def _within(stretches: Sequence[Stretch], most_frames: int) -> list[Stretch]:
    """As many as fit, evenly apart."""
    count = len(stretches) * most_frames // sum(each.most_frames for each in stretches)
    while True:
        chosen = [stretches[index] for index in spread(range(len(stretches)), max(1, count))]
        if count <= 1 or sum(each.most_frames for each in chosen) <= most_frames:
            return chosen
        count = len(chosen) - 1
