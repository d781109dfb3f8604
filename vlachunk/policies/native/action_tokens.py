"""Actions as tokens: one for each joint at each step, time-major."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from vlachunk.policies.native.outliers import without_outliers

_RANGE_QUANTILES = (0.001, 0.999)
_MIN_SPAN = 1e-3  # gives a joint that never moves a range


class ActionTokenizer:
    """Even bins over a range for each step and joint, [steps, joints].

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
        self.low, self.high, self.bins = low, high, bins
        self._is_offset, self._columns = np.array(is_offset), columns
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
        """Ranges that cover chunks [n, steps, joints] predicted from states [n, state], bar outliers."""
        # An episode's last action fills the rest of its chunks, so a glitch there is repeated.
        values = without_outliers(chunks - _anchor(states, np.array(is_offset), columns), chunks.shape[1])
        low, high = np.nanquantile(values, _RANGE_QUANTILES, axis=0).astype(np.float32)
        least_span = np.maximum(_MIN_SPAN, np.spacing(np.abs(low)))
        return cls(low, np.maximum(high, low + least_span), is_offset, bins, columns)

    def encode(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """First steps [..., steps, joints] and their state [..., joints], to [..., steps * joints]."""
        steps, joints = actions.shape[-2:]
        bins = (
            actions - _anchor(state, self._is_offset, self._columns) - self.low[:steps]
        ) / self._bin_width[:steps]
        return bins.round().clip(0, self.bins - 1).astype(np.int64).reshape(*bins.shape[:-2], steps * joints)

    def decode(self, tokens: list[int], state: np.ndarray) -> np.ndarray:
        """The whole steps among a chunk's first tokens, as actions float32 [steps, joints]."""
        joints = len(self._is_offset)
        steps = len(tokens) // joints
        bins = np.array(tokens[: steps * joints], np.float32).reshape(steps, joints)
        return (
            self.low[:steps] + bins * self._bin_width[:steps] + _anchor(state, self._is_offset, self._columns)
        )


def _anchor(state: np.ndarray, is_offset: np.ndarray, columns: list[int] | None) -> np.ndarray:
    """What each joint's tokens count from, [..., 1, joints], for states [..., state]."""
    return (state[..., columns or slice(None)] * is_offset)[..., None, :]


def bin_basis(bins: int, size: int) -> Tensor:
    """Cosines of rising frequency over the bins, [bins, size]. They make neighbouring bins alike."""
    order = torch.arange(size)
    return torch.cos(torch.pi * torch.linspace(0, 1, bins)[:, None] * (order + 1)) / (1 + order / 4).sqrt()
