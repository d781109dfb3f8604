"""Distil a draft policy from the target's answers."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, smooth_l1_loss

from vlachunk.errors import InputError
from vlachunk.policies.native.checkpoint import load_checkpoint, save_checkpoint
from vlachunk.policies.native.config import DraftConfig
from vlachunk.policies.native.model import VlaModel
from vlachunk.policies.native.network import DraftNetwork
from vlachunk.policies.native.vla import VlaPolicy
from vlachunk.policies.native.weights import Checkpoint, Draft
from vlachunk.policies.weights import outline, shapes_of
from vlachunk.training import held_out
from vlachunk.training.answers import answer_frames, answer_rollouts
from vlachunk.training.dataset import Dataset
from vlachunk.training.dataset_source import DatasetSource
from vlachunk.training.distill_job import DistillJob
from vlachunk.training.fitting import fit, require_room
from vlachunk.training.recipe import Recipe
from vlachunk.training.team import teamwork


def distill(
    checkpoint: Checkpoint,
    whole: Recipe,
    out: Path,
    device: torch.device,
    source: DatasetSource | None = None,
) -> None:
    """Write the checkpoint, with a new draft, to `out`. Without a dataset, the target's rollouts serve."""
    recipe, target_sha256 = whole.distill, checkpoint.sha256()
    require_room(shapes_of(outline(DraftNetwork, checkpoint.config, recipe.hidden_size)))
    with teamwork(out, device) as team:
        model = VlaModel(checkpoint, team.device, torch.float32, fixed_shapes=False)
        if source:
            dataset = Dataset(source)
            run_key = f"{target_sha256} {dataset.fingerprint}"
            answers = answer_frames(team, model, dataset, held_out.first_held_out(dataset), run_key)
            requests = held_out.dataset_requests(dataset, held_out.held_out_frames(dataset))
        else:
            scenes = whole.collect.scenes(recipe.episodes)
            run_key = f"{target_sha256} {recipe.seed} {recipe.episodes} {whole.collect.env}"
            answers = answer_rollouts(team, model, scenes, recipe.seed, run_key)
            requests = held_out.scene_requests(VlaPolicy(model), scenes, 0, held_out.MOST_FRAMES)
        torch.manual_seed(recipe.seed)
        network = DraftNetwork(checkpoint.config, recipe.hidden_size).to(team.device)

        def loss(batch_size: int) -> Tensor:
            rows = answers.draw(batch_size)
            return _draft_loss(
                network, rows["features"].to(team.device), rows["tokens"].long().to(team.device)
            )

        fit(
            team,
            "draft",
            network,
            loss,
            recipe.draft,
            recipe.seed,
            f"{run_key} {recipe.seed} {recipe.hidden_size}",
        )
        if team.leads:
            model.draft, depth = network, checkpoint.config.chunk_tokens
            drafted = VlaPolicy(model, depth=depth)
            undrafted = VlaPolicy(model, first_guess=drafted.stand_still, depth=depth)
            report = held_out.measure_acceptance(
                {"with_draft": drafted, "without_draft": undrafted}, requests
            )
            config = DraftConfig(
                hidden_size=recipe.hidden_size, bins=network.bins, target_sha256=target_sha256
            )
            save_checkpoint(replace(checkpoint, draft=Draft(config, network.state_dict(), report)), out)
            print(held_out.describe_acceptance(report), f"Wrote the policy and its draft to {out}", sep="\n")


def _draft_loss(network: DraftNetwork, features: Tensor, tokens: Tensor) -> Tensor:
    places, logits = network(features)
    absolute = network.is_absolute
    offsets = smooth_l1_loss(places[:, ~absolute], tokens[:, ~absolute].float(), reduction="sum")
    return (
        offsets + cross_entropy(logits.flatten(0, 1), tokens[:, absolute].flatten(), reduction="sum")
    ) / tokens.numel()


def distill_folder(job: DistillJob) -> None:
    if job.frames:
        raise InputError("--frames is for LeRobot's policies. For this one, choose frames with --episodes.")
    distill(load_checkpoint(job.folder), job.recipe, job.out, job.device, job.source)
