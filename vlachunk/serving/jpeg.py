"""Frames as JPEG, for a slow network. It is lossy."""

import io
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin

from vlachunk.errors import InputError
from vlachunk.observations import as_bytes
from vlachunk.serving.packing import Jpeg


def compress(image: np.ndarray, quality: int) -> Jpeg:
    """From [H, W, 3], as `read_inputs` gives it."""
    file = io.BytesIO()
    Image.fromarray(as_bytes(image)).save(file, "JPEG", quality=quality)
    return Jpeg(file.getvalue())


def has_jpeg(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, Jpeg) or any(map(has_jpeg, inner))


def expanded(message: dict[str, Any], most_bytes: int) -> dict[str, Any]:
    """With each JPEG as uint8 [H, W, 3]. Their sizes are checked before any pixel is decoded."""
    room = most_bytes

    def expand(value: Any) -> Any:
        nonlocal room
        if isinstance(value, dict):
            return {key: expand(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(expand, value))
        if not isinstance(value, Jpeg):
            return value
        with JpegImagePlugin.JpegImageFile(io.BytesIO(value.data)) as image:
            if (room := room - 3 * image.width * image.height) < 0:
                raise InputError(f"The message's JPEG frames would take over {most_bytes} bytes as pixels.")
            return np.asarray(image.convert("RGB"))

    try:
        return expand(message)
    except InputError:
        raise
    except Exception as error:  # Pillow has many kinds for a damaged file
        raise InputError(f"A JPEG frame is damaged: {error}") from None
