"""Quantised ops in static graphs and exported models, and which of them have gradients."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from support import assert_rows_close, assert_same_bits, call, normal
from support.backward import each_tracer
from support.quantized import each_format, layer_op, weight_dtype

from paddle_moe import ops
from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe.ops import QuantizedWeight

SHAPES = {"w_in": (3, 40, 48), "w_out": (3, 24, 40), "shared_in": (40, 32), "shared_out": (16, 40)}


class Block(paddle.nn.Layer):
    def __init__(self, random, format):
        super().__init__()
        self.format = format
        for name, shape in SHAPES.items():
            w = to_tensor(normal(random, weight_dtype(format), *shape, scale=0.2))
            weight = ops.quantize_weight(w, format, gated=name.endswith("in"))
            self.register_buffer(f"{name}_values", weight.values)
            self.register_buffer(f"{name}_scales", weight.scales)
        self.register_buffer("router", to_tensor(normal(random, "float32", 3, 40)))

    def weight(self, name):
        values, scales = getattr(self, f"{name}_values"), getattr(self, f"{name}_scales")
        return QuantizedWeight(values, scales, self.format, SHAPES[name], name.endswith("in"))

    def forward(self, x):
        weights, expert_ids = ops.route(ops.router_gemm(x, self.router), 2)
        y = ops.fused_experts(x, expert_ids, weights, self.weight("w_in"), self.weight("w_out"))
        return ops.shared_expert(x, self.weight("shared_in"), self.weight("shared_out"), add_to=y)


@each_format
@pytest.mark.parametrize("exported", [False, True])
def test_to_static_and_export_with_any_number_of_tokens(random, tmp_path, format, exported):
    block, spec = Block(random, format), [InputSpec([None, 40])]
    block.eval()
    batches = [normal(random, "float32", tokens, 40) for tokens in (1, 7)]
    eager = [call(block, x) for x in batches]
    if exported:
        paddle.jit.save(block, str(tmp_path / "block"), input_spec=spec)
        static = paddle.jit.load(str(tmp_path / "block"))
    else:
        static = paddle.jit.to_static(block, input_spec=spec, full_graph=True)
    for x, expected in zip(batches, eager, strict=True):
        assert_same_bits(call(static, x), expected)


def described(*values):
    return [(str(each.dtype).split(".")[-1].lower(), *each.shape) for each in values]


@each_format
def test_inferred_shapes_and_dtypes_of_weights(static_data, format):
    shape = (3, 131, 150)
    w = static_data(weight_dtype(format, "float16"), *shape)
    weight = ops.quantize_weight(w, format, gated=True)
    for tensors, shapes in [
        ((weight.values, weight.scales), QuantizedWeight.kernel_shapes(format, shape, gated=True)),
        (weight.stored(), QuantizedWeight.stored_shapes(format, shape, gated=True)),
    ]:
        scales = {"mxfp4": "uint8", "int4_g32_zp": "float16"}.get(format, "float32")
        assert described(*tensors) == [("uint8", *shapes.values), (scales, *shapes.scales)]
    assert described(weight.dequantize("float16")) == [("float16", *shape)]


@pytest.mark.parametrize("capacity", [-1, 5])
def test_inferred_shapes_and_dtypes_of_the_masked_gemm(static_data, capacity):
    x = ops.quantize_rows(static_data("float32", 4, capacity, 130))
    assert described(*x) == [("uint8", 4, capacity, 130), ("float32", 4, capacity, 2)]
    w = static_data("uint8", 4, 24, 130), static_data("float32", 4, 1, 2)
    y = ops.masked_grouped_gemm(
        x, w, static_data("int32", 4), True, activation="swiglu", out_dtype="float16"
    )
    assert described(y) == [("float16", 4, capacity, 12)]


class Calls(Block):
    """Each op as a method of float tensors. The weights hold eager tensors, as a user's would."""

    INPUTS = {
        "experts": {"x": (5, 40), "weights": (5, 2), "b_out": (3, 40)},
        "shared": {"x": (5, 40), "gate": (1, 40), "add_to": (5, 40)},
        "scaled": {"x": (5, 40), "scales": (1, 1, 1)},
        "masked": {"x": (3, 5, 24), "bias": (3, 40)},
        "layer": {"x": (5, 40), "router": (3, 40), "bias": (3,)},
    }

    def __init__(self, random):
        super().__init__(random, "fp8")
        self.w_in, self.w_out, self.shared_in, self.shared_out = map(self.weight, SHAPES)
        self.expert_ids = to_tensor(random.integers(0, 3, (5, 2)))
        self.counts = to_tensor(np.array([5, 5, 5]))
        self.masked_w = self.w_out.stored()

    def experts(self, x, weights, b_out):
        return ops.fused_experts(x, self.expert_ids, weights, self.w_in, self.w_out, None, b_out)

    def shared(self, x, gate, add_to):
        return ops.shared_expert(x, self.shared_in, self.shared_out, gate=gate, add_to=add_to)

    def scaled(self, x, scales):
        w_out = QuantizedWeight(self.shared_out.values, scales, "fp8", self.shared_out.shape)
        return ops.shared_expert(x, self.shared_in, w_out)

    def masked(self, x, bias):
        return ops.masked_grouped_gemm(
            ops.quantize_rows(x), self.masked_w, self.counts, True, bias=bias, out_dtype="float32"
        )

    def layer(self, x, router, bias):
        return layer_op(x, router, self.w_in, self.w_out, top_k=1, router_bias=bias)[0]


@each_tracer
@pytest.mark.parametrize("op", ["forward", "experts", "shared", "masked"])
def test_tracers_find_the_tensors_of_a_weight(random, to_static, op):
    calls, shapes = Calls(random), Calls.INPUTS.get(op, {"x": (5, 40)})
    arrays = [normal(random, "float32", *shape) for shape in shapes.values()]
    expected = call(getattr(calls, op), *arrays)
    assert_same_bits(call(to_static(getattr(calls, op)), *arrays), expected)


def forward_and_backward(calls, op, wanted, static):
    """The gradient of the input `wanted`. Asking for it must not change the result."""
    function, random = getattr(calls, op), np.random.default_rng(1)
    arrays = {name: normal(random, "float32", *shape) for name, shape in Calls.INPUTS[op].items()}
    expected = call(function, **arrays)
    tensors = {name: to_tensor(array) for name, array in arrays.items()}
    tensors[wanted].stop_gradient = False
    if static:
        function = paddle.jit.to_static(function, full_graph=True)
    y = function(*tensors.values())
    assert_same_bits(to_numpy(y), expected)
    y.backward(to_tensor(expected))
    return to_numpy(tensors[wanted].grad)


@pytest.mark.parametrize(
    ("op", "wanted"),
    [(op, name) for op in ("experts", "shared", "layer") for name in Calls.INPUTS[op]],
)
def test_a_traced_gradient_equals_an_eager_one(random, op, wanted):
    calls = Calls(random)  # to_static does not keep it alive
    eager, traced = (forward_and_backward(calls, op, wanted, static) for static in (False, True))
    assert_rows_close(traced, eager)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("op", "wanted"), [("masked", "x"), ("masked", "bias"), ("scaled", "scales")]
)
def test_the_forward_works_and_the_backward_raises(random, op, wanted, static):
    calls = Calls(random)
    # The type of the error is Paddle's choice.
    with pytest.raises((ValueError, OSError), match="quantised (inputs|weight) has no gradient"):
        forward_and_backward(calls, op, wanted, static)
