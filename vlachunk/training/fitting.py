"""One optimisation loop for every stage, which a kill can interrupt at any moment."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm import tqdm

from vlachunk.errors import CheckpointError, InputError, VlachunkError
from vlachunk.files import atomic_file, make_folder, require_vacant
from vlachunk.policy.checkpoint import Weights, prefixed
from vlachunk.training.muon import Muon
from vlachunk.training.recipe import Schedule

SAVE_EVERY_S = 30.0
_FORMAT_VERSION = "1"
_WARM_UP_SHARE = 0.02
_DECAY_SHARE = 0.7
_WEIGHT_DECAY = 0.02


@contextmanager
def progress_folder(out: Path) -> Iterator[Path]:
    """The folder beside `out` that holds a run's unfinished work, and goes when the run succeeds."""
    require_vacant(out)
    folder = make_folder(out.resolve().with_name(f"{out.resolve().name}.progress"))
    try:
        with FileLock(folder / "lock", timeout=0):
            yield folder
    except Timeout as error:
        raise InputError(f"Another run is writing {out}. Wait for it, or choose another --out.") from error
    except BaseException:
        if all(path.name == "lock" for path in folder.iterdir()):
            shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)


def save_progress(path: Path, tensors: Weights, run_key: str) -> None:
    with atomic_file(path) as staging:
        stored = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
        save_file(stored, staging, {"format_version": _FORMAT_VERSION, "run": run_key})


def load_progress(path: Path, run_key: str) -> Weights | None:
    """What `save_progress` stored, if anything. `run_key` describes everything that it depends on."""
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            if file.metadata() != {"format_version": _FORMAT_VERSION, "run": run_key}:
                raise InputError(
                    f"{path.parent} holds an unfinished run with other settings or data. "
                    "Repeat that run's command to resume it, delete the folder, or choose another --out."
                )
            return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise CheckpointError(f"{path} is damaged ({error}). Delete it to redo that stage.") from error


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def fit(
    module: nn.Module, loss: Callable[[int], Tensor], schedule: Schedule, seed: int, path: Path, run_key: str
) -> None:
    """Minimise `loss(batch_size)`, saving to `path` as it goes and resuming from there.

    Each step seeds torch afresh, so a resumed run draws the batches that an unbroken one would.
    """
    run_key += schedule.model_dump_json()
    optimizers = _optimizers(module, schedule.learning_rate)
    saved = load_progress(path, run_key)
    start = _restore(saved, module, optimizers) if saved else 0
    saved_at = time.monotonic()
    mean_loss = None
    with tqdm(total=schedule.steps, initial=start, desc=path.stem, unit="step", mininterval=1) as bar:
        for step in range(start, schedule.steps):
            torch.manual_seed(seed * 1_000_003 + step)
            value = loss(schedule.batch_size)
            if not value.isfinite():
                raise VlachunkError(
                    f"The {path.stem}'s loss is not finite at step {step}. Lower learning_rate."
                )
            module.zero_grad()
            value.backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            done = (step + 0.5) / schedule.steps
            rate = schedule.learning_rate * min(1.0, done / _WARM_UP_SHARE, (1 - done) / _DECAY_SHARE)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = rate
                optimizer.step()
            mean_loss = value.item() if mean_loss is None else 0.98 * mean_loss + 0.02 * value.item()
            bar.set_postfix(loss=f"{mean_loss:.4f}", refresh=False)
            bar.update()
            if time.monotonic() - saved_at >= SAVE_EVERY_S or step + 1 == schedule.steps:
                save_progress(path, _snapshot(module, optimizers, step + 1), run_key)
                saved_at = time.monotonic()
    module.eval()


def _optimizers(module: nn.Module, learning_rate: float) -> list[torch.optim.Optimizer]:
    """Muon for the hidden matrices, where it needs far fewer steps than Adam; AdamW for the rest."""
    hidden = ("inner.weight", "outer.weight", "_proj.weight")
    matrices = [value for name, value in module.named_parameters() if name.endswith(hidden)]
    others = [value for name, value in module.named_parameters() if not name.endswith(hidden)]
    return [
        Muon(matrices, learning_rate, _WEIGHT_DECAY),
        torch.optim.AdamW(others, learning_rate, (0.9, 0.98), weight_decay=_WEIGHT_DECAY, fused=True),
    ]


def _snapshot(module: nn.Module, optimizers: list[torch.optim.Optimizer], step: int) -> Weights:
    tensors = prefixed("module", module.state_dict()) | {"step": torch.tensor(step)}
    for index, optimizer in enumerate(optimizers):
        for parameter, state in optimizer.state_dict()["state"].items():
            tensors |= prefixed(f"optimizer.{index}.{parameter}", state)
    return tensors


def _restore(tensors: Weights, module: nn.Module, optimizers: list[torch.optim.Optimizer]) -> int:
    module.load_state_dict({name: tensors[f"module.{name}"] for name in module.state_dict()})
    states = [optimizer.state_dict() for optimizer in optimizers]
    for key, value in tensors.items():
        if key.startswith("optimizer."):
            _, index, parameter, name = key.split(".")
            states[int(index)]["state"].setdefault(int(parameter), {})[name] = value
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(state)
    return int(tensors["step"])
