"""MessagePack with NumPy's arrays, as openpi writes them. Reading is bounded, and builds only plain data."""

import math
import re
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import msgpack
import numpy as np

from vlachunk.errors import InputError

MAX_DEPTH = 8  # of maps and lists
MAX_ITEMS = 50_000  # in all of a message's maps and lists
MAX_LENGTH = 8192  # of one map or list
MAX_TEXT_BYTES = 65_536
MAX_AXES, MAX_AXIS, MAX_ELEMENTS = 6, 65_536, 2**25
_DTYPE = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248]|[US][1-9][0-9]{0,3})")


class Jpeg(NamedTuple):
    """A frame that is still compressed. It travels as `{b"__jpeg__": True, b"data": bytes}`."""

    data: bytes


def pack(message: object) -> bytes:
    return msgpack.packb(message, default=_plain, strict_types=True)


def unpack(data: bytes | str) -> dict[str, Any]:
    """A map whose keys are text. Its arrays are read-only."""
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


def _plain(value: Any) -> Any:
    if isinstance(value, Jpeg):
        return {b"__jpeg__": True, b"data": value.data}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return {b"__ndarray__": True, b"data": data, b"dtype": value.dtype.str, b"shape": list(value.shape)}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, str):  # of a subclass
        return "".join(value)
    if is_dataclass(value):
        return vars(value)
    raise InputError(f"A value of type {type(value).__name__} cannot be sent to a server.")


def _restored(value: Any, depth: int) -> Any:
    if isinstance(value, msgpack.ExtType):
        raise InputError("The message holds a MessagePack extension, and none is allowed.")
    if isinstance(value, bytes):
        return _as_text(value)
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_DEPTH:
        raise _too_deep()
    if isinstance(value, list):
        return [_restored(each, depth + 1) for each in value]
    if b"__ndarray__" in value:
        return _array(value.get(b"data"), _dtype(value), value.get(b"shape"))
    if b"__npgeneric__" in value and isinstance(value.get(b"data"), bool | int | float | bytes):
        _dtype(value)
        return _restored(value[b"data"], depth)
    if b"__jpeg__" in value and isinstance(value.get(b"data"), bytes):
        return Jpeg(value[b"data"])
    restored = {_as_text(key): _restored(each, depth + 1) for key, each in value.items()}
    if not all(isinstance(key, str) for key in restored):
        raise InputError("A map in the message has a key that is not text.")
    return restored


def _as_text(value: bytes) -> str | bytes:
    """Bytes that cannot be text stay as they are, for whoever wants text there to refuse."""
    try:
        return value.decode() if len(value) <= MAX_TEXT_BYTES else value
    except UnicodeDecodeError:
        return value


def _dtype(fields: dict[bytes, Any]) -> np.dtype:
    name = _as_text(stated) if isinstance(stated := fields.get(b"dtype"), bytes) else None
    if not isinstance(name, str) or not _DTYPE.fullmatch(name):
        given = repr(name[:40]) if isinstance(name, str) else "none"
        raise InputError(f"An array's dtype must be one of numbers, truth values or text, but is {given}.")
    return np.dtype(name)


def _array(data: object, dtype: np.dtype, shape: object) -> Any:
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
    """Some clients wrap their prompt in an array."""
    if math.prod(shape) != 1:
        raise InputError(f"An array of text must hold one string, but has shape {shape}.")
    encoding = "utf-8" if dtype.kind == "S" else "utf-32-be" if dtype.byteorder == ">" else "utf-32-le"
    try:
        return data.decode(encoding).rstrip("\0")
    except UnicodeDecodeError:
        raise InputError("An array of text is not valid Unicode.") from None


def _too_deep() -> InputError:
    return InputError(f"The message nests maps and lists over {MAX_DEPTH} deep.")
