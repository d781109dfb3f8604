"""What a full-size flow policy costs on this machine, with random weights and two 640x480 cameras."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlachunk.bench.flow_drafting import drafted_mode, measure_profile, through_engine, untrained_drafter
from vlachunk.bench.pass_cost import TooLargeError
from vlachunk.bench.random_flow import ACTION_SIZE, CHUNK_ROWS, SIZES, STEPS, VOCABULARY, RandomFlow
from vlachunk.bench.random_frames import random_requests
from vlachunk.bench.stages import (
    Mode,
    benchmark_stages,
    engine_stages,
    lerobot_stages,
)
from vlachunk.models.devices import free_memory_bytes, release_memory
from vlachunk.policies.flow.engine import Camera, FlowEngine, FlowRequest
from vlachunk.policies.flow.expert import Rows
from vlachunk.types import ACTION, IMAGE_PREFIX, STATE, Chunk, Observation

_CAMERAS = {f"{IMAGE_PREFIX}{name}": (480, 640, 3) for name in ("front", "wrist")}
_WEIGHTS = {"smolvla": 0.5e9, "pi05": 4.2e9}  # as LeRobot builds them
_SLOTS = {"smolvla": 2, "pi05": 3}

type _Compared = tuple[list[Mode], FlowEngine, Callable[[], Rows]]
"""The modes, the fastest engine, and what draws its noise."""


def measure_flow_cost(
    name: str, device: torch.device, dtype: torch.dtype, count: int, seed: int
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A row for each mode, and a cost profile.

    The baseline is LeRobot's code, or where that is not installed, our engine without graphs.
    """
    release_memory(device)
    needed, free = _WEIGHTS[name] * dtype.itemsize, free_memory_bytes(device)
    if free is not None and free < 1.1 * needed:
        raise TooLargeError(f"{name} needs {needed / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free.")
    torch.manual_seed(seed)
    words = torch.randint(VOCABULARY, (1, SIZES[name].words))
    if find_spec("lerobot"):
        modes, engine, rows = _beside_lerobot(
            name, device, dtype, words, has_room=free is None or free > 2.5 * needed
        )
    else:
        modes, engine, rows = _engine_alone(name, device, dtype, words)
    requests = random_requests(_CAMERAS, np.zeros(ACTION_SIZE, np.float32), count, seed)
    drafter = untrained_drafter(engine, len(_CAMERAS), CHUNK_ROWS, ACTION_SIZE)
    prepare = partial(_prepare, words, rows)
    modes.append(drafted_mode(drafter, through_engine(drafter, prepare)))
    return benchmark_stages(modes, requests, seed, device), measure_profile(
        name, drafter, prepare, requests[0]
    )


def _engine_alone(name: str, device: torch.device, dtype: torch.dtype, words: Tensor) -> _Compared:
    network, shape = RandomFlow(SIZES[name], device, dtype).network(), (1, CHUNK_ROWS, ACTION_SIZE)

    def rows() -> Rows:
        return Rows(
            torch.randn(shape, device=device), torch.zeros(shape), torch.zeros(1, CHUNK_ROWS, STEPS), None
        )

    ways = {"exact, eager": False} | ({"exact, graphs": True} if device.type == "cuda" else {})
    engines = {label: FlowEngine(network, device, fixed_shapes) for label, fixed_shapes in ways.items()}
    modes = [
        Mode(label, partial(_predict, each, words, rows), engine_stages(each), is_baseline=not each.graphs)
        for label, each in engines.items()
    ]
    return modes, [*engines.values()][-1], rows


def _prepare(
    words: Tensor, rows: Callable[[], Rows], observation: Observation, _: str
) -> tuple[FlowRequest, Tensor]:
    frames = (torch.from_numpy(each).permute(2, 0, 1)[None] for each in observation["pixels"].values())
    cameras = [Camera(each, torch.tensor([True])) for each in frames]
    state = torch.from_numpy(observation["agent_pos"])[None]
    return FlowRequest(cameras, words, words >= 0, state, rows()), state


def _predict(
    engine: FlowEngine, words: Tensor, rows: Callable[[], Rows], observation: Observation, task: str
) -> Chunk:
    (actions,) = engine.sample(_prepare(words, rows, observation, task)[0])
    return Chunk(actions[0].cpu().numpy())


def _beside_lerobot(
    name: str, device: torch.device, dtype: torch.dtype, words: Tensor, has_room: bool
) -> _Compared:
    from lerobot.policies import prepare_observation_for_inference
    from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS

    from vlachunk.policies.families import flow_layouts
    from vlachunk.policies.lerobot.checking import unchecked_engine
    from vlachunk.policies.lerobot.reader import Reader

    layout_of = resolve_name(flow_layouts()[name])
    policy = _random_policy(name, device, dtype)
    layout_of(policy).cast(dtype)
    layout = layout_of(deepcopy(policy) if has_room else policy)
    engine = unchecked_engine(layout, Reader(device, None, owns=has_room), fixed_shapes=device.type == "cuda")
    # As their processors pad: SmolVLA to the longest, and pi0.5 to its limit.
    padded = torch.nn.functional.pad(
        words, (0, 0 if SIZES[name].is_smolvla else SIZES[name].most_words - words.numel())
    )
    prompt = {
        OBS_LANGUAGE_TOKENS: padded,
        OBS_LANGUAGE_ATTENTION_MASK: torch.arange(padded.numel())[None] < words.numel(),
    }

    @torch.inference_mode()
    def lerobots(observation: Observation, task: str) -> Chunk:
        batch = prepare_observation_for_inference(
            observation["pixels"] | {STATE: observation["agent_pos"]}, device, task
        )
        actions = policy.predict_action_chunk(batch | {key: each.to(device) for key, each in prompt.items()})
        return Chunk(actions[0].cpu().numpy())

    label = "exact" if has_room else "exact, on LeRobot's tensors"
    rows = partial(layout.rows, 1)
    modes = [
        Mode("LeRobot", lerobots, lerobot_stages(policy), is_baseline=True),
        Mode(label, partial(_predict, engine, words, rows), engine_stages(engine)),
    ]
    return modes, engine, rows


def _random_policy(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies import get_policy_class, make_policy_config
    from transformers.initialization import no_init_weights

    slots = [*_CAMERAS, f"{IMAGE_PREFIX}unused"][: _SLOTS[name]]
    inputs = dict.fromkeys(slots, PolicyFeature(FeatureType.VISUAL, (3, 480, 640)))
    config = make_policy_config(
        name,
        device=str(device),
        dtype=dtype,
        input_features=inputs | {STATE: PolicyFeature(FeatureType.STATE, (ACTION_SIZE,))},
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, (ACTION_SIZE,))},
    )
    with no_init_weights():  # which would take minutes
        policy = get_policy_class(name)(config).to(device).eval()
    for key, weight in policy.named_parameters():
        if "lm_head" not in key:  # never read, so its memory stays untouched
            weight.data.normal_(std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5)
            weight.data.copy_(weight.data.bfloat16())
    return policy
