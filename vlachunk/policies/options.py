"""How a policy is asked to run."""

from dataclasses import dataclass

from vlachunk.errors import InputError
from vlachunk.types import LOSSY_DECODINGS

_RANGES = {  # for a flow policy
    "tolerance": (int | float, "a number", 0, 1_000_000),
    "refresh": (int, "a whole number", 0, 1_000_000),
    "flow_steps": (int, "a whole number", 1, 1000),
}


@dataclass(frozen=True)
class Options:
    """As `load_policy` takes them."""

    decoding: str = "exact"
    tolerance: float | None = None
    device: str | None = None
    dtype: str | None = None
    depth: int | str = "dynamic"
    trust_remote_code: bool = False
    refresh: int | None = None
    flow_steps: int | None = None

    @property
    def is_lossy(self) -> bool:
        is_drafted = self.decoding in LOSSY_DECODINGS and self.tolerance != 0
        return is_drafted or self.flow_steps is not None

    def require_those_of_tokens(self) -> None:
        for name in ("refresh", "flow_steps"):
            if getattr(self, name) is not None:
                raise InputError(f"Only a flow policy (SmolVLA, pi0 or pi0.5) takes {name}.")

    def require_those_of_flow(self) -> None:
        for name, (kind, noun, least, most) in _RANGES.items():
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:
                raise InputError(f"The {name} must be {noun} from {least} to {most}, not {value!r}.")
            if name != "flow_steps" and self.decoding != "relaxed":
                raise InputError(f"A {name} applies to relaxed decoding only, not to {self.decoding}.")
