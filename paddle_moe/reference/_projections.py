"""One of the experts' two projections: a stack of matrices, with its biases and its adapters."""

from __future__ import annotations

from typing import NamedTuple

from numpy import ndarray

from ._math import Gradients, linear, zeros_like

# The fields of `ops.LoRA`: in_a, in_b, out_a, out_b and the scale.
Adapters = tuple[ndarray | None, ndarray | None, ndarray | None, ndarray | None, float]


class Projection(NamedTuple):
    """rows · (w[e] + scale · a[e] · b[e]) + bias[e]. `side` is "in" or "out"."""

    side: str
    w: ndarray
    bias: ndarray | None
    a: ndarray | None
    b: ndarray | None
    scale: float

    def apply(self, e: int, rows: ndarray) -> ndarray:
        result = linear(rows, self.w[e], None if self.bias is None else self.bias[e])
        if self.a is not None and self.b is not None:
            result += self.scale * linear(linear(rows, self.a[e]), self.b[e])
        return result

    def zero_gradients(self, frozen_matrix: bool) -> Gradients:
        arrays = {
            f"w_{self.side}": None if frozen_matrix else self.w,
            f"b_{self.side}": self.bias,
            f"lora_{self.side}_a": self.a,
            f"lora_{self.side}_b": self.b,
        }
        return zeros_like(**arrays)

    def backward(self, e: int, rows: ndarray, d_result: ndarray, gradients: Gradients) -> ndarray:
        """Fills in expert e's part of `gradients`, and returns the gradient of the rows."""
        d_rows = linear(d_result, self.w[e].T)
        if f"w_{self.side}" in gradients:
            gradients[f"w_{self.side}"][e] = rows.T @ d_result
        if self.bias is not None:
            gradients[f"b_{self.side}"][e] = d_result.sum(axis=0)
        if self.a is not None and self.b is not None:
            projected = self.scale * linear(rows, self.a[e])
            d_projected = self.scale * linear(d_result, self.b[e].T)
            gradients[f"lora_{self.side}_a"][e] = rows.T @ d_projected
            gradients[f"lora_{self.side}_b"][e] = projected.T @ d_result
            d_rows += linear(d_projected, self.a[e].T)
        return d_rows


def projections(
    w_in: ndarray,
    w_out: ndarray,
    b_in: ndarray | None,
    b_out: ndarray | None,
    lora: Adapters | None = None,
) -> tuple[Projection, Projection]:
    in_a, in_b, out_a, out_b, scale = lora or (None, None, None, None, 0.0)
    both = (
        Projection("in", w_in, b_in, in_a, in_b, scale),
        Projection("out", w_out, b_out, out_a, out_b, scale),
    )
    for each in both:
        if (each.a is None) != (each.b is None):
            raise ValueError(f"lora needs both {each.side}_a and {each.side}_b, or neither")
    return both
