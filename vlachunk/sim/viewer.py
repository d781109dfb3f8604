"""A live view in MuJoCo's own viewer."""

import copy
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vlachunk.errors import InputError

_WINDOW_PROBE = (
    "import glfw, sys; ready = glfw.init(); glfw.window_hint(glfw.VISIBLE, 0); "
    "sys.exit(not (ready and glfw.create_window(8, 8, '', None, None)))"
)
_CLOSE_TIMEOUT_S = 5.0


def display_problem() -> str | None:
    """Probe in another process, because MuJoCo ends the one that fails to open a window."""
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
def live_view(live_model: Any, live_data: Any) -> Iterator[Callable[[], None]]:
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
                model.geom_rgba[:], data.qpos[:] = live_model.geom_rgba, live_data.qpos
                model.body_pos[:], model.site_pos[:] = live_model.body_pos, live_model.site_pos
                data.mocap_pos[:], data.mocap_quat[:] = live_data.mocap_pos, live_data.mocap_quat
                mujoco.mj_forward(model, data)
            viewer.sync()

    try:
        yield refresh
    finally:
        viewer.close()
        for thread in viewer_threads:  # Python crashes if it exits while the window is still closing
            thread.join(_CLOSE_TIMEOUT_S)
