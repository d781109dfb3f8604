import io
import itertools
import json
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from tiny_text import BYTES, greedy, save_model, save_tokenizer
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaTokenizer,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from vlachunk import VlachunkError, load_text_model
from vlachunk.cli import main
from vlachunk.text.checkpoint import TextStream, Tokenizer, find_text_model
from vlachunk.text.drafts import Speculator
from vlachunk.text.model import TextModel

EXACT = {"device": "cpu", "dtype": "float64"}
STOP = 7


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def reference(root):
    """The model of ids in `root / "target"`."""
    return save_model(root / "target", eos_token_id=STOP)


@pytest.fixture(scope="module")
def build(root, reference):
    """From a target's name, a draft's and a depth to a model, without loading again."""
    save_model(root / "gpt2", "gpt2", eos_token_id=STOP)
    save_model(root / "other", seed=1)
    checkpoints = {name: find_text_model(root / name) for name in ("target", "gpt2", "other")}
    loaded = {
        name: checkpoint.load(torch.device("cpu"), torch.float64) for name, checkpoint in checkpoints.items()
    }
    return lambda target, draft, *rest: TextModel(
        checkpoints[target], Speculator(loaded[target], loaded.get(draft, draft), *rest)
    )


@pytest.fixture(scope="module")
def chat_folder(root):
    save_model(
        root / "chat", vocabulary=len(BYTES), eos_token_id=len(BYTES) - 1, max_position_embeddings=1024
    )
    save_tokenizer(root / "chat")
    return root / "chat"


@pytest.fixture(scope="module")
def chat(chat_folder):
    return load_text_model(chat_folder, depth=4, **EXACT)


prompt_batches = st.lists(st.lists(st.integers(0, 15), min_size=1, max_size=9), min_size=1, max_size=4)
drafts = st.sampled_from(["lookup", "target", "gpt2", "other"])
depths = st.sampled_from([1, 2, 5, "dynamic"])


@settings(max_examples=30)
@given(prompt_batches, drafts, depths, st.integers(1, 30))
def test_greedy_tokens_are_those_of_transformers(build, reference, prompts, draft, depth, count):
    outputs = build("target", draft, depth).generate(prompts, count)
    assert [output.tokens for output in outputs] == [greedy(reference, prompt, count) for prompt in prompts]
    assert all(output.finish == ("stop" if output.tokens[-1] == STOP else "length") for output in outputs)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    prompt_batches,
    st.sampled_from(["target", "gpt2"]),
    drafts,
    depths,
    st.integers(0, 99),
    st.sampled_from([{}, {"top_k": 4}, {"top_p": 0.8}]),
)
def test_a_seed_gives_its_solo_tokens_with_any_draft_depth_or_batch(
    build, prompts, target, draft, depth, seed, cut
):
    solo = [build(target, None).generate([prompt], 12, 1.2, seed, **cut)[0].tokens for prompt in prompts]
    assert [
        output.tokens for output in build(target, draft, depth).generate(prompts, 12, 1.2, seed, **cut)
    ] == solo


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("cut", "warpers"),
    [
        ({}, []),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_k": 4, "top_p": 0.7}, [TopKLogitsWarper(4), TopPLogitsWarper(0.7)]),
    ],
)
def test_samples_follow_the_distribution_of_transformers(tmp_path, cut, warpers):
    reference, count = save_model(tmp_path / "target", vocabulary=5), 1500
    save_model(tmp_path / "draft", vocabulary=5, seed=1)
    model = load_text_model(tmp_path / "target", tmp_path / "draft", depth=1, **EXACT)
    seen = Counter(
        tuple(output.tokens) for output in model.generate([[0]] * count, 2, 2.0, range(count), **cut)
    )

    ids = torch.tensor([[0, *outcome] for outcome in itertools.product(range(5), repeat=2)])
    scores = reference(ids).logits[:, :-1].flatten(0, 1) / 2.0
    for warper in warpers:
        scores = warper(None, scores)
    chances = scores.softmax(-1).gather(1, ids[:, 1:].reshape(-1, 1)).view(-1, 2).prod(1)
    counts = torch.tensor([seen[tuple(row[1:])] for row in ids.tolist()])
    assert counts[chances == 0].sum() == 0
    assert chisquare(counts[chances > 0], chances[chances > 0] * count).pvalue > 0.01


def test_an_unseeded_sample_reports_the_seed_that_repeats_it(chat):
    first, second = chat.generate(["a", "a"], 12, temperature=2.0)
    assert first.seed != second.seed
    assert chat.generate("a", 12, 2.0, second.seed)[0].tokens == second.tokens


def test_a_finished_row_leaves_the_pass(root, reference):
    checkpoint, passes = find_text_model(root / "target"), []
    decoder = checkpoint.load(torch.device("cpu"), torch.float64)

    def watched(*size):
        target = decoder.target(*size)
        score = target.score
        target.score = lambda rows, *rest: passes.append(rows) or score(rows, *rest)
        return target

    model = TextModel(checkpoint, Speculator(replace(decoder, target=watched)))
    lengths = [len(output.tokens) for output in model.generate([[token] for token in range(6)], 20)]
    assert len(set(lengths)) > 2
    assert [sum(row in rows for rows in passes) for row in range(6)] == lengths


def test_depth_is_fixed_or_off_above_a_batch_size(build):
    (alone,) = build("other", "other", 3, 1).generate([[1]], 12)
    assert (alone.passes, alone.drafted, alone.accepted) == (3, 9, 9)
    assert [output.drafted for output in build("other", "other", 3, 1).generate([[1], [2]], 12)] == [0, 0]


@pytest.mark.parametrize(("rows", "draft_rows"), [(12, 16), (16, 12)])
@pytest.mark.parametrize("temperature", [0.0, 2.0])
def test_heads_padded_to_other_sizes_work_either_way(tmp_path, rows, draft_rows, temperature):
    for name, size in (("target", rows), ("draft", draft_rows)):
        save_model(tmp_path / name, vocabulary=size)
        save_tokenizer(tmp_path / name, "abcdefghijkl")
    plain, drafted = (
        load_text_model(tmp_path / "target", draft, depth=3, **EXACT).generate(
            ["abc", "l"], 30, temperature, 0
        )
        for draft in (None, tmp_path / "draft")
    )
    assert [output.tokens for output in drafted] == [output.tokens for output in plain]
    assert (max(token for output in plain for token in output.tokens) >= 12) == (rows == 16)


def test_a_draft_with_two_ids_swapped_or_of_unknown_tokens_is_refused(tmp_path):
    for name, tokens in (("target", "abcd"), ("swapped", "acbd")):
        save_model(tmp_path / name)
        save_tokenizer(tmp_path / name, tokens)
    with pytest.raises(VlachunkError, match=r"another vocabulary.*'b' has the id 1 in the target and 2"):
        load_text_model(tmp_path / "target", tmp_path / "swapped")
    save_model(tmp_path / "bare", vocabulary=12)
    with pytest.raises(VlachunkError, match=r"another vocabulary.*12 ids against 16"):
        load_text_model(tmp_path / "target", tmp_path / "bare")


def test_the_generation_config_gives_stops_and_a_penalty_and_the_rest_is_named(tmp_path, caplog):
    reference, config = save_model(tmp_path), {"eos_token_id": [4, 11], "repetition_penalty": 1.8}
    (tmp_path / "generation_config.json").write_text(json.dumps(config | {"no_repeat_ngram_size": 2}))
    prompts = [[token, 1, 2] for token in range(8)]
    outputs = load_text_model(tmp_path, depth=3, **EXACT).generate(prompts, 20)
    assert [output.tokens for output in outputs] == [
        greedy(reference, prompt, 20, **config) for prompt in prompts
    ]
    assert {output.tokens[-1] for output in outputs if output.finish == "stop"} == {4, 11}
    assert "no_repeat_ngram_size" in caplog.text


def test_output_ends_at_the_context_and_outlasts_the_drafts(tmp_path):
    reference = save_model(tmp_path / "target", "gpt2", n_positions=24)
    save_model(tmp_path / "draft", "gpt2", n_positions=12)
    (output,) = load_text_model(tmp_path / "target", tmp_path / "draft", depth=3, **EXACT).generate([[1] * 6])
    assert (output.tokens, output.finish) == (greedy(reference, [1] * 6, 18), "context")


def test_chat_applies_the_template(chat):
    outputs = [
        chat.generate("hi", 8, chat=True),
        chat.generate([{"role": "user", "content": "hi"}], 8),
        chat.generate(["[user]hi[assistant]"], 8),
    ]
    assert (
        outputs[0][0].tokens
        == outputs[1][0].tokens
        == outputs[2][0].tokens
        != chat.generate("hi", 8)[0].tokens
    )


def test_streamed_pieces_add_up_to_each_output(chat):
    pieces = list(chat.stream(["abcabcabc", "é"], 60))
    for row in range(2):
        own = [piece for piece in pieces if piece.row == row]
        result = own[-1].result
        assert [token for piece in own for token in piece.tokens] == result.tokens
        assert "".join(piece.text for piece in own) == result.text
        assert sum(len(piece.tokens) for piece in own if piece.origin == "accepted") == result.accepted
    assert {"corrected", "plain"} <= {piece.origin for piece in pieces}


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd<"), min_size=1))
def test_a_character_is_never_streamed_in_parts(chat_folder, text):
    tokenizer = Tokenizer(chat_folder)
    stream = TextStream(tokenizer)
    assert "".join(stream.add([token], False) for token in tokenizer.encode(text, False, None)) == text


def test_nothing_to_do_is_no_error(chat):
    assert chat.generate([]) == []
    assert [(output.tokens, output.passes) for output in chat.generate("a", 0)] == [([], 0)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompts": ""}, "empty"),
        ({"prompts": ["a", []]}, "index 1: it is empty"),
        ({"prompts": "a" * 1024}, "1024 tokens leave no room.*context of 1024"),
        ({"prompts": "a" * 10**7}, "past the model's context"),
        ({"prompts": [[1, 999]]}, "999 is outside"),
        ({"prompts": [[1.5]]}, "whole numbers"),
        ({"prompts": None}, "NoneType"),
        ({"prompts": "\ud800"}, "Unicode"),
        ({"prompts": [{"role": "user"}]}, "'content'"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"seed": [1, 2]}, "2 seeds for 1 prompts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_before_streaming_starts(chat, arguments, cause):
    with pytest.raises(VlachunkError, match=cause):
        chat.stream(**{"prompts": "a"} | arguments)


def test_a_cache_that_would_not_fit_is_refused(chat, monkeypatch):
    monkeypatch.setattr("vlachunk.text.drafts.free_memory_bytes", lambda _: 1000)
    with pytest.raises(VlachunkError, match="fewer prompts"):
        chat.generate("a")


def test_unknown_models_and_settings_are_refused(chat_folder, tmp_path):
    for arguments, cause in (
        ({"source": tmp_path / "absent"}, "Unknown model"),
        ({"source": tmp_path}, "no config.json"),
        ({"draft": tmp_path / "absent"}, "Unknown draft.*lookup"),
        ({"depth": -1}, "depth"),
        ({"max_speculative_batch": "4"}, "max_speculative_batch"),
    ):
        with pytest.raises(VlachunkError, match=cause):
            load_text_model(**{"source": chat_folder} | arguments)


def test_the_command_prints_each_output_in_order_and_in_colour(chat, chat_folder, capsys, monkeypatch):
    command = ["generate", "--model", str(chat_folder), "--dtype", "float64", "--max-new-tokens", "12"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"two")))
    assert main([*command, "one", "-"]) == 0
    first, second = (output.text for output in chat.generate(["one", "two"], 12, chat=True))
    printed = capsys.readouterr()
    assert printed.out == f"==> prompt 1 <==\n{first}\n==> prompt 2 <==\n{second}\n"
    assert "tokens/s" in printed.err

    assert main([*command, "one", "--draft", str(chat_folder), "--depth", "3", "--color"]) == 0
    assert "\x1b[32m" in capsys.readouterr().out
    assert main([*command, "one", "--temperature", "-1"]) == 2
    assert "temperature" in capsys.readouterr().err


@pytest.mark.slow
def test_the_benchmark_compares_every_mode_and_draws_its_plots(chat_folder, tmp_path):
    models = ["--model", str(chat_folder), "--draft", str(chat_folder)]
    sizes = ["--max-new-tokens", "4", "--prompts", "1", "--batches", "4", "5"]
    assert main(["bench", "--text", *models, *sizes, "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "text_bench.json").read_text())
    assert (results["format"], results["format_version"]) == ("vlachunk.text_bench", 1)
    assert (len(results["speed"]), len(results["batch"])) == (18, 20)
    assert {row["batch"]: row["sequences"] for row in results["batch"]} == {4: 4, 5: 5}
    assert not any(row["differences"] for row in [*results["speed"], *results["batch"]])
    assert {path.name for path in tmp_path.glob("*.png")} == {"pass_cost.png", "batch_speed_up.png"}


@pytest.mark.slow
def test_a_real_model_gives_the_tokens_of_transformers_in_fewer_passes():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = load_text_model(name, device="cpu"), AutoTokenizer.from_pretrained(name)
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    questions = [
        "What is the capital of France?",
        "Repeat this: the red cube goes in the left bin, and stays there.",
    ]
    outputs = model.generate(questions, 24, chat=True)
    for question, output in zip(questions, outputs, strict=True):
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True
        )
        assert output.tokens == greedy(reference, prompt["input_ids"], 24)
    assert (model.backend, outputs[0].finish) == ("tuned", "stop")
    assert "Paris" in outputs[0].text
    assert sum(output.passes for output in outputs) < sum(len(output.tokens) for output in outputs)


def test_a_continuation_keeps_the_space_that_llamas_tokenizer_drops(tmp_path):
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁Good", "▁morning"]
    LlamaTokenizer(vocab={word: at for at, word in enumerate(words)}, merges=[]).save_pretrained(tmp_path)
    tokenizer, (good, morning) = Tokenizer(tmp_path), (259, 260)
    cube = [3 + byte for byte in "立".encode()]
    for prompt, text in (
        ([1, good], " morning"),
        ([1, *cube], " morning"),
        ([1], "morning"),
        ([], "morning"),
    ):
        assert TextStream(tokenizer, prompt).add([morning], last=True) == text
