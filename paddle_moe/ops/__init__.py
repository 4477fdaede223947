"""One function for each op. T is tokens, H hidden size, I expert width, E experts, K choices."""

from ._experts import fused_experts, grouped_gemm, shared_expert
from ._routing import route, router_gemm

__all__ = ["fused_experts", "grouped_gemm", "route", "router_gemm", "shared_expert"]
