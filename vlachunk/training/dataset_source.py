"""Which dataset a command reads, which of its episodes, and what its columns mean."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vlachunk.errors import InputError, describe_unknown
from vlachunk.types import ACTION, IMAGE_PREFIX, STATE, camera_name

_USUAL_NAMES = {ACTION: ("actions",), STATE: ("state", "observation/state", "proprio")}


@dataclass(frozen=True)
class DatasetSource:
    name: str | Path  # a folder or a Hub id
    rename_map: Mapping[str, str] = field(
        default_factory=dict
    )  # from the dataset's columns to LeRobot's keys
    episodes: Sequence[range] | None = None  # None is all

    def columns(self, stored: Collection[str], cameras: Collection[str]) -> dict[str, str]:
        """The stored column behind the state, the action, and each camera's key."""
        renames = self.rename_map
        if not isinstance(renames, Mapping) or not all(isinstance(each, str) for each in renames.values()):
            raise InputError(f"--rename-map must map columns to names, unlike {renames!r}.")
        for column in renames.keys() - set(stored):
            raise InputError(describe_unknown("column in --rename-map", column, stored))
        found: dict[str, str] = {}
        for column in stored:
            key = renames.get(column, column)
            if column in cameras:
                key = IMAGE_PREFIX + camera_name(key)
            elif key not in _USUAL_NAMES or (column not in renames and key in renames.values()):
                continue
            if found.setdefault(key, column) != column:
                raise InputError(
                    f"The columns {found[key]} and {column} would both be {key}. Change --rename-map."
                )
        if missing := [key for key in _USUAL_NAMES if key not in found]:
            guesses = {
                key: next((each for each in _USUAL_NAMES[key] if each in stored), "COLUMN") for key in missing
            }
            example = ", ".join(f'"{column}": "{key}"' for key, column in guesses.items())
            raise InputError(
                f"{self.name} has no {' or '.join(missing)}; it has {', '.join(stored)}. "
                f"To use other columns, give --rename-map='{{{example}}}'."
            )
        return found
