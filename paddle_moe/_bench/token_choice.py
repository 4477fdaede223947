"""The workloads "experts" (`fused_experts`, routing given) and "layer" (`MoELayer`)."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

from .. import _gpu, ops, reference
from .._dtypes import to_numpy, to_tensor
from ..layers import MoELayer
from . import peers
from .cases import Shape, Trial
from .data import Source, Values, checked_rows, expert_bias, variants, worst_error

Routing = tuple[paddle.Tensor, paddle.Tensor]


class ExpertsWorkload:
    def __init__(self, shape: Shape, source: Source, skew: float) -> None:
        hidden, inner, experts, _ = self.shape = shape
        self.source, self.bias = source, expert_bias(experts, skew)
        self.w_in = source.stack(experts, hidden, 2 * inner, scale=hidden**-0.5)
        self.w_out = source.stack(experts, inner, hidden, scale=inner**-0.5)

    def trial(self, tokens: int) -> Trial:
        x, weights = self.source.normal(tokens, self.shape.hidden), self._weights()
        routings = [
            ops.route(self.source.logits(tokens, self.bias), self.shape.top_k, renormalize=True)
            for _ in range(variants(tokens))
        ]
        calls = [partial(ops.fused_experts, x.tensor, ids, w, *weights) for w, ids in routings]
        trial = Trial(calls, self._error(calls[0](), x, routings[0]), *self._work(routings))
        if self.source.dtype == "bfloat16" and peers.installed("torch"):
            trial.peers["torch"] = partial(peers.grouped_mm_pipeline, x.tensor, routings, *weights)
        if self.source.dtype == "float32" and not _gpu.is_default_device():
            trial.peers["loop"] = partial(peers.paddle_loop, x.tensor, routings, *weights)
        return trial

    def _weights(self) -> tuple[paddle.Tensor, paddle.Tensor]:
        return self.w_in.tensor, self.w_out.tensor

    def _error(self, y: paddle.Tensor, x: Values, routing: Routing) -> float:
        rows = checked_rows(len(x.exact))
        weights, ids = (to_numpy(each)[rows] for each in routing)
        exact = self.w_in.exact, self.w_out.exact
        return worst_error(y, rows, reference.fused_experts(x.exact[rows], ids, weights, *exact))

    def _work(self, routings: Sequence[Routing]) -> tuple[float, float]:
        """FLOPs, and the bytes of the experts that are used."""
        per_expert = 3 * self.shape.hidden * self.shape.inner
        ids = [to_numpy(expert_ids) for _, expert_ids in routings]
        active = float(np.mean([len(np.unique(each)) for each in ids]))
        return 2.0 * ids[0].size * per_expert, active * per_expert * self.source.itemsize


class LayerWorkload(ExpertsWorkload):
    def __init__(self, shape: Shape, source: Source, skew: float, **options: Any) -> None:
        super().__init__(shape, source, skew)
        with paddle.LazyGuard():
            self.layer = MoELayer(*shape, source.dtype, renormalize=True, **options)
        # Every token's first feature is 1, so that peers with no router bias get the skew too.
        router = source.normal(shape.experts, shape.hidden, scale=shape.hidden**-0.5).exact
        router[:, 0] = self.bias
        self.router = to_tensor(router)
        self.router._share_buffer_to(self.layer.router.weight)
        self.w_in.tensor._share_buffer_to(self.layer.experts.w_in)
        self.w_out.tensor._share_buffer_to(self.layer.experts.w_out)
        for parameter in self.layer.parameters():
            parameter.stop_gradient = True  # or the forward pass would prepare for a backward one

    def trial(self, tokens: int) -> Trial:
        count = variants(tokens)
        arrays = self.source.normal(count, tokens, self.shape.hidden).exact
        arrays[:, :, 0] = 1
        batches = [to_tensor(x) for x in arrays]
        routings = [self.layer.router(x) for x in batches]
        calls = [partial(self.layer.forward, x) for x in batches]
        error = self._error(calls[0](), Values(batches[0], arrays[0]), routings[0])
        trial = Trial(calls, error, *self._work(routings))
        if self.source.dtype == "bfloat16" and peers.installed("sonicmoe"):
            arguments = batches, self.router, *self._weights(), self.shape.top_k
            trial.peers["sonicmoe"] = partial(peers.sonic_layer, *arguments)
        return trial
