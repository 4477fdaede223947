"""The formats of quantised weights. Each has a module here and a home in kernels/formats."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np

from . import bf12, fp8, grouped_int4, int4, int8, mxfp4
from .format import Format, Shapes, Sizes

FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        *(module.FORMAT for module in (fp8, int8, int4, mxfp4, bf12)),
        *grouped_int4.VARIANTS.values(),
        fp8.PER_OUTPUT,
        fp8.UE8M0,
    )
}

__all__ = ["FORMATS", "Format", "Shapes", "Sizes", "format_named", "variant_of"]


def format_named(name: Any) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}; got {name!r}")
    return FORMATS[name]


def variant_of(name: Any, group_size: Any = None, zero_point: Any = False) -> str:
    """The name of the format that `quantize` makes with these options."""
    format_named(name)
    if not isinstance(zero_point, (bool, np.bool_)):
        raise TypeError(f"zero_point must be a bool, got {type(zero_point).__name__}")
    if group_size is None and not zero_point:
        return name
    if name != int4.FORMAT.name:
        raise ValueError(f"only int4 takes group_size and zero_point, got the format {name}")
    group_size = 128 if group_size is None else group_size
    if not isinstance(group_size, Integral) or group_size not in (32, 64, 128):
        raise ValueError(f"group_size must be 32, 64 or 128, got {group_size!r}")
    return grouped_int4.VARIANTS.get((int(group_size), bool(zero_point)), int4.FORMAT).name
