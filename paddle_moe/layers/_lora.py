"""The adapters of a stack of experts: adding, merging, saving and loading them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._dtypes import FLOATS, float_name, to_numpy, to_tensor
from .._paddle.layer import StateDict, StateRequest, default_dtype
from .._paddle.tensors import entry_of, host_copy_of_entry, is_filled, random_seed
from ..ops import LoRA, QuantizedWeight
from ..ops._arguments import finite_float, positive_float, positive_int
from ..ops._lora import ADAPTER_NAMES, ADAPTERS, check_pairs
from ._amp import auto_cast
from ._entries import check_entry, check_keys, check_mapping, converted, overwrite
from ._parameters import parameter_from
from ._quantized import Quantizable

_SCALE = "lora_scale"
_OWN_PARAMETERS = ("w_in", "w_out", "b_in", "b_out")


class WithLoRA(Quantizable):
    """Experts that may have adapters. Until they do, they have no attributes of those names."""

    _lora_scale: float | None = None  # It is None exactly while there are no adapters.
    _frozen_by_lora: tuple[str, ...] = ()

    def add_lora(self, rank: int = 16, alpha: float = 32) -> None:
        """Gives each matrix w the adapters a and b, with which it acts as w + alpha / rank · a · b.

        They are the parameters `lora_in_a` [E, H, rank], `lora_in_b` [E, rank, N], `lora_out_a`
        [E, I, rank] and `lora_out_b` [E, rank, H]. The b's start at zero, so the output does not
        change. The experts' own matrices, which may be quantised, and their biases are frozen.
        """
        if self._lora_scale is not None:
            raise ValueError("the experts already have adapters: call merge_lora() first")
        rank = positive_int("rank", rank)
        scale = positive_float("alpha", alpha) / rank
        dtype, place, seed = FLOATS[self._adapter_dtype()], self._adapter_place(), random_seed()
        adapters = {}
        for number, (matrix, (a, b)) in enumerate(ADAPTERS.items()):
            experts, inputs, outputs = self._whole_shape(matrix)
            # Each expert has its own generator, so it starts alike on any number of ranks.
            generators = (np.random.default_rng([seed, number, e]) for e in self._expert_ids())
            bound = inputs**-0.5
            first = [
                each.uniform(-bound, bound, (inputs, rank)).astype(dtype) for each in generators
            ]
            adapters[a] = np.stack(first)
            adapters[b] = np.zeros((experts, rank, outputs), dtype)
        ours = self._own_part(adapters, "")
        self._attach({name: to_tensor(each, place) for name, each in ours.items()}, scale)

    def merge_lora(self) -> None:
        """Adds alpha / rank · a · b to each matrix, in place, and removes the adapters.

        What `add_lora` froze is trainable again. Quantised matrices become unquantised and stay
        frozen, because rounding them again would undo much of what the adapters have learnt.
        """
        adapters = self._adapters_or_refuse("merge")
        for matrix in ADAPTERS:
            w = getattr(self, matrix)
            if not is_filled(w.values if isinstance(w, QuantizedWeight) else w):
                raise ValueError(f"{matrix} holds no data: load a state dict into it first")
        self._check_adapters(adapters, "")
        was_quantized = bool(self._quantized_weights())
        self._dequantize()
        for matrix, (a, b) in ADAPTERS.items():
            if a in adapters:
                _add_product(getattr(self, matrix), adapters[a], adapters[b], self._lora_scale)
        for name in ADAPTER_NAMES:
            delattr(self, name)
        for name in () if was_quantized else self._frozen_by_lora:
            getattr(self, name).trainable = True
        self._set_option("_lora_scale", None)

    def lora_state_dict(self) -> dict[str, Tensor]:
        """The adapters by name, and `lora_scale`, which is alpha / rank as float32 [1]."""
        scale = np.array([self._lora_scale], np.float32)
        return self._adapters_or_refuse("save") | {_SCALE: to_tensor(scale, paddle.CPUPlace())}

    def set_lora_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads the result of `lora_state_dict`, in place, or else writes nothing and raises.

        Experts that have no adapters get them, with the state's rank, as from `add_lora`.
        """
        check_mapping("state", state)
        self._load_lora(state, "")

    def _load_lora(self, state: Mapping[str, Any], prefix: str) -> None:
        state, present = self._own_part(state, prefix), self._adapters()
        names = list(present) or [name for name in ADAPTER_NAMES if prefix + name in state]
        check_keys(state, [prefix + name for name in (*(names or ADAPTER_NAMES), _SCALE)])
        check_entry(prefix + _SCALE, state[prefix + _SCALE], [1])
        scale = finite_float(prefix + _SCALE, state[prefix + _SCALE].item())
        dtype, place, given = getattr(paddle, self._adapter_dtype()), self._adapter_place(), {}
        for name in names:
            key, target = prefix + name, present.get(name)
            check_entry(key, state[key], None if target is None else target.shape)
            given[name] = converted(
                key, state[key], dtype if target is None else target.dtype, place
            )
        self._check_adapters(given, prefix)
        if not present:  # The state's own tensors must not become parameters.
            self._attach({name: to_tensor(to_numpy(t), place) for name, t in given.items()}, scale)
        for name, target in present.items():
            overwrite(target, given[name])
        self._set_option("_lora_scale", scale)

    def _attach(self, adapters: dict[str, Tensor], scale: float) -> None:
        own = {name: getattr(self, name) for name in _OWN_PARAMETERS}
        trained = {n: t for n, t in own.items() if isinstance(t, Tensor) and not t.stop_gradient}
        for parameter in trained.values():
            parameter.trainable = False
        self._frozen_by_lora = tuple(trained)
        for name in ADAPTER_NAMES:
            tensor = adapters.get(name)
            setattr(
                self, name, None if tensor is None else parameter_from(self, name, tensor, True)
            )
        self._set_option("_lora_scale", scale)
        self._mark_parameters()

    def _check_adapters(self, adapters: dict[str, Tensor], prefix: str) -> None:
        check_pairs(adapters)
        for matrix, (a, b) in ADAPTERS.items():
            if a in adapters:
                experts, inputs, outputs = getattr(self, matrix).shape
                rank = max([1, *adapters[a].shape[-1:]])
                check_entry(prefix + a, adapters[a], [experts, inputs, rank])
                check_entry(prefix + b, adapters[b], [experts, rank, outputs])

    def _adapters(self) -> dict[str, Tensor]:
        names = () if self._lora_scale is None else ADAPTER_NAMES
        return {name: each for name in names if (each := getattr(self, name)) is not None}

    def _adapters_or_refuse(self, verb: str) -> dict[str, Tensor]:
        if self._lora_scale is None:
            raise ValueError(f"the experts have no adapters to {verb}: call add_lora() first")
        return self._adapters()

    def _adapter_dtype(self) -> str:
        return float_name(default_dtype(self) if self._quantized_weights() else self.w_in.dtype)

    def _adapter_place(self) -> Any:
        """None stands for the current device, on which an unfilled matrix will be."""
        tensor = self.w_in.scales if self._quantized_weights() else self.w_in
        return tensor.place if is_filled(tensor) else None

    def _expert_ids(self) -> range:
        return range(self.w_in.shape[0])

    def _cast_lora(self) -> LoRA | None:
        if self._lora_scale is None:
            return None
        a, b, c, d = auto_cast(self.lora_in_a, self.lora_in_b, self.lora_out_a, self.lora_out_b)
        return LoRA(a, b, c, d, self._lora_scale)

    def _settings(self) -> dict[str, Any]:
        scale = {} if self._lora_scale is None else {_SCALE: self._lora_scale}
        return super()._settings() | scale

    def _state_entries(self, entries: StateDict, request: StateRequest) -> StateDict:
        """Paddle would skip adapters that the layer lacks, or that have another rank."""
        state = request.loading.state if request.loading else {}
        for name in ADAPTER_NAMES:
            if (key := request.prefix + name) in state:
                if (target := getattr(self, name, None)) is None:
                    raise ValueError(
                        f"the state dict has {key}, but the layer has no such adapter: "
                        "call add_lora() first"
                    )
                check_entry(key, state[key], target.shape)
        return super()._state_entries(entries, request)

    def extra_repr(self) -> str:
        ranks = sorted({each.shape[-1] for n, each in self._adapters().items() if n.endswith("a")})
        lora = f", lora_rank={'/'.join(map(str, ranks))}, lora_scale={self._lora_scale}"
        return super().extra_repr() + (lora if ranks else "")


def _add_product(w: Tensor, a: Tensor, b: Tensor, scale: Any) -> None:
    """Sums in float32 and rounds once. The host holds one expert's matrix at a time."""
    for expert in range(w.shape[0]):
        old, left, right = (to_numpy(host_copy_of_entry(each, expert)) for each in (w, a, b))
        product = left.astype(np.float32) @ right.astype(np.float32)
        new = old.astype(np.float32) + np.float32(scale) * product
        overwrite(entry_of(w, expert), to_tensor(new.astype(old.dtype), w.place))
