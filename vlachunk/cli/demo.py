"""Run a policy in real time with plain, exact and relaxed decoding, and draw them side by side."""

from argparse import ArgumentParser, Namespace
from functools import partial

from vlachunk.cli.arguments import (
    add_device,
    add_out,
    add_scene,
    add_seed,
    add_trust,
    chosen_scene,
    whole_number,
)
from vlachunk.sim.scenes import DEFAULT_POLICY

_DECODINGS = ("plain", "exact", "relaxed")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--episodes", type=whole_number(1, 20), default=2, help="for each decoding (default: 2)"
    )
    parser.add_argument("--policy", help=f"a bundled name, folder or Hub id (default: {DEFAULT_POLICY})")
    add_scene(parser)
    add_seed(parser)
    add_device(parser)
    add_trust(parser)
    add_out(parser, "outputs/demo")


def run(options: Namespace) -> None:
    from tqdm import tqdm

    from vlachunk.control.clocks import WallClock
    from vlachunk.evaluation.demo_video import write_video
    from vlachunk.evaluation.rollouts import Rollouts, format_summaries, summarize
    from vlachunk.files import bundled, make_folder
    from vlachunk.policies.loading import LoadedPolicy
    from vlachunk.types import decoding_label

    make_folder(options.out)
    scene, seeds = chosen_scene(options), range(options.seed, options.seed + options.episodes)
    source = options.policy or bundled("policies", DEFAULT_POLICY)
    load = partial(LoadedPolicy, source, device=options.device, trust_remote_code=options.trust_remote_code)
    recordings, summaries = {}, {}
    family = load("exact").family
    offered = {*(family.decodings or ["exact"])} - {"relaxed" if family.needs_draft else None}
    for decoding in [each for each in _DECODINGS if each in offered]:
        episodes, policy = tqdm(seeds, decoding_label(decoding).ljust(15), unit="episode"), load(decoding)
        with Rollouts(policy, scene, WallClock(), options.task, options.rename_map) as rollouts:
            recordings[decoding] = [rollouts.run(seed, draws=True) for seed in episodes]
        summaries[decoding] = summarize([each.result for each in recordings[decoding]], policy.chunk_steps)

    print(f"\nSimulated in real time at {rollouts.fps:g} Hz, seeds {seeds[0]} to {seeds[-1]}")
    print(format_summaries(summaries))
    print("A chunk that a newer request cut short counts pro rata.")
    print("Starved ticks include the wait for each episode's first action.\n", flush=True)
    write_video(recordings, options.out / "demo.gif")
    print(f"Wrote {options.out / 'demo.gif'}")
