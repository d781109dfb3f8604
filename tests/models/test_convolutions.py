"""Each backend's operations on images, against torch's in float64."""

import math

import pytest
import torch
from cpu import runs_here
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from vlachunk.models.kernels import x86
from vlachunk.models.kernels.backend import ACTIVATIONS, Backend, ConvolutionWeights, GroupNorm
from vlachunk.models.kernels.integers import Int16Backend
from vlachunk.models.kernels.memory import temporary
from vlachunk.policies.diffusion.network import upsampling

SEEDS = st.integers(0, 2**32)
SIDES = st.integers(1, 19)
BATCHES = st.integers(1, 3)
OURS = [(kind, name) for name in runs_here() for kind in (x86.X86Backend, Int16Backend)]
LIMITS = {"float32": 1e-5, "int16": 1e-3}


@pytest.fixture(
    scope="module", params=[(Backend, torch.float32), *OURS], ids=lambda case: f"{case[0].__name__}-{case[1]}"
)
def backend(request):
    kind, setting = request.param
    return kind(setting)


def pairs(least, limit):
    return st.tuples(st.integers(least, limit), st.integers(least, limit))


def assert_close(backend, result, expected):
    assert result.shape == expected.shape
    assert (result - expected).abs().max() <= LIMITS[backend.precision] * expected.abs().max().clamp(min=1)


def assert_convolves(backend, x, weights, has_relu, has_residual):
    bias = None if weights.bias is None else weights.bias.double()
    expected = functional.conv2d(
        x.movedim(3, 1).double(), weights.filters.double(), bias, *weights[3:]
    ).movedim(1, 3)
    residual = torch.randn(expected.shape) if has_residual else None
    expected = expected + residual if has_residual else expected
    convolution = backend.convolution(weights, has_relu)
    assert_close(backend, convolution(x, residual), expected.relu() if has_relu else expected)
    return convolution


def filters(*shape):
    return torch.randn(shape) / math.prod(shape[1:]) ** 0.5


@given(
    SEEDS,
    st.tuples(BATCHES, SIDES, SIDES, st.sampled_from([1, 3, 16, 37, 256, 300])),
    st.sampled_from([1, 6, 32, 70, 530]),
    st.tuples(pairs(1, 4), pairs(1, 3), pairs(0, 3), pairs(1, 2)),
    st.sampled_from([1, 10**6]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_convolution(backend, seed, shape, outputs, geometry, pixels, extras):
    torch.manual_seed(seed)
    kernel, stride, padding, dilation = geometry
    assume(
        all(shape[1 + axis] + 2 * padding[axis] > dilation[axis] * (kernel[axis] - 1) for axis in range(2))
    )
    has_bias, has_relu, has_residual = extras
    bias = torch.randn(outputs) if has_bias else None
    weights = ConvolutionWeights(filters(outputs, shape[3], *kernel), bias, pixels, stride, padding, dilation)
    assert_convolves(backend, torch.randn(shape), weights, has_relu, has_residual)


@settings(max_examples=25)
@given(
    SEEDS,
    BATCHES,
    st.integers(1, 45),
    SIDES,
    st.sampled_from([(32, 32), (64, 160), (160, 128)]),
    st.booleans(),
)
def test_winograds_3x3_on_any_size_of_image(backend, seed, batch, height, width, channels, extras):
    torch.manual_seed(seed)
    weights = ConvolutionWeights(filters(*channels, 3, 3), torch.randn(channels[0]), 10**6, padding=(1, 1))
    convolution = assert_convolves(
        backend, torch.randn(batch, height, width, channels[1]), weights, extras, extras
    )
    assert isinstance(convolution, x86.Winograd2d) == isinstance(backend, x86.X86Backend)


@settings(max_examples=25)
@given(
    SEEDS,
    BATCHES,
    st.integers(1, 2),
    st.integers(1, 40),
    st.sampled_from([(6, 256), (600, 512)]),
    st.booleans(),
)
def test_winograds_kernel_of_5_on_any_length_of_sequence(
    backend, seed, batch, height, rows, channels, extras
):
    torch.manual_seed(seed)
    weights = ConvolutionWeights(filters(*channels, 1, 5), torch.randn(channels[0]), 10**6, padding=(0, 2))
    convolution = assert_convolves(
        backend, torch.randn(batch, height, rows, channels[1]), weights, extras, extras
    )
    assert isinstance(convolution, x86.Winograd1d) == isinstance(backend, x86.X86Backend)


@given(SEEDS, BATCHES, SIDES, st.sampled_from([3, 32, 256]))
def test_upsampling_is_the_transposed_convolution(backend, seed, batch, rows, channels):
    torch.manual_seed(seed)
    x, weight, bias = (
        torch.randn(batch, 1, rows, channels),
        filters(channels, channels, 4),
        torch.randn(channels),
    )
    expected = functional.conv_transpose1d(x[:, 0].mT.double(), weight.double(), bias.double(), 2, 1).mT[
        :, None
    ]
    assert_close(backend, upsampling(backend, weight, bias, rows)(x), expected)


@given(
    SEEDS,
    st.tuples(BATCHES, st.integers(2, 9), SIDES),
    st.sampled_from([(2, 6), (8, 16), (4, 64), (8, 512)]),
    st.sampled_from([None, "relu", "mish"]),
    st.sampled_from(["plain", "residual before", "film", "residual after"]),
)
def test_group_norm_with_all_that_it_fuses(backend, seed, shape, grouping, activation, form):
    torch.manual_seed(seed)
    groups, channels = grouping
    x, other = torch.randn(2, *shape, channels)
    x += 3
    gain, bias = torch.randn(2, channels) * 10  # wide enough for both of Mish's tails
    scale, shift = torch.randn(shape[0], 1, 1, 2 * channels).chunk(2, dim=3)
    fused = {
        "residual before": {"residual": other},
        "film": {"scale": scale, "shift": shift},
        "residual after": {"shift": other},
    }.get(form, {})
    normed = functional.group_norm(
        x.movedim(3, 1).double(), groups, gain.double(), bias.double(), 1e-3
    ).movedim(1, 3)
    expected = ACTIVATIONS[activation](normed + fused.get("residual", 0)) * fused.get("scale", 1) + fused.get(
        "shift", 0
    )
    result = backend.group_norm(x, GroupNorm(groups, 1e-3, gain, bias), activation, **fused)
    assert (result - expected).abs().max() <= 2e-5 * expected.abs().max()


@given(SEEDS, BATCHES, SIDES, SIDES, st.sampled_from([5, 64]))
def test_max_pool(backend, seed, batch, height, width, channels):
    torch.manual_seed(seed)
    x = torch.randn(batch, height, width, channels)
    x.view(-1)[seed % x.numel()] = math.nan
    expected = functional.max_pool2d(x.movedim(3, 1), 3, 2, 1).movedim(1, 3)
    torch.testing.assert_close(backend.max_pool(x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kernel", [(1, 1), (3, 3), (1, 5)])
def test_relu_does_not_hide_nan_and_threads_do_not_change_a_bit(backend, kernel):
    x = torch.randn(2, 9, 14, 256)
    x[0, 4, 7, 3] = math.nan
    padding = kernel[0] // 2, kernel[1] // 2
    convolution = backend.convolution(
        ConvolutionWeights(filters(192, 256, *kernel), None, 10**6, padding=padding), True
    )
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7) if isinstance(backend, x86.X86Backend) else (1,):
            torch.set_num_threads(threads)
            results.append(convolution(x))
    finally:
        torch.set_num_threads(before)
    assert results[0][0, 4, 7].isnan().all() and results[0][1].isfinite().all()
    assert all(torch.equal(result[1], results[0][1]) for result in results)


def test_an_image_that_is_smaller_than_the_kernel_is_an_error(backend):
    with pytest.raises(RuntimeError):
        backend.convolution(ConvolutionWeights(filters(4, 3, 5, 5), None, 100))(torch.zeros(1, 3, 3, 3))


def test_memory_is_used_again_only_once_its_last_view_is_gone():
    first = temporary(1000, 1000)
    address, row = first.data_ptr(), first[3]
    del first
    second = temporary(1000, 1000)
    assert second.data_ptr() != address
    del row
    assert temporary(1000, 1000).data_ptr() == address
