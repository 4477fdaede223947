"""DeepGEMM's masked layout: a buffer [E, M, H] of which each expert's first rows count."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from .._dtypes import DTypeLike
from .._paddle.tracing import keeps_defaults, untraced
from ._activations import ActivationLike
from ._arguments import Counts, counts_tensor, flag
from ._dispatch import call_op
from ._matrices import ExpertMatrix, QuantizedMatrix, fp8_out_dtype, fp8_pair
from ._quantized_weight import weight_settings


@untraced
def moe_deepgemm_permute(
    x: Tensor, topk_idx: Tensor, num_experts: int, max_tokens_per_expert: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Copies each token of x [T, H] to its experts' rows, in token order.

    Returns the buffer [E, M, H], whose spare rows hold anything; each expert's count (int32 [E]);
    and each pair's position within its expert (int32 [T, K]). A pair past M, or with an id outside
    [0, E), gets position −1 and is not counted.
    """
    settings = {"num_experts": num_experts, "max_tokens_per_expert": max_tokens_per_expert}
    rows, counts, positions = call_op("deepgemm_permute", {"x": x, "topk_idx": topk_idx}, settings)
    counts.stop_gradient = positions.stop_gradient = True
    return rows, counts, positions


@untraced
def quantize_rows(x: Tensor, *, ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    """x [..., P] in FP8: e4m3 values as uint8 [..., P], and float32 scales [..., ⌈P/128⌉].

    Each 128 values of a row share a scale, their greatest magnitude / 448, which multiplies them.
    `ue8m0` rounds it up to a power of two, as the format "fp8_ue8m0" does.
    """
    values, scales = call_op("quantize_rows", {"x": x}, {"ue8m0": ue8m0})
    values.stop_gradient = True
    return values, scales


@keeps_defaults
def masked_grouped_gemm(
    x: Tensor | tuple[Tensor, Tensor],
    w: ExpertMatrix | tuple[Tensor, Tensor],
    counts: Counts,
    trans_b: bool = False,
    *,
    bias: Tensor | None = None,
    activation: ActivationLike = None,
    out_dtype: DTypeLike = None,
) -> Tensor:
    """`grouped_gemm` on the first counts[e] rows of each x[e], for x [E, M, P].

    Spare rows are not read, and in the result they hold anything.

    For inference, w may be a `QuantizedWeight` [E, P, N], which is gated if the activation is. If
    it is in FP8, x may be a pair from `quantize_rows`.

    Or x and w are each a pair (values, scales), as in DeepGEMM. Values are
    float8_e4m3fn or uint8. x has scales [E, M, ⌈P/128⌉], as from `quantize_rows`; w is [E, N, P],
    so `trans_b` is true, with scales [E, ⌈N/128⌉, ⌈P/128⌉]. The result and the bias have
    `out_dtype`, by default bfloat16.
    """
    # SOT finds no tensor inside an object, so it must trace this.
    if isinstance(w, QuantizedMatrix):
        layout = w.format, w.shape, w.gated
        return _on_quantized(
            x, w.values, w.scales, layout, counts, trans_b, bias, activation, out_dtype
        )
    return _on_tensors(x, w, counts, trans_b, bias, activation, out_dtype)


@untraced
def _on_tensors(
    x: Any,
    w: Any,
    counts: Counts,
    trans_b: bool,
    bias: Tensor | None,
    activation: ActivationLike,
    out_dtype: DTypeLike,
) -> Tensor:
    inputs = {"x": x, "w": w, "counts": counts_tensor("counts", counts), "bias": bias}
    if isinstance(x, tuple) or isinstance(w, tuple):
        if not flag("trans_b", trans_b):
            raise ValueError("trans_b must be True in FP8, where w is [E, N, P]")
        inputs["x"], inputs["x_scales"] = fp8_pair("x", x)
        inputs["w"], inputs["w_scales"] = fp8_pair("w", w)
    if (dtype := fp8_out_dtype(x, out_dtype)) is not None:
        return call_op("fp8_masked_gemm", inputs, {"activation": activation, "dtype": dtype})[0]
    settings = {"trans_b": trans_b, "activation": activation, "masked": True}
    return call_op("masked_grouped_gemm", inputs, settings)[0]


@untraced
def _on_quantized(
    x: Any,
    values: Tensor,
    scales: Tensor,
    layout: tuple[str, tuple[int, ...], bool],
    counts: Counts,
    trans_b: bool,
    bias: Tensor | None,
    activation: ActivationLike,
    out_dtype: DTypeLike,
) -> Tensor:
    if flag("trans_b", trans_b):
        raise ValueError("trans_b must be False for a QuantizedWeight, whose shape is [E, P, N]")
    dtype = fp8_out_dtype(x, out_dtype)
    x, x_scales = (x, None) if dtype is None else fp8_pair("x", x)
    inputs = {"x": x, "x_scales": x_scales, "w": values, "w_scales": scales, "bias": bias}
    inputs["counts"] = counts_tensor("counts", counts)
    settings = weight_settings(*layout) | {"activation": activation}
    if dtype is not None:
        settings["dtype"] = dtype
    return call_op("quantized_masked_gemm", inputs, settings)[0]


@untraced
def moe_deepgemm_depermute(
    ffn_out: Tensor, permute_indices_per_token: Tensor, topk_idx: Tensor, topk_weights: Tensor
) -> Tensor:
    """y[t] = Σₖ topk_weights[t,k] · ffn_out[topk_idx[t,k], position[t,k]], over the kept pairs.

    For the gradient, no two pairs may share a row.
    """
    inputs = {
        "ffn_out": ffn_out,
        "permute_indices_per_token": permute_indices_per_token,
        "topk_idx": topk_idx,
        "topk_weights": topk_weights,
    }
    return call_op("deepgemm_depermute", inputs, {})[0]
