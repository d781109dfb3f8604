"""A checkpoint in memory."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from vlachunk.policy.config import DraftConfig, PolicyConfig

type Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Draft:
    config: "DraftConfig"
    weights: Weights
    held_out: dict[str, Any] | None = None  # how it did, which is written for people and not read back


@dataclass(frozen=True)
class Checkpoint:
    config: "PolicyConfig"
    weights: Weights
    draft: Draft | None = None
    tokenizer_json: str | None = None  # a backbone's

    def part(self, name: str) -> Weights:
        prefix = f"{name}."
        return {
            key.removeprefix(prefix): value for key, value in self.weights.items() if key.startswith(prefix)
        }

    def sha256(self) -> str:
        return digest(self.weights)


def prefixed(name: str, weights: Mapping[str, Tensor]) -> Weights:
    return {f"{name}.{key}": value for key, value in weights.items()}


def digest(weights: Weights) -> str:
    """Over names and values, not the file's bytes, so that it outlasts changes to safetensors' layout."""
    total = hashlib.sha256()
    for name in sorted(weights):
        total.update(name.encode())
        total.update(weights[name].cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return total.hexdigest()
