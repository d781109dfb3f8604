"""A moment of an episode, drawn afterwards for people to watch."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vlachunk.sim.conveyor.spectator import Spectator
from vlachunk.sim.conveyor.world import ConveyorWorld, Snapshot

_BIN_LABELS_M = {"left": np.array([-0.03, 0.17, 0.06]), "right": np.array([-0.03, -0.17, 0.06])}
_INK, _FONT_SIZE = "#14171c", 13


def draw(snapshot: Snapshot, geom_colors: np.ndarray, width: int, height: int) -> Image.Image:
    world, spectator = _stage(width, height)
    world.model.geom_rgba[:] = geom_colors
    image = Image.fromarray(spectator.render(snapshot))
    # The arm faces the viewer, so its left is on the picture's right.
    for side, place in _BIN_LABELS_M.items():
        ImageDraw.Draw(image).text(
            spectator.pixel_of(place), f"arm's {side}", _INK, ImageFont.load_default(_FONT_SIZE), "mm"
        )
    return image


@cache
def _stage(width: int, height: int) -> tuple[ConveyorWorld, Spectator]:
    world = ConveyorWorld()
    return world, Spectator(world.model, height, width)
