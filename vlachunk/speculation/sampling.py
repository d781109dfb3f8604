"""Token choice. Sampling is an argmax over keyed noise, so it is verified just as greedy decoding is."""

import hashlib

import torch
from torch import Tensor

from vlachunk.speculation.protocols import Request


def choose_tokens(logits: Tensor, request: Request, first_position: int) -> list[int]:
    """One token for each row of logits [n, vocabulary], at output positions from `first_position` on."""
    if request.temperature > 0:
        count, vocabulary = logits.shape
        noise = torch.stack([_gumbel(request.seed, first_position + row, vocabulary) for row in range(count)])
        logits = logits.cpu().double() + request.temperature * noise
    return logits.argmax(-1).tolist()


def _gumbel(seed: int, position: int, size: int) -> Tensor:
    key = hashlib.blake2b(f"{seed},{position}".encode(), digest_size=8).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(key))
    return -torch.empty(size, dtype=torch.float64).exponential_(generator=generator).log()
