"""Sort cubes in real time with plain, exact and relaxed decoding, and draw them side by side."""

from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import add_device, add_out, add_seed, whole_number

_DECODINGS = ("plain", "exact", "relaxed")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--episodes", type=whole_number(1, 20), default=2, help="for each decoding (default: 2)"
    )
    add_seed(parser)
    add_device(parser)
    add_out(parser, "outputs/demo")


def run(options: Namespace) -> None:
    from tqdm import tqdm

    from vlachunk.control.clocks import WallClock
    from vlachunk.evaluation.episodes import ConveyorRuns, format_summaries, summarize
    from vlachunk.evaluation.video import write_video
    from vlachunk.files import bundled, make_folder
    from vlachunk.policies.loading import LoadedPolicy
    from vlachunk.types import decoding_label

    make_folder(options.out)
    seeds = range(options.seed, options.seed + options.episodes)
    recordings, summaries = {}, {}
    for decoding in _DECODINGS:
        episodes = tqdm(seeds, decoding_label(decoding).ljust(15), unit="episode")
        policy = LoadedPolicy(bundled("policies", "conveyor"), decoding, device=options.device)
        with ConveyorRuns(policy, WallClock()) as runs:
            recordings[decoding] = [runs.run(seed) for seed in episodes]
        summaries[decoding] = summarize([each.result for each in recordings[decoding]], policy.chunk_steps)

    print(f"\nMuJoCo in real time at 30 Hz, seeds {seeds[0]} to {seeds[-1]}\n{format_summaries(summaries)}")
    print("A chunk that a newer request cut short counts pro rata.")
    print("Starved ticks include the wait for each episode's first action.\n", flush=True)
    write_video(recordings, options.out / "demo.gif")
    print(f"Wrote {options.out / 'demo.gif'}")
