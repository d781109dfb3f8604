"""Tells a recording's glitches from its real extremes."""

import numpy as np

_TAIL_SHARE, _RARE_SHARE = 0.01, 0.001
_SPANS_AWAY = 5


def fences(values: np.ndarray, repeats: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """For values [n, ...], the lowest and highest that are no outliers. A glitch occurs `repeats` times."""
    ranked, count = np.sort(values, axis=0), len(values)
    tail = max(int(_TAIL_SHARE * count), min(repeats + 1, count // 10))
    rare = min(tail, max(1, int(_RARE_SHARE * count)))
    low, high = ranked[tail], ranked[-1 - tail]
    reach = _SPANS_AWAY * (high - low)
    # What seldom moves, as a gripper may, has no span to judge by, so only its very rarest values go.
    return np.where(reach > 0, low - reach, ranked[rare]), np.where(
        reach > 0, high + reach, ranked[-1 - rare]
    )


def without_outliers(values: np.ndarray, repeats: int = 1) -> np.ndarray:
    """With NaN in their place."""
    low, high = fences(values, repeats)
    return np.where((low <= values) & (values <= high), values, np.nan)
