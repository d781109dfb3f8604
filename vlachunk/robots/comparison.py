"""A blind comparison on a robot: who runs each episode, and what the verdicts say at the end."""

import hashlib
from collections.abc import Sequence
from itertools import combinations
from statistics import median

from vlachunk.evaluation.report import describe_interval, percent
from vlachunk.evaluation.statistics import compare_pairs
from vlachunk.files import Json
from vlachunk.intervals import wilson_interval
from vlachunk.tables import Table, format_number, format_table

_CHANCE = 0.05  # of calling any two equal candidates different


def candidate_for(place: int, candidates: int, seed: int) -> int:
    """Return who runs the episode after `place` verdicts. Each block has every candidate, in random order."""
    block, turn = divmod(place, candidates)

    def lot(candidate: int) -> bytes:
        return hashlib.sha256(f"{seed} {block} {candidate}".encode()).digest()  # the same in any release

    return sorted(range(candidates), key=lot)[turn]


def compare(names: Sequence[str], judged: Sequence[Json]) -> Json:
    """Compare the candidates on report.json's judged episodes. The episodes of one block are paired."""
    own = [[each for each in judged if each["candidate"] == index] for index in range(len(names))]
    pairs = list(combinations(range(len(names)), 2))
    comparisons = []
    for first, second in pairs:
        outcomes = [
            (one["success"], other["success"]) for one, other in zip(own[first], own[second], strict=False)
        ]
        figures = compare_pairs(outcomes)
        differs = figures["p_value"] * len(pairs) <= _CHANCE  # Bonferroni's correction
        comparisons.append({"baseline": first, "other": second, **figures, "differs": differs})
    return {"candidates": list(map(_summary, names, own)), "comparisons": comparisons}


def _summary(name: str, episodes: Sequence[Json]) -> Json:
    successes = [each for each in episodes if each["success"]]
    return {
        "name": name,
        "episodes": len(episodes),
        "successes": len(successes),
        "success_interval": wilson_interval(len(successes), len(episodes)),
        "unaided_successes": sum(not each["takeovers"] for each in successes),
        "seconds_to_success": median(each["working_s"] for each in successes) if successes else None,
        "takeovers": sum(each["takeovers"] for each in episodes),
    }


def describe_comparison(comparison: Json) -> str:
    candidates = comparison["candidates"]
    table = Table.of(
        {
            "candidate": each["name"],
            "success": f"{each['successes']}/{each['episodes']}",
            "95% interval": describe_interval(each["success_interval"]),
            "with no takeover": str(each["unaided_successes"]),
            "median s to success": format_number(each["seconds_to_success"]),
            "takeovers": str(each["takeovers"]),
        }
        for each in candidates
    )
    lines = [format_table(*table)]
    for each in comparison["comparisons"]:
        baseline, other = (candidates[each[key]]["name"] for key in ("baseline", "other"))
        finding = "That is more than chance." if each["differs"] else "That could be chance."
        lines.append(
            f"{other} against {baseline}: {percent(each['difference'], '+')} "
            f"({describe_interval(each['interval'], '+')}; p = {each['p_value']:.2g}). {finding}"
        )
    return "\n".join(lines)
