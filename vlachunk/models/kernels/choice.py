"""Which kernels run on a device. Each is tried on a made-up layer first, and on a CPU the fastest wins."""

import json
import math
import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from vlachunk.errors import logger
from vlachunk.files import remembered
from vlachunk.models.devices import has_fast_bfloat16
from vlachunk.models.kernels.int16 import (
    Int16Kernels,
    NoKernelsError,
    cpu_description,
    instruction_sets,
    source_digest,
)
from vlachunk.models.kernels.operators import Kernels, LayerWeights, Norm, Rotation

_WIDTH = 768
_HEAD_SIZE = 64
_HIDDEN = 2048
_ROWS = (512, 50)  # as the vision tower has many, and the expert few
_TURNS = 7
_TOLERANCE = 0.02  # for a made-up layer's distance from float32, as a share of its size


def choose_kernels(device: torch.device, stored: torch.dtype, asked: torch.dtype | None) -> Kernels:
    """For weights that LeRobot runs in `stored`. Unless asked, they round no more than it does."""
    if (asked or stored) != torch.bfloat16:
        return _torch_kernels(device, torch.float32)
    if device.type == "cpu" and (int16 := _int16_if_fastest()):
        return int16
    return _torch_kernels(device, torch.bfloat16 if asked or has_fast_bfloat16(device) else torch.float32)


def trial_layer(kernels: Kernels, device: torch.device, rows: int) -> Callable[[], Tensor]:
    """A decoder layer that uses every operation, on the same random values for all kernels."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    def weights(outputs: int, inputs: int, count: int = 1) -> LayerWeights:
        matrices = [(random(outputs, inputs) / inputs**0.5).bfloat16() for _ in range(count)]
        return LayerWeights(matrices, None, rows)

    project = kernels.linear(weights(_WIDTH, _WIDTH, 3))
    attention_out = kernels.linear(weights(_WIDTH, _WIDTH))
    gate_up = kernels.activated(weights(_HIDDEN, _WIDTH, 2), "gelu_pytorch_tanh")
    down = kernels.linear(weights(_WIDTH, _HIDDEN))
    first = Norm(1e-6, random(_WIDTH), random(_WIDTH), is_centred=True)
    second = Norm(1e-6, random(_WIDTH), gate=random(rows, _WIDTH))
    rotation = Rotation.at(random(1, rows), random(_HEAD_SIZE // 2))
    start = random(rows, _WIDTH)

    def run() -> Tensor:
        x = start.clone()
        memory = x.new_empty(2, 1, _WIDTH // _HEAD_SIZE, rows, _HEAD_SIZE, dtype=kernels.dtype)
        projected = kernels.project(project, kernels.norm(x, first)).view(1, rows, -1, _HEAD_SIZE)
        queries = kernels.rotate(projected, rotation, memory).transpose(1, 2)
        attended = kernels.attend(queries, memory[0], memory[1], None).reshape(x.shape)
        normed = kernels.add_and_norm(x, attention_out, attended, first, second)
        kernels.add_and_norm(x, down, gate_up(normed), second, first)
        return x - start

    return run


def require_right(kernels: Kernels, device: torch.device) -> None:
    expected = trial_layer(Kernels(torch.float32), device, _ROWS[-1])()
    apart = float((trial_layer(kernels, device, _ROWS[-1])() - expected).norm() / expected.norm())
    if not apart <= _TOLERANCE:
        raise NoKernelsError(f"their result is off by {apart:.2g} of its size")


@cache
def _torch_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cuda":
        try:
            from vlachunk.models.kernels.fused import FusedKernels

            fused = FusedKernels(dtype)
            require_right(fused, device)
            return fused
        except Exception as error:  # Triton may be missing, and it compiles with the user's own tools
            _warn("fused", str(error).strip().partition("\n")[0])
    return Kernels(dtype)


@cache
def _int16_if_fastest() -> Kernels | None:
    """float32 is no rival, as int16 multiplies as fast at worst, and reads half as much."""
    try:
        candidates = _int16_candidates()
    except NoKernelsError as why:
        _warn("int16", str(why))
        return None
    if has_fast_bfloat16(torch.device("cpu")):
        candidates.append(Kernels(torch.bfloat16))
    by_name = {each.name: each for each in candidates}
    key = cpu_description(), str(torch.__version__), source_digest(), list(by_name)
    times_s = json.loads(remembered("timings", key, lambda: json.dumps(_times_s(by_name)).encode()))
    if not times_s.keys() - {"bfloat16"}:
        _warn("int16", "their results are wrong on this machine")
        return None
    fastest = by_name[min(times_s, key=times_s.__getitem__)]
    return fastest if isinstance(fastest, Int16Kernels) else None


def _int16_candidates() -> list[Kernels]:
    """One for each width of vector, with VNNI where the CPU and the compiler have it."""
    by_width: dict[str, Kernels] = {}
    failures = []
    for name in reversed(instruction_sets()):
        width = name.removesuffix(" VNNI")
        try:
            by_width[width] = by_width.get(width) or Int16Kernels(name)
        except NoKernelsError as error:
            failures.append(error)
    if not by_width:
        raise failures[-1]
    return list(by_width.values())


def _times_s(candidates: dict[str, Kernels]) -> dict[str, float]:
    """The quickest of several turns, which other work on the machine disturbs least. Wrong ones get none."""
    cpu = torch.device("cpu")
    layers = {}
    for name, kernels in candidates.items():
        try:
            require_right(kernels, cpu)
        except NoKernelsError:
            continue
        layers[name] = [trial_layer(kernels, cpu, rows) for rows in _ROWS]
    times_s = dict.fromkeys(layers, math.inf)
    for _ in range(_TURNS):
        for name, runs in layers.items():
            started_s = time.perf_counter()
            for run in runs:
                run()
            times_s[name] = min(times_s[name], time.perf_counter() - started_s)
    return times_s


def _warn(kind: str, why: str) -> None:
    logger.warning(f"torch's slower operators run in place of our {kind} kernels: {why}.")
