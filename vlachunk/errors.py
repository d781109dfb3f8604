"""The errors that a user can cause, the checks that raise them, and the project's loggers."""

import logging
import math
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec
from numbers import Real
from types import UnionType
from typing import TYPE_CHECKING, Self, TypeGuard

if TYPE_CHECKING:
    from vlachunk.types import Chunk
logger = logging.getLogger("vlachunk")
policy_logger = logger.getChild("policy")  # for warnings that would reveal the policy in a blind comparison


class VlachunkError(Exception):
    """The base of every error that a user can cause. The command line prints it and exits with 2."""


class InputError(VlachunkError, ValueError):
    """An argument, observation, action or recipe is not valid."""


class CheckpointError(VlachunkError):
    """A checkpoint is incomplete, damaged, or made for something else."""


class PolicyError(VlachunkError):
    """A policy failed while the executor was running it."""


class ChunkError(VlachunkError):
    """A policy's tokens do not decode to actions. The executor counts it, holds, and asks again."""

    spent: "Chunk | None" = None  # a chunk of no actions, whose passes the virtual clock still charges for


class RobotError(VlachunkError):
    """A robot or one of its cameras failed, or stopped answering."""


class WriteError(VlachunkError, OSError):
    """A file could not be written, as on a full disk."""


class InstallError(VlachunkError, ModuleNotFoundError):
    """What was asked for needs a package that the robot's light install leaves out."""

    @classmethod
    def of(cls, module: str | None) -> Self:
        remedy = "Install the whole of vlachunk, with `pip install .` in a clone."
        return cls(f"This needs {str(module).partition('.')[0]}, which is not installed. {remedy}")


def require_installed(package: str) -> None:
    if package not in sys.modules and not find_spec(package):
        raise InstallError.of(package)


def describe_unknown(kind: str, value: object, choices: Collection[str]) -> str:
    nearest = get_close_matches(str(value), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"Unknown {kind} {value!r}.{hint} Valid choices: {', '.join(choices)}."


def require_choice(kind: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(describe_unknown(kind, value, choices))


def require_type(name: str, value: object, kind: type | UnionType, description: str) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name} must be {description}, not {value!r}.")


def is_number(value: object) -> TypeGuard[float]:
    # `float` comes first, as it is the quickest check.
    return isinstance(value, float | Real) and not isinstance(value, bool)


def require_positive(name: str, value: object, finite: bool = True) -> None:
    if not is_number(value) or not value > 0 or (finite and value == math.inf):
        raise InputError(
            f"{name} must be a {'finite number' if finite else 'number'} above 0, not {value!r}."
        )


@contextmanager
def muted(log: logging.Logger) -> Iterator[None]:
    was_disabled = log.disabled
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = was_disabled
