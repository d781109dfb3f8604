"""One optimisation loop for every stage, which a kill can interrupt at any moment."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from operator import methodcaller
from pathlib import Path

import psutil
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from vlachunk.errors import CheckpointError, InputError, VlachunkError
from vlachunk.files import atomic_file
from vlachunk.policies.native.model import prefixed
from vlachunk.policies.weights import Weights
from vlachunk.training.recipe import Schedule
from vlachunk.training.store import ProcessGroup

SAVE_EVERY_S = 30.0
_FORMAT_VERSION = "1"
_SAVING_SHARE = 0.05  # of the time at most, which spaces out the saves of a large model
_WARM_UP_SHARE = 0.02
_DECAY_SHARE = 0.7
_WEIGHT_DECAY = 0.02
_HIDDEN_MATRICES = tuple(f"{name}.weight" for name in ("inner", "outer", "_proj", ".proj", "fc1", "fc2"))
_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)  # Keller Jordan's Newton-Schulz coefficients
_ITERATIONS = 3
_ADAMW_RMS = 0.2


def require_room(shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse a recipe whose weights alone would not fit in this machine's memory."""
    needed = 4 * sum(map(math.prod, shapes.values()))
    memory = psutil.virtual_memory().total
    if needed > memory:
        raise InputError(
            f"The recipe's weights take {needed >> 30} GB; the limit is this machine's {memory >> 30} GB."
        )


def save_progress(path: Path, tensors: Weights, run_key: str) -> None:
    with atomic_file(path) as staging:
        stored = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
        save_file(stored, staging, {"format_version": _FORMAT_VERSION, "run": run_key})


def load_progress(path: Path, run_key: str) -> Weights | None:
    """Return what `save_progress` stored, or None. `run_key` describes everything that it depends on."""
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


def fit(
    group: ProcessGroup,
    name: str,
    module: nn.Module,
    loss: Callable[[int], Tensor],
    schedule: Schedule,
    seed: int,
    run_key: str,
    pretrained_rates: Mapping[str, float] | None = None,
) -> None:
    """Minimise `loss(batch_size)`, saving as it goes and resuming from there. The group shares each batch.

    Each step seeds torch afresh, so a resumed run draws the batches that an unbroken one would.
    `pretrained_rates` are peak learning rates for the pretrained weights whose names start so.
    """
    path = group.folder / f"{name}.safetensors"
    run_key += schedule.model_dump_json()
    optimizers = _optimizers(module, schedule.learning_rate, pretrained_rates or {})
    peaks = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]
    saved = load_progress(path, run_key)
    start = _restore(saved, module, optimizers) if saved else 0
    del saved
    group.wait()
    objective = group.averaging(_Objective(module, loss))
    saved_at = time.monotonic()
    saving_s = 0.0
    mean_loss = None
    with group.progress(name, schedule.steps, "step", start) as bar:
        for step in range(start, schedule.steps):
            torch.manual_seed((seed * 1_000_003 + step) * group.size + group.rank)
            value = objective(-(-schedule.batch_size // group.size))
            module.zero_grad()
            value.backward()
            # The gradient is the whole group's, so all of them stop together.
            if not nn.utils.clip_grad_norm_(module.parameters(), 1.0).isfinite():
                raise VlachunkError(f"The {name}'s loss is not finite at step {step}. Lower learning_rate.")
            done = (step + 0.5) / schedule.steps
            share = min(1.0, done / _WARM_UP_SHARE, (1 - done) / _DECAY_SHARE)
            for optimizer, peak in zip(optimizers, peaks, strict=True):
                optimizer.param_groups[0]["lr"] = peak * share
                optimizer.step()
            mean_loss = value.item() if mean_loss is None else 0.98 * mean_loss + 0.02 * value.item()
            bar.set_postfix(loss=f"{mean_loss:.4f}", refresh=False)
            bar.update()
            waited_s = time.monotonic() - saved_at
            is_due = waited_s >= SAVE_EVERY_S and (saving_s < 1 or waited_s * _SAVING_SHARE >= saving_s)
            if group.is_main_process and (is_due or step + 1 == schedule.steps):
                started_at = time.monotonic()
                save_progress(path, _snapshot(module, optimizers, step + 1), run_key)
                saved_at = time.monotonic()
                saving_s = saved_at - started_at
    module.eval()


class _Objective(nn.Module):
    """The loss as a module, since gradients are averaged over processes only for a module's `forward`."""

    def __init__(self, module: nn.Module, loss: Callable[[int], Tensor]) -> None:
        super().__init__()
        self.module = module
        self._loss = loss

    def forward(self, batch_size: int) -> Tensor:
        return self._loss(batch_size)


def _optimizers(
    module: nn.Module, learning_rate: float, pretrained_rates: Mapping[str, float]
) -> list[torch.optim.Optimizer]:
    """Return Muon for new hidden matrices, where it needs fewer steps than Adam, and AdamW for the rest."""
    left = _trained(module)

    def take(wanted: Callable[[str], bool]) -> list[Tensor]:
        return [left.pop(name) for name in list(left) if wanted(name)]

    tuned = [(take(methodcaller("startswith", start)), rate) for start, rate in pretrained_rates.items()]
    matrices = take(methodcaller("endswith", _HIDDEN_MATRICES))
    adams = [
        torch.optim.AdamW(weights, rate, (0.9, 0.98), weight_decay=_WEIGHT_DECAY, fused=True)
        for weights, rate in [(list(left.values()), learning_rate), *tuned]
    ]
    return [Muon(matrices, learning_rate, _WEIGHT_DECAY), *adams] if matrices else [*adams]


def _trained(module: nn.Module) -> Weights:
    return {name: value for name, value in module.named_parameters() if value.requires_grad}


def _snapshot(module: nn.Module, optimizers: list[torch.optim.Optimizer], step: int) -> Weights:
    tensors = prefixed("module", _trained(module)) | {"step": torch.tensor(step)}
    for index, optimizer in enumerate(optimizers):
        for parameter, state in optimizer.state_dict()["state"].items():
            tensors |= prefixed(f"optimizer.{index}.{parameter}", state)
    return tensors


def _restore(tensors: Weights, module: nn.Module, optimizers: list[torch.optim.Optimizer]) -> int:
    module.load_state_dict({name: tensors[f"module.{name}"] for name in _trained(module)}, strict=False)
    states = [optimizer.state_dict() for optimizer in optimizers]
    for key, value in tensors.items():
        if key.startswith("optimizer."):
            _, index, parameter, name = key.split(".")
            states[int(index)]["state"].setdefault(int(parameter), {})[name] = value
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(state)
    return int(tensors["step"])


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with each matrix's step orthogonalised, and scaled to the size of AdamW's."""

    def __init__(self, matrices: Iterable[Tensor], learning_rate: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                state = self.state[matrix]
                if not state:
                    state["momentum"] = torch.zeros_like(matrix)
                momentum = state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
                direction = _orthogonalize(matrix.grad.lerp(momentum, _MOMENTUM))
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(direction, alpha=group["lr"] * _ADAMW_RMS * max(matrix.shape) ** 0.5)


def _orthogonalize(x: Tensor) -> Tensor:
    """Push a matrix's singular values towards 1."""
    if len(x) > x.shape[1]:
        return _orthogonalize(x.T).T
    a, b, c = _QUINTIC
    for iteration in range(_ITERATIONS):
        gram = x @ x.T
        if iteration == 0:
            # This bounds the largest singular value more tightly than x's own norm, so fewer rounds do.
            bound = gram.norm().clamp(min=1e-18)
            x = x * bound.rsqrt()
            gram = gram / bound
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
