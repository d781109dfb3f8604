"""Which episodes a report shows, and their files."""

import base64
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlachunk.evaluation.jobs import Job
from vlachunk.evaluation.journal import Journal, video_name
from vlachunk.evaluation.trial import Record
from vlachunk.evaluation.workers import Reply, Worker, distribute
from vlachunk.files import atomic_file


def make_videos(
    results: Mapping[str, Any], count: int, workers: Sequence[Worker], journal: Journal, folder: Path
) -> list[Record]:
    """The episodes that have a video, each with its `file`."""
    videos, jobs = [], []
    for episode in _worth_filming(results, count):
        condition, env, seed = key = episode["condition"], episode["env"], episode["seed"]
        name = video_name(journal.places[condition], env, seed)
        videos.append(episode | {"file": name})
        if not (folder / name).exists():
            jobs.append(
                {
                    "kind": "film",
                    "condition": condition,
                    "env": env,
                    "episode": journal.read(key),
                    "file": name,
                }
            )

    def take(job: Job, reply: Reply) -> None:
        if video := reply.get("video"):
            with atomic_file(folder / job["file"]) as staging:
                staging.write_bytes(base64.b64decode(video))

    distribute(workers, jobs, take)
    return [video for video in videos if (folder / video["file"]).exists()]


def _worth_filming(results: Mapping[str, Any], count: int) -> list[Record]:
    """Groups that show the compared modes on one seed, at one latency. With one mode, latencies are compared.

    Groups whose outcomes differ come first. Otherwise failures and successes take turns, from where each is
    rarest: near the edge of what works. A group is cut short only if not even one fits.
    """
    conditions = results["conditions"]
    compares_modes = len({each["pass_ms"] for each in conditions}) < len(conditions)
    groups: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
    for each in results["episodes"]:
        if each["error"] is None:
            latency = conditions[each["condition"]]["pass_ms"] if compares_modes else None
            groups[each["env"], latency, each["seed"]].append(each)
    outcomes = {key: frozenset(each["success"] for each in group) for key, group in groups.items()}
    alike = Counter((*key[:2], outcome) for key, outcome in outcomes.items())
    shown: Counter[object] = Counter()
    chosen: list[Record] = []
    while fitting := [
        key for key, group in groups.items() if len(chosen) + len(group) <= count or not chosen
    ]:
        best = min(
            fitting,
            key=lambda key: (
                -len(outcomes[key]),
                -len(groups[key]),
                shown[outcomes[key]],
                all(outcomes[key]),
                shown[key[0]] + shown[key[1]],
                alike[*key[:2], outcomes[key]],
            ),
        )
        shown.update((outcomes[best], *best[:2]))
        chosen += _both_outcomes(groups.pop(best), max(count, 1))
    return chosen[:count]


def _both_outcomes(group: list[Record], count: int) -> list[Record]:
    """Up to `count` of them, in their order, among which is the first of each outcome."""
    firsts = list({each["success"]: each for each in reversed(group)}.values())
    kept = sorted(group, key=lambda each: each not in firsts)[:count]
    return [each for each in group if each in kept]
