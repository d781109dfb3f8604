"""A checkpoint in memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from vlachunk.policies.weights import Weights, digest

if TYPE_CHECKING:
    from vlachunk.policies.native.config import DraftConfig, PolicyConfig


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
