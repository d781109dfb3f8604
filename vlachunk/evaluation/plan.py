"""A suite worked out: its conditions, and all that a worker needs to run them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from vlachunk.control.clocks import MeasuredCost, PassCost
from vlachunk.errors import InputError, require_choice
from vlachunk.evaluation.profiles import read_profile
from vlachunk.evaluation.subjects import describe_env, describe_policy, is_name, label_of
from vlachunk.evaluation.suite import MAX_EPISODES, Exclusion, Suite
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
        return PassCost(condition.pass_ms)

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
    crossed = [
        Condition(policy=label, decoding=decoding, executor=mode, pass_ms=ms, cost_profile=profile)
        for label, description in described.items()
        for decoding, mode, (ms, profile) in product(
            description.get("decodings", [None]), dict.fromkeys(suite.executor), latencies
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


def _require_decodings(suite: Suite, policies: Sequence[dict[str, Any]]) -> None:
    decodings = {decoding for policy in policies for decoding in policy.get("decodings", ())}
    if lossy := [name for name in suite.decoding if name in LOSSY_DECODINGS and name not in decodings]:
        raise InputError(f"Only a vlachunk checkpoint can decode {lossy[0]}, and no policy here is one.")
    if suite.tolerance is not None and "relaxed" not in decodings:
        raise InputError("A tolerance applies to relaxed decoding only, which this evaluation does not run.")
