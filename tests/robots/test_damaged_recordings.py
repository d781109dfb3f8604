"""However a recording is damaged, and wherever `recover` is killed, no readable frame is deleted."""

import io
import os
import random
import shutil
from collections import Counter
from contextlib import ExitStack, suppress
from unittest import mock

import pytest
from pyarrow import ArrowException, parquet
from recordings import cut_the_power, read, record, start

from vlachunk.cli import main
from vlachunk.robots import spool

EARLIER = [1, 2, 3, 4]
EPISODES = [[11, 12, 13], [21, 22, 23, 24]]


def recover(work):
    with mock.patch.dict(os.environ):  # it quietens libraries through that
        return main(["recover", str(work / "data")])


@pytest.fixture(
    scope="module", params=[8, pytest.param(64, marks=pytest.mark.slow)], ids=["images", "videos"]
)
def undamaged(request, tmp_path_factory):
    """A dataset and a recording that is to join it, with each spooled frame's bytes by its value."""
    work = tmp_path_factory.mktemp("undamaged")
    side = request.param
    record(recorder := start(work / "data", side), EARLIER, side)
    cut_the_power(recorder)
    assert recover(work) == 0
    (work / "data/notes.txt").write_text("mine")
    recorder = start(work / "data", side, resume=True)
    for values in EPISODES:
        recorder.end_episode()
        record(recorder, values, side)
    cut_the_power(recorder)

    frames = {}
    for path in spool.spools_in(work / "data.recording"):
        file = io.BytesIO(path.read_bytes())
        begins = 0
        while begins < len(file.getvalue()):
            message = spool._read_message(file)
            if isinstance(message, dict):
                frames[float(message["action"][0])] = file.getvalue()[begins : file.tell()]
            begins = file.tell()
    return work, frames


def files(work):
    return sorted(path for path in work.rglob("*") if path.is_file())


def readable(work, frames):
    """The value of each frame that is anywhere in the folder, and the bytes of each video and note."""
    found = set()
    for path in files(work):
        if path.suffix == ".frames":
            found |= {value for value, data in frames.items() if data in path.read_bytes()}
        elif path.suffix == ".parquet" and path.parents[1].name == "data":
            with suppress(OSError, ValueError, KeyError, ArrowException):
                found |= set(parquet.read_table(path)["action"].to_pylist())
        elif path.suffix in (".mp4", ".txt") and "partial-" not in str(path):
            found.add(path.read_bytes())
    return found


def damage(work, rng):
    """Returns the file."""
    spools = [path for path in files(work) if path.suffix == ".frames"]
    path = rng.choice(spools if spools and rng.random() < 0.5 else files(work))
    data = bytearray(path.read_bytes())
    how = rng.choice(["change", "zero", "cut", "remove"]) if data else "remove"
    place = rng.randrange(len(data) or 1)
    if how == "change":
        data[place] ^= rng.randrange(1, 256)
    elif how == "zero":
        data[place : place + 64] = bytes(len(data[place : place + 64]))
    path.write_bytes(data[:place] if how == "cut" else data)
    if how == "remove":
        path.unlink()
    return path


def recover_and_kill(work, after_changes):
    """The folder is left as it stood before one of the changes to it, so no clean-up counts."""
    frozen = work.with_name("frozen")
    changes = 0

    def counting(change):
        def counted(*arguments, **options):
            nonlocal changes
            is_reading = change is open and not set("wx+") & set(
                options.get("mode", (*arguments, "r")[1]),
            )
            changes += not is_reading
            if changes == after_changes:
                changes += 1
                shutil.copytree(work, frozen)
            return change(*arguments, **options)

        return counted

    with ExitStack() as stack:
        for module, name in ((os, "rename"), (os, "replace"), (os, "unlink"), (os, "rmdir"), (io, "open")):
            stack.enter_context(mock.patch.object(module, name, counting(getattr(module, name))))
        recover(work)
    if was_killed := frozen.exists():
        shutil.rmtree(work)
        frozen.rename(work)
    return was_killed


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 30), marks=pytest.mark.slow)], ids=["quick", "more"]
)
def test_no_readable_frame_is_deleted(undamaged, seeds, tmp_path):
    """VLACHUNK_SEEDS=250 runs that many, for each kind of dataset."""
    source, frames = undamaged
    work = tmp_path / "work"
    seen = Counter()
    for seed in range(seeds.start, int(os.environ.get("VLACHUNK_SEEDS", seeds.stop))):
        rng = random.Random(seed)
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(source, work)
        damaged = []
        for _ in range(rng.randint(1, 4)):
            if rng.random() < 0.6:
                damaged.append(damage(work, rng))
                continue
            before = readable(work, frames)
            seen["killed"] += recover_and_kill(work, rng.randint(1, 150))
            assert before <= readable(work, frames), seed

        before = readable(work, frames)
        seen[recover(work)] += 1
        assert before <= readable(work, frames), seed
        is_in_a_half_copy = any(work.glob("data.unread/partial-*"))
        if all(path.suffix == ".frames" for path in damaged) and not is_in_a_half_copy:
            counts = Counter(action for _, action, _ in read(work / "data"))
            assert all(counts[value] == 1 for value in before & {*frames, *EARLIER}), seed
    assert seen["killed"] and seen[0] and seen[2]
