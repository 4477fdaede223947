"""A layer's options as attributes: assigning one takes effect, or is refused."""

from __future__ import annotations

import functools
from typing import Any

from paddle import Tensor, in_dynamic_mode
from paddle.nn import Layer

from .._paddle.layer import ExtensibleLayer, is_constructed
from .._paddle.tracing import always_eager
from ..ops._activations import Activation
from ..ops._arguments import any_int, check_act_type
from ..ops._options import Snapshot, option_number

_FLAGS = ("batch_invariant", "fuse_main_grad", "recompute", "renormalize", "weight_on_input")


def _checked(name: str, value: Any) -> Any:
    """The value to keep: a name as it was given, or Python's own number or bool.

    Only the op checks that options fit each other, because they are assigned one at a time.
    """
    if name == "act_type":
        return check_act_type(value)
    number = option_number(name, value)
    if name in _FLAGS:
        return bool(number)
    return value if value is None or isinstance(value, (str, Activation)) else number


class WithOptions(ExtensibleLayer):
    """An option is a plain attribute of the layer that uses it, and is checked when assigned."""

    _OPTIONS: tuple[str, ...] = ()  # those that each call reads
    _FIXED: tuple[str, ...] = ()  # those that only the constructor reads

    def _sizes(self) -> dict[str, int]:
        """The sizes that the tensors have now, by the names of the constructor's arguments."""
        return {}

    @always_eager  # Paddle assigns to a hooked layer during a traced call
    def __setattr__(self, name: str, value: Any) -> None:
        if not is_constructed(self) or self._belongs_to_subclass(name, value):
            super().__setattr__(name, value)
        elif name in self._OPTIONS:
            self._set_option(name, _checked(name, value))
        elif name in self._FIXED and not self._has_size(name, value):
            raise AttributeError(
                f"{name} is fixed when a {type(self).__name__} is made: make a new layer"
            )
        else:
            super().__setattr__(name, value)

    def _set_option(self, name: str, value: Any) -> None:
        self.__dict__[name] = value
        self.__dict__.pop("_snapshot", None)

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self._settings())

    def _settings(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name in self._OPTIONS}

    def _has_size(self, name: str, value: Any) -> bool:
        sizes = self._sizes()
        return name in sizes and sizes[name] == any_int(name, value)

    def _belongs_to_subclass(self, name: str, value: Any) -> bool:
        """A user's subclass may use our names for its own sublayers, tensors and attributes."""
        if type(self).__module__.startswith("paddle_moe."):
            return False
        is_new_attribute = name in self._FIXED and name not in self.__dict__
        return is_new_attribute or isinstance(value, (Layer, Tensor))


class WithGemmOptions(WithOptions):
    """The options of every layer that multiplies tokens by a matrix of its own."""

    _OPTIONS: tuple[str, ...] = ("batch_invariant", "fuse_main_grad")
    # A layer that an earlier release pickled has no such attributes.
    batch_invariant = fuse_main_grad = False

    def _fuses_main_grad(self) -> bool:
        """Never in a graph that is traced in eval mode, so that any model can be exported."""
        return self.fuse_main_grad and (self.training or in_dynamic_mode())


class WithDelegatedOptions(WithOptions):
    """A layer some of whose options are attributes of its sublayers."""

    # For each such option, the sublayer that must have it, and then any others that may.
    _OWNERS: dict[str, tuple[str, ...]] = {}

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in self._OWNERS:
                raise
        return getattr(getattr(self, self._OWNERS[name][0]), name)

    def _set_option(self, name: str, value: Any) -> None:
        if name not in self._OWNERS:
            super()._set_option(name, value)
            return
        main, *others = (getattr(self, owner) for owner in self._OWNERS[name])
        if not hasattr(main, name):
            raise AttributeError(
                f"{name} would have no effect: {self._OWNERS[name][0]} is a "
                f"{type(main).__name__}, which has no such option"
            )
        for owner in (main, *(each for each in others if isinstance(each, WithOptions))):
            setattr(owner, name, value)
        self.__dict__.pop(name, None)  # a subclass may have set it before it was a Layer

    def _sizes(self) -> dict[str, int]:
        experts = getattr(self, "experts", None)
        return experts._sizes() if isinstance(experts, WithOptions) else {}
