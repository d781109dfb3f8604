"""Child processes that exchange messages with their parent over their standard streams."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

from vlachunk.serving.wire import read_messages, write_message

_EXIT_TIMEOUT_S = 2.0


def start_child(module: str, *arguments: str, threads: int) -> subprocess.Popen[bytes]:
    """A Python that finds the same modules as this one, and never imports its `__main__`."""
    paths = os.pathsep.join(filter(None, sys.path))
    return subprocess.Popen(
        [sys.executable, "-Pm", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONPATH": paths},
    )


def await_exit(child: subprocess.Popen[Any]) -> int:
    try:
        return child.wait(_EXIT_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        child.kill()
        return child.wait()


def connect_to_parent() -> tuple[SimpleQueue[Any], Callable[[Any], None]]:
    """In a child: the messages that arrive, and a way to reply. The child ends when its parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    if hasattr(signal, "SIGTSTP"):
        signal.signal(
            signal.SIGTSTP, signal.SIG_IGN
        )  # as is Ctrl-Z, which a parent that drives a robot ignores
    reply = partial(write_message, os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # so that a stray print cannot corrupt the replies
    # On Windows, loading a library that looks at descriptor 0 hangs while a thread reads that pipe.
    pipe = os.fdopen(os.dup(0), "rb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    messages: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        for message in read_messages(pipe):
            messages.put(message)
        os._exit(0)  # nothing here needs saving

    Thread(target=listen, daemon=True).start()
    return messages, reply
