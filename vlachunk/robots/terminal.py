"""The operator's terminal: typed lines, which a tick can look for without waiting, and a live line."""

import math
import os
import re
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from threading import Event, Thread

from vlachunk.control.background import start_thread
from vlachunk.control.trace import RunReport
from vlachunk.tables import format_number, format_table
from vlachunk.types import printable

_POLL_S = 0.1
_IGNORE_ENTER_S = 0.5
_LONGEST_LINE = 10_000
_ERASE = ("\x7f", "\b")
_ERASE_LINE = "\x15"
_END_OF_INPUT = "\x04"
_ARROW_KEY = re.compile(r"\x1b[\[O][\d;]*[A-Za-z~]$")
_TERMINAL_PERIOD_S = 0.25
_LOG_PERIOD_S = 5.0
_LAST_LINE_TIMEOUT_S = 1.0
_TICKS_SHOWN = 5


class Console:
    def __init__(self) -> None:
        self.is_terminal = bool(sys.stdin) and sys.stdin.isatty()
        self.lines: deque[str] = deque()  # stripped, and the oldest first
        self.typed = ""  # since the last line
        self.hotkeys: Mapping[str, str] = {}  # during an episode, the line that each key stands for
        self.answer_keys = ""  # each of which is a whole line at a terminal, with no Enter
        self._answered_s = -math.inf
        self.takes_only_commands = False  # in an episode, since other keys are driving the robot
        self._on_key: Callable[[], object] | None = None
        self._arrived = Event()
        self._reader = Thread(target=self._read, daemon=True)

    @property
    def is_listening(self) -> bool:
        return self._reader.ident is not None

    @property
    def has_ended(self) -> bool:
        return self.is_listening and not self._reader.is_alive() and not self.lines

    def listen(self) -> None:
        """Start reading input.

        Call it after the robot is connected, since connecting may ask about calibration.
        """
        if not self.is_listening:
            self._reader.start()

    def ask(self, question: str) -> str | None:
        """Print a question, and return the answer, or None if the input has ended."""
        self.listen()
        if self.is_terminal:
            self.lines.clear()  # or a stray Enter could start the robot while a hand is in its way
        with self.echoed_by(self._echo):
            print(question, flush=True)
            while not self.lines and not self.has_ended:
                self._arrived.wait(_POLL_S)
                self._arrived.clear()
        return self.lines.popleft() if self.lines else None

    @contextmanager
    def echoed_by(self, on_key: Callable[[], object]) -> Iterator[None]:
        """Turn off the terminal's echo and line buffering, and call `on_key` for each key.

        Ctrl-C still works.
        """
        if sys.platform == "win32" or not self.is_terminal or _is_in_the_background():
            yield
            return
        import termios
        import tty

        before = tty.setcbreak(sys.stdin, termios.TCSANOW)
        self._on_key = on_key
        try:
            yield
        finally:
            self._on_key = None
            self.typed = ""
            with suppress(termios.error):  # the terminal has gone
                termios.tcsetattr(sys.stdin, termios.TCSANOW, before)

    def _echo(self) -> None:
        print(f"\r{printable(self.typed)}\x1b[K", end="", flush=True)
        self._arrived.set()

    def _read(self) -> None:
        # A file of its own, since Python cannot exit while a thread is reading sys.stdin.
        with (
            suppress(OSError, AttributeError),
            os.fdopen(os.dup(sys.stdin.fileno()), errors="replace", newline="\n") as file,
        ):
            while (key := file.read(1)) not in ("", _END_OF_INPUT):
                self._take(key)
                if on_key := self._on_key:
                    on_key()
        if self.typed:
            self._take("\n")

    def _take(self, key: str) -> None:
        is_in_command = self.typed.startswith("/")
        if key in self.hotkeys and self._on_key and not (is_in_command and key == " "):
            self.lines.append(self.hotkeys[key])
            self.typed = ""  # a stray key must not keep the operator from the robot
        elif self.takes_only_commands and self._on_key and not (is_in_command or key in "/\r\n"):
            self.typed = ""
        elif key.lower() in self.answer_keys and self._on_key and not self.typed:
            self.lines.append(key)
            self._answered_s = time.monotonic()
        elif key in "\r\n" and not self.typed and time.monotonic() - self._answered_s < _IGNORE_ENTER_S:
            self._answered_s = -math.inf  # an Enter out of habit must not start the robot
        elif key == "\n" or (key == "\r" and self._on_key):  # where each key is passed on, so is Enter
            self.lines.append(self.typed.strip())
            self.typed = ""
            self._arrived.set()
        elif key in _ERASE:
            self.typed = self.typed[:-1]
        else:
            self.typed = "" if key == _ERASE_LINE else _ARROW_KEY.sub("", self.typed + key)[:_LONGEST_LINE]


def _is_in_the_background() -> bool:
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) != os.getpgrp()
    except OSError:  # it is not this process's controlling terminal
        return False


def status_line(report: RunReport, is_blind: bool = False) -> str:
    """Return the live status. If `is_blind`, it shows nothing that could tell two policies apart."""
    ticks = report.last_ticks.copy()
    span_s = ticks[-1].time_s - ticks[0].time_s if ticks else 0
    parts = [
        f"{(len(ticks) - 1) / span_s:.1f} Hz" if span_s else "- Hz",
        f"lead {ticks[-1].lead if ticks else 0}",
        _describe_speculation(report, bool(ticks and ticks[-1].drafted)),
        f"starved {report.starved_ticks}/{report.ticks}",
        f"limited {report.limited_ticks}",
        *(["lossy"] if report.lossy else []),
    ]
    parts = parts[:1] if is_blind else parts
    if ticks and (ticks[-1].paused or ticks[-1].intervention):  # first, as a narrow terminal cuts the line
        parts.insert(0, str(ticks[-1].hold or "the leader drives"))
    return " | ".join(parts)


def _describe_speculation(report: RunReport, draft_drives: bool) -> str:
    if report.audits or report.drafted_ticks:
        driver = "draft" if draft_drives else "policy"
        share = report.drafted_ticks / report.ticks
        return f"{driver} drives | drafted {share:.0%} | refused {report.refusals}/{report.audits}"
    return f"acceptance {report.accepted / report.drafted:.0%}" if report.drafted else "no speculation"


@contextmanager
def live_line(
    current: Callable[[], RunReport | None],
    console: Console,
    only_at_the_end: bool = False,
    is_blind: bool = False,
) -> Iterator[None]:
    """Show the status from a thread, since a slow terminal must not delay a tick or the stop.

    What the operator is typing takes its place.
    """
    earlier = current()
    in_place = sys.stderr.isatty()
    changed = Event()
    is_done = False

    def show(end: str) -> None:
        if (report := current()) and report is not earlier:
            line = status_line(report, is_blind)
            if in_place:
                width = shutil.get_terminal_size().columns - 1
                line = f"> {printable(console.typed)}"[-width:] if console.typed else line[:width]
            print(f"{line}\x1b[K" if in_place else line, end=end, file=sys.stderr, flush=True)

    def follow() -> None:
        while True:
            changed.wait(_TERMINAL_PERIOD_S if in_place else _LOG_PERIOD_S)
            changed.clear()
            if is_done:
                return show("\n")
            if not only_at_the_end:
                show("\r" if in_place else "\n")

    thread = start_thread(follow)
    try:
        takes_keys = (in_place or bool(console.hotkeys)) and not only_at_the_end
        with console.echoed_by(changed.set) if takes_keys else nullcontext():
            yield
    finally:
        is_done = True
        changed.set()
        thread.join(_LAST_LINE_TIMEOUT_S)


def format_last_ticks(report: RunReport) -> str:
    rows = []
    for tick in list(report.last_ticks)[-_TICKS_SHOWN:]:
        fate = "held" if tick.starved else "limited" if tick.limited else "sent"
        action = " ".join(map(format_number, [] if tick.action is None else tick.action.tolist()))
        rows.append([str(tick.index), fate, format_number(tick.observation_age_s, 2), action])
    return format_table(["last ticks", "", "age s", "command"], rows)
