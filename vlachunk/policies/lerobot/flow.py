"""A LeRobot flow policy as a model and its sessions: exact on the engine, or plain on its own code."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from lerobot.inference import ChunkPolicySpec, ExecutionMode
from lerobot.processor import DeviceProcessorStep, UnnormalizerProcessorStep
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from vlachunk.errors import InputError
from vlachunk.models.devices import release_memory, resolve_device, resolve_dtype
from vlachunk.policies.flow.engine import Camera
from vlachunk.policies.lerobot.checking import checked_engine, warn_of_plain
from vlachunk.policies.lerobot.folder import policy_type
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.loading import load_weights
from vlachunk.policies.lerobot.model import Batch, LeRobotModel, LeRobotSession, as_array
from vlachunk.policies.lerobot.reader import DeclinedError, Reader
from vlachunk.policies.session import BatchSession, Options, RelativeCost
from vlachunk.types import Chunk, Observation, Work

FIRST_ROWS = 8  # past the committed ones, in a chunk's first delivery
_WORTH_STREAMING = 0.75  # the most that those rows may cost, as a share of all


class Delivery(NamedTuple):
    actions: Tensor  # [batch, rows so far, joints], in the model's own units
    work: tuple[Work, ...]  # so far, for one request


class PlainFlow(LeRobotModel):
    def __init__(self, folder: Path, layout: FlowLayout, device: str | None = None) -> None:
        super().__init__(folder, layout.policy, device)
        self.layout = layout

    def session(self) -> "FlowSession":
        return FlowSession(self)

    def deliveries(self, batch: Batch, first_rows: int, **sampling: Any) -> Iterator[Delivery]:
        """`sampling` is as `predict_action_chunk` takes it."""
        reading = self._reading(self.layout.cameras(batch), batch[OBS_LANGUAGE_TOKENS].shape[1])
        actions = self.policy.predict_action_chunk(batch, **sampling)
        yield Delivery(actions, (*reading, *self._steps(actions.shape[1])))

    def _chunk_spec(self) -> Any:
        if self.spec.history == 1:
            return super()._chunk_spec()
        return ChunkPolicySpec(self.config.chunk_size, self.config.n_action_steps)

    def _reading(self, cameras: Sequence[Camera], words: int) -> tuple[Work, ...]:
        return Work("encode", len(cameras)), Work("prefill", len(cameras) * self.layout.image_tokens + words)

    def _steps(self, rows: int) -> tuple[Work, ...]:
        return (Work("pass", rows),) * self.layout.steps


class ExactFlow(PlainFlow):
    def __init__(self, folder: Path, layout: FlowLayout, dtype: torch.dtype | None) -> None:
        """The processors work on the host, so that it need not wait for the device before the actions."""
        super().__init__(folder, layout, "cpu")
        cameras = {key: self.spec.cameras[name] for name, key in self.camera_keys.items()}
        self.engine = checked_engine(layout, Reader(layout.device, dtype, owns=True), cameras)
        self._scales_by_row = all(
            type(s) in (UnnormalizerProcessorStep, DeviceProcessorStep) for s in self.after.steps
        )
        self._skips_images = self._processors_ignore_images()
        release_memory(layout.device)

    def processed(self, images: dict[str, np.ndarray], state: np.ndarray, task: str) -> Batch:
        """Frames that no processor would change go to the device as bytes, a quarter of their floats."""
        if not self._skips_images:
            return super().processed(images, state, task)
        frames = {key: torch.from_numpy(each).permute(2, 0, 1)[None] for key, each in images.items()}
        return super().processed({}, state, task) | frames

    def deliveries(self, batch: Batch, first_rows: int, **sampling: Any) -> Iterator[Delivery]:
        request = self.layout.request(batch, **sampling)
        seen = [each for each in request.cameras if each.frames is not None]
        work, done = self._reading(seen, int(request.is_word.any(0).sum())), 0
        for actions in self.engine.sample(request, first_rows if self._scales_by_row else 0):
            work, done = work + self._steps(actions.shape[1] - done), actions.shape[1]
            yield Delivery(self.layout.actions(actions.cpu()), work)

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
    _pass_cost: RelativeCost | None = None

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        (chunk,) = self._chunks(observation, task, committed, streams=False)
        return chunk

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        return self._chunks(observation, task, committed, streams=True)

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        model, batches, states = self.model, [], []
        for request in zip(observations, tasks, strict=True):
            batches.append(self._batch(*request))
            states.append(model.relative and model.relative.get_cached_state())
        with torch.inference_mode():
            (whole,) = model.deliveries(_stacked(batches), 0)
        chunks = []
        for actions, state in zip(whole.actions.split(1), states, strict=True):
            if model.relative:
                model.relative._last_state = state
            answered = SimpleNamespace(predict_action_chunk=lambda *_, answer=actions, **__: answer)
            chunks.append(_chunk(self._predict(answered, {}, {}), whole.work))
        return chunks

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        self._pass_cost = pass_cost

    def _chunks(
        self, observation: Observation, task: str, committed: np.ndarray | None, streams: bool
    ) -> Iterator[Chunk]:
        prefix, batch = self._prefix(committed), self._batch(observation, task)
        first_rows = FIRST_ROWS + (0 if committed is None else len(committed))
        source = _Deliveries(self.model, first_rows if streams and self._pays_to_stream(first_rows) else 0)
        while not source.is_done:
            is_first, prediction = not source.rows, self._predict(source, batch, prefix)
            prediction = replace(
                prediction,
                model_actions=prediction.model_actions[: source.rows],
                canonical_actions=prediction.canonical_actions[: source.rows],
            )
            # The robot may start on a chunk that is never finished, and the next must continue it.
            if not is_first and self._recent:
                self._recent.pop()
            self._recent.append(prediction)
            yield replace(_chunk(prediction, source.work), complete=source.is_done)

    def _pays_to_stream(self, first_rows: int) -> bool:
        """On a CPU a pass costs about as much as it has rows. On a GPU, rows are nearly free."""
        cost, rows = self._pass_cost or float, self.model.config.chunk_size
        is_all = (
            self.model.mode is ExecutionMode.CHUNK and first_rows >= self.model.chunk_spec.execution_steps
        )
        return not is_all and cost(first_rows) <= _WORTH_STREAMING * cost(rows)


class _Deliveries:
    """A policy for LeRobot's `predict_chunk`. Each call gives more rows of one chunk, and then zeros."""

    def __init__(self, model: PlainFlow, first_rows: int) -> None:
        self._model, self._first_rows = model, first_rows
        self._deliveries: Iterator[Delivery] | None = None
        self.rows, self.is_done = 0, False
        self.work: tuple[Work, ...] = ()

    def predict_action_chunk(self, batch: Batch, **sampling: Any) -> Tensor:
        self._deliveries = self._deliveries or self._model.deliveries(batch, self._first_rows, **sampling)
        actions, self.work = next(self._deliveries)
        self.rows, missing = actions.shape[1], self._model.config.chunk_size - actions.shape[1]
        self.is_done = not missing
        return pad(actions, (0, 0, 0, missing))


def build(folder: Path, options: Options, layout: type[FlowLayout]) -> PlainFlow:
    device, dtype = resolve_device(options.device), resolve_dtype(options.dtype) if options.dtype else None

    def load() -> FlowLayout:
        def cast(policy: Any) -> None:
            if dtype:
                layout(policy).cast(dtype)

        return layout(load_weights(folder, device, options.trust_remote_code, dtype, cast))

    if options.decoding == "exact":
        try:
            return ExactFlow(folder, load(), dtype)
        except DeclinedError as why:
            warn_of_plain(policy_type(folder) or "flow", why)
        release_memory(device)  # the engine has taken those weights apart, so they are read again
    return PlainFlow(folder, load())


def _chunk(prediction: Any, work: tuple[Work, ...]) -> Chunk:
    passes = sum(each.stage == "pass" for each in work)
    return Chunk(as_array(prediction.canonical_actions), passes, listed_work=work)


def _stacked(batches: list[Batch]) -> Batch:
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
