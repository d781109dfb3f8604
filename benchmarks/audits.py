"""Audited drafts beside `exact`, the draft alone and blind alternation, on `smolvla-mini` in 12 cells.

    uv run vlachunk distill --recipe smolvla-mini --policy smolvla-mini --frames 9000 --steps 2000 \
        --env metaworld/button-press-topdown-v3 metaworld/door-open-v3 metaworld/drawer-open-v3 --out PARTIAL
    uv run benchmarks/audits.py --partial PARTIAL --out DIR

The cells are: the bundled draft or that one, which lacks two tasks; objects still or moved; and 0, 128 or
256 ms for an exact chunk. Latency and compute are simulated. Repeat the command to resume.
`--spoiled` instead tries the bundled audit on wrong chunks, in episodes that nothing was fitted on.
`--full-size` writes a full-size SmolVLA for the simulated SO-101, with an untrained expert, to `--out`.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import mean
from typing import Any

import vlachunk
from vlachunk.sim.scenes import find_scene

SUITES = {"still": "flow", "moved": "flow-disturbed"}
SPOILED_EPISODES = 144
FRESH_SEEDS = 1_000_000  # past any recipe's
LATENCIES_MS = {0: 0, 128: 1, 256: 2}  # and the suites' pass_ms for each


def blind_alternation(folder: str, share: float, **settings: Any) -> Any:
    """The draft gets this share of the requests, evenly and unchecked. The first is the policy's."""
    policy = vlachunk.load_policy(folder, "draft", **settings)
    draft = policy.session.sampler

    class Alternating:
        credit = 0.0

        def reset(self) -> None:
            self.credit = -share

        def sample(self, *arguments: Any, **named: Any) -> Any:
            self.credit += share
            if self.credit < 1 - 1e-9:
                return draft.target.sample(*arguments, **named)
            self.credit -= 1
            return draft.sample(*arguments, **named)

    policy.session.sampler = Alternating()

    class Blind:
        """Not a loaded policy, which `evaluate` would load again."""

        spec = policy.spec
        stream, predict, reset = policy.stream, policy.predict, policy.reset
        warm_up, assume_cost = policy.warm_up, policy.assume_cost

    return Blind()


def run_cells(mode: str, folder: str, out: Path, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """A mode's conditions, by scene and then by latency."""
    kind, _, share = mode.partition("-")
    for scene, suite in SUITES.items():
        stored = out / f"{mode}-{scene}" / "results.json"
        if stored.exists() and (results := json.loads(stored.read_bytes()))["complete"]:
            yield from results["conditions"]
            continue
        policy = blind_alternation(folder, float(share)) if share else folder
        results = vlachunk.evaluate(
            policy,
            suite=suite,
            decoding="exact" if share else kind,
            pass_ms=list(LATENCIES_MS.values()),
            episodes=options.episodes,
            seed=options.seed,
            workers=1 if share else options.workers,
            videos=0,
            out=stored.parent,
        )
        yield from results["conditions"]


def try_spoiled_chunks(folder: str, out: Path, seed: int) -> str:
    import torch

    from vlachunk.policies.folders import find_policy
    from vlachunk.policies.lerobot.stored_draft import load_flow_draft
    from vlachunk.training.distill_flow import Calibration, describe_calibration, measure_audit, try_audit
    from vlachunk.training.recipe import load_recipe
    from vlachunk.training.segments import EpisodePlayer
    from vlachunk.training.store import process_group

    model = vlachunk.load_policy(folder, device="cpu").session.model
    draft = load_flow_draft(find_policy(folder))
    with process_group(out / "spoiled", torch.device("cpu")) as team, ExitStack() as stack:
        scenes = load_recipe("smolvla-mini").collect.scenes(SPOILED_EPISODES)
        player = EpisodePlayer(model, scenes, FRESH_SEEDS + seed, 10**6, stack)
        others = [
            answers.chunks
            for one in player.segments(player.episodes[::4])
            for answers in one.answers(1, True)
        ]
        segments = player.segments(player.episodes[1::4] + player.episodes[2::4])
        segments += player.segments(player.episodes[3::4], draft.network.arrays())
        trials = try_audit(
            team, model, draft.network, segments, torch.cat(others), draft.config.speeds, folder
        )
    settings = Calibration(
        draft.config.levels, draft.config.threshold, draft.config.speeds, draft.config.noise
    )
    report = measure_audit(trials, draft.network.actions.std, settings)
    report |= {"set_on_others": True, "unseen_by_policy": True}
    (out / "spoiled.json").write_text(json.dumps(report))
    return describe_calibration(report)


def describe(cell: dict[str, Any]) -> str:
    low, high = cell["success_interval"]
    return f"{100 * cell['success_rate']:.0f} ({100 * low:.0f}-{100 * high:.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bundled", default="smolvla-mini")
    parser.add_argument("--partial", help="a copy of it, whose draft lacks two tasks")
    parser.add_argument(
        "--modes", nargs="+", default=["exact", "draft", "blind-0.5", "blind-0.75", "relaxed"]
    )
    parser.add_argument("--episodes", type=int, default=20, help="for each of the five tasks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--full-size", action="store_true")
    parser.add_argument("--spoiled", action="store_true")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    find_scene("metaworld/mt10").prepare_process()
    if options.full_size:
        from runtimes import save_checkpoint

        low, high = vlachunk.load_policy("conveyor").spec.state_range
        return save_checkpoint(options.out, ((low + high) / 2).tolist(), ((high - low) / 12).tolist())
    if options.spoiled:
        return print(try_spoiled_chunks(options.bundled, options.out, options.seed))

    drafts = {name: folder for name in ("bundled", "partial") if (folder := getattr(options, name))}
    columns = {
        mode: [
            cell
            for name, folder in drafts.items()
            # `exact` does not depend on the draft.
            for cell in (
                run_cells(mode, "smolvla-mini", options.out, options)
                if mode == "exact"
                else run_cells(mode, folder, options.out / name, options)
            )
        ]
        for mode in options.modes
    }
    print(f"| Draft | Objects | ms | {' | '.join(columns)} | Share drafted | Compute, ms an action |")
    for names, *cells in zip(itertools.product(drafts, SUITES, LATENCIES_MS), *columns.values(), strict=True):
        shares = "/".join(f"{100 * cell['drafted_tick_share']:.0f}" for cell in cells)
        computes = "/".join(f"{cell['compute_ms_per_action']:.0f}" for cell in cells)
        print(f"| {' | '.join([*map(str, names), *map(describe, cells), shares, computes])} |")
    for key, scale in (("success_rate", 100), ("compute_ms_per_action", 1)):
        means = (f"{scale * mean(cell[key] for cell in cells):.1f}" for cells in columns.values())
        print(f"| Mean {key} | | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
