"""What /metrics shows, in Prometheus's format."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8)


class Metrics:
    def __init__(self) -> None:
        self._registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.connections = Gauge("vlachunk_connections", "Open sessions.", registry=own)
        self.in_flight = Gauge("vlachunk_requests_in_flight", "Requests that wait or run.", registry=own)
        self.queued = Gauge("vlachunk_requests_queued", "Requests that wait for a pass.", registry=own)
        self.requests = Counter("vlachunk_requests", "Requests that have ended.", ["outcome"], registry=own)
        self.refusals = Counter("vlachunk_refusals", "What was turned away.", ["reason"], registry=own)
        self.first_rows = Histogram(
            "vlachunk_first_rows_seconds",
            "From a request to its first new rows.",
            buckets=_SECONDS,
            registry=own,
        )
        self.chunk = Histogram(
            "vlachunk_chunk_seconds", "From a request to its whole chunk.", buckets=_SECONDS, registry=own
        )
        self.busy = Counter("vlachunk_busy_seconds", "Time spent on inference.", registry=own)
        self.rounds = Counter("vlachunk_rounds", "Checks of a draft, over all requests.", registry=own)
        self.drafted = Counter("vlachunk_drafted", "Tokens or rows that were drafted.", registry=own)
        self.accepted = Counter("vlachunk_accepted", "Those of them that were accepted.", registry=own)

    def text(self) -> str:
        return generate_latest(self._registry).decode()
