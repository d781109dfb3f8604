"""The block of which our small networks' trunks are made."""

from torch import Tensor, nn
from torch.nn.functional import silu


class Residual(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm, self.inner, self.outer = nn.LayerNorm(size), nn.Linear(size, size), nn.Linear(size, size)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.outer(silu(self.inner(self.norm(x))))
