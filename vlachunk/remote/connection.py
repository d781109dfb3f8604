"""One connection to a server, in our protocol or openpi's, from its address to its loss."""

import asyncio
import hashlib
import ipaddress
import logging
import os
import re
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import parse_qsl, urlsplit

import numpy as np
from pydantic import Field
from websockets import ConnectionClosed, InvalidHandshake, InvalidStatus, InvalidURI, Subprotocol
from websockets.asyncio.client import ClientConnection, connect
from websockets.uri import parse_uri

from vlachunk.control.messages import Cancel, ChunkUpdate, Error, Message, Ready, Reply, Request, Reset
from vlachunk.errors import ChunkError, InputError, PolicyError, VlachunkError
from vlachunk.files import Fields
from vlachunk.observations import (
    earlier_observations,
    finite_array,
    numbered_joints,
    read_environment,
    read_inputs,
    require_task,
    split_observation,
    split_reading,
)
from vlachunk.remote.codec import (
    MAX_LEAD_TICKS,
    METADATA_KEY,
    REPLIES,
    SUBPROTOCOL,
    ServerInfo,
    checked,
    compress,
    from_wire,
    pack,
    to_wire,
    unpack,
)
from vlachunk.remote.openpi import LAYOUTS, as_frame, to_openpi
from vlachunk.settings import Settings, validated
from vlachunk.spec import PolicySpec
from vlachunk.types import ENVIRONMENT_COLUMN, Chunk, Observation

KEY_VARIABLE = "VLACHUNK_API_KEY"
KEY_FILE_VARIABLE = "VLACHUNK_API_KEY_FILE"
_MAX_KEY_CHARS = 512
MAX_REPLY_BYTES = 64 * 2**20
_OPEN_TIMEOUT_S = 5.0
_CLOSE_TIMEOUT_S = 0.5
_PING_S = 2.0


class ClientOptions(Settings):
    jpeg: Annotated[int, Field(ge=1, le=100)] | None = None  # the quality
    keys: Literal["libero", "aloha", "droid", "lerobot"] | None = None  # given, it speaks openpi's protocol
    key_file: str | None = None


class Address(NamedTuple):
    url: str  # without the options
    options: ClientOptions

    @property
    def may_have_the_key(self) -> bool:
        """Whether the key may be sent. The environment's key never crosses a network unencrypted."""
        place = parse_uri(self.url)
        try:
            is_loopback = place.host == "localhost" or ipaddress.ip_address(place.host).is_loopback
        except ValueError:
            is_loopback = False
        return place.secure or is_loopback or bool(self.options.key_file)


def read_address(source: str) -> Address:
    url, _, query = source.strip().partition("?")
    try:
        if "@" in urlsplit(url).netloc:  # results and traces store the address
            raise InputError(f"An address cannot hold a password. Put the key in {KEY_VARIABLE}.")
        parse_uri(url)
    except InputError:
        raise
    except (InvalidURI, ValueError) as error:
        raise InputError(f"{url!r} is not an address such as ws://workstation:8000: {error}") from error
    options = dict(parse_qsl(query, keep_blank_values=True))
    return Address(url, validated(ClientOptions, options, f"What follows {url}?"))


def read_key(file: str | Path | None = None) -> str | None:
    """Read the API key from a file if one is named, or else from the environment. No message shows it."""
    source = KEY_VARIABLE
    key = os.environ.get(KEY_VARIABLE) or None
    if file := file or (None if key else os.environ.get(KEY_FILE_VARIABLE)):
        source = f"the file {file}"
        try:
            with Path(os.path.expanduser(file)).open(encoding="utf-8-sig") as text:  # noqa: PTH111
                key = text.read(4 * _MAX_KEY_CHARS)
        except UnicodeDecodeError:
            raise InputError(
                f"The key in {source} is not UTF-8. Save it as that, and not as UTF-16."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot read the key from {source}: {error.strerror}.") from error
    if key is not None and not re.fullmatch(f"[!-~]{{1,{_MAX_KEY_CHARS}}}", key := key.strip()):
        raise InputError(
            f"The key in {source} must be one line of 1 to {_MAX_KEY_CHARS} ASCII characters, and no spaces."
        )
    return key


def silent_logger() -> logging.Logger:
    """Return a disabled logger for the WebSocket library, which would log bad handshakes and the key."""
    logger = logging.Logger("vlachunk.websockets", logging.CRITICAL)
    logger.disabled = True
    return logger


class VlachunkCodec:
    takes_turns = False  # whether a request must be answered before the next is sent
    ping_timeout_s = 4.0  # for the answer to a ping

    def __init__(self, metadata: Fields, options: ClientOptions) -> None:
        self.info = checked(ServerInfo, metadata.get(METADATA_KEY))
        self._quality = options.jpeg

    def encode(self, message: Message) -> Fields | None:
        if not isinstance(message, Request):
            return to_wire(message)
        spec = self.info.spec
        require_task(message.task, spec)
        frame = self._frame(message.observation)
        if spec.history > 1:
            earlier = earlier_observations(message.observation)[1 - spec.history :]
            frame["history"] = list(map(self._frame, earlier))
        if (committed := message.committed) is not None:
            joints = spec.action_keys or numbered_joints(spec.action_size)
            committed = finite_array("`committed`", committed, joints, rows=True)
        lead = min(message.lead, MAX_LEAD_TICKS)
        return to_wire(replace(message, observation=frame, committed=committed, lead=lead))

    def decode(self, data: bytes | str) -> Reply:
        return from_wire(_unpacked(data), REPLIES)

    def _frame(self, observation: Observation) -> Fields:
        images, state = read_inputs(observation, self.info.spec, copies=False)
        environment = read_environment(observation, self.info.spec)
        known = {ENVIRONMENT_COLUMN: environment} if len(environment) else {}
        if quality := self._quality:
            return as_frame({name: compress(image, quality) for name, image in images.items()}, state) | known
        return as_frame(images, state) | known


class OpenpiCodec:
    """The client's side of openpi's protocol. That has no ids, so only one request may be in flight."""

    takes_turns = True
    ping_timeout_s = 300.0  # openpi's server answers no ping while it computes, and its first call compiles

    def __init__(self, metadata: Fields, options: ClientOptions) -> None:
        if options.jpeg:
            raise InputError("openpi's protocol has no JPEG, so leave that option out.")
        self._layout = LAYOUTS[options.keys or "libero"]
        self._asked = 0
        if METADATA_KEY in metadata:
            self.info = checked(ServerInfo, metadata[METADATA_KEY])
            return
        digest = hashlib.sha256(pack(metadata)).hexdigest()[:16]
        spec = PolicySpec(start_timeout_s=self.ping_timeout_s)
        description = "An openpi server's policy, which does not state its joints, cameras or rate."
        self.info = ServerInfo(spec, "openpi", description, "plain", weights_hash=digest, identity=digest)

    def encode(self, message: Message) -> Fields | None:
        """Return a request's fields, or None for a message that the protocol does not have."""
        if not isinstance(message, Request):
            return None
        require_task(message.task, self.info.spec)
        if not isinstance(message.observation, Mapping):
            raise InputError(f"An observation is a dict, not {type(message.observation).__name__}.")
        images, state = split_observation(message.observation) or split_reading(message.observation)
        if not images and not state.size:  # the stand-in for a policy that states nothing
            raise ChunkError("The observation has neither a camera nor a joint.")
        state = finite_array("The state", state, numbered_joints(state.size), rows=False)
        self._asked = message.id
        arrays = {n: np.asarray(image) for n, image in images.items()}
        return to_openpi(self._layout, arrays, state, message.task)

    def decode(self, data: bytes | str) -> Reply:
        reply = _unpacked(data)
        try:
            actions = np.array(reply["actions"], np.float32)
        except (KeyError, TypeError, ValueError):
            raise InputError(f"It has no numbers as 'actions'. Its keys are {list(reply)}.") from None
        return ChunkUpdate(self._asked, Chunk(np.atleast_2d(actions), lossy=reply.get("lossy") is True), 0.0)


def _unpacked(data: bytes | str) -> Fields:
    if isinstance(data, str):
        raise PolicyError(f"The server answered with an error: {data.strip()[-2000:]}")
    return unpack(data)


class ConnectionLostError(ChunkError):
    """The server cannot be reached just now. As for any ChunkError, the robot holds and asks again."""


class _WithoutRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # the frames go only where the user said


@dataclass(eq=False)
class Connection:
    _address: Address
    _socket: ClientConnection
    _codec: VlachunkCodec | OpenpiCodec
    _reply: Callable[[Reply], object]

    def __post_init__(self) -> None:
        self.info = self._codec.info
        self.is_open = True
        self._awaited: Reset | Request | None = None  # the message whose answers are still wanted
        self._sent_s = 0.0
        self._is_free = asyncio.Event()
        self._is_free.set()
        self._tasks = [asyncio.create_task(coroutine) for coroutine in (self._read(), self._watch())]

    @classmethod
    async def open(cls, address: Address, reply: Callable[[Reply], object]) -> Self:
        """Connect to a server. Raise a ConnectionLostError if trying again may help."""
        key = read_key(address.options.key_file) if address.may_have_the_key else None
        url = address.url
        socket = None
        try:
            async with asyncio.timeout(_OPEN_TIMEOUT_S):
                socket = await _WithoutRedirects(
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
                metadata = _metadata(url, await socket.recv())
            codec = VlachunkCodec if socket.subprotocol else OpenpiCodec
            return cls(address, socket, codec(metadata, address.options), reply)
        except BaseException as error:
            if socket:
                socket.transport.abort()
            if isinstance(error, OSError | InvalidHandshake | ConnectionClosed):
                raise _connection_error(address, error) from None
            raise

    async def wait_for_its_turn(self) -> None:
        await self._is_free.wait()

    async def send(self, message: Message) -> None:
        """Send a message, or raise if it is not valid. A lost connection comes as a reply."""
        if isinstance(message, Cancel) and not isinstance(self._awaited, Request):
            return  # a reset must still be answered
        self._awaited = None
        started_s = time.perf_counter()
        if (fields := self._codec.encode(message)) is None:
            if isinstance(message, Reset):
                self._reply(Ready(message.id))
            return
        if len(data := pack(fields)) > self.info.max_message_bytes:
            raise InputError(
                f"The request has {len(data)} bytes, and the server takes {self.info.max_message_bytes}. "
                "Send smaller frames, or raise its --max-message-mb."
            )
        self._awaited = message if isinstance(message, Reset | Request) else None
        self._sent_s = started_s
        if self._codec.takes_turns:
            self._is_free.clear()
        with suppress(ConnectionClosed):
            await self._socket.send(data)

    async def close(self) -> None:
        self._awaited = None
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self._socket.close()
        self._socket.transport.abort()
        await asyncio.wait(self._tasks)

    async def _read(self) -> None:
        url = self._address.url
        error: VlachunkError | None = None
        while error is None:
            try:
                self._take(self._codec.decode(await self._socket.recv()))
            except ConnectionClosed as closed:
                said = f" It said: {closed.rcvd.reason}" if closed.rcvd and closed.rcvd.reason else ""
                error = ConnectionLostError(f"The connection to {url} was lost.{said}")
            except InputError as invalid:
                error = PolicyError(f"The answer from {url} cannot be used. {invalid}")
            except VlachunkError as refusal:
                error = refusal
            self._is_free.set()
        self.is_open = False
        self._tasks[1].cancel()
        self._socket.transport.abort()
        if self._awaited:
            self._reply(Error(self._awaited.id, error))

    def _take(self, reply: Reply) -> None:
        if self._awaited is None or reply.id != self._awaited.id:
            return
        if isinstance(reply, ChunkUpdate):
            is_lossy = reply.chunk.lossy or bool(self._address.options.jpeg)
            chunk = replace(reply.chunk, actions=np.array(reply.chunk.actions, np.float32), lossy=is_lossy)
            reply = ChunkUpdate(reply.id, chunk, time.perf_counter() - self._sent_s, is_remote=True)
        if not isinstance(reply, ChunkUpdate) or reply.chunk.complete:
            self._awaited = None
        self._reply(reply)

    async def _watch(self) -> None:
        """Ping the server. The library's own keepalive would wait for ever behind a frame that is stuck."""
        with suppress(TimeoutError, ConnectionClosed):
            while True:
                await asyncio.sleep(_PING_S)
                async with asyncio.timeout(self._codec.ping_timeout_s):
                    await (await self._socket.ping())
        self._socket.transport.abort()


def _metadata(url: str, data: bytes | str) -> dict[str, object]:
    try:
        return unpack(data)
    except InputError as error:
        raise PolicyError(f"{url} does not speak openpi's protocol. {error}") from None


def _connection_error(address: Address, error: Exception) -> VlachunkError:
    url = address.url
    if isinstance(error, ssl.SSLCertVerificationError):
        return PolicyError(
            f"The certificate of {url} is not trusted: {error.verify_message}. "
            "To trust your own authority, name its certificate in SSL_CERT_FILE."
        )
    if not isinstance(error, InvalidStatus):
        cause = str(error) or f"no answer in {_OPEN_TIMEOUT_S:g} s"
        hint = "Is a server running there, and is the address right in starting with ws:// or wss://?"
        return ConnectionLostError(f"Cannot connect to {url}: {cause}. {hint}")
    status = error.response.status_code
    said = bytes(error.response.body[:300]).decode(errors="replace").strip()
    if status == HTTPStatus.UNAUTHORIZED and not address.may_have_the_key:
        return PolicyError(
            f"The server at {url} needs a key, and {KEY_VARIABLE} is never sent over a network in the clear. "
            "Use wss://, or name a key for this server: add ?key_file=PATH to its address."
        )
    if status == HTTPStatus.UNAUTHORIZED:
        return PolicyError(
            f"The server at {url} needs a key, and got none or a wrong one. Set {KEY_VARIABLE}."
        )
    kind = ConnectionLostError if status >= HTTPStatus.INTERNAL_SERVER_ERROR else PolicyError
    return kind(f"The server at {url} refused the connection, with status {status}. {said}".strip())
