"""The maths in plain NumPy float64: the specification that the tests hold every op to.

Arguments are arrays, named and shaped as in `paddle_moe.ops`. Each function's gradient lies beside
it in the source, and is public in `paddle_moe.reference_gradients`.
"""

from ._activations import activate
from ._balance import (
    balance_bias,
    count_load,
    load_balance_loss,
    router_loss,
    sequence_loss,
    z_loss,
)
from ._expert_choice import expert_choice, expert_choice_route
from ._experts import (
    fp8_fused_experts,
    fused_experts,
    grouped_gemm,
    masked_grouped_gemm,
    shared_expert,
)
from ._formats import dequantize_weight, quantize_weight
from ._formats.fp8 import dequantize_rows, quantize_rows
from ._routing import route, router_gemm, top_k_gating
from ._rows import (
    moe_deepgemm_depermute,
    moe_deepgemm_permute,
    moe_gather,
    moe_scatter,
    permute,
    unpermute,
    unpermute_backward,
    within_capacity,
)

__all__ = [
    "activate",
    "balance_bias",
    "count_load",
    "dequantize_rows",
    "dequantize_weight",
    "expert_choice",
    "expert_choice_route",
    "fp8_fused_experts",
    "fused_experts",
    "grouped_gemm",
    "load_balance_loss",
    "masked_grouped_gemm",
    "moe_deepgemm_depermute",
    "moe_deepgemm_permute",
    "moe_gather",
    "moe_scatter",
    "permute",
    "quantize_rows",
    "quantize_weight",
    "route",
    "router_gemm",
    "router_loss",
    "sequence_loss",
    "shared_expert",
    "top_k_gating",
    "unpermute",
    "unpermute_backward",
    "within_capacity",
    "z_loss",
]
