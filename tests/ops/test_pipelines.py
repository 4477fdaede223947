"""Each family, around its grouped GEMM, is the same layer as `fused_experts`."""

from functools import partial

import numpy as np
import pytest
from support import (
    Graph,
    assert_same_bits,
    busy_side_stream,
    call,
    each_dtype,
    experts_case,
    normal,
)
from support.pipelines import PIPELINES

from paddle_moe import ops
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor

EXPERTS, TOP_K = 12, 3


def fused(x, logits, mask, w_in, w_out):
    weights, ids = ops.route(logits, TOP_K, mask=mask)
    return ops.fused_experts(x, ids, weights, w_in, w_out)


def arguments(random, dtype):
    case = experts_case(random, dtype, 989, 136, 72, EXPERTS, TOP_K)
    logits = normal(random, "float32", 989, EXPERTS) + normal(random, "float32", EXPERTS, scale=2)
    return case["x"], logits, random.random(989) < 0.9, case["w_in"], case["w_out"]


each_pipeline = pytest.mark.parametrize(
    "pipeline", [partial(each, top_k=TOP_K) for each in PIPELINES.values()], ids=PIPELINES
)


@each_dtype
@each_pipeline
def test_agrees_with_fused_experts(device, random, dtype, pipeline):
    inputs = arguments(random, dtype)
    assert_same_bits(call(pipeline, *inputs), call(fused, *inputs))


@pytest.mark.gpu
@each_pipeline
def test_graph_follows_new_routing(device, random, pipeline):
    with Graph(pipeline, *arguments(random, "bfloat16")) as graph:
        for _ in range(4):
            inputs = arguments(random, "bfloat16")
            assert_same_bits(graph.replay(*inputs), call(fused, *inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [128, 2000])
def test_expert_choice_graph_follows_new_routing(device, random, length):
    x, _, _, w_in, w_out = arguments(random, "float16")
    tensors = [to_tensor(each) for each in (np.resize(x, (2, length, 136)), w_in, w_out)]

    def layer(gate):
        return ops.expert_choice(tensors[0], gate, *tensors[1:])

    gates = normal(random, "float32", 3, 2, length, EXPERTS)
    with Graph(layer, gates[0]) as graph:
        for gate in gates[1:]:
            assert_same_bits(graph.replay(gate), call(layer, gate))


@pytest.mark.gpu
@each_pipeline
def test_theirs_sorts_on_the_default_stream(device, random, pipeline):
    inputs = arguments(random, "bfloat16")
    x, logits, *rest = map(to_tensor, inputs)
    late_logits = to_tensor(np.zeros_like(inputs[1]))
    with busy_side_stream(lambda: pipeline(x, late_logits, *rest)):
        late_logits.copy_(logits, False)
        y = pipeline(x, late_logits, *rest)
    assert_same_bits(to_numpy(y), call(fused, *inputs))


@pytest.mark.parametrize("family", ["permute", "scatter", "masked"])
def test_theirs_sums_in_half_precision(device, family):
    """In bfloat16, 256 + 1 is 256."""
    rows = np.array([256] + [1] * 126 + [2], FLOATS["bfloat16"]).reshape(128, 1).repeat(8, axis=1)
    ones, slots = np.ones((1, 128), np.float32), np.arange(128, dtype=np.int32)[None]
    if family == "permute":
        y = call(ops.unpermute, rows, slots[0], ones)
    elif family == "scatter":
        y = call(ops.moe_gather, rows, ones, slots)
    else:
        y = call(ops.moe_deepgemm_depermute, rows[None], slots, np.zeros_like(slots), ones)
    assert (y == 384).all()
