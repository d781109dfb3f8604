import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vlachunk.models import linear
from vlachunk.models.linear import KERNELS, Dense, Half, Packed, make_linear

KINDS = dict(zip(KERNELS, (Half, Packed, Dense), strict=True))


def published_weight(scale=1.0):
    return (torch.randn(520, 512, generator=torch.Generator().manual_seed(0)) * scale).bfloat16().float()


def require(kernel):
    if kernel != "dense" and not linear._works(KINDS[kernel]):
        pytest.skip(f"this build of torch has no {kernel} kernel")


@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=15)
@given(st.integers(1, 40), st.sampled_from([1e-9, 0.02, 1e6]), st.booleans())
def test_every_kernel_is_as_precise_as_float32(kernel, tokens, scale, extras):
    require(kernel)
    torch.manual_seed(tokens)
    weight, x, residual = published_weight(scale), torch.randn(tokens, 512), torch.randn(tokens, 520) * scale
    gain, bias = (torch.rand(512) + 0.5, torch.randn(520) * scale) if extras else (None, None)
    layer = make_linear(weight, gain, bias, torch.float32, kernel=kernel)
    expected = (x.double() * gain) @ weight.double().T + bias if extras else x.double() @ weight.double().T
    assert type(layer) is KINDS[kernel]
    # Inputs rounded to float16 would be off by a hundred times this.
    torch.testing.assert_close(layer(x).double(), expected, atol=2e-4 * scale, rtol=0)
    torch.testing.assert_close(
        layer.add_to(residual, x).double(), expected + residual, atol=2e-4 * scale, rtol=0
    )


@pytest.mark.parametrize("rows", [8, 1024])
def test_a_product_with_its_gelu_is_the_tanh_one(rows):
    torch.manual_seed(rows)
    weight, bias, x = published_weight(0.05), torch.randn(520), torch.randn(rows, 512)
    expected = torch.nn.functional.gelu(x.double() @ weight.double().T + bias, approximate="tanh")
    for layer in (make_linear(weight, None, bias, torch.float32, rows), linear.Stored(weight, bias)):
        # The other GELU, by erf, is up to 5e-4 away.
        torch.testing.assert_close(layer.then_gelu(x).double(), expected, atol=2e-5, rtol=0)


def test_weights_that_two_bytes_cannot_hold_are_not_rounded():
    require("packed")
    weight = published_weight()
    weight[519, 3] = 1 + 2**-20
    layer = make_linear(weight, None, None, torch.float32)
    assert type(layer) is Packed
    assert layer(torch.eye(512)[3:4])[0, 519] == weight[519, 3]


@pytest.mark.parametrize(("broken", "kernel"), [([Half], "packed"), ([Half, Packed], "dense")])
def test_a_kernel_that_torch_lacks_falls_back(monkeypatch, broken, kernel):
    require(kernel)

    def refuse(*_):
        raise RuntimeError("no such operator")

    monkeypatch.setattr(linear, "_works", linear._works.__wrapped__)
    for kind in broken:
        monkeypatch.setattr(kind, "__init__", refuse)
    assert type(make_linear(published_weight(), None, None, torch.float32)) is KINDS[kernel]


def test_small_matrices_and_other_precisions_stay_dense():
    assert type(make_linear(published_weight()[:64], None, None, torch.float32)) is Dense
    assert type(make_linear(published_weight().double(), None, None, torch.float64)) is Dense
