"""`vlachunk bench --text`: one sequence beside `transformers`, batches, a long text, and a pass's cost."""

import random
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, cycle, islice, product
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from vlachunk.bench.pass_cost import format_pass_costs
from vlachunk.bench.timer import begin_results, interleave, median_ms, peak_memory_bytes
from vlachunk.errors import require_choice
from vlachunk.files import Fields, Json, atomic_file, bundled, make_folder, write_json
from vlachunk.models.devices import resolve_device, resolve_dtype
from vlachunk.models.linear import KERNELS
from vlachunk.models.pretrained import (
    Decoder,
    TransformersTarget,
    choose_mode,
    load_transformers,
    probe_logits,
)
from vlachunk.settings import parse_yaml
from vlachunk.speculation.acceptance import DYNAMIC
from vlachunk.speculation.depth import time_pass_s
from vlachunk.speculation.types import Target
from vlachunk.tables import format_rows, format_table
from vlachunk.text.checkpoint import TextCheckpoint, find_text_model
from vlachunk.text.drafts import LOOKUP, Speculator
from vlachunk.text.model import TextModel

type TextRun = Iterator[tuple[int, list[int]]]
"""A generation in progress, which yields a row and its new tokens."""
KINDS = ("prose", "code", "edit")
_REFERENCE = "transformers, plain"
_PROMPT_LOOKUP_TOKENS = 10
_PASS_TOKENS = (1, 2, 3, 4, 6, 7, 8, 12, 16, 32, 64)
_CACHED_TOKENS = 64
_SWEEPS = 3
# For each kind of prompt: the drafts, and each one's depths.
_TRIALS: dict[str, dict[str, tuple[int | str, ...]]] = {
    "prose and code": {"draft model": (1, 2, 5, DYNAMIC), "useless draft": (1, DYNAMIC)},
    "edit": {"lookup": (2, 5, 11, DYNAMIC)},
}
_MIN_SEQUENCES = 4  # a smaller batch is run on several sets of prompts
_LONG_TOKENS = 2000
_NEW_TOKENS = 24


def run_text_benchmarks(options: Namespace, settings: Json, parts: Collection[str]) -> None:
    require_choice("kernel", settings["kernel"], KERNELS)
    device = resolve_device(options.device)
    dtype = resolve_dtype(options.dtype)
    path = make_folder(options.out) / "text_bench.json"
    torch.set_num_threads(options.threads or torch.get_num_threads())
    target = find_text_model(settings["model"])
    draft = find_text_model(settings["draft"], role="draft")
    target.require_same_vocabulary(draft)
    decoders = [checkpoint.load(device, dtype, settings["kernel"]) for checkpoint in (target, draft)]
    order = random.Random(options.seed)
    pair = ModelPair(target, decoders[0], decoders[1], settings["max_new_tokens"], order)

    title = f"{Path(settings['model']).name}, {options.dtype}"
    ran = {"dtype": options.dtype, "seed": options.seed, "backend": pair.target.backend}
    results: Json = begin_results("vlachunk.text_bench", device, settings | ran)

    def record[Result](part: str, result: Result, show: Callable[[Result], str]) -> None:
        results[part] = result
        write_json(path, results)  # a later part that fails loses nothing
        print(show(result), end="\n\n", flush=True)

    if "length" in parts:
        record("length", benchmark_length(pair, dtype), format_length)
    if "batch" in parts:
        record("batch", benchmark_batches(pair, settings["batches"]), format_batches)
        plot_batches(results["batch"], title, options.out / "batch_speed_up.png")
    if "speed" in parts or "cost" in parts:
        peer = load_transformers(target.folder, device, dtype)
    if "speed" in parts:
        peer_draft = load_transformers(draft.folder, device, dtype)
        record("speed", benchmark_speed(pair, peer, peer_draft, settings["prompts"]), format_speed)
    if "cost" in parts:
        record("cost", benchmark_pass_cost(pair, peer), format_pass_costs)
        plot_pass_cost(results["cost"], title, options.out / "pass_cost.png")
    print(f"Wrote {path}")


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
        """Return the token ids of the prompts of one kind: "prose", "code", "edit", or "prose and code"."""
        texts = parse_yaml(bundled("configs", "bench", "text_prompts.yaml").read_bytes())
        edit = texts["edit"]
        asks = product(edit["instructions"], edit["passages"])
        texts["edit"] = [f"{ask}\n\n{passage}" for ask, passage in asks]
        texts["prose and code"] = list(chain.from_iterable(zip(texts["prose"], texts["code"], strict=True)))
        tokenizer = self.checkpoint.tokenizer
        return [tokenizer.encode(text, tokenizer.has_chat_template, None) for text in texts[kind]]

    def run(
        self, prompts: Sequence[list[int]], draft: Decoder | str | None, depth: int | str = DYNAMIC
    ) -> TextRun:
        """Start a generation. Passes are timed now, as at load. The acceptance rate is still unknown."""
        model = TextModel(self.checkpoint, Speculator(self.target, draft, depth))

        def pieces() -> TextRun:
            for piece in model.stream(prompts, self.max_new_tokens):
                yield piece.row, piece.tokens

        return pieces()

    def interleave(self, runs: Mapping[str, TextRun]) -> dict[str, Timed]:
        """Time the runs in turns. The one that has written least goes next."""
        timed = {}
        for name, timings in interleave(runs, self.order, size=lambda piece: len(piece[1])).items():
            timed[name] = Timed(sum(timings.ms) / 1000)
            for row, tokens in timings.results:
                timed[name].outputs.setdefault(row, []).extend(tokens)
        return timed

    def compare(
        self, groups: Sequence[Sequence[list[int]]], timings: Sequence[dict[str, Timed]], reference: str
    ) -> list[Json]:
        """Return a row for each mode, with its speed and where its outputs leave those of `reference`."""
        rows = []
        for mode in timings[0]:
            differences = [
                self._difference(prompt, timed[reference].outputs[row], timed[mode].outputs[row])
                for prompts, timed in zip(groups, timings, strict=True)
                for row, prompt in enumerate(prompts)
                if timed[reference].outputs[row] != timed[mode].outputs[row]
            ]
            tokens = sum(timed[mode].tokens for timed in timings)
            seconds = sum(timed[mode].seconds for timed in timings)
            counts = {"mode": mode, "sequences": sum(map(len, groups)), "tokens": tokens}
            rows.append(counts | {"tokens_per_s": tokens / seconds, "differences": differences})
        return rows

    def _difference(self, prompt: list[int], expected: list[int], found: list[int]) -> Fields:
        """Return where two outputs first differ, and the gap between the target's logits for those tokens."""
        position = next((i for i, (a, b) in enumerate(zip(expected, found, strict=False)) if a != b), None)
        if position is None:
            return {"position": min(len(expected), len(found)), "logit_gap": None}
        text = [*prompt, *expected[:position]]
        logits = self.target.target(1, len(text)).score([0], [text], [1])[0][0][0]
        gap = abs(float(logits[expected[position]] - logits[found[position]]))
        return {"position": position, "logit_gap": gap}


def format_differences(rows: Sequence[Json], reference: str) -> str:
    gaps = [difference["logit_gap"] for row in rows for difference in row["differences"]]
    total = sum(row["sequences"] for row in rows)
    if not gaps:
        return f"All {total} outputs have the tokens of {reference}."
    shown = ", ".join("a different length" if gap is None else f"{gap:.1e}" for gap in gaps)
    return f"{len(gaps)} of {total} outputs leave {reference}, at these logit gaps: {shown}."


def benchmark_speed(
    pair: ModelPair, peer: PreTrainedModel, peer_draft: PreTrainedModel, count: int
) -> list[Json]:
    """Time the first `count` prompts of each kind, from their ids to their last tokens."""
    peer_modes: dict[str, Fields] = {
        _REFERENCE: {},
        "transformers, assisted": {"assistant_model": peer_draft},
        "transformers, prompt lookup": {"prompt_lookup_num_tokens": _PROMPT_LOOKUP_TOKENS},
    }
    drafts = {"plain": None, "draft model": pair.draft, "lookup": LOOKUP}
    for settings in peer_modes.values():
        list(_peer_run(peer, [0] * 4, 2, settings))  # warms up

    rows = []
    for kind in KINDS:
        groups = [[prompt] for prompt in pair.prompts(kind)[:count]]
        timings = []
        for group in tqdm(groups, kind, unit="prompt", leave=False):
            run_peer = partial(_peer_run, peer, group[0], pair.max_new_tokens)
            theirs = {mode: run_peer(settings) for mode, settings in peer_modes.items()}
            ours = {mode: pair.run(group, draft) for mode, draft in drafts.items()}
            timings.append(pair.interleave(theirs | ours))
        compared = pair.compare(groups, timings, _REFERENCE)
        speeds = {row["mode"]: row["tokens_per_s"] for row in compared}
        best_peer = max(speeds[mode] for mode in peer_modes)
        for row in compared:
            row["against_plain"] = row["tokens_per_s"] / speeds["plain"]
            row["against_best_transformers"] = row["tokens_per_s"] / best_peer
            rows.append({"prompts": kind, **row})
    return rows


def format_speed(rows: list[Json]) -> str:
    columns = {
        "prompts, mode": "{prompts}, {mode}",
        "tokens": "{tokens}",
        "tokens/s": "{tokens_per_s:.2f}",
        "against plain": "{against_plain:.2f}x",
        "against transformers' best": "{against_best_transformers:.2f}x",
    }
    others = [row for row in rows if row["mode"] != _REFERENCE]
    return f"{format_rows(rows, columns)}\n{format_differences(others, 'plain transformers')}"


def benchmark_pass_cost(pair: ModelPair, peer: PreTrainedModel) -> list[Json]:
    """Return the median ms of a pass for each token count."""
    targets = {
        "vlachunk": pair.target.target(1, _CACHED_TOKENS + max(_PASS_TOKENS)),
        "transformers": TransformersTarget(peer, 1, choose_mode(peer, probe_logits(peer)) or "uncached"),
    }
    for target in targets.values():
        target.score([0], [[0] * _CACHED_TOKENS], [1])
    keys = product(targets, _PASS_TOKENS)
    passes = {(name, n): partial(time_pass_s, targets[name], n, _CACHED_TOKENS) for name, n in keys}
    ms = median_ms(passes, _SWEEPS)
    shared = {"cached_tokens": _CACHED_TOKENS, "tokens": list(_PASS_TOKENS)}
    return [{"decoder": name, **shared, "ms": [ms[name, n] for n in _PASS_TOKENS]} for name in targets]


def _peer_run(model: PreTrainedModel, prompt: list[int], max_new_tokens: int, settings: Fields) -> TextRun:
    ids = torch.tensor([prompt], device=model.device)
    with torch.inference_mode():
        greedy = {"max_new_tokens": max_new_tokens, "do_sample": False}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **greedy, **settings)
    yield 0, output[0, len(prompt) :][:max_new_tokens].tolist()


def benchmark_batches(pair: ModelPair, sizes: Sequence[int]) -> list[Json]:
    useless = replace(pair.draft, target=lambda rows, limit: _OffByOne(pair.draft.target(rows, limit)))
    drafts: dict[str, Decoder | str] = {"draft model": pair.draft, "useless draft": useless, "lookup": LOOKUP}
    rows = []
    for kind, size in tqdm([(kind, size) for kind in _TRIALS for size in sizes], "batches", leave=False):
        modes = {
            f"{draft}, {depth}": (draft, depth) for draft, depths in _TRIALS[kind].items() for depth in depths
        }
        prompts = cycle(pair.prompts(kind))
        groups = [list(islice(prompts, size)) for _ in range(max(1, _MIN_SEQUENCES // size))]
        timings = []
        for group in groups:
            runs = {mode: pair.run(group, drafts[draft], depth) for mode, (draft, depth) in modes.items()}
            timings.append(pair.interleave({"plain": pair.run(group, None)} | runs))
        plain, *others = pair.compare(groups, timings, "plain")
        for (draft, depth), row in zip(modes.values(), others, strict=True):
            row["plain_tokens_per_s"] = plain["tokens_per_s"]
            row["against_plain"] = row["tokens_per_s"] / plain["tokens_per_s"]
            rows.append({"prompts": kind, "batch": size, "draft": draft, "depth": depth, **row})
    return rows


def format_batches(rows: list[Json]) -> str:
    lines: dict[str, dict[int, str]] = {}
    for row in rows:
        plain = lines.setdefault(f"{row['prompts']}: plain, tokens/s", {})
        plain[row["batch"]] = f"{row['plain_tokens_per_s']:.1f}"
        lines.setdefault(f"  {row['mode']}", {})[row["batch"]] = f"{row['against_plain']:.2f}x"
    header = ["draft, depth", *(f"batch {size}" for size in next(iter(lines.values())))]
    table = format_table(header, [[name, *cells.values()] for name, cells in lines.items()])
    return f"{table}\n{format_differences(rows, 'plain decoding')}"


@dataclass(frozen=True)
class _OffByOne:
    """The worst draft: it costs as much as the real one, but each guess is moved to the next token id."""

    target: Target

    def score(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        logits, features = self.target.score(rows, tokens, last)
        return [row_logits.roll(1, -1) for row_logits in logits], features

    def rollback(self, row: int, length: int) -> None:
        self.target.rollback(row, length)


def benchmark_length(pair: ModelPair, dtype: torch.dtype) -> Json:
    """Time a long text. Call it before anything else is loaded, as the peak memory is the process's."""
    pair = replace(pair, max_new_tokens=_NEW_TOKENS)
    long = min(_LONG_TOKENS, (pair.target.context or 2 * _LONG_TOKENS) - _NEW_TOKENS)
    text = list(islice(cycle(chain(*pair.prompts("prose and code"))), long))
    list(pair.run([text], pair.draft, depth=2))
    peak = peak_memory_bytes()
    models = (pair.target, pair.draft)

    lengths = (long // 10, long)
    targets = {length: pair.target.target(1, length + _NEW_TOKENS) for length in lengths}
    for length, target in targets.items():
        target.score([0], [text[:length]], [1])

    def writing(target: Target) -> TextRun:
        for token in text[:_NEW_TOKENS]:
            yield 0, target.score([0], [[token]], [1])[0][0].argmax(-1).tolist()

    timed = pair.interleave({str(length): writing(target) for length, target in targets.items()})
    return {
        "peak_bytes": peak,
        "weight_bytes": sum(model.parameters for model in models) * dtype.itemsize,
        "cache_bytes": sum(model.cache_bytes for model in models) * (long + _NEW_TOKENS),
        "lengths": list(lengths),
        "ms_per_token": [1000 * run.seconds / run.tokens for run in timed.values()],
    }


def format_length(result: Json) -> str:
    (short, long), (short_ms, long_ms) = result["lengths"], result["ms_per_token"]
    lines = [
        f"A token takes {short_ms:.1f} ms after {short}, and {long_ms:.1f} ms after {long}: "
        f"{long_ms / short_ms:.2f}x."
    ]
    if peak := result["peak_bytes"]:
        weights = result["weight_bytes"]
        cache = result["cache_bytes"]
        lines.append(
            f"Peak resident memory is {peak / 1e9:.2f} GB, {peak / (weights + cache):.2f}x both models' "
            f"weights in this dtype ({weights / 1e9:.2f} GB) and caches ({cache / 1e9:.2f} GB)."
        )
    return "\n".join(lines)


def plot_pass_cost(costs: list[Json], title: str, path: Path) -> None:
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    for cost in costs:
        axes.plot(cost["tokens"], cost["ms"], marker="o", markersize=4, label=cost["decoder"])
    tokens = costs[0]["tokens"]
    ms = costs[0]["ms"]
    token_ms = ms[-1] / tokens[-1]
    knee = min(max(1, ms[0] / token_ms), tokens[-1])
    axes.plot([1, knee], [ms[0]] * 2, ":", color="grey", label="memory-bound: flat")
    line = [knee * token_ms, ms[-1]]
    axes.plot([knee, tokens[-1]], line, "--", color="grey", label="compute-bound: linear")
    axes.set(xlabel="new tokens in a pass", ylabel="ms", title=title)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    _finish(axes, [count for count in tokens if count.bit_count() == 1])
    _save(figure, path)


def plot_batches(rows: list[Json], title: str, path: Path) -> None:
    panels: dict[str, dict[int | str, dict[int, float]]] = {}
    for row in rows:
        lines = panels.setdefault(f"{row['draft']}, on {row['prompts']}", {})
        lines.setdefault(row["depth"], {})[row["batch"]] = row["against_plain"]
    figure = Figure((3.6 * len(panels), 3.8), layout="constrained")
    figure.suptitle(title)
    for axes, (name, lines) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.axhline(1, color="grey", linestyle=":")
        for depth, points in lines.items():
            style = {"color": "black", "linewidth": 2.5} if depth == DYNAMIC else {"linewidth": 1}
            axes.plot(list(points), list(points.values()), "o-", ms=4, label=f"depth {depth}", **style)
        axes.set(xlabel="batch size", ylabel="speed-up over plain decoding", title=name, ylim=(0, None))
        _finish(axes, list(points))
    _save(figure, path)


def _finish(axes: Axes, ticks: list[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _save(figure: Figure, path: Path) -> None:
    with atomic_file(path) as staging:
        figure.savefig(staging, dpi=100)
