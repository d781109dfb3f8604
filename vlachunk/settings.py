"""Strict settings, and the YAML files in which people write them."""

import re
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from vlachunk.errors import InputError, describe_unknown
from vlachunk.files import bundled

_MAX_YAML_BYTES, _MAX_VALUES, _MAX_NESTING = 100_000, 10_000, 32
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.?inf", re.ASCII)
_TRUTHS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)

Count = Annotated[int, Field(gt=0)]
type Many[Item] = Annotated[
    tuple[Item, ...],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
    Field(min_length=1),
]
"""A list, or one value alone."""


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(describe_unknown("key", key, list(cls.model_fields)))
        return values


def describe_invalid(error: ValidationError) -> str:
    problems, found = [], error.errors()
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


def read_yaml(source: str | Path, kind: str, *bundled_folder: str) -> tuple[Path, dict[str, Any]]:
    """A file, or a bundled one by name, and its keys. Values are left as text, for a schema to convert."""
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
    """The one reader of flags and files. Values are left as text, as YAML's guesses misread 1e-3 and 010."""
    try:
        parsed = yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{error.problem}{line}.") from error
    except yaml.YAMLError as error:
        raise InputError(str(error)) from error
    waiting, count = [parsed], 0
    while waiting:  # an alias repeats a value at no cost to the text
        if (count := count + 1) > _MAX_VALUES:
            raise InputError(f"it has too many values; the limit is {_MAX_VALUES}.")
        if isinstance(value := waiting.pop(), dict | list):
            waiting += value.values() if isinstance(value, dict) else value
    return parsed


def typed(value: Any) -> Any:
    """For what `parse_yaml` gave and no schema converts: unquoted numbers and truth values become those."""
    if isinstance(value, dict):
        return {str(key): typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    if not isinstance(value, _Unquoted):
        return value
    if _NUMBER.fullmatch(text := value.lower()):
        return (
            int(text)
            if text.lstrip("+-").isdecimal() and len(text) < 100
            else float(text.replace(".inf", "inf"))
        )
    return _TRUTHS.get(text, str(value))


class _Unquoted(str):
    __slots__ = ()


class _TextLoader(yaml.BaseLoader):
    _nesting = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nesting += 1
        if self._nesting > _MAX_NESTING:
            raise yaml.YAMLError(f"it is nested too deeply; the limit is {_MAX_NESTING} levels.")
        node = super().compose_node(parent, index)
        self._nesting -= 1
        return node

    def construct_scalar(self, node: Any) -> Any:
        return node.value if node.style else _Unquoted(node.value)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, value in node.value:
            if key.value in seen:
                raise yaml.YAMLError(f"the key {key.value!r} is repeated on line {key.start_mark.line + 1}.")
            seen.add(key.value)
            if value.value in ("", "~", "null") and not value.style:
                mapping[key.value] = None
        return mapping
