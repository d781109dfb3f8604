"""What a run did: tick by tick for subscribers, and in total."""

from array import array
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from vlachunk.control.binding import Joint
from vlachunk.control.messages import Delivery
from vlachunk.control.notices import notify

LAST_TICKS = 60
MOST_SAMPLES = 2**20  # ticks. Past that, the older half goes, so that a day's run fits in memory
_MOST_WARNINGS = 100


class Hold(StrEnum):
    """Why a tick sent none of the policy's actions."""

    STARVED = "starved"
    WARMING_UP = "new instruction"
    FAILED_READING = "failed reading"
    FROZEN_CAMERA = "frozen camera"
    PAUSED = "paused"
    HOMING = "going home"
    STALLED = "stalled"
    STRAYED = "strayed joint"
    LOST_COMMAND = "lost command"


class Seam(NamedTuple):
    """Where a new chunk takes over. Each is an action [joints], if its chunk has one there."""

    before: np.ndarray | None  # the new chunk's, for the tick before
    replaced: np.ndarray | None  # the old chunk's, for this tick


@dataclass(eq=False, slots=True)
class Tick:
    """Its arrays are read-only."""

    index: int
    time_s: float  # since the run's first deadline
    lateness_s: float  # from the deadline until the robot had taken the command
    action: np.ndarray | None  # as executed; None until the first action is verified
    request_id: int | None  # None on a starved tick, like the next two
    row: int | None
    observation_age_s: float | None
    lead: int  # verified actions left
    overrun: bool
    deliveries: tuple[Delivery, ...]
    limited: bool = False  # whether a limit changed the policy's action
    reading: dict[str, Any] | None = None  # the robot's own observation, if this tick took one
    task: str = ""
    state: np.ndarray | None = None  # the policy's part of that observation
    proposed: np.ndarray | None = None  # the policy's action, before any limit
    sent: np.ndarray | None = None  # the command, before the robot's driver had its say
    limited_by: Mapping[str, str] = field(default_factory=dict)  # a joint's key: "position" or "step"
    hold: Hold | None = None
    wall_time_s: float | None = None  # since 1970; None on the virtual clock
    limits: tuple[Joint, ...] | None = None  # None until the first observation
    seam: Seam | None = None
    drafted: bool = False  # whether the action is a draft's, and not the policy's own

    @property
    def paused(self) -> bool:
        return self.hold in (Hold.PAUSED, Hold.HOMING)

    @property
    def starved(self) -> bool:
        return self.request_id is None and not self.paused


def _samples() -> array[float]:
    return array("d")


@dataclass
class RunReport:
    simulated: bool  # run on the virtual clock
    lossy: bool = False
    ticks: int = 0
    starved_ticks: int = 0  # with those before the first action
    startup_ticks: int = 0  # before the first action
    overruns: int = 0
    rejected_deliveries: int = 0
    warnings: list[str] = field(default_factory=list)
    lateness_s: array[float] = field(default_factory=_samples, repr=False)  # for each tick
    observation_age_s: array[float] = field(default_factory=_samples, repr=False)  # for each action
    # For each chunk, as far as it got: a newer request cuts a streaming one short.
    chunk_s: array[float] = field(default_factory=_samples, repr=False)
    chunk_passes: array[float] = field(default_factory=_samples, repr=False)
    chunk_rows: array[float] = field(default_factory=_samples, repr=False)
    limited_ticks: int = 0
    expired_requests: int = 0
    drafted: int = 0  # tokens, over all chunks
    accepted: int = 0
    fault: str | None = None  # what ended the run, unless it finished
    last_ticks: deque[Tick] = field(default_factory=lambda: deque(maxlen=LAST_TICKS), repr=False)
    paused_ticks: int = 0  # with those on the way home
    failed_reads: int = 0
    stalls: int = 0
    drafted_ticks: int = 0  # that a flow policy's draft drove
    audits: int = 0
    refusals: int = 0
    _warned_of: set[str] = field(default_factory=set, repr=False)
    _rounds_counted: int = field(default=0, repr=False)  # of the newest chunk
    _newest_id: int | None = field(default=None, repr=False)

    def warn(self, message: str, topic: str | None = None) -> None:
        """Once for each topic, which is the message itself unless that has a number in it."""
        if (topic := topic or message) not in self._warned_of and len(self.warnings) < _MOST_WARNINGS:
            self._warned_of.add(topic)
            self.warnings.append(message)
            notify(message)

    def add(self, tick: Tick) -> None:
        self.ticks += 1
        self.starved_ticks += tick.starved
        self.paused_ticks += tick.paused
        self.startup_ticks += tick.starved and tick.action is None
        self.failed_reads += tick.hold is Hold.FAILED_READING
        self.overruns += tick.overrun
        self.drafted_ticks += tick.drafted
        self.limited_ticks += tick.limited
        self.last_ticks.append(tick)
        self.lateness_s.append(tick.lateness_s)
        if tick.observation_age_s is not None:
            self.observation_age_s.append(tick.observation_age_s)
        for delivery in tick.deliveries:
            self.lossy |= delivery.chunk.lossy
            if delivery.id != self._newest_id:
                self._newest_id, self._rounds_counted = delivery.id, 0
                for samples in (self.chunk_s, self.chunk_passes, self.chunk_rows):
                    samples.append(0)
            self.chunk_s[-1] = delivery.inference_s
            self.chunk_passes[-1] = delivery.chunk.passes
            self.chunk_rows[-1] = len(delivery.chunk.actions)
            for each in delivery.chunk.rounds[self._rounds_counted :]:
                self.drafted += each.drafted
                self.accepted += each.accepted
                self._rounds_counted += 1
                if delivery.chunk.verdict:
                    self.audits += 1
                    self.refusals += not each.accepted
        if len(self.lateness_s) > MOST_SAMPLES:
            for samples in (each for each in vars(self).values() if isinstance(each, array)):
                del samples[: len(samples) // 2]
