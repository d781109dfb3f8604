"""Muon in float32. torch's own works in bfloat16, which is 20 times slower on a CPU that lacks it."""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)  # Keller Jordan's Newton-Schulz coefficients
_ITERATIONS = 3
_ADAMW_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with each matrix's step orthogonalised, and scaled to the size of AdamW's."""

    def __init__(self, matrices: Iterable[Tensor], learning_rate: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                state = self.state[matrix]
                if not state:
                    state["momentum"] = torch.zeros_like(matrix)
                momentum = state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
                direction = _orthogonalize(matrix.grad.lerp(momentum, _MOMENTUM))
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(direction, alpha=group["lr"] * _ADAMW_RMS * max(matrix.shape) ** 0.5)


def _orthogonalize(x: Tensor) -> Tensor:
    """Push a matrix's singular values towards 1."""
    if len(x) > x.shape[1]:
        return _orthogonalize(x.T).T
    a, b, c = _QUINTIC
    for iteration in range(_ITERATIONS):
        gram = x @ x.T
        if iteration == 0:
            # This bounds the largest singular value more tightly than x's own norm, so fewer rounds do.
            bound = gram.norm().clamp(min=1e-18)
            x, gram = x * bound.rsqrt(), gram / bound
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
