"""An observation as our own network takes it, in training too."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.nn.functional import interpolate

from vlachunk.observations import as_bytes, read_inputs
from vlachunk.spec import PolicySpec
from vlachunk.types import Observation

if TYPE_CHECKING:
    from vlachunk.policies.native.config import Architecture, PolicyConfig


def read_observation(
    observation: Observation, config: "PolicyConfig"
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The images, uint8 [H, W, 3] by camera, and the state, float32 [joints]."""
    keys = list(config.state) if config.names_its_joints else None
    spec = PolicySpec(len(config.state), state_keys=keys, cameras=config.cameras)
    images, state = read_inputs(observation, spec, config.state)
    return {name: as_bytes(image) for name, image in images.items()}, state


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
