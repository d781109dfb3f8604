"""Servers in processes of their own, as they really run."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from vlachunk.errors import PolicyError
from vlachunk.serving.access import KEY_FILE_VARIABLE, KEY_VARIABLE
from vlachunk.serving.children import await_exit


@contextmanager
def serving(module: str, *arguments: str) -> Iterator[str]:
    """Run this module, and yield the address that it prints."""
    env = {name: value for name, value in os.environ.items() if name not in (KEY_VARIABLE, KEY_FILE_VARIABLE)}
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as child:
        try:
            found = next(
                filter(None, (re.match(r"Serving at (\S+)", line) for line in child.stdout or ())), None
            )
            if not found:
                raise PolicyError(f"The server ended as it started, with exit code {child.wait()}.")
            yield found[1]
        finally:
            child.terminate()
            await_exit(child)
