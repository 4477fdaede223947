"""Checkpoints of compressed-tensors: int4 in groups, and FP8 in blocks or for each output."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from ..._formats import variant_of
from .._pieces import TRANSPOSED, Coding, Matrix, Piece
from .._tensors import Tensors
from .fp8 import fp8_pieces
from .int4 import (
    AS_CODES,
    AS_ZERO_POINTS,
    GROUP_SIZES,
    UNPACKED,
    Stored,
    count_groups,
    expected,
    in_order,
    int4_pieces,
)
from .method import Settings

_HARMLESS = (
    "ignore",
    "kv_cache_scheme",
    "global_compression_ratio",
    "quantization_status",
    "version",
)
_HARMLESS_ARGUMENTS = "observer", "observer_kwargs", "zp_dtype"
_FORMATS = "pack-quantized", "float-quantized", "naive-quantized"


class CompressedTensors:
    """A scheme is checked only if an expert uses it, because attention may have any other."""

    name, suffixes = "compressed-tensors", ("weight_packed", "weight_scale")

    def __init__(self, settings: Settings) -> None:
        settings.one_of("format", *_FORMATS, "mixed-precision")
        groups = settings.get("config_groups")
        if not isinstance(groups, dict) or not groups:
            raise settings.refusal(f"whose config_groups is {json.dumps(groups)}")
        self._settings, self._schemes = (
            settings,
            [settings.nested(*each) for each in groups.items()],
        )
        # Zeros that are stored like any other weight need nothing from us.
        settings.nested("sparsity_config", settings.get("sparsity_config", {})).one_of(
            "format", "dense", default="dense"
        )
        settings.refuse_the_rest(_HARMLESS)

    def format_of(self, tensors: Tensors, matrix: Matrix) -> str | None:
        if f"{matrix.name}_scale" not in tensors:
            return None
        scheme = self._scheme(matrix.module)
        scheme.one_of("format", None, *_FORMATS)
        weights = scheme.nested("weights", scheme.get("weights"))
        weights.one_of("dynamic", False, default=False)
        weights.one_of("actorder", False, "weight", "static", default=False)
        is_int = weights.one_of("type", "int", "float", default="int") == "int"
        weights.one_of("num_bits", 4 if is_int else 8)
        format = _int4_format(weights) if is_int else _fp8_format(weights, scheme)
        weights.refuse_the_rest(_HARMLESS_ARGUMENTS)
        scheme.refuse_the_rest(())
        return format

    def pieces(self, tensors: Tensors, matrix: Matrix, format: str) -> Iterator[Piece]:
        name, outputs = matrix.name, matrix.outputs
        if format.startswith("fp8"):
            yield from fp8_pieces(tensors, matrix, format, f"{name}_scale")
            return
        size = self._scheme(matrix.module).get("weights")["group_size"]
        groups = count_groups(matrix, size)
        codes = Stored(f"{name}_packed", (outputs, matrix.inputs // 8), AS_CODES)
        scales = Stored(f"{name}_scale", (outputs, groups), Coding())
        along_outputs = TRANSPOSED.then(UNPACKED).then(TRANSPOSED).then(AS_ZERO_POINTS)
        zeros = Stored(f"{name}_zero_point", (outputs // 8, groups), along_outputs)
        yield from int4_pieces(
            matrix, format, codes, scales, zeros if format.endswith("_zp") else None
        )
        if f"{name}_shape" in tensors:
            shape = [outputs, matrix.inputs]
            otherwise = f"must be {shape} by config.json"
            yield expected(f"{name}_shape", (2,), lambda a: a == shape, otherwise, ("I32", "I64"))
        if f"{name}_g_idx" in tensors:
            yield in_order(f"{name}_g_idx", matrix, size)

    def _scheme(self, module: str) -> Settings:
        """A target that names the module comes before one that names every Linear."""

        def names_it(target: str) -> bool:
            try:
                return (
                    bool(re.match(target[3:], module)) if target[:3] == "re:" else target == module
                )
            except re.error as error:
                raise self._settings.refusal(
                    f"whose target {target} is no pattern: {error}"
                ) from None

        for matches in (names_it, "Linear".__eq__, lambda _: len(self._schemes) == 1):
            for scheme in self._schemes:
                if any(matches(str(target)) for target in scheme.get("targets", ["Linear"])):
                    return scheme
        raise self._settings.refusal(f"whose config_groups have no target for {module}")


def _int4_format(weights: Settings) -> str:
    weights.one_of("strategy", "group", default="group")
    size = weights.one_of("group_size", *GROUP_SIZES)
    return variant_of("int4", size, not weights.one_of("symmetric", True, False, default=True))


def _fp8_format(weights: Settings, scheme: Settings) -> str:
    weights.one_of("symmetric", True, default=True)
    # Our kernels always quantise x, in groups of 128. That is at least as fine as either strategy.
    rows = scheme.nested("input_activations", scheme.get("input_activations"))
    for key, supported in (("type", "float"), ("num_bits", 8), ("dynamic", True)):
        rows.one_of(key, supported)
    rows.one_of("symmetric", True, default=True)
    rows.one_of("strategy", "token", "group")
    rows.one_of("group_size", None, 128)
    rows.refuse_the_rest(_HARMLESS_ARGUMENTS)
    if weights.one_of("strategy", "channel", "block") == "channel":
        weights.one_of("group_size", None, -1)
        return "fp8_per_output"
    weights.one_of("block_structure", [128, 128])
    return "fp8"
