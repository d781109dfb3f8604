"""A suite's variants, and compute priced by a flow policy's profile."""

import json

import pytest
from toy_scene import Forward, Line

from vlachunk import Chunk, VlachunkError, evaluate
from vlachunk.evaluation.journal import identity_of
from vlachunk.evaluation.plan import make_plan
from vlachunk.evaluation.suite import load_suite
from vlachunk.types import Work

CURVE = {"decoder": "policy", "tokens": [1, 11], "ms": [10, 30]}
STAGES = {"encode_ms": 1000, "prefill_ms": 200, "state_ms": 7, "draft_ms": 3}
EXACT = Work("encode", 2), Work("prefill", 141), *[Work("pass", 6)] * 10
DRAFTED = Work("draft"), Work("prefill", 1), Work("pass", 21)


@pytest.fixture
def profile(tmp_path):
    header = {"format": "vlachunk.bench", "format_version": 1}
    (tmp_path / "bench.json").write_text(json.dumps(header | {"policy_cost": CURVE | STAGES}))
    return str(tmp_path / "bench.json")


def plan_of(suite=None, **keys):
    return make_plan(load_suite(suite, keys), {}, {})


class Alternating(Forward):
    def predict(self, observation, task):
        is_drafted = len(self.asked_at) % 2 == 1
        actions = super().predict(observation, task).actions * 0
        return Chunk(actions, listed_work=DRAFTED if is_drafted else EXACT, drafted=is_drafted)


def test_each_stage_has_its_price_and_the_latency_scales_them_all(profile):
    plan = plan_of(priced_as=profile, pass_ms=[0, 1])
    exact, drafted = (Chunk([], listed_work=work) for work in (EXACT, DRAFTED))
    free, slow = plan.conditions
    assert plan.prices(free)(exact) == pytest.approx(2 + 0.4 + 0.2)
    assert plan.prices(slow)(drafted) == pytest.approx(0.003 + 0.007 + 0.05)
    assert (plan.cost(free)(exact), plan.cost(slow)(exact)) == (0, pytest.approx(0.26))


def test_compute_is_the_price_of_every_chunk_over_the_actions_executed(profile, tmp_path):
    results = evaluate(Alternating(), Line(), episodes=1, priced_as=profile, videos=0, out=tmp_path / "out")
    assert results["compute_ms_per_action"] == pytest.approx(4 * (2600 + 60) / 30)
    assert results["drafted_share"] == 0.5
    assert "Compute is simulated" in (tmp_path / "out" / "report.html").read_text()
    assert evaluate(Alternating(), Line(), episodes=1)["compute_ms_per_action"] is None


def test_variants_are_conditions_and_a_flag_replaces_them():
    plan = plan_of("flow", pass_ms=0)
    assert [condition.variant_settings for condition in plan.conditions[3:5]] == [{}, {"flow_steps": 1}]
    assert [condition.decoding for condition in plan_of("flow", decoding="draft", pass_ms=0).conditions] == [
        "draft"
    ]


def test_settings_that_are_not_used_leave_a_stored_run_resumable():
    identity = identity_of(plan_of(tolerance="6", decoding="relaxed"))
    assert list(identity["conditions"][0]) == ["policy", "decoding", "executor", "pass_ms", "cost_profile"]
    options = identity["policy options"]["conveyor"]
    assert json.dumps(options) == '{"tolerance": 6, "device": null, "dtype": "float32", "depth": "dynamic"}'


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"variants": [{"tolerance": 2}]}, "relaxed decoding only, not to exact"),
        ({"variants": [{"decoding": "relaxed", "refesh": 2}]}, "refresh"),
        ({"variants": [{}], "decoding": "plain"}, "decoding or variants"),
        ({"priced_as": "a", "cost_profile": "b"}, "priced_as or cost_profile"),
        ({"refresh": 2}, "A refresh applies to relaxed decoding only"),
        ({"tolerance": "wide"}, "tolerance"),
        ({"policy": "toy_scene:Forward", "flow_steps": 1}, "No policy here has decodings"),
    ],
)
def test_settings_that_cannot_apply_are_refused(keys, message):
    with pytest.raises(VlachunkError, match=message):
        plan_of(**keys)
