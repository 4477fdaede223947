"""A training process frees its groups before it ends.

A group that outlives Python keeps the thread of Paddle's store running through C++'s exit handlers.
Rank 0 then crashes if another rank hangs up at that moment.
"""

import os

import numpy as np
import pytest
from support.parallel import on_the_cpu
from support.ranks import Ranks

from paddle_moe import MoELayer
from paddle_moe._dtypes import to_tensor


class Witness:
    def __del__(self, write=os.write):
        write(1, b"the group is freed")


def train(group):
    group.witness = Witness()
    x = to_tensor(np.ones((3, 16), np.float32))
    for kind in "expert_group", "tensor_group":
        with on_the_cpu() as device:
            layer = MoELayer(16, 8, 4, 2, bias=True, fuse_main_grad=True, **{kind: group})
        layer.to(device)
        layer.experts.w_in.main_grad = to_tensor(np.zeros(layer.experts.w_in.shape, np.float32))
        layer(x).backward(x)


@pytest.mark.parametrize(
    "on_gpus",
    [pytest.param(False, id="gloo"), pytest.param(True, id="nccl", marks=pytest.mark.gpu)],
)
def test_no_group_outlives_python(on_gpus, capfd):
    ranks = Ranks(2, on_gpus)
    ranks(train)
    assert ranks.finish() == [0, 0]
    assert capfd.readouterr().out.count("the group is freed") == 2
