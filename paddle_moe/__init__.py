"""Mixture-of-Experts for PaddlePaddle."""

import zlib  # noqa: F401  Loaded after Paddle 2.6.2, it crashes on Python 3.12.

try:
    import paddle  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "paddle":
        raise
    raise ModuleNotFoundError(
        "paddle_moe needs PaddlePaddle: run `pip install paddlepaddle` for the CPU, or take "
        "paddlepaddle-gpu from https://www.paddlepaddle.org.cn/en/install",
        name="paddle",
    ) from None

from . import checkpoints, distributed, integrations, ops
from .build import BuildError
from .build._library import load_ops
from .layers import (
    ExpertChoiceLayer,
    Experts,
    FusedEcMoe,
    MoELayer,
    Router,
    ShardedExperts,
    SharedExpert,
)
from .layers._router import update_selection_bias
from .ops._activations import Activation

__version__ = "0.1.0"
__all__ = [
    "Activation",
    "BuildError",
    "ExpertChoiceLayer",
    "Experts",
    "FusedEcMoe",
    "MoELayer",
    "Router",
    "ShardedExperts",
    "SharedExpert",
    "checkpoints",
    "distributed",
    "integrations",
    "load_ops",
    "ops",
    "update_selection_bias",
]
