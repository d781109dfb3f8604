"""One sequence at a time, beside each of `transformers`' ways to generate; and the cost of a pass in both."""

from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from vlachunk.bench.text.models import ModelPair, Run, format_differences
from vlachunk.bench.timer import median_ms
from vlachunk.models.general import TransformersTarget, choose_mode, probe_logits
from vlachunk.speculation.costs import time_pass_s
from vlachunk.tables import format_rows
from vlachunk.text.speculator import LOOKUP

KINDS = ("prose", "code", "edit")
_REFERENCE = "transformers, plain"
_PROMPT_LOOKUP_TOKENS = 10
_PASS_TOKENS = (1, 2, 3, 4, 6, 7, 8, 12, 16, 32, 64)
_CACHED_TOKENS = 64
_SWEEPS = 3


def benchmark_speed(pair: ModelPair, peer: Any, peer_draft: Any, count: int) -> list[dict[str, Any]]:
    """Times run from a prompt's ids to its last token, on the first `count` prompts of each kind."""
    peer_modes = {
        _REFERENCE: {},
        "transformers, assisted": {"assistant_model": peer_draft},
        "transformers, prompt lookup": {"prompt_lookup_num_tokens": _PROMPT_LOOKUP_TOKENS},
    }
    drafts = {"plain": None, "draft model": pair.draft, "lookup": LOOKUP}
    for settings in peer_modes.values():
        list(_peer_run(peer, [0] * 4, 2, settings))  # warms up

    rows = []
    for kind in KINDS:
        groups = [[prompt] for prompt in pair.prompts(kind)[:count]]
        timings = [
            pair.interleave(
                {
                    mode: _peer_run(peer, group[0], pair.max_new_tokens, peer_modes[mode])
                    for mode in peer_modes
                }
                | {mode: pair.run(group, draft) for mode, draft in drafts.items()}
            )
            for group in tqdm(groups, kind, unit="prompt", leave=False)
        ]
        compared = pair.compare(groups, timings, _REFERENCE)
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
    columns = {
        "prompts, mode": "{prompts}, {mode}",
        "tokens": "{tokens}",
        "tokens/s": "{tokens_per_s:.2f}",
        "against plain": "{against_plain:.2f}x",
        "against transformers' best": "{against_best_transformers:.2f}x",
    }
    others = [row for row in rows if row["mode"] != _REFERENCE]
    return f"{format_rows(rows, columns)}\n{format_differences(others, 'plain transformers')}"


def benchmark_pass_cost(pair: ModelPair, peer: Any) -> list[dict[str, Any]]:
    """Median ms of a pass for each token count, interleaved."""
    targets = {
        "vlachunk": pair.target.target(1, _CACHED_TOKENS + max(_PASS_TOKENS)),
        "transformers": TransformersTarget(peer, 1, choose_mode(peer, probe_logits(peer)) or "uncached"),
    }
    for target in targets.values():
        target.score([0], [[0] * _CACHED_TOKENS], [1])
    passes = {
        (name, n): partial(time_pass_s, targets[name], n, _CACHED_TOKENS)
        for name in targets
        for n in _PASS_TOKENS
    }
    ms = median_ms(passes, _SWEEPS)
    return [
        {
            "decoder": name,
            "cached_tokens": _CACHED_TOKENS,
            "tokens": list(_PASS_TOKENS),
            "ms": [ms[name, count] for count in _PASS_TOKENS],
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
