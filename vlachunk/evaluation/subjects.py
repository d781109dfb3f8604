"""The policies and environments under test, described so that any process can build them."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from vlachunk.control.boundary import is_policy, wrap
from vlachunk.errors import CheckpointError, InputError
from vlachunk.evaluation.suite import Suite
from vlachunk.files import bundled
from vlachunk.policies.loading import LoadedPolicy, open_policy
from vlachunk.sim.scenes import find_scene
from vlachunk.types import Policy

type Description = dict[str, Any]
"""JSON values. One with "object" stands for something that exists only in the caller's process."""

_FACTORY = re.compile(r"\w[\w.]+:\w[\w.]*")
POLICY_SETTINGS = ("tolerance", "device", "dtype", "depth")
FLOW_SETTINGS = ("refresh", "flow_steps")  # among a policy's arguments only where they are given


def is_name(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def label_of(given: Any) -> str:
    if is_name(given):
        return os.fspath(given)
    if isinstance(given, LoadedPolicy):
        return Path(given.arguments["source"]).name
    spec = getattr(given, "spec", None)
    return spec.id if isinstance(spec, EnvSpec) else getattr(given, "__name__", type(given).__name__)


def describe_policy(given: Any, suite: Suite) -> Description:
    """A checkpoint's has "arguments" and "fingerprint", and "decodings" if it can decode in several ways."""
    if isinstance(given, str) and _FACTORY.fullmatch(given) and not Path(given).exists():
        return {"factory": given}
    if not is_name(given) and not isinstance(given, LoadedPolicy):
        if not is_policy(given):
            raise InputError(
                f"A policy is a name, or an object with `predict` and `reset`, unlike {given!r}."
            )
        return {"object": f"{type(given).__module__}.{type(given).__qualname__}"}
    policy = (
        open_policy(given, decoding="exact", trust_remote_code=suite.trust_remote_code)
        if is_name(given)
        else given
    )
    chosen = set(Suite.model_fields) if is_name(given) else suite.model_fields_set
    policy.hand_over()
    arguments = policy.arguments | {name: getattr(suite, name) for name in POLICY_SETTINGS if name in chosen}
    arguments |= {name: value for name in FLOW_SETTINGS if (value := getattr(suite, name)) is not None}
    arguments["dtype"] = arguments["dtype"] or policy.family.default_dtype
    folder, own_decoding = Path(arguments["source"]), arguments.pop("decoding")
    if isinstance(given, str) and (
        folder == bundled("policies", given) or not Path(given).expanduser().exists()
    ):
        arguments["source"] = given  # a bundled name or a Hub id, which another machine can find too
    description = {
        "arguments": arguments,
        "fingerprint": policy.fingerprint,
        "replan_ticks": policy.spec.replan_ticks,
    }
    decodings = suite.decodings if {"decoding", "variants"} & chosen else [own_decoding]
    if policy.family.needs_draft:
        description["audits"] = True
    if policy.family.decodings:
        description["decodings"] = decodings
    return description


def build_policy(
    description: Description, decoding: str | None, own: Mapping[str, float] | None = None
) -> Policy:
    """`own` are a variant's settings."""
    if "factory" in description:
        try:
            found = resolve_name(description["factory"])
            policy = found() if isinstance(found, type) or not hasattr(found, "predict") else found
        except Exception as error:  # the user's module may raise anything
            raise InputError(f"Cannot build the policy {description['factory']}: {error!r}") from error
        return wrap(policy)
    arguments = description["arguments"] | {"decoding": decoding or "exact"}
    if decoding != "relaxed":
        arguments |= {"tolerance": None, "refresh": None}
    arguments |= {name: value for name, value in (own or {}).items() if name != "replan_ticks"}
    policy = open_policy(**arguments)
    if policy.fingerprint != description["fingerprint"]:
        raise CheckpointError(
            f"A worker found other weights at {arguments['source']} than the run began with."
        )
    return policy


def describe_env(label: str, given: Any, suite: Suite) -> Description:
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
    spec = gym.registry.get(given)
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
    label: str, description: Description, given: Any, options: dict[str, Any], renders: bool
) -> gym.Env:
    """`given` is the caller's own Env or function, if there is one."""
    if given is not None and not is_name(given):
        return given if isinstance(given, gym.Env) else given(**options)
    if "spec" in description and label not in gym.registry:
        gym.registry[label] = EnvSpec.from_json(json.dumps(description["spec"]))
    return find_scene(label).make(options, renders)
