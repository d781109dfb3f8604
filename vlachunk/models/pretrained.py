"""A `transformers` folder, loaded into the tuned decoder if that reproduces it, else the adapter."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from vlachunk.errors import CheckpointError, VlachunkError
from vlachunk.models.general import TransformersTarget, choose_mode, pack_linears, probe_logits
from vlachunk.models.linear import KERNELS
from vlachunk.models.llama import Llama, LlamaShape
from vlachunk.models.target import LlamaTarget
from vlachunk.speculation.costs import MOST_MEASURED_TOKENS, CostCurve, measure_costs
from vlachunk.speculation.protocols import Target

_TUNED_TYPES = ("llama", "mistral", "qwen2")
_STATIC_ROPES = ("default", "linear", "llama3")
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "n_positions", "seq_length")
_log = logging.getLogger("vlachunk")


@dataclass(frozen=True)
class Decoder:
    """A language model, ready for the speculative core."""

    backend: str  # "tuned", or "transformers, " and the adapter's mode
    target: Callable[[int, int], Target]  # from the rows, and the most tokens in one
    vocabulary: int  # rows of the output head, which may outnumber the tokenizer's tokens
    context: int | None  # the most tokens in a sequence, if the model has a limit
    device: torch.device
    parameters: int
    cache_bytes: int = 0  # set aside at the start, for each token of each row
    pads: bool = False  # whether every row of a pass costs as much as the longest

    @cached_property
    def pass_s(self) -> CostCurve:
        """Measured on first use."""
        most = min(self.context or MOST_MEASURED_TOKENS, MOST_MEASURED_TOKENS)
        return measure_costs(self.target(1, most), most, self.pads)


@contextmanager
def reading(what: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except VlachunkError:
        raise
    except Exception as error:  # transformers, tokenizers and safetensors share no base class
        if "trust_remote_code" in str(error):
            raise CheckpointError(
                f"{folder} needs its own code to load its {what}. If you have read and trust that code, "
                "pass trust_remote_code=True (--trust-remote-code)."
            ) from error
        reason = str(error).strip().partition("\n")[0] or repr(error)
        raise CheckpointError(f"Cannot read the {what} in {folder}: {reason}") from error


def read_model_config(folder: Path, trust_remote_code: bool = False) -> Any:
    if not (folder / "config.json").is_file():
        raise CheckpointError(f"{folder} has no config.json, so it is not a `transformers` model.")
    with reading("config", folder):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if config.is_encoder_decoder:
        raise CheckpointError(f"{folder} holds an encoder-decoder ({config.model_type}), not a causal model.")
    return config


def load_decoder(
    folder: Path,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    kernel: str = KERNELS[0],
) -> Decoder:
    with reading("weights", folder):
        stored = _stored_tensors(folder)
        parameters = sum(math.prod(size) for _, size in stored.values())
        shape = None if trust_remote_code and hasattr(config, "auto_map") else tuned_shape(config)
        if shape and (weight := _weight_reader(stored, shape, config.tie_word_embeddings)):
            model = Llama(shape, weight, device, dtype, kernel)
            cache_bytes = 2 * shape.num_hidden_layers * shape.num_key_value_heads * shape.head_size
            target, context = partial(LlamaTarget, model), _context(config)
            return Decoder(
                "tuned", target, shape.vocab_size, context, device, parameters, cache_bytes * dtype.itemsize
            )
        return _adapt(
            partial(load_transformers, folder, device, dtype, trust_remote_code), parameters, kernel
        )


def load_transformers(
    folder: Path, device: torch.device, dtype: torch.dtype, trust_remote_code: bool = False
) -> Any:
    model, found = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they can be named below
    )
    require_every_tensor(found, folder)
    return model.to(device).eval().requires_grad_(False)


def require_every_tensor(found: Any, folder: Path) -> None:
    """`found` is the loading info of `from_pretrained`, which fills what it lacks at random."""
    if lacking := sorted({*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}):
        raise CheckpointError(
            f"In {folder}, these tensors are missing or misshapen: {', '.join(lacking[:8])}."
        )


def tuned_shape(config: Any) -> LlamaShape | None:
    """None unless the tuned decoder computes just what this config describes."""
    if (
        config.model_type not in _TUNED_TYPES
        or config.hidden_act != "silu"
        or config.rope_parameters["rope_type"] not in _STATIC_ROPES
        or config.rope_parameters.get("partial_rotary_factor", 1) != 1
        or not getattr(config, "is_causal", True)
        or any(
            getattr(config, name, None)
            for name in ("attention_bias", "mlp_bias", "sliding_window", "quantization_config")
        )
    ):
        return None
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    return LlamaShape(
        config.vocab_size,
        config.hidden_size,
        config.intermediate_size,
        config.num_hidden_layers,
        config.num_attention_heads,
        config.num_key_value_heads,
        rms_norm_eps=config.rms_norm_eps,
        head_dim=getattr(config, "head_dim", None),
        qkv_bias=config.model_type == "qwen2",
        rope_frequencies=tuple(LlamaRotaryEmbedding(config).inv_freq.tolist()),
    )


def _adapt(load: Callable[[], Any], parameters: int, kernel: str) -> Decoder:
    model = load()
    expected = probe_logits(model)
    mode = choose_mode(model, expected)
    if mode is None:
        raise CheckpointError(f"{type(model).__name__} does not give the same logits twice.")
    if mode == "uncached":
        _log.warning(
            "%s's state cannot roll back, so each pass rereads the whole text.", type(model).__name__
        )
    elif kernel != "dense":
        pack_linears(model, kernel)
        if choose_mode(model, expected) != mode:
            del model
            model = load()
    return Decoder(
        f"transformers, {mode}",
        lambda rows, _: TransformersTarget(model, rows, mode),
        expected.shape[1],
        _context(model.config.get_text_config()),
        model.device,
        parameters,
        pads=mode == "batched",
    )


def _context(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, the rotations depend on where a pass ends, so a draft would change the tokens.
        return rope["original_max_position_embeddings"]
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def _stored_tensors(folder: Path) -> dict[str, tuple[Path, tuple[int, ...]]]:
    """Each tensor's file and shape."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        paths = {single}
    elif index.is_file():
        paths = {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
    else:
        raise CheckpointError(f"{folder} has no {single.name}. Weights in a pickle are never loaded.")
    stored: dict[str, tuple[Path, tuple[int, ...]]] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            stored |= {name: (path, tuple(file.get_slice(name).get_shape())) for name in file.keys()}  # noqa: SIM118
    return stored


def _weight_reader(
    stored: dict[str, tuple[Path, tuple[int, ...]]], shape: LlamaShape, tied: bool
) -> Callable[[str], Tensor] | None:
    """None unless the files hold just the tensors that the tuned decoder takes."""
    aliases = (
        {"lm_head.weight": "model.embed_tokens.weight"} if tied and "lm_head.weight" not in stored else {}
    )
    found = {name: size for name, (_, size) in stored.items() if not name.endswith("rotary_emb.inv_freq")}
    if found != {name: size for name, size in shape.weight_shapes().items() if name not in aliases}:
        return None

    def weight(name: str) -> Tensor:
        name = aliases.get(name, name)
        # Opened for each tensor, so that the pages already read do not stay resident.
        with safe_open(stored[name][0], "pt") as file:
            tensor = file.get_tensor(name)
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise CheckpointError(f"The tensor {name} in {stored[name][0]} is NaN or infinite.")
        return tensor

    return weight
