"""Each expert's number of rows, which callers often have on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import Tensor

from ._options import int_in_range

Counts: TypeAlias = "Tensor | Sequence[int] | np.ndarray"


def counts_tensor(argument: str, counts: Counts, beside: Any = None) -> Tensor:
    """Makes a tensor of a list, tuple or array. The op checks anything else.

    It is on the device of `beside`, or else on the host, where the op can check its values.
    """
    listed = counts.tolist() if isinstance(counts, np.ndarray) else counts
    if not isinstance(listed, (list, tuple)):
        return counts
    values = [int_in_range(f"each of {argument}", each, 0) for each in listed]
    place = beside.place if isinstance(beside, Tensor) else paddle.CPUPlace()
    tensor = paddle.to_tensor(np.array(values, np.int32), place=place)
    tensor.stop_gradient = True
    return tensor
