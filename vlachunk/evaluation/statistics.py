"""Intervals, all at 95%, comparisons of success, and smoothness."""

import math
from collections.abc import Sequence

import numpy as np

from vlachunk.spec import is_gripper

_Z = 1.959964


def wilson_interval(successes: int, trials: int) -> list[float]:
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    half = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return [centre - half if successes else 0.0, centre + half if successes < trials else 1.0]


def paired_interval(gained: int, lost: int, pairs: int) -> list[float]:
    """Agresti and Min's, for the change in success from the pairs that only one side solved."""
    count, changed, net = pairs + 2, gained + lost + 1, gained - lost
    half = _Z * math.sqrt(changed - net**2 / count) / count
    return [max(-1.0, net / count - half), min(1.0, net / count + half)]


def mcnemar_p(gained: int, lost: int) -> float:
    """Exact and two-sided: the chance of so uneven a split if neither side were better."""
    changed = gained + lost
    log_scale = math.lgamma(changed + 1) - changed * math.log(2)
    tail = sum(
        math.exp(log_scale - math.lgamma(fewer + 1) - math.lgamma(changed - fewer + 1))
        for fewer in range(min(gained, lost) + 1)
    )
    return min(1.0, 2 * tail)


def first_fall(curve: Sequence[tuple[float, float]], level: float) -> tuple[float | None, float | None]:
    """For (cost, success) by rising cost: the last cost before success is below the level, and the crossing.

    The first is None if success starts below the level; the second also if it never falls.
    """
    fallen = next((index for index, (_, rate) in enumerate(curve) if rate < level), len(curve))
    if fallen in (0, len(curve)):
        return curve[-1][0] if fallen else None, None
    (cost, rate), (next_cost, next_rate) = curve[fallen - 1 : fallen + 1]
    return cost, cost + (next_cost - cost) * (rate - level) / (rate - next_rate)


def roughness(actions: np.ndarray, names: Sequence[str], is_move: Sequence[bool]) -> float | None:
    """The RMS change in a joint's motion from one step to the next, for actions [steps, joints].

    It is in the actions' own units, and zero for steady motion. Grippers jump by design, and are left out.
    """
    counted = np.array([not is_gripper(name) for name in names])
    if len(actions) < 3 or not counted.any():
        return None
    actions = actions.astype(np.float64)
    motion = np.where(is_move, actions[1:], np.diff(actions, axis=0))
    return float(np.sqrt(np.mean(np.diff(motion[:, counted], axis=0) ** 2)))
