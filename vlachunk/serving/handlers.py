"""One connection to the server, in openpi's protocol or in ours."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from websockets import CloseCode, ConnectionClosed
from websockets.asyncio.server import ServerConnection

from vlachunk.control.messages import ChunkUpdate, Error, Ready, Reply, Request, Reset
from vlachunk.errors import InputError, VlachunkError
from vlachunk.files import Fields
from vlachunk.remote import codec
from vlachunk.remote.openpi import OpenpiReader
from vlachunk.serving.scheduler import Client, Dispatcher, Metrics, SessionSlot

MAX_MESSAGES_A_SECOND = 500


@dataclass(frozen=True)
class ServerState:
    """What every handler uses."""

    metadata: bytes
    dispatcher: Dispatcher
    reader: OpenpiReader
    metrics: Metrics
    max_message_bytes: int


class Handler:
    """Serves one connection. It receives and sends in two tasks, so that neither can block the other."""

    def __init__(self, connection: ServerConnection, shared: ServerState) -> None:
        self._connection = connection
        self._shared = shared
        self._client = Client()
        self._is_answered = asyncio.Event()
        self._is_ending = False
        self._is_answered.set()
        self._second_began_s = 0.0
        self._messages_this_second = 0

    async def run(self) -> None:
        """Serve the connection until it closes."""
        tasks = [asyncio.create_task(coroutine) for coroutine in (self._listen(), self._send_replies())]
        tasks.append(asyncio.create_task(self._connection.wait_closed()))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._shared.dispatcher.cancel(self._client)
            self._is_answered.set()
            for task in tasks:
                task.cancel()
        for error in [task.exception() for task in done]:
            if error:
                await self._end_with(error.with_traceback(None))  # whose frames would keep a message alive

    async def finish(self) -> None:
        """Answer the request in flight, take no other, and close."""
        self._is_ending = True
        await self._is_answered.wait()
        await self._connection.close(CloseCode.GOING_AWAY, "The server is stopping.")

    async def _listen(self) -> None:
        await self._connection.send(self._shared.metadata)
        while True:
            await self._take(await self._receive())
            await self._pace()

    async def _receive(self) -> Fields:
        message = codec.unpack(await self._connection.recv())
        if codec.has_jpeg(message):
            return await asyncio.to_thread(codec.expanded, message, self._shared.max_message_bytes)
        return message

    async def _pace(self) -> None:
        """Slow down a client that sends too many messages, so that it fills its own socket."""
        if (now_s := time.monotonic()) - self._second_began_s >= 1:
            self._second_began_s = now_s
            self._messages_this_second = 0
        self._messages_this_second += 1
        if self._messages_this_second >= MAX_MESSAGES_A_SECOND:
            await asyncio.sleep(self._second_began_s + 1 - now_s)

    async def _send_replies(self) -> None:
        while True:
            reply = await self._client.next_reply()
            await self._connection.send(codec.pack(self._encode(reply)))
            if not (self._shared.dispatcher.is_in_flight(self._client) or self._client.has_reply):
                self._is_answered.set()

    def _ask(self, request: Request | Reset) -> None:
        if not self._is_ending:
            self._is_answered.clear()
            self._shared.dispatcher.ask(self._client, request)

    async def _end_with(self, error: BaseException) -> None:
        """Send the error as text and close with code 1011, as openpi's server does."""
        if isinstance(error, ConnectionClosed):
            if error.sent and error.sent.code == CloseCode.MESSAGE_TOO_BIG:
                self._shared.metrics.refusals.labels("size").inc()
            return
        if isinstance(error, InputError):
            self._shared.metrics.refusals.labels("message").inc()
        elif not isinstance(error, VlachunkError):
            self._shared.dispatcher.report(f"A connection failed: {error!r}")
        with suppress(ConnectionClosed):
            await self._connection.send(_text_of(error))
            await self._connection.close(CloseCode.INTERNAL_ERROR, "The previous frame has the cause.")

    async def _take(self, message: Fields) -> None:
        raise NotImplementedError

    def _encode(self, reply: Reply) -> Fields:
        raise NotImplementedError


class OpenpiHandler(Handler):
    """Serves openpi's protocol, in which each observation gets one reply, in order."""

    async def _take(self, message: Fields) -> None:
        (observation, task), guessed = self._shared.reader.read(message)
        for name, client_name in guessed.items():
            self._shared.dispatcher.report(
                f"A client's camera {client_name!r} is taken for the policy's {name!r}."
            )
        self._ask(Request(0, observation, task, None, streams=False))
        await self._is_answered.wait()

    def _encode(self, reply: Reply) -> Fields:
        if isinstance(reply, Error):
            raise reply.error
        assert isinstance(reply, ChunkUpdate)
        timing = {"infer_ms": 1000 * reply.inference_s}
        chunk = reply.chunk
        timings = {"server_timing": timing, "policy_timing": timing}
        return {"actions": chunk.actions, "lossy": chunk.lossy, **timings}


class VlachunkHandler(Handler):
    async def _take(self, message: Fields) -> None:
        sent = codec.from_wire(message, codec.MESSAGES)
        if isinstance(sent, Request):
            return self._ask(sent)
        self._shared.dispatcher.cancel(self._client)
        self._is_answered.set()
        if isinstance(sent, Reset):
            self._client.slot = SessionSlot()
            if sent.draft_for is None:
                await self._connection.send(codec.pack(codec.to_wire(Ready(sent.id))))
            else:
                self._ask(sent)

    def _encode(self, reply: Reply) -> Fields:
        return codec.to_wire(reply)


def _text_of(error: BaseException) -> str:
    text = str(error) if isinstance(error, VlachunkError) else f"The server failed: {error!r}"
    return text[: codec.MAX_ERROR_CHARS].encode(errors="replace").decode()
