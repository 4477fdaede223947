"""Strided and offset views. On the CPU only, because Paddle's own kernels make them contiguous."""

import numpy as np
import paddle
import pytest
from support import assert_same_bits, call, experts_case, gradients, normal, random_routing

from paddle_moe import ops

VIEWS = {
    "transposed": lambda a: paddle.to_tensor(a.T.copy()).transpose(list(range(a.ndim))[::-1]),
    "last columns": lambda a: paddle.to_tensor(np.concatenate([a + 1, a], -1))[..., a.shape[-1] :],
    "last rows": lambda a: paddle.to_tensor(np.concatenate([a + 1, a]))[len(a) :],
    "every other row": lambda a: paddle.to_tensor(np.repeat(a, 2, 0))[::2],
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


@each_view
@pytest.mark.parametrize("name", ["x", "expert_ids", "weights", "w_in", "w_out", "b_in", "b_out"])
def test_an_input_may_be_a_view(random, view, name):
    case = experts_case(random, "float32", 19, 24, 16, 4, 2, bias=True)
    actual = call(ops.fused_experts, **{**case, name: view(case[name])})
    assert_same_bits(actual, call(ops.fused_experts, **case))


@each_view
def test_saved_inputs_and_incoming_gradients_may_be_views(random, view):
    expert_ids, probs = random_routing(random, 19, 4, 2)
    rows, row_id_map = call(ops.permute, normal(random, "float32", 19, 24), expert_ids)
    dy = normal(random, "float32", 19, 24)

    def unpermute(rows, probs):
        return ops.unpermute(rows, paddle.to_tensor(row_id_map), probs)

    inputs = [view(rows).detach(), view(probs).detach()]
    for tensor in inputs:
        tensor.stop_gradient = False
    actual = paddle.grad(unpermute(*inputs), inputs, view(dy))
    for tensor, expected in zip(actual, gradients(unpermute, [rows, probs], dy), strict=True):
        assert_same_bits(tensor.numpy(), expected)
