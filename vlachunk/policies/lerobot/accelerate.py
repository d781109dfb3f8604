"""Our samplers inside a LeRobot policy object that its owner goes on using, and may change at any time."""

import inspect
import logging
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from vlachunk.errors import InputError
from vlachunk.models.devices import rounds_float32_products
from vlachunk.policies.finding import find_policy
from vlachunk.policies.flow.engine import FlowEngine
from vlachunk.policies.lerobot.auditing import DraftedEngine
from vlachunk.policies.lerobot.checking import checked_engine, unchecked_engine, warn_of_plain
from vlachunk.policies.lerobot.fingerprints import (
    hooks_of,
    owners_code,
    places_of,
    structure_of,
    weights_digest,
)
from vlachunk.policies.lerobot.flow_draft import StoredDraft, load_flow_draft
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.model import Batch
from vlachunk.policies.lerobot.samplers import ExactSampler, Sampler
from vlachunk.policies.lerobot.weights import UnsupportedModelError, WeightConverter
from vlachunk.policies.session import Options
from vlachunk.types import LOSSY_DECODINGS, STATE, decoding_label

_METHODS = ("predict_action_chunk", "select_action", "reset")
_SAMPLING = {"noise", "num_steps", "inference_delay", "prev_chunk_left_over", "execution_horizon"}


def install(layout: FlowLayout, dtype: torch.dtype | None, options: Options) -> None:
    policy = layout.policy
    kind = policy.config.type
    for name in vars(policy).keys() & _METHODS:
        if not isinstance(inspect.unwrap(vars(policy)[name]), _Method):
            warn_of_plain(kind, f"its {name} was replaced. Call accelerate before you replace it")
            return
    draft = None
    if options.decoding in LOSSY_DECODINGS:
        if not policy.config.pretrained_path:
            raise InputError("This policy has no folder, and so no draft. Load it with `from_pretrained`.")
        draft = load_flow_draft(find_policy(policy.config.pretrained_path, policy.config.pretrained_revision))
        logging.getLogger("vlachunk").warning(
            f"This {kind} policy now decodes {decoding_label(options.decoding)}."
        )
    adapter = _Adapter(layout, dtype, draft, options)
    for name in _METHODS:
        if name in vars(policy):
            inspect.unwrap(vars(policy)[name]).adapter = adapter
        else:
            setattr(policy, name, _Method(adapter, name))


class _Method:
    """Stands in for one of the policy's methods, with its signature."""

    def __init__(self, adapter: "_Adapter", name: str) -> None:
        self.adapter = adapter
        self.__name__ = name

    @property
    def __signature__(self) -> inspect.Signature:
        policy = self.adapter.layout.policy
        return inspect.signature(getattr(type(policy), self.__name__).__get__(policy))

    @torch.compiler.disable
    def __call__(self, *arguments: Any, **named: Any) -> Any:
        with self.adapter.turn, torch.no_grad():
            return getattr(self.adapter, self.__name__)(*arguments, **named)


class _Adapter:
    """It looks for changes to the policy before each chunk, and follows them or lets LeRobot answer."""

    def __init__(
        self, layout: FlowLayout, dtype: torch.dtype | None, draft: StoredDraft | None, options: Options
    ) -> None:
        self.layout = layout
        self.turn = RLock()
        self._dtype = dtype
        self._draft = draft
        self._options = options
        self._exact: ExactSampler | None = None
        self._drafting: Sampler | None = None
        self._checked: object = None  # the structure that was compared with LeRobot's code
        self._converted: object = None  # the weights that the engine holds
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the policy gets an engine of its own."""
        return type(self), (self.layout, self._dtype, self._draft, self._options)

    def reset(self) -> None:
        policy = self.layout.policy
        type(policy).reset(policy)
        if self._drafting:
            self._drafting.reset()

    def select_action(self, batch: Batch, **sampling: Any) -> Tensor:
        policy = self.layout.policy
        queue = self.layout.bypassed_queue()
        if queue is not None and not queue and not policy._rtc_enabled():
            actions = self._chunk(batch, {"noise": sampling.get("noise")})
            if actions is not None:
                queue.extend(actions.transpose(0, 1)[: policy.config.n_action_steps])
        return type(policy).select_action(policy, batch, **sampling)

    def predict_action_chunk(self, batch: Batch, **sampling: Any) -> Tensor:
        """[batch, rows, joints]"""
        policy = self.layout.policy
        actions = self._chunk(batch, sampling)
        return type(policy).predict_action_chunk(policy, batch, **sampling) if actions is None else actions

    def _chunk(self, batch: Batch, sampling: dict[str, Any]) -> Tensor | None:
        """None where LeRobot's own code must answer."""
        given = {name: value for name, value in sampling.items() if value is not None}
        if not (given.keys() <= _SAMPLING and self.layout.takes(batch)):
            return None
        self.layout.policy.eval()
        if why := owners_code(self.layout.policy):
            self._warn_once(why)
            return None
        self._follow_changes()
        is_one_robot = STATE in batch and batch[STATE].shape[:-1] == (1,)
        sampler = (self._drafting if is_one_robot else None) or self._exact
        if not sampler:
            return None
        (whole,) = sampler.deliveries(batch, **given)
        return whole.actions.to(self.layout.device, copy=True)  # out of inference mode, for its new owner

    def _follow_changes(self) -> None:
        layout = self.layout
        policy = layout.policy
        converter = WeightConverter(layout.device, self._dtype, owns=False)
        structure = structure_of(layout), hooks_of(policy), rounds_float32_products()
        if structure == self._checked and not self._exact:
            return
        weights = weights_digest(policy), places_of(policy)
        if structure != self._checked:
            self._use(None)
            try:
                self._use(checked_engine(layout, converter))
            except UnsupportedModelError as why:
                self._warn_once(str(why))
        elif weights != self._converted:
            self._use(None)
            # Graphs wait until the weights have stayed the same for a call, as they may change at each.
            self._use(unchecked_engine(layout, converter, fixed_shapes=False))
        elif self._exact and layout.device.type == "cuda" and not self._exact.engine.graphs:
            self._use(FlowEngine(self._exact.engine.network, layout.device, fixed_shapes=True))
        self._checked = structure
        self._converted = weights

    def _use(self, engine: FlowEngine | None) -> None:
        """With None, the old engine's memory is freed, and nothing counts as checked until told so."""
        self._exact = self._drafting = self._checked = None
        if engine and self._draft:
            self._drafting = DraftedEngine(self.layout, engine, self._draft, self._options).sampler()
        if engine:
            self._exact = ExactSampler(self.layout, engine)

    def _warn_once(self, why: str) -> None:
        if why not in self._warned:
            self._warned.add(why)
            warn_of_plain(self.layout.config.type, why)
