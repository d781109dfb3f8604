"""A policy's flow engine, which is given out only if its chunk is that of LeRobot's own code."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS
from torch import Tensor

from vlachunk.cache import remembered
from vlachunk.models.devices import rounds_float32_products
from vlachunk.models.kernels.library import cpu_description
from vlachunk.policies.flow.engine import FlowEngine
from vlachunk.policies.lerobot.fingerprints import code_key, hooks_of, structure_of, weights_digest
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.weights import UnsupportedModelError, WeightConverter, free_weights
from vlachunk.policies.lerobot.widening import in_float32
from vlachunk.spec import Shape
from vlachunk.types import STATE

# The most that rounding explains: a root mean square, as a share of the actions' own.
_TOLERANCES = {"float32": 1e-3, "tf32": 0.02, "int16": 0.02, "bfloat16": 0.05}
_WORDS, _PADDING, _LOWEST_IDS = 9, 2, 100


def checked_engine(
    layout: FlowLayout, converter: WeightConverter, cameras: Mapping[str, Shape] | None = None
) -> FlowEngine:
    """`cameras` gives frame sizes [H, W, ...] by the policy's keys, and defaults to its config's.

    torch's generator is left as it is. On a CPU, the verdict is kept for the next process.
    """
    layout.require_known_settings()
    frames = cameras or _listed_cameras(layout)
    built: list[FlowEngine] = []

    def compare() -> bytes:
        engine, mismatch = _compared(layout, converter, frames)
        built.append(engine)
        return mismatch.encode()

    with _declining("the comparison with LeRobot's code failed"), _with_default_modes(converter.device):
        # On a GPU the comparison is quick, and its chunk captures the graphs.
        is_kept = converter.device.type == "cpu" and not hooks_of(layout.policy)
        mismatch = remembered("check", _key(layout, converter, frames), compare) if is_kept else compare()
        if mismatch:
            raise UnsupportedModelError(mismatch.decode())
        return built[0] if built else unchecked_engine(layout, converter, fixed_shapes=False)


def unchecked_engine(layout: FlowLayout, converter: WeightConverter, fixed_shapes: bool) -> FlowEngine:
    with _with_default_modes(converter.device):
        network = layout.network(converter)
    if converter.owns:
        free_weights(layout.policy)
    return FlowEngine(network, converter.device, fixed_shapes)


def warn_of_plain(kind: str, why: object) -> None:
    logging.getLogger("vlachunk").warning(f"This {kind} policy runs plain, on LeRobot's own code: {why}.")


def _compared(
    layout: FlowLayout, converter: WeightConverter, cameras: Mapping[str, Shape]
) -> tuple[FlowEngine, str]:
    """The engine, and what is wrong with its chunk, if anything."""
    batch, sampling = _trial(layout, cameras)
    with in_float32(layout.policy), torch.compiler.set_stance("force_eager"):
        copies = {key: each.clone() for key, each in batch.items()}
        expected = type(layout.policy).predict_action_chunk(layout.policy, copies, **sampling)
    engine = unchecked_engine(layout, converter, fixed_shapes=converter.device.type == "cuda")
    *_, last = engine.sample(layout.request(batch, **sampling), layout.config.chunk_size // 2)
    apart = float((layout.actions(last) - expected).norm() / expected.norm().clamp(min=1e-6))
    precisions = [each.precision for each in engine.network.kernels]
    precisions += ["tf32"] if rounds_float32_products() else []
    if apart <= max(_TOLERANCES[each] for each in precisions):
        return engine, ""
    return engine, f"the engine's chunk differs from LeRobot's by {apart:.2g} of its size"


def _key(layout: FlowLayout, converter: WeightConverter, cameras: Mapping[str, Shape]) -> object:
    """All that a verdict depends on."""
    policy = layout.policy
    stored = sorted({each.dtype for each in policy.parameters()}, key=str)
    return (
        code_key(structure_of(layout)),
        weights_digest(policy),
        layout.steps,
        {key: tuple(shape[:2]) for key, shape in cameras.items()},
        [converter.part(each, 1).kernels.name for each in stored],
        rounds_float32_products(),
        cpu_description(),
        _software(),
    )


@cache
def _software() -> list[str]:
    """Our own source too, since a checkout keeps its version as it changes."""
    package = Path(__file__).parents[2]
    folders = "models", "models/kernels", "policies/flow", "policies/lerobot"
    paths = sorted(path for each in folders for path in (package / each).glob("*.*"))
    source = hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()
    return [source, *map(version, ("torch", "transformers", "lerobot"))]


def _listed_cameras(layout: FlowLayout) -> dict[str, Shape]:
    features = layout.config.image_features
    keys = [key for key in features if "empty_camera" not in key] or features
    return {key: features[key].shape[1:] for key in keys}


def _trial(layout: FlowLayout, cameras: Mapping[str, Shape]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Random inputs, with padding, and with RTC's prefix if that is on."""
    config, rng = layout.config, torch.Generator().manual_seed(0)
    batch = {key: torch.rand(1, 3, *shape[:2], generator=rng) for key, shape in cameras.items()}
    batch[STATE] = torch.rand(1, config.max_state_dim, generator=rng)
    batch[OBS_LANGUAGE_TOKENS] = torch.randint(_LOWEST_IDS, (1, _WORDS + _PADDING), generator=rng)
    batch[OBS_LANGUAGE_ATTENTION_MASK] = torch.arange(_WORDS + _PADDING)[None] < _WORDS
    noise, earlier = torch.randn(2, 1, config.chunk_size, config.max_action_dim, generator=rng).to(
        layout.device
    )
    prefix = {"prev_chunk_left_over": earlier[:, : (config.chunk_size + 1) // 2], "inference_delay": 1}
    on_device = {key: each.to(layout.device) for key, each in batch.items()}
    return on_device, {"noise": noise} | (prefix if layout.rtc else {})


@contextmanager
def _with_default_modes(device: torch.device) -> Iterator[None]:
    """Whatever the caller's are. LeRobot's guidance cannot run in inference mode."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def _declining(what: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError:
        raise
    except Exception as error:  # layers that the engine does not expect can fail in any way
        raise UnsupportedModelError(
            f"{what} ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
        ) from error
