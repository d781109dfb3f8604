"""From a bundled name, a folder, a Hub id or a server's address to a policy."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np

from vlachunk.control.boundary import Blueprint
from vlachunk.control.draft import Draft
from vlachunk.control.messages import Request
from vlachunk.errors import ChunkError, InputError
from vlachunk.policies.configs import CONFIG_FILE, read_json
from vlachunk.policies.families import find_family
from vlachunk.policies.finding import find_policy, fingerprint, is_address
from vlachunk.policies.session import Model, Options, RelativeCost
from vlachunk.spec import joint_name
from vlachunk.types import LOSSY_DECODINGS, Chunk, Observation

if TYPE_CHECKING:
    import torch


def load_policy(
    source: str | os.PathLike[str],
    decoding: str = "exact",
    *,
    tolerance: float | None = None,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype | None" = None,
    depth: int | str = "dynamic",
    trust_remote_code: bool = False,
    revision: str | None = None,
    refresh: int | None = None,
    flow_steps: int | None = None,
) -> "LoadedPolicy":
    """Load and check a policy from a bundled name, a folder or a Hub id. It may be one of LeRobot's own.

    An address such as "ws://host:8000" gives the policy on that server, which then chooses all the rest.

    `decoding` is "exact" (the model's own actions, sooner), "plain" (the reference), or one of the lossy
    "relaxed" (a draft is kept where it is near the model's own) and "draft" (nothing is verified).
    `tolerance` says how near: in bins for tokens, or for a flow policy as a multiple of its calibrated
    threshold (default: 1). Its draft gives `refresh` chunks between two audits (default: 4; with 0, each
    is audited before it is used). It takes `flow_steps` Euler steps in place of its own number, which is
    lossy too.
    `device` defaults to the best present. `dtype` defaults to float32, or for a flow policy to its
    checkpoint's own where the device is fast in that. `depth` is the tokens to draft a round: a number, or
    "dynamic". `trust_remote_code` lets a checkpoint's own Python run, as pi0_fast's tokenizer needs.
    `revision` is a branch, tag or commit of a Hub id.
    """
    is_served = is_address(source)
    if revision and is_served:
        raise InputError("A server chooses the revision, so give `vlachunk serve` a folder that holds it.")
    policy = open_policy(
        source if is_served else find_policy(source, revision, trust_remote_code),
        decoding=decoding,
        tolerance=tolerance,
        device=device,
        dtype=dtype,
        depth=depth,
        trust_remote_code=trust_remote_code,
        refresh=refresh,
        flow_steps=flow_steps,
    )
    policy.resident()
    may_surprise = policy.is_lossy if is_served else not policy.family.decodings
    if may_surprise:
        logging.getLogger("vlachunk").warning(policy.description)
    return policy


def open_policy(source: str | os.PathLike[str], **options: Any) -> "LoadedPolicy":
    """With `LoadedPolicy`'s arguments. No weights are read yet."""
    kind = resolve_name("vlachunk.serving.remote:RemotePolicy") if is_address(source) else LoadedPolicy
    return kind(source, **options)


class LoadedPolicy:
    """A checkpoint's model with one session, which an executor can rebuild in a worker process.

    Its weights are read on first use, so a process that only hands it over never imports torch.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        decoding: str,
        tolerance: float | None = None,
        device: "str | torch.device | None" = None,
        dtype: "str | torch.dtype | None" = None,
        depth: int | str = "dynamic",
        plugin: str | None = None,
        trust_remote_code: bool = False,
        refresh: int | None = None,
        flow_steps: int | None = None,
    ) -> None:
        """`plugin` is the module that registers a third party's policy type with LeRobot."""
        self._folder = find_policy(source, None, trust_remote_code)
        kind, self.family = find_family(self._folder)
        given = Options(
            decoding,
            _builtin(tolerance),
            None if device is None else str(device),
            None if dtype is None else str(dtype),
            depth,
            trust_remote_code,
            _builtin(refresh),
            _builtin(flow_steps),
        )
        self._options = self.family.settle(kind, given)
        is_audited = self.family.needs_draft and decoding == "relaxed" and given.tolerance != 0
        self.spec = replace(self.family.describe(self._folder), is_audited=is_audited)
        self.description = self.family.description(kind, given)
        self.from_lerobot = kind != "vlachunk"
        self.arguments: dict[str, Any] = {"source": str(self._folder), **asdict(self._options)}
        # A stored evaluation resumes only on the same arguments.
        for name in ("refresh", "flow_steps"):
            if self.arguments[name] is None:
                del self.arguments[name]
        if self.from_lerobot:
            self.arguments["plugin"] = plugin or _registering_module(kind)
        else:
            del self.arguments["trust_remote_code"]
        self._resident: Any = None
        self._warmed_for: str | None = None

    training = property(lambda self: self.spec)
    cameras = property(lambda self: self.spec.cameras)
    rate_hz = property(lambda self: self.spec.rate_hz)
    chunk_steps = property(lambda self: self.spec.chunk_steps)
    batches = property(lambda self: self._options.decoding in self.family.batches)
    is_lossy = property(lambda self: self._options.decoding in LOSSY_DECODINGS or self._options.is_lossy)
    fingerprint = property(lambda self: fingerprint(self._folder))
    speculates = property(lambda self: self.family.distill is not None)

    @property
    def joints(self) -> tuple[str, ...] | None:
        return tuple(map(joint_name, self.spec.action_keys or ())) or None

    @property
    def decoding_name(self) -> str:
        """For `decoding_label`."""
        steps = self._options.flow_steps
        return self._options.decoding + (f" in {steps} steps (lossy)" if steps else "")

    def predict(self, observation: Observation, task: str = "", committed: np.ndarray | None = None) -> Chunk:
        return self.resident().predict(observation, task, committed)

    def stream(
        self, observation: Observation, task: str = "", committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        return self.resident().stream(observation, task, committed)

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        if not self.batches:
            raise InputError(f"{self.description} It takes one request at a time.")
        if len(observations) != len(tasks):
            raise InputError(f"There are {len(observations)} observations, but {len(tasks)} tasks.")
        return self.resident().predict_batch(observations, tasks) if len(tasks) else []

    def draft_for(self, task: str, with_weights: bool) -> Draft | None:
        return self.resident().draft_for(task, with_weights)

    def audit(self, request: Request) -> Iterator[Chunk]:
        return self.resident().audit(request)

    def reset(self) -> None:
        if self._resident:
            self._resident.reset()

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        if pass_cost or self._resident:
            self.resident().assume_cost(pass_cost)

    def warm_up(self, task: str) -> None:
        """Pay the first call's costs, embedding the instruction among them, before the clock runs."""
        if task != self._warmed_for:
            with suppress(ChunkError):  # grey frames may well get nonsense for an answer
                self.predict(self.spec.stand_in_observation(), task)
            self.reset()  # or those frames would count as the episode's first
            self._warmed_for = task

    def describe_weights(self) -> dict[str, Any]:
        stated = read_json(self._folder / CONFIG_FILE).get("weights_sha256")
        named = {"policy": str(self._folder), "decoding": self._options.decoding, "lossy": self.is_lossy}
        return named | {"hash": stated or self.fingerprint}

    def hand_over(self) -> Blueprint:
        self._resident = self._warmed_for = None
        return Blueprint(f"{__name__}:LoadedPolicy", self.arguments)

    def resident(self) -> Any:
        """The session, with its model in this process."""
        if self._resident is None:
            self._resident = self.load_model().session()
        return self._resident

    def load_model(self) -> Model:
        if plugin := self.arguments.get("plugin"):
            import_module(plugin)
        return self.family.load(self._folder, self._options)


def _builtin(number: Any) -> Any:
    return number.item() if isinstance(number, np.generic) else number


def _registering_module(kind: str) -> str | None:
    """Where this process found the policy type, if LeRobot is loaded, so that a worker can find it too."""
    configs = sys.modules.get("lerobot.configs.policies")
    registered = configs and configs.PreTrainedConfig.get_known_choices().get(kind)
    return registered.__module__ if registered and registered.__module__ != "__main__" else None
