"""What to evaluate: the keys of a suite file, which are also the flags and the arguments of `evaluate`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, TypeAdapter, model_validator

from vlachunk.control.safety import MAX_FPS
from vlachunk.control.scheduler import MODES
from vlachunk.errors import InputError, require_choice
from vlachunk.settings import Count, Many, Settings, read_yaml, typed, validated
from vlachunk.sim.scenes import DEFAULT_POLICY, DEFAULT_SCENE
from vlachunk.sim.simulation import MAX_TICKS
from vlachunk.types import DECODINGS, require_instruction

MAX_EPISODES = 200_000  # in a whole suite


def _one_of(kind: str, choices: Any) -> AfterValidator:
    def check(value: str) -> str:
        require_choice(kind, value, choices)
        return value

    return AfterValidator(check)


def _as_instruction(task: Any) -> Any:
    if isinstance(task, str) and task.strip():
        require_instruction(task)
    return task


def _as_tolerance(given: Any) -> int | float:
    """A whole number stays one, as bins must be."""
    number = _NOT_NEGATIVE.validate_python(given)
    return int(number) if number.is_integer() else number


_NOT_NEGATIVE = TypeAdapter[float](Annotated[float, Field(ge=0, allow_inf_nan=False)])
Decoding = Annotated[str, _one_of("decoding", DECODINGS)]
Mode = Annotated[str, _one_of("executor mode", MODES)]
PassMs = Annotated[float, Field(ge=0, le=60_000)]
Refresh = Annotated[int, Field(ge=0)]
Tolerance = Annotated[int | float, BeforeValidator(_as_tolerance)]


class Exclusion(Settings):
    """Leaves out the conditions that match every key given."""

    policy: Many[str] | None = None
    decoding: Many[Decoding] | None = None
    executor: Many[Mode] | None = None
    pass_ms: Many[PassMs] | None = None


class Variant(Settings):
    """A decoding, with settings of its own in place of the suite's."""

    decoding: Decoding = "exact"
    tolerance: Tolerance | None = None
    refresh: Refresh | None = None
    flow_steps: Count | None = None
    replan_ticks: Count | None = None

    @model_validator(mode="after")
    def _suits_its_decoding(self) -> Self:
        if self.decoding != "relaxed" and (self.tolerance is not None or self.refresh is not None):
            raise ValueError(f"tolerance and refresh apply to relaxed decoding only, not to {self.decoding}")
        return self


OWN_SETTINGS = ("tolerance", "refresh", "flow_steps", "replan_ticks")


class Suite(Settings):
    # Crossed with one another.
    policy: Many[str] = (DEFAULT_POLICY,)
    decoding: Many[Decoding] = ("exact",)
    variants: Many[Variant] | None = None  # in place of `decoding`
    executor: Many[Mode] = ("async",)
    pass_ms: Many[PassMs] | None = None  # None is 0, unless there is a cost profile
    cost_profile: Many[str] | None = None
    exclude: Many[Exclusion] | None = None

    env: Many[str] = (DEFAULT_SCENE,)
    episodes: Count = 20  # for each condition and environment
    seed: int = Field(0, ge=0, le=2**32)
    clock: Annotated[str, _one_of("clock", ("virtual", "wall"))] = "virtual"
    env_options: dict[str, JsonValue] = Field(default_factory=dict)
    task: Annotated[str, BeforeValidator(_as_instruction)] | None = None
    fps: float | None = Field(None, gt=0, le=MAX_FPS)
    max_ticks: Count = MAX_TICKS
    action_names: Many[str] | None = None
    differences: tuple[str, ...] | None = None
    rename_map: dict[str, str] = Field(default_factory=dict)
    any_view: bool = False
    replan_ticks: Count | None = None  # None is each policy's own
    tolerance: Tolerance | None = None
    refresh: Refresh | None = None
    flow_steps: Count | None = None
    priced_as: str | None = None  # a cost profile that prices compute, and whose shape `pass_ms` scales
    depth: Annotated[int, Field(ge=0)] | Literal["dynamic"] = "dynamic"
    dtype: str | None = None
    device: str | None = None
    trust_remote_code: bool = False

    # These say how to run, and not which episodes.
    workers: int = Field(1, ge=1, le=1024)
    ray: str | None = None
    batch: int = Field(1, ge=1, le=256)
    videos: int = Field(4, ge=0, le=50)

    @model_validator(mode="after")
    def _batches_have_no_latency(self) -> Self:
        if self.batch > 1 and (self.clock == "wall" or self.cost_profile or any(self.pass_ms or ())):
            raise ValueError("a batch has no latency, so it needs the virtual clock and a pass_ms of 0")
        return self

    @model_validator(mode="after")
    def _has_one_of_each(self) -> Self:
        if self.variants and "decoding" in self.model_fields_set and self.decoding != ("exact",):
            raise ValueError("give decoding or variants, and not both")
        if self.priced_as and self.cost_profile:
            raise ValueError("give priced_as or cost_profile, and not both")
        return self

    @property
    def decodings(self) -> list[str]:
        return list(dict.fromkeys([each.decoding for each in self.variants or ()] or self.decoding))

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.episodes)


HOW_TO_RUN = ("workers", "ray", "batch", "videos")


def load_suite(source: str | Path | None, overrides: dict[str, Any]) -> Suite:
    """A YAML file's or a bundled suite's keys, if there is one, under the overrides."""
    if source is None:
        return validated(Suite, overrides, "The evaluation")
    path, values = read_yaml(source, "suite", "configs", "eval")
    if not values:
        raise InputError(f"The suite {path} is empty.")
    values = {
        key: value for key, value in values.items() if value is not None or key not in Suite.model_fields
    }
    if "env_options" in values:
        values["env_options"] = typed(values["env_options"])
    if {"pass_ms", "cost_profile"} & overrides.keys():  # either flag stands for all of the file's latencies
        values |= {"pass_ms": None, "cost_profile": None}
    if "cost_profile" in overrides:
        values |= {"priced_as": None}
    if {"decoding", "variants"} & overrides.keys():
        values = {key: value for key, value in values.items() if key not in ("decoding", "variants")}
    return validated(Suite, values | overrides, f"The suite {path}")
