"""Finding an OpenGL backend for MuJoCo, and its viewer. MuJoCo chooses on import, so it is imported late."""

import copy
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from vlachunk.errors import InputError, VlachunkError

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

_HEADLESS_BACKENDS = ("egl", "osmesa")
_PROBE = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).close()"
_PROBE_TIMEOUT_S = 60
_WINDOW_PROBE = (
    "import glfw, sys; ready = glfw.init(); glfw.window_hint(glfw.VISIBLE, 0); "
    "sys.exit(not (ready and glfw.create_window(8, 8, '', None, None)))"
)
_CLOSE_TIMEOUT_S = 5.0


@cache
def backend() -> str:
    """Return the backend that `MUJOCO_GL` names, or else the first that works here."""
    if sys.platform != "linux":
        return os.environ.get("MUJOCO_GL") or ("cgl" if sys.platform == "darwin" else "glfw")
    chosen = os.environ.get("MUJOCO_GL") or os.environ.get("PYOPENGL_PLATFORM")
    candidates = [chosen.lower()] if chosen else [*_HEADLESS_BACKENDS, "glfw"]
    for name in candidates:
        if _works(name):
            load_triton_before(name)
            return name
    unset = " Or unset MUJOCO_GL and PYOPENGL_PLATFORM, to have one found." if chosen else ""
    raise VlachunkError(
        f"This scene needs OpenGL, and none of these works here: {', '.join(candidates)}. Install OSMesa or "
        f"EGL: on Debian and Ubuntu, `apt install libosmesa6` or `apt install libegl1`.{unset}"
    )


def load_triton_before(name: str) -> None:
    """Import Triton now. It crashes the process if Mesa's LLVM is loaded first, and torch may import it."""
    if sys.platform == "linux" and name.lower() in (*_HEADLESS_BACKENDS, "glfw", "glx"):
        with suppress(ImportError):
            import_module("triton")


def _works(name: str) -> bool:
    """Try a backend in another process, as PyOpenGL can choose only once and a bad driver may abort."""
    try:
        environment = os.environ | {"MUJOCO_GL": name}
        probe = [sys.executable, "-c", _PROBE]
        result = subprocess.run(probe, env=environment, capture_output=True, timeout=_PROBE_TIMEOUT_S)
        return not result.returncode
    except subprocess.TimeoutExpired:
        return False


def offer_backend() -> None:
    """Set `MUJOCO_GL` on a machine with no display, for code that uses MuJoCo's own renderer."""
    if sys.platform == "linux" and not {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        with suppress(VlachunkError):  # the environment may need none
            os.environ["MUJOCO_GL"] = backend()


def display_problem() -> str | None:
    """Return why no window can open, or None. It tries in another process, which MuJoCo may end."""
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        return "DISPLAY is not set"
    if subprocess.run([sys.executable, "-Pc", _WINDOW_PROBE], capture_output=True, check=False).returncode:
        return "no window would open"
    return None


def require_display() -> None:
    if problem := display_problem():
        remedy = "Leave it out; `vlachunk demo` draws a GIF with neither."
        raise InputError(f"--view needs a display and OpenGL, and {problem}. {remedy}")


@contextmanager
def live_view(live_model: "MjModel", live_data: "MjData") -> Iterator[Callable[[], None]]:
    """Yield a function that refreshes the window. It shows a copy, so the mouse cannot disturb an episode."""
    import mujoco
    from mujoco.viewer import launch_passive

    model = copy.copy(live_model)
    data = mujoco.MjData(model)
    threads_before = set(threading.enumerate())
    try:
        viewer = launch_passive(model, data, show_left_ui=False, show_right_ui=False)
    except RuntimeError as error:  # macOS wants mjpython
        raise InputError(f"MuJoCo's viewer did not start: {error}") from error
    viewer_threads = set(threading.enumerate()) - threads_before
    with viewer.lock():
        mujoco.mjv_defaultFreeCamera(model, viewer.cam)

    def refresh() -> None:
        if viewer.is_running():
            with viewer.lock():
                model.geom_rgba[:] = live_model.geom_rgba
                data.qpos[:] = live_data.qpos
                model.body_pos[:] = live_model.body_pos
                model.site_pos[:] = live_model.site_pos
                data.mocap_pos[:] = live_data.mocap_pos
                data.mocap_quat[:] = live_data.mocap_quat
                mujoco.mj_forward(model, data)
            viewer.sync()

    try:
        yield refresh
    finally:
        viewer.close()
        for thread in viewer_threads:  # Python crashes if it exits while the window is still closing
            thread.join(_CLOSE_TIMEOUT_S)
