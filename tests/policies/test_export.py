"""`vlachunk export` and the folders that it writes, against LeRobot's own code."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from environments import LIGHT, make_arm_environment, make_environment, size_of
from fakes import TICK_S, UNLIMITED, latencies
from servers import in_process
from tiny_flow import CAMERAS, ROWS, add_draft, apart, observe, save_flow
from tiny_lerobot import Reference, edit_json, lerobots_chunk, save_policy

from vlachunk import Controller, VlachunkError, load_policy
from vlachunk.cli import main

pytestmark = pytest.mark.slow
KINDS = ("act", "diffusion", "smolvla")
TASK = "An instruction that the export never saw."
JOINTS = [f"joint_{index}.pos" for index in range(6)]
SAME_SIZE = dict.fromkeys(CAMERAS, CAMERAS["front"])
NOISE_SHAPES = {"act": (1, 1, 1), "diffusion": (1, 16, 6), "smolvla": (1, ROWS, 32)}
RUN = Path(__file__).parents[1] / "support/run_exported.py"


def make_relative(folder):
    settings = {"enabled": True, "exclude_joints": ["gripper"], "action_names": [*JOINTS[:5], "gripper.pos"]}
    relative = {"registry_name": "relative_actions_processor", "config": settings}
    absolute = {"registry_name": "absolute_actions_processor", "config": {"enabled": True}}
    edit_json(folder / "policy_preprocessor.json", lambda stored: stored["steps"].insert(-1, relative))
    edit_json(folder / "policy_postprocessor.json", lambda stored: stored["steps"].insert(1, absolute))
    return folder


@pytest.fixture(scope="module")
def export(tmp_path_factory, flows):
    """Return a checkpoint of a kind, and its export."""
    work = tmp_path_factory.mktemp("exports")
    makers = {
        "act": lambda path: make_relative(save_policy(path, "act", CAMERAS)),
        "ensemble": lambda path: save_policy(
            path, "act", {"front": CAMERAS["front"]}, temporal_ensemble_coeff=0.1, n_action_steps=1
        ),
        "diffusion": lambda path: save_policy(path, "diffusion", SAME_SIZE, num_inference_steps=10),
        "smolvla": lambda path: add_draft(save_flow(work / "flow", "smolvla", dtype=torch.float32), path),
    }

    @cache
    def make(kind):
        folder, out = makers[kind](work / kind), work / f"{kind}-exported"
        assert main(["export", f"--policy={folder}", f"--out={out}"]) == 0
        return folder, out

    return make


@pytest.fixture
def copy(export, tmp_path):
    return shutil.copytree(export("act")[1], tmp_path / "copy")


@pytest.fixture
def torchs_noise(monkeypatch):
    def draw(shape):
        return np.stack([torch.randn(shape[1:]).numpy() for _ in range(shape[0])])

    monkeypatch.setattr(np.random, "standard_normal", draw)


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    return make_environment(tmp_path_factory.mktemp("light"), f"{LIGHT}[onnx]")


@pytest.fixture(scope="module", params=["this processor", "emulated ARM"])
def python(request, light, tmp_path_factory):
    if request.param == "this processor":
        return [light / "python"]
    return make_arm_environment(tmp_path_factory.mktemp("arm"), f"{LIGHT}[onnx]")


def observation(kind, seed):
    seen = observe(seed)
    if kind == "diffusion":
        seen["pixels"]["wrist"] = observe(seed + 100)["pixels"]["front"]
    return seen


@pytest.mark.parametrize("kind", KINDS)
def test_without_torch_it_gives_lerobots_chunk_from_the_same_noise(kind, export, python, tmp_path):
    folder, exported = export(kind)
    moments = [observation(kind, seed) for seed in range(2)]
    reference = Reference(folder)
    torch.manual_seed(3)
    if kind == "diffusion":
        expected = lerobots_chunk(reference, moments[1] | {"history": moments[:1]}, TASK)
    else:
        expected = reference.chunk(moments[1], TASK)
    torch.manual_seed(3)
    inputs = {"noise": np.stack([torch.randn(NOISE_SHAPES[kind]) for _ in range(11)])}
    for index, moment in enumerate(moments):
        arrays = moment["pixels"] | {"state": moment["agent_pos"]}
        inputs |= {f"{index}.{name}": values for name, values in arrays.items()}
    np.savez(tmp_path / "inputs.npz", **inputs)
    command = [*python, "-I", RUN, exported, "inputs.npz", TASK, "chunk.npy"]
    subprocess.run(command, cwd=tmp_path, check=True)
    distance = apart(np.load(tmp_path / "chunk.npy"), expected)
    print(f"Distance from LeRobot's chunk: {distance:.1e}")
    assert distance < 1e-4


def test_the_light_install_is_under_300_mb_and_its_commands_take_the_folder(light, export):
    assert size_of(light.parent) < 300e6
    exported = export("act")[1]
    report = subprocess.check_output([light / "vlachunk", "doctor", f"--policy={exported}"], text=True)
    assert "An exported policy" in report
    with in_process(f"--policy={exported}", python=light / "python") as server:
        served = load_policy(server.url)
        assert (
            apart(served.predict(observe()).actions, load_policy(exported).predict(observe()).actions) < 1e-6
        )
        served.close()


def drive(folder, kind, **settings):
    """Return the commands of a run in which every chunk is two ticks late."""
    clock = latencies(2)
    policy = load_policy(folder, device="cpu", dtype="float32", **settings)
    policy.warm_up(TASK)
    torch.manual_seed(0)
    commands = []
    with Controller(policy, joints=JOINTS, safety=UNLIMITED, clock=clock) as controller:
        for tick in range(45):
            seen = observation(kind, tick) | {"agent_pos": np.float32([0, 0, 9, 60, 0, 50]) + tick / 100}
            if command := controller.step(seen, TASK):
                commands.append(list(command.values()))
            clock.sleep_until(clock.now() + TICK_S)
    return np.array(commands)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("act", {}),
        ("ensemble", {}),
        ("diffusion", {"depth": 4}),
        ("smolvla", {}),
        ("smolvla", {"decoding": "relaxed"}),
    ],
)
def test_the_control_loop_sends_what_the_full_install_sends(kind, settings, export, torchs_noise):
    """This covers relative actions, ensembling, history, speculation, real-time chunking and the draft."""
    expected, commands = (drive(folder, kind, **settings) for folder in export(kind))
    assert len(commands) > 30 and apart(commands, expected) < 1e-4


def test_it_keeps_the_ranges_that_the_safety_limits_come_from(export):
    for kind in KINDS:
        spec, exported = (load_policy(folder, device="cpu").spec for folder in export(kind))
        assert np.array_equal(spec.state_range, exported.state_range)
        assert np.array_equal(spec.action_range, exported.action_range)


def test_bench_takes_the_folder(export, capsys):
    assert main(["bench", f"--policy={export('act')[1]}"]) == 0
    assert "ONNX Runtime" in capsys.readouterr().out


def test_a_step_that_cannot_be_reproduced_is_refused_by_name_and_nothing_is_written(flows, tmp_path, capsys):
    assert main(["export", f"--policy={flows['pi05']}", f"--out={tmp_path / 'out'}"]) == 2
    assert "pi05_prepare_state_tokenizer_processor_step" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_every_file_that_is_missing_or_damaged_is_named(copy):
    for path in sorted(set(copy.iterdir()) - {copy / "config.json"}):
        whole = path.read_bytes()
        for damaged in (whole[: len(whole) // 2], whole[:-1] + bytes([whole[-1] ^ 1]), None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(VlachunkError, match=path.name):
                load_policy(copy)
        path.write_bytes(whole)


def test_a_newer_format_asks_for_an_upgrade(copy):
    edit_json(copy / "config.json", lambda stored: stored.update(format_version=2))
    with pytest.raises(VlachunkError, match="Upgrade vlachunk"):
        load_policy(copy)


def test_a_provider_with_wrong_results_gives_way_to_the_cpu_in_one_line(export, monkeypatch, caplog):
    class Imprecise(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers, **settings):
            self.asked = [name for name, _ in providers]
            super().__init__(path, options, providers[-1:], **settings)

        def get_providers(self):
            return self.asked

        def run(self, *arguments):
            error = 0.1 * ("CUDAExecutionProvider" in self.asked)
            return [values + np.float32(error) for values in super().run(*arguments)]

    exported = export("act")[1]
    expected = load_policy(exported).predict(observe()).actions
    with pytest.raises(VlachunkError, match="has no cuda"):
        load_policy(exported, device="cuda")
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    monkeypatch.setattr(onnxruntime, "InferenceSession", Imprecise)
    assert np.array_equal(load_policy(exported, device="cuda").predict(observe()).actions, expected)
    (line,) = caplog.messages
    assert "runs on the CPU, as cuda failed its check" in line
