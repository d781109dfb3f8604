"""An evaluation from start to finish."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import batched, groupby, product
from pathlib import Path
from typing import Any

import gymnasium as gym
from tqdm import tqdm

from vlachunk.errors import InputError, VlachunkError
from vlachunk.evaluation.cluster import ray_workers
from vlachunk.evaluation.identity import identity_of
from vlachunk.evaluation.jobs import Job, JobRunner
from vlachunk.evaluation.journal import REMEDY, REPORT, RESULTS, Journal, open_journal, require_resumable
from vlachunk.evaluation.plan import Plan, by_label, make_plan
from vlachunk.evaluation.results import gather_results
from vlachunk.evaluation.suite import load_suite
from vlachunk.evaluation.trial import crashed
from vlachunk.evaluation.videos import make_videos
from vlachunk.evaluation.workers import ChildWorker, Reply, Worker, distribute
from vlachunk.files import write_json

_MAY_CHANGE = (
    "python",
    "torch",
    "gymnasium",
    "numpy",
    "lerobot",
    "opengl",
)  # between a run and its resumption
_log = logging.getLogger("vlachunk")


def evaluate(
    policy: Any = None,
    env: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    suite: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Run episodes through the executor, and return what results.json holds.

    `policy` is a name that `load_policy` takes, "module:function", or an object with `predict` and `reset`.
    `env` is a name, a gymnasium Env, or a function that makes one. Either may be a list. `settings` are a
    suite's keys, and override those of the file `suite`. With `out`, the results and a report are written
    there, and the episodes that it already holds are not run again.
    """
    given = {"policy": by_label(policy), "env": by_label(env)}
    overrides = {key: list(labels) for key, labels in given.items() if labels}
    overrides |= {key: _plain(value) for key, value in settings.items() if value is not None}
    plan = make_plan(
        load_suite(None if suite is None else Path(suite), overrides), given["policy"], given["env"]
    )
    with ExitStack() as stack:
        folder = Path(
            out if out is not None else stack.enter_context(tempfile.TemporaryDirectory())
        ).expanduser()
        identity = identity_of(plan)
        require_resumable(folder, identity, overwrite)
        workers = _start_workers(plan, given["policy"], given["env"], stack)
        versions = _check(plan, workers)
        identity |= {f"{name} version": each for name, each in versions.items() if name not in _MAY_CHANGE}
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
            from vlachunk.evaluation.report.page import write_report

            results["videos"] = make_videos(results, plan.suite.videos, workers, journal, folder)
            write_json(folder / RESULTS, results)
            write_report(results, folder)
    return results


def _plain(value: Any) -> Any:
    """Paths, ranges, NumPy's values and torch's devices and dtypes, as a suite file would have them."""
    if isinstance(value, list | tuple | range):
        return [_plain(each) for each in value]
    if isinstance(value, os.PathLike) or type(value).__module__ == "torch":
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _start_workers(
    plan: Plan, policies: Mapping[str, Any], envs: Mapping[str, Any], stack: ExitStack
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
        _log.warning(f"Running with one worker. {problem}")
    if suite.batch > 1 and any(isinstance(each, gym.Env) for each in envs.values()):
        raise InputError("A batch needs many environments, so give a name or a function that makes one.")
    return [stack.enter_context(closing(JobRunner(plan, policies, envs)))]


def _check(plan: Plan, workers: Sequence[Worker]) -> dict[str, str]:
    """Try each decoding once, and each policy in each environment, before anything is written."""
    jobs: list[Job] = []
    checked: set[tuple[Any, ...]] = set()
    for (index, condition), env in product(enumerate(plan.conditions), plan.envs):
        if not (news := {condition.decoder, (condition.policy, env)}) <= checked:
            checked |= news
            jobs.append({"kind": "check", "condition": index, "env": env, "seeds": [plan.suite.seed]})
    versions: dict[str, str] = {}

    def take(job: Job, reply: Reply) -> None:
        if "versions" not in reply:
            raise reply.get("refusal") or VlachunkError(
                f"Loading the policy or {job['env']} failed. {reply['died']}"
            )
        versions.update(reply["versions"])

    distribute(workers, jobs, take)
    return versions


def _run_episodes(plan: Plan, workers: Sequence[Worker], journal: Journal, finished: int) -> None:
    total = plan.episodes
    if finished:
        _log.warning(f"Resuming: {finished} of the {total} episodes are already finished.")
    with tqdm(total=total, initial=finished, desc="eval", unit="episode", mininterval=1) as bar:

        def take(job: Job, reply: Reply) -> None:
            if "refusal" in reply:
                raise reply["refusal"]
            for record in reply.get("records") or [crashed(seed, reply["died"]) for seed in job["seeds"]]:
                journal.add({"condition": job["condition"], "env": job["env"]} | record)
                bar.update()

        distribute(workers, _episode_jobs(plan, journal), take)


def _episode_jobs(plan: Plan, journal: Journal) -> Iterator[Job]:
    """In an order in which a worker seldom has to change its policy or environment."""
    for _, alike in groupby(enumerate(plan.conditions), lambda each: each[1].decoder):
        for env, (index, _condition) in product(plan.envs, list(alike)):
            for block in batched(plan.suite.seeds, plan.suite.batch):
                if seeds := [seed for seed in block if (index, env, seed) not in journal.finished]:
                    yield {"kind": "run", "condition": index, "env": env, "seeds": seeds}
