"""The workload "train": `MoELayer` forward, and the gradients of x and of the parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayer

from .. import reference_gradients
from .._dtypes import to_numpy, to_tensor
from . import memory
from .cases import Memory, Shape, Trial
from .data import (
    LORA_SCALE,
    Adapters,
    Source,
    Values,
    checked_rows,
    read_rows,
    relative_error,
    variants,
)
from .formats import exact_weights
from .token_choice import LayerWorkload, Routing

_CHECKED = 16  # tokens, and features of an expert
# Each parameter is checked in a few intermediate features, or else in a few hidden ones.
_COLUMNS_ARE_FEATURES = {"w_in", "lora_in_b"}
_ROWS_ARE_FEATURES = {"w_out", "lora_out_a"}
_HIDDEN_AXES = {"router.weight": 1, "experts.lora_in_a": 1, "experts.lora_out_b": 2}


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
    stacks: Mapping[str, Any],
    expert: int,
    gradients: Mapping[str, paddle.Tensor],
    dy: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
) -> list[float]:
    """Checks a few intermediate features, whose parameters' gradients do not depend on the rest."""
    if not gradients:
        return []
    inner = stacks["w_out"].shape[1]
    features = checked_rows(inner, _CHECKED)
    columns = np.concatenate([features, inner + features])
    part = {name: stack[expert][None] for name, stack in stacks.items()}
    for name in part.keys() & _COLUMNS_ARE_FEATURES:
        part[name] = part[name][..., columns]
    for name in part.keys() & _ROWS_ARE_FEATURES:
        part[name] = part[name][:, features]
    in_a, in_b, out_a, out_b = map(part.get, Adapters._fields)
    routing = np.zeros((len(x), 1), int), weights[:, None]
    expected = reference_gradients.fused_experts(
        dy, x, *routing, part["w_in"], part["w_out"], lora=(in_a, in_b, out_a, out_b, LORA_SCALE)
    )
    errors = []
    for name in gradients.keys() & _COLUMNS_ARE_FEATURES:
        height = stacks[name].shape[1]
        rows = checked_rows(height, _CHECKED)
        found = read_rows(gradients[name], expert * height + rows)[:, columns]
        errors.append(_block_error(found, expected[name][0, rows]))
    for name in gradients.keys() & _ROWS_ARE_FEATURES:
        found = read_rows(gradients[name], expert * inner + features)
        errors.append(_block_error(found, expected[name]))
    return errors


def _within(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): each for key, each in named.items() if key.startswith(prefix)}


class TrainWorkload(LayerWorkload):
    """The router always trains. So do the adapters, or else the matrices that are not quantised."""

    def __init__(self, shape: Shape, source: Source, skew: float, **options: Any) -> None:
        if shape.top_k == 1:
            raise ValueError("--op train needs K ≥ 2: one renormalised weight has no gradient")
        super().__init__(shape, source, skew, **options)
        self.accumulates = bool(options.get("fuse_main_grad"))
        self.d_loss = to_tensor(np.ones(1, np.float32))
        self.last_features = slice(max(shape.hidden - _CHECKED, shape.hidden // 2), None)
        self.use_format(None)

    def use_format(self, format: str | None) -> None:
        super().use_format(format)
        self.served.train()
        self.stacks: dict[str, Any] = {}  # for the reference
        for block, matrices in (("experts", self.routed), ("shared_expert", self.shared)):
            if matrices:
                w_in, w_out = exact_weights(matrices, format)
                self.stacks |= {f"{block}.w_in": w_in, f"{block}.w_out": w_out}
        trained = [] if format else list(self.stacks)
        if self.adapters:
            adapters = {f"experts.{k}": each.exact for k, each in self.adapters._asdict().items()}
            self.stacks |= adapters
            trained = list(adapters)
        by_name = dict(self.served.named_parameters())
        self.parameters = {name: by_name[name] for name in ("router.weight", *trained)}
        for parameter in self.parameters.values():
            parameter.stop_gradient = False

    def trial(self, tokens: int) -> Trial:
        if tokens < _CHECKED:  # With so few tokens, terms may cancel and leave only rounding.
            raise ValueError(
                f"--op train needs {_CHECKED} tokens to check its result, got {tokens}"
            )
        arrays = self.source.draw(variants(tokens), tokens, self.shape.hidden)
        arrays[:, :, 0] = 1
        d_outputs = self.source.draw(tokens, self.shape.hidden)
        # Only the checked tokens have the last features, so they alone make the gradients there.
        unchecked = np.setdiff1d(np.arange(tokens), checked_rows(tokens, _CHECKED))
        arrays[0, unchecked, self.last_features] = d_outputs[unchecked, self.last_features] = 0
        batches, dy = [to_tensor(x) for x in arrays], Values(to_tensor(d_outputs), d_outputs)
        with paddle.no_grad():
            routings = [self.layer.router(x) for x in batches]
        for x in batches:
            x.stop_gradient = False
        calls = [partial(self._step, x, dy) for x in batches]
        error = self._step_error(batches[0], dy, routings[0])
        trial = Trial(calls, error, *self._step_work(routings))
        trial.trained_weights = sum(math.prod(each.shape) for each in self.parameters.values())
        kept = arrays[0].nbytes + self._bytes_kept_beside_x(batches[0], dy)
        trial.memory = Memory(kept, memory.peak_bytes(calls[0]))
        trial.operands = partial(dict, self._operands(batches), dy=dy.tensor)
        return trial

    def _step_work(self, routings: list[Routing]) -> tuple[float, float]:
        """Weights in use work in both directions, and trained ones a third time."""
        flops, moved = (2 * each for each in self._work(routings))
        tokens, top_k = routings[0][1].shape
        # Every expert's gradient is written. A float32 `main_grad` is read too.
        size = 8 if self.accumulates else self.source.itemsize
        for name in self.stacks.keys() & self.parameters.keys():
            rows = tokens * top_k if name.startswith("experts.") else tokens
            flops += 2 * rows * self.stacks[name][0].size
            moved += size * self.stacks[name].size
        return flops, moved

    def _loss(self, x: paddle.Tensor, dy: Values) -> paddle.Tensor:
        return _RestOfModel.apply(self.served(x), dy)

    def _step(self, x: paddle.Tensor, dy: Values) -> list[paddle.Tensor]:
        """The gradients of x and of the parameters, or the sums that the latter went into."""
        parameters = self.parameters.values()
        if not self.accumulates:
            return list(paddle.grad(self._loss(x, dy), [x, *parameters], self.d_loss))
        x = x.detach()  # A new leaf, or Paddle would add to the last step's gradient.
        x.stop_gradient = False
        self._loss(x, dy).backward(self.d_loss)
        return [x.grad, *(each.main_grad for each in parameters)]

    def _bytes_kept_beside_x(self, x: paddle.Tensor, dy: Values) -> int:
        before = memory.settled_bytes()
        loss = self._loss(x, dy)
        kept = memory.allocated_bytes() - before
        del loss  # It kept the graph alive for the measurement.
        return kept

    def _step_error(self, x: paddle.Tensor, dy: Values, routing: Routing) -> float:
        steps = 1
        if self.accumulates:  # The first step writes each sum. Only the second adds, as when timed.
            for parameter in self.parameters.values():
                parameter.main_grad = None
            self._step(x, dy)
            steps = 2
        dx, *others = self._step(x, dy)
        gradients = dict(zip(self.parameters, others, strict=True))
        inputs, summed_dy = to_numpy(x), steps * dy.exact
        rows = checked_rows(len(inputs), _CHECKED)
        expected = self._gradients_from(summed_dy[rows], inputs[rows])
        errors = [relative_error(steps * read_rows(dx, rows), expected["x"])]
        for name in gradients.keys() & _HIDDEN_AXES.keys():
            both = to_numpy(gradients[name]), expected[name]
            last = (each.swapaxes(0, _HIDDEN_AXES[name])[self.last_features] for each in both)
            errors.append(_block_error(*last))
        errors += self._feature_errors(gradients, summed_dy, inputs, routing)
        return float(np.max(errors))

    def _gradients_from(self, dy: np.ndarray, x: np.ndarray) -> reference_gradients.Gradients:
        """The reference's, for a few tokens."""
        state = {name: w[0] if "shared" in name else w for name, w in self.stacks.items()}
        state["router.weight"] = to_numpy(self.router)
        options: dict[str, Any] = {"renormalize": True, "lora_scale": LORA_SCALE}
        return reference_gradients.moe_layer(
            dy, x, state, self.shape.top_k, **options, frozen_matrices=True
        )

    def _feature_errors(
        self, gradients: dict[str, paddle.Tensor], dy: np.ndarray, x: np.ndarray, routing: Routing
    ) -> list[float]:
        """Of the first, the busiest and the last expert in use, and of the shared one."""
        stacks, found = (_within("shared_expert.", each) for each in (self.stacks, gradients))
        errors = _expert_errors(stacks, 0, found, dy, x, np.ones(len(x)))
        stacks, found = (_within("experts.", each) for each in (self.stacks, gradients))
        weights, ids = map(to_numpy, routing)
        for expert in {int(ids.min()), int(np.bincount(ids.ravel()).argmax()), int(ids.max())}:
            pairs = tokens, _ = np.nonzero(ids == expert)
            errors += _expert_errors(stacks, expert, found, dy[tokens], x[tokens], weights[pairs])
        return errors
