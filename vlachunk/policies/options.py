"""How a policy is asked to run."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from vlachunk.errors import InputError
from vlachunk.files import Fields
from vlachunk.types import LOSSY_DECODINGS

_RANGES = {  # for a policy with continuous actions
    "tolerance": (int | float, "a number", 0, 1_000_000),
    "refresh": (int, "a whole number", 0, 1_000_000),
    "flow_steps": (int, "a whole number", 1, 1000),
    "blend_ticks": (int, "a whole number", 1, 1000),
}


@dataclass(frozen=True)
class Options:
    """The settings that `load_policy` takes."""

    decoding: str = "exact"
    tolerance: float | None = None
    device: str | None = None
    dtype: str | None = None
    depth: int | str = "dynamic"
    trust_remote_code: bool = False
    refresh: int | None = None
    flow_steps: int | None = None
    overrides: Fields | None = None  # of a LeRobot policy's config, as its --policy.* flags give them
    blend_ticks: int | None = None

    def __post_init__(self) -> None:
        if self.overrides is None:
            return
        try:
            is_valid = isinstance(self.overrides, dict) and json.loads(json.dumps(self.overrides)) is not None
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise InputError(f"overrides must map settings to JSON values, unlike {self.overrides!r}.")
        if "type" in self.overrides:
            raise InputError("A checkpoint has its own type, so leave out --policy.type.")

    @property
    def is_int8(self) -> bool:
        return self.dtype in ("int8", "torch.int8")

    @property
    def is_lossy(self) -> bool:
        is_drafted = self.decoding in LOSSY_DECODINGS and self.tolerance != 0
        return is_drafted or bool(self.lossy_settings)

    @property
    def lossy_settings(self) -> str:
        """Words for the lossy settings other than the decoding, such as "in 2 steps (lossy)"."""
        settings = ["in int8"] if self.is_int8 else []
        if self.flow_steps:
            settings.append(f"in {self.flow_steps} steps")
        if self.blend_ticks:
            settings.append(f"blended over {self.blend_ticks} ticks")
        return f"{', '.join(settings)} (lossy)" if settings else ""

    def validate_for_tokens(self) -> None:
        self._require_no_blend()
        self.validate_without_draft()

    def validate_without_draft(self) -> None:
        if self.refresh is not None:
            raise InputError("Only a flow policy, Diffusion or ACT takes refresh.")
        self._require_no_flow_steps()
        self._require_ranges(["blend_ticks"])

    def validate_for_audits(self) -> None:
        self._require_no_flow_steps()
        self._require_ranges(_RANGES)
        if self.blend_ticks and self.decoding in LOSSY_DECODINGS:
            raise InputError(
                f"blend_ticks joins a policy's own chunks, so it cannot go with {self.decoding}."
            )

    def validate_for_flow(self) -> None:
        self._require_no_blend()
        self._require_ranges(_RANGES)

    def _require_ranges(self, names: Iterable[str]) -> None:
        for name in names:
            if (value := getattr(self, name)) is None:
                continue
            kind, noun, lowest, highest = _RANGES[name]
            if isinstance(value, bool) or not isinstance(value, kind) or not lowest <= value <= highest:
                raise InputError(f"The {name} must be {noun} from {lowest} to {highest}, not {value!r}.")
            if name in ("tolerance", "refresh") and self.decoding != "relaxed":
                raise InputError(f"A {name} applies to relaxed decoding only, not to {self.decoding}.")

    def _require_no_blend(self) -> None:
        if self.blend_ticks is not None:
            raise InputError(
                "blend_ticks is for policies such as ACT and Diffusion, and not for flow or token policies."
            )

    def _require_no_flow_steps(self) -> None:
        if self.flow_steps is not None:
            raise InputError(
                "Only a flow policy on our engine (SmolVLA, pi0 or pi0.5) takes flow_steps. "
                "Another may have its own setting, such as --policy.num_inference_steps."
            )
