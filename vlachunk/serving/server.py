"""The WebSocket server, and who may connect. The calling thread runs the model, and another the network."""

import asyncio
import gc
import hmac
import ipaddress
import os
import socket
import ssl
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from threading import Thread
from urllib.parse import urlsplit

from websockets import Request as HttpRequest
from websockets import Response, Subprotocol
from websockets.asyncio.server import ServerConnection, serve
from websockets.datastructures import Headers

from vlachunk.control.background import short_garbage_collections
from vlachunk.control.messages import Request
from vlachunk.errors import InputError
from vlachunk.remote.codec import METADATA_KEY, SUBPROTOCOL, pack
from vlachunk.remote.connection import KEY_VARIABLE, silent_logger
from vlachunk.remote.openpi import OpenpiReader
from vlachunk.serving.handlers import Handler, OpenpiHandler, ServerState, VlachunkHandler
from vlachunk.serving.scheduler import Dispatcher, Inference, Metrics, ServedModel

MAX_HANDSHAKES = 256  # under way at once
_COLLECT_AFTER_S = 0.25
FINISH_TIMEOUT_S = 30.0
_HANDSHAKE_TIMEOUT_S = 5.0
_CLOSE_TIMEOUT_S = 2.0


def has_key(headers: Headers, key: str) -> bool:
    given = headers.get_all("Authorization")
    scheme, _, value = given[0].partition(" ") if len(given) == 1 else ("", "", "")
    is_equal = hmac.compare_digest(value.strip().encode(errors="replace"), key.encode())
    return is_equal and scheme.lower() in ("api-key", "bearer")


def is_cross_origin(headers: Headers, is_keyed: bool) -> bool:
    """Return whether a web page sent the request. Some libraries send the server itself as their origin."""
    origins = headers.get_all("Origin")
    hosts = headers.get_all("Host")
    if not origins:
        return False
    try:
        origin = urlsplit(origins[0])
        if not is_keyed and origin.hostname != "localhost":
            # A site can point its own name at this machine, but cannot take its address, or send the key.
            ipaddress.ip_address(origin.hostname or "")
    except ValueError:
        return True
    return len(origins) > 1 or [origin.netloc] != hosts


def tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if not (certificate or key):
        return None
    if not (certificate and key):
        raise InputError("Give --tls-cert and --tls-key together.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password=b"")  # or an encrypted key would ask for one
    except OSError as error:
        raise InputError(
            f"Cannot use the certificate {certificate} with the key {key}. Both must be PEM files that "
            f"belong together, with no password: {error}"
        ) from error
    return context


class Sockets:
    def __init__(self) -> None:
        self.admitted: set[ServerConnection] = set()
        self._in_handshake: dict[ServerConnection, None] = {}  # oldest first
        self._will_collect = False

    def admit(self, connection: ServerConnection) -> None:
        if connection in self._in_handshake:  # unless it has gone already
            del self._in_handshake[connection]
            self.admitted.add(connection)

    def abort_all(self) -> None:
        for connection in [*self._in_handshake, *self.admitted]:
            connection.transport.abort()

    def connection_class(self) -> type[ServerConnection]:
        opened = self._opened
        closed = self._closed

        class Tracked(ServerConnection):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                super().connection_made(transport)
                opened(self)

            def connection_lost(self, exc: Exception | None) -> None:
                closed(self)
                super().connection_lost(exc)

        return Tracked

    def _opened(self, connection: ServerConnection) -> None:
        self._in_handshake[connection] = None
        if len(self._in_handshake) > MAX_HANDSHAKES:  # so that silent sockets cannot keep a robot out
            del self._in_handshake[oldest := next(iter(self._in_handshake))]
            oldest.transport.abort()

    def _closed(self, connection: ServerConnection) -> None:
        self._in_handshake.pop(connection, None)
        self.admitted.discard(connection)
        if not self._will_collect:
            self._will_collect = True
            asyncio.get_running_loop().call_later(_COLLECT_AFTER_S, self._collect)

    def _collect(self) -> None:
        """Collect garbage, because a closed connection is a reference cycle that holds its buffers."""
        self._will_collect = False
        gc.collect()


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
        """Bind the port. Connections are refused until `run`, as openpi's client expects."""
        self._settings = settings
        self._socket = _bind(settings)
        host, port = self._socket.getsockname()[:2]
        self.url = f"{'wss' if settings.tls else 'ws'}://{f'[{host}]' if ':' in host else host}:{port}"
        self._metrics = Metrics()
        self._handlers: set[Handler] = set()
        self._sockets = Sockets()
        self._metrics.connections.set_function(self._handlers.__len__)
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()

    def run(self, served: ServedModel, on_listening: Callable[[], object] = lambda: None) -> None:
        """Serve until `stop` is called, and then until the requests in flight are answered."""
        settings = self._settings
        metrics = self._metrics
        inference = Inference(served, metrics)
        limit = served.batcher.room + settings.max_queue
        dispatcher = Dispatcher(inference, metrics, limit, served.info.spec.rate_hz, settings.seed)
        reader = OpenpiReader(served.info.spec, settings.rename_map, settings.task)
        metadata = pack({METADATA_KEY: replace(served.info, max_message_bytes=settings.max_message_bytes)})
        shared = ServerState(metadata, dispatcher, reader, metrics, settings.max_message_bytes)
        probe = Request(0, served.info.spec.dummy_observation(), served.task, None, streams=False)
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
        """Make `run` return. Any thread or signal handler may call this."""
        self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        self._socket.close()
        if not self._loop.is_running():
            self._loop.close()

    async def _listen(self, shared: ServerState, probe: Request, on_listening: Callable[[], object]) -> None:
        listener = await serve(
            partial(self._handle, shared),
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
                await asyncio.gather(*(handler.finish() for handler in self._handlers))
        self._sockets.abort_all()
        await listener.wait_closed()

    async def _handle(self, shared: ServerState, connection: ServerConnection) -> None:
        handler = (VlachunkHandler if connection.subprotocol else OpenpiHandler)(connection, shared)
        self._handlers.add(handler)
        try:
            await handler.run()
        finally:
            self._handlers.remove(handler)

    def _screen(
        self, dispatcher: Dispatcher, connection: ServerConnection, request: HttpRequest
    ) -> Response | None:
        """Answer a health check or refuse a connection. Return None to let the handshake go on."""
        settings = self._settings
        path = request.path.partition("?")[0]

        def refuse(reason: str, status: HTTPStatus, text: str) -> Response:
            self._metrics.refusals.labels(reason).inc()
            return connection.respond(status, f"{text}\n")

        if is_cross_origin(request.headers, bool(settings.key)):
            return refuse("origin", HTTPStatus.FORBIDDEN, "Web pages may not connect to this server.")
        if path == "/healthz":
            fault = dispatcher.fault
            health = HTTPStatus.SERVICE_UNAVAILABLE if fault else HTTPStatus.OK
            return connection.respond(health, f"{fault or 'OK'}\n")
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


def _choose_subprotocol(connection: ServerConnection, offered: Sequence[Subprotocol]) -> Subprotocol | None:
    return Subprotocol(SUBPROTOCOL) if SUBPROTOCOL in offered else None


def _bind(settings: ServerSettings) -> socket.socket:
    place = f"{settings.host}, port {settings.port}"
    try:
        host = settings.host or None
        found = socket.getaddrinfo(host, settings.port, 0, socket.SOCK_STREAM, 0, socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {place}: {error}.") from error
    family, kind, protocol, _, address = min(found, key=lambda address: address[0] != socket.AF_INET)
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
