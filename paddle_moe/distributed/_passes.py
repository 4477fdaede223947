"""Keeps a second backward pass from a collective's PyLayer, in which Paddle would crash."""

from __future__ import annotations

from paddle import Tensor


class BackwardPasses:
    """The PyLayer's backward sets `has_run`. `group` is the layer's argument, for the message."""

    def __init__(self, group: str) -> None:
        self.group, self.has_run = group, False

    def guard(self, result: Tensor) -> Tensor:
        """A hook on the PyLayer's result runs before its backward does."""
        result.register_hook(self._refuse_second)
        return result

    def _refuse_second(self, _gradient: Tensor) -> None:
        if self.has_run:
            raise RuntimeError(
                f"a layer with {self.group} allows one backward pass for each forward pass, even "
                "with retain_graph: add the losses and call backward once"
            )
