"""`accelerate`: our samplers in a LeRobot policy object that its owner goes on using, and may change."""

import inspect
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import torch
from lerobot.policies import PreTrainedPolicy
from safetensors import safe_open
from torch import Tensor

from vlachunk.errors import InputError, logger, require_choice
from vlachunk.models.devices import allows_tf32_matmuls
from vlachunk.models.lowering import LoweredModule
from vlachunk.policies.folders import find_policy
from vlachunk.policies.lerobot import changes, checking
from vlachunk.policies.lerobot.adapter import Adapter
from vlachunk.policies.lerobot.families import ADAPTERS, WRITERS
from vlachunk.policies.lerobot.flow import FlowAdapter
from vlachunk.policies.lerobot.lowering import checked_lowering
from vlachunk.policies.lerobot.sampler import StagedSampler, as_actions
from vlachunk.policies.lerobot.stored_draft import StoredDraft, load_flow_draft
from vlachunk.policies.lerobot.weights import UnsupportedModelError, WeightConverter
from vlachunk.policies.options import Options
from vlachunk.policies.relaxed import AuditedDraft
from vlachunk.policies.sampling import Sampler, Sampling
from vlachunk.policies.stages import TensorBatch
from vlachunk.spec import DEFAULT_RATE_HZ
from vlachunk.speculation.acceptance import DYNAMIC, require_depth
from vlachunk.types import DECODINGS, LOSSY_DECODINGS, STATE, decoding_label

_METHODS = ("predict_action_chunk", "select_action", "reset")


def accelerate[Policy](
    policy: Policy,
    *,
    dtype: str | torch.dtype | None = None,
    decoding: str = "exact",
    tolerance: float | None = None,
    refresh: int | None = None,
    depth: int | str = DYNAMIC,
) -> Policy:
    """Make a LeRobot policy object give its chunks sooner, and return that same object.

    The faster path is compared with LeRobot's code first, and follows later changes to the policy. The other
    arguments are as for `load_policy`. The lossy decodings are for SmolVLA, pi0 and pi0.5, and use the
    draft in the folder that the policy came from.
    """
    given: Any = policy
    inner = given.get_base_model() if hasattr(given, "get_base_model") else given  # PEFT's wrapper
    if not isinstance(inner, PreTrainedPolicy):
        raise InputError(
            f"accelerate takes a LeRobot policy, not {type(policy).__name__}. For a folder, use load_policy."
        )
    kind = inner.config.type
    require_choice("decoding", decoding, [name for name in DECODINGS if name != "plain"])
    require_depth(depth)
    drafted = [name for name, adapter in ADAPTERS.items() if issubclass(adapter, FlowAdapter)]
    if kind not in drafted and Options(decoding, tolerance, refresh=refresh) != Options():
        raise InputError(f"Only {', '.join(drafted)} can be given a draft here, and this is a {kind} policy.")
    name = None if dtype is None else str(dtype).removeprefix("torch.")
    if name is not None:
        require_choice("dtype", name, ("float32", "bfloat16", *(["int8"] if kind in ADAPTERS else [])))
    options = Options(decoding, tolerance, depth=depth, refresh=refresh)
    options.validate_for_flow()
    if name == "int8":
        logger.warning(f"This {kind} policy now runs in int8 (lossy).")
    _install(inner, getattr(torch, name) if name else None, options)
    return policy


def _install(policy: PreTrainedPolicy, dtype: torch.dtype | None, options: Options) -> None:
    kind = policy.config.type
    for name in vars(policy).keys() & _METHODS:
        if not isinstance(inspect.unwrap(vars(policy)[name]), _Method):
            checking.warn_of_plain(kind, f"its {name} was replaced. Call accelerate before you replace it")
            return
    # nat_vla chooses its tokens in a thread of its own, where the check would not see that.
    accelerated: _Accelerated = _Lowered(policy, torch.float32 if kind in WRITERS else dtype)
    if kind in ADAPTERS:
        draft = _Draft(policy) if options.decoding in LOSSY_DECODINGS else None
        if draft:
            logger.warning(f"This {kind} policy now decodes {decoding_label(options.decoding)}.")
        accelerated = _Staged(policy, dtype, ADAPTERS[kind](policy, options), draft)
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
        return inspect.signature(self.accelerated.lerobot_method(self.__name__))

    @torch.compiler.disable
    def __call__(self, *arguments: object, **named: object) -> object:
        with self.accelerated.turn:
            return getattr(self.accelerated, self.__name__)(*arguments, **named)


class _Accelerated:
    def __init__(self, policy: PreTrainedPolicy, dtype: torch.dtype | None) -> None:
        self.policy = policy
        self.turn = RLock()
        self._dtype = dtype
        self._warned: set[str] = set()

    def lerobot_method(self, name: str) -> Callable[..., Any]:
        """Return the policy's own method."""
        return getattr(type(self.policy), name).__get__(self.policy)

    def reset(self, *arguments: object, **named: object) -> None:
        self.lerobot_method("reset")(*arguments, **named)

    def _warn_once(self, why: str) -> None:
        if why not in self._warned:
            self._warned.add(why)
            checking.warn_of_plain(self.policy.config.type, why)


class _Lowered(_Accelerated):
    """Runs the policy's own code, with its large layers on our backend."""

    def __init__(self, policy: PreTrainedPolicy, dtype: torch.dtype | None) -> None:
        super().__init__(policy, dtype)
        self._lowered: LoweredModule | None = None
        self._checked: object = None  # the settings and the device of the last check
        self._is_running = False

    def __reduce__(self) -> tuple[object, ...]:
        """Have a copy of the policy convert its own weights."""
        return type(self), (self.policy, self._dtype)

    def select_action(self, *arguments: object, **named: object) -> object:
        if self.policy.count_queued_actions():
            return self.lerobot_method("select_action")(*arguments, **named)
        return self._run("select_action", arguments, named)

    def predict_action_chunk(self, *arguments: object, **named: object) -> object:
        return self._run("predict_action_chunk", arguments, named)

    def _run(self, name: str, arguments: tuple[object, ...], named: dict[str, object]) -> object:
        if self._is_running:  # `select_action` has called `predict_action_chunk`
            return self.lerobot_method(name)(*arguments, **named)
        lowered = self._checked_for(partial(self._trial, name, arguments, named))
        self._is_running = True
        try:
            with lowered.running() if lowered else nullcontext():
                return self.lerobot_method(name)(*arguments, **named)
        finally:
            self._is_running = False

    def _checked_for(self, trial: Callable[[], Callable[[], Tensor]]) -> LoweredModule | None:
        # A hook could change a weight within a chunk.
        for place, hook in changes.hooks_of(changes.PolicyParts(self.policy)):
            if not getattr(hook, "__module__", "").startswith(("lerobot.", "transformers.")):
                self._warn_once(f"{place} has a forward hook")
                return None
        settings = repr(self.policy.config), {weight.device for weight in self.policy.parameters()}
        if settings != self._checked:
            self._checked = settings
            self._lowered = None
            try:
                self._lowered = checked_lowering(self.policy, self._dtype, trial, follows_changes=True)
            except UnsupportedModelError as why:
                self._warn_once(str(why))
        return self._lowered

    def _trial(
        self, name: str, arguments: tuple[object, ...], named: dict[str, object]
    ) -> Callable[[], Tensor]:
        """Prepare the owner's call on a copy that shares the weights, as the policy may remember it."""
        shared: dict[int, object] = {id(weight): weight for weight in self.policy.parameters()}
        shared |= {id(vars(self.policy)[method]): None for method in vars(self.policy).keys() & _METHODS}
        copy, arguments, named = deepcopy((self.policy, arguments, named), shared)
        for method in vars(copy).keys() & _METHODS:
            del vars(copy)[method]
        return lambda: as_actions(getattr(copy, name)(*arguments, **named))


class _Draft:
    """The draft in a policy's folder. It only fits the weights that are stored there."""

    def __init__(self, policy: PreTrainedPolicy) -> None:
        if not policy.config.pretrained_path:
            raise InputError("This policy has no folder, and so no draft. Load it with `from_pretrained`.")
        folder = find_policy(policy.config.pretrained_path, policy.config.pretrained_revision)
        self.stored: StoredDraft = load_flow_draft(folder)
        digests = self._digests(policy)
        self._fitted = digests if self._are_stored(digests, folder) else None

    def fits(self, policy: PreTrainedPolicy) -> bool:
        return self._digests(policy) == self._fitted

    @staticmethod
    def _digests(policy: PreTrainedPolicy) -> dict[str, bytes]:
        return {name: changes.rounded_digest(weight) for name, weight in policy.named_parameters()}

    @staticmethod
    def _are_stored(digests: dict[str, bytes], folder: Path) -> bool:
        for path in folder.glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                for name in digests.keys() & file.keys():
                    if changes.rounded_digest(file.get_tensor(name)) != digests[name]:
                        return False
        return True


class _EarlyChunk(NamedTuple):
    sampler: "weakref.ref[StagedSampler]"  # so that a change can free its weights before new ones are made
    actions: Tensor
    restore_generator: Callable[[], object]


class _Staged(_Accelerated):
    """Looks for changes to the policy before each chunk, and follows them or lets LeRobot answer."""

    def __init__(
        self, policy: PreTrainedPolicy, dtype: torch.dtype | None, adapter: Adapter, draft: _Draft | None
    ) -> None:
        super().__init__(policy, dtype)
        self._adapter = adapter
        self._draft = draft
        self._exact: StagedSampler | None = None
        self._drafting: Sampler | None = None
        self._checked: object = None  # the structure that was compared with LeRobot's code
        self._converted: object = None  # the weights that the sampler holds
        self._awaits_graphs = False

    def __reduce__(self) -> tuple[object, ...]:
        """Have a copy of the policy convert its own weights."""
        return type(self), (self.policy, self._dtype, self._adapter, self._draft)

    def reset(self, *arguments: object, **named: object) -> None:
        super().reset(*arguments, **named)
        if self._drafting:
            self._drafting.reset()

    def select_action(self, batch: TensorBatch, **sampling: object) -> Tensor:
        queue = self._adapter.bypassed_queue()
        if queue is not None and not queue:
            actions = self._chunk(batch, {"noise": sampling.get("noise")})
            if actions is not None:
                queue.extend(actions.transpose(0, 1)[: self.policy.config.n_action_steps])
        return self.lerobot_method("select_action")(batch, **sampling)

    def predict_action_chunk(self, batch: TensorBatch, **sampling: object) -> Tensor:
        """Return [batch, rows, joints]."""
        actions = self._chunk(batch, sampling)
        return self.lerobot_method("predict_action_chunk")(batch, **sampling) if actions is None else actions

    @torch.no_grad()
    def _chunk(self, batch: TensorBatch, sampling: dict[str, object]) -> Tensor | None:
        """Return None where LeRobot's own code must answer."""
        given: Any = {name: value for name, value in sampling.items() if value is not None}
        if (inputs := self._adapter.inputs(batch, given)) is None:
            return None
        early = self._start_early(inputs, given) if self._overlaps_its_scan else None
        parts = changes.PolicyParts(self.policy)
        if why := changes.describe_custom_code(parts):
            self._warn_once(why)
            sampler = None
        else:
            self._follow_changes(parts)
            is_one_robot = STATE in inputs and inputs[STATE].shape[:-1] == (1,)
            sampler = (self._drafting if is_one_robot else None) or self._exact
        if early and early.sampler() is sampler is not None:
            return early.actions
        if early:
            early.restore_generator()
        return self._sample(sampler, inputs, given) if sampler else None

    @property
    def _overlaps_its_scan(self) -> bool:
        """Whether the host is free to look for changes while the device works on a chunk."""
        return self._adapter.device.type == "cuda"

    def _start_early(self, inputs: TensorBatch, sampling: Sampling) -> _EarlyChunk | None:
        """Start the chunk that is right if the policy has not changed. A draft's state cannot be put back."""
        device = self._adapter.device
        if not self._exact or self._drafting:
            return None
        generator = torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        restore = partial(generator.set_state, generator.get_state())
        try:
            return _EarlyChunk(weakref.ref(self._exact), self._sample(self._exact, inputs, sampling), restore)
        except Exception:  # a change can break the old sampler in any way, and the scan then finds it
            restore()
            return None

    def _sample(self, sampler: Sampler, inputs: TensorBatch, sampling: Sampling) -> Tensor:
        (whole,) = sampler.sample(inputs, **sampling)
        return whole.actions.to(self._adapter.device, copy=True)  # out of inference mode, for its new owner

    def _follow_changes(self, parts: changes.PolicyParts) -> None:
        adapter = self._adapter
        converter = WeightConverter(adapter.device, self._dtype, owns=False)
        structure = adapter.fixed_settings(), changes.structure_of(parts), allows_tf32_matmuls()
        if structure == self._checked and not self._exact:
            return
        weights = changes.weights_digest(parts, adapter.uncopied_weights), changes.addresses_of(parts)
        if structure != self._checked:
            self._use(None)
            try:
                self._use(checking.checked_sampler(adapter, converter))
            except UnsupportedModelError as why:
                self._warn_once(str(why))
        elif weights != self._converted or self._awaits_graphs:
            # Graphs wait until the weights have stayed the same for a call, as they may change at each.
            fixed_shapes = weights == self._converted
            self._use(None)
            self._use(checking.unchecked_sampler(adapter, converter, fixed_shapes))
            self._awaits_graphs = adapter.device.type == "cuda" and not fixed_shapes
        self._checked = structure
        self._converted = weights

    def _use(self, sampler: StagedSampler | None) -> None:
        """Switch to a sampler. None frees the old one's memory, and marks nothing as checked."""
        self._exact = sampler
        self._drafting = self._checked = None
        self._awaits_graphs = False
        if not (sampler and sampler.draft_reader and self._draft):
            return
        if self._draft.fits(self.policy):
            chunk_s = self.policy.config.n_action_steps / DEFAULT_RATE_HZ  # as LeRobot's loop plays it
            drafted = AuditedDraft(
                sampler,
                sampler.draft_reader,
                self._draft.stored.for_layout(sampler.layout),
                self._adapter.options,
                chunk_s,
            )
            self._drafting = drafted.sampler(sampler)
        elif "draft" not in self._warned:
            self._warned.add("draft")
            logger.warning(
                f"This {self.policy.config.type} policy's weights are not those that its draft learnt from, "
                "so it now gives exact chunks."
            )
