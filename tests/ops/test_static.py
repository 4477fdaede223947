"""The ops in static graphs: shape and dtype inference, and gradients."""

import functools
import inspect

import paddle
import pytest
from paddle.jit.dy2static.convert_call_func import convert_call
from support import assert_same_bits, gradients, normal

from paddle_moe import Router, ops


@pytest.mark.parametrize("tokens", [-1, 5])
def test_inferred_shapes_and_dtypes(static_data, tokens):
    def check(outputs, *expected):
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        found = [(str(each.dtype).split(".")[-1].lower(), *each.shape) for each in outputs]
        assert found == list(expected)
        return outputs

    pairs = -1 if tokens < 0 else 3 * tokens
    like_x, int_pairs, float_pairs = (
        ("float16", tokens, 16),
        ("int32", tokens, 3),
        ("float32", tokens, 3),
    )
    x, w, router = (
        static_data(*each) for each in (like_x, ("float16", 4, 24, 16), ("float16", 4, 16))
    )
    check(ops.router_gemm(x, router), ("float16", tokens, 4))
    (logits,) = check(ops.router_gemm(x, router, "float32"), ("float32", tokens, 4))
    weights, ids = check(ops.route(logits, 3), float_pairs, int_pairs)
    counts, _, _, offsets = check(
        ops.top_k_gating(logits, 3), ("int32", 4), float_pairs, int_pairs, int_pairs
    )

    rows, row_id_map = check(ops.permute(x, ids), ("float16", pairs, 16), ("int32", pairs))
    check(ops.permute(x, ids, 7), ("float16", 7, 16), ("int32", pairs))
    check(ops.grouped_gemm(rows, w, counts, True, activation="swiglu"), ("float16", pairs, 12))
    check(ops.unpermute(rows, row_id_map, weights), like_x)
    check(ops.unpermute(rows, row_id_map, top_k=3), like_x)
    check(ops.moe_scatter(x, counts, ids, offsets), ("float16", pairs, 16), ("int64", 4), int_pairs)
    check(ops.moe_gather(rows, weights, offsets), like_x)
    rows, _, _ = check(
        ops.moe_deepgemm_permute(x, ids, 4, 9), ("float16", 4, 9, 16), ("int32", 4), int_pairs
    )
    check(ops.masked_grouped_gemm(rows, w, counts, True), ("float16", 4, 9, 24))
    check(ops.moe_deepgemm_depermute(rows, offsets, ids, weights), like_x)
    gate = static_data("float16", tokens, tokens, 4)
    check(ops.expert_choice_route(gate, 2), ("float32", tokens, 4, 2), ("int32", tokens, 4, 2))


def test_permute_gradients_under_to_static(random):
    def round_trip(x, probs, ids):
        rows, row_id_map = ops.permute(x, ids)
        return ops.unpermute(rows, row_id_map, probs)

    x, probs, dy = (normal(random, "float32", 7, width) for width in (16, 2, 16))
    ids = paddle.to_tensor(random.integers(-1, 4, (7, 2)))
    eager, static = (
        gradients(functools.partial(function, ids=ids), [x, probs], dy)
        for function in (round_trip, paddle.jit.to_static(round_trip, full_graph=True))
    )
    for actual, expected in zip(static, eager, strict=True):
        assert_same_bits(actual, expected)


def test_keyword_only_arguments_may_be_left_out_under_to_static(random):
    def block(x, w_in, w_out):
        weights, ids = ops.route(x[:, :3], 2)
        rows, counts, _ = ops.moe_deepgemm_permute(x, ids, 3, 7)
        return (
            ops.fused_experts(x, ids, weights, w_in, w_out, recompute=True),
            ops.shared_expert(x, w_in[0], w_out[0]),
            ops.masked_grouped_gemm(rows, w_in, counts)[:, 0],
        )

    shapes = (7, 16), (3, 16, 32), (3, 16, 16)
    inputs = [paddle.to_tensor(normal(random, "float32", *shape)) for shape in shapes]
    inputs[0].stop_gradient = False  # Paddle 2.6 always builds a backward pass.
    static = paddle.jit.to_static(block, full_graph=True)
    for actual, expected in zip(static(*inputs), block(*inputs), strict=True):
        assert_same_bits(actual.numpy(), expected.numpy())


def test_to_static_keeps_every_default():
    weight = ops.QuantizedWeight
    functions = [getattr(ops, name) for name in ops.__all__]
    functions += weight.from_stored, weight.stored_shapes, weight.kernel_shapes, Router.loss
    for function in filter(inspect.isfunction, functions):
        assert convert_call(function).__kwdefaults__ == function.__kwdefaults__, function
