"""What passes between a policy and whatever runs it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from vlachunk.errors import InputError

type Observation = dict[str, Any]
"""{"pixels": {camera: uint8 [H, W, 3]}, "agent_pos": float32 [joints]}"""

type Query = tuple[Observation, str]
"""What a policy is asked about: an observation, and the instruction."""

DECODINGS = ("exact", "plain", "relaxed", "draft")
LOSSY_DECODINGS = ("relaxed", "draft")
MAX_INSTRUCTION_CHARS = 1000
MAX_VALUE = 1e15  # of a joint; its square must fit in float32, even once it is scaled
_FEW_VALUES = 1000  # which Python checks sooner than NumPy does in a tick, whose caches are cold
IMAGE_PREFIX, STATE, ACTION = "observation.images.", "observation.state", "action"  # LeRobot's keys
REAL_TIMES = "meta/real_times/episode_{:06}.json"  # in a dataset that `robot` recorded


@dataclass(frozen=True)
class Round:
    """One pass of the target, in tokens or rows: all it read, the draft's among them, and those it kept."""

    scored: int
    drafted: int
    accepted: int


@dataclass(frozen=True)
class Work:
    """One piece of a chunk's inference, which the virtual clock prices."""

    stage: Literal["encode", "prefill", "draft", "pass"]
    size: int = 0  # cameras to encode, or tokens or rows to read; 0 if the policy does not say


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
    listed_work: tuple[Work, ...] = ()  # where `passes`, `rounds` and `drafts` do not tell it all
    drafted: bool = False  # whether a flow policy's draft gave these rows, and not its own steps
    id: int | None = None  # by which its policy knows it, if the next chunk can continue this one

    @property
    def verdict(self) -> Literal["passed", "refused"] | None:
        """Of the audit of a drafted chunk, if this request had one."""
        if not (self.rounds and self.listed_work) or self.tokens:
            return None
        return "passed" if self.rounds[0].accepted else "refused"

    @property
    def work(self) -> tuple[Work, ...]:
        """All that was done for the request so far."""
        sizes = [each.scored for each in self.rounds] + [0] * (self.passes - len(self.rounds))
        passes = (Work("pass", size) for size in sizes)
        return self.listed_work or (Work("encode"), *[Work("draft")] * self.drafts, *passes)


@dataclass(frozen=True)
class ChunkRow:
    chunk_id: int
    row: int


class Committed(np.ndarray):
    """Committed actions that know their place in the running chunk. A policy's wrapper passes that on."""

    continues: ChunkRow | None = None


class Policy(Protocol):
    """A policy may also have `stream`, which takes the same arguments and yields the chunk as it grows."""

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        """`committed`, float32 [ticks, joints], is what the robot will execute during inference."""
        ...

    def reset(self) -> None: ...


def camera_name(key: str) -> str:
    return key.removeprefix(IMAGE_PREFIX).removeprefix("observation.")


def require_instruction(task: object) -> None:
    if not isinstance(task, str) or not task.strip():
        raise InputError(
            f"The instruction is empty or not text: {task!r}. Give a sentence such as 'Pick up the cup.'"
        )
    if len(task) > MAX_INSTRUCTION_CHARS:
        raise InputError(f"The instruction has {len(task)} characters; the limit is {MAX_INSTRUCTION_CHARS}.")
    try:
        task.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The instruction is not valid Unicode at character {error.start}.") from error


def finite_array(what: str, value: Any, joints: Sequence[str], rows: bool) -> np.ndarray:
    """A float32 copy of shape [joints], or [n, joints] with `rows`, or an error that says what is wrong."""
    try:
        if type(value) is np.ndarray and value.dtype == np.float32:
            array = value.copy()
        else:
            with np.errstate(over="ignore"):
                array = np.array(value, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be numbers: {error}") from error
    if array.ndim != 1 + rows or array.shape[-1] != len(joints):
        wanted = f"(steps, {len(joints)})" if rows else f"({len(joints)},)"
        raise InputError(f"{what} has shape {array.shape}, but needs {wanted}: {', '.join(joints)}.")
    if array.size <= _FEW_VALUES and math.hypot(*array.ravel().tolist()) <= MAX_VALUE:
        return array
    if not (is_usable := np.abs(array) <= MAX_VALUE).all():
        bad = ", ".join(joints[index] for index in np.unique(np.nonzero(~is_usable)[-1]))
        if np.isfinite(array).all():
            raise InputError(f"{what} is too large for {bad}; the limit is {MAX_VALUE:g}.")
        raise InputError(f"{what} is NaN or infinite for {bad}; every value must be finite.")
    return array


def read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def decoding_label(decoding: str) -> str:
    """A decoding's name for any output, which says so if it is lossy."""
    return f"{decoding} (lossy)" if decoding in LOSSY_DECODINGS else decoding


def printable(text: str) -> str:
    """Without control characters, which SVG forbids, and which would act on a log's terminal."""
    return "".join(each if each.isprintable() else " " for each in text)
