"""The server's inference thread: it drives the engine with what the network's thread leaves for it."""

import math
import time
from collections.abc import Callable
from threading import Condition
from typing import Any, NamedTuple

from vlachunk.control.answering import with_draft
from vlachunk.control.engine import Engine, Job
from vlachunk.control.messages import Failure, Prepare, Reply, Request, as_vlachunk_error
from vlachunk.serving.metrics import Metrics
from vlachunk.serving.served import Served

_WAKE_S = 0.2  # on Windows, a signal's handler cannot run during a wait
_HUNG_S = 45.0  # in one pass or stage
_HUNG_MARGIN = 2  # times the longest that has ended


class Episode:
    """Holds a robot's session. That is made with its first request, so a mere connection costs nothing."""

    session: Any = None
    asked = 0  # requests so far


class Order(NamedTuple):
    episode: Episode
    request: Request | Prepare
    runs_out_s: float
    seed: int | None


type Replies[Robot] = list[tuple[Robot, Reply]]


class Inference[Robot]:
    def __init__(self, served: Served, metrics: Metrics) -> None:
        self._served, self._metrics = served, metrics
        self._engine: Engine[Any] = Engine(served.batcher)
        self._changed, self._is_stopped = Condition(), False
        self._orders: dict[Robot, Order | None] = {}
        self._busy_since_s = math.inf
        self._longest_s = 0.0

    @property
    def is_hung(self) -> bool:
        return time.perf_counter() - self._busy_since_s > max(_HUNG_S, _HUNG_MARGIN * self._longest_s)

    def post(self, robot: Robot, order: Order | None) -> None:
        """From any thread. Only a robot's newest order is kept, and None cancels."""
        with self._changed:
            self._orders[robot] = order
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def run(self, deliver: Callable[[Replies[Robot]], object]) -> None:
        """Until `stop`. `deliver` must not wait."""
        while not self._is_stopped:
            replies = self._take_orders()
            if not self._engine.is_idle:
                self._busy_since_s = time.perf_counter()
                replies += self._engine.step()
                took_s = time.perf_counter() - self._busy_since_s
                self._busy_since_s = math.inf
                self._longest_s = max(self._longest_s, took_s)
                self._metrics.busy.inc(took_s)
            self._metrics.queued.set(self._engine.waiting)
            if replies:
                deliver(replies)

    def _take_orders(self) -> Replies[Robot]:
        with self._changed:
            self._changed.wait_for(
                lambda: self._orders or self._is_stopped or not self._engine.is_idle, _WAKE_S
            )
            orders, self._orders = self._orders, {}
        replies: Replies[Robot] = []
        for robot, order in orders.items():
            self._engine.cancel(robot)
            if order is None:
                continue
            episode, request, runs_out_s, seed = order
            try:
                episode.session = episode.session or self._served.new_session()
                if isinstance(request, Prepare):
                    replies.append((robot, with_draft(episode.session, request)))
                else:
                    self._engine.add(robot, Job(episode.session, request, runs_out_s, seed))
            except Exception as error:
                replies.append((robot, Failure(request.id, as_vlachunk_error(error))))
        return replies
