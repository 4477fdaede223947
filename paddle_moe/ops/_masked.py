"""DeepGEMM's masked layout: a buffer [E, M, H] of which each expert's first rows count."""

from __future__ import annotations

from paddle import Tensor

from ._call import call_op, untraced
from ._options import MAX_EXPERTS, activation_code, flag, int_in_range, positive_int
from ._trainable import call_differentiable

_MASKED = 1  # for the trainable op, which serves both layouts


@untraced
def moe_deepgemm_permute(
    x: Tensor, topk_idx: Tensor, num_experts: int, max_tokens_per_expert: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Copies each token of x [T, H] to its experts' rows, in token order.

    Returns the buffer [E, M, H], whose spare rows hold anything; each expert's count (int32 [E]);
    and each pair's position within its expert (int32 [T, K]). A pair past M, or with an id outside
    [0, E), gets position −1 and is not counted.
    """
    options = [
        positive_int("num_experts", num_experts, MAX_EXPERTS),
        int_in_range("max_tokens_per_expert", max_tokens_per_expert, 0),
    ]
    rows, counts, positions = call_op("deepgemm_permute", [x, topk_idx], options)
    counts.stop_gradient = positions.stop_gradient = True
    return rows, counts, positions


@untraced
def masked_grouped_gemm(
    x: Tensor,
    w: Tensor,
    counts: Tensor,
    trans_b: bool = False,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`grouped_gemm` on the first counts[e] rows of each x[e], for x [E, M, P].

    Spare rows are not read, and in the result they hold anything.
    """
    options = [int(flag("trans_b", trans_b)), activation_code(activation), _MASKED]
    inputs = [x, w, counts, bias]
    return call_differentiable(
        "masked_grouped_gemm", inputs, options, trainable_name="grouped_gemm"
    )[0]


@untraced
def moe_deepgemm_depermute(
    ffn_out: Tensor, permute_indices_per_token: Tensor, topk_idx: Tensor, topk_weights: Tensor
) -> Tensor:
    """y[t] = Σₖ topk_weights[t,k] · ffn_out[topk_idx[t,k], position[t,k]], over the kept pairs.

    For the gradient, no two pairs may share a row.
    """
    inputs = [ffn_out, permute_indices_per_token, topk_idx, topk_weights]
    return call_op("deepgemm_depermute", inputs, [])[0]
