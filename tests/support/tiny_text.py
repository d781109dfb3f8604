"""Tiny random language models, saved as `transformers` saves real ones."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
BYTES = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
CHAT_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"


def save_model(
    folder, model_type="llama", vocabulary=16, seed=0, stored=torch.float32, shard="1GB", **settings
):
    """Save one, and return it in float64."""
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128} if model_type == "gpt2" else SIZES
    no_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    settings = sizes | no_ids | {"initializer_range": 0.25, "tie_word_embeddings": False} | settings
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, vocab_size=vocabulary, **settings)
    )
    model.eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and ("norm" in name or "bias" in name):
            weight.add_(torch.rand_like(weight) - 0.5)
    for weight in model.parameters():
        weight.copy_(weight.to(stored))
    model.save_pretrained(folder, max_shard_size=shard)
    return model.double()


def save_tokenizer(folder, tokens=BYTES, chat_template=CHAT_TEMPLATE):
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    end = {"eos_token": "<end>"} if "<end>" in tokens else {}
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template, **end)
    wrapped.save_pretrained(folder)
    return wrapped


def greedy(model, prompt, count, **settings):
    """The new tokens of `transformers`' own `generate`."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **settings
    )
    return output[0, len(prompt) :].tolist()
