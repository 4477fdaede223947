"""Trains a small model whose experts are spread over the processes. Each draws its own batches.

    python -m paddle.distributed.launch --devices 0,1 examples/expert_parallel.py --save checkpoint

docs/parallelism.md has the command for CPUs.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import paddle

import paddle_moe
from paddle_moe.distributed import ClipGradByGlobalNorm, average_expert_gradients

HIDDEN, TOKENS = 32, 256


class Model(paddle.nn.Layer):
    def __init__(self, group: Any) -> None:
        super().__init__()
        self.moe = paddle_moe.MoELayer(
            HIDDEN, 64, 16, 2, renormalize=True, selection_bias=True, expert_group=group
        )
        self.head = paddle.nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.head(x + self.moe(x))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--load", type=Path, help="start from the weights in this checkpoint")
    parser.add_argument("--save", type=Path, help="a new folder for a checkpoint")
    arguments = parser.parse_args()
    if paddle.distributed.get_world_size() < 2:
        parser.error("start two or more processes with python -m paddle.distributed.launch")
    if arguments.load and not arguments.load.is_dir():
        parser.error(f"--load: {arguments.load} is not a folder")
    if arguments.save and arguments.save.exists():
        parser.error(f"--save: {arguments.save} already exists")
    if not hasattr(paddle.distributed, "ShardedWeight"):
        parser.error(f"this example needs Paddle 3.3, not {paddle.__version__}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    group = paddle.distributed.init_parallel_env()
    paddle.seed(0)
    model = Model(group)
    if arguments.load:
        paddle.distributed.load_state_dict(model.sharded_state_dict(), str(arguments.load))
    parallel = paddle.DataParallel(model)  # averages every gradient but the experts'
    optimizer = paddle.optimizer.AdamW(
        1e-2, parameters=model.parameters(), grad_clip=ClipGradByGlobalNorm(1.0, group)
    )

    random = np.random.default_rng(group.rank)
    for step in range(1, arguments.steps + 1):
        x = paddle.to_tensor(random.standard_normal((TOKENS, HIDDEN), np.float32))
        loss = paddle.nn.functional.mse_loss(parallel(x), x.abs())
        loss.backward()
        average_expert_gradients(model, group)
        optimizer.step()
        optimizer.clear_grad()
        paddle_moe.update_selection_bias(model, rate=1e-3)
        if group.rank == 0 and (step == 1 or step % 20 == 0):
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    if arguments.save:
        # With replicas, as many processes can load it without the GPU that resharding needs.
        state = model.sharded_state_dict()
        paddle.distributed.save_state_dict(state, str(arguments.save), save_replicas=True)


if __name__ == "__main__":
    main()
