"""Servers on loopback for tests: ours in a thread or a process, a foreign one, and a bad network."""

import asyncio
import random
import re
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from threading import Event, Thread
from urllib.request import ProxyHandler, build_opener

import numpy as np
from websockets.sync.client import connect

from vlachunk import Chunk
from vlachunk.control.messages import Session
from vlachunk.policies.engine import OneAtATime
from vlachunk.remote.codec import ServerInfo, unpack
from vlachunk.serving.scheduler import ServedModel
from vlachunk.serving.server import Server, ServerSettings
from vlachunk.spec import PolicySpec

TIMEOUT_S = 60
SPEC = PolicySpec(1, 1, ["a.pos"], ["a.pos"], cameras={"top": (2, 2, 3)}, rate_hz=30, chunk_steps=12)


def observe(position=0.0):
    return {"pixels": {"top": np.zeros((2, 2, 3), np.uint8)}, "agent_pos": np.float32([position])}


class Counting(Session):
    """Each row is the state, plus 1000 for each earlier request of this session. A task may be a gate."""

    def __init__(self, gates, seen):
        self.gates, self.seen, self.asked = gates, seen, 0

    def answer(self, request):
        observation, task, committed = request.observation, request.task, request.committed
        self.seen.append((observation, task, committed))
        actions = np.tile(np.float32(observation["observation.state"]) + 1000 * self.asked, (12, 1))
        self.asked += 1
        yield Chunk(actions[:6], complete=False)
        if task in self.gates:
            assert self.gates[task].wait(TIMEOUT_S)
        if task == "raise":
            raise KeyError("lost")
        yield Chunk(actions, passes=2)


def counting(gates=(), seen=None, batcher=None, new_session=None, **changes):
    seen = [] if seen is None else seen
    info = replace(ServerInfo(SPEC, "counting", "It counts.", identity="a"), **changes)
    return ServedModel(info, new_session or (lambda: Counting(gates, seen)), batcher or OneAtATime())


@contextmanager
def in_thread(served, **settings):
    with closing(Server(ServerSettings(**{"port": 0} | settings))) as server:
        listening = Event()
        server.thread = Thread(target=server.run, args=(served, listening.set), daemon=True)
        server.thread.start()
        assert listening.wait(TIMEOUT_S)
        try:
            yield server
        finally:
            server.stop()
            server.thread.join(TIMEOUT_S)
            assert not server.thread.is_alive()


@contextmanager
def in_process(*flags, env=None, python=sys.executable):
    """`vlachunk serve`, with its `url`."""
    command = [python, "-m", "vlachunk", "serve", "--port", "0", "--device", "cpu", *map(str, flags)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env
    ) as child:
        try:
            child.said = []
            while not (found := child.said and re.match(r"Serving at (\S+)", child.said[-1])):
                child.said.append(child.stdout.readline())
                assert child.said[-1], child.said
            child.url = found[1]
            yield child
        finally:
            child.kill()


@contextmanager
def raw(url, **options):
    """A bare WebSocket, past the metadata."""
    with connect(url, proxy=None, compression=None, max_size=None, **options) as connection:
        connection.metadata = unpack(connection.recv(TIMEOUT_S))
        yield connection


def get(url, path):
    with build_opener(ProxyHandler({})).open(url.replace("ws", "http", 1) + path, timeout=TIMEOUT_S) as page:
        return page.read().decode()


def metric(url, name):
    found = re.search(f"^{re.escape(name)} (.*)$", get(url, "/metrics"), re.MULTILINE)
    return float(found[1]) if found else 0.0


def port_of(url):
    return int(url.rpartition(":")[2])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def eventually(condition):
    """For what another thread or process brings about."""
    give_up_s = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < give_up_s
        time.sleep(0.005)


class BadNetwork:
    """A relay to a port, which can delay, stall or drop what it carries."""

    def __init__(self, port):
        self.port, self.delay_s, self.is_stalled = port, (0, 0), False
        self._writers, self._random, self._loop = [], random.Random(0), asyncio.new_event_loop()
        self._listener = self._loop.run_until_complete(asyncio.start_server(self._relay, "127.0.0.1", 0))
        self.url = f"ws://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        self._thread = Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    @property
    def connections(self):
        """That it has carried in all."""
        return len(self._writers) // 2

    def drop(self):
        for writer in self._writers:
            self._loop.call_soon_threadsafe(writer.transport.abort)

    def close(self):
        async def finish():
            self._listener.close()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

        self.is_stalled = False
        self.drop()
        asyncio.run_coroutine_threadsafe(finish(), self._loop).result(TIMEOUT_S)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _relay(self, reader, writer):
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
            self._writers += [writer, far_writer]
            await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))
        writer.close()

    async def _carry(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**20):
                await asyncio.sleep(self._random.uniform(*self.delay_s))
                while self.is_stalled:
                    await asyncio.sleep(0.01)
                writer.write(data)
        writer.close()
