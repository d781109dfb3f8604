"""Run a bundled policy in simulation with three decodings, and show what each one gains."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from vlachunk.cli import arguments
from vlachunk.files import Json, bundled, make_folder
from vlachunk.sim import DEFAULT_POLICY, DEFAULT_SCENE
from vlachunk.sim.scenes import find_scene


class _DemoSetup(NamedTuple):
    decodings: tuple[str, ...] = ("plain", "exact", "relaxed")
    env: str = DEFAULT_SCENE
    env_options: Mapping[str, object] = {}
    priced_as: str | None = None  # a cost profile, for simulated time. None is real time
    max_ticks: float = math.inf
    story: str = ""


_NEXT_STEP = "To see what your own checkpoint gains, run `vlachunk bench --policy FOLDER`."
_PASS_MS = 1.0  # with which an exact chunk of the profile takes 128 ms
_DEMO_SETUPS = {  # for the bundled policies that are not the conveyor's
    "smolvla-mini": _DemoSetup(
        ("exact", "draft", "relaxed"),
        "metaworld/button-press-topdown-v3",
        {"cameras": {"corner2": 96}, "move_at": 40},
        "smolvla-cpu",
        240,
        "The object jumps after half a second. An exact chunk takes 128 ms.",
    ),
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--episodes", type=arguments.whole_number(1, 20), default=2, help="episodes for each decoding")
    add("--policy", help=arguments.FOLDER_HELP)
    arguments.add_flags(parser, *arguments.SCENE_FLAGS, "device", "trust_remote_code")
    arguments.add_out(parser, "outputs/demo")


def run(options: Namespace) -> None:
    from tqdm import tqdm

    from vlachunk.control.clocks import MeasuredCost, PassCost
    from vlachunk.evaluation.demo_video import record_episode, write_video
    from vlachunk.evaluation.rollouts import format_summaries, open_rollouts, summarize
    from vlachunk.evaluation.suite import read_profile
    from vlachunk.policies.loading import LoadedPolicy
    from vlachunk.policies.options import Options
    from vlachunk.types import decoding_label

    make_folder(options.out)
    setup = _DEMO_SETUPS.get(options.policy, _DemoSetup())
    if options.env == DEFAULT_SCENE:
        options.env = setup.env
    is_its_scene = arguments.chosen_scene(options).robot_type == find_scene(setup.env).robot_type
    clock = "virtual" if setup.priced_as else "wall"
    suite = arguments.scene_suite(options, clock=clock, env_options=setup.env_options if is_its_scene else {})
    seeds = range(options.seed, options.seed + options.episodes)
    cost: PassCost | MeasuredCost = PassCost()
    if setup.priced_as:
        prices = MeasuredCost(**read_profile(setup.priced_as))
        cost = replace(prices, scale=_PASS_MS / prices.ms[0])
    loading = Options(**arguments.given(Options, options))
    policy = LoadedPolicy(options.policy or bundled("policies", DEFAULT_POLICY), loading)
    recordings = {}
    summaries = {}
    for decoding in filter(policy.decodings.__contains__, setup.decodings):
        episodes = tqdm(seeds, decoding_label(decoding).ljust(15), unit="episode")
        decoder = LoadedPolicy(policy.folder, replace(loading, decoding=decoding))
        with open_rollouts(decoder, suite, cost) as trial:
            recordings[decoding] = [record_episode(trial, seed, setup.max_ticks) for seed in episodes]
        summaries[decoding] = summarize([recording.result for recording in recordings[decoding]], policy.spec)

    timing = "Simulated, with simulated latency" if setup.priced_as else "Simulated in real time"
    print(f"\n{timing} at {trial.robot.fps:g} Hz, seeds {seeds[0]} to {seeds[-1]}. {setup.story}".rstrip())
    print(format_summaries(summaries))
    print("A chunk that a newer request cut short counts in proportion.")
    print("Starved ticks include the wait for each episode's first action.\n", flush=True)
    write_video(recordings, options.out / "demo.gif")
    print(f"Wrote {options.out / 'demo.gif'}\n", *_describe_gains(summaries), _NEXT_STEP, sep="\n")


def _describe_gains(summaries: Mapping[str, Json]) -> Iterator[str]:
    """Yield a sentence that compares each decoding's time for a chunk with that of the first."""
    from vlachunk.types import LOSSY_DECODINGS

    (baseline, first), *others = summaries.items()
    for decoding, summary in others:
        if first["chunk_ms"] and summary["chunk_ms"]:
            actions = "may differ" if decoding in LOSSY_DECODINGS else "are the model's own"
            yield (
                f"A chunk took {summary['chunk_ms']:.0f} ms with {decoding} decoding, and "
                f"{first['chunk_ms']:.0f} ms with {baseline}. That is "
                f"{first['chunk_ms'] / summary['chunk_ms']:.1f} times the speed, and the actions {actions}."
            )
