"""Audited drafts on PushT, beside `exact`, the draft alone and blind alternation, at 0, 200 and 400 ms.

    uv run --group recipes examples/pusht/train.py --out RUN
    uv run benchmarks/pusht.py --distil-half RUN --out HALF
    uv run benchmarks/pusht.py --half HALF --out DIR
    uv run benchmarks/pusht.py --blend 2 4 --out DIR     # how blend_ticks changes reward and roughness

The first draft is the bundled one. The second is made in the same way, but learns only from the half of the
frames in which the block lies furthest left. The policy takes ten DDIM steps in float32, so that every chunk
costs the same. Latency and compute are simulated. Repeat the command to resume.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

from audits import blind_alternation

import vlachunk
from vlachunk.cli import main as run_command
from vlachunk.evaluation.suite import read_profile

LATENCIES_MS = (0, 200, 400)  # of an exact chunk
BLEND_LATENCIES_MS = (200, 300, 400)
PROFILE = "pusht-cpu"
STEPS = 10  # of the policy's denoiser
SETTINGS = {"dtype": "float32", "overrides": {"noise_scheduler_type": "DDIM", "num_inference_steps": STEPS}}
BLOCK_X = slice(2, 18, 2)  # in a draft's state: each corner's


def distil_half(run: Path, out: Path) -> None:
    from vlachunk.training import distill_flow
    from vlachunk.training.segments import DistillDataset

    class LeftHalf:
        def __init__(self, answers):
            self.answers = answers
            x = answers.take(range(len(answers)))["state"][:, BLOCK_X].mean(1)
            self.kept = (x < x.median()).nonzero()[:, 0]

        def __len__(self):
            return len(self.kept)

        def take(self, frames):
            return self.answers.take(self.kept[frames])

    scene = ["--env.type=pusht", "--env.obs_type=environment_state_agent_pos"]
    sources = [f"--policy={run / 'policy'}", f"--dataset={run / 'dataset'}", *scene]
    with patch.object(distill_flow, "DistillDataset", lambda answers: DistillDataset(LeftHalf(answers))):
        run_command(["distill", *sources, "--steps=6000", f"--out={out}"])


def run_cells(
    mode: str,
    folder: str,
    out: Path,
    options: argparse.Namespace,
    latencies_ms: Sequence[int] = LATENCIES_MS,
    **settings: object,
) -> list[dict]:
    """One for each latency."""
    if (stored := out / "results.json").exists() and (results := json.loads(stored.read_bytes()))["complete"]:
        return results["conditions"]
    prices = read_profile(PROFILE)
    (pass_ms,) = prices["ms"]
    share = pass_ms / (prices["encode_ms"] + STEPS * pass_ms)
    decoding, _, drafted = mode.partition("-")
    return vlachunk.evaluate(
        blind_alternation(folder, float(drafted), **SETTINGS) if drafted else folder,
        suite="pusht",
        decoding="exact" if drafted else decoding,
        priced_as=PROFILE,
        pass_ms=[share * latency_ms for latency_ms in latencies_ms],
        episodes=options.episodes,
        seed=options.seed,
        videos=0,
        out=out,
        **({} if drafted else SETTINGS | settings),
    )["conditions"]


def compare_blends(options: argparse.Namespace) -> None:
    print("| blend_ticks | ms | avg_max_reward | Successes | Median roughness |")
    for ticks in (None, *options.blend):
        out = options.out / f"blend-{ticks}"
        cells = run_cells("exact", "pusht", out, options, BLEND_LATENCIES_MS, blend_ticks=ticks)
        for latency_ms, cell in zip(BLEND_LATENCIES_MS, cells, strict=True):
            scores = (
                f"{cell['avg_max_reward']:.3f} | {cell['success_rate']:.0%} | {cell['roughness']['p50']:.3g}"
            )
            print(f"| {ticks} | {latency_ms} | {scores} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--distil-half", type=Path, metavar="RUN")
    parser.add_argument("--bundled", default="pusht")
    parser.add_argument("--half")
    parser.add_argument("--blend", type=int, nargs="+", metavar="TICKS")
    parser.add_argument("--modes", nargs="+", default=["exact", "draft", "blind-0.5", "relaxed"])
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    if options.distil_half:
        return distil_half(options.distil_half, options.out)
    if options.blend:
        return compare_blends(options)

    print(f"| Draft | ms | {' | '.join(options.modes)} | Share drafted | Compute, ms an action |")
    for name in filter(vars(options).get, ("bundled", "half")):
        columns = [
            run_cells(mode, "pusht", options.out / mode, options)  # which does not depend on the draft
            if mode == "exact"
            else run_cells(mode, getattr(options, name), options.out / name / mode, options)
            for mode in options.modes
        ]
        for latency_ms, *cells in zip(LATENCIES_MS, *columns, strict=True):
            scores = " | ".join(f"{cell['avg_max_reward']:.3f}" for cell in cells)
            shares = "/".join(f"{100 * cell['drafted_tick_share']:.0f}" for cell in cells)
            computes = "/".join(f"{cell['compute_ms_per_action']:.2f}" for cell in cells)
            print(f"| {name} | {latency_ms} | {scores} | {shares} | {computes} |")


if __name__ == "__main__":
    main()
