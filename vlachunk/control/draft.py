"""Inference for an audited draft: a small network from frames, joints and the instruction to a chunk.

It is in NumPy, so that a robot needs no ML framework. `policies/flow/draft.py` is its twin for training.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vlachunk.observations import as_bytes, observation_history, read_environment, read_inputs
from vlachunk.spec import PolicySpec
from vlachunk.types import Observation

VIEW_PIXELS = 96  # a side
VIEW_GAIN = 1 / 32  # for what differs from the mean view, in levels of 255
MAX_DEVIATIONS = 10.0
CONVOLUTIONS = ((4, 4, 0), (3, 2, 1), (3, 2, 1))  # each one's size, stride and padding
BLOCKS = 4
_NORM_EPSILON = 1e-5

type DraftWeights = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Draft:
    """A draft for one instruction, with all that a robot needs to run it."""

    weights: dict[str, np.ndarray]  # empty on the way to a robot that has them already
    words: np.ndarray  # [width]: the instruction, as the draft learnt to read it
    to_policy: (
        np.ndarray
    )  # [known + 1, state]: from `state_history_values` and a 1, to the state that it learnt from
    to_robot: np.ndarray  # [joints + known + 1, joints]: from an action, those values and a 1
    refresh: int
    audit_cost: float  # as a share of an exact chunk's
    executed_rows: tuple[int, int | None] = (0, None)  # from and to. Diffusion also predicts the past

    def guess(self, frames: Sequence[np.ndarray], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return all rows in the policy's units, and the rows to execute in the robot's units."""
        known = np.append(values, 1)
        scaled = (known @ self.to_policy).astype(np.float32)
        policy_actions = run_draft(self.weights, resize_views(frames), scaled, self.words)
        joints = policy_actions.shape[1]
        actions = (
            policy_actions[slice(*self.executed_rows)] @ self.to_robot[:joints]
            + known @ self.to_robot[joints:]
        )
        return policy_actions, actions.astype(np.float32)


class DraftInput(NamedTuple):
    """All that a draft sees of one request."""

    views: np.ndarray
    state: np.ndarray  # as the policy's processors scale it
    words: np.ndarray


def state_history_values(observation: Observation, spec: PolicySpec) -> np.ndarray:
    """Return the joints and the environment's state, at each moment that the policy reads."""
    values = []
    for moment in observation_history(observation, spec):
        values += [read_inputs(moment, spec, copies=False)[1], read_environment(moment, spec)]
    return np.concatenate(values)


def resize_views(frames: Sequence[np.ndarray]) -> np.ndarray:
    """Resize each camera's frame [H, W, 3], and return uint8 [cameras, side, side, 3]."""
    from PIL import Image  # which a token policy's benchmark does without

    size = VIEW_PIXELS, VIEW_PIXELS
    images = (Image.fromarray(np.ascontiguousarray(as_bytes(frame))) for frame in frames)
    views = [np.asarray(image.resize(size, Image.Resampling.BILINEAR)) for image in images]
    return np.array(views, np.uint8).reshape(-1, *size, 3)


def run_draft(weights: DraftWeights, views: np.ndarray, state: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Return the draft's actions, float32 [rows, joints]. They and `state` are in the policy's units."""
    state = _standardised(weights, "state", state)
    x = _linear(weights, "read_state", state)
    x += _linear(weights, "read_words", _standardised(weights, "words", words))
    for camera, view in enumerate((views - weights["mean_views"]) * VIEW_GAIN):
        x += _encode_view(weights, f"eyes.{camera}", view)
    for block in range(BLOCKS):
        x += _residual(weights, f"trunk.{block}", x)
    scaled = _linear(weights, "head", x).reshape(-1, len(weights["actions.mean"]))
    return (scaled + state @ weights["skip"]) * weights["actions.std"] + weights["actions.mean"]


def _linear(weights: DraftWeights, name: str, x: np.ndarray) -> np.ndarray:
    """Apply a linear layer row by row, because BLAS's threads would spin and delay the tick."""
    matrix = weights[f"{name}.weight"]
    return np.vecdot(x[..., None, :], matrix.reshape(len(matrix), -1)) + weights[f"{name}.bias"]


def _standardised(weights: DraftWeights, name: str, x: np.ndarray) -> np.ndarray:
    return ((x - weights[f"{name}.mean"]) / weights[f"{name}.std"]).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)


def _encode_view(weights: DraftWeights, name: str, x: np.ndarray) -> np.ndarray:
    """Encode one view [H, W, 3] as a vector [hidden]."""
    for layer, (size, stride, padding) in enumerate(CONVOLUTIONS):
        padded = np.pad(x, ((padding, padding), (padding, padding), (0, 0)))
        patches = sliding_window_view(padded, (size, size), (0, 1))[::stride, ::stride]
        height, width = patches.shape[:2]
        x = _linear(weights, f"{name}.{2 * layer}", patches.reshape(height * width, -1))
        x = np.maximum(x, 0).reshape(height, width, -1)
    return _linear(weights, f"{name}.{2 * len(CONVOLUTIONS) + 1}", x.transpose(2, 0, 1).ravel())


def _residual(weights: DraftWeights, name: str, x: np.ndarray) -> np.ndarray:
    normed = (x - x.mean()) / np.sqrt(x.var() + _NORM_EPSILON)
    scaled = normed * weights[f"{name}.norm.weight"] + weights[f"{name}.norm.bias"]
    x = _linear(weights, f"{name}.inner", scaled)
    return _linear(weights, f"{name}.outer", x * (1 + np.tanh(x / 2)) / 2)  # SiLU, without overflow
