"""What a run did: tick by tick for subscribers, and in total."""

from array import array
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vlachunk.control.messages import Delivery

LAST_TICKS = 60


@dataclass(frozen=True, eq=False)
class Tick:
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

    @property
    def starved(self) -> bool:
        return self.request_id is None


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
    _rounds_counted: int = field(default=0, repr=False)  # of the newest chunk
    _newest_id: int | None = field(default=None, repr=False)

    def add(self, tick: Tick) -> None:
        self.ticks += 1
        self.starved_ticks += tick.starved
        self.startup_ticks += tick.action is None
        self.overruns += tick.overrun
        self.limited_ticks += tick.limited
        self.last_ticks.append(replace(tick, reading=None))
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
