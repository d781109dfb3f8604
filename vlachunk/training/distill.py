"""The settings of `vlachunk distill`."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from vlachunk.errors import InputError
from vlachunk.files import Json
from vlachunk.policies.engine import Model
from vlachunk.policies.loading import FAMILIES, LoadedPolicy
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
    env_options: Json | None = None

    @property
    def folder(self) -> Path:
        return self.target.folder

    def load_target(self, device: torch.device) -> Model:
        with stage("Loading the policy"):
            return self.target.family.load(self.folder, replace(self.target.options, device=str(device)))

    def require_out_elsewhere(self) -> None:
        if self.out.resolve().is_relative_to(self.folder):
            raise InputError(f"--out must lie outside the policy's own folder, {self.folder}.")


def distill(job: DistillJob) -> None:
    from vlachunk.training.distill_flow import distill_flow
    from vlachunk.training.distill_tokens import distill_lerobot_tokens, distill_native

    ways = {
        "native": distill_native,
        "tokens": distill_lerobot_tokens,
        "flow": distill_flow,
        "audited": distill_flow,
    }
    if job.target.family.name not in ways:
        drafted = ", ".join(kind for kind, family in FAMILIES.items() if family.name in ways)
        raise InputError(f"A LeRobot {job.target.kind} policy cannot verify a draft. These can: {drafted}.")
    ways[job.target.family.name](job)
