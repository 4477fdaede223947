"""Puts our layers into other libraries' models."""

from . import paddleformers

__all__ = ["paddleformers"]
