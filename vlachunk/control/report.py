"""What a run did: tick by tick for subscribers, and in total."""

from array import array
from dataclasses import dataclass, field

import numpy as np

from vlachunk.control.serving import Delivery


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
    _newest_id: int | None = field(default=None, repr=False)

    def add(self, tick: Tick) -> None:
        self.ticks += 1
        self.starved_ticks += tick.starved
        self.startup_ticks += tick.action is None
        self.overruns += tick.overrun
        self.lateness_s.append(tick.lateness_s)
        if tick.observation_age_s is not None:
            self.observation_age_s.append(tick.observation_age_s)
        for delivery in tick.deliveries:
            self.lossy |= delivery.chunk.lossy
            if delivery.id != self._newest_id:
                self._newest_id = delivery.id
                for samples in (self.chunk_s, self.chunk_passes, self.chunk_rows):
                    samples.append(0)
            self.chunk_s[-1] = delivery.inference_s
            self.chunk_passes[-1] = delivery.chunk.passes
            self.chunk_rows[-1] = len(delivery.chunk.actions)
