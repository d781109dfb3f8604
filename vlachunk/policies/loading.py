"""`load_policy`, and the table of policy families.

A checkpoint is described without torch or LeRobot. Those are imported only as its weights are read.
"""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vlachunk.control.messages import Session
from vlachunk.control.runners import BasePolicy
from vlachunk.errors import ChunkError, InputError, logger, require_choice
from vlachunk.files import Fields, Json, read_json
from vlachunk.policies.engine import Model
from vlachunk.policies.folders import (
    CONFIG_FILE,
    DRAFT_FOLDER,
    EXPORT_KIND,
    find_policy,
    fingerprint,
    is_address,
)
from vlachunk.policies.lerobot.folder import policy_type, read_lerobot_spec
from vlachunk.policies.native.config import read_native_spec
from vlachunk.policies.options import Options
from vlachunk.remote.policy import RemotePolicy
from vlachunk.remote.process import ProcessRunner
from vlachunk.spec import PolicySpec
from vlachunk.speculation.acceptance import require_depth
from vlachunk.types import DECODINGS, LOSSY_DECODINGS, decoding_label

if TYPE_CHECKING:
    import torch

_LARGE_BYTES = 100_000_000


@dataclass(frozen=True)
class Family:
    """One kind of checkpoint."""

    name: str  # by which `bench` and `distill` find their own code for it
    describe: Callable[[Path, Fields | None], PolicySpec]  # with the overrides of its config
    load: Callable[[Path, Options], Model]
    decodings: tuple[str, ...] = ("exact", "plain")
    dtypes: tuple[str, ...] = ("float32",)
    default_dtype: str | None = "float32"  # None leaves it to the checkpoint and the device
    batches: tuple[str, ...] = ()  # the decodings that can
    require_options: Callable[[Options], None] = Options.validate_for_tokens
    audits: bool = False  # whether its lossy decodings need a draft, which it audits
    stores_joints: bool = False  # whether their names and order are the checkpoint's own, and so are fixed
    denoises: bool = False  # whether an older release counted all of its steps as one pass
    speculates_steps: bool = False
    why_not_lossy: str = "has no draft"
    title: str = "A LeRobot {kind} policy"

    def resolve_options(self, kind: str, options: Options) -> Options:
        """Return the options with their defaults filled in, or refuse those that this family cannot do."""
        title = self.title.format(kind=kind)
        require_choice("decoding", options.decoding, DECODINGS)
        if options.decoding not in self.decodings or (
            options.tolerance is not None and "relaxed" not in self.decodings
        ):
            raise InputError(f"{title} {self.why_not_lossy}, so it cannot decode relaxed or draft.")
        self.require_options(options)
        if self.speculates_steps:
            require_depth(options.depth)
        if options.dtype is None:
            return replace(options, dtype=self.default_dtype)
        name = options.dtype.removeprefix("torch.")
        require_choice(f"dtype for {title[0].lower()}{title[1:]}:", name, self.dtypes)
        if options.is_int8 and options.decoding == "plain":
            raise InputError("Plain decoding is LeRobot's own code, so it cannot run in int8.")
        return options

    def description(self, kind: str, options: Options) -> str:
        title = self.title.format(kind=kind)
        parts = title, f"with {decoding_label(options.decoding)} decoding", options.lossy_settings
        return f"{', '.join(filter(None, parts))}."


def _describe_native(folder: Path, overrides: Fields | None) -> PolicySpec:
    if overrides:
        raise InputError(
            f"A vlachunk policy has none of LeRobot's settings, such as {', '.join(overrides)}. "
            "--replan-ticks sets how many of a chunk's actions run."
        )
    return read_native_spec(folder)


def _describe_exported(folder: Path, overrides: Fields | None) -> PolicySpec:
    from vlachunk.policies.exported.format import read_export_spec

    return read_export_spec(folder, overrides)


def _load_exported(folder: Path, options: Options) -> Model:
    from vlachunk.policies.exported.loading import load_exported

    return load_exported(folder, options)


def _load_native(folder: Path, options: Options) -> Model:
    from vlachunk.policies.native.policy import load_native

    return load_native(folder, options)


def _load_lerobot(folder: Path, options: Options) -> Model:
    with _without_garbage_collection():  # importing LeRobot would set off many full collections
        from vlachunk.policies.lerobot.families import load_lerobot

    return load_lerobot(folder, options)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_LOWERED = Family(
    "lerobot",
    read_lerobot_spec,
    _load_lerobot,
    default_dtype=None,
    require_options=Options.validate_without_draft,
)
_AUDITED = replace(
    _LOWERED,
    name="audited",
    decodings=DECODINGS,
    audits=True,
    require_options=Options.validate_for_audits,
)
_DENOISING = replace(_AUDITED, denoises=True)
_TOKENS = Family(
    "tokens",
    read_lerobot_spec,
    _load_lerobot,
    dtypes=("float32", "bfloat16"),
    why_not_lossy="has tokens whose neighbours are not nearby actions",
)
_FLOW = replace(
    _AUDITED,
    dtypes=("float32", "bfloat16", "int8"),
    batches=("exact", "plain"),  # a draft's licence belongs to one episode
    require_options=Options.validate_for_flow,
)
_NATIVE = Family(
    "native",
    _describe_native,
    _load_native,
    decodings=DECODINGS,
    dtypes=("float32", "float64", "bfloat16"),
    batches=DECODINGS,
    stores_joints=True,
    title="A vlachunk policy",
)
_EXPORTED = replace(
    _DENOISING,
    name="exported",
    describe=_describe_exported,
    load=_load_exported,
    speculates_steps=True,
    title="An exported policy",
)
FAMILIES = {
    "vlachunk": _NATIVE,
    EXPORT_KIND: _EXPORTED,
    "pi0_fast": _TOKENS,
    "nat_vla": _TOKENS,
    "smolvla": _FLOW,
    "pi0": _FLOW,
    "pi05": _FLOW,
    "act": replace(_AUDITED, dtypes=_FLOW.dtypes),
    "diffusion": replace(_DENOISING, dtypes=_FLOW.dtypes, speculates_steps=True),
    **dict.fromkeys(("eo1", "evo1", "fineart_vla", "groot", "vla_jepa", "wall_x"), _DENOISING),
}
"""By the type in a checkpoint's config.json. A LeRobot policy that has no entry gets its layers lowered."""


class LoadedPolicy(BasePolicy):
    """A checkpoint. Its weights are read on first use, so a process that hands it over needs no torch."""

    def __init__(self, source: str | os.PathLike[str], options: Options, plugin: str | None = None) -> None:
        """Describe a checkpoint. `plugin` is the module that registers a third party's type with LeRobot."""
        self.folder = find_policy(source, None, options.trust_remote_code)
        config = read_json(self.folder / CONFIG_FILE)
        kind = str(config.get("type")) if isinstance(config, dict) else ""
        if kind not in FAMILIES:  # a folder that is not LeRobot's either is refused as one of ours
            kind = policy_type(self.folder) or "vlachunk"
        self.kind = kind
        self.family = family = FAMILIES.get(kind, _LOWERED)
        self.options = options = family.resolve_options(kind, options)
        is_audited = family.audits and options.decoding == "relaxed" and options.tolerance != 0
        self.spec = replace(family.describe(self.folder, options.overrides), is_audited=is_audited)
        self.description = family.description(kind, options)
        self.batches = options.decoding in family.batches
        self.stores_joints = family.stores_joints
        self.is_lossy = options.decoding in LOSSY_DECODINGS or options.is_lossy
        self.decoding_name = f"{options.decoding} {options.lossy_settings}".strip()  # for `decoding_label`
        self.arguments: Json = {"source": str(self.folder), **asdict(options)}  # of `open_policy`
        # A stored evaluation resumes only on the same arguments.
        for name in ("refresh", "flow_steps", "overrides", "blend_ticks"):
            if self.arguments[name] is None:
                del self.arguments[name]
        if family is _NATIVE:
            del self.arguments["trust_remote_code"]
        else:
            self.arguments["plugin"] = plugin or _registering_module(kind)
        self._warmed_for: str | None = None

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.folder)

    @property
    def is_large(self) -> bool:
        """Whether its chunks take long enough to gain from every core."""
        is_adapter = (self.folder / "adapter_config.json").exists()  # of a large model
        return is_adapter or sum(path.stat().st_size for path in self.folder.iterdir()) >= _LARGE_BYTES

    @property
    def decodings(self) -> tuple[str, ...]:
        """The decodings that this folder can run."""
        lacks_draft = self.family.audits and not (self.folder / DRAFT_FOLDER).is_dir()
        return tuple(name for name in self.family.decodings if not (lacks_draft and name in LOSSY_DECODINGS))

    def warm_up(self, task: str) -> None:
        if task != self._warmed_for:
            with suppress(ChunkError):  # grey frames may well get nonsense for an answer
                self.predict(self.spec.dummy_observation(), task)
            self.reset()  # or those frames would count as the episode's first
            self._warmed_for = task

    def describe_weights(self) -> Fields:
        stated = read_json(self.folder / CONFIG_FILE).get("weights_sha256")
        named = {"policy": str(self.folder), "decoding": self.options.decoding, "lossy": self.is_lossy}
        return named | {"hash": stated or self.fingerprint}

    def make_runner(self) -> ProcessRunner:
        self.close()
        return ProcessRunner(open_policy, self.is_large, **self.arguments)

    def close(self) -> None:
        """Free this process's copy of the weights. A later request reads them again."""
        vars(self).pop("session", None)
        self._warmed_for = None

    def load_model(self) -> Model:
        if plugin := self.arguments.get("plugin"):
            import_module(plugin)
        return self.family.load(self.folder, self.options)

    def _open_session(self) -> Session:
        return self.load_model().session()


OpenedPolicy = LoadedPolicy | RemotePolicy


def open_policy(source: str | os.PathLike[str], plugin: str | None = None, **settings: Any) -> OpenedPolicy:
    """Open a policy with the `settings` of `Options`. No weights are read yet."""
    options = Options(**settings)
    if not is_address(source):
        return LoadedPolicy(source, options, plugin)
    policy = RemotePolicy(str(source))
    allowed = Options(trust_remote_code=options.trust_remote_code)
    for name, value in asdict(options).items():
        if value != getattr(allowed, name) and (name, value) != ("decoding", policy.info.decoding):
            policy.close()
            raise InputError(
                f"The server at {policy.url} chooses the {name}, so give that to `vlachunk serve`."
            )
    return policy


def load_policy(
    source: str | os.PathLike[str],
    decoding: str = "exact",
    *,
    tolerance: float | None = None,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype | None" = None,
    depth: int | str = "dynamic",
    trust_remote_code: bool = False,
    revision: str | None = None,
    refresh: int | None = None,
    flow_steps: int | None = None,
    overrides: Fields | None = None,
    blend_ticks: int | None = None,
) -> OpenedPolicy:
    """Load and check a policy from a bundled name, a folder, a Hub id, or a "ws://HOST:PORT" address.

    - `decoding`: "exact" gives the model's own actions sooner, and "plain" is the reference. "relaxed" uses a
      draft where that is close to the model, and "draft" verifies nothing. Those two are lossy.
    - `tolerance`: how close a relaxed draft must be, in bins (default: 6) or audit thresholds (default: 1).
    - `refresh`: the drafted chunks between two audits (default: 4). With 0, every chunk is audited first.
    - `device`: "cpu", "cuda", "cuda:N" or "mps". The default is the best that is available.
    - `dtype`: "float32", "bfloat16", the lossy "int8", or for our own checkpoints "float64". By default,
      tokens are decoded in float32, and other actions at least as precisely as by LeRobot's commands.
    - `depth`: the tokens to draft in a round, or Diffusion's steps in a pass. It is a number, or "dynamic".
    - `trust_remote_code`: whether a checkpoint's own Python may run, as pi0_fast's tokenizer needs.
    - `revision`: a branch, tag or commit of a Hub id.
    - `flow_steps`: the number of Euler steps of a flow policy, in place of its own. It is lossy.
    - `overrides`: settings of a LeRobot policy's config, such as `{"n_action_steps": 10}`.
    - `blend_ticks`: the ticks over which a chunk of ACT or Diffusion fades in. It is lossy.

    A server chooses these settings itself.
    """
    if not is_address(source):
        source = find_policy(source, revision, trust_remote_code)
    elif revision:
        raise InputError("A server chooses the revision, so give `vlachunk serve` a folder that holds it.")
    policy = open_policy(
        source,
        decoding=decoding,
        tolerance=_builtin(tolerance),
        device=device and str(device),
        dtype=dtype and str(dtype),
        depth=depth,
        trust_remote_code=trust_remote_code,
        refresh=_builtin(refresh),
        flow_steps=_builtin(flow_steps),
        overrides=overrides or None,
        blend_ticks=_builtin(blend_ticks),
    )
    policy.session  # noqa: B018 (which loads it)
    if isinstance(policy, RemotePolicy) and policy.is_lossy:  # which the server chose, and not the caller
        logger.warning(policy.description)
    return policy


def _registering_module(kind: str) -> str | None:
    """Return the module that registered a policy type in this process, so that a worker can import it."""
    configs = sys.modules.get("lerobot.configs.policies")
    registered = configs and configs.PreTrainedConfig.get_known_choices().get(kind)
    return registered.__module__ if registered and registered.__module__ != "__main__" else None


def _builtin(number: float | None) -> float | None:
    return number.item() if isinstance(number, np.generic) else number
