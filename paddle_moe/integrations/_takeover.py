"""Takes over one method of a host, once it has given the host's own result for a test batch."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor

from .._dtypes import to_numpy, to_tensor
from .._paddle.device import is_capturing

Arguments = dict[str, Any]

# Small tokens tell one activation from another, and large ones reach a clamp.
_MAGNITUDES = np.repeat([0.25, 1, 8, 64], 16)
# Two right routers may break a near tie differently, which changes all of that token's result.
_OUTLIERS = 4
# These bound a token's error, relative to its norm. Rounding alone stays below half of each.
BFLOAT16_TOLERANCE, FP8_TOLERANCE = 0.03, 0.12


class NotCoveredError(Exception):
    """Its message says why the host must do the work itself."""


def warn_left(what: str, host: str, reason: object) -> None:
    warnings.warn(f"paddle_moe leaves {what} to {host}: {reason}", RuntimeWarning, stacklevel=3)


def check_unset(owner: object, settings: Iterable[str]) -> None:
    """A setting that this version of the host lacks counts as unset."""
    for name in settings:
        if value := getattr(owner, name, None):
            shown = f"={value!r}" if isinstance(value, (bool, int, str)) else ""
            raise NotCoveredError(f"{name}{shown} is not supported")


def check_tensor_is(owner: object, name: str, dtype: Any, shape: list[int]) -> None:
    tensor = getattr(owner, name, None)
    if not isinstance(tensor, Tensor):
        raise NotCoveredError(f"there is no tensor {name}")
    if tensor.dtype != dtype or tensor.shape != shape:
        raise NotCoveredError(
            f"{name} must be {dtype} of shape {shape}, "
            f"got {tensor.dtype} of shape {list(tensor.shape)}"
        )


class Takeover:
    """Is called in place of a host's method, and calls that method for whatever we do not cover.

    Attributes:
        host: the library's name.
        needed, optional: the method's arguments that we understand. The first of `needed` holds the
            tokens. A call that gives any other argument a value goes to the host.
    """

    host: str
    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()
    tolerance = BFLOAT16_TOLERANCE

    def __init__(self, name: str, owner: object, method_name: str) -> None:
        """`name` is for messages. Raises NotCoveredError if the method has changed."""
        if method_name in vars(owner) or not hasattr(owner, method_name):
            raise NotCoveredError(f"{type(owner).__name__}.{method_name} is replaced or missing")
        self.name = name
        self.method: Callable[..., Tensor] = getattr(owner, method_name)
        self._signature = inspect.signature(self.method)
        try:
            self._signature.bind(**dict.fromkeys(self.needed))
        except TypeError as error:
            raise NotCoveredError(f"the arguments of {method_name} have changed: {error}") from None
        self._is_compared = False
        self._refusal = self._mismatch = self._last_warning = ""

    def check(self, arguments: Arguments) -> None:
        """Raises NotCoveredError for a call that the host must make."""
        raise NotImplementedError

    def run(self, arguments: Arguments) -> Tensor:
        """Our result."""
        raise NotImplementedError

    def run_both(self, x: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The host's result and ours for these tokens, with a routing drawn from `random`."""
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        arguments = self._signature.bind(*args, **kwargs).arguments
        try:
            self._admit(arguments)
        except NotCoveredError as reason:
            if str(reason) != self._last_warning:
                self._last_warning = str(reason)
                warn_left(self.name, self.host, reason)
        else:
            return self.run(arguments)
        return self.method(*args, **kwargs)

    def _admit(self, arguments: Arguments) -> None:
        for name, value in arguments.items():
            if value is not None and name not in self.needed and name not in self.optional:
                raise NotCoveredError(f"the argument {name} is not supported")
        if not paddle.in_dynamic_mode():
            raise NotCoveredError("a static graph is not supported")
        x = arguments[self.needed[0]]
        if x.dtype != paddle.bfloat16:
            raise NotCoveredError(f"the tokens must be bfloat16, got {x.dtype}")
        self.check(arguments)
        if not self._is_compared:
            if is_capturing():  # The comparison waits for the GPU, which would end the capture.
                raise NotCoveredError("a CUDA graph is captured before the layer's first plain run")
            self._compare(x)
            # It never runs again, whatever it found, because other ranks would not join in.
            self._is_compared = True
        if self._mismatch:
            raise RuntimeError(self._mismatch)
        if self._refusal:
            raise NotCoveredError(self._refusal)

    def _compare(self, like: Tensor) -> None:
        """The call's own tokens are not used: those of a dummy run may be all zero, or NaN."""
        random = np.random.default_rng(0)
        # Powers of two are exact in FP8, however a host chooses its scales.
        x = random.choice([-1, 1], (len(_MAGNITUDES), like.shape[-1])) * _MAGNITUDES[:, None]
        try:
            with paddle.no_grad():
                results = self.run_both(to_tensor(x.astype(ml_dtypes.bfloat16), like.place), random)
            theirs, ours = map(to_numpy, results)
        except NotCoveredError as reason:
            self._refusal = str(reason)
        except (AttributeError, TypeError, ValueError) as error:
            self._refusal = f"the comparison could not run: {error!r}"
        else:
            self._judge(theirs, ours)

    def _judge(self, theirs: np.ndarray, ours: np.ndarray) -> None:
        if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
            difference = f"{theirs.dtype}{list(theirs.shape)} and {ours.dtype}{list(ours.shape)}"
        else:
            theirs, ours = theirs.astype(np.float64), ours.astype(np.float64)
            sizes = np.linalg.norm(theirs, axis=-1)
            if not (np.isfinite(sizes).all() and sizes.any()):
                self._refusal = "its own result is zero or not finite, so nothing can be compared"
                return
            errors = np.linalg.norm(ours - theirs, axis=-1)
            wrong = np.count_nonzero(~(errors <= self.tolerance * sizes))
            if wrong <= _OUTLIERS and np.isfinite(errors).all():
                return
            difference = f"{wrong} of {len(sizes)} tokens differ by more than {self.tolerance:.0%}"
        self._mismatch = (
            f"{self.host} and paddle_moe give different results for a test batch in {self.name}: "
            f"{difference}. This version or setting of {self.host} is not supported: run it "
            "without paddle_moe"
        )
