"""Every op that gives a row for each token, in every format, behind one interface.

`draw(name, random, setting)` makes a `Call`. A test over `NAMES` then reaches all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import paddle

from paddle_moe import ops, reference, reference_gradients
from paddle_moe._dtypes import FLOATS, to_tensor
from support import GATED, assert_rows_close, call, experts_case, normal, random_layer
from support.backward import assert_gradients_close, backward, choice_step, shared_step
from support.pipelines import PIPELINES, fp8_masked_gemm, masked_pipeline
from support.quantized import (
    FORMATS,
    FP8_FORMATS,
    GROUPED_FORMATS,
    assert_fp8_close,
    fp8_reference,
    quantized_pair,
    round_trip,
    token_dtype,
    weight_dtype,
)

# The arguments whose first axis is the batch: tokens, or in expert choice sequences.
BATCHED = ("x", "hidden_states", "logits", "gate", "expert_ids", "weights", "mask", "add_to")
# Scores closer than this, relatively, could change places in float32.
NEAR_TIE = 1e-4


@dataclass(frozen=True)
class Setting:
    dtype: str = "bfloat16"
    tokens: int = 270
    hidden: int = 72
    inner: int = 40
    experts: int = 5
    top_k: int = 2
    activation: str | None = "swiglu"
    bias: bool = False
    skew: float = 1.0  # the spread of the experts' mean logits
    one_expert: bool = False  # every token's first choice is the same
    dropped: float = 0.1  # the share of the pairs, or of the tokens, that have no expert
    variant: bool = False  # the op's other way: trans_b, int64 ids, sigmoid, no gate, a residual
    sibling: int = 0  # picks among the formats that share the named one's kernels

    def sizes(self):
        return self.hidden, self.inner, self.experts, self.top_k


@dataclass
class Call:
    function: Callable  # of the arguments, as tensors
    arguments: dict
    references: Callable  # of the arguments: [y], or in FP8 [y with rounded activations, y]
    reference_gradients: Callable | None = None  # of dy and the arguments
    dtype: str = ""

    def batch(self):
        """The batched arguments. A shared expert's gate is a weight, and has two axes."""
        return {
            name: value
            for name, value in self.arguments.items()
            if name in BATCHED and (name != "gate" or value.ndim == 3)
        }

    def forward(self, **changes):
        with paddle.no_grad():  # or a layer would run its training kernels
            return call(self.function, **self.arguments | changes)

    def backward(self, dy, **changes):
        return backward(self.function, dy, self.arguments | changes)

    def expected(self):
        return self.references(**self.arguments)

    def check(self, device):
        y = self.forward()
        assert_right(device, y, self.expected())
        return y

    def check_gradients(self, dy):
        expected = self.reference_gradients(dy, **self.arguments)
        assert_gradients_close(self.backward(dy), expected, self.dtype)


def assert_right(device, y, expected):
    if len(expected) == 2:
        assert_fp8_close(device, y, *expected)
    else:
        assert_rows_close(y, *expected)


def like(random, array):
    return normal(random, array.dtype.name, *array.shape)


def as_rows(array):
    return array.reshape(-1, array.shape[-1])


def _mixtures(format):
    """The references of `fused_experts` that `assert_right` wants."""
    return [fp8_reference(format)] * (format in FP8_FORMATS) + [reference.fused_experts]


def _logits(random, s):
    logits = normal(random, "float32", s.tokens, s.experts)
    logits += normal(random, "float32", s.experts, scale=s.skew)
    if s.one_expert:
        logits[:, random.integers(s.experts)] = logits.max(axis=1) + random.uniform(1, 2, s.tokens)
    return logits


def _mask(random, s):
    return random.random(s.tokens) >= s.dropped


def _experts(random, s):
    return experts_case(random, s.dtype, s.tokens, *s.sizes(), s.activation, s.bias)


def _quantize(case, format):
    """Takes the matrices out of `case`. Returns them by name for the op, and for the reference."""
    pairs = {
        name: quantized_pair(case.pop(name), format, name == "w_in" and case["activation"] in GATED)
        for name in ("w_in", "w_out")
    }
    return ({name: pair[i] for name, pair in pairs.items()} for i in (0, 1))


def _route(random, s):
    scoring = "sigmoid" if s.variant else "softmax"
    case = {"logits": _logits(random, s).astype(FLOATS[s.dtype]), "mask": _mask(random, s)}
    return Call(
        lambda **given: ops.route(**given)[0],
        {**case, "top_k": s.top_k, "scoring": scoring},
        lambda **given: [reference.route(**given)[0]],
        reference_gradients.route,
    )


def _router_gemm(random, s):
    case = {
        "hidden_states": normal(random, s.dtype, s.tokens, s.hidden),
        "router_weights": normal(random, s.dtype, s.experts, s.hidden, scale=s.hidden**-0.5),
    }
    return Call(
        ops.router_gemm,
        case,
        lambda **given: [reference.router_gemm(**given)],
        reference_gradients.router_gemm,
    )


def _fused_experts(random, s, format=None):
    case = _experts(random, s)
    ids = reference.route(_logits(random, s), s.top_k)[1]
    ids = ids.astype(np.int64 if s.variant else np.int32)
    dropped = random.random(ids.shape) < s.dropped
    ids[dropped] = random.choice([-1, s.experts, 2**30, -(2**31)], dropped.sum())
    case["expert_ids"] = ids
    ours, theirs = _quantize(case, format) if format else ({}, {})
    return Call(
        partial(ops.fused_experts, **ours),
        case,
        lambda **given: [mixture(**given, **theirs) for mixture in _mixtures(format)],
        reference_gradients.fused_experts,
    )


def _as_routed(mixture, x, w_in, w_out, activation, gate=None, add_to=0):
    """A shared expert is the only choice of every token."""
    weights = np.ones((len(x), 1))
    if gate is not None:
        weights /= 1 + np.exp(-reference.router_gemm(x, gate))
    ids = np.zeros(weights.shape, int)
    y = mixture(x, ids, weights, w_in[None], w_out[None], activation=activation)
    return y + np.asarray(add_to, np.float64)


def _shared_expert(random, s, format=None):
    extras = () if s.variant else ("gate", "add_to")
    sizes = s.tokens, s.hidden, s.inner
    _, case = shared_step(random, s.dtype, *sizes, extras, activation=s.activation)
    ours, theirs = _quantize(case, format) if format else ({}, {})
    return Call(
        partial(ops.shared_expert, **ours),
        case,
        lambda **given: [_as_routed(each, **given, **theirs) for each in _mixtures(format)],
        reference_gradients.shared_expert,
    )


def _is_clear(logits, top_k, scoring, selection_bias):
    """For each token, whether its last choice is well ahead of the next best."""
    if top_k == logits.shape[1]:
        return True
    weights, ids = reference.route(logits, top_k + 1, scoring, selection_bias=selection_bias)
    last, next_best = (weights + selection_bias[ids])[:, -2:].T
    return last - next_best > NEAR_TIE * (weights[:, -2:].max(axis=1) + abs(last))


def _layer(random, s, format=None):
    scoring = "sigmoid" if s.variant else "softmax"
    routing = {"scoring": scoring, "renormalize": s.variant and s.top_k > 1}
    options = {"activation": s.activation, "bias": s.bias, "selection_bias": True}
    options |= {"shared_intermediate_size": s.inner + 8, "shared_gate": True}
    layer, state = random_layer(random, s.sizes(), dtype=s.dtype, **routing, **options)
    bias = normal(random, "float32", s.experts, scale=s.skew / s.experts)
    bias[random.integers(s.experts)] += 20 * s.one_expert
    state["router.selection_bias"] = bias
    to_tensor(bias)._share_buffer_to(layer.router.selection_bias)
    x = normal(random, s.dtype, s.tokens, s.hidden)
    logits = reference.router_gemm(x, state["router.weight"])
    mask = _mask(random, s) & _is_clear(logits, s.top_k, scoring, bias)

    def block(prefix):
        arrays = {n.removeprefix(prefix): a for n, a in state.items() if n.startswith(prefix)}
        if format:
            arrays["w_in"] = round_trip(arrays["w_in"], format, s.activation in GATED)
            arrays["w_out"] = round_trip(arrays["w_out"], format)
        return {**arrays, "activation": s.activation}

    def references(x, mask):
        logits = reference.router_gemm(x, state["router.weight"])
        weights, ids = reference.route(logits, s.top_k, selection_bias=bias, mask=mask, **routing)
        routed, shared = block("experts."), block("shared_expert.")
        return [
            _as_routed(mixture, x, **shared, add_to=mixture(x, ids, weights, **routed))
            for mixture in _mixtures(format)
        ]

    maths = {"state": state, "top_k": s.top_k, "activation": s.activation, **routing}
    return Call(
        layer.quantize(format) if format else layer,
        {"x": x, "mask": mask},
        references,
        partial(reference_gradients.moe_layer, **maths),
    )


def _pipeline_case(random, s):
    case = _experts(random, s)
    del case["expert_ids"], case["weights"]
    return {**case, "logits": _logits(random, s), "mask": _mask(random, s), "top_k": s.top_k}


def _transposed(arrays, trans_b):
    names = ("w_in", "w_out") if trans_b else ()
    return {**arrays, **{name: arrays[name].swapaxes(1, 2) for name in names}}


def _as_fused(logits, top_k, mask, trans_b=False, **experts):
    """A pipeline's arguments as those of `fused_experts`."""
    weights, ids = reference.route(logits, top_k, mask=mask)
    return {"expert_ids": ids, "weights": weights, **_transposed(experts, trans_b)}


def _pipeline_gradients(dy, **given):
    found = reference_gradients.fused_experts(dy, **_as_fused(**given))
    routing = {name: given[name] for name in ("logits", "top_k", "mask")}
    found |= reference_gradients.route(found.pop("weights"), **routing)
    return _transposed(found, given["trans_b"])


def _pipeline(function, random, s):
    return Call(
        function,
        {**_transposed(_pipeline_case(random, s), s.variant), "trans_b": s.variant},
        lambda **given: [reference.fused_experts(**_as_fused(**given))],
        _pipeline_gradients,
    )


def _in_fp8_steps(x, expert_ids, weights, w_in, w_out, b_in, b_out, activation):
    """`fp8_fused_experts`, but z is rounded too where a block of w_in holds gate and up."""

    def product(rows, w, bias):
        rows = reference.dequantize_rows(*reference.quantize_rows(rows.astype(x.dtype)))
        return reference.grouped_gemm(rows, w, reference.count_load(expert_ids, len(w)), bias=bias)

    rows, row_id_map = reference.permute(x, expert_ids)
    z = product(rows, w_in, b_in)
    if activation in GATED and w_out.shape[1] % 128:
        z = z.astype(x.dtype).astype(np.float64)
    rows = product(reference.activate(z, activation), w_out, b_out)
    return reference.unpermute(rows, row_id_map, weights)


def _fp8_masked(random, s):
    case, ours, theirs = _pipeline_case(random, s), {}, {}
    for name in ("w_in", "w_out"):
        w = case.pop(name)
        stored = reference.quantize_weight(w, "fp8")
        ours[name] = tuple(map(to_tensor, stored))
        theirs[name] = reference.dequantize_weight(*stored, "fp8", w.shape)
    mixtures = _in_fp8_steps, reference.fused_experts
    return Call(
        partial(masked_pipeline, **ours, gemm=fp8_masked_gemm, trans_b=True),
        case,
        lambda **given: [each(**_as_fused(**given, **theirs)) for each in mixtures],
    )


def _expert_choice(random, s):
    options = {"activation": s.activation, "bias": s.bias}
    _, case = choice_step(random, s.dtype, (1, s.tokens), *s.sizes()[:3], **options)
    capacity, mask = max(1, s.tokens * s.top_k // s.experts), _mask(random, s)[None]
    while True:
        gate = _logits(random, s)[None]
        last, next_best = reference.expert_choice_route(gate, capacity + 1, mask)[0].T[-2:]
        # With one expert every p is exactly 1, and the earlier token wins.
        if s.experts == 1 or (last * (1 - NEAR_TIE / 10) >= next_best).all():
            break
    return Call(
        ops.expert_choice,
        {**case, "gate": gate, "mask": mask, "capacity": capacity, "residual": s.variant},
        lambda **given: [reference.expert_choice(**given)],
        reference_gradients.expert_choice,
    )


def _in_format(builder, format, random, s):
    siblings = next((each for each in (FP8_FORMATS, GROUPED_FORMATS) if format in each), [format])
    return builder(random, s, siblings[s.sibling % len(siblings)])


_QUANTIZABLE = {"fused_experts": _fused_experts, "shared_expert": _shared_expert, "layer": _layer}
_TRAINABLE = {
    "route": _route,
    "router_gemm": _router_gemm,
    **_QUANTIZABLE,
    **{name: partial(_pipeline, function) for name, function in PIPELINES.items()},
    "expert_choice": _expert_choice,
}
_BUILDERS = {
    **_TRAINABLE,
    **{
        f"{name}_{format}": partial(_in_format, builder, format)
        for name, builder in _QUANTIZABLE.items()
        for format in FORMATS
    },
    "masked_fp8": _fp8_masked,
}
NAMES, TRAINABLE = list(_BUILDERS), list(_TRAINABLE)


def draw(name, random, setting=None, **changes):
    """A call of `name` on unit-scale data. `changes` are to the default setting.

    A format that does not take the setting's dtype gets bfloat16.
    """
    setting = setting or Setting(**changes)
    allowed = weight_dtype if name.startswith("layer") else token_dtype
    setting = replace(setting, dtype=allowed(name.rpartition("_")[2], setting.dtype))
    drawn = _BUILDERS[name](random, setting)
    drawn.dtype = setting.dtype
    return drawn
