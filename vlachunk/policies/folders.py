"""Finding a checkpoint's folder from a bundled name, a path, a training run or a Hub id."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from vlachunk.errors import CheckpointError, InputError, describe_unknown, require_installed
from vlachunk.files import bundled, files_digest, read_json
from vlachunk.hub import HUB_ID, SMALL_FILES, find_folder

if TYPE_CHECKING:
    from vlachunk.settings import Settings

FORMAT_VERSION = 3
CONFIG_FILE = "config.json"
_FINGERPRINTED = (".safetensors", "config.json", "processor.json")
DRAFT_FOLDER = "draft"
EXPORT_KIND = "vlachunk_export"


def is_address(source: object) -> bool:
    """Return whether a source names a server."""
    return isinstance(source, str) and source.strip().lower().startswith(("ws://", "wss://"))


def find_policy(
    source: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
) -> Path:
    """Return a policy's folder. One in the working directory wins over a bundled one of the same name."""
    if is_address(source):
        raise InputError("This needs the policy's own files, and a server's address gives only its actions.")
    if not _may_be_exported(source):
        require_installed("torch")
    names = {path.parent.name: path.parent for path in sorted(bundled("policies").glob(f"*/{CONFIG_FILE}"))}
    advice = "A folder or a Hub id (owner/name) also works."
    unknown = f"{describe_unknown('policy', str(source), names)} {advice}"
    if isinstance(source, str) and source in names and not (Path(source) / CONFIG_FILE).exists():
        return names[source]
    wanted = {
        "allow_patterns": ["*.safetensors", *SMALL_FILES, *(["*.py"] if trust_remote_code else [])],
        "ignore_patterns": ["checkpoints/*"],  # every step that training saved, with its optimizer
    }
    at = {"revision": revision} if revision else {}
    return _within_a_run(find_folder(source, HUB_ID, unknown, **wanted, **at))


def _may_be_exported(source: object) -> bool:
    """Return whether it is a folder that needs no torch. A damaged one gets its own error later."""
    folder = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    return bool(folder and any(folder.glob("*.onnx*")))


def fingerprint(folder: Path) -> str:
    paths = sorted([*folder.rglob("*.json"), *folder.rglob("*.safetensors")])
    return files_digest(path for path in paths if path.name.endswith(_FINGERPRINTED))


def _within_a_run(folder: Path) -> Path:
    """Return the last checkpoint if this is the folder of a `lerobot-train` run, and otherwise the folder."""
    saved = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
    numbered = (step for step in saved.glob("[0-9]*") if step.name.isdecimal())
    steps = sorted(numbered, key=lambda step: -int(step.name))
    models = [folder, *(candidate / "pretrained_model" for candidate in (folder, saved / "last", *steps))]
    return next((model.resolve() for model in models if (model / CONFIG_FILE).is_file()), folder)


def read_config[Config: "Settings"](
    folder: Path, kind: str, schema: type[Config], newest: int = FORMAT_VERSION
) -> tuple[Config, str]:
    """Return a folder's settings, and the SHA-256 that its weights must have."""
    from pydantic import ValidationError  # which `bench` of the bundled policy does without

    from vlachunk.settings import describe_invalid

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
