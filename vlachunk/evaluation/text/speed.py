"""One sequence at a time, beside each of `transformers`' ways to generate; and the cost of a pass in both."""

import statistics
from typing import Any

import torch
from tqdm import tqdm

from vlachunk.evaluation.tables import format_table
from vlachunk.evaluation.text.rig import Rig, Run, format_differences
from vlachunk.models.general import TransformersTarget, choose_mode, probe_logits
from vlachunk.speculation.costs import time_pass_s
from vlachunk.text.speculator import LOOKUP

KINDS = ("prose", "code", "edit")
_REFERENCE = "transformers, plain"
_PROMPT_LOOKUP_TOKENS = 10
_PASS_TOKENS = (1, 2, 3, 4, 6, 7, 8, 12, 16, 32, 64)
_CACHED_TOKENS = 64
_SWEEPS = 3


def benchmark_speed(rig: Rig, peer: Any, peer_draft: Any, count: int) -> list[dict[str, Any]]:
    """Times run from a prompt's ids to its last token, on the first `count` prompts of each kind."""
    peer_modes = {
        _REFERENCE: {},
        "transformers, assisted": {"assistant_model": peer_draft},
        "transformers, prompt lookup": {"prompt_lookup_num_tokens": _PROMPT_LOOKUP_TOKENS},
    }
    drafts = {"plain": None, "draft model": rig.draft, "lookup": LOOKUP}
    for settings in peer_modes.values():
        list(_peer_run(peer, [0] * 4, 2, settings))  # warms up

    rows = []
    for kind in KINDS:
        groups = [[prompt] for prompt in rig.prompts(kind)[:count]]
        timings = [
            rig.interleave(
                {mode: _peer_run(peer, group[0], rig.max_new_tokens, peer_modes[mode]) for mode in peer_modes}
                | {mode: rig.run(group, draft) for mode, draft in drafts.items()}
            )
            for group in tqdm(groups, kind, unit="prompt", leave=False)
        ]
        compared = rig.compare(groups, timings, _REFERENCE)
        speeds = {row["mode"]: row["tokens_per_s"] for row in compared}
        best_peer = max(speeds[mode] for mode in peer_modes)
        rows += [
            {
                "prompts": kind,
                **row,
                "against_plain": row["tokens_per_s"] / speeds["plain"],
                "against_best_transformers": row["tokens_per_s"] / best_peer,
            }
            for row in compared
        ]
    return rows


def format_speed(rows: list[dict[str, Any]]) -> str:
    header = ["prompts, mode", "tokens", "tokens/s", "against plain", "against transformers' best"]
    cells = [
        [
            f"{row['prompts']}, {row['mode']}",
            str(row["tokens"]),
            f"{row['tokens_per_s']:.2f}",
            f"{row['against_plain']:.2f}x",
            f"{row['against_best_transformers']:.2f}x",
        ]
        for row in rows
    ]
    others = [row for row in rows if row["mode"] != _REFERENCE]
    return f"{format_table(header, cells)}\n{format_differences(others, 'plain transformers')}"


def benchmark_pass_cost(rig: Rig, peer: Any) -> list[dict[str, Any]]:
    """Median ms of a pass for each token count, interleaved."""
    targets = {
        "vlachunk": rig.target.target(1, _CACHED_TOKENS + max(_PASS_TOKENS)),
        "transformers": TransformersTarget(peer, 1, choose_mode(peer, probe_logits(peer)) or "uncached"),
    }
    times_ms: dict[tuple[str, int], list[float]] = {(name, n): [] for n in _PASS_TOKENS for name in targets}
    for target in targets.values():
        target.score([0], [[0] * _CACHED_TOKENS], [1])
    for name, count in tqdm(list(times_ms) * _SWEEPS, "cost", unit="pass", leave=False):
        times_ms[name, count].append(1000 * time_pass_s(targets[name], count, _CACHED_TOKENS))
    return [
        {
            "decoder": name,
            "cached_tokens": _CACHED_TOKENS,
            "tokens": list(_PASS_TOKENS),
            "ms": [statistics.median(times_ms[name, count]) for count in _PASS_TOKENS],
        }
        for name in targets
    ]


def _peer_run(model: Any, prompt: list[int], max_new_tokens: int, settings: Any) -> Run:
    ids = torch.tensor([prompt], device=model.device)
    with torch.inference_mode():
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            **settings,
        )
    yield 0, output[0, len(prompt) :][:max_new_tokens].tolist()
