"""Our experts in PaddleFormers' models. This package never imports PaddleFormers."""

from ._patch import patch

__all__ = ["patch"]
