"""The check at load: a policy's faster path is only used if its chunk is LeRobot's."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor, nn

from vlachunk.errors import logger
from vlachunk.files import cached_on_disk
from vlachunk.models.devices import allows_tf32_matmuls, return_freed_memory
from vlachunk.models.kernels.library import cpu_description
from vlachunk.policies.lerobot.adapter import Adapter, Cameras
from vlachunk.policies.lerobot.changes import PolicyParts, code_key, hooks_of, structure_of, weights_digest
from vlachunk.policies.lerobot.sampler import StagedSampler
from vlachunk.policies.lerobot.weights import UnsupportedModelError, WeightConverter, free_weights, in_float32

# The most that rounding explains: a root mean square, as a share of the actions' own.
_TOLERANCES = {"float32": 1e-3, "tf32": 0.02, "int16": 0.02, "bfloat16": 0.05, "int8": 0.1}


def checked_sampler(
    adapter: Adapter, converter: WeightConverter, cameras: Cameras | None = None
) -> StagedSampler:
    """Build our stages, or raise `UnsupportedModelError`. `cameras` default to those of the policy's config.

    torch's generator is left as it is. On a CPU, the verdict is kept for the next process.
    """
    adapter.require_known_settings()
    frames = cameras or _listed_cameras(adapter)
    built: list[StagedSampler] = []

    def compare() -> bytes:
        sampler, mismatch = _compared(adapter, converter, frames)
        built.append(sampler)
        return mismatch.encode()

    with checking(converter.device):
        # On a GPU the comparison is quick, and its chunk captures the graphs.
        is_kept = converter.device.type == "cpu" and not hooks_of(PolicyParts(adapter.policy))
        mismatch = (
            cached_on_disk("check", _key(adapter, converter, frames), compare) if is_kept else compare()
        )
        if mismatch:
            raise UnsupportedModelError(mismatch.decode())
        return built[0] if built else unchecked_sampler(adapter, converter, fixed_shapes=False)


def unchecked_sampler(adapter: Adapter, converter: WeightConverter, fixed_shapes: bool) -> StagedSampler:
    with _with_default_modes(converter.device):
        sampler = adapter.build(converter, fixed_shapes)
    if converter.owns:
        free_weights(adapter.policy)
        return_freed_memory(converter.device)
    return sampler


@contextmanager
def checking(device: torch.device) -> Iterator[None]:
    """Turn any failure in the block into an `UnsupportedModelError`, and restore torch's generator."""
    try:
        others = [] if device.type == "cpu" else [device]
        with _with_default_modes(device), torch.random.fork_rng(others, device_type=device.type):
            yield
    except UnsupportedModelError:
        raise
    except Exception as error:  # layers that the engine does not expect can fail in any way
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise UnsupportedModelError(f"the comparison with LeRobot's code failed ({cause})") from error


def seed_trial(device: torch.device) -> None:
    """Seed only the generators that `checking` restores."""
    torch.default_generator.manual_seed(0)
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(
            torch.Generator(device).manual_seed(0).get_state(), device
        )


def describe_mismatch(chunk: Tensor, expected: Tensor, precisions: Iterable[str]) -> str:
    """Say how the two differ, or return "" if rounding to the coarsest of these precisions explains it."""
    expected = expected.float().cpu()
    distance = float((chunk.float().cpu() - expected).norm() / expected.norm().clamp(min=1e-6))
    if distance <= max(map(_TOLERANCES.__getitem__, precisions)):
        return ""
    return f"the engine's chunk differs from LeRobot's by {distance:.2g} of its size"


def verdict_key(policy: nn.Module, skipped_weights: tuple[str, ...] = ()) -> tuple[object, ...]:
    """Return what every verdict depends on: the policy, the machine and the software."""
    parts = PolicyParts(policy)
    return (
        code_key(structure_of(parts)),
        weights_digest(parts, skipped_weights),
        allows_tf32_matmuls(),
        cpu_description(),
        _software(),
    )


def warn_of_plain(kind: str, why: object) -> None:
    logger.warning(f"This {kind} policy runs plain, on LeRobot's own code: {why}.")


def _compared(adapter: Adapter, converter: WeightConverter, cameras: Cameras) -> tuple[StagedSampler, str]:
    """Return the sampler, and what is wrong with its chunk, if anything."""
    policy = adapter.policy
    with adapter.trial(cameras) as (batch, sampling):
        with in_float32(policy), torch.compiler.set_stance("force_eager"):
            seed_trial(converter.device)
            copies = {key: value.clone() for key, value in batch.items()}
            expected = type(policy).predict_action_chunk(policy, copies, **sampling)
        sampler = unchecked_sampler(adapter, converter, fixed_shapes=converter.device.type == "cuda")
        seed_trial(converter.device)
        *_, whole = sampler.sample(batch, sampler.layout.rows // 2, **sampling)
    return sampler, describe_mismatch(whole.actions, expected, map(converter.precision, sampler.backends))


def _key(adapter: Adapter, converter: WeightConverter, cameras: Cameras) -> object:
    stored = sorted({weight.dtype for weight in adapter.policy.parameters()}, key=str)
    return (
        verdict_key(adapter.policy, adapter.uncopied_weights),
        adapter.fixed_settings(),
        [repr(getattr(adapter.config, name)) for name in adapter.read_at_each_chunk],
        {key: tuple(shape[:2]) for key, shape in cameras.items()},
        [converter.part(dtype, 1).backend.name for dtype in stored],
    )


@cache
def _software() -> list[str]:
    """Describe the software, with our own source, since a checkout keeps its version as it changes."""
    package = Path(__file__).parents[2]
    paths = sorted(path for folder in ("models", "policies") for path in (package / folder).rglob("*.*"))
    sources = (path.read_bytes() for path in paths if path.suffix in (".py", ".c", ".h"))
    source = hashlib.sha256(b"".join(sources)).hexdigest()
    return [source, os.environ.get("CC", ""), *map(version, ("torch", "transformers", "lerobot"))]


def _listed_cameras(adapter: Adapter) -> Cameras:
    features = adapter.config.image_features
    keys = [key for key in features if "empty_camera" not in key] or features
    return {key: features[key].shape[1:] for key in keys}


@contextmanager
def _with_default_modes(device: torch.device) -> Iterator[None]:
    """Ignore the caller's modes. LeRobot's guidance cannot run in inference mode."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
