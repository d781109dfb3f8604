"""CUDA's path with torch and Triton alone. Without a GPU, the fused kernels run in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from launches import Launches

from vlachunk.bench.pass_cost import count_host_waits
from vlachunk.bench.random_flow import SIZES, RandomFlow, Stack
from vlachunk.models.kernels import choice
from vlachunk.models.kernels.backend import Backend, Norm, Rotation
from vlachunk.policies.flow.engine import Camera, FlowEngine, FlowRequest
from vlachunk.policies.flow.network import Heads, NoisyRows

triton = pytest.importorskip("triton")
fused = pytest.importorskip("vlachunk.models.kernels.fused")

IS_INTERPRETED = "TRITON_INTERPRET" in os.environ  # which Triton reads as it is imported
DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda")
runs_triton = pytest.mark.filterwarnings("default") if IS_INTERPRETED else pytest.mark.cuda
# The interpreter cuts bfloat16 short where a GPU rounds it.
in_both_precisions = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)]
)


def random(*shape):
    return torch.randn(shape, device=DEVICE)


def assert_same(run, dtype, tolerance):
    results = []
    for kernels in (fused.TritonBackend(dtype), Backend(dtype)):
        torch.manual_seed(0)
        results.append(run(kernels))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def request(batch=1, steps=10, pixels=(480, 640)):
    """With padded words, and an image that the second request lacks."""
    torch.manual_seed(1)
    frames = torch.randint(256, (2, batch, 3, *pixels), dtype=torch.uint8)
    cameras = [
        Camera(frames[0], torch.ones(batch, dtype=torch.bool)),
        Camera(frames[1], torch.arange(batch) < 1),
    ]
    words = torch.arange(13 * batch).view(batch, 13)
    rows = NoisyRows(torch.randn(batch, 5, 32), torch.zeros(batch, 5, 32), torch.zeros(batch, 5, steps), None)
    return FlowRequest(cameras, words, words < 20, torch.randn(batch, 32), rows)


def tiny_chunk(name, kernels, fixed_shapes=False):
    stack = Stack(2, 24, 40)
    sizes = replace(SIZES[name], vision=stack, backbone=stack, expert=stack, vision_heads=2, max_words=13)
    sizes = replace(sizes, image=sizes.patch * sizes.merge, heads=Heads(4, 2, 12))
    torch.manual_seed(0)
    engine = FlowEngine(RandomFlow(sizes, DEVICE, kernels).network(), DEVICE, fixed_shapes)
    return engine, lambda: next(engine.sample(request(2, steps=2, pixels=(12, 16))))


@pytest.mark.slow
@pytest.mark.skipif(IS_INTERPRETED, reason="this is that run")
def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-n0", "-q", "-k", "as_torch_does", __file__]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


@runs_triton
@in_both_precisions
@pytest.mark.parametrize("form", ["rms", "layer", "adaptive", "by row"])
def test_it_adds_and_norms_as_torch_does(form, dtype, tolerance):
    def run(kernels):
        x = random(5, 72) + 3
        gain, shift, gate = random(5, 3, 72).unbind(1) if form == "by row" else random(3, 72)
        norms = {"rms": Norm(1e-6, gain), "layer": Norm(1e-6, gain, shift, is_centred=True)}
        norm = norms.get(form, Norm(1e-6, gain, shift, gate))
        return (
            kernels.norm(x, norm),
            kernels.add_and_norm(x, torch.neg, random(5, 72).to(dtype), norm, norm),
            x,
        )

    assert_same(run, dtype, tolerance)


@runs_triton
@in_both_precisions
@pytest.mark.parametrize(("query_heads", "key_heads"), [(4, 2), (3, 0), (0, 1)])
def test_it_rotates_and_writes_the_memory_as_torch_does(query_heads, key_heads, dtype, tolerance):
    def run(kernels):
        projected = random(2, 3, query_heads + 2 * key_heads, 12).to(dtype)
        memory = random(2, 2, key_heads, 7, 12).to(dtype)
        rotation = Rotation.at(random(2, 3), random(6))
        return kernels.rotate(projected, rotation, memory[:, :, :, 4:] if key_heads else None), memory

    assert_same(run, dtype, tolerance)


@runs_triton
@in_both_precisions
@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
def test_it_gates_as_torch_does(activation, dtype, tolerance):
    assert_same(
        lambda kernels: kernels.gate((3 * random(3, 2 * 1100)).to(dtype), activation), dtype, tolerance
    )


@runs_triton
@pytest.mark.parametrize("name", SIZES)
def test_it_samples_a_chunk_as_torch_does(name):
    assert_same(lambda kernels: tiny_chunk(name, kernels)[1](), torch.float32, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_each_kernel_compiles_for_an_h100(dtype, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = dict.fromkeys(("update", "out", "projected", "queries", "kv_cache", "both"), f"*{dtype}")
    types |= dict.fromkeys(("x", "gate", "gain", "shift", "cos", "sin"), "*fp32") | {"eps": "fp32"}
    norm = {"width": 720, "block": 1024}
    for kernel, constants in [
        (fused.norm_kernel, norm | {"is_centred": True}),
        (fused.norm_kernel, norm | {"is_centred": False, "update": None, "gate": None, "shift": None}),
        (fused.rotate_kernel, {"query_heads": 15, "key_heads": 5, "size": 64, "block": 64}),
        (fused.rotate_kernel, {"query_heads": 15, "key_heads": 0, "size": 64, "block": 64}),
        (fused.gate_kernel, {"hidden": 2048, "is_silu": True, "block": 1024}),
        (fused.gate_kernel, {"hidden": 4096, "is_silu": False, "block": 1024}),
    ]:
        signature = {
            name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names
        }
        compiled = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32))
        assert compiled.asm["cubin"]


def test_a_smolvla_chunk_is_under_2000_launches(monkeypatch):
    meta = torch.device("meta")
    launches = Launches()
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())
    for name in ("norm_kernel", "rotate_kernel", "gate_kernel"):
        monkeypatch.setattr(fused, name, launches)
    engine = FlowEngine(
        RandomFlow(SIZES["smolvla"], meta, fused.TritonBackend(torch.bfloat16)).network(), meta, False
    )
    with launches:
        next(engine.sample(request()))
    assert 9 * 16 * 10 < launches.count <= 2000


def test_if_triton_fails_torch_runs_and_one_line_says_why(monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler\nand more")

    monkeypatch.setattr(choice, "require_correct", fail)
    assert choice._torch_backend.__wrapped__(torch.device("cuda"), torch.bfloat16).name == "bfloat16"
    (line,) = caplog.messages
    assert line.endswith("Failed to find C compiler.")


@pytest.mark.cuda
@pytest.mark.parametrize("name", SIZES)
def test_the_chosen_kernels_are_fused_and_replay_in_graphs_with_no_wait(name):
    kernels = choice.choose_backend(DEVICE, torch.float32, None)
    engine, chunk = tiny_chunk(name, kernels, fixed_shapes=True)
    torch.testing.assert_close(chunk(), tiny_chunk(name, Backend(torch.float32))[1](), rtol=1e-3, atol=1e-3)
    assert (kernels.name, engine.graphs.failed, count_host_waits(chunk)) == ("float32 (Triton)", False, 0)


@pytest.mark.cuda
def test_noise_can_be_drawn_after_a_failed_capture():
    """In a process of its own, which a failed capture may leave unfit for other tests."""
    program = """
import torch
from vlachunk.models.devices import Graphs

graphs = Graphs(torch.device("cuda"))
assert graphs.of(lambda x: x * x.sum().item())(torch.ones(2, device="cuda")).tolist() == [2, 2]
assert graphs.failed and torch.randn(2, device="cuda").isfinite().all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
