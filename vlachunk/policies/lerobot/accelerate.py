"""`accelerate`: our samplers in a LeRobot policy object that its owner goes on using, and may change."""

import inspect
from threading import RLock
from typing import Any, Unpack

import torch
from lerobot.policies import PreTrainedPolicy
from torch import Tensor

from vlachunk.errors import InputError, logger, require_choice
from vlachunk.models.devices import resolve_dtype, rounds_float32_products
from vlachunk.policies.flow.engine import FlowEngine
from vlachunk.policies.folders import find_policy
from vlachunk.policies.lerobot import checking
from vlachunk.policies.lerobot.families import FLOW_ADAPTERS
from vlachunk.policies.lerobot.flow import ExactSampler, FlowAdapter
from vlachunk.policies.lerobot.relaxed import AuditedDraft, StoredDraft, load_flow_draft
from vlachunk.policies.lerobot.sampler import Batch, Sampler, Sampling
from vlachunk.policies.lerobot.weights import UnsupportedModelError, WeightConverter
from vlachunk.policies.options import Options
from vlachunk.types import DECODINGS, LOSSY_DECODINGS, STATE, decoding_label

_METHODS = ("predict_action_chunk", "select_action", "reset")


def accelerate[Policy](
    policy: Policy,
    *,
    dtype: str | torch.dtype | None = None,
    decoding: str = "exact",
    tolerance: float | None = None,
    refresh: int | None = None,
) -> Policy:
    """Make a SmolVLA, pi0 or pi0.5 object sample its chunks on our engine, and return that same object.

    The engine is compared with LeRobot's code first, and follows later changes to the policy. The other
    arguments are as for `load_policy`. The lossy decodings use the draft in the folder that the policy came
    from. Any other LeRobot policy comes back unchanged, with a line that says so.
    """
    given: Any = policy
    inner = given.get_base_model() if hasattr(given, "get_base_model") else given  # PEFT's wrapper
    if not isinstance(inner, PreTrainedPolicy):
        raise InputError(
            f"accelerate takes a LeRobot policy, not {type(policy).__name__}. For a folder, use load_policy."
        )
    kind = inner.config.type
    known = ", ".join(FLOW_ADAPTERS)
    require_choice("decoding", decoding, [each for each in DECODINGS if each != "plain"])
    options = Options(decoding, tolerance, refresh=refresh)
    if kind not in FLOW_ADAPTERS and options != Options():
        raise InputError(f"Only {known} can be given a draft here, and this is a {kind} policy.")
    if kind not in FLOW_ADAPTERS:
        logger.warning(f"This {kind} policy runs as it is: accelerate speeds up only {known}.")
        return policy
    if dtype is not None:
        require_choice("dtype", str(dtype).removeprefix("torch."), ("float32", "bfloat16"))
    options.require_those_of_flow()
    _install(FLOW_ADAPTERS[kind](inner), None if dtype is None else resolve_dtype(dtype), options)
    return policy


def _install(adapter: FlowAdapter, dtype: torch.dtype | None, options: Options) -> None:
    policy = adapter.policy
    kind = policy.config.type
    for name in vars(policy).keys() & _METHODS:
        if not isinstance(inspect.unwrap(vars(policy)[name]), _Method):
            checking.warn_of_plain(kind, f"its {name} was replaced. Call accelerate before you replace it")
            return
    draft = None
    if options.decoding in LOSSY_DECODINGS:
        if not policy.config.pretrained_path:
            raise InputError("This policy has no folder, and so no draft. Load it with `from_pretrained`.")
        draft = load_flow_draft(find_policy(policy.config.pretrained_path, policy.config.pretrained_revision))
        logger.warning(f"This {kind} policy now decodes {decoding_label(options.decoding)}.")
    accelerated = _Accelerated(adapter, dtype, draft, options)
    for name in _METHODS:
        if name in vars(policy):
            inspect.unwrap(vars(policy)[name]).accelerated = accelerated
        else:
            setattr(policy, name, _Method(accelerated, name))


class _Method:
    """Stands in for one of the policy's methods, with its signature."""

    def __init__(self, accelerated: "_Accelerated", name: str) -> None:
        self.accelerated = accelerated
        self.__name__ = name

    @property
    def __signature__(self) -> inspect.Signature:
        policy = self.accelerated.adapter.policy
        return inspect.signature(getattr(type(policy), self.__name__).__get__(policy))

    @torch.compiler.disable
    def __call__(self, *arguments: object, **named: object) -> Any:
        with self.accelerated.turn, torch.no_grad():
            return getattr(self.accelerated, self.__name__)(*arguments, **named)


class _Accelerated:
    """It looks for changes to the policy before each chunk, and follows them or lets LeRobot answer."""

    def __init__(
        self, adapter: FlowAdapter, dtype: torch.dtype | None, draft: StoredDraft | None, options: Options
    ) -> None:
        self.adapter = adapter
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
        return type(self), (self.adapter, self._dtype, self._draft, self._options)

    def reset(self) -> None:
        policy = self.adapter.policy
        type(policy).reset(policy)
        if self._drafting:
            self._drafting.reset()

    def select_action(self, batch: Batch, **sampling: Unpack[Sampling]) -> Tensor:
        policy = self.adapter.policy
        queue = self.adapter.bypassed_queue()
        if queue is not None and not queue and not policy._rtc_enabled():
            actions = self._chunk(batch, {"noise": sampling.get("noise")})
            if actions is not None:
                queue.extend(actions.transpose(0, 1)[: policy.config.n_action_steps])
        return type(policy).select_action(policy, batch, **sampling)

    def predict_action_chunk(self, batch: Batch, **sampling: Unpack[Sampling]) -> Tensor:
        """[batch, rows, joints]"""
        policy = self.adapter.policy
        actions = self._chunk(batch, sampling)
        return type(policy).predict_action_chunk(policy, batch, **sampling) if actions is None else actions

    def _chunk(self, batch: Batch, sampling: Sampling) -> Tensor | None:
        """None where LeRobot's own code must answer."""
        given: Any = {name: value for name, value in sampling.items() if value is not None}
        if not (given.keys() <= Sampling.__optional_keys__ and self.adapter.takes(batch)):
            return None
        self.adapter.policy.eval()
        if why := checking.owners_code(self.adapter.policy):
            self._warn_once(why)
            return None
        self._follow_changes()
        is_one_robot = STATE in batch and batch[STATE].shape[:-1] == (1,)
        sampler = (self._drafting if is_one_robot else None) or self._exact
        if not sampler:
            return None
        (whole,) = sampler.sample(batch, **given)
        return whole.actions.to(self.adapter.device, copy=True)  # out of inference mode, for its new owner

    def _follow_changes(self) -> None:
        adapter = self.adapter
        policy = adapter.policy
        converter = WeightConverter(adapter.device, self._dtype, owns=False)
        structure = checking.structure_of(adapter), checking.hooks_of(policy), rounds_float32_products()
        if structure == self._checked and not self._exact:
            return
        weights = checking.weights_digest(policy), checking.places_of(policy)
        if structure != self._checked:
            self._use(None)
            try:
                self._use(checking.checked_engine(adapter, converter))
            except UnsupportedModelError as why:
                self._warn_once(str(why))
        elif weights != self._converted:
            self._use(None)
            # Graphs wait until the weights have stayed the same for a call, as they may change at each.
            self._use(checking.unchecked_engine(adapter, converter, fixed_shapes=False))
        elif self._exact and adapter.device.type == "cuda" and not self._exact.engine.graphs:
            self._use(FlowEngine(self._exact.engine.network, adapter.device, fixed_shapes=True))
        self._checked = structure
        self._converted = weights

    def _use(self, engine: FlowEngine | None) -> None:
        """With None, the old engine's memory is freed, and nothing counts as checked until told so."""
        self._exact = self._drafting = self._checked = None
        if engine:
            self._exact = ExactSampler(self.adapter, engine)
        if self._exact and self._draft:
            self._drafting = AuditedDraft(self._exact, self._draft, self._options).sampler(self._exact)

    def _warn_once(self, why: str) -> None:
        if why not in self._warned:
            self._warned.add(why)
            checking.warn_of_plain(self.adapter.config.type, why)
