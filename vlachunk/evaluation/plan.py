"""A suite worked out: its conditions, and all that a worker needs to run them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from vlachunk.control.clocks import MeasuredCost, PassCost
from vlachunk.errors import InputError, require_choice
from vlachunk.evaluation.profiles import read_profile
from vlachunk.evaluation.subjects import describe_env, describe_policy, is_name, label_of
from vlachunk.evaluation.suite import MAX_EPISODES, OWN_SETTINGS, Exclusion, Suite, Tolerance
from vlachunk.settings import Settings
from vlachunk.sim.scenes import expand
from vlachunk.types import LOSSY_DECODINGS

_MAX_CONDITIONS = 500


class Condition(Settings):
    policy: str
    decoding: str | None  # None for a policy that has one way to decode
    executor: str
    pass_ms: float  # a profile's is its pass over one token
    cost_profile: str | None
    # A variant's own, in place of the suite's.
    tolerance: Tolerance | None = None
    refresh: int | None = None
    flow_steps: int | None = None
    replan_ticks: int | None = None

    @property
    def own_settings(self) -> dict[str, float]:
        return {name: value for name in OWN_SETTINGS if (value := getattr(self, name)) is not None}

    @property
    def decoder(self) -> tuple[Any, ...]:
        """Conditions with the same one can share a loaded policy."""
        return self.policy, self.decoding, self.tolerance, self.refresh, self.flow_steps

    def matches(self, exclusion: Exclusion) -> bool:
        return all(values is None or getattr(self, key) in values for key, values in exclusion)


class Plan(Settings):
    suite: Suite
    conditions: tuple[Condition, ...]
    policies: dict[str, dict[str, Any]]  # descriptions by label, like the next
    envs: dict[str, dict[str, Any]]
    profiles: dict[str, dict[str, Any]]

    @property
    def episodes(self) -> int:
        return len(self.conditions) * len(self.envs) * self.suite.episodes

    def episode_keys(self) -> Iterator[tuple[int, str, int]]:
        """Each episode's condition, by its index, with its environment and seed."""
        return product(range(len(self.conditions)), self.envs, self.suite.seeds)

    def cost(self, condition: Condition) -> PassCost | MeasuredCost:
        if condition.cost_profile:
            return MeasuredCost(**self.profiles[condition.cost_profile])
        if prices := self.prices(condition):
            return replace(prices, scale=condition.pass_ms / prices.ms[0])
        return PassCost(condition.pass_ms)

    def prices(self, condition: Condition) -> MeasuredCost | None:
        """What compute is counted by, whatever the latency."""
        source = condition.cost_profile or self.suite.priced_as
        return MeasuredCost(**self.profiles[source]) if source else None

    def labels_with(self, key: str) -> list[str]:
        return [label for label, each in (*self.policies.items(), *self.envs.items()) if key in each]


def by_label(given: Any) -> dict[str, Any]:
    """From one policy or environment, a list of them, or a dict that names them."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return dict(given)
    labelled: dict[str, Any] = {}
    for each in given if isinstance(given, list | tuple) else [given]:
        label = label_of(each)
        labelled[f"{label} {len(labelled) + 1}" if label in labelled and not is_name(each) else label] = each
    return labelled


def make_plan(suite: Suite, policies: Mapping[str, Any], envs: Mapping[str, Any]) -> Plan:
    """The mappings hold whatever the suite's labels stand for, where that is not the label itself."""
    described = {label: describe_policy(policies.get(label, label), suite) for label in suite.policy}
    _require_decodings(suite, list(described.values()))
    scenes = {label: describe_env(label, envs.get(label, label), suite) for label in expand(suite.env)}
    profiles = {source: read_profile(source) for source in suite.cost_profile or ()}
    latencies: list[tuple[float, str | None]] = [
        *((ms, None) for ms in sorted(set(suite.pass_ms or ([] if profiles else [0.0])))),
        *((profile["ms"][0], source) for source, profile in profiles.items()),
    ]
    profiles |= {suite.priced_as: read_profile(suite.priced_as)} if suite.priced_as else {}
    crossed = [
        Condition(policy=label, **variant, executor=mode, pass_ms=ms, cost_profile=profile)
        for label, description in described.items()
        for variant, mode, (ms, profile) in product(
            _variants(suite, description), dict.fromkeys(suite.executor), latencies
        )
    ]
    for exclusion in suite.exclude or ():
        for label in exclusion.policy or ():
            require_choice("policy in exclude", label, described)
    conditions = tuple(each for each in crossed if not any(map(each.matches, suite.exclude or ())))
    if not 0 < len(conditions) <= _MAX_CONDITIONS:
        raise InputError(f"The suite has {len(conditions)} conditions, and needs 1 to {_MAX_CONDITIONS}.")
    plan = Plan(suite=suite, conditions=conditions, policies=described, envs=scenes, profiles=profiles)
    if plan.episodes > MAX_EPISODES:
        raise InputError(f"The suite has {plan.episodes} episodes; the limit is {MAX_EPISODES}.")
    return plan


def _variants(suite: Suite, policy: dict[str, Any]) -> list[dict[str, Any]]:
    if suite.variants and "decodings" in policy:
        return [each.model_dump() for each in dict.fromkeys(suite.variants)]
    return [{"decoding": each} for each in policy.get("decodings", [None])]


def _require_decodings(suite: Suite, policies: Sequence[dict[str, Any]]) -> None:
    decodings = {decoding for policy in policies for decoding in policy.get("decodings", ())}
    if lossy := [name for name in suite.decodings if name in LOSSY_DECODINGS and name not in decodings]:
        raise InputError(
            f"Only a vlachunk checkpoint or a flow policy can decode {lossy[0]}, and no policy here is one."
        )
    if not decodings and (suite.variants or suite.flow_steps):
        raise InputError("No policy here has decodings to vary, so leave out variants and flow_steps.")
    for name in ("tolerance", "refresh"):
        if getattr(suite, name) is not None and "relaxed" not in decodings:
            raise InputError(
                f"A {name} applies to relaxed decoding only, which this evaluation does not run."
            )
