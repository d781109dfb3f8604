"""A checkpoint's config.json, read without torch."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from vlachunk.errors import CheckpointError
from vlachunk.settings import Settings, describe_invalid

FORMAT_VERSION = 3
CONFIG_FILE = "config.json"
_MAX_CONFIG_BYTES = 10_000_000

Width = Annotated[int, Field(gt=0, le=16384)]


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise CheckpointError(f"{path} is over the limit of {_MAX_CONFIG_BYTES} bytes.")
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}") from error


def read_config[Config: Settings](
    folder: Path, kind: str, schema: type[Config], newest: int = FORMAT_VERSION
) -> tuple[Config, str]:
    """A folder's settings, and the SHA-256 that its weights must have."""
    path = folder / CONFIG_FILE
    stored = read_json(path)
    found = stored.get("type") if isinstance(stored, dict) else None
    if found != kind:
        raise CheckpointError(f"{path} has type {found!r}; only type {kind!r} loads here.")
    if stored.get("format_version") not in range(1, newest + 1):
        raise CheckpointError(
            f"{path} has format_version {stored.get('format_version')!r}, and this release reads "
            f"1 to {newest}. Upgrade vlachunk if the checkpoint is newer."
        )
    try:
        return schema.model_validate(stored["settings"]), stored["weights_sha256"]
    except KeyError as error:
        raise CheckpointError(f"{path} lacks the key {error}.") from error
    except ValidationError as error:
        raise CheckpointError(f"{path} has invalid settings. {describe_invalid(error)}") from error
