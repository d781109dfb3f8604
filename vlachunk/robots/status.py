"""What `vlachunk robot` shows of a run: a live line, and a report at its end."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from threading import Event
from typing import Any

import numpy as np

from vlachunk.control.background import start_thread
from vlachunk.control.report import RunReport
from vlachunk.robots.console import Console
from vlachunk.tables import format_number, format_table
from vlachunk.types import printable

_TERMINAL_PERIOD_S, _LOG_PERIOD_S = 0.25, 5.0
_LAST_LINE_TIMEOUT_S = 1.0
_TICKS_SHOWN = 5
_COUNTS = (
    "ticks",
    "starved_ticks",
    "startup_ticks",
    "limited_ticks",
    "overruns",
    "rejected_deliveries",
    "expired_requests",
    "paused_ticks",
    "failed_reads",
    "stalls",
    "drafted",
    "accepted",
    "drafted_ticks",
    "audits",
    "refusals",
)
_TICK_FIELDS = ("index", "time_s", "request_id", "row", "observation_age_s", "lead", "limited", "lateness_s")


def status_line(report: RunReport) -> str:
    ticks = report.last_ticks.copy()
    span_s = ticks[-1].time_s - ticks[0].time_s if ticks else 0
    parts = [
        f"{(len(ticks) - 1) / span_s:.1f} Hz" if span_s else "- Hz",
        f"lead {ticks[-1].lead if ticks else 0}",
        _describe_speculation(report, bool(ticks and ticks[-1].drafted)),
        f"starved {report.starved_ticks}/{report.ticks}",
        f"limited {report.limited_ticks}",
    ]
    return " | ".join(
        parts + ["lossy"] * report.lossy + [str(tick.hold) for tick in list(ticks)[-1:] if tick.paused]
    )


def _describe_speculation(report: RunReport, draft_drives: bool) -> str:
    if report.audits or report.drafted_ticks:
        driver = "draft" if draft_drives else "policy"
        share = report.drafted_ticks / report.ticks
        return f"{driver} drives | drafted {share:.0%} | refused {report.refusals}/{report.audits}"
    return f"acceptance {report.accepted / report.drafted:.0%}" if report.drafted else "no speculation"


@contextmanager
def live_line(
    current: Callable[[], RunReport | None], console: Console, only_at_the_end: bool = False
) -> Iterator[None]:
    """Printed from a thread, since a slow terminal must not delay a tick, or the stop.

    What the operator is typing takes its place.
    """
    earlier = current()
    in_place = sys.stderr.isatty()
    changed = Event()
    is_done = False

    def show(end: str) -> None:
        if (report := current()) and report is not earlier:
            line = status_line(report)
            if in_place:
                width = shutil.get_terminal_size().columns - 1
                line = f"> {printable(console.typed)}"[-width:] if console.typed else line[:width]
            print(line + "\x1b[K" * in_place, end=end, file=sys.stderr, flush=True)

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
        with console.echoed_by(changed.set) if in_place and not only_at_the_end else nullcontext():
            yield
    finally:
        is_done = True
        changed.set()
        thread.join(_LAST_LINE_TIMEOUT_S)


def describe_run(report: RunReport) -> dict[str, Any]:
    """An episode of report.json."""
    last_ticks = [
        {name: getattr(tick, name) for name in _TICK_FIELDS}
        | {"action": None if tick.action is None else tick.action.tolist()}
        for tick in report.last_ticks
    ]
    ages_s = report.observation_age_s
    return {name: getattr(report, name) for name in (*_COUNTS, "lossy", "warnings", "fault")} | {
        "seconds": report.last_ticks[-1].time_s if report.ticks else 0.0,
        "lateness_p99_ms": 1000 * float(np.percentile(report.lateness_s, 99)) if report.ticks else None,
        "observation_age_ms": 1000 * float(np.mean(ages_s)) if ages_s else None,
        "last_ticks": last_ticks if report.fault else [],
    }


def format_last_ticks(report: RunReport) -> str:
    rows = [
        [
            str(tick.index),
            "held" if tick.starved else "limited" if tick.limited else "sent",
            format_number(tick.observation_age_s, 2),
            " ".join(map(format_number, [] if tick.action is None else tick.action.tolist())),
        ]
        for tick in list(report.last_ticks)[-_TICKS_SHOWN:]
    ]
    return format_table(["last ticks", "", "age s", "command"], rows)
