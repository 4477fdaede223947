"""The tokens whose results are checked, and what the experts should make of them.

Every batch holds the same few of these probes, so the reference reads each expert's weights only
once. With new tokens it would read gigabytes for every case of a large model.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from .. import reference
from .._dtypes import to_numpy
from .cases import Shape
from .data import LORA_SCALE, Adapters, Matrices, checked_rows, read_rows, relative_error
from .formats import exact_weights, row_rounding

_MANY_WEIGHTS = 10**8  # in the experts of one token


def probe_count(shape: Shape) -> int:
    return 4 if 3 * shape.hidden * shape.inner * shape.top_k < _MANY_WEIGHTS else 2


def plant(batch: np.ndarray, probes: np.ndarray) -> None:
    rows = checked_rows(len(batch), len(probes))
    batch[rows] = probes[: len(rows)]


class ProbeReference:
    def __init__(
        self,
        probes: np.ndarray,
        routed: Matrices,
        shared: Matrices | None,
        format: str | None,
        adapters: Adapters | None = None,
    ) -> None:
        self._probes, self._routed, self._format = probes, routed, format
        self._adapters = adapters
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
            self._outputs[expert] = self._feed_forward(self._routed, expert, self._adapters)
        return self._outputs[expert]

    def _feed_forward(
        self, matrices: Matrices, expert: int, adapters: Adapters | None = None
    ) -> np.ndarray:
        w_in, w_out = exact_weights(matrices, self._format)
        pairs = [each.exact[expert] for each in adapters or ()]
        z = self._gemm(self._probes, w_in[expert], pairs[:2])
        return self._gemm(reference.activate(z, "swiglu"), w_out[expert], pairs[2:])

    def _gemm(self, rows: np.ndarray, w: np.ndarray, pair: list[np.ndarray]) -> np.ndarray:
        """In w's dtype, because converting dequantised weights would take longer than the rest."""
        added = 0.0
        if pair:  # Beside adapters, no format rounds the rows.
            added = LORA_SCALE * rows.astype(np.float64) @ pair[0] @ pair[1]
        elif round_rows := row_rounding(self._format):
            rows = round_rows(rows.astype(self._probes.dtype))
        return rows.astype(w.dtype) @ w + added
