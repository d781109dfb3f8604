"""What a policy type must provide to run on our stages, and the models that are made from it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, fields
from pathlib import Path
from typing import ClassVar, Self

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import PreTrainedPolicy
from torch import Tensor

from vlachunk.models.kernels.backend import Backend
from vlachunk.policies.layout import ChunkLayout
from vlachunk.policies.lerobot.model import LeRobotModel
from vlachunk.policies.lerobot.sampler import LeRobotSampler, StagedSampler
from vlachunk.policies.lerobot.weights import UnsupportedModelError, WeightConverter
from vlachunk.policies.options import Options
from vlachunk.policies.sampling import Sampler, Sampling
from vlachunk.policies.stages import Stages, TensorBatch
from vlachunk.spec import Shape

_FOR_TRAINING = ("optimizer_", "scheduler_", "time_sampling_", "compile_", "train_", "freeze_", "gradient_")
_COMMON_SETTINGS = tuple(field.name for field in fields(PreTrainedConfig))

type Cameras = Mapping[str, Shape]
"""Frame sizes [H, W, ...], by the policy's keys."""
type BuildSampler = Callable[[Cameras], StagedSampler]


class Adapter:
    """Wraps one policy object. A subclass builds our stages from its weights."""

    # Those that the stages follow, or that only LeRobot's own processors and queues read.
    settings: ClassVar[tuple[str, ...]] = (*_COMMON_SETTINGS, "n_action_steps", "normalization_mapping")
    read_at_each_chunk: ClassVar[tuple[str, ...]] = ("n_action_steps",)
    # Parts of the names of the weights that the stages do not copy.
    uncopied_weights: ClassVar[tuple[str, ...]] = ()
    # False if LeRobot may edit the file's tensors as it loads them.
    stores_parameters_as_they_are: ClassVar[bool] = True

    def __init__(self, policy: PreTrainedPolicy, options: Options | None = None) -> None:
        self.policy = policy
        self.options = options or Options()

    @property
    def config(self) -> PreTrainedConfig:
        return self.policy.config

    @property
    def device(self) -> torch.device:
        return next(self.policy.parameters()).device

    @property
    def layout(self) -> ChunkLayout:
        """The shape and schedule of a chunk, by the policy's present settings."""
        raise NotImplementedError

    def build(self, converter: WeightConverter, fixed_shapes: bool) -> StagedSampler:
        """Convert the weights. With `fixed_shapes`, which needs CUDA, each stage is a graph."""
        raise NotImplementedError

    def inputs(self, batch: TensorBatch, sampling: Sampling) -> TensorBatch | None:
        """Return a user's own batch as the stages take it, or None if only LeRobot's code can read it.

        It stands for the start of `predict_action_chunk`, and has the same effects on the policy.
        """
        raise NotImplementedError

    @contextmanager
    def trial(self, cameras: Cameras) -> Iterator[tuple[TensorBatch, Sampling]]:
        """Yield arguments for `predict_action_chunk`, on which to compare the stages with LeRobot's code."""
        yield self.trial_batch(cameras), {}

    def trial_batch(self, cameras: Cameras, *leading: int) -> TensorBatch:
        """Return a random value [1, *leading, ...] for each of the policy's inputs."""
        rng = torch.Generator().manual_seed(0)
        features = self.config.input_features
        shapes = {key: features[key].shape for key in features.keys() - self.config.image_features.keys()}
        shapes |= {key: (3, *shape[:2]) for key, shape in cameras.items()}
        return {
            key: torch.rand(1, *leading, *shapes[key], generator=rng).to(self.device)
            for key in sorted(shapes)
        }

    def word_embeddings(self, sampler: StagedSampler) -> Tensor | None:
        """Return the table [vocabulary, width] by which its draft reads the instruction, if it has one."""
        return None

    def rtc_pull(self, delay: int, horizon: int) -> Tensor:
        """Return how hard real-time chunking guides each row at each step, [rows, steps]."""
        raise NotImplementedError

    def cast(self, dtype: torch.dtype) -> None:
        """Make LeRobot's code run in this precision, where the config's `dtype` does not."""

    def bypassed_queue(self) -> deque[Tensor] | None:
        """Return `select_action`'s queue, if that fills it without calling `predict_action_chunk`."""
        return None

    def plain_model(self, folder: Path) -> "PlainModel":
        return PlainModel(folder, self)

    def plain_sampler(self, lerobot_sampler: LeRobotSampler) -> Sampler:
        """Return LeRobot's own code, with its work listed as that of our stages is."""
        return lerobot_sampler

    def tuned_model(self, folder: Path, build: BuildSampler) -> LeRobotModel:
        return TunedModel(folder, self, build)

    def fixed_settings(self) -> list[tuple[str, str]]:
        """List the settings that the stages are built and checked for."""
        # The rest of LeRobot's common settings say where the policy came from.
        skipped = {*_COMMON_SETTINGS, *self.read_at_each_chunk} - {"input_features", "output_features"}
        names = (field.name for field in fields(self.config) if field.name not in skipped)
        return [(name, repr(getattr(self.config, name))) for name in names]

    def require_known_settings(self) -> None:
        for field in fields(self.config):
            default = field.default if field.default_factory is MISSING else field.default_factory()
            is_known = field.name in self.settings or field.name.startswith(_FOR_TRAINING)
            if not is_known and (value := getattr(self.config, field.name)) != default:
                raise UnsupportedModelError(f"the engine does not know the setting {field.name}={value!r}")


class TunedSampler[AdapterStages: Stages](StagedSampler):
    """Samples from the stages that an adapter built."""

    def __init__(self, adapter: Adapter, stages: AdapterStages, backends: Sequence[Backend]) -> None:
        self.adapter = adapter
        self._stages = stages
        self._backends = backends

    @property
    def stages(self) -> AdapterStages:
        return self._stages

    @property
    def layout(self) -> ChunkLayout:
        return self.adapter.layout

    @property
    def backends(self) -> Sequence[Backend]:
        return self._backends


class PlainModel(LeRobotModel):
    """A type that has stages of ours, on LeRobot's own code."""

    def __init__(self, folder: Path, adapter: Adapter, device: str | None = None) -> None:
        super().__init__(folder, adapter.policy, adapter.options, device)
        self.adapter = adapter
        assert isinstance(self.sampler, LeRobotSampler)
        self.sampler = adapter.plain_sampler(self.sampler)


class TunedModel(LeRobotModel):
    """A policy on our stages, which hold the only copy of its weights."""

    sampler: StagedSampler

    def __init__(
        self, folder: Path, adapter: Adapter, build: BuildSampler, device: str | None = None
    ) -> None:
        super().__init__(folder, adapter.policy, adapter.options, device)
        self.adapter = adapter
        self.sampler = build({key: self.spec.cameras[name] for name, key in self.camera_keys.items()})

    def for_a_session(self) -> Self:
        """Return this model, since our stages remember nothing between chunks."""
        return self
