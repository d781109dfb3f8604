"""Tells from a dataset what each joint's action means, where a recipe does not say."""

import numpy as np

from vlachunk.errors import require_choice
from vlachunk.policies.native.config import Architecture
from vlachunk.policies.native.layout import Layout
from vlachunk.policies.native.outliers import without_outliers
from vlachunk.spec import states_a_move
from vlachunk.training.dataset import Dataset

GRIPPER_WORDS = ("grip", "finger", "jaw")  # whose actions are tokenized as they are
_LEAST_CORRELATION = 0.5
_MOST_TRACKING_ERROR = 0.7  # of the action's own spread


def with_joint_kinds(size: Architecture, dataset: Dataset) -> Architecture:
    for key in ("absolute_joints", "difference_joints"):
        for joint in getattr(size, key) or ():
            require_choice(f"joint in {key}", joint, dataset.joints)
    if size.absolute_joints is not None:
        return size
    kinds = {
        joint: "difference" if joint in size.difference_joints else _kind(joint, dataset)
        for joint in dataset.joints
    }
    return size.model_copy(
        update={
            f"{kind}_joints": tuple(joint for joint in kinds if kinds[joint] == kind)
            for kind in ("absolute", "difference")
        }
    )


def find_moves(dataset: Dataset) -> list[bool]:
    return [_kind(joint, dataset) == "difference" for joint in dataset.joints]


def describe_joint_kinds(layout: Layout) -> str:
    kinds = {
        "Offsets from the measured position": layout.is_offset,
        "Absolute": layout.is_absolute,
        "Moves, which are zero in a hold": layout.is_difference,
    }
    return " ".join(
        f"{meaning}: {', '.join(np.array(layout.joints)[chosen])}."
        for meaning, chosen in kinds.items()
        if any(chosen)
    )


def _kind(joint: str, dataset: Dataset) -> str:
    index, names, name = dataset.joints.index(joint), dataset.state_names, joint.lower()
    if states_a_move(joint) or index in dataset.stated_moves:
        return "difference"
    column = names.index(joint) if joint in names else index
    if column >= len(names):
        return "absolute"
    sample = dataset.sample
    together = np.stack(
        [sample.chunks[:, 0, index], sample.states[:, column], dataset.sample_moves[:, column]], 1
    )
    action, state, move = together[~np.isnan(without_outliers(together)).any(1)].astype(np.float64).T
    # As an offset, a joint that never moves would follow its own sag.
    if len(np.unique(action)) <= 2:
        return "absolute"
    if np.sqrt(np.mean((action - state) ** 2)) < _MOST_TRACKING_ERROR * action.std():
        return "offset" if joint in names and not any(word in name for word in GRIPPER_WORDS) else "absolute"
    is_move = move.std() > 0 and np.corrcoef(action, move)[0, 1] > _LEAST_CORRELATION
    return "difference" if is_move else "absolute"
