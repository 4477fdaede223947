"""Two processes on Gloo. Each runs this file as a script."""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet
from support import assert_same_state, normal
from support.ranks import launch
from tiny_models import (
    HIDDEN,
    gradients_of,
    in_our_layout,
    largest_difference,
    last_block,
    modeling,
    patched_model,
    snapshot,
    tiny_config,
    tiny_model,
)

from paddle_moe._dtypes import to_tensor
from paddle_moe.integrations.paddleformers import patch


def data_parallel(rank, folder):
    """One block, because a whole model fails in DataParallel on the CPU, also unpatched."""
    paddle.distributed.init_parallel_env()
    x = to_tensor(normal(np.random.default_rng(0), "float32", 2, 9, HIDDEN))
    model = last_block(patched_model("deepseek_v3", seed=rank))
    wrapped = paddle.DataParallel(model)  # gives every rank the first one's weights
    wrapped(x[rank]).square().mean().backward()
    stock = last_block(tiny_model("deepseek_v3"))
    stock(x).square().mean().backward()
    assert largest_difference(gradients_of(model), in_our_layout(gradients_of(stock))) < 1e-4


def pipeline(rank, folder):
    """A stage renames its keys through a table, which must know our parameters too."""
    from paddleformers.trainer.unified_checkpoint import load_save_single_card

    paddle.distributed.ParallelEnv._device_id = 0  # the CPU build has none, and a stage reads it
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    config = tiny_config("gpt_oss", pipeline_model_parallel_size=2)
    config.pp_seg_method = "layer:DecoderLayer"
    stage = modeling("gpt_oss").GptOssForCausalLMPipe(config)
    before = snapshot(stage)
    assert len(patch(stage)) == 1
    assert_same_state(snapshot(stage), before)

    optimizer = paddle.optimizer.AdamW(parameters=stage.parameters())
    last_block(stage).experts.w_in.sum().backward()
    optimizer.step()
    load_save_single_card.save_single_card_optimizer(stage, optimizer, str(folder))
    index = json.loads((folder / "optimizer.safetensors.index.json").read_text())
    assert f"model.layers.{rank}.mlp.experts.w_in/moment1_0" in index["weight_map"]


@pytest.mark.parametrize("scenario", [data_parallel, pipeline])
def test_two_ranks(scenario, tmp_path):
    here = Path(__file__)
    path = f"{here.parents[1]}:{here.parents[2]}"
    result = launch(2, tmp_path / "logs", here, scenario.__name__, tmp_path, PYTHONPATH=path)
    finished = sorted(each.parent.name for each in tmp_path.glob("*/finished"))
    assert finished == ["0", "1"], result.stdout[-3000:] + result.stderr[-3000:]


if __name__ == "__main__":
    rank = paddle.distributed.get_rank()
    folder = Path(sys.argv[2], str(rank))
    folder.mkdir()
    globals()[sys.argv[1]](rank, folder)
    (folder / "finished").touch()
