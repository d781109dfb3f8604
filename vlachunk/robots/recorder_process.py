"""The recorder's process. It finishes its dataset when its input ends, even if the run was killed."""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from vlachunk.files import atomic_folder
from vlachunk.robots.recorder import END_OF_EPISODE
from vlachunk.serving.wire import read_messages

_LEAST_PRIORITY = 19


class _NothingRecordedError(Exception):
    pass


def main(folder: str, arguments: str) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    ready = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.environ.setdefault("SVT_LOG", "1")

    import datasets
    from lerobot.datasets import LeRobotDataset

    # Not before the imports, which the run waits for, and which a busy machine would then starve.
    if hasattr(os, "nice"):
        os.nice(_LEAST_PRIORITY)
    if hasattr(os, "SCHED_IDLE"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    datasets.disable_progress_bars()
    settings = json.loads(arguments)
    for feature in settings["features"].values():
        feature["shape"] = tuple(feature["shape"])
    with suppress(_NothingRecordedError), atomic_folder(Path(folder), keep_partial=True) as staging:
        dataset = LeRobotDataset.create(
            root=staging, streaming_encoding=True, encoder_drop_on_full=False, **settings
        )
        with ready:
            ready.write(b"ready\n")
        try:
            for message in read_messages(sys.stdin.buffer):
                if message != END_OF_EPISODE:
                    dataset.add_frame(message)
                elif dataset.has_pending_frames():
                    dataset.save_episode()
            if dataset.has_pending_frames():
                dataset.save_episode()
        finally:
            dataset.finalize()
        if not dataset.num_episodes:
            shutil.rmtree(staging)
            raise _NothingRecordedError


if __name__ == "__main__":
    main(*sys.argv[1:])
