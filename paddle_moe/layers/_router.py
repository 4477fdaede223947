"""Token-choice routing."""

from __future__ import annotations

import numpy as np
from paddle import Tensor
from paddle.nn import Layer

from .. import ops
from .._dtypes import DTypeLike, float_name, to_tensor
from ..ops._options import MAX_EXPERTS, flag, positive_int, route_options
from ._parameters import new_bias, new_matrix


class Router(Layer):
    """Scores tokens with `weight` [E, H] and picks each one's experts. See `ops.route`.

    Args:
        bias: add a parameter `bias` [E] to the logits.
        selection_bias: keep a float32 buffer `selection_bias` [E], zero at first, which changes
            which experts win but not their weights.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        dtype: DTypeLike = None,
        *,
        scoring: str = "softmax",
        renormalize: bool = False,
        num_groups: int = 1,
        top_groups: int = 1,
        group_score: str = "top2",
        scale: float = 1.0,
        bias: bool = False,
        selection_bias: bool = False,
    ) -> None:
        super().__init__(dtype=float_name(dtype))
        self.hidden_size = positive_int("hidden_size", hidden_size)
        self.num_experts = positive_int("num_experts", num_experts, MAX_EXPERTS)
        self.top_k = positive_int("top_k", top_k, self.num_experts)
        self.scoring = scoring
        self.renormalize = renormalize
        self.num_groups = num_groups
        self.top_groups = top_groups
        self.group_score = group_score
        self.scale = scale
        self._check_options()

        self.weight = new_matrix(self, [self.num_experts, self.hidden_size], self.hidden_size)
        self.bias = new_bias(self, [self.num_experts]) if flag("bias", bias) else None
        selection_bias = flag("selection_bias", selection_bias)
        zeros = to_tensor(np.zeros(self.num_experts, np.float32)) if selection_bias else None
        self.register_buffer("selection_bias", zeros)

    def _options(self) -> tuple[list[int], list[float]]:
        return route_options(
            self.top_k,
            self.scoring,
            self.renormalize,
            self.num_groups,
            self.top_groups,
            self.group_score,
            self.scale,
        )

    def _check_options(self) -> None:
        """The op would refuse the same, but only at the first call."""
        self._options()
        group_size, left_over = divmod(self.num_experts, self.num_groups)
        if left_over:
            raise ValueError(
                f"num_groups must divide the {self.num_experts} experts, got {self.num_groups}"
            )
        if self.top_k > group_size * self.top_groups:
            raise ValueError(
                f"top_k must be at most the {group_size * self.top_groups} experts that "
                f"top_groups = {self.top_groups} keeps, got {self.top_k}"
            )

    def logits(self, x: Tensor) -> Tensor:
        """float32 [..., E] for x [..., H]."""
        return ops.router_gemm(x, self.weight, "float32", bias=self.bias)

    def forward(self, x: Tensor, *, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns weights and expert ids, both [..., K]. `mask` [...] is false for padding."""
        return ops.route(
            self.logits(x),
            self.top_k,
            scoring=self.scoring,
            renormalize=self.renormalize,
            selection_bias=self.selection_bias,
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            group_score=self.group_score,
            scale=self.scale,
            mask=mask,
        )

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, num_experts={self.num_experts}, "
            f"top_k={self.top_k}, scoring={self.scoring}, renormalize={self.renormalize}"
        )
