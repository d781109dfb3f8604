"""From a LeRobot policy's batch to its chunk: the seam, and its default, which runs LeRobot's own modules.

A request has two parts. Encoding gives a context, and the steps turn noise into actions on it. An audit needs
only the first, and one step. `flow.py` overrides both with our tuned layers.
"""

import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypedDict, Unpack

import numpy as np
import torch
from lerobot import processor
from lerobot.inference import ChunkPolicySpec, ExecutionMode, chunk_inference_context
from lerobot.policies import PreTrainedPolicy
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.control.draft import DraftInput, views_of
from vlachunk.errors import PolicyError
from vlachunk.observations import read_inputs
from vlachunk.policies.flow.draft import audit_noise
from vlachunk.policies.lerobot.denoisers import Denoiser, listening
from vlachunk.spec import PolicySpec
from vlachunk.types import ACTION, ENVIRONMENT_COLUMN, STATE, Chunk, Work

QUERIES = "vlachunk.queries"  # in a batch: each request's observation and instruction, as they came
_WORD_BUCKETS = 128

type NeedsSteps = Callable[[Any], bool]
"""It is given a request's context. If it says no, the steps may be left out, and then nothing is sampled."""
type Batch = dict[str, Any]


class Sampling(TypedDict, total=False):
    """The other arguments of `predict_action_chunk`."""

    noise: Tensor | None
    num_steps: int | None
    inference_delay: int | None
    prev_chunk_left_over: Tensor | None
    execution_horizon: int | None


class Sampled(NamedTuple):
    actions: Tensor  # [batch, rows so far, joints], in the model's own units, on any device
    about: Chunk  # all but its actions. Its work is that so far, for one request


def about(work: tuple[Work, ...], **others: Any) -> Chunk:
    passes, drafts = (sum(each.stage == stage for each in work) for stage in ("pass", "draft"))
    return Chunk(np.empty(0), passes, drafts=drafts, listed_work=work, **others)


class Sampler(Protocol):
    def sample(self, batch: Batch, first_rows: int = 0, **sampling: Unpack[Sampling]) -> Iterator[Sampled]:
        """The `first_rows` may come ahead of the rest. `sampling` is as `predict_action_chunk` takes it."""
        ...

    def reset(self) -> None:
        """For a new episode."""
        return


class ChunkAuditor(Protocol):
    @property
    def scale(self) -> Tensor:
        """Each joint's standard deviation."""
        ...

    @property
    def scored_rows(self) -> int:
        """In the pass that it adds, or 0 if it adds none."""
        ...

    def moves(self, context: Any, actions: Tensor) -> Tensor:
        """How far the policy would move the actions [rows, joints], in deviations: [levels, rows, joints]."""
        ...


class Target(Sampler, Protocol):
    """A sampler that a draft can learn from, and be audited by. A draft predicts all `denoised_rows`."""

    most_levels: int  # of noise, that one pass can try

    @property
    def takes_batches(self) -> bool: ...

    @property
    def steps(self) -> int:
        """Of an exact chunk, or 0 if the policy does not denoise."""
        ...

    @property
    def denoised_rows(self) -> int: ...

    @property
    def executed_rows(self) -> slice:
        """Those of them that are the chunk."""
        ...

    def sample(
        self,
        batch: Batch,
        first_rows: int = 0,
        needs_steps: NeedsSteps | None = None,
        **sampling: Unpack[Sampling],
    ) -> Iterator[Sampled]: ...

    def teach(self, batch: Batch, from_noise: bool) -> tuple[Any, Tensor]:
        """The context, and [batch, denoised rows, size] on the host. The steps start from noise, or zeros."""
        ...

    def auditor(self, levels: Sequence[float], noise: float, scale: Tensor) -> ChunkAuditor:
        """It mixes in `noise` times the noise that each level stands for."""
        ...

    def running(self) -> AbstractContextManager[object]:
        """In which to use a context that `teach` gave."""
        ...

    def reading_work(self, batch: Batch) -> tuple[Work, ...]:
        """All that comes before the steps."""
        ...

    def draft_inputs(self, batch: Batch) -> list[DraftInput]:
        """One for each request of the batch."""
        ...

    def has_cameras(self, batch: Batch, count: int) -> bool:
        """Whether the batch has so many, and masks none out."""
        ...

    def instruction(self, batch: Batch) -> Hashable:
        """Equal for two requests of one robot only if their instructions are."""
        ...

    def actions(self, denoised: Tensor) -> Tensor:
        """From a draft's [batch, denoised rows, joints] to what `sample` would give."""
        ...


class _StepsLeftOutError(Exception):
    """Leaves LeRobot's code once it has encoded."""


class _Layout(NamedTuple):
    steps: int
    denoised_rows: int
    first_row: int
    width: int  # of an action, as the postprocessor takes it


@dataclass(eq=False)
class OwnSampler(Target):
    """Any policy, on its own modules. If it has no denoiser that we know, its context is its chunk."""

    policy: PreTrainedPolicy
    spec: PolicySpec
    chunk_spec: ChunkPolicySpec
    mode: ExecutionMode
    is_queued: bool  # whether only `select_action` gives its actions, from queues that it fills itself
    stand_in: Callable[[], Batch]
    most_levels = 1

    @property
    def takes_batches(self) -> bool:
        """Each lays out its prompts in its own way."""
        return not self.spec.reads_task

    @property
    def steps(self) -> int:
        return self._layout.steps

    @property
    def denoised_rows(self) -> int:
        return self._layout.denoised_rows

    @property
    def executed_rows(self) -> slice:
        spec = self.chunk_spec
        count = spec.execution_steps if self.mode is ExecutionMode.CHUNK else spec.prediction_steps
        return slice(self._layout.first_row, self._layout.first_row + count)

    def sample(
        self,
        batch: Batch,
        first_rows: int = 0,
        needs_steps: NeedsSteps | None = None,
        **sampling: Unpack[Sampling],
    ) -> Iterator[Sampled]:
        denoiser, actions = self._run(batch, needs_steps, sampling)
        if actions is None:
            return
        if needs_steps and not denoiser:
            needs_steps(actions)
        passes = (Work("pass", denoiser.noise.shape[1]),) * denoiser.steps if denoiser else (Work("pass"),)
        yield Sampled(actions, about((*self.reading_work(batch), *passes)))

    def teach(self, batch: Batch, from_noise: bool) -> tuple[Any, Tensor]:
        denoiser, actions = self._run(batch, lambda _: False, {})
        if denoiser:
            return denoiser, denoiser.integrate(denoiser.noise * from_noise).cpu()
        assert actions is not None
        return actions, actions.float().cpu()

    def auditor(self, levels: Sequence[float], noise: float, scale: Tensor) -> ChunkAuditor:
        return OwnAuditor(levels, noise, scale.cpu(), len(levels) * self.denoised_rows if self.steps else 0)

    def running(self) -> AbstractContextManager[object]:
        return torch.inference_mode()

    def reading_work(self, batch: Batch) -> tuple[Work, ...]:
        return (Work("encode"),)

    def draft_inputs(self, batch: Batch) -> list[DraftInput]:
        """The state is the present one, and then how each earlier one differs, which shows the motion."""
        keys = [STATE] * bool(self.spec.state_size) + [ENVIRONMENT_COLUMN] * bool(self.spec.environment_size)
        shape = len(batch[QUERIES]), self.spec.history, -1
        moments = torch.cat([batch[key].float().cpu().reshape(shape) for key in keys], dim=2)
        present = moments[:, -1:]
        states = torch.cat([present, moments[:, :-1] - present], dim=1).flatten(1).numpy()
        inputs = []
        for (observation, task), state in zip(batch[QUERIES], states, strict=True):
            frames, _ = read_inputs(observation, self.spec, copies=False)
            words = _counted_words(task) if self.spec.reads_task else np.zeros(1, np.float32)
            inputs.append(DraftInput(views_of(list(frames.values())), state, words))
        return inputs

    def has_cameras(self, batch: Batch, count: int) -> bool:
        return len(self.spec.cameras) == count

    def instruction(self, batch: Batch) -> Hashable:
        return tuple(task for _, task in batch[QUERIES])

    def actions(self, denoised: Tensor) -> Tensor:
        return pad(denoised[:, self.executed_rows], (0, self._layout.width - denoised.shape[2]))

    @cached_property
    def _layout(self) -> _Layout:
        with torch.random.fork_rng():
            denoiser, actions = self._run(self.stand_in(), None, {})
        assert actions is not None
        if denoiser:
            return _Layout(denoiser.steps, denoiser.noise.shape[1], denoiser.first_row, actions.shape[2])
        return _Layout(0, actions.shape[1], 0, actions.shape[2])

    def _run(
        self, batch: Batch, needs_steps: NeedsSteps | None, sampling: Sampling
    ) -> tuple[Denoiser | None, Tensor | None]:
        """Its denoiser if it has one, and its chunk unless the steps were left out."""
        found: list[Denoiser] = []
        actions = None

        def hear(denoiser: Denoiser) -> None:
            found.append(denoiser)
            if needs_steps and not needs_steps(denoiser):
                raise _StepsLeftOutError

        inputs = {key: value for key, value in batch.items() if key != QUERIES}
        with suppress(_StepsLeftOutError), listening(self.policy, hear), chunk_inference_context(self.mode):
            actions = self._selected(inputs) if self.is_queued else self._predicted(inputs, sampling)
        return next(iter(found), None), actions

    def _predicted(self, batch: Batch, sampling: Sampling) -> Tensor:
        actions = _as_actions(self.policy.predict_action_chunk(batch, **sampling))
        if actions.shape[1:-1] != (steps := self.chunk_spec.prediction_steps,):
            raise PolicyError(f"The policy's chunk has shape {tuple(actions.shape)}, not {steps} rows.")
        return actions

    def _selected(self, batch: Batch) -> Tensor:
        policy = self.policy
        stacked = [key for key in batch if f"{key}_is_pad" in batch]
        rest = {key: value for key, value in batch.items() if not key.endswith("_is_pad")}
        *earlier, present = (
            rest | {key: batch[key][:, moment] for key in stacked} for moment in range(self.spec.history)
        )
        policy.drop_queued_actions()
        for moment in earlier:
            policy._queues[ACTION].append(torch.empty(0))  # with an action in hand, it only takes note
            policy.select_action(moment)
        ticks = range(self.chunk_spec.prediction_steps)
        return torch.stack([_as_actions(policy.select_action(dict(present))) for _ in ticks], dim=1)


@dataclass(frozen=True)
class OwnAuditor:
    levels: Sequence[float]
    noise: float
    scale: Tensor
    scored_rows: int

    def moves(self, context: Denoiser | Tensor, actions: Tensor) -> Tensor:
        joints = actions.shape[1]
        if isinstance(context, Tensor):
            endings = context.float().expand(len(self.levels), -1, -1)
        else:
            noise = self.noise * audit_noise(context.noise.shape[1:])
            padded = pad(actions, (0, noise.shape[1] - joints))
            endings = torch.cat(
                [context.ending(padded.lerp(noise, each)[None], each) for each in self.levels]
            )
        return (endings[..., :joints].cpu() - actions) / self.scale


def _as_actions(output: object) -> Tensor:
    """A policy may give a prediction of the scene beside them."""
    return processor.transition_to_policy_action(processor.policy_output_to_transition(output))


def _counted_words(task: str) -> np.ndarray:
    """Words and pairs of them, hashed into buckets, as each policy hides its embeddings somewhere else."""
    words = task.lower().split()
    phrases = [*words, *map(" ".join, pairwise(words))]
    buckets = [zlib.crc32(each.encode()) % _WORD_BUCKETS for each in phrases]
    return np.bincount(buckets, minlength=_WORD_BUCKETS).astype(np.float32)
