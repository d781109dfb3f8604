import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from threading import Event

import numpy as np
import pytest
import torch
from servers import (
    SPEC,
    TIMEOUT_S,
    BadNetwork,
    counting,
    eventually,
    free_port,
    in_thread,
    metric,
    observe,
    port_of,
)

from vlachunk import Chunk, ChunkError, load_policy
from vlachunk.control.clocks import VirtualClock
from vlachunk.control.messages import Cancel, ChunkUpdate, Reset
from vlachunk.control.runners import QueueRunner
from vlachunk.control.safety import Safety, Timeouts
from vlachunk.control.scheduler import ChunkScheduler, PolicySource, ReplanRules
from vlachunk.control.trace import RunReport
from vlachunk.errors import InputError, PolicyError
from vlachunk.remote import policy as remote
from vlachunk.remote.connection import read_address
from vlachunk.spec import PolicySpec


@pytest.fixture(scope="module")
def seen():
    return []


@pytest.fixture(scope="module")
def url(seen):
    with in_thread(counting(seen=seen)) as server:
        yield server.url


def first(policy, position=0.0):
    return policy.predict(observe(position), "Go.").actions[0, 0]


def test_each_connection_is_a_session_of_its_own_until_it_is_reset(url):
    one, another = load_policy(url), load_policy(url)
    assert [first(one, 1), first(one, 1), first(another, 2), first(one, 1)] == [1, 1001, 2, 2001]
    one.reset()
    assert [first(one, 1), first(another, 2)] == [1, 1002]
    one.close()
    assert first(one, 1) == 1


def test_it_learns_the_spec_and_sends_the_committed_rows_and_the_history(seen):
    spec = replace(SPEC, history=3, state_range=np.float32([[-1], [1]]), differences=[True])
    with in_thread(counting(seen=seen, spec=spec)) as server:
        policy = load_policy(server.url)
        assert (policy.spec.action_keys, policy.spec.cameras, policy.spec.rate_hz) == (
            ["a.pos"],
            {"top": (2, 2, 3)},
            30,
        )
        assert (policy.spec.state_range.tolist(), list(policy.spec.differences)) == ([[-1], [1]], [True])
        policy.predict(observe(4) | {"history": [observe(n) for n in (1, 2, 3)]}, "Go.", [[5], [6]])
    observation, _, committed = seen[-1]
    assert [moment["observation.state"][0] for moment in observation["history"]] == [2, 3]
    assert committed.tolist() == [[5], [6]]


def test_it_takes_every_form_of_observation_and_refuses_as_a_local_policy_does(url, seen):
    policy, image = load_policy(url), np.zeros((2, 2, 3), np.uint8)
    frame = {"observation.images.top": torch.full((3, 2, 2), 0.3), "observation.state": torch.tensor([8.0])}
    assert policy.predict(frame, "Go.").actions[0] == 8
    assert seen[-1][0]["observation.images.top"].max() == np.float32(0.3)
    assert policy.predict({"a.pos": 9.0, "top": image, "unused": object()}, "Go.").actions[0] == 1009
    for observation, task, cause in [
        ({"a.pos": 1}, "Go.", "lacks the camera"),
        (observe(np.nan), "Go.", "NaN"),
        (observe(), "", "empty"),
    ]:
        with pytest.raises(InputError, match=cause):
            policy.predict(observation, task)


def test_rows_come_before_the_chunk_is_whole_and_an_abandoned_stream_is_cancelled():
    gates = {"wait": Event()}
    with in_thread(counting(gates)) as server, closing(load_policy(server.url)) as policy:
        stream = policy.stream(observe(), "wait")
        assert len((chunk := next(stream)).actions) == 6 and not chunk.complete
        stream.close()
        eventually(lambda: metric(server.url, 'vlachunk_requests_total{outcome="cancelled"}') == 1)
        gates["wait"].set()
        assert first(policy, 7) == 1007


def test_a_reset_is_answered_even_if_a_cancel_follows_it(url):
    runner = load_policy(url).make_runner()
    runner.send(Reset(3, "Go."))
    runner.send(Cancel())
    assert runner.receive(TIMEOUT_S).id == 3
    runner.close()


def test_jpeg_is_lossy_in_every_output(url, seen, caplog):
    policy = load_policy(f"{url}?jpeg=80")
    chunk = policy.predict(observe(), "Go.")
    assert seen[-1][0]["observation.images.top"].shape == (2, 2, 3)
    assert chunk.lossy and policy.is_lossy and policy.describe_weights()["lossy"]
    assert all("(lossy)" in text for text in (policy.description, policy.decoding_name, caplog.text))
    assert not load_policy(url).predict(observe(), "Go.").lossy


def test_it_reconnects_to_the_same_model_and_refuses_another(monkeypatch):
    port = free_port()
    with in_thread(counting(), port=port) as server:
        policy = load_policy(server.url)
        assert first(policy) == 0
    with in_thread(counting(), port=port):
        assert first(policy, 1) == 1
    with (
        in_thread(counting(identity="b", name="other"), port=port),
        pytest.raises(PolicyError, match=r"another model.*'other'"),
    ):
        first(policy)
    monkeypatch.setattr(remote, "RECONNECT_S", 0)
    with pytest.raises(PolicyError, match="Cannot connect"):
        first(policy)


def test_a_stream_that_is_cut_is_not_continued_by_another_chunk():
    gates = {"wait": Event()}
    with in_thread(counting(gates)) as server, closing(BadNetwork(port_of(server.url))) as network:
        stream = load_policy(network.url).stream(observe(), "wait")
        next(stream)
        network.drop()
        with pytest.raises(ChunkError, match="was lost"):
            next(stream)
        gates["wait"].set()


@pytest.mark.parametrize(
    ("end", "options", "cause"),
    [
        ("?jpg=90", {}, "Did you mean 'jpeg'"),
        ("?jpeg=0", {}, "jpeg"),
        ("?keys=aloha&jpeg=9", {}, "has no JPEG"),
        ("x", {}, "not an address"),
        ("", {"decoding": "relaxed"}, "chooses the decoding"),
        ("", {"device": "cpu"}, "chooses the device"),
        ("", {"revision": "main"}, "chooses the revision"),
    ],
)
def test_options_that_cannot_apply_are_refused(url, end, options, cause):
    with pytest.raises(InputError, match=cause):
        load_policy(url + end, **options)


def test_a_password_in_the_address_is_refused_and_not_repeated(url):
    with pytest.raises(InputError, match="cannot hold a password") as error:
        load_policy(url.replace("//", "//me:secret@"))
    assert "secret" not in str(error.value)


def test_a_robot_needs_neither_torch_nor_lerobot_nor_mujoco(url):
    program = """
import sys, time
sys.modules.update(dict.fromkeys(["torch", "lerobot", "mujoco", "transformers", "gymnasium"]))
import numpy as np, vlachunk
with vlachunk.Controller(vlachunk.load_policy(sys.argv[1] + "?jpeg=90")) as controller:
    while not (command := controller.step({"a.pos": 0.5, "top": np.zeros((2, 2, 3), np.uint8)}, "Go.")):
        time.sleep(0.03)
print(command["a.pos"])
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", program, url], capture_output=True, text=True)
    assert (json.loads(done.stdout or "null"), "Traceback" in done.stderr) == (0.5, False), done.stderr


@pytest.mark.parametrize(("is_remote", "rows"), [(False, 5), (True, 9)])
def test_a_remote_chunk_is_cut_short_only_once_it_covers_a_much_slower_answer(is_remote, rows):
    runner, report, due = QueueRunner(), RunReport(simulated=True), []
    rules = ReplanRules(2, Timeouts(Safety(max_age_s=5), 30, PolicySpec()))
    source = PolicySource(runner, rules, VirtualClock(), ["a"], report)
    scheduler = ChunkScheduler(source, source, itertools.count())
    scheduler.request({}, "Go.", 0.0)
    scheduler.timeline.executed = report.ticks = 2
    for count in range(3, 12):
        runner._replies.put(ChunkUpdate(0, Chunk(np.zeros((count, 1)), complete=False), 0.0, is_remote))
        assert list(scheduler.receive())
        due += [count] * scheduler.is_due
    assert due[0] == rows


@pytest.mark.parametrize(
    ("address", "may"),
    [
        ("ws://127.0.0.1:8000", True),
        ("ws://[::1]:8000", True),
        ("ws://localhost:8000", True),
        ("wss://lab.test", True),
        ("ws://lab.test?key_file=key.txt", True),
        ("ws://lab.test", False),
        ("ws://127.0.0.1.lab.test", False),
        ("ws://192.0.2.1:8000", False),
    ],
)
def test_a_key_never_crosses_a_network_in_the_clear_unasked(address, may):
    assert read_address(address).may_have_the_key is may


def test_threads_that_share_a_policy_each_get_their_own_chunk(url):
    with closing(load_policy(url)) as policy, ThreadPoolExecutor(4) as pool:
        chunks = list(pool.map(lambda at: policy.predict(observe(at), "Go."), range(20), timeout=TIMEOUT_S))
    assert [chunk.actions[0, 0] % 1000 for chunk in chunks] == list(range(20))


def test_closing_ends_a_predict_that_another_thread_is_waiting_in():
    gates, seen = {"wait": Event()}, []
    with in_thread(counting(gates, seen)) as server, ThreadPoolExecutor(1) as pool:
        policy = load_policy(server.url)
        answer = pool.submit(policy.predict, observe(), "wait")
        eventually(lambda: seen)
        policy.close()
        error = answer.exception(TIMEOUT_S)
        gates["wait"].set()
    assert isinstance(error, PolicyError) and "was closed" in str(error)
