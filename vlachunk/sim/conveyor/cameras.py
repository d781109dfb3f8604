"""Cameras that cast rays against the scene's shapes, and so need no OpenGL."""

import copy

import mujoco
import numpy as np

SKY_RGB = (214, 222, 232)
_FAR_M = 3.0
# Later MuJoCo releases take a required `normal` output, which 3.3 does not have.
_NO_NORMALS = {"normal": None} if "normal" in mujoco.mj_multiRay.__doc__ else {}


def for_rays(model: mujoco.MjModel) -> mujoco.MjModel:
    """A copy for `cast`, without the bounding volumes by which MuJoCo 3.3 skips shapes that rays do hit."""
    shapes = copy.copy(model)
    shapes.body_bvhadr[:] = -1
    return shapes


def cast(
    model: mujoco.MjModel, data: mujoco.MjData, origin: np.ndarray, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For rays [n, 3] from one point: the geom hit [n] (-1 for none), and how many ray lengths away [n]."""
    count = len(directions)
    geoms, distances = np.empty(count, np.int32), np.empty(count)
    mujoco.mj_multiRay(
        model,
        data,
        pnt=origin,
        vec=directions.ravel(),
        geomgroup=None,
        flg_static=True,
        bodyexclude=-1,
        geomid=geoms,
        dist=distances,
        nray=count,
        cutoff=_FAR_M,
        **_NO_NORMALS,
    )
    return geoms, distances


def palette(model: mujoco.MjModel) -> np.ndarray:
    """uint8 [geoms + 1, 3]: each geom's colour, then the sky's, which index -1 finds."""
    return np.vstack([model.geom_rgba[:, :3] * 255, SKY_RGB]).astype(np.uint8)


class RayCamera:
    """One of the model's cameras, drawn in flat colour."""

    def __init__(self, model: mujoco.MjModel, name: str, height: int, width: int) -> None:
        self.shape = (height, width, 3)
        self._model, self._shapes = model, for_rays(model)
        self._id = model.camera(name).id
        focal_px = height / 2 / np.tan(np.radians(model.cam_fovy[self._id]) / 2)
        right, up = np.meshgrid(np.arange(width) - (width - 1) / 2, (height - 1) / 2 - np.arange(height))
        rays = np.stack([right, up, np.full_like(up, -focal_px)], axis=-1).reshape(-1, 3)
        self._rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)

    def rays(self, data: mujoco.MjData) -> tuple[np.ndarray, np.ndarray]:
        """The camera's position [3] and a unit direction for each pixel [height * width, 3]."""
        return data.cam_xpos[self._id].copy(), self._rays @ data.cam_xmat[self._id].reshape(3, 3).T

    def render(self, data: mujoco.MjData) -> np.ndarray:
        """uint8 [height, width, 3]."""
        geoms, _ = cast(self._shapes, data, *self.rays(data))
        return palette(self._model).take(geoms, axis=0).reshape(self.shape)
