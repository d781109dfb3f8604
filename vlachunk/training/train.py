"""Train a VLA on a dataset: the encoder first, then the decoder on its features."""

from pathlib import Path

import torch

from vlachunk.errors import require_choice
from vlachunk.policy.action_tokens import ActionTokenizer
from vlachunk.policy.checkpoint import Checkpoint, prefixed, save_checkpoint
from vlachunk.policy.config import Architecture, PolicyConfig
from vlachunk.policy.views import mean_view
from vlachunk.settings import validated
from vlachunk.training.decoder_stage import DecoderStage
from vlachunk.training.encoder_stage import EncoderStage, Wordings
from vlachunk.training.fitting import fit, progress_folder
from vlachunk.training.frames import Frames, load_frames
from vlachunk.training.recipe import Recipe


def train(recipe: Recipe, dataset: Path, out: Path, device: torch.device) -> None:
    size, settings = recipe.policy, recipe.train
    with progress_folder(out) as progress:
        frames = load_frames(dataset, size.chunk_steps, progress)
        for key in ("absolute_joints", "difference_joints"):
            for joint in getattr(size, key):
                require_choice(f"joint in {key}", joint, frames.joints)
        wordings = Wordings(frames, size.text_encoder)
        config = _describe(size, frames, wordings.embeddings.shape[1])
        tokenizer = ActionTokenizer.fit(frames.chunks, frames.states, config.is_offset, size.bins)
        tokens = torch.from_numpy(tokenizer.encode(frames.chunks, frames.states))
        run_key = f"{frames.fingerprint} {settings.seed} {size.model_dump_json(exclude_defaults=True)}"

        torch.manual_seed(settings.seed)
        first = EncoderStage(config, frames, wordings, tokens, device)
        fit(first, first.loss, settings.encoder, settings.seed, progress / "encoder.safetensors", run_key)

        torch.manual_seed(settings.seed)
        second = DecoderStage(config, settings, first.features(), tokens, device)
        run_key += settings.model_dump_json()
        fit(second, second.loss, settings.decoder, settings.seed, progress / "decoder.safetensors", run_key)

        weights = {
            **prefixed("encoder", first.encoder.state_dict()),
            **second.export(),
            "action_low": torch.from_numpy(tokenizer.low),
            "action_high": torch.from_numpy(tokenizer.high),
            "instruction_embeddings": wordings.embeddings[: len(frames.tasks)],
        }
        save_checkpoint(Checkpoint(config, weights), out)


def _describe(size: Architecture, frames: Frames, text_size: int) -> PolicyConfig:
    values = {
        "architecture": size,
        "cameras": {name: images.shape[1:] for name, images in frames.images.items()},
        "joints": frames.joints,
        "rate_hz": frames.rate_hz,
        "text_size": text_size,
        "instructions": frames.tasks,
        "state_names": None if frames.state_names == frames.joints else frames.state_names,
        "first_views": {
            name: mean_view(images[index] for index in frames.episode_starts)
            for name, images in frames.images.items()
        },
    }
    return validated(PolicyConfig, values, "The recipe, for this dataset,")
