"""The workload "train": `MoELayer` forward, and the gradients of x and of every parameter."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayer

from .. import reference_gradients
from .._dtypes import to_numpy, to_tensor
from . import memory
from .cases import Memory, Shape, Trial
from .data import Matrices, Source, Values, checked_rows, read_rows, relative_error, variants
from .token_choice import LayerWorkload, Routing

_CHECKED = 16  # tokens, and features of an expert


class _RestOfModel(PyLayer):
    """Gives the layer its dy as a model would. Given directly, dy would be copied by Paddle."""

    @staticmethod
    def forward(context: Any, y: paddle.Tensor, dy: Values) -> paddle.Tensor:
        context.dy = dy.tensor
        return paddle.empty([1], "float32")

    @staticmethod
    def backward(context: Any, _: paddle.Tensor) -> paddle.Tensor:
        return context.dy


def _block_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return relative_error(actual.reshape(1, -1), expected.reshape(1, -1))


def _expert_errors(
    matrices: Matrices,
    expert: int,
    gradients: list[paddle.Tensor],
    dy: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
) -> list[float]:
    """Checks a few intermediate features, whose weight gradients do not depend on the others."""
    dw_in, dw_out = gradients
    _, inner, hidden = matrices.w_out.exact.shape
    inputs, features = checked_rows(hidden, _CHECKED), checked_rows(inner, _CHECKED)
    columns = np.concatenate([features, inner + features])
    w_in, w_out = matrices.w_in.exact[expert][:, columns], matrices.w_out.exact[expert][features]
    expected = reference_gradients.fused_experts(
        dy, x, np.zeros((len(x), 1), int), weights[:, None], w_in[None], w_out[None]
    )
    blocks = [
        (read_rows(dw_in, expert * hidden + inputs)[:, columns], expected["w_in"][0, inputs]),
        (read_rows(dw_out, expert * inner + features), expected["w_out"]),
    ]
    return [_block_error(*block) for block in blocks]


class TrainWorkload(LayerWorkload):
    def __init__(self, shape: Shape, source: Source, skew: float, **options: Any) -> None:
        if shape.top_k == 1:
            raise ValueError("--op train needs K ≥ 2: one renormalised weight has no gradient")
        super().__init__(shape, source, skew, **options)
        self.matrices = {f"experts.{k}": w.exact for k, w in self.routed._asdict().items()}
        if self.shared:
            shared = self.shared._asdict()
            self.matrices |= {f"shared_expert.{k}": w.exact[0] for k, w in shared.items()}
        by_name = dict(self.layer.named_parameters())
        self.parameters = [by_name[name] for name in ("router.weight", *self.matrices)]
        for parameter in self.parameters:
            parameter.stop_gradient = False
        self.d_loss = to_tensor(np.ones(1, np.float32))
        self.last_features = slice(max(shape.hidden - _CHECKED, shape.hidden // 2), None)

    def trial(self, tokens: int) -> Trial:
        if tokens < _CHECKED:  # With so few tokens, terms may cancel and leave only rounding.
            raise ValueError(
                f"--op train needs {_CHECKED} tokens to check its result, got {tokens}"
            )
        arrays = self.source.draw(variants(tokens), tokens, self.shape.hidden)
        arrays[:, :, 0] = 1
        # Only the checked tokens have the last features, so they alone make the router's gradient
        # there.
        unchecked = np.setdiff1d(np.arange(tokens), checked_rows(tokens, _CHECKED))
        arrays[0, unchecked, self.last_features] = 0
        batches, dy = [to_tensor(x) for x in arrays], self.source.normal(tokens, self.shape.hidden)
        with paddle.no_grad():
            routings = [self.layer.router(x) for x in batches]
        for x in batches:
            x.stop_gradient = False
        calls = [partial(self._step, x, dy) for x in batches]
        error = self._gradient_error(calls[0](), arrays[0], dy.exact, routings[0])
        flops, used_bytes = self._work(routings)
        # Weights in use are read in both directions, and every expert's gradient is written.
        moved = 2 * used_bytes + sum(w.size for w in self.matrices.values()) * arrays.itemsize
        trial = Trial(calls, error, 3 * flops, moved)
        kept = arrays[0].nbytes + self._bytes_kept_beside_x(batches[0], dy)
        trial.memory = Memory(kept, memory.peak_bytes(calls[0]))
        trial.operands = partial(dict, self._operands(batches), dy=dy.tensor)
        return trial

    def _loss(self, x: paddle.Tensor, dy: Values) -> paddle.Tensor:
        return _RestOfModel.apply(self.layer(x), dy)

    def _step(self, x: paddle.Tensor, dy: Values) -> list[paddle.Tensor]:
        return list(paddle.grad(self._loss(x, dy), [x, *self.parameters], self.d_loss))

    def _bytes_kept_beside_x(self, x: paddle.Tensor, dy: Values) -> int:
        before = memory.allocated_bytes()
        loss = self._loss(x, dy)
        kept = memory.allocated_bytes() - before
        del loss  # It kept the graph alive for the measurement.
        return kept

    def _gradient_error(
        self, gradients: list[paddle.Tensor], x: np.ndarray, dy: np.ndarray, routing: Routing
    ) -> float:
        dx, d_router, *d_matrices = gradients
        rows = checked_rows(len(x), _CHECKED)
        state = {"router.weight": to_numpy(self.router), **self.matrices}
        expected = reference_gradients.moe_layer(
            dy[rows], x[rows], state, self.shape.top_k, renormalize=True, frozen_matrices=True
        )
        routers = to_numpy(d_router), expected["router.weight"]
        errors = [
            relative_error(read_rows(dx, rows), expected["x"]),
            _block_error(*(each[:, self.last_features] for each in routers)),
        ]
        weights, ids = map(to_numpy, routing)
        for expert in {int(ids.min()), int(np.bincount(ids.ravel()).argmax()), int(ids.max())}:
            pairs = tokens, _ = np.nonzero(ids == expert)
            step = dy[tokens], x[tokens], weights[pairs]
            errors += _expert_errors(self.routed, expert, d_matrices[:2], *step)
        if self.shared:
            errors += _expert_errors(self.shared, 0, d_matrices[2:], dy, x, np.ones(len(x)))
        return float(np.max(errors))
