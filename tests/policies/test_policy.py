from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import vlachunk
from vlachunk import VlachunkError
from vlachunk.bench.native import benchmark_actions, first_difference
from vlachunk.control.clocks import PassCost
from vlachunk.evaluation.rollouts import open_rollouts
from vlachunk.evaluation.suite import Suite
from vlachunk.files import bundled
from vlachunk.policies.native import model as native_model
from vlachunk.policies.native.checkpoint import load_checkpoint
from vlachunk.policies.native.model import PROMPT, SentenceEncoder, VlaModel, read_observation, resized
from vlachunk.policies.native.policy import VlaPolicy
from vlachunk.policies.native.tokenizer import ActionTokenizer
from vlachunk.sim import DEFAULT_SCENE
from vlachunk.training.distill_tokens import scene_requests

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def checkpoint():
    return load_checkpoint(bundled("policies", "conveyor"))


@pytest.fixture(scope="module")
def model(checkpoint):
    return VlaModel(checkpoint, CPU, torch.float64)


def test_the_bundle_is_within_its_sizes(checkpoint):
    parts = [checkpoint.part(name) for name in ("encoder", "context", "decoder")]
    parameters = sum(weight.numel() for part in parts for weight in part.values())
    assert 2e6 <= parameters <= 8e6
    assert sum(weight.numel() for weight in checkpoint.draft.weights.values()) <= parameters / 10
    assert sum(path.stat().st_size for path in bundled("policies", "conveyor").rglob("*")) < 16e6


@pytest.mark.slow
def test_every_exact_mode_equals_plain_in_float64_with_far_fewer_passes(model):
    requests = list(scene_requests(VlaPolicy(model), ["vlachunk/ConveyorSort-v0"], 500, 40))
    rows = {row["mode"]: row for row in benchmark_actions(model, requests, seed=500)[0]}
    assert [rows[mode]["same_as_plain"] for mode in ("exact", "exact_recycling", "exact_random")] == [40] * 3
    assert rows["plain"]["passes_per_chunk"] == 72
    assert rows["exact"]["passes_per_chunk"] < min(9, rows["exact_recycling"]["passes_per_chunk"])
    assert [mode for mode, row in rows.items() if row["lossy"]] == ["relaxed", "draft"]


def test_a_real_difference_is_not_shown_as_a_near_tie(model, start):
    plain = VlaPolicy(model, "plain").predict(*start)
    other = replace(plain, tokens=tuple((t + 40 * (i == 7)) % 255 for i, t in enumerate(plain.tokens)))
    difference = first_difference(model, *start, plain, other)
    assert difference["position"] == 7
    assert difference["logit_gap"] > 1


def test_relaxed_tokens_stay_within_the_tolerance_and_the_gripper_is_exact(model, start):
    rng = np.random.default_rng(0)
    answer = np.array(VlaPolicy(model).predict(*start).tokens)
    guess = (answer + rng.integers(-3, 4, 72)).clip(0, 254).tolist()
    chunk = VlaPolicy(model, "relaxed", 2, lambda *_: guess).predict(*start)
    target = model.target(model.encode(*read_observation(start[0], model.config), start[1]))
    choices = target.score([0], [[*PROMPT, *chunk.tokens[:-1]]], [72])[0][0].argmax(-1).numpy()
    apart = np.abs(choices - chunk.tokens).reshape(12, 6)
    assert (apart.max(), apart[:, 5].max(), chunk.lossy) == (2, 0, True)


@pytest.mark.parametrize("other_cube", [False, True])
@pytest.mark.slow
def test_the_policy_sorts_the_cube_that_is_named(exact, other_cube):
    with open_rollouts(exact, Suite(env=DEFAULT_SCENE), PassCost(0)) as runs:
        assert sum(runs.run(seed, {"other_cube": other_cube}).success for seed in range(20)) >= 17


@pytest.mark.slow
def test_the_policy_understands_unseen_wordings(exact, checkpoint):
    try:
        SentenceEncoder(checkpoint.config.architecture.text_encoder).embed("hello")
    except VlachunkError:
        pytest.skip("the sentence encoder cannot be downloaded")
    with open_rollouts(exact, Suite(env=DEFAULT_SCENE), PassCost(0)) as runs:
        assert sum(runs.run(seed, {"wording": "unseen"}).success for seed in range(20)) >= 16


def test_only_new_wordings_need_the_sentence_encoder(checkpoint, start, tmp_path):
    architecture = checkpoint.config.architecture.model_copy(update={"text_encoder": str(tmp_path)})
    config = checkpoint.config.model_copy(update={"architecture": architecture})
    policy = VlaPolicy(VlaModel(replace(checkpoint, config=config), CPU, torch.float32))
    assert len(config.instructions) == 32
    assert policy.predict(*start).actions.shape == (12, 6)
    with pytest.raises(VlachunkError, match="needs the sentence encoder"):
        policy.predict(start[0], "Juggle.")


def test_a_stream_grows_into_the_chunk_and_interleaves_with_others(exact, start, env):
    other, info = env.reset(seed=1)
    whole = exact.predict(*start)
    assert (whole.actions.dtype, whole.lossy) == (np.float32, False)
    parts = []
    for part in vlachunk.load_policy("conveyor", "plain").stream(*start):
        exact.predict(other, info["task"])
        np.testing.assert_array_equal(part.actions, whole.actions[: len(part.actions)])
        parts.append((len(part.actions), part.complete))
    assert parts == [(steps, steps == 12) for steps in range(1, 13)]


def test_committed_actions_are_forced_only_where_the_checkpoint_says_so(checkpoint, model, start):
    committed = np.tile(start[0]["agent_pos"], (3, 1))
    assert VlaPolicy(model).predict(*start, committed).tokens == VlaPolicy(model).predict(*start).tokens
    config = checkpoint.config.model_copy(update={"force_committed": True})
    forcing = VlaPolicy(VlaModel(replace(checkpoint, config=config), CPU, torch.float32))
    np.testing.assert_allclose(forcing.predict(*start, committed).actions[:3], committed, atol=0.3)


@given(st.integers(0, 999), st.integers(3, 300))
def test_tokens_round_trip_within_half_a_bin(seed, bins):
    rng = np.random.default_rng(seed)
    states = rng.uniform(-90, 90, (20, 3)).astype(np.float32)
    chunks = np.tile((states[:, None] + rng.normal(size=(20, 4, 3))).astype(np.float32), (60, 1, 1))
    chunks[:, :, 2] = 5  # a joint that never moves
    tokenizer = ActionTokenizer.fit(chunks, np.tile(states, (60, 1)), [True, False, False], bins)
    decoded = tokenizer.decode(tokenizer.encode(chunks[0], states[0]).tolist(), states[0])
    assert (np.abs(decoded - chunks[0]) <= (tokenizer.high - tokenizer.low) / (bins - 1) / 2 + 1e-4).all()


def test_offsets_are_from_the_measured_state_and_never_add_up():
    tokenizer = ActionTokenizer(
        np.zeros((3, 2), np.float32), np.full((3, 2), 4, np.float32), [True, False], 5
    )
    assert tokenizer.decode([1, 1, 2, 2, 3, 3], np.float32([10, 10])).tolist() == [[11, 1], [12, 2], [13, 3]]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda o: o["pixels"].pop("wrist"), r"lacks the camera wrist.*\['front', 'wrist'\]"),
        (
            lambda o: o["pixels"].update(front=np.zeros((9, 9, 3), np.uint8)),
            r"'front'.*\(9, 9, 3\).*\(48, 64, 3\)",
        ),
        (lambda o: o["pixels"].update(front=o["pixels"]["front"] / 255), "float64.*uint8"),
        (lambda o: o.update(agent_pos=np.zeros(5)), r"\(5,\).*\(6,\)"),
        (lambda o: o["agent_pos"].put(2, np.nan), "NaN or infinite for elbow_flex"),
        (lambda o: o.pop("agent_pos"), "lacks 'agent_pos'"),
    ],
)
def test_bad_observations_name_the_cause(exact, start, spoil, cause):
    spoil(start[0])
    with pytest.raises(VlachunkError, match=cause):
        exact.predict(*start)


@pytest.mark.parametrize("task", ["", " \n", None])
def test_an_empty_instruction_is_refused(exact, start, task):
    with pytest.raises(VlachunkError, match="instruction is empty"):
        exact.predict(start[0], task)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"source": "conveyer"}, "Did you mean 'conveyor'"),
        ({"source": ""}, "Unknown policy"),
        ({"decoding": "fast"}, "exact, plain, relaxed, draft"),
        ({"tolerance": 3}, "relaxed decoding only"),
        ({"decoding": "relaxed", "tolerance": -1}, "from 0 to 254"),
    ],
)
def test_bad_choices_list_the_valid_ones(arguments, cause):
    with pytest.raises(VlachunkError, match=cause):
        vlachunk.load_policy(**{"source": "conveyor"} | arguments)


def test_depth_changes_the_passes_and_never_the_tokens(model, start):
    expected = VlaPolicy(model, "plain").predict(*start).tokens

    def chunk(depth="dynamic", pass_cost=None):
        policy = VlaPolicy(model, depth=depth)
        policy.assume_cost(pass_cost)
        return policy.predict(*start)

    flat, steep, fixed = chunk(pass_cost=lambda _: 1.0), chunk(pass_cost=float), chunk(depth=5)
    assert flat.tokens == steep.tokens == fixed.tokens == expected
    assert flat.passes < 9
    assert steep.passes == 72
    assert max(verified.drafted for verified in fixed.rounds) == 5


def test_a_large_frame_shrinks_without_distortion(checkpoint):
    size = checkpoint.config.architecture.model_copy(update={"image_size": 32})
    assert resized(np.zeros((48, 64, 3), np.uint8), size).shape == (24, 32, 3)


def test_the_trained_range_of_a_state_is_four_deviations_each_way(exact):
    weights = load_file(bundled("policies", "conveyor", "model.safetensors"))
    deviations = (exact.spec.state_range - weights["encoder.state_mean"]) / weights["encoder.state_std"]
    np.testing.assert_allclose(deviations, [[-4] * 6, [4] * 6], rtol=1e-3)


def test_passes_are_timed_up_to_the_longest_that_a_chunk_needs(exact, checkpoint, start, monkeypatch):
    longest, measure = [], native_model.measure_costs
    monkeypatch.setattr(
        native_model, "measure_costs", lambda target, limit: longest.append(limit) or measure(target, 1)
    )
    model = VlaModel(checkpoint, CPU, torch.float32)
    assert model.pass_s and longest == [VlaPolicy(model, depth=72).predict(*start).rounds[0].scored]


def test_the_bundled_policy_answers_as_it_did_when_it_was_released(exact, start):
    np.testing.assert_allclose(
        exact.predict(*start).actions[-1], [-25.5, 21.9, 2.9, 64.4, -25.9, 100.0], atol=0.5
    )
