"""Paddle layers over the ops."""

from ._experts import Experts, SharedExpert
from ._moe import MoELayer
from ._router import Router

__all__ = ["Experts", "MoELayer", "Router", "SharedExpert"]
