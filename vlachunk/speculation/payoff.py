"""When drafting pays, and what may be spent on trying it when it does not. Costs are in any one unit."""

_LEAST_GAIN = 1.03  # for the overheads that an estimate of cost leaves out
_PROBE_SHARE = 0.03  # of plain decoding's cost


def rate_to_beat(plain_yield: float, plain_cost: float) -> float:
    """Drafting pays if it promises more tokens or chunks than this for each unit of cost."""
    return _LEAST_GAIN * plain_yield / plain_cost


class ProbeBudget:
    """A draft that is never checked brings no news, so a small share of the time goes on checking it."""

    def __init__(self) -> None:
        self._credit = 0.0

    def earn(self, plain_cost: float) -> None:
        self._credit += _PROBE_SHARE * plain_cost

    def spend(self, cost: float, on_credit: bool = False) -> bool:
        """Whether the probe may run."""
        if may_run := on_credit or cost <= self._credit:
            self._credit -= cost
        return may_run
