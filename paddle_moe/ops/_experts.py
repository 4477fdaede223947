"""The experts' matrix products."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from .._paddle.tracing import untraced
from ._counts import Counts, counts_tensor
from ._inference import call_for_inference
from ._options import activation_code, capacity_option, flag
from ._quantized_weight import QuantizedWeight, matrix_options, packed, unpacked
from ._trainable import call_differentiable


def fused_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_in: Tensor | QuantizedWeight,
    w_out: Tensor | QuantizedWeight,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    activation: str | None = "swiglu",
    *,
    capacity_factor: float | None = None,
    recompute: bool = False,
) -> Tensor:
    """y[t] = Σₖ weights[t,k] · (act(x[t] · w_in[e] + b_in[e]) · w_out[e] + b_out[e]).

    Args:
        x: [..., H].
        expert_ids: e for each token and choice, [..., K]. An id outside [0, E) adds nothing.
        weights: [..., K], of any float dtype.
        w_in: [E, H, 2I] with the gate half first, or [E, H, I] if the activation is not gated.
        w_out: [E, I, H].
        b_in, b_out: [E, N] or [E, 1, N], where N is the last size of their matrix.
        activation: swiglu, geglu or clamped_swiglu (gated); gelu, gelu_tanh, relu, silu or None.
        capacity_factor: an expert keeps only its first ⌈factor · T · K / E⌉ pairs, in token order.
        recompute: keep no pre-activation for the backward, which then repeats the first product.

    w_in and w_out may both be a `QuantizedWeight` of one format, for inference: a backward pass
    then raises. In FP8, the input of each product is quantised too, as by `quantize_rows`.
    """
    matrices = unpacked(w_in), unpacked(w_out)
    return _fused_experts(
        x, expert_ids, weights, matrices, b_in, b_out, activation, capacity_factor, recompute
    )


@untraced
def _fused_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    matrices: tuple[Any, Any],
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str | None,
    capacity_factor: float | None,
    recompute: bool,
) -> Tensor:
    w_in, w_out = map(packed, matrices)
    ints, reals = [activation_code(activation)], [capacity_option(capacity_factor)]
    if isinstance(w_in, QuantizedWeight) or isinstance(w_out, QuantizedWeight):
        ints = [*matrix_options(w_in, w_out, activation), *ints]
        inputs = [x, expert_ids, weights, w_in.values, w_out.values, b_in, b_out]
        inputs += [w_in.scales, w_out.scales]
        return call_for_inference("quantized_experts", inputs, ints, reals)[0]
    inputs = [x, expert_ids, weights, w_in, w_out, b_in, b_out]
    return call_differentiable("fused_experts", inputs, ints, reals, recompute=recompute)[0]


@untraced
def grouped_gemm(
    x: Tensor,
    w: Tensor,
    counts: Counts,
    trans_b: bool = False,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Multiplies the e-th run of counts[e] rows of x [M, P] by w[e]. Later rows become zero.

    w is [E, P, N], or [E, N, P] with `trans_b`; bias is [E, N] or [E, 1, N]. Returns [M, N], or
    [M, N/2] with a gated activation.

    `counts` is a list, or a tensor on either device. Counts that are negative or sum past M raise
    ValueError, except when they and x are on the GPU: there they make the whole result NaN.
    """
    options = [int(flag("trans_b", trans_b)), activation_code(activation)]
    inputs = [x, w, counts_tensor("counts", counts), bias]
    return call_differentiable("grouped_gemm", inputs, options)[0]


def shared_expert(
    x: Tensor,
    w_in: Tensor | QuantizedWeight,
    w_out: Tensor | QuantizedWeight,
    *,
    gate: Tensor | None = None,
    add_to: Tensor | None = None,
    activation: str | None = "swiglu",
    recompute: bool = False,
) -> Tensor:
    """add_to + σ(x · gateᵀ) · act(x · w_in) · w_out, for an expert that takes every token.

    x and add_to are [..., H], w_in [H, 2I] or [H, I], w_out [I, H] and gate [1, H].
    `recompute` and quantised weights are as in `fused_experts`.
    """
    return _shared_expert(x, (unpacked(w_in), unpacked(w_out)), gate, add_to, activation, recompute)


@untraced
def _shared_expert(
    x: Tensor,
    matrices: tuple[Any, Any],
    gate: Tensor | None,
    add_to: Tensor | None,
    activation: str | None,
    recompute: bool,
) -> Tensor:
    w_in, w_out = map(packed, matrices)
    options = [activation_code(activation)]
    if isinstance(w_in, QuantizedWeight) or isinstance(w_out, QuantizedWeight):
        options = [*matrix_options(w_in, w_out, activation, shared=True), *options]
        inputs = [x, w_in.values, w_out.values, gate, add_to, w_in.scales, w_out.scales]
        return call_for_inference("quantized_shared_expert", inputs, options)[0]
    inputs = [x, w_in, w_out, gate, add_to]
    return call_differentiable("shared_expert", inputs, options, recompute=recompute)[0]
