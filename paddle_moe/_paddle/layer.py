"""The inside of `paddle.nn.Layer`: its registries, its state dict and its conversions."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from paddle import Tensor
from paddle.nn import GELU, Layer

from .stack import Loading, state_being_loaded
from .tensors import is_filled

_Kind = TypeVar("_Kind", bound=type[Layer])
StateDict = dict[str, Any]

# A layer's registries, by name. In eager mode they give what `getattr` gives, 20 times as fast.
sublayers_of = operator.attrgetter("_sub_layers")
parameters_of = operator.attrgetter("_parameters")
buffers_of = operator.attrgetter("_buffers")


class Slot(NamedTuple):
    """What `set_state_dict` needs of a tensor that it loads into."""

    shape: tuple[int, ...]
    set_value: Callable[[Any], None] = lambda value: None
    name: str = ""


class StateRequest(NamedTuple):
    """Why Paddle asks a layer for its entries.

    Attributes:
        for_export: `jit.save` asks, and needs every tensor that the program reads.
        for_saving: a user asks, and the state dict's hooks apply.
        loading: `set_state_dict` asks, and will write to the entries.
        keep_vars: if false, the entries are detached.
        add_registered: adds the entries that Paddle knows of, and runs the hooks.
    """

    prefix: str
    for_export: bool
    for_saving: bool
    loading: Loading | None
    keep_vars: bool
    add_registered: Callable[[StateDict], StateDict]


class ExtensibleLayer(Layer):
    """A layer with a say in how it is saved, loaded and converted, even as a sublayer.

    Paddle calls no public method of a sublayer for these, so this class overrides private ones.
    """

    def _state_entries(self, entries: StateDict, request: StateRequest) -> StateDict:
        """Returns `entries` with this layer's added."""
        return request.add_registered(entries)

    def _exact_tensors(self) -> list[Tensor]:
        """The tensors that `to` moves but never casts. Paddle need not know of them."""
        return []

    def _unregistered_floats(self) -> list[Tensor]:
        """The tensors that `to` moves and casts, although Paddle does not know of them."""
        return []

    def _before_conversion(self) -> None:
        """Runs at the start of `to` and `amp.decorate`."""

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> StateDict:
        inherited, prefix = super()._state_dict_impl, structured_name_prefix
        arguments = include_sublayers, prefix, include_non_persistable_buffer, use_hook, *args
        request = StateRequest(
            prefix,
            for_export=include_non_persistable_buffer,
            for_saving=use_hook,
            loading=None if use_hook else state_being_loaded(),
            keep_vars=args[0] if args else kwargs.get("keep_vars", True),  # new in Paddle 3
            add_registered=lambda entries: inherited(entries, *arguments, **kwargs),
        )
        return self._state_entries(OrderedDict() if destination is None else destination, request)

    def _apply(
        self, func: Callable[..., Tensor], device: Any, dtype: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._before_conversion()
        if dtype is None:  # Paddle then forgets the layer's dtype.
            self.__dict__["_dtype_before_move"] = default_dtype(self)
        exact = {id(each): each for each in self._exact_tensors()}

        def convert(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Tensor:
            return func(tensor, device, None if id(tensor) in exact else dtype, blocking)

        super()._apply(convert, device, dtype, *args, **kwargs)
        if device is not None:
            for tensor in filter(is_filled, exact.values()):
                func(tensor, device, None, True)
        for tensor in self._unregistered_floats():
            func(tensor, device, dtype, True)


def run_state_hooks(layer: Layer, entries: StateDict) -> StateDict:
    for hook in layer._state_dict_hooks.values():
        result = hook(entries)
        entries = entries if result is None else result
    return entries


def is_constructed(layer: Layer) -> bool:
    """Whether `Layer.__init__` has run."""
    return "_sub_layers" in layer.__dict__


def default_dtype(layer: Layer) -> Any:
    return layer.__dict__.get("_dtype_before_move") if layer._dtype is None else layer._dtype


def registered_state(layer: Layer) -> dict[str, Tensor]:
    """The parameters and buffers that a state dict would hold, without asking any layer for it."""
    state = {}
    for path, each in layer.named_sublayers(include_self=True):
        for name, tensor in (*each._parameters.items(), *each._buffers.items()):
            if tensor is not None and name not in each._non_persistable_buffer_names_set:
                state[f"{path}.{name}" if path else name] = tensor
    return state


def has_forward_hooks(layer: Layer) -> bool:
    return len(layer._forward_pre_hooks) + len(layer._forward_post_hooks) > 0


def is_exact_gelu(layer: Layer) -> bool:
    return type(layer) is GELU and layer._approximate in (False, "none")


def skippable(*methods: str) -> Callable[[_Kind], _Kind]:
    """Remembers what a fused op skips: a class's `forward`, and the `methods` that it calls."""

    def remember(kind: _Kind) -> _Kind:
        names = "__call__", "forward", *methods
        kind._skipped_methods = tuple((name, getattr(kind, name)) for name in names)
        return kind

    return remember


def is_unmodified(layer: Layer, kind: type[Layer]) -> bool:
    """Whether skipping the call to this layer skips none of the user's code."""
    if type(layer) is not kind:
        return False
    own = layer.__dict__
    for name, method in kind._skipped_methods:
        if name in own or getattr(kind, name) is not method:
            return False
    return not (own["_forward_pre_hooks"] or own["_forward_post_hooks"])
