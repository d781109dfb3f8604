"""One entry for each kind of checkpoint. Reading the table imports neither torch nor LeRobot."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from vlachunk.errors import InputError, require_choice
from vlachunk.policies.configs import CONFIG_FILE, read_json
from vlachunk.policies.lerobot import folder as lerobot
from vlachunk.policies.native import spec as native
from vlachunk.policies.session import Options
from vlachunk.spec import PolicySpec
from vlachunk.types import DECODINGS, decoding_label

MOST_REFRESH, MOST_FLOW_STEPS, MOST_TOLERANCE = 1_000_000, 1000, 1_000_000


@dataclass(frozen=True)
class Family:
    """Work that needs torch is named as "module:function", and imported when it is used."""

    describe: Callable[[Path], PolicySpec]
    build: str  # (folder, Options, and the `layout` if there is one) -> Model
    bench: str  # a PolicyBench
    distill: str | None = None  # (DistillJob)
    decodings: tuple[str, ...] = ()  # none if it runs in one way only, which "exact" and "plain" both name
    dtypes: tuple[str, ...] = ("float32",)
    default_dtype: str | None = "float32"  # None leaves it to the checkpoint and the device
    batches: tuple[str, ...] = ()  # the decodings that can
    require_options: Callable[[Options], None] = lambda options: _require_no_flow_options(options)
    needs_draft: bool = False  # for its lossy decodings, which are then not always there
    stores_joints: bool = False  # whether their names and order are the checkpoint's own, and so are fixed
    why_not_lossy: str = "has no draft"
    title: str = "A LeRobot {kind} policy"
    layout: str | None = None  # the class that knows this model's own layers

    def load(self, folder: Path, options: Options) -> Any:
        """Its `Model`."""
        return resolve_name(self.build)(
            folder, options, *([resolve_name(self.layout)] if self.layout else [])
        )

    def settle(self, kind: str, options: Options) -> Options:
        """With the defaults filled in. What this family cannot do is refused."""
        title = self.title.format(kind=kind)
        require_choice("decoding", options.decoding, DECODINGS)
        is_known = options.decoding in (self.decodings or ("exact", "plain"))
        if not is_known or (options.tolerance is not None and "relaxed" not in self.decodings):
            raise InputError(f"{title} {self.why_not_lossy}, so it cannot decode relaxed or draft.")
        self.require_options(options)
        if options.dtype is None:
            return replace(options, dtype=self.default_dtype)
        if (name := options.dtype.removeprefix("torch.")) not in self.dtypes and not self.decodings:
            raise InputError(f"{title} runs in its checkpoint's own precision. Leave dtype out.")
        require_choice(f"dtype for {title[0].lower()}{title[1:]}:", name, self.dtypes)
        return options

    def description(self, kind: str, options: Options) -> str:
        steps = f", in {options.flow_steps} steps (lossy)" if options.flow_steps else ""
        how = f", with {decoding_label(options.decoding)} decoding{steps}."
        return self.title.format(kind=kind) + (how if self.decodings else _WITHOUT_SPECULATION)


def _require_no_flow_options(options: Options) -> None:
    for name in ("refresh", "flow_steps"):
        if getattr(options, name) is not None:
            raise InputError(f"Only a flow policy (SmolVLA, pi0 or pi0.5) takes {name}.")


def _require_flow_options(options: Options) -> None:
    ranges = {
        "tolerance": (int | float, "a number", 0, MOST_TOLERANCE),
        "refresh": (int, "a whole number", 0, MOST_REFRESH),
        "flow_steps": (int, "a whole number", 1, MOST_FLOW_STEPS),
    }
    for name, (kind, noun, least, most) in ranges.items():
        if (value := getattr(options, name)) is None:
            continue
        if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:
            raise InputError(f"The {name} must be {noun} from {least} to {most}, not {value!r}.")
        if name != "flow_steps" and options.decoding != "relaxed":
            raise InputError(f"A {name} applies to relaxed decoding only, not to {options.decoding}.")


_WITHOUT_SPECULATION = ". It runs asynchronously, without speculation."
_NATIVE = Family(
    native.read_spec,
    build="vlachunk.policies.native.vla:build",
    bench="vlachunk.bench.policies:NATIVE",
    distill="vlachunk.training.distill:distill_folder",
    decodings=DECODINGS,
    dtypes=("float32", "float64", "bfloat16"),
    batches=DECODINGS,
    stores_joints=True,
    title="A vlachunk policy",
)
_AS_IT_IS = Family(
    lerobot.read_spec,
    build="vlachunk.policies.lerobot.model:build",
    bench="vlachunk.bench.policies:AS_IT_IS",
)
_TOKENS = replace(
    _AS_IT_IS,
    build="vlachunk.policies.lerobot.tokens:TokenModel",
    bench="vlachunk.bench.policies:TOKENS",
    distill="vlachunk.training.token_distill:distill_tokens",
    decodings=("exact", "plain"),
    dtypes=("float32", "bfloat16"),
    why_not_lossy="has tokens whose neighbours are not nearby actions",
)
_FLOW = replace(
    _AS_IT_IS,
    build="vlachunk.policies.lerobot.flow_loading:build",
    bench="vlachunk.bench.policies:FLOW",
    distill="vlachunk.training.flow.distill:distill_flow",
    decodings=DECODINGS,
    dtypes=("float32", "bfloat16"),
    default_dtype=None,
    batches=("exact", "plain"),  # a draft's licence is its own episode's
    needs_draft=True,
    require_options=_require_flow_options,
)
SERVED = replace(_AS_IT_IS, default_dtype=None)
"""A policy on a server, which settles how it decodes."""
FAMILIES = {
    "vlachunk": _NATIVE,
    "pi0_fast": replace(_TOKENS, layout="vlachunk.policies.lerobot.pi0_fast:Pi0FastWriter"),
    "nat_vla": replace(_TOKENS, layout="vlachunk.policies.lerobot.nat_vla:NatVlaWriter"),
    "smolvla": replace(_FLOW, layout="vlachunk.policies.lerobot.smolvla:SmolVla"),
    "pi0": replace(_FLOW, layout="vlachunk.policies.lerobot.pi0:Pi0"),
    "pi05": replace(_FLOW, layout="vlachunk.policies.lerobot.pi05:Pi05"),
}


def find_family(folder: Path) -> tuple[str, Family]:
    """The checkpoint's type, and its entry. A LeRobot policy that has none runs as it is."""
    config = read_json(folder / CONFIG_FILE)
    kind = str(config.get("type")) if isinstance(config, dict) else ""
    if kind not in FAMILIES:  # a folder that is not LeRobot's either is refused as one of ours
        kind = lerobot.policy_type(folder) or "vlachunk"
    return kind, FAMILIES.get(kind, _AS_IT_IS)


def flow_layouts() -> dict[str, str]:
    """By LeRobot's name for each policy that the flow engine runs."""
    return {kind: each.layout for kind, each in FAMILIES.items() if each.build == _FLOW.build and each.layout}
