"""One tiny random Llama, both as `transformers` runs it and as the tuned decoder does."""

from dataclasses import asdict
from functools import cache

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from vlachunk.models.llama import Llama, LlamaShape


@cache
def llama_pair(vocabulary=11, key_heads=2, dtype=torch.float64, device="cpu"):
    shape = LlamaShape(vocabulary, 32, 48, 2, 4, key_heads, rope_theta=500.0, rms_norm_eps=1e-3)
    settings = asdict(shape)
    rope = {"rope_type": "default", "rope_theta": settings.pop("rope_theta")}
    torch.manual_seed(0)
    reference = LlamaForCausalLM(LlamaConfig(**settings, rope_parameters=rope, initializer_range=0.25))
    reference = reference.double().eval().requires_grad_(False)
    for name, weight in reference.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
    return reference, Llama(shape, reference.state_dict().__getitem__, torch.device(device), dtype)
