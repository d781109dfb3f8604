"""Which backend runs on a device. Each is tried on made-up layers first, and on a CPU the fastest wins."""

import json
import math
import os
import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from vlachunk.errors import logger
from vlachunk.files import cached_on_disk
from vlachunk.models.devices import has_fast_bfloat16
from vlachunk.models.kernels.backend import (
    Backend,
    ConvolutionWeights,
    GroupNorm,
    LayerWeights,
    Norm,
    Rotation,
)
from vlachunk.models.kernels.integers import Int8Backend, Int16Backend
from vlachunk.models.kernels.library import NoKernelsError, build_key, cpu_description, instruction_sets
from vlachunk.models.kernels.x86 import X86Backend

_CPU = torch.device("cpu")
_BFLOAT16 = "bfloat16"
_WIDTH = 768
_HEAD_SIZE = 64
_HIDDEN = 2048
_ROWS = (512, 50)  # as the vision tower has many, and the expert few
_TURNS = 5
_MIN_INT8_SPEED_UP = 1.1
_TOLERANCE = 0.02  # for a made-up layer's distance from float32, as a share of its size
_INT8_TOLERANCE = 0.08


def choose_backend(
    device: torch.device, stored: torch.dtype, asked: torch.dtype | None, has_convolutions: bool = False
) -> Backend:
    """Return the backend for weights that LeRobot runs in `stored`.

    Unless a precision is `asked` for, it rounds no more than LeRobot's commands do: to bfloat16 for a
    bfloat16 checkpoint, and to TF32 for a float32 one. int16 is finer than both.
    """
    if asked == torch.int8:
        if (why := describe_why_no_int8(device)) is None:
            return _x86_backend(Int8Backend, _fastest_instruction_set())
        backend = choose_backend(device, stored, None, has_convolutions)
        _warn_of_no_int8(backend.precision, why)
        return backend
    allows_bfloat16 = (asked or stored) == torch.bfloat16
    needs_our_kernels = device.type == "cpu" and (asked != torch.float32 or has_convolutions)
    if needs_our_kernels and (times_s := _cpu_times_s()):
        fastest = _fastest_instruction_set()
        if asked == torch.float32:
            return _x86_backend(X86Backend, fastest)
        if not allows_bfloat16 or times_s[fastest] <= times_s.get(_BFLOAT16, math.inf):
            return _x86_backend(Int16Backend, fastest)
    in_bfloat16 = allows_bfloat16 and (asked or has_fast_bfloat16(device))
    return _torch_backend(device, torch.bfloat16 if in_bfloat16 else torch.float32)


def describe_why_no_int8(device: torch.device) -> str | None:
    """Say why int8 has nothing to gain on this device, or return None if it runs."""
    if device.type != "cpu" or not _cpu_times_s():
        return "its kernels are for x86 CPUs, on Linux with a C compiler"
    if os.environ.get("VLACHUNK_FORCE_INT8"):
        return None
    name = _fastest_instruction_set()
    return _measure_int8(name) if "VNNI" in name else "this CPU has no VNNI instructions"


@cache
def _measure_int8(name: str) -> str | None:
    """Try int8 with this instruction set, and say what is wrong with it, if anything."""

    def measure() -> bytes:
        kinds = {"int8": Int8Backend, "int16": Int16Backend}
        return json.dumps(_measure({key: _x86_backend(kind, name) for key, kind in kinds.items()})).encode()

    try:
        times_s = json.loads(cached_on_disk("timings", (cpu_description(), build_key(name), "int8"), measure))
    except NoKernelsError as why:
        return str(why)
    if "int8" not in times_s:
        return "its kernels' results are wrong on this machine"
    is_faster = times_s["int8"] * _MIN_INT8_SPEED_UP <= times_s["int16"]
    return None if is_faster else "it measures no faster than int16 on this CPU"


def trial_layer(backend: Backend, device: torch.device, rows: int) -> Callable[[], Tensor]:
    """Return a decoder layer that uses every operation, on the same random values for all backends."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    def weights(outputs: int, inputs: int, count: int = 1) -> LayerWeights:
        matrices = [(random(outputs, inputs) / inputs**0.5).bfloat16() for _ in range(count)]
        return LayerWeights(matrices, None, rows)

    project = backend.linear(weights(_WIDTH, _WIDTH, 3))
    attention_out = backend.linear(weights(_WIDTH, _WIDTH))
    gate_up = backend.activated(weights(_HIDDEN, _WIDTH, 2), "gelu_pytorch_tanh")
    down = backend.linear(weights(_WIDTH, _HIDDEN))
    first = Norm(1e-6, random(_WIDTH), random(_WIDTH), is_centred=True)
    second = Norm(1e-6, random(_WIDTH), gate=random(rows, _WIDTH))
    rotation = Rotation.at(random(1, rows), random(_HEAD_SIZE // 2))
    start = random(rows, _WIDTH)

    def run() -> Tensor:
        x = start.clone()
        kv_cache = x.new_empty(2, 1, _WIDTH // _HEAD_SIZE, rows, _HEAD_SIZE, dtype=backend.dtype)
        projected = backend.project(project, backend.norm(x, first)).view(1, rows, -1, _HEAD_SIZE)
        queries = backend.rotate(projected, rotation, kv_cache).transpose(1, 2)
        attended = backend.attend(queries, kv_cache[0], kv_cache[1], None).reshape(x.shape)
        normed = backend.add_and_norm(x, attention_out, attended, first, second)
        backend.add_and_norm(x, down, gate_up(normed), second, first)
        return x - start

    return run


def trial_convolutions(backend: Backend, device: torch.device) -> Tensor:
    """Run a small ResNet that uses every operation on images, on the same random values for all backends."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    stem = ConvolutionWeights(random(32, 3, 7, 7) / 12, random(32), 1024, (2, 2), (3, 3))
    body = ConvolutionWeights(random(32, 32, 3, 3) / 17, random(32), 256, padding=(1, 1))
    x = backend.max_pool(backend.convolution(stem, has_relu=True)(random(1, 64, 64, 3).to(backend.dtype)))
    norm = GroupNorm(2, 1e-5, random(32), random(32))
    return backend.group_norm(backend.convolution(body)(x, x), norm, "mish").float()


def require_correct(backend: Backend, device: torch.device) -> None:
    def outputs(of: Backend) -> list[Tensor]:
        return [trial_layer(of, device, _ROWS[-1])(), trial_convolutions(of, device)]

    for output, expected in zip(outputs(backend), outputs(Backend(torch.float32)), strict=True):
        distance = float((output - expected).norm() / expected.norm())
        if not distance <= (_INT8_TOLERANCE if backend.precision == "int8" else _TOLERANCE):
            raise NoKernelsError(f"their result is off by {distance:.2g} of its size")


@cache
def _torch_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    if device.type == "cuda":
        try:
            from vlachunk.models.kernels.fused import TritonBackend

            fused = TritonBackend(dtype)
            require_correct(fused, device)
            return fused
        except Exception as error:  # Triton may be missing, and it compiles with the user's own tools
            _warn("fused", str(error).strip().partition("\n")[0])
    return Backend(dtype)


@cache
def _warn_of_no_int8(precision: str, why: str) -> None:
    logger.warning(f"{precision} runs in place of int8, as {why}.")


@cache
def _x86_backend(kind: Callable[[str], X86Backend], instruction_set: str) -> X86Backend:
    return kind(instruction_set)


def _fastest_instruction_set() -> str:
    times_s = _cpu_times_s()
    return min(times_s.keys() - {_BFLOAT16}, key=times_s.__getitem__)


@cache
def _cpu_times_s() -> dict[str, float]:
    """Return the time of int16 by instruction set, and of torch's bfloat16 where the CPU has that.

    It is empty if our kernels cannot run. float32 is no rival, as int16 multiplies as fast at worst, and
    reads half as much.
    """
    try:
        candidates = _int16_candidates()
    except NoKernelsError as why:
        _warn("int16", str(why))
        return {}
    key = cpu_description(), str(torch.__version__), list(map(build_key, candidates))
    if has_fast_bfloat16(_CPU):
        candidates[_BFLOAT16] = Backend(torch.bfloat16)
    times_s = json.loads(cached_on_disk("timings", key, lambda: json.dumps(_measure(candidates)).encode()))
    if not times_s.keys() - {_BFLOAT16}:
        _warn("int16", "their results are wrong on this machine")
        return {}
    return times_s


def _int16_candidates() -> dict[str, Backend]:
    """Return one for each width of vector, by instruction set. It has VNNI if the CPU and the compiler do."""
    candidates: dict[str, Backend] = {}
    failures = []
    for name in reversed(instruction_sets()):
        try:
            if f"{name} VNNI" not in candidates:
                candidates[name] = Int16Backend(name)
        except NoKernelsError as error:
            failures.append(error)
    if not candidates:
        raise failures[-1]
    return candidates


def _measure(candidates: dict[str, Backend]) -> dict[str, float]:
    """Return the least time in seconds of each backend whose results are right.

    The times are kept, so they must not depend on what else the machine is doing. They are therefore the CPU
    time of one thread, which leaves out all waiting for a core or for another thread.
    """
    layers = {}
    for name, backend in candidates.items():
        try:
            require_correct(backend, _CPU)
        except NoKernelsError:
            continue
        layers[name] = [trial_layer(backend, _CPU, rows) for rows in _ROWS]
    times_s = dict.fromkeys(layers, math.inf)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(_TURNS if len(layers) > 1 else 1):
            for name, runs in layers.items():
                started_s = time.thread_time()
                for run in runs:
                    run()
                times_s[name] = min(times_s[name], time.thread_time() - started_s)
    finally:
        torch.set_num_threads(threads)
    return times_s


def _warn(kind: str, why: str) -> None:
    logger.warning(f"torch's slower operators run in place of our {kind} kernels: {why}.")
