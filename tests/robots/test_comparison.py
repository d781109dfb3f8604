"""The order of a blind comparison, and its statistics."""

from collections import Counter

import numpy as np
import pytest

from vlachunk.robots.comparison import candidate_for, compare, describe_comparison
from vlachunk.robots.report import ReportedEpisode


def simulate(rates, blocks, seed, drift=0.0):
    """A session in which the scene gets harder by `drift`, for all candidates alike."""
    rng, count, episodes = np.random.default_rng(seed), len(rates), []
    for place in range(blocks * count):
        candidate = candidate_for(place, count, seed)
        success = bool(rng.random() < rates[candidate] - drift * place / (blocks * count))
        episodes.append(
            {"candidate": candidate, "success": success, "takeovers": place % 2, "working_s": 5.0}
        )
    return compare(list("ABC"[:count]), list(map(ReportedEpisode.model_validate, episodes)))


def share_called_different(*session, sessions=1000, **settings):
    results = (simulate(*session, seed, **settings) for seed in range(sessions))
    return np.mean([any(pair["differs"] for pair in result["comparisons"]) for result in results])


@pytest.mark.sweep
@pytest.mark.parametrize(("rates", "drift"), [([0.5, 0.5], 0), ([0.9, 0.9], 0.7), ([0.5] * 3, 0)])
def test_equal_policies_are_called_different_in_no_more_than_one_session_in_twenty(rates, drift):
    assert share_called_different(rates, 30, drift=drift) <= 0.05


def test_a_large_difference_is_found_and_has_the_right_sign():
    assert share_called_different([0.3, 0.85], 30, sessions=100) > 0.9
    said = describe_comparison(simulate([0.0, 1.0], 10, 0))
    assert "B against A: +100%" in said and "more than chance" in said and "10/10" in said


def test_each_block_has_every_candidate_in_an_order_that_cannot_be_foreseen():
    blocks = [tuple(candidate_for(3 * block + turn, 3, 7) for turn in range(3)) for block in range(600)]
    assert all(sorted(block) == [0, 1, 2] for block in blocks)
    assert len(counts := Counter(blocks)) == 6 and min(counts.values()) > 70
    assert blocks[:9] != [
        tuple(candidate_for(3 * block + turn, 3, 8) for turn in range(3)) for block in range(9)
    ]
