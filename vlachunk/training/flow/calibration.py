"""The check's anchor, levels of noise and threshold, chosen on held-out trials, and how they then do."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlachunk.policies.flow.check import LEAST_ROWS, Anchor, accepted_rows, distances, steady_rows
from vlachunk.policies.flow.speculator import DEFAULT_REFRESH
from vlachunk.training.flow.trials import ANCHORS, KINDS, LEVELS
from vlachunk.training.joints import GRIPPER_WORDS

_OWN_PASSED, _SPOILED_PASSED = 0.95, 0.045
CLEARLY_WRONG = 1.0  # standard deviations, in some joint of the first rows
_SECOND_LEVEL_GAIN = 0.02  # in drafts that pass, for which it is worth its cost
_END_SHARE, _AT_THE_ENDS = 0.1, 0.9  # of a joint's range, and of its values

type Trials = Mapping[str, Tensor]


class Calibration(NamedTuple):
    anchor: Anchor
    levels: tuple[float, ...]
    threshold: float
    grippers: tuple[int, ...]
    speeds: tuple[int, ...]


def find_grippers(names: Sequence[str], chunks: Tensor) -> tuple[int, ...]:
    """By name. If none is named so, those joints of chunks [n, rows, joints] that jump between two values."""
    if named := [at for at, name in enumerate(names) if any(word in name.lower() for word in GRIPPER_WORDS)]:
        return tuple(named)
    values = chunks[:, 0]
    low, high = values.quantile(torch.tensor([0.02, 0.98]), dim=0)
    is_at_an_end = torch.minimum(values - low, high - values) < _END_SHARE * (high - low)
    return tuple((is_at_an_end.float().mean(0) > _AT_THE_ENDS).nonzero().flatten().tolist())


def calibrate(
    trials: Trials, scale: Tensor, grippers: tuple[int, ...], speeds: tuple[int, ...]
) -> tuple[Calibration, dict[str, Any]]:
    """Every other stretch sets the check, and the rest measure it. `scale` is each joint's deviation."""
    is_second = trials["stretch"] % 2 == 1
    halves = [{name: each[half] for name, each in trials.items()} for half in (~is_second, is_second)]
    is_split = bool(is_second.any() and not is_second.all())
    setting, measuring = halves if is_split else (trials, trials)

    def merit(each: Calibration) -> float:
        return _shares(setting, scale, each)["drafts_passed"] - _SECOND_LEVEL_GAIN * len(each.levels)

    choices = product(ANCHORS, [*combinations(LEVELS, 1), *combinations(LEVELS, 2)])
    best = max(
        (_with_threshold(setting, scale, Calibration(*each, 0, grippers, speeds)) for each in choices),
        key=merit,
    )
    return best, {"frames": len(measuring["stretch"]), "set_on_others": is_split} | _shares(
        measuring, scale, best
    )


def expected_speed_up(passed: float, exact_s: float, drafted_s: float) -> float:
    """Over exact chunks at the same rate of requests, if each draft passes by this chance."""
    tries = sum(passed**earlier for earlier in range(DEFAULT_REFRESH))
    return (1 + passed * tries) * exact_s / (exact_s + tries * drafted_s)


def describe_calibration(report: Mapping[str, Any]) -> str:
    def percent(key: str) -> str:
        return "-" if report[key] is None else f"{report[key]:.0%}"

    lines = [
        f"On {report['frames']} held-out frames, each checked against an earlier frame's context:",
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
        f"Here an exact chunk takes {report['exact_ms']:.3g} ms, and a drafted and checked one "
        f"{report['drafted_ms']:.3g}.",
        f"Expect relaxed decoding (lossy) to be {report['speed_up']:.1f} times as fast.",
    ]
    if not report["set_on_others"]:
        lines.append("So few frames were held out that these also set the threshold. Give more episodes.")
    return "\n".join(lines)


def _judged(trials: Trials, scale: Tensor, calibration: Calibration) -> tuple[Tensor, Tensor]:
    """Each row's distance [n, kinds, rows], and the rows before a gripper changes, [n, kinds]."""
    moves = trials["moves"][:, ANCHORS.index(calibration.anchor)]
    steady = steady_rows(trials["chunks"], trials["first_action"][:, None, None], scale, calibration.grippers)
    moves = moves[:, :, [LEVELS.index(each) for each in calibration.levels]]
    return distances(moves, trials["chunks"] / scale, calibration.speeds), steady


def _is_clearly_wrong(trials: Trials, scale: Tensor) -> Tensor:
    """[n, kinds]. Flipping a joint that rests at its mean, say, spoils nothing."""
    first = trials["chunks"][:, :, :LEAST_ROWS]
    return ((first - first[:, :1]) / scale).abs().amax((2, 3)) >= CLEARLY_WRONG


def _with_threshold(trials: Trials, scale: Tensor, calibration: Calibration) -> Calibration:
    """Wide enough for most of the policy's own chunks, unless that lets spoiled ones through."""
    distance, steady = _judged(trials, scale, calibration)
    worst, moves_gripper = distance[..., :LEAST_ROWS].amax(2), steady < min(LEAST_ROWS, distance.shape[2])
    _, _, other, flipped = worst.masked_fill(moves_gripper, torch.inf).unbind(1)
    own, is_wrong = worst[:, KINDS.index("own")], _is_clearly_wrong(trials, scale)[:, KINDS.index("flipped")]

    def limit(spoiled: Tensor) -> float:
        return float(spoiled.quantile(_SPOILED_PASSED, interpolation="lower")) if len(spoiled) else math.inf

    # A joint that never moves is the same when flipped, and must not close the check to everything.
    every_flip = max(limit(flipped), float(own.median()))
    threshold = min(float(own.quantile(_OWN_PASSED)), limit(other), limit(flipped[is_wrong]), every_flip)
    return calibration._replace(threshold=threshold)


def _shares(trials: Trials, scale: Tensor, calibration: Calibration) -> dict[str, Any]:
    distance, steady = _judged(trials, scale, calibration)
    rows = dict(zip(KINDS, accepted_rows(distance, calibration.threshold, steady).T, strict=True))
    is_wrong = dict(zip(KINDS, _is_clearly_wrong(trials, scale).T, strict=True))

    def mean(values: Tensor) -> float | None:
        return float(values.float().mean()) if len(values) else None

    shares = {
        "drafts_passed": mean(rows["draft"] > 0),
        "rows_accepted": mean(rows["draft"][rows["draft"] > 0]) or 0.0,
        "own_passed": mean(rows["own"] > 0),
    }
    for kind in ("other_scene", "flipped"):
        shares[f"{kind}_refused"] = mean(rows[kind] == 0)
        shares[f"{kind}_clearly_wrong_refused"] = mean(rows[kind][is_wrong[kind]] == 0)
    return shares
