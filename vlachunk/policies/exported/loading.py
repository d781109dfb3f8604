"""Loading an exported policy. A provider is only used if it reproduces LeRobot's stored chunks."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vlachunk.control.messages import Session
from vlachunk.errors import CheckpointError, VlachunkError, logger
from vlachunk.files import cached_on_disk
from vlachunk.policies.engine import Model
from vlachunk.policies.exported.format import CHECK_FILE, DRAFT_FILE, ExportConfig, read_export_config
from vlachunk.policies.exported.graphs import CPU, choose_provider, runtime_version
from vlachunk.policies.exported.model import EmbeddedWordsReader, ExportedModel, draw_noise
from vlachunk.policies.options import Options
from vlachunk.policies.relaxed import CalibratedDraft, RelaxedModel
from vlachunk.spec import PolicySpec
from vlachunk.types import ENVIRONMENT, LOSSY_DECODINGS, Observation

AUDIT_NOISE = "audit_noise"  # in the draft's file, like the next
EMBEDDINGS = "embeddings"
TOLERANCE = 1e-3  # a root mean square, as a share of the actions' own
_COMMITTED_ROWS = slice(1, 3)


def load_exported(folder: Path, options: Options) -> Model:
    config = read_export_config(folder)
    config.require_intact(folder)
    has_draft = options.decoding in LOSSY_DECODINGS
    if has_draft and config.draft is None:
        raise CheckpointError(f"{folder} has no draft. Export a policy to which `vlachunk distill` gave one.")
    model = _load_on_checked_provider(folder, config, options)
    if not (has_draft and config.draft):
        return model
    weights = config.arrays(folder, DRAFT_FILE)
    if EMBEDDINGS in weights:
        model.sampler.draft_reader = EmbeddedWordsReader(model.spec, weights.pop(EMBEDDINGS))
    noise = weights.pop(AUDIT_NOISE)
    return RelaxedModel(model, CalibratedDraft(config.draft, weights, noise), options)


def check_chunks(
    session: Session, spec: PolicySpec, stored: Mapping[str, np.ndarray], tasks: Sequence[str]
) -> Iterator[np.ndarray]:
    """Yield the actions for each stored input. Each chunk continues the one before, as on a robot."""
    committed = None
    for index, task in enumerate(tasks):
        *history, present = (
            _observation(spec, stored, f"{index}.{moment}") for moment in range(spec.history)
        )
        actions = session.predict({**present, "history": history}, task, committed).actions
        committed = actions[_COMMITTED_ROWS] if len(actions) > _COMMITTED_ROWS.stop else None
        yield actions


def distance_from_lerobot(folder: Path, config: ExportConfig, model: ExportedModel) -> float:
    """Return the largest distance of a chunk from the stored one, as a share of its size."""
    stored = config.arrays(folder, CHECK_FILE)
    noises = (stored[f"{index}.noise"] for index in range(len(config.check_tasks)))
    settings = model.blend_ticks, model.sampler.diffusion.depth
    model.blend_ticks, model.sampler.diffusion.depth = None, 0
    model.sampler.draw_noise = lambda shape: next(noises)
    distances = []
    for index, actions in enumerate(check_chunks(model.session(), model.spec, stored, config.check_tasks)):
        expected = stored[f"{index}.actions"]
        distances.append(np.linalg.norm(actions - expected) / max(float(np.linalg.norm(expected)), 1e-6))
    model.blend_ticks, model.sampler.diffusion.depth = settings
    model.sampler.draw_noise = draw_noise
    return float(np.max(distances))


def _observation(spec: PolicySpec, stored: Mapping[str, np.ndarray], prefix: str) -> Observation:
    pixels = {name: stored[f"{prefix}.pixels.{name}"] for name in spec.cameras}
    return {
        "pixels": pixels,
        "agent_pos": stored[f"{prefix}.agent_pos"],
        ENVIRONMENT: stored[f"{prefix}.{ENVIRONMENT}"],
    }


def _load_on_checked_provider(folder: Path, config: ExportConfig, options: Options) -> ExportedModel:
    provider = choose_provider(options.device)
    try:
        model = ExportedModel(folder, config, provider, options)

        def check() -> bytes:
            if not (distance := distance_from_lerobot(folder, config, model)) <= TOLERANCE:
                raise RuntimeError(f"its actions differ from LeRobot's by {distance:.2g} of their size")
            return b""

        # Another provider also depends on its driver and its device, so it is checked at every load.
        key = config.model_dump_json(), runtime_version(), platform.uname()
        cached_on_disk("export", key, check) if provider == CPU else check()
    except Exception as error:  # ONNX Runtime's errors share no base class
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if provider != CPU:
            logger.warning(f"This exported policy runs on the CPU, as {provider} failed its check: {cause}.")
            return _load_on_checked_provider(folder, config, replace(options, device=CPU))
        if isinstance(error, VlachunkError | ModuleNotFoundError):
            raise
        raise CheckpointError(f"ONNX Runtime {runtime_version()} cannot run {folder}: {cause}.") from error
    return model
