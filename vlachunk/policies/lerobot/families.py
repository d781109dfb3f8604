"""From the folder of one of LeRobot's policies to its model, for each type and decoding."""

from pathlib import Path

from lerobot.policies import PreTrainedPolicy

from vlachunk.errors import CheckpointError
from vlachunk.models.devices import release_memory, resolve_device, resolve_dtype
from vlachunk.policies.engine import Model
from vlachunk.policies.flow.engine import FlowEngine
from vlachunk.policies.lerobot.checking import checked_engine, warn_of_plain
from vlachunk.policies.lerobot.denoisers import tap_euler_steps
from vlachunk.policies.lerobot.flow import ExactFlow, FlowAdapter, PlainFlow
from vlachunk.policies.lerobot.folder import policy_type
from vlachunk.policies.lerobot.loading import WithoutRandomWeights, load_weights
from vlachunk.policies.lerobot.model import LeRobotModel
from vlachunk.policies.lerobot.pi0 import Pi0, Pi05
from vlachunk.policies.lerobot.relaxed import RelaxedModel, load_flow_draft
from vlachunk.policies.lerobot.smolvla import SmolVla
from vlachunk.policies.lerobot.tokens import CachedWriter, NatVlaWriter, Pi0FastWriter, TokenModel
from vlachunk.policies.lerobot.weights import UnsupportedModelError, WeightConverter
from vlachunk.policies.options import Options
from vlachunk.types import LOSSY_DECODINGS

FLOW_ADAPTERS: dict[str, type[FlowAdapter]] = {"smolvla": SmolVla, "pi0": Pi0, "pi05": Pi05}
WRITERS: dict[str, type[CachedWriter]] = {"pi0_fast": Pi0FastWriter, "nat_vla": NatVlaWriter}


def load_lerobot(folder: Path, options: Options) -> Model:
    kind = policy_type(folder)
    if kind in WRITERS:
        return TokenModel(folder, options, WRITERS[kind])
    draft = load_flow_draft(folder) if options.decoding in LOSSY_DECODINGS else None
    if kind in FLOW_ADAPTERS:
        model: LeRobotModel = _load_flow(folder, options, FLOW_ADAPTERS[kind])
        draft = draft if isinstance(model, ExactFlow) else None
    else:
        model = LeRobotModel(folder, load_weights(folder, resolve_device(options.device), options), options)
        tap_euler_steps(model.policy)
        model.require_no_other_inputs()
    return RelaxedModel(model, draft, options) if draft else model


def _load_flow(folder: Path, options: Options, kind: type[FlowAdapter]) -> PlainFlow:
    device = resolve_device(options.device)
    dtype = resolve_dtype(options.dtype) if options.dtype else None

    def cast(policy: PreTrainedPolicy) -> None:
        if dtype:
            kind(policy).cast(dtype)

    def load() -> FlowAdapter:
        with WithoutRandomWeights():
            adapter = kind(load_weights(folder, device, options, dtype, cast))
        adapter.steps = options.flow_steps or adapter.steps
        return adapter

    def build_engine(model: PlainFlow) -> FlowEngine:
        cameras = {key: model.spec.cameras[name] for name, key in model.camera_keys.items()}
        return checked_engine(model.adapter, WeightConverter(model.adapter.device, dtype, owns=True), cameras)

    if options.decoding != "plain":
        try:
            return ExactFlow(folder, load(), options, build_engine)
        except UnsupportedModelError as why:
            if options.decoding == "draft":
                raise CheckpointError(f"The draft in {folder} cannot run, since {why}.") from why
            warn_of_plain(policy_type(folder) or "flow", why)
        finally:
            release_memory(device)
    # The engine has taken those weights apart, so they are read again.
    return PlainFlow(folder, load(), options)
