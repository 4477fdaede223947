"""A mask of any integer dtype acts as a bool one, and a selection bias [1, E] as one of [E]."""

from functools import partial

import numpy as np
import paddle
import pytest
from support import assert_same_bits, call, gradients, normal, random_layer, randomize

from paddle_moe import ExpertChoiceLayer, ops, reference
from paddle_moe._dtypes import to_numpy, to_tensor

each_integer = pytest.mark.parametrize("integer", ["int8", "uint8", "int16", "int32", "int64"])
REAL = np.array([[1, 1, 0, 1, 1, 0, 0], [0, 1, 1, 1, 0, 1, 1]], bool)
SIZES = 64, 32, 8, 2


def as_integers(real, integer):
    """Real tokens take turns to set one bit of one byte, so a read that is too narrow misses it."""
    size = np.dtype(integer).itemsize
    bits = np.uint64(128) << (8 * (np.arange(real.size) % size)).astype(np.uint64)
    return (bits.reshape(real.shape) * real).astype(f"uint{8 * size}").view(integer)


def assert_same_results(function, given, plain):
    actual, expected = function(to_tensor(given)), function(to_tensor(plain))
    if isinstance(expected, np.ndarray):
        actual, expected = [actual], [expected]
    for ours, wanted in zip(actual, expected, strict=True):
        assert_same_bits(ours, wanted)


@each_integer
def test_routing_ops_and_their_gradients(device, random, integer):
    logits = normal(random, "float32", *REAL.shape, 8)
    mask = as_integers(REAL, integer)
    _, ids = call(ops.route, logits, 2, mask=mask)
    expected = reference.route(logits.reshape(-1, 8), 2, mask=REAL.ravel())[1]
    np.testing.assert_array_equal(ids.reshape(-1, 2), expected)

    def check(op, x, dy, real=REAL):
        def results(mask):
            tensor = paddle.to_tensor(x, stop_gradient=False)
            outputs = op(tensor, mask=mask)
            outputs[0].backward(paddle.to_tensor(dy))
            return [*call(op, x, mask=mask), *map(to_numpy, (*outputs, tensor.grad))]

        assert_same_results(results, mask.reshape(real.shape), real)

    def gating(x, mask):
        counts, scores, *places = ops.top_k_gating(x, 2, mask=mask)
        return scores, counts, *places

    def loss(x, mask):
        every_token = ops.route(x.detach(), 2)[1]
        total = ops.router_loss(x, every_token, balance=1.0, sequence=0.5, z=0.1, mask=mask)
        return (total,)

    dy = partial(normal, random, "float32")
    check(partial(ops.route, top_k=2), logits, dy(*REAL.shape, 2))
    check(gating, logits.reshape(-1, 8), dy(REAL.size, 2), REAL.ravel())
    check(partial(ops.expert_choice_route, capacity=5), logits, dy(2, 8, 5))
    check(loss, logits, np.ones((), np.float32))


@each_integer
@pytest.mark.parametrize("tokens", [14, 300], ids=["decode", "batch"])
def test_a_layer_at_inference(device, random, integer, tokens):
    layer, _ = random_layer(random, SIZES, dtype="bfloat16")
    x, real = normal(random, "bfloat16", tokens, 64), np.resize(REAL, tokens)
    with paddle.no_grad():
        for served in (layer, layer.quantize("int8")):
            assert_same_results(partial(call, served, x), as_integers(real, integer), real)


@pytest.mark.parametrize("kind", ["one_op", "composed", "expert_choice"])
def test_a_layer_in_training(device, random, kind):
    if kind == "expert_choice":
        layer = ExpertChoiceLayer(*SIZES[:3])
        randomize(layer, random)
    else:
        layer, _ = random_layer(random, SIZES, kind == "composed")
    for parameter in layer.parameters():
        parameter.stop_gradient = True  # Adding up two passes' gradients needs Paddle's kernels.
    x, dy = normal(random, "float32", 2, *REAL.shape, 64)

    def results(mask):
        return [call(layer, x, mask), *gradients(partial(layer, mask=mask), [x], dy)]

    assert_same_results(results, as_integers(REAL, "int64"), REAL)


def test_a_tokenisers_mask_under_to_static(random):
    layer, _ = random_layer(random, SIZES)
    x, dy = normal(random, "float32", 2, *REAL.shape, 64)
    expected = gradients(partial(layer, mask=to_tensor(REAL)), [x], dy)
    static = paddle.jit.to_static(layer, full_graph=True)
    actual = gradients(partial(static, mask=to_tensor(REAL.astype(np.int64))), [x], dy)
    assert_same_bits(actual[0], expected[0])


@pytest.mark.parametrize("tokens", [3, 300], ids=["decode", "batch"])
def test_a_selection_bias_with_a_leading_axis(device, random, tokens):
    layer, _ = random_layer(random, SIZES, dtype="bfloat16", selection_bias=True)
    x, logits = normal(random, "bfloat16", tokens, 64), normal(random, "float32", tokens, 8)
    bias = normal(random, "float32", 1, 8)

    def results(selection_bias):
        layer.router.selection_bias = selection_bias
        with paddle.no_grad():
            return [call(layer, x), *call(ops.route, logits, 2, selection_bias=selection_bias)]

    assert_same_results(results, bias, bias[0])


def test_balancing_a_selection_bias_with_a_leading_axis(device):
    bias = to_tensor(np.zeros((1, 3), np.float32))
    ops.balance_bias_(bias, to_tensor(np.array([1, 2, 3])), 0.5)
    assert to_numpy(bias).tolist() == [[0.5, 0, -0.5]]


@pytest.mark.parametrize("shape", [(8, 1), (2, 8), (2, 4), (1, 1, 8)])
def test_other_shapes_of_a_selection_bias_are_refused(device, shape):
    bias = np.zeros(shape, np.float32)
    with pytest.raises(ValueError, match="selection_bias must have shape"):
        call(ops.route, np.zeros((2, 8), np.float32), 2, selection_bias=bias)
