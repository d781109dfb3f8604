"""All that could change a policy's chunk: its structure, its weights, and its owner's code."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from types import CodeType, FunctionType

import torch
import xxhash
from torch import Tensor, nn

_SCALARS = (bool, int, float, str, type(None), torch.dtype)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_MAX_LISTED = 16  # values of a tensor that is a plain attribute
_CHECKSUMS = 509  # a prime, so that rows or columns that change places change their sums too
_INFERENCE_METHODS = (
    *("select_action", "predict_action_chunk", "_get_action_chunk"),
    *("_prepare_batch", "prepare_images", "_preprocess_images"),
)


class PolicyParts:
    """A policy's layers and tensors by name, listed once, as each walk through it takes milliseconds."""

    def __init__(self, policy: nn.Module) -> None:
        self.policy = policy
        modules = list(policy.named_modules())
        # torch.compile's wrappers compute nothing.
        self.layers = [(name, module) for name, module in modules[1:] if "_orig_mod" not in module._modules]
        tensors: dict[int, tuple[str, Tensor]] = {}  # by id, as layers may share one
        for prefix, module in modules:
            for name, tensor in chain(module._parameters.items(), module._buffers.items()):
                if tensor is not None:
                    tensors.setdefault(id(tensor), (f"{prefix}.{name}".lstrip("."), tensor))
        self.tensors = list(tensors.values())


def structure_of(parts: PolicyParts) -> list[object]:
    """Describe its layers and code. The `repr` is the same in every process, apart from `code_key`."""
    modules = [module for _, module in parts.layers]
    return [
        [(type(module), _attributes(module)) for module in modules],
        [(tensor.shape, tensor.dtype, tensor.device) for _, tensor in parts.tensors],
        list(_code_of({type(module).__module__ for module in (parts.policy, *modules)})),
    ]


def code_key(structure: object) -> object:
    """Return a structure with each function's code in place of its address."""
    if isinstance(structure, CodeType):
        return structure.co_qualname, structure.co_code, structure.co_names, code_key(structure.co_consts)
    if isinstance(structure, list | tuple):
        return list(map(code_key, structure))
    return sorted(map(repr, structure)) if isinstance(structure, frozenset) else structure


def addresses_of(parts: PolicyParts) -> list[int]:
    """Return the memory address of each tensor."""
    return [tensor.data_ptr() for _, tensor in parts.tensors]


def weights_digest(parts: PolicyParts, skipped: Sequence[str] = ()) -> str:
    """Hash the values of all tensors whose names contain nothing that is `skipped`.

    torch's version counters will not do, as they miss writes through `.data` or by a fused optimizer.
    """
    tensors = [tensor.detach() for name, tensor in parts.tensors if not any(part in name for part in skipped)]
    checksums = [_checksums(tensor) for tensor in tensors if not tensor.is_cpu]
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    if checksums:
        on_host.append(torch.cat(checksums).cpu())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        digests = pool.map(xxhash.xxh3_128_digest, [_bytes(tensor).numpy() for tensor in on_host])
        return xxhash.xxh3_128_hexdigest(b"".join(digests))


def rounded_digest(values: Tensor) -> bytes:
    """Hash a tensor so that neither its device nor a cast between float32 and bfloat16 changes the result."""
    return xxhash.xxh3_128_digest(_bytes(values.detach().to("cpu", torch.bfloat16)).numpy())


def hooks_of(parts: PolicyParts) -> list[tuple[str, object]]:
    """List each forward hook, with the name of its module."""
    shared = torch.nn.modules.module
    everywhere = chain(shared._global_forward_pre_hooks.values(), shared._global_forward_hooks.values())
    hooks: list[tuple[str, object]] = [("every module", hooks) for hooks in everywhere]
    for name, module in parts.layers:
        module_hooks = chain(module._forward_pre_hooks.values(), module._forward_hooks.values())
        hooks += [(name, hooks) for hooks in module_hooks]
    return hooks


def describe_custom_code(parts: PolicyParts) -> str | None:
    """Describe any code that the owner has put into the policy and the engine would skip, or return None."""
    for place, _ in hooks_of(parts):  # even one that ignores its arguments may change the model
        return f"{place} has a forward hook"
    for key, tensor in parts.tensors:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_sparse or tensor.is_meta:
            return f"{key} is not an ordinary tensor"
    for kind in type(parts.policy).__mro__:
        if kind.__module__.startswith("lerobot."):
            break
        if name := next(filter(vars(kind).__contains__, _INFERENCE_METHODS), None):
            return f"{kind.__name__} has its own {name}"
    if name := next(filter(vars(parts.policy).__contains__, _INFERENCE_METHODS[2:]), None):
        return f"its {name} was replaced"
    for place, module in parts.layers:
        if module.training:
            return f"{place} is in training mode"
        for name in vars(module).keys() - _OF_EVERY_MODULE:
            if callable(value := vars(module)[name]) and _replaces_method(module, name, value):
                return f"{place}.{name} was replaced"
    return None


def _replaces_method(module: nn.Module, name: str, value: object) -> bool:
    """Return whether a value replaces a method. torch.compile's wrapper does not, as it computes the same."""
    method = getattr(type(module), name, None)
    wrapped = getattr(value, "_torchdynamo_orig_callable", value)
    return isinstance(method, FunctionType) and getattr(wrapped, "__func__", None) is not method


def _attributes(module: nn.Module) -> list[tuple[str, object]]:
    """List a module's plain attributes, such as a norm's epsilon."""
    attributes = vars(module)
    return [(name, _snapshot(attributes[name])) for name in sorted(attributes.keys() - _OF_EVERY_MODULE)]


def _snapshot(value: object) -> object:
    """Return a copy of a simple value, and None for anything else."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, list | tuple | dict):
        return list(map(_snapshot, value.items() if isinstance(value, dict) else value))
    if isinstance(value, Tensor) and value.is_cpu and value.numel() <= _MAX_LISTED:
        return value.tolist()
    return None


def _code_of(module_names: set[str]) -> Iterator[tuple[CodeType, object]]:
    """Yield the code of the functions and methods in these Python modules, which may have been patched."""
    for name in sorted(module_names & sys.modules.keys()):
        for member in list(vars(sys.modules[name]).values()):
            is_own_class = isinstance(member, type) and member.__module__ == name
            for function in vars(member).values() if is_own_class else [member]:
                while isinstance(function, FunctionType):
                    yield function.__code__, _snapshot(function.__defaults__)
                    function = vars(function).get("__wrapped__")


def _bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(-1).view(torch.uint8)


def _checksums(values: Tensor) -> Tensor:
    """Return checksums of a tensor's bits, computed on its own device."""
    raw = _bytes(values)
    words = raw.view(torch.int32) if len(raw) % 4 == 0 and raw.storage_offset() % 4 == 0 else raw
    whole = len(words) // _CHECKSUMS * _CHECKSUMS
    sums = words[:whole].view(-1, _CHECKSUMS).sum(0, dtype=words.dtype)
    return torch.cat([sums, words[whole:]]).view(torch.uint8)
