"""The episodes of `vlachunk robot`, under an operator's hand, and the report.json from which they resume."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vlachunk.control.background import notify
from vlachunk.control.executor import Executor
from vlachunk.control.trace import RUNS_FOLDER, RunReport, Tick
from vlachunk.errors import InputError
from vlachunk.evaluation.episodes import EpisodeRunner
from vlachunk.evaluation.statistics import wilson_interval
from vlachunk.files import Json, is_same_digest, write_json
from vlachunk.robots.recorder import Recorder
from vlachunk.robots.terminal import Console, format_last_ticks, live_line

COMMANDS = """\
  /start           run the policy, or go on after a pause
  /pause           hold still
  /subtask <text>  follow another instruction
  /reset           go home, pause there, and restore the first instruction
  /stop            go home and end the run
  /help            show this"""
_SUCCESS, _FAILURE, _DISCARD = _VERDICTS = ("success", "failure", "discard")
_ROUNDING_S = 1e-9
REPORT_FILE = "report.json"
_FORMAT = {"format": "vlachunk.robot", "format_version": 1}
_MAY_CHANGE = ("policy", "depth")  # the weights' hash is compared in place of their path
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

    @property
    def verdicts(self) -> list[bool]:
        """An episode that a fault or the operator cut short, or that nobody judged, has none."""
        whole = [each for each in self.episodes if not (each["fault"] or each["stopped"])]
        return [each["success"] for each in whole if each["success"] is not None]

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

    def _contents(self) -> Json:
        verdicts = self.verdicts
        return _FORMAT | {
            "settings": self._settings,
            "success_rate": sum(verdicts) / len(verdicts) if verdicts else None,
            "success_interval": wilson_interval(sum(verdicts), len(verdicts)) if verdicts else None,
            "episodes_begun": self.begun,
            "episodes": self.episodes,
            "discarded": self.discarded,
        }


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
        fixed = {key: value for key, value in settings.items() if key not in _MAY_CHANGE}
        changed = [key for key, value in fixed.items() if stored.get(key) != value]
        if not changed:
            return path.parent
        if index == 0:
            was = stored.get(changed[0])
            now = settings[changed[0]]
            problem = f"Cannot resume the latest run in {out}: its {changed[0]} was {was}, not {now}."
    raise InputError(problem)


@dataclass(frozen=True)
class SessionPlan:
    episodes: int
    duration_s: float | None  # of each episode, or interactively of each /start; pauses do not count
    fps: float
    first_seed: int | None  # None for a real robot
    is_interactive: bool

    @property
    def is_judged(self) -> bool:
        """Whether a person resets the scene, and says how each episode went."""
        return self.first_seed is None and self.episodes > 1

    @property
    def is_open_ended(self) -> bool:
        """Whether only the operator ends it."""
        return self.is_interactive and self.episodes == 1


@dataclass(eq=False)
class RobotSession:
    _plan: SessionPlan
    _executor: Executor
    _runner: EpisodeRunner
    _report: RobotReport
    _recorder: Recorder | None
    _watchers: Sequence[Callable[[Tick], None]]

    def __post_init__(self) -> None:
        self._console = Console()
        self._first_task = self._runner.given_task
        self._is_stopped = self._is_episode_over = False
        self._verdict: str | None = None
        self._active_s = self._last_tick_s = 0.0

    def run(self) -> None:
        plan = self._plan
        while (done := len(self._report.verdicts)) < plan.episodes and not self._is_stopped:
            if plan.is_judged and not self._await_scene(done + 1):
                return
            self._run_episode(None if plan.first_seed is None else plan.first_seed + done)
            if plan.episodes == 1:
                return

    def _await_scene(self, number: int) -> bool:
        question = f"Episode {number} of {self._plan.episodes}: reset the scene, then press Enter."
        while (line := self._console.ask(question)) not in (None, "", "/start"):
            if line and line.startswith(("/subtask", "/stop", "/help")):
                self._obey(line)
            if self._is_stopped:
                return False
        self._executor.resume()
        return line is not None

    def _run_episode(self, seed: int | None) -> None:
        plan = self._plan
        report = self._report
        runner = self._runner
        self._is_episode_over = False
        self._verdict = None
        self._active_s = 0.0
        self._last_tick_s = 0.0
        if plan.is_interactive and not plan.is_judged and not self._console.is_listening:
            self._executor.pause()
        report.begin_episode()
        try:
            is_typed_at = plan.is_interactive and self._console.is_terminal
            with live_line(lambda: self._executor.report, self._console, only_at_the_end=is_typed_at):
                runner.run(
                    seed,
                    ends_with_outcome=not plan.duration_s and not plan.is_open_ended,
                    until=lambda: self._is_episode_over or self._is_stopped,
                    on_tick=self._on_tick,
                )
        finally:
            if episode := runner.latest:
                success = None if seed is None else episode.success
                entry = {"episode": report.begun - 1, "task": episode.task, "success": success}
                entry["stopped"] = self._is_stopped and episode.outcome is None
                report.episodes.append(entry | describe_run(episode.report))
                report.save()
                if episode.report.fault and episode.report.ticks:
                    notify(format_last_ticks(episode.report))  # printing could hold up the stop
        verdict = self._verdict or (self._ask_verdict() if plan.is_judged and not self._is_stopped else None)
        if verdict == _DISCARD:
            report.discarded.append(report.episodes.pop())
        elif verdict:
            report.episodes[-1]["success"] = verdict == _SUCCESS
        if self._recorder:
            self._recorder.end_episode(keep=verdict != _DISCARD)
        report.save()

    def _ask_verdict(self) -> str | None:
        question = "Was that a [s]uccess, a [f]ailure, or one to [d]iscard?"
        while (line := self._console.ask(question)) not in (None, "/stop"):
            if verdict := _as_verdict(line or ""):
                return verdict
        self._is_stopped = True
        return None

    def _on_tick(self, tick: Tick) -> None:
        if self._recorder:
            self._recorder.add(tick)
        for watcher in self._watchers:
            watcher(tick)
        plan = self._plan
        self._active_s += 0 if tick.paused else tick.time_s - self._last_tick_s
        self._last_tick_s = tick.time_s
        is_time_up = plan.duration_s and self._active_s + 1 / plan.fps >= plan.duration_s - _ROUNDING_S
        if is_time_up and not tick.paused:
            if plan.is_open_ended:
                self._active_s = 0.0
                self._executor.pause()
                notify("The time is up, and the robot holds. /start goes on.")
            else:
                self._is_episode_over = True
        if self._console.is_terminal or plan.is_interactive or plan.is_judged:
            self._console.listen()
            self._read_a_line()

    def _read_a_line(self) -> None:
        console = self._console
        plan = self._plan
        # A script's answers may come early, so where the time ends an episode, they wait for their question.
        is_scripted = plan.is_judged and plan.duration_s and not console.is_terminal
        if console.has_ended and not is_scripted and (plan.is_interactive or plan.is_judged):
            self._is_stopped = True  # nobody is left who could stop the robot
        is_waiting = bool(console.lines) and not self._is_episode_over
        if not is_waiting or (is_scripted and not console.lines[0].startswith("/")):
            return
        line = console.lines.popleft()
        if plan.is_judged and (not line or _as_verdict(line)):
            self._is_episode_over = True
            self._verdict = _as_verdict(line)
            self._executor.resume()  # as the operator sends it home
        elif line:
            self._obey(line)
        elif not plan.is_interactive:
            self._obey("/stop")

    def _obey(self, line: str) -> None:
        """It runs in a tick, so it must not print."""
        command, _, text = line.replace("\t", " ").partition(" ")
        match command.lower():
            case "/start" | "/resume":
                self._executor.resume()
                notify("Running.")
            case "/pause":
                self._executor.pause()
                notify("Paused. /start goes on.")
            case "/reset" | "/home":
                self._executor.go_home()
                self._runner.given_task = self._first_task
                self._executor.set_task(self._first_task or self._runner.task)
                notify("Going home, to pause there. /start goes on.")
            case "/subtask":
                self._set_task(text.strip())
            case "/stop":
                self._is_stopped = True
                self._executor.resume()  # it goes home even from a pause, and the policy gets no more ticks
            case "/help":
                notify(COMMANDS)
            case _:
                notify(f"Unknown command {line!r}. These are known:\n{COMMANDS}")

    def _set_task(self, text: str) -> None:
        task = text[1:-1] if text[:1] in ("'", '"') and text[-1] == text[0] else text
        try:
            self._executor.set_task(task)
        except InputError as error:
            return notify(str(error))
        self._runner.given_task = task
        notify(f"The instruction is now {task!r}.")


def _as_verdict(line: str) -> str | None:
    return next((each for each in _VERDICTS if line.lower() in (each, each[0])), None)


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
