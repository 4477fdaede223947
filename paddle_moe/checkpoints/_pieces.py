"""Which stored tensor is which part of a layer's arrays. Reading and saving both follow this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..distributed._slices import Cut
from ..ops import QuantizedWeight
from ..ops._activations import as_activation
from ._layouts import Layout, Order
from ._tensors import FLOAT_CODES

SHARED_GATE = "shared_expert_gate.weight"
SELECTION_BIAS = "router.selection_bias"


class Coding(NamedTuple):
    """From a stored tensor to its part of an array, and back. Either may raise ValueError."""

    read: Callable[[ndarray], ndarray] = np.asarray
    write: Callable[[ndarray], ndarray] = np.asarray

    def then(self, other: Coding) -> Coding:
        return Coding(lambda a: other.read(self.read(a)), lambda a: self.write(other.write(a)))


TRANSPOSED = Coding(np.transpose, np.transpose)
# On the last axis, gate and up alternate in the stored tensor.
GATE_FIRST = Coding(
    lambda a: np.concatenate([a[..., 0::2], a[..., 1::2]], -1),
    lambda a: np.stack(np.split(a, 2, -1), -1).reshape(a.shape),
)


@dataclass(frozen=True)
class Piece:
    """target[index][where] = coding.read(source), or coding.read(source[row]).

    A piece with no target is only checked, by its coding, and is never changed. One with a `cut`
    stands for only this rank's slice of the source.
    """

    source: str
    source_shape: tuple[int, ...]
    target: str | None
    target_shape: tuple[int, ...] = ()
    index: tuple[int, ...] = ()  # of the expert, if the target is a stack
    where: Any = ...
    coding: Coding = Coding()
    row: int | None = None
    dtype: str | None = None  # the target's, if it does not follow the layer's
    stored_as: tuple[str, ...] = FLOAT_CODES
    runs: int = 1  # 2 if the source holds a gate half and then an up half
    cut: Cut | None = None


@dataclass(frozen=True)
class Matrix:
    """One expert's w_in or w_out, or half of its w_in, as it would be stored unquantised."""

    name: str
    order: Order
    stack: tuple[int, ...]  # the stored tensor's axis for experts, if it has one
    row: int | None
    target: str
    target_shape: tuple[int, ...]
    index: tuple[int, ...]
    gated: bool  # whether the target has two halves
    half: int | None  # which of them this is, unless it is the whole

    @property
    def inputs(self) -> int:
        return self.target_shape[-2]

    @property
    def outputs(self) -> int:
        return self.target_shape[-1] // (1 if self.half is None else 2)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def runs(self) -> int:
        return 2 if self.gated and self.half is None and self.order is not Order.INTERLEAVED else 1

    def as_stored(self, outputs: int, inputs: int) -> tuple[int, int]:
        return (outputs, inputs) if self.order is Order.OUT_IN else (inputs, outputs)

    def unquantized(self) -> Piece:
        coding = TRANSPOSED if self.order is Order.OUT_IN else self.gate_first()
        shape = *self.stack, *self.as_stored(self.outputs, self.inputs)
        where = ..., self._share(self.target_shape[-1])
        target = self.target, self.target_shape, self.index, where
        return Piece(self.name, shape, *target, coding, self.row, runs=self.runs)

    def gate_first(self) -> Coding:
        return GATE_FIRST if self.order is Order.INTERLEAVED and self.gated else Coding()

    def quantized(
        self,
        format: str,
        part: str,
        source: str,
        shape: tuple[int, ...],
        coding: Coding,
        columns: slice = slice(None),
        **kinds: Any,
    ) -> Piece:
        """A piece of the stored form's "values" or "scales". Those have rows for the outputs."""
        shapes = QuantizedWeight.stored_shapes(format, self.target_shape, gated=self.gated)
        whole = getattr(shapes, part)
        target = f"{self.target}.{part}", whole, self.index, (self._share(whole[-2]), columns)
        return Piece(
            source, (*self.stack, *shape), *target, coding, self.row, runs=self.runs, **kinds
        )

    def _share(self, size: int) -> slice:
        return (
            slice(None)
            if self.half is None
            else slice(self.half * size // 2, (self.half + 1) * size // 2)
        )


def list_matrices(
    layer: str, layout: Layout, arguments: Mapping[str, Any], held: range
) -> dict[str, list[Matrix]]:
    """By sublayer. `arguments` are MoELayer's, and `held` the experts in its arrays."""
    hidden, gated = arguments["hidden_size"], as_activation(arguments["activation"]).gated

    def of_expert(
        sublayer: str,
        names: list[str],
        order: Order,
        width: int,
        expert: int | None,
        is_stacked: bool,
    ) -> Iterator[Matrix]:
        count, index = ((), ()) if expert is None else ((len(held),), (held.index(expert),))
        stack, row = ((arguments["num_experts"],), expert) if is_stacked else ((), None)
        *firsts, last = names
        if len(firsts) == 2 and not gated:
            raise ValueError(
                f"{firsts[0]} is a gate, so the activation must be gated, got "
                f"{arguments['activation']}"
            )
        for half, name in enumerate(firsts):
            w_in = f"{sublayer}.w_in", (*count, hidden, width * (1 + gated)), index
            yield Matrix(name, order, stack, row, *w_in, gated, half if len(firsts) == 2 else None)
        w_out = f"{sublayer}.w_out", (*count, width, hidden), index
        yield Matrix(last, order, stack, row, *w_out, False, None)

    found: dict[str, list[Matrix]] = {"experts": []}
    for expert in held:
        names = [layer + layout.block + name.format(expert) for name in layout.experts]
        is_stacked, width = "{}" not in layout.experts[0], arguments["intermediate_size"]
        found["experts"] += of_expert("experts", names, layout.order, width, expert, is_stacked)
    if width := arguments.get("shared_intermediate_size"):
        names = [layer + (layout.shared_block or layout.block) + name for name in layout.shared]
        found["shared_expert"] = [
            *of_expert("shared_expert", names, layout.dense_order, width, None, False)
        ]
    return found


def bias_pieces(matrices: list[Matrix]) -> Iterator[Piece]:
    for each in matrices:
        source, target = f"{each.name}_bias", each.target.replace(".w_", ".b_")
        shape, whole = (*each.stack, each.outputs), (each.target_shape[0], each.outputs)
        coding = each.gate_first()
        yield Piece(source, shape, target, whole, each.index, ..., coding, each.row, runs=each.runs)


def sliced(whole: Piece, narrow: Piece) -> Piece:
    """`narrow` is the same piece of a checkpoint whose experts are only as wide as a slice."""
    if whole.target is None:
        return whole
    for axis in range(-len(whole.source_shape), 0):
        if (size := whole.source_shape[axis]) != narrow.source_shape[axis]:
            return replace(narrow, cut=Cut(axis, (size // whole.runs,) * whole.runs))
    return narrow


def routing_pieces(block: str, layout: Layout, arguments: Mapping[str, Any]) -> Iterator[Piece]:
    experts, hidden = shape = arguments["num_experts"], arguments["hidden_size"]
    router, vector = block + layout.router, (experts,)
    if layout.dense_order is Order.OUT_IN:
        yield Piece(f"{router}.weight", shape, "router.weight", shape)
    else:
        yield Piece(f"{router}.weight", shape[::-1], "router.weight", shape, coding=TRANSPOSED)
    if arguments.get("router_bias"):
        yield Piece(f"{router}.bias", vector, "router.bias", vector)
    if arguments.get("selection_bias"):
        yield Piece(block + layout.selection_bias, vector, SELECTION_BIAS, vector, dtype="float32")
    if arguments.get("shared_gate"):
        yield Piece(block + SHARED_GATE, (1, hidden), "shared_expert.gate", (1, hidden))
    if vocabulary := arguments.get("hash_vocab_size"):

        def checked(ids: ndarray) -> ndarray:
            if ids.min() < 0 or ids.max() >= experts:
                raise ValueError(f"must have ids from 0 to {experts - 1}")
            return ids

        table = vocabulary, arguments["top_k"]
        yield Piece(
            f"{router}.tid2eid",
            table,
            "router.hash_table",
            table,
            coding=Coding(checked, checked),
            dtype="int64",
            stored_as=("I64", "I32"),
        )
