"""int4 with scales of the weight's dtype: (code − zero point) · scale, both from −8 to 7."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from ._groups import LEAST_SCALE, pack_nibbles, reduce_groups, repeat_scales, unpack_nibbles


@dataclass(frozen=True)
class GroupedInt4:
    group: int
    zero_point: bool

    def quantize(self, w: ndarray, gated: bool) -> tuple[ndarray, ndarray]:
        """With a zero point, the codes span a group's weights and 0. Without, it is as in int4."""
        dtype, w = w.dtype, w.astype(np.float32)
        least = np.minimum(reduce_groups(np.minimum, w, self.group), 0)
        most = np.maximum(reduce_groups(np.maximum, w, self.group), 0)
        if self.zero_point:
            scales = most / np.float32(15) - least / np.float32(15)
        else:
            scales = np.where(-least >= most, least, most) / np.float32(-8)
        scales = scales.astype(dtype).astype(np.float32)
        floor = np.float32(2**-24) if dtype == np.float16 else LEAST_SCALE
        scales = np.where(np.abs(scales) < floor, floor, scales)
        zeros = self.zero_point * np.clip(-8 - np.rint(least / scales), -8, 7)
        each_scale, each_zero = (repeat_scales(a, self.group, w.shape[-1]) for a in (scales, zeros))
        codes = np.clip(np.rint(w / each_scale) + each_zero, -8, 7).astype(np.int8)
        values = pack_nibbles(codes.view(np.uint8) & 15)
        if self.zero_point:
            values = np.concatenate([values, zeros.astype(np.int8).view(np.uint8)], -1)
        return values, scales.astype(dtype)

    def dequantize(self, values: ndarray, scales: ndarray, inputs: int, gated: bool) -> ndarray:
        numbers = (unpack_nibbles(values, inputs) ^ 8).astype(np.float64) - 8
        if self.zero_point:
            zeros = values[..., -scales.shape[-1] :].astype(np.int8)
            numbers -= repeat_scales(zeros, self.group, inputs)
        return numbers * repeat_scales(scales.astype(np.float64), self.group, inputs)
