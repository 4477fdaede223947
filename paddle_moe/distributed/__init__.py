"""Expert parallelism: the exchange of tokens, and what training then needs."""

from ._gradients import ClipGradByGlobalNorm, average_expert_gradients

__all__ = ["ClipGradByGlobalNorm", "average_expert_gradients"]
