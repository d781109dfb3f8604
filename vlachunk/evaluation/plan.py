"""A suite's conditions, with its policies and environments described so that any process can build them."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from vlachunk.control.clocks import MeasuredCost, PassCost
from vlachunk.control.runners import BasePolicy, as_policy
from vlachunk.errors import CheckpointError, InputError, require_choice
from vlachunk.evaluation.suite import (
    MAX_EPISODES,
    VARIANT_SETTINGS,
    Exclusion,
    Suite,
    Tolerance,
    read_profile,
)
from vlachunk.files import Fields, Json, bundled
from vlachunk.policies.loading import LoadedPolicy, OpenedPolicy, open_policy
from vlachunk.settings import Settings
from vlachunk.sim.env import EnvOptions
from vlachunk.sim.scenes import expand, find_scene
from vlachunk.types import LOSSY_DECODINGS

_MAX_CONDITIONS = 500
type Description = Json
"""JSON values. One with "object" stands for something that exists only in the caller's process."""

_FACTORY = re.compile(r"\w[\w.]+:\w[\w.]*")
POLICY_SETTINGS = ("tolerance", "device", "dtype", "depth")
# These are among a policy's arguments only where they are given.
GIVEN_SETTINGS = ("refresh", "flow_steps", "blend_ticks", "overrides")


class Condition(Settings):
    policy: str
    decoding: str | None  # None for a policy that has one way to decode
    executor: str
    pass_ms: float  # a profile's is its pass over one token
    cost_profile: str | None
    chunk_ms: float = 0.0  # one of the suite's `latency_ms`
    # A variant's own, in place of the suite's.
    tolerance: Tolerance | None = None
    refresh: int | None = None
    flow_steps: int | None = None
    blend_ticks: int | None = None
    replan_ticks: int | None = None

    @property
    def variant_settings(self) -> dict[str, float]:
        return {name: value for name in VARIANT_SETTINGS if (value := getattr(self, name)) is not None}

    @property
    def has_lossy_settings(self) -> bool:
        return self.flow_steps is not None or self.blend_ticks is not None

    @property
    def decoder(self) -> tuple[object, ...]:
        """A key that is equal for conditions that can share a loaded policy."""
        return self.policy, self.decoding, self.tolerance, self.refresh, self.flow_steps, self.blend_ticks

    def matches(self, exclusion: Exclusion) -> bool:
        return all(values is None or getattr(self, key) in values for key, values in exclusion)


class Plan(Settings):
    suite: Suite
    conditions: tuple[Condition, ...]
    policies: dict[str, Json]  # descriptions by label, like the next
    envs: dict[str, Json]
    profiles: dict[str, Json]

    @property
    def episodes(self) -> int:
        return len(self.conditions) * len(self.envs) * self.suite.episodes

    def episode_keys(self) -> Iterator[tuple[int, str, int]]:
        """Yield each episode's condition index, environment and seed."""
        return product(range(len(self.conditions)), self.envs, self.suite.seeds)

    def cost(self, condition: Condition) -> PassCost | MeasuredCost:
        if self.suite.latency_ms:
            return PassCost(chunk_ms=condition.chunk_ms)
        if condition.cost_profile:
            return MeasuredCost(**self.profiles[condition.cost_profile])
        if prices := self.prices(condition):
            return replace(prices, scale=condition.pass_ms / prices.ms[0])
        return PassCost(condition.pass_ms)

    def prices(self, condition: Condition) -> MeasuredCost | None:
        """Return the cost profile by which compute is counted, whatever the latency."""
        source = condition.cost_profile or self.suite.priced_as
        return MeasuredCost(**self.profiles[source]) if source else None

    def labels_with(self, key: str) -> list[str]:
        return [
            label for label, description in (*self.policies.items(), *self.envs.items()) if key in description
        ]


def by_label(given: object) -> Fields:
    """Return policies or environments by label, from one of them, a list or a dict."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return dict(given)
    labelled: Fields = {}
    for item in given if isinstance(given, list | tuple) else [given]:
        label = label_of(item)
        labelled[f"{label} {len(labelled) + 1}" if label in labelled and not is_name(item) else label] = item
    return labelled


def make_plan(suite: Suite, policies: Mapping[str, object], envs: Mapping[str, object]) -> Plan:
    """Expand a suite. The mappings hold the objects for those of its labels that are not names."""
    described = {label: describe_policy(policies.get(label, label), suite) for label in suite.policy}
    _require_decodings(suite, list(described.values()))
    scenes = {
        label: describe_env(label, envs.get(label, label), suite)
        for label in expand(suite.env, suite.env_options)
    }
    profiles = {source: read_profile(source) for source in suite.cost_profile or ()}
    free: Fields = {"pass_ms": 0.0, "cost_profile": None}
    latencies = [
        *(free | {"chunk_ms": ms} for ms in sorted(set(suite.latency_ms or ()))),
        *(free | {"pass_ms": ms} for ms in sorted(set(suite.pass_ms or ()))),
        *({"pass_ms": profile["ms"][0], "cost_profile": source} for source, profile in profiles.items()),
    ] or [free]
    profiles |= {suite.priced_as: read_profile(suite.priced_as)} if suite.priced_as else {}
    crossed = []
    for label, description in described.items():
        variants = _variants(suite, description)
        for variant, mode, latency in product(variants, dict.fromkeys(suite.executor), latencies):
            crossed.append(
                Condition.model_validate({"policy": label, **variant, "executor": mode, **latency})
            )
    for exclusion in suite.exclude or ():
        for label in exclusion.policy or ():
            require_choice("policy in exclude", label, described)
    conditions = tuple(
        condition for condition in crossed if not any(map(condition.matches, suite.exclude or ()))
    )
    if not 0 < len(conditions) <= _MAX_CONDITIONS:
        raise InputError(f"The suite has {len(conditions)} conditions, and needs 1 to {_MAX_CONDITIONS}.")
    plan = Plan(suite=suite, conditions=conditions, policies=described, envs=scenes, profiles=profiles)
    if plan.episodes > MAX_EPISODES:
        raise InputError(f"The suite has {plan.episodes} episodes; the limit is {MAX_EPISODES}.")
    return plan


def _variants(suite: Suite, policy: Description) -> list[Fields]:
    if suite.variants and "decodings" in policy:
        offered = [variant for variant in suite.variants if variant.decoding in policy["decodings"]]
        if offered:
            return [variant.model_dump() for variant in dict.fromkeys(offered)]
    return [{"decoding": decoding} for decoding in policy.get("decodings", [None])]


def _require_decodings(suite: Suite, policies: Sequence[Description]) -> None:
    decodings = {decoding for policy in policies for decoding in policy.get("decodings", ())}
    if lossy := [name for name in suite.decodings if name in LOSSY_DECODINGS and name not in decodings]:
        raise InputError(
            "Only a vlachunk checkpoint, or a policy to which `vlachunk distill` gave an audited draft, "
            f"can decode {lossy[0]}, and no policy here is one."
        )
    if not decodings and (suite.variants or suite.flow_steps or suite.blend_ticks):
        raise InputError(
            "No policy here has decodings to vary, so leave out variants, flow_steps and blend_ticks."
        )
    if suite.overrides and not any("arguments" in policy for policy in policies):
        raise InputError("No policy here is a checkpoint, so leave out the --policy.* settings.")
    for name in ("tolerance", "refresh"):
        if getattr(suite, name) is not None and "relaxed" not in decodings:
            raise InputError(
                f"A {name} applies to relaxed decoding only, which this evaluation does not run."
            )


def is_name(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def label_of(given: object) -> str:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if isinstance(given, OpenedPolicy):
        return Path(given.arguments["source"]).name
    spec = getattr(given, "spec", None)
    return spec.id if isinstance(spec, EnvSpec) else getattr(given, "__name__", type(given).__name__)


def describe_policy(given: Any, suite: Suite) -> Description:
    """Describe a policy. A checkpoint has "arguments" and "fingerprint", and may have "decodings"."""
    if isinstance(given, str) and _FACTORY.fullmatch(given) and not Path(given).exists():
        return {"factory": given}
    if not is_name(given) and not isinstance(given, OpenedPolicy):
        as_policy(given)
        return {"object": f"{type(given).__module__}.{type(given).__qualname__}"}
    opening: Json = {"trust_remote_code": suite.trust_remote_code, "overrides": suite.overrides}
    policy = open_policy(given, **opening) if is_name(given) else given
    family = policy.family if isinstance(policy, LoadedPolicy) else None
    chosen = set(Suite.model_fields) if is_name(given) else suite.model_fields_set
    policy.close()
    arguments = policy.arguments | {name: getattr(suite, name) for name in POLICY_SETTINGS if name in chosen}
    arguments |= {name: value for name in GIVEN_SETTINGS if (value := getattr(suite, name)) is not None}
    arguments["dtype"] = arguments["dtype"] or (family and family.default_dtype)
    folder = Path(arguments["source"])
    own_decoding = arguments.pop("decoding")
    is_local = isinstance(given, str) and Path(given).expanduser().exists()
    if isinstance(given, str) and (not is_local or folder == bundled("policies", given)):
        arguments["source"] = given  # a bundled name or a Hub id, which another machine can find too
    description = {"arguments": arguments, "fingerprint": policy.fingerprint}
    description["replan_ticks"] = policy.spec.replan_ticks
    decodings = suite.decodings if {"decoding", "variants"} & chosen else [own_decoding]
    if family and family.audits:
        description["audits"] = True
    if family and family.denoises:
        description["denoises"] = True
    if family and family.speculates_steps:
        description["speculates"] = True
    if isinstance(policy, LoadedPolicy):  # one that has no draft can still be compared with those that do
        description["decodings"] = [name for name in decodings if name in policy.decodings] or ["exact"]
    return description


def build_policy(
    description: Description, decoding: str | None, variant: Mapping[str, float] | None = None
) -> BasePolicy:
    """Build a policy from its description. `variant` holds a variant's settings."""
    if "factory" in description:
        try:
            found = resolve_name(description["factory"])
            policy = found() if isinstance(found, type) or not hasattr(found, "predict") else found
        except Exception as error:  # the user's module may raise anything
            raise InputError(f"Cannot build the policy {description['factory']}: {error!r}") from error
        return as_policy(policy)
    arguments = description["arguments"] | {"decoding": decoding or "exact"}
    if decoding != "relaxed":
        arguments |= {"tolerance": None, "refresh": None}
    arguments |= {name: value for name, value in (variant or {}).items() if name != "replan_ticks"}
    policy = open_policy(**arguments)
    if policy.fingerprint != description["fingerprint"]:
        raise CheckpointError(
            f"A worker found other weights at {arguments['source']} than the run began with."
        )
    return policy


def describe_env(label: str, given: object, suite: Suite) -> Description:
    if isinstance(given, gym.Env) and suite.env_options:
        raise InputError("env_options cannot apply to an environment that is already made.")
    if not is_name(given):
        if not isinstance(given, gym.Env) and not callable(given):
            raise InputError(
                f"An environment is a name, a gymnasium Env or a function of one, not {given!r}."
            )
        return {"object": label_of(given)}
    if given != label:
        raise InputError(f"The environment {given} has a name already, so it cannot be called {label!r}.")
    spec = gym.registry.get(label)
    if spec is None or spec.namespace == "vlachunk":
        return {}
    # The caller registered it, so a worker has to be told how.
    entry = spec.entry_point
    entry = entry if isinstance(entry, str) else f"{entry.__module__}:{getattr(entry, '__qualname__', '<')}"
    try:
        if "<" not in entry and not entry.startswith("__main__:"):
            return {"spec": json.loads(replace(spec, entry_point=entry).to_json())}
    except (TypeError, ValueError):
        pass  # its arguments are not JSON
    return {"object": given}


def build_env(
    label: str, description: Description, given: Any, options: EnvOptions, renders: bool
) -> gym.Env:
    """Build an environment. `given` is the caller's own Env or function, if there is one."""
    if given is not None and not is_name(given):
        return given if isinstance(given, gym.Env) else given(**options)
    if "spec" in description and label not in gym.registry:
        gym.registry[label] = EnvSpec.from_json(json.dumps(description["spec"]))
    return find_scene(label).make(options, renders)
