"""Which stored tensor goes where in a layer's arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from ._tensors import Tensors

_SHARED_MATRICES = ("gate_proj", "up_proj", "down_proj")
SHARED_GATE = "shared_expert_gate.weight"
SELECTION_BIAS = "router.selection_bias"


class Storage(Enum):
    SEPARATE = auto()  # for each expert: gate [I, H], up [I, H], down [H, I]
    STACKED = auto()  # [E, 2I, H] with the gate half first, and [E, H, I]
    INTERLEAVED = auto()  # [E, H, 2I] with gate and up alternating, and [E, I, H]; with biases


@dataclass(frozen=True)
class Layout:
    """A block's tensor names. All but `block` are relative to it."""

    storage: Storage
    matrices: tuple[str, ...]  # in the order that Storage lists them
    block: str = "mlp."
    router: str = "gate"
    selection_bias: str = "gate.e_score_correction_bias"
    shared: str = "shared_experts"

    def landmarks(self) -> set[str]:
        """Names that tell one layout from another."""
        separate = self.storage is Storage.SEPARATE
        matrices = [f"experts.0.{name}.weight" if separate else name for name in self.matrices]
        return {self.block + n for n in (*matrices, f"{self.router}.weight", self.selection_bias)}


@dataclass(frozen=True)
class Piece:
    """target[where] = arrange(source), or arrange(source[row]).

    With `run`, the target is cut into runs of the piece's size instead, and it fills that one.
    """

    source: str
    source_shape: tuple[int, ...]
    target: str
    target_shape: tuple[int, ...]
    where: Any = ...
    arrange: Callable[[np.ndarray], np.ndarray] = np.asarray
    row: int | None = None
    run: int | None = None
    dtype: str | None = None  # the target's, if it does not follow the layer's


@dataclass(frozen=True)
class Quantization:
    """How the checkpoints of one `quant_method` are recognised and read."""

    name: str  # for messages
    suffix: str  # of a tensor that only such checkpoints have
    # For each key of `quantization_config`: its value if it is absent, and the one that we support.
    settings: Mapping[str, tuple[Any, Any]]
    # Takes the tensors, the block's prefix, its layout, and the pieces of an unquantised layer.
    # Returns those pieces, with values and scales in place of each quantised matrix.
    replace_matrices: Callable[[Tensors, str, Layout, list[Piece]], list[Piece]]


def list_pieces(layout: Layout, arguments: Mapping[str, Any], held: range) -> list[Piece]:
    """`arguments` are MoELayer's, and `held` the experts in its arrays."""
    experts, hidden = arguments["num_experts"], arguments["hidden_size"]
    intermediate = arguments["intermediate_size"]
    pieces: list[Piece] = []
    for expert in held:
        pieces += _expert(layout, expert, experts, held, hidden, intermediate)

    shape = (experts, hidden)
    pieces.append(Piece(f"{layout.router}.weight", shape, "router.weight", shape))
    if arguments.get("router_bias"):
        pieces.append(Piece(f"{layout.router}.bias", (experts,), "router.bias", (experts,)))
    if arguments.get("selection_bias"):
        source, vector = layout.selection_bias, (experts,)
        pieces.append(Piece(source, vector, SELECTION_BIAS, vector, dtype="float32"))

    if width := arguments.get("shared_intermediate_size"):
        names = [f"{layout.shared}.{name}.weight" for name in _SHARED_MATRICES]
        pieces += _gate_up_down(names, "shared_expert", (), (), hidden, width)
    if arguments.get("shared_gate"):
        pieces.append(Piece(SHARED_GATE, (1, hidden), "shared_expert.gate", (1, hidden)))
    return pieces


def _expert(
    layout: Layout, expert: int, experts: int, held: range, hidden: int, intermediate: int
) -> Iterator[Piece]:
    count, place = len(held), held.index(expert)

    def from_stack(source: str, stored: tuple, target: str, shape: tuple, arrange: Any) -> Piece:
        return Piece(source, (experts, *stored), target, (count, *shape), place, arrange, expert)

    w_in, w_out = (hidden, 2 * intermediate), (intermediate, hidden)
    match layout.storage:
        case Storage.SEPARATE:
            names = [f"experts.{expert}.{name}.weight" for name in layout.matrices]
            yield from _gate_up_down(names, "experts", (count,), (place,), hidden, intermediate)
        case Storage.STACKED:
            gate_up, down = layout.matrices
            yield from_stack(gate_up, w_in[::-1], "experts.w_in", w_in, np.transpose)
            yield from_stack(down, w_out[::-1], "experts.w_out", w_out, np.transpose)
        case Storage.INTERLEAVED:
            gate_up, down = layout.matrices
            yield from_stack(gate_up, w_in, "experts.w_in", w_in, _gate_first)
            yield from_stack(down, w_out, "experts.w_out", w_out, np.asarray)
            yield from_stack(f"{gate_up}_bias", w_in[1:], "experts.b_in", w_in[1:], _gate_first)
            yield from_stack(f"{down}_bias", w_out[1:], "experts.b_out", w_out[1:], np.asarray)


def _gate_up_down(
    names: list[str],
    sublayer: str,
    stack: tuple[int, ...],
    index: tuple[int, ...],
    hidden: int,
    intermediate: int,
) -> Iterator[Piece]:
    gate, up, down = names
    w_in = f"{sublayer}.w_in", (*stack, hidden, 2 * intermediate)
    w_out = f"{sublayer}.w_out", (*stack, intermediate, hidden)
    yield Piece(
        gate, (intermediate, hidden), *w_in, (*index, ..., slice(0, intermediate)), np.transpose
    )
    yield Piece(
        up, (intermediate, hidden), *w_in, (*index, ..., slice(intermediate, None)), np.transpose
    )
    yield Piece(down, (hidden, intermediate), *w_out, (*index, ...), np.transpose)


def _gate_first(interleaved: np.ndarray) -> np.ndarray:
    return np.concatenate([interleaved[..., 0::2], interleaved[..., 1::2]], axis=-1)
