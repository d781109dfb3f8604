"""First stage: teach the observation encoder by regressing the chunk, far cheaper than decoding it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss
from tqdm import tqdm

from vlachunk.policy.config import PolicyConfig
from vlachunk.policy.network import ObservationEncoder
from vlachunk.policy.sentences import SentenceEncoder
from vlachunk.training.fitting import has_fast_bfloat16
from vlachunk.training.frames import Frames

_OWN_WORDING_SHARE = 0.15
_TEXT_NOISE = 0.8  # of the embeddings' spread; it stands in for wordings that training lacks
_SIDE_LOSS_WEIGHT = 0.25
_MIN_STD = 1e-3


class Wordings:
    """Embeddings of each task and its paraphrases."""

    def __init__(self, frames: Frames, text_encoder: str) -> None:
        groups: Sequence[list[str]] = [frames.paraphrases.get(task) or [task] for task in frames.tasks]
        sentences = list(
            dict.fromkeys([*frames.tasks, *(sentence for group in groups for sentence in group)])
        )
        row = {sentence: index for index, sentence in enumerate(sentences)}
        self.embeddings = SentenceEncoder(text_encoder).embed_all(sentences)  # the tasks' own come first
        self._members = torch.tensor([row[sentence] for group in groups for sentence in group])
        self._sizes = torch.tensor([len(group) for group in groups])
        self._starts = self._sizes.cumsum(0) - self._sizes

    def draw(self, tasks: Tensor) -> Tensor:
        """A wording at random for each task index [B], as [B, text_size]."""
        other = self._members[self._starts[tasks] + (torch.rand(len(tasks)) * self._sizes[tasks]).long()]
        return self.embeddings[torch.where(torch.rand(len(tasks)) < _OWN_WORDING_SHARE, tasks, other)]


class EncoderStage(nn.Module):
    def __init__(
        self, config: PolicyConfig, frames: Frames, wordings: Wordings, tokens: Tensor, device: torch.device
    ) -> None:
        """`tokens`, [frames, chunk_tokens], are the answers."""
        super().__init__()
        self._frames, self._wordings, self._device = frames, wordings, device
        self._states, self._tasks = torch.from_numpy(frames.states), torch.from_numpy(frames.task_indices)
        self._chunks = tokens / (config.architecture.bins - 1) * 2 - 1
        labels = frames.side_labels
        self._side_labels = torch.from_numpy((labels - labels.mean(0)) / labels.std(0).clip(_MIN_STD))

        self.encoder = ObservationEncoder(config)
        self.encoder.state_mean.copy_(self._states.mean(0))
        self.encoder.state_std.copy_(self._states.std(0, correction=0).clamp(_MIN_STD))
        self.encoder.text_mean.copy_(wordings.embeddings.mean(0))
        self.encoder.text_std.copy_(wordings.embeddings.std(0, correction=0).clamp(_MIN_STD))
        self.head = nn.Linear(config.architecture.feature_size, config.chunk_tokens + labels.shape[1])
        self.to(device)

    def loss(self, batch_size: int) -> Tensor:
        indices = torch.randint(len(self._states), (batch_size,))
        chunks, labels = self._chunks[indices].to(self._device), self._side_labels[indices].to(self._device)
        predicted = self.head(self._encode(indices, _TEXT_NOISE)) / 4
        predicted_chunks, predicted_labels = predicted.split([chunks.shape[1], labels.shape[1]], dim=1)
        loss = smooth_l1_loss(predicted_chunks, chunks, beta=0.02)
        if labels.numel():
            loss = loss + _SIDE_LOSS_WEIGHT * smooth_l1_loss(predicted_labels, labels, beta=0.05)
        return loss

    @torch.no_grad()
    def features(self) -> Tensor:
        """Every frame encoded, under a wording drawn for it: [frames, feature_size]."""
        batches = torch.arange(len(self._states)).split(256)
        return torch.cat(
            [self._encode(indices, 0.0).cpu() for indices in tqdm(batches, "features", mininterval=1)]
        )

    def _encode(self, indices: Tensor, text_noise: float) -> Tensor:
        device = self._device
        images = {
            name: torch.from_numpy(pixels[indices.numpy()]).to(device)
            for name, pixels in self._frames.images.items()
        }
        text = self._wordings.draw(self._tasks[indices]).to(device)
        text = text + text_noise * self.encoder.text_std * torch.randn_like(text)
        return self.encoder(images, self._states[indices].to(device), text, fast=has_fast_bfloat16(device))
