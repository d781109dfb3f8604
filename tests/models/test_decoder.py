import pytest
import torch
from tiny_llama import llama_pair

from vlachunk import VlachunkError
from vlachunk.models.devices import resolve_device, resolve_dtype
from vlachunk.models.target import LlamaTarget

TOKENS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]


def expected(reference, tokens):
    return reference(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize("key_heads", [1, 2, 4])
# transformers works out its norms and rotations in float32, whatever the model's dtype.
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float64, 2e-5), (torch.float32, 1e-4), (torch.bfloat16, 0.4)]
)
def test_logits_equal_transformers_in_one_pass_or_several(device, key_heads, dtype, error):
    reference, model = llama_pair(key_heads=key_heads, dtype=dtype, device=device)
    for pieces in ([TOKENS], [TOKENS[:5], TOKENS[5:6], TOKENS[6:]], [[token] for token in TOKENS]):
        target = LlamaTarget(model, 1, len(TOKENS))
        logits = torch.cat([target.score([0], [piece], [len(piece)])[0][0] for piece in pieces])
        assert logits.dtype.itemsize >= 4
        torch.testing.assert_close(logits.double().cpu(), expected(reference, TOKENS), atol=error, rtol=0)


def test_uneven_rows_and_rollback_leave_no_trace():
    reference, model = llama_pair()
    target = LlamaTarget(model, 3, len(TOKENS))
    target.score([0, 1, 2], [[*TOKENS[:2], 7, 7, 7], [1], TOKENS[:11]], [1, 1, 1])
    target.rollback(0, 2)
    (last, first), _ = target.score([2, 0], [TOKENS[11:], TOKENS[2:9]], [1, 7])
    torch.testing.assert_close(first, expected(reference, TOKENS)[2:9], atol=2e-5, rtol=0)
    torch.testing.assert_close(last, expected(reference, TOKENS)[11:], atol=2e-5, rtol=0)


def test_the_fixed_shape_pass_is_one_graph_for_every_position():
    reference, model = llama_pair()
    cache, graphs = model.new_cache(1, len(TOKENS)), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    forward = torch.compile(model.forward, backend=backend, fullgraph=True, dynamic=False)
    features = [
        forward(model.embeddings[TOKENS[at : at + 4]][None], torch.arange(at, at + 4)[None], cache)[0]
        for at in (0, 4, 8)
    ]
    assert len(graphs) == 1
    torch.testing.assert_close(
        model.logits(torch.cat(features)), expected(reference, TOKENS), atol=2e-5, rtol=0
    )


def test_a_full_cache_is_refused():
    with pytest.raises(VlachunkError, match="12 tokens does not fit a cache of 4"):
        LlamaTarget(llama_pair()[1], 1, 4).score([0], [TOKENS], [1])


def test_unknown_devices_and_dtypes_list_the_choices():
    with pytest.raises(VlachunkError, match=r"'tpu'.*cpu"):
        resolve_device("tpu")
    with pytest.raises(VlachunkError, match=r"'int4'.*float32"):
        resolve_dtype("int4")


def test_a_target_grows_for_a_new_sequence_and_keeps_the_others():
    _, model = llama_pair()
    contexts = torch.randn(2, 9, 32, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def alone(context, tokens):
        target = LlamaTarget(model, 1, 9)
        target.context = context[None]
        return target.score([0], [tokens], [2])[0][0]

    shared = LlamaTarget(model, 1, 5)
    shared.context = contexts[:1, :5].clone()
    shared.score([0], [[1, 2, 3]], [1])
    shared.reuse(2, contexts[1])
    logits, _ = shared.score([0, 2], [[4, 5], list(range(9))], [2, 2])
    torch.testing.assert_close(logits[0], alone(contexts[0], [1, 2, 3, 4, 5]))
    torch.testing.assert_close(logits[1], alone(contexts[1], list(range(9))))
