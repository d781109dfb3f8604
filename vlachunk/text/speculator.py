"""A text model's choice of draft and depth."""

from collections.abc import Iterator, Sequence

from vlachunk.errors import InputError
from vlachunk.models.devices import free_memory_bytes
from vlachunk.models.pretrained import Decoder
from vlachunk.speculation.depth import DYNAMIC, DynamicDepth, require_depth
from vlachunk.speculation.drafters import StepwiseDrafter
from vlachunk.speculation.loop import Verified, decode
from vlachunk.speculation.protocols import DecodeRequest, SequenceState
from vlachunk.text.lookup import Lookup
from vlachunk.text.model_draft import ModelDraft

LOOKUP = "lookup"
_MAX_DYNAMIC_DEPTH = 31


def require_speculation(depth: object, max_batch: object) -> None:
    require_depth(depth)
    if max_batch is not None and not (type(max_batch) is int and max_batch >= 0):
        raise InputError(f"max_speculative_batch must be a whole number, 0 or more, not {max_batch!r}.")


class Speculator:
    """Decodes requests with a target and a draft, which is a decoder, `LOOKUP` or None."""

    def __init__(
        self,
        target: Decoder,
        draft: Decoder | str | None = None,
        depth: int | str = DYNAMIC,
        max_batch: int | None = None,
    ) -> None:
        require_speculation(depth, max_batch)
        self.target, self._draft, self._max_batch = target, draft, max_batch
        self._model = draft if isinstance(draft, Decoder) else None
        self._depth = depth if isinstance(depth, int) else _MAX_DYNAMIC_DEPTH
        self._dynamic = DynamicDepth(target.pass_s) if draft and depth == DYNAMIC else None
        self._draft_pass_s = self._model.pass_s if self._model and self._dynamic else None

    def decode(self, requests: Sequence[DecodeRequest]) -> Iterator[Verified]:
        if not requests:
            return iter(())
        rows, capacity = len(requests), max(len(each.prompt) + each.budget for each in requests)
        self._require_memory(rows, capacity)
        drafter: StepwiseDrafter | None = Lookup() if self._draft else None
        if self._model:
            drafter = ModelDraft(self._model, self.target.vocabulary, rows, capacity, self._draft_pass_s)
        steered = self._dynamic.steering(drafter) if self._dynamic and drafter else drafter
        return decode(self.target.target(rows, capacity), requests, steered, self._depths)

    def _depths(self, sequences: Sequence[SequenceState]) -> list[int]:
        too_many = self._max_batch is not None and len(sequences) > self._max_batch
        return [0 if too_many else self._depth] * len(sequences)

    def _require_memory(self, rows: int, capacity: int) -> None:
        needed = rows * capacity * sum(each.cache_bytes for each in (self.target, self._model) if each)
        free = free_memory_bytes(self.target.device)
        if free is not None and needed > free:
            raise InputError(
                f"The cache for {rows} sequences of up to {capacity} tokens needs {needed / 1e9:.1f} GB, and "
                f"{free / 1e9:.1f} GB is free. Give fewer prompts at once, or fewer new tokens."
            )
