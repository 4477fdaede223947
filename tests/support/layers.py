"""Layers with many options, their expected output, and AMP on the CPU."""

import contextlib
import copy
import pickle

import paddle
import pytest
from paddle.amp.auto_cast import amp_initialize

from paddle_moe import MoELayer, reference
from support import randomize
from support.quantized import weight_dtype

ROUTING = {
    "scoring": "sigmoid",
    "renormalize": True,
    "num_groups": 4,
    "top_groups": 2,
    "scale": 2.5,
}
EVERYTHING = {
    **ROUTING,
    "activation": "geglu",
    "bias": True,
    "router_bias": True,
    "selection_bias": True,
    "router_dtype": "float32",
    "shared_intermediate_size": 56,
    "shared_gate": True,
}
each_configuration = pytest.mark.parametrize(
    "options", [{}, {"shared_intermediate_size": 24}, EVERYTHING], ids=["plain", "shared", "all"]
)
HIDDEN = 136


def new_layer(random, dtype="float32", options=EVERYTHING, composed=False):
    layer = MoELayer(HIDDEN, 40, 12, 3, dtype, **options)
    if composed:
        layer.router.register_forward_post_hook(lambda *_: None)
    return layer, randomize(layer, random)


def quantized_layer(random, format, composed=False):
    return new_layer(random, weight_dtype(format), composed=composed)[0].quantize(format)


def expected_output(state, x, top_k, options, mask=None):
    activation = options.get("activation", "swiglu")
    logits = reference.router_gemm(x, state["router.weight"], bias=state.get("router.bias"))
    routing = {name: options[name] for name in ROUTING if name in options}
    bias = state.get("router.selection_bias")
    weights, ids = reference.route(logits, top_k, selection_bias=bias, mask=mask, **routing)
    matrices = [state.get(f"experts.{name}") for name in ("w_in", "w_out", "b_in", "b_out")]
    y = reference.fused_experts(x, ids, weights, *matrices, activation)
    if "shared_expert.w_in" not in state:
        return y
    w_in, w_out, gate = (state.get(f"shared_expert.{name}") for name in ("w_in", "w_out", "gate"))
    return reference.shared_expert(x, w_in, w_out, gate=gate, add_to=y, activation=activation)


@contextlib.contextmanager
def auto_cast(level, dtype):
    """What `paddle.amp.auto_cast` does, which on the CPU it declines to."""
    tracer = paddle.base.framework._dygraph_tracer()
    before = tracer._amp_level, tracer._amp_dtype
    tracer._amp_level, tracer._amp_dtype = getattr(paddle.base.core.AmpLevel, level), dtype
    try:
        yield
    finally:
        tracer._amp_level, tracer._amp_dtype = before


def decorate(model, dtype):
    """Likewise for `paddle.amp.decorate` at O2."""
    amp_initialize([model], dtype, None)


def _unpickled(layer):
    try:
        pickle.dumps(paddle.nn.Linear(1, 1))
    except TypeError:
        pytest.skip("this Paddle, like 2.6 and 3.0.0, cannot pickle even its own layers")
    return pickle.loads(pickle.dumps(layer))


each_copier = pytest.mark.parametrize("copier", [copy.deepcopy, _unpickled], ids=["copy", "pickle"])
