"""Warns when LoRA is meant for the experts' linears, which a patched model no longer has."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence

from paddle.nn import Layer

from ._callers import asking_lora_model
from ._layout import Piece


def warn_of_missed_lora_targets(experts: Layer, pieces: Sequence[Piece]) -> None:
    if (lora := asking_lora_model()) is None:
        return
    name = next((name for name, each in lora.model.named_sublayers() if each is experts), None)
    linears = {f"{name}.{piece.key}".rpartition(".")[0] for piece in pieces}
    missed = [
        target
        for target in lora.lora_config.target_modules or ()
        if any(re.fullmatch(target, linear) for linear in linears)
    ]
    if missed:
        warnings.warn(
            f"LoRA's target_modules {missed} match the routed experts' linears, but paddle_moe's "
            "patch has replaced those with stacked weights, so the experts get no adapters. To "
            "adapt them, do not patch the model",
            stacklevel=1,  # one place, so that Python shows it once and not for each block
        )
