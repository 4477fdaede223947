"""Our operands as torch's tensors, and the reasons to skip a case."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
import torch

from paddle_moe import _gpu
from paddle_moe._bench.peers import Skipped
from paddle_moe._bench.token_choice import Routing, Stored
from paddle_moe._dtypes import float_name

Routings = Sequence[Routing]
Pair = tuple[torch.Tensor, torch.Tensor]

GROUP = 128  # the inputs that share a scale, in FP8 and in int4


def as_torch(tensor: paddle.Tensor) -> torch.Tensor:
    """The same memory."""
    if _gpu.is_default_device():
        paddle.device.synchronize()
    return torch.utils.dlpack.from_dlpack(paddle.utils.dlpack.to_dlpack(tensor))


def torch_routings(routings: Routings) -> list[Pair]:
    return [(as_torch(weights), as_torch(expert_ids)) for weights, expert_ids in routings]


def output_major(stack: paddle.Tensor) -> torch.Tensor:
    """A copy as [E, out, in], which is how torch models hold their weights."""
    return as_torch(stack).mT.contiguous()


def block_fp8(stored: Stored) -> Pair:
    """Our stored form is the peers' own, if no block is partial."""
    return as_torch(stored.values).view(torch.float8_e4m3fn), as_torch(stored.scales)


def need_dtype(x: paddle.Tensor, *dtypes: str) -> None:
    if float_name(x.dtype) not in dtypes:
        raise Skipped(f"it takes only {' or '.join(dtypes)}")


def need_multiples(hidden: int, inner: int, of: tuple[int, int] = (GROUP, GROUP)) -> None:
    if hidden % of[0] or inner % of[1]:
        raise Skipped(f"it needs H to be a multiple of {of[0]} and I of {of[1]}")


def need_hopper() -> None:
    if torch.cuda.get_device_capability()[0] != 9:
        raise Skipped("its adapter is for Hopper")
