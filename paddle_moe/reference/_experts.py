"""The grouped GEMMs, and the experts that are made of them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from ._activations import ActivationLike, activate, activate_grad
from ._formats.fp8 import Fp8
from ._math import (
    Gradients,
    linear,
    sigmoid,
    wide,
    zeros_like,
)
from ._projections import Adapters, Projection, projections
from ._routing import router_gemm_grad
from ._rows import within_capacity


def grouped_gemm(
    x: ndarray,
    w: ndarray,
    counts: ndarray,
    trans_b: bool = False,
    bias: ndarray | None = None,
    activation: ActivationLike = None,
) -> ndarray:
    w = w.transpose(0, 2, 1) if trans_b else w
    segments = [
        linear(x[end - count : end], w[e], None if bias is None else bias[e])
        for e, (count, end) in enumerate(zip(counts, np.cumsum(counts), strict=True))
    ]
    y = activate(np.concatenate(segments), activation)
    return np.pad(y, [(0, len(x) - len(y)), (0, 0)])


def grouped_gemm_grad(
    dy: ndarray,
    x: ndarray,
    w: ndarray,
    counts: ndarray,
    trans_b: bool = False,
    bias: ndarray | None = None,
    activation: ActivationLike = None,
) -> Gradients:
    gradients = zeros_like(x=x, w=w, bias=bias)
    for e, end in enumerate(np.cumsum(counts)):
        rows, matrix = slice(end - counts[e], end), w[e].T if trans_b else w[e]
        dz = wide(dy[rows])
        if activation is not None:
            z = linear(x[rows], matrix, None if bias is None else bias[e])
            dz = activate_grad(dz, z, activation)
        gradients["x"][rows] = linear(dz, matrix.T)
        gradients["w"][e] = linear(dz.T, x[rows]) if trans_b else linear(x[rows].T, dz)
        if bias is not None:
            gradients["bias"][e] = dz.sum(axis=0)
    return gradients


def masked_grouped_gemm(
    x: ndarray,
    w: ndarray,
    counts: ndarray,
    trans_b: bool = False,
    *,
    bias: ndarray | None = None,
    activation: ActivationLike = None,
) -> ndarray:
    used = np.arange(x.shape[1]) < np.asarray(counts)[:, None]
    rows = grouped_gemm(x[used], w, counts, trans_b, bias, activation)
    y = np.zeros((*used.shape, rows.shape[1]))
    y[used] = rows
    return y


def masked_grouped_gemm_grad(
    dy: ndarray,
    x: ndarray,
    w: ndarray,
    counts: ndarray,
    trans_b: bool = False,
    *,
    bias: ndarray | None = None,
    activation: ActivationLike = None,
) -> Gradients:
    used, dx = np.arange(x.shape[1]) < np.asarray(counts)[:, None], np.zeros(x.shape)
    gradients = grouped_gemm_grad(dy[used], x[used], w, counts, trans_b, bias, activation)
    dx[used] = gradients["x"]
    return {**gradients, "x": dx}


def _factors(weights: ndarray, weight_on_input: bool) -> tuple[ndarray, ndarray]:
    """What multiplies each row before its expert, and after it."""
    column, ones = wide(weights)[:, None], np.ones((len(weights), 1))
    return (column, ones) if weight_on_input else (ones, column)


def _experts(
    x: ndarray,
    expert_ids: ndarray,
    weights: ndarray,
    first: Projection,
    second: Projection,
    activation: ActivationLike,
    weight_on_input: bool,
    rounded: Callable[[ndarray], ndarray] = np.asarray,
) -> ndarray:
    """Each GEMM's input passes through `rounded`."""
    y = np.zeros(x.shape)
    for e in np.intersect1d(expert_ids, np.arange(len(first.w))):
        tokens, choices = np.nonzero(expert_ids == e)
        before, after = _factors(weights[tokens, choices], weight_on_input)
        z = first.apply(e, rounded(before * wide(x[tokens])))
        rows = second.apply(e, rounded(activate(z, activation)))
        np.add.at(y, tokens, after * rows)
    return y


def fused_experts(
    x: ndarray,
    expert_ids: ndarray,
    weights: ndarray,
    w_in: ndarray,
    w_out: ndarray,
    b_in: ndarray | None = None,
    b_out: ndarray | None = None,
    activation: ActivationLike = "swiglu",
    *,
    capacity_factor: float | None = None,
    weight_on_input: bool = False,
    lora: Adapters | None = None,
) -> ndarray:
    """`lora` is an `ops.LoRA` of arrays, or a tuple of its fields."""
    expert_ids = within_capacity(expert_ids, len(w_in), capacity_factor)
    first, second = projections(w_in, w_out, b_in, b_out, lora)
    return _experts(x, expert_ids, weights, first, second, activation, weight_on_input)


def fp8_fused_experts(
    x: ndarray,
    expert_ids: ndarray,
    weights: ndarray,
    w_in: ndarray,
    w_out: ndarray,
    b_in: ndarray | None = None,
    b_out: ndarray | None = None,
    activation: ActivationLike = "swiglu",
    *,
    weight_on_input: bool = False,
    ue8m0: bool = False,
) -> ndarray:
    """`fused_experts` on dequantised FP8 weights: each GEMM's input is rounded to x's dtype,
    and then quantised by rows."""

    def rounded(rows: ndarray) -> ndarray:
        return Fp8(ue8m0=ue8m0).round_rows(rows.astype(x.dtype))

    first, second = projections(w_in, w_out, b_in, b_out)
    return _experts(x, expert_ids, weights, first, second, activation, weight_on_input, rounded)


def fused_experts_grad(
    dy: ndarray,
    x: ndarray,
    expert_ids: ndarray,
    weights: ndarray,
    w_in: ndarray,
    w_out: ndarray,
    b_in: ndarray | None = None,
    b_out: ndarray | None = None,
    activation: ActivationLike = "swiglu",
    *,
    capacity_factor: float | None = None,
    weight_on_input: bool = False,
    lora: Adapters | None = None,
    frozen_matrices: bool = False,
) -> Gradients:
    """The adapters' gradients are named lora_in_a, lora_in_b, lora_out_a and lora_out_b.

    `frozen_matrices` leaves out w_in and w_out, whose gradients fill gigabytes in a model.
    """
    expert_ids = within_capacity(expert_ids, len(w_in), capacity_factor)
    first, second = projections(w_in, w_out, b_in, b_out, lora)
    gradients = zeros_like(x=x, weights=weights)
    gradients |= first.zero_gradients(frozen_matrices) | second.zero_gradients(frozen_matrices)
    for e in np.intersect1d(expert_ids, np.arange(len(w_in))):
        pairs = tokens, _ = np.nonzero(expert_ids == e)
        before, after = _factors(weights[pairs], weight_on_input)
        inputs = before * wide(x[tokens])
        z = first.apply(e, inputs)
        intermediate = activate(z, activation)
        rows = second.apply(e, intermediate)
        d_intermediate = second.backward(e, intermediate, after * wide(dy[tokens]), gradients)
        dz = activate_grad(d_intermediate, z, activation)
        d_inputs = first.backward(e, inputs, dz, gradients)
        products = d_inputs * wide(x[tokens]) if weight_on_input else wide(dy[tokens]) * rows
        gradients["weights"][pairs] = products.sum(axis=1)
        np.add.at(gradients["x"], tokens, before * d_inputs)
    return gradients


def shared_expert(
    x: ndarray,
    w_in: ndarray,
    w_out: ndarray,
    *,
    gate: ndarray | None = None,
    add_to: ndarray | None = None,
    activation: ActivationLike = "swiglu",
) -> ndarray:
    y = linear(activate(linear(x, w_in), activation), w_out)
    if gate is not None:
        y *= sigmoid(linear(x, gate.T))
    return y if add_to is None else y + wide(add_to)


def shared_expert_grad(
    dy: ndarray,
    x: ndarray,
    w_in: ndarray,
    w_out: ndarray,
    *,
    gate: ndarray | None = None,
    add_to: ndarray | None = None,
    activation: ActivationLike = "swiglu",
) -> Gradients:
    weights = np.ones((len(x), 1)) if gate is None else sigmoid(linear(x, gate.T))
    only_expert = np.zeros(weights.shape, int)
    routed = fused_experts_grad(
        dy, x, only_expert, weights, w_in[None], w_out[None], activation=activation
    )
    gradients = {"x": routed["x"], "w_in": routed["w_in"][0], "w_out": routed["w_out"][0]}
    if gate is not None:
        scored = router_gemm_grad(routed["weights"] * weights * (1 - weights), x, gate)
        gradients["x"] += scored["hidden_states"]
        gradients["gate"] = scored["router_weights"]
    return gradients if add_to is None else {**gradients, "add_to": wide(dy)}
