"""Finds, compiles, stamps and loads the op library."""

from ._builder import build_library
from ._errors import BuildError

__all__ = ["BuildError", "build_library"]
