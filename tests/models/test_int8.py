"""The int8 kernels against float64. Without VNNI, slower instructions give the same sums."""

import math

import pytest
import torch
from cpu import needs_kernels, runs_here
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import hadamard
from torch.nn.functional import conv2d, pad, silu

from vlachunk.models.kernels import choice, library
from vlachunk.models.kernels.backend import ConvolutionWeights, LayerWeights, Norm
from vlachunk.models.kernels.integers import Int8Backend

CPU = torch.device("cpu")
SEEDS = st.integers(0, 2**32)
ROWS = st.one_of(st.integers(1, 30), st.sampled_from([50, 97]))
WIDTHS = st.one_of(st.integers(1, 70), st.sampled_from([255, 256, 257, 513, 720]))
KINDS = st.sampled_from(["normal", "outliers", "zero rows", "equal", "one value", "extreme", "any scale"])
SIGNS = torch.tensor([(-1.0) ** (place & place >> 3).bit_count() for place in range(64)])
ROTATION = SIGNS[:, None].double() * torch.from_numpy(hadamard(64)) / 8


@pytest.fixture(scope="module", params=library.INSTRUCTION_SETS)
def kernels(request):
    if request.param not in runs_here():
        pytest.skip(f"needs {request.param}")
    return Int8Backend(request.param)


def matrix(kind, rows, width):
    values = torch.randn(rows, width)
    if kind == "outliers":
        return values * torch.where(torch.rand(rows, width) < 0.01, 3000, 1)
    if kind == "zero rows":
        return values * (torch.rand(rows, 1) < 0.5)
    if kind == "equal":
        return values[:, :1].repeat(1, width)
    if kind == "one value":
        return values * (torch.arange(width) == width // 2)
    if (
        kind == "extreme"
    ):  # all are rotated to 127 or all to -127, which gives the largest sums that there are
        return values[:, :1] * (torch.arange(width) % 64 == 0)
    return values * 10 ** torch.empty(rows, 1).uniform_(-15, 15) if kind == "any scale" else values


def rotated_blocks(values):
    """Return float64 [rows, blocks, 256]."""
    padded = pad(values.double(), (0, -values.shape[1] % 256))
    return (padded.unflatten(1, (-1, 64)) @ ROTATION).view(len(values), -1, 256)


def apart(result, expected):
    return float((result - expected).norm() / expected.norm())


@pytest.mark.slow
@given(SEEDS, ROWS, WIDTHS, WIDTHS, KINDS, KINDS, st.sampled_from([torch.float32, torch.bfloat16]))
def test_no_sum_overflows_saturates_or_is_off_by_more_than_rounding(
    kernels, seed, rows, depth, columns, left, right, dtype
):
    torch.manual_seed(seed)
    x = matrix(left, rows, depth)
    weight = matrix(right, columns, depth).to(dtype)
    result = kernels.linear(LayerWeights([weight], None, rows))(x)
    sizes = [rotated_blocks(values).abs() for values in (x, weight)]
    x_error, weight_error = (size.amax(2) / 127 * 0.501 for size in sizes)  # half a step, for each value
    x_sum, weight_sum = (size.sum(2) for size in sizes)
    worst = x_error @ weight_sum.T + x_sum @ weight_error.T + 256 * x_error @ weight_error.T
    assert ((result - x.double() @ weight.double().T).abs() <= worst).all()


@pytest.mark.parametrize(("left", "right"), [(1, 1), (-1, 1), (1, -1), (3e38, 1e-25), (1e-25, -3e30)])
def test_the_largest_sums_are_exact(kernels, left, right):
    first_of_each_group = (torch.arange(768) % 64 == 0).float().expand(13, -1)
    result = kernels.linear(LayerWeights([right * first_of_each_group], None, 13))(left * first_of_each_group)
    assert torch.allclose(result, torch.tensor(12.0 * left * right), rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", ["normal", "outliers", "equal"])
def test_an_outlier_costs_the_other_values_little(kernels, kind):
    torch.manual_seed(0)
    x = matrix(kind, 50, 720)
    weight = torch.randn(64, 720)
    assert apart(kernels.linear(LayerWeights([weight], None, 50))(x), x.double() @ weight.double().T) < 0.011


@given(SEEDS, ROWS, WIDTHS, WIDTHS, st.sampled_from([math.nan, math.inf, -math.inf]))
def test_nan_and_infinity_spoil_their_own_row_or_column_only(kernels, seed, rows, depth, columns, bad):
    torch.manual_seed(seed)
    x = torch.randn(rows, depth)
    weight = torch.randn(columns, depth)
    x[seed % rows, seed % depth] = weight[seed % columns, seed // 7 % depth] = bad
    result = kernels.linear(LayerWeights([weight], None, rows))(x)
    assert torch.equal(result.isfinite(), (x.double() @ weight.double().T).isfinite())


@given(SEEDS, st.integers(8, 30), WIDTHS, WIDTHS, st.integers(1, 2))
def test_an_mlp_with_its_norm_and_residual(kernels, seed, rows, width, hidden, count):
    torch.manual_seed(seed)
    width += 16
    hidden += 8
    x = torch.randn(rows, width)
    norm = Norm(1e-6, torch.randn(width))
    ups = torch.randn(count, hidden, width) / width**0.5
    down = torch.randn(width, hidden)
    first, *second = norm(x) @ ups.mT
    added = x.clone()
    operand = kernels.activated(LayerWeights(list(ups), None, rows), "silu")(kernels.norm(x, norm))
    kernels.add_and_norm(added, kernels.linear(LayerWeights([down], None, rows)), operand, norm, norm)
    assert apart(added - x, (silu(first) * math.prod(second)) @ down.T) < 0.03


@pytest.mark.parametrize(
    ("inputs", "kernel", "width"), [(40, (3, 3), 9), (256, (1, 5), 4), (256, (1, 5), 64)]
)
def test_a_wide_convolution(kernels, inputs, kernel, width):
    torch.manual_seed(0)
    x = torch.randn(2, inputs, kernel[0], width)
    filters = torch.randn(272, inputs, *kernel)
    padding = kernel[0] // 2, kernel[1] // 2
    convolve = kernels.convolution(ConvolutionWeights(filters, None, 2 * width, padding=padding))
    assert 1e-3 < apart(convolve(x.movedim(1, 3)).movedim(3, 1), conv2d(x, filters, padding=padding)) < 0.011


@needs_kernels
@pytest.mark.parametrize("name", ["AVX2 VNNI", "AVX-512 VNNI"])
@pytest.mark.slow
def test_the_vnni_kernels_compile(name):
    assert library.compile_library(name, is_int8=True).startswith(b"\x7fELF")


@needs_kernels
def test_a_cpu_without_vnni_runs_int16_and_says_so_once(monkeypatch, caplog):
    monkeypatch.delenv("VLACHUNK_FORCE_INT8", raising=False)
    monkeypatch.setattr(choice, "_cpu_times_s", lambda: {"AVX2": 1.0})
    choice._warn_of_no_int8.cache_clear()
    for _ in range(2):
        assert choice.choose_backend(CPU, torch.float32, torch.int8).name == "int16 (AVX2)"
    assert caplog.messages == ["int16 runs in place of int8, as this CPU has no VNNI instructions."]
