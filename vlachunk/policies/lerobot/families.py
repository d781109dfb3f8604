"""Loading the model in a LeRobot policy's folder, for each type and decoding."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from lerobot.policies import PreTrainedPolicy

from vlachunk.errors import CheckpointError
from vlachunk.models.devices import cuda_precision, release_memory, resolve_device, resolve_dtype
from vlachunk.policies.engine import Model
from vlachunk.policies.lerobot.act import Act
from vlachunk.policies.lerobot.adapter import Adapter, PlainModel
from vlachunk.policies.lerobot.checking import checked_sampler, warn_of_plain
from vlachunk.policies.lerobot.diffusion import Diffusion
from vlachunk.policies.lerobot.folder import policy_type
from vlachunk.policies.lerobot.interception import intercept_euler_steps
from vlachunk.policies.lerobot.loading import WithoutRandomWeights, load_weights
from vlachunk.policies.lerobot.lowering import lowering_or_plain
from vlachunk.policies.lerobot.model import LeRobotModel
from vlachunk.policies.lerobot.pi0 import Pi0, Pi05
from vlachunk.policies.lerobot.sampler import LeRobotSampler
from vlachunk.policies.lerobot.smolvla import SmolVla
from vlachunk.policies.lerobot.stored_draft import load_flow_draft
from vlachunk.policies.lerobot.tokens import CachedWriter, NatVlaWriter, Pi0FastWriter, TokenModel
from vlachunk.policies.lerobot.weights import UnsupportedModelError, WeightConverter
from vlachunk.policies.options import Options
from vlachunk.policies.relaxed import RelaxedModel
from vlachunk.types import LOSSY_DECODINGS

ADAPTERS: dict[str, type[Adapter]] = {
    "smolvla": SmolVla,
    "pi0": Pi0,
    "pi05": Pi05,
    "act": Act,
    "diffusion": Diffusion,
}
WRITERS: dict[str, type[CachedWriter]] = {"pi0_fast": Pi0FastWriter, "nat_vla": NatVlaWriter}


@torch.inference_mode(False)  # or the check could not run LeRobot's guidance on the weights
def load_lerobot(folder: Path, options: Options) -> Model:
    kind = policy_type(folder) or ""
    if kind in WRITERS:
        return TokenModel(folder, options, WRITERS[kind])
    draft = load_flow_draft(folder) if options.decoding in LOSSY_DECODINGS else None
    model = _load_tuned(folder, options, kind) if kind in ADAPTERS else _load_lowered(folder, options)
    if draft is None or isinstance(model, PlainModel):
        return model
    return RelaxedModel(model, draft.for_layout(model.target.layout), options)


def _load_tuned(folder: Path, options: Options, kind: str) -> LeRobotModel:
    device = resolve_device(options.device)
    dtype = resolve_dtype(options.dtype) if options.dtype and not options.is_int8 else None
    in_pieces = ADAPTERS[kind].stores_parameters_as_they_are

    def cast(policy: PreTrainedPolicy) -> None:
        if dtype:
            ADAPTERS[kind](policy).cast(dtype)

    def load() -> Adapter:
        with WithoutRandomWeights():
            return ADAPTERS[kind](load_weights(folder, device, options, dtype, cast, in_pieces), options)

    def load_on_our_stages() -> LeRobotModel:
        adapter = load()
        converter = WeightConverter(adapter.device, torch.int8 if options.is_int8 else dtype, owns=True)
        return adapter.tuned_model(folder, partial(checked_sampler, adapter, converter))

    if options.decoding != "plain":
        try:
            return load_on_our_stages()
        except UnsupportedModelError as why:
            if options.decoding == "draft":
                raise CheckpointError(f"The draft in {folder} cannot run, since {why}.") from why
            warn_of_plain(kind, why)
        release_memory(device)
    # The conversion has taken those weights apart, so they are read again.
    return load().plain_model(folder)


def _load_lowered(folder: Path, options: Options) -> LeRobotModel:
    model = LeRobotModel(folder, load_weights(folder, resolve_device(options.device), options), options)
    intercept_euler_steps(model.policy)
    model.require_no_other_inputs()
    if options.decoding == "plain":
        return model
    sampler = model.sampler
    assert isinstance(sampler, LeRobotSampler)

    def trial() -> Callable[[], torch.Tensor]:
        model.reset()
        return partial(sampler.predict, model.dummy_batch())

    dtype = resolve_dtype(options.dtype) if options.dtype else None
    sampler.precision = partial(cuda_precision, model.device, allows_tf32=dtype != torch.float32)
    sampler.lowered = lowering_or_plain(model.policy, dtype, trial)
    model.reset()
    return model
