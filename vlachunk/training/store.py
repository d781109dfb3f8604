"""A run's unfinished work: its folder, the processes that share it, and rows of arrays to draw from."""

import glob
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from vlachunk.errors import CheckpointError
from vlachunk.files import (
    PARTIAL_NAME,
    atomic_file,
    exclusive,
    make_folder,
    remove_matching,
    require_empty_folder,
)

_LONGEST_WAIT = timedelta(hours=12)  # for the others' share of a dataset
_PROGRESS_NAMES = "|".join(
    (
        "lock",
        r"(encoder|decoder|draft(-\d)?)\.safetensors",  # each stage's progress
        "(frames|features|answers|checks|audits)-[0-9a-f]{12}",  # stores
        r"\d+-[\d.e-]+(-\d+){3}(-\d+-[0-9a-f]{12})?",  # the shards of `collect`
        PARTIAL_NAME,
    )
)
type Columns = Mapping[str, np.ndarray]
"""Arrays with one length."""


@dataclass(frozen=True)
class ProcessGroup:
    folder: Path  # of unfinished work, which all of them can reach
    device: torch.device
    accelerator: Any = None

    @property
    def rank(self) -> int:
        return self.accelerator.process_index if self.accelerator else 0

    @property
    def size(self) -> int:
        return self.accelerator.num_processes if self.accelerator else 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is the one process that writes and reports."""
        return self.rank == 0

    def wait(self) -> None:
        if self.accelerator:
            self.accelerator.wait_for_everyone()

    def progress(self, name: str, total: int, unit: str, done: int = 0) -> tqdm:
        return tqdm(
            desc=name, total=total, initial=done, unit=unit, mininterval=1, disable=not self.is_main_process
        )

    def averaging(self, module: nn.Module) -> nn.Module:
        """Return the module, with its gradients averaged over the group."""
        return self.accelerator.prepare(module) if self.accelerator else module


@contextmanager
def process_group(out: Path, device: torch.device) -> Iterator[ProcessGroup]:
    accelerator = None
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        from accelerate import Accelerator, InitProcessGroupKwargs

        is_cpu = device.type == "cpu"
        timeout = InitProcessGroupKwargs("gloo" if is_cpu else "nccl", timeout=_LONGEST_WAIT)
        # Each stage chooses which of its layers run in bfloat16.
        accelerator = Accelerator(cpu=is_cpu, mixed_precision="no", kwargs_handlers=[timeout])
        device = device if is_cpu else accelerator.device
    group = ProcessGroup(_beside(out), device, accelerator)
    with ExitStack() as stack:
        if group.is_main_process:
            stack.enter_context(progress_folder(out))
        group.wait()
        yield group
        group.wait()
    if accelerator:
        accelerator.end_training()


@contextmanager
def progress_folder(out: Path) -> Iterator[Path]:
    """Yield the folder beside `out` that holds a run's unfinished work. It is removed on success."""
    require_empty_folder(out)
    was_begun = _beside(out).exists()
    folder = make_folder(_beside(out))
    try:
        with exclusive(
            folder / "lock", f"Another run is writing {out}. Wait for it, or choose another --out."
        ):
            if was_begun:  # a kill may have left the result half written
                pattern = f".partial-{'[0-9a-f]' * 8}-{glob.escape(out.resolve().name)}"
                for leftover in folder.parent.glob(pattern):
                    shutil.rmtree(leftover, ignore_errors=True)
            yield folder
    except BaseException:
        if not any(path.is_file() and path.name != "lock" for path in folder.rglob("*")):
            remove_matching(folder, _PROGRESS_NAMES)
        raise
    remove_matching(folder, _PROGRESS_NAMES)


def _beside(out: Path) -> Path:
    return out.resolve().with_name(f"{out.resolve().name}.progress")


class Store:
    """Rows of arrays in shards on the disk.

    They are read and not mapped, as mapped pages would stay resident.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._offsets = []
        sizes = []
        for path in paths:
            try:
                shard = np.load(path, mmap_mode="r", allow_pickle=False)
            except (EOFError, ValueError) as error:
                raise CheckpointError(f"{path} is damaged ({error}). Delete it to redo it.") from error
            self._dtype = shard.dtype
            self._offsets.append(shard.offset)
            sizes.append(len(shard))
        self._starts = np.cumsum([0, *sizes])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __add__(self, other: "Store") -> "Store":
        return Store([*self._paths, *other._paths])

    def take(self, indices: Tensor | Sequence[int]) -> dict[str, Tensor]:
        wanted = np.asarray(indices)
        size = self._dtype.itemsize
        raw = np.empty((len(wanted), size), np.uint8)
        shards = np.searchsorted(self._starts, wanted, "right") - 1
        for shard in np.unique(shards):
            with self._paths[shard].open("rb", buffering=0) as file:
                for place in np.flatnonzero(shards == shard):
                    file.seek(self._offsets[shard] + (wanted[place] - self._starts[shard]) * size)
                    file.readinto(raw[place])
        rows = raw.view(self._dtype)[:, 0]
        return {name: torch.from_numpy(rows[name].copy()) for name in self._dtype.names}

    def draw(self, count: int) -> dict[str, Tensor]:
        return self.take(torch.randint(len(self), (count,)))


def build_store(
    group: ProcessGroup,
    name: str,
    key: str,
    spans: Sequence[range],
    compute: Callable[[range], Columns],
    unit: str = "frame",
) -> Store:
    """Compute a shard for each span, divided among the group. Shards that exist for this `key` are kept."""
    folder = group.folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
    paths = [folder / f"{span.start}-{span.stop}.npy" for span in spans]
    assigned = list(zip(spans, paths, strict=True))[group.rank :: group.size]
    total = sum(len(span) for span, _ in assigned)
    with group.progress(name, total, unit) as bar:
        for span, path in assigned:
            if not path.exists():
                with atomic_file(path) as staging:
                    np.save(staging, _as_records(compute(span)), allow_pickle=False)
            bar.update(len(span))
    group.wait()
    return Store(paths)


def _as_records(rows: Columns) -> np.ndarray:
    fields = [(name, values.dtype, values.shape[1:]) for name, values in rows.items()]
    records = np.empty(len(next(iter(rows.values()))), fields)
    for name, values in rows.items():
        records[name] = values
    return records
