"""How a draft reads a policy's batch."""

import zlib
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from vlachunk.control.draft import DraftInput, resize_views
from vlachunk.observations import read_inputs
from vlachunk.policies.layout import as_array
from vlachunk.spec import PolicySpec
from vlachunk.types import ENVIRONMENT_COLUMN, STATE

QUERIES = "vlachunk.queries"  # in a batch: each request's observation and instruction, as they came
_WORD_BUCKETS = 128

type Batch = dict[str, Any]
"""A policy's input: torch's or NumPy's arrays by LeRobot's keys, the instructions, and `QUERIES`."""


class DraftReader(Protocol):
    def inputs(self, batch: Batch) -> list[DraftInput]:
        """Return the draft's input for each request of the batch."""
        ...

    def has_cameras(self, batch: Batch, count: int) -> bool:
        """Tell whether the batch has so many cameras, and masks none out."""
        ...

    def instruction(self, batch: Batch) -> Hashable:
        """Return a value that is equal for two requests of one robot only if their instructions are."""
        ...


@dataclass(frozen=True)
class RawFrameReader(DraftReader):
    """Reads the frames and the instruction as they came, so it suits any policy."""

    spec: PolicySpec

    def inputs(self, batch: Batch) -> list[DraftInput]:
        """Return the draft's inputs. The state is the present one, and then each earlier one's difference."""
        sizes = {STATE: self.spec.state_size, ENVIRONMENT_COLUMN: self.spec.environment_size}
        shape = len(batch[QUERIES]), self.spec.history, -1
        moments = np.concatenate([as_array(batch[key]).reshape(shape) for key in sizes if sizes[key]], axis=2)
        present = moments[:, -1:]
        states = np.concatenate([present, moments[:, :-1] - present], axis=1).reshape(len(moments), -1)
        inputs = []
        for (observation, task), state in zip(batch[QUERIES], states, strict=True):
            frames, _ = read_inputs(observation, self.spec, copies=False)
            words = _counted_words(task) if self.spec.reads_task else np.zeros(1, np.float32)
            inputs.append(DraftInput(resize_views(list(frames.values())), state, words))
        return inputs

    def has_cameras(self, batch: Batch, count: int) -> bool:
        return len(self.spec.cameras) == count

    def instruction(self, batch: Batch) -> Hashable:
        return tuple(task for _, task in batch[QUERIES])


def _counted_words(task: str) -> np.ndarray:
    """Hash words and pairs of them into buckets, as each policy keeps its embeddings somewhere else."""
    words = task.lower().split()
    phrases = [*words, *map(" ".join, pairwise(words))]
    buckets = [zlib.crc32(phrase.encode()) % _WORD_BUCKETS for phrase in phrases]
    return np.bincount(buckets, minlength=_WORD_BUCKETS).astype(np.float32)
