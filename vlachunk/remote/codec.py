"""Messages as bytes, for pipes and sockets: MessagePack with NumPy arrays, as openpi writes them.

Nothing is a pickle. What comes from a socket is bounded and checked. docs/formats.md has the keys.
"""

import io
import math
import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from functools import cache
from io import BufferedReader
from typing import Any, NamedTuple, TypeAliasType, cast

import msgpack
import numpy as np
from PIL import Image, JpegImagePlugin
from pydantic import ConfigDict, TypeAdapter, ValidationError

from vlachunk.control.messages import Cancel, ChunkUpdate, Error, Message, Ready, Reply, Request, Reset
from vlachunk.errors import InputError, VlachunkError
from vlachunk.files import Fields
from vlachunk.observations import as_bytes
from vlachunk.settings import describe_invalid
from vlachunk.spec import PolicySpec

MAX_DEPTH = 8  # of maps and lists
MAX_ITEMS = 50_000  # in all of a message's maps and lists
MAX_LENGTH = 8192  # of one map or list
MAX_TEXT_BYTES = 65_536
MAX_AXES = 6
MAX_AXIS = 65_536
MAX_ELEMENTS = 2**25
_DTYPE = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248]|[US][1-9][0-9]{0,3})")
SUBPROTOCOL = "vlachunk.v1"
METADATA_KEY = "vlachunk"
MAX_LEAD_TICKS = 10_000

_ERRORS = {kind.__name__: kind for kind in VlachunkError.__subclasses__()}
MAX_ERROR_CHARS = 2000
MESSAGES: dict[str, type[Message]] = {"ask": Request, "cancel": Cancel, "reset": Reset}
REPLIES: dict[str, type[Reply]] = {"chunk": ChunkUpdate, "error": Error, "ready": Ready}
_TYPE_NAMES = {kind: name for name, kind in (*MESSAGES.items(), *REPLIES.items())}
_PIPE_BYTES = 2**20  # read at a time


@dataclass(frozen=True)
class ServerInfo:
    """What a server tells each new client about its policy, under `METADATA_KEY` in the metadata."""

    spec: PolicySpec
    name: str
    description: str
    decoding: str = "exact"
    lossy: bool = False
    weights_hash: str = ""
    identity: str = ""  # equal for two servers only if they give the same actions
    batches: bool = False
    stores_joints: bool = False
    max_message_bytes: int = 2**31


def to_wire(message: Message | Reply) -> Fields:
    if isinstance(message, ChunkUpdate):
        fields = {"id": message.id, "chunk": message.chunk, "infer_ms": 1000 * message.inference_s}
    elif isinstance(message, Error):
        fields = {"id": message.id, **_describe_error(message.error)}
    else:
        fields = {key: value for key, value in vars(message).items() if value is not None}
    return {"type": _TYPE_NAMES[type(message)], **fields}


def from_wire[Parsed](fields: Fields, kinds: Mapping[str, type[Parsed]]) -> Parsed:
    """Parse a message's fields into one of `kinds`, which is `MESSAGES` or `REPLIES`."""
    if not isinstance(kind := fields.get("type"), str) or kind not in kinds:
        raise InputError(f"The message's type must be one of {', '.join(kinds)} in {SUBPROTOCOL}.")
    for key, limit in (("id", math.inf), ("lead", MAX_LEAD_TICKS)):
        if (value := fields.get(key)) is not None and not (type(value) is int and 0 <= value <= limit):
            raise InputError(f"The message's {key} must be a whole number from 0 to {limit}.")
    if isinstance(ms := fields.get("infer_ms"), int | float):
        fields = fields | {"inference_s": ms / 1000}
    if kind == "error":
        fields = fields | {"error": read_error(fields)}
    return checked(kinds[kind], fields)


def _describe_error(error: VlachunkError) -> Fields:
    text = str(error).encode(errors="replace").decode()
    return {"kind": type(error).__name__, "message": text[:MAX_ERROR_CHARS]}


def read_error(fields: Fields) -> VlachunkError:
    return _ERRORS.get(str(fields.get("kind")), VlachunkError)(str(fields.get("message")))


def checked[Parsed](kind: type[Parsed], fields: object) -> Parsed:
    """Build a dataclass from its fields. Unknown keys are ignored, so that a later release can add some."""
    try:
        return _validator(cast(Hashable, kind)).validate_python(fields)
    except ValidationError as error:
        raise InputError(f"The message is not valid in {SUBPROTOCOL}. {describe_invalid(error)}") from None


@cache
def _validator(kind: Any) -> TypeAdapter:
    # pydantic takes no config for a bare dataclass.
    alias: Any = TypeAliasType("Message", kind)
    return TypeAdapter(alias, config=ConfigDict(arbitrary_types_allowed=True))


def read_pipe(pipe: BufferedReader) -> Iterator[Fields]:
    """Yield the messages from a pipe until it closes. They come from our own process, so have no limits."""

    def restored(fields: dict) -> object:
        if b"__ndarray__" not in fields:
            return fields
        return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])

    unpacker = msgpack.Unpacker(object_hook=restored, max_buffer_size=0, unicode_errors="surrogatepass")
    with pipe:
        while data := pipe.read1(_PIPE_BYTES):
            unpacker.feed(data)
            yield from unpacker


class Jpeg(NamedTuple):
    """A frame that is still compressed. It travels as `{b"__jpeg__": True, b"data": bytes}`."""

    data: bytes


def pack(message: object) -> bytes:
    return msgpack.packb(message, default=_to_msgpack, strict_types=True, unicode_errors="surrogatepass")


def unpack(data: bytes | str) -> Fields:
    """Decode a message, which must be a map with text keys. Its arrays are read-only."""
    if isinstance(data, str):
        raise InputError("The message is text, but must be binary MessagePack.")
    items = 0

    def counted[Container: (list, dict)](container: Container) -> Container:
        nonlocal items
        if (items := items + 1 + len(container)) > MAX_ITEMS:
            raise InputError(f"The message has over {MAX_ITEMS} items. Send numbers as arrays, not as lists.")
        return container

    try:
        message = msgpack.unpackb(
            data,
            raw=True,  # or it would intern each key, which Python 3.12 then never frees
            list_hook=counted,
            object_hook=counted,
            max_array_len=MAX_LENGTH,
            max_map_len=MAX_LENGTH,
            max_str_len=MAX_TEXT_BYTES,
            max_ext_len=0,
        )
    except InputError:
        raise
    except msgpack.StackError:
        raise _too_deep() from None
    except (ValueError, msgpack.UnpackException) as error:
        cause = str(error)[:200] or type(error).__name__
        raise InputError(f"The message is not valid MessagePack, or is past a limit: {cause}.") from None
    if not isinstance(message := _restored(message, 1), dict):
        raise InputError(f"The message must be a map, not {type(message).__name__}.")
    return message


def _to_msgpack(value: object) -> object:
    if isinstance(value, Jpeg):
        return {b"__jpeg__": True, b"data": value.data}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return {b"__ndarray__": True, b"data": data, b"dtype": value.dtype.str, b"shape": list(value.shape)}
    if isinstance(value, VlachunkError):
        return _describe_error(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, str):  # of a subclass
        return "".join(value)
    if is_dataclass(value):
        return vars(value)
    raise InputError(f"A value of type {type(value).__name__} cannot be sent to a server.")


def _restored(value: object, depth: int) -> object:
    if isinstance(value, msgpack.ExtType):
        raise InputError("The message holds a MessagePack extension, and none is allowed.")
    if isinstance(value, bytes):
        return _as_text(value)
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_DEPTH:
        raise _too_deep()
    if isinstance(value, list):
        return [_restored(item, depth + 1) for item in value]
    if b"__ndarray__" in value:
        return _array(value.get(b"data"), _dtype(value), value.get(b"shape"))
    if b"__npgeneric__" in value and isinstance(value.get(b"data"), bool | int | float | bytes):
        _dtype(value)
        return _restored(value[b"data"], depth)
    if b"__jpeg__" in value and isinstance(value.get(b"data"), bytes):
        return Jpeg(value[b"data"])
    restored = {_as_text(key): _restored(item, depth + 1) for key, item in value.items()}
    if not all(isinstance(key, str) for key in restored):
        raise InputError("A map in the message has a key that is not text.")
    return restored


def _as_text(value: bytes) -> str | bytes:
    """Decode bytes as UTF-8. If that fails, return them as they are, for a later check to refuse."""
    try:
        return value.decode() if len(value) <= MAX_TEXT_BYTES else value
    except UnicodeDecodeError:
        return value


def _dtype(fields: dict[bytes, object]) -> np.dtype:
    name = _as_text(stated) if isinstance(stated := fields.get(b"dtype"), bytes) else None
    if not isinstance(name, str) or not _DTYPE.fullmatch(name):
        given = repr(name[:40]) if isinstance(name, str) else "none"
        raise InputError(f"An array's dtype must be one of numbers, truth values or text, but is {given}.")
    return np.dtype(name)


def _array(data: object, dtype: np.dtype, shape: object) -> np.ndarray | str:
    if not (
        isinstance(shape, list)
        and len(shape) <= MAX_AXES
        and all(type(size) is int and 0 <= size <= MAX_AXIS for size in shape)
        and math.prod(filter(None, shape)) <= MAX_ELEMENTS
    ):
        raise InputError(
            f"An array's shape must have up to {MAX_AXES} sizes from 0 to {MAX_AXIS}, "
            f"and up to {MAX_ELEMENTS} elements."
        )
    size = math.prod(shape) * dtype.itemsize
    if not isinstance(data, bytes) or len(data) != size:
        raise InputError(f"An array of {dtype} with shape {shape} needs {size} bytes of data.")
    if dtype.kind in "US":
        return _text(data, dtype, shape)
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _text(data: bytes, dtype: np.dtype, shape: list[int]) -> str:
    """Decode an array that holds one string, in which some clients send their prompt."""
    if math.prod(shape) != 1:
        raise InputError(f"An array of text must hold one string, but has shape {shape}.")
    encoding = "utf-8" if dtype.kind == "S" else "utf-32-be" if dtype.byteorder == ">" else "utf-32-le"
    try:
        return data.decode(encoding).rstrip("\0")
    except UnicodeDecodeError:
        raise InputError("An array of text is not valid Unicode.") from None


def _too_deep() -> InputError:
    return InputError(f"The message nests maps and lists over {MAX_DEPTH} deep.")


def compress(image: np.ndarray, quality: int) -> Jpeg:
    """Compress an image [H, W, 3] from `read_inputs`."""
    file = io.BytesIO()
    Image.fromarray(as_bytes(image)).save(file, "JPEG", quality=quality)
    return Jpeg(file.getvalue())


def has_jpeg(value: object) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, Jpeg) or any(map(has_jpeg, inner))


def expanded(message: Fields, max_bytes: int) -> Fields:
    """Decode each JPEG in a message to uint8 [H, W, 3]. Their sizes are checked first."""
    room = max_bytes

    def expand(value: object) -> Any:
        nonlocal room
        if isinstance(value, dict):
            return {key: expand(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(expand, value))
        if not isinstance(value, Jpeg):
            return value
        with JpegImagePlugin.JpegImageFile(io.BytesIO(value.data)) as image:
            if (room := room - 3 * image.width * image.height) < 0:
                raise InputError(f"The message's JPEG frames would take over {max_bytes} bytes as pixels.")
            return np.asarray(image.convert("RGB"))

    try:
        return expand(message)
    except InputError:
        raise
    except Exception as error:  # Pillow has many kinds for a damaged file
        raise InputError(f"A JPEG frame is damaged: {error}") from None
