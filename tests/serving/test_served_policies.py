"""Real policies behind a server, against the same ones in this process."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from fakes import UNLIMITED
from servers import in_thread, metric
from tiny_lerobot import save_policy
from tiny_token_policies import save_token_policy

from vlachunk import Controller, evaluate, load_policy
from vlachunk.bench.inputs import recorded_requests
from vlachunk.cli import main
from vlachunk.control.clocks import VirtualClock, WallClock
from vlachunk.control.messages import Error, Request
from vlachunk.errors import VlachunkError
from vlachunk.policies.engine import Engine, Job
from vlachunk.policies.loading import LoadedPolicy, open_policy
from vlachunk.policies.native.model import SentenceEncoder
from vlachunk.policies.options import Options
from vlachunk.serving.scheduler import load_for_serving
from vlachunk.sim.conveyor.world import CAMERAS

TASKS = ("Go.", "Pick up the red cup and put it in the box.", "Open the drawer.")


@pytest.fixture(scope="module")
def conveyor():
    with pytest.MonkeyPatch.context() as patch:  # which would download the sentence encoder
        patch.setattr(SentenceEncoder, "preload", lambda self: None)
        served = load_for_serving(
            open_policy("conveyor", decoding="exact", device="cpu", dtype="float64"), None
        )
    with in_thread(served) as server:
        yield server.url


def observe(spec, seed):
    rng = np.random.default_rng(seed)
    pixels = {name: rng.integers(256, size=shape, dtype=np.uint8) for name, shape in spec.cameras.items()}
    return {"pixels": pixels, "agent_pos": rng.normal(size=spec.state_size).astype(np.float32)}


@pytest.mark.slow
def test_a_served_chunk_is_the_local_one_alone_or_beside_15_others(conveyor):
    local, requests = load_policy("conveyor", device="cpu", dtype="float64"), recorded_requests(96)[::6]

    def two_chunks(policy, request):
        first = policy.predict(*request)
        *_, second = policy.stream(*request, first.actions[1:4])
        return first.tokens, first.actions.tolist(), second.tokens, second.actions.tolist()

    expected = [two_chunks(local, request) for request in requests]
    assert two_chunks(load_policy(conveyor), requests[0]) == expected[0]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(two_chunks, [load_policy(conveyor) for _ in requests], requests)) == expected
    batch = load_policy(conveyor).predict_batch(*zip(*requests[:3], strict=True))
    assert [chunk.tokens for chunk in batch] == [chunks[0] for chunks in expected[:3]]
    assert 0 < metric(conveyor, "vlachunk_accepted_total") < metric(conveyor, "vlachunk_drafted_total")


def test_it_has_the_local_policys_spec(conveyor, exact):
    np.testing.assert_equal(vars(replace(load_policy(conveyor).spec)), vars(exact.spec))


@pytest.mark.slow
def test_eval_gets_the_local_episode_and_labels_jpeg(conveyor, tmp_path):
    settings = {"episodes": 1, "max_ticks": 12, "videos": 0}
    evaluate(policy="conveyor", dtype="float64", device="cpu", out=tmp_path / "local", **settings)
    served = evaluate(policy=[conveyor, f"{conveyor}?jpeg=90"], out=tmp_path / "served", **settings)
    local, exact, _ = (
        json.loads(line)["actions"]
        for run in ("local", "served")
        for line in (tmp_path / run / "episodes.jsonl").read_text().splitlines()[1:]
    )
    assert exact == local
    assert [condition["lossy"] for condition in served["conditions"]] == [False, True]


def test_doctor_times_it(conveyor, capsys):
    assert main(["doctor", "--policy", conveyor]) == 0
    output = capsys.readouterr().out
    assert f"It is served at {conveyor}" in output and "a chunk of 12 steps takes" in output


@pytest.mark.slow
def test_the_robot_command_runs_it(conveyor, tmp_path):
    flags = ["--robot.type=vlachunk_conveyor", "--duration=1", f"--out={tmp_path}"]
    assert main(["robot", f"--policy.path={conveyor}", *flags]) == 0
    (trace,) = tmp_path.glob("*/**/trace.jsonl")
    assert json.loads(trace.read_text().splitlines()[0])["settings"]["policy"] == conveyor


def test_settings_that_change_the_actions_change_a_servers_identity(monkeypatch):
    monkeypatch.setattr(SentenceEncoder, "preload", lambda self: None)
    ways = [
        Options(*settings, "cpu", depth=9)
        for settings in [("plain", None), ("exact", None), ("relaxed", 2), ("relaxed", 3)]
    ]
    served = [load_for_serving(LoadedPolicy("conveyor", way), 1) for way in ways]
    assert [served[0].info.identity == model.info.identity for model in served] == [True, True, False, False]
    assert served[2].info.identity != served[3].info.identity
    with in_thread(served[2]) as server:
        for end in ("", "?keys=libero"):
            policy = load_policy(server.url + end, "relaxed")
            assert policy.is_lossy and policy.predict(*recorded_requests(1)[0]).lossy


def test_without_its_sentence_encoder_a_server_refuses_new_wordings_at_once(tmp_path, caplog, monkeypatch):
    encoder = SentenceEncoder(str(tmp_path), {"Go.": torch.zeros(2)})
    encoder.preload()
    assert "Only the stored wordings" in caplog.text
    monkeypatch.delattr("transformers.AutoTokenizer.from_pretrained")
    with pytest.raises(VlachunkError, match="needs the sentence encoder") as error:
        encoder.embed("Stop.")
    assert "from_pretrained" not in str(error.value) and encoder.embed("Go.").tolist() == [0, 0]


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["smolvla", "pi0", "pi05"])
def test_flow_requests_that_share_a_batch_each_continue_their_own_chunk(flows, kind, device):
    policy = open_policy(flows[kind], decoding="exact", device=device, dtype="float32")
    model, robots = policy.load_model(), range(3)
    engine, sessions = Engine(model.batcher(4)), [model.session() for _ in robots]
    alone, committed = [model.session() for _ in robots], [None] * 3
    earlier = {}
    for turn in range(2):
        asked = [(observe(policy.spec, 3 * turn + n), TASKS[n], committed[n]) for n in robots]
        for robot in robots:
            engine.add(robot, Job(sessions[robot], Request(0, *asked[robot]), seed=robot))
        engine.add("bad", Job(model.session(), Request(0, {}, "Go.", None)))
        replies = dict(engine.step())
        assert engine.is_idle and isinstance(replies["bad"], Error)
        for robot in robots:
            torch.manual_seed(robot)
            own = None if committed[robot] is None else earlier[robot].actions[1:3]
            expected = earlier[robot] = alone[robot].predict(*asked[robot][:2], own)
            np.testing.assert_allclose(replies[robot].chunk.actions, expected.actions, atol=2e-4)
        committed = [replies[robot].chunk.actions[1:3] if robot else None for robot in robots]


def test_with_a_seed_a_served_flow_policy_gives_the_local_chunks(flows):
    local = load_policy(flows["smolvla"], device="cpu")
    seen, expected = observe(local.spec, 0), []
    for seed in (7, 8):
        torch.manual_seed(seed)
        expected.append(local.predict(seen, "Go.", expected[0][2:4] if expected else None).actions)
    with in_thread(load_for_serving(local, None), seed=7) as server:
        one, another = load_policy(server.url), load_policy(server.url)
        np.testing.assert_array_equal(one.predict(seen, "Go.").actions, expected[0])
        another.predict(observe(local.spec, 1), "Stop.")
        # These rows are from a chunk of the other's, so there is nothing to continue.
        assert not np.allclose(another.predict(seen, "Go.", expected[0][2:4]).actions, expected[1], atol=1e-3)
        another.reset()
        np.testing.assert_array_equal(one.predict(seen, "Go.", expected[0][2:4]).actions, expected[1])


def test_a_lerobot_policy_that_remembers_has_a_memory_for_each_session(tmp_path, start, monkeypatch):
    local = load_policy(save_policy(tmp_path, "act", CAMERAS), "plain", device="cpu")
    kind = type(local.session.model.policy)
    predict = kind.predict_action_chunk

    def remembering(self, batch):
        self.calls.append(None)
        return predict(self, batch) + len(self.calls)

    monkeypatch.setattr(kind, "predict_action_chunk", remembering)
    monkeypatch.setattr(kind, "reset", lambda self: vars(self).setdefault("calls", []).clear())
    local.reset()
    expected = [local.predict(*start).actions for _ in range(2)]
    assert not np.allclose(*expected)
    with in_thread(served := load_for_serving(local, None)) as server:
        one, another = load_policy(server.url), load_policy(server.url)
        chunks = [client.predict(*start).actions for client in (one, another, one)]
    np.testing.assert_array_equal(chunks, [expected[0], *expected])
    first, second = (next(served.new_session().model.policy.parameters()) for _ in range(2))
    assert first is second


@pytest.mark.slow
def test_a_lerobot_token_policy_is_checked_once_for_all_its_sessions(tmp_path, monkeypatch):
    local = load_policy(save_token_policy(tmp_path / "policy", "nat_vla", steps=0), device="cpu")
    seen = observe(local.spec, 0)
    expected = local.predict(seen, "Go.")
    with in_thread(load_for_serving(local, None)) as server:
        monkeypatch.delattr("vlachunk.policies.tokens.writers.require_exact")
        monkeypatch.delattr("vlachunk.policies.tokens.writers.measure_pass_s")
        np.testing.assert_array_equal(load_policy(server.url).predict(seen, "Go.").actions, expected.actions)


@pytest.mark.sweep
@pytest.mark.parametrize("clock", [WallClock, VirtualClock])
def test_a_served_policys_draft_runs_on_the_robot_and_only_audits_cross(drafted_flows, clock):
    policy = open_policy(drafted_flows["smolvla"], decoding="relaxed", device="cpu", dtype="float32")
    seen = observe(policy.spec, 0)
    expected = load_policy(drafted_flows["smolvla"], "draft", device="cpu", dtype="float32").predict(
        seen, "Go."
    )
    joints = [f"joint_{index}.pos" for index in range(6)]
    clock = clock()
    with (
        in_thread(load_for_serving(policy, None)) as server,
        Controller(load_policy(server.url), 100, joints=joints, safety=UNLIMITED, clock=clock) as controller,
    ):
        while not controller.report or controller.report.audits < 3:
            controller.step(seen, "Go.")
            clock.sleep_until(clock.now() + 0.01)
        report = controller.report
        assert metric(server.url, 'vlachunk_requests_total{outcome="complete"}') <= 4
        assert len(report.chunk_s) > 10
    tick = next(tick for tick in reversed(report.last_ticks) if tick.drafted)
    np.testing.assert_allclose(tick.proposed, expected.actions[tick.row], atol=1e-3)
