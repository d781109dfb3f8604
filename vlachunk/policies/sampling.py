"""The interface of a sampler, which turns a policy's batch into its chunk."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypedDict, Unpack

import numpy as np

from vlachunk.control.messages import RelativeCost
from vlachunk.policies.draft_inputs import Batch, DraftReader
from vlachunk.policies.layout import ChunkLayout
from vlachunk.types import Chunk, Work

if TYPE_CHECKING:
    from torch import Tensor

    from vlachunk.models.kernels.backend import Backend

type NeedsSteps = Callable[[object], bool]
"""It is given a request's context. If it says no, the steps may be left out, and then nothing is sampled."""


class Sampling[Array](TypedDict, total=False):
    """The other arguments of `predict_action_chunk`. The arrays are torch's or NumPy's."""

    noise: Array | None
    num_steps: int | None
    inference_delay: int | None
    prev_chunk_left_over: Array | None
    execution_horizon: int | None


class Sampled[Array](NamedTuple):
    actions: Array  # [batch, rows so far, joints], in the model's own units, on any device
    metadata: Chunk  # all but its actions. Its work is that so far, for one request


def metadata(work: tuple[Work, ...], **others: Any) -> Chunk:
    passes, drafts = (sum(item.stage == stage for item in work) for stage in ("pass", "draft"))
    return Chunk(np.empty(0), passes, drafts=drafts, listed_work=work, **others)


class Sampler(Protocol):
    def sample(self, batch: Batch, first_rows: int = 0, **sampling: Unpack[Sampling]) -> Iterator[Sampled]:
        """Yield the chunk as it grows. Its `first_rows` may come ahead of the rest."""
        ...

    def reset(self) -> None:
        """Forget the last episode."""
        return

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        """Plan by this cost of a pass over so many rows, as on a virtual clock. None is the measured cost."""
        return

    @property
    def backends(self) -> Sequence["Backend"]:
        """The backends that it runs on. There are none if it runs LeRobot's code as it is."""
        return ()


class AuditableSampler(Sampler):
    """A sampler that can audit a draft."""

    draft_reader: DraftReader | None = None  # None if the draft reads the raw frames

    @property
    def layout(self) -> ChunkLayout:
        raise NotImplementedError

    def sample(
        self,
        batch: Batch,
        first_rows: int = 0,
        needs_steps: NeedsSteps | None = None,
        **sampling: Unpack[Sampling],
    ) -> Iterator[Sampled]:
        raise NotImplementedError

    def denoise(self, context: object, x: np.ndarray, t: np.ndarray) -> np.ndarray:
        """Run one pass, as a `HostDenoiser` does."""
        raise NotImplementedError

    def as_chunk(self, guess: np.ndarray) -> "Tensor | np.ndarray":
        """Turn a draft's [rows of the layout, joints] into what `sample` would give."""
        raise NotImplementedError

    def encoding_work(self, batch: Batch) -> tuple[Work, ...]:
        """List the work that is done before the first denoising step."""
        return (Work("encode"),)

    def prepare_audits(self, levels: int) -> None:
        """Expect passes over so many levels of noise, so that the first does not stall a robot."""
