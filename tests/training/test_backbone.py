"""Policies on a pretrained SmolVLM: a tiny random one, and the real one's weights."""

import shutil

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from tiny_recipe import command
from tiny_text import BYTES, SIZES, save_model, save_tokenizer
from toy_dataset import TASK, episode, request, save_dataset
from transformers import AutoModel, AutoProcessor, Idefics3Config

import vlachunk
from vlachunk.files import bundled
from vlachunk.policies.native.checkpoint import load_checkpoint
from vlachunk.training.recipe import load_recipe
from vlachunk.training.stages import load_pretrained

FRAMES = episode(0, 30)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work = tmp_path_factory.mktemp("backbone")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Idefics3Config(
        vision_config=vision | {"image_size": 32, "patch_size": 4},
        text_config=SIZES | {"model_type": "llama", "vocab_size": len(BYTES), "pad_token_id": 0},
        pad_token_id=0,
    )
    torch.manual_seed(0)
    AutoModel.from_config(config).save_pretrained(work / "vlm")
    save_tokenizer(work / "vlm")
    save_dataset(work / "data", [FRAMES, episode(1, 8)])
    return work


def train(work, out, backbone, fine_tuning="lora", steps=80, image_size=16):
    recipe = yaml.safe_load(bundled("configs", "smolvlm-cpu.yaml").read_text())
    recipe["policy"] |= {"backbone": str(backbone), "image_size": image_size, "chunk_steps": 3}
    recipe["policy"] |= {"channels": 4, "feature_size": 32, "trunk_size": 32}
    recipe["train"] |= {"fine_tuning": fine_tuning, "lora_rank": 2}
    for stage in ("encoder", "decoder"):
        recipe["train"][stage] |= {"batch_size": 8, "learning_rate": 0.01}
    (out / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return command(out, "train", "--dataset", work / "data", "--steps", steps, "--out", out / "target")


@pytest.mark.parametrize("fine_tuning", ["lora", "full"])
@pytest.mark.slow
def test_it_learns_reloads_alone_and_decodes_exactly(work, tmp_path, fine_tuning):
    backbone = shutil.copytree(work / "vlm", tmp_path / "vlm")
    assert train(work, tmp_path, backbone, fine_tuning) == 0
    before = AutoModel.from_pretrained(backbone).text_model.layers[0].mlp.up_proj.weight
    shutil.rmtree(backbone)
    change = (
        load_checkpoint(tmp_path / "target").weights["decoder.model.layers.0.mlp.up_proj.weight"] - before
    )
    assert (torch.linalg.matrix_rank(change, rtol=1e-3) == 2) == (fine_tuning == "lora")
    assert change.any()

    places = ("--policy", tmp_path / "target", "--dataset", work / "data", "--out", tmp_path / "both")
    assert command(tmp_path, "distill", *places, "--steps", 20) == 0
    plain, exact = (
        vlachunk.load_policy(tmp_path / "both", decoding, device="cpu", dtype="float64", depth=21)
        for decoding in ("plain", "exact")
    )
    errors = []
    for at in range(0, 27, 3):
        chunk, reference = exact.predict(*request(FRAMES[at])), plain.predict(*request(FRAMES[at]))
        assert chunk.tokens == reference.tokens
        assert chunk.passes < reference.passes
        wanted = np.stack([frame["action"] for frame in FRAMES[at : at + 3]])
        errors.append(
            [abs(guess - wanted).mean() for guess in (chunk.actions, FRAMES[at]["observation.state"])]
        )
    learnt, standing_still = np.mean(errors, axis=0)
    assert learnt < standing_still / 2


def test_a_backbone_or_image_size_that_cannot_work_is_refused(work, tmp_path, capsys):
    assert train(work, tmp_path, work / "vlm", image_size=20) == 2
    assert "a multiple of 8 up to 32, not 20" in capsys.readouterr().err
    save_model(tmp_path / "llama")
    assert train(work, tmp_path, tmp_path / "llama") == 2
    assert "not a SmolVLM" in capsys.readouterr().err


@pytest.mark.slow
def test_the_real_backbone_reads_an_image_and_words_as_transformers_does():
    size = load_recipe("smolvlm-256m").policy
    try:
        pretrained = load_pretrained(size, torch.device("cpu"))
    except vlachunk.VlachunkError as error:
        if "the Hub said" not in str(error):
            raise
        pytest.skip(str(error))
    image = np.random.default_rng(0).integers(256, size=(512, 512, 3), dtype=np.uint8)
    processor = AutoProcessor.from_pretrained(size.backbone)
    turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": TASK}]}]
    text = processor.apply_chat_template(turn).rstrip("\n")
    inputs = processor(
        text=text,
        images=[Image.fromarray(image)],
        do_image_splitting=False,
        size={"longest_edge": 512},
        return_tensors="pt",
    )
    with torch.no_grad():
        wanted = AutoModel.from_pretrained(size.backbone, dtype=torch.float32)(**inputs).last_hidden_state
        seen = pretrained.frozen.encode_images(torch.from_numpy(image[None]), fast=False)
        prefix = pretrained.frozen.prefix(seen.unbind(), TASK)
        torch.testing.assert_close(
            pretrained.text_tower(inputs_embeds=prefix[None])[0], wanted, atol=1e-2, rtol=0
        )
