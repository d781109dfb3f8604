"""A policy's flow engine, which is given out only if its chunk is that of LeRobot's own code."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS
from torch import Tensor

from vlachunk.policies.flow.engine import FlowEngine
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.reader import DeclinedError, Reader, free_weights
from vlachunk.policies.lerobot.widening import in_float32
from vlachunk.spec import Shape
from vlachunk.types import STATE

# The most that rounding explains: a root mean square, as a share of the actions' own.
_FLOAT32_TOLERANCE, _BFLOAT16_TOLERANCE = 1e-3, 0.05
_WORDS, _PADDING, _LOWEST_IDS = 9, 2, 100


def checked_engine(layout: FlowLayout, reader: Reader, cameras: Mapping[str, Shape]) -> FlowEngine:
    """`cameras` gives frame sizes [H, W, ...] by the policy's keys. torch's generator is left as it is."""
    layout.require_known_settings()
    with _declining("the comparison with LeRobot's code failed"), _with_default_modes(reader.device):
        batch, sampling = _trial(layout, cameras)
        with in_float32(layout.policy):
            copies = {key: each.clone() for key, each in batch.items()}
            expected = type(layout.policy).predict_action_chunk(layout.policy, copies, **sampling)
        engine = unchecked_engine(layout, reader, fixed_shapes=reader.device.type == "cuda")
        *_, last = engine.sample(layout.request(batch, **sampling), layout.config.chunk_size // 2)
        apart = float((layout.actions(last) - expected).norm() / expected.norm().clamp(min=1e-6))
    if not apart <= (_FLOAT32_TOLERANCE if engine.network.dtypes == {torch.float32} else _BFLOAT16_TOLERANCE):
        raise DeclinedError(f"the engine's chunk differs from LeRobot's by {apart:.2g} of its size")
    return engine


def unchecked_engine(layout: FlowLayout, reader: Reader, fixed_shapes: bool) -> FlowEngine:
    with _with_default_modes(reader.device):
        network = layout.network(reader)
    if reader.owns:
        free_weights(layout.policy)
    return FlowEngine(network, reader.device, fixed_shapes)


def warn_of_plain(kind: str, why: DeclinedError) -> None:
    logging.getLogger("vlachunk").warning(f"This {kind} policy runs plain, on LeRobot's own code: {why}.")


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
    except DeclinedError:
        raise
    except Exception as error:  # layers that the engine does not expect can fail in any way
        raise DeclinedError(f"{what} ({type(error).__name__}: {str(error).partition(chr(10))[0]})") from error
