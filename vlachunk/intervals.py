"""Confidence intervals at 95%, and a test of paired outcomes."""

import math
from collections.abc import Sequence

import numpy as np

_Z = 1.959964
_FIRST_T_QUANTILES = (12.706, 4.303, 3.182, 2.776)  # for 1 to 4 degrees of freedom
_T_SERIES = (_Z, 2.3723, 2.8225, 2.5559, 1.5895)  # Fisher's, in powers of one over the degrees of freedom


def wilson_interval(successes: float, trials: int) -> list[float]:
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    half = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return [centre - half if successes else 0.0, centre + half if successes < trials else 1.0]


def mean_interval(values: Sequence[float]) -> list[float] | None:
    """Return Student's interval for the mean, or None for fewer than two values."""
    if (freedom := len(values) - 1) < 1:
        return None
    if freedom <= len(_FIRST_T_QUANTILES):
        quantile = _FIRST_T_QUANTILES[freedom - 1]
    else:
        quantile = sum(term / freedom**power for power, term in enumerate(_T_SERIES))
    half = quantile * float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return [float(np.mean(values)) - half, float(np.mean(values)) + half]


def paired_interval(gained: int, lost: int, pairs: int) -> list[float]:
    """Return Agresti and Min's interval for the change in success rate between paired episodes."""
    count = pairs + 2
    changed = gained + lost + 1
    net = gained - lost
    half = _Z * math.sqrt(changed - net**2 / count) / count
    return [max(-1.0, net / count - half), min(1.0, net / count + half)]


def mcnemar_p(gained: int, lost: int) -> float:
    """Return the exact two-sided chance of so uneven a split, if neither side were better."""
    changed = gained + lost
    log_scale = math.lgamma(changed + 1) - changed * math.log(2)
    tail = sum(
        math.exp(log_scale - math.lgamma(fewer + 1) - math.lgamma(changed - fewer + 1))
        for fewer in range(min(gained, lost) + 1)
    )
    return min(1.0, 2 * tail)
