"""int4: codes from −8 to 7, with a scale for each group of 128 inputs."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from ._groups import LEAST_SCALE, pack_nibbles, reduce_groups, repeat_scales, unpack_nibbles

GROUP = 128


def quantize(w: ndarray, gated: bool) -> tuple[ndarray, ndarray]:
    """The weight of the greatest magnitude in a group becomes −8, so a scale may be negative."""
    least, most = (reduce_groups(bound, w, GROUP) for bound in (np.minimum, np.maximum))
    scales = np.where(-least >= most, least, most) / np.float32(-8)
    scales = np.where(np.abs(scales) < LEAST_SCALE, LEAST_SCALE, scales)
    codes = np.rint(w / repeat_scales(scales, GROUP, w.shape[-1])).astype(np.int8)
    return pack_nibbles(np.minimum(codes, 7).view(np.uint8) & 15), scales


def dequantize(values: ndarray, scales: ndarray, inputs: int, gated: bool) -> ndarray:
    numbers = (unpack_nibbles(values, inputs) ^ 8).astype(np.float64) - 8
    return numbers * repeat_scales(scales, GROUP, inputs)
