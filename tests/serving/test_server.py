import logging
import socket
from contextlib import ExitStack, closing
from threading import Event
from urllib.error import HTTPError, URLError

import msgpack
import numpy as np
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families
from servers import TIMEOUT_S, counting, eventually, get, in_thread, metric, observe, port_of, raw
from websockets import ConnectionClosed, InvalidStatus

from vlachunk import ChunkError, load_policy
from vlachunk.cli import main
from vlachunk.errors import InputError, PolicyError
from vlachunk.remote.codec import pack, unpack
from vlachunk.remote.connection import KEY_FILE_VARIABLE, KEY_VARIABLE, read_key
from vlachunk.serving.server import MAX_HANDSHAKES, Server, ServerSettings, tls_context

OURS = {"subprotocols": ["vlachunk.v1"]}


@pytest.fixture(scope="module")
def url():
    with in_thread(counting()) as server:
        yield server.url


def ask(connection, task="Go.", position=0.0):
    connection.send(pack(observe(position) | {"prompt": task}))


def close_code(connection):
    with pytest.raises(ConnectionClosed) as closed:
        connection.recv(TIMEOUT_S)
    return closed.value.rcvd.code


def status(url, **options):
    try:
        with raw(url, **options):
            return 101
    except InvalidStatus as error:
        return error.response.status_code


def test_openpis_protocol_answers_each_observation_in_order_on_any_path(url):
    with raw(f"{url}/any/path") as connection:
        for position in (1, 2, 3):
            ask(connection, position=position)
        replies = [unpack(connection.recv(TIMEOUT_S)) for _ in range(3)]
    assert [reply["actions"].tolist() for reply in replies] == [[[value]] * 12 for value in (1, 1002, 2003)]
    assert replies[0]["server_timing"]["infer_ms"] > 0 and replies[0]["lossy"] is False


@pytest.mark.parametrize("options", [{}, OURS])
@pytest.mark.parametrize("data", [b"\xc1", "text", msgpack.packb({"type": "dance"})])
def test_a_malformed_message_gets_its_cause_as_text_and_then_code_1011(url, data, options):
    with raw(url, **options) as connection:
        connection.send(data)
        assert connection.recv(TIMEOUT_S).startswith(("The message", "The observation"))
        assert close_code(connection) == 1011


def test_a_policys_crash_ends_one_request_and_not_the_server(url):
    policy = load_policy(url)
    with pytest.raises(PolicyError, match="KeyError"):
        policy.predict(observe(), "raise")
    with raw(url) as connection:
        ask(connection, "raise")
        assert "KeyError" in connection.recv(TIMEOUT_S) and close_code(connection) == 1011
    assert policy.predict(observe(), "Go.").complete


def test_version_1_of_our_protocol_as_any_program_would_write_it(url):
    state = {b"__ndarray__": True, b"data": np.float32(7).tobytes(), b"dtype": "<f4", b"shape": [1]}
    with raw(url, **OURS) as connection:
        hello = connection.metadata["vlachunk"]
        assert (hello["spec"]["cameras"], hello["identity"], hello["lossy"]) == (
            {"top": [2, 2, 3]},
            "a",
            False,
        )
        connection.send(msgpack.packb({"type": "cancel"}))
        connection.send(msgpack.packb({"type": "reset", "id": 4}))
        assert msgpack.unpackb(connection.recv(TIMEOUT_S)) == {"type": "ready", "id": 4}
        request = {"type": "ask", "id": 5, "task": "Go.", "streams": False, "a later key": 1}
        connection.send(msgpack.packb(request | {"observation": {"observation.state": state}}))
        reply = unpack(connection.recv(TIMEOUT_S))
        assert (reply["type"], reply["id"], reply["chunk"]["actions"].tolist()) == ("chunk", 5, [[7]] * 12)
        assert reply["chunk"].keys() == {
            *("actions", "passes", "tokens", "rounds", "drafts", "lossy", "complete"),
            *("listed_work", "drafted", "id"),
        }
        connection.send(msgpack.packb(request | {"observation": {}}))
        assert (
            unpack(connection.recv(TIMEOUT_S)).items()
            >= {"type": "error", "id": 5, "kind": "PolicyError"}.items()
        )


def test_the_network_answers_during_inference_and_the_most_urgent_goes_next():
    gates, seen = {"wait": Event()}, []
    with in_thread(counting(gates, seen)) as server, ExitStack() as stack:
        ask(stack.enter_context(raw(server.url)), "wait")
        eventually(lambda: seen)
        for task, lead in (("later", 900), ("gone", 0), ("soon", 1), ("last", 9000)):
            connection = stack.enter_context(raw(server.url, **OURS))
            frame = {"observation.state": np.zeros(1)}
            connection.send(pack({"type": "ask", "id": 0, "task": task, "lead": lead, "observation": frame}))
            if task == "gone":
                connection.close()
        eventually(lambda: metric(server.url, 'vlachunk_requests_total{outcome="cancelled"}') == 1)
        eventually(lambda: metric(server.url, "vlachunk_requests_in_flight") == 4)
        assert get(server.url, "/healthz") == "OK\n"
        gates["wait"].set()
        eventually(lambda: len(seen) == 4)
    assert [task for _, task, _ in seen] == ["wait", "soon", "later", "last"]


def test_a_client_that_never_reads_delays_no_other():
    seen, big = [], np.zeros(60_000, np.float32)
    with (
        in_thread(counting(seen=seen)) as server,
        raw(server.url, **OURS, max_queue=1, close_timeout=0) as deaf,
    ):
        for number in range(12):  # 35 MB of answers, far more than the sockets hold
            deaf.send(
                pack({"type": "ask", "id": number, "task": "Go.", "observation": {"observation.state": big}})
            )
            eventually(lambda count=number + 1: len(seen) == count)
        with closing(load_policy(server.url)) as policy:
            assert policy.predict(observe(3), "Go.").actions[0] == 3


def test_past_each_limit_comes_a_refusal_and_the_others_go_on():
    gates, seen = {"wait": Event()}, []
    with (
        in_thread(counting(gates, seen), max_connections=3, max_queue=0, max_message_bytes=4096) as server,
        raw(server.url) as first,
        closing(load_policy(server.url)) as second,
    ):
        ask(first, "wait")
        eventually(lambda: seen)
        with pytest.raises(ChunkError, match="busy: it has 1 requests"):
            second.predict(observe(), "Go.")
        with pytest.raises(InputError, match="the server takes 4096"):
            second.predict(observe(), "Go.", np.zeros((2000, 1)))
        with raw(server.url) as third:
            with pytest.raises(PolicyError, match="3 connections, which is its limit"):
                load_policy(server.url)
            third.send(bytes(4097))
            assert close_code(third) == 1009
        gates["wait"].set()
        assert (
            len(unpack(first.recv(TIMEOUT_S))["actions"])
            == len(second.predict(observe(), "Go.").actions)
            == 12
        )
        for reason in ("busy", "connections", "size"):
            eventually(
                lambda name=f'vlachunk_refusals_total{{reason="{reason}"}}': metric(server.url, name) == 1
            )
        assert status(server.url) == 101


def test_silent_sockets_cannot_keep_a_robot_out(url):
    with ExitStack() as stack:
        address = "127.0.0.1", port_of(url)
        silent = [
            stack.enter_context(socket.create_connection(address, TIMEOUT_S))
            for _ in range(MAX_HANDSHAKES + 1)
        ]
        assert status(url) == 101
        assert silent[0].recv(1) == b""


def test_a_stop_finishes_the_request_in_flight_and_lets_nobody_in():
    gates, seen = {"wait": Event()}, []
    with in_thread(counting(gates, seen)) as server, raw(server.url) as busy, raw(server.url) as idle:
        ask(busy, "wait")
        eventually(lambda: seen)
        server.stop()
        assert close_code(idle) == 1001
        with pytest.raises(URLError):
            get(server.url, "/healthz")
        gates["wait"].set()
        assert len(unpack(busy.recv(TIMEOUT_S))["actions"]) == 12
        assert close_code(busy) == 1001


def test_until_it_is_warm_connections_are_refused_as_openpis_client_expects():
    with closing(Server(ServerSettings(port=0))) as server, pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port_of(server.url)))


def test_metrics_are_in_prometheuss_format(url):
    before = metric(url, "vlachunk_chunk_seconds_count")
    load_policy(url).predict(observe(), "Go.")
    families = {family.name: family.type for family in text_string_to_metric_families(get(url, "/metrics"))}
    assert (
        families.items()
        >= {"vlachunk_connections": "gauge", "vlachunk_first_rows_seconds": "histogram"}.items()
    )
    assert metric(url, "vlachunk_chunk_seconds_count") == before + 1


def test_a_key_is_needed_and_is_never_logged(monkeypatch, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    with in_thread(counting(), key="sesame") as server:
        with pytest.raises(PolicyError, match=KEY_VARIABLE):
            load_policy(server.url)
        (tmp_path / "key").write_text("sesame")
        assert load_policy(f"{server.url}?key_file={tmp_path / 'key'}").predict(observe(), "Go.").complete
        monkeypatch.setenv(KEY_VARIABLE, "sesame")
        policy = load_policy(server.url)
        outputs = [caplog.text, policy.arguments, policy.describe_weights(), get(server.url, "/metrics")]
        assert "sesame" not in str(outputs)
        for header, code in {
            "Api-Key sesame": 101,
            "Api-Key sesam": 401,
            "sesame": 401,
            "Api-Key é": 401,
        }.items():
            assert status(server.url, additional_headers={"Authorization": header}) == code


def test_a_key_file_as_people_save_it(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_FILE_VARIABLE, str(path := tmp_path / "key"))
    for data in (b"k3y", b"k3y\n", b"\xef\xbb\xbf k3y \r\n\r\n"):
        path.write_bytes(data)
        assert read_key() == "k3y"
    for data, cause in ((b"\n", "one line"), (b"k3y\nX: 1", "one line"), ("k3y".encode("utf-16"), "UTF-16")):
        path.write_bytes(data)
        with pytest.raises(InputError, match=cause) as error:
            read_key()
        assert "k3y" not in str(error.value)


def test_a_web_page_is_refused_even_if_its_name_points_here(url):
    assert status(url, origin="https://example.org") == status(url, origin="null") == 403
    assert status(url, origin=f"http://127.0.0.1:{port_of(url) + 1}") == 403
    assert status(url, origin=url.replace("ws", "http")) == 101
    name = f"example.org:{port_of(url)}"
    here = socket.create_connection(("127.0.0.1", port_of(url)))
    assert status(f"ws://{name}", sock=here, origin=f"http://{name}") == 403


def test_tls(tmp_path, monkeypatch):
    authority, paths = trustme.CA(), [tmp_path / name for name in ("cert", "key", "authority")]
    issued = authority.issue_cert("127.0.0.1")
    for blob, path in zip(
        (issued.cert_chain_pems[0], issued.private_key_pem, authority.cert_pem), paths, strict=True
    ):
        blob.write_to_path(path)
    with in_thread(counting(), tls=tls_context(*paths[:2])) as server:
        with pytest.raises(PolicyError, match=r"not trusted.*SSL_CERT_FILE"):
            load_policy(server.url)
        with pytest.raises(PolicyError, match="wss://"):
            load_policy(server.url.replace("wss", "ws"))
        monkeypatch.setenv("SSL_CERT_FILE", str(paths[2]))
        assert load_policy(server.url).predict(observe(2), "Go.").actions[0] == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "--no-api-key"),
        (["--host", ""], "--no-api-key"),
        (["--api-key-file", "missing"], "Cannot read the key"),
        (["--tls-cert", "cert"], "together"),
        (["--tls-cert", __file__, "--tls-key", __file__], "must be PEM"),
        (["--rename-map", "{a: frnt}"], "Did you mean 'front'"),
        (["--policy", "ws://127.0.0.1:1"], "own files"),
    ],
)
def test_the_command_refuses_before_it_loads_anything(flags, cause, capsys):
    assert main(["serve", "--port", "0", *flags]) == 2
    assert cause in capsys.readouterr().err


def test_a_port_that_is_taken_is_named(url, capsys):
    assert main(["serve", "--port", str(port_of(url))]) == 2
    assert f"port {port_of(url)}: Address already in use" in capsys.readouterr().err


def is_healthy(url):
    try:
        return get(url, "/healthz") == "OK\n"
    except HTTPError as error:
        assert error.code == 503
        return False


def test_a_hung_model_fails_the_health_check_until_it_answers(monkeypatch):
    monkeypatch.setattr("vlachunk.serving.scheduler._HUNG_S", 0.05)
    gate = Event()
    with in_thread(counting({"wait": gate})) as server, raw(server.url) as connection:
        assert is_healthy(server.url)
        ask(connection, "wait")
        eventually(lambda: not is_healthy(server.url))
        gate.set()
        eventually(lambda: is_healthy(server.url))
