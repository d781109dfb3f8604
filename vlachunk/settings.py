"""Strict settings, and the YAML files in which people write them."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from ruamel.yaml import YAML, BaseConstructor, ScalarNode, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError

from vlachunk.errors import InputError, describe_unknown
from vlachunk.files import Json, bundled

_MAX_YAML_BYTES = 100_000
_MAX_VALUES = 10_000
_MAX_NESTING = 32
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.?inf", re.ASCII)
_TRUTHS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)

Count = Annotated[int, Field(gt=0)]
type Many[Item] = Annotated[
    tuple[Item, ...],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
    Field(min_length=1),
]
"""A list, or one value alone."""
Width = Annotated[int, Field(gt=0, le=16384)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: object) -> object:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(describe_unknown("key", key, list(cls.model_fields)))
        return values


def describe_invalid(error: ValidationError) -> str:
    problems = []
    found = error.errors()
    for problem in found:
        if problem["type"] == "too_short" and problem["input"]:
            continue  # a list whose items are all wrong is not empty as well
        place = ".".join(map(str, problem["loc"])) or "top level"
        given = f", not {problem['input']!r}" if isinstance(problem["input"], str | int | float) else ""
        problems.append(f"{place}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}{given}.")
    return " ".join(problems)


def validated[Schema: Settings](schema: type[Schema], values: object, what: str) -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{what} is not valid. {describe_invalid(error)}") from error


def read_yaml(source: str | Path, kind: str, *bundled_folder: str) -> tuple[Path, Json]:
    """Read a YAML file, or a bundled one by name. Return its path, and its values as text."""
    names = {path.stem: path for path in sorted(bundled(*bundled_folder).glob("*.yaml"))}
    given = Path(source).expanduser()
    path = given if given.is_file() else names.get(str(source))
    if path is None:
        raise InputError(f"No {kind} {str(source)!r}. Give a YAML file, or one of: {', '.join(names)}.")
    if path.stat().st_size > _MAX_YAML_BYTES:
        raise InputError(f"{path} is too large for a {kind}; the limit is {_MAX_YAML_BYTES} bytes.")
    try:
        values = parse_yaml(path.read_bytes()) or {}
    except (OSError, InputError) as error:
        raise InputError(f"Cannot read the {kind} {path}: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"The {kind} {path} is not valid. Its top level must be keys and their values.")
    return path, values


def parse_yaml(text: str | bytes) -> Any:
    """Parse a flag or a file. Values stay text, because only a schema knows that 007 is a name."""
    reader = YAML(typ="base", pure=True)
    reader.Constructor = _TextConstructor
    reader.max_depth = _MAX_NESTING
    try:
        parsed = reader.load(text)
    except MaxDepthExceededError as error:
        raise InputError(f"it is nested too deeply; the limit is {_MAX_NESTING} levels.") from error
    except MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{error.problem}{line}.") from error
    except (YAMLError, TypeError) as error:  # the second is for a key that is a list
        raise InputError(str(error)) from error
    waiting = [parsed]
    count = 0
    while waiting:  # an alias repeats a value at no cost to the text
        if (count := count + 1) > _MAX_VALUES:
            raise InputError(f"it has too many values; the limit is {_MAX_VALUES}.")
        if isinstance(value := waiting.pop(), dict | list):
            waiting += value.values() if isinstance(value, dict) else value
    return parsed


def typed(value: object) -> object:
    """Convert the unquoted numbers and booleans in a result of `parse_yaml` that has no schema."""
    if isinstance(value, dict):
        return {str(key): typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    if not isinstance(value, _Unquoted):
        return value
    if _NUMBER.fullmatch(text := value.lower()):
        is_whole = text.lstrip("+-").isdecimal() and len(text) < 100
        return int(text) if is_whole else float(text.replace(".inf", "inf"))
    return _TRUTHS.get(text, str(value))


class _Unquoted(str):
    __slots__ = ()


class _TextConstructor(BaseConstructor):
    def construct_scalar(self, node: ScalarNode) -> str | None:
        if node.style:
            return node.value
        return None if node.value in ("", "~", "null") else _Unquoted(node.value)
