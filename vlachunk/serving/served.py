"""A policy, loaded and warm, as a server holds it."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlachunk.control.engine import Batcher, Engine, Job
from vlachunk.control.messages import Failure, Request
from vlachunk.errors import ChunkError
from vlachunk.files import SAMPLED_DIGITS
from vlachunk.policies.loading import LoadedPolicy
from vlachunk.policies.session import ANY_INSTRUCTION
from vlachunk.spec import PolicySpec

_CHANGE_ACTIONS = ("tolerance", "dtype", "refresh", "flow_steps")


@dataclass(frozen=True)
class Served:
    spec: PolicySpec
    new_session: Callable[[], Any]
    batcher: Batcher
    name: str
    description: str
    decoding: str = "exact"
    lossy: bool = False
    weights_hash: str = ""
    identity: str = ""
    batches: bool = False
    stores_joints: bool = False
    task: str = ANY_INSTRUCTION  # one that it is warm for


def load_for_serving(policy: LoadedPolicy, max_batch: int | None) -> Served:
    """On the thread that will run it, since torch is slower on any other."""
    model, weights = policy.load_model(), policy.describe_weights()
    batcher = model.batcher(max_batch)
    task = model.prepare_to_serve()
    _warm_up(batcher, model.session(), policy.spec, task)
    folder = Path(policy.arguments["source"])
    return Served(
        policy.spec,
        model.session,
        batcher,
        folder.name,
        policy.description,
        policy.decoding_name,
        policy.is_lossy,
        weights["hash"],
        _identity(policy, weights["hash"]),
        policy.batches,
        policy.family.stores_joints,
        task,
    )


def _warm_up(batcher: Batcher, session: Any, spec: PolicySpec, task: str) -> None:
    """In batches of 1, 2, 4 and so on, since a GPU records a graph for each size."""
    engine: Engine[int] = Engine(batcher)
    request = Request(0, spec.stand_in_observation(), task, None)
    for power in range(batcher.room.bit_length()):
        for robot in range(2**power):
            engine.add(robot, Job(session, request))
        while not engine.is_idle:
            for _, reply in engine.step():
                # Grey frames may well get nonsense for an answer.
                if isinstance(reply, Failure) and not isinstance(reply.error, ChunkError):
                    raise reply.error
    session.reset()


def _identity(policy: LoadedPolicy, weights_hash: str) -> str:
    """Replicas may differ in their device and depth, and in being plain or exact."""
    settings = [policy.arguments.get(name) for name in _CHANGE_ACTIONS]
    lossy = [policy.decoding_name, policy.arguments["depth"]] if policy.is_lossy else []
    fingerprint = policy.fingerprint
    sampled_hash = fingerprint[:SAMPLED_DIGITS] if weights_hash == fingerprint else weights_hash
    described = json.dumps([fingerprint[:SAMPLED_DIGITS], sampled_hash, settings, lossy])
    # In two halves, as the fingerprint is.
    return hashlib.sha256(described.encode()).hexdigest()[:SAMPLED_DIGITS] + fingerprint[SAMPLED_DIGITS:]
