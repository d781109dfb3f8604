"""A LeRobot flow policy: from its batch to a chunk, exact on the engine or plain on its own code."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, Unpack

import numpy as np
import torch
from lerobot.inference import ChunkPolicySpec, ExecutionMode
from lerobot.policies import PreTrainedPolicy
from lerobot.processor import DeviceProcessorStep, UnnormalizerProcessorStep
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlachunk.control.draft import DraftInput, resize_views
from vlachunk.control.messages import RelativeCost, Request
from vlachunk.policies.draft_inputs import DraftReader
from vlachunk.policies.engine import Batcher, Job, Outcome, SeededTurns
from vlachunk.policies.flow.engine import Camera, FlowEngine, FlowNetwork, FlowRequest
from vlachunk.policies.flow.network import NoisyRows, PrefixCache
from vlachunk.policies.layout import ChunkLayout
from vlachunk.policies.lerobot.adapter import (
    Adapter,
    BuildSampler,
    Cameras,
    PlainModel,
    TunedModel,
    TunedSampler,
)
from vlachunk.policies.lerobot.model import LeRobotModel, LeRobotSession
from vlachunk.policies.lerobot.sampler import LeRobotSampler, StagedSampler
from vlachunk.policies.lerobot.weights import UnsupportedModelError, WeightConverter
from vlachunk.policies.options import Options
from vlachunk.policies.sampling import NeedsSteps, Sampled, Sampler, Sampling, metadata
from vlachunk.policies.schedules import EulerSchedule
from vlachunk.policies.session import Prepared
from vlachunk.policies.stages import Stages, TensorBatch
from vlachunk.types import ACTION, STATE, Work

FIRST_ROWS = 8  # past the committed ones, in a chunk's first delivery
_GPU_BATCH = 8
_WORTH_STREAMING = 0.75  # the most that those rows may cost, as a share of all
_TRIAL_WORDS = 9
_TRIAL_PADDING = 2
_LOWEST_IDS = 100


class FlowAdapter(Adapter):
    steps_setting: ClassVar[str]
    settings: ClassVar[tuple[str, ...]] = (
        *Adapter.settings,
        *("chunk_size", "max_state_dim", "max_action_dim", "min_period", "max_period"),
        *("empty_cameras", "tokenizer_max_length", "rtc_config"),
    )
    read_at_each_chunk: ClassVar[tuple[str, ...]] = ("n_action_steps", "rtc_config")
    # The engine reads the embeddings where they lie, and nothing reads the heads.
    uncopied_weights = ("embed_tokens.weight", "lm_head.weight")
    stores_parameters_as_they_are = False

    def __init__(self, policy: PreTrainedPolicy, options: Options | None = None) -> None:
        super().__init__(policy, options)
        if self.options.flow_steps:
            setattr(self.config, self.steps_setting, self.options.flow_steps)

    @property
    def steps(self) -> int:
        return getattr(self.config, self.steps_setting)

    @property
    def image_tokens(self) -> int:
        """The number of image tokens for one camera."""
        raise NotImplementedError

    @property
    def rtc(self) -> Any:
        """The policy's settings for real-time chunking, or None if that is off."""
        return self.policy.model.rtc_processor.rtc_config if self.policy._rtc_enabled() else None

    @property
    def layout(self) -> ChunkLayout:
        shape = self.config.chunk_size, self.config.max_action_dim
        return ChunkLayout(*shape, slice(0, None), EulerSchedule(self.steps), max_audit_levels=2)

    def build(self, converter: WeightConverter, fixed_shapes: bool) -> "ExactSampler":
        engine = FlowEngine(self.network(converter), converter.device, fixed_shapes, converter.allows_tf32)
        return ExactSampler(self, engine)

    def plain_model(self, folder: Path) -> PlainModel:
        return PlainFlow(folder, self)

    def plain_sampler(self, lerobot_sampler: LeRobotSampler) -> Sampler:
        return PlainSampler(self)

    def tuned_model(self, folder: Path, build: BuildSampler) -> LeRobotModel:
        return ExactFlow(folder, self, build)

    def inputs(self, batch: TensorBatch, sampling: Sampling) -> TensorBatch | None:
        self.policy.eval()
        return batch if sampling.keys() <= Sampling.__optional_keys__ and self.takes(batch) else None

    @contextmanager
    def trial(self, cameras: Cameras) -> Iterator[tuple[TensorBatch, Sampling]]:
        """Yield random inputs, with padding, and with a prefix if real-time chunking is on."""
        config = self.config
        rng = torch.Generator().manual_seed(0)
        batch = {key: torch.rand(1, 3, *shape[:2], generator=rng) for key, shape in cameras.items()}
        batch[STATE] = torch.rand(1, config.max_state_dim, generator=rng)
        tokens = _TRIAL_WORDS + _TRIAL_PADDING
        batch[OBS_LANGUAGE_TOKENS] = torch.randint(_LOWEST_IDS, (1, tokens), generator=rng)
        batch[OBS_LANGUAGE_ATTENTION_MASK] = torch.arange(tokens)[None] < _TRIAL_WORDS
        drawn = torch.randn(2, 1, config.chunk_size, config.max_action_dim, generator=rng)
        noise, earlier = drawn.to(self.device)
        sampling = Sampling(noise=noise)
        if self.rtc:
            sampling |= {
                "prev_chunk_left_over": earlier[:, : (config.chunk_size + 1) // 2],
                "inference_delay": 1,
            }
        yield {key: value.to(self.device) for key, value in batch.items()}, sampling

    def word_embeddings(self, sampler: StagedSampler) -> Tensor:
        assert isinstance(sampler, ExactSampler)
        return sampler.engine.network.backbone.embeddings

    def rtc_pull(self, delay: int, horizon: int) -> Tensor:
        return self.rows(1, inference_delay=delay, prev_chunk_left_over=torch.zeros(horizon, 1)).pull[0]

    def network(self, converter: WeightConverter) -> FlowNetwork:
        raise NotImplementedError

    def cameras(self, batch: TensorBatch) -> list[Camera]:
        """Return the camera slots that LeRobot would encode, in its order."""
        raise NotImplementedError

    def takes(self, batch: TensorBatch) -> bool:
        """Return whether the engine reads a user's own batch as LeRobot does."""
        frames = [batch[key] for key in self.config.image_features if key in batch]
        is_usual = all(
            frame.ndim == 4 and frame.shape[1] == 3 and frame.is_floating_point() for frame in frames
        )
        return bool(frames) and is_usual

    def state(self, batch: TensorBatch) -> Tensor:
        """Return the state, [batch, max_state_dim]."""
        return self.policy.prepare_state(batch)

    def instruction(self, batch: TensorBatch) -> Hashable:
        """Return a value that is equal for two requests only if their instructions are."""
        return tuple(batch[OBS_LANGUAGE_TOKENS].flatten().tolist())

    def actions(self, sampled: Tensor) -> Tensor:
        """Turn [batch, rows, max_action_dim] into what `predict_action_chunk` returns."""
        return sampled[:, :, : self.config.output_features[ACTION].shape[0]]

    def reading_work(self, cameras: int, words: int) -> tuple[Work, ...]:
        return Work("encode", cameras), Work("prefill", cameras * self.image_tokens + words)

    def fixed_settings(self) -> list[tuple[str, str]]:
        rtc = self.config.rtc_config
        rtc = rtc and (rtc.enabled, rtc.mode, rtc.debug, bool(self.policy.model.rtc_processor))
        return [*super().fixed_settings(), ("rtc", repr(rtc))]

    def require_known_settings(self) -> None:
        super().require_known_settings()
        if self.config.rtc_config and self.config.rtc_config.debug:
            raise UnsupportedModelError("the engine does not know the setting rtc_config.debug=True")

    def request(self, batch: TensorBatch, **sampling: Unpack[Sampling]) -> FlowRequest:
        """Build the engine's request from the arguments of `predict_action_chunk`."""
        # In one copy, as the host waits for each.
        prompt = [batch[OBS_LANGUAGE_TOKENS], batch[OBS_LANGUAGE_ATTENTION_MASK].long()]
        words, is_word = torch.stack(prompt).cpu()
        rows = self.rows(len(words), **sampling)
        return FlowRequest(self.cameras(batch), words, is_word.bool(), self.state(batch), rows)

    def rows(
        self,
        count: int,
        noise: Tensor | None = None,
        num_steps: int | None = None,
        inference_delay: int | None = None,
        prev_chunk_left_over: Tensor | None = None,
        execution_horizon: int | None = None,
    ) -> NoisyRows:
        """Return the noisy rows for `count` requests. The noise is drawn as LeRobot draws it."""
        shape = (count, self.config.chunk_size, self.config.max_action_dim)
        steps = num_steps or self.steps
        noise = self.policy.model.sample_noise(shape, self.device) if noise is None else noise.float()
        rows = NoisyRows(noise, torch.zeros(noise.shape), torch.zeros(*noise.shape[:2], steps), None)
        if self.rtc:
            return self._continuing(rows, prev_chunk_left_over, inference_delay, execution_horizon)
        return rows

    @property
    def device(self) -> torch.device:
        return self.policy.model.action_in_proj.weight.device

    def _continuing(
        self, rows: NoisyRows, earlier: Tensor | None, delay: int | None, horizon: int | None
    ) -> NoisyRows:
        """Add RTC's guidance. LeRobot takes no gradient through the expert, so rows are guided singly."""
        if earlier is None:
            return rows
        length, width = earlier.shape[-2:]
        prefix = rows.prefix.to(earlier.device)
        prefix[:, :length, :width] = earlier
        horizon = min(self.rtc.execution_horizon if horizon is None else horizon, length)
        by_row = self.policy.model.rtc_processor.get_prefix_weights(delay, horizon, prefix.shape[1])
        done = torch.arange(rows.pull.shape[2]) / rows.pull.shape[2]
        by_step = (((1 - done) ** 2 + done**2) / (done * (1 - done))).clamp(max=self.rtc.max_guidance_weight)
        return rows._replace(prefix=prefix, pull=rows.pull + by_row[:, None] * by_step)


class PlainSampler(Sampler):
    """Runs LeRobot's own code, and lists its work as the engine does."""

    def __init__(self, adapter: FlowAdapter) -> None:
        self.adapter = adapter

    def sample(
        self, batch: TensorBatch, first_rows: int = 0, **sampling: Unpack[Sampling]
    ) -> Iterator[Sampled]:
        adapter = self.adapter
        reading = adapter.reading_work(len(adapter.cameras(batch)), batch[OBS_LANGUAGE_TOKENS].shape[1])
        is_guided = bool(adapter.rtc and adapter.rtc.mode == "guided")  # which takes a gradient
        with torch.inference_mode(not is_guided), torch.no_grad():
            actions = adapter.policy.predict_action_chunk(batch, **sampling)
        yield Sampled(actions, metadata(reading + (Work("pass", actions.shape[1]),) * adapter.steps))


@dataclass(frozen=True)
class FlowStages(Stages[PrefixCache]):
    adapter: FlowAdapter
    engine: FlowEngine

    def encode(self, batch: Mapping[str, Tensor]) -> PrefixCache:
        config = self.adapter.config
        unused = torch.zeros(len(batch[OBS_LANGUAGE_TOKENS]), config.chunk_size, config.max_action_dim)
        return self.engine.context(self.adapter.request(dict(batch), noise=unused))

    def denoise(self, context: PrefixCache, x: Tensor, t: Tensor) -> Tensor:
        return self.engine.denoise(context, x, t)


class ExactSampler(TunedSampler[FlowStages]):
    """Takes the Euler steps inside the engine, where they stream, follow RTC and make one CUDA graph."""

    adapter: FlowAdapter

    def __init__(self, adapter: FlowAdapter, engine: FlowEngine) -> None:
        super().__init__(adapter, FlowStages(adapter, engine), engine.network.backends)
        self.engine = engine
        self.draft_reader = EmbeddingReader(adapter, engine)

    def sample(
        self,
        batch: TensorBatch,
        first_rows: int = 0,
        needs_steps: NeedsSteps | None = None,
        **sampling: Unpack[Sampling],
    ) -> Iterator[Sampled]:
        request = self.adapter.request(batch, **sampling)
        return self.described(request, self.engine.sample(request, first_rows, needs_steps))

    def described(self, request: FlowRequest, sampled: Iterable[Tensor]) -> Iterator[Sampled]:
        work = self._reading(request.cameras, request.is_word)
        done = 0
        for actions in sampled:
            work += (Work("pass", actions.shape[1] - done),) * self.adapter.steps
            done = actions.shape[1]
            is_last = done == request.rows.noise.shape[1]
            yield Sampled(self.adapter.actions(actions), metadata(work, complete=is_last))

    def encoding_work(self, batch: TensorBatch) -> tuple[Work, ...]:
        return self._reading(self.adapter.cameras(batch), batch[OBS_LANGUAGE_ATTENTION_MASK])

    def actions(self, denoised: Tensor) -> Tensor:
        return self.adapter.actions(denoised)

    def prepare_audits(self, levels: int) -> None:
        self.engine.prepare_audits(levels)

    def _reading(self, cameras: Sequence[Camera], is_word: Tensor) -> tuple[Work, ...]:
        seen = sum(camera.frames is not None for camera in cameras)
        return self.adapter.reading_work(seen, int(is_word.any(0).sum()))


@dataclass(frozen=True)
class EmbeddingReader(DraftReader):
    """Reads a batch after the preprocessor, so it works under `accelerate` too."""

    adapter: FlowAdapter
    engine: FlowEngine

    def inputs(self, batch: TensorBatch) -> list[DraftInput]:
        """Return the draft's inputs. The words are the mean of the instruction's embeddings."""
        engine = self.engine
        cameras = [camera.frames for camera in self.adapter.cameras(batch) if camera.frames is not None]
        frames = [
            (camera.float() if camera.is_floating_point() else camera).permute(0, 2, 3, 1)
            for camera in cameras
        ]
        state = batch[STATE][:, -1] if batch[STATE].ndim == 3 else batch[STATE]
        is_word = engine.upload(batch[OBS_LANGUAGE_ATTENTION_MASK])[..., None]
        tokens = engine.upload(batch[OBS_LANGUAGE_TOKENS])
        embedded = torch.embedding(engine.network.backbone.embeddings, tokens)
        words = (embedded.float() * is_word).sum(1) / is_word.sum(1).clamp(min=1)
        return [
            DraftInput(
                resize_views([frame[index].numpy(force=True) for frame in frames]),
                state[index].float().numpy(force=True),
                words[index].numpy(force=True),
            )
            for index in range(len(state))
        ]

    def has_cameras(self, batch: TensorBatch, count: int) -> bool:
        cameras = [camera for camera in self.adapter.cameras(batch) if camera.frames is not None]
        return len(cameras) == count and all(camera.present.all() for camera in cameras)

    def instruction(self, batch: TensorBatch) -> Hashable:
        return self.adapter.instruction(batch)


class _FlowModel(LeRobotModel):
    def for_a_session(self) -> Self:
        """Return this model, since flow policies remember nothing between chunks."""
        return self

    def _lerobot_chunk_spec(self) -> ChunkPolicySpec | None:
        if self.spec.history == 1:
            return super()._lerobot_chunk_spec()
        return ChunkPolicySpec(self.config.chunk_size, self.config.n_action_steps)


class PlainFlow(_FlowModel, PlainModel):
    pass


class ExactFlow(_FlowModel, TunedModel):
    adapter: FlowAdapter
    sampler: ExactSampler

    def __init__(self, folder: Path, adapter: FlowAdapter, build: BuildSampler) -> None:
        """Run the processors on the host, so that it need not wait for the device before the actions."""
        super().__init__(folder, adapter, build, "cpu")
        self.engine = self.sampler.engine
        # A chunk's first rows can go ahead of the rest, unless another step needs them all.
        by_row = UnnormalizerProcessorStep, DeviceProcessorStep
        self.streams = all(type(step) in by_row for step in self.after.steps)
        self.passes_raw_frames = self._processors_ignore_images()

    def processed(
        self, images: dict[str, np.ndarray], vectors: dict[str, np.ndarray], task: str
    ) -> TensorBatch:
        """Preprocess. Frames that no processor changes stay as bytes, which are quicker to upload."""
        if not self.passes_raw_frames:
            return super().processed(images, vectors, task)
        frames = {key: torch.from_numpy(image).permute(2, 0, 1)[None] for key, image in images.items()}
        return super().processed({}, vectors, task) | frames

    def batcher(self, limit: int | None) -> Batcher:
        """Return a batcher. On a CPU it takes one request, as a batch is no faster and all would wait."""
        return FlowBatcher(self, limit or (_GPU_BATCH if self.adapter.device.type == "cuda" else 1))

    def first_rows(self, request: Request, pass_cost: RelativeCost) -> int:
        rows = FIRST_ROWS + (0 if request.committed is None else len(request.committed))
        is_all = self.mode is ExecutionMode.CHUNK and rows >= self.chunk_spec.execution_steps
        is_cheap = pass_cost(rows) <= _WORTH_STREAMING * pass_cost(self.config.chunk_size)
        return rows if request.streams and self.streams and is_cheap and not is_all else 0

    def _processors_ignore_images(self) -> bool:
        rng = np.random.default_rng(0)
        vectors = {STATE: self.spec.dummy_observation()["agent_pos"]}
        shapes = {key: self.spec.cameras[name] for name, key in self.camera_keys.items()}
        images = {key: rng.random(shape, np.float32) for key, shape in shapes.items()}
        try:
            whole, rest = (
                LeRobotModel.processed(self, frames, deepcopy(vectors), "go") for frames in (images, {})
            )
        except Exception:  # a step of the checkpoint's own may need them
            return False
        rest |= {key: torch.from_numpy(image).permute(2, 0, 1)[None] for key, image in images.items()}
        tensors = [key for key, value in whole.items() if isinstance(value, Tensor)]
        return all(key in rest and torch.equal(whole[key], rest[key]) for key in tensors)


class _Waiting(NamedTuple):
    job: Job
    session: LeRobotSession
    prepared: Prepared
    request: FlowRequest


class FlowBatcher(SeededTurns):
    """Streams a lone request. Those that wait meanwhile make the next batch."""

    def __init__(self, model: ExactFlow, limit: int) -> None:
        super().__init__(torch.manual_seed)
        self._model = model
        self._most = limit

    @property
    def room(self) -> int:
        return 0 if self.running else self._most

    def advance(self, joining: Sequence[Job]) -> Iterable[Outcome]:
        return self._run_batch(joining) if len(joining) > 1 else super().advance(joining)

    def _run_batch(self, jobs: Sequence[Job]) -> Iterator[Outcome]:
        alike: defaultdict[Hashable, list[_Waiting]] = defaultdict(list)
        for job in jobs:
            try:
                assert isinstance(job.session, LeRobotSession)
                self._seed(job)
                prepared = job.session.prepare(job.request)
                request = self._model.adapter.request(prepared.batch, **prepared.sampling)
                alike[_frame_kinds(request)].append(_Waiting(job, job.session, prepared, request))
            except Exception as error:
                yield job, error
        for group in alike.values():
            while group:
                # Each size of batch is a graph of its own, so only a few sizes are used.
                size = 2 ** (len(group).bit_length() - 1) if self._model.engine.graphs else len(group)
                yield from self._sample(group[:size])
                del group[:size]

    def _sample(self, group: list[_Waiting]) -> Iterator[Outcome]:
        model = self._model
        try:
            (sampled,) = model.engine.sample(_stacked([member.request for member in group]))
        except Exception as error:  # the group's frames are alike, so they are all at fault
            yield from ((member.job, error) for member in group)
            return
        for (job, session, prepared, request), actions in zip(group, sampled.cpu().split(1), strict=True):
            try:
                yield job, next(session.finish(model.sampler.described(request, [actions]), prepared))
            except Exception as error:
                yield job, error


def _frame_kinds(request: FlowRequest) -> Hashable:
    return tuple(None if c.frames is None else (c.frames.shape, c.frames.dtype) for c in request.cameras)


def _stacked(requests: list[FlowRequest]) -> FlowRequest:
    cameras, words, is_word, states, rows = zip(*requests, strict=True)
    noise, prefix, pull, held = zip(*rows, strict=True)

    def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([part.to(parts[0].device) for part in parts])

    def camera(slot: Sequence[Camera]) -> Camera:
        frames = [camera.frames for camera in slot if camera.frames is not None]
        return Camera(joined(frames) if frames else None, joined([camera.present for camera in slot]))

    return FlowRequest(
        [camera(slot) for slot in zip(*cameras, strict=True)],
        pad_sequence([ids[0] for ids in words], batch_first=True),
        pad_sequence([mask[0] for mask in is_word], batch_first=True),
        joined(states),
        NoisyRows(joined(noise), joined(prefix), joined(pull), None if held[0] is None else joined(held)),
    )
