"""The worker process: it builds a policy and serves it over its standard streams."""

import json
import os
import signal
import sys
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from queue import SimpleQueue
from threading import Thread

from vlachunk.control.serving import Failure, Order, as_vlachunk_error, serve
from vlachunk.control.wire import read_messages, write_message


def main(factory: str, arguments: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the executor's to handle
    if hasattr(os, "SCHED_BATCH"):
        # Woken by a request, the worker must not take the core from the tick that sent it.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    reply = partial(write_message, os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # so that a stray print cannot corrupt the replies
    orders: SimpleQueue[Order | None] = SimpleQueue()

    def listen() -> None:
        for order in read_messages(os.fdopen(os.dup(0), "rb")):
            orders.put(order)
        os._exit(0)  # the executor has closed or died, and nothing here needs saving

    Thread(target=listen, daemon=True).start()
    try:
        policy = resolve_name(factory)(**json.loads(arguments))
    except Exception as error:
        reply(Failure(None, as_vlachunk_error(error)))
    else:
        serve(policy, orders, reply)


if __name__ == "__main__":
    main(*sys.argv[1:])
