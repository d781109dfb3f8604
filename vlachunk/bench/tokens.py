"""One of LeRobot's token policies on our core, beside LeRobot's own decoding."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vlachunk.bench.timer import time_calls
from vlachunk.errors import ChunkError
from vlachunk.policies.lerobot.tokens import LeRobotTokens, TokenModel
from vlachunk.policies.tokens.draft import load_token_draft
from vlachunk.policies.tokens.policy import TokenPolicy
from vlachunk.tables import format_number, format_table
from vlachunk.types import Chunk, Observation, Query

_LABELS = {
    "lerobot": "LeRobot's own",
    "plain": "plain",
    "exact_untrained": "exact, no trained draft",
    "exact": "exact, trained draft",
}


def benchmark_tokens(
    loaded: TokenModel, folder: Path, requests: Sequence[Query], seed: int
) -> list[dict[str, Any]]:
    """A row for each mode. Times are end to end, and include the chunks that did not decode."""
    model = LeRobotTokens(loaded)
    policies = {"plain": TokenPolicy(model, "plain"), "exact_untrained": TokenPolicy(model)}
    model.draft = load_token_draft(folder)
    if model.draft:
        policies["exact"] = TokenPolicy(model)
    modes = {"lerobot": model.own_chunk, **{name: each.predict for name, each in policies.items()}}
    timings = time_calls(
        {name: partial(_even_if_undecodable, each) for name, each in modes.items()}, requests, seed
    )
    chunks = {mode: each.results for mode, each in timings.items()}
    times_ms = {mode: np.array(each.ms) for mode, each in timings.items()}
    return [
        {
            "mode": mode,
            "chunks": len(requests),
            "ms_per_chunk": float(times_ms[mode].mean()),
            "speed_up": float(times_ms["plain"].mean() / times_ms[mode].mean()),
            "passes_per_chunk": float(np.mean([each.passes for each in made])) if mode in policies else None,
            "decoded": sum(each.actions.size > 0 for each in made),
            "same_as_lerobot": sum(
                ours.actions.size > 0 and np.array_equal(ours.actions, theirs.actions)
                for ours, theirs in zip(made, chunks["lerobot"], strict=True)
            ),
        }
        for mode, made in chunks.items()
    ]


def format_token_rows(rows: list[dict[str, Any]]) -> str:
    cells = [
        [
            _LABELS[row["mode"]],
            f"{row['ms_per_chunk']:.1f}",
            f"{row['speed_up']:.2f}x",
            format_number(row["passes_per_chunk"], 2),
            f"{row['decoded']}/{row['chunks']}",
            f"{row['same_as_lerobot']}/{row['decoded']}",
        ]
        for row in rows
    ]
    return format_table(["mode", "ms/chunk", "speed-up", "passes", "decoded", "same as LeRobot"], cells)


def _even_if_undecodable(predict: Any, observation: Observation, task: str) -> Chunk:
    try:
        return predict(observation, task)
    except ChunkError as error:
        return error.spent or Chunk(np.empty((0, 0), np.float32))
