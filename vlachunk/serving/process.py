"""The executor's end of a worker process."""

import json
import os
from contextlib import suppress
from typing import IO

from vlachunk.control.background import start_thread
from vlachunk.control.boundary import Blueprint
from vlachunk.control.messages import Failure
from vlachunk.control.runners import QueueRunner
from vlachunk.errors import PolicyError
from vlachunk.serving.children import await_exit, start_child
from vlachunk.serving.wire import read_messages, write_message


class ProcessRunner(QueueRunner):
    """Threads work the pipes, so that a full pipe or a dead worker cannot block a tick."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        arguments = blueprint.factory, json.dumps(blueprint.arguments)
        self.process = start_child("vlachunk.serving.worker", *arguments, threads=inference_threads())
        start_thread(self._write, self.process.stdin)
        start_thread(self._read, self.process.stdout)

    def close(self) -> None:
        super().close()
        await_exit(self.process)

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(BrokenPipeError), pipe:  # the reader reports a worker's death
            while (message := self._messages.get()) is not None:
                write_message(pipe, message)

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for reply in read_messages(pipe):
                self._replies.put(reply)
        error = PolicyError(f"The policy's worker process ended, with exit code {self.process.wait()}.")
        self._replies.put(Failure(None, error))


def inference_threads() -> int:
    """Every core but one, which is left to the tick, or to a server's network."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores - 1)
