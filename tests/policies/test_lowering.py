"""Policies without stages of ours, whose linear and convolution layers run on our backend."""

import copy
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import toy_dataset
from cpu import needs_kernels
from tiny_flow import apart, seeded
from tiny_lerobot import Reference
from tiny_token_policies import save_token_policy
from tiny_types import SETTINGS, TASK, observe, save_type, tiny_backbones
from torch import nn

from vlachunk import accelerate, load_policy
from vlachunk.models import lowering as layers
from vlachunk.models.kernels.integers import Int16Backend, IntegerLinear
from vlachunk.models.lowering import LoweredModule
from vlachunk.policies.lerobot import lowering
from vlachunk.policies.lerobot.families import ADAPTERS

pytestmark = needs_kernels
DISCRETE = ("vqbet", "tdmpc")


@pytest.fixture(autouse=True)
def every_layer_gains(monkeypatch):
    """Tiny layers do not, and no test may depend on the clock."""
    monkeypatch.setattr(layers, "_MIN_WEIGHTS", 0)
    monkeypatch.setattr(lowering, "_MIN_SPEED_UP", 0)
    monkeypatch.setattr(lowering, "_MAX_TURNS", 1)
    with tiny_backbones():
        yield


@pytest.fixture(scope="module")
def dit(tmp_path_factory):
    return save_type(tmp_path_factory.mktemp("dit") / "policy", "multi_task_dit")


def played(reference):
    reference.policy.reset()
    return np.concatenate(seeded(lambda: [reference.actions(observe(tick), TASK, 1) for tick in range(6)]))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Conv2d(3, 32, (3, 2), (2, 1), (1, 0), 2)
        self.depthwise = nn.Conv2d(32, 32, 3, padding="same", groups=32)
        self.sequence = nn.Conv1d(32, 16, 3, 2, 1, bias=False)
        self.attention = nn.MultiheadAttention(16, 2)
        self.out = nn.Linear(16, 5)

    def forward(self, images):
        x = self.sequence(self.depthwise(self.image(images)).view(len(images), 32, -1)).permute(2, 0, 1)
        memory = x[:3]
        return self.out(self.attention(x, memory, memory)[0]) + nn.functional.linear(x, 2 * self.out.weight)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-3), (torch.bfloat16, 0.03)])
@torch.no_grad()
def test_any_modules_layers_are_lowered_and_the_module_is_left_as_it_was(dtype, limit):
    module, images = seeded(Mixed).to(dtype).eval(), torch.randn(2, 3, 13, 9, dtype=dtype)
    expected = module(images)
    lowered = LoweredModule(module, Int16Backend("AVX2"))
    with lowered.running():
        result = module(images)
    assert result.dtype == dtype and 0 < apart(result.float(), expected.float()) < limit
    assert len(lowered.converted) == 2 + 3 + 1  # attention's queries, its keys and values, and its output
    assert torch.equal(module(images), expected)


def test_gradients_still_flow():
    layer = nn.Linear(8, 8)
    with LoweredModule(layer, Int16Backend("AVX2")).running():
        layer(torch.ones(2, 8)).sum().backward()
    assert (layer.weight.grad == 2).all()


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind == "tdmpc" else pytest.param(kind, marks=pytest.mark.slow)
        for kind in SETTINGS
        if kind not in ADAPTERS
    ],
)
def test_each_type_is_lowered_to_int16_unless_it_makes_a_discrete_choice(kind, tmp_path, caplog):
    folder = save_type(tmp_path / kind, kind)
    exact, plain = (load_policy(folder, decoding, device="cpu") for decoding in ("exact", "plain"))
    assert exact.session.model.backend_names.startswith("float32" if kind in DISCRETE else "int16")
    assert plain.session.model.backend_names == ""
    limit = 1e-4 if kind in DISCRETE else 5e-3
    assert apart(*(seeded(policy.predict, observe(0), TASK).actions for policy in (exact, plain))) < limit

    accelerated, reference = Reference(folder), Reference(folder)
    accelerate(accelerated.policy)
    distance = apart(played(accelerated), played(reference))
    assert distance < limit and (distance > 0 or kind in DISCRETE)
    assert "runs plain" not in caplog.text


def test_accelerate_follows_new_weights_and_steps_aside_for_a_hook(dit, caplog):
    accelerated, reference = Reference(dit), Reference(dit)
    accelerate(accelerated.policy)
    before, untouched = played(accelerated), copy.deepcopy(accelerated)
    for policy in (accelerated.policy, reference.policy):
        policy.noise_predictor.output_proj.weight.data.mul_(-3)
    assert 0 < apart(played(accelerated), played(reference)) < 5e-3 < apart(before, played(reference))
    assert apart(played(untouched), before) == 0

    with accelerated.policy.noise_predictor.register_forward_hook(lambda *_: None):
        assert apart(played(accelerated), played(reference)) == 0
    assert apart(played(accelerated), played(reference)) > 0
    assert caplog.text.count("runs plain") == caplog.text.count("has a forward hook") == 1


def test_a_mismatch_runs_plain(dit, empty_cache, monkeypatch, caplog):
    multiply = IntegerLinear.__call__
    load_policy(dit, device="cpu", dtype="float32")  # which checks the kernels themselves
    monkeypatch.setattr(IntegerLinear, "__call__", lambda self, x: 2 * multiply(self, x))
    assert load_policy(dit, device="cpu").session.model.backend_names == ""
    assert caplog.text.count("differs from LeRobot's") == 1


def test_a_verdict_of_too_slow_is_not_kept_and_one_in_favour_is(dit, empty_cache, monkeypatch, caplog):
    monkeypatch.setattr(lowering, "_MIN_SPEED_UP", 1.05)

    def is_lowered(plain_s, lowered_s):
        readings = iter([0, 0, 0, 0, 0, plain_s, 0, lowered_s])
        clock = SimpleNamespace(thread_time=readings.__next__, perf_counter=count().__next__)
        monkeypatch.setattr(lowering, "time", clock)
        return bool(load_policy(dit, device="cpu").session.model.backend_names)

    assert [is_lowered(1, 2), is_lowered(2, 1), is_lowered(1, 2)] == [False, True, True]
    assert caplog.text.count("no faster") == 1


@pytest.mark.parametrize("kind", ["pi0_fast", "nat_vla"])
@pytest.mark.slow
def test_a_token_policy_is_lowered_in_float32_and_keeps_its_tokens(kind, tmp_path, caplog):
    folder = save_token_policy(tmp_path / kind, kind, 250)
    seen, task = toy_dataset.request(toy_dataset.episode(5, 1, 7)[0])
    exact, plain = (
        load_policy(folder, name, device="cpu", trust_remote_code=True) for name in ("exact", "plain")
    )
    with patch.object(
        layers._Interception, "_layer", autospec=True, side_effect=layers._Interception._layer
    ) as run:
        chunk = exact.predict(seen, task)
        assert {call.args[0]._backend.precision for call in run.call_args_list} == {"float32"}
    assert chunk.tokens == plain.predict(seen, task).tokens

    accelerated = Reference(folder, trust_remote_code=True)
    accelerate(accelerated.policy)
    np.testing.assert_allclose(accelerated.chunk(seen, task), chunk.actions, atol=1e-4)
    assert "runs plain" not in caplog.text
