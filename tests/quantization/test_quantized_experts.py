"""The experts, the shared expert and the whole layer on quantised weights."""

import numpy as np
import pytest
from support import (
    ACTIVATIONS,
    Graph,
    assert_rows_close,
    assert_same_bits,
    call,
    each_dtype,
    experts_case,
    normal,
    random_routing,
)
from support.back_ends import is_tuned
from support.quantized import (
    assert_experts_close,
    assert_fp8_close,
    check_experts,
    each_format,
    layer_op,
    quantized_cases,
    token_dtype,
)

from paddle_moe import ops, reference
from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe.ops import QuantizedWeight


@each_format
@each_dtype
@pytest.mark.parametrize(("hidden", "inner"), [(256, 128), (200, 136), (72, 328), (131, 77)])
def test_sizes_and_dtypes(device, random, format, dtype, hidden, inner):
    dtype = token_dtype(format, dtype)
    check_experts(device, format, experts_case(random, dtype, 111, hidden, inner, 4, 2, bias=True))


@each_format
@pytest.mark.parametrize("tokens", [0, 1, 5, 16, 19, 128, 129, 989])
def test_token_counts(device, random, format, tokens):
    check_experts(device, format, experts_case(random, "bfloat16", tokens, 264, 136, 6, 3))


@each_format
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("tokens", [5, 150])
def test_activations(device, random, format, activation, tokens):
    dtype = token_dtype(format, "float16")
    case = experts_case(random, dtype, tokens, 136, 200, 3, 2, activation, bias=True)
    check_experts(device, format, case)


@each_format
@pytest.mark.parametrize("tokens", [16, 600])
def test_skewed_routing_and_invalid_ids(device, random, format, tokens):
    case = experts_case(random, "bfloat16", tokens, 136, 72, 40, 3)
    case["expert_ids"][:, 0] = 37
    case["expert_ids"][:, 1] = random.choice([-1, 40, 2**31 - 1, 0], tokens)
    case["expert_ids"][3] = -1
    assert not check_experts(device, format, case)[3].any()


@each_format
@pytest.mark.parametrize("tokens", [5, 150])
def test_fault_zero_blocks(device, random, format, tokens):
    case = experts_case(random, "bfloat16", tokens, 264, 256, 3, 2)
    case["x"][:, 128:256] = case["x"][2] = 0
    case["w_in"][:, :, :128] = case["w_out"][1] = 0
    assert not check_experts(device, format, case)[2].any()


@each_format
@pytest.mark.parametrize("tokens", [5, 150])
def test_each_block_has_its_own_scale(device, random, format, tokens):
    case = experts_case(random, token_dtype(format, "float16"), tokens, 384, 256, 3, 2, None)
    for name in ("x", "w_in", "w_out"):
        *outer, width = case[name].shape
        factors = 2.0 ** random.integers(-2, 2, (*outer[:-1], -(-outer[-1] // 128), width // 128))
        case[name] *= factors.repeat(128, -1).repeat(128, -2)[..., : outer[-1], :]
    check_experts(device, format, case)


@each_format
@pytest.mark.parametrize("tokens", [5, 150])
def test_a_nan_stays_in_its_token(device, random, format, tokens):
    case, _ = quantized_cases(experts_case(random, "bfloat16", tokens, 136, 72, 3, 2), format)
    clean = call(ops.fused_experts, **case)
    case["x"][1, 130] = np.nan
    y = call(ops.fused_experts, **case)
    assert np.isnan(y[1].astype(np.float32)).all()
    assert_same_bits(np.delete(y, 1, 0), np.delete(clean, 1, 0))


@each_format
def test_capacity_drops_the_later_pairs(device, random, format):
    case = experts_case(random, "bfloat16", 40, 72, 136, 4, 1)
    case["expert_ids"][:] = 2
    quantized, dequantized = quantized_cases(case, format)
    y = call(ops.fused_experts, **quantized, capacity_factor=3.0)
    dequantized["expert_ids"][30:] = -1
    assert_experts_close(device, format, y, dequantized)
    assert not y[30:].any()


def shared_case(random, format, tokens, hidden=200, inner=136):
    """A shared expert's weights, and the arguments of the reference for one routed expert."""
    case = experts_case(random, "bfloat16", tokens, hidden, inner, 1, 1)
    quantized, wide = quantized_cases(
        {**case, "w_in": case["w_in"][0], "w_out": case["w_out"][0]}, format
    )
    wide.update(w_in=wide["w_in"][None], w_out=wide["w_out"][None])
    return (quantized["w_in"], quantized["w_out"]), wide


@each_format
@pytest.mark.parametrize("tokens", [0, 1, 19, 300])
def test_shared_expert(device, random, format, tokens):
    matrices, wide = shared_case(random, format, tokens)
    x, gate = wide["x"], normal(random, "bfloat16", 1, 200, scale=0.07)
    wide["weights"] = 1 / (1 + np.exp(-reference.router_gemm(x, gate)))
    y = call(ops.shared_expert, x, *matrices, gate=gate)
    assert_experts_close(device, format, y, wide)
    total = call(ops.shared_expert, x, *matrices, gate=gate, add_to=x)
    assert_rows_close(total, y.astype(np.float64) + x.astype(np.float64))


@each_format
@pytest.mark.parametrize("tokens", [0, 1, 19, 270])
@pytest.mark.parametrize("quantizes_shared", [True, False])
def test_whole_layer_is_its_parts(device, random, format, tokens, quantizes_shared):
    case, _ = quantized_cases(
        experts_case(random, "bfloat16", tokens, 200, 72, 6, 2, bias=True), format
    )
    w_in, w_out = case["w_in"], case["w_out"]
    x, b_in, b_out = (to_tensor(case[name]) for name in ("x", "b_in", "b_out"))
    router = to_tensor(normal(random, "bfloat16", 6, 200, scale=0.07))
    shared, _ = shared_case(random, format, 1)
    if not quantizes_shared:
        shared = [each.dequantize("bfloat16") for each in shared]
    tensors = {"b_in": b_in, "b_out": b_out, "shared_w_in": shared[0], "shared_w_out": shared[1]}
    y, logits, weights, expert_ids = layer_op(x, router, w_in, w_out, **tensors)

    assert_rows_close(to_numpy(logits), call(ops.router_gemm, x, router, "float32"))
    assert_same_bits(to_numpy(expert_ids), call(ops.route, logits, 2)[1])
    routed = ops.fused_experts(x, expert_ids, weights, w_in, w_out, b_in, b_out)
    parts = call(ops.shared_expert, x, *shared, add_to=routed).astype(np.float64)
    if format == "fp8" and is_tuned(device):  # where the two may take kernels that round apart
        assert_fp8_close(device, to_numpy(y), parts, parts)
    else:
        assert_rows_close(to_numpy(y), parts)


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("tokens", [5, 300])
def test_cuda_graph_follows_new_routing(device, random, format, tokens):
    case, _ = quantized_cases(experts_case(random, "bfloat16", tokens, 264, 136, 6, 2), format)

    def experts(x, expert_ids, weights):
        return ops.fused_experts(x, expert_ids, weights, case["w_in"], case["w_out"])

    with Graph(experts, case["x"], case["expert_ids"], case["weights"]) as graph:
        for _ in range(3):
            arrays = normal(random, "bfloat16", tokens, 264), *random_routing(random, tokens, 6, 2)
            assert_same_bits(graph.replay(*arrays), call(experts, *arrays))


def ones(format, *shape, gated=False):
    return ops.quantize_weight(to_tensor(np.ones(shape, np.float32)), format, gated=gated)


def relabelled(weight, like):
    return QuantizedWeight(weight.values, weight.scales, like.format, like.shape, like.gated)


@pytest.mark.parametrize(
    ("name", "make", "error", "message"),
    [
        ("w_in", lambda _: np.ones((3, 24, 32), np.float32), TypeError, "both be quantised"),
        ("w_out", lambda _: ones("int4", 3, 16, 24), ValueError, "one format, got int8 and int4"),
        ("w_in", lambda _: ones("int8", 3, 24, 32), ValueError, "gated=True for the activation"),
        ("activation", lambda _: "relu", ValueError, "gated=False for the activation relu"),
        ("w_out", lambda _: ones("int8", 3, 16, 24, gated=True), ValueError, "w_out .* gated=F"),
        ("w_out", lambda _: ones("int8", 16, 24), ValueError, r"w_out .* \[E, I, H\]"),
        ("w_out", lambda _: ones("int8", 3, 15, 24), ValueError, r"w_in .* \[3, 24, 30\]"),
        ("x", lambda x: x[:, :23], ValueError, r"H = 24, got \[5, 23\]"),
        ("b_in", lambda b: b.astype(np.float16), ValueError, "b_in must be float32 like x"),
        ("b_out", lambda b: b[:2], ValueError, "b_out must have shape"),
        (
            "w_out",
            lambda w: relabelled(ones("int4", 3, 16, 24), w),
            ValueError,
            "w_out.values must have shape of the kernel order",
        ),
        (
            "w_in",
            lambda w: QuantizedWeight(w.values, w.values, w.format, w.shape, True),
            ValueError,
            "w_in.scales must be float32",
        ),
    ],
)
def test_bad_input(device, random, name, make, error, message):
    case, _ = quantized_cases(experts_case(random, "float32", 5, 24, 16, 3, 2, bias=True), "int8")
    case[name] = make(case[name])
    with pytest.raises(error, match=message):
        call(ops.fused_experts, **case)
