"""What a full-size flow policy costs here, with random weights, two 640x480 cameras and a draft."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vlachunk.bench.inputs import random_requests
from vlachunk.bench.pass_cost import TooLargeError
from vlachunk.bench.random_flow import ACTION_SIZE, CHUNK_ROWS, SIZES, STEPS, VOCABULARY, RandomFlow
from vlachunk.bench.stages import (
    BenchMode,
    Predict,
    StageRow,
    TimedStages,
    benchmark_stages,
    engine_stages,
    lerobot_stages,
    with_tf32,
)
from vlachunk.bench.timer import median_ms
from vlachunk.control.draft import resize_views, run_draft
from vlachunk.files import Fields
from vlachunk.models.devices import free_memory_bytes, has_fast_bfloat16, release_memory, synchronize
from vlachunk.models.kernels.backend import Backend, backend_names
from vlachunk.models.kernels.choice import choose_backend
from vlachunk.policies.audit import Auditor
from vlachunk.policies.flow.draft import DraftSize, FlowDraftNetwork, make_auditor
from vlachunk.policies.flow.engine import Camera, FlowEngine, FlowNetwork, FlowRequest
from vlachunk.policies.flow.network import NoisyRows, PrefixCache
from vlachunk.policies.layout import ChunkLayout
from vlachunk.policies.schedules import EulerSchedule
from vlachunk.policies.stages import StageRunner
from vlachunk.spec import REPLAN_TICKS
from vlachunk.speculation.acceptance import DEFAULT_REFRESH
from vlachunk.types import ACTION, IMAGE_PREFIX, STATE, Chunk, Query, SceneObservation

if TYPE_CHECKING:
    from lerobot.policies import PreTrainedPolicy

CAMERAS = {f"{IMAGE_PREFIX}{name}": (480, 640, 3) for name in ("front", "wrist")}
_WEIGHTS = {"smolvla": 0.5e9, "pi05": 4.2e9}  # as LeRobot builds them
_SLOTS = {"smolvla": 2, "pi05": 3}
_COPIED_BYTES = 1.1  # for each of those weights, in what the engine keeps of its own
_FLOAT32_TOLERANCE = 1e-3  # as a share of the largest action, like the next
_ROUNDED_TOLERANCE = 0.1
_ATTENTION = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}

type _Compared = tuple[list[BenchMode], FlowNetwork, Callable[[], NoisyRows]]
"""The baseline if there is one, our network, and what draws its noise."""
_HIDDEN = 256
_LEVELS = (0.3, 0.5)  # the most that `distill` chooses
_MIN_CALLS = 3

type MakeRequest = Callable[[SceneObservation, str], FlowRequest]
type RunDraft = Callable[[SceneObservation, str], np.ndarray]


def measure_flow_cost(
    name: str, device: torch.device, dtype: torch.dtype | None, count: int, seed: int
) -> tuple[list[StageRow], Fields]:
    """Return a row for each mode, and a cost profile. With no `dtype`, the weights are bfloat16.

    The baseline is LeRobot's code, or where that is not installed, our engine without graphs. A row has a
    `fault` if its actions are not the baseline's, or its graphs were not captured.
    """
    release_memory(device)
    lerobot_dtype = dtype or (torch.bfloat16 if has_fast_bfloat16(device) else torch.float32)
    needed = _WEIGHTS[name] * (lerobot_dtype.itemsize + _COPIED_BYTES)
    free = free_memory_bytes(device)
    if free is not None and free < needed:
        raise TooLargeError(f"{name} needs {needed / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free.")
    torch.manual_seed(seed)
    words = torch.randint(VOCABULARY, (1, SIZES[name].words))
    if find_spec("lerobot"):
        modes, network, rows = _beside_lerobot(name, device, dtype, lerobot_dtype, words)
    else:
        modes, network, rows = _engine_alone(name, device, dtype)
    prepare = partial(_prepare, words, rows)
    engines = {}
    for way, attention in _attention_variants(device, has_baseline=bool(modes)).items():
        label = f"exact, {backend_names(network.backends)}{way}"
        engine = engines[label] = FlowEngine(network, device, fixed_shapes="graphs" in way)
        predict = partial(_predict, engine, prepare, attention)
        modes.append(BenchMode(label, predict, engine_stages(engine), is_baseline=not modes))
    requests = random_requests(CAMERAS, np.zeros(ACTION_SIZE, np.float32), count, seed)
    guess, auditor = untrained_draft(engine, len(CAMERAS), CHUNK_ROWS, ACTION_SIZE)
    modes.append(best_case_mode(guess, auditor, engine, prepare))
    results = benchmark_stages(modes, requests, seed, device, REPLAN_TICKS)
    for row in results:
        if row["mode"] in engines and (fault := find_fault(row, engines[row["mode"]], network.backends)):
            row["fault"] = fault
    return results, measure_profile(name, guess, engine, prepare, requests[0])


def _attention_variants(device: torch.device, has_baseline: bool) -> dict[str, SDPBackend | None]:
    """Return label suffixes, each with its attention backend. The last is the one that policies use."""
    if device.type != "cuda":
        return {"": None}
    eager = {} if has_baseline else {", eager": None}
    preferring = {f", graphs, {name} attention": backend for name, backend in _ATTENTION.items()}
    return {**eager, **preferring, ", graphs": None}


def find_fault(row: StageRow, runner: StageRunner, backends: Sequence[Backend]) -> str | None:
    if runner.graphs and runner.graphs.failed:
        return "a graph was not captured"
    is_exact = runner.device.type == "cpu" and all(backend.precision == "float32" for backend in backends)
    apart = (row["largest_difference"] or 0.0) / row["largest_action"]
    if not apart <= (_FLOAT32_TOLERANCE if is_exact else _ROUNDED_TOLERANCE):
        return f"its actions are off by {apart:.2g} of the largest"
    return None


def _engine_alone(name: str, device: torch.device, dtype: torch.dtype | None) -> _Compared:
    shape = 1, CHUNK_ROWS, ACTION_SIZE

    def rows() -> NoisyRows:
        noise = torch.randn(shape, device=device)
        return NoisyRows(noise, torch.zeros(shape), torch.zeros(1, CHUNK_ROWS, STEPS), None)

    return [], RandomFlow(SIZES[name], device, choose_backend(device, torch.bfloat16, dtype)).network(), rows


def _prepare(
    words: Tensor, rows: Callable[[], NoisyRows], observation: SceneObservation, _: str
) -> FlowRequest:
    frames = (torch.from_numpy(pixels).permute(2, 0, 1)[None] for pixels in observation["pixels"].values())
    cameras = [Camera(frame, torch.tensor([True])) for frame in frames]
    state = torch.from_numpy(observation["agent_pos"])[None]
    return FlowRequest(cameras, words, words >= 0, state, rows())


def _predict(
    engine: FlowEngine,
    prepare: MakeRequest,
    attention: SDPBackend | None,
    observation: SceneObservation,
    task: str,
) -> Chunk:
    with nullcontext() if attention is None else sdpa_kernel([attention, SDPBackend.MATH], set_priority=True):
        (actions,) = engine.sample(prepare(observation, task))
    return Chunk(actions[0].cpu().numpy())


def _beside_lerobot(
    name: str, device: torch.device, dtype: torch.dtype | None, lerobot_dtype: torch.dtype, words: Tensor
) -> _Compared:
    from lerobot.policies import prepare_observation_for_inference
    from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS

    from vlachunk.policies.lerobot.families import ADAPTERS
    from vlachunk.policies.lerobot.flow import FlowAdapter
    from vlachunk.policies.lerobot.weights import WeightConverter

    stored = dtype or torch.bfloat16
    policy = _random_policy(name, device, stored)
    adapter = ADAPTERS[name](policy)
    assert isinstance(adapter, FlowAdapter)
    adapter.cast(stored)
    converter = WeightConverter(device, dtype, owns=False)
    with torch.no_grad():
        network = adapter.network(converter)
    if lerobot_dtype != stored:
        policy.to(lerobot_dtype)
    # As their processors pad: SmolVLA to the longest, and pi0.5 to its limit.
    padding = 0 if SIZES[name].is_smolvla else SIZES[name].max_words - words.numel()
    padded = torch.nn.functional.pad(words, (0, padding))
    is_word = torch.arange(padded.numel())[None] < words.numel()
    prompt = {OBS_LANGUAGE_TOKENS: padded, OBS_LANGUAGE_ATTENTION_MASK: is_word}

    @torch.inference_mode()
    def lerobot_method(observation: SceneObservation, task: str) -> Chunk:
        frame = observation["pixels"] | {STATE: observation["agent_pos"]}
        batch = prepare_observation_for_inference(frame, device, task)
        actions = policy.predict_action_chunk(
            batch | {key: tensor.to(device) for key, tensor in prompt.items()}
        )
        return Chunk(actions[0].cpu().numpy())

    baseline = BenchMode(
        "LeRobot", with_tf32(lerobot_method, device), lerobot_stages(policy), is_baseline=True
    )
    return [baseline], network, partial(adapter.rows, 1)


def _random_policy(name: str, device: torch.device, dtype: torch.dtype) -> "PreTrainedPolicy":
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies import get_policy_class, make_policy_config
    from transformers.initialization import no_init_weights

    slots = [*CAMERAS, f"{IMAGE_PREFIX}unused"][: _SLOTS[name]]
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
    for key in [key for key, _ in policy.named_modules() if key.endswith("lm_head")]:
        policy.set_submodule(key, torch.nn.Identity())  # never read, so it need take no memory
    for weight in policy.parameters():
        weight.data.normal_(std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5)
        weight.data.copy_(weight.data.bfloat16())
    return policy


def relaxed_mode(predict: Predict, stages: TimedStages, refresh: int) -> BenchMode:
    """Return a mode whose calls make one audited request, and the drafted ones that its verdict allows."""

    def until_the_next_audit(observation: SceneObservation, task: str) -> Chunk:
        chunks = [predict(observation, task)]
        if chunks[-1].verdict == "passed":
            chunks += [predict(observation, task) for _ in range(refresh)]
        return _as_one(chunks)

    return BenchMode("relaxed (lossy)", until_the_next_audit, stages, is_lossy=True)


def untrained_draft(engine: FlowEngine, cameras: int, rows: int, joints: int) -> tuple[RunDraft, Auditor]:
    """Return a draft and an auditor that cost the most that trained ones can."""
    words = np.zeros(engine.network.backbone.embeddings.shape[1], np.float32)
    weights = FlowDraftNetwork(DraftSize(cameras, joints, len(words), rows, joints, _HIDDEN)).arrays()

    def guess(observation: SceneObservation, task: str) -> np.ndarray:
        views = resize_views(list(observation["pixels"].values()))
        return run_draft(weights, views, observation["agent_pos"], words)

    engine.prepare_audits(len(_LEVELS))
    layout = ChunkLayout(rows, joints, slice(0, None), EulerSchedule(STEPS))
    return guess, make_auditor(engine, layout, _LEVELS, 1.0, torch.ones(joints))


def best_case_mode(guess: RunDraft, auditor: Auditor, engine: FlowEngine, prepare: MakeRequest) -> BenchMode:
    """Return a mode in which every audit passes, for an untrained draft whose verdicts mean nothing."""

    def audit_and_drive(observation: SceneObservation, task: str) -> Chunk:
        def audit(context: PrefixCache) -> bool:
            auditor.residuals(context, guess(observation, task))
            return False

        list(engine.sample(prepare(observation, task), needs_steps=audit))
        guesses = [guess(observation, task) for _ in range(DEFAULT_REFRESH)]
        return Chunk(guesses[-1], passes=0, drafts=1 + DEFAULT_REFRESH)

    stages = {**engine_stages(engine), "audit": (auditor, "residuals")}
    return BenchMode("relaxed (lossy), if every audit passed", audit_and_drive, stages, is_lossy=True)


def measure_profile(
    name: str, guess: RunDraft, engine: FlowEngine, prepare: MakeRequest, query: Query
) -> Fields:
    """Return each stage's median ms. Encoding and the prefill are for one camera."""
    with engine.running():
        images, prompt, rows = engine.inputs(prepare(*query))
        tokens = engine.encode(images).clone()
        context = engine.network.prefill(tokens, prompt)
    _, count, steps = rows.pull.shape
    counts = [*(2**power for power in range(count.bit_length()) if 2**power < count), count]
    twice = rows.noise.expand(2, -1, -1), torch.ones(2)

    def timed(function: Callable[..., object], *arguments: object) -> None:
        with engine.running():
            function(*arguments)
            synchronize(engine.device)

    parts: dict[object, Callable[[], object]] = {
        "encode_ms": partial(timed, engine.encode, images),
        "prefill_ms": partial(timed, engine.prefill, tokens, prompt),
        "draft_ms": partial(guess, *query),
        **{
            row_count: partial(timed, engine.integrate, context, rows.part(0, row_count), [], 0)
            for row_count in counts
        },
        2 * count: partial(timed, engine.denoise, context, *twice),
    }
    ms = median_ms(parts, _MIN_CALLS)
    return {
        "decoder": name,
        "tokens": [*counts, 2 * count],
        "ms": [*(ms[row_count] / steps for row_count in counts), ms[2 * count]],
        **{key: ms[key] / len(images) for key in ("encode_ms", "prefill_ms")},
        "draft_ms": ms["draft_ms"],
    }


def _as_one(chunks: list[Chunk]) -> Chunk:
    """Merge chunks into one, as a lossy `BenchMode` reports them."""
    drafted = sum(chunk.drafted for chunk in chunks)
    return replace(chunks[-1], passes=len(chunks) - drafted, drafts=drafted)
