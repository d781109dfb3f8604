import json
import random
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from processes import modules_outside, run_without

from vlachunk.bench import inputs as recorded
from vlachunk.bench import timer
from vlachunk.bench.pass_cost import DECODERS
from vlachunk.cli import main
from vlachunk.evaluation.suite import read_profile
from vlachunk.files import bundled
from vlachunk.policies.native.checkpoint import load_checkpoint
from vlachunk.policies.native.model import VlaModel
from vlachunk.policies.native.network import decoder_shape
from vlachunk.policies.native.policy import VlaPolicy


@pytest.mark.slow
def test_bench_writes_every_row(tmp_path, capsys):
    assert main(["bench", "--observations", "2", "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "bench.json").read_text())
    modes = ["plain", "exact", "exact_recycling", "exact_random", "relaxed", "draft"]
    assert [row["mode"] for row in results["actions"]] == modes
    assert "in one pass" in capsys.readouterr().out
    profile = read_profile(str(tmp_path))
    assert profile["tokens"] == [1, 2, 4, 8, 16, 32, 64, 75]
    assert profile["encode_ms"] == results["policy_cost"]["encode_ms"]


@pytest.mark.slow
def test_the_cost_of_a_pass_needs_only_torch(tmp_path):
    absent = ["numpy", "gymnasium", "mujoco", "pydantic", "tqdm", "yaml", "PIL", "transformers", "lerobot"]
    run_without(absent, "bench", "--device", "cpu", "--out", tmp_path)
    (cost,) = json.loads((tmp_path / "bench.json").read_text())["pass_cost"]
    assert len(cost["ms"]) == len(cost["tokens"]) == 8


@pytest.mark.slow
def test_the_gpus_bench_needs_only_torch_and_transformers(tmp_path):
    absent = [
        "gymnasium",
        "mujoco",
        "pydantic",
        "PIL",
        "lerobot",
        "accelerate",
        "matplotlib",
        "pyarrow",
        "xxhash",
    ]
    run_without(absent, "bench", "--device", "cpu", "--fixed-shapes", "--observations", 3, "--out", tmp_path)
    results = json.loads((tmp_path / "bench.json").read_text())
    same = {row["mode"]: row["same_as_plain"] for row in results["actions"]}
    assert (same["exact"], same["plain_unfixed"], results["pass_cost"][0]["same_logits"]) == (3, 3, True)
    assert read_profile(str(tmp_path))["tokens"][-1] == 75


@pytest.mark.slow
def test_the_full_size_bench_needs_only_torch_transformers_and_pillow(tmp_path):
    absent = modules_outside("torch", "transformers", "pillow")
    assert {"lerobot", "torchvision", "xxhash"} <= set(absent)
    flags = "--device", "cpu", "--flow", "act", "diffusion", "smolvla", "--observations", 1
    run_without(absent, "bench", *flags, "--out", tmp_path)
    costs = json.loads((tmp_path / "bench.json").read_text())["flow_cost"]
    assert {name: rows[0]["actions_per_chunk"] for name, rows in costs.items()} == {
        "act": 100,
        "diffusion": 32,
        "smolvla": 4,
    }
    assert all(0 < costs[name][1]["largest_difference"] < 0.01 for name in ("act", "diffusion"))


def test_an_acts_time_is_spread_over_the_actions_that_a_robot_plays(tmp_path, capsys):
    from tiny_types import ENVIRONMENT, STATE, save_type

    folder = save_type(tmp_path / "act", "act", (STATE, ENVIRONMENT), n_action_steps=7)
    assert main(["bench", "--policy", str(folder), "--device", "cpu", "--out", str(tmp_path)]) == 0
    lerobot_method, ours = json.loads((tmp_path / "bench.json").read_text())["lerobot_policy"]
    assert lerobot_method["ms_per_chunk"] / lerobot_method["ms_per_action"] == pytest.approx(7)
    assert ours["mode"].startswith("exact") and ours["largest_difference"] < 1e-3
    assert "executes 7 actions" in capsys.readouterr().out


def test_a_slow_policy_is_timed_on_as_many_calls_as_fit(monkeypatch):
    clock = SimpleNamespace(now_s=0)
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: clock.now_s))
    modes = {"slow": lambda: setattr(clock, "now_s", clock.now_s + 40)}
    counts = [
        len(timer.time_calls(modes, [()] * 5, 0, 1, budget_s)["slow"].ms) for budget_s in (10, 100, 900)
    ]
    assert counts == [1, 2, 5]


def test_the_recorded_frames_and_unchecked_policy_answer_as_the_real_ones_do(exact, start):
    unchecked = VlaPolicy(VlaModel(recorded.bundled_checkpoint(), torch.device("cpu"), torch.float32))
    assert unchecked.predict(*recorded.recorded_requests(1)[0]).tokens == exact.predict(*start).tokens


def test_the_costed_decoder_has_the_bundled_policys_shape():
    assert DECODERS["conveyor"][0] == decoder_shape(load_checkpoint(bundled("policies", "conveyor")).config)


def test_runs_take_turns_in_changing_orders_and_each_turn_is_timed(monkeypatch):
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=count().__next__))
    turns = []
    runs = {name: (turns.append(letter) for letter in name * 20) for name in "abc"}
    timings = timer.interleave(runs, random.Random(0))
    rounds = ["".join(turns[at : at + 3]) for at in range(0, 60, 3)]
    assert {"".join(sorted(turn)) for turn in rounds} == {"abc"} and len(set(rounds)) > 3
    assert timings["a"].ms == [1000] * 20


def test_a_run_that_gets_further_in_a_turn_gets_fewer_turns():
    turns = []
    runs = {size: (turns.append(step) or step for step in [size] * (12 // size)) for size in (1, 4)}
    timer.interleave(runs, random.Random(0), size=int)
    assert [turns[at : at + 5].count(4) for at in (0, 5, 10)] == [1, 1, 1]


@pytest.mark.slow
def test_the_control_benchmark_times_each_tick_of_each_mode(tmp_path):
    assert main(["bench", "--control", "1", "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "bench.json").read_text())["control"]
    assert len(rows) == 5 and all(0 < row["p50_ms"] <= row["p99_ms"] and row["ticks"] > 5 for row in rows)
