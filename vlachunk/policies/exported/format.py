"""The files of an exported policy, which docs/formats.md describes."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import JsonValue
from safetensors.numpy import load_file

from vlachunk.errors import CheckpointError, InputError
from vlachunk.files import Fields, Json, content_digest, files_in, write_json
from vlachunk.policies.folders import CONFIG_FILE, DRAFT_FOLDER, EXPORT_KIND, read_config
from vlachunk.policies.layout import ChunkLayout
from vlachunk.policies.relaxed import AuditSettings
from vlachunk.policies.schedules import DiffusionSchedule, EulerSchedule, Schedule
from vlachunk.policies.session import RtcLimits
from vlachunk.settings import Count, Settings
from vlachunk.spec import PolicySpec

FORMAT_VERSION = 1
ENCODE_FILE = "encode.onnx"
DENOISE_FILE = "denoise.onnx"
PROCESSORS_FILE = "processors.safetensors"
TOKENIZER_FILE = "tokenizer.json"
CHECK_FILE = "check.safetensors"
DRAFT_FILE = f"{DRAFT_FOLDER}/model.safetensors"
WORDS = "observation.language.tokens"  # LeRobot's keys
IS_WORD = "observation.language.attention_mask"
_ARRAYS_OF_A_SPEC = ("state_range", "action_range", "max_step")


class StoredDiffusion(Settings):
    alphas_cumprod: tuple[float, ...]
    timesteps: tuple[int, ...]
    adds_noise: bool
    predicts_noise: bool
    limit: float | None  # None if the actions are not clipped


class StoredLayout(Settings):
    rows: Count
    size: Count
    executed: tuple[int, int]
    schedule: Count | StoredDiffusion | None  # a number is that of Euler's steps

    @classmethod
    def of(cls, layout: ChunkLayout) -> Self:
        schedule: int | StoredDiffusion | None = layout.steps or None
        if isinstance(given := layout.schedule, DiffusionSchedule):
            schedule = StoredDiffusion(
                alphas_cumprod=given.alphas_cumprod.tolist(),
                timesteps=given.timesteps.tolist(),
                adds_noise=given.adds_noise,
                predicts_noise=given.predicts_noise,
                limit=given.limit if math.isfinite(given.limit) else None,
            )
        executed = layout.executed.indices(layout.rows)[:2]
        return cls(rows=layout.rows, size=layout.size, executed=executed, schedule=schedule)

    def restored(self) -> ChunkLayout:
        schedule: Schedule | None = EulerSchedule(self.schedule) if isinstance(self.schedule, int) else None
        if isinstance(given := self.schedule, StoredDiffusion):
            arrays = np.array(given.alphas_cumprod, np.float32), np.array(given.timesteps, np.int64)
            schedule = DiffusionSchedule(
                *arrays, given.adds_noise, given.predicts_noise, given.limit or math.inf
            )
        return ChunkLayout(self.rows, self.size, slice(*self.executed), schedule)


class ExportConfig(Settings):
    policy_type: str  # LeRobot's
    spec: dict[str, JsonValue]  # a `PolicySpec`'s fields
    layout: StoredLayout
    camera_keys: dict[str, str]  # by a camera's name, its input of the graph
    execution_steps: Count  # the rows of a chunk that are returned
    ensemble_coefficient: float | None
    rtc_limits: RtcLimits | None
    task_ending: Literal["", "\n"]  # which is added to an instruction that lacks it
    draft: AuditSettings | None
    check_tasks: tuple[str, ...]
    files: dict[str, str] = {}  # noqa: RUF012 (each one's digest)

    def save(self, folder: Path, weights_digest: str) -> None:
        """Write the config beside the folder's other files, with their digests."""
        digests = {name.as_posix(): content_digest(folder / name).hex() for name in files_in(folder)}
        settings = self.model_dump(mode="json") | {"files": digests}
        header = {"type": EXPORT_KIND, "format_version": FORMAT_VERSION, "weights_sha256": weights_digest}
        write_json(folder / CONFIG_FILE, header | {"settings": settings})

    def require_intact(self, folder: Path) -> None:
        for name, digest in self.files.items():
            if not (folder / name).is_file():
                raise CheckpointError(f"{folder} lacks {name}. Copy the whole folder again.")
            if content_digest(folder / name).hex() != digest:
                raise CheckpointError(f"{folder / name} is cut short or damaged. Copy the folder again.")

    def policy_spec(self, folder: Path) -> PolicySpec:
        """Return the stored spec. `folder` is only for the error message."""
        fields: Json = dict(self.spec)
        try:
            fields["cameras"] = {name: tuple(shape) for name, shape in fields["cameras"].items()}
            fields |= {name: np.array(fields[name], np.float32) for name in _ARRAYS_OF_A_SPEC if fields[name]}
            return PolicySpec(**fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"The spec in {folder / CONFIG_FILE} is not valid: {error!r}") from error

    def arrays(self, folder: Path, name: str) -> dict[str, np.ndarray]:
        return load_file(self.path(folder, name))

    def path(self, folder: Path, name: str) -> Path:
        if name not in self.files:
            raise CheckpointError(f"{folder / CONFIG_FILE} does not list {name}. Export the policy again.")
        return folder / name


def stored_spec(spec: PolicySpec) -> dict[str, JsonValue]:
    """Return a spec's fields, with lists in place of arrays and tuples."""
    fields = asdict(spec)
    fields["cameras"] = {name: list(shape) for name, shape in spec.cameras.items()}
    for name, value in fields.items():
        if isinstance(value, np.ndarray | tuple):
            fields[name] = np.asarray(value).tolist()
    return fields


def read_export_config(folder: Path) -> ExportConfig:
    return read_config(folder, EXPORT_KIND, ExportConfig, FORMAT_VERSION)[0]


def read_export_spec(folder: Path, overrides: Fields | None = None) -> PolicySpec:
    if overrides:
        names = ", ".join(f"--policy.{name}" for name in overrides)
        raise InputError(f"An exported policy's settings are fixed, so give {names} to `vlachunk export`.")
    return read_export_config(folder).policy_spec(folder)
