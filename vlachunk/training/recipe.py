"""Recipes: the YAML files that `collect`, `train` and `distill` read."""

from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, ValidationError

from vlachunk.errors import InputError
from vlachunk.files import bundled
from vlachunk.policy.config import Architecture, Count, Settings, describe_invalid

_MAX_RECIPE_BYTES = 100_000
Seed = Annotated[int, Field(ge=0, lt=2**31)]


class Schedule(Settings):
    steps: Count
    batch_size: Count
    learning_rate: float = Field(gt=0)


class CollectRecipe(Settings):
    episodes: Count
    seed: Seed = 0
    disturbed_share: float = Field(0.8, ge=0, le=1)


class TrainRecipe(Settings):
    encoder: Schedule
    decoder: Schedule
    seed: Seed = 0
    token_noise_bins: float = Field(12, ge=0)
    label_smoothing_bins: float = Field(2, gt=0)


class DistillRecipe(Settings):
    episodes: Count
    hidden_size: Count
    draft: Schedule
    seed: Seed = 0


class Recipe(Settings):
    collect: CollectRecipe
    policy: Architecture
    train: TrainRecipe
    distill: DistillRecipe


def load_recipe(source: str) -> Recipe:
    """Read a recipe from a YAML file, or by the name of a bundled one."""
    names = {path.stem: path for path in sorted(bundled("configs").glob("*.yaml"))}
    path = Path(source) if Path(source).is_file() else names.get(source)
    if path is None:
        raise InputError(f"No recipe {source!r}. Give a YAML file, or one of: {', '.join(names)}.")
    if path.stat().st_size > _MAX_RECIPE_BYTES:
        raise InputError(f"{path} is too large for a recipe; the limit is {_MAX_RECIPE_BYTES} bytes.")
    try:
        with path.open("rb") as file:
            return Recipe.model_validate(yaml.load(file, _TextLoader) or {})
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the recipe {path}: {error}") from error
    except ValidationError as error:
        raise InputError(f"The recipe {path} is not valid. {describe_invalid(error)}") from error


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text for the schema to convert, since YAML's own guesses misread 1e-3 and 010."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(f"the key {key.value!r} is repeated on line {key.start_mark.line + 1}.")
            seen.add(key.value)
        return mapping
