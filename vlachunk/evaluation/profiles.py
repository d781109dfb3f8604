"""Cost profiles: what `vlachunk bench` measured on some machine, as a cost for the virtual clock."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from vlachunk.errors import InputError, require_choice
from vlachunk.files import bundled
from vlachunk.settings import describe_invalid

POLICY = "policy"  # the benchmarked policy's own curve, beside those of random decoders
_BUNDLED = ("smolvla-cpu",)
_MAX_BYTES = 10_000_000


class _Curve(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    decoder: str
    tokens: list[PositiveInt]
    ms: list[PositiveFloat]
    encode_ms: float | None = None
    draft_ms: float | None = None
    prefill_ms: NonNegativeFloat | None = None
    state_ms: NonNegativeFloat = 0.0


def read_profile(source: str) -> dict[str, Any]:
    """`MeasuredCost`'s arguments, from "PATH" or "PATH:DECODER". The path is a bench.json, or its folder."""
    if source in _BUNDLED and not Path(source).exists():
        source = str(bundled("configs", "bench", f"{source}.json"))
    name, _, decoder = (source, "", "") if Path(source).expanduser().exists() else source.rpartition(":")
    path = Path(name or source).expanduser()
    path = path / "bench.json" if path.is_dir() else path
    curves = {curve.decoder: curve for curve in _read_curves(path)}
    if not decoder and POLICY not in curves and len(curves) > 1:
        raise InputError(
            f"{path} has costs for {', '.join(curves)}. Choose one, as in {path}:{[*curves][-1]}."
        )
    decoder = decoder or (POLICY if POLICY in curves else next(iter(curves)))
    require_choice(f"decoder in {path}", decoder, curves)
    curve = curves[decoder]
    rises = curve.tokens[:1] == [1] and all(first < second for first, second in pairwise(curve.tokens))
    if not rises or len(curve.ms) != len(curve.tokens) or min(curve.encode_ms or 0, curve.draft_ms or 0) < 0:
        raise InputError(f"{path} is not a cost profile: each count of tokens, rising from 1, needs a time.")
    return {
        "tokens": curve.tokens,
        "ms": curve.ms,
        # A random decoder has neither part, so they cost what they do in the simple model.
        "encode_ms": curve.ms[0] if curve.encode_ms is None else curve.encode_ms,
        "draft_ms": curve.ms[0] / 10 if curve.draft_ms is None else curve.draft_ms,
    } | ({} if curve.prefill_ms is None else {"prefill_ms": curve.prefill_ms, "state_ms": curve.state_ms})


def _read_curves(path: Path) -> list[_Curve]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"the limit is {_MAX_BYTES} bytes.")
        bench = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the cost profile {path}: {error}") from error
    if not isinstance(bench, dict) or (bench.get("format"), bench.get("format_version")) != (
        "vlachunk.bench",
        1,
    ):
        raise InputError(f"{path} is not a bench.json of format version 1. `vlachunk bench` writes one.")
    try:
        stored = [
            *filter(None, [bench.get("policy_cost")]),
            *bench.get("pass_cost", ()),
            *bench.get("flow_profiles", ()),
        ]
        curves = [_Curve.model_validate(each) for each in stored]
    except ValidationError as error:
        raise InputError(f"The cost profile {path} is not valid. {describe_invalid(error)}") from error
    except TypeError as error:
        raise InputError(f"The cost profile {path} is not valid: {error}") from error
    if not curves:
        raise InputError(
            f"{path} holds no cost of a pass. `vlachunk bench` measures one for a policy that writes tokens "
            "or has a draft, or with --cost-only or --flow. For any other policy, "
            "give --pass-ms or --clock wall."
        )
    return curves
