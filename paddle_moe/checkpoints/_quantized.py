"""Recognises quantised checkpoints, of which only block FP8 is read."""

from __future__ import annotations

import json

from ._block_fp8 import BLOCK
from ._config import Config

# What each format stores in place of, or beside, a matrix.
_FORMATS_BY_SUFFIX = {
    "_proj_blocks": "MXFP4",
    "qweight": "GPTQ or AWQ",
    "weight_packed": "compressed-tensors",
    "weight_scale": "scaled FP8, FP4 or int8",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
}
_UNDECLARED_FP8 = {"_scale_inv": "block FP8 that config.json does not describe"}
# Each setting's value if it is absent, and the one that is supported.
_FP8_SETTINGS = {
    "weight_block_size": (None, [BLOCK, BLOCK]),
    "fmt": ("e4m3", "e4m3"),
    "activation_scheme": ("dynamic", "dynamic"),
}


def declares_block_fp8(config: Config) -> bool:
    """Refuses any other quantised format."""
    declared = False
    for key in ("quantization_config", "compression_config", "quantization"):
        if settings := config.get(key):
            named = settings if isinstance(settings, dict) else {}
            method = named.get("quant_method") or named.get("quant_algo") or settings
            evidence = f"{key} in {config.path}"
            if method != "fp8":
                raise _refusal(method, evidence)
            for name, (default, supported) in _FP8_SETTINGS.items():
                if (value := named.get(name, default)) != supported:
                    raise _refusal(f"fp8 whose {name} is {json.dumps(value)}", evidence)
            declared = True
    return declared


def refuse_quantized_tensors(names: list[str], block_fp8: bool) -> None:
    for suffix, method in (_FORMATS_BY_SUFFIX | ({} if block_fp8 else _UNDECLARED_FP8)).items():
        for name in names:
            if name.endswith(suffix):
                raise _refusal(method, name)


def _refusal(method: object, evidence: str) -> ValueError:
    return ValueError(
        f"the checkpoint is quantised with {method} (see {evidence}); only float32, float16, "
        f"bfloat16, and FP8 e4m3 in {BLOCK} × {BLOCK} blocks with dynamic activations can be read"
    )
