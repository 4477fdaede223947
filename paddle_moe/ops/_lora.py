"""Low-rank adapters, and how they become the inputs and settings of an op."""

from __future__ import annotations

from typing import Any, NamedTuple

from paddle import Tensor

from .._paddle.tracing import in_sot

# For each matrix, the names of its two adapters, both as inputs of an op and as parameters.
ADAPTERS = {"w_in": ("lora_in_a", "lora_in_b"), "w_out": ("lora_out_a", "lora_out_b")}
ADAPTER_NAMES = (*ADAPTERS["w_in"], *ADAPTERS["w_out"])


class LoRA(NamedTuple):
    """Adapters with which experts compute as if each matrix w were w + scale · a · b.

    They have x's dtype. One matrix's pair may be None, None, and the two pairs' ranks may differ.

    Attributes:
        in_a, in_b: [E, H, r] and [E, r, N], where N is the last size of w_in.
        out_a, out_b: [E, I, r] and [E, r, H].
        scale: usually alpha / r.
    """

    in_a: Tensor | None
    in_b: Tensor | None
    out_a: Tensor | None
    out_b: Tensor | None
    scale: float


def adapter_inputs(lora: LoRA) -> dict[str, Any]:
    if not in_sot() and not isinstance(lora, LoRA):  # SOT cannot ask this of a tuple of tensors.
        raise TypeError(f"lora must be an ops.LoRA or None, got {type(lora).__name__}")
    return {
        "lora_in_a": lora.in_a,
        "lora_in_b": lora.in_b,
        "lora_out_a": lora.out_a,
        "lora_out_b": lora.out_b,
    }


def check_pairs(adapters: dict[str, Any]) -> None:
    """Refuses an adapter without its partner, and a set with no adapter at all."""
    for a, b in ADAPTERS.values():
        if (adapters.get(a) is None) != (adapters.get(b) is None):
            raise ValueError(f"{a} and {b} must both be given, or neither")
    if all(adapters.get(name) is None for name in ADAPTER_NAMES):
        raise ValueError("LoRA needs the adapters of at least one matrix, got none")
