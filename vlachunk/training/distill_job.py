"""What `vlachunk distill` was asked for, as each family's function takes it."""

from dataclasses import dataclass
from pathlib import Path

import torch

from vlachunk.errors import InputError
from vlachunk.training.dataset_source import DatasetSource
from vlachunk.training.recipe import Recipe

MOST_FRAMES = 20_000  # by default, for one of LeRobot's policies


@dataclass(frozen=True)
class DistillJob:
    folder: Path  # the target's
    recipe: Recipe
    out: Path
    device: torch.device
    source: DatasetSource | None = None
    trusted: bool = False  # whether the checkpoint's own Python may run
    frames: int | None = None  # the most for the target to answer
    names_scenes: bool = False  # whether the recipe's scenes were given as --env

    def require_out_elsewhere(self) -> None:
        if self.out.resolve().is_relative_to(self.folder):
            raise InputError(f"--out must lie outside the policy's own folder, {self.folder}.")
