"""The formats of quantised weights. Each has a module here and a home in kernels/formats."""

from __future__ import annotations

from typing import Any

from . import bf12, fp8, int4, int8, mxfp4
from .format import Format, Shapes, Sizes

FORMATS: dict[str, Format] = {
    each.name: each for each in (fp8.FORMAT, int8.FORMAT, int4.FORMAT, mxfp4.FORMAT, bf12.FORMAT)
}

__all__ = ["FORMATS", "Format", "Shapes", "Sizes", "format_named"]


def format_named(name: Any) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}; got {name!r}")
    return FORMATS[name]
