"""Recognises quantised checkpoints, and lists the tensors that stand for their matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .._config import Config
from .._pieces import Matrix, Piece
from .._tensors import Tensors
from .compressed_tensors import CompressedTensors
from .fp8 import BlockFp8
from .gptq_awq import Awq, Gptq
from .method import Method, Settings, refusal
from .mxfp4 import Mxfp4

_BY_NAME: dict[str, Callable[[Settings], Method]] = {
    "fp8": BlockFp8,
    "mxfp4": Mxfp4,
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
}
# The ends of the names that only quantised checkpoints have.
_METHOD_BY_SUFFIX = {
    "qweight": "GPTQ or AWQ that config.json does not describe",
    "weight_packed": "compressed-tensors that config.json does not describe",
    "weight_scale": "scaled FP8, FP4 or int8",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "_scale_inv": "block FP8 that config.json does not describe",
    "_proj_blocks": "MXFP4 that config.json does not describe",
}


class Quantized(NamedTuple):
    format: str
    pieces: list[Piece]


def declared_quantization(config: Config) -> Method | None:
    """Refuses a method, or a setting of one, that cannot be read."""
    declared = None
    for key in ("quantization_config", "compression_config", "quantization"):
        if settings := config.get(key):
            named = settings if isinstance(settings, dict) else {}
            method = named.get("quant_method") or named.get("quant_algo") or settings
            evidence = f"{key} in {config.path}"
            if not isinstance(method, str) or method not in _BY_NAME:
                algorithm = named.get("quant_method") and named.get("quant_algo")
                raise refusal(f"{method} {algorithm}" if algorithm else method, evidence)
            # DeepSeek-V4 has this beside the other settings, and not among them.
            beside = {"expert_dtype": config.get("expert_dtype")}
            declared = _BY_NAME[method](Settings(method, beside | named, evidence))
    return declared


def refuse_undeclared_tensors(names: list[str], declared: Method | None, router: str) -> None:
    for suffix, method in _METHOD_BY_SUFFIX.items():
        for name in filter(lambda name: name.endswith(suffix), names):
            if declared is None or suffix not in declared.suffixes:
                raise refusal(method, name)
            if name.startswith(f"{router}."):
                raise ValueError(f"{name}: the router must not be quantised")


def quantized_pieces(
    tensors: Tensors, method: Method | None, matrices: list[Matrix]
) -> Quantized | None:
    """Of one sublayer's matrices. A checkpoint may leave a sublayer unquantised."""
    if method is None:
        return None
    by_format = {method.format_of(tensors, matrix): matrix for matrix in reversed(matrices)}
    if len(by_format) > 1:
        found = ", but ".join(
            f"{m.name} is {f'in {format.upper()}' if format else tensors[m.name].code}"
            for format, m in by_format.items()
        )
        raise ValueError(
            f"{found}: the routed experts must be quantised all alike or not at all, and so must "
            "the shared expert"
        )
    if (format := next(iter(by_format))) is None:
        return None
    return Quantized(
        format, [piece for m in matrices for piece in method.pieces(tensors, m, format)]
    )
