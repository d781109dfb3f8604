"""The user's cache folder, for results that are slow to make and safe to lose."""

import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from vlachunk.errors import VlachunkError
from vlachunk.files import atomic_file, make_folder

_VERSION = 1
_DIGEST_BYTES = 32
_MOST_BYTES = 2**24  # of an entry
_PATIENCE_S = 120  # for another process that is making the same entry


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vlachunk")
    return Path(os.path.expanduser(os.environ.get("VLACHUNK_CACHE") or usual))  # noqa: PTH111 (never raises)


def remembered(kind: str, key: object, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, made once for each `key`, whose `repr` must hold all that the result depends on.

    An entry that is damaged is made again. Where the folder cannot be written, it is made every time.
    """
    name = hashlib.sha256(repr((_VERSION, kind, key)).encode()).hexdigest()[:32]
    path = cache_folder() / f"{kind}-{name}"
    if (content := _read(path)) is not None:
        return content
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError, VlachunkError):
            held.enter_context(FileLock(make_folder(path.parent) / f"{path.name}.lock", _PATIENCE_S))
        if (content := _read(path)) is not None:
            return content
        content = make()
        with suppress(OSError, VlachunkError), atomic_file(path) as staging:
            staging.write_bytes(_digest(path, content) + content)
    return content


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            digest = file.read(_DIGEST_BYTES)
            content = file.read(_MOST_BYTES)
    except OSError:
        return None
    return content if digest == _digest(path, content) else None


def _digest(path: Path, content: bytes) -> bytes:
    """With the name, so that one entry cannot pass for another."""
    return hashlib.sha256(path.name.encode() + content).digest()
