"""Token choice. Sampling is an argmax over keyed noise, so it is verified just as greedy decoding is."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from vlachunk.speculation.protocols import DecodeRequest, SequenceState

_LIKELY_NUCLEUS = 256


def choose_tokens(logits: Tensor, sequence: SequenceState, draft: Sequence[int] = ()) -> list[int]:
    """One token for each row of logits [n, vocabulary]. The last row follows the output and `draft`."""
    return token_scores(logits, sequence, draft).argmax(-1).tolist()


def token_scores(logits: Tensor, sequence: SequenceState, draft: Sequence[int] = ()) -> Tensor:
    """What `choose_tokens` takes the largest of, on the scale of the logits."""
    request = sequence.request
    count, vocabulary = logits.shape
    first_position = len(sequence.tokens) + len(draft) + 1 - count
    if request.repetition_penalty != 1:
        text = torch.tensor([*request.prompt, *sequence.tokens, *draft], device=logits.device)
        seen = torch.zeros_like(logits, dtype=torch.bool)
        for row in range(count):
            seen[row, text[: len(request.prompt) + first_position + row]] = True
        penalty = request.repetition_penalty
        logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
    if request.temperature == 0:
        return logits
    noise = torch.stack([_gumbel(request.seed, first_position + row, vocabulary) for row in range(count)])
    return _truncate(logits.cpu().double(), request) + request.temperature * noise


def _truncate(logits: Tensor, request: DecodeRequest) -> Tensor:
    """Keep the `top_k` likeliest, and of those the fewest that hold `top_p`. Ties at the edge all stay."""
    vocabulary = logits.shape[1]
    if request.top_k is not None and request.top_k < vocabulary:
        logits = logits.masked_fill(logits < logits.topk(request.top_k).values[:, -1:], -torch.inf)
    if request.top_p < 1:
        chances = ((logits - logits.amax(-1, keepdim=True)) / request.temperature).softmax(-1)
        ranked = chances.topk(min(_LIKELY_NUCLEUS, vocabulary)).values
        if (ranked.sum(-1) < request.top_p).any():
            ranked = chances.sort(descending=True).values
        edge = (ranked.cumsum(-1)[:, :-1] < request.top_p).sum(-1, keepdim=True)
        logits = logits.masked_fill(chances < ranked.gather(1, edge), -torch.inf)
    return logits


def _gumbel(seed: int, position: int, size: int) -> Tensor:
    key = hashlib.blake2b(f"{seed},{position}".encode(), digest_size=8).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(key))
    return -torch.empty(size, dtype=torch.float64).exponential_(generator=generator).log()
