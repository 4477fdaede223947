"""The gradients of whole layers."""

import numpy as np
import paddle
import pytest
from support import each_dtype, normal, randomize
from support.backward import (
    EVERYTHING,
    MATHS,
    assert_gradients_close,
    assert_parts_close,
    assert_same_gradients,
    backward,
    each_tracer,
    take_gradients,
    trainable,
    upload,
)

from paddle_moe import ExpertChoiceLayer, FusedEcMoe, MoELayer, reference_gradients
from paddle_moe._dtypes import to_tensor

each_configuration = pytest.mark.parametrize(
    "options",
    [{}, {"renormalize": True, "activation": "gelu", "shared_intermediate_size": 24}, EVERYTHING],
    ids=["plain", "shared", "all"],
)


def layer_step(random, dtype, options, batch=(211,), sizes=(72, 40, 12, 3)):
    """A layer, dy, its arguments, and the reference's gradients."""
    layer = MoELayer(*sizes, dtype, **options)
    state = randomize(layer, random)
    x, dy = normal(random, dtype, 2, *batch, sizes[0])
    case = {"x": x, "mask": random.random(batch) < 0.8 if options else None}
    maths = {name: options[name] for name in (*MATHS, "capacity_factor") if name in options}
    expected = reference_gradients.moe_layer(dy, **case, state=state, top_k=sizes[3], **maths)
    return layer, dy, case, expected


@each_dtype
@each_configuration
@pytest.mark.parametrize("batch", [(3, 37), (5,), (0,)], ids=str)
def test_layer_matches_reference(device, random, dtype, options, batch):
    layer, dy, case, expected = layer_step(random, dtype, options, batch)
    assert_gradients_close(backward(layer, dy, case), expected, dtype)


@pytest.mark.parametrize("sizes", [(200, 136, 8, 2), (37, 19, 5, 2), (72, 40, 6, 1)], ids=str)
def test_layer_with_many_tokens(device, random, sizes):
    layer, dy, case, expected = layer_step(random, "bfloat16", {}, (989,), sizes)
    found = backward(layer, dy, case)
    assert_gradients_close(found, expected, "bfloat16")
    name = "router.weight"
    assert_parts_close(name, found[name], expected[name], "bfloat16", sizes[2])


@each_dtype
def test_layer_with_a_capacity_and_recompute(device, random, dtype):
    options = {**EVERYTHING, "capacity_factor": 0.7}
    layer, dy, case, expected = layer_step(random, dtype, options)
    found = backward(layer, dy, case)
    assert_gradients_close(found, expected, dtype)
    recomputing = MoELayer(72, 40, 12, 3, dtype, **options, recompute=True)
    for name, tensor in layer.state_dict().items():
        tensor._share_buffer_to(recomputing.state_dict()[name])
    assert_same_gradients(backward(recomputing, dy, case), found)


@each_configuration
def test_one_op_equals_the_sublayers_composed(random, options):
    """In float32 on the CPU, where Paddle can add the sublayers' gradients of x."""
    layer, dy, case, expected = layer_step(random, "float32", options)
    fused = backward(layer, dy, case)
    hook_calls = []
    layer.router.register_forward_post_hook(lambda *_: hook_calls.append(1))
    composed = backward(layer, dy, case)
    assert hook_calls == [1]
    assert_gradients_close(composed, expected, "float32")
    for name, gradient in fused.items():
        np.testing.assert_allclose(composed[name], gradient, 1e-5, 1e-5, err_msg=name)


def test_frozen_parameters_change_no_other_gradient(device, random):
    layer, dy, case, _ = layer_step(random, "bfloat16", EVERYTHING, (70,))
    everything, parameters = backward(layer, dy, case), trainable(layer)
    names = list(everything)
    alone = [{name} for name in names]
    mixed = [set(random.choice(names, 4, replace=False)) for _ in range(8)]
    for frozen in [*alone, *(set(names) - each for each in alone), *mixed, set()]:
        for name, parameter in parameters.items():
            parameter.stop_gradient = name in frozen
        found = backward(layer, dy, case, frozen & {"x"})
        assert_same_gradients(found, {n: everything[n] for n in names if n not in frozen})
        assert all(parameter.grad is None for parameter in parameters.values())


@pytest.mark.parametrize("composed", [False, True])
@each_tracer
def test_layer_under_to_static(random, composed, to_static):
    layer, dy, case, expected = layer_step(random, "float32", EVERYTHING)
    if composed:
        layer.router.register_forward_post_hook(lambda *_: None)
    static = to_static(layer)
    for _ in range(2):
        assert_gradients_close(backward(static, dy, case, layer=layer), expected, "float32")


def test_one_static_program_takes_any_number_of_tokens(random):
    layer = MoELayer(72, 40, 6, 2, bias=True)
    state = randomize(layer, random)
    spec = paddle.static.InputSpec([None, 72], stop_gradient=False)
    static = paddle.jit.to_static(layer, input_spec=[spec], full_graph=True)
    for tokens in (7, 111):
        x, dy = normal(random, "float32", 2, tokens, 72)
        expected = reference_gradients.moe_layer(dy, x, state, 2)
        assert_gradients_close(backward(static, dy, {"x": x}), expected, "float32")


@each_tracer
def test_unfreezing_under_to_static_gives_no_wrong_gradient(random, to_static):
    layer, dy, case, expected = layer_step(random, "float32", {})
    static, w_in = to_static(layer), layer.experts.w_in
    others = {name: each for name, each in expected.items() if name != "experts.w_in"}
    w_in.stop_gradient = True
    assert_gradients_close(backward(static, dy, case, layer=layer), others, "float32")
    w_in.stop_gradient = False
    given, leaves = upload(case)
    static(**given).backward(to_tensor(dy))
    # Paddle may keep the program that it traced. Then, as in its own layers, there is no gradient.
    wanted = others if w_in.grad is None else expected
    leaves |= {name: each for name, each in trainable(layer).items() if name in wanted}
    assert_gradients_close(take_gradients(leaves), wanted, "float32")


def test_expert_choice_layer(random):
    """On the CPU in float32, since x feeds two ops."""
    layer = ExpertChoiceLayer(72, 40, 6, 1.5, bias=True)
    state, (x, dy) = randomize(layer, random), normal(random, "float32", 2, 3, 37, 72)
    case = {"x": x, "mask": random.random((3, 37)) < 0.8}
    expected = reference_gradients.expert_choice_layer(dy, **case, state=state, capacity_factor=1.5)
    assert_gradients_close(backward(layer, dy, case), expected, "float32")
    static = paddle.jit.to_static(layer, full_graph=True)
    assert_gradients_close(backward(static, dy, case), expected, "float32")


@each_dtype
def test_expert_choice_layers_parameters(device, random, dtype):
    layer = ExpertChoiceLayer(72, 40, 6, 1.5, dtype, bias=True)
    state, (x, dy) = randomize(layer, random), normal(random, dtype, 2, 3, 37, 72)
    expected = reference_gradients.expert_choice_layer(dy, x, state, 1.5)
    del expected["x"]
    assert_gradients_close(backward(layer, dy, {"x": x}, ["x"]), expected, dtype)


@each_dtype
def test_fused_ec_moe(device, random, dtype):
    layer = FusedEcMoe(72, 40, 4, "gelu", dtype=dtype)
    state, (x, dy) = randomize(layer, random), normal(random, dtype, 2, 2, 128, 72)
    case = {"x": x, "gate": normal(random, dtype, 2, 128, 4)}
    expected = reference_gradients.fused_ec_moe_layer(dy, **case, state=state, act_type="gelu")
    assert_gradients_close(backward(layer, dy, case), expected, dtype)
