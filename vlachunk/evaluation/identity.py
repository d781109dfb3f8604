"""What a folder's episodes depend on, and whether a new command can add to them."""

import json
from typing import Any

from vlachunk.errors import InputError
from vlachunk.evaluation.plan import Plan
from vlachunk.evaluation.suite import HOW_TO_RUN
from vlachunk.files import is_same_digest
from vlachunk.spec import REPLAN_TICKS

type Identity = dict[str, Any]
"""JSON values, as the journal's header stores them."""

# These choose which episodes there are, and change none of them.
_MAY_GROW = (
    "policy",
    "decoding",
    "variants",
    "executor",
    "pass_ms",
    "cost_profile",
    "exclude",
    "env",
    "episodes",
    "conditions",
)
_AUDITS = "audits"  # which an older release's relaxed flow policy did without
_BY_LABEL = ("weights", "policy options", "environments", "costs")


def identity_of(plan: Plan) -> Identity:
    """All that an episode depends on, but the simulator's version."""
    weights = {label: each.get("fingerprint") or each for label, each in plan.policies.items()}
    options = {
        label: {key: value for key, value in each.get("arguments", {}).items() if key != "source"}
        for label, each in plan.policies.items()
    }
    for label, each in plan.policies.items():
        if not plan.suite.replan_ticks and each.get("replan_ticks", REPLAN_TICKS) != REPLAN_TICKS:
            options[label]["replan_ticks"] = each["replan_ticks"]
    identity = plan.suite.model_dump(mode="json", exclude=set(HOW_TO_RUN)) | {
        "dtype": plan.suite.dtype or "float32",  # as stored runs have it; each policy's own is in its options
        "replan_ticks": plan.suite.replan_ticks or REPLAN_TICKS,  # likewise
        "conditions": [each.model_dump(exclude_defaults=True) for each in plan.conditions],
        "weights": weights,
        "policy options": options,
        "environments": plan.envs,
        "costs": plan.profiles,
    }
    relaxed = {each.policy for each in plan.conditions if each.decoding == "relaxed"}
    if relaxed & set(plan.labels_with("audits")):
        identity[_AUDITS] = True
    return json.loads(json.dumps(identity))


def grown(stored: Identity, asked: Identity) -> Identity:
    """That of a folder which holds both. Stored conditions keep their places, by which episodes name them."""
    relaxes = [any(each["decoding"] == "relaxed" for each in one["conditions"]) for one in (stored, asked)]
    if all(relaxes) and _AUDITS in asked.keys() - stored.keys():
        raise InputError("its relaxed episodes are from a release that checked drafts in another way.")
    if not all(relaxes):  # a tolerance changes only relaxed episodes
        source = stored if relaxes[0] else asked
        stored, asked = (_with_tolerance_of(source, each) for each in (stored, asked))
    for key, value in asked.items():
        if key in _BY_LABEL:
            for label in value.keys() & stored[key].keys():
                if key != "weights" or not is_same_digest(stored[key][label], value[label]):
                    _require_same(f"{key} of {label}", stored[key][label], value[label])
        elif key not in (*_MAY_GROW, _AUDITS) and (key in stored or not key.endswith(" version")):
            _require_same(key, stored.get(key), value)
    added = [each for each in asked["conditions"] if each not in stored["conditions"]]
    labelled = {key: stored[key] | asked[key] for key in _BY_LABEL}
    return stored | asked | labelled | {"conditions": stored["conditions"] + added}


def _with_tolerance_of(source: Identity, identity: Identity) -> Identity:
    options = {
        label: each | {"tolerance": source["policy options"].get(label, each).get("tolerance")}
        if each
        else each
        for label, each in identity["policy options"].items()
    }
    return identity | {"tolerance": source["tolerance"], "policy options": options}


def _require_same(what: str, stored: Any, asked: Any) -> None:
    if stored != asked:
        was, now = (json.dumps(each)[:200] for each in (stored, asked))
        raise InputError(f"its {what} is {was}, not {now}.")
