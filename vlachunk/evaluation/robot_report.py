"""A robot run's report.json: saved after every episode, and read back to resume the run."""

import json
from pathlib import Path
from typing import Any

from vlachunk.control.trace import RUNS_FOLDER
from vlachunk.errors import InputError
from vlachunk.evaluation.statistics import wilson_interval
from vlachunk.files import is_same_digest, write_json

REPORT_FILE = "report.json"
_FORMAT = {"format": "vlachunk.robot", "format_version": 1}
_MAY_CHANGE = ("policy", "depth")  # the weights' hash is compared in place of their path


class RobotReport:
    def __init__(self, out: Path, folder: Path, settings: dict[str, Any]) -> None:
        """It carries on from what `folder` holds. `out` gets a copy, as the latest report."""
        self.path, self._copy, self._settings = folder / REPORT_FILE, out / REPORT_FILE, settings
        earlier = read_report(self.path) if self.path.exists() else {}
        self.episodes: list[dict[str, Any]] = earlier.get("episodes", [])
        self.discarded: list[dict[str, Any]] = earlier.get("discarded", [])
        self.begun: int = earlier.get("episodes_begun", 0)

    @property
    def verdicts(self) -> list[bool]:
        """An episode that a fault or the operator cut short, or that nobody judged, has none."""
        return [
            each["success"]
            for each in self.episodes
            if each["success"] is not None and not (each["fault"] or each["stopped"])
        ]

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
        return (
            f"Success{simulated}: {sum(verdicts)}/{len(verdicts)}, or {sum(verdicts) / len(verdicts):.0%} "
            f"(95% interval {low:.0%} to {high:.0%}).{discarded}"
        )

    def _contents(self) -> dict[str, Any]:
        verdicts = self.verdicts
        return _FORMAT | {
            "settings": self._settings,
            "success_rate": sum(verdicts) / len(verdicts) if verdicts else None,
            "success_interval": wilson_interval(sum(verdicts), len(verdicts)) if verdicts else None,
            "episodes_begun": self.begun,
            "episodes": self.episodes,
            "discarded": self.discarded,
        }


def read_report(path: Path) -> dict[str, Any]:
    try:
        report = json.loads(path.read_bytes())
        if (
            all(report[key] == value for key, value in _FORMAT.items())
            and {"settings", "episodes"} <= report.keys()
        ):
            return report
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise InputError(f"{path} is damaged, from a newer release, or not a robot's report.")


def find_run_to_resume(out: Path, settings: dict[str, Any]) -> Path:
    """The folder of the latest run with these settings."""
    problem = f"{out} holds no run to resume. Give that run's --out, or leave --resume out."
    for index, path in enumerate(sorted((out / RUNS_FOLDER).glob(f"*/{REPORT_FILE}"), reverse=True)):
        stored = read_report(path)["settings"]
        if is_same_digest(stored.get("weights_hash"), settings["weights_hash"]):
            stored["weights_hash"] = settings["weights_hash"]
        changed = [
            key for key, value in settings.items() if key not in _MAY_CHANGE and stored.get(key) != value
        ]
        if not changed:
            return path.parent
        if index == 0:
            was, now = stored.get(changed[0]), settings[changed[0]]
            problem = f"Cannot resume the latest run in {out}: its {changed[0]} was {was}, not {now}."
    raise InputError(problem)
