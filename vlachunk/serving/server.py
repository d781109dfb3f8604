"""The WebSocket server. The calling thread runs the model, and another has the network."""

import asyncio
import ipaddress
import os
import socket
import ssl
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from http import HTTPStatus
from threading import Thread
from typing import Any

from websockets import Request, Response, Subprotocol
from websockets.asyncio.server import ServerConnection, serve

from vlachunk.control import messages
from vlachunk.control.base import short_garbage_collections
from vlachunk.errors import InputError
from vlachunk.serving.access import KEY_VARIABLE, has_key, is_cross_origin, silent_logger
from vlachunk.serving.conversations import Conversation, OpenpiConversation, OwnConversation, Shared
from vlachunk.serving.dispatch import Client, Dispatcher
from vlachunk.serving.inference import Inference
from vlachunk.serving.metrics import Metrics
from vlachunk.serving.openpi import OpenpiReader
from vlachunk.serving.packing import pack
from vlachunk.serving.protocol import METADATA_KEY, SUBPROTOCOL, Hello
from vlachunk.serving.served import Served
from vlachunk.serving.sockets import MAX_HANDSHAKES, Sockets

FINISH_TIMEOUT_S = 30.0
_HANDSHAKE_TIMEOUT_S, _CLOSE_TIMEOUT_S = 5.0, 2.0


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes any that is free
    key: str | None = field(default=None, repr=False)
    allows_no_key: bool = False
    tls: ssl.SSLContext | None = None
    rename_map: Mapping[str, str] = field(default_factory=dict)
    task: str | None = None
    seed: int | None = None
    max_connections: int = 128
    max_queue: int = 64  # requests beyond those that can share a pass
    max_message_bytes: int = 32 * 2**20


class Server:
    def __init__(self, settings: ServerSettings) -> None:
        """It takes its port at once, but refuses connections until `run`, as openpi's client expects."""
        self._settings, self._socket = settings, _bind(settings)
        host, port = self._socket.getsockname()[:2]
        self.url = f"{'wss' if settings.tls else 'ws'}://{f'[{host}]' if ':' in host else host}:{port}"
        self._metrics = Metrics()
        self._conversations: set[Conversation] = set()
        self._sockets = Sockets()
        self._metrics.connections.set_function(self._conversations.__len__)
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()

    def run(self, served: Served, on_listening: Callable[[], object] = bool) -> None:
        """Until `stop`, and then until the requests in flight are answered."""
        settings, metrics = self._settings, self._metrics
        inference: Inference[Client] = Inference(served, metrics)
        most = served.batcher.room + settings.max_queue
        dispatcher = Dispatcher(inference, metrics, most, served.spec.rate_hz, settings.seed)
        reader = OpenpiReader(served.spec, settings.rename_map, settings.task)
        shared = Shared(self._metadata(served), dispatcher, reader, metrics, settings.max_message_bytes)
        probe = messages.Request(0, served.spec.stand_in_observation(), served.task, None, streams=False)
        ended: Future[None] = Future()

        def network() -> None:
            try:
                ended.set_result(self._loop.run_until_complete(self._listen(shared, probe, on_listening)))
            except BaseException as error:
                ended.set_exception(error)
            inference.stop()

        with short_garbage_collections():
            Thread(target=network, name="vlachunk-network", daemon=True).start()
            inference.run(lambda replies: self._loop.call_soon_threadsafe(dispatcher.deliver, replies))
        ended.result()

    def stop(self) -> None:
        """From any thread, or from a signal's handler."""
        self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        self._socket.close()
        if not self._loop.is_running():
            self._loop.close()

    def _metadata(self, served: Served) -> bytes:
        known = {
            each.name: getattr(served, each.name)
            for each in fields(served)
            if each.name in Hello.model_fields
        }
        return pack({METADATA_KEY: dict(Hello(**known, max_message_bytes=self._settings.max_message_bytes))})

    async def _listen(
        self, shared: Shared, probe: messages.Request, on_listening: Callable[[], object]
    ) -> None:
        listener = await serve(
            partial(self._converse, shared),
            sock=self._socket,
            ssl=self._settings.tls,
            backlog=MAX_HANDSHAKES,
            create_connection=self._sockets.connection_class(),
            process_request=partial(self._screen, shared.dispatcher),
            select_subprotocol=_choose_subprotocol,
            compression=None,
            max_size=self._settings.max_message_bytes,
            max_queue=1,
            open_timeout=_HANDSHAKE_TIMEOUT_S,
            close_timeout=_CLOSE_TIMEOUT_S,
            server_header=None,
            logger=silent_logger(),
        )
        on_listening()
        health = asyncio.create_task(shared.dispatcher.watch_health(probe))
        await self._stopping.wait()
        health.cancel()
        listener.close(close_connections=False)
        with suppress(TimeoutError):
            async with asyncio.timeout(FINISH_TIMEOUT_S):
                await asyncio.gather(*(each.finish() for each in self._conversations))
        self._sockets.abort_all()
        await listener.wait_closed()

    async def _converse(self, shared: Shared, connection: ServerConnection) -> None:
        conversation = (OwnConversation if connection.subprotocol else OpenpiConversation)(connection, shared)
        self._conversations.add(conversation)
        try:
            await conversation.run()
        finally:
            self._conversations.remove(conversation)

    def _screen(
        self, dispatcher: Dispatcher, connection: ServerConnection, request: Request
    ) -> Response | None:
        """None lets the handshake go on."""
        settings, path = self._settings, request.path.partition("?")[0]

        def refuse(reason: str, status: HTTPStatus, text: str) -> Response:
            self._metrics.refusals.labels(reason).inc()
            return connection.respond(status, f"{text}\n")

        if is_cross_origin(request.headers, bool(settings.key)):
            return refuse("origin", HTTPStatus.FORBIDDEN, "Web pages may not connect to this server.")
        if path == "/healthz":
            fault = dispatcher.fault
            return connection.respond(
                HTTPStatus.SERVICE_UNAVAILABLE if fault else HTTPStatus.OK, f"{fault or 'OK'}\n"
            )
        if path == "/metrics":
            response = connection.respond(HTTPStatus.OK, self._metrics.text())
            del response.headers["Content-Type"]
            response.headers["Content-Type"] = "text/plain; version=0.0.4; charset=utf-8"
            return response
        if settings.key and not has_key(request.headers, settings.key):
            return refuse("key", HTTPStatus.UNAUTHORIZED, "The key is missing or wrong.")
        if len(self._sockets.admitted) >= settings.max_connections:
            full = f"The server has {settings.max_connections} connections, which is its limit."
            return refuse("connections", HTTPStatus.SERVICE_UNAVAILABLE, full)
        self._sockets.admit(connection)
        return None


def _choose_subprotocol(connection: Any, offered: Sequence[Subprotocol]) -> Subprotocol | None:
    return Subprotocol(SUBPROTOCOL) if SUBPROTOCOL in offered else None


def _bind(settings: ServerSettings) -> socket.socket:
    place = f"{settings.host}, port {settings.port}"
    try:
        found = socket.getaddrinfo(
            settings.host or None, settings.port, 0, socket.SOCK_STREAM, 0, socket.AI_PASSIVE
        )
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {place}: {error}.") from error
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not (ipaddress.ip_address(address[0]).is_loopback or settings.key or settings.allows_no_key):
        raise InputError(
            f"On {address[0]}, other machines can connect. Set a key, in {KEY_VARIABLE} or with "
            "--api-key-file, or pass --no-api-key to go without."
        )
    bound = socket.socket(family, kind, protocol)
    try:
        if os.name == "posix":  # elsewhere it would let two servers share a port
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise InputError(f"Cannot listen on {place}: {error.strerror}.") from error
    return bound
