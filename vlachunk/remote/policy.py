"""The client for a policy on a server. A thread does the networking, so that no tick waits for it."""

import asyncio
import atexit
import random
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from threading import RLock

import numpy as np

from vlachunk.control.background import start_thread
from vlachunk.control.messages import (
    Cancel,
    ChunkUpdate,
    Error,
    Message,
    Ready,
    Reply,
    Request,
    Reset,
    Session,
)
from vlachunk.control.runners import BasePolicy, QueueRunner, await_reply
from vlachunk.errors import ChunkError, PolicyError
from vlachunk.files import Fields, Json
from vlachunk.remote.codec import ServerInfo
from vlachunk.remote.connection import Address, Connection, ConnectionLostError, read_address
from vlachunk.types import Chunk, Observation, decoding_label

RECONNECT_S = 10.0  # for a caller that waits, as an executor does before a run
_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 0.5
_EXIT_TIMEOUT_S = 1.0


class RemoteRunner(QueueRunner):
    """A runner that connects when there is something to send, and again if the connection is lost."""

    def __init__(self, address: Address, identity: str | None) -> None:
        """Start the network thread. If an `identity` is given, the server's model must have it."""
        super().__init__()
        self.address = address
        self.identity = identity
        self._connection: Connection | None = None
        self._pause_s = _FIRST_PAUSE_S
        self._jitter = random.Random()
        self._unsent: deque[Message] = deque()
        self._has_unsent = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._send_all())
        self._thread = start_thread(self._network)
        atexit.register(self._close_at_exit)

    def greet(self) -> ServerInfo:
        """Connect now, and wait for what the server says of itself."""
        greeted: Future[Connection] = asyncio.run_coroutine_threadsafe(self._connected(), self._loop)
        try:
            return greeted.result().info
        except ConnectionLostError as error:
            raise PolicyError(str(error)) from None

    def send(self, message: Message) -> None:
        try:
            self._loop.call_soon_threadsafe(self._queue, message)
        except RuntimeError:  # another thread has closed it
            self.close()

    def close(self) -> None:
        self._replies.put(Error(None, PolicyError("The policy was closed.")))  # for a thread that is waiting
        with suppress(RuntimeError):  # it is closed already
            self._loop.call_soon_threadsafe(self._task.cancel)

    def _network(self) -> None:
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)
        if self._connection:
            self._loop.run_until_complete(self._connection.close())
        self._loop.close()
        atexit.unregister(self._close_at_exit)

    def _close_at_exit(self) -> None:
        """Close the connection, or the server would log the end of this program as a lost connection."""
        self.close()
        self._thread.join(_EXIT_TIMEOUT_S)

    def _queue(self, message: Message) -> None:
        """Queue a message in place of any that is still unsent, except for a reset."""
        resets = [message for message in self._unsent if isinstance(message, Reset)][-1:]
        self._unsent = deque([message] if isinstance(message, Reset) else [*resets, message])
        self._has_unsent.set()

    async def _send_all(self) -> None:
        while True:
            await self._has_unsent.wait()
            if self._connection:
                await self._connection.wait_for_its_turn()
            message = self._unsent.popleft()
            if not self._unsent:
                self._has_unsent.clear()
            if isinstance(message, Cancel):
                if self._connection and self._connection.is_open:
                    await self._connection.send(message)
                continue
            try:
                await (await self._connected_for(message)).send(message)
            except Exception as error:
                self._replies.put(Error.of(message.id, error))

    async def _connected_for(self, message: Reset | Request) -> Connection:
        """Connect for a message.

        A request gets one try, so that the robot asks again with a newer observation.
        """
        give_up_s = time.monotonic() + RECONNECT_S * isinstance(message, Reset)
        while True:
            try:
                return await self._connected()
            except ConnectionLostError:
                # With jitter, or the robots of a lost server would all come back at once.
                await asyncio.sleep(self._pause_s * self._jitter.uniform(0.5, 1))
                self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
                if time.monotonic() >= give_up_s:
                    raise

    async def _connected(self) -> Connection:
        if self._connection and self._connection.is_open:
            return self._connection
        connection = await Connection.open(self.address, self._replies.put)
        if self.identity not in (None, connection.info.identity):
            await connection.close()
            raise PolicyError(
                f"The server at {self.address.url} came back with another model, or with other settings "
                f"that change its actions. It now has {connection.info.name!r}. "
                "Load the policy again to use it."
            )
        self._connection = connection
        self.identity = connection.info.identity
        self._pause_s = _FIRST_PAUSE_S
        return connection


class _RemoteSession(Session):
    """A session on a server, for a caller that waits for each answer."""

    def __init__(self, runner: RemoteRunner) -> None:
        self.runner = runner
        self._close_runner = weakref.finalize(self, self.runner.close)
        self._newest = -1  # the id of the last message
        self._turn = RLock()  # or one thread could take the reply that another waits for
        self._others: list[_RemoteSession] = []  # for batches

    def close(self) -> None:
        self._close_runner()
        for other in self._others:
            other.close()

    def answer(self, request: Request) -> Iterator[Chunk]:
        yield from self._chunks(self._send(request))

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        with self._turn:
            return super().predict(observation, task, committed)

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        """Send each request in a session of its own, so that the server batches them as it does robots."""
        with self._turn:
            for _ in tasks[len(self._others) :]:
                self._others.append(_RemoteSession(RemoteRunner(self.runner.address, self.runner.identity)))
            answers = [
                other._chunks(other._send(Request(0, observation, task, streams=False)))
                for other, observation, task in zip(self._others, observations, tasks, strict=False)
            ]
            return [list(chunks)[-1] for chunks in answers]

    def ready(self, message: Reset) -> Ready:
        if message.draft_for is None:
            return Ready(message.id)
        with self._turn:
            reply = self._await(self._send(message))
        return Ready(message.id, reply.draft if isinstance(reply, Ready) else None)

    def reset(self) -> None:
        with suppress(ConnectionLostError), self._turn:  # a new connection is a new session
            self._await(self._send(Reset(0)))

    def _send[Sent: (Request, Reset)](self, message: Sent) -> Sent:
        with self._turn:
            self._newest += 1
            self.runner.send(message := replace(message, id=self._newest))
        return message

    def _await(self, message: Request | Reset) -> Reply | None:
        with self._turn:
            if message.id != self._newest:
                raise ChunkError("A newer request or a reset has replaced this one.")
            return await_reply(self.runner, message.id)

    def _chunks(self, request: Request) -> Iterator[Chunk]:
        give_up_s = None
        chunk = None
        try:
            while chunk is None or not chunk.complete:
                try:
                    reply = self._await(request)
                except ConnectionLostError as error:
                    if chunk:  # another try might not continue the rows that were given
                        raise
                    give_up_s = give_up_s or time.monotonic() + RECONNECT_S
                    if time.monotonic() >= give_up_s:
                        raise PolicyError(str(error)) from None
                    request = self._send(request)
                else:
                    if isinstance(reply, ChunkUpdate):
                        yield (chunk := reply.chunk)
        finally:
            with self._turn:
                if request.id == self._newest and not (chunk and chunk.complete) and self._close_runner.alive:
                    self.runner.send(Cancel())


class RemotePolicy(BasePolicy):
    """A policy on a server, as `load_policy` returns for an address. The server chooses the decoding."""

    def __init__(self, source: str) -> None:
        self._address = address = read_address(source)
        self.session = session = _RemoteSession(RemoteRunner(address, None))
        try:
            self.info = info = session.runner.greet()
        except BaseException:
            self.close()
            raise
        # As a local policy has them, for the settings that a command stores.
        self.arguments: Json = {"source": source, "decoding": "exact", "depth": "dynamic"}
        self.arguments |= dict.fromkeys(("tolerance", "device", "dtype"))
        self.url = address.url
        self.spec = info.spec
        self.batches = info.batches
        self.stores_joints = info.stores_joints
        self.fingerprint = info.identity
        jpeg = address.options.jpeg
        self.is_lossy = info.lossy or bool(jpeg)
        self.decoding_name = f"{decoding_label(info.decoding)} from JPEG (lossy)" if jpeg else info.decoding
        frames = f", with frames as JPEG of quality {jpeg} (lossy)" if jpeg else ""
        self.description = f"{info.description} It is served at {address.url}{frames}."

    def describe_weights(self) -> Fields:
        named = {"policy": self.url, "decoding": self.info.decoding, "lossy": self.is_lossy}
        return named | {"hash": self.info.weights_hash}

    def make_runner(self) -> RemoteRunner:
        self.close()
        return RemoteRunner(self._address, self.info.identity)

    def close(self) -> None:
        """End the session on the server. A later request starts another."""
        if session := vars(self).pop("session", None):
            session.close()

    def _open_session(self) -> Session:
        return _RemoteSession(self.make_runner())
