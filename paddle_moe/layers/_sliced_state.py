"""The tensors of a feed-forward block of whose width this rank holds a slice."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
from paddle import Tensor

from .._dtypes import to_numpy, to_tensor
from .._formats import format_named
from .._paddle.layer import StateDict, StateRequest
from .._paddle.tensors import is_filled, random_seed
from ..distributed._checkpoints import tagged
from ..distributed._gradients import mark_as_slice
from ..distributed._slices import Cut, Slice
from ..distributed._transport import all_gather
from ..ops import QuantizedWeight
from ._entries import Entry
from ._parameters import new_matrix
from ._part import HoldsPart
from ._quantized import checked_quantization, empty_weight, load_weight


class HoldsSlice(HoldsPart):
    """w_in and b_in are divided along their outputs, and w_out along its inputs."""

    _LABEL = "tensor_slice"
    _WIDTH: str  # MoELayer's name for the whole width
    _share: Slice

    def __init__(self, *sizes: Any, tensor_group: Any, **options: Any) -> None:
        self.__dict__["_share"] = Slice(tensor_group)  # The matrices' shapes depend on it.
        super().__init__(*sizes, **options)
        self._mark_parameters()

    @property
    def tensor_group(self) -> Any:
        return self._share.group

    def _own_width(self, whole: int) -> int:
        return self._share.width(self._WIDTH, whole)

    def _sizes(self) -> dict[str, int]:
        return super()._sizes() | {"intermediate_size": self._whole_shape("w_out")[-2]}

    def _whole_shape(self, matrix: str) -> list[int]:
        shape = list(getattr(self, matrix).shape)
        shape[-1 if matrix == "w_in" else -2] *= self._share.count
        return shape

    def _new_matrix(self, shape: list[int], input_slices: int = 1) -> Tensor:
        """Ranks with one seed get different slices, and their generators stay in step."""
        seed = random_seed() // 2 + 1 + self._share.rank
        return new_matrix(self, shape, shape[-2] * input_slices, seed=seed)

    def _new_w_out(self, shape: list[int]) -> Tensor:
        return self._new_matrix(shape, self._share.count)

    def _mark_parameters(self) -> None:
        for name, parameter in self.named_parameters(include_sublayers=False):
            if cut := self._cuts().get(name):
                mark_as_slice(parameter, cut.axis % len(parameter.shape))

    def _set_option(self, name: str, value: Any) -> None:
        if name == "batch_invariant" and value and self._share.count > 1:
            raise ValueError(
                "batch_invariant cannot be combined with tensor_group, because the order in which "
                "an all-reduce adds depends on the number of tokens"
            )
        super()._set_option(name, value)

    def _cuts(self) -> dict[str, Cut]:
        """For each entry of a state dict that the ranks divide."""
        if self._share.count == 1:
            return {}
        width, columns = self._whole_shape("w_out")[-2], self._whole_shape("w_in")[-1]
        halves = columns // width
        cuts = dict.fromkeys(("w_in", "b_in", "lora_in_b"), Cut(-1, (width,) * halves))
        cuts |= dict.fromkeys(("w_out", "lora_out_a"), Cut(-2, (width,)))
        for name, weight in self._quantized_weights().items():
            shape, format = self._whole_shape(name), format_named(weight.format)
            values, scales = QuantizedWeight.stored_shapes(format.name, shape, gated=weight.gated)
            # The stored form has a row for each output.
            if name == "w_in":
                cuts["w_in.values"] = Cut(-2, (values[-2] // halves,) * halves)
                cuts["w_in.scales"] = Cut(-2, (scales[-2] // halves,) * halves)
                continue
            zero_points = (scales[-1],) if format.has_zero_points else ()
            cuts["w_out.values"] = Cut(-1, (values[-1] - sum(zero_points), *zero_points))
            if not format.has_scale_per_output:
                cuts["w_out.scales"] = Cut(-1, (scales[-1],))
        return cuts

    def _label(self) -> list[int] | None:
        return [self._share.rank, self._share.count] if self._share.count > 1 else None

    def _describe(self, label: list[int]) -> str:
        return f"the slice of [rank, ranks] = {label}"

    def _divided(self) -> Collection[str]:
        return self._cuts()

    def _is_whole(self, name: str, shape: list[int]) -> bool:
        axis, runs = self._cuts()[name]
        return len(shape) >= -axis and shape[axis] == sum(runs)

    def _part_of(self, name: str, whole: Entry) -> Entry:
        """Cuts on the host, because Paddle may have no kernels for the GPU."""
        if isinstance(whole, np.ndarray):
            return self._share.of(whole, self._cuts()[name])
        return to_tensor(self._share.of(to_numpy(whole), self._cuts()[name]), whole.place)

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        """For `paddle.distributed.save_state_dict` and `paddle_moe.distributed.load_state_dict`."""
        prefix = structured_name_prefix
        entries = self._unlabelled_shards(prefix)
        for name, cut in self._cuts().items():
            if (entry := entries.pop(prefix + name, None)) is not None:
                shape, offset = list(entry.local_shape), [0] * len(entry.local_shape)
                offset[cut.axis] = self._share.rank * shape[cut.axis]
                shape[cut.axis] *= self._share.count
                entry.global_shape, entry.global_offset = tuple(shape), tuple(offset)
                entry.key = self._sharded_key(prefix, name)
                entries[entry.key] = entry
        return entries

    def _sharded_key(self, prefix: str, name: str) -> str:
        axes = len(self.w_in.shape) - (name == "b_in")
        return tagged(prefix + name, self._cuts()[name], axes, self._share.count)

    def _state_entries(self, entries: StateDict, request: StateRequest) -> StateDict:
        """Takes the keys of `sharded_state_dict` too, whose tensors a quantised layer must load."""
        if not (loading := request.loading):
            return super()._state_entries(entries, request)
        keys = {self._sharded_key(request.prefix, n): request.prefix + n for n in self._cuts()}
        state = {keys.get(key, key): each for key, each in loading.state.items()}
        request = request._replace(loading=loading._replace(state=state))
        entries = super()._state_entries(entries, request)
        for given, usual in keys.items():
            if given in loading.state and usual in entries:
                entries[given] = entries.pop(usual)
        return entries

    def _quantized_matrix(self, matrix: str, key: str, w: Tensor, format: str) -> QuantizedWeight:
        self._share.width(self._WIDTH, self._whole_shape("w_out")[-2], format)
        spans_ranks = matrix == "w_out" and format_named(format).has_scale_per_output
        if spans_ranks and self._share.count > 1 and is_filled(w):
            return _with_scales_of_whole(self._share, key, w, format)
        return super()._quantized_matrix(matrix, key, w, format)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, slice={self._share.rank} of {self._share.count}"


def _with_scales_of_whole(ours: Slice, key: str, w: Tensor, format: str) -> QuantizedWeight:
    """Quantises a slice of inputs with the scales that all the ranks' inputs would get together.

    An output's scale follows from its greatest magnitude. So the slice gains one more input, which
    holds that of the whole matrix, and whose codes are then dropped.
    """
    array = to_numpy(w)
    greatest = np.abs(array).max(axis=-2, keepdims=True)
    of_ranks = all_gather(ours.group, to_tensor(greatest.astype(np.float32).ravel()))
    greatest = of_ranks.max(axis=0).reshape(greatest.shape).astype(array.dtype)
    extended = to_tensor(np.concatenate([array, greatest], -2), w.place)
    values, scales = checked_quantization(key, extended, format, False).stored()
    columns = QuantizedWeight.stored_shapes(format, w.shape).values[-1]
    weight = empty_weight(format, w.shape, False, w.dtype, w.place)
    load_weight(weight, to_numpy(values)[..., :columns], scales)
    return weight
