"""Top-k permute, with the conventions of NVIDIA's grouped_gemm."""

from __future__ import annotations

from paddle import Tensor

from .._paddle.tracing import untraced
from ._dispatch import call_op


@untraced
def permute(
    input_act: Tensor,
    indices: Tensor,
    num_out_tokens: int | None = None,
    max_token_num: int = 0,
) -> tuple[Tensor, Tensor]:
    """Copies each token of input_act [T, H] once for each choice, sorted by expert, then by token.

    Args:
        indices: expert ids, [T, K] or [T]. An id outside [0, 4096) is dropped.
        num_out_tokens: R if positive; otherwise R = T·K. Pairs past R are dropped.
        max_token_num: unused; accepted for callers of the original.

    Returns:
        The rows [R, H], spare ones zero, and row_id_map, int32 [K·T]: entry k·T + t is the row of
        token t's k-th choice, or −1.
    """
    inputs = {"input_act": input_act, "indices": indices}
    y, row_id_map = call_op("permute", inputs, {"num_out_tokens": num_out_tokens})
    row_id_map.stop_gradient = True
    return y, row_id_map


@untraced
def unpermute(
    input_act: Tensor,
    row_id_map: Tensor,
    probs: Tensor | None = None,
    top_k: int = 1,
    *,
    fp8_format: str | None = None,
) -> Tensor:
    """Sums each token's rows of input_act [R, H], weighted by probs [T, K], into [T, H].

    Args:
        row_id_map: from `permute`. For the gradient, no row may appear in it twice.
        top_k: K, when there are no probs.
        fp8_format: "e4m3" or "e5m2", to read and write uint8 as FP8.
    """
    if probs is not None:
        inputs = {"input_act": input_act, "row_id_map": row_id_map, "probs": probs}
        return call_op("unpermute", inputs, {"fp8_format": fp8_format})[0]
    inputs = {"input_act": input_act, "row_id_map": row_id_map}
    return call_op("unpermute_sum", inputs, {"fp8_format": fp8_format, "top_k": top_k})[0]


@untraced
def unpermute_backward(
    dy: Tensor,
    input_act: Tensor,
    row_id_map: Tensor,
    probs: Tensor,
    *,
    fp8_format: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `unpermute`'s input_act and probs, without autograd."""
    inputs = {"dy": dy, "input_act": input_act, "row_id_map": row_id_map, "probs": probs}
    d_input_act, d_probs = call_op("unpermute_backward", inputs, {"fp8_format": fp8_format})
    return d_input_act, d_probs
