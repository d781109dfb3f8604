"""Child processes that exchange messages with their parent. As a program, this is a policy's worker."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from pkgutil import resolve_name
from queue import SimpleQueue
from threading import Thread
from typing import IO

from vlachunk.control.background import never_preempt, start_thread
from vlachunk.control.interrupts import present_signals
from vlachunk.control.messages import Error, Message, Reply
from vlachunk.control.runners import QueueRunner, as_policy, serve
from vlachunk.errors import PolicyError
from vlachunk.files import Fields
from vlachunk.remote.codec import MESSAGES, REPLIES, from_wire, pack, read_pipe, to_wire
from vlachunk.types import Policy

_EXIT_TIMEOUT_S = 2.0
_LARGE_POLICY_NICENESS = 10


def start_child(module: str, *arguments: str, threads: int) -> subprocess.Popen[bytes]:
    """Start a Python process that finds the same modules as this one, and never imports its `__main__`."""
    paths = os.pathsep.join(filter(None, sys.path))
    return subprocess.Popen(
        [sys.executable, "-Pm", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONPATH": paths},
    )


def await_exit(child: subprocess.Popen) -> int:
    try:
        return child.wait(_EXIT_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        child.kill()
        return child.wait()


def write_pipe(pipe: IO[bytes], message: Mapping[str, object]) -> None:
    pipe.write(pack(message))
    pipe.flush()


def become_child(*ignored_signals: str) -> IO[bytes]:
    """Ignore these signals, and return a pipe for replies that a stray print cannot corrupt."""
    for number in present_signals(*ignored_signals):
        signal.signal(number, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return replies


def connect_to_parent[Parsed](parse: Callable[[Fields], Parsed]) -> tuple[SimpleQueue[Parsed], IO[bytes]]:
    """Return a child's queue of messages and its pipe for replies. The child exits when its parent does."""
    replies = become_child("SIGINT", "SIGTSTP")  # Ctrl-C and Ctrl-Z are the parent's to handle
    # On Windows, loading a library that looks at descriptor 0 hangs while a thread reads that pipe.
    pipe = os.fdopen(os.dup(0), "rb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    messages: SimpleQueue[Parsed] = SimpleQueue()

    def listen() -> None:
        try:
            for message in read_pipe(pipe):
                messages.put(parse(message))
        finally:
            os._exit(0)  # nothing here needs saving

    Thread(target=listen, daemon=True).start()
    return messages, replies


class ProcessRunner(QueueRunner):
    """Runs a policy in a worker process. Threads use the pipes, so that a full one cannot block a tick."""

    def __init__(self, build: Callable[..., Policy], is_large: bool = False, /, **arguments: object) -> None:
        """Start a worker that calls `build` with these JSON arguments. A large policy gets every core."""
        super().__init__()
        name = f"{build.__module__}:{build.__qualname__}"
        niceness = str(_LARGE_POLICY_NICENESS if is_large else 0)
        threads = inference_threads(is_large)
        self.process = start_child(__name__, name, json.dumps(arguments), niceness, threads=threads)
        start_thread(self._write, self.process.stdin)
        start_thread(self._read, self.process.stdout)

    def close(self) -> None:
        super().close()
        await_exit(self.process)

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(BrokenPipeError), pipe:  # the reader reports a worker's death
            while (message := self._messages.get()) is not None:
                write_pipe(pipe, to_wire(message))

    def _read(self, pipe: BufferedReader) -> None:
        for fields in read_pipe(pipe):
            self._replies.put(from_wire(fields, REPLIES))
        error = PolicyError(f"The policy's worker process ended, with exit code {self.process.wait()}.")
        self._replies.put(Error(None, error))


def inference_threads(is_large: bool = False) -> int:
    """Return the threads for a policy. A small one gains little from the last core, so the tick keeps it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cores if is_large else max(1, cores - 1)


def _work(builder: str, arguments: str, niceness: str) -> None:
    def parse(fields: Fields) -> Message | None:
        return from_wire(fields, MESSAGES)

    def reply(response: Reply) -> None:
        write_pipe(replies, to_wire(response))

    never_preempt()
    if hasattr(os, "nice"):
        os.nice(int(niceness))  # the threads that start later inherit both
    messages, replies = connect_to_parent(parse)
    try:
        policy = as_policy(resolve_name(builder)(**json.loads(arguments)))
    except Exception as error:
        reply(Error.of(None, error))
    else:
        serve(policy, messages, reply)


if __name__ == "__main__":
    _work(*sys.argv[1:])
