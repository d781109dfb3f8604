"""Relaxed decoding of flow policies: the check against LeRobot's own network, and the rules around it."""

import shutil
from copy import deepcopy
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lerobot.policies import get_policy_class
from tiny_flow import KINDS, ROWS, TASK, apart, observe, seeded

from vlachunk import VlachunkError, accelerate, load_policy
from vlachunk.control.messages import Request
from vlachunk.policies.flow import speculator
from vlachunk.policies.flow.check import Memory, accepted_rows, anchored_moves, distances, steady_rows
from vlachunk.policies.session import Options
from vlachunk.types import STATE, ChunkRow

CPU = {"device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="module")
def models(drafted_flows):
    return {
        kind: load_policy(each, "relaxed", **CPU).resident().model for kind, each in drafted_flows.items()
    }


@pytest.fixture
def session(models, monkeypatch):
    """SmolVLA's. Its check finds each row near, up to `near_rows`."""
    model = models["smolvla"]
    monkeypatch.setattr(model.drafter, "threshold", 1.0)

    def start(near_rows=ROWS, **options):
        monkeypatch.setattr(model, "options", Options("relaxed", **options))
        made = model.session()
        made.near_rows = near_rows
        monkeypatch.setattr(speculator, "distances", lambda *_: 1.5 * (torch.arange(ROWS) >= made.near_rows))
        return made

    return start


def kinds_of(session, count, task=TASK):
    """d is drafted, x is exact after a refusal, and e is exact with no check."""
    chunks = [session.predict(observe(), task) for _ in range(count)]
    assert all(each.lossy and each.complete for each in chunks)
    return "".join("d" if each.drafted else "x" if each.rounds else "e" for each in chunks)


@pytest.mark.parametrize("kind", KINDS)
def test_the_check_is_lerobots_expert_on_the_old_frames_and_the_present_state(kind, models, flows):
    model, old, actions = models[kind], observe(0), torch.randn(ROWS, 6)
    # pi0.5 has its state among its words, so it keeps the old one.
    mixed = old | {"agent_pos": observe(kind != "pi05")["agent_pos"]}
    check, kept = model.drafter.check, []
    next(model.engine.sample(model.layout.request(model.batch(old, TASK)), keep=kept.append))
    with torch.inference_mode():
        moves = check(kept[0], model.layout.state(model.batch(observe(1), TASK)), actions)

    plain, velocities = load_policy(flows[kind], "plain", **CPU).resident().model, []
    flow = plain.policy.model
    flow.action_out_proj.register_forward_hook(lambda *call: velocities.append(call[2][0, :, :6]))
    for level, noise, move in zip((0.3, 0.5), check.noise, moves, strict=True):
        fixed = {
            "sample_noise": lambda *_, n=noise: n[None],
            "sample_time": lambda *_, t=level: torch.tensor([t]),
        }
        with patch.multiple(flow, **fixed), torch.no_grad():
            plain.policy.forward(plain.batch(mixed, TASK) | {"action": actions[None]})
        assert apart(move, level * (noise[:, :6] - actions - velocities[-1])) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_a_tolerance_of_0_is_exact(kind, drafted_flows):
    def run(policy):
        first = policy.predict(observe(0), TASK)
        return [first, *policy.stream(observe(1), TASK, first.actions[2:5])]

    exact = seeded(run, load_policy(drafted_flows[kind], **CPU))
    relaxed = seeded(run, load_policy(drafted_flows[kind], "relaxed", tolerance=0, **CPU))
    for ours, theirs in zip(relaxed, exact, strict=True):
        assert np.array_equal(ours.actions, theirs.actions)
        assert (ours.work, ours.lossy, ours.complete) == (theirs.work, False, theirs.complete)


@pytest.mark.parametrize("kind", KINDS)
def test_a_moving_arm_keeps_its_context_and_a_new_instruction_does_not(kind, models):
    session = models[kind].session()
    requests = [(0, TASK), (1, TASK), (2, "Go"), (3, "Go")]
    chunks = [session.predict(observe(seed), task) for seed, task in requests]
    assert [each.drafted for each in chunks] == [False, True, False, True]
    assert [each.stage for each in chunks[1].work] == ["draft", *["prefill"] * (kind == "smolvla"), "pass"]
    assert (chunks[1].passes, chunks[1].drafts, chunks[1].work[-1].size) == (1, 1, 2 * ROWS)


@pytest.mark.parametrize("near", range(ROWS + 1))
def test_only_the_rows_before_the_first_far_one_are_delivered(near, session):
    def two_chunks(near_rows):
        started = session(near_rows)
        return [seeded(started.predict, observe(seed), TASK) for seed in range(2)]

    (_, whole), (first, cut) = two_chunks(ROWS), two_chunks(near)
    if near >= 4:
        assert np.array_equal(cut.actions, whole.actions[:near])
    else:
        assert np.array_equal(cut.actions, seeded(session().predict, observe(1), TASK).actions)
        assert cut.work[3:] == first.work
    assert (cut.drafted, cut.rounds[0].accepted) == (near >= 4, near * (near >= 4))


def test_the_tolerance_multiplies_the_threshold(session):
    assert kinds_of(session(0, tolerance=1.4), 2) == "ex"
    assert kinds_of(session(0, tolerance=1.6), 2) == "ed"


def test_an_old_context_is_refreshed_and_the_chunk_before_says_so(session):
    assert kinds_of(session(), 11) == "edddddddded"
    assert kinds_of(session(refresh=0), 3) == "eee"
    short = session(refresh=2)
    assert [short.predict(observe(), TASK).drafts_next for _ in range(4)] == [True, True, False, True]
    short.reset()
    assert kinds_of(short, 4) == "edde"


def test_drafting_rests_ever_longer_while_drafts_fail_and_returns_when_they_pass(session):
    failing = session(0)
    assert kinds_of(failing, 15) == "exxxexeexeeeexe"
    failing.near_rows = ROWS
    assert kinds_of(failing, 10) == "eeeeeeeddd"


def test_a_gripper_that_moves_brings_an_exact_chunk(session, models, monkeypatch):
    drafter, steady = models["smolvla"].drafter, session()
    monkeypatch.setattr(drafter, "grippers", [5])
    for moves_at, rows in ((9, 9), (3, ROWS)):
        steady.reset()
        steady.predict(observe(), TASK)
        drafted = steady.sampler.speculator._memory.chunk[0].repeat(1, ROWS, 1)
        drafted[0, moves_at:, 5] += 0.6
        drafted[0, :, 4] += 3  # no gripper
        monkeypatch.setattr(drafter, "guess", lambda *_, given=drafted: given)
        chunk = steady.predict(observe(), TASK)
        assert (len(chunk.actions), chunk.drafted) == (rows, moves_at == 9)


@pytest.mark.parametrize(("start", "expected"), [(0, None), (7, None), (7, 4), (ROWS - 4, 12)])
def test_on_the_plan_a_draft_is_judged_as_the_rest_of_the_old_chunk(start, expected):
    rng, asked = torch.Generator().manual_seed(start), []
    old, actions = torch.randn(2, ROWS, 6, generator=rng)
    actions[: ROWS - start] = old[start:] + 0.1

    def judge(reading, state, chunk):
        asked.append((reading, state))
        return (old - chunk)[None]

    memory = Memory("old", torch.zeros(1), old, expected)
    moves, found = anchored_moves(judge, "plan", memory, torch.ones(1, 6), actions, torch.ones(6))
    assert (found, asked) == (start, [("old", None)])
    torch.testing.assert_close(moves[0, : ROWS - start], torch.full((ROWS - start, 6), -0.1))
    # No row past the old chunk's end is accepted, however wide the tolerance.
    assert accepted_rows(distances(moves, actions, ()), 1e6, torch.tensor(ROWS)) == ROWS - start


def test_where_the_plan_is_steady_the_expected_row_decides():
    memory = Memory(None, torch.zeros(1), torch.ones(ROWS, 6), expected_row=9)
    _, start = anchored_moves(
        lambda *given: given[2][None], "plan", memory, None, memory.chunk, torch.ones(6)
    )
    assert start == 9


def test_a_drift_counts_whole_a_spike_counts_a_fifth_and_a_fast_move_may_be_off_by_more():
    spike, drift = torch.zeros(1, 32, 2), torch.full((1, 32, 2), 0.3)
    spike[0, 2, 1] = -2
    assert distances(spike, drift[0], ())[:4].tolist() == pytest.approx([2 / 32, 2 / 31, 0.4, 0])
    actions = torch.full((32, 2), -0.5)
    assert distances(drift, actions, [0])[0] == pytest.approx(0.3)
    assert distances(drift, actions, [0, 1])[0] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("gap", "wait", "pattern"), [(4, 0, "edddde"), (4, 6, "edde"), (4, 17, "ee"), (8, 0, "exxdded")]
)
def test_a_plan_is_followed_until_just_enough_is_left_to_wait_for_the_next(
    gap, wait, pattern, models, monkeypatch
):
    """The draft repeats the plan, in which joint 0 rises by 0.01 a row, and the check allows no slip."""
    drafter, model = models["smolvla"].drafter, models["smolvla"]
    plan = torch.zeros(1, 3 * ROWS, 32)
    plan[0, :, 0] = 0.01 * torch.arange(3 * ROWS)

    def sample(request, first_rows, keep, real=model.engine.sample):
        next(real(request, 0, keep))
        yield plan[:, :ROWS]

    monkeypatch.setattr(model.engine, "sample", sample)
    settings = {
        "anchor": "plan",
        "threshold": 0.005,
        "judge": lambda _, __, chunk: plan[:, :ROWS, :6] - chunk,
    }
    with patch.multiple(drafter, **settings, guess=lambda *_: plan[:, row : row + ROWS, :6]):
        following, request = (
            speculator.Speculator(drafter, 1.0, 8),
            model.layout.request(model.batch(observe(), TASK)),
        )
        row, seen = 0, ""
        for _ in pattern:
            proposal = following.propose(request, torch.zeros(1, 6), TASK, wait)
            seen += "e" if not proposal else "d" if proposal.accepted else "x"
            if seen[-1] != "d":
                next(following.exact(request, torch.zeros(1, 6), 0))
            row = row + gap if seen[-1] == "d" else max(gap, wait)
    assert seen == pattern


@given(st.lists(st.tuples(st.sampled_from([0.0, 0.9, 1.1, np.nan]), st.sampled_from([0, 0, 1])), min_size=1))
def test_no_row_is_accepted_past_one_that_is_far_or_moves_a_gripper(rows):
    distance, gripper = torch.tensor(rows).T
    count = int(
        accepted_rows(distance, 1.0, steady_rows(gripper[:, None], torch.zeros(1), torch.ones(1), [0]))
    )
    good = next((at for at, (far, moved) in enumerate(rows) if not far <= 1 or moved), len(rows))
    assert count == (good if good >= min(4, len(rows)) else 0)


def test_sessions_and_warm_ups_leave_no_context_behind(models, drafted_flows):
    first, second = models["smolvla"].session(), models["smolvla"].session()
    assert (kinds_of(first, 2), kinds_of(second, 1)) == ("ed", "e")
    policy = load_policy(drafted_flows["smolvla"], "relaxed", **CPU)
    policy.warm_up(TASK)
    assert kinds_of(policy, 1) == "e"


def test_an_exact_chunk_continues_a_drafted_one_that_is_shorter_than_the_wait(session):
    short = session(6)
    exact, drafted = (short.predict(observe(seed), TASK) for seed in range(2))
    waited = np.concatenate([drafted.actions[4:], exact.actions[10:14]])
    prefix = short._prefix(Request(0, {}, TASK, waited, continues=ChunkRow(drafted.id, 4)).arguments[2])
    assert np.array_equal(prefix["canonical_continuation"], drafted.actions[4:])


def test_the_draft_alone_never_runs_the_policy(drafted_flows):
    policy = load_policy(drafted_flows["smolvla"], "draft", **CPU)
    policy.resident().model.engine.encode = policy.resident().model.drafter.judge = None
    first, second = (policy.predict(observe(seed), TASK) for seed in range(2))
    assert (first.actions.shape, first.passes, first.lossy) == ((ROWS, 6), 0, True)
    assert not np.allclose(first.actions, second.actions)
    with pytest.raises(VlachunkError, match=r"draft \(lossy\) decoding. It takes one request at a time"):
        policy.predict_batch([observe()], [TASK])


@pytest.mark.parametrize("decoding", ["exact", "plain"])
def test_fewer_steps_are_lerobots_and_are_lossy(decoding, flows):
    policy, own = (
        load_policy(flows["smolvla"], decoding, flow_steps=1, **CPU),
        load_policy(flows["smolvla"], "plain", **CPU),
    )
    own.resident().model.config.num_steps = 1
    chunk = seeded(policy.predict, observe(), TASK)
    assert apart(chunk.actions, seeded(own.predict, observe(), TASK).actions) < 1e-4
    assert (chunk.passes, chunk.lossy, policy.describe_weights()["lossy"]) == (1, True, True)
    assert "1 steps (lossy)" in policy.description


@pytest.mark.parametrize("decoding", ["relaxed", "draft"])
def test_a_missing_or_foreign_draft_is_refused_with_the_command_that_makes_one(
    decoding, flows, drafted_flows, tmp_path
):
    with pytest.raises(
        VlachunkError, match=f"has no draft.*`vlachunk distill --policy {flows['pi0']} --dataset"
    ):
        load_policy(flows["pi0"], decoding)
    shutil.copytree(flows["pi0"], tmp_path / "mixed")
    shutil.copytree(drafted_flows["pi05"] / "draft", tmp_path / "mixed" / "draft")
    with pytest.raises(VlachunkError, match=r"another target. Run `vlachunk distill --policy"):
        load_policy(tmp_path / "mixed", decoding)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decoding": "relaxed", "tolerance": -0.1}, "tolerance must be a number from 0"),
        ({"decoding": "relaxed", "tolerance": np.nan}, "tolerance must be"),
        ({"decoding": "relaxed", "tolerance": "1"}, "tolerance must be"),
        ({"decoding": "relaxed", "refresh": 1.5}, "refresh must be a whole number"),
        ({"decoding": "relaxed", "refresh": True}, "refresh must be"),
        ({"tolerance": 1}, "tolerance applies to relaxed decoding only, not to exact"),
        ({"decoding": "draft", "refresh": 2}, "refresh applies to relaxed"),
        ({"flow_steps": 0}, "flow_steps must be a whole number from 1"),
    ],
)
def test_bad_settings_are_named(settings, message, drafted_flows):
    with pytest.raises(VlachunkError, match=message):
        load_policy(drafted_flows["smolvla"], **settings)


def test_a_token_policy_takes_no_flow_settings():
    with pytest.raises(VlachunkError, match=r"Only a flow policy .* takes refresh"):
        load_policy("conveyor", "relaxed", refresh=4)


@pytest.mark.parametrize(
    "kind", [KINDS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in KINDS[1:])]
)
def test_accelerate_drafts_as_load_policy_does(kind, models, drafted_flows, caplog):
    model, session = models[kind], models[kind].session()
    policy = get_policy_class(kind).from_pretrained(drafted_flows[kind])
    assert accelerate(policy, dtype="float32", decoding="relaxed", refresh=1) is policy
    assert "relaxed (lossy)" in caplog.text
    batches = [
        {
            key: each / 255 if "images" in key else each
            for key, each in model.batch(observe(seed), TASK).items()
        }
        for seed in range(2)
    ]
    for seed, batch in enumerate(batches):
        # As floats too, since the draft's view of bytes may round to the next grey level.
        images = {key: each[0] for key, each in batch.items() if "images" in key}
        expected = seeded(session.predict, images | {STATE: observe(seed)["agent_pos"]}, TASK)
        actions = seeded(lambda b=batch: torch.cat([policy.select_action(dict(b)) for _ in range(ROWS)]))
        assert apart(model.after(actions[None])[0], expected.actions) < 1e-4
        assert expected.drafted == bool(seed)

    exact = seeded(accelerate(deepcopy(policy), dtype="float32").predict_action_chunk, dict(batches[1]))
    assert apart(seeded(policy.predict_action_chunk, dict(batches[1])), exact) < 1e-5  # the refresh
    policy.reset()
    assert apart(seeded(policy.predict_action_chunk, dict(batches[1])), exact) < 1e-5
    assert apart(seeded(deepcopy(policy).predict_action_chunk, dict(batches[1])), exact) < 1e-5
    assert apart(seeded(policy.predict_action_chunk, dict(batches[1])), exact) > 0.1
    two = {
        key: torch.cat([each] * 2) for key, each in batches[0].items() if torch.is_tensor(each) and each.ndim
    }
    assert len(policy.predict_action_chunk(two)) == len(two[STATE]) == 2
    accelerate(policy, dtype="float32")
    assert apart(seeded(policy.predict_action_chunk, dict(batches[1])), exact) < 1e-5
