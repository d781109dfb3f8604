"""Recipes: the YAML files that `collect`, `train` and `distill` read."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from vlachunk.errors import require_installed
from vlachunk.files import Fields
from vlachunk.policies.native.config import Architecture
from vlachunk.settings import Count, Many, Settings, Width, read_yaml, validated
from vlachunk.sim import DEFAULT_SCENE
from vlachunk.sim.scenes import expand_for_one_robot

Seed = Annotated[int, Field(ge=0, lt=2**31)]
Episodes = Annotated[int, Field(gt=0, le=1_000_000)]


class Schedule(Settings):
    steps: int = Field(gt=0, le=10**9)
    batch_size: int = Field(gt=0, le=65_536)
    learning_rate: float = Field(gt=0)


class CollectRecipe(Settings):
    episodes: Episodes
    seed: Seed = 0
    disturbed_share: float = Field(0.8, ge=0, le=1)
    env: Many[str] = (DEFAULT_SCENE,)
    frame_every: Count = 1

    def scenes(self, episodes: int, env_options: Fields | None = None) -> list[str]:
        """Return each episode's scene. Every entry of `env` gets an equal, unbroken run of episodes."""
        names = expand_for_one_robot(self.env, env_options)
        return [names[episode * len(names) // episodes] for episode in range(episodes)]


class TrainRecipe(Settings):
    encoder: Schedule
    decoder: Schedule
    seed: Seed = 0
    token_noise_bins: float = Field(12, ge=0)
    label_smoothing_bins: float = Field(2, gt=0)
    # For a backbone's text tower.
    fine_tuning: Literal["lora", "full"] = "lora"
    lora_rank: int = Field(16, gt=0, le=1024)
    backbone_learning_rate: float | None = Field(None, gt=0)

    @property
    def backbone_rate(self) -> float:
        return self.backbone_learning_rate or {"lora": 5e-4, "full": 5e-5}[self.fine_tuning]


class DistillRecipe(Settings):
    episodes: Episodes
    hidden_size: Width
    draft: Schedule
    seed: Seed = 0


class Tower(Settings):
    layers: int = Field(gt=0, le=128)
    hidden_size: Width
    intermediate_size: Width
    heads: Width

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.hidden_size % (2 * self.heads):
            raise ValueError("hidden_size must be a multiple of twice the number of heads")
        return self


class SmolVlaSize(Settings):
    """A SmolVLA that starts from random weights, and reads one fixed, square camera."""

    type: Literal["smolvla"]
    chunk_steps: int = Field(gt=0, le=256)
    camera: str
    patch_size: Width
    scale_factor: Count  # the connector joins this many patches, each way, into a token
    vision: Tower
    text: Tower


class Recipe(Settings):
    collect: CollectRecipe
    policy: Architecture | SmolVlaSize
    train: TrainRecipe
    distill: DistillRecipe

    def with_collection(self, **changes: object) -> Self:
        """Return the recipe with these settings of `collect` changed. A value of None changes nothing."""
        given = {key: value for key, value in changes.items() if value is not None}
        return self.model_copy(update={"collect": self.collect.model_copy(update=given)})

    def with_steps(self, steps: int | None) -> Self:
        """Return the recipe with this many steps in every stage."""
        values = self.model_dump()
        for schedule in (values["train"]["encoder"], values["train"]["decoder"], values["distill"]["draft"]):
            schedule["steps"] = steps or schedule["steps"]
        return self.model_validate(values)


class TokenRecipe(Recipe):
    policy: Architecture


class SmolVlaRecipe(Recipe):
    policy: SmolVlaSize


def load_recipe(source: str) -> Recipe:
    """Read a recipe from a YAML file, or by the name of a bundled one."""
    require_installed("torch")  # or the light install would seem only to lack the recipe
    path, values = read_yaml(source, "recipe", "configs")
    policy = values.get("policy") if isinstance(values, dict) else None
    is_smolvla = isinstance(policy, dict) and "type" in policy
    return validated(SmolVlaRecipe if is_smolvla else TokenRecipe, values, f"The recipe {path}")
