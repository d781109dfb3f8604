"""What one of our checkpoints was trained on, read without torch."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from vlachunk.policies.configs import read_config
from vlachunk.policies.native.config import PolicyConfig
from vlachunk.policies.native.views import SIDE
from vlachunk.spec import PolicySpec, position_key, with_margin

_TENSORS = ("encoder.state_mean", "encoder.state_std", "action_low", "action_high")
_DEVIATIONS = 3
_STATE_MARGIN, _ACTION_MARGIN = 1 / 6, 1 / 2  # which make 4 and 6 standard deviations
_ROUNDING_MARGIN = 1e-5


def read_spec(folder: Path) -> PolicySpec:
    config, _ = read_config(folder, "vlachunk", PolicyConfig)
    kinds = zip(config.joints, config.is_difference, strict=True)
    keys = [joint if is_move else position_key(joint) for joint, is_move in kinds]
    layout = PolicySpec(
        len(config.state),
        len(config.joints),
        state_keys=list(config.state) if config.state_names and config.names_its_joints else None,
        action_keys=keys if config.names_its_joints else None,
        cameras=config.cameras,
        rate_hz=config.rate_hz,
        chunk_steps=config.architecture.chunk_steps,
        differences=config.is_difference,
        first_views={
            name: np.frombuffer(bytes.fromhex(text), np.uint8).reshape(SIDE, SIDE, 3)
            for name, text in config.first_views.items()
        },
    )
    try:
        with safe_open(folder / "model.safetensors", "numpy") as file:
            mean, std, low, high = (file.get_tensor(name) for name in _TENSORS)
        bulk = np.broadcast_to([mean - _DEVIATIONS * std, mean + _DEVIATIONS * std], (2, len(config.state)))
        # Where bins are actions themselves, the joint may be sent any of them.
        actions = np.stack([low.min(0), high.max(0)])
        near = with_margin(bulk[0], bulk[1], _ACTION_MARGIN)[:, config.state_columns]
        either = np.stack([np.minimum(near[0], actions[0]), np.maximum(near[1], actions[1])])
        alone = with_margin(actions[0], actions[1], _ROUNDING_MARGIN)
        actions = np.where(config.is_offset, near, np.where(config.is_measured, either, alone))
    except (OSError, SafetensorError, TypeError, ValueError):
        return layout  # loading the weights will name the damage
    state_range = with_margin(bulk[0], bulk[1], _STATE_MARGIN)
    # An offset's bins also cover the way back from far off, so they say little of its speed.
    spans = np.ptp(state_range, axis=0)
    usual_steps = np.maximum(spans, np.median(spans))[config.state_columns] / config.rate_hz
    first_steps = np.ptp(with_margin(low[0], high[0], 0.1), axis=0)
    max_step = np.where(config.is_offset, np.minimum(first_steps, usual_steps), first_steps)
    return replace(layout, state_range=state_range, action_range=actions, max_step=max_step)
