"""The processes of one run: a single one, or those that `accelerate launch` started."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import nn

from vlachunk.errors import InputError
from vlachunk.files import LEFTOVER, make_folder, remove_own, require_vacant

_LONGEST_WAIT = timedelta(hours=12)  # for the others' share of a dataset
_OWN_NAMES = "|".join(
    (
        "lock",
        r"(encoder|decoder|draft(-\d)?)\.safetensors",  # each stage's progress
        "(frames|features|answers|checks|audits)-[0-9a-f]{12}",  # stores
        r"\d+-[\d.e-]+(-\d+){3}(-\d+-[0-9a-f]{12})?",  # the shards of `collect`
        LEFTOVER,
    )
)


@dataclass(frozen=True)
class Team:
    folder: Path  # of unfinished work, which all of them can reach
    device: torch.device
    accelerator: Any = None

    @property
    def rank(self) -> int:
        return self.accelerator.process_index if self.accelerator else 0

    @property
    def size(self) -> int:
        return self.accelerator.num_processes if self.accelerator else 1

    @property
    def leads(self) -> bool:
        """Only one process writes and reports."""
        return self.rank == 0

    def wait(self) -> None:
        if self.accelerator:
            self.accelerator.wait_for_everyone()

    def averaging(self, module: nn.Module) -> nn.Module:
        """The module, with its gradients averaged over the team."""
        return self.accelerator.prepare(module) if self.accelerator else module


@contextmanager
def teamwork(out: Path, device: torch.device) -> Iterator[Team]:
    accelerator = None
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        from accelerate import Accelerator, InitProcessGroupKwargs

        is_cpu = device.type == "cpu"
        patience = InitProcessGroupKwargs("gloo" if is_cpu else "nccl", timeout=_LONGEST_WAIT)
        # Each stage chooses which of its layers run in bfloat16.
        accelerator = Accelerator(cpu=is_cpu, mixed_precision="no", kwargs_handlers=[patience])
        device = device if is_cpu else accelerator.device
    team = Team(_beside(out), device, accelerator)
    with ExitStack() as stack:
        if team.leads:
            stack.enter_context(progress_folder(out))
        team.wait()
        yield team
        team.wait()
    if accelerator:
        accelerator.end_training()


@contextmanager
def progress_folder(out: Path) -> Iterator[Path]:
    """The folder beside `out` that holds a run's unfinished work, and goes when the run succeeds."""
    require_vacant(out)
    was_begun = _beside(out).exists()
    folder = make_folder(_beside(out))
    try:
        with FileLock(folder / "lock", timeout=0):
            if was_begun:  # a kill may have left the result half written
                for leftover in folder.parent.glob(
                    f".partial-{'[0-9a-f]' * 8}-{glob.escape(out.resolve().name)}"
                ):
                    shutil.rmtree(leftover, ignore_errors=True)
            yield folder
    except Timeout as error:
        raise InputError(f"Another run is writing {out}. Wait for it, or choose another --out.") from error
    except BaseException:
        if not any(path.is_file() and path.name != "lock" for path in folder.rglob("*")):
            remove_own(folder, _OWN_NAMES)
        raise
    remove_own(folder, _OWN_NAMES)


def _beside(out: Path) -> Path:
    return out.resolve().with_name(f"{out.resolve().name}.progress")
