"""The interface of a sampler on torch, and a default that runs LeRobot's own code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Unpack

import numpy as np
import torch
from lerobot import processor
from lerobot.inference import ChunkPolicySpec, ExecutionMode, chunk_inference_context
from lerobot.policies import PreTrainedPolicy
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.errors import PolicyError
from vlachunk.models.kernels.backend import Backend
from vlachunk.models.lowering import LoweredModule
from vlachunk.policies.draft_inputs import QUERIES
from vlachunk.policies.layout import ChunkLayout
from vlachunk.policies.lerobot.interception import CapturedDenoiser, InterceptedStages
from vlachunk.policies.sampling import AuditableSampler, NeedsSteps, Sampled, Sampling, metadata
from vlachunk.policies.schedules import EulerSchedule
from vlachunk.policies.stages import Stages, TensorBatch, on_host
from vlachunk.spec import PolicySpec
from vlachunk.types import ACTION, Work


class StagedSampler(AuditableSampler):
    """A sampler on torch, whose stages a draft can learn from, and be audited by."""

    @property
    def stages(self) -> Stages:
        raise NotImplementedError

    def denoise(self, context: object, x: np.ndarray, t: np.ndarray) -> np.ndarray:
        return on_host(self.stages)(context, x, t)

    def as_chunk(self, guess: np.ndarray) -> Tensor:
        return self.actions(torch.tensor(guess)[None])

    def actions(self, denoised: Tensor) -> Tensor:
        """Turn a draft's [batch, rows of the layout, joints] into what `sample` would give."""
        return denoised[:, self.layout.executed]


@dataclass(eq=False)
class LeRobotSampler(StagedSampler):
    """Runs any policy on its own code."""

    policy: PreTrainedPolicy
    spec: PolicySpec
    chunk_spec: ChunkPolicySpec
    mode: ExecutionMode
    is_queued: bool  # whether only `select_action` gives its actions, from queues that it fills itself
    dummy_batch: Callable[[], TensorBatch]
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
        batch: TensorBatch,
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
        yield Sampled(actions, metadata(self.encoding_work(batch) + passes))

    def actions(self, denoised: Tensor) -> Tensor:
        return pad(super().actions(denoised), (0, self._layout_and_width[1] - denoised.shape[2]))

    def predict(self, batch: TensorBatch, **sampling: Unpack[Sampling]) -> Tensor:
        """Return the chunk that LeRobot's code gives, [batch, rows, joints]."""
        inputs = {key: value for key, value in batch.items() if key != QUERIES}
        on_our_kernels = self.lowered.running() if self.lowered else nullcontext()
        with chunk_inference_context(self.mode), on_our_kernels, self.precision():
            return self._selected(inputs) if self.is_queued else self._predicted(inputs, sampling)

    @cached_property
    def _layout_and_width(self) -> tuple[ChunkLayout, int]:
        """The chunk's layout, and the width of an action for the postprocessor. A trial finds both."""
        with torch.random.fork_rng():
            context, actions = self.stages.run(self.dummy_batch(), None)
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

    def _predicted(self, batch: TensorBatch, sampling: Sampling) -> Tensor:
        actions = as_actions(self.policy.predict_action_chunk(batch, **sampling))
        if actions.shape[1:-1] != (steps := self.chunk_spec.prediction_steps,):
            raise PolicyError(f"The policy's chunk has shape {tuple(actions.shape)}, not {steps} rows.")
        return actions

    def _selected(self, batch: TensorBatch) -> Tensor:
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
