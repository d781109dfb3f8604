"""What passes between a policy and whatever runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from vlachunk.errors import InputError

type Observation = dict[str, Any]
"""{"pixels": {camera: uint8 [H, W, 3]}, "agent_pos": float32 [joints]}"""

DECODINGS = ("exact", "plain", "relaxed", "draft")
LOSSY_DECODINGS = ("relaxed", "draft")
MAX_INSTRUCTION_CHARS = 1000
IMAGE_PREFIX, STATE, ACTION = "observation.images.", "observation.state", "action"  # LeRobot's keys


@dataclass(frozen=True)
class Round:
    """One pass of the target, in tokens: those it read, the draft's among them, and the draft's it kept."""

    scored: int
    drafted: int
    accepted: int


@dataclass(frozen=True, eq=False)
class Chunk:
    """Actions for consecutive ticks, from the observation's own tick on."""

    actions: np.ndarray  # float32 [steps, joints]
    passes: int = 1  # of the target
    tokens: tuple[int, ...] = ()  # time-major
    rounds: tuple[Round, ...] = ()
    drafts: int = 0  # passes of the draft policy
    lossy: bool = False  # True if the actions may differ from plain decoding's
    complete: bool = True  # False while `stream` has more rows to add


class Policy(Protocol):
    """A policy may also have `stream`, which takes the same arguments and yields the chunk as it grows."""

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        """`committed`, float32 [ticks, joints], is what the robot will execute during inference."""
        ...

    def reset(self) -> None: ...


@dataclass(frozen=True, eq=False)
class Training:
    """What a checkpoint says of the robot that it was trained on. None is what it does not say."""

    state_size: int | None = None
    action_size: int | None = None
    state_keys: Sequence[str] | None = None
    action_keys: Sequence[str] | None = None
    state_range: np.ndarray | None = None  # [2, state_size]: lowest and highest, with a margin
    action_range: np.ndarray | None = None  # [2, action_size]
    max_step: np.ndarray | None = None  # [action_size], from one tick's action to the next
    resizes: bool = False  # whether the policy takes frames of any size
    renames: Mapping[str, str] = field(default_factory=dict)  # from the dataset's cameras to the policy's
    history: int = 1  # observations of consecutive ticks that a request needs
    differences: Sequence[bool] | None = None  # [action_size]: which actions are moves, not positions
    first_views: Mapping[str, np.ndarray] = field(default_factory=dict)  # thumbnails, as episodes start


def joint_key(joint: str) -> str:
    """LeRobot's key for one of a checkpoint's joints."""
    return joint if joint.endswith(".vel") else f"{joint}.pos"


def training_of(policy: object) -> Training:
    training = getattr(policy, "training", None)
    return training if isinstance(training, Training) else Training()  # a torch module's is a bool


def with_margin(low: np.ndarray, high: np.ndarray, share: float) -> np.ndarray:
    """A range [2, joints], wider at each end by a share of its span, or a little if a joint never moved."""
    margin = share * np.maximum(high - low, np.median(high - low) / 4)
    return np.stack([low - margin, high + margin]).astype(np.float32)


def require_instruction(task: object) -> None:
    if not isinstance(task, str) or not task.strip():
        raise InputError(
            f"The instruction is empty or not text: {task!r}. "
            "Give a sentence such as 'Put the red cube in the left bin.'"
        )
    if len(task) > MAX_INSTRUCTION_CHARS:
        raise InputError(f"The instruction has {len(task)} characters; the limit is {MAX_INSTRUCTION_CHARS}.")


def finite_array(what: str, value: Any, joints: Sequence[str], rows: bool) -> np.ndarray:
    """A float32 copy of shape [joints], or [n, joints] with `rows`, or an error that says what is wrong."""
    try:
        with np.errstate(over="ignore"):
            array = np.array(value, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be numbers: {error}") from error
    if array.ndim != 1 + rows or array.shape[-1] != len(joints):
        wanted = f"(steps, {len(joints)})" if rows else f"({len(joints)},)"
        raise InputError(f"{what} has shape {array.shape}, but needs {wanted}: {', '.join(joints)}.")
    if not np.isfinite(array).all():
        bad = [joints[index] for index in np.unique(np.nonzero(~np.isfinite(array))[-1])]
        raise InputError(f"{what} is NaN or infinite for {', '.join(bad)}; every value must be finite.")
    return array


def decoding_label(decoding: str) -> str:
    """A decoding's name for any output, which says so if it is lossy."""
    return f"{decoding} (lossy)" if decoding in LOSSY_DECODINGS else decoding
