"""The errors that a user can cause."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any


class VlachunkError(Exception):
    """Base of every error that a user can cause. The command line prints it and exits 2."""


class InputError(VlachunkError, ValueError):
    """An argument, observation, action or recipe is not valid."""


class CheckpointError(VlachunkError):
    """A checkpoint is incomplete, damaged, or made for something else."""


class PolicyError(VlachunkError):
    """A policy failed while the executor was running it."""


class ChunkError(VlachunkError):
    """A policy's tokens do not decode to actions. The executor counts it, holds, and asks again."""

    spent: Any = None  # a chunk of no actions, whose passes the virtual clock still charges for


class RobotError(VlachunkError):
    """A robot or one of its cameras failed, or stopped answering."""


class WriteError(VlachunkError, OSError):
    """A file could not be written, as on a full disk."""


def describe_unknown(kind: str, value: object, choices: Collection[str]) -> str:
    nearest = get_close_matches(str(value), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"Unknown {kind} {value!r}.{hint} Valid choices: {', '.join(choices)}."


def require_choice(kind: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(describe_unknown(kind, value, choices))
