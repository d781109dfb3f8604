"""A policy's flow engine, given out only if its chunk is LeRobot's, and all that could change that."""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch
import xxhash
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS
from torch import Tensor, nn

from vlachunk.errors import logger
from vlachunk.files import remembered
from vlachunk.models.devices import rounds_float32_products
from vlachunk.models.kernels.int16 import cpu_description
from vlachunk.policies.flow.engine import FlowEngine
from vlachunk.policies.lerobot.flow import FlowAdapter
from vlachunk.policies.lerobot.weights import UnsupportedModelError, WeightConverter, free_weights, in_float32
from vlachunk.spec import Shape
from vlachunk.types import STATE

# The most that rounding explains: a root mean square, as a share of the actions' own.
_TOLERANCES = {"float32": 1e-3, "tf32": 0.02, "int16": 0.02, "bfloat16": 0.05}
_WORDS = 9
_PADDING = 2
_LOWEST_IDS = 100
_SCALARS = (bool, int, float, str, type(None), torch.dtype)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_MOST_LISTED = 16  # values of a tensor that is a plain attribute
_CHECKSUMS = 509  # a prime, so that rows or columns that change places change their sums too
# The engine reads the embeddings where they lie, and nothing reads the heads.
_NEVER_COPIED = ("embed_tokens.weight", "lm_head.weight")
_INFERENCE_METHODS = (
    *("select_action", "predict_action_chunk", "_get_action_chunk"),
    *("_prepare_batch", "prepare_images", "_preprocess_images"),
)


def checked_engine(
    adapter: FlowAdapter, converter: WeightConverter, cameras: Mapping[str, Shape] | None = None
) -> FlowEngine:
    """`cameras` gives frame sizes [H, W, ...] by the policy's keys, and defaults to its config's.

    torch's generator is left as it is. On a CPU, the verdict is kept for the next process.
    """
    adapter.require_known_settings()
    frames = cameras or _listed_cameras(adapter)
    built: list[FlowEngine] = []

    def compare() -> bytes:
        engine, mismatch = _compared(adapter, converter, frames)
        built.append(engine)
        return mismatch.encode()

    with _declining("the comparison with LeRobot's code failed"), _with_default_modes(converter.device):
        # On a GPU the comparison is quick, and its chunk captures the graphs.
        is_kept = converter.device.type == "cpu" and not hooks_of(adapter.policy)
        mismatch = remembered("check", _key(adapter, converter, frames), compare) if is_kept else compare()
        if mismatch:
            raise UnsupportedModelError(mismatch.decode())
        return built[0] if built else unchecked_engine(adapter, converter, fixed_shapes=False)


def unchecked_engine(adapter: FlowAdapter, converter: WeightConverter, fixed_shapes: bool) -> FlowEngine:
    with _with_default_modes(converter.device):
        network = adapter.network(converter)
    if converter.owns:
        free_weights(adapter.policy)
    return FlowEngine(network, converter.device, fixed_shapes)


def warn_of_plain(kind: str, why: object) -> None:
    logger.warning(f"This {kind} policy runs plain, on LeRobot's own code: {why}.")


def _compared(
    adapter: FlowAdapter, converter: WeightConverter, cameras: Mapping[str, Shape]
) -> tuple[FlowEngine, str]:
    """The engine, and what is wrong with its chunk, if anything."""
    batch, sampling = _trial(adapter, cameras)
    with in_float32(adapter.policy), torch.compiler.set_stance("force_eager"):
        copies = {key: each.clone() for key, each in batch.items()}
        expected = type(adapter.policy).predict_action_chunk(adapter.policy, copies, **sampling)
    engine = unchecked_engine(adapter, converter, fixed_shapes=converter.device.type == "cuda")
    *_, last = engine.sample(adapter.request(batch, **sampling), adapter.config.chunk_size // 2)
    apart = float((adapter.actions(last) - expected).norm() / expected.norm().clamp(min=1e-6))
    precisions = [each.precision for each in engine.network.kernels]
    precisions += ["tf32"] if rounds_float32_products() else []
    if apart <= max(_TOLERANCES[each] for each in precisions):
        return engine, ""
    return engine, f"the engine's chunk differs from LeRobot's by {apart:.2g} of its size"


def _key(adapter: FlowAdapter, converter: WeightConverter, cameras: Mapping[str, Shape]) -> object:
    """All that a verdict depends on."""
    policy = adapter.policy
    stored = sorted({each.dtype for each in policy.parameters()}, key=str)
    return (
        code_key(structure_of(adapter)),
        weights_digest(policy),
        adapter.steps,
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


def _listed_cameras(adapter: FlowAdapter) -> dict[str, Shape]:
    features = adapter.config.image_features
    keys = [key for key in features if "empty_camera" not in key] or features
    return {key: features[key].shape[1:] for key in keys}


def _trial(adapter: FlowAdapter, cameras: Mapping[str, Shape]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Random inputs, with padding, and with RTC's prefix if that is on."""
    config = adapter.config
    rng = torch.Generator().manual_seed(0)
    batch = {key: torch.rand(1, 3, *shape[:2], generator=rng) for key, shape in cameras.items()}
    batch[STATE] = torch.rand(1, config.max_state_dim, generator=rng)
    batch[OBS_LANGUAGE_TOKENS] = torch.randint(_LOWEST_IDS, (1, _WORDS + _PADDING), generator=rng)
    batch[OBS_LANGUAGE_ATTENTION_MASK] = torch.arange(_WORDS + _PADDING)[None] < _WORDS
    drawn = torch.randn(2, 1, config.chunk_size, config.max_action_dim, generator=rng)
    noise, earlier = drawn.to(adapter.device)
    prefix = {"prev_chunk_left_over": earlier[:, : (config.chunk_size + 1) // 2], "inference_delay": 1}
    on_device = {key: each.to(adapter.device) for key, each in batch.items()}
    return on_device, {"noise": noise} | (prefix if adapter.rtc else {})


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


def structure_of(adapter: FlowAdapter) -> list[object]:
    """Its settings, layers and code. The `repr` is the same in every process, apart from `code_key`."""
    modules = list(adapter.policy.model.modules())
    return [
        adapter.fixed_settings(),
        [(type(module), _attributes(module)) for module in modules],
        [(each.shape, each.dtype, each.device) for _, each in _tensors(adapter.policy)],
        list(_code_of({type(each).__module__ for each in (adapter.policy, *modules)})),
    ]


def code_key(structure: object) -> object:
    """With each function's code spelt out, in place of its address."""
    if isinstance(structure, CodeType):
        return structure.co_qualname, structure.co_code, structure.co_names, code_key(structure.co_consts)
    if isinstance(structure, list | tuple):
        return list(map(code_key, structure))
    return sorted(map(repr, structure)) if isinstance(structure, frozenset) else structure


def places_of(policy: nn.Module) -> list[int]:
    """Where its tensors lie in memory."""
    return [each.data_ptr() for _, each in _tensors(policy)]


def weights_digest(policy: nn.Module) -> str:
    """Of the values themselves, as torch does not count writes through `.data` or by a fused optimizer."""
    tensors = [each.detach() for name, each in _tensors(policy) if not name.endswith(_NEVER_COPIED)]
    checksums = [_checksums(each) for each in tensors if not each.is_cpu]
    on_host = [each for each in tensors if each.is_cpu]
    if checksums:
        on_host.append(torch.cat(checksums).cpu())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        digests = pool.map(xxhash.xxh3_128_digest, [_bytes(each).numpy() for each in on_host])
        return xxhash.xxh3_128_hexdigest(b"".join(digests))


def hooks_of(policy: nn.Module) -> list[tuple[str, object]]:
    """Each hook on a forward pass, after the name of its module."""
    shared = torch.nn.modules.module
    everywhere = chain(shared._global_forward_pre_hooks.values(), shared._global_forward_hooks.values())
    hooks: list[tuple[str, object]] = [("every module", each) for each in everywhere]
    for name, module in policy.get_submodule("model").named_modules(prefix="model"):
        own = chain(module._forward_pre_hooks.values(), module._forward_hooks.values())
        hooks += [(name, each) for each in own]
    return hooks


def owners_code(policy: nn.Module) -> str | None:
    """Code that the policy's owner has put into it, and that the engine would skip."""
    for place, hook in hooks_of(policy):
        if _reads_its_arguments(hook):
            return f"{place} has a forward hook"
    for key, each in _tensors(policy):
        if type(each) not in (Tensor, nn.Parameter) or each.is_sparse or each.is_meta:
            return f"{key} is not an ordinary tensor"
    for kind in type(policy).__mro__:
        if kind.__module__.startswith("lerobot."):
            break
        if name := next(filter(vars(kind).__contains__, _INFERENCE_METHODS), None):
            return f"{kind.__name__} has its own {name}"
    if name := next(filter(vars(policy).__contains__, _INFERENCE_METHODS[2:]), None):
        return f"its {name} was replaced"
    for place, module in policy.get_submodule("model").named_modules(prefix="model"):
        for name in vars(module).keys() - _OF_EVERY_MODULE:
            if callable(value := vars(module)[name]) and _replaces_method(module, name, value):
                return f"{place}.{name} was replaced"
    return None


def _replaces_method(module: nn.Module, name: str, value: object) -> bool:
    """torch.compile's wrapper does not count, as it computes the same."""
    method = getattr(type(module), name, None)
    wrapped = getattr(value, "_torchdynamo_orig_callable", value)
    return isinstance(method, FunctionType) and getattr(wrapped, "__func__", None) is not method


def _reads_its_arguments(hook: object) -> bool:
    """One that does not, such as a timer or a counter, neither sees nor steers the values."""
    if not isinstance(hook, FunctionType):
        return True
    arguments = inspect.signature(hook, follow_wrapped=False).parameters.keys()
    used = (each.argval for each in dis.get_instructions(hook))
    return any(name in arguments for each in used for name in (each if isinstance(each, tuple) else [each]))


def _tensors(policy: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(policy.named_parameters(), policy.named_buffers())


def _attributes(module: nn.Module) -> list[tuple[str, object]]:
    """Such as a norm's epsilon, or whether an adapter is on."""
    attributes = vars(module)
    return [(name, _plain(attributes[name])) for name in sorted(attributes.keys() - _OF_EVERY_MODULE)]


def _plain(value: object) -> object:
    """A copy of simple values, and None for anything else."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, list | tuple | dict):
        return list(map(_plain, value.items() if isinstance(value, dict) else value))
    if isinstance(value, Tensor) and value.is_cpu and value.numel() <= _MOST_LISTED:
        return value.tolist()
    return None


def _code_of(module_names: set[str]) -> Iterator[tuple[CodeType, object]]:
    """The functions and methods in these Python modules, any of which may have been patched."""
    for name in sorted(module_names & sys.modules.keys()):
        for member in list(vars(sys.modules[name]).values()):
            is_own_class = isinstance(member, type) and member.__module__ == name
            for function in vars(member).values() if is_own_class else [member]:
                while isinstance(function, FunctionType):
                    yield function.__code__, _plain(function.__defaults__)
                    function = vars(function).get("__wrapped__")


def _bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(-1).view(torch.uint8)


def _checksums(values: Tensor) -> Tensor:
    """Sums of its bits, as bytes, which are worked out on its own device."""
    raw = _bytes(values)
    words = raw.view(torch.int32) if len(raw) % 4 == 0 and raw.storage_offset() % 4 == 0 else raw
    whole = len(words) // _CHECKSUMS * _CHECKSUMS
    sums = words[:whole].view(-1, _CHECKSUMS).sum(0, dtype=words.dtype)
    return torch.cat([sums, words[whole:]]).view(torch.uint8)
