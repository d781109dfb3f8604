"""Distil a draft policy from the target's answers along its own closed-loop rollouts."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, smooth_l1_loss
from tqdm import tqdm

from vlachunk.policy.checkpoint import Checkpoint, Draft, Weights, save_checkpoint
from vlachunk.policy.config import DraftConfig
from vlachunk.policy.model import PROMPT, VlaModel
from vlachunk.policy.network import DraftNetwork
from vlachunk.policy.observations import read_observation
from vlachunk.sim.task import SortingTask, training_rng
from vlachunk.speculation.loop import decode
from vlachunk.speculation.protocols import Request
from vlachunk.training.fitting import fit, load_progress, progress_folder, save_progress
from vlachunk.training.recipe import DistillRecipe

_EPISODES_A_SHARD = 100
_PARALLEL_EPISODES = 50
_TICKS_A_CHUNK = (1, 2, 3)  # shorter than the executor's, for more answers from each episode


def distill(checkpoint: Checkpoint, recipe: DistillRecipe, out: Path, device: torch.device) -> None:
    """Write the checkpoint, with a new draft, to `out`."""
    model = VlaModel(checkpoint, device, torch.float32)
    run_key = f"{checkpoint.sha256()} {recipe.seed} {recipe.episodes}"
    with progress_folder(out) as progress:
        answers = _gather_answers(model, recipe, progress, run_key)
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


def _gather_answers(model: VlaModel, recipe: DistillRecipe, progress: Path, run_key: str) -> Weights:
    """Features [n, feature_size] and the target's tokens for them [n, chunk_tokens], saved shard by shard."""
    scenes = [SortingTask() for _ in range(min(recipe.episodes, _PARALLEL_EPISODES))]
    shards = []
    with tqdm(total=recipe.episodes, desc="rollouts", unit="episode") as bar:
        for start in range(0, recipe.episodes, _EPISODES_A_SHARD):
            episodes = range(start, min(start + _EPISODES_A_SHARD, recipe.episodes))
            path = progress / f"answers-{start}.safetensors"
            shard = load_progress(path, run_key)
            if shard is None:
                shard = _roll_out(model, scenes, episodes, recipe.seed)
                save_progress(path, shard, run_key)
            shards.append(shard)
            bar.update(len(episodes))
    return {name: torch.cat([shard[name] for shard in shards]) for name in shards[0]}


def _roll_out(model: VlaModel, scenes: list[SortingTask], episodes: range, seed: int) -> Weights:
    """Run episodes side by side, so that the target answers them in batches."""
    waiting, idle = list(episodes), list(scenes)
    running: list[SortingTask] = []
    all_features: list[Tensor] = []
    all_tokens: list[Tensor] = []
    while waiting or running:
        while waiting and idle:
            running.append(idle.pop())
            running[-1].reset(training_rng("distill", seed, waiting.pop()))
        views = [read_observation(scene.world.observe(), model.config) for scene in running]
        features = torch.cat(
            [model.encode(*view, scene.instruction) for view, scene in zip(views, running, strict=True)]
        )
        tokens: list[list[int]] = [[] for _ in running]
        for verified in decode(
            model.target(features), [Request(PROMPT, model.config.chunk_tokens)] * len(running)
        ):
            tokens[verified.row] += verified.tokens
        ticks = _TICKS_A_CHUNK[len(all_tokens) % len(_TICKS_A_CHUNK)]
        for scene, (_, state), chunk in zip(running, views, tokens, strict=True):
            for action in model.tokenizer.decode(chunk, state)[:ticks]:
                scene.world.command(action)
                scene.advance()
        all_features.append(features.cpu())
        all_tokens.append(torch.tensor(tokens))
        idle += [scene for scene in running if scene.outcome]
        running = [scene for scene in running if not scene.outcome]
    return {"features": torch.cat(all_features), "tokens": torch.cat(all_tokens)}
