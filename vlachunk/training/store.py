"""Rows of arrays on disk, in shards, for training to draw from at random."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from vlachunk.errors import CheckpointError
from vlachunk.files import atomic_file
from vlachunk.training.team import Team

type Rows = Mapping[str, np.ndarray]
"""Arrays with one length."""


class Store:
    """Rows are read and not mapped, as mapped pages would stay resident."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths, self._offsets, sizes = paths, [], []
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
        wanted, size = np.asarray(indices), self._dtype.itemsize
        raw, shards = (
            np.empty((len(wanted), size), np.uint8),
            np.searchsorted(self._starts, wanted, "right") - 1,
        )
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
    team: Team,
    name: str,
    key: str,
    spans: Sequence[range],
    compute: Callable[[range], Rows],
    unit: str = "frame",
) -> Store:
    """A shard for each span, shared out among the team. Those of an earlier try with this `key` are kept."""
    folder = team.folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
    paths = [folder / f"{span.start}-{span.stop}.npy" for span in spans]
    own = list(zip(spans, paths, strict=True))[team.rank :: team.size]
    total = sum(len(span) for span, _ in own)
    with tqdm(total=total, desc=name, unit=unit, mininterval=1, disable=not team.leads) as bar:
        for span, path in own:
            if not path.exists():
                with atomic_file(path) as staging:
                    np.save(staging, _as_records(compute(span)), allow_pickle=False)
            bar.update(len(span))
    team.wait()
    return Store(paths)


def _as_records(rows: Rows) -> np.ndarray:
    fields = [(name, values.dtype, values.shape[1:]) for name, values in rows.items()]
    records = np.empty(len(next(iter(rows.values()))), fields)
    for name, values in rows.items():
        records[name] = values
    return records
