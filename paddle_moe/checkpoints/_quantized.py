"""Recognises quantised checkpoints, and lists those that can be read."""

from __future__ import annotations

import json

from . import _block_fp8, _mxfp4
from ._config import Config
from ._pieces import Quantization

_BY_METHOD = {"fp8": _block_fp8.QUANTIZATION, "mxfp4": _mxfp4.QUANTIZATION}
# What the methods that we do not read store in place of, or beside, a matrix.
_UNREAD_BY_SUFFIX = {
    "qweight": "GPTQ or AWQ",
    "weight_packed": "compressed-tensors",
    "weight_scale": "scaled FP8, FP4 or int8",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
}


def declared_quantization(config: Config) -> Quantization | None:
    """Refuses a method, or a setting of one, that cannot be read."""
    declared = None
    for key in ("quantization_config", "compression_config", "quantization"):
        if settings := config.get(key):
            named = settings if isinstance(settings, dict) else {}
            method = named.get("quant_method") or named.get("quant_algo") or settings
            evidence = f"{key} in {config.path}"
            if not isinstance(method, str) or method not in _BY_METHOD:
                raise _refusal(method, evidence)
            declared = _BY_METHOD[method]
            for name, (default, supported) in declared.settings.items():
                if (value := named.get(name, default)) != supported:
                    found = f"{json.dumps(value)}, not {json.dumps(supported)}"
                    raise _refusal(f"{method} whose {name} is {found}", evidence)
    return declared


def refuse_undeclared_tensors(names: list[str], declared: Quantization | None) -> None:
    undeclared = {
        each.suffix: f"{each.name} that config.json does not describe"
        for each in _BY_METHOD.values()
        if each is not declared
    }
    for suffix, method in (_UNREAD_BY_SUFFIX | undeclared).items():
        for name in names:
            if name.endswith(suffix):
                raise _refusal(method, name)


def _refusal(method: object, evidence: str) -> ValueError:
    return ValueError(
        f"the checkpoint is quantised with {method} (see {evidence}); only these can be read: "
        f"float32, float16, bfloat16, {', '.join(each.name for each in _BY_METHOD.values())}"
    )
