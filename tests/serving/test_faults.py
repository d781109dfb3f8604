"""A real server process, in real time, with a bad network, bad neighbours, or a kill."""

import json
import os
import random
import shutil
import signal
import socket
import struct
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from threading import Event, Thread

import msgpack
import numpy as np
import psutil
import pytest
from fakes import Arm
from servers import (
    TIMEOUT_S,
    BadNetwork,
    counting,
    eventually,
    free_port,
    get,
    in_process,
    in_thread,
    metric,
    port_of,
    raw,
)
from websockets import ConnectionClosed

from vlachunk import Controller, Executor, Safety, load_policy
from vlachunk.bench.inputs import recorded_requests
from vlachunk.cli import main
from vlachunk.errors import PolicyError
from vlachunk.files import bundled
from vlachunk.remote.codec import Jpeg, pack, unpack

pytestmark = pytest.mark.slow

MAX_AGE_S, MB = 0.5, 2**20
SEEN, TASK = recorded_requests(1)[0]


@pytest.fixture(scope="module")
def server():
    with in_process("--max-message-mb", 1) as child:
        yield child


class Run:
    """An executor on a fake arm. Each step of the script is called on every tick, until it returns True."""

    def __init__(self, url, timeout_s=TIMEOUT_S):
        self.arm, self.ticks, self._url, self._timeout_s = Arm(), [], url, timeout_s
        self._since = 0

    def follow(self, *script):
        steps, safety = list(script), Safety(max_age_s=MAX_AGE_S, policy_timeout_s=self._timeout_s)

        def is_over():
            if steps[0]():
                del steps[0]
            return not steps

        try:
            with Executor(load_policy(self._url), self.arm, safety=safety) as executor:
                executor.run("Go.", TIMEOUT_S, until=is_over, on_tick=self.ticks.append)
            assert not steps
        finally:
            self._require_only_fresh_and_verified_actions()

    def forget(self):
        self._since = len(self.ticks)

    def moves(self):
        return len(self.ticks) > self._since + 15 and not any(tick.starved for tick in self.ticks[-15:])

    def holds(self):
        return all(tick.starved for tick in self.ticks[-30:])

    def _require_only_fresh_and_verified_actions(self):
        verified, last = {}, None
        for tick in self.ticks:
            verified |= {delivery.id: delivery.chunk.actions for delivery in tick.deliveries}
            if tick.starved:
                assert last is None or tick.action == last
            else:
                assert tick.proposed == verified[tick.request_id][tick.row]
                assert tick.observation_age_s <= MAX_AGE_S + tick.lateness_s + 1e-3
            last = tick.action
        assert self.arm.log[-1] == "stop"


def once(action, *arguments):
    return lambda: action(*arguments) or True


@pytest.mark.parametrize("protocol", ["", "?keys=lerobot"])
def test_delay_jitter_a_stall_and_a_drop_each_end_in_a_hold_and_then_motion(protocol):
    with in_thread(counting()) as ours, closing(BadNetwork(port_of(ours.url))) as network:
        network.delay_s, run = (0.01, 0.04), Run(network.url + protocol)  # each way
        run.follow(
            run.moves,
            once(setattr, network, "is_stalled", True),
            run.holds,
            once(setattr, network, "is_stalled", False),
            run.moves,
            once(network.drop),
            lambda: network.connections > 2,
            once(run.forget),
            run.moves,
        )


def test_a_connection_that_goes_silent_for_good_is_replaced():
    with in_thread(counting()) as ours, closing(BadNetwork(port_of(ours.url))) as network:
        run = Run(network.url)
        run.follow(
            run.moves,
            once(setattr, network, "is_stalled", True),
            lambda: network.connections > 2,
            once(setattr, network, "is_stalled", False),
            run.moves,
        )


def test_with_no_server_the_robot_holds_and_then_stops():
    with in_thread(counting()) as ours:
        run = Run(ours.url, timeout_s=2)
        with pytest.raises(PolicyError, match="no usable action for 2 s"):
            run.follow(run.moves, once(ours.stop), bool)
        assert run.holds()


def test_a_server_that_comes_back_with_another_model_stops_the_robot():
    with (
        in_thread(counting()) as ours,
        in_thread(counting(identity="b")) as other,
        closing(BadNetwork(port_of(ours.url))) as network,
        pytest.raises(PolicyError, match="another model"),
    ):
        run = Run(network.url)
        run.follow(run.moves, once(setattr, network, "port", port_of(other.url)), once(network.drop), bool)


@contextmanager
def haproxy(*replicas):
    program = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip("needs HAProxy")
    env = {
        f"VLACHUNK_REPLICA_{n}": replica.url.removeprefix("ws://") for n, replica in enumerate(replicas, 1)
    }
    env["VLACHUNK_LISTEN"] = f"127.0.0.1:{free_port()}"
    with subprocess.Popen([program, "-db", "-f", bundled("configs", "haproxy.cfg")], env=env) as child:
        try:
            url = f"ws://{env['VLACHUNK_LISTEN']}"
            eventually(lambda: is_healthy(url))
            yield url
        finally:
            child.kill()


def is_healthy(url):
    with suppress(OSError):
        return get(url, "/healthz") == "OK\n"


def test_behind_haproxy_the_robots_of_a_killed_replica_move_to_the_other(server):
    with in_process() as doomed, haproxy(server, doomed) as url:
        robots = [Controller(load_policy(url)) for _ in range(4)]

        def drive_until_all_have_new_chunks(count):
            chunks = [len(robot.report.chunk_s) if robot.report else 0 for robot in robots]
            for _ in range(30 * TIMEOUT_S):
                for robot in robots:
                    robot.step(SEEN, TASK)
                if all(
                    len(robot.report.chunk_s) >= had + count
                    for robot, had in zip(robots, chunks, strict=True)
                ):
                    return
                time.sleep(1 / 30)
            pytest.fail("A robot got no more chunks.")

        drive_until_all_have_new_chunks(5)
        assert 0 < metric(doomed.url, "vlachunk_connections") < 4
        before = [robot.report.starved_ticks for robot in robots]
        doomed.kill()
        drive_until_all_have_new_chunks(10)
        assert metric(server.url, "vlachunk_connections") == 4
        print(
            "Starved ticks:",
            [robot.report.starved_ticks - had for robot, had in zip(robots, before, strict=True)],
        )
        for robot in robots:
            robot.close()


def test_sigterm_finishes_the_requests_in_flight():
    with in_process("--decoding", "plain", "--max-batch", 1) as child, ExitStack() as stack:
        connections = [stack.enter_context(raw(child.url)) for _ in range(12)]
        for connection in connections:
            connection.send(pack(SEEN | {"prompt": TASK}))
        done = 'vlachunk_requests_total{outcome="complete"}'
        eventually(lambda: metric(child.url, done) + metric(child.url, "vlachunk_requests_in_flight") == 12)
        child.send_signal(signal.SIGTERM)
        assert all(
            unpack(connection.recv(TIMEOUT_S))["actions"].shape == (12, 6) for connection in connections
        )
        assert (child.wait(TIMEOUT_S), child.stdout.read()) == (0, "")


def malformed(rng):
    """Never a request that could be answered."""
    frame = {f"observation.images.{name}": image for name, image in SEEN["pixels"].items()}
    observation = frame | {"observation.state": SEEN["agent_pos"]}
    junk = [
        *(
            None,
            "x" * 2000,
            [[]],
            {"a": {}},
            Jpeg(rng.randbytes(99)),
            np.full(6, np.nan),
            np.zeros((0, 9, 3), np.uint8),
        ),
        {b"__ndarray__": True, b"data": b"", b"dtype": rng.choice(["|O", "<f4"]), b"shape": [2**40]},
    ]
    spoiled = observation | {rng.choice(list(observation)): rng.choice(junk)}
    ask = {"type": "ask", "id": 1, "task": TASK, "prompt": TASK}
    good = pack(ask | observation | {"observation": observation})
    return rng.choice(
        [
            lambda: rng.randbytes(rng.randrange(1, 3000)),
            lambda: "text" * rng.randrange(99),
            lambda: good[: rng.randrange(len(good))],
            lambda: good + b"\0",
            lambda: pack({rng.randbytes(9999).hex(): 0}),
            lambda: pack(ask | spoiled | {"observation": spoiled}),
            lambda: pack(ask | {"id": -1, "observation": {}}),
            lambda: b"\x81\xa1x" * rng.randrange(9, 5000) + b"\0",
            lambda: msgpack.packb({"x": [[0] * 8000] * rng.randrange(7, 99)}),
            lambda: rng.choice([b"\xdd", b"\xdf", b"\xc6", b"\xdb"]) + b"\xff" * 4,
            lambda: bytes(MB + rng.randrange(1, MB)),
        ]
    )()


def send_malformed(url, count, seed):
    rng = random.Random(seed)
    for _ in range(count):
        with (
            raw(url, subprotocols=rng.choice([None, ["vlachunk.v1"]])) as connection,
            suppress(ConnectionClosed),
        ):
            connection.send(malformed(rng))
            reply = connection.recv(TIMEOUT_S)
            assert isinstance(reply, str) or unpack(reply)["kind"] == "InputError"
            assert not isinstance(reply, str) or not reply.startswith(
                ("The server failed", "The policy raised")
            )


def footprint(child):
    eventually(lambda: metric(child.url, "vlachunk_connections") == 0)
    process = psutil.Process(child.pid)
    eventually(
        lambda: (
            [connection.laddr.port for connection in process.net_connections()].count(port_of(child.url)) == 1
        )
    )
    return process.memory_info().rss / MB, process.num_fds()


def test_a_good_client_is_served_throughout_10000_malformed_messages(server):
    done, answers = Event(), []

    def keep_asking():
        with closing(load_policy(server.url)) as policy:
            while not done.wait(0.1):
                started_s = time.perf_counter()
                answers.append((policy.predict(SEEN, TASK).tokens, time.perf_counter() - started_s))

    def beside_a_good_client(count, seed):
        done.clear()
        (good := Thread(target=keep_asking)).start()
        for part in range(count // 1000):
            had = len(answers)
            send_malformed(server.url, 1000, seed + part)
            assert len(answers) > had and good.is_alive()
        done.set()
        good.join()
        return footprint(server)

    before, after = beside_a_good_client(1000, seed=100), beside_a_good_client(10_000, seed=0)
    seconds = [answer for _, answer in answers]
    print(f"MB and files: {before} to {after}")
    print(f"{len(seconds)} chunks. Median and slowest, in s: {np.percentile(seconds, [50, 100])}")
    assert len({tokens for tokens, _ in answers}) == 1
    assert after[0] < before[0] + 8 and after[1] == before[1]


def test_1000_connections_leave_nothing_behind(server):
    def open_and_drop(count):
        for number in range(count):
            if number % 4 == 0:  # before the handshake
                socket.create_connection(("127.0.0.1", port_of(server.url))).close()
                continue
            with raw(server.url) as connection:
                if number % 4 > 1:
                    connection.send(pack(SEEN | {"prompt": TASK}))
                if number % 4 == 3:  # with a reset, and no goodbye
                    connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    connection.close_socket()
        return footprint(server)

    before, after = open_and_drop(400), open_and_drop(1000)
    print(f"MB and files: {before} to {after}")
    assert after[0] < before[0] + 4 and after[1] == before[1]
    assert metric(server.url, "vlachunk_requests_in_flight") == 0


def test_the_benchmark_writes_its_figures_and_its_plot(tmp_path):
    assert main(["bench", "serve", "--robots", "1", "2", "--seconds", "2", "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "bench.json").read_text())["serving"]
    assert [row["robots"] for row in results["load"]] == [1, 2] * 3 and len(results["wire"]) == 3
    assert all(
        row["chunks_per_s"] > 0 and (row["depth"] > 0) == ("exact" in row["server"])
        for row in results["load"]
    )
    assert "starved ticks" in (tmp_path / "serving.svg").read_text()
