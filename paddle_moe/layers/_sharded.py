"""Experts spread over the ranks of a group."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import paddle
from paddle import Tensor

from .._dtypes import DTypeLike, float_name
from .._formats import format_named
from .._paddle.layer import skippable
from .._paddle.tensors import check_tensor
from ..distributed._dispatch import Load, LocalExperts, run_across_ranks
from ..distributed._gradients import mark_as_expert
from ..distributed._partition import Partition
from ..ops import QuantizedWeight
from ..ops._activations import ActivationLike
from ..ops._arguments import MAX_CHOICES, MAX_EXPERTS, capacity_of, int_in_range, positive_int
from ..ops._exchange import Rows
from ..ops._lora import ADAPTER_NAMES
from ._amp import auto_cast
from ._entries import Entry
from ._experts import Experts
from ._parameters import new_matrix
from ._part import HoldsPart

# The entries of a state dict whose first axis counts experts.
_STACKS = (
    *(f"{matrix}{part}" for matrix in ("w_in", "w_out") for part in ("", ".values", ".scales")),
    "b_in",
    "b_out",
    *ADAPTER_NAMES,
)


@skippable()
class ShardedExperts(HoldsPart, Experts):
    """`Experts` of which this rank holds only `local_experts`, a range of the E ids.

    Every rank of `expert_group` must take part in each forward and backward pass, with any number
    of tokens. Together they compute what `Experts` would on their tokens joined in rank order.

    Args:
        max_tokens_per_rank: the most tokens that a rank may bring. Messages then have a fixed size,
            so the host never waits, and a CUDA graph can hold the call. Give every rank the same.
    """

    _OPTIONS = (*Experts._OPTIONS, "max_tokens_per_rank")
    _LABEL = "local_experts"
    max_tokens_per_rank: int | None = None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        dtype: DTypeLike = None,
        *,
        expert_group: Any,
        activation: ActivationLike = "swiglu",
        bias: bool = False,
        capacity_factor: float | None = None,
        recompute: bool = False,
        weight_on_input: bool = False,
        fuse_main_grad: bool = False,
        batch_invariant: bool = False,
        max_tokens_per_rank: int | None = None,
    ) -> None:
        partition = Partition(expert_group, positive_int("num_experts", num_experts, MAX_EXPERTS))
        self.__dict__["_partition"] = partition  # `_new_matrix` needs it before this is a Layer
        super().__init__(
            hidden_size,
            intermediate_size,
            len(partition.held),
            dtype,
            activation=activation,
            bias=bias,
            capacity_factor=capacity_factor,
            recompute=recompute,
            weight_on_input=weight_on_input,
            fuse_main_grad=fuse_main_grad,
            batch_invariant=batch_invariant,
        )
        self.max_tokens_per_rank = max_tokens_per_rank
        self._mark_parameters()

    def _sizes(self) -> dict[str, int]:
        return super()._sizes() | {"num_experts": self._partition.num_experts}

    @property
    def expert_group(self) -> Any:
        return self._partition.group

    @property
    def local_experts(self) -> range:
        return self._partition.held

    def _expert_ids(self) -> range:
        return self.local_experts

    def _new_matrix(self, shape: list[int]) -> Tensor:
        """Ranks with one seed get different experts, and their generators stay in step."""
        seed = int(paddle.randint(1, 2**31 - MAX_EXPERTS, [1]).item()) + self.local_experts.start
        return new_matrix(self, shape, shape[-2], seed=seed)

    def _mark_parameters(self) -> None:
        for parameter in self.parameters(include_sublayers=False):
            mark_as_expert(parameter)

    def _set_option(self, name: str, value: Any) -> None:
        options = self._settings() | {name: value}
        if options.get("max_tokens_per_rank") and options.get("capacity_factor"):
            raise ValueError(
                "max_tokens_per_rank cannot be combined with capacity_factor, because no rank then "
                "learns how many tokens the group has"
            )
        super()._set_option(name, value)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        return self._run_beside(None, x, expert_ids, weights)

    def _run_beside(
        self, other: Callable[[], Tensor] | None, x: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> Tensor:
        """Adds the result of `other`, which runs while the tokens travel."""
        if not paddle.in_dynamic_mode():
            raise NotImplementedError(
                "a layer with an expert_group runs only in eager mode, because its routing decides "
                "the sizes of its messages. To export it, load its checkpoint into one process."
            )
        self._check_inputs(x, expert_ids, weights)
        want_grad = any(not parameter.stop_gradient for parameter in self.parameters())
        local = LocalExperts(self._run_local, want_grad, self._input_scales())
        tensors = auto_cast(x)[0], expert_ids, weights
        return run_across_ranks(self._partition, *tensors, local, self.max_tokens_per_rank, other)

    def _input_scales(self) -> str | None:
        """The kind of scales with which `ops.fused_experts` would take x as FP8, if any."""
        needs_floats = self.weight_on_input or self._lora_scale is not None
        if needs_floats or self.hidden_size % 16 or not isinstance(self.w_in, QuantizedWeight):
            return None
        return format_named(self.w_in.format).input_scales

    def _check_inputs(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> None:
        """The op refuses the same mistakes, but its message would describe the exchanged rows."""
        for name, given in {"x": x, "expert_ids": expert_ids, "weights": weights}.items():
            check_tensor(name, given)
        float_name(x.dtype, "x")
        float_name(weights.dtype, "weights")
        if expert_ids.dtype not in (paddle.int32, paddle.int64):
            raise ValueError(f"expert_ids must be int32 or int64, got {expert_ids.dtype}")
        shape, pairs = list(x.shape), list(expert_ids.shape)
        if shape[-1:] != [self.hidden_size]:
            raise ValueError(f"x must have shape [..., {self.hidden_size}], got {shape}")
        if not pairs or pairs[:-1] != shape[:-1] or list(weights.shape) != pairs:
            raise ValueError(
                f"expert_ids and weights must have shape [..., K] to match x {shape}, "
                f"got {pairs} and {list(weights.shape)}"
            )
        most = min(self.num_experts, MAX_CHOICES)
        int_in_range("K, the last axis of expert_ids,", pairs[-1], 1, most)

    def _run_local(self, x: Rows, expert_ids: Tensor, weights: Tensor, load: Load) -> Tensor:
        limits = {"most_pairs": max(load.local_pairs, 1)}
        if self.capacity_factor is not None:
            capacity = capacity_of(self.capacity_factor, load.group_pairs, self.num_experts)
            limits["expert_capacity"] = min(capacity, load.local_pairs)
        out_dtype = load.dtype if isinstance(x, tuple) else None
        return self._run(x, expert_ids, weights, limits, out_dtype)

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        """For `paddle.distributed.save_state_dict` and `load_state_dict`."""
        entries = self._unlabelled_shards(structured_name_prefix)
        for key in entries.keys() & {structured_name_prefix + name for name in _STACKS}:
            entry = entries[key]
            entry.global_shape = (self.num_experts, *entry.local_shape[1:])
            entry.global_offset = (self.local_experts.start, *entry.global_offset[1:])
        return entries

    def _label(self) -> list[int] | None:
        return None if len(self.local_experts) == self.num_experts else list(self.local_experts)

    def _describe(self, label: list[int]) -> str:
        return f"experts {label}"

    def _divided(self) -> Collection[str]:
        return _STACKS

    def _is_whole(self, name: str, shape: list[int]) -> bool:
        return shape[:1] == [self.num_experts]

    def _part_of(self, name: str, whole: Entry) -> Entry:
        return whole[self.local_experts.start : self.local_experts.stop]

    def lora_state_dict(self) -> dict[str, Tensor]:
        """This rank's adapters and their scale, and as `local_experts` whose they are."""
        return super().lora_state_dict() | self._label_entry("")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, local_experts={self.local_experts} of {self.num_experts}"
