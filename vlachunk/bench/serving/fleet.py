"""Robots that play recorded frames to a server."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import count, groupby
from operator import itemgetter

from vlachunk.control.controller import Controller
from vlachunk.control.safety import Safety
from vlachunk.policies.loading import LoadedPolicy
from vlachunk.serving.remote import RemotePolicy
from vlachunk.spec import REPLAN_TICKS, USUAL_RATE_HZ
from vlachunk.types import Query

# An overloaded server is a result, and no fault. No robot takes these commands.
_PATIENT = Safety(policy_timeout_s=3600, max_step=math.inf, differences=(), refuse_untrained_state=False)


@dataclass
class Played:
    """Totals, over robots and over runs."""

    ticks: int = 0  # after each robot's first action
    starved_ticks: int = 0
    first_action_s: list[float] = field(default_factory=list)  # from each request's observation
    rounds: int = 0
    drafted: int = 0  # tokens or rows


def play(url: str, robots: int, recorded: Sequence[Query], seconds: float, played: Played) -> None:
    """Each robot is a real `Controller`, and loops over one episode. Their ticks are staggered."""
    episodes = [list(frames) for _, frames in groupby(recorded, itemgetter(1))]
    with ExitStack() as stack:
        spec = stack.enter_context(closing(RemotePolicy(url))).spec
        fps, joints = (
            spec.rate_hz or USUAL_RATE_HZ,
            spec.action_keys or [f"{n}.pos" for n in range(spec.action_size or 0)],
        )
        fleet = [
            stack.enter_context(Controller(RemotePolicy(url), fps, joints=joints, safety=_PATIENT))
            for _ in range(robots)
        ]
        started_s, following = time.perf_counter(), dict.fromkeys(fleet, -1)
        for turn in range(round(seconds * fps) * robots):
            tick, index = divmod(turn, robots)
            time.sleep(max(0.0, started_s + turn / robots / fps - time.perf_counter()))
            if tick < index % REPLAN_TICKS:  # so that they do not all ask in one tick
                continue
            robot, episode = fleet[index], episodes[index % len(episodes)]
            robot.step(*episode[((tick - index % REPLAN_TICKS) // REPLAN_TICKS + 3 * index) % len(episode)])
            assert robot.report
            last = robot.report.last_ticks[-1]
            if last.request_id is not None and last.request_id > following[robot]:
                following[robot] = last.request_id
                played.first_action_s.append(last.observation_age_s or 0.0)
        for report in filter(None, (robot.report for robot in fleet)):
            waited = report.startup_ticks if report.startup_ticks < report.ticks else 0  # else all count
            played.ticks += report.ticks - waited
            played.starved_ticks += report.starved_ticks - waited
            played.rounds += round(sum(report.chunk_passes))
            played.drafted += report.drafted


def saturate(
    policies: Sequence[LoadedPolicy], recorded: Sequence[Query], seconds: float
) -> tuple[int, float]:
    """Each asks for a whole chunk as soon as it has the last. Returns the count, and the seconds."""
    started_s, turns = time.perf_counter(), count()

    def ask(policy: LoadedPolicy) -> None:
        while time.perf_counter() < started_s + seconds:
            policy.predict(*recorded[next(turns) % len(recorded)])

    with ThreadPoolExecutor(len(policies)) as pool:
        others = [pool.submit(ask, each) for each in policies[1:]]
        ask(policies[0])  # a local model must run on the thread that loaded it
        for each in others:
            each.result()
    return next(turns), time.perf_counter() - started_s
