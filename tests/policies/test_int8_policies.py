"""`dtype="int8"` through the public names, with its kernels forced on where the CPU has no VNNI."""

import json

import pytest
from cpu import needs_kernels
from tiny_flow import KINDS, apart, observe, seeded
from tiny_lerobot import Reference
from tiny_types import ENVIRONMENT, STATE, TASK, save_type

from vlachunk import VlachunkError, accelerate, load_policy
from vlachunk.cli import main

pytestmark = needs_kernels


@pytest.fixture(autouse=True)
def _int8_forced_on(monkeypatch, caplog):
    monkeypatch.setenv("VLACHUNK_FORCE_INT8", "1")
    yield
    assert not [record for record in caplog.get_records("call") if "runs plain" in record.message]


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [*KINDS, "act", "diffusion"])
def test_it_is_coarser_than_int16_near_float32_and_labelled(kind, flows, tmp_path):
    wide = {"down_dims": (256, 256)} if kind == "diffusion" else {}
    folder = flows.get(kind) or save_type(tmp_path / kind, kind, inputs=(STATE, ENVIRONMENT), **wide)
    policies = [load_policy(folder, device="cpu", dtype=dtype) for dtype in ("float32", "bfloat16", "int8")]
    observation = observe() if kind in KINDS else policies[0].spec.dummy_observation()
    exact, fine, coarse = (seeded(policy.predict, observation, TASK) for policy in policies)
    assert 3 * apart(fine.actions, exact.actions) < apart(coarse.actions, exact.actions) < 0.1
    assert (coarse.lossy, fine.lossy) == (True, False)
    assert "in int8 (lossy)" in policies[-1].description


def test_accelerate_says_that_it_is_lossy_and_gives_load_policys_chunk(flows, caplog):
    reference = Reference(flows["smolvla"])
    accelerate(reference.policy, dtype="int8")
    expected = seeded(load_policy(flows["smolvla"], device="cpu", dtype="int8").predict, observe(), TASK)
    assert apart(seeded(reference.chunk, observe(), TASK), expected.actions) < 1e-6
    assert "int8 (lossy)" in caplog.text


@pytest.mark.parametrize(("source", "decoding"), [("smolvla-mini", "plain"), ("conveyor", "exact")])
def test_it_is_refused_where_it_cannot_run(source, decoding):
    with pytest.raises(VlachunkError, match="int8"):
        load_policy(source, decoding, dtype="int8")


@pytest.mark.slow
def test_bench_gives_its_cost_beside_that_of_camera_noise(flows, tmp_path, capsys):
    assert main(["bench", f"--policy={flows['smolvla']}", "--observations=2", f"--out={tmp_path}"]) == 0
    results = json.loads((tmp_path / "bench.json").read_text())
    assert "lossy" in results["lerobot_policy"][-1]["mode"] and len(results["int8_cost"]) == 6
    assert all(0 < joint["int8"] < 10 and joint["camera_noise"] > 0 for joint in results["int8_cost"])
    assert "one grey level of camera noise" in capsys.readouterr().out
