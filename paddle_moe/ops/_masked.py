"""DeepGEMM's masked layout: a buffer [E, M, H] of which each expert's first rows count."""

from __future__ import annotations

from paddle import Tensor

from .._dtypes import DTypeLike, float_name
from .._paddle.tracing import untraced
from ._activations import ActivationLike
from ._arguments import Counts, counts_tensor, flag
from ._dispatch import call_op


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
def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """x [..., P] in FP8: e4m3 values as uint8 [..., P], and float32 scales [..., ⌈P/128⌉].

    Each 128 values of a row share a scale, their greatest magnitude / 448, which multiplies them.
    """
    values, scales = call_op("quantize_rows", {"x": x}, {})
    values.stop_gradient = True
    return values, scales


@untraced
def masked_grouped_gemm(
    x: Tensor | tuple[Tensor, Tensor],
    w: Tensor | tuple[Tensor, Tensor],
    counts: Counts,
    trans_b: bool = False,
    *,
    bias: Tensor | None = None,
    activation: ActivationLike = None,
    out_dtype: DTypeLike = None,
) -> Tensor:
    """`grouped_gemm` on the first counts[e] rows of each x[e], for x [E, M, P].

    Spare rows are not read, and in the result they hold anything.

    In FP8, for inference, x and w are each a pair (values, scales), as in DeepGEMM. Values are
    float8_e4m3fn or uint8. x has scales [E, M, ⌈P/128⌉], as from `quantize_rows`; w is [E, N, P],
    so `trans_b` is true, with scales [E, ⌈N/128⌉, ⌈P/128⌉]. The result and the bias have
    `out_dtype`, by default bfloat16.
    """
    inputs = {"x": x, "w": w, "counts": counts_tensor("counts", counts), "bias": bias}
    if isinstance(x, tuple) or isinstance(w, tuple):
        if not flag("trans_b", trans_b):
            raise ValueError("trans_b must be True in FP8, where w is [E, N, P]")
        dtype = float_name("bfloat16" if out_dtype is None else out_dtype, "out_dtype")
        inputs["x"], inputs["x_scales"] = _fp8_pair("x", x)
        inputs["w"], inputs["w_scales"] = _fp8_pair("w", w)
        return call_op("fp8_masked_gemm", inputs, {"activation": activation, "dtype": dtype})[0]
    if out_dtype is not None:
        raise ValueError(f"out_dtype must be None unless x and w are FP8 pairs, got {out_dtype}")
    settings = {"trans_b": trans_b, "activation": activation, "masked": True}
    return call_op("masked_grouped_gemm", inputs, settings)[0]


def _fp8_pair(argument: str, pair: object) -> tuple[Tensor, ...]:
    if not isinstance(pair, tuple) or len(pair) != 2:
        came = f"{len(pair)} items" if isinstance(pair, tuple) else type(pair).__name__
        raise TypeError(f"in FP8, {argument} must be a tuple (values, scales), got {came}")
    return pair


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
