"""Experts and layers with adapters or quantised weights, and what the reference makes of them."""

from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
import pytest

from paddle_moe import MoELayer, ops, reference, reference_gradients
from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe._paddle.tensors import share_memory, unfilled_parameter
from support import assert_rows_close, call, normal, random_layer
from support.backward import ADAPTERS, MATHS, ROUTING, assert_gradients_close, backward, upload
from support.quantized import E4M3_STEP, FP8_FORMATS, row_errors

BASE = "w_in", "w_out", "b_in", "b_out"
SCALE = 1.5
ADAPTER_KEYS = [f"experts.{name}" for name in ADAPTERS]
each_rank = pytest.mark.parametrize("rank", [None, 16], ids=["no adapters", "adapters"])


def draw_adapters(random, dtype, w_in, w_out, ranks):
    """By name. Each pair adds about half of what its matrix gives.

    `ranks` are those of w_in's pair and w_out's. None leaves that pair out.
    """
    adapters = {}
    for side, w, rank in zip(("in", "out"), (w_in, w_out), ranks, strict=True):
        if rank is not None:
            experts, inputs, outputs = w.shape
            a = normal(random, dtype, experts, inputs, rank, scale=inputs**-0.5)
            b = normal(random, dtype, experts, rank, outputs, scale=0.5 / SCALE * rank**-0.5)
            adapters |= {f"lora_{side}_a": a, f"lora_{side}_b": b}
    return adapters


def adapted(random, case, ranks=(16, 16)):
    """The arguments of `fused_experts`, and adapters for them."""
    return case | draw_adapters(random, case["x"].dtype.name, case["w_in"], case["w_out"], ranks)


def with_adapters(function, scale=SCALE):
    """A `fused_experts` that takes each adapter by its name, as its gradient is named."""

    def by_name(*arguments, **named):
        adapters = [named.pop(name, None) for name in ADAPTERS]
        lora = ops.LoRA(*adapters, scale) if any(a is not None for a in adapters) else None
        return function(*arguments, **named, lora=lora)

    return by_name


def expected_gradients(dy, case, frozen, scale=SCALE):
    function = with_adapters(reference_gradients.fused_experts, scale)
    found = function(dy, **case, frozen_matrices={"w_in", "w_out"} <= set(frozen))
    return {name: each for name, each in found.items() if name not in frozen}


def experts_gradients(dy, case, frozen=BASE, **options):
    function = partial(with_adapters(ops.fused_experts), **options)
    return backward(function, dy, case, _arrays_among(frozen, case))


def _arrays_among(names, case):
    return [name for name in names if isinstance(case.get(name), np.ndarray)]


def check_step(dy, case, frozen=BASE, exact=None, **options):
    """Holds y and the gradients of `fused_experts` to the reference, and returns the gradients.

    `exact` are the reference's arguments, if they differ. `options` are for the op alone.
    """
    exact, function, outputs = exact or case, with_adapters(ops.fused_experts), []

    def recording(**arguments):
        y = function(**arguments, **options)
        outputs.append(to_numpy(y))
        return y

    found = backward(recording, dy, case, _arrays_among(frozen, case))
    with paddle.no_grad():
        outputs.append(call(function, **case, **options))
    expected = with_adapters(reference.fused_experts)(**exact)
    for y in outputs:
        assert y.dtype == dy.dtype
        assert_rows_close(y, expected)
    assert_gradients_close(found, expected_gradients(dy, exact, frozen), dy.dtype.name)
    return found


def as_parameters(state, frozen=()):
    """Like `upload`. On Paddle 2.6 a plain tensor cannot have a `main_grad`."""
    given, leaves = upload(state, frozen)
    for name, tensor in leaves.items():
        given[name] = unfilled_parameter(tensor.shape, state[name].dtype.name)
        given[name].trainable = True
        share_memory(tensor, given[name])
    return given, {name: given[name] for name in leaves}


class LayerCase(NamedTuple):
    layer: MoELayer
    state: dict  # arrays, with the weights that quantised ones stand for
    maths: dict  # the layer's options that the reference takes
    dtype: str
    format: str | None

    def expected_output(self, x, mask=None):
        state, maths = self.state, self.maths
        logits = reference.router_gemm(x, state["router.weight"], bias=state.get("router.bias"))
        routing = {name: maths[name] for name in (*ROUTING, "scale") if name in maths}
        bias = state.get("router.selection_bias")
        weights, ids = reference.route(
            logits, self.layer.top_k, selection_bias=bias, mask=mask, **routing
        )
        others = {name: each for name, each in maths.items() if name not in routing}
        experts = with_adapters(reference.fused_experts)
        y = experts(x, ids, weights, **self._part("experts."), **others)
        if shared := self._part("shared_expert."):
            activation = maths.get("activation", "swiglu")
            return reference.shared_expert(x, **shared, add_to=y, activation=activation)
        return y

    def _part(self, prefix):
        return {k.removeprefix(prefix): v for k, v in self.state.items() if k.startswith(prefix)}

    def assert_output_close(self, y, x, mask=None):
        expected = self.expected_output(x, mask)
        if self.format in FP8_FORMATS:  # It rounds activations: see `assert_fp8_close`.
            assert row_errors(y, expected).max() <= 2 * E4M3_STEP
        else:
            assert_rows_close(y, expected)

    def expected_gradients(self, dy, x, scale=SCALE, **arguments):
        """Those of x and of the parameters that are not frozen."""
        wanted = [name for name, each in self.layer.named_parameters() if not each.stop_gradient]
        found = reference_gradients.moe_layer(
            dy, x, self.state, self.layer.top_k, lora_scale=scale, **self.maths, **arguments
        )
        return {name: found[name] for name in ("x", *wanted)}


def layer_case(random, sizes, dtype, options, format=None, rank=None, composed=False):
    """A layer of `sizes` (H, I, E, K) in training mode, with unit-scale state.

    Its routed experts' own matrices and biases are frozen if it has adapters.
    """
    layer, state = random_layer(random, sizes, composed, dtype=dtype, **options)
    if format:
        layer = layer.quantize(format)
        for name in [name for name in state if name.endswith(("w_in", "w_out"))]:
            block, matrix = name.split(".")
            state[name] = to_numpy(getattr(getattr(layer, block), matrix).dequantize())
        layer.train()
        unfreeze(layer)
    if rank:
        layer.add_lora(rank=rank, alpha=SCALE * rank)
        matrices = state["experts.w_in"], state["experts.w_out"]
        for name, array in draw_adapters(random, dtype, *matrices, (rank, rank)).items():
            state[f"experts.{name}"] = array
            to_tensor(array)._share_buffer_to(getattr(layer.experts, name))
    names = *MATHS, "capacity_factor", "weight_on_input"
    return LayerCase(layer, state, {n: options[n] for n in names if n in options}, dtype, format)


def unfreeze(layer):
    for parameter in layer.parameters():
        parameter.trainable = True


def check_layer_step(random, case, tokens):
    """Holds the layer's output and gradients to the reference, and returns the gradients."""
    layer, dtype = case.layer, case.dtype
    x, dy = normal(random, dtype, 2, tokens, layer.experts.hidden_size)
    mask = random.random(tokens) < 0.9
    found = backward(layer, dy, {"x": x, "mask": mask})
    assert_gradients_close(found, case.expected_gradients(dy, x, mask=mask), dtype)
    case.assert_output_close(call(layer, x, mask), x, mask)
    return found
