import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from tiny_llama import llama_pair

from vlachunk import VlachunkError
from vlachunk.models.target import LlamaTarget
from vlachunk.speculation.drafters import Guess, Recycling
from vlachunk.speculation.loop import decode
from vlachunk.speculation.types import DecodeRequest

VOCABULARY = 11
REQUEST = DecodeRequest([1, 2, 3], budget=10)


def run(requests, drafter=None, depth=16, target=None):
    """Each row's tokens, and each row's rounds."""
    target = target or LlamaTarget(llama_pair()[1], len(requests), 24)
    rounds = [[] for _ in requests]
    for verified in decode(target, requests, drafter, depth):
        rounds[verified.row].append(verified)
    assert all([verified.done for verified in row] == [False] * (len(row) - 1) + [True] for row in rounds)
    return [[token for verified in row for token in verified.tokens] for row in rounds], rounds


def plain(request):
    return run([request])[0][0]


class Scripted:
    """A target that answers from a script, whatever it is fed. Its prompt is one token."""

    def __init__(self, script):
        self.logits, self.length, self.passes = torch.eye(20)[script], 0, 0

    def score(self, rows, tokens, last):
        self.length += len(tokens[0])
        self.passes += 1
        logits = self.logits[self.length - last[0] : self.length]
        return [logits], [logits]

    def rollback(self, row, length):
        self.length = length


def test_plain_decoding_equals_transformers():
    prompt = torch.tensor([REQUEST.prompt])
    expected = llama_pair()[0].generate(prompt, max_new_tokens=10, do_sample=False, eos_token_id=None)
    assert plain(REQUEST) == expected[0, 3:].tolist()
    assert len(set(plain(REQUEST))) > 3


def test_a_perfect_draft_takes_one_pass_and_a_wrong_one_a_pass_a_token():
    answer = plain(REQUEST)
    for guess, passes in ((answer, 1), ([(token + 1) % VOCABULARY for token in answer], 10)):
        (tokens,), (rounds,) = run([REQUEST], Guess([guess]))
        assert (tokens, len(rounds)) == (answer, passes)


@pytest.mark.parametrize("position", range(9))
def test_a_rejection_at_any_position_is_corrected(position):
    answer = plain(REQUEST)
    guess = [(token + (index == position)) % VOCABULARY for index, token in enumerate(answer)]
    (tokens,), (rounds,) = run([REQUEST], Guess([guess]))
    assert tokens == answer
    assert (rounds[0].accepted, len(rounds)) == (position, 2)


token_ids = st.integers(0, VOCABULARY - 1)
any_request = st.builds(
    DecodeRequest,
    prompt=st.lists(token_ids, min_size=1, max_size=8),
    budget=st.integers(0, 14),
    forced=st.lists(token_ids, max_size=3),
    stop_tokens=st.frozensets(token_ids, max_size=1),
    temperature=st.sampled_from([0.0, 0.7]),
    seed=st.integers(0, 99),
)


@given(
    st.lists(any_request, min_size=1, max_size=4),
    st.floats(0, 1),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_any_draft_depth_and_batch_gives_each_row_its_plain_tokens(requests, error_rate, recycle, random):
    answers = [plain(request) for request in requests]
    guess = Guess(
        [
            [random.randrange(VOCABULARY) if random.random() < error_rate else t for t in [*row, 0, 0]]
            for row in answers
        ]
    )

    def depth(sequences):
        return [random.randrange(8) for _ in sequences]

    assert run(requests, Recycling(guess) if recycle else guess, depth)[0] == answers


def test_sampled_sequences_follow_the_models_distribution():
    reference, model = llama_pair(vocabulary=3)
    count, temperature, outcomes = 3000, 2.0, list(itertools.product(range(3), repeat=3))
    requests = [DecodeRequest([0], 3, temperature=temperature, seed=seed) for seed in range(count)]
    tokens, _ = run(requests, Recycling(Guess([[1, 2, 0]] * count)), target=LlamaTarget(model, count, 4))
    ids = torch.tensor([[0, *outcome] for outcome in outcomes])
    steps = (reference(ids).logits[:, :-1] / temperature).softmax(-1).gather(2, ids[:, 1:, None])
    seen = Counter(map(tuple, tokens))
    assert chisquare([seen[outcome] for outcome in outcomes], steps.prod(1).flatten() * count).pvalue > 0.01


@pytest.mark.parametrize(
    ("budget", "stops", "expected"), [(5, {9}, [5, 9]), (2, set(), [5, 9]), (0, set(), [])]
)
def test_accepted_tokens_are_cut_at_a_stop_or_the_budget(budget, stops, expected):
    script = [5, 9, 7, 1, 2, 3]
    target = Scripted(script)
    assert run(
        [DecodeRequest([0], budget, stop_tokens=frozenset(stops))], Guess([script[:5]]), target=target
    )[0] == [expected]
    assert target.passes == (budget > 0)


def test_recycling_reuses_the_predictions_after_a_mismatch():
    script, useless = [5, 9, 7, 1, 2, 3], Guess([[0] * 6])
    for drafter, passes in ((useless, 6), (Recycling(useless), 2)):
        target = Scripted(script)
        assert (run([DecodeRequest([0], 6)], drafter, target=target)[0], target.passes) == ([script], passes)


def test_a_forced_prefix_is_streamed_first_and_conditions_the_rest():
    (tokens,), (rounds,) = run([replace(REQUEST, forced=[7, 7])])
    assert (rounds[0].tokens, rounds[0].scored) == ([7, 7], 0)
    assert tokens == [7, 7, *plain(DecodeRequest([1, 2, 3, 7, 7], 8))]


def test_tolerance_keeps_near_tokens_only_where_it_is_given():
    request = DecodeRequest([0], 5, tolerance=[2, 2, 0, 2, 2])
    assert run([request], Guess([[12, 7, 11, 8, 10]]), target=Scripted([10] * 5))[0] == [[12, 10, 10, 8, 10]]


def test_tokens_stream_before_the_next_pass():
    target = Scripted([1, 2, 3])
    assert next(decode(target, [DecodeRequest([0], 3)])).tokens == [1]
    assert target.passes == 1


def test_the_drafter_sees_the_features_behind_the_accepted_tokens():
    seen = []

    class Watching(Guess):
        def propose(self, sequences, depths):
            if sequences[0].hidden is not None:
                seen.append(sequences[0].hidden.argmax(-1).tolist())
            return super().propose(sequences, depths)

    run([DecodeRequest([0], 5)], Watching([[1, 0, 3, 4, 5]]), target=Scripted([1, 2, 3, 4, 5]))
    assert seen == [[1, 2]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt": []}, "empty"),
        ({"budget": -1}, "budget"),
        ({"temperature": -1}, "temperature"),
        ({"tolerance": [1]}, "tolerance"),
    ],
)
def test_bad_requests_are_refused(change, cause):
    with pytest.raises(VlachunkError, match=cause):
        run([replace(REQUEST, **change)])
