"""The report.json of `vlachunk robot`, from which a session resumes."""

import json
import math
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from vlachunk.control.trace import RUNS_FOLDER, RunReport
from vlachunk.errors import InputError
from vlachunk.files import Fields, Json, exclusive, is_same_digest, write_json
from vlachunk.intervals import wilson_interval
from vlachunk.robots import spool

REPORT_FILE = "report.json"
_FORMAT = {"format": "vlachunk.robot", "format_version": 1}
_SEED_BITS = 53  # which JSON keeps
_MAY_CHANGE = ("policy", "depth", "candidates", "episodes")  # the weights' hash stands for their path
_FIXED_IN_A_COMPARISON = ("task", "duration")  # which older releases did not store
_LOCK_FILE = "session.lock"
_TICK_FIELDS = ("index", "time_s", "request_id", "row", "observation_age_s", "lead", "limited", "lateness_s")


class ReportedEpisode(BaseModel):
    """An entry of report.json's episodes. Keys that only people read are kept as they are."""

    model_config = ConfigDict(extra="allow")

    episode: int = 0
    attempt: int | None = None
    task: str = ""
    success: bool | None = None
    stopped: bool = False
    fault: str | None = None
    takeovers: int = 0
    working_s: float = 0.0
    candidate: int = 0  # in a comparison
    last_ticks: list[Fields] = []

    @property
    def place(self) -> int:
        """Its place among all episodes that were begun. An older report numbered its episodes so."""
        return self.episode if self.attempt is None else self.attempt


class StoredReport(BaseModel):
    format: Literal["vlachunk.robot"]
    format_version: Literal[1]
    settings: Json
    episodes: list[ReportedEpisode]
    discarded: list[ReportedEpisode] = []
    episodes_begun: int = 0
    order_seed: int = Field(default_factory=lambda: secrets.randbits(_SEED_BITS))  # of a comparison
    comparison: Json | None = None

    def verdicts_by_attempt(self) -> dict[int, str | None]:
        names = {True: spool.SUCCESS, False: spool.FAILURE, None: None}
        verdicts = {episode.place: names[episode.success] for episode in self.episodes}
        return verdicts | {episode.place: spool.DISCARD for episode in self.discarded}


class RobotReport:
    def __init__(self, out: Path, folder: Path, settings: Fields) -> None:
        """Continue the report in `folder`, if there is one. `out` gets a copy, as the latest report."""
        self.path = folder / REPORT_FILE
        self._copy = out / REPORT_FILE
        self._settings = settings
        empty = StoredReport.model_validate(_FORMAT | {"settings": settings, "episodes": []})
        earlier = read_report(self.path) if self.path.exists() else empty
        self.episodes = earlier.episodes
        self.discarded = earlier.discarded
        self.begun = earlier.episodes_begun
        self.order_seed = earlier.order_seed
        self.comparison: Fields | None = None  # once that is finished

    @property
    def judged(self) -> list[ReportedEpisode]:
        """The episodes that have a verdict, and that no fault or operator cut short."""
        whole = [episode for episode in self.episodes if not (episode.fault or episode.stopped)]
        return [episode for episode in whole if episode.success is not None]

    @property
    def verdicts(self) -> list[bool]:
        return [bool(episode.success) for episode in self.judged]

    def judge(self, episode: ReportedEpisode, verdict: str) -> None:
        """Set or change the verdict of the latest episode."""
        for listed in (self.episodes, self.discarded):
            if listed and listed[-1] is episode:
                listed.pop()
        is_kept = verdict != spool.DISCARD
        episode.success = verdict == spool.SUCCESS if is_kept else None
        (self.episodes if is_kept else self.discarded).append(episode)
        self.save()

    def begin_episode(self) -> None:
        """Count a new episode and save, so that a run that is killed in its first one can be resumed."""
        self.begun += 1
        write_json(self.path, self._contents())

    def save(self) -> None:
        for path in (self.path, self._copy):
            write_json(path, self._contents())

    @property
    def next_episode(self) -> int:
        """The number of the next episode, where no dataset numbers them. A discarded one is done again."""
        return max((episode.episode + 1 for episode in self.episodes), default=0)

    @property
    def was_killed_in_an_episode(self) -> bool:
        listed = [episode.place for episode in (*self.episodes, *self.discarded)]
        return self.begun > 0 and self.begun - 1 not in listed

    def describe_success(self) -> str | None:
        if not (verdicts := self.verdicts):
            return None
        low, high = wilson_interval(sum(verdicts), len(verdicts))
        labels = "".join(f" ({label})" for label in ("simulated", "lossy") if self._settings[label])
        discarded = f" Discarded: {len(self.discarded)}." if self.discarded else ""
        aided = sum(bool(episode.takeovers) for episode in self.judged if episode.success)
        discarded += f" Successes with a takeover: {aided}." if aided else ""
        return (
            f"Success{labels}: {sum(verdicts)}/{len(verdicts)}, or {sum(verdicts) / len(verdicts):.0%} "
            f"(95% interval {low:.0%} to {high:.0%}).{discarded}"
        )

    def _contents(self) -> Fields:
        verdicts = self.verdicts
        blind = {"order_seed": self.order_seed, "comparison": self.comparison}
        return {
            **_FORMAT,
            "settings": self._settings,
            "success_rate": sum(verdicts) / len(verdicts) if verdicts else None,
            "success_interval": wilson_interval(sum(verdicts), len(verdicts)) if verdicts else None,
            "episodes_begun": self.begun,
            "episodes": [episode.model_dump(exclude_unset=True) for episode in self.episodes],
            "discarded": [episode.model_dump(exclude_unset=True) for episode in self.discarded],
            **(blind if self._settings.get("compare") else {}),
        }


@contextmanager
def locked_session(folder: Path) -> Iterator[None]:
    """Keep a second command from writing the same run's report."""
    busy = f"The session in {folder} is still running. End it before you resume it."
    with ExitStack() as cleanup, exclusive(folder / _LOCK_FILE, busy):
        # The file is deleted after the lock is released, and only if this process held it.
        cleanup.callback((folder / _LOCK_FILE).unlink, missing_ok=True)
        yield


def read_report(path: Path) -> StoredReport:
    try:
        return StoredReport.model_validate(json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, from a newer release, or not a robot's report.") from error


def find_run_to_resume(out: Path, settings: Fields, has_dataset: bool) -> Path | None:
    """Return the folder of the latest run with these settings.

    Return None if `--resume` can only mean a new session, which adds to a dataset that is there.
    """
    problem = None
    if not has_dataset:
        problem = f"{out} holds no run to resume. Give that run's --out, or leave --resume out."
    for index, path in enumerate(sorted((out / RUNS_FOLDER).glob(f"*/{REPORT_FILE}"), reverse=True)):
        report = read_report(path)
        stored = report.settings
        if is_same_digest(stored.get("weights_hash"), settings["weights_hash"]):
            stored["weights_hash"] = settings["weights_hash"]
        free = [key for key in _FIXED_IN_A_COMPARISON if not (settings["compare"] and key in stored)]
        changed = [key for key in _changed_settings(stored, settings) if key not in (*_MAY_CHANGE, *free)]
        was_single = stored.get("episodes") == 1
        if not (changed or (was_single and has_dataset)):
            return path.parent
        verdicts = sum(episode.success is not None for episode in report.episodes)
        is_finished = was_single or verdicts >= stored.get("episodes", math.inf)
        if index == 0 and changed and not (has_dataset and is_finished and not settings["compare"]):
            key = changed[0]
            problem = f"Cannot resume the latest run in {out}: its {key} was {stored.get(key)}, "
            problem += f"not {settings[key]}."
            problem += " To add a new session to the dataset, give another --out." if has_dataset else ""
    if problem:
        raise InputError(problem)
    return None


def stored_dtypes(folder: Path) -> list[str | None]:
    """Return the dtype of each policy in that run."""
    settings = read_report(folder / REPORT_FILE).settings
    return [policy.get("dtype") for policy in settings.get("compare") or [settings]]


def _changed_settings(stored: Fields, settings: Fields) -> list[str]:
    """Return the settings that differ. A missing one counts as None, and no dtype matches any."""

    def is_same(key: str, value: object) -> bool:
        was = stored.get(key)
        if key == "compare" and isinstance(was, list) and isinstance(value, list) and len(was) == len(value):
            return not any(map(_changed_settings, was, value))
        return was == value or (key == "dtype" and value is None)

    return [key for key, value in settings.items() if not is_same(key, value)]


def describe_run(report: RunReport) -> Fields:
    """Return a run's entry for report.json's episodes."""
    last_ticks = [
        {name: getattr(tick, name) for name in _TICK_FIELDS}
        | {"action": None if tick.action is None else tick.action.tolist()}
        for tick in report.last_ticks
    ]
    ages_s = report.observation_age_s
    return report.counts | {
        "lossy": report.lossy,
        "warnings": report.warnings,
        "fault": report.fault,
        "seconds": report.last_ticks[-1].time_s if report.ticks else 0.0,
        "lateness_p99_ms": 1000 * float(np.percentile(report.lateness_s, 99)) if report.ticks else None,
        "observation_age_ms": 1000 * float(np.mean(ages_s)) if ages_s else None,
        "last_ticks": last_ticks if report.fault else [],
    }
