"""One function for each op. T is tokens, H hidden size, I expert width, E experts, K choices."""

from ._balance import (
    balance_bias_,
    count_load_,
    load_balance_loss,
    router_loss,
    sequence_loss,
    z_loss,
)
from ._expert_choice import expert_choice, expert_choice_route, moe
from ._experts import fused_experts, grouped_gemm, shared_expert
from ._lora import LoRA
from ._masked import (
    masked_grouped_gemm,
    moe_deepgemm_depermute,
    moe_deepgemm_permute,
    quantize_rows,
)
from ._permute import permute, unpermute, unpermute_backward
from ._quantized_weight import QuantizedWeight, quantize_weight
from ._routing import route, router_gemm
from ._scatter import moe_gather, moe_scatter, top_k_gating

# The libraries that these ops come from also know them by these names.
deepgemm_depermute = moe_deepgemm_depermute
dsv3_router_gemm = router_gemm
fused_ec_moe = moe

__all__ = [
    "LoRA",
    "QuantizedWeight",
    "balance_bias_",
    "count_load_",
    "deepgemm_depermute",
    "dsv3_router_gemm",
    "expert_choice",
    "expert_choice_route",
    "fused_ec_moe",
    "fused_experts",
    "grouped_gemm",
    "load_balance_loss",
    "masked_grouped_gemm",
    "moe",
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
    "z_loss",
]
