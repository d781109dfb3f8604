"""A LeRobot flow policy as a model and its sessions: exact on the engine, or plain on its own code."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lerobot.inference import ChunkPolicySpec, ExecutionMode
from lerobot.processor import DeviceProcessorStep, UnnormalizerProcessorStep
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from vlachunk.control.engine import Batcher
from vlachunk.control.messages import Request
from vlachunk.errors import InputError
from vlachunk.models.devices import release_memory
from vlachunk.policies.flow.engine import FlowRequest
from vlachunk.policies.lerobot.checking import checked_engine
from vlachunk.policies.lerobot.flow_batcher import FlowBatcher
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.model import Batch, LeRobotModel, LeRobotSession, as_array
from vlachunk.policies.lerobot.samplers import Delivery, ExactSampler, Sampler, about
from vlachunk.policies.lerobot.weights import WeightConverter
from vlachunk.policies.session import BatchSession, RelativeCost
from vlachunk.types import Chunk, Observation

FIRST_ROWS = 8  # past the committed ones, in a chunk's first delivery
_GPU_BATCH = 8
_WORTH_STREAMING = 0.75  # the most that those rows may cost, as a share of all


type Deliveries = Callable[..., Iterator[Delivery]]
"""Takes a batch, and `predict_action_chunk`'s other arguments."""


class PlainFlow(LeRobotModel):
    def __init__(self, folder: Path, layout: FlowLayout, device: str | None = None) -> None:
        super().__init__(folder, layout.policy, device)
        self.layout = layout
        self.sampler = Sampler(layout)
        self.is_lossy = False
        self.streams = False  # whether a chunk's first rows can go ahead of the rest

    def session(self) -> "FlowSession":
        return FlowSession(self)

    def _chunk_spec(self) -> Any:
        if self.spec.history == 1:
            return super()._chunk_spec()
        return ChunkPolicySpec(self.config.chunk_size, self.config.n_action_steps)


class ExactFlow(PlainFlow):
    sampler: ExactSampler

    def __init__(self, folder: Path, layout: FlowLayout, dtype: torch.dtype | None) -> None:
        """The processors work on the host, so that it need not wait for the device before the actions."""
        super().__init__(folder, layout, "cpu")
        cameras = {key: self.spec.cameras[name] for name, key in self.camera_keys.items()}
        self.engine = checked_engine(layout, WeightConverter(layout.device, dtype, owns=True), cameras)
        self.sampler = ExactSampler(layout, self.engine)
        # Other steps may need a whole chunk.
        self.streams = all(
            type(s) in (UnnormalizerProcessorStep, DeviceProcessorStep) for s in self.after.steps
        )
        self.skips_images = self._processors_ignore_images()
        release_memory(layout.device)

    def processed(self, images: dict[str, np.ndarray], state: np.ndarray, task: str) -> Batch:
        """Frames that no processor would change go to the device as bytes, a quarter of their floats."""
        if not self.skips_images:
            return super().processed(images, state, task)
        frames = {key: torch.from_numpy(each).permute(2, 0, 1)[None] for key, each in images.items()}
        return super().processed({}, state, task) | frames

    def batcher(self, most: int | None) -> Batcher:
        """On a CPU, a batch of a large model takes as long as its requests do in turn, and all must wait."""
        return FlowBatcher(self, most or (_GPU_BATCH if self.layout.device.type == "cuda" else 1))

    def _processors_ignore_images(self) -> bool:
        rng, state = np.random.default_rng(0), self.spec.stand_in_observation()["agent_pos"]
        images = {
            key: rng.random(self.spec.cameras[name], np.float32) for name, key in self.camera_keys.items()
        }
        try:
            whole, rest = (LeRobotModel.processed(self, each, state.copy(), "go") for each in (images, {}))
        except Exception:  # a step of the checkpoint's own may need them
            return False
        rest |= {key: torch.from_numpy(each).permute(2, 0, 1)[None] for key, each in images.items()}
        tensors = [key for key, each in whole.items() if isinstance(each, Tensor)]
        return all(key in rest and torch.equal(whole[key], rest[key]) for key in tensors)


class FlowSession(LeRobotSession, BatchSession):
    model: PlainFlow

    def __init__(self, model: PlainFlow, sampler: Sampler | None = None) -> None:
        """A `sampler` of its own takes the place of the model's, except for batches."""
        super().__init__(model)
        self.sampler = sampler or model.sampler
        self._pass_cost: RelativeCost | None = None

    def reset(self) -> None:
        super().reset()
        self.sampler.reset()

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        (chunk,) = self._sampled(observation, task, committed, streams=False)
        return chunk

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        return self._sampled(observation, task, committed, streams=True)

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        model, batches, states = self.model, [], []
        for request in zip(observations, tasks, strict=True):
            batches.append(self._batch(*request))
            states.append(model.relative and model.relative.get_cached_state())
        with torch.inference_mode():
            (whole,) = model.sampler.deliveries(stacked_batches(batches))
        return [
            self._chunk(self._scaled(actions, state), whole.about)
            for actions, state in zip(whole.actions.to(model.device).split(1), states, strict=True)
        ]

    def defer(self, asked: Request) -> tuple[FlowRequest, Callable[[Delivery], Chunk]]:
        """What the engine must sample for a request, and the way from those actions to its chunk."""
        model, requests = self.model, []
        observation, task, committed = asked.arguments
        prefix = self._prefix(committed)
        batch = self._batch(observation, task)
        state = model.relative and model.relative.get_cached_state()

        def note(batch: Batch, **sampling: Any) -> Tensor:
            requests.append(model.layout.request(batch, **sampling))
            return model.layout.actions(torch.zeros(requests[0].rows.noise.shape))

        def finish(whole: Delivery) -> Chunk:
            prediction = self._scaled(whole.actions, state)
            return self._chunk(prediction, replace(whole.about, id=self._remember(prediction)))

        self._predict(SimpleNamespace(predict_action_chunk=note), batch, prefix)  # LeRobot readies the prefix
        return requests[0], finish

    def _scaled(self, actions: Tensor, state: Tensor | None) -> Any:
        """LeRobot's prediction from actions [1, rows, joints], which may be relative to `state`."""
        if self.model.relative:
            self.model.relative._last_state = state
        return self._predict(SimpleNamespace(predict_action_chunk=lambda *_, **__: actions), {}, {})

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        self._pass_cost = pass_cost

    def _sampled(
        self, observation: Observation, task: str, committed: np.ndarray | None, streams: bool
    ) -> Iterator[Chunk]:
        prefix = self._prefix(committed)
        yield from self._chunks(
            self.sampler.deliveries, self._batch(observation, task), prefix, committed, streams
        )

    def _chunks(
        self,
        deliveries: Deliveries,
        batch: Batch,
        prefix: dict[str, Any],
        committed: np.ndarray | None,
        streams: bool,
    ) -> Iterator[Chunk]:
        wait = 0 if committed is None else len(committed)
        is_streamed = streams and self.model.streams and self._pays_to_stream(FIRST_ROWS + wait)
        start = partial(deliveries, first_rows=FIRST_ROWS + wait if is_streamed else 0)
        source = _Growing(start, self.model.config.chunk_size, self.model.device)
        chunk_id = None
        while not source.about.complete:
            prediction = self._predict(source, batch, prefix)
            prediction = replace(
                prediction,
                model_actions=prediction.model_actions[: source.rows],
                canonical_actions=prediction.canonical_actions[: source.rows],
            )
            chunk_id = self._remember(prediction, chunk_id)
            yield self._chunk(prediction, replace(source.about, id=chunk_id))

    def _chunk(self, prediction: Any, rest: Chunk) -> Chunk:
        return replace(rest, actions=as_array(prediction.canonical_actions), lossy=self.model.is_lossy)

    def _pays_to_stream(self, first_rows: int) -> bool:
        """On a CPU a pass costs about as much as it has rows. On a GPU, rows are nearly free."""
        cost, rows = self._pass_cost or float, self.model.config.chunk_size
        is_all = (
            self.model.mode is ExecutionMode.CHUNK and first_rows >= self.model.chunk_spec.execution_steps
        )
        return not is_all and cost(first_rows) <= _WORTH_STREAMING * cost(rows)


class _Growing:
    """A policy for LeRobot's `predict_chunk`. Each call gives more rows of one chunk, and then zeros."""

    def __init__(self, deliveries: Deliveries, all_rows: int, device: torch.device) -> None:
        self._start = deliveries
        self._all_rows = all_rows
        self._device = device
        self._deliveries: Iterator[Delivery] | None = None
        self.rows, self.about = 0, about((), complete=False)

    def predict_action_chunk(self, batch: Batch, **sampling: Any) -> Tensor:
        self._deliveries = self._deliveries or self._start(batch, **sampling)
        actions, self.about = next(self._deliveries)
        self.rows = actions.shape[1]
        return pad(actions.to(self._device), (0, 0, 0, self._all_rows - self.rows))


def stacked_batches(batches: list[Batch]) -> Batch:
    """One batch of them all, with the instructions padded to one length."""
    stacked = {}
    for key in (key for key, each in batches[0].items() if isinstance(each, Tensor) and each.ndim):
        rows = [each[key][0] for each in batches]
        if (
            key not in (OBS_LANGUAGE_TOKENS, OBS_LANGUAGE_ATTENTION_MASK)
            and len({each.shape for each in rows}) > 1
        ):
            raise InputError(
                f"In one batch, {key} must have one size, not {[tuple(each.shape) for each in rows]}."
            )
        if len({each.dtype for each in rows}) > 1:  # a camera's bytes beside a dataset's floats
            rows = [each / 255 if each.dtype == torch.uint8 else each for each in rows]
        stacked[key] = pad_sequence(rows, batch_first=True)
    return stacked
