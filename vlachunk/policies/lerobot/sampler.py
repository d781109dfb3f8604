"""From a LeRobot policy's batch to its chunk: the interface, and a default on LeRobot's own code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypedDict, Unpack

import numpy as np
import torch
from lerobot import processor
from lerobot.inference import ChunkPolicySpec, ExecutionMode, chunk_inference_context
from lerobot.policies import PreTrainedPolicy
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.control.messages import RelativeCost
from vlachunk.errors import PolicyError
from vlachunk.models.kernels.backend import Backend
from vlachunk.models.lowering import LoweredModule
from vlachunk.policies.lerobot.draft_inputs import QUERIES, Batch, DraftReader
from vlachunk.policies.lerobot.interception import CapturedDenoiser, InterceptedStages
from vlachunk.policies.schedules import EulerSchedule
from vlachunk.policies.stages import ChunkLayout, Stages
from vlachunk.spec import PolicySpec
from vlachunk.types import ACTION, Chunk, Work

type NeedsSteps = Callable[[Any], bool]
"""It is given a request's context. If it says no, the steps may be left out, and then nothing is sampled."""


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
        """Forget the last episode."""
        return

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        """Plan by this cost of a pass over so many rows, as on a virtual clock. None is the measured cost."""
        return

    @property
    def backends(self) -> Sequence[Backend]:
        """Those that it runs on, or none if it runs LeRobot's own code as it is."""
        return ()


class StagedSampler(Sampler):
    """A sampler whose stages a draft can learn from, and be audited by."""

    draft_reader: DraftReader | None = None  # None has a draft read the raw frames

    @property
    def stages(self) -> Stages:
        raise NotImplementedError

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

    def encoding_work(self, batch: Batch) -> tuple[Work, ...]:
        """List the work that is done before the first denoising step."""
        return (Work("encode"),)

    def actions(self, denoised: Tensor) -> Tensor:
        """Turn a draft's [batch, rows of the layout, joints] into what `sample` would give."""
        return denoised[:, self.layout.executed]

    def prepare_audits(self, levels: int) -> None:
        """Expect passes over so many levels of noise, so that the first does not stall a robot."""


@dataclass(eq=False)
class OwnSampler(StagedSampler):
    """Runs any policy on its own code."""

    policy: PreTrainedPolicy
    spec: PolicySpec
    chunk_spec: ChunkPolicySpec
    mode: ExecutionMode
    is_queued: bool  # whether only `select_action` gives its actions, from queues that it fills itself
    stand_in: Callable[[], Batch]
    lowered: LoweredModule | None = None  # which then runs its linear and convolution layers
    precision: Callable[[], AbstractContextManager[None]] = nullcontext  # of its calls on CUDA
    passes: tuple[Work, ...] = (Work("pass"),)  # of a chunk, unless it calls `euler_integrate`

    @property
    def stages(self) -> InterceptedStages:
        return InterceptedStages(self.predict)

    @property
    def layout(self) -> ChunkLayout:
        return self._layout_and_width[0]

    @property
    def backends(self) -> Sequence[Backend]:
        return [self.lowered.backend] if self.lowered else ()

    def sample(
        self,
        batch: Batch,
        first_rows: int = 0,
        needs_steps: NeedsSteps | None = None,
        **sampling: Unpack[Sampling],
    ) -> Iterator[Sampled]:
        context, actions = self.stages.run(batch, needs_steps, **sampling)
        if actions is None:
            return
        passes = self.passes
        if isinstance(context, CapturedDenoiser):
            passes = (Work("pass", context.noise.shape[1]),) * context.steps
        yield Sampled(actions, about(self.encoding_work(batch) + passes))

    def actions(self, denoised: Tensor) -> Tensor:
        return pad(super().actions(denoised), (0, self._layout_and_width[1] - denoised.shape[2]))

    def predict(self, batch: Batch, **sampling: Unpack[Sampling]) -> Tensor:
        """Return the chunk that LeRobot's code gives, [batch, rows, joints]."""
        inputs = {key: value for key, value in batch.items() if key != QUERIES}
        on_our_kernels = self.lowered.running() if self.lowered else nullcontext()
        with chunk_inference_context(self.mode), on_our_kernels, self.precision():
            return self._selected(inputs) if self.is_queued else self._predicted(inputs, sampling)

    @cached_property
    def _layout_and_width(self) -> tuple[ChunkLayout, int]:
        """The width is that of an action as the postprocessor takes it. Only a trial shows either."""
        with torch.random.fork_rng():
            context, actions = self.stages.run(self.stand_in(), None)
        assert actions is not None
        spec = self.chunk_spec
        executed = slice(
            0, spec.execution_steps if self.mode is ExecutionMode.CHUNK else spec.prediction_steps
        )
        _, rows, size = actions.shape
        schedule = None
        if isinstance(context, CapturedDenoiser):
            _, rows, size = context.noise.shape
            schedule = EulerSchedule(context.steps)
        # Each policy lays out its prompts in its own way.
        layout = ChunkLayout(rows, size, executed, schedule, takes_batches=not self.spec.reads_task)
        return layout, actions.shape[2]

    def _predicted(self, batch: Batch, sampling: Sampling) -> Tensor:
        actions = as_actions(self.policy.predict_action_chunk(batch, **sampling))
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
        return torch.stack([as_actions(policy.select_action(dict(present))) for _ in ticks], dim=1)


def as_actions(output: object) -> Tensor:
    """Return the actions in a policy's output, which may hold a prediction of the scene too."""
    return processor.transition_to_policy_action(processor.policy_output_to_transition(output))
