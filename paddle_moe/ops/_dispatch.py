"""Picks the op for a call (plain, trainable, quantised or extended), and the way to run it.

Callers give inputs and settings by name.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._paddle import custom_op
from .._paddle.stack import inside_export
from .._paddle.tensors import check_tensor, is_filled
from .._paddle.tracing import always_eager, detached, in_pir_mode, in_sot, untraced
from ._lora import ADAPTER_NAMES, check_pairs
from ._main_grad import main_grad_owners, run_with_main_grads
from ._matrices import SCALES, Layouts, QuantizedMatrix, matrix_options, unpack_matrices
from ._options import Snapshot, option_numbers
from ._registered import Inputs, Op, registered

# An op whose gradient needs a saved tensor, or has optional inputs, has a trainable variant.
_TRAINABLE = {
    "expert_choice": "trainable_expert_choice",
    "expert_choice_route": "trainable_expert_choice_route",
    "fused_experts": "trainable_fused_experts",
    "given_layer": "trainable_given_layer",
    "grouped_gemm": "trainable_grouped_gemm",
    "layer": "trainable_layer",
    "masked_grouped_gemm": "trainable_grouped_gemm",
    "router_gemm": "trainable_router_gemm",
    "shared_expert": "trainable_shared_expert",
    "sum_results": "trainable_sum_results",
}
_QUANTIZED = {
    "fp8_experts": "fp8_experts",
    "fused_experts": "quantized_experts",
    "given_layer": "quantized_given_layer",
    "layer": "quantized_layer",
    "shared_expert": "quantized_shared_expert",
}
# These trainable variants also take adapters, quantised matrices and a `main_grad`.
_EXTENDED = {
    **dict.fromkeys(("fused_experts", "quantized_experts"), "extended_experts"),
    **dict.fromkeys(("layer", "quantized_layer"), "extended_layer"),
    **dict.fromkeys(("given_layer", "quantized_given_layer"), "extended_layer"),
    **dict.fromkeys(("shared_expert", "quantized_shared_expert"), "extended_shared_expert"),
    "router_gemm": "trainable_router_gemm",
}
# The gradient ops of these ops only raise. Each op is listed with the inputs that its gradient op
# names, of which the first holds floats.
_INFERENCE_ONLY = {
    "fp8_experts": ("x_scales", "weights"),
    "fp8_masked_gemm": ("x_scales", "w_scales"),
    "quantize_rows": ("x",),
    "quantized_masked_gemm": ("w_scales", "x"),
}

Settings = dict[str, Any]
LayerSettings = tuple[Snapshot, Snapshot, Snapshot | None]  # router, experts and shared expert
# The part of a call that depends on no tensor: the op, its options by name, and their two lists.
_Prepared = tuple[Op, dict[str, Any], list[int], list[float]]


def call_layer(
    inputs: Inputs,
    settings: LayerSettings,
    training: bool,
    eager: bool,
    with_logits: bool,
    with_ids: bool,
) -> list[Tensor]:
    """y, logits, weights and expert ids. If neither logits nor ids are wanted, it may be y alone.

    `eager` says that no tracer is at work. Host time bounds decoding, so such a call comes first.
    """
    layouts = unpack_matrices(inputs) if isinstance(inputs["w_in"], QuantizedMatrix) else ()
    name = "layer" if inputs["given_ids"] is None else "given_layer"
    if eager and "lora_in_a" not in inputs:
        op, _, ints, floats = _prepare_layer(name, settings, layouts, with_logits or with_ids)
        outputs = op.direct(op.ordered(inputs), ints, floats)
        if outputs is not None:
            return outputs
    call = _caller(settings[1].settings.get("fuse_main_grad"))
    return call(name, inputs, _merged(settings, training), layouts, 2 if with_logits else 1)


@functools.lru_cache(maxsize=4096)
def _prepare_layer(
    name: str, settings: LayerSettings, layouts: Layouts, with_routing: bool
) -> _Prepared:
    return _prepare(name, layouts, **_merged(settings, False), only_y=not with_routing)


@untraced
def _merged(snapshots: LayerSettings, training: bool) -> Settings:
    router, experts, shared = snapshots
    settings = router.settings | experts.settings
    settings["shared_activation"] = shared and shared.settings["activation"]
    settings["recompute"] |= not training  # An exported model must save nothing for a gradient.
    if not (training or paddle.in_dynamic_mode()):
        settings["fuse_main_grad"] = False
    return settings


def call_with_matrices(name: str, inputs: Inputs, settings: Settings) -> Tensor:
    """The result of an op whose matrices may have a `main_grad`, or be quantised."""
    layouts = unpack_matrices(inputs)
    return _caller(settings["fuse_main_grad"])(name, inputs, settings, layouts)[0]


def _caller(fuse_main_grad: Any) -> Any:
    """No graph can add to a `main_grad`, so SOT must leave such a call out of its own."""
    return _call_outside_graph if fuse_main_grad and in_sot() else call_op


@always_eager
def _call_outside_graph(*arguments: Any) -> Any:
    return call_op(*arguments)


@untraced
def call_op(
    name: str,
    inputs: Inputs,
    settings: Settings,
    layouts: Layouts = (),
    differentiable_outputs: int = 1,
) -> list[Tensor]:
    """The op's outputs, without those that a trainable variant saves for its gradient.

    Args:
        inputs: all of the op's, with None for an optional one that is absent.
        settings: as the user gave them. See `option_numbers`. With `lora_scale`, the inputs also
            hold the four adapters.
        layouts: those of the quantised matrices, if there are any.
        differentiable_outputs: how many of a trainable variant's outputs have a gradient.
    """
    eager = paddle.in_dynamic_mode()
    try:
        # A traced graph's settings may be its own values, which the cache must not keep.
        call = _prepare_cached(name, layouts, **settings) if eager else None
    except TypeError:  # A setting, such as a NumPy array, may be right and yet have no hash.
        call = None
    op, options, ints, floats = call or _prepare(name, layouts, **settings)
    adapted = "lora_scale" in options
    if eager and not adapted:
        outputs = op.direct(op.ordered(inputs), ints, floats)
        if outputs is not None:
            return outputs
    is_optional = op.is_optional | dict.fromkeys(ADAPTER_NAMES if adapted else (), True)
    inputs = {name: inputs[name] for name in is_optional}
    _check_inputs(is_optional, inputs)
    if adapted:
        check_pairs(inputs)
    if op.name in _INFERENCE_ONLY:
        if not eager:
            _keep_gradient_op(inputs, _INFERENCE_ONLY[op.name])
        return op.run(inputs, options)
    if _wants_gradient(inputs.values()):
        outputs = _run_with_gradient(op, inputs, options, layouts, differentiable_outputs)
    elif adapted:
        extended = registered(_EXTENDED[op.name])
        outputs = extended.run_unrecorded(*_completed(extended, inputs, options | {"recompute": 1}))
    else:
        outputs = op.run(inputs, options)
    # SOT may take one variant to infer shapes and another to build its graph, and counts outputs.
    return outputs[: len(op.outputs)]


def _run_with_gradient(
    op: Op, inputs: Inputs, options: dict[str, Any], layouts: Layouts, differentiable_outputs: int
) -> list[Tensor]:
    if layouts and not paddle.in_dynamic_mode():
        # An exported model keeps the quantised op, which needs no stand-in or view of a weight.
        serves = inside_export() and "lora_scale" not in options
        if serves or _wants_gradient(map(inputs.get, SCALES.values())):
            _keep_gradient_op(inputs, ("x",))
        if serves:
            return op.run(inputs, options)
    owners = main_grad_owners(inputs) if options.get("fuse_main_grad") else {}
    is_extended = owners or layouts or "lora_scale" in options
    if (name := (_EXTENDED if is_extended else _TRAINABLE).get(op.name)) is None:
        return op.run(inputs, options)
    op = registered(name)
    # Paddle 2.6 passes no empty tensor out of a PyLayer. An empty batch's gradients are all zero.
    if owners and 0 not in next(iter(inputs.values())).shape:
        completed = _completed(op, inputs, options)
        return run_with_main_grads(op, *completed, owners, differentiable_outputs)
    outputs = _run_trainable(op, inputs, options)
    for output in outputs[differentiable_outputs:]:
        output.stop_gradient = True
    return outputs


def _prepare(name: str, layouts: Layouts, /, **settings: Any) -> _Prepared:
    options = option_numbers(settings)
    if layouts:
        options |= matrix_options(layouts, settings, stacked=name != "shared_expert")
        name = _QUANTIZED[name]
    op = registered(name)
    return op, options, *op.listed(options)


# Types are part of the key, or top_k=2.0 would pass once top_k=2 had.
_prepare_cached = functools.lru_cache(maxsize=4096, typed=True)(_prepare)


def _check_inputs(is_optional: dict[str, bool], inputs: Inputs) -> None:
    """The op cannot do this: Paddle crashes on a None, or on a tensor that is not dense."""
    for name, given in inputs.items():
        optional = is_optional[name]
        if optional and given is None:
            continue
        if not (isinstance(given, Tensor) and given.is_dense()):
            check_tensor("expert_ids" if name == "given_ids" else name, given)
        if optional and paddle.in_dynamic_mode() and not is_filled(given):
            _check_may_be_left_out(name, given, inputs.values())


def _check_may_be_left_out(name: str, tensor: Tensor, inputs: Iterable[Any]) -> None:
    """Paddle hands the op an optional input that holds no memory as if it were None."""
    if 0 not in tensor.shape:
        raise ValueError(
            f"{name} holds no data: it was made under LazyGuard and never filled, or was freed"
        )
    others = (each for each in inputs if isinstance(each, Tensor) and each is not tensor)
    if not any(0 in each.shape for each in others):
        raise ValueError(f"{name} must be None or match the other inputs, got {list(tensor.shape)}")


def _wants_gradient(inputs: Iterable[Tensor | None]) -> bool:
    for each in inputs:
        if each is not None and not each.stop_gradient:
            # A traced graph may be run with gradients later, so there only the inputs decide.
            return not paddle.in_dynamic_mode() or paddle.is_grad_enabled()
    return False


def _run_trainable(op: Op, inputs: Inputs, options: dict[str, Any]) -> list[Tensor]:
    return op.run(*_completed(op, inputs, options))


def _completed(op: Op, inputs: Inputs, options: dict[str, Any]) -> tuple[Inputs, dict[str, Any]]:
    """A gradient op cannot see that an input is frozen, and cannot have an optional output.

    So options tell it which inputs are frozen or absent, and a stand-in fills each absent one.
    """
    inputs = {name: inputs.get(name) for name in op.is_optional}
    absent = [name for name, each in inputs.items() if each is None and not op.is_optional[name]]
    frozen = {name for name, each in inputs.items() if each is None or each.stop_gradient}
    quantized = {name for name, scales in SCALES.items() if inputs.get(scales) is not None}
    # A gradient for scales counts as one for their matrix, which the gradient op refuses.
    frozen -= {name for name in quantized if SCALES[name] not in frozen}
    if not paddle.in_dynamic_mode():
        if in_pir_mode():
            # A weight that is unfrozen after tracing must not get the stand-in's gradient.
            for name, each in inputs.items():
                if each is not None and name in frozen - quantized - {*SCALES.values()}:
                    inputs[name] = detached(each)
        else:
            frozen &= quantized  # Paddle 2.6's graphs give every other gradient its full shape.
    if absent:
        inputs |= dict.fromkeys(absent, custom_op.before_exit(paddle.empty, [1], "float32"))
    return inputs, options | {"absent": op.bits(absent), "frozen": op.bits(frozen)}


def _keep_gradient_op(inputs: Inputs, named: Sequence[str]) -> None:
    """Makes a backward pass raise, whichever input it is for.

    A static graph drops a gradient op if none of the inputs that it names wants a gradient. So one
    of those is made to depend on an input that does.
    """
    wanting = {
        name: each
        for name, each in inputs.items()
        if each is not None and not each.stop_gradient and paddle.is_floating_point(each)
    }
    if wanting and wanting.keys().isdisjoint(named):
        link = {"x": inputs[named[0]], "source": next(iter(wanting.values()))}
        (inputs[named[0]],) = call_op("depend_on", link, {})
