"""A user's own token policy, through the interface of docs/your-model.md."""

import runpy
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from fakes import UNLIMITED, FakeRobot
from hypothesis import given
from hypothesis import strategies as st
from tiny_text import greedy

from vlachunk import ChunkError, Executor, TokenPolicy, VlachunkError
from vlachunk.control.clocks import PassCost, VirtualClock
from vlachunk.policies.tokens.drafts import ChunkDrafter
from vlachunk.speculation import types as protocols

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_token_policy.py"


class Hashed:
    """Its logits hash the observation and the last two tokens. It holds the core to the documented calls."""

    budget = 20

    def __init__(self, observation, task="", committed=None):
        self.seed, self.held, self.first = observation.get("seed", 0), None, 0

    def row(self, tokens):
        key = zlib.crc32(bytes([self.seed, len(tokens), *tokens[-2:]]))
        return torch.randn(5, generator=torch.Generator().manual_seed(key))

    def logits(self, tokens, first):
        if self.held is not None:
            assert max(1, self.first) <= first <= len(self.held) + 1
            assert tokens[: first - 1] == self.held[: first - 1]
        assert len(tokens) < self.budget
        self.held, self.first = list(tokens), first
        return torch.stack([self.row(tokens[:end]) for end in range(first, len(tokens) + 1)])

    def actions(self, tokens, done):
        return np.array(tokens)[:, None]


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=3),
    st.integers(0, 25) | st.just("dynamic"),
    st.integers(1, 20),
    st.sets(st.integers(0, 4), max_size=1),
    st.lists(st.integers(0, 4), max_size=3),
)
def test_any_writer_gets_its_own_greedy_tokens(seeds, depth, budget, stops, forced):
    forced = [token for token in forced[: budget - 1] if token not in stops]
    writer = type("Writer", (Hashed,), {"budget": budget, "stop_tokens": stops, "forced": forced})
    policy = TokenPolicy(writer, depth=depth)
    policy.assume_cost(lambda count: 1 + count / 200)
    for seed in seeds:
        wanted = list(forced)
        while len(wanted) < budget and not stops & set(wanted):
            wanted.append(int(writer({"seed": seed}).row(wanted).argmax()))
        assert list(policy.predict({"seed": seed}, "go").tokens) == wanted


def test_a_sample_does_not_depend_on_the_draft():
    def sample(seed, *arguments, **settings):
        torch.manual_seed(seed)
        writer = type("Warm", (Hashed,), {"temperature": 1.0})
        return TokenPolicy(writer, *arguments, **settings).predict({}, "go").tokens

    assert sample(0, depth=8) == sample(0, "plain") != sample(1, "plain")


def test_the_example_streams_what_transformers_generates(start, capsys):
    example = runpy.run_path(str(EXAMPLE))
    model = example["make_model"]()
    policy = TokenPolicy(lambda observation, *_: example["BinWriter"](model, observation), depth=48)
    *parts, chunk = policy.stream(*start)
    prompt = example["BinWriter"](model, start[0]).prompt
    assert list(chunk.tokens) == greedy(model, prompt, 48, eos_token_id=None)
    assert chunk.passes < 48
    assert parts
    assert all(np.array_equal(part.actions, chunk.actions[: len(part.actions)]) for part in parts)
    example["main"]()
    assert "Same actions: True" in capsys.readouterr().out


class SeesAhead(Hashed):
    def logits(self, tokens, first):
        return super().logits(tokens, first) + self.row(tokens)


class NeverForgets(Hashed):
    read = ()

    def logits(self, tokens, first):
        self.read = [*self.read, *tokens[max(0, first - 1) :]]
        return torch.stack(
            [self.row(self.read[: len(self.read) - back]) for back in range(len(tokens) - first, -1, -1)]
        )


class Smoothed(Hashed):
    def actions(self, tokens, done):
        return np.array(tokens)[:, None] - np.mean(tokens)


class OneRow(Hashed):
    def logits(self, tokens, first):
        return self.row(tokens)


class Damaged(Hashed):
    def row(self, tokens):
        return torch.full((5,), torch.nan)


@pytest.mark.parametrize(
    ("writer", "cause"),
    [
        (SeesAhead, "not causal"),
        (NeverForgets, "does not roll back"),
        (Smoothed, "not a time prefix"),
        (OneRow, r"shape \(1, vocabulary\)"),
        (Damaged, "NaN"),
        (type("Long", (Hashed,), {"budget": 10**6}), "1 to 4096"),
    ],
)
def test_what_cannot_be_verified_is_refused_before_any_action(writer, cause):
    with pytest.raises(VlachunkError, match=cause):
        next(TokenPolicy(writer).stream({}, "go"))


def test_what_cannot_be_verified_can_still_decode_plain():
    assert TokenPolicy(SeesAhead, "plain").predict({}, "go").passes == 20


def test_a_chunk_that_does_not_decode_costs_its_time_and_the_next_one_runs():
    class Garbled(Hashed):
        def actions(self, tokens, done):
            if done and clock.now() < 0.3:
                raise ChunkError("garbled")
            return np.full((12, 1), 0.5) if done else None

    robot, clock = FakeRobot(), VirtualClock(PassCost(5))
    report = Executor(TokenPolicy(Garbled, "plain"), robot, clock=clock, safety=UNLIMITED).run("go", 1)
    assert set(robot.sent) == {0.5}
    assert 2 <= report.rejected_deliveries <= 3  # of 0.1 s each


def test_a_short_guess_is_filled_to_the_depth_with_its_last_token():
    guesses, sequence = ChunkDrafter(None), protocols.SequenceState(0, protocols.DecodeRequest([0], 9))
    guesses.earlier = [5, 6]
    assert [hint.token for hint in guesses.free_guesses(sequence, [], 4)] == [5, 6, 6, 6]
