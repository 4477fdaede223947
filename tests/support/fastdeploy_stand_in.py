"""A stand-in for FastDeploy's `FusedMoE`, with the names and behaviour that docs/hosts.md cites.

It computes in NumPy, and rounds to bfloat16 or FP8 where the real one stores a result. With tensor
parallelism it is one rank alone, and returns that rank's part of the sum.
"""

import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import paddle
from paddle.nn import Layer

from paddle_moe._dtypes import to_numpy, to_tensor
from support.hosts import as_parameter

BLOCK = 128
WEIGHTS = "up_gate_proj_weight", "down_proj_weight"
E4M3 = ml_dtypes.float8_e4m3fn
E4M3_VALUES = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)


def rounded(array, dtype=ml_dtypes.bfloat16):
    return array.astype(dtype).astype(np.float32)


def select(layer, logits):
    """Weights and ids, both [T, K]."""
    is_noaux = layer.topk_method == "noaux_tc"
    scores = 1 / (1 + np.exp(-logits)) if is_noaux else np.exp(logits)
    scores = scores if is_noaux else scores / scores.sum(-1, keepdims=True)
    bias = layer.gate_correction_bias
    ranked = scores if bias is None else scores + bias.numpy()
    if is_noaux and layer.n_group > 1:
        groups = ranked.reshape(len(ranked), layer.n_group, -1)
        places = (-np.sort(groups)[..., -2:].sum(-1)).argsort().argsort()
        ranked = np.where(places[..., None] < layer.topk_group, groups, -np.inf).reshape(
            logits.shape
        )
    ids = (-ranked).argsort(kind="stable")[:, : layer.top_k]
    weights = np.take_along_axis(scores, ids, axis=1)
    if layer.renormalize or not is_noaux:
        weights = weights / weights.sum(-1, keepdims=True)
    return weights * (layer.routed_scaling_factor if is_noaux else 1), ids


class CutlassMoEMethod:
    def __init__(self, quant_config=None):
        self.quant_config, self.calls = quant_config, 0

    def load(self, layer, matrices):
        """Both matrices are [E, in, out]."""
        for name, matrix in zip(WEIGHTS, matrices, strict=True):
            setattr(layer, name, as_parameter(matrix))

    def matrices(self, layer):
        return [to_numpy(getattr(layer, name)).astype(np.float32) for name in WEIGHTS]

    def gemm_input(self, rows):
        return rows

    def activate(self, gate, up):
        return gate * (0.5 + 0.5 * np.tanh(gate / 2)) * up

    def apply(
        self,
        layer,
        x,
        gate,
        topk_ids_hookfunc=None,
        shared_experts=None,
        fc1_latent_proj=None,
        fc2_latent_proj=None,
    ):
        self.calls += 1
        weights, ids = select(layer, gate(x).numpy())
        if topk_ids_hookfunc is not None:
            topk_ids_hookfunc(topk_ids=to_tensor(ids))
        rows = self.gemm_input(to_numpy(x).astype(np.float32))
        total = np.zeros_like(rows)
        for expert, (w_in, w_out) in enumerate(zip(*self.matrices(layer), strict=True)):
            tokens, choices = np.nonzero(ids == expert)
            inner = rounded(self.activate(*np.split(rounded(rows[tokens] @ w_in), 2, axis=1)))
            total[tokens] += weights[tokens, choices, None] * rounded(
                self.gemm_input(inner) @ w_out
            )
        y = to_tensor(total.astype(ml_dtypes.bfloat16))
        return y if fc2_latent_proj is None else fc2_latent_proj(y)


class BlockWiseFP8MoEMethod(CutlassMoEMethod):
    added_scale_attrs = "up_gate_proj_weight_scale_inv", "down_proj_weight_scale_inv"
    has_ue8m0_scales = False  # for each GEMM's input, which then rounds differently from ours

    def __init__(self):
        super().__init__(SimpleNamespace(weight_block_size=[BLOCK, BLOCK]))

    def load(self, layer, matrices):
        for name, scale_name, matrix in zip(WEIGHTS, self.added_scale_attrs, matrices, strict=True):
            count, inputs, outputs = matrix.shape
            matrix = matrix.astype(np.float32).transpose(0, 2, 1)
            blocks = matrix.reshape(count, outputs // BLOCK, BLOCK, inputs // BLOCK, BLOCK)
            scales = np.abs(blocks).max(axis=(2, 4), keepdims=True) / 448
            values = (blocks / scales).astype(E4M3).reshape(matrix.shape).view(np.uint8)
            setattr(layer, name, as_parameter(to_tensor(values).view(paddle.float8_e4m3fn)))
            setattr(layer, scale_name, as_parameter(scales[:, :, 0, :, 0]))

    def matrices(self, layer):
        for name, scale_name in zip(WEIGHTS, self.added_scale_attrs, strict=True):
            values = E4M3_VALUES[getattr(layer, name).view("uint8").numpy()]
            scales = getattr(layer, scale_name).numpy().repeat(BLOCK, 1).repeat(BLOCK, 2)
            yield (values * scales).transpose(0, 2, 1)

    def gemm_input(self, rows):
        groups = rows.reshape(len(rows), rows.shape[1] // BLOCK, BLOCK)
        scales = np.abs(groups).max(-1, keepdims=True).clip(1e-10) / 448
        scales = 2 ** np.ceil(np.log2(scales)) if self.has_ue8m0_scales else scales
        return (rounded(groups / scales, E4M3) * scales).reshape(rows.shape)


class DeepGemmFusedMoeMethod(BlockWiseFP8MoEMethod):
    """The same layout. The older loader gives its scales these names."""

    added_scale_attrs = "up_gate_proj_weight_scale", "down_proj_weight_scale"


def install(monkeypatch):
    """Makes a new `fastdeploy` importable for one test, and returns its parts."""

    class FusedMoE(Layer):
        def __init__(self, method, matrices, graph_opt_level=0, **settings):
            super().__init__()
            self.fd_config = SimpleNamespace(
                graph_opt_config=SimpleNamespace(graph_opt_level=graph_opt_level)
            )
            self.num_experts, self.moe_intermediate_size, self.hidden_size = matrices[1].shape
            self.ep_size, self.top_k, self.activation, self.with_bias = 1, 3, "swiglu", False
            self.topk_method, self.n_group, self.topk_group = "", -1, -1
            self.renormalize, self.routed_scaling_factor = False, 1.0
            self.gate_correction_bias = self.redundant_table_manger = None
            vars(self).update(settings)
            self.quant_method = method
            method.load(self, matrices)

        def forward(self, x, gate, *more):
            return self.quant_method.apply(self, x, gate, *more)

    platform, envs = SimpleNamespace(is_cuda=lambda: True), SimpleNamespace(FD_USE_PHI_FP8_QUANT=1)
    modules = {
        "fastdeploy.model_executor.layers.moe.moe": SimpleNamespace(FusedMoE=FusedMoE),
        "fastdeploy.platforms": SimpleNamespace(current_platform=platform),
        "fastdeploy.envs": envs,
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return SimpleNamespace(FusedMoE=FusedMoE, platform=platform, envs=envs)
