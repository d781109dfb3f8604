"""Instructions as embeddings from a frozen, pretrained sentence encoder."""

import logging
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from vlachunk.errors import VlachunkError

_BATCH = 256
_REMEMBERED = 1024


class SentenceEncoder:
    """Loads its model only for an instruction whose embedding is not `stored`."""

    def __init__(self, model_id: str, stored: Mapping[str, Tensor] | None = None) -> None:
        self._model_id = str(Path(model_id).expanduser()) if model_id.startswith("~") else model_id
        self._stored = stored or {}
        self._loaded: tuple[Any, Any] | None = None
        self._failure: str | None = None
        self._embed_new = lru_cache(_REMEMBERED)(lambda sentence: self.embed_all([sentence])[0])

    def embed(self, sentence: str) -> Tensor:
        return self._stored[sentence] if sentence in self._stored else self._embed_new(sentence)

    def load_now_or_never(self) -> None:
        """For a server, where waiting for the Hub on one robot's behalf would stall the others."""
        try:
            self.embed_all(["Go."])
        except VlachunkError as error:
            self._failure = str(error)
            logging.getLogger("vlachunk").warning(f"Only the stored wordings will be served. {error}")

    @torch.no_grad()
    def embed_all(self, sentences: Sequence[str]) -> Tensor:
        """float32 [n, 2 * width]: the last layer's mean over tokens, then the first layer's maximum.

        The mean is the usual sentence embedding, but it barely tells near-antonyms such as "left" and
        "right" apart. The early maximum keeps each word distinct, however long the sentence is.
        """
        tokenizer, model = self._loaded = self._loaded or self._load()
        embeddings = []
        for start in range(0, len(sentences), _BATCH):
            batch = list(sentences[start : start + _BATCH])
            inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
            layers = model(**inputs, output_hidden_states=True).hidden_states
            padding = inputs["attention_mask"][..., None] == 0
            meaning = layers[-1].masked_fill(padding, 0).sum(1)
            words = layers[1].masked_fill(padding, -torch.inf).amax(1)
            embeddings.append(torch.cat([normalize(meaning), normalize(words)], dim=1))
        return torch.cat(embeddings).float()

    def _load(self) -> tuple[Any, Any]:
        if self._failure:
            raise VlachunkError(self._failure)
        from transformers import AutoModel, AutoTokenizer

        try:
            return (
                AutoTokenizer.from_pretrained(self._model_id, trust_remote_code=False),
                AutoModel.from_pretrained(
                    self._model_id, trust_remote_code=False, use_safetensors=True
                ).eval(),
            )
        except Exception as error:  # the Hub's client and transformers share no base class
            example = (
                f" Or use a stored wording, such as {next(iter(self._stored))!r}" if self._stored else ""
            )
            raise VlachunkError(
                f"A new wording needs the sentence encoder {self._model_id}, which did not load. "
                f"Connect to the Hugging Face Hub once.{example} The cause: {error}"
            ) from error
