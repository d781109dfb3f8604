"""Counts what a GPU would launch, on tensors of the meta device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Launches(TorchDispatchMode):
    """Views and bare allocations launch nothing. It also stands in for a Triton kernel, and counts those."""

    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        if (
            "scaled_dot_product" in operator.name()
        ):  # CUDA's fused attention lays its result out as the queries
            result = torch.empty_like(arguments[0])
        else:
            result = operator(*arguments, **named or {})
        is_new = _storages(result) - _storages((arguments, named)) and "empty" not in operator.name()
        self.count += bool(is_new or (operator._schema.is_mutable and _storages(arguments)))
        return result

    def __getitem__(self, grid):
        self.count += 1
        return lambda *arguments: None


def _storages(values):
    return {
        leaf.untyped_storage()._cdata
        for leaf in tree_leaves(values)
        if torch.is_tensor(leaf) and leaf.is_meta
    }
