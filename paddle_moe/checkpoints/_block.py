"""Finds one MoE block in a checkpoint, and checks its tensors' names, shapes and dtypes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..distributed._slices import Slice
from ..ops._arguments import any_int, int_in_range
from ._config import Config
from ._families import find_family
from ._files import Folder, Repository
from ._layouts import Layout
from ._pieces import (
    SELECTION_BIAS,
    SHARED_GATE,
    Matrix,
    Piece,
    bias_pieces,
    list_matrices,
    routing_pieces,
    sliced,
)
from ._quantized import declared_quantization, quantized_pieces, refuse_undeclared_tensors
from ._tensors import FLOAT_CODES, Tensors
from ._unread_keys import refuse_unread_keys

_MAX_LAYERS = 10_000  # far more than any model has, and few enough to list
_WIDTHS = {"experts": "intermediate_size", "shared_expert": "shared_intermediate_size"}
# What comes before "layers.N." in a model with a head, without one, and in a multimodal one.
_ROOTS = (
    "model.",
    "",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "backbone.",
    "ernie.",
)


@dataclass(frozen=True)
class Block:
    arguments: dict[str, Any]  # MoELayer's, without the dtypes
    pieces: list[Piece]
    formats: dict[str, str]  # of the sublayers that are quantised


class Checkpoint:
    def __init__(self, files: Folder | Repository, model_type: str | None = None) -> None:
        self._files = files
        self.config = Config(files.fetch("config.json"))
        self._family = find_family(self.config, model_type)
        self._is_own_type = model_type is None
        self._quantization = declared_quantization(self.config)

    @cached_property
    def tensors(self) -> Tensors:
        """A mistake in the config or the index is found before any weights are downloaded."""
        return Tensors(self._files)

    def block(
        self,
        index: int,
        options: Mapping[str, Any],
        held: Callable[[int], range] = range,
        share: Slice | None = None,
    ) -> Block:
        """`options` override what the config says. `held` and `share` are as in `read_layer`."""
        index = any_int("layer_index", index)
        mtp_index = self._check_index(index)
        config = self.config.of_layer(index)
        arguments = self._family.arguments(config) | dict(options)
        refuse_unread_keys(config, arguments, options, self._is_own_type)

        layer = self._prefix(index, mtp_index)
        layout = self._layout(layer, arguments)
        block = layer + layout.block
        blocks = block, layer + (layout.shared_block or layout.block)
        names = [name for name in self.tensors.names if name.startswith(blocks)]
        refuse_undeclared_tensors(names, self._quantization, block + layout.router)

        count = arguments["num_experts"]
        experts = held(count)
        pieces, formats = self._pieces(layer, layout, arguments, experts)
        for piece in pieces:
            self._check(piece)

        # A shared expert of width 0 is still saved, as empty matrices and their gate.
        used = {piece.source for piece in pieces} | {block + SHARED_GATE}
        of_other_ranks = tuple(f"{block}experts.{e}." for e in range(count) if e not in experts)
        for name in names:  # Skipping a bias or an expert would silently give another model.
            if not (
                name in used or name.startswith(of_other_ranks) or 0 in self.tensors[name].shape
            ):
                raise ValueError(
                    f"the checkpoint has a tensor {name} that config.json has no use for"
                )
        if share is not None:
            widths = {
                name: share.width(name, arguments[name], formats.get(sublayer))
                for sublayer, name in _WIDTHS.items()
                if arguments.get(name)
            }
            narrow, _ = self._pieces(layer, layout, arguments | widths, experts)
            pieces = [sliced(*pair) for pair in zip(pieces, narrow, strict=True)]
        return Block(arguments, pieces, formats)

    def _pieces(
        self, layer: str, layout: Layout, arguments: Mapping[str, Any], experts: range
    ) -> tuple[list[Piece], dict[str, str]]:
        """The block's pieces and formats."""
        matrices = list_matrices(layer, layout, arguments, experts)
        pieces: list[Piece] = []
        formats = {}
        for sublayer, its_matrices in matrices.items():
            if found := quantized_pieces(self.tensors, self._quantization, its_matrices):
                formats[sublayer] = found.format
            pieces += found.pieces if found else map(Matrix.unquantized, its_matrices)
        if arguments.get("bias"):
            pieces += bias_pieces(matrices["experts"])
        pieces += routing_pieces(layer + layout.block, layout, arguments)
        return pieces, formats

    def _check_index(self, index: int) -> int | None:
        """Returns the layer's number among the multi-token-prediction layers, if it is one."""
        count = self._family.layer_count(self.config, _MAX_LAYERS)
        int_in_range("layer_index", index, 0, count + self._family.mtp_layers(self.config) - 1)
        if index >= count:
            return index - count
        sparse = self._family.moe_layers(self.config, range(count))
        if index not in sparse:
            raise ValueError(f"layer {index} is dense; the MoE layers are: {_as_runs(sparse)}")
        return None

    def _prefix(self, index: int, mtp_index: int | None) -> str:
        layers = [f"layers.{index}.", f"blocks.{index}."]  # as transformers saves Kimi-K2.5
        if mtp_index is not None:
            layers += f"mtp.layers.{mtp_index}.", f"mtp.{mtp_index}."
        prefixes = [root + layer for layer in layers for root in _ROOTS]
        names = [name for name in self.tensors.names if name.startswith(tuple(prefixes))]
        if mtp_index is not None and not any(".experts." in name for name in names):
            raise ValueError(
                f"layer {index} is for multi-token prediction, but the checkpoint has no experts "
                "for it"
            )
        return next((p for p in prefixes if any(name.startswith(p) for name in names)), prefixes[0])

    def _layout(self, layer: str, arguments: Mapping[str, Any]) -> Layout:
        """The one that most of the layer's names belong to, or on a tie the first that fits."""
        names = [name.removeprefix(layer) for name in self.tensors.names if name.startswith(layer)]
        present = {*names, *(name.rpartition(".")[0] for name in names)}
        best = max(self._family.layouts, key=lambda layout: len(present & layout.landmarks()))
        twins = [each for each in self._family.layouts if each.landmarks() == best.landmarks()]
        if len(twins) == 1:
            return best
        # These differ only in which way round their stacks lie.
        for twin in twins:
            stacks = list_matrices(layer, twin, arguments, range(1))["experts"]
            for stack in stacks:
                if stack.inputs == stack.outputs:
                    raise ValueError(
                        f"{stack.name} is square, and this family's stacks are saved both as [E, "
                        "in, out] and as [E, out, in], so its shape cannot tell which it is"
                    )
            if all(self.tensors[s.name].shape == s.unquantized().source_shape for s in stacks):
                return twin
        return best

    def _check(self, piece: Piece) -> None:
        source = self.tensors[piece.source]
        is_row = piece.target == SELECTION_BIAS and source.shape == (1, *piece.source_shape)
        if source.shape != piece.source_shape and not is_row:
            raise ValueError(
                f"{source.name} must have shape {list(piece.source_shape)} by config.json, "
                f"got {list(source.shape)}"
            )
        if source.code in piece.stored_as:
            return
        if piece.stored_as == FLOAT_CODES:
            raise ValueError(
                f"{source.name} is stored as {source.code}; only float32, float16 and bfloat16 "
                "can be read, and quantised experts' matrices if config.json declares them"
            )
        raise ValueError(
            f"{source.name} must be stored as {' or '.join(piece.stored_as)}, got {source.code}"
        )


def _as_runs(indices: list[int]) -> str:
    """[1, 3, 4, 5] is "1, 3 to 5"."""
    present = set(indices)
    firsts = [i for i in indices if i - 1 not in present]
    lasts = [i for i in indices if i + 1 not in present]
    runs = [str(a) if a == b else f"{a} to {b}" for a, b in zip(firsts, lasts, strict=True)]
    return ", ".join(runs) or "none"
