"""The layers of LeRobot's policies, converted to those of our backends."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlachunk.errors import VlachunkError
from vlachunk.models.devices import allows_tf32_matmuls, float32_convolutions
from vlachunk.models.kernels.backend import (
    Activated,
    Activation,
    Backend,
    ConvolutionWeights,
    GroupNorm,
    LayerWeights,
    Norm,
)
from vlachunk.models.kernels.choice import choose_backend
from vlachunk.models.linear import Linear, Stored
from vlachunk.policies.flow.network import DecoderLayer, Heads, LanguageModel, TimeInInput, VisionLayer
from vlachunk.policies.stages import StageRunner

_MIN_SHARED = 2**24  # weights in one matmul, such as those of pi0's language model
_GATES = ("silu", "gelu_pytorch_tanh")  # the activations that every backend can gate with


class UnsupportedModelError(VlachunkError):
    """Why the engine does not run a policy, whose own code then does."""


class Part(NamedTuple):
    """A part of a network, such as its vision tower, whose layers have one backend and size of input."""

    backend: Backend
    rows: int  # in a usual input

    @property
    def precise(self) -> "Part":
        """The same part on the backend for layers that are sensitive to rounding."""
        return self._replace(backend=self.backend.precise)


class _Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class WeightConverter:
    """Converts a policy's layers. If it `owns` the policy, it frees LeRobot's matrices as it goes."""

    device: torch.device
    dtype: torch.dtype | None  # None rounds no more than LeRobot does
    owns: bool
    backend: Backend | None = None  # in place of the fastest

    @property
    def allows_tf32(self) -> bool:
        return self.dtype != torch.float32

    def part(self, stored: torch.dtype, rows: int) -> Part:
        return Part(self.backend or choose_backend(self.device, stored, self.dtype), rows)

    def backend_for_convolutions(self, policy: nn.Module) -> Backend:
        """Return the backend for a whole ACT or Diffusion policy."""
        if any(weight.dtype != torch.float32 for weight in policy.parameters()):
            raise UnsupportedModelError("its weights are not float32")
        return self.backend or choose_backend(self.device, torch.float32, self.dtype, has_convolutions=True)

    def runner(self, fixed_shapes: bool) -> StageRunner:
        return StageRunner(self.device, fixed_shapes, self.allows_tf32)

    def precision(self, backend: Backend) -> str:
        """Name the coarsest rounding on this backend, which for float32 on a GPU is usually TF32."""
        runs_tf32 = self.device.type == "cuda" and self.allows_tf32
        is_tf32 = backend.precision == "float32" and (runs_tf32 or allows_tf32_matmuls())
        return "tf32" if is_tf32 else backend.precision

    def linear(self, part: Part, weight: Tensor, bias: Tensor | None) -> Linear:
        return part.backend.linear(self._weights(part, [_Affine(weight, bias)]))

    def filters(self, module: Any, pixels: int) -> ConvolutionWeights:
        """Take the weights of a `Conv1d` or `Conv2d`, whose usual output has so many pixels."""
        require_type(module, nn.Conv1d, nn.Conv2d)
        if module.groups != 1 or module.padding_mode != "zeros":
            raise UnsupportedModelError(f"the engine does not know this kind of {type(module).__name__}")
        filters = module.weight.detach()
        bias = None if module.bias is None else module.bias.detach()
        settings = [module.stride, module.padding, module.dilation]
        if filters.ndim == 3:
            filters = filters[:, :, None]
            settings = [(neutral, *setting) for neutral, setting in zip((1, 0, 1), settings, strict=True)]
        if self.owns:
            free_weights(module)
        return ConvolutionWeights(filters, bias, pixels, *settings)

    def matrix(self, part: Part, *modules: nn.Module) -> Linear:
        """Return one linear layer that concatenates the outputs of these modules."""
        return part.backend.linear(self._weights(part, list(map(self.take, modules))))

    def small(self, module: nn.Module) -> Linear:
        """Return a float32 linear layer that shares the module's weights."""
        return Stored(*_affine(module))

    def block(self, part: Part, heads: Heads, layer: Any, only_queries: bool = False) -> DecoderLayer:
        attention = layer.self_attn
        mlp = layer.mlp
        weight, bias = self.take(attention.q_proj)
        queries = _Affine(heads.reordered(weight, 0), None if bias is None else heads.reordered(bias, 0))
        key_and_value = [] if only_queries else [self.take(attention.k_proj), self.take(attention.v_proj)]
        out = self.take(attention.o_proj)
        return DecoderLayer(
            part.backend,
            heads,
            part.backend.linear(self._weights(part, [queries, *key_and_value])),
            part.backend.linear(self._weights(part, [_Affine(heads.reordered(out.weight, 1), out.bias)])),
            self.activated(part, mlp.config.hidden_act, mlp.gate_proj, mlp.up_proj),
            self.matrix(part, mlp.down_proj),
        )

    def backbone(
        self,
        model: PreTrainedModel,
        layers: int,
        rows: int,
        norm: Callable[[Any], Norm],
        frequencies: Tensor,
        state_in: nn.Module | None = None,
    ) -> LanguageModel:
        """Convert the first `layers` of a Llama or a Gemma."""
        part = self.part(stored_dtype(model), rows)
        heads = heads_of(model)
        last = model.layers[layers - 1].self_attn
        return LanguageModel(
            model.embed_tokens.weight.detach(),
            None if state_in is None else self.small(state_in),
            [self.block(part, heads, layer) for layer in model.layers[: layers - 1]],
            self.matrix(part, last.k_proj, last.v_proj),
            list(map(norm, norms_of(model)[: 2 * layers - 1])),
            heads,
            frequencies,
            part.backend,
        )

    def time_in_input(self, flow: Any, norms: list[Norm]) -> TimeInInput:
        layers = flow.action_in_proj, flow.action_time_mlp_in, flow.action_time_mlp_out
        action_in, mix_in, mix_out = map(self.small, layers)
        periods = flow.config.min_period, flow.config.max_period
        size = flow.action_in_proj.in_features
        width = flow.action_in_proj.out_features
        return TimeInInput(action_in, width, periods, mix_in, mix_out, norms, size, self.device)

    def siglip(self, part: Part, tower: Any, embed_blank: Callable[[Any, Tensor], Tensor]) -> dict[str, Any]:
        """Return the shared fields of a `VisionTower`. `embed_blank` runs its embeddings on an image."""
        embeddings = deepcopy(tower.embeddings).float().requires_grad_(False)
        device = self.device

        @cache
        def position_embeddings(height: int, width: int) -> Tensor:
            (blank,) = embed_blank(embeddings, torch.zeros(1, 3, height, width, device=device))
            return blank.contiguous()

        patches = _Affine(
            embeddings.patch_embedding.weight.flatten(1), None
        )  # `position_embeddings` has the bias
        return {
            "patch": tower.config.patch_size,
            "embed": part.backend.precise.linear(self._weights(part, [patches])),
            "position_embeddings": position_embeddings,
            "layers": [
                self._vision_layer(part, tower.config.hidden_act, layer) for layer in tower.encoder.layers
            ],
            "heads": tower.config.num_attention_heads,
            "norm": layer_norm_of(tower.post_layernorm),
            "backend": part.backend,
        }

    def _vision_layer(self, part: Part, activation: Activation, layer: Any) -> VisionLayer:
        attention = layer.self_attn
        return VisionLayer(
            layer_norm_of(layer.layer_norm1),
            self.matrix(part, attention.q_proj, attention.k_proj, attention.v_proj),
            self.matrix(part.precise, attention.out_proj),
            layer_norm_of(layer.layer_norm2),
            self.activated(part, activation, layer.mlp.fc1),
            self.matrix(part, layer.mlp.fc2),
        )

    def activated(self, part: Part, activation: Activation, *modules: nn.Module) -> Activated:
        if activation not in (_GATES if len(modules) > 1 else get_args(Activation.__value__)):
            raise UnsupportedModelError(f"the engine does not know the activation {activation}")
        return part.backend.activated(self._weights(part, list(map(self.take, modules))), activation)

    def _weights(self, part: Part, layers: Sequence[_Affine]) -> LayerWeights:
        matrices = [layer.weight for layer in layers]
        biases = [layer.bias for layer in layers if layer.bias is not None]
        if len(biases) not in (0, len(layers)):
            raise UnsupportedModelError("only some of a layer's projections have a bias")
        shares = not self.owns and sum(matrix.numel() for matrix in matrices) >= _MIN_SHARED
        return LayerWeights(matrices, biases or None, part.rows, shares)

    def take(self, module: nn.Module) -> _Affine:
        """Take the weight and bias of a linear layer."""
        affine = _affine(module)
        if self.owns:
            free_weights(module)
        return affine


def norms_of(model: PreTrainedModel) -> list[Any]:
    """List a decoder's norms, in the order in which they run."""
    pairs = ((layer.input_layernorm, layer.post_attention_layernorm) for layer in model.layers)
    return [*(norm for pair in pairs for norm in pair), model.norm]


def heads_of(model: PreTrainedModel) -> Heads:
    return Heads(model.config.num_attention_heads, model.config.num_key_value_heads, model.config.head_dim)


def stored_dtype(model: PreTrainedModel) -> torch.dtype:
    return model.layers[0].mlp.down_proj.weight.dtype


def free_weights(module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.data = parameter.data.new_empty(0)


def require_type(module: nn.Module, *kinds: type[nn.Module]) -> None:
    """Refuse another layer in this place, as it might be too like the usual one for the check to notice."""
    if type(module) not in kinds:
        raise UnsupportedModelError(f"the engine does not know the layer {type(module).__name__}")


def group_norm_of(module: nn.GroupNorm) -> GroupNorm:
    require_type(module, nn.GroupNorm)
    return GroupNorm(
        module.num_groups, module.eps, module.weight.detach().float(), module.bias.detach().float()
    )


def layer_norm_of(module: nn.LayerNorm) -> Norm:
    require_type(module, nn.LayerNorm)
    return Norm(module.eps, module.weight.detach().float(), module.bias.detach().float(), is_centred=True)


def _affine(module: Any) -> _Affine:
    if type(module) is nn.Linear:
        return _Affine(module.weight.detach(), None if module.bias is None else module.bias.detach())
    # An adapted layer, such as LoRA's, is still a matrix, which its answers to the unit vectors spell out.
    with in_float32(module):
        answers = module(torch.eye(module.in_features + 1, module.in_features, device=module.weight.device))
    weight = (answers[:-1] - answers[-1]).T.contiguous()
    return _Affine(weight, None if module.bias is None else answers[-1].clone())


@contextmanager
def in_float32(root: nn.Module) -> Iterator[None]:
    """Run a module in float32 within the block. Each layer's weights are widened only while it runs."""
    stored = {
        weight: weight.data for weight in root.parameters() if weight.dtype in (torch.bfloat16, torch.float16)
    }
    # Buffers are reused. With a new one for each call, glibc's heap grew by 4 GB over one SmolVLA chunk.
    spare: defaultdict[tuple[torch.Size, torch.device], list[Tensor]] = defaultdict(list)
    lent: dict[nn.Parameter, Tensor] = {}
    # LeRobot casts a layer's input to its weight's precision, so that must read float32 in between too.
    placeholders = {
        weight: weight.new_empty((), dtype=torch.float32).expand(weight.shape) for weight in stored
    }

    def widen(module: nn.Module, *_: object) -> None:
        for weight in stored.keys() & module.parameters(recurse=False):
            free = spare[weight.shape, weight.device]
            buffer = free.pop() if free else torch.empty_like(stored[weight], dtype=torch.float32)
            weight.data = lent[weight] = buffer.copy_(stored[weight])

    def release(module: nn.Module, *_: object) -> None:
        for weight in stored.keys() & module.parameters(recurse=False):
            weight.data = placeholders[weight]
            if weight in lent:
                spare[weight.shape, weight.device].append(lent.pop(weight))

    hooks = []
    try:
        for module in root.modules():
            release(module)
            hooks += [module.register_forward_pre_hook(widen), module.register_forward_hook(release)]
        with float32_convolutions():
            yield
    finally:
        for hook in hooks:
            hook.remove()
        for weight, data in stored.items():
            weight.data = data
