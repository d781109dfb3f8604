"""LeRobot's real pi0_fast and nat_vla at a tiny size, trained and saved by LeRobot's own code.

`python tests/tiny_token_policies.py DIR` trains them for longer, distils their drafts and times them.
"""

import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.pi0_fast import modeling_pi0_fast
from tiny_fast import FastProcessor
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from toy_dataset import CAMERAS, TASK, episode, save_dataset
from transformers import Lfm2VlConfig, Lfm2VlImageProcessor, Lfm2VlProcessor, PreTrainedTokenizerFast

from vlachunk.cli import main

_WORDS = 192
_SPECIAL = ["<pad>", "<bos>", "<eos>", "<unk>", "<image>", "<|image_start|>", "<|image_end|>"]
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_NAT_TOKENIZER = {
    "time_horizon": 16,
    "group_width": 8,
    "encoder": {"channels": 1, "filters": 4, "kernel_size": 7, "downsampling_ratios": [4, 4], "compress": 2}
    | {"residual_kernel_size": 3, "lstm_layers": 1, "latent_dim": 8, "last_kernel_size": 1},
    "quantizer": {"levels": [3, 3], "scales": [4, 2, 1]},
    "decoder": {"dim": 8, "group_norm_groups": 1, "condition_embeddings": 1, "attention_context": 4}
    | {"intermediate_dim": 8, "num_blocks": 1, "condition_id": 0},
}


@contextmanager
def tiny_paligemma():
    """pi0_fast's sizes are written into its code."""
    build = modeling_pi0_fast.PaliGemmaForConditionalGenerationWithPiGemma

    def shrunk(config):
        config.text_config.update({"vocab_size": _WORDS, "hidden_size": 48, "intermediate_size": 96})
        config.text_config.update({"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16})
        config.vision_config.update(_VISION | {"image_size": 28, "projection_dim": 48})
        return build(config=config)

    with patch.object(modeling_pi0_fast, "PaliGemmaForConditionalGenerationWithPiGemma", shrunk):
        yield


def save_token_policy(folder, kind, steps, joints=7):
    """Trained for `steps` on the toy dataset's swing."""
    count = {"pi0_fast": 10, "nat_vla": 16}[kind]
    frames = episode(1000, 126 + count, joints)
    columns = {
        key: torch.from_numpy(np.stack([frame[key] for frame in frames]))
        for key in frames[0].keys() - {"task"}
    }
    data = {
        key: column.permute(0, 3, 1, 2) / 255 if "images" in key else column
        for key, column in columns.items()
    }
    poses, data["action"] = data["action"], data["action"].unfold(0, count, 1).transpose(1, 2)
    low, high = poses.aminmax(dim=0)
    moments = {"mean": poses.mean(0), "std": poses.std(0), "min": low, "max": high, "q01": low, "q99": high}
    if kind == "pi0_fast":
        settings = _pi0_fast_settings(folder.parent, (data["action"] - moments["mean"]) / moments["std"])
    else:
        settings = _nat_vla_settings(folder.parent)
    images = {
        f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, height, width))
        for name, (height, width, _) in CAMERAS.items()
    }
    config = make_policy_config(
        kind,
        device="cpu",
        dtype=torch.float32,
        chunk_size=count,
        n_action_steps=count,
        input_features=images | {"observation.state": PolicyFeature(FeatureType.STATE, (joints,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (joints,))},
        **settings,
    )
    torch.manual_seed(0)
    policy = get_policy_class(kind)(config)
    pipelines = make_pre_post_processors(
        config, dataset_stats=dict.fromkeys(("observation.state", "action"), moments)
    )
    if kind == "nat_vla":
        _spread_codes(policy.action_tokenizer, 2 * (data["action"] - low) / (high - low) - 1)
    optimizer = torch.optim.Adam([weight for weight in policy.parameters() if weight.requires_grad], 5e-3)
    for step in range(steps):
        rows = torch.randint(len(data["action"]), (8,))
        batch = {key: column[rows] for key, column in data.items()} | {"task": [TASK] * len(rows)}
        optimizer.zero_grad()
        policy(pipelines[0](batch))[0].backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 5e-3 * min(1, 2 - 2 * step / steps)
        optimizer.step()
    for part in (policy, *pipelines):
        part.save_pretrained(folder)
    return folder


def _words():
    words = [*_SPECIAL, "Action", ":", " ", "|", *"0123456789"]
    words += [f"<unused{index}>" for index in range(len(words), _WORDS)]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"Action|[:|\d]|(?<=:) "), "isolated")
    tokenizer.add_special_tokens(_SPECIAL)
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def _pi0_fast_settings(work, chunks):
    FastProcessor.fit(chunks).save_pretrained(work / "fast")
    _words().save_pretrained(work / "words")
    return {
        "action_tokenizer_name": str(work / "fast"),
        "text_tokenizer_name": str(work / "words"),
        "trust_remote_code": True,
        "image_resolution": (28, 28),
        "tokenizer_max_length": 36,
        "max_action_tokens": 28,
    }


def _nat_vla_settings(work):
    images = Lfm2VlImageProcessor(
        do_image_splitting=False, min_image_tokens=1, max_image_tokens=2, tile_size=32
    )
    Lfm2VlProcessor(images, _words()).save_pretrained(work / "base" / "vlm")
    text = {
        "vocab_size": _WORDS,
        "hidden_size": 48,
        "intermediate_size": 96,
        "block_auto_adjust_ff_dim": False,
    }
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 3, "eos_token_id": 2}
    config = Lfm2VlConfig(
        text_config=text | {"layer_types": ["conv", "full_attention", "conv"]},
        vision_config=_VISION | {"num_patches": 4},
        image_token_id=_SPECIAL.index("<image>"),
        projector_hidden_size=32,
    )
    config.save_pretrained(work / "base" / "vlm")
    return {
        "vlm": str(work / "base"),
        "vlm_config": config.to_dict(),
        "action_tokenizer_config": _NAT_TOKENIZER,
    }


@torch.no_grad()
def _spread_codes(tokenizer, chunks):
    """A random encoder gives every chunk the same tokens, until each projection's outputs are scaled up."""

    def standardise(layer, inputs):
        outputs = layer.forward(*inputs).flatten(0, 1)
        layer.weight /= outputs.std(0)[:, None]
        layer.bias.sub_(outputs.mean(0)).div_(outputs.std(0))

    hooks = [layer.register_forward_pre_hook(standardise) for layer in tokenizer.quantizer.project_in]
    tokenizer.encode(chunks)
    for hook in hooks:
        hook.remove()


if __name__ == "__main__":
    work = Path(sys.argv[1]).resolve()
    seen = save_dataset(work / "seen", [episode(seed, 40) for seed in range(20)])
    unseen = save_dataset(work / "unseen", [episode(seed, 80) for seed in range(100, 110)])
    with tiny_paligemma():
        for kind in ("pi0_fast", "nat_vla"):
            target, both = save_token_policy(work / kind, kind, steps=1000), work / f"{kind}-both"
            for arguments in (
                ["distill", "--policy", target, "--dataset", seen, "--steps", 500, "--out", both],
                ["bench", "--policy", both, "--dataset", unseen, "--out", work / f"{kind}-bench"],
            ):
                assert main([*map(str, arguments), "--trust-remote-code"]) == 0
