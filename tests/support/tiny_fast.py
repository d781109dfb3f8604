"""A small FAST tokenizer. As the real one does, it travels with a checkpoint as code of its own."""

import json
import shutil
from pathlib import Path

import numpy as np
from scipy.fft import dct
from tokenizers import Tokenizer, decoders, models, trainers
from transformers import PreTrainedTokenizerFast

VOCABULARY = 24


class FastProcessor:
    scale, min_token = 1.0, -40

    def __init__(self, bpe_tokenizer):
        self.bpe_tokenizer = bpe_tokenizer

    def __call__(self, chunks):
        return self.bpe_tokenizer(self.letters(chunks))["input_ids"]

    @classmethod
    def letters(cls, chunks):
        """Each chunk's rounded frequencies, the lowest first."""
        rounded = np.rint(cls.scale * dct(np.asarray(chunks), axis=1, norm="ortho")).astype(int)
        return ["".join(map(chr, chunk.flatten() - cls.min_token)) for chunk in rounded]

    @classmethod
    def fit(cls, chunks):
        tokenizer = Tokenizer(models.BPE())
        tokenizer.decoder = decoders.Fuse()
        trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False)
        tokenizer.train_from_iterator(cls.letters(chunks), trainer)
        return cls(PreTrainedTokenizerFast(tokenizer_object=tokenizer, clean_up_tokenization_spaces=False))

    def save_pretrained(self, folder):
        self.bpe_tokenizer.save_pretrained(Path(folder, "bpe"))
        shutil.copyfile(__file__, Path(folder, "tiny_fast.py"))
        settings = {"auto_map": {"AutoProcessor": "tiny_fast.FastProcessor"}}
        Path(folder, "processor_config.json").write_text(json.dumps(settings))

    @classmethod
    def from_pretrained(cls, folder, **_):
        return cls(PreTrainedTokenizerFast.from_pretrained(Path(folder, "bpe")))

    @classmethod
    def register_for_auto_class(cls):
        pass
