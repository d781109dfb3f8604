import json
import subprocess
import sys

import pytest
import torch
from PIL import Image

from vlachunk.cli import main
from vlachunk.evaluation import recorded
from vlachunk.evaluation.episodes import ConveyorRuns
from vlachunk.evaluation.pass_cost import DECODERS
from vlachunk.evaluation.suites.profiles import read_profile
from vlachunk.files import bundled
from vlachunk.policies.native.checkpoint import load_checkpoint
from vlachunk.policies.native.model import VlaModel
from vlachunk.policies.native.network import decoder_shape
from vlachunk.policies.native.vla import VlaPolicy


def run_without(modules, *arguments):
    """Run the command in a Python where these modules cannot be imported."""
    code = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    code += "; from vlachunk.cli import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def rollout(out, *arguments):
    return main(["rollout", "--clock", "virtual", "--episodes", "2", "--out", str(out), *arguments])


def test_help_imports_nothing_heavy():
    assert "distill" in run_without(["torch", "mujoco", "lerobot", "pydantic"], "--help")


def test_the_demo_prints_a_table_and_draws_a_gif_without_a_download(tmp_path):
    lines = run_without(
        ["torch", "transformers", "huggingface_hub", "lerobot"], "demo", "--episodes", 1, "--out", tmp_path
    )
    assert all(f"\n{name} " in lines for name in ("plain", "exact", "relaxed (lossy)"))
    with Image.open(tmp_path / "demo.gif") as gif:
        assert gif.width > 1000
        assert gif.n_frames > 10


def test_a_virtual_rollout_is_labelled_repeatable_and_traced(tmp_path, capsys):
    for name in "ab":
        assert rollout(tmp_path / name, "--pass-ms", "10", "--decoding", "relaxed") == 0
    printed = capsys.readouterr().out
    assert "Simulated" in printed
    assert "relaxed (lossy)" in printed
    trace = (tmp_path / "a/trace.jsonl").read_text()
    assert trace == (tmp_path / "b/trace.jsonl").read_text()
    header, *ticks = map(json.loads, trace.splitlines())
    summary = json.loads((tmp_path / "a/summary.json").read_text())
    assert (header["format_version"], header["settings"]["lossy"], header["settings"]["simulated"]) == (
        1,
        True,
        True,
    )
    assert len(ticks) == summary["ticks"] == sum(episode["ticks"] for episode in summary["episodes"])
    assert sum(tick["starved"] for tick in ticks) == summary["starved_ticks"] >= 2


def test_chunks_that_are_cut_short_count_pro_rata(tmp_path):
    assert rollout(tmp_path, "--pass-ms", "3", "--decoding", "plain") == 0
    assert not any(json.loads(line).get("chunks") for line in (tmp_path / "trace.jsonl").open())
    assert json.loads((tmp_path / "summary.json").read_text())["chunk_passes"] == pytest.approx(72)


def test_an_interrupted_rollout_keeps_its_finished_episodes(tmp_path, monkeypatch):
    run = ConveyorRuns.run

    def first_only(self, seed, *arguments):
        if seed:
            raise KeyboardInterrupt
        return run(self, seed, *arguments)

    monkeypatch.setattr(ConveyorRuns, "run", first_only)
    assert rollout(tmp_path) == 130
    (episode,) = json.loads((tmp_path / "summary.json").read_text())["episodes"]
    assert len((tmp_path / "trace.jsonl").read_text().splitlines()) == 1 + episode["ticks"]


def test_bench_writes_every_row(tmp_path, capsys):
    assert main(["bench", "--observations", "2", "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "bench.json").read_text())
    modes = ["plain", "exact", "exact_recycling", "exact_random", "relaxed", "draft"]
    assert [row["mode"] for row in results["actions"]] == modes
    assert "in one pass" in capsys.readouterr().out
    profile = read_profile(str(tmp_path))
    assert (profile["tokens"][-1], profile["encode_ms"]) == (75, results["policy_cost"]["encode_ms"])


def test_the_cost_of_a_pass_needs_only_torch(tmp_path):
    absent = ["numpy", "gymnasium", "mujoco", "pydantic", "tqdm", "yaml", "PIL", "transformers", "lerobot"]
    run_without(absent, "bench", "--device", "cpu", "--out", tmp_path)
    (cost,) = json.loads((tmp_path / "bench.json").read_text())["pass_cost"]
    assert len(cost["ms"]) == len(cost["tokens"]) == 8


def test_the_gpus_bench_needs_only_torch_and_transformers(tmp_path):
    absent = ["gymnasium", "mujoco", "pydantic", "PIL", "lerobot", "accelerate", "matplotlib", "pyarrow"]
    run_without(absent, "bench", "--device", "cpu", "--fixed-shapes", "--observations", 3, "--out", tmp_path)
    results = json.loads((tmp_path / "bench.json").read_text())
    same = {row["mode"]: row["same_as_plain"] for row in results["actions"]}
    assert (same["exact"], same["plain_unfixed"], results["pass_cost"][0]["same_logits"]) == (3, 3, True)
    assert read_profile(str(tmp_path))["tokens"][-1] == 75


def test_the_recorded_frames_and_unchecked_policy_answer_as_the_real_ones_do(exact, start):
    unchecked = VlaPolicy(VlaModel(recorded.bundled_checkpoint(), torch.device("cpu"), torch.float32))
    assert unchecked.predict(*recorded.recorded_requests(1)[0]).tokens == exact.predict(*start).tokens


def test_the_costed_decoder_has_the_bundled_policys_shape():
    assert DECODERS["conveyor"][0] == decoder_shape(load_checkpoint(bundled("policies", "conveyor")).config)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rollout", "--policy", "nope"], "Valid choices: conveyor"),
        (["rollout", "--decoding", "nope"], "Valid choices: exact"),
        (["rollout", "--dtype", "int4"], "Valid choices: float32"),
        (["rollout", "--pass-ms", "5"], "--clock virtual"),
        (["rollout", "--clock", "virtual", "--pass-ms", "nan"], "0 ms or more"),
        (["bench", "--decoders", "9b"], "conveyor, 0.5b, 3b, 7b"),
        (["collect", "--recipe", "nope"], "one of: conveyor"),
        pytest.param(
            ["rollout", "--view"],
            "needs a display",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="X11"),
        ),
    ],
)
def test_errors_exit_2_with_the_cause(arguments, cause, tmp_path, capsys, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    assert main([*arguments, "--out", str(tmp_path)]) == 2
    assert cause in capsys.readouterr().err
