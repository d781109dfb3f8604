"""Two ways to join the chunks of a policy that cannot continue the running one by itself."""

import numpy as np


class Ensemble:
    """ACT's temporal ensembling: a tick's action is the mean of all that were predicted for it.

    The nth prediction for a tick, from the oldest on, has the weight exp(-coefficient * n).
    """

    def __init__(self, coefficient: float) -> None:
        self._coefficient = coefficient
        self._place = 0  # of the first row, in actions executed
        self._tallies: np.ndarray | None = (
            None  # [rows, joints + 2]: the weighted sums, the weights, the count
        )

    def add(self, actions: np.ndarray, executed: int | None) -> np.ndarray:
        """Add a chunk [1, rows, joints], and return its ticks' means. By default, one tick has passed."""
        place = self._place + 1 if executed is None else executed
        _, rows, joints = actions.shape
        tallies = np.zeros((rows, joints + 2))
        if self._tallies is not None and 0 <= (passed := place - self._place) < rows:
            tallies[: rows - passed] = self._tallies[passed:]
        sums, weights, counts = np.hsplit(tallies, [joints, joints + 1])
        weight = np.exp(-self._coefficient * counts)
        self._tallies = np.hstack([sums + weight * actions[0], weights + weight, counts + 1])
        self._place = place
        return (self._tallies[:, :joints] / (weights + weight)).astype(np.float32)[None]

    def clear(self) -> None:
        self._tallies = None


def blend_in(actions: np.ndarray, committed: np.ndarray, ticks: int) -> np.ndarray:
    """Return a chunk [rows, joints] that leads smoothly from the `committed` actions [n, joints] to its own.

    Its first n rows are the committed ones. The gap between the two plans then fades over so many ticks.
    """
    count = len(committed)
    # With half of a chunk already gone, the plan is stale, and delaying it further costs success.
    if not 0 < 2 * count < len(actions):
        return actions
    fading = np.arange(1, len(actions) - count + 1).clip(max=ticks + 1)
    weights = (1 + np.cos(np.pi * fading / (ticks + 1))) / 2
    gap = committed[-1] - actions[count - 1]
    return np.concatenate([committed, actions[count:] + weights[:, None] * gap], dtype=np.float32)
