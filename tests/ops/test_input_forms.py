"""Inputs in the forms that callers have them are accepted, or refused without a crash."""

import numpy as np
import paddle
import pytest
from support import (
    X_IDS,
    X_OFFSETS,
    X,
    assert_same_bits,
    call,
    gradients,
    load,
    normal,
    randomize,
)
from support.catalogue import NAMES, draw

from paddle_moe import ExpertChoiceLayer, MoELayer, ops, reference, update_selection_bias
from paddle_moe._dtypes import to_tensor


def auto_parallel(tensor):
    mesh = paddle.distributed.ProcessMesh([0], dim_names=["x"])
    return paddle.distributed.shard_tensor(tensor, mesh, [paddle.distributed.Replicate()])


def sparse(tensor):
    return paddle.ones(tensor.shape).to_sparse_coo(tensor.ndim)


each_kind = pytest.mark.parametrize("convert", [auto_parallel, sparse])
NOT_DENSE = "must be a dense tensor, got an? (auto-parallel|sparse) one"


@each_kind
@pytest.mark.parametrize("name", [name for name in NAMES if "int" not in name])
def test_no_input_may_be_other_than_dense(random, name, convert):
    drawn = draw(name, random, dtype="float32", tokens=9, hidden=8, inner=8, bias=True)
    for key, array in drawn.arguments.items():
        if isinstance(array, np.ndarray):
            with pytest.raises(TypeError, match=NOT_DENSE):
                drawn.forward(**{key: convert(to_tensor(array))})


@each_kind
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("kind", [MoELayer, ExpertChoiceLayer])
def test_nor_may_a_parameter(kind, grad, convert):
    for sublayer, name in (("router", "weight"), ("experts", "w_in"), ("experts", "b_out")):
        layer = kind(8, 8, 4, 2, bias=True)
        parameters = getattr(layer, sublayer)._parameters
        parameters[name] = convert(parameters[name])
        with paddle.set_grad_enabled(grad), pytest.raises(TypeError, match=NOT_DENSE):
            layer(paddle.ones([1, 3, 8]))


@each_kind
def test_nor_may_a_weight_to_quantise_or_a_load(convert):
    with pytest.raises(TypeError, match=NOT_DENSE):
        ops.quantize_weight(convert(paddle.ones([8, 8])), "int8")
    with pytest.raises(TypeError, match=NOT_DENSE):
        ops.count_load_(convert(paddle.zeros([3], "int64")), to_tensor(X_IDS))


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda counts: list(np.int8(counts))])
def test_counts_may_be_on_the_host(device, random, form):
    counts, w = [2, 2, 2], normal(random, "float32", 3, 8, 5)
    for op, before, after in (
        (ops.grouped_gemm, [normal(random, "float32", 7, 8), w], []),
        (ops.masked_grouped_gemm, [normal(random, "float32", 3, 2, 8), w], []),
        (lambda *given: ops.moe_scatter(*given)[0], [X], [X_IDS, X_OFFSETS]),
    ):
        actual = op(*map(to_tensor, before), form(counts), *map(to_tensor, after))
        assert_same_bits(actual.numpy(), call(op, *before, np.array(counts), *after))


@pytest.mark.parametrize("full_graph", [False, True])
def test_a_list_of_counts_is_traced(random, full_graph):
    x, w = normal(random, "float32", 7, 8), normal(random, "float32", 3, 8, 5)

    def product(x, w):
        return ops.grouped_gemm(x, w, [2, 0, 4])

    traced = paddle.jit.to_static(product, full_graph=full_graph)
    dy = normal(random, "float32", 7, 5)
    assert_same_bits(gradients(traced, [x, w], dy)[1], gradients(product, [x, w], dy)[1])


def as_scalar(value):
    narrow = {bool: np.bool_, int: np.uint8, float: np.float32}
    return narrow.get(type(value), lambda other: other)(value)


def without_axes(value):
    return np.array(value) if isinstance(value, (int, float)) else value


each_numpy_form = pytest.mark.parametrize("numpy", [as_scalar, without_axes])


@each_numpy_form
@pytest.mark.parametrize("mode", ["eager", "no_grad", "quantised", "sot"])
def test_a_layers_options_may_be_numpy_numbers(random, numpy, mode):
    options = {"hidden_size": 136, "intermediate_size": 130, "num_experts": 4, "top_k": 2}
    options |= {"num_groups": 2, "top_groups": 1, "renormalize": True, "scale": 1.5, "bias": True}
    options |= {"capacity_factor": 1.25, "shared_intermediate_size": 8, "recompute": True}
    plain, x = MoELayer(**options), normal(random, "float32", 9, 136)
    layer = MoELayer(**{name: numpy(value) for name, value in options.items()})
    load(layer, randomize(plain, random))
    if mode == "quantised":
        plain, layer = plain.quantize("int4"), layer.quantize("int4")
    if mode == "sot":
        layer = paddle.jit.to_static(layer, full_graph=False)
    with paddle.set_grad_enabled(mode != "no_grad"):
        assert_same_bits(call(layer, x), call(plain, x))


def with_stored_weights(x, hidden, inner, gated):
    def weight(shape, gated):
        shapes = ops.QuantizedWeight.stored_shapes("int8", shape, gated=gated)
        stored = np.ones(shapes.values, np.uint8), np.ones(shapes.scales, np.float32)
        return ops.QuantizedWeight.from_stored(*map(to_tensor, stored), "int8", shape, gated=gated)

    return ops.shared_expert(x, weight([hidden, 16], gated), weight([inner, hidden], False))


@each_numpy_form
def test_an_ops_options_may_be_numpy_numbers(device, random, numpy):
    logits, x = normal(random, "float32", 3, 8), normal(random, "float32", 3, 8)
    for op, arrays, options in (
        (ops.route, [logits], [2, "sigmoid", True, None, 4, 2, "max", 1.5]),
        (ops.top_k_gating, [logits], [2]),
        (ops.permute, [x, X_IDS], [5]),
        (lambda *given: ops.moe_deepgemm_permute(*given)[1:], [x, X_IDS], [3, 200]),
        (ops.expert_choice_route, [logits[None]], [2]),
        (lambda logits, z: (ops.router_loss(logits, z=z),), [logits], [0.5]),
        (lambda *given: (with_stored_weights(*given),), [x], [8, 8, True]),
    ):
        actual = op(*map(to_tensor, arrays), *map(numpy, options))
        for tensor, expected in zip(actual, call(op, *arrays, *options), strict=True):
            assert_same_bits(tensor.numpy(), expected)


def test_the_reference_takes_an_integer_mask(random):
    logits, mask = normal(random, "float32", 2, 5, 4), random.integers(0, 3, (2, 5))
    for function in (
        lambda mask: reference.route(logits[0], 2, mask=mask[0]),
        lambda mask: reference.expert_choice_route(logits, 4, mask),
        lambda mask: reference.z_loss(logits, mask=mask),
    ):
        np.testing.assert_equal(function(mask), function(mask != 0))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("kind", [MoELayer, ExpertChoiceLayer])
def test_a_layer_takes_a_tokenisers_mask(device, random, kind, grad):
    layer, x = kind(16, 8, 4, 2), normal(random, "float32", 2, 9, 16)
    mask = random.integers(0, 3, (2, 9))
    randomize(layer, random)
    with paddle.set_grad_enabled(grad):
        assert_same_bits(call(layer, x, mask=mask), call(layer, x, mask=mask != 0))


def test_a_layer_routes_and_balances_with_a_row_as_its_selection_bias(device, random):
    layer, x = MoELayer(16, 8, 4, 2, selection_bias=True), normal(random, "float32", 9, 16)
    bias, results = randomize(layer, random)["router.selection_bias"], []
    for shaped in (bias, bias[None]):
        layer.router.selection_bias = to_tensor(shaped)
        y = call(layer, x)
        update_selection_bias(layer, 0.5)
        results.append(np.append(y, layer.router.selection_bias.numpy()))
    assert_same_bits(*results)
