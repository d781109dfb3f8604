"""One connection to a server, from its handshake to its loss."""

import asyncio
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Self

import numpy as np
from websockets import ConnectionClosed, InvalidHandshake, InvalidStatus, Subprotocol
from websockets.asyncio.client import ClientConnection, connect

from vlachunk.control.messages import Cancel, Delivery, Failure, Message, Prepare, Reply, Request
from vlachunk.errors import ChunkError, InputError, PolicyError, VlachunkError
from vlachunk.serving.access import KEY_VARIABLE, read_key, silent_logger
from vlachunk.serving.address import Address
from vlachunk.serving.dialects import MAX_REPLY_BYTES, OpenpiDialect, OwnDialect
from vlachunk.serving.packing import pack, unpack
from vlachunk.serving.protocol import SUBPROTOCOL

_OPEN_TIMEOUT_S, _CLOSE_TIMEOUT_S, _PING_S = 5.0, 0.5, 2.0


class LostError(ChunkError):
    """The server cannot be reached just now. As for any ChunkError, the robot holds and asks again."""


class _WithoutRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # the frames go only where the user said


class Link:
    def __init__(
        self,
        address: Address,
        connection: ClientConnection,
        dialect: OwnDialect | OpenpiDialect,
        reply: Callable[[Reply], object],
    ) -> None:
        self.hello, self.is_open = dialect.hello, True
        self._address, self._connection, self._dialect, self._reply = address, connection, dialect, reply
        self._awaited: Prepare | Request | None = None  # the message whose answers are still wanted
        self._sent_s = 0.0
        self._is_free = asyncio.Event()
        self._is_free.set()
        self._tasks = [asyncio.create_task(each) for each in (self._read(), self._watch())]

    @classmethod
    async def open(cls, address: Address, reply: Callable[[Reply], object]) -> Self:
        """It raises a LostError where trying again may help."""
        key = read_key(address.options.key_file) if address.may_have_the_key else None
        url = address.url
        connection = None
        try:
            async with asyncio.timeout(_OPEN_TIMEOUT_S):
                connection = await _WithoutRedirects(
                    url,
                    subprotocols=None if address.options.keys else [Subprotocol(SUBPROTOCOL)],
                    additional_headers={"Authorization": f"Api-Key {key}"} if key else None,
                    compression=None,
                    proxy=None,
                    ping_interval=None,
                    close_timeout=_CLOSE_TIMEOUT_S,
                    max_size=MAX_REPLY_BYTES,
                    logger=silent_logger(),
                )
                metadata = _metadata(url, await connection.recv())
            dialect = OwnDialect if connection.subprotocol else OpenpiDialect
            return cls(address, connection, dialect(metadata, address.options), reply)
        except BaseException as error:
            if connection:
                connection.transport.abort()
            if isinstance(error, OSError | InvalidHandshake | ConnectionClosed):
                raise _explained(address, error) from None
            raise

    async def wait_for_its_turn(self) -> None:
        await self._is_free.wait()

    async def send(self, message: Message) -> None:
        """What is wrong with the message is raised. A lost connection comes as a reply."""
        if isinstance(message, Cancel) and not isinstance(self._awaited, Request):
            return  # a reset must still be answered
        self._awaited, started_s = None, time.perf_counter()
        if (words := self._dialect.words(message)) is None:
            if isinstance(message, Prepare):
                self._reply(message)
            return
        if len(data := pack(words)) > self.hello.max_message_bytes:
            raise InputError(
                f"The request has {len(data)} bytes, and the server takes {self.hello.max_message_bytes}. "
                "Send smaller frames, or raise its --max-message-mb."
            )
        self._awaited = message if isinstance(message, Prepare | Request) else None
        self._sent_s = started_s
        if self._dialect.takes_turns:
            self._is_free.clear()
        with suppress(ConnectionClosed):
            await self._connection.send(data)

    async def close(self) -> None:
        self._awaited = None
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self._connection.close()
        self._connection.transport.abort()
        await asyncio.wait(self._tasks)

    async def _read(self) -> None:
        url = self._address.url
        error: VlachunkError | None = None
        while error is None:
            try:
                self._take(self._dialect.answer(await self._connection.recv()))
            except ConnectionClosed as closed:
                said = f" It said: {closed.rcvd.reason}" if closed.rcvd and closed.rcvd.reason else ""
                error = LostError(f"The connection to {url} was lost.{said}")
            except InputError as wrong:
                error = PolicyError(f"The answer from {url} cannot be used. {wrong}")
            except VlachunkError as refusal:
                error = refusal
            self._is_free.set()
        self.is_open = False
        self._tasks[1].cancel()
        self._connection.transport.abort()
        if self._awaited:
            self._reply(Failure(self._awaited.id, error))

    def _take(self, reply: Reply) -> None:
        if self._awaited is None or reply.id != self._awaited.id:
            return
        if isinstance(reply, Delivery):
            is_lossy = reply.chunk.lossy or bool(self._address.options.jpeg)
            chunk = replace(reply.chunk, actions=np.array(reply.chunk.actions, np.float32), lossy=is_lossy)
            reply = Delivery(reply.id, chunk, time.perf_counter() - self._sent_s, is_remote=True)
        if not isinstance(reply, Delivery) or reply.chunk.complete:
            self._awaited = None
        self._reply(reply)

    async def _watch(self) -> None:
        """The library's own keepalive would wait for ever behind a frame that cannot be sent."""
        with suppress(TimeoutError, ConnectionClosed):
            while True:
                await asyncio.sleep(_PING_S)
                async with asyncio.timeout(self._dialect.patience_s):
                    await (await self._connection.ping())
        self._connection.transport.abort()


def _metadata(url: str, data: bytes | str) -> dict[str, object]:
    try:
        return unpack(data)
    except InputError as error:
        raise PolicyError(f"{url} does not speak openpi's protocol. {error}") from None


def _explained(address: Address, error: Exception) -> VlachunkError:
    url = address.url
    if isinstance(error, ssl.SSLCertVerificationError):
        return PolicyError(
            f"The certificate of {url} is not trusted: {error.verify_message}. "
            "To trust your own authority, name its certificate in SSL_CERT_FILE."
        )
    if not isinstance(error, InvalidStatus):
        cause = str(error) or f"no answer in {_OPEN_TIMEOUT_S:g} s"
        hint = "Is a server running there, and is the address right in starting with ws:// or wss://?"
        return LostError(f"Cannot connect to {url}: {cause}. {hint}")
    status, said = (
        error.response.status_code,
        bytes(error.response.body[:300]).decode(errors="replace").strip(),
    )
    if status == HTTPStatus.UNAUTHORIZED and not address.may_have_the_key:
        return PolicyError(
            f"The server at {url} needs a key, and {KEY_VARIABLE} is never sent over a network in the clear. "
            "Use wss://, or name a key for this server: add ?key_file=PATH to its address."
        )
    if status == HTTPStatus.UNAUTHORIZED:
        return PolicyError(
            f"The server at {url} needs a key, and got none or a wrong one. Set {KEY_VARIABLE}."
        )
    kind = LostError if status >= HTTPStatus.INTERNAL_SERVER_ERROR else PolicyError
    return kind(f"The server at {url} refused the connection, with status {status}. {said}".strip())
