"""What passes between a policy and whatever runs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, Literal, NotRequired, Protocol, TypedDict

import numpy as np

type Observation = Mapping[str, object]
"""An observation as a caller gives it: a `SceneObservation`, a LeRobot dataset's frame, or a `Reading`."""
type Reading = Mapping[str, object]
"""A LeRobot robot's own observation: a number for each joint's key, and an array for each camera's."""
type Features = Mapping[str, type | tuple[int, ...]]
"""As a LeRobot robot lists them: `float` for each joint's key, and a shape for each camera's."""

type Query = tuple[SceneObservation, str]
"""An observation and an instruction."""

DECODINGS = ("exact", "plain", "relaxed", "draft")
LOSSY_DECODINGS = ("relaxed", "draft")
IMAGE_PREFIX, STATE, ACTION = "observation.images.", "observation.state", "action"  # LeRobot's keys
ENVIRONMENT: Final = "environment_state"  # float32 [values]: what a simulator knows of its objects
ENVIRONMENT_COLUMN = f"observation.{ENVIRONMENT}"  # in a dataset's frame
REAL_TIMES = "meta/real_times/episode_{:06}.json"  # in a dataset that `robot` recorded


class SceneObservation(TypedDict):
    """An observation in the layout of LeRobot's environments, which is the one that vlachunk produces."""

    pixels: dict[str, np.ndarray]  # uint8 [H, W, 3], by camera
    agent_pos: np.ndarray  # float32 [joints]
    environment_state: NotRequired[np.ndarray]
    history: NotRequired[list["SceneObservation"]]  # earlier observations, the oldest first


@dataclass(frozen=True)
class Round:
    """One pass of the target: how many tokens or rows it read, were drafted, and were kept."""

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
    passes: int = 1  # the forward passes of the model
    tokens: tuple[int, ...] = ()  # a token policy's tokens, in time order
    rounds: tuple[Round, ...] = ()  # what each pass read and accepted
    drafts: int = 0  # passes of the draft policy
    lossy: bool = False  # True if the actions may differ from plain decoding's
    complete: bool = True  # False while `stream` has more rows to add
    listed_work: tuple[Work, ...] = ()  # the stages of its inference, for the virtual clock
    drafted: bool = False  # whether an audited draft gave these rows, and not its policy
    id: int | None = None  # its name in its policy, if the next chunk can continue this one

    @property
    def verdict(self) -> Literal["passed", "refused"] | None:
        """The result of this request's audit of a drafted chunk, or None if it had no audit."""
        if not (self.rounds and self.listed_work) or self.tokens:
            return None
        return "passed" if self.rounds[0].accepted else "refused"


@dataclass(frozen=True)
class ChunkRow:
    chunk_id: int
    row: int


class Policy(Protocol):
    """The interface of a policy. It may also have `stream`, which yields the chunk as it grows."""

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        """Return a chunk. `committed`, float32 [ticks, joints], is what the robot executes meanwhile."""
        ...

    def reset(self) -> None: ...


def camera_name(key: str) -> str:
    return key.removeprefix(IMAGE_PREFIX).removeprefix("observation.")


def decoding_label(decoding: str) -> str:
    """Return a decoding's name for display, marked if it is lossy."""
    return f"{decoding} (lossy)" if decoding in LOSSY_DECODINGS else decoding


def printable(text: str) -> str:
    """Replace control characters with spaces, since SVG forbids them and a terminal would obey them."""
    return "".join(character if character.isprintable() else " " for character in text)
