"""Runs a trainable variant so that its GEMMs add the matrices' gradients to their `main_grad`.

Paddle's own gradient op cannot do that. It knows only the tensors of the forward pass, and an
optimiser may replace a `main_grad` after it.
"""

from __future__ import annotations

import weakref
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from .._paddle.stack import inside_paddle_grad
from .._paddle.tensors import check_tensor, empty_on, is_filled
from .._paddle.tracing import traced_parameters
from ._lora import ADAPTER_NAMES
from ._registered import Inputs, Op, registered

_MATRICES = (
    *("router_weight", "router_weights", "w_in", "w_out", "gate"),
    *("shared_w_in", "shared_w_out", "shared_gate", *ADAPTER_NAMES),
)
# The weight of each of AMP's copies, by the copy's id. In Paddle 2.6 a tensor takes no attribute.
_cast_sources: dict[int, Tensor] = {}


def note_cast(source: Any, cast: Any) -> None:
    """Lets the gradient of AMP's copy of a weight go straight to that weight's `main_grad`."""
    if isinstance(cast, Tensor) and hasattr(source, "main_grad"):
        _cast_sources[id(cast)] = source
        weakref.finalize(cast, _cast_sources.pop, id(cast))


def main_grad_owners(inputs: Inputs) -> dict[str, Tensor]:
    """The weights whose `main_grad` can take an input's gradient, by that input's name."""
    trained = [n for n in _MATRICES if inputs.get(n) is not None and not inputs[n].stop_gradient]
    if not paddle.in_dynamic_mode():
        weights = (*traced_parameters(), *(inputs[name] for name in trained))
        if trained and any(hasattr(each, "main_grad") for each in weights):
            raise NotImplementedError(
                "a static graph cannot add to a main_grad: run eagerly, trace with "
                "full_graph=False, or set fuse_main_grad=False"
            )
        return {}
    owners: dict[str, Tensor] = {}
    for name in trained:
        owner = _cast_sources.get(id(inputs[name]), inputs[name])
        # If one weight is two inputs, the second takes Paddle's way, so that no two writes meet.
        if hasattr(owner, "main_grad") and not any(owner is each for each in owners.values()):
            owners[name] = owner
    return owners


class _Call:
    """What the two passes of one call share. It holds no tensor that they compute."""

    def __init__(
        self,
        op: Op,
        options: dict[str, Any],
        owners: dict[str, Tensor],
        differentiable_outputs: int,
    ) -> None:
        self.op, self.gradient_op = op, registered(op.name + "_backward")
        self.options, self.owners = options, owners
        self.differentiable = op.outputs[:differentiable_outputs]
        self.is_finished = False

    def check_backward(self, _gradient: Any) -> None:
        """An output's hook, which runs before Paddle would crash in the PyLayer's node."""
        if self.is_finished:
            raise RuntimeError(
                "a second backward pass through one forward pass needs fuse_main_grad=False, even "
                "with retain_graph: add the losses and call backward once"
            )


def run_with_main_grads(
    op: Op,
    inputs: Inputs,
    options: dict[str, Any],
    owners: dict[str, Tensor],
    differentiable_outputs: int,
) -> list[Tensor]:
    """The inputs and options are complete, with stand-ins. `owners` is from `main_grad_owners`."""
    call = _Call(op, options, owners, differentiable_outputs)
    sources = {
        name: owners.get(name, each)
        for name, each in inputs.items()
        if f"d_{name}" in call.gradient_op.outputs and not each.stop_gradient
    }
    # The outputs that have no gradient leave through `tensors`, because Paddle never frees a graph
    # that used `mark_non_differentiable` and had no backward pass.
    tensors = dict(inputs)
    outputs = _WithMainGrads.apply(call, tensors, [*sources], *sources.values())
    outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    outputs[0].register_hook(call.check_backward)
    return outputs + [tensors[name] for name in op.outputs[differentiable_outputs:]]


class _WithMainGrads(PyLayer):
    """A weight with a `main_grad` stays an input here, and gets None as its gradient.

    So Paddle itself runs that weight's hooks: once in a backward pass, after its last use.
    """

    @staticmethod
    def forward(
        context: Any, call: _Call, tensors: Inputs, wanted: list[str], *_sources: Tensor
    ) -> tuple[Tensor, ...]:
        outputs = call.op.run_unrecorded(tensors, call.options)
        # These are detached, because an output that its own node kept alive would never be freed.
        tensors.update(zip(call.op.outputs, map(Tensor.detach, outputs), strict=True))
        saved = {name: tensors[name] for name in call.gradient_op.is_optional if name in tensors}
        context.call, context.wanted = call, wanted
        context.versions = {name: each.inplace_version for name, each in saved.items()}
        context.save_for_backward(*saved.values())
        context.set_materialize_grads(False)
        return tuple(outputs[: len(call.differentiable)])

    @staticmethod
    def backward(context: Any, *of_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        # A PyLayer cannot see which gradients `paddle.grad` asks for, and has no second derivative.
        if inside_paddle_grad() or paddle.is_grad_enabled():
            raise ValueError("paddle.grad and create_graph need fuse_main_grad=False")
        call: _Call = context.call
        call.is_finished = True
        given = {
            f"d_{name}": each
            for name, each in zip(call.differentiable, of_outputs, strict=True)
            if each is not None and is_filled(each)
        }
        if not given:
            return (None,) * len(context.wanted)

        inputs = dict.fromkeys(call.gradient_op.is_optional) | _saved_tensors(context) | given
        owners = call.owners
        new = {name: _new_main_grad(each) for name, each in owners.items() if _lacks_values(each)}
        for name, owner in owners.items():
            inputs[f"main_{name}"] = new[name] if name in new else _checked_main_grad(name, owner)
        options = call.options | {"overwritten": call.op.bits(new)}
        results = call.gradient_op.run_unrecorded(inputs, options)
        for name, main_grad in new.items():
            owners[name].main_grad = main_grad
        gradients = dict(zip(call.gradient_op.outputs, results, strict=True))
        return tuple(None if name in owners else gradients[f"d_{name}"] for name in context.wanted)


def _saved_tensors(context: Any) -> Inputs:
    """Paddle checks that its own ops' saved tensors are unchanged, but not those of a PyLayer."""
    saved = dict(zip(context.versions, context.saved_tensor(), strict=True))
    for name, version in context.versions.items():
        if saved[name].inplace_version > version:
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
