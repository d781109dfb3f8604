"""Named tensors, the modules that hold them, and a folder of config.json and model.safetensors."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn.functional import silu
from torch.overrides import TorchFunctionMode

from vlachunk.errors import CheckpointError
from vlachunk.files import Fields, atomic_folder, files_digest, write_json
from vlachunk.policies.folders import CONFIG_FILE, DRAFT_FOLDER, FORMAT_VERSION

if TYPE_CHECKING:
    from vlachunk.settings import Settings

type Weights = dict[str, Tensor]
_WEIGHTS = "model.safetensors"


def blank[Module: nn.Module](build: Callable[..., Module], *arguments: object) -> Module:
    """Build a module to load weights into, without drawing on the caller's random numbers."""
    with torch.random.fork_rng(devices=[]):
        return build(*arguments)


def build_unfilled[Module: nn.Module](build: Callable[..., Module], *arguments: object) -> Module:
    """Build a module whose weights take no memory, as they are never filled, to check a config's sizes by.

    The meta device would do that too, but its first use imports torch's compiler, which takes seconds.
    """
    try:
        with _Unfilled():
            return blank(build, *arguments)
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        raise CheckpointError(
            "The settings ask for more weights than this machine's memory can hold."
        ) from error


class _Unfilled(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), settings: Any = None) -> Any:
        if getattr(function, "__name__", "").endswith(("uniform_", "normal_", "zero_", "fill_")):
            return arguments[0] if arguments else settings["tensor"]
        return function(*arguments, **settings or {})


def shapes_of(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in module.state_dict().items()}


def digest(weights: Weights) -> str:
    """Hash the names and values, not the file, so that a change to safetensors' layout does not matter."""
    total = hashlib.sha256()
    for name in sorted(weights):
        total.update(name.encode())
        total.update(weights[name].cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return total.hexdigest()


def write_part(folder: Path, kind: str, config: "Settings", weights: Weights, extra: Fields) -> None:
    header = {"type": kind, "format_version": FORMAT_VERSION, "weights_sha256": digest(weights)}
    write_json(folder / CONFIG_FILE, header | extra | {"settings": config.model_dump()})
    (folder / _WEIGHTS).write_bytes(save({name: value.cpu().contiguous() for name, value in weights.items()}))


def read_weights(folder: Path, shapes: Mapping[str, tuple[int, ...]], sha256: str) -> Weights:
    path = folder / _WEIGHTS
    try:
        weights = load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} is missing, cut short or damaged: {error}") from error
    if missing := sorted(shapes.keys() - weights.keys()):
        raise CheckpointError(f"{path} lacks these tensors: {', '.join(missing)}.")
    if unexpected := sorted(weights.keys() - shapes.keys()):
        raise CheckpointError(
            f"{path} has tensors that {CONFIG_FILE} has no place for: {', '.join(unexpected)}."
        )
    for name, shape in shapes.items():
        if weights[name].shape != shape:
            raise CheckpointError(f"{path}: {name} has shape {tuple(weights[name].shape)}, not {shape}.")
        if not weights[name].isfinite().all():
            raise CheckpointError(f"{path}: {name} holds NaN or infinity.")
    if digest(weights) != sha256:
        raise CheckpointError(f"{path} is damaged: it does not match weights_sha256 in {CONFIG_FILE}.")
    return weights


def target_digest(folder: Path) -> str:
    """Return the digest of a LeRobot policy's weights, by which its draft recognises it."""
    paths = [*folder.glob("model*.safetensors"), *folder.glob("adapter_model.safetensors")]
    return files_digest(sorted(paths))


@contextmanager
def copy_without_draft(folder: Path, out: Path) -> Iterator[Path]:
    """Yield a copy of a policy's folder with no draft. It appears at `out` when the block ends."""
    with atomic_folder(out) as staging:
        unwanted = shutil.ignore_patterns(DRAFT_FOLDER, ".*")
        shutil.copytree(folder, staging, ignore=unwanted, copy_function=shutil.copyfile)
        yield staging


class Residual(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(size)
        self.inner = nn.Linear(size, size)
        self.outer = nn.Linear(size, size)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.outer(silu(self.inner(self.norm(x))))
