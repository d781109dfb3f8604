"""A blind comparison on a robot: who runs each episode, and what the verdicts say at the end."""

import hashlib
from collections.abc import Sequence
from itertools import combinations
from statistics import median

from vlachunk.evaluation.report import describe_interval, percent
from vlachunk.evaluation.statistics import compare_pairs
from vlachunk.files import Fields, Json
from vlachunk.intervals import wilson_interval
from vlachunk.robots.report import ReportedEpisode
from vlachunk.tables import Table, format_number, format_table

_CHANCE = 0.05  # of calling any two equal candidates different


def candidate_for(place: int, candidates: int, seed: int) -> int:
    """Return who runs the episode after `place` verdicts. Each block has every candidate, in random order."""
    block, turn = divmod(place, candidates)

    def sort_key(candidate: int) -> bytes:
        return hashlib.sha256(f"{seed} {block} {candidate}".encode()).digest()  # the same in any release

    return sorted(range(candidates), key=sort_key)[turn]


def compare(names: Sequence[str], judged: Sequence[ReportedEpisode]) -> Json:
    """Compare the candidates on report.json's judged episodes. The episodes of one block are paired."""
    by_candidate = [[episode for episode in judged if episode.candidate == at] for at in range(len(names))]
    pairs = list(combinations(range(len(names)), 2))
    comparisons = []
    for first, second in pairs:
        blocks = zip(by_candidate[first], by_candidate[second], strict=False)
        figures = compare_pairs([(bool(one.success), bool(other.success)) for one, other in blocks])
        differs = figures["p_value"] * len(pairs) <= _CHANCE  # Bonferroni's correction
        comparisons.append({"baseline": first, "other": second, **figures, "differs": differs})
    return {"candidates": list(map(_summary, names, by_candidate)), "comparisons": comparisons}


def _summary(name: str, episodes: Sequence[ReportedEpisode]) -> Fields:
    successes = [episode for episode in episodes if episode.success]
    return {
        "name": name,
        "episodes": len(episodes),
        "successes": len(successes),
        "success_interval": wilson_interval(len(successes), len(episodes)),
        "unaided_successes": sum(not episode.takeovers for episode in successes),
        "seconds_to_success": median(episode.working_s for episode in successes) if successes else None,
        "takeovers": sum(episode.takeovers for episode in episodes),
    }


def describe_comparison(comparison: Json) -> str:
    candidates = comparison["candidates"]
    table = Table.of(
        {
            "candidate": candidate["name"],
            "success": f"{candidate['successes']}/{candidate['episodes']}",
            "95% interval": describe_interval(candidate["success_interval"]),
            "with no takeover": str(candidate["unaided_successes"]),
            "median s to success": format_number(candidate["seconds_to_success"]),
            "takeovers": str(candidate["takeovers"]),
        }
        for candidate in candidates
    )
    lines = [format_table(*table)]
    for pair in comparison["comparisons"]:
        baseline, other = (candidates[pair[key]]["name"] for key in ("baseline", "other"))
        finding = "That is more than chance." if pair["differs"] else "That could be chance."
        lines.append(
            f"{other} against {baseline}: {percent(pair['difference'], '+')} "
            f"({describe_interval(pair['interval'], '+')}; p = {pair['p_value']:.2g}). {finding}"
        )
    return "\n".join(lines)
