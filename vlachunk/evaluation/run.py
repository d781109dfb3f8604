"""An evaluation from start to finish."""

import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import batched, groupby, product
from pathlib import Path

import gymnasium as gym
from tqdm import tqdm

from vlachunk.errors import InputError, VlachunkError, logger
from vlachunk.evaluation.episodes import Record, crashed
from vlachunk.evaluation.jobs import EvalJob, JobResult, JobRunner
from vlachunk.evaluation.journal import (
    REMEDY,
    REPORT,
    RESULTS,
    Journal,
    identity_of,
    open_journal,
    require_resumable,
    video_name,
    with_stored_precisions,
)
from vlachunk.evaluation.plan import Plan, by_label, make_plan
from vlachunk.evaluation.results import gather_results, latency_of
from vlachunk.evaluation.suite import load_suite
from vlachunk.evaluation.workers import ChildWorker, Worker, distribute, ray_workers
from vlachunk.files import Fields, Json, atomic_file, write_json
from vlachunk.progress import stage

_MAY_CHANGE = ("python", "torch", "gymnasium", "numpy", "lerobot", "opengl")  # before a run resumes


def evaluate(
    policy: object = None,
    env: object = None,
    *,
    out: str | os.PathLike[str] | None = None,
    suite: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **settings: object,
) -> Json:
    """Run episodes through the executor, and return what results.json holds.

    `policy` is a name that `load_policy` takes, "module:function", or an object with `predict` and `reset`.
    `env` is a name, a gymnasium Env, or a function that makes one. Either may be a list. `settings` are a
    suite's keys, and override those of the file `suite`. With `out`, the results and a report are written
    there, and the episodes that it already holds are not run again.
    """
    given = {"policy": by_label(policy), "env": by_label(env)}
    overrides: Fields = {key: list(labels) for key, labels in given.items() if labels}
    overrides |= {key: _to_json(value) for key, value in settings.items() if value is not None}
    loaded = load_suite(None if suite is None else Path(suite), overrides)
    plan = make_plan(loaded, given["policy"], given["env"])
    with ExitStack() as stack:
        place = out if out is not None else stack.enter_context(tempfile.TemporaryDirectory())
        folder = Path(place).expanduser()
        plan = plan if overwrite else with_stored_precisions(plan, folder)
        identity = identity_of(plan)
        require_resumable(folder, identity, overwrite)
        workers = _start_workers(plan, given["policy"], given["env"], stack)
        with stage("Loading the policies and the scenes"):
            versions = _check(plan, workers)
        identity |= {
            f"{name} version": version for name, version in versions.items() if name not in _MAY_CHANGE
        }
        journal = stack.enter_context(open_journal(folder, identity, overwrite))
        unknowable = plan.labels_with("object") + plan.labels_with("factory")
        finished = sum(key in journal.finished for key in plan.episode_keys())
        if finished < plan.episodes:
            (folder / REPORT).unlink(missing_ok=True)  # it is written last, so it marks a finished run
        elif unknowable and (folder / REPORT).exists():
            raise InputError(
                f"{folder} holds a finished run, and {unknowable[0]} may have changed since. {REMEDY}"
            )
        try:
            _run_episodes(plan, workers, journal, finished)
        finally:
            write_json(folder / RESULTS, results := gather_results(plan, journal, versions))
        if out is not None:
            from vlachunk.evaluation.report import write_report

            results["videos"] = make_videos(results, plan.suite.videos, workers, journal, folder)
            write_json(folder / RESULTS, results)
            write_report(results, folder)
    return results


def _to_json(value: object) -> object:
    """Convert paths, ranges, and NumPy's and torch's values to what a suite file would hold."""
    if isinstance(value, list | tuple | range):
        return [_to_json(item) for item in value]
    if isinstance(value, os.PathLike) or type(value).__module__ == "torch":
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _start_workers(
    plan: Plan, policies: Mapping[str, object], envs: Mapping[str, object], stack: ExitStack
) -> Sequence[Worker]:
    suite = plan.suite
    if not (local := plan.labels_with("object")):
        if suite.ray:
            return stack.enter_context(ray_workers(plan, suite.ray))
        count = min(suite.workers, plan.episodes)
        return [stack.enter_context(closing(ChildWorker(plan))) for _ in range(count)]
    problem = (
        f"Other processes cannot rebuild {', '.join(local)}, which exists only in this one. "
        "Name a policy as 'module:function', and an environment as 'module:id'."
    )
    if suite.ray:
        raise InputError(problem)
    if suite.workers > 1:
        logger.warning(f"Running with one worker. {problem}")
    if suite.batch > 1 and any(isinstance(env, gym.Env) for env in envs.values()):
        raise InputError("A batch needs many environments, so give a name or a function that makes one.")
    return [stack.enter_context(closing(JobRunner(plan, policies, envs)))]


def _check(plan: Plan, workers: Sequence[Worker]) -> dict[str, str]:
    """Try each decoding once, and each policy in each environment, before anything is written."""
    jobs: list[EvalJob] = []
    checked: set[tuple[object, ...]] = set()
    for (index, condition), env in product(enumerate(plan.conditions), plan.envs):
        if not (keys := {condition.decoder, (condition.policy, env)}) <= checked:
            checked |= keys
            jobs.append({"kind": "check", "condition": index, "env": env, "seeds": [plan.suite.seed]})
    versions: dict[str, str] = {}

    def take(job: EvalJob, reply: JobResult) -> None:
        if "versions" not in reply:
            raise VlachunkError(f"Loading the policy or {job['env']} failed. {reply['died']}")
        versions.update(reply["versions"])

    distribute(workers, jobs, take)
    return versions


def _run_episodes(plan: Plan, workers: Sequence[Worker], journal: Journal, finished: int) -> None:
    total = plan.episodes
    if finished:
        logger.warning(f"Resuming: {finished} of the {total} episodes are already finished.")
    with tqdm(total=total, initial=finished, desc="eval", unit="episode", mininterval=1) as bar:

        def take(job: EvalJob, reply: JobResult) -> None:
            for record in reply.get("records") or [crashed(seed, reply["died"]) for seed in job["seeds"]]:
                journal.add({"condition": job["condition"], "env": job["env"]} | record)
                bar.update()

        distribute(workers, _episode_jobs(plan, journal), take)


def _episode_jobs(plan: Plan, journal: Journal) -> Iterator[EvalJob]:
    """Yield the unfinished episodes, ordered so that a worker seldom changes its policy or environment."""
    for _, alike in groupby(enumerate(plan.conditions), lambda entry: entry[1].decoder):
        for env, (index, _condition) in product(plan.envs, list(alike)):
            for block in batched(plan.suite.seeds, plan.suite.batch):
                if seeds := [seed for seed in block if (index, env, seed) not in journal.finished]:
                    yield {"kind": "run", "condition": index, "env": env, "seeds": seeds}


def make_videos(
    results: Json, count: int, workers: Sequence[Worker], journal: Journal, folder: Path
) -> list[Record]:
    """Film up to `count` episodes. Return those that have a video, each with its `file`."""
    videos = []
    jobs: list[EvalJob] = []
    for episode in _episodes_to_film(results, count):
        condition, env, seed = key = episode["condition"], episode["env"], episode["seed"]
        videos.append(episode | {"file": (name := video_name(journal.places[condition], env, seed))})
        if not (folder / name).exists() and (record := journal.read(key)):
            jobs.append(EvalJob(kind="film", condition=condition, env=env, seeds=[seed], episode=record))

    def take(job: EvalJob, reply: JobResult) -> None:
        if video := reply.get("video"):
            name = video_name(journal.places[job["condition"]], job["env"], job["seeds"][0])
            with atomic_file(folder / name) as staging:
                staging.write_bytes(video)

    distribute(workers, jobs, take)
    return [video for video in videos if (folder / video["file"]).exists()]


def _episodes_to_film(results: Json, count: int) -> list[Record]:
    """Choose groups that show the compared modes on one seed. With one mode, latencies are compared.

    Groups whose outcomes differ come first. Otherwise failures and successes take turns, from where each is
    rarest: near the edge of what works. A group is cut short only if not even one fits.
    """
    conditions = results["conditions"]
    compares_modes = len(set(map(latency_of, conditions))) < len(conditions)
    groups: dict[tuple[object, ...], list[Record]] = defaultdict(list)
    for episode in results["episodes"]:
        if episode["error"] is None:
            latency = latency_of(conditions[episode["condition"]]) if compares_modes else None
            groups[episode["env"], latency, episode["seed"]].append(episode)
    outcomes = {key: frozenset(episode["success"] for episode in group) for key, group in groups.items()}
    alike = Counter((*key[:2], outcome) for key, outcome in outcomes.items())
    shown: Counter[object] = Counter()
    chosen: list[Record] = []
    while fitting := [
        key for key, group in groups.items() if len(chosen) + len(group) <= count or not chosen
    ]:
        best = min(
            fitting,
            key=lambda key: (
                -len(outcomes[key]),
                -len(groups[key]),
                shown[outcomes[key]],
                all(outcomes[key]),
                shown[key[0]] + shown[key[1]],
                alike[*key[:2], outcomes[key]],
            ),
        )
        shown.update((outcomes[best], *best[:2]))
        chosen += _both_outcomes(groups.pop(best), max(count, 1))
    return chosen[:count]


def _both_outcomes(group: list[Record], count: int) -> list[Record]:
    """Return up to `count` episodes in their order, including the first of each outcome."""
    firsts = list({episode["success"]: episode for episode in reversed(group)}.values())
    kept = sorted(group, key=lambda episode: episode not in firsts)[:count]
    return [episode for episode in group if episode in kept]
