"""The tokens whose results are checked, and what the experts should make of them.

Every batch holds the same few of these probes, so the reference reads each expert's weights only
once. With new tokens it would read gigabytes for every case of a large model.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from .. import ops, reference
from .._dtypes import to_numpy
from .cases import Shape
from .data import Matrices, Values, checked_rows, read_rows, relative_error, sliced
from .formats import row_rounding

_MANY_WEIGHTS = 10**8  # in the experts of one token


def probe_count(shape: Shape) -> int:
    return 4 if 3 * shape.hidden * shape.inner * shape.top_k < _MANY_WEIGHTS else 2


def plant(batch: np.ndarray, probes: np.ndarray) -> None:
    rows = checked_rows(len(batch), len(probes))
    batch[rows] = probes[: len(rows)]


class ProbeReference:
    def __init__(
        self, probes: np.ndarray, routed: Matrices, shared: Matrices | None, format: str | None
    ) -> None:
        self._probes, self._routed, self._format = probes, routed, format
        self._outputs: dict[int, np.ndarray] = {}
        self._shared_output = self._feed_forward(shared, 0) if shared else np.zeros(probes.shape)

    def error(self, y: Any, weights: paddle.Tensor, expert_ids: paddle.Tensor) -> float:
        """The error of the result for a batch in which the probes were planted."""
        rows = checked_rows(expert_ids.shape[0], len(self._probes))
        choices = zip(to_numpy(weights)[rows], to_numpy(expert_ids)[rows], strict=True)
        expected = [
            scales @ np.array([self._output(int(expert))[probe] for expert in experts])
            for probe, (scales, experts) in enumerate(choices)
        ]
        return relative_error(read_rows(y, rows), expected + self._shared_output[: len(rows)])

    def _output(self, expert: int) -> np.ndarray:
        if expert not in self._outputs:
            self._outputs[expert] = self._feed_forward(self._routed, expert)
        return self._outputs[expert]

    def _feed_forward(self, matrices: Matrices, expert: int) -> np.ndarray:
        z = self._gemm(self._probes, matrices.w_in, expert, gated=True)
        return self._gemm(reference.activate(z, "swiglu"), matrices.w_out, expert, gated=False)

    def _gemm(self, rows: np.ndarray, stack: Values, expert: int, *, gated: bool) -> np.ndarray:
        if self._format is None:
            return rows.astype(np.float64) @ stack.exact[expert]
        if round_rows := row_rounding(self._format):
            rows = round_rows(rows.astype(self._probes.dtype))
        # The whole stack may not fit in float32, and one expert alone gets the same codes.
        alone = ops.quantize_weight(sliced(stack.tensor, expert), self._format, gated=gated)
        # In float32, because converting the weights to float64 would take longer than all the rest.
        return rows.astype(np.float32) @ to_numpy(alone.dequantize())[0]
