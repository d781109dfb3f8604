"""A vlachunk checkpoint behind LeRobot's policy interface."""

import shutil
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, Self

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import ChunkPolicySpec, ExecutionMode, PreTrainedPolicy
from torch import Tensor

from vlachunk.errors import InputError
from vlachunk.lerobot_plugin.configuration_vlachunk import VlachunkConfig, refuse_training
from vlachunk.policies.draft_inputs import Batch
from vlachunk.policies.folders import find_policy
from vlachunk.policies.loading import load_policy
from vlachunk.spec import REPLAN_TICKS
from vlachunk.types import IMAGE_PREFIX, STATE, Observation


class VlachunkPolicy(PreTrainedPolicy):
    config_class = VlachunkConfig
    name = "vlachunk"

    def __init__(self, config: VlachunkConfig, folder: Path | None = None, **_: object) -> None:
        super().__init__(config)
        self._folder = folder or refuse_training()
        self._policy = load_policy(
            self._folder,
            config.decoding,
            tolerance=config.tolerance,
            device=config.device,
            dtype=config.dtype or "float32",
            depth="dynamic" if config.depth is None else config.depth,
        )
        for instruction in config.settings["instructions"][:1]:
            self._policy.warm_up(instruction)
        self._action_queue: deque[Tensor] = deque()

    @classmethod
    def from_pretrained(
        cls,
        pretrained_name_or_path: str | Path,
        *,
        config: VlachunkConfig | None = None,
        revision: str | None = None,
        **_: object,
    ) -> Self:
        folder = find_policy(str(pretrained_name_or_path), revision)
        return cls(config or PreTrainedConfig.from_pretrained(folder), folder).eval()

    def _save_pretrained(self, save_directory: Path) -> None:
        if save_directory.resolve() != self._folder.resolve():
            shutil.copytree(self._folder, save_directory, dirs_exist_ok=True)

    def reset(self) -> None:
        self._action_queue.clear()

    def supports_rtc(self) -> bool:
        """Return True, so that LeRobot skips the rows whose ticks have passed."""
        return True

    def chunk_inference_spec(self) -> ChunkPolicySpec:
        steps = self.config.chunk_size
        modes = (ExecutionMode.CHUNK, ExecutionMode.RTC_GUIDED)
        return ChunkPolicySpec(steps, self.config.n_action_steps or steps, modes)

    def predict_action_chunk(
        self, batch: Batch, inference_delay: int = 0, prev_chunk_left_over: Tensor | None = None
    ) -> Tensor:
        """Return the actions [batch, steps, joints]."""
        committed = None
        if inference_delay and prev_chunk_left_over is not None:
            committed = prev_chunk_left_over[:inference_delay].cpu().numpy()
        chunks = [self._policy.predict(*request, committed).actions for request in split_batch(batch)]
        return torch.from_numpy(np.stack(chunks))

    def select_action(self, batch: Batch) -> Tensor:
        if not self._action_queue:
            steps = self.config.n_action_steps or REPLAN_TICKS
            self._action_queue.extend(self.predict_action_chunk(batch)[:, :steps].unbind(1))
        return self._action_queue.popleft()

    def forward(self, batch: Batch) -> NoReturn:
        refuse_training()

    def get_optim_params(self) -> NoReturn:
        refuse_training()


def split_batch(batch: Batch) -> Iterator[tuple[Observation, str]]:
    """Yield each row's observation and instruction."""
    if STATE not in batch:
        raise InputError(f"The batch lacks {STATE!r}; it has {list(batch)}.")
    states = batch[STATE].float().cpu().numpy()
    tasks = batch.get("task") or ""
    keys = [key for key in batch if key.startswith(IMAGE_PREFIX) and batch[key].ndim == 4]
    cameras = {key.removeprefix(IMAGE_PREFIX): _frames(key, batch[key]) for key in keys}
    for row, state in enumerate(states):
        observation = {"pixels": {name: frames[row] for name, frames in cameras.items()}, "agent_pos": state}
        yield observation, tasks if isinstance(tasks, str) else tasks[row]


def _frames(key: str, images: Tensor) -> np.ndarray:
    """Convert images [batch, 3, H, W] back to the camera's own bytes, [batch, H, W, 3]."""
    if images.dtype != torch.uint8:
        if not ((images >= 0) & (images <= 1)).all():
            raise InputError(f"{key} must be uint8, or floats from 0 to 1, but reaches {images.max():g}.")
        images = (images.float() * 255).round().to(torch.uint8)
    return images.permute(0, 2, 3, 1).cpu().numpy()
