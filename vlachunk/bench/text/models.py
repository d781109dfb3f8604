"""What the parts of the text benchmark share: the models, the prompts, and interleaved timing."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from vlachunk.bench.timer import interleave
from vlachunk.files import bundled
from vlachunk.models.pretrained import Decoder
from vlachunk.speculation.depth import DYNAMIC
from vlachunk.text.checkpoint import TextCheckpoint
from vlachunk.text.model import TextModel
from vlachunk.text.speculator import Speculator

type Run = Iterator[tuple[int, list[int]]]
"""A generation in progress, which yields a row and its new tokens."""


@dataclass
class Timed:
    seconds: float = 0.0
    outputs: dict[int, list[int]] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.outputs.values()))


@dataclass(frozen=True)
class ModelPair:
    checkpoint: TextCheckpoint
    target: Decoder
    draft: Decoder
    max_new_tokens: int
    order: random.Random

    def prompts(self, kind: str) -> list[list[int]]:
        """Of the kind "prose", "code", "edit", or "prose and code"."""
        texts = yaml.safe_load(bundled("configs", "bench", "text_prompts.yaml").read_bytes())
        edit = texts["edit"]
        texts["edit"] = [
            f"{ask}\n\n{passage}" for ask in edit["instructions"] for passage in edit["passages"]
        ]
        texts["prose and code"] = [
            t for pair in zip(texts["prose"], texts["code"], strict=True) for t in pair
        ]
        tokenizer = self.checkpoint.tokenizer
        return [tokenizer.encode(text, tokenizer.has_chat_template, None) for text in texts[kind]]

    def run(
        self, prompts: Sequence[list[int]], draft: Decoder | str | None, depth: int | str = DYNAMIC
    ) -> Run:
        """Passes are timed here, as at load, but nothing is known yet of the draft's acceptance."""
        model = TextModel(self.checkpoint, Speculator(self.target, draft, depth))

        def pieces() -> Run:
            for piece in model.stream(prompts, self.max_new_tokens):
                yield piece.row, piece.tokens

        return pieces()

    def interleave(self, runs: Mapping[str, Run]) -> dict[str, Timed]:
        """The run that has written least goes next."""
        timed = {}
        for name, timings in interleave(runs, self.order, size=lambda piece: len(piece[1])).items():
            timed[name] = Timed(sum(timings.ms) / 1000)
            for row, tokens in timings.results:
                timed[name].outputs.setdefault(row, []).extend(tokens)
        return timed

    def compare(
        self, groups: Sequence[Sequence[list[int]]], timings: Sequence[dict[str, Timed]], reference: str
    ) -> list[dict[str, Any]]:
        """A row for each mode, over batches of prompts and their timings, against the mode `reference`."""
        rows = []
        for mode in timings[0]:
            differences = [
                self._difference(prompt, timed[reference].outputs[row], timed[mode].outputs[row])
                for prompts, timed in zip(groups, timings, strict=True)
                for row, prompt in enumerate(prompts)
                if timed[reference].outputs[row] != timed[mode].outputs[row]
            ]
            tokens = sum(timed[mode].tokens for timed in timings)
            rows.append(
                {
                    "mode": mode,
                    "sequences": sum(map(len, groups)),
                    "tokens": tokens,
                    "tokens_per_s": tokens / sum(timed[mode].seconds for timed in timings),
                    "differences": differences,
                }
            )
        return rows

    def _difference(self, prompt: list[int], expected: list[int], found: list[int]) -> dict[str, Any]:
        """Where two outputs part, and how far apart the target's logits for their two tokens are there."""
        position = next((i for i, (a, b) in enumerate(zip(expected, found, strict=False)) if a != b), None)
        if position is None:
            return {"position": min(len(expected), len(found)), "logit_gap": None}
        text = [*prompt, *expected[:position]]
        logits = self.target.target(1, len(text)).score([0], [text], [1])[0][0][0]
        return {
            "position": position,
            "logit_gap": abs(float(logits[expected[position]] - logits[found[position]])),
        }


def format_differences(rows: Sequence[dict[str, Any]], reference: str) -> str:
    gaps = [difference["logit_gap"] for row in rows for difference in row["differences"]]
    total = sum(row["sequences"] for row in rows)
    if not gaps:
        return f"All {total} outputs have the tokens of {reference}."
    shown = ", ".join("a different length" if gap is None else f"{gap:.1e}" for gap in gaps)
    return f"{len(gaps)} of {total} outputs leave {reference}, at these logit gaps: {shown}."
