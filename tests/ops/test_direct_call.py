"""The direct call of an op gives what Paddle's dispatch gives, or declines."""

import ctypes
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from support import assert_same_bits, normal

from paddle_moe import MoELayer, ops
from paddle_moe._dtypes import to_tensor
from paddle_moe._paddle import custom_op
from paddle_moe.ops._dispatch import Op, registered

INTS, FLOATS = [2, 0, 1, 1, 1, 0], [1.5]  # top_k=2, renormalised and scaled


def dispatched(inputs, ints=INTS):
    run = paddle.base.core.eager._run_custom_op
    return run("static_op_paddle_moe_route", *inputs, ints, FLOATS)


def direct(inputs, ints=INTS, floats=FLOATS):
    return registered("route").direct(inputs, ints, floats)


def ones(*shape):
    return to_tensor(np.ones(shape, np.float32))


def unfilled(*shape):
    with paddle.LazyGuard():
        parameter = paddle.create_parameter(shape, "float32")
    parameter.stop_gradient = True
    return parameter


@pytest.mark.parametrize("tokens", [0, 19])
@pytest.mark.parametrize("biased", [False, True])
def test_outputs_equal_those_of_the_dispatch(device, random, tokens, biased):
    bias = to_tensor(normal(random, "float32", 8)) if biased else None
    inputs = [to_tensor(normal(random, "float32", tokens, 8)), bias, None]
    for actual, expected in zip(direct(inputs), dispatched(inputs), strict=True):
        assert type(actual) is type(expected) and str(actual.place) == str(expected.place)
        assert actual.stop_gradient and actual.is_leaf and not actual.persistable
        assert_same_bits(actual.numpy(), expected.numpy())


def test_outputs_have_their_own_names_and_can_start_a_graph():
    weights, expert_ids = direct([ones(3, 8), None, None])
    assert weights.name and weights.name != expert_ids.name
    weights.stop_gradient = False
    (3 * weights).sum().backward()
    assert weights.grad.tolist() == [[3, 3]] * 3


def test_errors_equal_those_of_the_dispatch():
    errors = []
    for run in (direct, dispatched):
        with pytest.raises(ValueError, match="selection_bias must have shape") as caught:
            run([ones(3, 8), ones(7), None])
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


DECLINED = {
    "required None": lambda: direct([None, None, None]),
    "array": lambda: direct([np.ones((3, 8), np.float32), None, None]),
    "too few": lambda: direct([ones(3, 8), None]),
    "too many": lambda: direct([ones(3, 8), None, None, None]),
    "strided": lambda: direct([ones(8, 3).transpose([1, 0]), None, None]),
    "sparse": lambda: direct([ones(3, 8).to_sparse_coo(2), None, None]),
    "unfilled": lambda: direct([unfilled(3, 8), None, None]),
    "unfilled optional": lambda: direct([ones(3, 8), unfilled(8), None]),
    "wide int": lambda: direct([ones(3, 8), None, None], [2**32 + 2]),
    "float for int": lambda: direct([ones(3, 8), None, None], [2.0]),
    "text for float": lambda: direct([ones(3, 8), None, None], INTS, ["1"]),
    "in place": lambda: registered("count_load").direct(
        [paddle.zeros([4], "int64"), paddle.zeros([3, 2], "int32")], [], []
    ),
}


@pytest.mark.parametrize("case", DECLINED)
def test_it_declines(case):
    assert DECLINED[case]() is None


def test_it_declines_only_while_a_gradient_is_recorded():
    logits = ones(3, 8)
    logits.stop_gradient = False
    assert direct([logits, None, None]) is None
    with paddle.no_grad():
        assert direct([logits, None, None])[0].stop_gradient


def test_it_keeps_no_reference():
    logits = ones(3, 8)
    before = sys.getrefcount(logits)
    outputs = [weakref.ref(each) for each in direct([logits, None, None])]
    assert [each() for each in outputs] == [None, None]
    assert sys.getrefcount(logits) == before


def test_threads_may_call_at_once(random):
    inputs = [[to_tensor(normal(random, "float32", 111, 8)), None, None] for _ in range(64)]
    with ThreadPoolExecutor(4) as pool:
        for given, outputs in zip(inputs, pool.map(direct, inputs), strict=True):
            assert_same_bits(outputs[0].numpy(), dispatched(given)[0].numpy())


def test_ops_and_layers_take_it(monkeypatch):
    layer, x = MoELayer(128, 128, 4, 2, shared_intermediate_size=128), ones(3, 128)
    quantized = layer.quantize("int8")
    monkeypatch.delattr(paddle.base.core.eager, "_run_custom_op")
    assert ops.route(x, 2)[1].tolist() == [[0, 1]] * 3
    with paddle.no_grad():
        assert layer(x).shape == quantized(x).shape == [3, 128]


def test_a_library_without_it_still_serves(monkeypatch):
    layer, x = MoELayer(16, 8, 4, 2), ones(3, 16)
    with paddle.no_grad():
        expected = layer(x).numpy()
        monkeypatch.setattr(ctypes, "PyDLL", lambda _: object())
        fallback = Op("layer").direct
        assert fallback is custom_op.decline
        monkeypatch.setattr(registered("layer"), "direct", fallback)
        assert_same_bits(layer(x).numpy(), expected)
