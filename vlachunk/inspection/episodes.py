"""Every episode of a session, from its whole trace and from the report beside it."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vlachunk.errors import InputError
from vlachunk.files import Json
from vlachunk.inspection.trace import outline_lines
from vlachunk.robots.report import REPORT_FILE, StoredReport, read_report


@dataclass
class EpisodeSummary:
    number: int  # as the terminal, the report and the dataset have it
    attempt: int
    started_s: float = math.nan  # since 1970; NaN on the virtual clock
    seconds: float = 0.0
    tasks: list[str] = field(default_factory=list)
    fault: str | None = None
    verdict: str | None = None
    takeovers: int | None = None  # None without a report
    candidate: str | None = None  # None until a comparison is finished


def read_episodes(trace_path: Path) -> list[EpisodeSummary]:
    """Return the episodes in the order in which they ran, discarded ones included."""
    episodes: dict[int, EpisodeSummary] = {}
    by_seed: dict[object, int] = {}  # a trace that does not number its episodes has their seeds
    for line in outline_lines(trace_path):
        with suppress(KeyError, TypeError, ValueError):  # the trace's reader counts damaged lines
            number = line["episode"] if "episode" in line else by_seed.setdefault(line["seed"], len(by_seed))
            attempt = int(line.get("attempt", int(number)))
            _add_line(episodes.setdefault(attempt, EpisodeSummary(int(number), attempt)), line)
    # A rollout has no such report, and a damaged one must not cost the plots.
    with suppress(OSError, InputError, LookupError, TypeError, ValueError):
        _add_report(episodes, read_report(trace_path.with_name(REPORT_FILE)))
    return [episodes[attempt] for attempt in sorted(episodes)]


def _add_line(episode: EpisodeSummary, line: Json) -> None:
    if "fault" in line:
        episode.fault = str(line["fault"])
        return
    episode.seconds = max(episode.seconds, float(line["time_s"]))
    if math.isnan(episode.started_s) and line.get("wall_time_s"):
        episode.started_s = float(line["wall_time_s"])
    if "task" in line:
        episode.tasks.append(str(line["task"]))


def _add_report(episodes: dict[int, EpisodeSummary], report: StoredReport) -> None:
    verdicts = report.verdicts_by_attempt()
    names = [candidate["name"] for candidate in (report.comparison or {}).get("candidates", ())]
    for entry in (*report.episodes, *report.discarded):
        episode = episodes.setdefault(entry.place, EpisodeSummary(entry.episode, entry.place))
        episode.tasks = episode.tasks or [entry.task]
        episode.verdict = verdicts[entry.place]
        episode.takeovers = entry.takeovers
        episode.candidate = str(names[entry.candidate]) if names else None
