"""Devices that are absent here, through the few calls by which torch reports them."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from vlachunk import VlachunkError
from vlachunk.evaluation.workers import on_rays_gpu
from vlachunk.models import devices
from vlachunk.remote.codec import read_pipe


def test_a_gpu_without_kernels_is_passed_over_unless_it_was_asked_for(monkeypatch, caplog):
    ones = torch.ones

    def ones_on_an_old_gpu(size, device):
        if device.type == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available\nCUDA kernel errors might be")
        return ones(size)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones_on_an_old_gpu)
    monkeypatch.setattr(devices, "_failure_on", devices._failure_on.__wrapped__)
    assert devices.resolve_device(None).type == "cpu"
    assert caplog.messages == [
        "Using the CPU, as torch cannot run on cuda: CUDA error: no kernel image is available"
    ]
    with pytest.raises(VlachunkError, match="no kernel image"):
        devices.resolve_device("cuda")


def test_float64_on_a_mac_takes_the_cpu_or_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_failure_on", lambda device: None)
    assert [devices.resolve_device_and_dtype(None, dtype)[0].type for dtype in ("float32", "float64")] == [
        "mps",
        "cpu",
    ]
    with pytest.raises(VlachunkError, match="mps has no float64"):
        devices.resolve_device_and_dtype("mps", "float64")


def test_float32_convolutions_leave_the_callers_setting_as_it_was():
    before = torch.backends.cudnn.conv.fp32_precision
    with devices.float32_convolutions():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee" != before
    assert torch.backends.cudnn.conv.fp32_precision == before


@pytest.mark.parametrize(("allows_tf32", "inside"), [(True, "tf32"), (False, "ieee")])
def test_our_calls_on_cuda_choose_their_precision_and_leave_the_callers(allows_tf32, inside):
    operations = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = [operation.fp32_precision for operation in operations]
    with devices.cuda_precision(torch.device("cuda"), allows_tf32):
        assert [operation.fp32_precision for operation in operations] == [inside] * 2
    assert [operation.fp32_precision for operation in operations] == before


def test_no_graph_is_captured_before_torch_2_15(monkeypatch, caplog):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1+cu128"))
    monkeypatch.setattr(devices, "Pool", lambda device: None)
    assert devices.Graphs(torch.device("cuda")).of(torch.neg)(torch.ones(1)) == -1
    assert "before 2.15" in caplog.text


def test_a_worker_does_not_read_its_pipe_through_descriptor_0():
    program = (
        "import os; from vlachunk.remote.process import connect_to_parent, write_pipe;"
        "messages, replies = connect_to_parent(dict);"
        "write_pipe(replies, {'is_null': os.path.samestat(os.fstat(0), os.stat(os.devnull))});"
        "messages.get()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert next(read_pipe(child.stdout)) == {"is_null": True}


def test_a_ray_worker_asks_for_the_one_gpu_that_it_is_shown():
    policies = {name: {"arguments": {"device": name}} for name in ("cuda:1", "cpu")}
    moved = on_rays_gpu(SimpleNamespace(policies=policies, model_copy=lambda update: update["policies"]))
    assert [policy["arguments"]["device"] for policy in moved.values()] == ["cuda", "cpu"]
