"""`route` and `fused_experts`, put together from each family of row ops and its grouped GEMM."""

from paddle_moe import ops


def _products(
    gemm, rows, counts, w_in, w_out, b_in=None, b_out=None, activation="swiglu", trans_b=False
):
    rows = gemm(rows, w_in, counts, trans_b, bias=b_in, activation=activation)
    return gemm(rows, w_out, counts, trans_b, bias=b_out)


def permute_pipeline(x, logits, mask, w_in, w_out, *, top_k, **options):
    counts, scores, ids, _ = ops.top_k_gating(logits, top_k, mask)
    rows, row_id_map = ops.permute(x, ids)
    rows = _products(ops.grouped_gemm, rows, counts, w_in, w_out, **options)
    return ops.unpermute(rows, row_id_map, scores)


def scatter_pipeline(x, logits, mask, w_in, w_out, *, top_k, **options):
    counts, scores, ids, offsets = ops.top_k_gating(logits, top_k, mask)
    rows, _, slots = ops.moe_scatter(x, counts, ids, offsets)
    rows = _products(ops.grouped_gemm, rows, counts, w_in, w_out, **options)
    return ops.moe_gather(rows, scores, slots)


def masked_pipeline(x, logits, mask, w_in, w_out, *, top_k, gemm=None, **options):
    weights, ids = ops.route(logits, top_k, mask=mask)
    rows, counts, positions = ops.moe_deepgemm_permute(x, ids, logits.shape[1], x.shape[0])
    rows = _products(gemm or ops.masked_grouped_gemm, rows, counts, w_in, w_out, **options)
    return ops.moe_deepgemm_depermute(rows, positions, ids, weights)


def fp8_masked_gemm(rows, w, counts, trans_b, **options):
    """A `gemm` for the masked pipeline, where w is values and scales."""
    quantized = ops.quantize_rows(rows)
    return ops.masked_grouped_gemm(quantized, w, counts, trans_b, out_dtype=rows.dtype, **options)


PIPELINES = {"permute": permute_pipeline, "scatter": scatter_pipeline, "masked": masked_pipeline}
