"""The conveyor's recipe at a tiny size, with a sentence encoder that needs no download."""

import torch
import yaml
from transformers import BertConfig, BertModel, BertTokenizer

from vlachunk.cli import main
from vlachunk.files import bundled
from vlachunk.sim.conveyor.task import BINS, COLORS


def save_recipe(work, **policy):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *COLORS, *BINS]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(work / "bert")
    size = {"hidden_size": 8, "intermediate_size": 8}
    torch.manual_seed(0)
    BertModel(
        BertConfig(vocab_size=len(words), num_hidden_layers=1, num_attention_heads=1, **size)
    ).save_pretrained(work / "bert")

    recipe = yaml.safe_load(bundled("configs", "conveyor.yaml").read_text())
    schedule = {"steps": 6, "batch_size": 8, "learning_rate": 0.01}
    recipe["collect"]["episodes"] = 3
    recipe["policy"] |= size | {"text_encoder": str(work / "bert"), "chunk_steps": 3, "layers": 1, "heads": 2}
    recipe["policy"] |= {"channels": 4, "feature_size": 8, "trunk_size": 8} | policy
    recipe["train"] |= {"encoder": dict(schedule), "decoder": dict(schedule)}
    recipe["distill"] |= {"episodes": 2, "hidden_size": 8, "draft": schedule}
    (work / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return work


def command(work, name, *arguments):
    return main([name, "--recipe", str(work / "recipe.yaml"), *map(str, arguments)])
