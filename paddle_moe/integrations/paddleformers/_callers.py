"""Tells when PaddleFormers asks for a state dict in order to find the parameters themselves.

Its trainer files optimiser state under the key whose tensor has the parameter's name, and its LoRA
freezes a model through the state dict. Neither tells a layer why it asks, so we look up the stack.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from paddle.nn import Layer

from ..._paddle.stack import Caller, callers
from ._classes import is_within
from ._layout import Piece

_FLEX_LOAD = "_load_flex_checkpoint"
_LORA_FREEZE = "mark_only_lora_as_trainable"
_ASKERS = (
    _FLEX_LOAD,
    "_save_flex_model_state",  # because the load reads every key that the optimiser needs
    "_set_pipeline_name_mapping",
    _LORA_FREEZE,
)


def caller_wants_parameters() -> bool:
    caller = _asker()
    if caller is None or caller.function != _FLEX_LOAD:
        return caller is not None
    if caller.variables["self"].args.load_from_hf:  # It loads only weights, by the original keys.
        return False
    if "model_sharded_state_dict" not in caller.variables:  # nothing has been loaded yet
        _refuse_unpatched_run(Path(caller.variables["resume_from_checkpoint"]))
    return True


def _asking_lora_model() -> Layer | None:
    """The `LoRAModel` that is freezing its model, which is the last step in making one."""
    caller = _asker()
    return caller.variables["self"] if caller and caller.function == _LORA_FREEZE else None


def _asker() -> Caller | None:
    for caller in callers():
        module, function = caller.module, caller.function
        if is_within(module, "paddleformers") and function in _ASKERS:
            return caller
        if is_within(module, "paddleformers.trainer") and "optimizer" in function:
            return caller
    return None


def _refuse_unpatched_run(folder: Path) -> None:
    """The trainer would find no moments or master weights for our stacks, and might not say so."""
    for path in folder.glob("model_state/*.metadata"):
        if b".experts.w_in" not in path.read_bytes():  # quicker than unpickling it for each block
            raise ValueError(
                f"{folder} is from a run that was not patched, so its optimiser state does not "
                "fit our stacked experts. Resume it unpatched, or load only its weights: "
                f"paddle.distributed.load_state_dict(model.sharded_state_dict(), '{path.parent}')"
            )


def warn_of_missed_lora_targets(experts: Layer, pieces: Sequence[Piece]) -> None:
    """Warns if LoRA is meant for the experts' linears, which a patched model does not have."""
    if (lora := _asking_lora_model()) is None:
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
