"""Tells when PaddleFormers asks for a state dict in order to find the parameters themselves.

Its trainer files optimiser state under the key whose tensor has the parameter's name. It does not
tell a layer why it asks, so we look up the stack.
"""

from __future__ import annotations

from pathlib import Path

from ..._paddle.stack import Caller, callers
from ._classes import is_within

_FLEX_LOAD = "_load_flex_checkpoint"
_ASKERS = (
    _FLEX_LOAD,
    "_save_flex_model_state",  # because the load reads every key that the optimiser needs
    "_set_pipeline_name_mapping",
)


def caller_wants_parameters(stack_key: str) -> bool:
    """`stack_key` is the end of a key that a checkpoint must have for the run to resume."""
    caller = _asker()
    if caller is None or caller.function != _FLEX_LOAD:
        return caller is not None
    if caller.variables["self"].args.load_from_hf:  # It loads only weights, by the original keys.
        return False
    if "model_sharded_state_dict" not in caller.variables:  # nothing has been loaded yet
        _refuse_other_run(Path(caller.variables["resume_from_checkpoint"]), stack_key)
    return True


def _asker() -> Caller | None:
    for caller in callers():
        module, function = caller.module, caller.function
        if is_within(module, "paddleformers") and function in _ASKERS:
            return caller
        if is_within(module, "paddleformers.trainer") and "optimizer" in function:
            return caller
    return None


def _refuse_other_run(folder: Path, stack_key: str) -> None:
    """The trainer would find no moments or master weights for our stacks, and might not say so."""
    for path in folder.glob("model_state/*.metadata"):
        if stack_key.encode() not in path.read_bytes():  # quicker than unpickling it for each block
            raise ValueError(
                f"{folder} is from a run that was not patched, or had another expert-parallel "
                "size, so its optimiser state does not fit our stacked experts. Resume it as it "
                "was run, or load only its weights: "
                f"paddle.distributed.load_state_dict(model.sharded_state_dict(), '{path.parent}')"
            )
