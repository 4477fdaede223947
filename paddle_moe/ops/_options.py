"""Turns a caller's settings into an op's numbered options. Exported models hold the numbers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .._formats import format_named
from ._activations import ACTIVATIONS, as_activation
from ._arguments import (
    MAX_CHOICES,
    MAX_EXPERTS,
    finite_float,
    flag,
    int_in_range,
    non_negative_float,
    one_of,
    positive_float,
    positive_int,
)

_ROUTING = "top_k scoring renormalize num_groups top_groups group_score"
_TRAINING = "absent frozen recompute"
_MATRICES = "format hidden_size intermediate_size"
_SHARED_MATRICES = "shared_format shared_hidden_size shared_intermediate_size"
_LAYER = f"activation shared_activation {_ROUTING} only_y"
_WEIGHT = "format experts inputs outputs gated"
# Each op's int options and float options, in order.
_OPTIONS = {
    "balance_bias": ("", "rate"),
    "count_load": ("", ""),
    "deepgemm_depermute": ("", ""),
    "deepgemm_permute": ("num_experts max_tokens_per_expert", ""),
    "depend_on": ("", ""),
    "dequantize_weight": (f"{_WEIGHT} dtype", ""),
    "expert_choice": ("activation residual capacity", "capacity_factor"),
    "expert_choice_route": ("capacity", ""),
    "fp8_masked_gemm": ("activation dtype", ""),
    "fused_experts": ("activation", "capacity_factor"),
    "grouped_gemm": ("trans_b activation", ""),
    "layer": (_LAYER, "scale capacity_factor"),
    "masked_grouped_gemm": ("trans_b activation", ""),
    "moe_gather": ("normalize_scores", ""),
    "moe_scatter": ("", ""),
    "order_weight": (_WEIGHT, ""),
    "permute": ("num_out_tokens", ""),
    "quantize_rows": ("", ""),
    "quantize_weight": (_WEIGHT, ""),
    "quantized_experts": (f"{_MATRICES} activation", "capacity_factor"),
    "quantized_layer": (f"{_MATRICES} {_SHARED_MATRICES} {_LAYER}", "scale capacity_factor"),
    "quantized_shared_expert": (f"{_MATRICES} activation", ""),
    "route": (_ROUTING, "scale"),
    "router_gemm": ("float32_logits", ""),
    "router_loss": ("scoring", "balance sequence z"),
    "shared_expert": ("activation", ""),
    "store_weight": (_WEIGHT, ""),
    "top_k_gating": ("top_k", ""),
    "trainable_expert_choice": (f"{_TRAINING} activation residual capacity", "capacity_factor"),
    "trainable_expert_choice_route": (f"{_TRAINING} capacity", ""),
    "trainable_fused_experts": (f"{_TRAINING} activation", "capacity_factor"),
    "trainable_grouped_gemm": (f"{_TRAINING} trans_b activation masked", ""),
    "trainable_layer": (f"{_TRAINING} {_LAYER}", "scale capacity_factor"),
    "trainable_router_gemm": (f"{_TRAINING} float32_logits", ""),
    "trainable_shared_expert": (f"{_TRAINING} activation", ""),
    "unpermute": ("fp8_format", ""),
    "unpermute_backward": ("fp8_format", ""),
    "unpermute_sum": ("fp8_format top_k", ""),
}


def option_names(op: str) -> tuple[list[str], list[str]]:
    """The names of an op's int options and of its float options, in order."""
    ints, floats = _OPTIONS[op]
    return ints.split(), floats.split()


class Snapshot:
    """A layer's settings at one moment. It is hashed by identity, so a cache finds it at once."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings


def _bit(argument: str, value: Any) -> int:
    return int(flag(argument, value))


def _activation_code(_argument: str, value: Any) -> int:
    return ACTIVATIONS[as_activation(value).name].code


def _or_else(default: float, number: Callable[[str, Any], float]) -> Callable[[str, Any], float]:
    return lambda argument, value: default if value is None else number(argument, value)


_count = partial(int_in_range, least=0)
# For each setting, the function that checks it and gives its number.
_NUMBERS: dict[str, Callable[[str, Any], float]] = {
    "activation": _activation_code,
    "shared_activation": _activation_code,
    "capacity": _or_else(-1, _count),
    "capacity_factor": _or_else(0.0, positive_float),
    "dtype": partial(one_of, choices=("float32", "float16", "bfloat16")),
    "format": lambda _argument, name: format_named(name).code,
    "fp8_format": partial(one_of, choices=(None, "e4m3", "e5m2")),
    "group_score": partial(one_of, choices=("top2", "max")),
    "num_out_tokens": _or_else(0, partial(int_in_range, least=-(2**31))),
    "rate": non_negative_float,
    "scoring": partial(one_of, choices=("softmax", "sigmoid")),
    "top_k": partial(positive_int, most=MAX_CHOICES),
    **dict.fromkeys(("balance", "scale", "sequence", "z"), finite_float),
    **dict.fromkeys(("experts", "inputs", "max_tokens_per_expert", "outputs"), _count),
    **dict.fromkeys(("float32_logits", "gated", "masked", "normalize_scores", "only_y"), _bit),
    **dict.fromkeys(("recompute", "renormalize", "residual", "trans_b"), _bit),
    **dict.fromkeys(
        ("num_experts", "num_groups", "top_groups"), partial(positive_int, most=MAX_EXPERTS)
    ),
}


def option_number(name: str, setting: Any) -> Any:
    return _NUMBERS[name](name, setting)


def option_numbers(settings: dict[str, Any]) -> dict[str, Any]:
    """Checks settings, such as `scoring="sigmoid"`, and returns each option's number by name."""
    options = {name: option_number(name, setting) for name, setting in settings.items()}
    if "top_groups" in options:
        positive_int("top_groups", options["top_groups"], options["num_groups"])
    return options
