"""Every refusal names the argument, what was expected and what came."""

import numpy as np
import paddle
import pytest
from support import call, experts_case

from paddle_moe import MoELayer, ops
from paddle_moe._dtypes import to_tensor


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"x": zeros(5, 8, dtype=np.float64)},
            "x must be float32 or float16 or bfloat16, got float64",
        ),
        ({"x": zeros(5, 9)}, r"w_out must have shape \[E, I, H\] = \[4, 6, 9\], got \[4, 6, 8\]"),
        ({"x": zeros(6, 8)}, r"expert_ids must have shape \[T, K\] with T = 6.*got \[5, 2\]"),
        ({"w_in": zeros(4, 8, 12, dtype=np.float16)}, "w_in must be float32 like x, got float16"),
        ({"w_in": zeros(4, 12, 8)}, r"w_in must have shape \[E, H, 2I\].*got \[4, 12, 8\]"),
        ({"w_in": zeros(8, 12)}, r"w_in must have shape .* got \[8, 12\]"),
        ({"w_in": zeros(4097, 8, 12)}, "experts must be from 1 to 4096, got 4097"),
        ({"activation": "relu"}, r"w_in must have shape \[E, H, I\] for an ungated"),
        ({"activation": "swish"}, "activation must be one of .*swiglu.*got 'swish'"),
        ({"b_in": zeros(4, 6)}, r"b_in must have shape .* = \[4, 12\], got \[4, 6\]"),
        ({"b_in": zeros(4, 0)}, r"b_in must .* got \[4, 0\]"),
        ({"b_out": zeros(8)}, r"b_out must have shape .* got \[8\]"),
        ({"expert_ids": zeros(5, 2)}, "expert_ids must be int32 or int64, got float32"),
        ({"expert_ids": zeros(5, 5, dtype=int)}, "K, .* must be from 1 to 4, got 5"),
        ({"weights": zeros(5, 3)}, r"weights must have shape \[T, K\] = \[5, 2\], got \[5, 3\]"),
    ],
)
def test_fused_experts(device, random, change, message):
    with pytest.raises(ValueError, match=message):
        call(ops.fused_experts, **{**experts_case(random, "float32", 5, 8, 6, 4, 2), **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 9}, "top_k must be from 1 to 8, got 9"),
        ({"top_k": 0}, "top_k must be from 1 to 128, got 0"),
        ({"top_k": 2.0}, "top_k must be an int, got float"),
        ({"logits": zeros(1, 4097)}, "experts must be from 1 to 4096, got 4097"),
        ({"logits": zeros(3, 8, dtype=int)}, "logits must be float32 .* got int64"),
        ({"logits": [[1.0, 2.0]]}, "logits must be a paddle.Tensor, got list"),
        ({"logits": None}, "logits must be a paddle.Tensor, got NoneType"),
        ({"scoring": "tanh"}, "scoring must be one of softmax, sigmoid, sqrt_softplus; got 'tanh'"),
        (
            {"scoring": zeros(8)},
            "scoring must be one of softmax, sigmoid, sqrt_softplus; got Tensor",
        ),
        ({"renormalize": "false"}, "renormalize must be True or False, got 'false'"),
        ({"mask": zeros(0, dtype=bool)}, r"mask must .* got .*\[0\]"),
        ({"group_score": "sum"}, "group_score must be one of top2, max"),
        ({"num_groups": 3}, "num_groups must divide the 8 experts, got 3"),
        ({"top_groups": 2}, "top_groups must be from 1 to 1, got 2"),
        ({"num_groups": 4, "top_k": 3}, "top_k must be at most the 2 experts"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"scale": 10**400}, "scale must be finite"),
        ({"selection_bias": zeros(7)}, r"selection_bias must have shape \[E\] = \[8\], got \[7\]"),
        ({"mask": zeros(3)}, "mask must be bool or an integer type, got float32"),
        ({"mask": zeros(4, dtype=bool)}, r"mask must have an entry for each of the 3 tokens"),
    ],
)
def test_route(device, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(ops.route, **{"logits": zeros(3, 8), "top_k": 2, **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": zeros(2, 2, 8)}, r"x must have shape \[M, P\], got \[2, 2, 8\]"),
        ({"trans_b": True}, r"w must have shape \[E, N, P\] = \[2, 8, 8\], got \[2, 8, 5\]"),
        ({"activation": "swiglu"}, "even N for a gated activation, got 5"),
        ({"counts": np.array([4])}, r"counts must have shape \[E\] = \[2\], got \[1\]"),
        ({"trans_b": zeros(2, 5)}, "trans_b must be True or False, got Tensor"),
        ({"counts": zeros(2)}, "counts must be int32 or int64"),
        ({"counts": [2, 2.0]}, "each of counts must be an int, got float"),
        ({"counts": [5, -1]}, "each of counts must be from 0 to 2147483647, got -1"),
        ({"counts": [4]}, r"counts must have shape \[E\] = \[2\], got \[1\]"),
        ({"counts": 4}, "counts must be a paddle.Tensor, got int"),
    ],
)
def test_grouped_gemm(device, change, message):
    arguments = {"x": zeros(4, 8), "w": zeros(2, 8, 5), "counts": np.array([2, 2])}
    with pytest.raises((TypeError, ValueError), match=message):
        call(ops.grouped_gemm, **{**arguments, **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 0}, "hidden_size must be from 1"),
        ({"num_experts": 5000}, "num_experts must be from 1 to 4096, got 5000"),
        ({"top_k": 5}, "top_k must be from 1 to 4, got 5"),
        ({"dtype": "int8"}, "dtype must be float32, float16 or bfloat16, got int8"),
        ({"router_dtype": "float16"}, "router_dtype must be float32"),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"num_groups": 3}, "num_groups must divide the 4 experts"),
        ({"num_groups": 4}, "top_k must be at most the 1 experts"),
        ({"shared_gate": True}, "shared_gate needs a shared expert"),
        ({"shared_intermediate_size": -1}, "shared_intermediate_size must be from 1"),
    ],
)
def test_layer_arguments(change, message):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_experts": 4, "top_k": 2}
    with pytest.raises(ValueError, match=message):
        MoELayer(**{**sizes, **change})


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (zeros(3, 9), r"x must have shape \[..., H\] with H = 8, got \[3, 9\]"),
        (zeros(3, 8, dtype=np.float16), "x must be float32 like the layer's experts, got float16"),
    ],
)
def test_layer_input(device, x, message):
    with pytest.raises(ValueError, match=message):
        call(MoELayer(8, 8, 4, 2), x)


def test_layer_that_was_never_filled():
    with paddle.LazyGuard():
        layer = MoELayer(8, 8, 4, 2)
    with pytest.raises(ValueError, match="holds no data"):
        call(layer, zeros(3, 8))


def test_optional_input_that_was_never_filled():
    with paddle.LazyGuard():
        bias = paddle.nn.Linear(8, 4).bias
    with pytest.raises(ValueError, match="bias holds no data"):
        call(ops.router_gemm, zeros(3, 8), zeros(4, 8), bias=bias)


@pytest.mark.parametrize("name", ["bias", "router_bias", "selection_bias", "shared_gate"])
def test_layer_given_values_for_a_flag(name):
    with pytest.raises(TypeError, match=f"^{name} must be True or False, got ndarray"):
        MoELayer(8, 8, 4, 2, **{name: zeros(4)})


@pytest.mark.gpu
def test_tensors_on_different_devices(device, random):
    case = experts_case(random, "float32", 5, 8, 6, 4, 2)
    case["w_out"] = to_tensor(case["w_out"], paddle.CPUPlace())
    with pytest.raises(ValueError, match=r"w_out must be on Place\(gpu:0\) like x, got Place\(cpu"):
        call(ops.fused_experts, **case)


def test_bad_setting(device, random, monkeypatch):
    name = "PADDLE_MOE_THREADS" if device == "cpu" else "PADDLE_MOE_BACKEND"
    monkeypatch.setenv(name, "fast")
    with pytest.raises(ValueError, match=f"{name} must be .* got fast"):
        call(ops.fused_experts, **experts_case(random, "float32", 5, 8, 6, 4, 2))


IDS = zeros(5, 2, dtype=np.int32)
ROWS, WEIGHTS, GATE = zeros(10, 8), zeros(5, 2), zeros(1, 5, 4)
EXPERTS = zeros(4, 8, 6), None, zeros(4, 6, 8), None


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("permute", (zeros(5, 8, 1), IDS), r"input_act must have shape \[T, H\], got \[5, 8, 1\]"),
        ("permute", (zeros(4, 8), IDS), r"indices must have shape .* = \[4, 2\], got \[5, 2\]"),
        ("permute", (zeros(5, 8), zeros(5, 129, dtype=int)), "must be from 1 to 128, got 129"),
        ("permute", (zeros(5, 8, dtype=int), IDS), "input_act must be .* or FP8, got int64"),
        ("permute", (zeros(5, 8), IDS, 2.5), "num_out_tokens must be an int"),
        ("unpermute", (ROWS, IDS, WEIGHTS), r"row_id_map must have shape \[K·T\] = \[10\]"),
        ("unpermute", (ROWS, IDS.ravel(), None, 3), r"row_id_map must have shape .* got \[10\]"),
        ("unpermute", (ROWS, IDS.ravel(), IDS), "probs must be float32"),
        ("unpermute_backward", (ROWS, ROWS, IDS.ravel(), WEIGHTS), r"dy must have shape \[T, H\]"),
        ("top_k_gating", (zeros(5, 4), 5), "top_k must be from 1 to 4, got 5"),
        ("moe_scatter", (zeros(5, 8), IDS, IDS, IDS), r"expert_counts must have shape \[E\]"),
        ("moe_scatter", (zeros(5, 8), IDS[0], IDS, IDS[:, :1]), "offsets must have shape"),
        ("moe_gather", (ROWS, WEIGHTS[:4], IDS), r"scores must have shape .* got \[4, 2\]"),
        ("router_gemm", (ROWS, zeros(4, 9)), r"router_weights must have shape .* = \[4, 8\]"),
        ("router_gemm", (ROWS, zeros(4, 8), "float16"), "out_dtype must be float32 or"),
        ("moe_deepgemm_permute", (zeros(5, 8), IDS, 0, 4), "num_experts must be from 1 to 4096"),
        ("moe_deepgemm_permute", (zeros(5, 8), IDS, 4096, 2**20), "max_tokens_per_expert must be"),
        ("masked_grouped_gemm", (ROWS, zeros(2, 8, 4), IDS[0]), r"x must have shape \[E, M, P\]"),
        ("masked_grouped_gemm", (zeros(3, 2, 8), zeros(2, 8, 4), IDS[0]), "w must have shape"),
        ("moe_deepgemm_depermute", (ROWS, IDS, IDS, WEIGHTS), "ffn_out must have shape"),
        ("expert_choice_route", (WEIGHTS, 2), r"gate must have shape \[B, S, E\], got \[5, 2\]"),
        ("expert_choice_route", (GATE, -1), "capacity must be from 0"),
        (
            "expert_choice_route",
            (GATE, 1, zeros(5, 1, dtype=bool)),
            r"mask must have shape \[B, S\]",
        ),
        ("moe", (zeros(1, 6, 8), GATE, *EXPERTS, "relu"), r"gate must have shape .* = \[1, 6, 4\]"),
        ("moe", (zeros(1, 5, 8), GATE, *EXPERTS[:3], ROWS, "relu"), "bmm1_bias must have shape"),
    ],
)
def test_op_families(device, name, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(getattr(ops, name), *arguments)
