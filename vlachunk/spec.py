"""What a policy says of the robot that it was trained on. It is known without torch or the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from vlachunk.types import Observation, require_instruction

type Shape = tuple[int, ...]


class JointKind(Enum):
    POSITION = "position"
    GRIPPER = "gripper"
    MOVE = "move"  # a velocity or a difference, which is zero at rest
    UNKNOWN = "unknown"


@dataclass(frozen=True, eq=False)
class PolicySpec:
    """None is what the policy does not say."""

    state_size: int | None = None
    action_size: int | None = None
    state_keys: Sequence[str] | None = None
    action_keys: Sequence[str] | None = None
    state_range: np.ndarray | None = None  # [2, state_size]: lowest and highest, with a margin
    action_range: np.ndarray | None = None  # [2, action_size]
    max_step: np.ndarray | None = None  # [action_size], from one tick's action to the next
    differences: Sequence[bool] | None = None  # [action_size]: which actions are moves, not positions
    cameras: Mapping[str, Shape] = field(default_factory=dict)  # height, width, 3
    resizes: bool = False  # whether the policy takes frames of any size
    renames: Mapping[str, str] = field(default_factory=dict)  # from the dataset's cameras to the policy's
    first_views: Mapping[str, np.ndarray] = field(default_factory=dict)  # thumbnails, as episodes start
    rate_hz: float | None = None
    chunk_steps: int | None = None
    history: int = 1  # observations that a request needs, the present one included
    history_stride: int = 1  # ticks between them
    reads_task: bool = True

    def joint_kinds(self, keys: Sequence[str]) -> list[JointKind]:
        """For the robot's own keys, in the policy's order."""
        moves = [False] * len(keys) if self.differences is None else self.differences
        return [JointKind.MOVE if move else _kind_by_name(key) for key, move in zip(keys, moves, strict=True)]

    def require_task(self, task: object) -> None:
        if self.reads_task or not isinstance(task, str) or task.strip():
            require_instruction(task)

    def stand_in_observation(self) -> Observation:
        """Grey frames, and the middle of the trained range."""
        state = np.zeros(self.state_size or 0) if self.state_range is None else self.state_range.mean(0)
        pixels = {name: np.full(shape, 128, np.uint8) for name, shape in self.cameras.items()}
        return {"pixels": pixels, "agent_pos": state.astype(np.float32)}


def joint_key(joint: str) -> str:
    """LeRobot's key for one of a checkpoint's joints."""
    return joint if joint.endswith(".vel") else f"{joint}.pos"


def is_arm_joint(key: str) -> bool:
    return key.endswith(".pos") and "gripper" not in key


def with_margin(low: np.ndarray, high: np.ndarray, share: float) -> np.ndarray:
    """A range [2, joints], wider at each end by a share of its span, or a little if a joint never moved."""
    margin = share * np.maximum(high - low, np.median(high - low) / 4)
    return np.stack([low - margin, high + margin]).astype(np.float32)


def _kind_by_name(key: str) -> JointKind:
    if key.endswith(".vel") or "delta" in key:
        return JointKind.MOVE
    if "gripper" in key:
        return JointKind.GRIPPER
    return JointKind.POSITION if is_arm_joint(key) else JointKind.UNKNOWN
