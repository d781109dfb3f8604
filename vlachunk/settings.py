"""Strict settings, and the YAML files in which people write them."""

from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from vlachunk.errors import InputError, describe_unknown
from vlachunk.files import bundled

_MAX_YAML_BYTES = 100_000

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
    path = Path(source) if Path(source).is_file() else names.get(str(source))
    if path is None:
        raise InputError(f"No {kind} {str(source)!r}. Give a YAML file, or one of: {', '.join(names)}.")
    if path.stat().st_size > _MAX_YAML_BYTES:
        raise InputError(f"{path} is too large for a {kind}; the limit is {_MAX_YAML_BYTES} bytes.")
    try:
        with path.open("rb") as file:
            values = yaml.load(file, _TextLoader) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Cannot read the {kind} {path}: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"The {kind} {path} is not valid. Its top level must be keys and their values.")
    return path, values


class _TextLoader(yaml.BaseLoader):
    """YAML's own guesses at types misread 1e-3 and 010."""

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
