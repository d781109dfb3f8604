"""An exported policy's sampler and model. The steps, the session and the audit are the full install's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from vlachunk.control.draft import DraftInput
from vlachunk.control.messages import RelativeCost
from vlachunk.policies.diffusion.sampler import DiffusionSampler
from vlachunk.policies.draft_inputs import Batch, RawFrameReader
from vlachunk.policies.engine import Batcher, SeededTurns
from vlachunk.policies.exported.format import DENOISE_FILE, ENCODE_FILE, IS_WORD, WORDS, ExportConfig
from vlachunk.policies.exported.graphs import Graph
from vlachunk.policies.exported.processors import Processors
from vlachunk.policies.layout import ChunkLayout, as_array
from vlachunk.policies.options import Options
from vlachunk.policies.sampling import AuditableSampler, NeedsSteps, Sampled, Sampling, metadata
from vlachunk.policies.schedules import EulerSchedule
from vlachunk.policies.session import ChunkActions, ChunkModel, Continuation, Prepared, RtcLimits
from vlachunk.types import Observation, Work

if TYPE_CHECKING:
    from torch import Tensor

PULLS = "pulls"  # [horizon + 1, delay + 1, rows, steps]: how hard real-time chunking guides each row
NOISY, TIMES, OUTPUT = "noisy", "times", "output"  # of the denoiser's graph

type Context = dict[str, np.ndarray] | np.ndarray
"""The encoder's outputs by name. A policy that takes no steps has its actions for a context."""


def draw_noise(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.standard_normal(shape).astype(np.float32)


class ExportedSampler(AuditableSampler):
    def __init__(
        self, folder: Path, config: ExportConfig, provider: str, depth: int | str, pulls: np.ndarray | None
    ) -> None:
        self._layout = config.layout.restored()
        self._pulls = pulls
        self._encode = Graph(config.path(folder, ENCODE_FILE), provider)
        self._denoise = Graph(config.path(folder, DENOISE_FILE), provider) if self._layout.schedule else None
        self.diffusion = DiffusionSampler(self.denoise, depth, "float32")
        self.draw_noise: Callable[[tuple[int, ...]], np.ndarray] = draw_noise

    @property
    def layout(self) -> ChunkLayout:
        return self._layout

    def sample(
        self,
        batch: Batch,
        first_rows: int = 0,
        needs_steps: NeedsSteps | None = None,
        **sampling: Unpack[Sampling],
    ) -> Iterator[Sampled]:
        layout = self._layout
        encoded = self._encode(batch)
        context: Context = encoded if layout.schedule else encoded["context_0"]
        is_needed = needs_steps(context) if needs_steps else True
        work = self.encoding_work(batch)
        if isinstance(context, np.ndarray):  # the chunk is made already, so it is given whatever the answer
            yield Sampled(context, metadata((*work, Work("pass"))))
        elif is_needed:
            noise = self.draw_noise((layout.noise_draws, 1, layout.rows, layout.size))
            if isinstance(layout.schedule, EulerSchedule):
                actions = self._integrate(layout.schedule, context, noise[0], sampling)
                passes = (Work("pass", layout.rows),) * layout.steps
            else:
                actions, passes = self.diffusion.sample(context, layout, noise)
            yield Sampled(actions, metadata(work + passes))

    def denoise(self, context: object, x: np.ndarray, t: np.ndarray) -> np.ndarray:
        assert self._denoise and isinstance(context, dict)
        parts = 1 if self._denoise.takes_batches(NOISY) else len(x)
        pairs = zip(np.split(x, parts), np.split(t, parts), strict=True)
        return np.concatenate([self._denoise(context | {NOISY: x, TIMES: t})[OUTPUT] for x, t in pairs])

    def as_chunk(self, guess: np.ndarray) -> np.ndarray:
        return guess[None, self._layout.executed]

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        self.diffusion.assume_cost(pass_cost, self._layout.rows)

    def _integrate(
        self, schedule: EulerSchedule, context: Context, sample: np.ndarray, sampling: Sampling
    ) -> np.ndarray:
        prefix = np.zeros_like(sample)
        pull = np.zeros((self._layout.rows, schedule.steps), np.float32)
        if (earlier := sampling.get("prev_chunk_left_over")) is not None and self._pulls is not None:
            horizon, joints = earlier.shape
            prefix[0, :horizon, :joints] = earlier
            pull = self._pulls[horizon, min(sampling["inference_delay"] or 0, horizon)]
        for step in range(schedule.steps):
            velocity = self.denoise(context, sample, np.array([schedule.time(step)], np.float32))
            sample = schedule.advance(step, sample, velocity, prefix, pull[:, step, None])
        return sample


@dataclass(frozen=True)
class EmbeddedWordsReader(RawFrameReader):
    """Reads the instruction as a flow policy's draft does: as the mean of its words' embeddings."""

    embeddings: np.ndarray  # [vocabulary, width]

    def inputs(self, batch: Batch) -> list[DraftInput]:
        words = self.embeddings[batch[WORDS][batch[IS_WORD]]].mean(0)
        return [seen._replace(words=words) for seen in super().inputs(batch)]


class ExportedModel(ChunkModel):
    sampler: ExportedSampler

    def __init__(self, folder: Path, config: ExportConfig, provider: str, options: Options) -> None:
        self.kind = config.policy_type
        self.spec = config.policy_spec(folder)
        self.is_lossy = options.is_lossy
        self.blend_ticks = options.blend_ticks
        self.ensemble_coefficient = config.ensemble_coefficient
        self._config = config
        self._provider = provider
        self._processors = Processors(folder, config, self.spec)
        depth = 0 if options.decoding == "plain" else options.depth
        self.sampler = ExportedSampler(folder, config, provider, depth, self._processors.arrays.get(PULLS))

    @property
    def rtc_limits(self) -> RtcLimits | None:
        return self._config.rtc_limits

    @property
    def backend_names(self) -> str:
        return f"ONNX Runtime ({self._provider})"

    def prepare(self, observation: Observation, task: str, continuation: Continuation | None) -> Prepared:
        batch = self._processors.batch(observation, task)
        anchor = self._processors.anchor(observation)
        return Prepared(batch, self.sampling(continuation, anchor), anchor)

    def sampling(self, continuation: Continuation | None, anchor: np.ndarray | None) -> Sampling:
        if continuation is None:
            return {}
        rest, in_robot_units = map(continuation.steering_rows, continuation.rest)
        rest = rest if anchor is None else self._processors.to_policy(in_robot_units, anchor)
        return {"inference_delay": continuation.delay, "prev_chunk_left_over": rest}

    def postprocess(self, actions: "Tensor | np.ndarray", anchor: np.ndarray | None) -> ChunkActions:
        rows = as_array(actions)[0, : self._config.execution_steps, : self.spec.action_size]
        return ChunkActions(rows, self._processors.to_robot(rows, anchor))

    def batcher(self, limit: int | None) -> Batcher:
        return SeededTurns(lambda seed: np.random.seed(seed % 2**32))
