"""Token-choice routing, and balancing its load without a loss."""

from __future__ import annotations

import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, in_dynamic_mode
from paddle.nn import Layer

from .. import ops
from .._dtypes import FLOATS, DTypeLike, float_name, to_tensor
from .._paddle.layer import Slot, StateDict, StateRequest, skippable
from .._paddle.stack import inside_backward
from .._paddle.tensors import is_filled
from .._paddle.tracing import always_eager, in_sot, keeps_defaults, untraced
from .._paddle.training import keeps_float32
from ..ops._arguments import MAX_EXPERTS, flag, int_in_range, non_negative_float, positive_int
from ..ops._exchange import forked
from ..ops._options import option_numbers
from ._amp import auto_cast
from ._attributes import WithGemmOptions
from ._entries import as_array
from ._parameters import new_bias, new_matrix

# To NumPy, Paddle passes bfloat16 as uint16.
_HALVES = (np.float16, FLOATS["bfloat16"], np.uint16)


@skippable("logits")
class Router(WithGemmOptions):
    """Scores tokens with `weight` [E, H] and picks each one's experts. See `ops.route`.

    Args:
        bias: add a parameter `bias` [E] to the logits.
        selection_bias: keep a float32 buffer `selection_bias` [E], zero at first, which changes
            which experts win but not their weights.
        count_load: in training mode, add each expert's pairs to `expert_load`, int64 [E], which is
            not in the state dict. A router with a selection bias always does.
        hash_vocab_size: keep an int64 buffer `hash_table` [hash_vocab_size, K] of each token id's
            experts. Every call must then be given `expert_ids=hash_table[input_ids]`.
        fuse_main_grad, batch_invariant: see `Experts`.
    """

    _OPTIONS = (
        *WithGemmOptions._OPTIONS,
        "top_k",
        "scoring",
        "renormalize",
        "num_groups",
        "top_groups",
        "group_score",
        "scale",
    )
    _FIXED = ("hidden_size", "num_experts", "dtype", "count_load", "hash_vocab_size")
    _is_hashed = False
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
        hash_vocab_size: int = 0,
        fuse_main_grad: bool = False,
        batch_invariant: bool = False,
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
        self.fuse_main_grad = fuse_main_grad
        self.batch_invariant = batch_invariant
        self._check_options()

        self.weight = new_matrix(self, [self.num_experts, self.hidden_size], self.hidden_size)
        self.bias = new_bias(self, [self.num_experts]) if flag("bias", bias) else None
        selection_bias = flag("selection_bias", selection_bias)
        zeros = to_tensor(np.zeros(self.num_experts, np.float32)) if selection_bias else None
        self.register_buffer("selection_bias", zeros)
        if flag("count_load", count_load) or selection_bias:
            self._start_counting(None)
        if int_in_range("hash_vocab_size", hash_vocab_size, 0):
            self._is_hashed = True
            table = np.zeros((hash_vocab_size, self.top_k), np.int64)
            self.register_buffer("hash_table", to_tensor(table))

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
        """The op refuses the same mistakes, but not before the first call."""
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
        tensors = self.selection_bias, self.expert_load, getattr(self, "hash_table", None)
        return [each for each in tensors if each is not None]

    def _state_entries(self, entries: StateDict, request: StateRequest) -> StateDict:
        entries = super()._state_entries(entries, request)
        if request.loading:
            _accept_other_forms(entries, request.prefix, *request.loading)
        # A program that is exported in training mode counts the load.
        if request.for_export and self.expert_load is not None:
            entries[f"{request.prefix}expert_load"] = self.expert_load
        return entries

    def _cast_parameters(self) -> list[Any]:
        if keeps_float32(self):
            return [self.weight, self.bias]
        return auto_cast(self.weight, self.bias)

    def logits(self, x: Tensor) -> Tensor:
        """float32 [..., E] for x [..., H]."""
        weight, bias = self._cast_parameters()
        return ops.router_gemm(
            auto_cast(x)[0],
            weight,
            "float32",
            bias=bias,
            batch_invariant=self.batch_invariant,
            fuse_main_grad=self._fuses_main_grad(),
        )

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        return_logits: bool = False,
        expert_ids: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Returns weights and expert ids, both [..., K], and with `return_logits` the logits.

        `mask` [...] is false for padding. Given `expert_ids` take the place of the choice.
        """
        if expert_ids is None and self._is_hashed:
            raise ValueError(
                "this layer's experts follow from the token ids: "
                "pass expert_ids=layer.router.hash_table[input_ids]"
            )
        logits = returned = self.logits(x)
        if flag("return_logits", return_logits) and in_dynamic_mode() and not in_sot():
            logits, returned = forked([logits, logits])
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
            expert_ids=expert_ids,
        )
        self._count(expert_ids)
        return (weights, expert_ids, returned) if return_logits else (weights, expert_ids)

    @keeps_defaults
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


def update_selection_bias(model: Layer, rate: float = 1e-3, *, group: Any = None) -> None:
    """Moves each router's selection bias towards its idle experts. Call it after an optimiser step.

    For every `Router` in `model` that has a selection bias, this adds rate · sign(mean load − load)
    to the bias and zeroes `expert_load`.

    Args:
        model: any layer that holds routers, or a router.
        group: once `paddle.distributed` is initialised, the load is first summed over this group,
            by default over all ranks. Each of its ranks must call this, and hold the same routers.
    """
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}")
    rate = non_negative_float("rate", rate)  # A schedule may end on 0.
    routers = [
        layer
        for layer in model.sublayers(include_self=True)
        if isinstance(layer, Router) and layer.selection_bias is not None
    ]
    if not routers:
        raise ValueError("model has no Router with a selection bias: pass selection_bias=True")
    for router in routers:
        if paddle.distributed.is_initialized():
            paddle.distributed.all_reduce(router.expert_load, group=group)
        ops.balance_bias_(router.selection_bias, router.expert_load, rate)


def _accept_other_forms(
    entries: MutableMapping[str, Any], prefix: str, state: Mapping[str, Any], by_key: bool
) -> None:
    """Lets a float32 tensor take half precision, and the selection bias either [E] or [1, E].

    `by_key` is `set_state_dict`'s `use_structured_name`.
    """
    for name in ("weight", "bias", "selection_bias"):
        if (target := entries.get(prefix + name)) is None:
            continue
        entry = state.get(prefix + name if by_key else target.name)
        if not isinstance(entry, (Tensor, np.ndarray)) or not is_filled(target):
            continue
        shape, size = tuple(entry.shape), target.shape[-1]
        reshapes = name == "selection_bias" and {shape, tuple(target.shape)} == {(size,), (1, size)}
        if reshapes or (shape == tuple(target.shape) and _is_half_of_float32(entry, target)):
            entries[prefix + name] = Slot(shape, functools.partial(_set, target), target.name)


def _is_half_of_float32(entry: Tensor | np.ndarray, target: Tensor) -> bool:
    halves = (paddle.float16, paddle.bfloat16) if isinstance(entry, Tensor) else _HALVES
    return target.dtype == paddle.float32 and entry.dtype in halves


def _set(target: Tensor, entry: Tensor | np.ndarray) -> None:
    """Converts on the host, because Paddle may have no kernels for the GPU."""
    array = as_array(entry)
    if _is_half_of_float32(array, target):
        array = array.astype(np.float32)
    target.set_value(to_tensor(array.reshape(target.shape), target.place))
