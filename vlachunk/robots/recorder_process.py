"""The recorder's process. It finishes its dataset when its input ends, even if the run was killed."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from threading import Thread

from vlachunk.errors import VlachunkError
from vlachunk.robots.spool import quieten_libraries, work_folder

_LEAST_PRIORITY = 19


def main(folder: str) -> int:
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGTSTP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    ready = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    quieten_libraries()

    from vlachunk.robots.recording import NoRecordingError, locked, write_dataset

    (parent := Thread(target=os.read, args=(0, 1), daemon=True)).start()
    try:
        with locked(work := work_folder(Path(folder)), waits=True) as settings:
            with suppress(BrokenPipeError), ready:
                ready.write(b"ready\n")
            _give_way()  # not before the imports, which the run waits for
            write_dataset(work, Path(folder), settings, parent.is_alive)
    except NoRecordingError:  # the process that it waited for has finished it
        pass
    except (VlachunkError, OSError) as error:
        print(f"The recorder stopped: {error}", file=sys.stderr)
        return 2
    return 0


def _give_way() -> None:
    if hasattr(os, "nice"):
        os.nice(_LEAST_PRIORITY)
    if hasattr(os, "SCHED_IDLE"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
