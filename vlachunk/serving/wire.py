"""Messages between the executor and its worker process: JSON, then raw arrays, and never a pickle."""

import json
import math
import struct
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import IO, Any, Protocol

import numpy as np

from vlachunk import errors
from vlachunk.control.draft import Draft
from vlachunk.control.messages import Cancel, Delivery, Failure, Prepare, Proposal, Request
from vlachunk.types import Chunk, ChunkRow, Round, Work

SIZES = struct.Struct("<II")  # of the text, and of the arrays
_RECORDS: dict[str, type] = {
    kind.__name__: kind
    for kind in (Prepare, Request, Proposal, Draft, Cancel, Delivery, Failure, Chunk, ChunkRow, Round, Work)
}
_ERRORS = {kind.__name__: kind for kind in errors.VlachunkError.__subclasses__()}


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def error_named(kind: str, message: str) -> errors.VlachunkError:
    return _ERRORS.get(kind, errors.VlachunkError)(message)


def write_message(pipe: IO[bytes], message: object) -> None:
    """Arrays are written from where they lie, since copying a frame would hold the GIL against a tick."""
    buffers: list[np.ndarray] = []

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            start = sum(each.size for each in buffers)
            buffers.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return {"@array": start, "dtype": value.dtype.str, "shape": value.shape}
        if isinstance(value, errors.VlachunkError):
            return {"@error": type(value).__name__, "message": str(value)}
        if is_dataclass(value):
            return {"@record": type(value).__name__, **vars(value)}
        raise TypeError(f"{type(value).__name__} cannot be sent")

    text = json.dumps(message, default=encode).encode()
    pipe.write(SIZES.pack(len(text), sum(each.size for each in buffers)) + text)
    for each in buffers:
        pipe.write(each.data)
    pipe.flush()


def read_messages(pipe: Readable) -> Iterator[Any]:
    """Until the other end closes, even if it does so mid-message."""
    while len(sizes := pipe.read(SIZES.size)) == SIZES.size:
        text_size, data_size = SIZES.unpack(sizes)
        text, data = pipe.read(text_size), pipe.read(data_size)
        if len(text) + len(data) < text_size + data_size:
            return
        yield _decode(text, data)


def _decode(text: bytes, data: bytes) -> Any:
    def decode(fields: dict[str, Any]) -> Any:
        if "@array" in fields:
            values = np.frombuffer(data, fields["dtype"], math.prod(fields["shape"]), fields["@array"])
            return values.reshape(fields["shape"]).copy()
        if "@error" in fields:
            return error_named(fields["@error"], fields["message"])
        if name := fields.pop("@record", None):
            return _RECORDS[name](
                **{key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
            )
        return fields

    return json.loads(text, object_hook=decode)
