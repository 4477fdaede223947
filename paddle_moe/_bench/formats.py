"""What a format of the weights changes in the limit of a case. None is unquantised."""

from __future__ import annotations

import math

FORMATS = {"none": None, "fp8": "fp8", "int8": "int8", "int4": "int4"}  # by their flag
_BLOCK = 128
_SCALE_BYTES = 4


def matrix_bytes(format: str | None, itemsize: int, inputs: int, outputs: int) -> float:
    """Values and scales, without the padding that a kernel may add."""
    if format is None:
        return inputs * outputs * itemsize
    blocks = math.ceil(inputs / _BLOCK)
    value_bytes, scales = {
        "fp8": (1, blocks * math.ceil(outputs / _BLOCK)),
        "int8": (1, outputs),
        "int4": (0.5, blocks * outputs),
    }[format]
    return inputs * outputs * value_bytes + scales * _SCALE_BYTES


def relative_product_rate(format: str | None) -> int:
    """Tensor cores multiply FP8 twice as fast as half precision, to which integers are widened."""
    return 2 if format == "fp8" else 1
