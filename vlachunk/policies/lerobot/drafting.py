"""A draft inside a LeRobot policy that its owner goes on using. It is lossy."""

import logging
from collections import deque
from typing import Any

import torch
from torch import Tensor

from vlachunk.errors import InputError
from vlachunk.policies.finding import find_policy
from vlachunk.policies.flow.engine import FlowEngine
from vlachunk.policies.flow.speculator import Speculator
from vlachunk.policies.lerobot.accelerated import SAMPLING, EngineSampler
from vlachunk.policies.lerobot.flow_draft import StoredDraft, load_flow_draft
from vlachunk.policies.lerobot.relaxed import speculator_for
from vlachunk.policies.session import Options
from vlachunk.types import LOSSY_DECODINGS, STATE, decoding_label

_METHODS = ("predict_action_chunk", "select_action", "reset")


def use_draft(sampler: EngineSampler, options: Options) -> None:
    """Or, for a decoding that has none, give the policy its own methods back."""
    policy, methods = sampler.layout.policy, None
    if options.decoding in LOSSY_DECODINGS:
        if not policy.config.pretrained_path:
            raise InputError("This policy has no folder, and so no draft. Load it with `from_pretrained`.")
        folder = find_policy(policy.config.pretrained_path, policy.config.pretrained_revision)
        methods = _DraftingMethods(sampler, load_flow_draft(folder), options)
        logging.getLogger("vlachunk").warning(
            f"This {policy.config.type} policy now decodes {decoding_label(options.decoding)}."
        )
    for name in _METHODS:
        vars(policy).pop(name, None)
        if methods:
            setattr(policy, name, getattr(methods, name))


class _DraftingMethods:
    """For one robot. A batch of several gets exact chunks."""

    def __init__(self, sampler: EngineSampler, draft: StoredDraft, options: Options) -> None:
        self._sampler, self._draft, self._options = sampler, draft, options
        self._speculator: Speculator | None = None
        self._queue: deque[Tensor] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._sampler, self._draft, self._options)

    def reset(self) -> None:
        type(policy := self._sampler.layout.policy).reset(policy)
        self._queue.clear()
        self._speculator = self._speculator and speculator_for(self._speculator.drafter, self._options)

    def select_action(self, batch: dict[str, Any], **sampling: Any) -> Tensor:
        if not self._queue:
            chunk = self.predict_action_chunk(batch, **sampling)
            self._queue.extend(chunk[:, : self._sampler.layout.config.n_action_steps].unbind(1))
        return self._queue.popleft()

    @torch.no_grad()
    def predict_action_chunk(self, batch: dict[str, Any], **sampling: Any) -> Tensor:
        """[batch, rows, joints]. A drafted chunk has only the rows that were accepted."""
        layout = self._sampler.layout
        given = {name: value for name, value in sampling.items() if value is not None}
        is_usual = batch[STATE].shape[:-1] == (1,) and given.keys() <= set(SAMPLING)
        if not is_usual or not (engine := self._sampler.engine()):
            return type(layout.policy).predict_action_chunk(layout.policy, batch, **sampling)
        speculator, request, state = self._on(engine), layout.request(batch, **given), batch[STATE]
        if self._options.decoding == "draft":
            actions = speculator.drafter.unchecked(request, state).actions[None]
        elif (
            proposal := speculator.propose(request, state, layout.instruction(batch))
        ) and proposal.accepted:
            actions = proposal.actions[None, : proposal.accepted]
        else:
            (actions,) = speculator.exact(request, state, 0)
        return layout.actions(actions.to(layout.device, copy=True))

    def _on(self, engine: FlowEngine) -> Speculator:
        """There is a new engine whenever the weights have changed."""
        if not self._speculator or self._speculator.drafter.engine is not engine:
            drafter = self._draft.on(engine, self._sampler.layout.config.max_action_dim)
            self._speculator = speculator_for(drafter, self._options)
        return self._speculator
