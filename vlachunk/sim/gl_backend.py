"""Which of MuJoCo's OpenGL backends works. MuJoCo chooses on import, so this does not import it."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module

from vlachunk.errors import VlachunkError

_HEADLESS_BACKENDS = ("egl", "osmesa")
_PROBE = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).close()"
_PROBE_TIMEOUT_S = 60


@cache
def backend() -> str:
    """The one that `MUJOCO_GL` names, or else the first that works here."""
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
    """Triton crashes the process if Mesa's LLVM is loaded before its own, and torch imports it at will."""
    if sys.platform == "linux" and name.lower() in (*_HEADLESS_BACKENDS, "glfw", "glx"):
        with suppress(ImportError):
            import_module("triton")


def _works(name: str) -> bool:
    """Tried in another process: PyOpenGL can choose only once, and a bad driver may abort."""
    try:
        environment = os.environ | {"MUJOCO_GL": name}
        probe = [sys.executable, "-c", _PROBE]
        return not subprocess.run(
            probe, env=environment, capture_output=True, timeout=_PROBE_TIMEOUT_S
        ).returncode
    except subprocess.TimeoutExpired:
        return False


def offer_backend() -> None:
    """On a machine with no display, name a backend for code that draws with MuJoCo's own renderer."""
    if sys.platform == "linux" and not {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        with suppress(VlachunkError):  # the environment may need none
            os.environ["MUJOCO_GL"] = backend()
