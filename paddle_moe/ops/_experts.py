"""The experts' matrix products."""

from __future__ import annotations

from paddle import Tensor

from ._call import untraced
from ._options import activation_code, capacity_option, flag
from ._trainable import call_differentiable


@untraced
def fused_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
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
    """
    inputs = [x, expert_ids, weights, w_in, w_out, b_in, b_out]
    options = [activation_code(activation)], [capacity_option(capacity_factor)]
    return call_differentiable("fused_experts", inputs, *options, recompute=recompute)[0]


@untraced
def grouped_gemm(
    x: Tensor,
    w: Tensor,
    counts: Tensor,
    trans_b: bool = False,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Multiplies the e-th run of counts[e] rows of x [M, P] by w[e]. Later rows become zero.

    w is [E, P, N], or [E, N, P] with `trans_b`; bias is [E, N] or [E, 1, N]. Returns [M, N], or
    [M, N/2] with a gated activation.

    `counts` may be on either device. Counts that are negative or sum past M raise ValueError,
    except when they and x are on the GPU: there they make the whole result NaN.
    """
    options = [int(flag("trans_b", trans_b)), activation_code(activation)]
    return call_differentiable("grouped_gemm", [x, w, counts, bias], options)[0]


@untraced
def shared_expert(
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    *,
    gate: Tensor | None = None,
    add_to: Tensor | None = None,
    activation: str | None = "swiglu",
    recompute: bool = False,
) -> Tensor:
    """add_to + σ(x · gateᵀ) · act(x · w_in) · w_out, for an expert that takes every token.

    x and add_to are [..., H], w_in [H, 2I] or [H, I], w_out [I, H] and gate [1, H].
    `recompute` is as in `fused_experts`.
    """
    inputs = [x, w_in, w_out, gate, add_to]
    options = [activation_code(activation)]
    return call_differentiable("shared_expert", inputs, options, recompute=recompute)[0]
