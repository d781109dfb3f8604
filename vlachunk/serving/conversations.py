"""One connection to the server, in openpi's protocol or in ours."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from websockets import CloseCode, ConnectionClosed
from websockets.asyncio.server import ServerConnection

from vlachunk.control.messages import Delivery, Failure, Prepare, Reply, Request
from vlachunk.errors import InputError, VlachunkError
from vlachunk.serving.dispatch import Client, Dispatcher
from vlachunk.serving.inference import Episode
from vlachunk.serving.jpeg import expanded, has_jpeg
from vlachunk.serving.metrics import Metrics
from vlachunk.serving.openpi import OpenpiReader
from vlachunk.serving.packing import pack, unpack
from vlachunk.serving.protocol import TO_SERVER, Ask, Ready, Refusal, Reset, Rows, parse

MAX_MESSAGES_A_SECOND = 500
_MOST_ERROR_CHARS = 2000


@dataclass(frozen=True)
class Shared:
    """What every conversation uses."""

    metadata: bytes
    dispatcher: Dispatcher
    reader: OpenpiReader
    metrics: Metrics
    max_message_bytes: int


class Conversation:
    """It listens and speaks in two tasks, so that neither a slow reader nor a slow model stops the other."""

    def __init__(self, connection: ServerConnection, shared: Shared) -> None:
        self._connection, self._shared, self._client = connection, shared, Client()
        self._is_answered, self._is_ending = asyncio.Event(), False
        self._is_answered.set()
        self._second_began_s, self._messages_this_second = 0.0, 0

    async def run(self) -> None:
        """Until the connection closes."""
        tasks = [asyncio.create_task(each) for each in (self._listen(), self._speak())]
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

    async def _receive(self) -> dict[str, Any]:
        message = unpack(await self._connection.recv())
        if has_jpeg(message):
            return await asyncio.to_thread(expanded, message, self._shared.max_message_bytes)
        return message

    async def _pace(self) -> None:
        """A client that floods is read more slowly, and fills its own socket."""
        if (now_s := time.monotonic()) - self._second_began_s >= 1:
            self._second_began_s, self._messages_this_second = now_s, 0
        self._messages_this_second += 1
        if self._messages_this_second >= MAX_MESSAGES_A_SECOND:
            await asyncio.sleep(self._second_began_s + 1 - now_s)

    async def _speak(self) -> None:
        while True:
            reply = await self._client.next_reply()
            await self._connection.send(pack(self._wording(reply)))
            if not (self._shared.dispatcher.is_in_flight(self._client) or self._client.has_reply):
                self._is_answered.set()

    def _ask(self, request: Request | Prepare) -> None:
        if not self._is_ending:
            self._is_answered.clear()
            self._shared.dispatcher.ask(self._client, request)

    async def _end_with(self, error: BaseException) -> None:
        """As openpi's server does: the error as text, and then close code 1011."""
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

    async def _take(self, message: dict[str, Any]) -> None:
        raise NotImplementedError

    def _wording(self, reply: Reply) -> dict[str, Any]:
        raise NotImplementedError


class OpenpiConversation(Conversation):
    """Each observation gets one reply, in order. Its robot has no actions left while it waits."""

    async def _take(self, message: dict[str, Any]) -> None:
        (observation, task), guessed = self._shared.reader.read(message)
        for name, own in guessed.items():
            self._shared.dispatcher.report(f"A client's camera {own!r} is taken for the policy's {name!r}.")
        self._ask(Request(0, observation, task, None, streams=False))
        await self._is_answered.wait()

    def _wording(self, reply: Reply) -> dict[str, Any]:
        if isinstance(reply, Failure):
            raise reply.error
        assert isinstance(reply, Delivery)
        timing, chunk = {"infer_ms": 1000 * reply.inference_s}, reply.chunk
        return {
            "actions": chunk.actions,
            "lossy": chunk.lossy,
            "server_timing": timing,
            "policy_timing": timing,
        }


class OwnConversation(Conversation):
    async def _take(self, message: dict[str, Any]) -> None:
        sent = parse(TO_SERVER, message)
        if isinstance(sent, Ask):
            return self._ask(
                Request(
                    sent.id,
                    sent.observation,
                    sent.task,
                    sent.committed,
                    sent.lead,
                    sent.streams,
                    sent.continues,
                    sent.proposal,
                )
            )
        self._shared.dispatcher.cancel(self._client)
        self._is_answered.set()
        if isinstance(sent, Reset):
            self._client.episode = Episode()
            if sent.draft_for is None:
                await self._connection.send(pack(Ready(id=sent.id).model_dump(exclude_none=True)))
            else:
                self._ask(Prepare(sent.id, sent.draft_for, wants_draft=True, has_weights=sent.has_weights))

    def _wording(self, reply: Reply) -> dict[str, Any]:
        if isinstance(reply, Prepare):
            return dict(Ready.model_construct(id=reply.id, draft=reply.draft))
        if isinstance(reply, Delivery):
            return dict(
                Rows.model_construct(id=reply.id, chunk=reply.chunk, infer_ms=1000 * reply.inference_s)
            )
        return dict(Refusal(id=reply.id or 0, kind=type(reply.error).__name__, message=_text_of(reply.error)))


def _text_of(error: BaseException) -> str:
    text = str(error) if isinstance(error, VlachunkError) else f"The server failed: {error!r}"
    return text[:_MOST_ERROR_CHARS].encode(errors="replace").decode()
