"""From a flow policy's folder to its model, for each decoding."""

from pathlib import Path
from typing import Any

from vlachunk.errors import CheckpointError
from vlachunk.models.devices import release_memory, resolve_device, resolve_dtype
from vlachunk.policies.lerobot.checking import warn_of_plain
from vlachunk.policies.lerobot.flow import ExactFlow, PlainFlow
from vlachunk.policies.lerobot.flow_draft import load_flow_draft
from vlachunk.policies.lerobot.folder import policy_type
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.loading import WithoutRandomWeights, load_weights
from vlachunk.policies.lerobot.relaxed import RelaxedFlow
from vlachunk.policies.lerobot.weights import UnsupportedModelError
from vlachunk.policies.session import Options
from vlachunk.types import LOSSY_DECODINGS


def build(folder: Path, options: Options, layout: type[FlowLayout]) -> PlainFlow:
    model = _build(folder, options, layout)
    model.is_lossy = options.is_lossy
    return model


def _build(folder: Path, options: Options, layout: type[FlowLayout]) -> PlainFlow:
    device, dtype = resolve_device(options.device), resolve_dtype(options.dtype) if options.dtype else None
    draft = load_flow_draft(folder) if options.decoding in LOSSY_DECODINGS else None

    def load() -> FlowLayout:
        def cast(policy: Any) -> None:
            if dtype:
                layout(policy).cast(dtype)

        with WithoutRandomWeights():
            loaded = layout(load_weights(folder, device, options.trust_remote_code, dtype, cast))
        loaded.steps = options.flow_steps or loaded.steps
        return loaded

    if options.decoding != "plain":
        try:
            return (
                RelaxedFlow(folder, load(), dtype, draft, options)
                if draft
                else ExactFlow(folder, load(), dtype)
            )
        except UnsupportedModelError as why:
            if options.decoding == "draft":
                raise CheckpointError(f"The draft in {folder} cannot run, since {why}.") from why
            warn_of_plain(policy_type(folder) or "flow", why)
        release_memory(device)  # the engine has taken those weights apart, so they are read again
    return PlainFlow(folder, load())
