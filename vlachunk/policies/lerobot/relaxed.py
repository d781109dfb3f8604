"""A flow policy with a draft, as a model and its sessions. It is lossy."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from vlachunk.control.draft import Draft
from vlachunk.control.engine import Batcher
from vlachunk.control.messages import Request
from vlachunk.errors import InputError
from vlachunk.policies.lerobot.auditing import DraftedEngine, RelaxedSampler, draft_inputs
from vlachunk.policies.lerobot.flow import ExactFlow, FlowSession
from vlachunk.policies.lerobot.flow_draft import StoredDraft
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.model import as_array
from vlachunk.policies.session import ANY_INSTRUCTION, Options
from vlachunk.spec import numbered_joints
from vlachunk.types import Chunk, ChunkRow, finite_array

_SPARE_PROBES = 8
_AFFINE_ERROR = 1e-4  # as a share of the largest value


class RelaxedFlow(ExactFlow):
    def __init__(
        self,
        folder: Path,
        layout: FlowLayout,
        dtype: torch.dtype | None,
        draft: StoredDraft,
        options: Options,
    ) -> None:
        super().__init__(folder, layout, dtype)
        self.drafted = DraftedEngine(layout, self.engine, draft, options)

    def session(self) -> FlowSession:
        sampler = self.drafted.sampler()
        return (
            RelaxedSession(self, sampler)
            if isinstance(sampler, RelaxedSampler)
            else FlowSession(self, sampler)
        )

    def batcher(self, most: int | None) -> Batcher:
        """Whether a request takes the steps depends on its own verdict, so none share a pass."""
        return super().batcher(1)

    @cached_property
    def unit_maps(self) -> tuple[np.ndarray, np.ndarray] | None:
        """A `Draft`'s two, found by trying the processors. None if a robot could not stand in for those."""
        if not self.skips_images:
            return None
        rng = np.random.default_rng(0)
        config = self.drafted.config
        observation = self.spec.stand_in_observation()
        spread = 1 if self.spec.state_range is None else np.ptp(self.spec.state_range, axis=0) / 4
        count = config.state + config.joints + _SPARE_PROBES
        states = observation["agent_pos"] + spread * rng.uniform(-1, 1, (count, config.state))
        guesses = rng.uniform(-1, 1, (count, config.rows, config.joints)).astype(np.float32)
        scaled_states = []
        actions = []
        for state, guess in zip(states, guesses, strict=True):
            batch = self.batch(observation | {"agent_pos": state}, ANY_INSTRUCTION)
            scaled_states.append(draft_inputs(self.layout, self.engine, batch)[0].state)
            actions.append(as_array(self.after(self.layout.actions(torch.tensor(guess)[None])))[0])
        known = np.column_stack([states, np.ones(count)])
        given = np.column_stack([np.concatenate(guesses), known.repeat(config.rows, axis=0)])
        to_policy = _linear_map(known, np.array(scaled_states))
        to_robot = _linear_map(given, np.concatenate(actions))
        return None if to_policy is None or to_robot is None else (to_policy, to_robot)


class RelaxedSession(FlowSession):
    model: RelaxedFlow
    sampler: RelaxedSampler

    def draft_for(self, task: str, with_weights: bool) -> Draft | None:
        model = self.model
        drafted = model.drafted
        if model.unit_maps is None:
            return None
        (seen,) = draft_inputs(
            model.layout, model.engine, self._batch(model.spec.stand_in_observation(), task)
        )
        weights = drafted.weights if with_weights else {}
        return Draft(weights, seen.words, *model.unit_maps, drafted.refresh, drafted.audit_cost)

    def audit(self, request: Request) -> Iterator[Chunk]:
        observation, task, committed = request.arguments
        proposal = request.proposal
        assert proposal
        batch = self._batch(observation, task)
        if proposal.actions is not None:
            proposal = replace(proposal, actions=self._checked(proposal.actions))
        prefix = self._prefix(committed)
        if proposal.is_driving and proposal.actions is not None and committed is not None:
            prefix = self._leaving(proposal.actions, request)
        return self._chunks(partial(self.sampler.audit, proposal), batch, prefix, committed, request.streams)

    def _checked(self, actions: np.ndarray) -> np.ndarray:
        config = self.model.drafted.config
        actions = finite_array("The drafted chunk", actions, numbered_joints(config.joints), rows=True)
        if len(actions) != config.rows:
            raise InputError(f"The drafted chunk has {len(actions)} rows, but needs {config.rows}.")
        return actions

    def _leaving(self, guess: np.ndarray, request: Request) -> dict[str, object]:
        """RTC's prefix after a refusal: the drafted rows that will have run, and none of the others."""
        model = self.model
        state = model.relative and model.relative.get_cached_state()
        chunk_id = self._remember(self._scaled(model.layout.actions(torch.tensor(guess)[None]), state))
        if chunk_id is None:
            return {}
        prefix = self._prefix(replace(request, continues=ChunkRow(chunk_id, 0)).arguments[2])
        return prefix | {"rtc_horizon": max(1, min(prefix["rtc_horizon"], prefix["inference_delay"]))}


def _linear_map(given: np.ndarray, results: np.ndarray) -> np.ndarray | None:
    """The matrix from the rows of one to those of the other, if there is one."""
    matrix = np.linalg.lstsq(given, results)[0]
    error = np.abs(given @ matrix - results).max()
    return matrix if error <= _AFFINE_ERROR * np.abs(results).max() else None
