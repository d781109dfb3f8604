"""The episodes of `vlachunk robot`, and the operator's commands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vlachunk.control.background import notify
from vlachunk.control.executor import Executor
from vlachunk.control.trace import Tick, Trace
from vlachunk.errors import InputError
from vlachunk.evaluation.episodes import EpisodeRunner
from vlachunk.files import Fields
from vlachunk.robots import spool
from vlachunk.robots.comparison import candidate_for
from vlachunk.robots.recorder import Recorder
from vlachunk.robots.report import ReportedEpisode, RobotReport, describe_run
from vlachunk.robots.terminal import Console, format_last_ticks, live_line
from vlachunk.sim.robot import SUCCESS

COMMANDS = """\
  /start           run the policy, or go on after a pause
  /pause           hold still
  /takeover        hand the robot to the leader, as Tab does
  /handback        hand it back to the policy, as Space does
  /subtask <text>  follow another instruction
  /reset           go home, pause there, and restore the first instruction
  /stop            go home and end the run
  /help            show this"""
_HOTKEYS = {"\t": "/tab", " ": "/space"}  # LeRobot's
_ROUNDING_S = 1e-9


@dataclass(frozen=True)
class SessionPlan:
    episodes: int
    duration_s: float | None  # of each episode, or interactively of each /start; pauses do not count
    fps: float
    first_seed: int | None  # None for a real robot
    is_interactive: bool
    has_leader: bool = False
    has_keyboard: bool = False  # in the leader, whose keys also reach our terminal
    is_rehearsal: bool = False  # the operator treats a simulated robot as a real one

    @property
    def is_judged(self) -> bool:
        """Whether a person resets the scene, and says how each episode went."""
        return self.is_rehearsal or ((self.first_seed is None or self.has_leader) and self.episodes > 1)

    @property
    def is_open_ended(self) -> bool:
        """Whether only the operator can end the episode."""
        return self.is_interactive and self.episodes == 1


@dataclass(eq=False)
class RobotSession:
    _plan: SessionPlan
    _runners: Sequence[EpisodeRunner]  # one for each candidate of a blind comparison
    _report: RobotReport
    _trace: Trace
    _recorder: Recorder | None
    _watchers: Sequence[Callable[[Tick], None]]

    def __post_init__(self) -> None:
        self._console = Console()
        self._console.hotkeys = _HOTKEYS if self._plan.has_leader else {}
        self._console.answer_keys = "".join(verdict[0] for verdict in spool.VERDICTS)
        self._is_blind = len(self._runners) > 1
        self._runner = self._runners[0]
        self._first_task = self._runner.given_task
        self._is_stopped = self._is_episode_over = False
        self._verdict: str | None = None
        self._latest: ReportedEpisode | None = None  # the episode whose verdict may still change
        self._active_s = self._last_tick_s = self._working_s = 0.0

    @property
    def _executor(self) -> Executor:
        return self._runner.executor

    @property
    def _next_episode(self) -> int:
        """The number that the next episode has in the terminal, the report, the trace and the dataset."""
        return self._recorder.episodes if self._recorder else self._report.next_episode

    def run(self) -> None:
        plan = self._plan
        if len(self._report.verdicts) >= plan.episodes:
            print("That session is complete. For more, raise --episodes, or give another --out.")
        elif self._report.was_killed_in_an_episode:
            print("The last episode was cut short, so it has no verdict and does not count.")
        while not self._is_stopped and self._await_episode():
            done = len(self._report.verdicts)
            candidate = candidate_for(done, len(self._runners), self._report.order_seed)
            self._runner = self._runners[candidate]
            if self._is_blind:  # every candidate gets the same instruction, whatever /subtask did before
                self._runner.given_task = self._first_task
            # The episodes of one block have the same scene.
            seed = None if plan.first_seed is None else plan.first_seed + done // len(self._runners)
            self._run_episode(seed, candidate)
            if plan.episodes == 1 and not plan.is_rehearsal:
                return

    def _await_episode(self) -> bool:
        """Return whether another episode is to run. Until it does, the last one's verdict may change."""
        plan = self._plan
        while not self._is_stopped:
            done = len(self._report.verdicts)
            is_left = done < plan.episodes
            if not plan.is_judged or not (is_left or (self._latest and self._console.is_terminal)):
                return is_left
            question = "That was the last. Press Enter to finish."
            if is_left:
                left = plan.episodes - done
                question = f"Episode {self._next_episode} ({left} to go): reset the scene, then press Enter."
            if self._latest:
                question += " s, f or d changes the last verdict."
            line = self._console.ask(question)
            if line in (None, "", "/start"):
                return is_left and line is not None
            if self._latest and (verdict := _as_verdict(line)):
                self._judge(verdict)
            elif line.startswith("/subtask") and self._is_blind:
                print("In a comparison, every episode starts with the same instruction.")
            elif line.startswith(("/subtask", "/stop", "/help")):
                self._run_command(line)
        return False

    def _run_episode(self, seed: int | None, candidate: int) -> None:
        plan = self._plan
        report = self._report
        runner = self._runner
        is_blind = self._is_blind
        self._is_episode_over = False
        self._verdict = self._latest = None
        self._active_s = self._last_tick_s = self._working_s = 0.0
        if plan.is_judged:
            self._executor.resume()
        elif plan.is_interactive and not self._console.is_listening:
            self._executor.pause()
        numbers: Fields = {"episode": self._next_episode, "attempt": report.begun}
        self._trace.labels = numbers
        if self._recorder:
            self._recorder.begin_episode(report.begun)
        report.begin_episode()
        try:
            is_typed_at = plan.is_interactive and self._console.is_terminal and not plan.has_leader
            with live_line(lambda: self._executor.report, self._console, is_typed_at, is_blind):
                runner.run(
                    seed,
                    ends_with_outcome=not (plan.duration_s or plan.is_open_ended or plan.is_rehearsal),
                    until=lambda: self._is_episode_over or self._is_stopped,
                    on_tick=self._on_tick,
                )
        finally:
            self._console.takes_only_commands = False
            if episode := runner.latest:
                entry: Fields = numbers | {"task": episode.task, "success": None}
                entry["stopped"] = self._is_stopped and episode.outcome is None and not self._verdict
                entry |= {"working_s": self._working_s} | ({"candidate": candidate} if is_blind else {})
                self._latest = ReportedEpisode.model_validate(entry | describe_run(episode.report))
                report.episodes.append(self._latest)
                report.save()
                if self._verdict:  # even if the way home failed
                    self._judge(self._verdict)
                if episode.report.fault and episode.report.ticks:
                    notify(format_last_ticks(episode.report))  # printing could hold up the stop
        if not self._verdict and (verdict := self._find_verdict(is_simulated=seed is not None)):
            self._judge(verdict)

    def _find_verdict(self, is_simulated: bool) -> str | None:
        """Return the scene's verdict, or else the operator's. A simulation with neither ran out of time."""
        if (outcome := self._runner.outcome) and not self._plan.is_rehearsal:
            return spool.SUCCESS if outcome == SUCCESS else spool.FAILURE
        if self._is_stopped:
            return None
        if not self._plan.is_judged:
            return spool.FAILURE if is_simulated else None
        question = "Was that a [s]uccess, a [f]ailure, or one to [d]iscard?"
        while (line := self._console.ask(question)) not in (None, "/stop"):
            if verdict := _as_verdict(line or ""):
                return verdict
        self._is_stopped = True
        return None

    def _judge(self, verdict: str) -> None:
        """Store the frames, the report and then the recording's verdict, so that they agree after a kill."""
        assert self._latest
        if self._recorder:
            self._recorder.flush()
        self._report.judge(self._latest, verdict)
        if self._recorder:
            self._recorder.judge(verdict)
        verdicts = self._report.verdicts
        line = f"Episode {self._latest.episode}: {'discarded' if verdict == spool.DISCARD else verdict}."
        if verdicts and not self._is_blind:
            line += f" Successes so far: {sum(verdicts)} of {len(verdicts)}."
        print(line, flush=True)

    def _on_tick(self, tick: Tick) -> None:
        if self._recorder:
            self._recorder.add(tick)
        for watcher in self._watchers:
            watcher(tick)
        plan = self._plan
        spent_s = 0 if tick.paused else tick.time_s - self._last_tick_s
        self._active_s += spent_s
        self._working_s += 0 if self._runner.outcome else spent_s
        self._last_tick_s = tick.time_s
        is_time_up = plan.duration_s and self._active_s + 1 / plan.fps >= plan.duration_s - _ROUNDING_S
        if is_time_up and not (tick.paused or self._executor.taken_over):
            if plan.is_open_ended:
                self._active_s = 0.0
                self._executor.pause()
                notify("The time is up, and the robot holds. /start goes on.")
            else:
                self._is_episode_over = True
        self._console.takes_only_commands = plan.has_keyboard and self._executor.taken_over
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
        if _as_verdict(line) or (plan.is_judged and not line):
            self._is_episode_over = True
            self._verdict = _as_verdict(line)
            self._executor.resume()  # as the operator sends it home
        elif line:
            self._run_command(line)
        elif not plan.is_interactive:
            self._run_command("/stop")

    def _run_command(self, line: str) -> None:
        """Run an operator's command. It is called in a tick, so it must not print."""
        command, _, text = line.replace("\t", " ").partition(" ")
        executor = self._executor
        # Each key also undoes itself, so that LeRobot's way through a pause works too.
        by_key = {
            "/tab": "/pause" if executor.taken_over else "/takeover",
            "/space": "/start" if executor.taken_over or executor.paused else "/pause",
        }
        match by_key.get(command, command.lower()):
            case "/takeover":
                self._take_over()
            case "/start" | "/handback":
                self._executor.resume()
                notify("Running.")
            case "/pause":
                self._executor.pause()
                notify("Paused. /start goes on.")
            case "/reset":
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

    def _take_over(self) -> None:
        try:
            self._executor.take_over()
        except InputError as error:
            return notify(str(error))
        notify("Handing over: keep hold of the leader. Space hands back.")

    def _set_task(self, text: str) -> None:
        task = text[1:-1] if text[:1] in ("'", '"') and text[-1] == text[0] else text
        try:
            self._executor.set_task(task)
        except InputError as error:
            return notify(str(error))
        self._runner.given_task = task
        notify(f"The instruction is now {task!r}.")


def _as_verdict(line: str) -> str | None:
    return next((verdict for verdict in spool.VERDICTS if line.lower() in (verdict, verdict[0])), None)
