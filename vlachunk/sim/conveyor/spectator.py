"""A large, shaded view of the scene for people. Like the policy's cameras, it needs no OpenGL."""

from functools import cache

import mujoco
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from vlachunk.sim.conveyor.world import ConveyorWorld, RayCamera, Snapshot, cast_rays, copy_for_rays, palette

_AMBIENT = 0.56
_FILL = 0.22
_DIRECT = 0.42
_SHADOW_GAP_M = 0.002
_SLAT_M = 0.04
_BIN_LABELS_M = {"left": np.array([-0.03, 0.17, 0.06]), "right": np.array([-0.03, -0.17, 0.06])}
_INK, _FONT_SIZE = "#14171c", 13


class Spectator:
    """A renderer that draws the fixed scenery once, and then only the pixels that a moving part affects."""

    def __init__(self, model: mujoco.MjModel, height: int = 300, width: int = 400) -> None:
        self._model = model
        self._shapes = copy_for_rays(model)
        self._data = mujoco.MjData(model)
        mujoco.mj_forward(model, self._data)
        camera = RayCamera(model, "spectator", height, width)
        self.shape = camera.shape
        self._view_encoder, self._rays = camera.rays(self._data)
        self._towards_eye = self._data.camera("spectator").xmat[2::3].copy()
        self._lamp = model.light_pos[0].copy()
        self._belt = model.geom("belt").id
        self._moving = np.flatnonzero(model.body_weldid[model.geom_bodyid] > 0)
        self._moving = self._moving[self._moving != self._belt]

        scenery = copy_for_rays(model)
        scenery.geom_rgba[self._moving, 3] = 0  # rays pass through what is invisible
        self._geoms, points, self._light = self._trace(scenery, self._rays)
        self._along_belt_m = points[:, 1]
        lamp_rays = points - self._lamp
        self._lamp_rays = (lamp_rays / np.linalg.norm(lamp_rays, axis=1, keepdims=True)).astype(np.float32)

    def render(self, snapshot: Snapshot) -> np.ndarray:
        """Return the view as uint8 [height, width, 3]."""
        self._data.qpos[:] = snapshot.qpos
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_comPos(self._model, self._data)
        is_near = self._near_moving(self._view_encoder, self._rays) | self._near_moving(
            self._lamp, self._lamp_rays
        )
        changed = np.flatnonzero(is_near)
        geoms = self._geoms.copy()
        light = self._light.copy()
        geoms[changed], _, light[changed] = self._trace(self._shapes, self._rays[changed])

        belt = np.flatnonzero(geoms == self._belt)
        phase = (self._along_belt_m[belt] + snapshot.belt_travel_m) * (2 * np.pi / _SLAT_M)
        light[belt] *= 1.15 + 0.2 * np.clip(3 * np.sin(phase), -1, 1)
        colors = palette(self._model).take(geoms, axis=0) * light[:, None]
        image = Image.fromarray(colors.clip(0, 255).astype(np.uint8).reshape(self.shape))
        return np.array(image.filter(ImageFilter.SMOOTH))

    def pixel_of(self, point: np.ndarray) -> tuple[int, int]:
        """Return the column and row nearest to where a point [3] in the scene appears."""
        row, column = divmod(int((self._rays @ (point - self._view_encoder)).argmax()), self.shape[1])
        return column, row

    def _near_moving(self, origin: np.ndarray, rays: np.ndarray) -> np.ndarray:
        """Return which unit rays [n, 3] from `origin` meet the bounding sphere of a moving geom."""
        centres = self._data.geom_xpos[self._moving] - origin
        radii = self._model.geom_rbound[self._moving]
        tangents = np.sqrt((np.square(centres).sum(1) - np.square(radii)).clip(1e-9))
        return ((centres / tangents[:, None]).astype(rays.dtype) @ rays.T > 1).any(axis=0)

    def _trace(self, model: mujoco.MjModel, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each ray's geom [n], the point that it hits [n, 3], and the light there [n]."""
        geoms, distances = cast_rays(model, self._data, self._view_encoder, rays)
        points = self._view_encoder + rays * distances[:, None]
        normals = self._normals(geoms, points)
        from_lamp = points - self._lamp
        lamp_m = np.linalg.norm(from_lamp, axis=1)
        from_lamp /= lamp_m[:, None]
        lit = cast_rays(model, self._data, self._lamp, from_lamp)[1] > lamp_m - _SHADOW_GAP_M
        # Parallel light keeps each face one colour, which a GIF's palette shows without bands.
        direct = (normals @ -model.light_dir[0]).clip(0) * lit
        light = _AMBIENT + _FILL * (normals @ self._towards_eye).clip(0) + _DIRECT * direct
        return geoms, points, np.where(geoms < 0, 1, light).astype(np.float32)

    def _normals(self, geoms: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return unit normals [n, 3] of the scene's planes, boxes and cylinders."""
        normals = np.tile([0.0, 0.0, 1.0], (len(geoms), 1))
        for geom in np.flatnonzero(np.bincount(geoms + 1)[1:]):
            kind = self._model.geom_type[geom]
            size = self._model.geom_size[geom]
            if kind == mujoco.mjtGeom.mjGEOM_PLANE:
                continue
            hit = np.flatnonzero(geoms == geom)
            rotation = self._data.geom_xmat[geom].reshape(3, 3)
            local = (points[hit] - self._data.geom_xpos[geom]) @ rotation
            if kind == mujoco.mjtGeom.mjGEOM_BOX:
                faces = np.eye(3)[(np.abs(local) - size).argmax(axis=1)] * np.sign(local)
            else:
                on_cap = np.abs(local[:, 2:]) > size[1] - 1e-6
                faces = np.where(on_cap, np.sign(local) * (0, 0, 1), local * (1, 1, 0) / size[0])
            normals[hit] = faces @ rotation.T
        return normals


def draw(snapshot: Snapshot, geom_colors: np.ndarray, width: int, height: int) -> Image.Image:
    world, spectator = _stage(width, height)
    world.model.geom_rgba[:] = geom_colors
    image = Image.fromarray(spectator.render(snapshot))
    # The arm faces the viewer, so its left is on the picture's right.
    for side, place in _BIN_LABELS_M.items():
        font = ImageFont.load_default(_FONT_SIZE)
        ImageDraw.Draw(image).text(spectator.pixel_of(place), f"arm's {side}", _INK, font, "mm")
    return image


@cache
def _stage(width: int, height: int) -> tuple[ConveyorWorld, Spectator]:
    world = ConveyorWorld()
    return world, Spectator(world.model, height, width)
