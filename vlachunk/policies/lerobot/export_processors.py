"""A LeRobot policy's processors, reduced to the numbers and the tokenizer that an export stores."""

from pathlib import Path

import numpy as np
import torch
from lerobot import processor
from tokenizers import Tokenizer
from torch import Tensor

from vlachunk.errors import CheckpointError
from vlachunk.policies.exported.processors import RELATIVE
from vlachunk.policies.lerobot.model import LeRobotModel
from vlachunk.types import ACTION, ENVIRONMENT_COLUMN, STATE

_NEW_LINE_STEPS = ("smolvla_new_line_processor", "pi0_new_line_processor")
_KNOWN_STEPS = (
    *("rename_observations_processor", "to_batch_processor", "device_processor", "tokenizer_processor"),
    *("normalizer_processor", "unnormalizer_processor"),
    *("relative_actions_processor", "absolute_actions_processor"),
    *_NEW_LINE_STEPS,
)
_PROBE = 2.0**24  # so large that an offset does not blur the scale


def require_known_steps(model: LeRobotModel) -> None:
    if unknown := [name for name in _step_names(model) if name not in _KNOWN_STEPS]:
        raise CheckpointError(f"An export cannot reproduce the processor step {', '.join(unknown)}.")


def adds_a_new_line(model: LeRobotModel) -> bool:
    return any(name in _NEW_LINE_STEPS for name in _step_names(model))


def processor_arrays(model: LeRobotModel) -> dict[str, np.ndarray]:
    """Return each feature's scale and offset, which are found by running LeRobot's own steps."""
    spec = model.spec
    sizes = {STATE: spec.state_size or 0, ENVIRONMENT_COLUMN: spec.environment_size}
    shapes: dict[str, tuple[int, ...]] = {key: (size,) for key, size in sizes.items() if size}
    shapes |= dict.fromkeys(model.camera_keys.values(), (3, 1, 1))

    def inputs(value: float) -> dict[str, Tensor]:
        given = {key: torch.full((1, *shape), value) for key, shape in shapes.items()}
        return model.before(given | {"task": "Go."})

    def actions(value: float, state: np.ndarray) -> np.ndarray:
        return model.postprocess(
            torch.full((1, 1, spec.action_size or 0), value), state[None]
        ).in_robot_units[0]

    at_zero, at_probe = (
        {key: batch[key][0].numpy() for key in shapes} for batch in (inputs(0.0), inputs(_PROBE))
    )
    no_state = np.zeros(sizes[STATE], np.float32)
    at_zero[ACTION] = actions(0.0, no_state)
    at_probe[ACTION] = actions(_PROBE, no_state)
    arrays = {}
    for key, offset in at_zero.items():
        arrays[f"{key}.offset"] = offset.astype(np.float64)
        arrays[f"{key}.scale"] = (at_probe[key].astype(np.float64) - offset) / _PROBE
    if model.relative:
        states = _PROBE * np.eye(sizes[STATE], dtype=np.float32)
        arrays[RELATIVE] = np.stack(
            [((actions(0.0, state) - at_zero[ACTION]) / _PROBE).round() for state in states]
        )
    return arrays


def save_tokenizer(model: LeRobotModel, path: Path) -> None:
    """Write the policy's tokenizer, if it has one, set to pad every instruction to the longest."""
    for step in model.before.steps:
        if isinstance(step, processor.TokenizerProcessorStep):
            given = step.input_tokenizer
            tokenizer = Tokenizer.from_str(given.backend_tokenizer.to_str())
            tokenizer.enable_truncation(step.max_length, direction=given.truncation_side)
            tokenizer.enable_padding(
                direction=step.padding_side, pad_id=given.pad_token_id, length=step.max_length
            )
            tokenizer.save(str(path))


def _step_names(model: LeRobotModel) -> list[str]:
    """List the steps' registered names. A subclass of a known step does not inherit its name."""
    kinds = map(type, (*model.before.steps, *model.after.steps))
    return [vars(kind).get("_registry_name", kind.__name__) for kind in kinds]
