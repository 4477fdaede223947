"""The workloads "experts" (routing given), "route-experts" (logits given) and "layer"."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle

from .. import ops
from .._dtypes import to_numpy, to_tensor
from .._paddle.tensors import share_memory
from ..layers import MoELayer
from . import peers
from .cases import Shape, Trial
from .data import LORA_SCALE, Adapters, Matrices, Source, expert_bias, variants
from .formats import matrix_bytes
from .probes import ProbeReference, plant, probe_count

Routing = tuple[paddle.Tensor, paddle.Tensor]


class Stored(NamedTuple):
    """Quantised weights as a state dict holds them, which is how peers get them."""

    values: paddle.Tensor
    scales: paddle.Tensor


class Inputs(NamedTuple):
    x: paddle.Tensor
    logits: list[paddle.Tensor]
    routings: list[Routing]


class TokenChoiceWorkload:
    """One model's weights, in one format at a time. Every format gets the same inputs."""

    def __init__(self, shape: Shape, source: Source, skew: float) -> None:
        hidden, inner, experts, _ = self.shape = shape
        self.source, self.bias = source, expert_bias(experts, skew)
        self.routed = source.matrices(experts, hidden, inner)
        self.shared: Matrices | None = None
        self.adapters: Adapters | None = None
        self.probes = source.draw(probe_count(shape), hidden)
        self.format: str | None = None

    def use_format(self, format: str | None) -> None:
        """Comes before the first trial."""
        self.format = format
        self.reference = ProbeReference(
            self.probes, self.routed, self.shared, format, self.adapters
        )

    def _weights(self) -> tuple[paddle.Tensor, paddle.Tensor]:
        return self.routed.w_in.tensor, self.routed.w_out.tensor

    def _work(self, routings: Sequence[Routing]) -> tuple[float, float]:
        """FLOPs, and the bytes of the experts that are used."""
        ids = [to_numpy(expert_ids) for _, expert_ids in routings]
        active = float(np.mean([len(np.unique(each)) for each in ids]))
        work = self._experts_work(self.routed, ids[0].size, active)
        adapters = sum(each.exact[0].size for each in self.adapters or ())
        work += [2 * ids[0].size * adapters, active * adapters * self.source.itemsize]
        if self.shared:
            work += self._experts_work(self.shared, len(ids[0]), 1)
        return float(work[0]), float(work[1])

    def _experts_work(self, matrices: Matrices, rows: int, active: float) -> np.ndarray:
        _, inner, hidden = matrices.w_out.exact.shape
        size = partial(matrix_bytes, self.format, self.source.itemsize)
        per_expert = 2 * size(hidden, inner) + size(inner, hidden)
        return np.array([6.0 * rows * hidden * inner, active * per_expert])


class ExpertsWorkload(TokenChoiceWorkload):
    def __init__(
        self,
        shape: Shape,
        source: Source,
        skew: float,
        outside: Sequence[peers.Outside] = (),
        **options: Any,
    ) -> None:
        """`options` are those of `fused_experts`."""
        super().__init__(shape, source, skew)
        self.outside, self.options = outside, options
        self.probe_logits = source.logits(len(self.probes), self.bias)
        self.route = partial(ops.route, top_k=shape.top_k, renormalize=True)
        self.inputs: dict[int, Inputs] = {}

    def use_format(self, format: str | None) -> None:
        super().use_format(format)
        self.peers_format, self.peers_reference = peers.peers_format(format), self.reference
        if self.peers_format != format:
            self.peers_reference = ProbeReference(self.probes, self.routed, None, self.peers_format)
        self.stored: list[Stored] = []
        w_in, w_out = self.matrices = self._weights()  # This frees the previous format's weights.
        if format:
            first = ops.quantize_weight(w_in, format, gated=True)
            self.matrices = first, ops.quantize_weight(w_out, format)

    def trial(self, tokens: int) -> Trial:
        x, _, routings = self._inputs(tokens)
        calls = [
            partial(ops.fused_experts, x, ids, w, *self.matrices, **self.options)
            for w, ids in routings
        ]
        trial = Trial(calls, self.reference.error(calls[0](), *routings[0]), *self._work(routings))
        given = x, routings, *self._weights(), self.peers_format
        trial.outside_peers = {name: partial(function, *given) for name, function in self.outside}
        trial.operands = partial(self._operands, x, routings)
        trial.check = lambda y: self.peers_reference.error(y, *routings[0])
        return trial

    def _operands(self, x: paddle.Tensor, routings: list[Routing]) -> dict[str, Any]:
        if self.peers_format and not self.stored:
            self.stored = [Stored(*each.stored()) for each in self.matrices]
        w_in, w_out = self.stored or self._weights()
        return dict(x=x, routings=routings, w_in=w_in, w_out=w_out)

    def _inputs(self, tokens: int) -> Inputs:
        if tokens not in self.inputs:
            x = self.source.draw(tokens, self.shape.hidden)
            arrays = [self.source.logits(tokens, self.bias) for _ in range(variants(tokens))]
            plant(x, self.probes)
            plant(arrays[0], self.probe_logits)
            logits = [to_tensor(each) for each in arrays]
            self.inputs[tokens] = Inputs(to_tensor(x), logits, list(map(self.route, logits)))
        return self.inputs[tokens]


class RouteExpertsWorkload(ExpertsWorkload):
    """For peers whose time includes choosing the experts."""

    def trial(self, tokens: int) -> Trial:
        x, logits, routings = self._inputs(tokens)
        calls = [partial(self._forward, x, each) for each in logits]
        trial = Trial(calls, self.reference.error(calls[0](), *routings[0]), *self._work(routings))
        given = (
            x,
            [(each, self.shape.top_k) for each in logits],
            *self._weights(),
            self.peers_format,
        )
        trial.outside_peers = {name: partial(function, *given) for name, function in self.outside}
        return trial

    def _forward(self, x: paddle.Tensor, logits: paddle.Tensor) -> paddle.Tensor:
        weights, expert_ids = self.route(logits)
        return ops.fused_experts(x, expert_ids, weights, *self.matrices, **self.options)


def _lend(stacks: Matrices | Adapters, block: Any) -> None:
    """The block's parameters keep their shapes, and use this memory."""
    for name, stack in stacks._asdict().items():
        share_memory(stack.tensor, getattr(block, name))


class LayerWorkload(TokenChoiceWorkload):
    def __init__(
        self,
        shape: Shape,
        source: Source,
        skew: float,
        router_dtype: str | None = None,
        shared_width: int = 0,
        lora_rank: int | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of `MoELayer`."""
        super().__init__(shape, source, skew)
        options.update(router_dtype=router_dtype, shared_intermediate_size=shared_width)
        self.options = options
        for_router = source.in_dtype(router_dtype)
        # Every token's first feature is 1, so that peers with no router bias get the skew too.
        router = for_router.draw(shape.experts, shape.hidden, scale=shape.hidden**-0.5)
        router[:, 0], self.probes[:, 0] = self.bias, 1
        self.router = to_tensor(router)
        # From a source of their own, so that the tokens are those of a layer without them.
        apart = Source(source.dtype, np.random.default_rng(1))
        if shared_width:
            self.shared = apart.matrices(1, shape.hidden, shared_width)
        if lora_rank:
            self.adapters = apart.adapters(shape.experts, shape.hidden, shape.inner, lora_rank)
        self.layer = self._new_layer()
        self.batches: dict[int, list[paddle.Tensor]] = {}

    def _new_layer(self, format: str | None = None, adapters: Adapters | None = None) -> MoELayer:
        with paddle.LazyGuard():
            layer = MoELayer(*self.shape, self.source.dtype, renormalize=True, **self.options)
        share_memory(self.router, layer.router.weight)
        _lend(self.routed, layer.experts)
        if self.shared:
            _lend(self.shared, layer.shared_expert)
        if format:
            layer = layer.quantize(format)
        if adapters:
            rank = adapters.lora_in_a.exact.shape[-1]
            layer.add_lora(rank=rank, alpha=LORA_SCALE * rank)
            _lend(adapters, layer.experts)
        for parameter in layer.parameters():
            parameter.stop_gradient = True  # or the forward pass would prepare for a backward one
        return layer

    def use_format(self, format: str | None) -> None:
        super().use_format(format)
        self.served: Any = self.layer  # This frees the previous format's weights.
        if format or self.adapters:
            self.served = self._new_layer(format, self.adapters)

    def trial(self, tokens: int) -> Trial:
        if tokens not in self.batches:
            arrays = self.source.draw(variants(tokens), tokens, self.shape.hidden)
            arrays[:, :, 0] = 1
            plant(arrays[0], self.probes)
            self.batches[tokens] = [to_tensor(x) for x in arrays]
        batches = self.batches[tokens]
        routings = [self.layer.router(x) for x in batches]
        calls = [partial(self.served, x) for x in batches]
        trial = Trial(calls, self.reference.error(calls[0](), *routings[0]), *self._work(routings))
        trial.operands = partial(self._operands, batches)
        return trial

    def _operands(self, batches: list[paddle.Tensor]) -> dict[str, Any]:
        w_in, w_out = self._weights()
        return dict(
            batches=batches,
            router=self.router,
            w_in=w_in,
            w_out=w_out,
            top_k=self.shape.top_k,
            has_shared_expert=self.shared is not None,
        )
