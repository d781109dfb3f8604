"""From a folder or a Hub id to a LeRobotDataset's files."""

import json
import shlex
from pathlib import Path
from typing import Any

from lerobot.datasets.dataset_metadata import CODEBASE_VERSION, LeRobotDatasetMetadata
from pyarrow import parquet

from vlachunk.errors import InputError
from vlachunk.hub import HUB_ID, cached_datasets, find_folder

_INFO = "meta/info.json"
_FILES = ["meta/*", "data/*", "videos/*"]


def find_dataset(source: str | Path) -> Path:
    """As in LeRobot, an id means what LeRobot has recorded or downloaded, or else the Hub's current tag."""
    unknown = f"Unknown dataset {str(source)!r}. Give a folder or a Hub id (owner/name)."
    cached = [] if Path(source).expanduser().exists() else cached_datasets(str(source))
    if whole := next((folder for folder in cached if _is_whole(folder)), None):
        return whole
    wanted: dict[str, Any] = {"repo_type": "dataset", "allow_patterns": _FILES}
    try:
        return find_folder(source, HUB_ID, unknown, revision=CODEBASE_VERSION, **wanted)
    except InputError:
        return find_folder(source, HUB_ID, unknown, **wanted)


def _is_whole(folder: Path) -> bool:
    """LeRobot downloads only the episodes that it was asked for."""
    if folder.parent.name != "snapshots":
        return True
    try:
        meta = read_metadata(folder)
        episodes = range(meta.total_episodes)
        videos = (meta.get_video_file_path(episode, key) for episode in episodes for key in meta.video_keys)
        return all((folder / path).is_file() for path in {*map(meta.get_data_file_path, episodes), *videos})
    except (InputError, OSError, ValueError):
        return False


def read_metadata(root: Path) -> LeRobotDatasetMetadata:
    for path in (
        *root.glob(_INFO),
        *root.glob("meta/stats.json"),
        *root.glob("meta/**/*.parquet"),
        *root.glob("data/*/*.parquet"),
    ):
        try:  # LeRobot's own errors do not say which file is at fault
            parquet.read_metadata(path) if path.suffix == ".parquet" else json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is cut short or damaged: {error}") from error
    version = (
        json.loads((root / _INFO).read_bytes()).get("codebase_version") if (root / _INFO).exists() else ""
    )
    if str(version).startswith(("v1", "v2")):
        raise InputError(
            f"{root} has LeRobot's format {version}, not {CODEBASE_VERSION}. Convert it with "
            "`python -m lerobot.scripts.convert_dataset_v21_to_v30 --repo-id=local/dataset "
            f"--root={shlex.quote(str(root))} --push-to-hub=false`. Without that last flag, it uploads."
        )
    # LeRobot answers a missing file by looking on the Hub, which would hide the real cause.
    for pattern in (_INFO, "meta/tasks.parquet", "meta/episodes/*/*.parquet", "data/*/*.parquet"):
        if not any(root.glob(pattern)):
            raise InputError(
                f"{root} is not a LeRobotDataset: it has no {pattern}. `vlachunk collect` makes one."
            )
    return LeRobotDatasetMetadata("local/dataset", root=root)
