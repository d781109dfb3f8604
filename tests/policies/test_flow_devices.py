"""What a GPU needs of the flow engine. All but the `cuda` tests prove it without one."""

from dataclasses import replace

import pytest
import torch
from tiny_flow import KINDS, TASK, apart, observe, seeded
from tiny_lerobot import Reference
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vlachunk import load_policy
from vlachunk.bench.pass_cost import count_host_waits
from vlachunk.bench.random_flow import SIZES, RandomFlow
from vlachunk.models import devices as graphs
from vlachunk.models.kernels.backend import Backend
from vlachunk.policies.flow.draft import make_auditor
from vlachunk.policies.flow.engine import Camera, FlowEngine, FlowRequest
from vlachunk.policies.flow.network import NoisyRows

CPU, META = torch.device("cpu"), torch.device("meta")


def request_of(model, seed, task=TASK, **sampling):
    return model.adapter.request(model.batch(observe(seed), task), **sampling)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_whole_chunk_is_one_graph_that_replays_on_new_inputs(kind, flows, captures):
    model = load_policy(flows[kind], device="cpu", dtype="float32").session.model
    network, padding = model.engine.network, FlowEngine(model.engine.network, CPU, fixed_shapes=True)

    def chunk(images, prompt, rows):
        context = network.prefill(network.vision(images), prompt)
        return network.expert.integrate(context, rows, [], 0)[0]

    other = request_of(
        model, 1, "Put the big cup on a plate.", inference_delay=2, prev_chunk_left_over=torch.ones(5, 6)
    )
    with torch.no_grad():
        traced = make_fx(chunk)(*padding.inputs(request_of(model, 0)))
        assert apart(traced(*padding.inputs(other)), next(model.engine.sample(other))) < 1e-4


@pytest.mark.slow
def test_no_prompt_or_prefix_needs_a_new_capture_after_the_first_chunk(flows, captures):
    model = load_policy(flows["pi05"], device="cpu", dtype="float32").session.model
    graphed, prefix = FlowEngine(model.engine.network, CPU, fixed_shapes=True), torch.ones(5, 6)
    requests = [
        request_of(model, 0, "Go"),
        request_of(model, 1, inference_delay=2, prev_chunk_left_over=prefix),
    ]
    assert requests[0].is_word.sum() < 64 < requests[1].is_word.sum()
    first, count = next(graphed.sample(requests[0])), len(captures)
    chunks = [first, next(graphed.sample(requests[1])), next(graphed.sample(requests[0]))]
    assert len(captures) == count > 0
    for chunk, request in zip(chunks, [*requests, requests[0]], strict=True):
        assert apart(chunk, next(model.engine.sample(request))) < 1e-4


def test_a_capture_that_fails_leaves_ordinary_passes_and_one_line(flows, captures, monkeypatch, caplog):
    def capture(*_):
        raise RuntimeError("operation not permitted when stream is capturing\nand more")

    monkeypatch.setattr(graphs, "capture", capture)
    model = load_policy(flows["smolvla"], device="cpu", dtype="float32").session.model
    request = request_of(model, 0)
    chunk = next(FlowEngine(model.engine.network, CPU, fixed_shapes=True).sample(request))
    assert apart(chunk, next(model.engine.sample(request))) < 1e-4
    assert caplog.text.count("ordinary passes run: operation not permitted") == 1


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        places = {
            leaf.device for leaf in tree_leaves((arguments, named)) if torch.is_tensor(leaf) and leaf.ndim
        }
        assert len(places) <= 1, operator
        result = operator(*arguments, **named or {})
        on_device = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.is_meta]
        assert all(tensor.dtype != torch.float64 for tensor in on_device), f"mps has no float64: {operator}"
        return result


@pytest.mark.sweep
@pytest.mark.parametrize("name", SIZES)
def test_at_full_size_nothing_mixes_devices_or_reads_a_value_back(name, monkeypatch):
    """A tensor on the meta device has no values to read."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())
    engine = FlowEngine(
        RandomFlow(SIZES[name], META, Backend(torch.bfloat16)).network(), META, fixed_shapes=False
    )
    camera = Camera(torch.zeros(2, 3, 480, 640, dtype=torch.uint8), torch.tensor([True, False]))
    rows = NoisyRows(*torch.zeros(2, 2, 50, 32), torch.zeros(2, 50, 2), torch.zeros(2, 50, dtype=torch.bool))
    words = torch.arange(18).view(2, 9)
    with OneDevice():
        *_, chunk = engine.sample(FlowRequest([camera] * 2, words, words < 14, torch.zeros(2, 32), rows), 8)
    assert (chunk.shape, chunk.device) == ((2, 50, 32), META)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_graphs_are_captured_and_the_host_waits_once_a_chunk(kind, flows):
    policy, chunks = load_policy(flows[kind], device="cuda", dtype="float32"), []
    committed = policy.predict(observe(), TASK).actions[2:5]
    assert (
        count_host_waits(lambda: chunks.extend(policy.stream(observe(1), TASK, committed)))
        == len(chunks)
        == 1
    )
    assert not policy.session.model.engine.graphs.failed
    expected = seeded(Reference(flows[kind], dtype=torch.float32, device="cuda").chunk, observe(2), "Go")
    assert (
        apart(seeded(policy.predict, observe(2), "Go").actions, expected) < 1e-2
    )  # LeRobot convolves in TF32


def test_a_graph_is_kept_for_each_shape_until_there_are_too_many_and_then_all_go(captures, monkeypatch):
    monkeypatch.setattr(graphs, "_MAX_GRAPHS", 2)
    doubled, counts = graphs.Graphs(CPU).of(lambda x: 2 * x), []
    for size in (1, 2, 1, 3, 1, 3):
        assert doubled(torch.full((size,), 3.0)).tolist() == [6] * size
        counts.append(len(captures))
    assert counts == [1, 2, 2, 3, 4, 4]


def test_every_length_is_prepared_for_with_its_cameras_markers(flows, monkeypatch):
    model, lengths = load_policy(flows["smolvla"], device="cpu").session.model, []
    network = replace(model.engine.network, max_words=59, markers=([1, 2], [3]))
    engine = FlowEngine(network, CPU, fixed_shapes=False)
    engine.prefill = lambda _, prompt: lengths.append(prompt.words.shape[1])
    engine.integrate = lambda *_: None
    request = request_of(model, 0)
    images, _, rows = engine.inputs(request)
    engine._prepare_every_length(request, images, rows)
    assert lengths == [64, 128]  # 59 words, and three markers for each of two cameras


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_drafts_are_audited_in_graphs_that_the_first_chunk_captures(kind, flows, captures):
    model = load_policy(flows[kind], device="cpu", dtype="float32").session.model
    guess = torch.randn(model.config.chunk_size, 6)
    moves = []
    for engine in (model.engine, FlowEngine(model.engine.network, CPU, fixed_shapes=True)):
        auditor = make_auditor(engine, model.target.layout, (0.3, 0.5), 1.0, torch.ones(6))
        engine.prepare_audits(2)
        next(engine.sample(request_of(model, 0)))
        count = len(captures)

        def audit(context, auditor=auditor):
            moves.append(auditor.residuals(context, guess.numpy()))

        assert not list(engine.sample(request_of(model, 1, "Go"), needs_steps=audit))
        assert len(captures) == count
    assert count > 0
    assert apart(*moves) < 1e-4


@pytest.mark.sweep
@pytest.mark.parametrize("name", SIZES)
def test_at_full_size_an_audit_stays_on_the_device(name, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())
    engine = FlowEngine(
        RandomFlow(SIZES[name], META, Backend(torch.bfloat16)).network(), META, fixed_shapes=False
    )
    camera = Camera(torch.zeros(1, 3, 480, 640, dtype=torch.uint8), torch.tensor([True]))
    rows, words = NoisyRows(*torch.zeros(2, 1, 50, 32), torch.zeros(1, 50, 1), None), torch.arange(9)[None]
    request = FlowRequest([camera], words, words < 7, torch.zeros(1, 32), rows)
    endings = []

    def audit(context):
        endings.append(engine.denoise(context, torch.zeros(2, 50, 32), torch.tensor([0.3, 0.5])))

    with OneDevice():
        list(engine.sample(request, needs_steps=audit))
    assert (endings[0].shape, endings[0].device) == ((2, 50, 32), META)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_a_drafted_chunk_on_cuda_is_the_cpus(kind, drafted_flows):
    chunks = []
    for device in ("cpu", "cuda"):
        policy = load_policy(drafted_flows[kind], "relaxed", device=device, dtype="float32")
        chunks.append([policy.predict(observe(seed), TASK) for seed in range(2)][-1])
    assert chunks[1].drafted
    assert not policy.session.model.engine.graphs.failed
    assert apart(chunks[1].actions, chunks[0].actions) < 1e-2
