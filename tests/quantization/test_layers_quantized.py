"""What `quantize` returns, and that it behaves as a layer."""

import copy
import itertools
import weakref

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from support import (
    GATED,
    assert_rows_close,
    assert_same_bits,
    assert_same_state,
    call,
    forget_failed_launches,
    load,
    normal,
    randomize,
    state_of,
)
from support.backward import each_tracer
from support.layers import (
    EVERYTHING,
    HIDDEN,
    auto_cast,
    decorate,
    each_configuration,
    expected_output,
    new_layer,
    quantized_layer,
)
from support.quantized import FORMATS, GROUPED_FORMATS, each_format, token_dtype, weight_dtype

from paddle_moe import ExpertChoiceLayer, Experts, MoELayer, SharedExpert, ops, reference
from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe.ops import _dispatch

each_route = pytest.mark.parametrize("composed", [False, True], ids=["one_op", "composed"])


def dequantized(state, format, options):
    def round_trip(name, w):
        gated = name.endswith("w_in") and options.get("activation", "swiglu") in GATED
        stored = reference.quantize_weight(w, format, gated=gated)
        return reference.dequantize_weight(*stored, format, w.shape, gated=gated)

    return {n: round_trip(n, a) if n.endswith(("w_in", "w_out")) else a for n, a in state.items()}


@each_route
@each_configuration
@pytest.mark.parametrize(
    ("format", "dtype"),
    [*itertools.product(["int8", "int4", "mxfp4"], ["float32", "bfloat16"]), ("bf12", "bfloat16")],
)
def test_it_matches_the_reference(device, random, format, dtype, options, composed):
    layer, state = new_layer(random, dtype, options, composed)
    x, mask = normal(random, dtype, 19, HIDDEN), random.random(19) < 0.8
    expected = expected_output(dequantized(state, format, options), x, 3, options, mask)
    assert_rows_close(call(layer.quantize(format), x, mask), expected)


@each_format
@each_route
@each_configuration
def test_it_equals_the_quantized_ops(device, random, format, options, composed):
    layer, state = new_layer(random, weight_dtype(format), options, composed)
    x, activation = normal(random, weight_dtype(format), 19, HIDDEN), layer.experts.activation

    def matrices(block):
        w_in = ops.quantize_weight(block.w_in, format, gated=True)
        return w_in, ops.quantize_weight(block.w_out, format)

    weights, ids = call(layer.router, x)
    biases = state.get("experts.b_in"), state.get("experts.b_out")
    y = call(ops.fused_experts, x, ids, weights, *matrices(layer.experts), *biases, activation)
    assert_same_bits(call(layer.experts.quantize(format), x, ids, weights), y)
    if shared := layer.shared_expert:
        given = {"gate": state.get("shared_expert.gate"), "add_to": y, "activation": activation}
        both = call(ops.shared_expert, x, *matrices(shared), **given)
        assert_same_bits(call(shared.quantize(format), x, y), both)
        y = both
    assert_rows_close(call(layer.quantize(format), x), y)


@each_format
def test_a_stock_layer_takes_the_shortcut(device, random, monkeypatch, format):
    small, x = quantized_layer(random, format), normal(random, weight_dtype(format), 19, HIDDEN)
    with monkeypatch.context() as patch:
        patch.setattr(_dispatch.registered("quantized_layer"), "direct", lambda *_: None)
        expected = call(small, x)
    monkeypatch.delattr(_dispatch, "call_op")
    assert_same_bits(call(small, x), expected)


def test_the_shortcut_keeps_no_weight_and_sees_new_ones(device, random):
    layer, x = new_layer(random)[0], normal(random, "float32", 19, HIDDEN)
    small, other = layer.quantize("int8"), layer.quantize("int4")
    call(small, x)
    replaced = weakref.ref(small.experts.w_in)
    small.shared_expert, small.experts.w_in = other.shared_expert, other.experts.w_in
    assert replaced() is None
    with pytest.raises(ValueError, match="must have one format, got int4 and int8"):
        call(small, x)
    small.experts.w_out = other.experts.w_out
    assert_same_bits(call(small, x), call(other, x))


@pytest.mark.parametrize("sublayer", ["experts", "shared_expert"])
def test_one_sublayer_may_be_quantized_alone(device, random, sublayer):
    (layer, state), x = new_layer(random), normal(random, "float32", 19, HIDDEN)
    setattr(layer, sublayer, getattr(layer, sublayer).quantize("int4"))
    state |= {
        n: a for n, a in dequantized(state, "int4", EVERYTHING).items() if sublayer + "." in n
    }
    with paddle.no_grad():
        assert_rows_close(call(layer, x), expected_output(state, x, 3, EVERYTHING))


def test_the_original_is_unchanged_and_independent(device, random):
    (layer, state), x = new_layer(random), normal(random, "float32", 19, HIDDEN)
    small = layer.quantize("int8")
    assert_same_state(state_of(layer), state)
    assert layer.training and all(each.trainable for each in layer.parameters())
    assert not small.training and all(each.stop_gradient for each in small.parameters())
    assert [name for name, _ in small.named_parameters()] == [
        "router.weight",
        "router.bias",
        "experts.b_in",
        "experts.b_out",
        "shared_expert.gate",
    ]
    assert "format=int8" in repr(small)
    before = call(small, x)
    for name, tensor in layer.state_dict().items():
        tensor.copy_(to_tensor(np.zeros_like(state[name])), True)
    layer.router.top_k = 1
    assert_same_bits(call(small, x), before)


def test_subclasses_and_foreign_sublayers_are_kept(random):
    class Doubled(Experts):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    layer, x = MoELayer(24, 16, 4, 2), normal(random, "float32", 19, 24)
    layer.experts, layer.shared_expert = Doubled(24, 16, 4), paddle.nn.Identity()
    state = dequantized(randomize(layer, random), "int8", {})
    assert_rows_close(call(layer.quantize("int8"), x), 2 * expected_output(state, x, 2, {}) + x)


@each_format
def test_deepcopy_and_moving(device, random, format):
    place = paddle.get_device()
    small, x = quantized_layer(random, format), normal(random, weight_dtype(format), 19, HIDDEN)
    expected, twin = call(small, x), copy.deepcopy(small)
    small.set_state_dict(quantized_layer(random, format).state_dict())
    assert not np.array_equal(call(small, x), expected)
    forget_failed_launches()
    model = paddle.nn.Sequential(twin).to("cpu")
    assert twin.experts.w_in.values.place.is_cpu_place()
    assert twin.shared_expert.w_out.scales.place.is_cpu_place()
    assert_same_bits(call(model.to(place), x), expected)


@each_format
@pytest.mark.parametrize(
    "cast",
    [
        decorate,
        lambda model, dtype: model.to("cpu", dtype),
        lambda model, dtype: model.astype(dtype),
    ],
    ids=["decorate", "to", "astype"],
)
def test_casting_leaves_values_and_scales_exact(random, format, cast):
    small = quantized_layer(random, format)
    before = {name: array for name, array in state_of(small).items() if ".w_" in name}
    cast(paddle.nn.Sequential(small), token_dtype(format, "float16"))
    assert len(before) == 8
    if format in GROUPED_FORMATS:
        # Paddle casts these scales with the layer, and 2.6 truncates where NumPy would round.
        for name in [name for name in before if name.endswith("scales")]:
            np.testing.assert_allclose(state_of(small)[name], before.pop(name), rtol=2**-10)
    assert_same_state({name: state_of(small)[name] for name in before}, before)
    dtype = to_numpy(small.experts.b_in).dtype.name
    assert call(small, normal(random, dtype, 3, HIDDEN)).dtype == dtype


@each_route
def test_amp_equals_the_half_precision_layer(random, composed):
    options = {"bias": True, "shared_intermediate_size": 24, "shared_gate": True}
    small = new_layer(random, options=options, composed=composed)[0].quantize("fp8")
    half, x = copy.deepcopy(small).to(dtype="bfloat16"), normal(random, "bfloat16", 19, HIDDEN)
    with auto_cast("O1", "bfloat16"):
        y = call(small, x.astype(np.float32))
    assert_same_bits(y, call(half, x))


@each_route
@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_sees_a_later_load(random, composed, full_graph):
    small, other = (new_layer(random, composed=composed)[0].quantize("int4") for _ in range(2))
    x = normal(random, "float32", 7, HIDDEN)
    expected = call(small, x)
    static = paddle.jit.to_static(small, full_graph=full_graph)
    assert_same_bits(call(static, x), expected)
    static.set_state_dict(other.state_dict())
    assert_same_bits(call(static, x), call(other, x))


@each_tracer
def test_the_one_op_breaks_no_graph(random, to_static):
    for format in FORMATS:  # SOT treats an option that varies differently
        small, x = quantized_layer(random, format), normal(random, weight_dtype(format), 7, HIDDEN)
        expected = call(small, x)
        assert_same_bits(call(to_static(small), x), expected)


@each_format
@each_route
def test_export(random, tmp_path, format, composed):
    model = paddle.nn.Sequential(quantized_layer(random, format, composed))
    batches = [normal(random, weight_dtype(format), tokens, HIDDEN) for tokens in (1, 7)]
    expected = [call(model, x) for x in batches]
    spec = InputSpec([None, HIDDEN], weight_dtype(format))
    paddle.jit.save(model, str(tmp_path / "model"), input_spec=[spec])
    (program,) = (each for each in tmp_path.iterdir() if each.suffix in (".json", ".pdmodel"))
    assert b"paddle_moe_quantized_" in program.read_bytes()
    assert b"paddle_moe_extended_" not in program.read_bytes()
    loaded = paddle.jit.load(str(tmp_path / "model"))
    with paddle.no_grad():
        for x, y in zip(batches, expected, strict=True):
            assert_same_bits(call(loaded, x), y)


@each_route
@pytest.mark.parametrize("name", ["router.weight", "experts.b_in", "shared_expert.gate"])
def test_an_unfrozen_parameter_gets_its_gradient(device, random, composed, name):
    layer, state = new_layer(random, composed=composed)
    small = layer.quantize("int8")
    x, dy = normal(random, "float32", 2, 3, HIDDEN)
    parameter = dict(small.named_parameters())[name]
    parameter.stop_gradient = False
    small(to_tensor(x)).backward(to_tensor(dy))
    load(layer, {k: v.astype("f") for k, v in dequantized(state, "int8", EVERYTHING).items()})
    layer(to_tensor(x)).backward(to_tensor(dy))
    assert_rows_close(to_numpy(parameter.grad), to_numpy(layer.state_dict()[name].grad))


@each_route
@pytest.mark.parametrize("sublayer", ["experts", "shared_expert"])
@pytest.mark.parametrize("part", ["values", "scales"])
def test_a_quantised_weights_own_gradient_is_refused(device, random, composed, sublayer, part):
    small = new_layer(random, composed=composed)[0].quantize("int8")
    getattr(getattr(small, sublayer).w_out, part).stop_gradient = False
    x, dy = map(to_tensor, normal(random, "float32", 2, 3, HIDDEN))
    y = small(x)
    with pytest.raises(ValueError, match="a quantised weight has no gradient"):
        y.backward(dy)


def test_bad_requests_are_named(device):
    layer, foreign, broken = MoELayer(8, 8, 4, 2), MoELayer(8, 8, 4, 2), SharedExpert(8, 8)
    for each in (layer, broken):
        randomize(each, np.random.default_rng(0))
    foreign.experts = paddle.nn.Identity()
    broken.w_out.copy_(to_tensor(np.full((8, 8), np.inf, np.float32)), True)
    for action, error, message in [
        (lambda: layer.quantize("fp4"), ValueError, "format must be one of fp8, int8, int4"),
        (lambda: layer.quantize("int8").quantize("fp8"), ValueError, "w_in is already in int8"),
        (lambda: foreign.quantize("fp8"), TypeError, "experts must be an Experts .* Identity"),
        (lambda: broken.quantize("int4"), ValueError, "cannot quantise w_out: .*must be finite"),
        (lambda: ExpertChoiceLayer(8, 8, 4).quantize("fp8"), NotImplementedError, "token choice"),
    ]:
        with pytest.raises(error, match=message):
            action()
