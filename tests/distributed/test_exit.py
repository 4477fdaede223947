"""A training process frees its groups before it ends.

A group that outlives Python keeps the thread of Paddle's store running through C++'s exit handlers.
Rank 0 then crashes if another rank hangs up at that moment.
"""

import paddle
import pytest
from support.ranks import launch

TRAINING = """
import os

import paddle_moe
import paddle


class Witness:
    def __del__(self, write=os.write):
        write(1, b"the group is freed")


def train():
    group = paddle.distributed.init_parallel_env()
    group.witness = Witness()
    for kind in "expert_group", "tensor_group":
        layer = paddle_moe.MoELayer(16, 8, 4, 2, bias=True, fuse_main_grad=True, **{kind: group})
        layer.experts.w_in.main_grad = paddle.zeros(layer.experts.w_in.shape)
        layer(paddle.ones([3, 16])).sum().backward()


train()
"""


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="the launcher would want two GPUs")
def test_no_group_outlives_python(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(TRAINING)
    result = launch(2, tmp_path, script)
    assert result.returncode == 0, result.stdout + result.stderr
    for rank in range(2):
        assert "the group is freed" in (tmp_path / f"workerlog.{rank}").read_text()
