"""The settings of `vlachunk distill`."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from vlachunk.errors import InputError
from vlachunk.files import Fields
from vlachunk.policies.engine import Model
from vlachunk.policies.loading import LoadedPolicy
from vlachunk.progress import stage
from vlachunk.training.dataset import DatasetSource
from vlachunk.training.recipe import Recipe

MAX_FRAMES = 20_000  # by default, for one of LeRobot's policies


@dataclass(frozen=True)
class DistillJob:
    target: LoadedPolicy
    recipe: Recipe
    out: Path
    device: torch.device
    source: DatasetSource | None = None
    frames: int | None = None  # the most for the target to answer
    names_scenes: bool = False  # whether the recipe's scenes were given as --env
    env_options: Fields | None = None

    @property
    def folder(self) -> Path:
        return self.target.folder

    def load_target(self, device: torch.device) -> Model:
        with stage("Loading the policy"):
            return self.target.family.load(self.folder, replace(self.target.options, device=str(device)))

    def require_out_elsewhere(self) -> None:
        if self.out.resolve().is_relative_to(self.folder):
            raise InputError(f"--out must lie outside the policy's own folder, {self.folder}.")
