"""Token-choice routing."""

from __future__ import annotations

from typing import Any

import numpy as np
from paddle import Tensor, in_dynamic_mode

from .. import ops
from .._dtypes import DTypeLike, float_name, to_tensor
from .._paddle.layer import (
    StateDict,
    StateRequest,
    skippable,
)
from .._paddle.stack import inside_backward
from .._paddle.tracing import always_eager, untraced
from .._paddle.training import (
    keeps_float32,
)
from ..ops._arguments import MAX_EXPERTS, flag, positive_int
from ..ops._options import option_numbers
from ._amp import auto_cast
from ._attributes import WithOptions
from ._parameters import new_bias, new_matrix
from ._router_state import accept_other_forms


@skippable("logits")
class Router(WithOptions):
    """Scores tokens with `weight` [E, H] and picks each one's experts. See `ops.route`.

    Args:
        bias: add a parameter `bias` [E] to the logits.
        selection_bias: keep a float32 buffer `selection_bias` [E], zero at first, which changes
            which experts win but not their weights.
        count_load: in training mode, add each expert's pairs to `expert_load`, int64 [E], which is
            not in the state dict. A router with a selection bias always does.
    """

    _OPTIONS = (
        "top_k",
        "scoring",
        "renormalize",
        "num_groups",
        "top_groups",
        "group_score",
        "scale",
    )
    _FIXED = ("hidden_size", "num_experts", "dtype", "count_load")
    expert_load: Tensor | None = None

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
        count_load: bool = False,
    ) -> None:
        super().__init__(dtype=float_name(dtype))
        self.__dict__.update(
            hidden_size=positive_int("hidden_size", hidden_size),
            num_experts=positive_int("num_experts", num_experts, MAX_EXPERTS),
        )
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
        if flag("count_load", count_load) or selection_bias:
            self._start_counting(None)

    def _sizes(self) -> dict[str, int]:
        experts, hidden = self.weight.shape
        return {"hidden_size": hidden, "num_experts": experts}

    @always_eager
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "expert_load":
            # Paddle would make it a buffer, which Paddle 2.6's `Layer.astype` would cast.
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def _check_options(self) -> None:
        """The op would refuse the same, but only at the first call."""
        option_numbers({name: getattr(self, name) for name in Router._OPTIONS})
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

    def _start_counting(self, place: Any) -> None:
        self.expert_load = to_tensor(np.zeros(self.num_experts, np.int64), place)

    def _is_counting(self) -> bool:
        return bool(self.training) and self.expert_load is not None

    def _count(self, expert_ids: Tensor) -> None:
        if self._is_counting():
            _count_once(self.expert_load, expert_ids)

    def reset_load(self) -> None:
        """Zeroes `expert_load`. A router that did not count its load starts to."""
        if self.expert_load is None:
            self._start_counting(self.weight.place)
        else:
            zeros = to_tensor(np.zeros(self.num_experts, np.int64), self.expert_load.place)
            self.expert_load.copy_(zeros, True)

    def _exact_tensors(self) -> list[Tensor]:
        return [each for each in (self.selection_bias, self.expert_load) if each is not None]

    def _state_entries(self, entries: StateDict, request: StateRequest) -> StateDict:
        entries = super()._state_entries(entries, request)
        if request.loading:
            accept_other_forms(entries, request.prefix, *request.loading)
        if request.for_export and self.expert_load is not None:  # A program in training counts.
            entries[f"{request.prefix}expert_load"] = self.expert_load
        return entries

    def _cast_parameters(self) -> list[Any]:
        if keeps_float32(self):
            return [self.weight, self.bias]
        return auto_cast(self.weight, self.bias)

    def logits(self, x: Tensor) -> Tensor:
        """float32 [..., E] for x [..., H]."""
        weight, bias = self._cast_parameters()
        return ops.router_gemm(auto_cast(x)[0], weight, "float32", bias=bias)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, return_logits: bool = False
    ) -> tuple[Tensor, ...]:
        """Returns weights and expert ids, both [..., K], and with `return_logits` the logits.

        `mask` [...] is false for padding.
        """
        logits = self.logits(x)
        weights, expert_ids = ops.route(
            logits,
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
        self._count(expert_ids)
        if flag("return_logits", return_logits):
            return weights, expert_ids, logits
        return weights, expert_ids

    def loss(
        self,
        logits: Tensor,
        expert_ids: Tensor,
        *,
        balance: float = 0.0,
        sequence: float = 0.0,
        z: float = 0.0,
    ) -> Tensor:
        """`ops.router_loss` with this router's scoring. Padding is known by its ids."""
        return ops.router_loss(
            logits, expert_ids, balance=balance, sequence=sequence, z=z, scoring=self.scoring
        )

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, num_experts={self.num_experts}, "
            f"top_k={self.top_k}, scoring={self.scoring}, renormalize={self.renormalize}"
        )


@untraced
def _count_once(load: Tensor, expert_ids: Tensor) -> Tensor:
    """`recompute` runs a forward pass twice, but its load must count only once."""
    if in_dynamic_mode() and inside_backward():
        return load
    return ops.count_load_(load, expert_ids)
