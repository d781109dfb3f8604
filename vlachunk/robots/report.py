"""The report.json of `vlachunk robot`, from which a session resumes."""

import json
import secrets
from pathlib import Path

import numpy as np

from vlachunk.control.trace import RUNS_FOLDER, RunReport
from vlachunk.errors import InputError
from vlachunk.evaluation.statistics import wilson_interval
from vlachunk.files import Json, is_same_digest, write_json
from vlachunk.robots import spool

REPORT_FILE = "report.json"
_FORMAT = {"format": "vlachunk.robot", "format_version": 1}
_SEED_BITS = 53  # which JSON keeps
_MAY_CHANGE = ("policy", "depth", "candidates")  # the weights' hash is compared in place of their path
_TICK_FIELDS = ("index", "time_s", "request_id", "row", "observation_age_s", "lead", "limited", "lateness_s")


class RobotReport:
    def __init__(self, out: Path, folder: Path, settings: Json) -> None:
        """It carries on from what `folder` holds. `out` gets a copy, as the latest report."""
        self.path = folder / REPORT_FILE
        self._copy = out / REPORT_FILE
        self._settings = settings
        earlier = read_report(self.path) if self.path.exists() else {}
        self.episodes: list[Json] = earlier.get("episodes", [])
        self.discarded: list[Json] = earlier.get("discarded", [])
        self.begun: int = earlier.get("episodes_begun", 0)
        self.order_seed: int = earlier.get("order_seed", secrets.randbits(_SEED_BITS))  # for a comparison
        self.comparison: Json | None = None  # once that is finished

    @property
    def judged(self) -> list[Json]:
        """Not an episode that a fault or the operator cut short, or that nobody judged."""
        whole = [each for each in self.episodes if not (each["fault"] or each["stopped"])]
        return [each for each in whole if each["success"] is not None]

    @property
    def verdicts(self) -> list[bool]:
        return [each["success"] for each in self.judged]

    def judge(self, episode: Json, verdict: str) -> None:
        """The latest episode, for the first time or again."""
        for listed in (self.episodes, self.discarded):
            if listed and listed[-1] is episode:
                listed.pop()
        is_kept = verdict != spool.DISCARD
        episode["success"] = verdict == spool.SUCCESS if is_kept else None
        (self.episodes if is_kept else self.discarded).append(episode)
        self.save()

    def begin_episode(self) -> None:
        """So that a run that is killed in its first episode can be resumed."""
        self.begun += 1
        write_json(self.path, self._contents())

    def save(self) -> None:
        for path in (self.path, self._copy):
            write_json(path, self._contents())

    def describe_success(self) -> str | None:
        if not (verdicts := self.verdicts):
            return None
        low, high = wilson_interval(sum(verdicts), len(verdicts))
        simulated = " (simulated)" * self._settings["simulated"] + " (lossy)" * self._settings["lossy"]
        discarded = f" Discarded: {len(self.discarded)}." if self.discarded else ""
        aided = sum(bool(each.get("takeovers")) for each in self.judged if each["success"])
        discarded += f" Successes with a takeover: {aided}." if aided else ""
        return (
            f"Success{simulated}: {sum(verdicts)}/{len(verdicts)}, or {sum(verdicts) / len(verdicts):.0%} "
            f"(95% interval {low:.0%} to {high:.0%}).{discarded}"
        )

    def _contents(self) -> Json:
        verdicts = self.verdicts
        is_blind = bool(self._settings.get("compare"))
        blind = {"order_seed": self.order_seed, "comparison": self.comparison} if is_blind else {}
        return (
            _FORMAT
            | {
                "settings": self._settings,
                "success_rate": sum(verdicts) / len(verdicts) if verdicts else None,
                "success_interval": wilson_interval(sum(verdicts), len(verdicts)) if verdicts else None,
                "episodes_begun": self.begun,
                "episodes": self.episodes,
                "discarded": self.discarded,
            }
            | blind
        )


def read_report(path: Path) -> Json:
    try:
        report = json.loads(path.read_bytes())
        is_ours = all(report[key] == value for key, value in _FORMAT.items())
        if is_ours and {"settings", "episodes"} <= report.keys():
            return report
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise InputError(f"{path} is damaged, from a newer release, or not a robot's report.")


def find_run_to_resume(out: Path, settings: Json) -> Path:
    """The folder of the latest run with these settings."""
    problem = f"{out} holds no run to resume. Give that run's --out, or leave --resume out."
    for index, path in enumerate(sorted((out / RUNS_FOLDER).glob(f"*/{REPORT_FILE}"), reverse=True)):
        stored = read_report(path)["settings"]
        if is_same_digest(stored.get("weights_hash"), settings["weights_hash"]):
            stored["weights_hash"] = settings["weights_hash"]
        changed = [key for key in _changed_settings(stored, settings) if key not in _MAY_CHANGE]
        if not changed:
            return path.parent
        if index == 0:
            was = stored.get(changed[0])
            now = settings[changed[0]]
            problem = f"Cannot resume the latest run in {out}: its {changed[0]} was {was}, not {now}."
    raise InputError(problem)


def stored_dtypes(folder: Path) -> list[str | None]:
    """Return the dtype of each policy in that run."""
    settings = read_report(folder / REPORT_FILE)["settings"]
    return [policy.get("dtype") for policy in settings.get("compare") or [settings]]


def _changed_settings(stored: Json, settings: Json) -> list[str]:
    """A setting that an older release lacked counts as None. Given no dtype, a run keeps its own."""

    def is_same(key: str, value: object) -> bool:
        was = stored.get(key)
        if key == "compare" and isinstance(was, list) and isinstance(value, list) and len(was) == len(value):
            return not any(map(_changed_settings, was, value))
        return was == value or (key == "dtype" and value is None)

    return [key for key, value in settings.items() if not is_same(key, value)]


def describe_run(report: RunReport) -> Json:
    """An episode of report.json."""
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
