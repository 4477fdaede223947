"""A stand-in for PaddleFleet's MoE layer, with the names and behaviour that docs/hosts.md cites.

It multiplies in float32 and rounds to bfloat16 where the real one stores a result. With expert
parallelism it is one rank alone, and returns that rank's part of the sum.
"""

from types import SimpleNamespace

import numpy as np
import paddle
from paddle.autograd import PyLayer
from paddle.nn import Layer, functional

from paddle_moe._dtypes import FLOATS, to_tensor
from support import normal
from support.hosts import as_parameter

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 64, 48, 8, 3


def use_accuracy_compatible_kernel():
    return False


def rounded(tensor):
    """To the nearest bfloat16. On the CPU, Paddle 2.6's own cast cuts the last bits off."""
    array = tensor.numpy()
    return tensor + to_tensor(array.astype(FLOATS["bfloat16"]).astype(np.float32) - array)


class Product(PyLayer):
    """The real GEMMs are PyLayers too, and so save their inputs even under `no_grad`."""

    @staticmethod
    def forward(context, rows, matrix):
        context.save_for_backward(rows, matrix)
        return rounded(rows @ matrix)

    @staticmethod
    def backward(context, gradient):
        rows, matrix = context.saved_tensor()
        return gradient @ matrix.T, rows.T @ gradient


class GroupedMLPExpert(Layer):
    def __init__(self, config, weight1, weight2):
        super().__init__()
        self.config, self.activation_recompute = config, False
        self.weight1, self.weight2 = as_parameter(weight1), as_parameter(weight2)

    def activation_func(self, gate, up):
        return self.config.hidden_act(gate) * up

    def forward(self, x, probs, limit=None):
        """Each expert takes every token, and probs [T, E] is zero where it was not chosen."""
        x, w_in, w_out = (each.astype("float32") for each in (x, self.weight1, self.weight2))
        total = 0
        for expert, (first, second) in enumerate(zip(w_in.unbind(), w_out.unbind(), strict=True)):
            gate, up = Product.apply(x, first).chunk(2, axis=-1)
            if limit:
                gate, up = gate.clip(max=limit), up.clip(-limit, limit)
            inner = rounded(self.activation_func(gate, up) * probs[:, expert : expert + 1])
            total = rounded(total + Product.apply(inner, second))
        return total.astype("bfloat16")


class Router(Layer):
    """Its weights are final. A token that is all zero is padding, and gets the id −1."""

    def __init__(self, weight):
        super().__init__()
        self.weight, self.calls = as_parameter(weight), 0

    def forward(self, x):
        self.calls += 1
        weights, ids = functional.sigmoid(x @ self.weight).topk(TOP_K)
        is_real = x.numpy().any(axis=-1, keepdims=True)
        weights = 2.5 * weights / weights.sum(-1, keepdim=True) * to_tensor(is_real.astype("f4"))
        return weights, to_tensor(np.where(is_real, ids.numpy(), -1))


def spread(ids, weights, experts):
    """Weights [T, K] as [T, E]."""
    chosen = (ids.numpy()[..., None] == np.arange(experts)).astype(np.float32)
    return (to_tensor(chosen) * weights.unsqueeze(-1)).sum(1)


class MoELayer(Layer):
    def __init__(self, ranks=1, rank=0, limit=None):
        super().__init__()
        self.config = SimpleNamespace(
            gated_linear_unit=True, hidden_act=functional.silu, activation_func_clamp_value=limit
        )
        self.num_experts, self.num_experts_per_tok = EXPERTS, TOP_K
        self.expert_model_parallel_size, self.moe_token_dispatcher_type = ranks, "deepep"
        self.moe_use_fusion_node, self.using_sonic_moe, self.fp8 = True, False, None
        self.recompute_moe_gate_up = self.use_rr_deepep_combine = False
        self.local = range(rank * EXPERTS // ranks, (rank + 1) * EXPERTS // ranks)
        self.collectives, self.balance_logs = [], 0
        random = np.random.default_rng(1)
        self.gate = Router(normal(random, "float32", HIDDEN, EXPERTS, scale=HIDDEN**-0.5))
        w_in = normal(random, "bfloat16", EXPERTS, HIDDEN, 2 * INTERMEDIATE, scale=HIDDEN**-0.5)
        w_out = normal(random, "bfloat16", EXPERTS, INTERMEDIATE, HIDDEN, scale=INTERMEDIATE**-0.5)
        self.grouped_gemm_experts = GroupedMLPExpert(
            self.config, w_in[self.local], w_out[self.local]
        )

    def forward(self, x, dtype="bfloat16"):
        """x and the result are float32, since the CPU cannot add gradients in bfloat16."""
        weights, ids = self.gate(x)
        probs = spread(ids, weights, EXPERTS)
        x, mask = x.astype(dtype), (probs > 0).astype("float32")
        if self.expert_model_parallel_size == 1:
            y = self._forward_single_card_grouped_gemm_moe(x, mask, probs, ids, weights)
        else:
            overlap = {"fn": None} if self.use_rr_deepep_combine else None
            y = self.fusion_moe_forward(
                x, probs, mask, overlap, topk_weights=weights, topk_indices=ids
            )
        return y.astype("float32")

    def _forward_single_card_grouped_gemm_moe(
        self, hidden_states, routing_map, probs, topk_indices=None, topk_weights=None
    ):
        if self.using_sonic_moe:
            return self.run_slot(hidden_states, topk_indices, topk_weights)
        return self.grouped_gemm_experts(hidden_states, probs * routing_map)

    def fusion_moe_forward(
        self,
        hidden_states,
        probs,
        routing_map,
        combine_overlap_handle,
        topk_weights=None,
        topk_indices=None,
    ):
        self.collectives.append("dispatch")
        self.balance_logs += paddle.is_grad_enabled()
        ids = topk_indices.numpy()
        ids = np.where(np.isin(ids, self.local), ids - self.local.start, -1)
        tokens = np.flatnonzero((ids >= 0).any(axis=1))
        rows = Gather.apply(hidden_states, tokens)
        weights, ids = Gather.apply(topk_weights, tokens), to_tensor(ids[tokens])
        if self.using_sonic_moe:
            counts = [int((ids.numpy() == expert).sum()) for expert in range(len(self.local))]
            unused = {"fp8_scale": None, "fp8_combine_grad_handle": None}
            rows = self.run_slot(rows, ids, weights, tokens_per_expert=counts, **unused)
        else:
            limit = self.config.activation_func_clamp_value
            rows = self.grouped_gemm_experts(rows, spread(ids, weights, len(self.local)), limit)
        if self.use_rr_deepep_combine and combine_overlap_handle is None:
            raise ValueError("refined recompute needs the overlap")
        self.collectives.append("combine")
        return Scatter.apply(rows, tokens, hidden_states.shape[0])

    def run_slot(self, *routed, **options):
        options["recompute_moe_gate_up"] = self.recompute_moe_gate_up
        return self.grouped_gemm_experts(*routed, self.fp8 is not None, **options)


def scattered(rows, tokens, count):
    array = np.zeros((count, rows.shape[1]), rows.numpy().dtype)
    array[tokens] = rows.numpy()
    return paddle.to_tensor(array)


class Gather(PyLayer):
    """DeepEP's dispatch, as one rank sees it."""

    @staticmethod
    def forward(context, tensor, tokens):
        context.arguments = tokens, tensor.shape[0]
        return paddle.to_tensor(tensor.numpy()[tokens])

    @staticmethod
    def backward(context, gradient):
        return scattered(gradient, *context.arguments)


class Scatter(PyLayer):
    """DeepEP's combine, which applies no weights."""

    @staticmethod
    def forward(context, rows, tokens, count):
        context.tokens = tokens
        return scattered(rows, tokens, count)

    @staticmethod
    def backward(context, gradient):
        return paddle.to_tensor(gradient.numpy()[context.tokens])
