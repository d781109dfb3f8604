"""The one path from a caller's observation to the policy's inputs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn.functional import interpolate

from vlachunk.errors import InputError
from vlachunk.types import Observation, finite_array

if TYPE_CHECKING:
    from vlachunk.policy.config import Architecture, PolicyConfig

type Shape = tuple[int, int, int]


def read_observation(
    observation: Observation, config: "PolicyConfig"
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    return read_inputs(observation, config.cameras, config.state)


def read_inputs(
    observation: Observation, cameras: Mapping[str, Shape], joints: Sequence[str], any_size: bool = False
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Checked copies of the images, uint8 [H, W, 3] by camera, and of the state, float32 [joints]."""
    for key in ("pixels", "agent_pos"):
        if not isinstance(observation, Mapping) or key not in observation:
            raise InputError(f"The observation lacks {key!r}. It must be a dict of 'pixels' and 'agent_pos'.")
    pixels = observation["pixels"]
    given = list(pixels) if isinstance(pixels, Mapping) else []
    if missing := [name for name in cameras if name not in given]:
        raise InputError(
            f"The observation lacks the camera {', '.join(missing)}. "
            f"The policy needs {list(cameras)}, and 'pixels' has {given}."
        )
    images = {name: _read_image(name, pixels[name], shape, any_size) for name, shape in cameras.items()}
    return images, finite_array("The state 'agent_pos'", observation["agent_pos"], joints, rows=False)


def resized(image: np.ndarray, size: "Architecture") -> np.ndarray:
    """uint8 [H, W, 3] as the network takes it, in training too: square for a backbone, else only shrunk."""
    side, longest = size.image_size, max(image.shape[:2])
    if not side or (longest <= side and not size.backbone):
        return image
    shape = [side if size.backbone else max(4, round(each * side / longest)) for each in image.shape[:2]]
    pixels = torch.from_numpy(image[None]).permute(0, 3, 1, 2)
    return (
        interpolate(pixels, shape, mode="bilinear", antialias=True)[0].permute(1, 2, 0).contiguous().numpy()
    )


def _read_image(name: str, value: Any, shape: Shape, any_size: bool) -> np.ndarray:
    try:
        image = np.array(value, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"The camera {name!r} did not give an array: {error}") from error
    if image.shape != shape and not (any_size and image.shape[2:] == shape[2:] and image.size):
        raise InputError(
            f"The camera {name!r} has shape {image.shape}, but the policy needs {shape} (height, width, RGB)."
        )
    if image.dtype != np.uint8:
        raise InputError(
            f"The camera {name!r} has dtype {image.dtype}, but the policy needs uint8, 0 to 255."
        )
    return image
