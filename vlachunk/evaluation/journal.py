"""A run's folder, the file to which each episode is added, and whether a new command can add to them."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from vlachunk.errors import InputError
from vlachunk.evaluation.episodes import Record
from vlachunk.evaluation.plan import Plan
from vlachunk.evaluation.suite import HOW_TO_RUN
from vlachunk.files import (
    PARTIAL_NAME,
    Json,
    atomic_file,
    exclusive,
    is_same_digest,
    make_folder,
    remove_matching,
    writing,
)
from vlachunk.spec import REPLAN_TICKS

JOURNAL = "episodes.jsonl"
RESULTS = "results.json"
REPORT = "report.html"
FIGURE = "success.svg"
VIDEOS = "videos"
_CHARTS = "max_reward", "sum_reward", "compute", "time", "age", "roughness", "acceptance"
CHART_FILES = {"success": FIGURE} | {name: f"chart_{name}.svg" for name in _CHARTS}
_TABLES = ("conditions", "tasks", "comparisons", "slowest_pass", "episodes")
TABLE_FILES = {name: f"table_{name}.csv" for name in _TABLES}
_OUTPUTS = (RESULTS, REPORT, *CHART_FILES.values(), *TABLE_FILES.values())
_LOCK = ".lock"
_HEADER = {"format": "vlachunk.eval.episodes", "format_version": 1}
REMEDY = "Choose another --out, or give --overwrite to replace it."

type Key = tuple[int, str, int]
"""An episode's condition, environment and seed."""
type Identity = Json
"""JSON values, as the journal's header stores them."""

# These choose which episodes there are, and change none of them.
_CROSSED = "policy", "decoding", "variants", "executor", "latency_ms", "pass_ms", "cost_profile", "env"
_MAY_GROW = (*_CROSSED, "exclude", "episodes", "conditions")
_AUDITS = "audits"  # which an older release's relaxed flow policy did without
_STEPS = "prices steps"  # of a denoiser on LeRobot's code, which an older release counted as one pass
_SPECULATES = "speculates steps"  # of Diffusion, for each of which an older release charged a pass
_BY_LABEL = ("weights", "policy options", "environments", "costs")


class Journal:
    """The file of episodes. Only their offsets are kept in memory. A later line replaces an earlier one."""

    def __init__(self, file: IO[bytes], places: Sequence[int]) -> None:
        """Read the file. `places` has each condition's index in the file, which may hold other conditions."""
        self._file = file
        self.places = places
        self._indices = {place: index for index, place in enumerate(places)}
        self._offsets: dict[Key, int] = {}
        self.finished: set[Key] = set()  # without a crash
        while (line := file.readline()).endswith(b"\n"):
            offset = file.tell() - len(line)
            try:
                if (record := json.loads(line))["condition"] in self._indices:
                    self._index(record | {"condition": self._indices[record["condition"]]}, offset)
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f"{file.name} is damaged at byte {offset}. Delete that line to resume."
                ) from error
        file.truncate(file.tell() - len(line))  # a kill may have cut the last line short

    def add(self, record: Record) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        stored = record | {"condition": self.places[record["condition"]]}
        with writing(Path(self._file.name)):
            self._file.write(json.dumps(stored, separators=(",", ":")).encode() + b"\n")
            self._file.flush()
            os.fsync(self._file.fileno())
        self._index(record, offset)

    def read(self, key: Key) -> Record | None:
        if key not in self._offsets:
            return None
        self._file.seek(self._offsets[key])
        return json.loads(self._file.readline()) | {"condition": key[0]}

    def _index(self, record: Record, offset: int) -> None:
        key = record["condition"], record["env"], record["seed"]
        self._offsets[key] = offset
        if record["error"] is None:
            self.finished.add(key)


def video_name(place: int, env: str, seed: int) -> str:
    name = "".join(character if character.isalnum() else "_" for character in env[-80:])
    return f"{VIDEOS}/{place}-{name}-{seed}.webm"


def require_resumable(out: Path, identity: Identity, overwrite: bool) -> Identity:
    """Refuse a folder that this run may not add to. Return the identity that the folder will have."""
    make_folder(out.parent)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Choose another --out.")
    if not out.exists():
        return identity
    if not (out / JOURNAL).exists():
        names = (path.name for path in out.iterdir())
        if not overwrite and any(name != _LOCK and not re.fullmatch(PARTIAL_NAME, name) for name in names):
            raise InputError(f"{out} is not empty, and holds no evaluation to resume. {REMEDY}")
        _require_nothing_in_the_way(out)
    if overwrite or not (out / JOURNAL).exists():
        return identity
    try:
        with (out / JOURNAL).open("rb") as file:
            header = json.loads(file.readline())
        if all(header[key] == value for key, value in _HEADER.items()):
            return merge_identities(header["run"], identity)
    except InputError as error:
        raise InputError(f"{out} holds another run: {error} {REMEDY}") from error
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"{out / JOURNAL} is damaged, or from a newer release. {REMEDY}")


@contextmanager
def open_journal(out: Path, identity: Identity, overwrite: bool) -> Iterator[Journal]:
    path = out / JOURNAL
    busy = f"Another run is writing {out}. Wait for it, or choose another --out."
    with exclusive(make_folder(out) / _LOCK, busy):
        whole = require_resumable(out, identity, overwrite)
        for folder in (out, out / VIDEOS):
            remove_matching(folder, PARTIAL_NAME)
        if overwrite:
            _clear(out)
        header = json.dumps(_HEADER | {"run": whole}).encode() + b"\n"
        _write_header(path, header, keeps_episodes=not overwrite)
        with path.open("rb+") as file:
            file.readline()
            yield Journal(file, list(map(whole["conditions"].index, identity["conditions"])))


def _write_header(path: Path, header: bytes, keeps_episodes: bool) -> None:
    with atomic_file(path) as staging, staging.open("wb") as file:
        file.write(header)
        if keeps_episodes and path.exists():
            with path.open("rb") as earlier:
                earlier.readline()
                shutil.copyfileobj(earlier, file)


def _require_nothing_in_the_way(out: Path) -> None:
    """Refuse to replace the user's files that have our names, in a folder with no journal."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if json.loads((out / RESULTS).read_bytes())["format"] == "vlachunk.eval":
            return
    if taken := [name for name in _OUTPUTS if (out / name).exists()]:
        raise InputError(f"{out / taken[0]} is not an evaluation's, and would be replaced. Move it away.")


def _clear(out: Path) -> None:
    """Delete the files that an evaluation writes, and no others."""
    names = list(_OUTPUTS)
    if (out / JOURNAL).exists():
        with (out / JOURNAL).open("rb") as lines:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError):
                    record = json.loads(line)
                    names.append(video_name(int(record["condition"]), record["env"], int(record["seed"])))
    for name in names:
        (out / name).unlink(missing_ok=True)


def with_stored_precisions(plan: Plan, out: Path) -> Plan:
    """Return the plan, in which a policy that was given no dtype has that of its stored episodes."""
    try:
        with (out / JOURNAL).open("rb") as file:
            stored = json.loads(file.readline())["run"]["policy options"]
        dtypes = {label: options["dtype"] for label, options in stored.items() if options}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return plan  # `require_resumable` says what is wrong, if anything is
    policies = dict(plan.policies)
    for label in dtypes.keys() & plan.labels_with("arguments"):
        arguments = policies[label]["arguments"]
        policies[label] = policies[label] | {
            "arguments": arguments | {"dtype": arguments["dtype"] or dtypes[label]}
        }
    return plan.model_copy(update={"policies": policies})


def identity_of(plan: Plan) -> Identity:
    """Return everything that an episode depends on, except the simulator's version."""
    weights = {label: policy.get("fingerprint") or policy for label, policy in plan.policies.items()}
    options = {
        label: {key: value for key, value in policy.get("arguments", {}).items() if key != "source"}
        for label, policy in plan.policies.items()
    }
    for label, policy in plan.policies.items():
        if not plan.suite.replan_ticks and policy.get("replan_ticks", REPLAN_TICKS) != REPLAN_TICKS:
            options[label]["replan_ticks"] = policy["replan_ticks"]
    identity = plan.suite.model_dump(mode="json", exclude=set(HOW_TO_RUN)) | {
        "dtype": plan.suite.dtype or "float32",  # as stored runs have it; each policy's own is in its options
        "replan_ticks": plan.suite.replan_ticks or REPLAN_TICKS,  # likewise
        "conditions": [condition.model_dump(exclude_defaults=True) for condition in plan.conditions],
        "weights": weights,
        "policy options": options,
        "environments": plan.envs,
        "costs": plan.profiles,
    }
    relaxed = {condition.policy for condition in plan.conditions if condition.decoding == "relaxed"}
    if relaxed & set(plan.labels_with("audits")):
        identity[_AUDITS] = True
    if plan.labels_with("denoises"):
        identity[_STEPS] = True
    if plan.labels_with("speculates"):
        identity[_SPECULATES] = True
    return json.loads(json.dumps(identity))


def merge_identities(stored: Identity, asked: Identity) -> Identity:
    """Return the identity of a folder that holds both runs. Stored conditions keep their indices."""
    relaxes = [
        any(condition["decoding"] == "relaxed" for condition in one["conditions"]) for one in (stored, asked)
    ]
    if all(relaxes) and _AUDITS in asked.keys() - stored.keys():
        raise InputError("its relaxed episodes are from a release that checked drafts in another way.")
    if _STEPS in asked.keys() - stored.keys() and any(
        condition["pass_ms"] for condition in stored["conditions"]
    ):
        raise InputError(
            "its episodes are from a release that charged all of a denoiser's steps as one pass."
        )
    if _SPECULATES in asked.keys() - stored.keys() and _has_latency_with_speculation(stored):
        raise InputError("its episodes are from a release that took a pass for each of Diffusion's steps.")
    stored = _with_named_decodings(stored, asked)
    if not all(relaxes):  # a tolerance changes only relaxed episodes
        source = stored if relaxes[0] else asked
        stored, asked = (_with_tolerance_of(source, identity) for identity in (stored, asked))
    for options in (*stored["policy options"].values(), *asked["policy options"].values()):
        options.pop("plugin", None)  # which says only whether the caller had imported LeRobot
    for key, value in asked.items():
        if key in _BY_LABEL:
            for label in value.keys() & stored[key].keys():
                if key != "weights" or not is_same_digest(stored[key][label], value[label]):
                    _require_same(f"{key} of {label}", stored[key][label], value[label])
        elif key not in (*_MAY_GROW, _AUDITS, _STEPS, _SPECULATES) and (
            key in stored or not key.endswith(" version")
        ):
            _require_same(key, stored.get(key), value)
    added = [condition for condition in asked["conditions"] if condition not in stored["conditions"]]
    labelled = {key: stored[key] | asked[key] for key in _BY_LABEL}
    return stored | asked | labelled | {"conditions": stored["conditions"] + added}


def _has_latency_with_speculation(identity: Identity) -> bool:
    return any(
        condition["pass_ms"] and condition["decoding"] != "plain" for condition in identity["conditions"]
    )


def _with_named_decodings(stored: Identity, asked: Identity) -> Identity:
    """Name the decoding "exact" where an older release stored none."""
    named = {condition["policy"] for condition in asked["conditions"] if condition["decoding"]}
    conditions = [
        condition | {"decoding": "exact"}
        if not condition["decoding"] and condition["policy"] in named
        else condition
        for condition in stored["conditions"]
    ]
    return stored | {"conditions": conditions}


def _with_tolerance_of(source: Identity, identity: Identity) -> Identity:
    options = dict(identity["policy options"])
    for label, arguments in options.items():
        if arguments:
            options[label] = arguments | {
                "tolerance": source["policy options"].get(label, arguments).get("tolerance")
            }
    return identity | {"tolerance": source["tolerance"], "policy options": options}


def _require_same(what: str, stored: object, asked: object) -> None:
    if stored != asked:
        was, now = (json.dumps(value)[:200] for value in (stored, asked))
        raise InputError(f"its {what} is {was}, not {now}.")
