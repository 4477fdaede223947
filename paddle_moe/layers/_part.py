"""The state of a layer of whose tensors each rank holds a part."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._dtypes import to_tensor
from .._paddle.layer import Slot, StateDict, StateRequest
from .._paddle.stack import Loading
from ..distributed._checkpoints import check_sharded_weights
from ._entries import Entry
from ._quantized import Quantizable


class HoldsPart(Quantizable):
    """It saves its part under a label. It loads that part or the whole, but not another rank's."""

    _LABEL: str  # The label's key. A state dict may lack it.

    def _label(self) -> list[int] | None:
        """The numbers that tell this rank's part from the others, or None if it holds all."""
        raise NotImplementedError

    def _describe(self, label: list[int]) -> str:
        raise NotImplementedError

    def _divided(self) -> Collection[str]:
        """The names of the entries that may differ from rank to rank."""
        raise NotImplementedError

    def _is_whole(self, name: str, shape: list[int]) -> bool:
        raise NotImplementedError

    def _part_of(self, name: str, whole: Entry) -> Entry:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A parameter's deep copy loses the attributes that mark it."""
        super().__setstate__(state)
        self._mark_parameters()

    def _label_entry(self, prefix: str) -> dict[str, Tensor]:
        if (label := self._label()) is None:
            return {}
        return {prefix + self._LABEL: to_tensor(np.array(label, np.int32), paddle.CPUPlace())}

    def _whole_names(self, state: Mapping[str, Any], prefix: str) -> list[str]:
        return [
            name
            for name in self._divided()
            if isinstance(entry := state.get(prefix + name), (Tensor, np.ndarray))
            and self._is_whole(name, list(entry.shape))
        ]

    def _own_part(self, state: Mapping[str, Any], prefix: str) -> Mapping[str, Any]:
        key, whole = prefix + self._LABEL, self._whole_names(state, prefix)
        has_parts = any(prefix + name in state for name in {*self._divided()} - {*whole})
        if key in state and has_parts and (saved := state[key].tolist()) != self._label():
            raise ValueError(
                f"{key} says that the state dict holds {self._describe(saved)}, but this rank "
                f"holds {self._label() or 'all'}: load the one that this rank saved, or use "
                "sharded_state_dict()"
            )
        parts = {prefix + name: self._part_of(name, state[prefix + name]) for name in whole}
        return {other: each for other, each in state.items() if other != key} | parts

    def _state_entries(self, entries: StateDict, request: StateRequest) -> StateDict:
        prefix, loading = request.prefix, request.loading
        if not loading:
            if request.for_saving and not request.for_export:
                entries.update(self._label_entry(prefix))
            return super()._state_entries(entries, request)

        if (key := prefix + self._LABEL) in loading.state:
            entries[key] = Slot(tuple(loading.state[key].shape))
        # The base classes check and load their entries as if the state held only our part.
        ours = self._own_part(loading.state, prefix)
        request = request._replace(loading=Loading(ours, loading.use_structured_name))
        entries = super()._state_entries(entries, request)
        for name in self._whole_names(loading.state, prefix) if loading.use_structured_name else ():
            key = prefix + name
            # With any other shape, Paddle reports the entry as it would for a whole layer.
            if key in entries and list(entries[key].shape) == list(ours[key].shape):
                write = functools.partial(_set_part, entries[key], ours[key])
                entries[key] = Slot(tuple(loading.state[key].shape), write)
        return entries

    def _unlabelled_shards(self, prefix: str) -> dict[str, Any]:
        """Paddle's sharded state dict, which takes each entry for a whole tensor."""
        check_sharded_weights()
        entries = super().sharded_state_dict(prefix)
        entries.pop(prefix + self._LABEL, None)  # The offsets will say the same.
        return entries


def _set_part(target: Any, part: Entry, _whole: Entry) -> None:
    target.set_value(part)
