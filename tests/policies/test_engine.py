import numpy as np
import pytest
import torch
from fakes import Streaming
from hypothesis import given, settings
from hypothesis import strategies as st

from vlachunk.bench.inputs import bundled_checkpoint, recorded_requests
from vlachunk.control.messages import Error, Request
from vlachunk.control.runners import as_policy
from vlachunk.policies.engine import Engine, Job, OneAtATime
from vlachunk.policies.native.model import VlaModel
from vlachunk.policies.native.policy import VlaBatcher, VlaPolicy

REQUESTS = recorded_requests(100)[::25]


@pytest.fixture(scope="module")
def model():
    """In float64, where no near-tie excuses a difference."""
    return VlaModel(bundled_checkpoint(), torch.device("cpu"), torch.float64)


@pytest.fixture(scope="module")
def expected(model):
    """For each request, with no committed rows and with three."""
    plain = VlaPolicy(model, "plain")
    free = [plain.predict(*request) for request in REQUESTS]
    committed = [chunk.actions[2:5] for chunk in free]
    forced = [plain.predict(*request, rows) for request, rows in zip(REQUESTS, committed, strict=True)]
    return {False: ([None] * len(free), free), True: (committed, forced)}


def finish(engine):
    replies = {}
    while not engine.is_idle:
        replies |= engine.step()
    return replies


def job(index, committed=None, session=None, **others):
    return Job(session, Request(index, *REQUESTS[index], committed), **others)


def test_the_robot_that_runs_out_first_goes_first():
    engine = Engine(OneAtATime())
    for robot, runs_out_s in zip("abcd", (3, 1, 4, 2), strict=True):
        engine.add(robot, job(0, session=as_policy(Streaming(2)).session, runs_out_s=runs_out_s))
    assert list(finish(engine)) == list("bdac")


def test_a_newer_request_replaces_the_robots_own_and_no_other():
    engine = Engine(OneAtATime())
    engine.add("a", job(0, session=as_policy(Streaming()).session))
    engine.add("b", job(1, session=as_policy(Streaming()).session, runs_out_s=1))
    assert [(robot, reply.id) for robot, reply in engine.step()] == [("a", 0)]
    engine.add("a", job(2, session=as_policy(Streaming()).session, runs_out_s=2))
    assert [(robot, reply.id) for robot, reply in finish(engine).items()] == [("b", 1), ("a", 2)]


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 5), st.none() | st.integers(0, len(REQUESTS) - 1), st.booleans(), st.integers(0, 2)
        ),
        min_size=4,
        max_size=12,
    ),
    st.integers(1, 6),
    st.sampled_from(["dynamic", 7]),
)
def test_whoever_joins_and_leaves_each_robot_gets_the_rows_of_plain_decoding(
    model, expected, events, limit, depth
):
    engine, asked, finished = Engine(VlaBatcher(VlaPolicy(model, depth=depth), limit)), {}, set()

    def step():
        for robot, reply in engine.step():
            rows = reply.chunk.actions
            np.testing.assert_array_equal(rows, asked[robot].actions[: len(rows)])
            if reply.chunk.complete:
                assert reply.chunk.tokens == asked[robot].tokens
                finished.add(robot)

    for robot, index, commits, steps in events:
        finished.discard(robot)
        if index is None:
            engine.cancel(robot)
            asked.pop(robot, None)
        else:
            engine.add(robot, job(index, expected[commits][0][index]))
            asked[robot] = expected[commits][1][index]
        for _ in range(steps):
            step()
    while not engine.is_idle:
        step()
    assert finished == set(asked)


def test_requests_share_passes_and_join_between_them(model, monkeypatch):
    sizes, forward = [], model.decoder.logits
    monkeypatch.setattr(
        model.decoder, "logits", lambda features: sizes.append(len(features)) or forward(features)
    )
    engine = Engine(VlaBatcher(VlaPolicy(model, "plain"), 3))
    for robot in range(4):
        engine.add(robot, job(robot))
        engine.step()
    engine.cancel(0)
    engine.cancel(1)
    engine.step()
    assert sizes == [1, 2, 3, 3, 2]


def test_a_busy_batch_lets_newcomers_in_at_every_third_pass(model):
    engine, waiting = Engine(VlaBatcher(VlaPolicy(model, "plain"), 16)), []
    for robot in range(10):
        engine.add(robot, job(0))
        engine.step()
        waiting.append(engine.waiting)
    assert waiting == [0, 0, 0, 0, 1, 2, 0, 1, 2, 0]


def test_depth_falls_as_robots_join(model):
    depths = []
    for robots in (1, 16):
        policy = VlaPolicy(model)
        policy.assume_cost(lambda tokens: 1 + tokens / 40)
        engine, rounds = Engine(VlaBatcher(policy, robots)), []
        for index in range(16):
            engine.add(index, job(index % len(REQUESTS)))
        rounds = [verified for reply in finish(engine).values() for verified in reply.chunk.rounds]
        depths.append(np.mean([verified.drafted for verified in rounds]))
    assert depths[1] < 0.5 * depths[0]


def test_a_bad_request_fails_alone_and_leaves_nothing_in_its_row(model, expected):
    batcher = VlaBatcher(VlaPolicy(model, "plain"), 3)
    engine = Engine(batcher)
    engine.add("good", job(0))
    engine.add("poisoned", job(1))
    engine.add("bad", Job(None, Request(0, {"pixels": {}, "agent_pos": []}, "Go.", None)))
    ((robot, failure),) = engine.step()
    assert robot == "bad" and "lacks the camera" in str(failure.error)
    with torch.inference_mode():
        batcher._target.cache.values[:, 1] = torch.nan
    for _ in range(10):
        engine.step()
    engine.cancel("poisoned")
    engine.add("next", job(2))
    replies = finish(engine)
    assert [replies[name].chunk.tokens for name in ("good", "next")] == [
        expected[False][1][n].tokens for n in (0, 2)
    ]


def test_a_pass_that_fails_fails_those_in_it_and_the_engine_goes_on(model, monkeypatch):
    engine = Engine(VlaBatcher(VlaPolicy(model, depth=9), 2))
    for robot in range(3):
        engine.add(robot, job(robot))
    with monkeypatch.context() as patch:
        patch.setattr(model.decoder, "logits", None)
        assert [(robot, type(reply)) for robot, reply in engine.step()] == [(0, Error), (1, Error)]
    assert finish(engine)[2].chunk.complete


def test_others_wait_for_a_fixed_shape_target_and_then_share(expected):
    fixed = VlaModel(bundled_checkpoint(), torch.device("cpu"), torch.float64, fixed_shapes=True)
    engine = Engine(VlaBatcher(VlaPolicy(fixed, depth=9), 4))
    engine.add(0, job(0))
    engine.step()
    engine.add(1, job(1))
    engine.add(2, job(2))
    engine.step()
    assert engine.waiting == 2
    assert [r.chunk.tokens for _, r in sorted(finish(engine).items())] == [
        e.tokens for e in expected[False][1][:3]
    ]
