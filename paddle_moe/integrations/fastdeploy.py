"""FastDeploy's plugin: our routing and experts in its `FusedMoE`, on the weights that it loaded.

It has run only against a stand-in. docs/hosts.md names the source that it follows.
"""

from __future__ import annotations

import functools
from importlib import import_module
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from .. import ops
from .._dtypes import to_tensor
from ._takeover import (
    FP8_TOLERANCE,
    Arguments,
    NotCoveredError,
    Takeover,
    check_tensor_is,
    check_unset,
    warn_left,
)

__all__ = ["register"]

_HOST = "FastDeploy"
_BLOCK = 128
_WEIGHTS = "up_gate_proj_weight", "down_proj_weight"
_UNSUPPORTED = "with_bias", "redundant_table_manger", "routed_scaling_factor_learnable"
# Each of these asks for the rounding of particular kernels, usually to match a trainer's.
_UNSUPPORTED_VARIABLES = (
    *("FD_DETERMINISTIC_MODE", "FD_FP8_QUANT_WITH_POW2SCALE"),
    *("FD_MOE_PROB_IN_ADVANCE", "FD_USE_PHI_MOE_PERMUTE", "FD_USE_PHI_MOE_TOPK"),
)


def register() -> None:
    """Runs each `FusedMoE` that is made from now on with our kernels. A second call does nothing.

    FastDeploy calls it if `FD_PLUGINS` names `paddle_moe`. A layer that we do not cover is left to
    FastDeploy, with a `RuntimeWarning` that says why. Any other's first call compares a test batch
    with FastDeploy's own result, and raises `RuntimeError` if they differ.
    """
    try:
        fused_moe = import_module("fastdeploy.model_executor.layers.moe.moe").FusedMoE
    except (AttributeError, ImportError) as error:
        warn_left("every MoE layer", _HOST, f"its FusedMoE was not found: {error}")
        return
    construct = fused_moe.__init__
    if hasattr(construct, "serves_paddle_moe"):
        return

    # The host picks a layer's method in several places, and has no registry of them.
    @functools.wraps(construct)
    def construct_and_take_over(layer: Layer, *args: Any, **kwargs: Any) -> None:
        construct(layer, *args, **kwargs)
        try:
            _check_settings(layer)
            layer.quant_method.apply = _METHODS[type(layer.quant_method).__name__](layer)
        except (AttributeError, ImportError, NotCoveredError) as reason:
            warn_left("an MoE layer", _HOST, reason)

    vars(construct_and_take_over)["serves_paddle_moe"] = True
    fused_moe.__init__ = construct_and_take_over


def _check_settings(layer: Layer) -> None:
    if not import_module("fastdeploy.platforms").current_platform.is_cuda():
        raise NotCoveredError("only CUDA is supported")
    if layer.ep_size > 1:
        raise NotCoveredError("expert parallelism is not supported")
    # The name must be exact, because the methods for other formats derive from these.
    if (method := type(layer.quant_method).__name__) not in _METHODS:
        raise NotCoveredError(f"its method {method} is none of {', '.join(_METHODS)}")
    if layer.activation != "swiglu":
        raise NotCoveredError(f"activation={layer.activation!r} is not supported")
    check_unset(layer, _UNSUPPORTED)
    check_unset(layer.fd_config.graph_opt_config, ["graph_opt_level"])
    check_unset(import_module("fastdeploy.envs"), _UNSUPPORTED_VARIABLES)


class _Bfloat16(Takeover):
    """Replaces a method's `apply`. The method still loads weights, and `FusedMoE` sums the ranks.

    No weight is kept between calls, because the host may free or replace it.
    """

    host = _HOST
    needed = "x", "layer", "gate"
    optional = ("topk_ids_hookfunc",)

    def __init__(self, layer: Layer) -> None:
        super().__init__("an MoE layer", layer.quant_method, "apply")
        self.layer = layer
        self._gate_takes_float32 = False

    def check(self, arguments: Arguments) -> None:
        if arguments["layer"] is not self.layer:
            raise NotCoveredError("it shares its method with another layer")

    def _check_weights(self) -> None:
        for name, shape in zip(_WEIGHTS, self._shapes(), strict=True):
            check_tensor_is(self.layer, name, paddle.bfloat16, shape)

    def _matrices(self) -> list[Any]:
        return [getattr(self.layer, name) for name in _WEIGHTS]

    def _shapes(self) -> tuple[list[int], list[int]]:
        """Of w_in and w_out. The intermediate size is this rank's part."""
        layer = self.layer
        count, hidden, width = layer.num_experts, layer.hidden_size, layer.moe_intermediate_size
        return [count, hidden, 2 * width], [count, width, hidden]

    def run(self, arguments: Arguments) -> Tensor:
        x, gate = arguments["x"], arguments["gate"]
        with paddle.no_grad():
            if x.shape[0] == 0:  # The hook refuses an empty batch.
                return paddle.empty_like(x)
            weights, ids = self._route(gate(x.cast("float32") if self._gate_takes_float32 else x))
            if (hook := arguments.get("topk_ids_hookfunc")) is not None:
                hook(topk_ids=ids)
            return ops.fused_experts(x, ids, weights, *self._matrices())

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        layer, bias = self.layer, self.layer.gate_correction_bias
        if layer.topk_method != "noaux_tc":
            # The host then always normalises, and uses neither the groups nor the scaling factor.
            return ops.route(logits, layer.top_k, "softmax", renormalize=True, selection_bias=bias)
        return ops.route(
            logits,
            layer.top_k,
            "sigmoid",
            renormalize=bool(layer.renormalize),
            selection_bias=bias,
            num_groups=max(layer.n_group, 1),
            top_groups=max(layer.topk_group, 1),
            scale=layer.routed_scaling_factor,
        )

    def run_both(self, x: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The real gate is left out: large tokens would saturate its scores, and so make ties."""
        self._check_weights()
        logits = random.standard_normal((x.shape[0], self.layer.num_experts), np.float32)

        def gate(tokens: Tensor) -> Tensor:
            self._gate_takes_float32 = tokens.dtype == paddle.float32  # as in older versions
            return to_tensor(logits, x.place)

        arguments = {"layer": self.layer, "x": x, "gate": gate}
        return self.method(**arguments), self.run(arguments)


class _BlockFp8(_Bfloat16):
    """The host holds [E, out, in] with a scale for each block, which is our kernels' order too."""

    tolerance = FP8_TOLERANCE

    def _check_weights(self) -> None:
        layer = self.layer
        if list(block := layer.quant_method.quant_config.weight_block_size) != [_BLOCK, _BLOCK]:
            raise NotCoveredError(f"weight_block_size={block} is not supported")
        # Otherwise one of the host's blocks could hold both gate and up, and ours never do.
        if layer.moe_intermediate_size % _BLOCK or layer.hidden_size % _BLOCK:
            raise NotCoveredError(
                f"in FP8, hidden_size and a rank's moe_intermediate_size must be multiples of "
                f"{_BLOCK}, got {layer.hidden_size} and {layer.moe_intermediate_size}"
            )
        for names, (count, inputs, outputs) in zip(self._names(), self._shapes(), strict=True):
            blocks = [count, outputs // _BLOCK, inputs // _BLOCK]
            check_tensor_is(layer, names[0], paddle.float8_e4m3fn, [count, outputs, inputs])
            check_tensor_is(layer, names[1], paddle.float32, blocks)
            for name in names:
                if not getattr(layer, name).is_contiguous():
                    raise NotCoveredError(f"{name} is not contiguous")

    def _names(self) -> list[tuple[str, str]]:
        """Of each matrix's values and scales. The latter depend on how the host has loaded them."""
        return list(zip(_WEIGHTS, self.layer.quant_method.added_scale_attrs, strict=True))

    def _matrices(self) -> list[Any]:
        matrices = []
        for names, shape, halves in zip(self._names(), self._shapes(), (2, 1), strict=True):
            values, scales = (getattr(self.layer, name) for name in names)
            # These are views, so nothing is copied.
            values = values.view("uint8").reshape([shape[0], halves, -1, values.shape[-1]])
            scales = scales.reshape([shape[0], halves, -1, scales.shape[-1]])
            matrices.append(ops.QuantizedWeight(values, scales, "fp8", shape, gated=halves == 2))
        return matrices


_METHODS = {
    "CutlassMoEMethod": _Bfloat16,
    "BlockWiseFP8MoEMethod": _BlockFp8,
    "DeepGemmFusedMoeMethod": _BlockFp8,
}
