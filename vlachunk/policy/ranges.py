"""The states and actions that a checkpoint was trained on, read without torch."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from vlachunk.policy.config import PolicyConfig
from vlachunk.types import Training, with_margin

_TENSORS = ("encoder.state_mean", "encoder.state_std", "action_low", "action_high")
_DEVIATIONS = 3
_STATE_MARGIN, _ACTION_MARGIN = 1 / 6, 1 / 2  # which make 4 and 6 standard deviations


def read_training(folder: Path, config: PolicyConfig) -> Training:
    joints = len(config.joints)
    try:
        with safe_open(folder / "model.safetensors", "numpy") as file:
            mean, std, low, high = (file.get_tensor(name) for name in _TENSORS)
        bulk = np.broadcast_to([mean - _DEVIATIONS * std, mean + _DEVIATIONS * std], (2, joints))
        actions = with_margin(bulk[0], bulk[1], _ACTION_MARGIN)
        # An absolute joint's bins are positions, all of which it may be sent to.
        ends = np.stack([np.minimum(actions[0], low.min(0)), np.maximum(actions[1], high.max(0))])
    except (OSError, SafetensorError, TypeError, ValueError):
        return Training(joints, joints)  # loading the weights will name the damage
    return Training(
        joints,
        joints,
        state_range=with_margin(bulk[0], bulk[1], _STATE_MARGIN),
        action_range=np.where(config.is_absolute, ends, actions),
        max_step=np.ptp(with_margin(low[0], high[0], 0.1), axis=0),
    )
