"""Any causal `transformers` model as a target: on the tuned decoder if that reproduces it, or as it is."""

import inspect
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from vlachunk.errors import CheckpointError, VlachunkError, logger
from vlachunk.files import Json
from vlachunk.models.devices import logits_agree
from vlachunk.models.kernels.backend import Backend, LayerWeights
from vlachunk.models.linear import KERNELS, TOKEN_ROWS, Linear, packs
from vlachunk.models.llama import Llama, LlamaShape
from vlachunk.models.target import LlamaTarget
from vlachunk.speculation.costs import MAX_MEASURED_TOKENS, CostCurve
from vlachunk.speculation.depth import measure_costs
from vlachunk.speculation.types import Target

_TUNED_TYPES = ("llama", "mistral", "qwen2")
_STATIC_ROPES = ("default", "linear", "llama3")
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "n_positions", "seq_length")
MODES = ("batched", "row by row", "uncached")
"""Fastest first. A model runs in the first that reproduces its own logits."""

_PROBE_TOKENS = 9

type _Layers = list[tuple[Tensor, Tensor]]  # a layer's keys and values, [rows, heads, columns, size]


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
        """The cost of a pass in seconds, which is measured on first use."""
        limit = min(self.context or MAX_MEASURED_TOKENS, MAX_MEASURED_TOKENS)
        return measure_costs(self.target(1, limit), limit, self.pads)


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


def read_model_config(folder: Path, trust_remote_code: bool = False) -> PreTrainedConfig:
    if not (folder / "config.json").is_file():
        raise CheckpointError(f"{folder} has no config.json, so it is not a `transformers` model.")
    with reading("config", folder):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if config.is_encoder_decoder:
        raise CheckpointError(f"{folder} holds an encoder-decoder ({config.model_type}), not a causal model.")
    return config


def load_decoder(
    folder: Path,
    config: PreTrainedConfig,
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
            target = partial(LlamaTarget, model)
            context = _context(config)
            token_bytes = cache_bytes * dtype.itemsize
            return Decoder("tuned", target, shape.vocab_size, context, device, parameters, token_bytes)
        load = partial(load_transformers, folder, device, dtype, trust_remote_code)
        return _adapt(load, parameters, kernel)


def load_transformers(
    folder: Path, device: torch.device, dtype: torch.dtype, trust_remote_code: bool = False
) -> PreTrainedModel:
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


def require_every_tensor(found: Json, folder: Path) -> None:
    """Check the loading info of `from_pretrained`, which fills missing tensors at random."""
    if lacking := sorted({*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}):
        raise CheckpointError(
            f"In {folder}, these tensors are missing or misshapen: {', '.join(lacking[:8])}."
        )


def tuned_shape(config: PreTrainedConfig) -> LlamaShape | None:
    """Return the config's shape, or None unless the tuned decoder computes exactly what it describes."""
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


def _adapt(load: Callable[[], PreTrainedModel], parameters: int, kernel: str) -> Decoder:
    model = load()
    expected = probe_logits(model)
    mode = choose_mode(model, expected)
    if mode is None:
        raise CheckpointError(f"{type(model).__name__} does not give the same logits twice.")
    if mode == "uncached":
        logger.warning(
            f"{type(model).__name__}'s state cannot roll back, so each pass rereads the whole text."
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


def _context(config: PreTrainedConfig) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, the rotations depend on where a pass ends, so a draft would change the tokens.
        return rope["original_max_position_embeddings"]
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def _stored_tensors(folder: Path) -> dict[str, tuple[Path, tuple[int, ...]]]:
    """Return each tensor's file and shape."""
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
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
    """Return a reader of tensors, or None unless the files hold exactly those of the tuned decoder."""
    shares_head = tied and "lm_head.weight" not in stored
    aliases = {"lm_head.weight": "model.embed_tokens.weight"} if shares_head else {}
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


class _Place(NamedTuple):
    """Where a row lies in the cache that its last pass returned."""

    layers: _Layers
    line: int
    first_column: int


class TransformersTarget:
    """A `transformers` model as a target. It aligns the rows' caches on the right, as `generate` does.

    The cache keeps every position even of a sliding window, whose mask is the model's, so it can roll back.
    """

    def __init__(self, model: PreTrainedModel, rows: int, mode: str = MODES[0]) -> None:
        self._model = model
        self._mode = mode
        self._takes = set(inspect.signature(model.forward).parameters)
        self._tokens: list[list[int]] = [[] for _ in range(rows)]
        self._places: dict[int, _Place] = {}

    @torch.inference_mode()
    def score(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Run one pass. The features are empty, since architectures keep them in no common place."""
        feeds = list(zip(rows, tokens, last, strict=True))
        if self._mode == "uncached":
            logits = [self._uncached([*self._tokens[row], *feed])[-count:] for row, feed, count in feeds]
        elif self._mode == "row by row":
            logits = [self._cached([row], [feed], [count])[0] for row, feed, count in feeds]
        else:
            logits = self._cached(rows, tokens, last)
        for row, feed, _ in feeds:
            self._tokens[row] += feed
        return logits, [row_logits[:, :0] for row_logits in logits]

    def rollback(self, row: int, length: int) -> None:
        del self._tokens[row][length:]

    def _uncached(self, tokens: list[int]) -> Tensor:
        return self._model(input_ids=self._tensor([tokens]), use_cache=False).logits[0]

    def _cached(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> list[Tensor]:
        lengths = [len(self._tokens[row]) for row in rows]
        counts = [len(feed) for feed in tokens]
        past = max(lengths)
        width = max(counts)
        starts = self._tensor(lengths)[:, None]
        sizes = self._tensor(counts)[:, None]
        columns = torch.arange(-past, width, device=starts.device)
        optional = {
            "position_ids": starts + columns[past:].minimum(sizes - 1),
            "logits_to_keep": max(width - count + wanted for count, wanted in zip(counts, last, strict=True)),
        }
        cache = self._line_up(rows, lengths)
        logits = self._model(
            input_ids=self._tensor([[*feed, *[0] * (width - len(feed))] for feed in tokens]),
            attention_mask=(columns >= -starts).long(),
            **{"cache" if "cache" in self._takes else "past_key_values": cache},
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self._takes},
        ).logits
        layers = [(layer.keys, layer.values) for layer in cache.layers]
        for line, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            self._places[row] = _Place(layers, line, past - length)
        ends = [logits.shape[1] - width + count for count in counts]
        return [logits[line, end - n : end] for line, (end, n) in enumerate(zip(ends, last, strict=True))]

    def _line_up(self, rows: Sequence[int], lengths: list[int]) -> Any:
        cache = DynamicCache()
        past = max(lengths)
        if not past:
            return cache
        filled = self._places[rows[lengths.index(past)]]
        places = [self._places[row] if n else filled for row, n in zip(rows, lengths, strict=True)]
        in_line = len(filled.layers[0][0]) == len(rows) and all(
            place.layers is filled.layers and (place.line, place.first_column) == (line, past - length)
            for line, (place, length) in enumerate(zip(places, lengths, strict=True))
        )

        def gather(layer: int, part: int) -> Tensor:
            if in_line:
                return filled.layers[layer][part][:, :, :past]
            parts = [layers[layer][part][line] for layers, line, _ in places]
            spans = zip(parts, (place.first_column for place in places), lengths, strict=True)
            padded = [pad(cache.narrow(1, at, count), (0, 0, past - count, 0)) for cache, at, count in spans]
            return torch.stack(padded)

        for layer in range(len(filled.layers)):
            keys = gather(layer, 0)
            values = gather(layer, 1)
            cache.update(keys[:, :, :0], values[:, :, :0], layer)  # given them whole, it would copy them
            cache.layers[layer].keys = keys
            cache.layers[layer].values = values
        return cache

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, device=self._model.device)


def probe_logits(model: PreTrainedModel) -> Tensor:
    """Return the model's own logits [tokens, vocabulary] for a short text, to check faster paths against."""
    tokens = _probe_tokens(model)
    with torch.inference_mode():
        logits = TransformersTarget(model, 1, "uncached").score([0], [tokens], [len(tokens)])[0][0]
        start = TransformersTarget(model, 1, "uncached").score([0], [tokens[:3]], [3])[0][0]
    if not logits.isfinite().all():
        raise CheckpointError("The model's logits are NaN or infinite; its weights are damaged.")
    if not logits_agree(start, logits[:3], model.dtype):
        raise CheckpointError(
            f"{type(model).__name__} is not causal: a token's logits depend on later tokens."
        )
    return logits


def choose_mode(model: PreTrainedModel, expected: Tensor) -> str | None:
    """Return the fastest mode that gives `expected` through uneven rows and a rollback, if any does."""
    tokens = _probe_tokens(model)
    for mode in MODES:
        target = TransformersTarget(model, 2, mode)
        try:
            target.score([0, 1], [[*tokens[:2], 0, 0], tokens[:7]], [1, 1])
            target.rollback(0, 2)
            first, second = target.score([0, 1], [tokens[2:6], tokens[7:9]], [4, 2])[0]
            (third,) = target.score([0], [tokens[6:7]], [1])[0]
        except Exception as error:  # each architecture refuses in its own way
            logger.debug("%s cannot run %s: %r", type(model).__name__, mode, error)
            continue
        if logits_agree(torch.cat([first, third, second]), expected[2:9], model.dtype):
            return mode
    return None


def pack_linears(model: nn.Module, kernel: str) -> None:
    """Put the large linear layers on the flat-cost kernels. Check the logits afterwards."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D):
                weight = child.get_parameter("weight").detach()
                bias = getattr(child, "bias", None)
                if packs(weight, weight.dtype):
                    matrix = weight if isinstance(child, nn.Linear) else weight.T
                    biases = None if bias is None else [bias.detach()]
                    linear = Backend(weight.dtype, kernel).linear(LayerWeights([matrix], biases, TOKEN_ROWS))
                    setattr(parent, name, _PackedModule(linear, weight))


class _PackedModule(nn.Module):
    def __init__(self, linear: Linear, like: Tensor) -> None:
        super().__init__()
        self._linear = linear
        # Some models ask a weight for its dtype. One that computes with it gets NaN, and fails the check.
        self.weight = like.new_full((), torch.nan).expand(like.shape)

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])


def _probe_tokens(model: PreTrainedModel) -> list[int]:
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, (_PROBE_TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()
