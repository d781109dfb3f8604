"""The draft-verify loop. Plain decoding is this loop with no drafter.

Sampling is an argmax over keyed noise, so it is verified just as greedy decoding is.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from vlachunk.errors import InputError
from vlachunk.speculation.acceptance import accepted_prefix
from vlachunk.speculation.types import DecodeRequest, Depth, Drafter, Judge, SequenceState, Target, Verdict

_LIKELY_NUCLEUS = 256


class Verified(NamedTuple):
    """What one round added to one row. `scored` is 0 for a forced prefix, which takes no pass."""

    row: int
    tokens: list[int]
    done: bool
    scored: int = 0
    drafted: int = 0
    accepted: int = 0


def decode(
    target: Target, requests: Sequence[DecodeRequest], drafter: Drafter | None = None, depth: Depth = 0
) -> Iterator[Verified]:
    """Stream each request's tokens as they are verified. Request i uses the target's row i, from empty."""
    for request in requests:
        validate(request)
    sequences = [SequenceState(row, request) for row, request in enumerate(requests)]
    for sequence in sequences:
        yield from begin(target, sequence)
    while active := [sequence for sequence in sequences if not sequence.done]:
        yield from run_round(target, active, drafter, depth)


def begin(target: Target, sequence: SequenceState) -> list[Verified]:
    """Empty the sequence's row, and give its forced prefix if it has one. It may then join any round."""
    target.rollback(sequence.row, 0)
    forced = _append(sequence, sequence.request.forced)
    return [Verified(sequence.row, forced, sequence.done)] if forced or sequence.done else []


def run_round(
    target: Target, active: list[SequenceState], drafter: Drafter | None, depth: Depth
) -> Iterator[Verified]:
    """Draft for each sequence, and verify them all in one pass."""
    drafts = _propose(drafter, depth, active)
    feeds = [[*_uncached(sequence), *draft] for sequence, draft in zip(active, drafts, strict=True)]
    for index, verdict in enumerate(_judge(target, active, feeds, drafts)):
        sequence = active[index]
        new, accepted = _keep(sequence, drafts[index], verdict)
        target.rollback(sequence.row, sequence.cached)
        yield Verified(sequence.row, new, sequence.done, len(feeds[index]), len(drafts[index]), accepted)


def _propose(drafter: Drafter | None, depth: Depth, active: list[SequenceState]) -> list[Sequence[int]]:
    drafts: list[Sequence[int]] = [()] * len(active)
    if drafter is None:
        return drafts
    wanted = depth(active) if callable(depth) else [depth] * len(active)
    # The target adds a token of its own, so the budget's last place needs no draft.
    limits = [min(k, s.request.budget - len(s.tokens) - 1) for k, s in zip(wanted, active, strict=True)]
    if drafting := [index for index, limit in enumerate(limits) if limit > 0]:
        proposals = drafter.propose([active[i] for i in drafting], [limits[i] for i in drafting])
        for index, proposal in zip(drafting, proposals, strict=True):
            drafts[index] = proposal[: limits[index]]
    return drafts


def _judge(
    target: Target, active: list[SequenceState], feeds: list[list[int]], drafts: list[Sequence[int]]
) -> Iterator[Verdict]:
    """Run one pass, and yield each sequence's verdict."""
    request = active[0].request
    if hasattr(target, "judge") and request.temperature == 0 and request.repetition_penalty == 1:
        yield cast(Judge, target).judge(feeds[0], _tolerances(active[0], drafts[0]))
        return
    logits, hidden = target.score([s.row for s in active], feeds, [len(draft) + 1 for draft in drafts])
    for index, (sequence, draft) in enumerate(zip(active, drafts, strict=True)):
        choices = choose_tokens(logits[index], sequence, draft)
        distances = (abs(token - choice) for token, choice in zip(draft, choices, strict=False))
        matched = accepted_prefix(distances, _tolerances(sequence, draft))
        yield Verdict(choices, matched, hidden[index])


def _tolerances(sequence: SequenceState, draft: Sequence[int]) -> Sequence[int]:
    tolerance = sequence.request.tolerance
    return tolerance[len(sequence.tokens) :][: len(draft)] if tolerance else [0] * len(draft)


def _keep(sequence: SequenceState, draft: Sequence[int], verdict: Verdict) -> tuple[list[int], int]:
    """Keep the draft's matching prefix and the target's next token. Return them, and the prefix's length."""
    choices, matched, hidden = verdict
    new = _append(sequence, [*draft[:matched], choices[matched]])
    accepted = min(matched, len(new))
    sequence.cached = sequence.length - 1
    sequence.recycled = choices[matched + 1 :]
    sequence.hidden = hidden if len(new) == len(choices) else hidden[: len(new)]
    sequence.passes += 1
    sequence.drafted += len(draft)
    sequence.accepted += accepted
    return new, accepted


def _append(sequence: SequenceState, tokens: Sequence[int]) -> list[int]:
    """Add tokens up to the first stop token or the budget, and return those added."""
    request = sequence.request
    new = list(tokens[: request.budget - len(sequence.tokens)])
    stop = next((index for index, token in enumerate(new) if token in request.stop_tokens), None)
    if stop is not None:
        del new[stop + 1 :]
    sequence.tokens += new
    sequence.done = stop is not None or len(sequence.tokens) == request.budget
    return new


def _uncached(sequence: SequenceState) -> list[int]:
    return sequence.tokens[-1:] if sequence.cached else [*sequence.request.prompt, *sequence.tokens]


def validate(request: DecodeRequest) -> None:
    if not request.prompt:
        raise InputError("The prompt is empty; the target needs at least one token to continue.")
    if request.budget < 0:
        raise InputError(f"The token budget must be 0 or more, not {request.budget}.")
    if not 0 <= request.temperature < math.inf:
        raise InputError(f"The temperature must be finite and 0 or more, not {request.temperature}.")
    if request.top_k is not None and request.top_k < 1:
        raise InputError(f"top_k must be 1 or more, not {request.top_k}.")
    if not 0 < request.top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {request.top_p}.")
    if not 0 < request.repetition_penalty < math.inf:
        raise InputError(f"The repetition penalty must be above 0, not {request.repetition_penalty}.")
    tolerance = request.tolerance
    if tolerance is not None and (len(tolerance) != request.budget or min(tolerance, default=0) < 0):
        raise InputError(f"The tolerance needs a value of 0 or more for each of {request.budget} positions.")


def choose_tokens(logits: Tensor, sequence: SequenceState, draft: Sequence[int] = ()) -> list[int]:
    """Choose a token for each row of logits [n, vocabulary]. The last row follows the output and `draft`."""
    return token_scores(logits, sequence, draft).argmax(-1).tolist()


def token_scores(logits: Tensor, sequence: SequenceState, draft: Sequence[int] = ()) -> Tensor:
    """Return the scores whose argmax is the next token, on the scale of the logits."""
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
