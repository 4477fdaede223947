"""A second derivative is refused, where Paddle would give zeros."""

import numpy as np
import paddle
import pytest
from support import assert_same_bits, normal
from support.catalogue import TRAINABLE, draw

from paddle_moe import MoELayer, ops
from paddle_moe._dtypes import to_tensor

REFUSED = {"expected_exception": ValueError, "match": "no second derivatives"}


def trainable(array):
    tensor = to_tensor(array)
    tensor.stop_gradient = False
    return tensor


@pytest.mark.parametrize("name", TRAINABLE)
def test_every_gradient_is_right_and_refuses_a_backward_pass(random, name):
    drawn = draw(name, random, dtype="float32", tokens=9, hidden=8, inner=8)
    arrays = {key: each for key, each in drawn.arguments.items() if isinstance(each, np.ndarray)}
    floats = {key: trainable(each) for key, each in arrays.items() if each.dtype == np.float32}
    given = drawn.arguments | {key: to_tensor(each) for key, each in arrays.items()} | floats
    for tensor in floats.values():
        (expected,) = paddle.grad(drawn.function(**given).sum(), tensor)
        (gradient,) = paddle.grad(drawn.function(**given).sum(), tensor, create_graph=True)
        assert_same_bits(gradient.numpy(), expected.numpy())
        with pytest.raises(**REFUSED):
            gradient.sum().backward()


def test_a_loss_refuses_too(random):
    logits = trainable(normal(random, "float32", 5, 4))
    (gradient,) = paddle.grad(ops.z_loss(logits), logits, create_graph=True)
    with pytest.raises(**REFUSED):
        paddle.grad(gradient.sum(), logits)


def test_a_jacobian_works_and_a_hessian_is_refused(random):
    layer, x = MoELayer(4, 8, 4, 2), trainable(normal(random, "float32", 4))
    (expected,) = paddle.grad(layer(x)[1], x)
    assert_same_bits(paddle.autograd.jacobian(layer(x), x)[:].numpy()[1], expected.numpy())
    with pytest.raises(**REFUSED):
        paddle.autograd.hessian((layer(x) ** 2).sum(), x)[:]


def through_sharded_experts(group):
    experts = MoELayer(4, 8, 4, 2, expert_group=group).experts
    x = trainable(np.ones((3, 4), np.float32))
    others = to_tensor(np.full((3, 1), 3 * (1 - group.rank), np.int32))
    (gradient,) = paddle.grad(experts(x, others, paddle.ones([3, 1])).sum(), x, create_graph=True)
    with pytest.raises(**REFUSED):
        gradient.sum().backward()


@pytest.mark.skipif(
    paddle.__version__.startswith(("2.", "3.0.")),
    reason="this Paddle's paddle.grad crashes in the ranks' exchange",
)
def test_it_is_refused_across_ranks(on_ranks):
    on_ranks(2, through_sharded_experts)
