"""Recognises quantised checkpoints, which are not read."""

from __future__ import annotations

from ._config import Config

# What each format stores in place of, or beside, a matrix.
_FORMATS_BY_SUFFIX = {
    "weight_scale_inv": "block FP8",
    "_proj_blocks": "MXFP4",
    "qweight": "GPTQ or AWQ",
    "weight_packed": "compressed-tensors",
    "weight_scale": "scaled FP8, FP4 or int8",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
}


def refuse_quantized_config(config: Config) -> None:
    for key in ("quantization_config", "compression_config", "quantization"):
        if settings := config.get(key):
            named = settings if isinstance(settings, dict) else {}
            method = named.get("quant_method") or named.get("quant_algo") or settings
            raise _refusal(method, f"{key} in {config.path}")


def refuse_quantized_tensors(names: list[str]) -> None:
    for suffix, method in _FORMATS_BY_SUFFIX.items():
        for name in names:
            if name.endswith(suffix):
                raise _refusal(method, name)


def _refusal(method: object, evidence: str) -> ValueError:
    return ValueError(
        f"the checkpoint is quantised with {method} (see {evidence}); "
        "only float32, float16 and bfloat16 checkpoints can be read"
    )
