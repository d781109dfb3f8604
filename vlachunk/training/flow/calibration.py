"""The audit, tried on held-out frames. Half choose its noise and threshold, and half measure it."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlachunk.control.draft import run_draft
from vlachunk.policies.draft_network import DraftNetwork
from vlachunk.policies.flow.audit import LEAST_ROWS, Auditor, accepted_rows, distances
from vlachunk.policies.lerobot.flow import ExactFlow
from vlachunk.training.flow.segments import Segment, shards_of
from vlachunk.training.store import Rows, build_store
from vlachunk.training.team import Team

LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)  # of noise, from which calibration chooses
KINDS = ("own", "draft", "other_scene", "flipped")
CLEARLY_WRONG = 1.0  # standard deviations, in some joint of the first rows
_OWN_PASSED = 0.99
_SPOILED_PASSED = 0.035
_SECOND_LEVEL_GAIN = 0.02  # in drafts that pass, for which it is worth its cost

type Trials = Mapping[str, Tensor]
"""For each frame: `chunks` [kinds, rows, joints], `moves` [kinds, levels, rows, joints] and its `segment`."""


class Calibration(NamedTuple):
    levels: tuple[float, ...]
    threshold: float
    speeds: tuple[int, ...]


def try_audit(
    team: Team,
    model: ExactFlow,
    draft: DraftNetwork,
    segments: Sequence[Segment],
    others: Tensor,
    run_key: str,
) -> Trials:
    """`others` are chunks from other episodes."""
    size = draft.size
    weights = draft.arrays()
    auditor = Auditor(model.engine, LEVELS, (size.rows, model.config.max_action_dim), draft.actions.std)

    def try_segments(span: range) -> Rows:
        torch.manual_seed(span.start)
        trials = []
        for index in span:
            for found in segments[index].answers(1):
                signs = torch.ones(size.joints)
                signs[torch.randint(size.joints, ())] = -1
                own = found.chunks[0]
                drafted = torch.from_numpy(run_draft(weights, *found.inputs[0]))
                chunks = [own, drafted, others[torch.randint(len(others), ())], own * signs]
                with model.engine.running():
                    moves = [auditor.moves(found.context, each) for each in chunks]
                trials.append((torch.stack(chunks).numpy(), torch.stack(moves).numpy(), np.int64(index)))
        return dict(
            zip(("chunks", "moves", "segment"), map(np.stack, zip(*trials, strict=True)), strict=True)
        )

    store = build_store(team, "audits", run_key, shards_of(segments), try_segments, "segment")
    return store.take(range(len(store)))


def calibrate(trials: Trials, scale: Tensor, speeds: tuple[int, ...]) -> tuple[Calibration, dict[str, Any]]:
    """Every other segment sets the audit, and the rest measure it. `scale` is each joint's deviation."""
    is_second = trials["segment"] % 2 == 1
    halves = [{name: each[half] for name, each in trials.items()} for half in (~is_second, is_second)]
    is_split = bool(is_second.any() and not is_second.all())
    setting, measuring = halves if is_split else (trials, trials)

    def merit(each: Calibration) -> float:
        return measure(setting, scale, each)["drafts_passed"] - _SECOND_LEVEL_GAIN * len(each.levels)

    choices = [*combinations(LEVELS, 1), *combinations(LEVELS, 2)]
    best = max((_with_threshold(setting, scale, Calibration(each, 0, speeds)) for each in choices), key=merit)
    return best, measure(measuring, scale, best) | {"set_on_others": is_split}


def measure(trials: Trials, scale: Tensor, calibration: Calibration) -> dict[str, Any]:
    distance = _distances(trials, scale, calibration)
    accepted = torch.tensor([accepted_rows(each, calibration.threshold) for each in distance.flatten(0, 1)])
    rows = dict(zip(KINDS, accepted.view(-1, len(KINDS)).T, strict=True))
    is_wrong = dict(zip(KINDS, _is_clearly_wrong(trials, scale).T, strict=True))

    def mean(values: Tensor) -> float | None:
        return float(values.float().mean()) if len(values) else None

    shares = {
        "frames": len(distance),
        "drafts_passed": mean(rows["draft"] > 0),
        "rows_accepted": mean(rows["draft"][rows["draft"] > 0]) or 0.0,
        "own_passed": mean(rows["own"] > 0),
    }
    for kind in ("other_scene", "flipped"):
        shares[f"{kind}_refused"] = mean(rows[kind] == 0)
        shares[f"{kind}_clearly_wrong_refused"] = mean(rows[kind][is_wrong[kind]] == 0)
    return shares


def describe_calibration(report: Mapping[str, Any]) -> str:
    def percent(key: str) -> str:
        return "-" if report[key] is None else f"{report[key]:.0%}"

    lines = [
        f"On {report['frames']} held-out frames:",
        f"  {percent('drafts_passed')} of drafts pass, with {report['rows_accepted']:.0f} rows on average. "
        f"Of the policy's own chunks, {percent('own_passed')} do.",
        *(
            f"  {percent(f'{kind}_refused')} of {name} are refused; of those that are clearly wrong, "
            f"{percent(f'{kind}_clearly_wrong_refused')}."
            for kind, name in (
                ("other_scene", "other scenes' chunks"),
                ("flipped", "chunks with a joint flipped"),
            )
        ),
    ]
    if not report["set_on_others"]:
        lines.append("So few frames were held out that these also set the threshold. Give more episodes.")
    if not report["unseen_by_policy"]:
        lines.append("If the policy was trained on this dataset, fewer drafts may pass on a robot.")
    return "\n".join(lines)


def _distances(trials: Trials, scale: Tensor, calibration: Calibration) -> Tensor:
    """[frames, kinds, rows]"""
    moves = trials["moves"][:, :, [LEVELS.index(each) for each in calibration.levels]]
    return distances(moves, trials["chunks"] / scale, calibration.speeds)


def _is_clearly_wrong(trials: Trials, scale: Tensor) -> Tensor:
    """[frames, kinds]. Flipping a joint that rests at its mean, say, spoils nothing."""
    first = trials["chunks"][:, :, :LEAST_ROWS]
    return ((first - first[:, :1]) / scale).abs().amax((2, 3)) >= CLEARLY_WRONG


def _with_threshold(trials: Trials, scale: Tensor, calibration: Calibration) -> Calibration:
    """Wide enough for nearly all of the policy's own chunks, unless that lets spoiled ones through."""
    own, _, other, flipped = _distances(trials, scale, calibration)[..., :LEAST_ROWS].amax(2).unbind(1)
    is_wrong = _is_clearly_wrong(trials, scale)[:, KINDS.index("flipped")]

    def limit(spoiled: Tensor) -> float:
        return float(spoiled.quantile(_SPOILED_PASSED, interpolation="lower")) if len(spoiled) else math.inf

    # A joint that never moves is the same when flipped, and must not close the audit to everything.
    every_flip = max(limit(flipped), float(own.median()))
    threshold = min(float(own.quantile(_OWN_PASSED)), limit(other), limit(flipped[is_wrong]), every_flip)
    return calibration._replace(threshold=threshold)
