"""Experts of whose width each rank of a group holds a slice."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._dtypes import FLOATS, float_name, to_tensor
from .._paddle.layer import is_unmodified, skippable
from .._paddle.tensors import wants_gradient
from .._paddle.tracing import always_eager
from ..distributed._sums import standing_in, sum_parts, with_summed_gradients
from ..ops._exchange import forked
from ._amp import auto_cast
from ._experts import Experts, SharedExpert
from ._sliced_state import HoldsSlice


@skippable()
class SlicedSharedExpert(HoldsSlice, SharedExpert):
    """`SharedExpert` over a tensor group. Every rank passes the same x, and gets the whole y."""

    _WIDTH = "shared_intermediate_size"

    @always_eager
    def forward(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        _refuse_static_graph()
        x, add_to = auto_cast(x, add_to)
        views = with_summed_gradients(self.tensor_group, {"x": x, "gate": self.gate})
        adds = _adds_whole_terms(self, x)
        part = self._run(views["x"], views["gate"], add_to if adds else None)
        return sum_parts(self.tensor_group, part, None if adds else add_to)


@skippable()
class SlicedExperts(HoldsSlice, Experts):
    """`Experts` over a tensor group. Every rank passes the same inputs, and gets the whole y."""

    _WIDTH = "intermediate_size"

    def __init__(self, *sizes: Any, **options: Any) -> None:
        super().__init__(*sizes, **options)
        if self.b_out is not None:  # A call cannot make zeros without a kernel of Paddle's.
            zeros = np.zeros(self.b_out.shape, FLOATS[float_name(self.b_out.dtype)])
            self.register_buffer("_zero_bias", to_tensor(zeros), persistable=False)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        return self._run_with(None, x, expert_ids, weights)

    def _sums_with(self, shared: Any) -> bool:
        """Whether one sum over the ranks can serve this shared expert too, if there is one."""
        return shared is None or (
            is_unmodified(shared, SlicedSharedExpert) and shared.tensor_group is self.tensor_group
        )

    @always_eager
    def _run_with(
        self, shared: SlicedSharedExpert | None, x: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> Tensor:
        """Adds the result of `shared` before the sum over the ranks."""
        _refuse_static_graph()
        lora, gate = self._cast_lora(), None if shared is None else shared.gate
        whole = {"x": auto_cast(x)[0], "weights": weights, "gate": gate}
        if lora is not None:  # Each of these two meets only a slice of its partner.
            whole |= {"in_a": lora.in_a, "out_b": lora.out_b}
        views = with_summed_gradients(self.tensor_group, whole)
        lora = lora and lora._replace(in_a=views["in_a"], out_b=views["out_b"])
        b_out = self.b_out
        if b_out is not None and not _adds_whole_terms(self, x):
            b_out = standing_in(self._zero_bias, b_out)
        x, for_shared = forked([views["x"], None if shared is None else views["x"]])
        limits = {"capacity_factor": self.capacity_factor}
        part = self._run_on(x, expert_ids, views["weights"], b_out, lora, limits, None)
        if shared is not None:
            part = shared._run(for_shared, views["gate"], part)
        return sum_parts(self.tensor_group, part)

    def _records_gradient(self, inputs: Iterable[Any]) -> bool:
        return paddle.is_grad_enabled() and any(
            map(wants_gradient, (*inputs, *self._adapters().values()))
        )

    def lora_state_dict(self) -> dict[str, Tensor]:
        """This rank's adapters and their scale, and as `tensor_slice` whose they are."""
        return super().lora_state_dict() | self._label_entry("")


def _adds_whole_terms(block: HoldsSlice, x: Any) -> bool:
    """The first rank adds what every rank has. With no tokens there is no sum, so all do."""
    return block._share.rank == 0 or 0 in getattr(x, "shape", ())


def _refuse_static_graph() -> None:
    if not paddle.in_dynamic_mode():
        raise NotImplementedError(
            "a layer with a tensor_group runs only in eager mode. To export it, load its "
            "checkpoint into one process."
        )
