"""Which episodes a report shows, and their files."""

import base64
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from vlachunk.evaluation.jobs import Job
from vlachunk.evaluation.journal import VIDEOS, Journal
from vlachunk.evaluation.trial import Record
from vlachunk.evaluation.workers import Reply, Worker, distribute
from vlachunk.files import atomic_file


def make_videos(
    episodes: Sequence[Record], count: int, workers: Sequence[Worker], journal: Journal, folder: Path
) -> list[Record]:
    """The episodes that have a video, each with its `file`."""
    videos, jobs = [], []
    for episode in _worth_filming(episodes, count):
        condition, env, seed = key = episode["condition"], episode["env"], episode["seed"]
        name = f"{VIDEOS}/{condition}-{''.join(c if c.isalnum() else '_' for c in env[-80:])}-{seed}.webm"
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


def _worth_filming(episodes: Sequence[Record], count: int) -> list[Record]:
    """Failures and successes in turn, spread over conditions and environments.

    The failures are from where they are rarest, and the successes likewise: near the edge of what works.
    """
    alike = Counter((each["condition"], each["env"], each["success"]) for each in episodes)
    left = [each for each in episodes if each["error"] is None]
    chosen: list[Record] = []
    while left and len(chosen) < count:
        shown = Counter((key, each[key]) for each in chosen for key in ("success", "condition", "env"))
        best = min(
            left,
            key=lambda each: (
                shown["success", each["success"]],
                each["success"],
                shown["condition", each["condition"]] + shown["env", each["env"]],
                alike[each["condition"], each["env"], each["success"]],
            ),
        )
        left.remove(best)
        chosen.append(best)
    return chosen
