"""Finding a folder, or downloading a Hub id to one."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

from vlachunk.errors import InputError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")  # settings and tokenizers


def find_folder(source: object, hub_id: re.Pattern[str], unknown: str, **download: Any) -> Path:
    """Return the folder of that name, or else download it from the Hub. An id may end in @revision."""
    if not isinstance(source, str | os.PathLike) or not str(source).strip():
        raise InputError(unknown)
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder.resolve()
    name, _, revision = str(source).partition("@")
    if not isinstance(source, str) or not hub_id.fullmatch(name):
        raise InputError(unknown)

    from huggingface_hub import snapshot_download

    if revision:
        download["revision"] = revision
    try:
        return Path(snapshot_download(name, **download))
    except Exception as error:  # HTTP, file and validation errors share no base class
        raise InputError(f"{unknown} There is no such folder, and the Hub said: {error}") from error


def hide_dataset_bars() -> None:
    """Turn off the progress bars of `datasets`. Call it before the import: LeRobot resets other switches."""
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    warnings.filterwarnings("ignore", "Cannot enable progress bars")


def cached_datasets(repo_id: str) -> list[Path]:
    """Return LeRobot's local copies of a dataset: the recorded one, and then downloads, the newest first."""
    default = Path(os.environ.get("HF_HOME", "~/.cache/huggingface"), "lerobot")
    home = Path(os.environ.get("HF_LEROBOT_HOME") or default).expanduser()
    snapshots = (home / "hub" / f"datasets--{repo_id.replace('/', '--')}" / "snapshots").glob("*")
    folders = [home / repo_id, *sorted(snapshots, key=lambda path: path.stat().st_mtime, reverse=True)]
    return [folder for folder in folders if (folder / "meta" / "info.json").is_file()]
