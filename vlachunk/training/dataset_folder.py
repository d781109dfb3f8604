"""From a folder or a Hub id to a LeRobotDataset's files."""

import json
from pathlib import Path
from typing import Any

from lerobot.datasets.dataset_metadata import CODEBASE_VERSION, LeRobotDatasetMetadata
from lerobot.utils.constants import HF_LEROBOT_HOME

from vlachunk.errors import InputError
from vlachunk.loading import HUB_ID, find_folder

_INFO = "meta/info.json"
_FILES = ["meta/*", "data/*", "videos/*"]


def find_dataset(source: str | Path) -> Path:
    """As in LeRobot, an id means what was recorded here under it, or else the Hub's tag for this format."""
    unknown = f"Unknown dataset {str(source)!r}. Give a folder or a Hub id (owner/name)."
    if not Path(source).exists() and (HF_LEROBOT_HOME / source / _INFO).is_file():
        return HF_LEROBOT_HOME / source
    wanted: dict[str, Any] = {"repo_type": "dataset", "allow_patterns": _FILES}
    try:
        return find_folder(source, HUB_ID, unknown, revision=CODEBASE_VERSION, **wanted)
    except InputError:
        return find_folder(source, HUB_ID, unknown, **wanted)


def read_metadata(root: Path) -> LeRobotDatasetMetadata:
    version = (
        json.loads((root / _INFO).read_bytes()).get("codebase_version") if (root / _INFO).exists() else ""
    )
    if str(version).startswith(("v1", "v2")):
        raise InputError(
            f"{root} has LeRobot's format {version}, not {CODEBASE_VERSION}. Convert it with "
            "`python -m lerobot.scripts.convert_dataset_v21_to_v30`."
        )
    # LeRobot answers a missing file by looking on the Hub, which would hide the real cause.
    for pattern in (_INFO, "meta/tasks.parquet", "meta/episodes/*/*.parquet", "data/*/*.parquet"):
        if not any(root.glob(pattern)):
            raise InputError(
                f"{root} is not a LeRobotDataset: it has no {pattern}. `vlachunk collect` makes one."
            )
    return LeRobotDatasetMetadata("local/dataset", root=root)
