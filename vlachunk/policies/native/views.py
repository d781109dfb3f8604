"""Tells whether a camera shows what a policy was trained on, or that picture turned, mirrored or swapped."""

from collections.abc import Iterable, Mapping

import numpy as np
from PIL import Image

from vlachunk.errors import InputError

SIDE = 8
# A scene that is merely new fits no rearrangement much better, so only a clear gain counts.
_CLEAR_GAIN = 2.0
_NOISE_LEVELS = 3.0


def thumbnail(image: np.ndarray) -> np.ndarray:
    """uint8 [H, W, 3] to uint8 [SIDE, SIDE, 3]."""
    return np.asarray(Image.fromarray(image).resize((SIDE, SIDE), Image.Resampling.BOX))


def mean_view(images: Iterable[np.ndarray]) -> str:
    """Their mean thumbnail, as a checkpoint stores it."""
    return np.mean([thumbnail(image) for image in images], axis=0).round().astype(np.uint8).tobytes().hex()


def require_trained_views(pixels: Mapping[str, np.ndarray], views: Mapping[str, np.ndarray]) -> None:
    """`pixels` is an episode's first frames, and `views` the thumbnails of training's, both by camera."""
    seen = {name: thumbnail(pixels[name]) for name in views}
    for name, view in views.items():
        frame = seen[name]
        rearranged = {
            "upside down": frame[::-1],
            "mirrored": frame[:, ::-1],
            "turned by half a circle": frame[::-1, ::-1],
            "turned to the right": np.rot90(frame),
            "turned to the left": np.rot90(frame, -1),
            **{f"swapped with {other!r}": seen[other] for other in seen if other != name},
        }
        distances = {how: _distance(each, view) for how, each in rearranged.items()}
        how = min(distances, key=distances.__getitem__)
        if _CLEAR_GAIN * distances[how] + _NOISE_LEVELS < _distance(frame, view):
            raise InputError(
                f"The camera {name!r} has another orientation than the policy was trained on: its picture "
                f"looks {how}. Correct the environment, or give --any-view to run it as it is."
            )


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(first.astype(np.float32) - second).mean())
