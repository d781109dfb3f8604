"""Train a small SmolVLA on a dataset, and write it as LeRobot does."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from lerobot.policies import make_pre_post_processors
from torch import Tensor

from vlachunk.files import atomic_folder, write_json
from vlachunk.policies.lerobot.folder import DATASET_FILE, VLM_FOLDER
from vlachunk.training.dataset import Dataset, spans, spread
from vlachunk.training.dataset_source import DatasetSource
from vlachunk.training.examples import MIN_STD
from vlachunk.training.fitting import fit
from vlachunk.training.recipe import SmolVlaRecipe
from vlachunk.training.smolvla.blank import blank_policy, write_vlm
from vlachunk.training.smolvla.stages import FlowStage, Prompts, SeeingStage, signed
from vlachunk.training.store import Rows, build_store
from vlachunk.training.team import teamwork
from vlachunk.types import ACTION, STATE

_FRAMES_A_SHARD, _VIEWS_FOR_THE_MEAN = 256, 1024


def train(recipe: SmolVlaRecipe, source: DatasetSource, out: Path, device: torch.device) -> None:
    size, settings = recipe.policy, recipe.train
    with teamwork(out, device) as team, TemporaryDirectory() as vlm:
        dataset = Dataset(source, size.chunk_steps)
        write_vlm(Path(vlm), size, dataset)
        torch.manual_seed(settings.seed)
        policy, sample = blank_policy(Path(vlm), size, dataset), dataset.sample
        flow = policy.model.to(team.device)
        scales = {
            STATE: _statistics(sample.states),
            ACTION: _statistics(sample.chunks.reshape(-1, len(dataset.joints))),
        }

        def read(span: range) -> Rows:
            numbers = dataset.numbers(span)
            return {
                "view": np.stack([frame[size.camera] for frame in dataset.images(span)]),
                "state": _scaled(numbers.states, scales[STATE]),
                "chunk": _scaled(numbers.chunks, scales[ACTION]),
                "side_labels": _scaled(numbers.side_labels, _statistics(sample.side_labels)),
                "task": numbers.tasks,
            }

        shards, run_key = (
            spans(dataset.count, _FRAMES_A_SHARD),
            f"{dataset.fingerprint} {size.model_dump_json()}",
        )
        examples = build_store(team, "frames", run_key, shards, read)
        mean_view = signed(examples.take(spread(range(len(examples)), _VIEWS_FOR_THE_MEAN))["view"]).mean(0)
        tokenizer = flow.vlm_with_expert.processor.tokenizer
        text = tokenizer([f"{task}\n" for task in dataset.tasks], padding=True, return_tensors="pt")
        prompts = Prompts(flow, text.input_ids.to(team.device), text.attention_mask.bool().to(team.device))

        first = SeeingStage(flow, prompts, examples, mean_view.to(team.device))
        run_key += f" {settings.seed}"
        fit(team, "encoder", first, first.loss, settings.encoder, settings.seed, run_key)
        run_key += settings.encoder.model_dump_json()
        features = build_store(team, "features", run_key, shards, first.features)
        second = FlowStage(flow, prompts, features)
        fit(team, "decoder", second, second.loss, settings.decoder, settings.seed, run_key)

        if team.leads:
            first.absorb_mean_view()
            with atomic_folder(out) as staging:
                write_vlm(staging / VLM_FOLDER, size, dataset)
                _save(policy.cpu(), scales, dataset, staging, out / VLM_FOLDER)
            print(f"Wrote the policy to {out}. `vlachunk distill` adds a draft.")


def _save(
    policy: Any, scales: dict[str, dict[str, Tensor]], dataset: Dataset, folder: Path, vlm: Path
) -> None:
    for processor in make_pre_post_processors(policy.config, dataset_stats=scales):
        processor.save_pretrained(folder)
    policy.config.vlm_model_name = vlm.as_posix()
    policy.save_pretrained(folder)
    names = {STATE: dataset.state_names, ACTION: dataset.joints}
    features = {key: {"names": list(each)} for key, each in names.items()}
    write_json(folder / DATASET_FILE, {"format_version": 1, "fps": dataset.rate_hz, "features": features})


def _statistics(values: np.ndarray) -> dict[str, Tensor]:
    found = {
        "mean": values.mean(0),
        "std": values.std(0).clip(MIN_STD),
        "min": values.min(0),
        "max": values.max(0),
    }
    return {name: torch.from_numpy(each) for name, each in found.items()}


def _scaled(values: np.ndarray, statistics: dict[str, Tensor]) -> np.ndarray:
    return (values - statistics["mean"].numpy()) / statistics["std"].numpy()
