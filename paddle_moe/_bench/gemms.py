"""The workloads "router", "masked-gemm" and "expert-choice"."""

from __future__ import annotations

from functools import partial

import numpy as np

from .. import _gpu, ops, reference
from .._dtypes import to_numpy, to_tensor
from .cases import Shape, Trial
from .data import (
    Source,
    checked_rows,
    expert_bias,
    read_rows,
    relative_error,
    variants,
    worst_error,
)

_COLD_BYTES = 176 << 20  # three times Hopper's L2
_SEQUENCE_LENGTH = 128


class RouterWorkload:
    """float32 logits, with neither the weights nor a large x in the cache."""

    def __init__(
        self, shape: Shape, source: Source, skew: float, router_dtype: str | None = None
    ) -> None:
        self.shape, self.source = shape, source
        for_router = source.in_dtype(router_dtype)
        self.weight_bytes = shape.experts * shape.hidden * for_router.itemsize
        count = int(
            np.clip(_COLD_BYTES // self.weight_bytes, 2, 48 if _gpu.is_default_device() else 4)
        )
        self.weights, self.exact = for_router.copies(
            count, shape.experts, shape.hidden, scale=shape.hidden**-0.5
        )

    def trial(self, tokens: int) -> Trial:
        hidden, _, experts, _ = self.shape
        x_bytes = tokens * hidden * self.source.itemsize
        weights = self.weights[: max(4, _COLD_BYTES // (x_bytes + self.weight_bytes))]
        batches, exact_x = self.source.copies(
            len(weights) if x_bytes > self.weight_bytes else 1, tokens, hidden
        )
        operands = [(batches[i % len(batches)], w) for i, w in enumerate(weights)]
        calls = [partial(ops.router_gemm, x, w, "float32") for x, w in operands]
        rows = checked_rows(tokens)
        expected = reference.router_gemm(exact_x[rows], self.exact)
        error = worst_error(calls[0](), rows, expected)
        trial = Trial(calls, error, 2.0 * tokens * hidden * experts, x_bytes + self.weight_bytes)
        trial.operands = partial(dict, pairs=operands)
        trial.check = lambda logits: relative_error(read_rows(logits, rows), expected)
        return trial


class MaskedGemmWorkload:
    """The first expert GEMM, [H] to [2I], with DeepGEMM's weight layout."""

    def __init__(self, shape: Shape, source: Source, skew: float) -> None:
        self.shape, self.source, self.bias = shape, source, expert_bias(shape.experts, skew)
        self.w = source.stack(
            shape.experts, 2 * shape.inner, shape.hidden, scale=shape.hidden**-0.5
        )

    def trial(self, tokens: int) -> Trial:
        hidden, inner, experts, top_k = self.shape
        x = self.source.normal(tokens, hidden)
        gatings = [
            ops.top_k_gating(to_tensor(self.source.logits(tokens, self.bias)), top_k)
            for _ in range(variants(tokens))
        ]
        counts = np.array([to_numpy(gating[0]) for gating in gatings])
        capacity = int(counts.max())
        buffers = [
            ops.moe_deepgemm_permute(x.tensor, gating[2], experts, capacity) for gating in gatings
        ]
        calls = [
            partial(ops.masked_grouped_gemm, rows, self.w.tensor, used, True)
            for rows, used, _ in buffers
        ]

        checked = checked_rows(tokens)
        ids, positions = (to_numpy(each)[checked, 0] for each in (gatings[0][2], buffers[0][2]))
        expected = [
            self.w.exact[e] @ x.exact[t].astype(np.float64)
            for t, e in zip(checked, ids, strict=True)
        ]
        error = worst_error(calls[0](), ids * capacity + positions, np.array(expected))
        per_expert = 2 * inner * hidden
        active = np.count_nonzero(counts) / len(counts)
        return Trial(
            calls,
            error,
            2.0 * tokens * top_k * per_expert,
            active * per_expert * self.source.itemsize,
        )


class ExpertChoiceWorkload:
    """`ops.moe` with gelu, in sequences of 128 tokens where they divide so. A token gets K experts
    on average."""

    def __init__(self, shape: Shape, source: Source, skew: float) -> None:
        hidden, inner, experts, _ = self.shape = shape
        self.source = source
        self.parameters = [
            source.stack(experts, hidden, inner, scale=hidden**-0.5),
            source.normal(experts, 1, inner),
            source.stack(experts, inner, hidden, scale=inner**-0.5),
            source.normal(experts, 1, hidden),
        ]

    def trial(self, tokens: int) -> Trial:
        hidden, inner, experts, top_k = self.shape
        length = _SEQUENCE_LENGTH if tokens % _SEQUENCE_LENGTH == 0 else tokens
        sequences, capacity = tokens // length, max(1, top_k * length // experts)
        x = self.source.normal(sequences, length, hidden)
        gates = [self.source.normal(sequences, length, experts) for _ in range(variants(tokens))]
        tensors = [each.tensor for each in self.parameters]
        calls = [
            partial(ops.moe, x.tensor, gate.tensor, *tensors, "gelu", capacity) for gate in gates
        ]

        w_in, b_in, w_out, b_out = (each.exact for each in self.parameters)
        expected = reference.expert_choice(
            x.exact[:1],
            gates[0].exact[:1],
            w_in,
            w_out,
            b_in,
            b_out,
            activation="gelu",
            capacity=capacity,
            residual=True,
        )[0]
        weights = 2 * experts * hidden * inner
        error = worst_error(calls[0](), np.arange(length), expected)
        trial = Trial(
            calls, error, 2.0 * sequences * capacity * weights, weights * self.source.itemsize
        )
        gate_tensors = [gate.tensor for gate in gates]
        trial.operands = partial(
            dict, x=x.tensor, gates=gate_tensors, parameters=tensors, capacity=capacity
        )
        return trial
