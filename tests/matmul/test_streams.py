"""What only a real GPU can show: races between programs, and graphs that are replayed."""

import pytest
import torch

import weightpress as wp
from tests.matmul.cases import packed, product, random
from tests.support import assert_near, assert_same

pytestmark = pytest.mark.skipif(
    not (torch.backends.cuda.is_built() and torch.cuda.is_available()), reason="needs a GPU"
)


@pytest.mark.parametrize("M", [7, 13, 100])
def test_the_split_along_k_survives_streams_and_graphs(M):
    """Inputs alternate, so that a stale partial sum would differ."""
    weight = packed("int4", (4096, 4096))
    ready, xs = wp.prepare(weight.to("cuda")), [random(M, 4096, seed=i).cuda() for i in range(4)]
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in xs], []
    for graph, x in zip(graphs, xs, strict=True):
        with torch.cuda.graph(graph):  # the first call at this M
            outputs.append(wp.linear(x, ready))
    expected = [wp.linear(x, ready) for x in xs]
    assert_near(expected[0], product(xs[0], weight))
    streams, wrong = [torch.cuda.Stream() for _ in xs], torch.zeros(4, device="cuda")
    torch.cuda.synchronize()
    for round in range(2000):
        for i, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                graphs[i].replay()
                other = (i + round) % 4
                wrong[i] += (outputs[i] != expected[i]).sum()
                wrong[i] += (wp.linear(xs[other], ready) != expected[other]).sum()
                outputs[i].zero_()
    torch.cuda.synchronize()
    assert not wrong.any()


@pytest.mark.parametrize(("M", "kind"), [(1, None), (13, None), (100, None), (5, "int8")])
def test_a_matmul_that_starts_early_sees_all_that_came_before(M, kind):
    """Each layer reads the last one's output, in memory that the one before it was reading."""
    weights = [packed("int4", (2048, 2048), seed=seed) for seed in range(2)]
    layers, x = [wp.prepare(weight.to("cuda")) for weight in weights], random(M, 2048).cuda()

    def chain(pause):
        y = x
        for i in range(20):
            y = wp.linear(y, layers[i % 2], activations=kind)
            pause()
        return y

    expected = chain(torch.cuda.synchronize)
    assert 0 < expected.abs().max() < torch.inf
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain(lambda: None)
    for _ in range(200):
        graph.replay()
        assert torch.equal(y, expected)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("int4", "int8"), ("fp8", "fp8"), ("nvfp4", None), ("lossless", None), ("bitmask", None)],
)
def test_a_first_call_is_captured_and_its_replays_follow_x(name, kind):
    ready, x = wp.prepare(packed(name, (1024, 2048)).to("cuda")), random(3, 2048).cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = wp.linear(x, ready, activations=kind)
    for seed in (2, 3):
        x.copy_(random(3, 2048, seed=seed))
        graph.replay()
        assert_same(y, wp.linear(x, ready, activations=kind))
