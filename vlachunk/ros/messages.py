"""Conversion of ROS's camera messages to RGB arrays."""

import io
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image as Picture

from vlachunk.errors import InputError

if TYPE_CHECKING:
    from sensor_msgs.msg import CompressedImage, Image

_ENCODINGS = {  # the bytes of a pixel, and which of them are red, green and blue
    "rgb8": (3, slice(0, 3)),
    "bgr8": (3, slice(2, None, -1)),
    "rgba8": (4, slice(0, 3)),
    "bgra8": (4, slice(2, None, -1)),
}


def read_image(message: "Image") -> np.ndarray:
    """Return a view of the message's pixels, uint8 [height, width, 3]. Its rows may be padded."""
    if message.encoding not in _ENCODINGS:
        raise InputError(f"its encoding is {message.encoding!r}, and not one of {', '.join(_ENCODINGS)}")
    size, channels = _ENCODINGS[message.encoding]
    if len(message.data) != message.height * message.step or message.step < message.width * size:
        raise InputError("its data does not have the size that its height, width and step give")
    rows = np.frombuffer(message.data, np.uint8).reshape(message.height, message.step)
    return rows[:, : message.width * size].reshape(message.height, message.width, size)[..., channels]


def read_compressed_image(message: "CompressedImage") -> np.ndarray:
    """Return uint8 [height, width, 3]. A JPEG or PNG has true colours, whatever its source's encoding."""
    try:
        return np.asarray(Picture.open(io.BytesIO(message.data), formats=("JPEG", "PNG")).convert("RGB"))
    except (OSError, Picture.DecompressionBombError) as error:
        raise InputError("it is not a whole JPEG or PNG") from error
