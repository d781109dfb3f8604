"""Checkpoints in `transformers`' layout, on the tuned decoder and on the adapter."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_text import greedy, save_model

from vlachunk import VlachunkError, load_text_model
from vlachunk.models import target as tuned_target
from vlachunk.models.linear import KERNELS
from vlachunk.text.checkpoint import find_text_model

TOKENS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7]
PROMPTS = [TOKENS[:6], [2], TOKENS[3:]]
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
BATCHED, UNCACHED = "transformers, batched", "transformers, uncached"


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def decoder(folder, dtype=torch.float64, kernel="half"):
    return find_text_model(folder).load(torch.device("cpu"), dtype, kernel)


def assert_logits(found, reference, tokens, error=5e-5):
    expected = reference(torch.tensor([tokens]), use_cache=False).logits[0, -len(found) :]
    torch.testing.assert_close(found.double(), expected.double(), atol=error, rtol=0)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "settings", "backend"),
    [
        ("llama", {}, "tuned"),
        ("llama", {"tie_word_embeddings": True, "head_dim": 16}, "tuned"),
        ("llama", {"shard": "20KB"}, "tuned"),
        ("llama", rope("linear", factor=4.0), "tuned"),
        ("llama", rope("llama3", **LLAMA3), "tuned"),
        ("mistral", {"sliding_window": None}, "tuned"),
        ("qwen2", {}, "tuned"),
        ("llama", rope("yarn", factor=4.0, original_max_position_embeddings=32), BATCHED),
        ("llama", {"hidden_act": "gelu"}, BATCHED),
        ("llama", {"attention_bias": True}, BATCHED),
        ("llama", {"mlp_bias": True}, BATCHED),
        ("mistral", {"sliding_window": 4}, BATCHED),
        ("qwen3", {"head_dim": 8}, BATCHED),
        ("gemma2", {"head_dim": 8, "sliding_window": 4}, BATCHED),
        ("gpt2", {"initializer_range": 0.6}, BATCHED),
        ("gpt_neox", {}, BATCHED),
        ("mamba", {"state_size": 4}, UNCACHED),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, UNCACHED),
    ],
    ids=str,
)
def test_each_architecture_gives_the_tokens_of_transformers(tmp_path, model_type, settings, backend):
    reference = save_model(tmp_path, model_type, **settings)
    model = load_text_model(tmp_path, "lookup", depth=3, device="cpu", dtype="float64")
    outputs = model.generate(PROMPTS, 12)
    assert model.backend == backend
    assert [output.tokens for output in outputs] == [greedy(reference, prompt, 12) for prompt in PROMPTS]
    assert any(output.accepted < output.drafted for output in outputs)
    assert_logits(decoder(tmp_path).target(1, 14).score([0], [TOKENS], [14])[0][0], reference, TOKENS)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_every_kernel_gives_the_logits_of_transformers(tmp_path, model_type):
    wide = (
        {"n_embd": 512, "n_layer": 1}
        if model_type == "gpt2"
        else {"hidden_size": 512, "intermediate_size": 512}
    )
    reference = save_model(tmp_path, model_type, 512, stored=torch.bfloat16, initializer_range=0.05, **wide)
    for kernel in KERNELS:
        target = decoder(tmp_path, torch.float32, kernel).target(1, 14)
        target.score([0], [TOKENS[:9]], [1])
        assert_logits(target.score([0], [TOKENS[9:]], [5])[0][0], reference, TOKENS)


def test_a_sliding_window_rolls_back_from_a_rejection_at_each_position(tmp_path):
    reference = save_model(tmp_path, "mistral", sliding_window=4)
    loaded = decoder(tmp_path)
    for accepted in range(6):
        target, kept = loaded.target(1, 14), 6 + accepted
        target.score([0], [[*TOKENS[:kept], *[15] * (5 - accepted)]], [6])
        target.rollback(0, kept)
        assert_logits(target.score([0], [TOKENS[kept:]], [14 - kept])[0][0], reference, TOKENS)


def test_a_long_pass_goes_in_pieces_with_the_same_logits(tmp_path, monkeypatch):
    reference = save_model(tmp_path)
    monkeypatch.setattr(tuned_target, "MAX_PIECE_TOKENS", 4)
    logits, _ = decoder(tmp_path).target(3, 14).score([0, 1, 2], PROMPTS, [1, 1, 7])
    assert [len(row) for row in logits] == [1, 1, 7]
    for found, prompt in zip(logits, PROMPTS, strict=True):
        assert_logits(found, reference, prompt)


def test_a_model_that_is_not_causal_is_refused(tmp_path):
    save_model(tmp_path, "bert")
    with pytest.raises(VlachunkError, match="not causal"):
        load_text_model(tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda weights, name: weights.pop(name), "missing or misshapen: model.norm.weight"),
        (
            lambda weights, name: weights.update({name: torch.ones(3)}),
            "missing or misshapen: model.norm.weight",
        ),
        (lambda weights, name: weights[name].fill_(torch.nan), "model.norm.weight .* is NaN"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, damage, cause):
    save_model(tmp_path)
    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    damage(weights, "model.norm.weight")
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(VlachunkError, match=cause):
        load_text_model(tmp_path)


def test_weights_cut_short_or_in_a_pickle_are_refused(tmp_path):
    model, weights = save_model(tmp_path), tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(VlachunkError, match="Cannot read the weights"):
        load_text_model(tmp_path)
    weights.unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(VlachunkError, match="pickle"):
        load_text_model(tmp_path)


def test_a_repositorys_code_runs_only_when_asked(tmp_path, monkeypatch):
    folder, mark = tmp_path / "model", tmp_path / "ran"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    reference = save_model(folder)
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"},
    }
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(VlachunkError, match="--trust-remote-code"):
        load_text_model(folder)
    assert not mark.exists()
    model = load_text_model(folder, None, trust_remote_code=True)
    assert model.generate([TOKENS], 4)[0].tokens == greedy(reference, TOKENS, 4)
    assert mark.exists()
