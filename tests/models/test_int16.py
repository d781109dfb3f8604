"""The int16 kernels against float64, in every instruction set that this CPU has."""

import math
import platform
import time

import pytest
import torch
from cpu import needs_kernels, runs_here
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import gelu, scaled_dot_product_attention, silu

from vlachunk.models.kernels import choice, library
from vlachunk.models.kernels.backend import Backend, LayerWeights, Norm, Rotation
from vlachunk.models.kernels.integers import Int16Backend

CPU = torch.device("cpu")
SEEDS = st.integers(0, 2**32)
ROWS = st.one_of(st.integers(1, 30), st.sampled_from([50, 97, 200]))
WIDTHS = st.one_of(st.integers(1, 70), st.sampled_from([255, 256, 257, 513, 720]))
KINDS = st.sampled_from(["normal", "outliers", "zero rows", "equal", "one value", "any scale"])
# Of the two vectors' lengths. Each of a block's 256 values is off by half a step at most.
WORST_ERROR = 8 / 32750 + 8 / 32760


@pytest.fixture(scope="module", params=library.INSTRUCTION_SETS)
def kernels(request):
    if request.param not in runs_here():
        pytest.skip(f"needs {request.param}")
    return Int16Backend(request.param)


def matrix(kind, rows, width):
    values = torch.randn(rows, width)
    if kind == "outliers":
        return values * torch.where(torch.rand(rows, width) < 0.01, 3000, 1)
    if kind == "zero rows":
        return values * (torch.rand(rows, 1) < 0.5)
    if kind == "equal":  # two such rows have the largest sum that there is
        return values[:, :1].repeat(1, width)
    if kind == "one value":
        return values * (torch.arange(width) == width // 2)
    return values * 10 ** torch.empty(rows, 1).uniform_(-15, 15) if kind == "any scale" else values


def apart(result, expected):
    return float((result - expected).norm() / expected.norm().clamp(min=1e-30))


@given(SEEDS, ROWS, WIDTHS, WIDTHS, KINDS, KINDS, st.sampled_from([torch.float32, torch.bfloat16]))
def test_no_sum_overflows_or_is_off_by_more_than_rounding(
    kernels, seed, rows, depth, columns, left, right, dtype
):
    torch.manual_seed(seed)
    x = matrix(left, rows, depth).double()
    weight = matrix(right, columns, depth).to(dtype)
    result = kernels.linear(LayerWeights([weight], None, rows))(x.float())
    lengths = x.norm(dim=1)[:, None] * weight.double().norm(dim=1)
    assert ((result - x @ weight.double().T).abs() <= WORST_ERROR * lengths).all()


@pytest.mark.parametrize(("left", "right"), [(3e38, 1e-25), (1e-25, 3e30), (1e-30, 1e10), (-1e19, 1e10)])
def test_values_at_the_ends_of_float32_keep_their_precision(kernels, left, right):
    result = kernels.linear(LayerWeights([torch.full((3, 600), right)], None, 2))(torch.full((2, 600), left))
    assert torch.allclose(result.double(), torch.tensor(600 * left * right).double(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", ["normal", "outliers"])
@pytest.mark.parametrize("depth", [720, 16384])
def test_a_product_is_several_times_closer_than_in_bfloat16(kernels, kind, depth):
    torch.manual_seed(0)
    x = matrix(kind, 20, depth)
    weight = torch.randn(64, depth).bfloat16()
    expected = x.double() @ weight.double().T
    ours = apart(kernels.linear(LayerWeights([weight], None, 20))(x), expected)
    assert 5 * ours < apart(x.bfloat16() @ weight.T, expected)


@given(SEEDS, ROWS, WIDTHS, WIDTHS, st.sampled_from([math.nan, math.inf, -math.inf]))
def test_nan_and_infinity_spoil_their_own_row_or_column_and_no_other(
    kernels, seed, rows, depth, columns, bad
):
    torch.manual_seed(seed)
    x = torch.randn(rows, depth)
    weight = torch.randn(columns, depth)
    x[seed % rows, seed % depth] = weight[seed % columns, seed // 7 % depth] = bad
    result = kernels.linear(LayerWeights([weight], None, rows))(x)
    assert torch.equal(result.isfinite(), (x.double() @ weight.double().T).isfinite())


@given(
    SEEDS, ROWS, WIDTHS, WIDTHS, st.integers(1, 2), st.booleans(), st.sampled_from(["layer", "shared", "own"])
)
def test_an_mlp_with_its_norm_biases_and_residual(kernels, seed, rows, width, hidden, count, is_silu, form):
    torch.manual_seed(seed)
    width += 4
    x = matrix("outliers", rows, width)
    gain, shift, gate = torch.randn(3, rows, width) if form == "own" else torch.randn(3, width)
    norm = Norm(1e-6, gain, shift, None, True) if form == "layer" else Norm(1e-6, gain, shift, gate)
    ups = torch.randn(count, hidden, width) * 3 / width**0.5
    biases = torch.randn(count, hidden)
    down = torch.randn(width, hidden)
    bias = torch.randn(width)

    wide = Norm(*(value.double() if torch.is_tensor(value) else value for value in norm))
    first, *second = wide(x.double()) @ ups.double().mT + biases[:, None]
    activated = (silu(first) if is_silu else gelu(first, approximate="tanh")) * math.prod(second)
    expected = (activated @ down.double().T + bias) * (1 if norm.gate is None else norm.gate)

    up = kernels.activated(
        LayerWeights(list(ups), list(biases), rows), "silu" if is_silu else "gelu_pytorch_tanh"
    )
    added = torch.zeros(rows, width) + 0.5
    operand = up(kernels.norm(x, norm))
    kernels.add_and_norm(added, kernels.linear(LayerWeights([down], [bias], rows)), operand, norm, norm)
    assert apart(added - 0.5, expected) < 2e-3


@given(
    SEEDS,
    ROWS,
    st.one_of(st.integers(1, 70), st.sampled_from([256, 257, 700])),
    st.sampled_from([1, 8, 12, 64, 72, 256, 260]),
    st.sampled_from([0.0, 1.0, 8.0]),
    st.sampled_from(["none", "shared", "own"]),
)
def test_attention_from_even_to_sharp_with_any_mask(kernels, seed, rows, tokens, size, sharpness, mask):
    torch.manual_seed(seed)
    queries = torch.randn(2, rows, 3, size).transpose(1, 2) * sharpness
    keys, values = torch.randn(2, 2, 3, tokens + 3, size)[:, :, :, :tokens]
    is_hidden = torch.rand(2, 1, rows if mask == "own" else 1, tokens) < 0.5
    is_hidden[..., :256] |= seed % 2 == 0  # a whole block of them
    is_hidden[..., -1] = False
    bias = None if mask == "none" else is_hidden * (torch.finfo(torch.float32).min / 2)
    wide = (None if tensor is None else tensor.double() for tensor in (queries, keys, values, bias))
    expected = scaled_dot_product_attention(*wide).transpose(1, 2)
    assert apart(kernels.attend(queries, keys, values, bias), expected) < 3e-3


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("spoilt", range(3))
def test_attention_does_not_hide_nan_or_infinity(kernels, bad, spoilt):
    inputs = torch.randn(3, 1, 2, 300, 16)
    inputs[spoilt, 0, 0, 7, 3] = bad
    result = kernels.attend(*inputs, None)
    assert not result[0, 7, 0, 3].isfinite()
    assert result[0, :, 1].isfinite().all()


@given(SEEDS, ROWS, st.integers(0, 5), st.integers(0, 2), st.sampled_from([2, 12, 64]))
def test_rotation_writes_keys_and_values_in_their_place(kernels, seed, rows, query_heads, key_heads, size):
    torch.manual_seed(seed)
    projected = torch.randn(2, rows, max(1, query_heads + 2 * key_heads), size)
    rotation = Rotation.at(torch.randint(500, (2, rows)), torch.rand(size // 2))
    results = []
    for backend in (kernels, Backend(torch.float32)):
        memory = torch.zeros(2, 2, key_heads, rows + 3, size)
        results.append(
            (backend.rotate(projected, rotation, memory[:, :, :, 3:] if key_heads else None), memory)
        )
    torch.testing.assert_close(*results)


def test_the_number_of_threads_does_not_change_a_bit(kernels):
    layer = choice.trial_layer(kernels, CPU, 97)
    before = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(layer())
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)
    assert torch.tensor(1e-40) * 1 > 0  # the thread still has its subnormal numbers


@pytest.mark.slow
@needs_kernels
@pytest.mark.parametrize("name", library.INSTRUCTION_SETS)
def test_every_instruction_set_compiles(name):
    assert library.compile_library(name).startswith(b"\x7fELF")


@pytest.fixture
def choose(monkeypatch):
    """As a new process would, on a CPU that is slow in bfloat16."""
    monkeypatch.setattr(choice, "has_fast_bfloat16", lambda device: False)

    def choose(stored=torch.bfloat16, asked=None):
        choice._cpu_times_s.cache_clear()
        return choice.choose_backend(CPU, stored, asked).name

    yield choose
    choice._cpu_times_s.cache_clear()


@needs_kernels
def test_int16_is_the_default_and_float32_is_kept_where_it_is_asked_for(choose):
    assert choose(asked=torch.float32) == choose(torch.float32, torch.float32) == "float32"
    assert choose(torch.float32).startswith("int16")
    assert choose(torch.float32) == choose() == choose(torch.float32, torch.bfloat16)


@needs_kernels
def test_the_fastest_is_measured_once_and_may_be_torchs(choose, monkeypatch, request):
    choose()  # compiled into the run's own cache
    request.getfixturevalue("empty_cache")
    measured = []

    def times_s(candidates):
        measured.append(list(candidates))
        return {name: 1.0 if name == "bfloat16" else 2.0 for name in candidates}

    monkeypatch.setattr(choice, "_measure", times_s)
    monkeypatch.setattr(choice, "has_fast_bfloat16", lambda device: True)
    assert [choose(), choose(), len(measured)] == ["bfloat16", "bfloat16", 1]
    assert choose(torch.float32).startswith("int16")  # as bfloat16 is coarser than TF32


@pytest.mark.slow
@needs_kernels
def test_time_that_goes_to_other_processes_does_not_count_against_a_backend():
    class Interrupted(Int16Backend):
        def rotate(self, *arguments):
            time.sleep(0.1)
            return super().rotate(*arguments)

    class Slower(Int16Backend):
        def project(self, *arguments):
            return [Int16Backend.project(self, *arguments) for _ in range(6)][-1]

    times_s = choice._measure({kind.__name__: kind("AVX2") for kind in (Interrupted, Slower)})
    assert min(times_s, key=times_s.get) == "Interrupted"


@needs_kernels
def test_a_build_is_not_shared_with_another_compiler_or_one_that_targets_another_cpu(tmp_path, monkeypatch):
    compiler = tmp_path / "cc"
    keys = [library.build_key("AVX2")]
    monkeypatch.setenv("CC", str(compiler))
    for target in ("haswell", "haswell", "skylake-avx512"):  # as -march=native does on different machines
        compiler.write_text(f'#!/bin/sh\nexec cc -march={target} "$@"\n')
        compiler.chmod(0o755)
        keys.append(library.build_key("AVX2"))
    assert keys[0] != keys[1] == keys[2] != keys[3]


@needs_kernels
def test_kernels_that_give_wrong_results_are_not_used(choose, monkeypatch, request, caplog):
    choose()
    request.getfixturevalue("empty_cache")
    monkeypatch.setattr(Int16Backend, "attend", lambda self, queries, *_: queries.transpose(1, 2))
    assert choose() == "float32"
    assert "their results are wrong" in caplog.text


@needs_kernels
@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-cc", "need a C compiler"), ("false", "not compile")]
)
def test_without_a_compiler_torch_runs_and_one_line_says_why(
    compiler, cause, choose, empty_cache, monkeypatch, caplog
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr("vlachunk.models.kernels.x86.load_library", library.load_library.__wrapped__)
    assert choose() == choice.choose_backend(CPU, torch.bfloat16, None).name == "float32"
    (line,) = caplog.messages
    assert cause in line


def test_on_another_architecture_torch_runs_and_one_line_says_why(choose, monkeypatch, caplog):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert choose() == "float32"
    (line,) = caplog.messages
    assert "aarch64" in line
