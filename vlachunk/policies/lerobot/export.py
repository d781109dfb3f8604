"""`vlachunk export`: a policy's stages as ONNX graphs, with all else that it needs to run without torch."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from vlachunk.errors import CheckpointError, muted
from vlachunk.files import atomic_folder, make_folder
from vlachunk.models.kernels.backend import Backend
from vlachunk.policies.draft_inputs import QUERIES
from vlachunk.policies.engine import ANY_INSTRUCTION
from vlachunk.policies.exported import format as stored
from vlachunk.policies.exported.graphs import CPU
from vlachunk.policies.exported.loading import (
    AUDIT_NOISE,
    EMBEDDINGS,
    TOLERANCE,
    check_chunks,
    distance_from_lerobot,
)
from vlachunk.policies.exported.model import NOISY, OUTPUT, PULLS, TIMES, ExportedModel
from vlachunk.policies.exported.processors import Processors
from vlachunk.policies.folders import DRAFT_FOLDER, fingerprint
from vlachunk.policies.layout import as_array
from vlachunk.policies.lerobot import export_processors
from vlachunk.policies.lerobot.adapter import PlainModel
from vlachunk.policies.lerobot.families import ADAPTERS, load_lerobot
from vlachunk.policies.lerobot.folder import policy_type
from vlachunk.policies.lerobot.sampler import StagedSampler
from vlachunk.policies.lerobot.stored_draft import load_flow_draft
from vlachunk.policies.lerobot.weights import UnsupportedModelError, WeightConverter
from vlachunk.policies.options import Options
from vlachunk.policies.relaxed import AuditSettings
from vlachunk.policies.schedules import DiffusionSchedule
from vlachunk.policies.stages import draw_noise
from vlachunk.progress import stage
from vlachunk.spec import PolicySpec
from vlachunk.types import ENVIRONMENT

_HOST = torch.device("cpu")
_CHECK_TASKS = (ANY_INSTRUCTION, "Put the 2 blue caf\u00e9 cups into the LEFT bin, then wait")


def export_policy(folder: Path, out: Path, options: Options) -> list[str]:
    """Write the export to `out`, and return lines that say how it compares, and what did not carry over."""
    if (kind := policy_type(folder)) not in ADAPTERS:
        raise CheckpointError(
            f"Only {', '.join(ADAPTERS)} can be exported, and this is {kind or 'not one of them'}."
        )
    with stage("Loading the policy"):
        model = load_lerobot(folder, replace(options, decoding="plain", device="cpu", dtype="float32"))
    assert isinstance(model, PlainModel)
    export_processors.require_known_steps(model)
    sampler = _portable_sampler(model)
    spec = replace(model.spec, resizes=False)
    notes = _describe_limits(model)
    with atomic_folder(out) as staging, torch.random.fork_rng(devices=[]):
        make_folder(staging)
        export_processors.save_tokenizer(model, staging / stored.TOKENIZER_FILE)
        arrays = export_processors.processor_arrays(model) | _rtc_arrays(model)
        _save(arrays, staging / stored.PROCESSORS_FILE)
        with stage("Running LeRobot's own code, to compare with"):
            _save(_check_arrays(model, sampler), staging / stored.CHECK_FILE)
        config = stored.ExportConfig(
            policy_type=model.kind,
            spec=stored.stored_spec(spec),
            layout=stored.StoredLayout.of(sampler.layout),
            camera_keys=model.camera_keys,
            execution_steps=sampler.layout.rows if model.rtc_limits else model.chunk_spec.execution_steps,
            ensemble_coefficient=model.ensemble_coefficient,
            rtc_limits=model.rtc_limits,
            task_ending="\n" if export_processors.adds_a_new_line(model) else "",
            draft=_save_draft(folder, staging, model, sampler, arrays, notes),
            check_tasks=_CHECK_TASKS,
            files={path.name: "" for path in staging.iterdir()},
        )
        batch = Processors(staging, config, spec).batch(spec.dummy_observation(), ANY_INSTRUCTION)
        inputs = {key: torch.from_numpy(values) for key, values in batch.items() if key != QUERIES}
        if stored.IS_WORD in inputs:  # so that no padding is dropped from the shapes that the graphs get
            inputs[stored.IS_WORD][:] = True
        _export_stages(sampler, inputs, staging)
        config.save(staging, fingerprint(folder))
        del model, sampler
        with stage("Checking the export"):
            config = stored.read_export_config(staging)
            distance = distance_from_lerobot(staging, config, ExportedModel(staging, config, CPU, Options()))
        if not distance <= TOLERANCE:
            raise CheckpointError(
                f"The export's actions differ from LeRobot's by {distance:.2g} of their size."
            )
    return [f"Its actions differ from LeRobot's by {distance:.1e} of their size.", *notes]


def _portable_sampler(model: PlainModel) -> StagedSampler:
    """Build our stages on torch's ordinary operators, which ONNX has too."""
    converter = WeightConverter(_HOST, torch.float32, owns=False, backend=Backend(torch.float32, "dense"))
    try:
        model.adapter.require_known_settings()
        with torch.no_grad():
            return model.adapter.build(converter, fixed_shapes=False)
    except UnsupportedModelError as why:
        raise CheckpointError(f"This {model.kind} policy cannot be exported, as {why}.") from why


def _describe_limits(model: PlainModel) -> list[str]:
    notes = []
    if model.spec.resizes and model.spec.cameras:
        sizes = ", ".join(f"{name} at {shape[1]}x{shape[0]}" for name, shape in model.spec.cameras.items())
        notes.append(f"It takes only frames of its training's size: {sizes}.")
    if model.rtc_limits:
        notes.append("Its chunks come whole, and their first rows do not come ahead of the rest.")
    return notes


def _rtc_arrays(model: PlainModel) -> dict[str, np.ndarray]:
    if model.rtc_limits is None:
        return {}
    counts = range(model.rtc_limits.horizon + 1)
    pulls = [
        [as_array(model.adapter.rtc_pull(delay, max(1, horizon))) for delay in counts] for horizon in counts
    ]
    return {PULLS: np.array(pulls)}


def _check_arrays(model: PlainModel, sampler: StagedSampler) -> dict[str, np.ndarray]:
    """Return random inputs, and the noise and the actions that LeRobot has for them."""
    rng = np.random.default_rng(0)
    arrays: dict[str, np.ndarray] = {}
    for index in range(len(_CHECK_TASKS)):
        for moment in range(model.spec.history):
            arrays |= {
                f"{index}.{moment}.{key}": values for key, values in _random_inputs(model.spec, rng).items()
            }
    chunks = check_chunks(model.session(), model.spec, arrays, _CHECK_TASKS)
    for index in range(len(_CHECK_TASKS)):
        torch.manual_seed(index)
        arrays[f"{index}.noise"] = draw_noise(sampler.layout, 1, _HOST)
        torch.manual_seed(index)
        arrays[f"{index}.actions"] = next(chunks)
    return arrays


def _random_inputs(spec: PolicySpec, rng: np.random.Generator) -> dict[str, np.ndarray]:
    low, high = (-1, 1) if spec.state_range is None else spec.state_range
    state = rng.uniform(low, high, spec.state_size or 0)
    environment = rng.uniform(np.min(low), np.max(high), spec.environment_size)
    pixels = {f"pixels.{name}": rng.integers(0, 256, shape, np.uint8) for name, shape in spec.cameras.items()}
    return {"agent_pos": state.astype(np.float32), ENVIRONMENT: environment.astype(np.float32)} | pixels


def _save_draft(
    folder: Path,
    staging: Path,
    model: PlainModel,
    sampler: StagedSampler,
    arrays: dict[str, np.ndarray],
    notes: list[str],
) -> AuditSettings | None:
    """Write the folder's draft, if it has one. If it cannot come along, add a note."""
    if not (folder / DRAFT_FOLDER).is_dir():
        return None
    draft = load_flow_draft(folder).for_layout(sampler.layout)
    weights = draft.weights | {AUDIT_NOISE: draft.audit_noise}
    if (embeddings := model.adapter.word_embeddings(sampler)) is not None:
        if any(arrays[f"{key}.offset"].any() for key in model.camera_keys.values()):
            notes.append("Its draft is left out, because that learnt from normalised frames.")
            return None
        weights[EMBEDDINGS] = as_array(embeddings)
    make_folder(staging / DRAFT_FOLDER)
    _save(weights, staging / stored.DRAFT_FILE)
    return draft.settings


def _save(arrays: dict[str, np.ndarray], path: Path) -> None:
    save_file({name: np.ascontiguousarray(values) for name, values in arrays.items()}, path)


@torch.no_grad()
def _export_stages(sampler: StagedSampler, inputs: dict[str, Tensor], folder: Path) -> None:
    stages = sampler.stages
    layout = sampler.layout
    # This call also fills the caches that the stages keep, which a trace must find filled.
    leaves, structure = tree_flatten(stages.encode(inputs))
    context = {f"context_{index}": leaf.clone() for index, leaf in enumerate(leaves)}

    def encode(*values: Tensor) -> Sequence[Tensor]:
        return tree_flatten(stages.encode(dict(zip(inputs, values, strict=True))))[0]

    def denoise(x: Tensor, t: Tensor, *values: Tensor) -> Sequence[Tensor]:
        return [stages.denoise(tree_unflatten(list(values), structure), x, t)]

    with stage("Exporting the encoder"):
        _export_graph(encode, inputs, list(context), folder / stored.ENCODE_FILE)
    if layout.schedule is None:
        return
    is_speculated = isinstance(layout.schedule, DiffusionSchedule)  # so that a pass takes several steps
    count = 2 if is_speculated else 1
    times = torch.from_numpy(np.ones(count, layout.schedule.time_dtype))
    given = {NOISY: torch.zeros(count, layout.rows, layout.size), TIMES: times} | context
    with stage("Exporting the denoiser"):
        _export_graph(
            denoise, given, [OUTPUT], folder / stored.DENOISE_FILE, (NOISY, TIMES) if is_speculated else ()
        )


def _export_graph(
    function: Callable[..., Sequence[Tensor]],
    inputs: dict[str, Tensor],
    outputs: list[str],
    path: Path,
    batched: Sequence[str] = (),
) -> None:
    """Export a function to ONNX. The `batched` inputs may have any size in their first dimension."""

    class Stage(torch.nn.Module):
        def forward(self, values: list[Tensor]) -> Sequence[Tensor]:
            return function(*values)

    shapes = [{0: torch.export.Dim.DYNAMIC} if name in batched else None for name in inputs]
    with warnings.catch_warnings(action="ignore"), muted(logging.getLogger("torch.onnx")):
        program = torch.export.export(
            Stage(), (list(inputs.values()),), dynamic_shapes=(shapes,), strict=False
        )
        torch.onnx.export(
            program, f=path, input_names=list(inputs), output_names=outputs, external_data=True, verbose=False
        )
