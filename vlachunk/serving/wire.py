"""Messages between the executor and its worker process: JSON, then raw arrays, and never a pickle."""

import json
import struct
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import IO, Any

import numpy as np
from safetensors.numpy import load, save

from vlachunk import errors
from vlachunk.control.messages import Cancel, ChunkRequest, Delivery, Failure, Prepare
from vlachunk.types import Chunk, Round, Work

_SIZES = struct.Struct("<II")
_RECORDS: dict[str, type] = {
    kind.__name__: kind for kind in (Prepare, ChunkRequest, Cancel, Delivery, Failure, Chunk, Round, Work)
}
_ERRORS = {kind.__name__: kind for kind in errors.VlachunkError.__subclasses__()}


def write_message(pipe: IO[bytes], message: object) -> None:
    arrays: dict[str, np.ndarray] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name := str(len(arrays))] = np.ascontiguousarray(value)
            return {"@array": name}
        if isinstance(value, errors.VlachunkError):
            return {"@error": type(value).__name__, "message": str(value)}
        if is_dataclass(value):
            return {"@record": type(value).__name__, **vars(value)}
        raise TypeError(f"{type(value).__name__} cannot be sent")

    text = json.dumps(message, default=encode).encode()
    data = save(arrays)
    pipe.write(_SIZES.pack(len(text), len(data)) + text + data)
    pipe.flush()


def read_messages(pipe: IO[bytes]) -> Iterator[Any]:
    """Until the other end closes, even if it does so mid-message."""
    while len(sizes := pipe.read(_SIZES.size)) == _SIZES.size:
        text_size, data_size = _SIZES.unpack(sizes)
        body = pipe.read(text_size + data_size)
        if len(body) < text_size + data_size:
            return
        yield _decode(body[:text_size], load(body[text_size:]))


def _decode(text: bytes, arrays: dict[str, np.ndarray]) -> Any:
    def decode(fields: dict[str, Any]) -> Any:
        if "@array" in fields:
            return arrays[fields["@array"]]
        if "@error" in fields:
            return _ERRORS.get(fields["@error"], errors.VlachunkError)(fields["message"])
        if name := fields.pop("@record", None):
            return _RECORDS[name](
                **{key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
            )
        return fields

    return json.loads(text, object_hook=decode)
