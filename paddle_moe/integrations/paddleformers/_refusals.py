"""Refuses tensors that cannot become one stack."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from paddle import Tensor

from ..._dtypes import float_name
from ..._paddle.tensors import is_filled
from ._layout import PARALLEL_MARKS, TRAINING_ATTRIBUTES, Piece


class UnsupportedError(Exception):
    """Its message completes "cannot patch <block>: "."""


def check_stackable(
    pieces: Sequence[Piece], tensors: Mapping[str, Tensor], has_group: bool = False
) -> None:
    stacks: dict[str, list[Tensor]] = {}
    for piece in pieces:
        tensor = tensors[piece.key]
        if not is_filled(tensor):
            raise UnsupportedError(f"experts.{piece.key} holds no data. Load the weights first")
        is_marked = any(getattr(tensor, mark, False) for mark in PARALLEL_MARKS)
        if tensor.is_dist() or (is_marked and not has_group):
            raise UnsupportedError(
                f"experts.{piece.key} is expert or tensor parallel in a way that we do not know"
            )
        stacks.setdefault(piece.parameter, []).append(tensor)
    check_alike("device", [str(tensors[piece.key].place) for piece in pieces])
    for stack in stacks.values():
        for attribute in (*TRAINING_ATTRIBUTES, *PARALLEL_MARKS):
            check_alike(attribute, [getattr(tensor, attribute, None) for tensor in stack])
    dtypes = [tensors[piece.key].dtype for piece in pieces]
    check_alike("dtype", dtypes)
    try:
        float_name(dtypes[0], "its experts' dtype")
    except ValueError as error:
        raise UnsupportedError(str(error)) from None


def check_alike(what: str, values: list[Any]) -> None:
    for value in values:
        if value != values[0]:
            raise UnsupportedError(
                f"its experts become one stack, but differ in {what}: {values[0]} and {value}"
            )
