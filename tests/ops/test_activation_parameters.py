"""An `Activation` carries its parameters through every op, layer and tracer."""

import copy
import functools
import pickle

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from support import (
    assert_matches_reference,
    assert_rows_close,
    assert_same_bits,
    call,
    experts_case,
    normal,
    random_layer,
)
from support.backward import (
    assert_gradients_match_reference,
    choice_step,
    each_tracer,
    experts_step,
    gemm_step,
    shared_step,
)
from support.layers import each_copier, expected_output

from paddle_moe import Activation, MoELayer, ops, reference
from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe.ops import _activations, _options

# The limit is small enough to clamp many of the values that the tests draw.
CLAMPED = Activation("clamped_swiglu", alpha=0.7, limit=0.4)


def test_it_is_a_value():
    usual = Activation("clamped_swiglu")
    assert (usual.alpha, usual.limit, usual.gated) == (1.702, 7, True)
    assert len({usual, Activation("clamped_swiglu", limit=np.int64(7)), CLAMPED}) == 2
    assert pickle.loads(pickle.dumps(CLAMPED)) == copy.deepcopy(CLAMPED) == CLAMPED
    assert repr(CLAMPED) == "Activation('clamped_swiglu', alpha=0.7, limit=0.4)"
    assert repr(Activation("relu")) == "Activation('relu')"
    with pytest.raises(AttributeError, match="frozen"):
        usual.limit = 1


@pytest.mark.parametrize(
    ("name", "parameters", "error", "message"),
    [
        ("swish", {}, ValueError, "activation must be one of None, swiglu"),
        ("swiglu", {"limit": 7}, ValueError, "swiglu takes no limit"),
        (None, {"alpha": 1}, ValueError, "None takes no alpha"),
        ("clamped_swiglu", {"alpha": 0}, ValueError, "alpha must be positive"),
        ("clamped_swiglu", {"limit": -1}, ValueError, "limit must be positive"),
        ("clamped_swiglu", {"limit": 1e-60}, ValueError, "limit must be positive in float32"),
        ("clamped_swiglu", {"limit": float("inf")}, ValueError, "limit must be finite"),
        ("clamped_swiglu", {"alpha": float("nan")}, ValueError, "alpha must be finite"),
        ("clamped_swiglu", {"limit": "7"}, TypeError, "limit must be a number"),
    ],
)
def test_a_bad_parameter_is_refused(name, parameters, error, message):
    with pytest.raises(error, match=message):
        Activation(name, **parameters)


def test_a_required_parameter_is_asked_for(monkeypatch):
    table = _activations.ACTIVATIONS
    monkeypatch.setitem(table, "geglu", table["geglu"]._replace(parameters={"limit": None}))
    with pytest.raises(
        ValueError, match=r"geglu needs a limit: pass .*Activation\('geglu', limit="
    ):
        MoELayer(8, 8, 4, 2, activation="geglu")


def test_every_op_with_an_activation_has_options_for_its_parameters():
    ops_with_one = {op for (_, op), names in _options._table().items() if "activation" in names}
    assert {"layer", "fp8_masked_gemm"} < ops_with_one
    for op in ops_with_one:
        ints, floats = _options.option_names(op)
        settings = {name: CLAMPED for name in ints if name.endswith("activation")}
        assert _options.option_numbers(settings).keys() <= {*ints, *floats}


@pytest.mark.parametrize("name", ["swiglu", "clamped_swiglu", "relu", None])
def test_without_parameters_it_is_its_name(device, random, name):
    case = experts_case(random, "bfloat16", 19, 24, 16, 4, 2, activation=name)
    expected = call(ops.fused_experts, **case)
    assert_same_bits(call(ops.fused_experts, **case | {"activation": Activation(name)}), expected)


STEPS = {
    "fused_experts": lambda random: experts_step(random, "float32", 19, 24, 16, 4, 2),
    "shared_expert": lambda random: shared_step(random, "float32", 19, 24, 16),
    "expert_choice": lambda random: choice_step(random, "float32", (2, 32), 24, 16, 4),
    "grouped_gemm": lambda random: gemm_step(
        random, "float32", [19], [7, 0, 12], 24, 16, False, "swiglu"
    ),
}


@pytest.mark.parametrize("op", STEPS)
def test_an_op_and_its_gradients_match_the_reference(device, random, op):
    dy, arguments = STEPS[op](random)
    arguments["activation"] = CLAMPED
    assert_matches_reference(op, **arguments)
    assert_gradients_match_reference(op, "float32", dy, arguments)


def test_the_masked_gemms_take_it(device, random):
    x, w = normal(random, "float32", 2, 5, 128), normal(random, "float32", 2, 256, 128, scale=0.1)
    assert_matches_reference(
        "masked_grouped_gemm", x, w, np.array([5, 5]), True, activation=CLAMPED
    )
    weight = ops.quantize_weight(to_tensor(w.transpose(0, 2, 1)), "fp8")
    rows = ops.quantize_rows(to_tensor(x))
    gemm = functools.partial(ops.masked_grouped_gemm, rows, weight.stored(), [5, 5], True)
    z, y = (to_numpy(gemm(activation=each, out_dtype="float32")) for each in (None, CLAMPED))
    assert_rows_close(y, reference.activate(z.astype(np.float64), CLAMPED))


OPTIONS = {"activation": CLAMPED, "shared_intermediate_size": 8}


def new_case(random, composed=False):
    layer, state = random_layer(random, (24, 16, 4, 2, "float32"), composed, **OPTIONS)
    x = normal(random, "float32", 19, 24)
    return layer, x, expected_output(state, x, 2, OPTIONS)


each_route = pytest.mark.parametrize("composed", [False, True], ids=["one_op", "composed"])


@each_route
@pytest.mark.parametrize("grad", [False, True])
def test_a_layer_matches_the_reference(device, random, composed, grad):
    layer, x, expected = new_case(random, composed)
    with paddle.set_grad_enabled(grad):
        assert_rows_close(call(layer, x), expected)
    assert layer.activation is CLAMPED and repr(CLAMPED) in repr(layer)


@pytest.mark.parametrize("format", [None, "int8"])
def test_the_shared_expert_has_parameters_of_its_own(device, random, format):
    layer, x, _ = new_case(random)
    layer = layer.quantize(format) if format else layer
    before = call(layer, x)
    layer.shared_expert.activation = Activation("clamped_swiglu", alpha=3, limit=0.1)
    as_one_op = call(layer, x)
    layer.router.register_forward_post_hook(lambda *_: None)
    assert_rows_close(as_one_op, call(layer, x))
    assert not np.allclose(as_one_op, before)


@each_copier
def test_a_copy_keeps_it(random, copier):
    layer, x, expected = new_case(random)
    assert_rows_close(call(copier(layer), x), expected)


@each_tracer
def test_a_traced_layer_keeps_it(random, to_static):
    layer, x, expected = new_case(random)
    assert_rows_close(call(to_static(layer), x), expected)


def given_one(x, w_in, w_out):
    return ops.shared_expert(x, w_in, w_out, activation=CLAMPED)


def making_one(x, w_in, w_out):
    activation = Activation("clamped_swiglu", alpha=0.7, limit=0.4)
    return ops.shared_expert(x, w_in, w_out, activation=activation)


def assert_clamps(random, shared_expert):
    arrays = [normal(random, "float32", *shape) for shape in ((5, 8), (8, 12), (6, 8))]
    expected = reference.shared_expert(*arrays, activation=CLAMPED)
    x, w_in, w_out = map(to_tensor, arrays)
    x.stop_gradient = False
    assert_rows_close(to_numpy(shared_expert(x, w_in, w_out)), expected)


@each_tracer
def test_a_traced_op_takes_it(random, to_static):
    assert_clamps(random, to_static(given_one))


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_traced_function_may_make_one(random, full_graph):
    assert_clamps(random, paddle.jit.to_static(making_one, full_graph=full_graph))


@each_route
def test_an_exported_model_keeps_it(random, tmp_path, composed):
    layer, x, expected = new_case(random, composed)
    layer.eval()
    paddle.jit.save(layer, str(tmp_path / "model"), input_spec=[InputSpec([None, 24])])
    with paddle.no_grad():
        assert_rows_close(call(paddle.jit.load(str(tmp_path / "model")), x), expected)
