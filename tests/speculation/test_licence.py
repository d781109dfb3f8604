"""Who drives, for any run of verdicts."""

import math
from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlachunk.speculation.acceptance import Licence, accepted_prefix


def drivers(verdicts, refresh, count, audit_cost=0.1):
    """For each turn: d for the draft and p for the policy, in capitals if it was audited."""
    licence = Licence(refresh, audit_cost)
    verdicts = cycle(verdicts)
    seen = ""
    for _ in range(count):
        turn = licence.next_turn()
        has_passed = turn.is_audited and next(verdicts)
        if turn.is_audited:
            licence.record_verdict(has_passed)
        is_drafted = (has_passed and not turn.needs_exact) if turn.is_audited else turn.draft_drives
        seen += "pdPD"[is_drafted + 2 * turn.is_audited]
    return seen


@given(st.lists(st.booleans(), min_size=1), st.integers(0, 9))
def test_an_unaudited_chunk_is_never_further_than_refresh_from_a_pass(verdicts, refresh):
    seen = drivers(verdicts, refresh, 200)
    assert seen[0] == "P"
    assert "d" * (refresh + 1) not in seen
    assert "pd" not in seen


def test_a_draft_that_passes_every_other_audit_does_not_take_turns_with_the_policy():
    assert drivers([True, False], 2, 30) == "Pdd" + "P" * 27


def test_a_draft_that_never_passes_is_audited_on_a_small_share_of_the_time():
    seen = drivers([False], 8, 300)
    assert set(seen) == {"p", "P"}
    assert 0.1 * seen.count("P") / len(seen) < 0.04


def test_a_draft_that_passes_at_last_gets_its_licence():
    assert drivers([False] * 40 + [True] * 999, 8, 300).endswith(("d", "D"))


@given(st.lists(st.sampled_from([0.0, 1.0, 1.1, math.nan])))
def test_nothing_is_accepted_past_the_first_that_is_far(distances):
    count = accepted_prefix(distances, [1.0] * len(distances))
    assert set(distances[:count]) <= {0.0, 1.0}
    assert count == len(distances) or not distances[count] <= 1


@pytest.mark.parametrize(
    ("refresh", "chunk_s", "gap"), [(4, 4 / 30, 5), (4, 0.4, 2), (4, 3.3, 1), (9, 3.3, 10)]
)
def test_audits_are_at_most_a_second_apart_unless_the_user_asks_for_fewer(refresh, chunk_s, gap):
    licence = Licence(refresh, 0.1, chunk_s)
    licence.next_turn()
    licence.record_verdict(True)
    assert [licence.next_turn().is_audited for _ in range(2 * gap)] == ([False] * (gap - 1) + [True]) * 2
