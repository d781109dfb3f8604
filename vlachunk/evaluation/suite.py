"""What to evaluate: the keys of a suite file, which are also the flags and the arguments of `evaluate`."""

import json
from collections.abc import Collection, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from vlachunk.control.scheduler import MODES
from vlachunk.errors import InputError, require_choice
from vlachunk.files import Json, bundled
from vlachunk.observations import require_instruction
from vlachunk.settings import Count, Many, Settings, describe_invalid, read_yaml, typed, validated
from vlachunk.sim import DEFAULT_POLICY, DEFAULT_SCENE, SCENE_NAMES
from vlachunk.sim.env import MAX_TICKS
from vlachunk.spec import MAX_FPS
from vlachunk.types import DECODINGS

MAX_EPISODES = 200_000  # in a whole suite
POLICY = "policy"  # the benchmarked policy's own curve, beside those of random decoders
_BUNDLED = ("smolvla-cpu", "pusht-cpu")
_LATENCIES = ("latency_ms", "pass_ms", "cost_profile")
_MAX_BYTES = 10_000_000


def _key(default: object, meaning: str) -> Any:
    return pydantic.Field(default, description=meaning)


def _one_of(kind: str, choices: Collection[str]) -> pydantic.AfterValidator:
    def check(value: str) -> str:
        require_choice(kind, value, choices)
        return value

    return pydantic.AfterValidator(check)


def _as_instruction(task: object) -> object:
    if isinstance(task, str) and task.strip():
        require_instruction(task)
    return task


def _as_tolerance(given: object) -> int | float:
    """Parse a tolerance. A whole number stays an int, as a count of bins must be."""
    number = _NOT_NEGATIVE.validate_python(given)
    return int(number) if number.is_integer() else number


_NOT_NEGATIVE = pydantic.TypeAdapter[float](Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)])
Decoding = Annotated[str, _one_of("decoding", DECODINGS)]
ExecutorMode = Annotated[str, _one_of("executor mode", MODES)]
ClockName = Annotated[str, _one_of("clock", ("virtual", "wall"))]
Instruction = Annotated[str, pydantic.BeforeValidator(_as_instruction)]
PassMs = Annotated[float, pydantic.Field(ge=0, le=60_000)]
Rate = Annotated[float, pydantic.Field(gt=0, le=MAX_FPS)]
BatchSize = Annotated[int, pydantic.Field(ge=1, le=256)]
Refresh = Annotated[int, pydantic.Field(ge=0)]
Tolerance = Annotated[int | float, pydantic.BeforeValidator(_as_tolerance)]


class Exclusion(Settings):
    """A filter that leaves out the conditions which match all of its keys."""

    policy: Many[str] | None = None
    decoding: Many[Decoding] | None = None
    executor: Many[ExecutorMode] | None = None
    pass_ms: Many[PassMs] | None = None


class Variant(Settings):
    """A decoding, with settings of its own in place of the suite's."""

    decoding: Decoding = "exact"
    tolerance: Tolerance | None = None
    refresh: Refresh | None = None
    flow_steps: Count | None = None
    blend_ticks: Count | None = None
    replan_ticks: Count | None = None

    @pydantic.model_validator(mode="after")
    def _suits_its_decoding(self) -> Self:
        if self.decoding != "relaxed" and (self.tolerance is not None or self.refresh is not None):
            raise ValueError(f"tolerance and refresh apply to relaxed decoding only, not to {self.decoding}")
        return self


VARIANT_SETTINGS = ("tolerance", "refresh", "flow_steps", "blend_ticks", "replan_ticks")


class Suite(Settings):
    """The settings of an evaluation. Each key's description is also its flag's help."""

    policy: Many[str] = _key((DEFAULT_POLICY,), "a name, folder, Hub id, ws://HOST:PORT or module:function")
    decoding: Many[Decoding] = _key(("exact",), "exact, plain, relaxed (lossy) or draft (lossy)")
    variants: Many[Variant] | None = None  # in place of `decoding`
    executor: Many[ExecutorMode] = _key(("async",), "async, or sync, in which the robot waits for each chunk")
    latency_ms: Many[PassMs] | None = _key(None, "the inference time of a whole chunk (default: 0)")
    pass_ms: Many[PassMs] | None = _key(None, "the time of one pass, in place of --latency-ms")
    cost_profile: Many[str] | None = _key(None, "a bench.json, or PATH:DECODER, in place of --pass-ms")
    exclude: Many[Exclusion] | None = None
    env: Many[str] = _key((DEFAULT_SCENE,), SCENE_NAMES)

    episodes: Count = _key(20, "the number of episodes for each condition and task")
    seed: Annotated[int, pydantic.Field(ge=0, le=2**32)] = _key(0, "the seed of the first episode")
    clock: ClockName = _key("virtual", "virtual, or wall, which really waits for each latency")
    env_options: dict[str, pydantic.JsonValue] = _key({}, "arguments for the environment, as a JSON object")
    task: Instruction | None = _key(None, "the instruction (default: from the environment)")
    fps: Rate | None = _key(None, "the control rate in Hz (default: the environment's render_fps)")
    max_ticks: Count = _key(MAX_TICKS, "the number of ticks after which an episode has failed")
    action_names: Many[str] | None = _key(None, "the names of the environment's actions")
    differences: tuple[str, ...] | None = _key(None, "the actions that are velocities or changes")
    rename_map: dict[str, str] = _key({}, "a JSON map from the environment's names to the policy's")
    any_view: bool = _key(False, "run even if a camera looks turned or swapped")
    priced_as: str | None = _key(None, "a cost profile for counting compute, which --pass-ms scales")

    # As the other commands have them.
    replan_ticks: Count | None = None  # None is each policy's own
    tolerance: Tolerance | None = None
    refresh: Refresh | None = None
    flow_steps: Count | None = None
    blend_ticks: Count | None = None
    depth: Annotated[int, pydantic.Field(ge=0)] | Literal["dynamic"] = "dynamic"
    dtype: str | None = None
    device: str | None = None
    trust_remote_code: bool = False
    overrides: dict[str, pydantic.JsonValue] | None = None

    # These say how to run, and not which episodes.
    workers: Annotated[int, pydantic.Field(ge=1, le=1024)] = _key(
        1, "the number of processes, or of Ray actors"
    )
    ray: str | None = _key(None, "the HOST:PORT of a running Ray cluster, or auto")
    batch: BatchSize = _key(1, "the number of environments that share each call, with no latency")
    videos: Annotated[int, pydantic.Field(ge=0, le=50)] = _key(4, "the number of videos in the report")

    @pydantic.model_validator(mode="after")
    def _batches_have_no_latency(self) -> Self:
        has_latency = self.cost_profile or any(self.pass_ms or ()) or any(self.latency_ms or ())
        if self.batch > 1 and (self.clock == "wall" or has_latency):
            raise ValueError("a batch has no latency, so it needs the virtual clock and a pass_ms of 0")
        return self

    @pydantic.model_validator(mode="after")
    def _has_one_of_each(self) -> Self:
        if self.variants and "decoding" in self.model_fields_set and self.decoding != ("exact",):
            raise ValueError("give decoding or variants, and not both")
        if self.latency_ms and (self.pass_ms or self.cost_profile):
            raise ValueError("latency_ms is a whole chunk's time, so leave out pass_ms and cost_profile")
        if self.priced_as and self.cost_profile:
            raise ValueError("give priced_as or cost_profile, and not both")
        return self

    @property
    def decodings(self) -> list[str]:
        return list(dict.fromkeys([variant.decoding for variant in self.variants or ()] or self.decoding))

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.episodes)


HOW_TO_RUN = ("workers", "ray", "batch", "videos")


def load_suite(source: str | Path | None, overrides: Mapping[str, object]) -> Suite:
    """Read a YAML file or a bundled suite, if one is given, and apply the overrides."""
    if source is None:
        return validated(Suite, overrides, "The evaluation")
    path, values = read_yaml(source, "suite", "configs", "eval")
    if not values:
        raise InputError(f"The suite {path} is empty.")
    blank = {key for key, value in values.items() if value is None and key in Suite.model_fields}
    values = {key: value for key, value in values.items() if key not in blank}
    for key in {"env_options", "overrides"} & values.keys():
        values[key] = typed(values[key])
    if overrides.keys() & _LATENCIES:  # any of these flags stands for all of the file's latencies
        values |= dict.fromkeys(_LATENCIES)
    if "cost_profile" in overrides:
        values |= {"priced_as": None}
    if {"decoding", "variants"} & overrides.keys():
        values = {key: value for key, value in values.items() if key not in ("decoding", "variants")}
    return validated(Suite, {**values, **overrides}, f"The suite {path}")


class _Curve(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    decoder: str
    tokens: list[pydantic.PositiveInt]
    ms: list[pydantic.PositiveFloat]
    encode_ms: float | None = None
    draft_ms: float | None = None
    prefill_ms: pydantic.NonNegativeFloat | None = None
    state_ms: pydantic.NonNegativeFloat = 0.0


def read_profile(source: str) -> Json:
    """Return `MeasuredCost`'s arguments from "PATH" or "PATH:DECODER". PATH is a bench.json or its folder."""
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
    stated = (bench.get("format"), bench.get("format_version")) if isinstance(bench, dict) else None
    if stated != ("vlachunk.bench", 1):
        raise InputError(f"{path} is not a bench.json of format version 1. `vlachunk bench` writes one.")
    try:
        of_policy = filter(None, [bench.get("policy_cost")])
        stored = [*of_policy, *bench.get("pass_cost", ()), *bench.get("flow_profiles", ())]
        curves = [_Curve.model_validate(curve) for curve in stored]
    except pydantic.ValidationError as error:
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
