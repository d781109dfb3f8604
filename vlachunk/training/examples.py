"""A dataset as `train` draws from it: views as the network takes them, tokens, and wordings."""

from collections.abc import Callable, Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from vlachunk.models.devices import has_fast_bfloat16
from vlachunk.policies.native.action_tokens import ActionTokenizer
from vlachunk.policies.native.backbone import Backbone
from vlachunk.policies.native.config import PolicyConfig
from vlachunk.policies.native.inputs import read_observation, resized
from vlachunk.policies.native.outliers import fences
from vlachunk.training.dataset import Dataset, spans
from vlachunk.training.store import Rows, Store, build_store
from vlachunk.training.team import Team

MIN_STD = 1e-3
_SHARD_FRAMES, _SEEN_AT_ONCE = 256, 16
_OWN_WORDING_SHARE = 0.15


def view_key(camera: str) -> str:
    return f"view.{camera}"


class Wordings:
    """Each task and its paraphrases."""

    def __init__(self, dataset: Dataset, embed_all: Callable[[Sequence[str]], Tensor]) -> None:
        groups = [dataset.paraphrases.get(task) or [task] for task in dataset.tasks]
        self.sentences = list(dict.fromkeys([*dataset.tasks, *(each for group in groups for each in group)]))
        row = {sentence: index for index, sentence in enumerate(self.sentences)}
        self.embeddings = embed_all(self.sentences).cpu()  # the tasks' own come first
        self._members = torch.tensor([row[sentence] for group in groups for sentence in group])
        self._sizes = torch.tensor([len(group) for group in groups])
        self._starts = self._sizes.cumsum(0) - self._sizes

    def draw(self, tasks: Tensor) -> Tensor:
        """A wording at random for each task index [B], as indices of `sentences`."""
        other = self._members[self._starts[tasks] + (torch.rand(len(tasks)) * self._sizes[tasks]).long()]
        return torch.where(torch.rand(len(tasks)) < _OWN_WORDING_SHARE, tasks, other)


class StateScale:
    """The state's statistics, bar its outliers."""

    def __init__(self, states: np.ndarray) -> None:
        self._low, self._high = fences(states)
        usual = np.where((self._low <= states) & (states <= self._high), states.astype(np.float64), np.nan)
        self.mean, std = (each(usual, axis=0).astype(np.float32) for each in (np.nanmean, np.nanstd))
        self.std, self.is_still = std.clip(MIN_STD), std < MIN_STD

    def tamed(self, states: np.ndarray) -> np.ndarray:
        return np.where(self.is_still, self.mean, states.clip(self._low, self._high))


def store_examples(
    team: Team,
    dataset: Dataset,
    config: PolicyConfig,
    tokenizer: ActionTokenizer,
    backbone: Backbone | None,
    key: str,
) -> Store:
    """Rows of `state`, `tokens`, `side_labels`, `task` and each camera's `view_key`."""
    scale = StateScale(dataset.sample.states)

    @torch.no_grad()
    def views(images: list[np.ndarray]) -> np.ndarray:
        pixels = np.stack([resized(image, config.architecture) for image in images])
        if backbone is None:
            return pixels
        seen = backbone.see(torch.from_numpy(pixels).to(team.device), has_fast_bfloat16(team.device))
        return seen.half().cpu().numpy()

    def compute(span: range) -> Rows:
        numbers = dataset.numbers(span)
        frames = (read_observation(observation, config)[0] for observation, _ in dataset.requests(span))
        parts = [
            {name: views([frame[name] for frame in some]) for name in config.cameras}
            for some in batched(frames, _SEEN_AT_ONCE)
        ]
        return {
            "state": scale.tamed(numbers.states),
            "tokens": tokenizer.encode(numbers.chunks, numbers.states).astype(np.int16),
            "side_labels": numbers.side_labels,
            "task": numbers.tasks,
            **{view_key(name): np.concatenate([part[name] for part in parts]) for name in config.cameras},
        }

    return build_store(team, "frames", key, spans(dataset.count, _SHARD_FRAMES), compute)
