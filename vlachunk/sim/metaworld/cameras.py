"""Off-screen OpenGL cameras, for scenes whose meshes and textures ray casting cannot show."""

import weakref
from collections import defaultdict
from importlib import import_module
from threading import get_ident
from typing import Any

import mujoco
import numpy as np

from vlachunk.sim.gl_backend import backend

_MAX_GEOMS = 10_000
# The collector may run in the middle of another scene's frame, so it only lists what to free.
# Each thread frees its own, as no other can make them current.
_abandoned: defaultdict[int, list[tuple[Any, mujoco.MjrContext]]] = defaultdict(list)


class GlCameras:
    """A model's cameras. Shadows, reflections and multisampling are off: they cost a CPU ten times more."""

    def __init__(self, model: mujoco.MjModel, max_size: int) -> None:
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        model.vis.global_.offwidth = model.vis.global_.offheight = max_size
        self._model, self._scene, self._options = (
            model,
            mujoco.MjvScene(model, _MAX_GEOMS),
            mujoco.MjvOption(),
        )
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._scene.flags[flag] = 0
        name = backend()
        _free_abandoned()
        self._gl: Any = import_module(f"mujoco.{'glfw' if name == 'glx' else name}").GLContext(
            max_size, max_size
        )
        self._gl.make_current()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._abandon = weakref.finalize(self, _abandoned[get_ident()].append, (self._gl, self._context))

    def render(self, data: mujoco.MjData, name: str, size: int) -> np.ndarray:
        """uint8 [size, size, 3]."""
        camera = mujoco.MjvCamera()
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, self._model.camera(name).id
        self._gl.make_current()  # another scene may have drawn since
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, data, self._options, None, camera, everything, self._scene)
        image, viewport = np.empty((size, size, 3), np.uint8), mujoco.MjrRect(0, 0, size, size)
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(image, None, viewport, self._context)
        return image[::-1].copy()

    def close(self) -> None:
        self._abandon()
        _free_abandoned()


def _free_abandoned() -> None:
    while abandoned := _abandoned[get_ident()]:
        gl, context = abandoned.pop()
        gl.make_current()  # otherwise the textures of whichever scene drew last would be freed
        context.free()
        gl.free()
