"""Runs a trainable variant so that its GEMMs add the matrices' gradients to their `main_grad`.

Paddle's own gradient op cannot do that. It knows only the tensors of the forward pass, and an
optimiser may replace a `main_grad` after it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from .._paddle.stack import inside_paddle_grad
from .._paddle.tensors import check_tensor, empty_on, is_filled
from .._paddle.tracing import eager_parameter
from ._lora import ADAPTER_NAMES
from ._registered import Inputs, Op, registered

_MATRICES = (
    *("router_weight", "router_weights", "w_in", "w_out", "gate"),
    *("shared_w_in", "shared_w_out", "shared_gate", *ADAPTER_NAMES),
)


def note_cast(source: Any, cast: Any) -> None:
    """Lets the gradient of AMP's copy of a weight go straight to that weight's `main_grad`."""
    if isinstance(cast, Tensor) and hasattr(source, "main_grad"):
        cast._cast_from = source


def main_grad_owners(inputs: Inputs) -> dict[str, Tensor]:
    """The weights whose `main_grad` can take an input's gradient, by that input's name."""
    owners: dict[str, Tensor] = {}
    for name in _MATRICES:
        given = inputs.get(name)
        if given is None or given.stop_gradient:
            continue
        owner = getattr(given, "_cast_from", given)
        if not paddle.in_dynamic_mode():
            _refuse_in_graph(name, owner)
        # If one weight is two inputs, the second takes Paddle's way, so that no two writes meet.
        elif hasattr(owner, "main_grad") and not any(owner is each for each in owners.values()):
            owners[name] = owner
    return owners


def _refuse_in_graph(name: str, value: Any) -> None:
    if hasattr(eager_parameter(value), "main_grad"):
        raise NotImplementedError(
            f"a static graph cannot add to the main_grad of {name}: run eagerly, trace with "
            "full_graph=False, or set fuse_main_grad=False"
        )


class _Call(NamedTuple):
    """What a backward pass needs besides the saved tensors."""

    op: Op
    options: dict[str, Any]
    wanted: list[str]  # the inputs that get a gradient
    owners: dict[str, Tensor]
    differentiable_outputs: int

    @property
    def gradient_op(self) -> Op:
        return registered(self.op.name + "_backward")


def run_with_main_grads(
    op: Op,
    inputs: Inputs,
    options: dict[str, Any],
    owners: dict[str, Tensor],
    differentiable_outputs: int,
) -> list[Tensor]:
    """The inputs and options are complete, with stand-ins. `owners` is from `main_grad_owners`."""
    gradients = registered(op.name + "_backward").outputs
    wanted = [
        name
        for name, each in inputs.items()
        if f"d_{name}" in gradients and each is not None and not each.stop_gradient
    ]
    call = _Call(op, options, wanted, owners, differentiable_outputs)
    sources = (owners.get(name, inputs[name]) for name in wanted)
    outputs = _WithMainGrads.apply(call, inputs, *sources)
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


class _WithMainGrads(PyLayer):
    """A weight with a `main_grad` stays an input here, and gets None as its gradient.

    So Paddle itself runs that weight's hooks: once in a backward pass, after its last use.
    """

    @staticmethod
    def forward(context: Any, call: _Call, inputs: Inputs, *_sources: Tensor) -> tuple[Tensor, ...]:
        outputs = call.op.run_unrecorded(inputs, call.options)
        # An output that its own node kept alive would never be freed.
        known = inputs | {
            n: each.detach() for n, each in zip(call.op.outputs, outputs, strict=True)
        }
        saved = {n: known[n] for n in call.gradient_op.is_optional if known.get(n) is not None}
        context.call, context.names = call, list(saved)
        context.versions = [each.inplace_version for each in saved.values()]
        context.save_for_backward(*saved.values())
        context.mark_non_differentiable(*outputs[call.differentiable_outputs :])
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *of_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call = context.call
        if paddle.is_grad_enabled():
            raise ValueError("create_graph=True needs fuse_main_grad=False")
        inputs = dict.fromkeys(call.gradient_op.is_optional) | _saved_tensors(context)
        for name, each in zip(call.op.outputs, of_outputs, strict=True):
            inputs[f"d_{name}"] = each if each is not None and is_filled(each) else None
        if all(inputs[f"d_{name}"] is None for name in call.op.outputs):
            return (None,) * len(call.wanted)

        # `paddle.grad` returns the gradients that it is asked for, and must change no others.
        owners = {} if inside_paddle_grad() else call.owners
        new = {name: _new_main_grad(each) for name, each in owners.items() if _lacks_values(each)}
        for name, owner in owners.items():
            inputs[f"main_{name}"] = new[name] if name in new else _checked_main_grad(name, owner)
        options = call.options | {"overwritten": call.op.bits(new)}
        results = call.gradient_op.run_unrecorded(inputs, options)
        for name, main_grad in new.items():
            owners[name].main_grad = main_grad
        gradients = dict(zip(call.gradient_op.outputs, results, strict=True))
        return tuple(
            None if name in owners else _for_source(gradients[f"d_{name}"], call.owners.get(name))
            for name in call.wanted
        )


def _saved_tensors(context: Any) -> Inputs:
    """Paddle checks that its own ops' saved tensors are unchanged, but not those of a PyLayer."""
    saved = dict(zip(context.names, context.saved_tensor(), strict=True))
    for (name, tensor), version in zip(saved.items(), context.versions, strict=True):
        if tensor.inplace_version > version:
            raise RuntimeError(f"{name} was changed in place, but the backward pass needs it")
    return saved


def _lacks_values(owner: Tensor) -> bool:
    return owner.main_grad is None or (
        isinstance(owner.main_grad, Tensor) and not is_filled(owner.main_grad)
    )


def _new_main_grad(owner: Tensor) -> Tensor:
    main_grad = empty_on(owner.place, owner.shape, "float32")
    main_grad.name = f"main_grad@{owner.name}"  # as Fleet names it
    return main_grad


def _checked_main_grad(name: str, owner: Tensor) -> Tensor:
    main_grad = owner.main_grad
    check_tensor(f"the main_grad of {name}", main_grad)
    if main_grad.dtype != paddle.float32 or main_grad.shape != owner.shape:
        raise ValueError(
            f"fuse_main_grad needs the main_grad of {name} in float32 and of shape "
            f"{list(owner.shape)}, got {main_grad.dtype} of shape {list(main_grad.shape)}"
        )
    if not main_grad.is_contiguous():  # Paddle would hand the op a copy.
        raise ValueError(f"fuse_main_grad needs the main_grad of {name} to be contiguous")
    return main_grad


def _for_source(gradient: Tensor, owner: Tensor | None) -> Tensor:
    """Under AMP, the op had a copy of the weight in another dtype."""
    if owner is None or owner.dtype == gradient.dtype:
        return gradient
    return gradient.astype(owner.dtype)
