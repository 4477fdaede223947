"""Paddle layers over the ops."""

from ._expert_choice import ExpertChoiceLayer, FusedEcMoe
from ._experts import Experts, SharedExpert
from ._moe import MoELayer
from ._router import Router
from ._sharded import ShardedExperts

__all__ = [
    "ExpertChoiceLayer",
    "Experts",
    "FusedEcMoe",
    "MoELayer",
    "Router",
    "ShardedExperts",
    "SharedExpert",
]
