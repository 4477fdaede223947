"""CUDA graphs, streams and memory."""

import numpy as np
import paddle
import pytest
from support import (
    Graph,
    assert_rows_close,
    assert_same_bits,
    busy_side_stream,
    call,
    each_dtype,
    multiplying_experts,
    normal,
    randomize,
)

from paddle_moe import MoELayer, ops, reference
from paddle_moe._dtypes import to_numpy, to_tensor

pytestmark = pytest.mark.gpu


@each_dtype
def test_layer_graph_follows_new_routing(device, random, dtype):
    layer = MoELayer(
        136, 72, 12, 3, dtype, bias=True, shared_intermediate_size=40, shared_gate=True
    )
    randomize(layer, random)
    with Graph(layer, normal(random, dtype, 989, 136)) as graph:
        for _ in range(5):
            x = normal(random, dtype, 989, 136)
            assert_same_bits(graph.replay(x), call(layer, x))


def test_grouped_gemm_graph_follows_new_counts(device, random):
    x, w = normal(random, "bfloat16", 500, 72), normal(random, "bfloat16", 3, 72, 40, scale=0.1)
    tensors = to_tensor(x), to_tensor(w)
    with Graph(lambda counts: ops.grouped_gemm(*tensors, counts), np.array([1, 2, 3])) as graph:
        for counts in np.array([[500, 0, 0], [0, 0, 0], [19, 111, 200]]):
            assert_rows_close(graph.replay(counts), reference.grouped_gemm(x, w, counts))


def test_fault_graphs_share_no_scratch(device, random):
    layer = MoELayer(128, 64, 16, 4, "bfloat16")
    randomize(layer, random)

    def batch(tokens):
        return normal(random, "bfloat16", tokens, 128)

    with Graph(layer, batch(1)) as one, Graph(layer, batch(8)) as eight:
        for _ in range(4):
            call(layer, batch(4096))
            for graph, x in ((one, batch(1)), (eight, batch(8))):
                assert_same_bits(graph.replay(x), call(layer, x))


def test_fault_work_lands_on_the_current_stream(device):
    case = multiplying_experts([[0, 1]], experts=2)
    ones, x = to_tensor(case["x"]), to_tensor(np.zeros_like(case["x"]))
    rest = [to_tensor(case[name]) for name in ("expert_ids", "weights", "w_in", "w_out")]
    with busy_side_stream(lambda: ops.fused_experts(x, *rest, activation=None)):
        x.copy_(ones, False)
        y = ops.fused_experts(x, *rest, activation=None)
    assert (to_numpy(y) == 1.5).all()


def test_tensors_with_no_mapped_memory_before_them(device, random):
    """TMA touches a tensor's base for a box that is wholly outside it, which no sanitizer sees."""
    x, counts = normal(random, "bfloat16", 524280, 64), np.array([19])
    w = normal(random, "bfloat16", 1, 64, 8, scale=1 / 8)
    isolated = [to_tensor(x) for _ in range(7)][1::2]
    paddle.device.cuda.empty_cache()
    for tensor in isolated:
        assert_rows_close(
            call(ops.grouped_gemm, tensor, w, counts)[:19],
            reference.grouped_gemm(x[:19], w, counts),
        )
