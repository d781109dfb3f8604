"""LeRobot's real SmolVLA, pi0 and pi0.5 at a tiny size, with weights that make every input matter."""

import string
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi05 import modeling_pi05
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoProcessor, PreTrainedTokenizerFast

from vlachunk.policies.flow.draft import FlowDraftNetwork
from vlachunk.policies.lerobot.stored_draft import FlowDraftConfig, StoredDraft
from vlachunk.policies.weights import copy_without_draft, target_digest

VLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
KINDS = ("smolvla", "pi0", "pi05")
CAMERAS = {"front": (48, 64, 3), "wrist": (40, 30, 3)}
TASK, ROWS = "Put the red cube in the left bin.", 20
_VISION = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_WORDS = 128


@contextmanager
def tiny_pi():
    """The sizes of pi0 and pi0.5 are written into their code."""
    paligemma, gemma = (
        modeling_pi0.PaliGemmaForConditionalGenerationWithPiGemma,
        modeling_pi0.PiGemmaForCausalLM,
    )

    def sizes(variant):
        return modeling_pi0.GemmaConfig({"gemma_2b": 48, "gemma_300m": 32}[variant], 3, 64, 8, 1, 8)

    def small_paligemma(config):
        config.text_config.vocab_size = _WORDS
        config.vision_config.update(_VISION | {"projection_dim": config.text_config.hidden_size})
        return paligemma(config=config)

    def small_gemma(config):
        config.vocab_size = _WORDS
        return gemma(config=config)

    small = {
        "PaliGemmaForConditionalGenerationWithPiGemma": small_paligemma,
        "PiGemmaForCausalLM": small_gemma,
    }
    with ExitStack() as patches:
        for module in (modeling_pi0, modeling_pi05):
            patches.enter_context(patch.multiple(module, get_gemma_config=sizes, **small))
        yield


def save_flow(folder, kind, slots=CAMERAS, joints=6, listed_joints=None, recorded=CAMERAS, **settings):
    """Its config lists the camera `slots`, and its statistics those `recorded`, as a fine-tune has it."""
    own = _smolvla(folder.parent / "vlm") if kind == "smolvla" else _pi(folder.parent / "words")
    images = {
        f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, height, width))
        for name, (height, width, _) in slots.items()
    }
    config = make_policy_config(
        kind,
        device="cpu",
        input_features=images
        | {"observation.state": PolicyFeature(FeatureType.STATE, (listed_joints or joints,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (joints,))},
        **{"chunk_size": ROWS, "n_action_steps": ROWS} | own | settings,
    )
    torch.manual_seed(0)
    policy = get_policy_class(kind)(config)
    randomise(policy.parameters())
    middle, spread = torch.arange(joints) * 3.0, 10 + torch.arange(joints)
    ends = dict.fromkeys(("min", "q01"), middle - 3 * spread) | dict.fromkeys(
        ("max", "q99"), middle + 3 * spread
    )
    pixels = {"mean": torch.full((3, 1, 1), 0.1), "std": torch.full((3, 1, 1), 0.9)}
    statistics = dict.fromkeys(
        ("observation.state", "action"), {"mean": middle, "std": spread.float()} | ends
    )
    statistics |= {f"observation.images.{name}": pixels for name in recorded}
    for part in (policy, *make_pre_post_processors(config, dataset_stats=statistics)):
        part.save_pretrained(folder)
    return folder


def add_draft(folder, out):
    words = 32 if "smolvla" in (folder / "config.json").read_text()[:40] else 48
    sizes = {"cameras": 2, "state": 6, "words": words, "rows": ROWS, "joints": 6, "hidden": 16}
    audit = {"levels": (0.3, 0.5), "threshold": 1000.0, "speeds": ()}
    config = FlowDraftConfig(**sizes, **audit, target_digest=target_digest(folder))
    torch.manual_seed(0)
    with copy_without_draft(folder, out) as staging:
        StoredDraft(config, FlowDraftNetwork(config.size)).save(staging, {})
    return out


def randomise(parameters):
    """Fresh gates are zero, and fresh attention is so even that no position or mask would show."""
    for weight in parameters:
        weight.data.add_(torch.randn_like(weight) * (weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.2))


def observe(seed=0, joints=6):
    rng = np.random.default_rng(seed)
    pixels = {
        name: rng.integers(256, size=(height // 8, width // 2, 3), dtype=np.uint8).repeat(8, 0).repeat(2, 1)
        for name, (height, width, _) in CAMERAS.items()
    }
    return {"pixels": pixels, "agent_pos": rng.uniform(-10, 20, joints).astype(np.float32)}


def seeded(function, *arguments, **settings):
    torch.manual_seed(1)
    return function(*arguments, **settings)


def apart(actions, expected):
    """The largest difference, as a share of the actions' scale."""
    actions, expected = (torch.as_tensor(values).cpu() for values in (actions, expected))
    assert actions.shape == expected.shape
    return float((actions - expected).abs().max() / expected.abs().max())


@cache
def _vlm_parts():
    """The real config and processor, but with a letter for a token: the real tokenizer takes long to load."""
    config, processor = AutoConfig.from_pretrained(VLM), AutoProcessor.from_pretrained(VLM)
    config.text_config.update({"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 5})
    config.text_config.update({"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8})
    config.text_config.update({"vocab_size": _WORDS, "pad_token_id": 0})
    config.vision_config.update(_VISION | {"image_size": 128})
    config.update({"pad_token_id": 0})
    markers = {name: f"<{name}>" for name in ("fake_image_token", "global_image_token", "image_token")}
    processor.tokenizer = _letters(extra_special_tokens=markers)
    return config, processor


def _letters(**settings):
    letters = ["<pad>", "<unk>", *string.printable]
    tokenizer = Tokenizer(models.WordLevel({letter: index for index, letter in enumerate(letters)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", **settings)


def _smolvla(folder):
    if not folder.exists():
        for part in _vlm_parts():
            part.save_pretrained(folder)
    return {
        "vlm_model_name": str(folder),
        "num_vlm_layers": 4,
        "num_steps": 3,
        "resize_imgs_with_padding": (128, 128),
    }


def _pi(folder):
    _letters().save_pretrained(folder)
    return {
        "text_tokenizer_name": str(folder),
        "num_inference_steps": 3,
        "image_resolution": (28, 28),
        "tokenizer_max_length": 100,
    }
