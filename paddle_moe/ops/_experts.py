"""The experts' GEMMs."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from .._dtypes import DTypeLike
from .._paddle.tracing import keeps_defaults, untraced
from ._activations import ActivationLike
from ._arguments import Counts, counts_tensor
from ._dispatch import call_op, call_with_matrices
from ._lora import LoRA, adapter_inputs
from ._matrices import ExpertMatrix, QuantizedMatrix, fp8_out_dtype, fp8_pair


@keeps_defaults
def fused_experts(
    x: Tensor | tuple[Tensor, Tensor],
    expert_ids: Tensor,
    weights: Tensor,
    w_in: ExpertMatrix,
    w_out: ExpertMatrix,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    activation: ActivationLike = "swiglu",
    *,
    capacity_factor: float | None = None,
    recompute: bool = False,
    weight_on_input: bool = False,
    out_dtype: DTypeLike = None,
    lora: LoRA | None = None,
    batch_invariant: bool = False,
    fuse_main_grad: bool = False,
) -> Tensor:
    """y[t] = Σₖ weights[t,k] · (act(x[t] · w_in[e] + b_in[e]) · w_out[e] + b_out[e]).

    Args:
        x: [..., H]. With FP8 weights it may be a pair (values, scales), as from `quantize_rows`.
        expert_ids: e for each token and choice, [..., K]. An id outside [0, E) adds nothing.
        weights: [..., K], of any float dtype.
        w_in: [E, H, 2I] with the gate half first, or [E, H, I] if the activation is not gated.
        w_out: [E, I, H].
        b_in, b_out: [E, N] or [E, 1, N], where N is the last size of their matrix.
        activation: a name from docs/api.md, None, or a `paddle_moe.Activation`.
        capacity_factor: an expert keeps only its first ⌈factor · T · K / E⌉ pairs, in token order.
        recompute: keep no pre-activation for the backward, which then repeats the first GEMM.
        weight_on_input: weights[t,k] multiplies x[t] instead of the expert's result, as in Llama 4.
        out_dtype: of y and the biases if x is a pair, by default bfloat16.
        lora: adapters of w_in and w_out, which run inside their GEMMs.
        batch_invariant: give a token the same bits in any batch, with or without a gradient.
        fuse_main_grad: add a matrix's gradient, unrounded, to its float32 `main_grad` if it has
            that attribute.

    w_in and w_out may both be a `QuantizedWeight` of one format. Gradients pass through them, but
    they have none of their own. In FP8 without adapters, the input of each GEMM is quantised too,
    as by `quantize_rows`. If x is a pair, a backward pass raises.
    """
    inputs = {
        "x": x,
        "expert_ids": expert_ids,
        "weights": weights,
        "w_in": w_in,
        "w_out": w_out,
        "b_in": b_in,
        "b_out": b_out,
    }
    settings: dict[str, Any] = {
        "activation": activation,
        "capacity_factor": capacity_factor,
        "recompute": recompute,
        "weight_on_input": weight_on_input,
        "batch_invariant": batch_invariant,
        "fuse_main_grad": fuse_main_grad,
    }
    return run_experts(inputs, settings, lora, out_dtype)


def run_experts(
    inputs: dict[str, Any], settings: dict[str, Any], lora: LoRA | None, out_dtype: DTypeLike
) -> Tensor:
    """`fused_experts` by name. Its settings may also be `expert_capacity` and `most_pairs`."""
    x = inputs["x"]
    if lora is not None:
        inputs.update(adapter_inputs(lora))
        settings["lora_scale"] = lora.scale
    if (dtype := fp8_out_dtype(x, out_dtype)) is None:
        return call_with_matrices("fused_experts", inputs, settings)
    if lora is not None:
        raise TypeError("lora needs x unquantised, got FP8 values and scales")
    if not isinstance(inputs["w_in"], QuantizedMatrix):
        raise TypeError("x may be FP8 values and scales only if the weights are in FP8 too")
    inputs["x"], inputs["x_scales"] = fp8_pair("x", x)
    settings["dtype"] = dtype
    return call_with_matrices("fp8_experts", inputs, settings)


@untraced
def grouped_gemm(
    x: Tensor,
    w: Tensor,
    counts: Counts,
    trans_b: bool = False,
    bias: Tensor | None = None,
    activation: ActivationLike = None,
) -> Tensor:
    """Multiplies the e-th run of counts[e] rows of x [M, P] by w[e]. Later rows become zero.

    w is [E, P, N], or [E, N, P] with `trans_b`; bias is [E, N] or [E, 1, N]. Returns [M, N], or
    [M, N/2] with a gated activation.

    `counts` is a list, or a tensor on either device. Counts that are negative or sum past M raise
    ValueError, except when they and x are on the GPU: there they make the whole result NaN.
    """
    inputs = {"x": x, "w": w, "counts": counts_tensor("counts", counts), "bias": bias}
    return call_op("grouped_gemm", inputs, {"trans_b": trans_b, "activation": activation})[0]


@keeps_defaults
def shared_expert(
    x: Tensor,
    w_in: ExpertMatrix,
    w_out: ExpertMatrix,
    *,
    gate: Tensor | None = None,
    add_to: Tensor | None = None,
    activation: ActivationLike = "swiglu",
    recompute: bool = False,
    batch_invariant: bool = False,
    fuse_main_grad: bool = False,
) -> Tensor:
    """add_to + σ(x · gateᵀ) · act(x · w_in) · w_out, for an expert that takes every token.

    x and add_to are [..., H], w_in [H, 2I] or [H, I], w_out [I, H] and gate [1, H].
    The last three options and quantised weights are as in `fused_experts`.
    """
    inputs = {"x": x, "w_in": w_in, "w_out": w_out, "gate": gate, "add_to": add_to}
    settings = {
        "activation": activation,
        "recompute": recompute,
        "batch_invariant": batch_invariant,
        "fuse_main_grad": fuse_main_grad,
    }
    return call_with_matrices("shared_expert", inputs, settings)
