"""The GPU's rounds. A CPU runs the same code, though not as captured graphs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_llama import llama_pair

from vlachunk import VlachunkError
from vlachunk.bench.pass_cost import check_fixed_shapes, count_host_waits
from vlachunk.files import bundled
from vlachunk.models.target import FixedShapeTarget, LlamaTarget
from vlachunk.policies.native.checkpoint import load_checkpoint
from vlachunk.policies.native.model import VlaModel
from vlachunk.policies.native.policy import VlaPolicy
from vlachunk.speculation.drafters import Guess, Recycling
from vlachunk.speculation.loop import decode
from vlachunk.speculation.types import DecodeRequest

CAPACITY = 40
token_ids = st.integers(0, 10)


@pytest.fixture(scope="module")
def fixed(device):
    """One for all requests, so that what one leaves in the cache meets the next."""
    return FixedShapeTarget(llama_pair(device=device)[1], CAPACITY)


def conveyor(device, dtype, fixed_shapes):
    checkpoint = load_checkpoint(bundled("policies", "conveyor"))
    return VlaModel(checkpoint, torch.device(device), dtype, fixed_shapes)


@given(
    prompt=st.lists(token_ids, min_size=1, max_size=10),
    budget=st.integers(1, 30),
    wrong=st.sets(st.integers(0, 29)),
    depth=st.integers(0, 30),
    tolerance=st.sampled_from([0, 0, 2]),
    temperature=st.sampled_from([0.0, 0.0, 0.7]),
)
def test_every_round_is_the_ordinary_targets(fixed, prompt, budget, wrong, depth, tolerance, temperature):
    ordinary = LlamaTarget(fixed.model, 1, CAPACITY)
    request = DecodeRequest(prompt, budget, temperature=temperature, tolerance=[tolerance] * budget)
    answer = [token for verified in decode(ordinary, [request]) for token in verified.tokens]
    guess = [(token + (place in wrong)) % 11 for place, token in enumerate(answer)]
    rounds = [
        list(decode(target, [request], Recycling(Guess([guess])), depth)) for target in (fixed, ordinary)
    ]
    assert rounds[0] == rounds[1]


def test_a_round_compiles_as_one_graph_for_each_count():
    fixed, graphs = FixedShapeTarget(llama_pair()[1], CAPACITY), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def answer():
        rounds = list(decode(fixed, [DecodeRequest([1, 2, 3], 30)], Recycling(Guess([[0] * 30])), 7))
        assert len(rounds) > 8
        return rounds

    wanted = answer()
    fixed.round = torch.compile(fixed.round, backend=backend, fullgraph=True, dynamic=False)
    assert answer() == wanted
    assert len(graphs) == len({min(n for n in fixed.counts if n >= count.scored) for count in wanted})


def test_a_sequence_past_the_cache_is_refused(fixed):
    with pytest.raises(VlachunkError, match="41 tokens does not fit a cache of 40"):
        list(decode(fixed, [DecodeRequest([1] * 41, 1)]))


def test_the_benchs_check_tells_right_logits_from_wrong(device):
    fixed = FixedShapeTarget(llama_pair(dtype=torch.bfloat16, device=device)[1], CAPACITY)
    assert check_fixed_shapes(fixed)["same_logits"]
    fixed.set_context(torch.ones(CAPACITY, 32, device=device))
    assert not check_fixed_shapes(fixed)["same_logits"]


def test_two_streams_at_once_both_give_plain_decodings_tokens(device, env, start):
    observation, info = env.reset(seed=1)
    requests = [start, (observation, info["task"])]
    plain = VlaPolicy(conveyor(device, torch.float64, False), "plain")
    policy = VlaPolicy(conveyor(device, torch.float64, True), depth=8)
    first, second = (policy.stream(*request) for request in requests)
    next(first), next(second), next(first)
    assert [[*stream][-1].tokens for stream in (first, second)] == [
        plain.predict(*r).tokens for r in requests
    ]


@pytest.mark.slow
def test_bfloat16_stays_near_float32(device, start):
    low, high = (VlaPolicy(conveyor(device, dtype, True)) for dtype in (torch.bfloat16, torch.float32))
    apart = torch.tensor(low.predict(*start).tokens) - torch.tensor(high.predict(*start).tokens)
    assert apart.abs().float().mean() < 2


@pytest.mark.cuda
def test_the_host_waits_once_a_round():
    fixed = FixedShapeTarget(llama_pair(dtype=torch.bfloat16, device="cuda")[1], CAPACITY)
    rounds = []
    waits = count_host_waits(
        lambda: rounds.extend(decode(fixed, [DecodeRequest([1], 20)], Guess([[0] * 20]), 7))
    )
    assert waits == len(rounds)


def test_the_cache_has_room_for_the_padding_and_little_more():
    fixed = FixedShapeTarget(llama_pair()[1], 100)
    assert 100 < fixed._cache.capacity < 200
