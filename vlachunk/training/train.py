"""Train a VLA on a dataset: the encoder first, then the decoder on its features."""

from pathlib import Path

import torch

from vlachunk.errors import InputError
from vlachunk.policies.native.action_tokens import ActionTokenizer
from vlachunk.policies.native.checkpoint import expected_shapes, save_checkpoint
from vlachunk.policies.native.config import Architecture, PolicyConfig
from vlachunk.policies.native.sentences import SentenceEncoder
from vlachunk.policies.native.views import mean_view
from vlachunk.policies.native.weights import Checkpoint, prefixed
from vlachunk.settings import validated
from vlachunk.training.dataset import Dataset, spans, spread
from vlachunk.training.dataset_source import DatasetSource
from vlachunk.training.decoder_stage import DecoderStage, TunedStage
from vlachunk.training.encoder_stage import EncoderStage
from vlachunk.training.examples import Wordings, store_examples
from vlachunk.training.fitting import fit, require_room
from vlachunk.training.joints import describe_joint_kinds, with_joint_kinds
from vlachunk.training.pretrained import Pretrained, load_pretrained
from vlachunk.training.recipe import TokenRecipe
from vlachunk.training.store import build_store
from vlachunk.training.team import teamwork

_FIRST_VIEWS, _FEATURES_A_SHARD = 32, 256


def train(recipe: TokenRecipe, source: DatasetSource, out: Path, device: torch.device) -> None:
    settings = recipe.train
    with teamwork(out, device) as team:
        dataset = Dataset(source, recipe.policy.chunk_steps)
        size, sample = with_joint_kinds(recipe.policy, dataset), dataset.sample
        if size.backbone and not dataset.cameras:
            raise InputError(f"{dataset.root} has no camera, and a backbone needs one.")
        pretrained = load_pretrained(size, team.device) if size.backbone else None
        frozen = pretrained.frozen if pretrained else None
        wordings = Wordings(dataset, (frozen or SentenceEncoder(str(size.text_encoder))).embed_all)
        config = _describe(size, dataset, wordings.embeddings.shape[1], pretrained)
        tokenizer = ActionTokenizer.fit(
            sample.chunks, sample.states, config.is_offset, size.bins, config.state_columns
        )
        if team.leads:
            print(
                f"{dataset.count} frames in {len(dataset.episode_starts)} episodes.",
                describe_joint_kinds(config),
            )
        run_key = f"{dataset.fingerprint} {size.model_dump_json(exclude_defaults=True)}"
        examples = store_examples(team, dataset, config, tokenizer, frozen, run_key)

        torch.manual_seed(settings.seed)
        first = EncoderStage(config, examples, sample, wordings, team.device)
        run_key += f" {settings.seed}"
        fit(team, "encoder", first, first.loss, settings.encoder, settings.seed, run_key)
        run_key += settings.encoder.model_dump_json()
        features = build_store(
            team, "features", run_key, spans(dataset.count, _FEATURES_A_SHARD), first.features
        )

        torch.manual_seed(settings.seed)
        second = (
            TunedStage(config, settings, features, team.device, pretrained, examples, wordings)
            if pretrained
            else DecoderStage(config, settings, features, team.device)
        )
        run_key += settings.model_dump_json()
        fit(team, "decoder", second, second.loss, settings.decoder, settings.seed, run_key, second.own_rates)

        if team.leads:
            weights = {
                **prefixed("encoder", first.encoder.state_dict()),
                **second.export(),
                "action_low": torch.from_numpy(tokenizer.low),
                "action_high": torch.from_numpy(tokenizer.high),
            }
            if pretrained:
                weights |= prefixed("backbone", pretrained.frozen_weights)
            else:
                weights["instruction_embeddings"] = wordings.embeddings[: len(dataset.tasks)]
            save_checkpoint(
                Checkpoint(config, weights, None, pretrained.tokenizer_json if pretrained else None), out
            )
            print(f"Wrote the policy to {out}. `vlachunk distill` adds a draft.")


def _describe(
    size: Architecture, dataset: Dataset, text_size: int, pretrained: Pretrained | None
) -> PolicyConfig:
    starts = spread(dataset.episode_starts, _FIRST_VIEWS)
    firsts = [frame for start in starts for frame in dataset.images(range(start, start + 1))]
    values = {
        "architecture": size,
        "cameras": dataset.cameras,
        "joints": dataset.joints,
        "rate_hz": dataset.rate_hz,
        "text_size": text_size,
        "instructions": dataset.tasks,
        "state_names": None if dataset.state_names == dataset.joints else dataset.state_names,
        "first_views": {name: mean_view(frame[name] for frame in firsts) for name in dataset.cameras},
        "backbone": pretrained and pretrained.config,
    }
    config = validated(PolicyConfig, values, "The recipe, for this dataset,")
    require_room(expected_shapes(config))
    return config
