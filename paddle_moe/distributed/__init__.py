"""Expert and tensor parallelism: what the ranks exchange, and what training then needs."""

from ._checkpoints import load_state_dict
from ._gradients import ClipGradByGlobalNorm, average_expert_gradients

__all__ = ["ClipGradByGlobalNorm", "average_expert_gradients", "load_state_dict"]
