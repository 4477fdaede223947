"""Quantised cases, and how close FP8 must come."""

from functools import partial

import numpy as np
import pytest

from paddle_moe import ops, reference
from paddle_moe._dtypes import FLOATS, to_tensor
from paddle_moe.ops._dispatch import call_op
from paddle_moe.ops._matrices import unpack_matrices
from support import GATED, TOLERANCES, assert_rows_close, call
from support.back_ends import is_tuned

# One format for each set of kernels, and then those that share a set.
FORMATS = ["fp8", "int8", "int4", "mxfp4", "bf12", "int4_g32_zp"]
FP8_FORMATS = ["fp8", "fp8_per_output", "fp8_ue8m0"]
GROUPED_FORMATS = ["int4_g32_zp", "int4_g32", "int4_g64", "int4_g64_zp", "int4_g128_zp"]
VARIANTS = [*FP8_FORMATS[1:], *GROUPED_FORMATS[1:]]
ALL_FORMATS = [*FORMATS, *VARIANTS]
each_format = pytest.mark.parametrize("format", FORMATS)

# Adjacent e4m3 numbers differ by 2⁻⁴ to 2⁻³ of their size.
E4M3_STEP = 2**-3.5
# The RMS relative error of one rounding to e4m3.
E4M3_ERROR = E4M3_STEP / 12**0.5


def weight_dtype(format, wanted="float32"):
    """The dtype of a weight or a layer that is to be quantised: `wanted`, if the format allows."""
    return "bfloat16" if format == "bf12" else wanted


def token_dtype(format, wanted):
    """Likewise for x."""
    return weight_dtype(format, wanted) if wanted == "float16" else wanted


def quantizable(w, format):
    return w.astype(FLOATS[weight_dtype(format, w.dtype.name)], copy=False)


def round_trip(w, format, gated=False):
    """In float64, the weight that the specification says a quantised w stands for."""
    stored = reference.quantize_weight(quantizable(w, format), format, gated=gated)
    return reference.dequantize_weight(*stored, format, w.shape, gated=gated)


def quantized_pair(w, format, gated=False):
    """A QuantizedWeight, and the weight that it stands for."""
    w = quantizable(w, format)
    return ops.quantize_weight(to_tensor(w), format, gated=gated), round_trip(w, format, gated)


def quantized_cases(case, format):
    """The arguments of the op, and those of the reference."""
    w_in = quantized_pair(case["w_in"], format, case["activation"] in GATED)
    w_out = quantized_pair(case["w_out"], format)
    return tuple({**case, "w_in": a, "w_out": b} for a, b in zip(w_in, w_out, strict=True))


def row_errors(actual, expected):
    """Relative to each row's size, or to the typical row's if that is greater."""
    sizes = np.linalg.norm(expected, axis=-1)
    sizes = np.maximum(sizes, max(np.sqrt(np.mean(sizes**2)), 1e-300))
    return np.linalg.norm(actual.astype(np.float64) - expected, axis=-1) / sizes


def assert_fp8_close(device, actual, rounded, unrounded):
    """Compares with the references that do and do not round the activations to FP8.

    An activation that is off by δ before its rounding lands on the next e4m3 number with chance
    δ / step, and is then off by a step: an RMS error of √(δ · step). A block's greatest value is
    off by δ too, and moves the rest through their scale, which doubles δ. The tuned kernels'
    fast sigmoid, and Hopper's FP8 sums, make δ about 2⁻¹⁰; float32 arithmetic makes it about 2⁻²⁰.
    The median row is held to that. One row may be unlucky in its few largest values, so each is
    held to a step.

    The other reference lacks the roundings of the activation and of x. The latter passes through
    up, and through the gate, whose slope about doubles its variance: four roundings' variance.
    """
    assert actual.shape == rounded.shape
    if actual.size == 0:
        return
    usual = TOLERANCES[actual.dtype.name]
    delta = 2**-10 if is_tuned(device) else 2**-20
    errors, coarse_errors = row_errors(actual, rounded), row_errors(actual, unrounded)
    assert errors.max() <= E4M3_STEP
    assert coarse_errors.max() <= 2 * E4M3_STEP
    if errors.size >= 16:
        assert np.median(errors) <= np.hypot(usual, np.sqrt(2 * delta * E4M3_STEP))
        assert np.median(coarse_errors) <= np.hypot(usual, 2 * E4M3_ERROR)


def fp8_reference(format):
    return partial(reference.fp8_fused_experts, ue8m0=format == "fp8_ue8m0")


def assert_experts_close(device, format, actual, dequantized):
    """Holds a result of `fused_experts` to the reference on `dequantized`, its arguments."""
    expected = reference.fused_experts(**dequantized)
    if format in FP8_FORMATS:
        assert_fp8_close(device, actual, fp8_reference(format)(**dequantized), expected)
    else:
        assert_rows_close(actual, expected)


def check_experts(device, format, case):
    quantized, dequantized = quantized_cases(case, format)
    actual = call(ops.fused_experts, **quantized)
    assert actual.dtype == case["x"].dtype
    assert_experts_close(device, format, actual, dequantized)
    return actual


def read_out(matrix, weight, dtype, tokens, other=None):
    """Each expert's square `matrix` as the kernels see it: the output for one-hot tokens."""
    experts, width, _ = weight.shape
    ones = np.tile(np.eye(width, dtype=np.float32), (experts, 1, 1))
    other = other or ops.quantize_weight(to_tensor(quantizable(ones, weight.format)), weight.format)
    matrices = {"w_in": other, "w_out": other, matrix: weight}
    x = ones.astype(FLOATS[dtype]).reshape(-1, tokens, width)
    ids = np.arange(experts).repeat(width).reshape(-1, tokens, 1)
    weights = np.ones((tokens, 1), np.float32)
    y = [
        call(ops.fused_experts, *each, weights, **matrices, activation=None)
        for each in zip(x, ids, strict=True)
    ]
    return np.reshape(y, ones.shape).astype(np.float64)


def layer_op(x, router_weight, w_in, w_out, top_k=2, **optional):
    """The op behind `MoELayer`, with all its outputs: y, logits, weights and expert ids."""
    inputs = {"x": x, "router_weight": router_weight, "w_in": w_in, "w_out": w_out}
    names = "router_bias selection_bias mask b_in b_out shared_w_in shared_w_out shared_gate"
    for name in names.split():
        inputs[name] = optional.get(name)
    settings = {"activation": "swiglu", "shared_activation": "swiglu", "top_k": top_k}
    settings |= {"num_groups": 1, "top_groups": 1, "scale": 1.0}
    layouts = unpack_matrices(inputs)
    return call_op("layer", inputs, settings, layouts)
