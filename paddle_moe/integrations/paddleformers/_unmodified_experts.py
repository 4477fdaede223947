"""Reads a block's unmodified experts, and refuses those that ours cannot stand in for."""

from __future__ import annotations

from typing import Any, NamedTuple

from paddle import nn

from ..._dtypes import float_name
from ..._paddle.layer import has_forward_hooks, is_exact_gelu
from ...distributed._partition import Partition
from ...ops._activations import Activation, ActivationLike
from ._classes import has_unmodified_forward, is_a
from ._layout import Columns, Piece
from ._refusals import UnsupportedError, check_alike, check_stackable
from ._unmodified_adapters import NO_SHARDED, UnmodifiedAdapters, describe_adapters, is_adapter

_LISTED: dict[str, tuple[str, Columns]] = {
    "up_gate_proj.weight": ("w_in", "all"),  # the gate half comes first, despite the name
    "gate_proj.weight": ("w_in", "gate"),
    "up_proj.weight": ("w_in", "up"),
    "down_proj.weight": ("w_out", "all"),
    "up_gate_proj.bias": ("bias_in", "all"),
    "gate_proj.bias": ("bias_in", "gate"),
    "up_proj.bias": ("bias_in", "up"),
    "down_proj.bias": ("bias_out", "all"),
}
_STACKED: dict[str, tuple[str, Columns]] = {
    "gate_up_proj": ("w_in", "all"),
    "down_proj": ("w_out", "all"),
}
_GPT_OSS: dict[str, tuple[str, Columns]] = {
    "gate_up_proj": ("w_in", "interleaved"),
    "down_proj": ("w_out", "all"),
    "gate_up_proj_bias": ("bias_in", "interleaved"),
    "down_proj_bias": ("bias_out", "all"),
}


class UnmodifiedExperts(NamedTuple):
    """Holds no tensor, so that each block's memory is freed as soon as it is patched."""

    pieces: tuple[Piece, ...]
    activation: ActivationLike
    num_experts: int  # on all ranks together
    hidden_size: int
    intermediate_size: int
    dtype: str
    adapters: UnmodifiedAdapters | None
    group: Any  # the ranks that share the experts, or None


def describe(experts: nn.Layer, group: Any) -> UnmodifiedExperts:
    if group is not None and any(is_adapter(key) for key, _ in experts.named_parameters()):
        raise UnsupportedError(NO_SHARDED)
    adapters = describe_adapters(experts)
    if isinstance(experts, nn.LayerList):
        pieces, activation = _describe_list(experts, group)
    else:
        pieces, activation = _describe_stack(experts)
    _check_no_hooks(experts)
    tensors = dict(experts.named_parameters(remove_duplicate=False))
    _check_biases(pieces)
    check_stackable(pieces, tensors, has_group=group is not None)
    down = tensors[next(piece.key for piece in pieces if piece.parameter == "w_out")]
    count = len(experts) if isinstance(experts, nn.LayerList) else down.shape[0]
    intermediate, hidden = down.shape[-2:]
    sizes, dtype = (count, hidden, intermediate), float_name(down.dtype)
    return UnmodifiedExperts(tuple(pieces), activation, *sizes, dtype, adapters, group)


def _describe_list(slots: nn.LayerList, group: Any) -> tuple[list[Piece], ActivationLike]:
    """`slots` has None for an expert on another rank."""
    held = range(len(slots)) if group is None else Partition(group, len(slots)).held
    found = [index for index, expert in enumerate(slots) if expert is not None]
    if found != list(held):
        raise UnsupportedError(f"this rank must hold experts {list(held)}, but has {found}")
    experts = [slots[index] for index in held]
    pieces: list[Piece] = []
    for index, expert in zip(held, experts, strict=True):
        _check_mlp(f"experts.{index}", expert)
        pieces += _pieces(expert, _LISTED, f"{index}.", index - held.start)
    check_alike(
        "shape",
        [[(key, each.shape) for key, each in expert.named_parameters()] for expert in experts],
    )
    activations = ["swiglu" if each.fuse_swiglu else _activation(each.act_fn) for each in experts]
    check_alike("activation", activations)
    return pieces, activations[0]


def _describe_stack(experts: nn.Layer) -> tuple[list[Piece], ActivationLike]:
    if not (is_a(experts, "MoeExperts", "LoRAMoeExperts") and has_unmodified_forward(experts)):
        raise UnsupportedError(
            f"its experts are a {type(experts).__name__}, not PaddleFormers' own"
        )
    if not is_a(experts, "GptOssExperts"):
        return _pieces(experts, _STACKED), _activation(experts.act_fn)
    try:
        activation = Activation("clamped_swiglu", alpha=experts.alpha, limit=experts.limit)
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"its activation's {error}") from None
    # The usual parameters need no object, so `experts.activation` is then a name like any other.
    is_usual = activation == Activation("clamped_swiglu")
    return _pieces(experts, _GPT_OSS), activation.name if is_usual else activation


def _check_mlp(name: str, expert: nn.Layer) -> None:
    if not (is_a(expert, "MLP") and has_unmodified_forward(expert)):
        raise UnsupportedError(f"{name} does not run PaddleFormers' own MLP")
    if getattr(expert, "moe_dropout_prob", 0) > 0:
        raise UnsupportedError("our experts have no dropout, but moe_dropout_prob is not 0")
    for key, child in expert.named_children():
        is_linear = type(child) is nn.Linear or type(child).__name__ == "LoRALinear"
        if key != "act_fn" and not (is_linear and has_unmodified_forward(child)):
            raise UnsupportedError(
                f"{name}.{key} is a {type(child).__name__}, not a plain Linear. "
                "Quantised and tensor-parallel experts are not supported"
            )


def _activation(layer: nn.Layer) -> str:
    if type(layer) is nn.Silu:
        return "swiglu"
    if is_exact_gelu(layer):
        return "geglu"
    raise UnsupportedError(f"its activation must be silu or gelu (erf), got {layer!r}")


def _pieces(
    layer: nn.Layer,
    places: dict[str, tuple[str, Columns]],
    prefix: str = "",
    expert: int | None = None,
) -> list[Piece]:
    pieces = []
    for key, tensor in layer.state_dict(use_hook=False).items():
        if is_adapter(key):
            continue
        if key not in places:
            raise UnsupportedError(f"our experts have no place for experts.{prefix}{key}")
        parameter, columns = places[key]
        pieces.append(Piece(prefix + key, tensor.name, parameter, expert, columns))
    return pieces


def _check_no_hooks(experts: nn.Layer) -> None:
    for name, layer in experts.named_sublayers("experts", include_self=True):
        if has_forward_hooks(layer):
            raise UnsupportedError(f"{name} has a forward hook, which would be lost")


def _check_biases(pieces: list[Piece]) -> None:
    parameters = {piece.parameter for piece in pieces}
    if ("bias_in" in parameters) != ("bias_out" in parameters):
        raise UnsupportedError("only one of its experts' two GEMMs has a bias")
