"""Decides whether a policy without stages of ours runs its layers on our backend, and in what precision."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from lerobot.policies import PreTrainedPolicy
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vlachunk.files import cached_on_disk
from vlachunk.models.devices import free_memory_bytes
from vlachunk.models.kernels.backend import Backend
from vlachunk.models.kernels.choice import choose_backend
from vlachunk.models.lowering import LoweredModule
from vlachunk.policies.lerobot.checking import (
    checking,
    describe_mismatch,
    seed_trial,
    verdict_key,
    warn_of_plain,
)
from vlachunk.policies.lerobot.weights import UnsupportedModelError

_CPU = torch.device("cpu")
_MIN_SPEED_UP = 1.05
_MAX_TURNS = 5
_TIMING_S = 2.0
_LAYERS = frozenset({"linear", "conv1d", "conv2d", "multi_head_attention_forward"})
_CHOICES = frozenset({"argmax", "argmin", "argsort", "sort", "topk", "multinomial", "round", "bernoulli"})

type Trial = Callable[[], Callable[[], Tensor]]
"""Returns a function that makes the policy's chunk, each time from the same inputs and state."""


def lowering_or_plain(
    policy: PreTrainedPolicy, dtype: torch.dtype | None, trial: Trial
) -> LoweredModule | None:
    """Lower a policy whose weights will not change, or say why it runs plain and return None."""
    try:
        return checked_lowering(policy, dtype, trial, follows_changes=False)
    except UnsupportedModelError as why:
        warn_of_plain(policy.config.type, why)
        return None


def checked_lowering(
    policy: PreTrainedPolicy, dtype: torch.dtype | None, trial: Trial, follows_changes: bool
) -> LoweredModule:
    """Lower the policy if its chunk stays LeRobot's and comes sooner, or else raise `UnsupportedModelError`.

    Only a verdict in favour is kept for the next process, so a busy machine cannot turn the fast path off.
    """
    if not all(weight.is_cpu for weight in policy.parameters()):
        raise UnsupportedModelError("on this device, our kernels have nothing faster for it")
    built: list[LoweredModule] = []

    def compare() -> bytes:
        watcher = _ChoiceWatcher()
        expected, _ = _run(trial, watcher)
        # Rounding can flip a choice of token, code or plan, and so change the whole chunk.
        backend = _backend(policy, torch.float32 if watcher.saw_a_choice else dtype)
        built.append(LoweredModule(policy, backend, follows_changes))
        _require_same_and_faster(built[0], trial, expected)
        return backend.precision.encode()

    with checking(_CPU):
        key = verdict_key(policy), repr(policy.config), _backend(policy, dtype).name
        is_float32 = cached_on_disk("lowering", key, compare) == b"float32"
    if built:
        return built[0]
    return LoweredModule(policy, _backend(policy, torch.float32 if is_float32 else dtype), follows_changes)


def _backend(policy: PreTrainedPolicy, dtype: torch.dtype | None) -> Backend:
    asked = torch.float32 if dtype == torch.float32 else None  # bfloat16 asks for 16 bits, which int16 has
    backend = choose_backend(_CPU, torch.float32, asked, has_convolutions=True)
    weights = sum(weight.numel() for weight in policy.parameters())
    needed = weights * (2 if backend.precision == "int16" else 4)
    if (free := free_memory_bytes(_CPU)) is not None and free < needed:
        raise UnsupportedModelError(
            f"a faster copy of its weights needs {needed / 1e9:.1f} GB of free memory"
        )
    return backend


def _require_same_and_faster(lowered: LoweredModule, trial: Trial, expected: Tensor) -> None:
    chunk, _ = _run(trial, lowered.running())
    if not lowered.converted:
        raise UnsupportedModelError("its layers are too small to gain from our kernels")
    has_bfloat16 = any(weight.dtype == torch.bfloat16 for weight in lowered.module.parameters())
    precision = "bfloat16" if has_bfloat16 else lowered.backend.precision
    if mismatch := describe_mismatch(chunk, expected, [precision]):
        raise UnsupportedModelError(mismatch)
    plain_s = lowered_s = math.inf
    stop_s = time.perf_counter() + _TIMING_S
    for _ in range(_MAX_TURNS):
        plain_s = min(plain_s, _run(trial, nullcontext())[1])
        lowered_s = min(lowered_s, _run(trial, lowered.running())[1])
        if time.perf_counter() > stop_s:
            break
    if plain_s < _MIN_SPEED_UP * lowered_s:
        raise UnsupportedModelError("on this machine, our kernels are no faster for it")


def _run(trial: Trial, context: AbstractContextManager[object]) -> tuple[Tensor, float]:
    """Return the chunk, and this thread's CPU time in seconds, which a busy machine disturbs least."""
    predict = trial()
    seed_trial(_CPU)
    started_s = time.thread_time()
    with context:
        chunk = predict()
    return chunk, time.thread_time() - started_s


class _ChoiceWatcher(TorchFunctionMode):
    """Notices a discrete choice that is made from floating-point values, once a layer has run."""

    saw_a_layer = False
    saw_a_choice = False

    def __torch_function__(
        self, function: Callable[..., object], types: object, arguments: tuple = (), named: dict | None = None
    ) -> object:
        name = getattr(function, "__name__", "")
        result = function(*arguments, **named or {})
        self.saw_a_layer |= name in _LAYERS
        gives_indices = name in ("max", "min") and isinstance(result, tuple)
        is_choice = self.saw_a_layer and (name in _CHOICES or gives_indices)
        if is_choice and arguments and isinstance(arguments[0], Tensor) and arguments[0].is_floating_point():
            self.saw_a_choice = True
        return result
