"""What a text model's folder says before its weights are read: its config, tokenizer and stop rules."""

import logging
from pathlib import Path

import torch
from transformers import GenerationConfig

from vlachunk.errors import CheckpointError
from vlachunk.models.linear import KERNELS
from vlachunk.models.pretrained import Decoder, load_decoder, read_model_config, reading
from vlachunk.text.tokenizer import Tokenizer

# Settings by which `transformers` would change even greedy tokens, with the values at which they do nothing.
_NOT_APPLIED = {
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}
_log = logging.getLogger("vlachunk")


class TextCheckpoint:
    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.folder, self._trust_remote_code = folder, trust_remote_code
        self.config = read_model_config(folder, trust_remote_code)
        self.tokenizer = Tokenizer(folder, trust_remote_code)
        with reading("generation config", folder):
            if (folder / "generation_config.json").is_file():
                self._generation = GenerationConfig.from_pretrained(folder)
            else:
                self._generation = GenerationConfig.from_model_config(self.config)
        stops = self._generation.eos_token_id
        self.stop_tokens = frozenset([stops] if isinstance(stops, int) else stops or ())
        self.repetition_penalty: float = self._generation.repetition_penalty or 1.0

    def load(self, device: torch.device, dtype: torch.dtype, kernel: str = KERNELS[0]) -> Decoder:
        return load_decoder(self.folder, self.config, device, dtype, self._trust_remote_code, kernel)

    def warn_of_settings_not_applied(self) -> None:
        settings = self._generation.to_dict()
        if names := [name for name, idle in _NOT_APPLIED.items() if settings.get(name) not in (None, idle)]:
            _log.warning("The generation config in %s sets %s, which is not applied.", self.folder, names)

    def require_same_vocabulary(self, draft: "TextCheckpoint") -> None:
        """Ids must mean the same tokens. The heads may differ in size, as they are often padded."""
        ours, theirs = self.tokenizer.vocabulary(), draft.tokenizer.vocabulary()
        if ours is None or theirs is None:
            size, draft_size = (each.config.get_text_config().vocab_size for each in (self, draft))
            if size == draft_size:
                return
            detail = f"it has {draft_size} ids against {size}, and there are not two tokenizers to compare"
        elif ours == theirs:
            return
        else:
            token = min(ours.items() ^ theirs.items(), key=lambda item: (item[1], item[0]))[0]
            detail = (
                f"the token {token!r} has the id {ours.get(token)} in the target and {theirs.get(token)} "
                f"in the draft, of {len(ours)} and {len(theirs)} tokens"
            )
        raise CheckpointError(
            f"The draft in {draft.folder} has another vocabulary than the target: {detail}. "
            'Use a draft of the same family, or "lookup".'
        )
