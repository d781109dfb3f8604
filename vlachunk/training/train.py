"""Train a VLA on a dataset: the encoder first, then the decoder on its features."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from vlachunk.errors import InputError, require_choice
from vlachunk.policies.native.checkpoint import expected_shapes, save_checkpoint
from vlachunk.policies.native.config import Architecture, PolicyConfig, mean_view
from vlachunk.policies.native.model import Checkpoint, SentenceEncoder, prefixed
from vlachunk.policies.native.tokenizer import ActionTokenizer, JointLayout, without_outliers
from vlachunk.settings import validated
from vlachunk.spec import is_gripper, is_velocity_key
from vlachunk.training import stages
from vlachunk.training.dataset import Dataset, DatasetSource, spans, spread
from vlachunk.training.fit import fit, require_room
from vlachunk.training.recipe import TokenRecipe
from vlachunk.training.store import build_store, process_group

_FIRST_VIEWS = 32
_FEATURES_A_SHARD = 256
_MIN_CORRELATION = 0.5
_MAX_TRACKING_ERROR = 0.7  # of the action's own spread


def train(
    recipe: TokenRecipe,
    source: DatasetSource,
    out: Path,
    device: torch.device,
    differences: Sequence[str] | None = None,
) -> None:
    """Train a policy and write it to `out`. `differences` replaces the recipe's list of delta actions."""
    settings = recipe.train
    with process_group(out, device) as group:
        dataset = Dataset(source, recipe.policy.chunk_steps)
        size = with_joint_kinds(recipe.policy, dataset, differences)
        sample = dataset.sample
        if size.backbone and not dataset.cameras:
            raise InputError(f"{dataset.root} has no camera, and a backbone needs one.")
        pretrained = stages.load_pretrained(size, group.device) if size.backbone else None
        frozen = pretrained.frozen if pretrained else None
        wordings = stages.Wordings(dataset, (frozen or SentenceEncoder(str(size.text_encoder))).embed_all)
        config = _describe(size, dataset, wordings.embeddings.shape[1], pretrained)
        layout = config.is_offset, size.bins, config.state_columns
        tokenizer = ActionTokenizer.fit(sample.chunks, sample.states, *layout)
        if group.is_main_process:
            counts = f"{dataset.count} frames in {len(dataset.episode_starts)} episodes."
            print(counts, describe_joint_kinds(config))
        run_key = f"{dataset.fingerprint} {size.model_dump_json(exclude_defaults=True)}"
        examples = stages.store_examples(group, dataset, config, tokenizer, frozen, run_key)

        torch.manual_seed(settings.seed)
        first = stages.EncoderStage(config, examples, sample, wordings, group.device)
        run_key += f" {settings.seed}"
        fit(group, "encoder", first, first.loss, settings.encoder, settings.seed, run_key)
        run_key += settings.encoder.model_dump_json()
        shards = spans(dataset.count, _FEATURES_A_SHARD)
        features = build_store(group, "features", run_key, shards, first.features)

        torch.manual_seed(settings.seed)
        second = (
            stages.TunedStage(config, settings, features, group.device, pretrained, examples, wordings)
            if pretrained
            else stages.DecoderStage(config, settings, features, group.device)
        )
        run_key += settings.model_dump_json()
        fit(
            group,
            "decoder",
            second,
            second.loss,
            settings.decoder,
            settings.seed,
            run_key,
            second.pretrained_rates,
        )

        if group.is_main_process:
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
            tokenizer_json = pretrained.tokenizer_json if pretrained else None
            save_checkpoint(Checkpoint(config, weights, None, tokenizer_json), out)
            print(f"Wrote the policy to {out}. `vlachunk distill` adds a draft.")


def _describe(
    size: Architecture, dataset: Dataset, text_size: int, pretrained: stages.Pretrained | None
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


def with_joint_kinds(size: Architecture, dataset: Dataset, differences: Sequence[str] | None) -> Architecture:
    if differences is not None:
        size = size.model_copy(update={"difference_joints": tuple(differences)})
    for key in ("absolute_joints", "difference_joints"):
        for joint in getattr(size, key) or ():
            require_choice(f"joint in {key}", joint, dataset.joints)
    if size.absolute_joints is not None:
        return size
    kinds = {
        joint: "difference" if joint in size.difference_joints else _kind(joint, dataset)
        for joint in dataset.joints
    }
    unknown = [joint for joint, kind in kinds.items() if kind is None]
    if unknown and differences is None and not size.difference_joints:
        raise InputError(
            f"The actions {', '.join(unknown)} do not follow a measured joint. Is each a position, which a "
            "hold repeats, or a velocity or change, which it must set to zero? List those of the second "
            "kind, even if there are none: --differences, or the recipe's policy.difference_joints."
        )
    absolute = tuple(joint for joint, kind in kinds.items() if kind in ("absolute", None))
    delta_joints = tuple(joint for joint, kind in kinds.items() if kind == "difference")
    return size.model_copy(update={"absolute_joints": absolute, "difference_joints": delta_joints})


def find_delta_joints(dataset: Dataset) -> list[bool]:
    """Return which actions seem to be velocities or changes. It may guess, so no hold may depend on it."""
    delta_joints = []
    for joint in dataset.joints:
        kind = _kind(joint, dataset)
        action, _, change = _samples(joint, dataset)
        follows = kind is None and len(change) and change.std() > 0 and action.std() > 0
        delta_joints.append(
            kind == "difference" or bool(follows and np.corrcoef(action, change)[0, 1] > _MIN_CORRELATION)
        )
    return delta_joints


def describe_joint_kinds(layout: JointLayout) -> str:
    kinds = {
        "Offsets from the measured position": layout.is_offset,
        "Absolute": layout.is_absolute,
        "Moves, which are zero in a hold": layout.is_difference,
    }
    listed = {meaning: ", ".join(np.array(layout.joints)[chosen]) for meaning, chosen in kinds.items()}
    return " ".join(f"{meaning}: {joints}." for meaning, joints in listed.items() if joints)


def _kind(joint: str, dataset: Dataset) -> str | None:
    """Return "difference", "offset" or "absolute", or None if the dataset does not show which."""
    if is_velocity_key(joint) or dataset.joints.index(joint) in (dataset.stated_delta_joints or ()):
        return "difference"
    action, state, _ = _samples(joint, dataset)
    # As an offset, a joint that never moves would follow its own sag.
    if len(values := np.unique(action)) == 1 or (len(values) == 2 and is_gripper(joint)):
        return "absolute"
    if len(action) and np.sqrt(np.mean((action - state) ** 2)) < _MAX_TRACKING_ERROR * action.std():
        is_offset = joint in dataset.state_names and len(values) > 2 and not is_gripper(joint)
        return "offset" if is_offset else "absolute"
    return "absolute" if is_gripper(joint) or dataset.stated_delta_joints is not None else None


def _samples(joint: str, dataset: Dataset) -> np.ndarray:
    """Return [3, frames]: the joint's action, its state, and that state's change, if it has one."""
    index = dataset.joints.index(joint)
    names = dataset.state_names
    column = names.index(joint) if joint in names else index
    if column >= len(names):
        return np.empty((3, 0))
    sample = dataset.sample
    columns = [sample.chunks[:, 0, index], sample.states[:, column], dataset.sample_state_changes[:, column]]
    together = np.stack(columns, 1)
    return together[~np.isnan(without_outliers(together)).any(1)].astype(np.float64).T
