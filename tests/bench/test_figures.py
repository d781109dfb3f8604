"""The benchmarks' arithmetic, on a clock that only the test moves."""

import json
import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from vlachunk import Chunk, VlachunkError
from vlachunk.bench import engines as stopwatch
from vlachunk.bench import flow as flow_cost
from vlachunk.bench import lerobot as lerobot_modes
from vlachunk.bench import lerobot as tokens
from vlachunk.bench import native as actions
from vlachunk.bench import pass_cost, random_flow, stages, timer
from vlachunk.bench import run as policies
from vlachunk.bench import text as plots
from vlachunk.bench import text as speed
from vlachunk.bench.inputs import require_room
from vlachunk.bench.pass_cost import check_fixed_shapes
from vlachunk.bench.text import ModelPair
from vlachunk.cli import main
from vlachunk.evaluation.suite import read_profile
from vlachunk.models.target import FixedShapeTarget
from vlachunk.policies.flow.network import Heads
from vlachunk.policies.options import Options

CPU = torch.device("cpu")


class Clock:
    now_s = 100.0

    def perf_counter(self):
        return self.now_s

    def spend(self, ms, result=None):
        self.now_s += ms / 1000
        return result


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (actions, stages, stopwatch, timer):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_a_median_leaves_out_the_warm_up(clock):
    costs = iter([500, 1, 9, 2])
    assert timer.median_ms({"work": lambda: clock.spend(next(costs))}, min_calls=3) == {
        "work": pytest.approx(2)
    }


def test_a_stage_is_charged_its_own_time_and_the_baseline_is_the_faster_one(clock):
    model = SimpleNamespace(encode=lambda: clock.spend(3))

    def mode(label, ms, value, is_baseline):
        def predict(*_):
            model.encode()
            return clock.spend(ms, Chunk(np.full((2, 1), value)))

        return stages.BenchMode(label, predict, {"encode": (model, "encode")}, is_baseline)

    modes = [mode("slow", 27, 4.0, True), mode("fast", 7, 4.0, True), mode("ours", 2, 4.25, False)]
    *_, ours = stages.benchmark_stages(modes, [({}, "")] * 3, 0, CPU, 4)
    assert ours["stage_ms"] == pytest.approx({"encode": 3, "other": 2})
    assert (ours["speed_up"], ours["largest_difference"]) == pytest.approx((2, 0.25))


def test_decoding_is_timed_apart_from_encoding(clock, exact, start, monkeypatch):
    model = exact.session.model
    embed, encode_all = model.embed, model.encode_all
    monkeypatch.setattr(model, "embed", lambda *args: clock.spend(3, embed(*args)))
    monkeypatch.setattr(model, "encode_all", lambda rows: clock.spend(4, encode_all(rows)))
    predict = actions.VlaPolicy.predict

    def a_ms_a_pass(policy, *request):
        chunk = predict(policy, *request)
        return clock.spend(chunk.passes + 1, chunk)

    monkeypatch.setattr(actions.VlaPolicy, "predict", a_ms_a_pass)
    (plain, *_, draft), _ = actions.benchmark_actions(model, [start], 0)
    assert (plain["ms_per_chunk"], plain["decoding_ms"]) == pytest.approx((80, 73))
    assert (draft["speed_up"], draft["decoding_speed_up"]) == pytest.approx((10, 73))


def test_a_token_policys_speed_up_is_over_plain_decoding(clock, monkeypatch, tmp_path):
    def taking(ms):
        return lambda *_: clock.spend(ms, Chunk(np.ones((1, 1))))

    def policy(model, decoding="exact"):
        return SimpleNamespace(predict=taking(12 if decoding == "plain" else 3))

    monkeypatch.setattr(tokens, "LeRobotTokens", lambda _: SimpleNamespace(lerobot_chunk=taking(24)))
    monkeypatch.setattr(tokens, "_load", lambda *_: Mock(tokens.TokenModel))
    monkeypatch.setattr(tokens, "TokenPolicy", policy)
    rows = tokens.benchmark_tokens(tmp_path, None, [({}, "")], 0)
    assert [row["speed_up"] for row in rows] == pytest.approx([0.5, 1, 4])


def test_text_is_counted_in_tokens_a_second_and_only_others_are_compared_with_the_reference(clock):
    pair, reference = ModelPair(None, None, None, 4, random.Random(0)), "transformers, plain"
    runs = {
        reference: (clock.spend(50, (0, [n])) for n in range(4)),
        "ours": map(clock.spend, [40], [(0, [0, 1, 2, 3])]),
    }
    rows = pair.compare([[[1]]], [pair.interleave(runs)], reference)
    assert [row["tokens_per_s"] for row in rows] == pytest.approx([20, 100])
    rest = {"prompts": "prose", "against_plain": 1, "against_best_transformers": 1}
    assert "All 2 outputs" in speed.format_speed([row | rest for row in [*rows, rows[1]]])


def test_dynamic_depth_stands_out_in_the_plot(monkeypatch):
    figures, shared = [], {"prompts": "edit", "batch": 1, "against_plain": 1.5}
    monkeypatch.setattr(plots, "_save", lambda figure, path: figures.append(figure))
    plots.plot_batches([shared | {"draft": a, "depth": b} for a in "ab" for b in (2, "dynamic")], "", None)
    lines = {line.get_label(): line.get_linewidth() for line in figures[0].axes[0].lines}
    assert lines["depth dynamic"] > lines["depth 2"]


def test_the_stopwatch_robot_reads_the_time_since_it_was_made(clock):
    robot = stopwatch.StopwatchRobot(stopwatch.StopwatchRobotConfig())
    reading = clock.spend(30) or robot.get_observation()
    clock.spend(20) or robot.send_action(reading | {"row.pos": 3})
    assert robot.commands == [pytest.approx((0.05, 0.03, 3))]


def test_what_does_not_fit_is_refused_before_it_is_made(monkeypatch):
    monkeypatch.setattr(pass_cost, "free_memory_bytes", lambda device: 10**9)
    with pytest.raises(VlachunkError, match=r"needs 2\.3 GB, and cpu has 1\.0"):
        pass_cost.measure_pass_cost("0.5b", CPU, torch.float32)
    require_room(1024, {"top": (1024, 1024, 4)})
    with pytest.raises(VlachunkError, match="limit of 4 GiB"):
        require_room(1025, {"top": (1024, 1024, 4)})


def test_a_slow_policy_is_timed_on_fewer_observations_on_a_cpu():
    unset = SimpleNamespace(observations=None)
    assert [policies.large_observations(unset, torch.device(kind)) for kind in ("cpu", "cuda")] == [5, 30]


def test_fixed_shapes_that_give_other_logits_are_caught(monkeypatch):
    fixed = FixedShapeTarget(
        pass_cost.random_decoder(pass_cost.DECODERS["conveyor"][0], CPU, torch.float32), 20
    )
    assert check_fixed_shapes(fixed) == {"same_logits": True}
    monkeypatch.setattr(fixed, "rollback", lambda row, length, undo=fixed.rollback: undo(row, length // 2))
    assert check_fixed_shapes(fixed) == {"same_logits": False}


def test_where_bfloat16_is_fast_lerobot_is_timed_in_both_precisions(flows, monkeypatch):
    monkeypatch.setattr(lerobot_modes, "has_fast_bfloat16", lambda device: True)
    modes = lerobot_modes.compare_modes(flows["smolvla"], Options(device="cpu")).modes
    assert [mode.label for mode in modes if mode.is_baseline] == ["LeRobot, float32", "LeRobot, bfloat16"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", random_flow.SIZES)
def test_without_lerobot_a_random_flow_policy_is_timed_on_the_engine(name, monkeypatch, tmp_path):
    stack = random_flow.Stack(2, 16, 32)
    tiny = replace(
        random_flow.SIZES[name],
        vision=stack,
        vision_heads=2,
        backbone=stack,
        expert=stack,
        heads=Heads(2, 1, 8),
    )
    monkeypatch.setitem(random_flow.SIZES, name, tiny)
    monkeypatch.setattr(flow_cost, "find_spec", lambda name: None)
    monkeypatch.setattr(flow_cost, "free_memory_bytes", lambda device: None)
    assert main(["bench", "--flow", name, "--device=cpu", "--observations=1", f"--out={tmp_path}"]) == 0
    row, drafted = json.loads((tmp_path / "bench.json").read_text())["flow_cost"][name]
    assert "(lossy)" in drafted["mode"] and drafted["stage_ms"]["audit"] > 0
    assert read_profile(f"{tmp_path}:{name}")["tokens"][-2:] == [50, 100]
    assert row["mode"].startswith("exact") and 0 < row["largest_action"] < 100
    monkeypatch.setattr(flow_cost, "find_fault", lambda *_: "a graph was not captured")
    assert main(["bench", "--flow", name, "--device=cpu", "--observations=1", f"--out={tmp_path}"]) == 2
    assert "fault" in json.loads((tmp_path / "bench.json").read_text())["flow_cost"][name][0]
    monkeypatch.setattr(flow_cost, "free_memory_bytes", lambda device: 10**9)
    assert main(["bench", "--flow", name, "--device=cpu", f"--out={tmp_path}"]) == 2


@pytest.mark.slow
def test_a_random_flow_policy_that_differs_from_lerobot_fails_the_benchmark(
    flows, monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(flow_cost, "VOCABULARY", 100)
    monkeypatch.setattr(flow_cost, "free_memory_bytes", lambda device: None)
    command = ["bench", "--flow", "pi05", "--device=cpu", "--observations=1", f"--out={tmp_path}"]
    assert main(command) == 0
    monkeypatch.setattr(flow_cost, "_prepare", partial(with_other_noise, flow_cost._prepare))
    assert main(command) == 2
    assert "its actions are off by" in capsys.readouterr().err


def with_other_noise(prepare, *arguments):
    request = prepare(*arguments)
    request.rows.noise.neg_()
    return request


@pytest.mark.slow
def test_a_flow_policy_with_a_draft_is_timed_drafted_and_leaves_a_profile(tmp_path, capsys):
    assert (
        main(["bench", "--policy=smolvla-mini", "--device=cpu", "--observations=3", f"--out={tmp_path}"]) == 0
    )
    assert "audits and refusals counted. 0% were drafted" in capsys.readouterr().out  # on frames of noise
    assert read_profile(str(tmp_path)).keys() >= {"encode_ms", "prefill_ms", "draft_ms"}
