"""Distil a draft policy from the target's answers."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, smooth_l1_loss

from vlachunk.policy.checkpoint import Checkpoint, Draft, save_checkpoint
from vlachunk.policy.config import DraftConfig
from vlachunk.policy.model import VlaModel
from vlachunk.policy.network import DraftNetwork
from vlachunk.sim.catalog import CONVEYOR
from vlachunk.training.answers import answer_frames, answer_rollouts
from vlachunk.training.fitting import fit, progress_folder
from vlachunk.training.frames import load_frames
from vlachunk.training.recipe import Recipe


def distill(
    checkpoint: Checkpoint, whole: Recipe, out: Path, device: torch.device, dataset: Path | None = None
) -> None:
    """Write the checkpoint, with a new draft, to `out`. Without a dataset, the target's rollouts serve."""
    model, recipe = VlaModel(checkpoint, device, torch.float32), whole.distill
    run_key = f"{checkpoint.sha256()} {recipe.seed} {recipe.episodes}"
    with progress_folder(out) as progress:
        if dataset:
            frames = load_frames(dataset, 1, progress)
            run_key += f" {frames.fingerprint}"
            answers = answer_frames(model, frames, progress, run_key)
        else:
            scenes = whole.collect.scenes(recipe.episodes)
            run_key += "" if set(scenes) == {CONVEYOR} else f" {whole.collect.env}"
            answers = answer_rollouts(model, scenes, recipe.seed, progress, run_key)
        features, tokens = answers["features"].to(device), answers["tokens"].to(device)
        torch.manual_seed(recipe.seed)
        network = DraftNetwork(checkpoint.config, recipe.hidden_size).to(device)

        def loss(batch_size: int) -> Tensor:
            indices = torch.randint(len(tokens), (batch_size,))
            return _draft_loss(network, features[indices], tokens[indices])

        run_key += f" {recipe.hidden_size}"
        fit(network, loss, recipe.draft, recipe.seed, progress / "draft.safetensors", run_key)
        config = DraftConfig(
            hidden_size=recipe.hidden_size, bins=network.bins, target_sha256=checkpoint.sha256()
        )
        save_checkpoint(replace(checkpoint, draft=Draft(config, network.state_dict())), out)


def _draft_loss(network: DraftNetwork, features: Tensor, tokens: Tensor) -> Tensor:
    places, logits = network(features)
    absolute = network.is_absolute
    offsets = smooth_l1_loss(places[:, ~absolute], tokens[:, ~absolute].float(), reduction="sum")
    return (
        offsets + cross_entropy(logits.flatten(0, 1), tokens[:, absolute].flatten(), reduction="sum")
    ) / tokens.numel()
