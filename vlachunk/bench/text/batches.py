"""Fixed and dynamic depth against plain decoding, as the batch grows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from torch import Tensor
from tqdm import tqdm

from vlachunk.bench.text.models import ModelPair, format_differences
from vlachunk.models.pretrained import Decoder
from vlachunk.speculation.depth import DYNAMIC
from vlachunk.speculation.protocols import Target
from vlachunk.tables import format_table
from vlachunk.text.speculator import LOOKUP

# For each kind of prompt: the drafts, and each one's fixed depths.
_TRIALS: dict[str, dict[str, tuple[int, ...]]] = {
    "prose and code": {"draft model": (1, 2, 5), "useless draft": (1,)},
    "edit": {"lookup": (2, 5, 11)},
}
_LEAST_SEQUENCES = 4  # a smaller batch is run on several sets of prompts


def benchmark_batches(pair: ModelPair, sizes: Sequence[int]) -> list[dict[str, Any]]:
    useless = replace(pair.draft, target=lambda rows, most: _OffByOne(pair.draft.target(rows, most)))
    drafts: dict[str, Decoder | str] = {"draft model": pair.draft, "useless draft": useless, "lookup": LOOKUP}
    rows = []
    for kind, size in tqdm([(kind, size) for kind in _TRIALS for size in sizes], "batches", leave=False):
        modes: dict[str, tuple[str, Any]] = {
            f"{draft}, {depth}": (draft, depth)
            for draft, depths in _TRIALS[kind].items()
            for depth in (*depths, DYNAMIC)
        }
        prompts = cycle(pair.prompts(kind))
        groups = [list(islice(prompts, size)) for _ in range(max(1, _LEAST_SEQUENCES // size))]
        timings = [
            pair.interleave(
                {"plain": pair.run(group, None)}
                | {mode: pair.run(group, drafts[draft], depth) for mode, (draft, depth) in modes.items()}
            )
            for group in groups
        ]
        plain, *others = pair.compare(groups, timings, "plain")
        rows += [
            {
                "prompts": kind,
                "batch": size,
                "draft": draft,
                "depth": depth,
                **row,
                "plain_tokens_per_s": plain["tokens_per_s"],
                "against_plain": row["tokens_per_s"] / plain["tokens_per_s"],
            }
            for (draft, depth), row in zip(modes.values(), others, strict=True)
        ]
    return rows


def format_batches(rows: list[dict[str, Any]]) -> str:
    lines: dict[str, dict[int, str]] = {}
    for row in rows:
        lines.setdefault(f"{row['prompts']}: plain, tokens/s", {})[row["batch"]] = (
            f"{row['plain_tokens_per_s']:.1f}"
        )
        lines.setdefault(f"  {row['mode']}", {})[row["batch"]] = f"{row['against_plain']:.2f}x"
    header = ["draft, depth", *(f"batch {size}" for size in next(iter(lines.values())))]
    table = format_table(header, [[name, *cells.values()] for name, cells in lines.items()])
    return f"{table}\n{format_differences(rows, 'plain decoding')}"


@dataclass(frozen=True)
class _OffByOne:
    """The worst of drafts: as costly and confident as the real one, with each guess moved to the next id."""

    target: Target

    def score(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        logits, features = self.target.score(rows, tokens, last)
        return [each.roll(1, -1) for each in logits], features

    def rollback(self, row: int, length: int) -> None:
        self.target.rollback(row, length)
