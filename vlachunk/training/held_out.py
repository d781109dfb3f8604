"""How a new draft does on episodes that it did not learn from."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

from vlachunk.errors import ChunkError
from vlachunk.policies.native.vla import VlaPolicy
from vlachunk.sim.scenes import find_scene
from vlachunk.sim.simulation import Simulation
from vlachunk.training.dataset import Dataset
from vlachunk.types import Chunk, Policy, Query

MOST_FRAMES = 100
_HELD_OUT_SHARE, _MOST_EPISODES = 0.1, 50
_TICKS_A_CHUNK = 4


def first_held_out(dataset: Dataset) -> int:
    """The frame at which the last episodes begin. A lone episode is not held out."""
    starts = dataset.episode_starts
    episodes = min(_MOST_EPISODES, max(1, round(_HELD_OUT_SHARE * len(starts))))
    return starts[-episodes] if len(starts) > 1 else dataset.count


def dataset_requests(dataset: Dataset, frames: Iterable[int]) -> Iterator[Query]:
    return (request for frame in frames for request in dataset.requests(range(frame, frame + 1)))


def held_out_frames(dataset: Dataset) -> list[int]:
    """As far apart as the executor's requests, since a chunk is a draft for the next."""
    return list(range(first_held_out(dataset), dataset.count, _TICKS_A_CHUNK)[:MOST_FRAMES])


def scene_requests(policy: VlaPolicy, scenes: list[str], seed: int, count: int) -> Iterator[Query]:
    """From the policy's own episodes, on seeds that training never draws. The scenes share `count`."""
    cameras = list(policy.model.config.cameras)
    for scene, places in itertools.groupby(scenes[at * len(scenes) // count] for at in range(count)):
        with find_scene(scene).make() as env:
            simulation, seeds, is_over = (
                Simulation(env, cameras),
                itertools.count(seed),
                True,
            )
            for _ in places:
                if is_over:
                    simulation.reset(next(seeds))
                request = deepcopy(simulation.observe()), simulation.require_instruction()
                yield request
                is_over = any(map(simulation.step, policy.predict(*request).actions[:_TICKS_A_CHUNK]))


def measure_acceptance(policies: Mapping[str, Policy], requests: Iterable[Query]) -> dict[str, Any]:
    """For "with_draft" and "without_draft", which must draft at a fixed depth."""
    chunks: dict[str, list[Chunk]] = {name: [] for name in policies}
    frames = 0
    for request in requests:
        frames += 1
        for name, policy in policies.items():
            with suppress(ChunkError):
                chunks[name].append(policy.predict(*request))
    report: dict[str, Any] = {"frames": frames, "decoded": len(chunks["with_draft"])}
    return report | {name: _summary(each) for name, each in chunks.items() if each}


def describe_acceptance(report: dict[str, Any]) -> str:
    if not report["frames"]:
        return "The dataset has one episode, so none was held out to measure acceptance."
    if not {"with_draft", "without_draft"} <= report.keys():
        return f"On {report['frames']} held-out frames, the policy's tokens never decoded to actions."
    new, old = report["with_draft"], report["without_draft"]
    return (
        f"On {report['decoded']} held-out frames, acceptance is {new['acceptance']:.0%} and a chunk takes "
        f"{new['passes']:.2f} passes. Without the draft, that is {old['acceptance']:.0%} and "
        f"{old['passes']:.2f}; plain decoding takes {new['tokens']:.4g}."
    )


def _summary(chunks: list[Chunk]) -> dict[str, float]:
    rounds = [each for chunk in chunks for each in chunk.rounds]
    return {
        "acceptance": sum(each.accepted for each in rounds) / max(1, sum(each.drafted for each in rounds)),
        "passes": len(rounds) / len(chunks),
        "tokens": sum(len(chunk.tokens) for chunk in chunks) / len(chunks),
    }
