"""A draft on the robot's side, with a policy whose verdicts are scripted."""

import math
import threading
from dataclasses import replace
from itertools import chain, groupby, repeat
from types import SimpleNamespace

import numpy as np
import pytest
from fakes import TICK_S, UNLIMITED, Arm
from hypothesis import given
from hypothesis import strategies as st

from vlachunk import Chunk, ChunkError, Executor, Safety
from vlachunk.control.clocks import VirtualClock
from vlachunk.control.draft import Draft
from vlachunk.control.messages import Ready
from vlachunk.control.runners import BasePolicy
from vlachunk.inspection.jumps import worst_jumps
from vlachunk.inspection.trace import read_trace
from vlachunk.robots.terminal import status_line
from vlachunk.spec import PolicySpec
from vlachunk.types import Round, Work

ROWS = 24
STAYS = Safety(max_step=math.inf, return_to_start=False)
DRAFTS, POLICYS = 10.0, -10.0  # action


class SteadyDraft(Draft):
    def guess(self, frames, state):
        return (np.full((ROWS, 1), DRAFTS, np.float32),) * 2


class Auditing(BasePolicy):
    """Each verdict is the rows that it accepts, or something to call for them. The last one repeats."""

    spec = PolicySpec(1, 1, ["a.pos"], ["a.pos"], is_audited=True)

    def __init__(self, *verdicts, refresh=2):
        self.verdicts = chain(verdicts, repeat(verdicts[-1]))
        self.refresh = refresh
        self.sent_weights = 0
        self.session = SimpleNamespace(ready=self.ready, answer=self.audit, reset=bool, assume_cost=bool)

    def ready(self, message):
        if message.draft_for is None:
            return Ready(message.id)
        with_weights = not message.has_weights
        self.sent_weights += with_weights
        weights = {"some": np.zeros(1)} if with_weights else {}
        return Ready(message.id, SteadyDraft(weights, *[np.zeros(1)] * 3, self.refresh, 0.01))

    def audit(self, request):
        accepted = next(self.verdicts)
        accepted = accepted() if callable(accepted) else accepted
        is_drafted = accepted >= request.proposal.least_rows
        actions = request.proposal.actions[:accepted] if is_drafted else np.full((ROWS, 1), POLICYS)
        rounds = (Round(ROWS, ROWS, accepted),)
        yield Chunk(actions, rounds=rounds, listed_work=(Work("pass"),), drafted=is_drafted, lossy=True)


def run(policy, count, *audit_ticks, on_tick=None, safety=UNLIMITED, trace=None):
    """A letter for each tick: d for the draft's action, p for the policy's, and - for a hold."""
    costs = chain(audit_ticks, repeat(audit_ticks[-1]))
    clock = VirtualClock(lambda chunk: next(costs) * TICK_S if chunk.passes else 0)
    ticks = []

    def note(tick):
        ticks.append(tick)
        if on_tick:
            on_tick(executor, tick)

    with Executor(policy, Arm(), clock=clock, safety=safety, trace=trace) as executor:
        executor.run("go", until=lambda: len(ticks) == count, on_tick=note)
    assert all(tick.hold or tick.proposed == (DRAFTS if tick.drafted else POLICYS) for tick in ticks)
    return "".join("-" if tick.hold else "pd"[tick.drafted] for tick in ticks), ticks, executor


def stretches(drivers):
    return [(driver, len(list(same))) for driver, same in groupby(drivers)]


def test_the_draft_drives_on_fresh_frames_through_audits_that_outlast_a_chunk():
    drivers, ticks, executor = run(Auditing(ROWS), 300, 40)
    assert stretches(drivers) == [("-", 40), ("p", 4), ("d", 256)]
    assert max(tick.observation_age_s for tick in ticks[44:]) < 4 * TICK_S
    assert (executor.report.audits, executor.report.refusals, executor.report.warnings[1:]) == (7, 0, [])
    assert "draft drives | drafted 85% | refused 0/7" in status_line(executor.report)


def test_a_refusal_hands_over_to_its_exact_chunk_with_no_hold_and_two_passes_hand_back():
    drivers, _, _ = run(Auditing(ROWS, 0, 0, ROWS), 70, 5)
    assert stretches(drivers) == [("-", 5), ("p", 4), ("d", 13), ("p", 15), ("d", 33)]


def test_with_no_latency_a_refused_chunk_never_runs_as_for_a_caller_that_waits():
    drivers, _, _ = run(Auditing(ROWS, 0), 20, 0)
    assert stretches(drivers) == [("p", 4), ("d", 8), ("p", 8)]


def lost():
    raise ChunkError("The connection was lost.")


@pytest.mark.parametrize(("verdict", "ticks", "drives"), [(ROWS, math.inf, 24), (lost, 2, 8)])
def test_a_licence_that_is_not_renewed_ends_in_a_hold(verdict, ticks, drives):
    drivers, _, _ = run(Auditing(ROWS, verdict), 100, 2, ticks)
    assert stretches(drivers)[2:] == [
        ("d", pytest.approx(drives, abs=1)),
        ("-", pytest.approx(94 - drives, abs=1)),
    ]


@pytest.mark.parametrize("order", ["pause", "set_task"])
def test_an_order_ends_the_licence(order):
    def on_tick(executor, tick):
        if tick.index == 20:
            executor.pause() if order == "pause" else executor.set_task("other")
            executor.resume()

    policy = Auditing(ROWS)
    drivers, _, _ = run(policy, 40, 3, on_tick=on_tick)
    assert [driver for driver, _ in stretches(drivers)] == list("-pd-pd")
    assert policy.sent_weights == 1


@pytest.mark.slow
@given(st.lists(st.sampled_from([0, 4, 9, ROWS]), min_size=1), st.integers(0, 14))
def test_with_a_refresh_of_0_only_verified_rows_run(verdicts, latency):
    _, ticks, _ = run(Auditing(*verdicts, refresh=0), 80, latency)
    accepted = {
        delivery.id: delivery.chunk.rounds[0].accepted for tick in ticks for delivery in tick.deliveries
    }
    assert all(tick.row < accepted[tick.request_id] for tick in ticks if tick.drafted)


@given(st.lists(st.sampled_from([0, ROWS]), min_size=1), st.lists(st.integers(0, 40), min_size=1))
def test_the_draft_drives_only_after_a_pass_and_no_switch_leaps(verdicts, latencies):
    _, ticks, _ = run(Auditing(*verdicts), 150, *latencies, safety=Safety(max_step=1))
    latest = None
    for tick in ticks:
        latest = next(
            (delivery.chunk.verdict for delivery in tick.deliveries[::-1] if delivery.chunk.verdict), latest
        )
        assert latest == "passed" or not tick.drafted
    sent = [0, *(float(tick.sent[0]) for tick in ticks if tick.sent is not None)]
    assert np.abs(np.diff(sent)).max(initial=0) <= 1


@pytest.mark.slow
def test_in_real_time_the_draft_goes_on_while_an_audit_blocks(monkeypatch):
    monkeypatch.setattr("vlachunk.control.drafting._MIN_AUDIT_TIMEOUT_S", 60)
    is_auditing = threading.Event()
    may_answer = threading.Event()
    guessed_in = set()
    guess = SteadyDraft.guess

    def blocked():
        is_auditing.set()
        return ROWS * may_answer.wait(60)

    def noting(*arguments):
        guessed_in.add(threading.current_thread())
        return guess(*arguments)

    monkeypatch.setattr(SteadyDraft, "guess", noting)
    meanwhile = []
    with Executor(Auditing(ROWS, blocked), Arm(), 200, safety=UNLIMITED) as executor:
        executor.run(
            "go",
            60,
            until=lambda: len(meanwhile) > 3 * ROWS,
            on_tick=lambda tick: tick.drafted and is_auditing.is_set() and meanwhile.append(tick),
        )
        may_answer.set()
    assert len(meanwhile) > 3 * ROWS
    assert threading.current_thread() not in guessed_in


def test_the_trace_says_who_drove_and_why_that_changed(tmp_path):
    drivers, _, executor = run(Auditing(ROWS, 0), 40, 5, safety=STAYS, trace=tmp_path)
    trace = read_trace(executor.trace_path)
    assert trace.is_drafted[:40].tolist() == [driver == "d" for driver in drivers]
    refusals = executor.report.refusals
    assert f"refused {refusals} of {refusals + 1} audited" in trace.note_of_drivers
    causes = {jump.cause for jump in worst_jumps(trace, 2)}
    assert causes == {"The draft took over from the policy.", "The policy took over from the draft."}


@pytest.mark.parametrize("audit_ticks", [5, 45])
@pytest.mark.parametrize("replan_ticks", [4, 12, 20, 100])
def test_an_audit_starts_each_second_or_once_the_last_has_ended(replan_ticks, audit_ticks, monkeypatch):
    monkeypatch.setattr(SteadyDraft, "guess", lambda *inputs: (np.full((100, 1), DRAFTS, np.float32),) * 2)
    policy = Auditing(100, refresh=4)
    policy.spec = replace(policy.spec, replan_ticks=replan_ticks)
    drivers, ticks, _ = run(policy, 400, audit_ticks)
    verdicts = [tick.index for tick in ticks if any(delivery.chunk.verdict for delivery in tick.deliveries)]
    assert set(drivers[100:]) == {"d"}
    assert np.diff(verdicts[1:]).max() <= max(30, audit_ticks) + 1
