"""What follows from a policy's settings. It stands apart from their checks, which need pydantic."""

from typing import TYPE_CHECKING, Any

import numpy as np


def stand_in_names(count: int) -> tuple[str, ...]:
    """For a dataset that does not name its joints."""
    return tuple(f"joint_{index}" for index in range(count))


class Layout:
    if TYPE_CHECKING:
        architecture: Any
        joints: tuple[str, ...]
        state_names: tuple[str, ...] | None

    @property
    def state(self) -> tuple[str, ...]:
        return self.state_names or self.joints

    @property
    def chunk_tokens(self) -> int:
        return self.architecture.chunk_steps * len(self.joints)

    @property
    def names_its_joints(self) -> bool:
        return self.joints != stand_in_names(len(self.joints))

    @property
    def is_absolute(self) -> list[bool]:
        return [joint in (self.architecture.absolute_joints or ()) for joint in self.joints]

    @property
    def is_difference(self) -> list[bool]:
        return [joint in self.architecture.difference_joints for joint in self.joints]

    @property
    def is_offset(self) -> list[bool]:
        """Whether a joint's tokens count from its measured position."""
        return [not any(kinds) for kinds in zip(self.is_absolute, self.is_difference, strict=True)]

    @property
    def is_measured(self) -> list[bool]:
        return [joint in self.state for joint in self.joints]

    @property
    def state_columns(self) -> list[int]:
        """Where the state holds each joint; 0 for one that it does not measure."""
        return [self.state.index(joint) if joint in self.state else 0 for joint in self.joints]

    def resting_pose(self, state: np.ndarray) -> np.ndarray:
        """The action [joints] that stands still: a joint's measured position, or else zero."""
        return state[self.state_columns] * (np.array(self.is_measured) & ~np.array(self.is_difference))
