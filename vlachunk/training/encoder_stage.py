"""First stage: teach the observation encoder by regressing the chunk, far cheaper than decoding it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from vlachunk.models.devices import has_fast_bfloat16
from vlachunk.policies.native.config import PolicyConfig
from vlachunk.policies.native.network import ObservationEncoder, TokenReader
from vlachunk.training.dataset import Numbers, spread
from vlachunk.training.examples import MIN_STD, StateScale, Wordings, view_key
from vlachunk.training.store import Rows, Store

_TEXT_NOISE = 0.8  # of the embeddings' spread; it stands in for wordings that training lacks
_SIDE_LOSS_WEIGHT = 0.25
_VIEWS_FOR_STATISTICS = 256


class EncoderStage(nn.Module):
    def __init__(
        self, config: PolicyConfig, examples: Store, sample: Numbers, wordings: Wordings, device: torch.device
    ) -> None:
        super().__init__()
        self._config, self._examples, self._wordings, self._device = config, examples, wordings, device
        labels = sample.side_labels
        self._label_mean, self._label_std = map(
            torch.from_numpy, (labels.mean(0), labels.std(0).clip(MIN_STD))
        )
        self.encoder = ObservationEncoder(config)
        self._set_statistics(StateScale(sample.states))
        self.head = nn.Linear(config.architecture.feature_size, config.chunk_tokens + labels.shape[1])
        self.to(device)

    def loss(self, batch_size: int) -> Tensor:
        rows = self._examples.draw(batch_size)
        chunks = rows["tokens"].to(self._device) / (self._config.architecture.bins - 1) * 2 - 1
        labels = ((rows["side_labels"] - self._label_mean) / self._label_std).to(self._device)
        predicted = self.head(self._encode(rows, _TEXT_NOISE)) / 4
        predicted_chunks, predicted_labels = predicted.split([chunks.shape[1], labels.shape[1]], dim=1)
        loss = smooth_l1_loss(predicted_chunks, chunks, beta=0.02)
        if labels.numel():
            loss = loss + _SIDE_LOSS_WEIGHT * smooth_l1_loss(predicted_labels, labels, beta=0.05)
        return loss

    @torch.no_grad()
    def features(self, span: range) -> Rows:
        """These frames' `features`, each under a wording drawn for it, and their `tokens`."""
        torch.manual_seed(span.start)
        rows = self._examples.take(span)
        return {"features": self._encode(rows, 0.0).cpu().numpy(), "tokens": rows["tokens"].numpy()}

    def _encode(self, rows: dict[str, Tensor], text_noise: float) -> Tensor:
        device = self._device
        views = {name: rows[view_key(name)].to(device) for name in self._config.cameras}
        text = self._wordings.embeddings[self._wordings.draw(rows["task"])].to(device)
        text = text + text_noise * self.encoder.text_std * torch.randn_like(text)
        return self.encoder(views, rows["state"].to(device), text, fast=has_fast_bfloat16(device))

    @torch.no_grad()
    def _set_statistics(self, scale: StateScale) -> None:
        encoder, embeddings = self.encoder, self._wordings.embeddings
        encoder.state_mean.copy_(torch.from_numpy(scale.mean))
        encoder.state_std.copy_(torch.from_numpy(scale.std))
        encoder.text_mean.copy_(embeddings.mean(0))
        encoder.text_std.copy_(embeddings.std(0, correction=0).clamp(MIN_STD))
        # These weights get no gradient. Left at random, they would turn a still joint's jitter into noise.
        encoder.state_weights[:, torch.from_numpy(scale.is_still)] = 0
        for name, reader in zip(encoder.camera_names, encoder.cameras, strict=True):
            if isinstance(reader, TokenReader):
                rows = self._examples.take(spread(range(len(self._examples)), _VIEWS_FOR_STATISTICS))
                views = rows[view_key(name)].float()
                reader.mean.copy_(views.mean(0))
                reader.std.copy_(views.var(0, correction=0).mean(1, keepdim=True).sqrt().clamp(MIN_STD))
