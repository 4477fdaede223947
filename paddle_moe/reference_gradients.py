"""The gradients of `paddle_moe.reference`, by the chain rule in plain NumPy float64.

Each function has the name of its forward function. It takes the gradient of that function's
floating-point result, and then that function's arguments. It returns the gradient of each
differentiable argument that was given, by name. Which experts or tokens win a choice is held fixed.
"""

from .reference import _expert_choice, _experts, _layers, _math, _routing, _rows

Gradients = _math.Gradients
within_capacity = _rows.within_capacity

router_gemm = _routing.router_gemm_grad
route = _routing.route_grad
top_k_gating = _routing.top_k_gating_grad
moe_scatter = _rows.moe_scatter_grad
moe_gather = _rows.moe_gather_grad
moe_deepgemm_permute = _rows.moe_deepgemm_permute_grad
moe_deepgemm_depermute = _rows.moe_deepgemm_depermute_grad
grouped_gemm = _experts.grouped_gemm_grad
masked_grouped_gemm = _experts.masked_grouped_gemm_grad
fused_experts = _experts.fused_experts_grad
shared_expert = _experts.shared_expert_grad
expert_choice_route = _expert_choice.expert_choice_route_grad
expert_choice = _expert_choice.expert_choice_grad
moe_layer = _layers.moe_layer_grad
expert_choice_layer = _layers.expert_choice_layer_grad
fused_ec_moe_layer = _layers.fused_ec_moe_layer_grad
