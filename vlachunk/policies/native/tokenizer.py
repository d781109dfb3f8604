"""Actions as tokens: one for each joint at each step, time-major. It needs only NumPy."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np

_RANGE_QUANTILES = (0.001, 0.999)
_MIN_SPAN = 1e-3  # gives a joint that never moves a range
_TAIL_SHARE = 0.01
_RARE_SHARE = 0.001
_SPANS_AWAY = 5


def placeholder_names(count: int) -> tuple[str, ...]:
    """Return names for the joints of a dataset that does not name them."""
    return tuple(f"joint_{index}" for index in range(count))


class JointLayout:
    if TYPE_CHECKING:
        architecture: Any
        joints: tuple[str, ...]
        state_names: tuple[str, ...] | None

    @property
    def state(self) -> tuple[str, ...]:
        return self.state_names or self.joints

    @property
    def chunk_tokens(self) -> int:
        return self.architecture.chunk_steps * len(self.joints)

    @property
    def names_its_joints(self) -> bool:
        return self.joints != placeholder_names(len(self.joints))

    @property
    def is_absolute(self) -> list[bool]:
        return [joint in (self.architecture.absolute_joints or ()) for joint in self.joints]

    @property
    def is_difference(self) -> list[bool]:
        return [joint in self.architecture.difference_joints for joint in self.joints]

    @property
    def is_offset(self) -> list[bool]:
        """Whether a joint's tokens count from its measured position."""
        return [not any(kinds) for kinds in zip(self.is_absolute, self.is_difference, strict=True)]

    @property
    def is_measured(self) -> list[bool]:
        return [joint in self.state for joint in self.joints]

    @property
    def state_columns(self) -> list[int]:
        """Each joint's index in the state, or 0 if it is not measured."""
        return [self.state.index(joint) if joint in self.state else 0 for joint in self.joints]

    def resting_pose(self, state: np.ndarray) -> np.ndarray:
        """Return the action [joints] that stands still: a joint's measured position, or else zero."""
        return state[self.state_columns] * (np.array(self.is_measured) & ~np.array(self.is_difference))


class ActionTokenizer:
    """Turns actions into even bins, over a range for each step and joint.

    A token is an offset from the joint's measured position where `is_offset` [joints], or else the action.
    `columns` [joints] says where the state holds each joint, if not in their own order.
    """

    def __init__(
        self,
        low: np.ndarray,
        high: np.ndarray,
        is_offset: list[bool],
        bins: int,
        columns: list[int] | None = None,
    ) -> None:
        self.low = low
        self.high = high
        self.bins = bins
        self._is_offset = np.array(is_offset)
        self._columns = columns
        self._bin_width = (high - low) / np.float32(bins - 1)

    @classmethod
    def fit(
        cls,
        chunks: np.ndarray,
        states: np.ndarray,
        is_offset: list[bool],
        bins: int,
        columns: list[int] | None = None,
    ) -> Self:
        """Fit ranges to chunks [n, steps, joints] and their states [n, state], leaving out outliers."""
        # An episode's last action fills the rest of its chunks, so a glitch there is repeated.
        values = without_outliers(chunks - _anchor(states, np.array(is_offset), columns), chunks.shape[1])
        low, high = np.nanquantile(values, _RANGE_QUANTILES, axis=0).astype(np.float32)
        min_span = np.maximum(_MIN_SPAN, np.spacing(np.abs(low)))
        return cls(low, np.maximum(high, low + min_span), is_offset, bins, columns)

    def encode(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Encode a chunk's first steps [..., steps, joints] as tokens [..., steps * joints]."""
        steps, joints = actions.shape[-2:]
        above = actions - _anchor(state, self._is_offset, self._columns) - self.low[:steps]
        bins = (above) / self._bin_width[:steps]
        return bins.round().clip(0, self.bins - 1).astype(np.int64).reshape(*bins.shape[:-2], steps * joints)

    def decode(self, tokens: list[int], state: np.ndarray) -> np.ndarray:
        """Decode the whole steps among a chunk's first tokens, as float32 actions [steps, joints]."""
        joints = len(self._is_offset)
        steps = len(tokens) // joints
        bins = np.array(tokens[: steps * joints], np.float32).reshape(steps, joints)
        anchor = _anchor(state, self._is_offset, self._columns)
        return self.low[:steps] + bins * self._bin_width[:steps] + anchor


def _anchor(state: np.ndarray, is_offset: np.ndarray, columns: list[int] | None) -> np.ndarray:
    """Return what each joint's tokens count from, [..., 1, joints], for states [..., state]."""
    return (state[..., columns or slice(None)] * is_offset)[..., None, :]


def outlier_bounds(values: np.ndarray, repeats: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds past which values [n, ...] are outliers. A glitch may occur `repeats` times."""
    ranked = np.sort(values, axis=0)
    count = len(values)
    tail = max(int(_TAIL_SHARE * count), min(repeats + 1, count // 10))
    rare = min(tail, max(1, int(_RARE_SHARE * count)))
    low = ranked[tail]
    high = ranked[-1 - tail]
    reach = _SPANS_AWAY * (high - low)
    # What seldom moves, as a gripper may, has no span to judge by, so only its very rarest values go.
    lowest = np.where(reach > 0, low - reach, ranked[rare])
    return lowest, np.where(reach > 0, high + reach, ranked[-1 - rare])


def without_outliers(values: np.ndarray, repeats: int = 1) -> np.ndarray:
    """Replace outliers with NaN."""
    low, high = outlier_bounds(values, repeats)
    return np.where((low <= values) & (values <= high), values, np.nan)
