"""Bundled data, digests, the user's cache, and writes that an interruption cannot leave half done."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlachunk.errors import CheckpointError, InputError, VlachunkError, WriteError

_SAMPLES = 64
_SAMPLE_BYTES = 65536
SAMPLED_DIGITS = 16
PARTIAL_NAME = r"\.partial-[0-9a-f]{8}-.+"  # the name of what a killed write leaves
_MAX_CONFIG_BYTES = 10_000_000
_VERSION = 1
_DIGEST_BYTES = 32
_MAX_BYTES = 2**24  # of an entry
_TIMEOUT_S = 120  # for another process that is making the same entry
type Json = dict[str, Any]
"""A parsed JSON object that the code reads by key. docs/formats.md lists the keys."""
type Fields = dict[str, object]
"""Values by name, which are only written, printed or passed on. To read one, check its type first."""


def bundled(*parts: str) -> Path:
    """Return a path under `envs`, `policies` or `configs`: in an installed wheel, or in a checkout."""
    package = Path(__file__).parent
    root = package / "_data" if (package / "_data").is_dir() else package.parent
    return root.joinpath(*parts)


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the folder {folder}: {error.strerror}.") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write to the folder {folder}.")
    return folder


def require_empty_folder(folder: Path, remedy: str = "Choose another --out") -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not empty. {remedy}, or move it away.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failed write under this path, and not under its temporary name."""
    try:
        yield
    except VlachunkError:
        raise
    except Exception as error:
        # Libraries written in Rust and C++ raise their own kinds of error.
        code = re.search(r"os error (\d+)|errno (\d+)", str(error))
        if isinstance(error, OSError) and error.filename and ".partial-" not in str(error.filename):
            raise
        if not isinstance(error, OSError) and not code:
            raise
        cause = os.strerror(int(code[1] or code[2])) if code else getattr(error, "strerror", None) or error
        raise WriteError(f"Cannot write {path}: {cause}.") from error


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` once the block has succeeded."""
    staging = _staging_path(path)
    try:
        with writing(_final_name(path)):
            yield staging
            _flush(staging)
            staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a path to create and fill, which becomes `folder`. Existing contents are never replaced."""
    folder = folder.resolve()
    require_empty_folder(folder)
    staging = _staging_path(folder)
    try:
        with writing(folder):
            yield staging
            for path in staging.rglob("*"):
                is_link = path.is_symlink() or path.stat().st_nlink > 1  # to data that is stored already
                if path.is_file() and not is_link:
                    _flush(path)
            if folder.exists():
                folder.rmdir()
            staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove_matching(folder: Path, names: str) -> None:
    """Remove the entries whose whole name matches this pattern, and the folder if that leaves it empty."""
    for path in list(folder.iterdir()) if folder.is_dir() else ():
        if re.fullmatch(names, path.name):
            (shutil.rmtree if path.is_dir() and not path.is_symlink() else Path.unlink)(path)
    with suppress(OSError):
        folder.rmdir()


def remove_folder(folder: Path, through: Path | None = None) -> None:
    """Rename a folder and then delete it, so a kill leaves no half of it. `through` takes any leftovers."""
    shutil.rmtree(folder.rename(_staging_path((through or folder.parent) / folder.name)))


def files_in(folder: Path) -> Iterator[Path]:
    """Yield the files under a folder, by their names within it. A link counts as a file."""
    paths = sorted(folder.rglob("*"))
    return (path.relative_to(folder) for path in paths if path.is_symlink() or not path.is_dir())


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as staging:
        staging.write_text(text, "utf-8", errors="replace", newline="")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


@contextmanager
def exclusive(lock_file: Path, message: str) -> Iterator[None]:
    """Hold a lock file, or raise an InputError with this message if another process holds it."""
    try:
        held = FileLock(lock_file).acquire(timeout=0)
    except Timeout as error:
        raise InputError(message) from error
    with held:
        yield


def files_digest(paths: Iterable[Path]) -> str:
    """Return 32 hex digits. The first 16 cover samples, and are all that older files store."""
    import xxhash  # late, as the GPU benchmark runs where it is not installed

    sampled = hashlib.sha256()
    whole = xxhash.xxh3_64()
    for path in paths:
        status = path.stat()
        whole.update(_file_digest(path, status.st_ino, status.st_size, status.st_ctime_ns))
        with path.open("rb") as file:
            for start in range(0, status.st_size, max(_SAMPLE_BYTES, status.st_size // _SAMPLES)):
                file.seek(start)
                sampled.update(file.read(_SAMPLE_BYTES))
    return sampled.hexdigest()[:SAMPLED_DIGITS] + whole.hexdigest()


def is_same_digest(stored: object, digest: object) -> bool:
    return stored == digest or (isinstance(digest, str) and stored == digest[:SAMPLED_DIGITS])


def content_digest(path: Path) -> bytes:
    import xxhash

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()


@lru_cache(maxsize=256)
def _file_digest(path: Path, *version: int) -> bytes:
    return content_digest(path)


def _staging_path(path: Path) -> Path:
    return make_folder(path.parent) / f".partial-{uuid.uuid4().hex[:8]}-{path.name}"


def _final_name(path: Path) -> Path:
    """Return the name that a file will have once its staging folder is renamed."""
    return Path(re.sub(r"\.partial-[0-9a-f]{8}-", "", str(path)))


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise CheckpointError(f"{path} is over the limit of {_MAX_CONFIG_BYTES} bytes.")
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}") from error


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vlachunk")
    return Path(os.path.expanduser(os.environ.get("VLACHUNK_CACHE") or usual))  # noqa: PTH111 (never raises)


def cached_on_disk(kind: str, key: object, make: Callable[[], bytes]) -> bytes:
    """Return the result of `make`, cached on disk by `key`, whose `repr` must cover all that it depends on.

    An entry that is damaged is made again. Where the folder cannot be written, it is made every time.
    """
    name = hashlib.sha256(repr((_VERSION, kind, key)).encode()).hexdigest()[:32]
    path = cache_folder() / f"{kind}-{name}"
    if (content := _read(path)) is not None:
        return content
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError, VlachunkError):
            held.enter_context(FileLock(make_folder(path.parent) / f"{path.name}.lock", _TIMEOUT_S))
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
            content = file.read(_MAX_BYTES)
    except OSError:
        return None
    return content if digest == _digest(path, content) else None


def _digest(path: Path, content: bytes) -> bytes:
    """Hash an entry together with its name, so that one entry cannot pass for another."""
    return hashlib.sha256(path.name.encode() + content).digest()
