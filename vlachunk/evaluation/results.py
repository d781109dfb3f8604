"""From a journal to results.json, which docs/formats.md describes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from vlachunk.evaluation import statistics
from vlachunk.evaluation.episodes import Record
from vlachunk.evaluation.journal import Journal
from vlachunk.evaluation.plan import POLICY_SETTINGS, Condition, Plan
from vlachunk.files import Fields, Json
from vlachunk.intervals import mean_interval, wilson_interval
from vlachunk.types import LOSSY_DECODINGS, decoding_label

_FORMAT_VERSION = 1
SUCCESS_LEVEL = 0.8
_OUTCOME_KEYS = "success", "error", "ticks", "starved_ticks", "seconds", "actions_sha256"
_EPISODE_KEYS = ("condition", "env", "seed", "task", *_OUTCOME_KEYS)
_REWARDS = "sum_reward", "max_reward"
_LATER_KEYS = ("roughness", *_REWARDS)  # which a crash, or an older release's episode, lacks
_LATENCY_KEYS = ("chunk_ms", "pass_ms", "cost_profile")
_EXECUTOR_LABELS = {"sync": "stop-and-think", "async": "asynchronous"}
type Results = Json


class _Pool:
    """The sums over any number of episodes."""

    def __init__(self) -> None:
        self.episodes: list[Record] = []
        self.warnings: Counter[str] = Counter()
        self.lossy = False
        self._tallies: statistics.Tallies = defaultdict(Counter)

    def add(self, episode: Record, record: Record) -> None:
        self.episodes.append(episode)
        self.warnings.update(record.get("warnings", ()))
        self.lossy |= record.get("lossy", False)
        for name, counts in record.get("tallies", {}).items():
            self._tallies[name].update(counts)

    def summary(self) -> Fields:
        tallies = self._tallies
        totals = tallies["totals"]
        steps = [str(step) for step in range(1 + max(map(int, tallies["reached"]), default=-1))]
        executed = sum(episode["ticks"] - episode["starved_ticks"] for episode in self.episodes)
        return {
            **_success(self.episodes),
            "seconds_to_success": _quartiles(
                [episode["seconds"] for episode in self.episodes if episode["success"]]
            ),
            "roughness": _quartiles(
                [episode["roughness"] for episode in self.episodes if episode["roughness"] is not None]
            ),
            **{name: sum(episode[name] for episode in self.episodes) for name in ("ticks", "starved_ticks")},
            **{name: totals[name] for name in ("overruns", "limited_ticks")},
            **{
                name: statistics.percentiles(tallies[name])
                for name in ("latency_ms", "first_action_ms", "observation_age_ms")
            },
            "passes_per_chunk": _share(totals["passes"], totals["chunks"]),
            "drafted_share": _share(totals["drafted_chunks"], totals["chunks"]),
            "drafted_tick_share": _share(totals["drafted_ticks"], executed),
            **{name: totals[name] for name in ("audits", "refusals")},
            "compute_ms_per_action": _share(totals["compute_us"] / 1000, executed) or None,
            "acceptance": {
                "drafted": totals["drafted"],
                "accepted": totals["accepted"],
                "rate": _share(totals["accepted"], totals["drafted"]),
                "judged_by_step": [tallies["reached"][step] for step in steps],
                "by_step": [_share(tallies["kept"][step], tallies["reached"][step]) for step in steps],
            },
        }


def gather_results(plan: Plan, journal: Journal, versions: dict[str, str]) -> Json:
    everything = _Pool()
    pools = [_Pool() for _ in plan.conditions]
    for key in plan.episode_keys():
        if record := journal.read(key):
            episode = {name: record[name] for name in _EPISODE_KEYS} | {
                name: record.get(name) for name in _LATER_KEYS
            }
            for pool in (everything, pools[key[0]]):
                pool.add(episode, record)
    conditions: list[Json] = [
        {
            "mode": _mode(plan, condition, pool.lossy),
            **condition.model_dump(),
            "lossy": pool.lossy or condition.decoding in LOSSY_DECODINGS or condition.has_lossy_settings,
            **pool.summary(),
            "envs": {
                env: _success([episode for episode in pool.episodes if episode["env"] == env])
                for env in plan.envs
            },
        }
        for condition, pool in zip(plan.conditions, pools, strict=True)
    ]
    return {
        "format": "vlachunk.eval",
        "format_version": _FORMAT_VERSION,
        "complete": len(everything.episodes) == plan.episodes,
        "simulated": plan.suite.clock == "virtual",
        "lossy": any(summary["lossy"] for summary in conditions),
        **everything.summary(),
        "conditions": conditions,
        "comparisons": [
            {"baseline": first, "other": second, **_compare(pools[first].episodes, pools[second].episodes)}
            for (first, one), (second, another) in combinations(enumerate(plan.conditions), 2)
            if all(getattr(one, key) == getattr(another, key) for key in _LATENCY_KEYS)
        ],
        "slowest_pass": _slowest_passes(conditions),
        "warnings": dict(everything.warnings),
        "settings": _settings(plan),
        "policies": plan.policies,
        "cost_profiles": plan.profiles,
        "versions": versions,
        "videos": [],
        "episodes": everything.episodes,
    }


def latency_of(condition: Json) -> float:
    """Return a condition's stated latency in ms, which is either a whole chunk's or one pass's."""
    return condition["chunk_ms"] or condition["pass_ms"]


def latency_unit(results: Results) -> str:
    """Return what the stated latencies are of."""
    return "chunk" if results["settings"]["latency_ms"] else "pass"


def has_reward(results: Results) -> bool:
    return any(episode["sum_reward"] for episode in results["episodes"])


def _settings(plan: Plan) -> Fields:
    """Return the settings that applied, since a policy that was already loaded brings its own."""
    settings = plan.suite.model_dump(mode="json")
    for key in POLICY_SETTINGS:
        used = {policy["arguments"][key] for policy in plan.policies.values() if "arguments" in policy}
        settings[key] = used.pop() if len(used) == 1 else None
    decodings = dict.fromkeys(condition.decoding for condition in plan.conditions if condition.decoding)
    return settings | {"decoding": list(decodings) or None}


def _mode(plan: Plan, condition: Condition, lossy: bool) -> str:
    """Return a name that conditions share if they differ only in their latency."""
    decoding = {None: "", "draft": "draft alone (lossy)"}.get(condition.decoding)
    names_executor = len(plan.suite.executor) > 1 or condition.executor == "sync"
    policy = f"{condition.policy}:" if len(plan.policies) > 1 else ""
    executor = _EXECUTOR_LABELS[condition.executor] if names_executor else ""
    parts = [policy, executor, decoding_label(str(condition.decoding)) if decoding is None else decoding]
    name = " ".join(filter(None, parts)).removesuffix(":") or condition.policy
    name += "".join(
        f", {key.replace('_', ' ')} {value:g}" for key, value in condition.variant_settings.items()
    )
    if (lossy or condition.has_lossy_settings) and condition.decoding not in LOSSY_DECODINGS:
        name += " (lossy)"
    return f"{name}, costs of {condition.cost_profile}" if condition.cost_profile else name


def _success(episodes: Sequence[Record]) -> Fields:
    errors = sum(episode["error"] is not None for episode in episodes)
    successes = sum(episode["success"] is True for episode in episodes)
    finished = len(episodes) - errors
    return {
        "success_rate": _share(successes, finished),
        "success_interval": wilson_interval(successes, finished) if finished else None,
        "successes": successes,
        "failures": finished - successes,
        "errors": errors,
        "pc_success": _share(100 * successes, finished),
        **_mean_reward(episodes, "sum_reward"),
        **_mean_reward(episodes, "max_reward"),
    }


def _mean_reward(episodes: Sequence[Record], name: str) -> Fields:
    """Return the mean and its interval, which are None unless every finished episode has a reward."""
    rewards = [episode[name] for episode in episodes if episode["error"] is None]
    rewards = [] if None in rewards else rewards
    mean = _share(sum(rewards), len(rewards))
    return {f"avg_{name}": mean, f"avg_{name}_interval": mean_interval(rewards)}


def _compare(baseline: Sequence[Record], other: Sequence[Record]) -> Fields:
    """Compare two conditions on the seeds that both finished."""
    firsts = {(episode["env"], episode["seed"]): episode for episode in baseline if episode["error"] is None}
    seconds = {(episode["env"], episode["seed"]): episode for episode in other if episode["error"] is None}
    pairs = [(firsts[key], episode) for key, episode in seconds.items() if key in firsts]
    return {
        **statistics.compare_pairs([(first["success"], second["success"]) for first, second in pairs]),
        "same_actions": sum(first["actions_sha256"] == second["actions_sha256"] for first, second in pairs),
    }


def _slowest_passes(conditions: Sequence[Json]) -> list[Fields]:
    curves = defaultdict(list)
    for condition in conditions:
        if finished := condition["successes"] + condition["failures"]:
            curves[condition["mode"]].append((latency_of(condition), condition["successes"], finished))
    return [
        {"mode": mode, "level": SUCCESS_LEVEL, **statistics.first_fall(curve, SUCCESS_LEVEL)._asdict()}
        for mode, curve in curves.items()
        if len(curve) > 1
    ]


def _quartiles(values: Sequence[float]) -> dict[str, float | None]:
    found = np.percentile(values, (25, 50, 75)).tolist() if values else [None] * 3
    return dict(zip(("p25", "p50", "p75"), found, strict=True))


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
