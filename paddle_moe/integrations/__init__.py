"""Puts our layers into other libraries' models."""

from . import fastdeploy, paddlefleet, paddleformers

__all__ = ["fastdeploy", "paddlefleet", "paddleformers"]
