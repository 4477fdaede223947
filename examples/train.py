"""Train a small MoE language model with and without balancing, and plot its loss and expert load.

python examples/train.py --plot train.png
"""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from tqdm import trange

from paddle_moe import MoELayer, update_selection_bias

# isort: split
# Paddle 2.6 must come after zlib, which paddle_moe imports first.
import paddle
from paddle import Tensor, nn

VOCABULARY, LENGTH, BATCH = 128, 32, 32
HIDDEN, HEADS, BLOCKS = 64, 4, 2
EXPERTS, TOP_K, EXPERT_WIDTH = 16, 2, 64
LEARNING_RATE = 5e-3
SMOOTHING_STEPS = 20


@dataclass(frozen=True)
class Balancing:
    name: str
    loss_weight: float = 0.0
    bias_rate: float = 0.0


METHODS = [
    Balancing("no balancing"),
    Balancing("load-balance loss", loss_weight=0.02),
    Balancing("selection bias", bias_rate=0.01),
]


@dataclass(frozen=True)
class History:
    losses: np.ndarray  # [steps]: cross-entropy, without the auxiliary loss
    loads: np.ndarray  # [steps, BLOCKS, EXPERTS], as multiples of the mean load

    def busiest_load(self) -> np.ndarray:
        return self.loads.max(axis=2).mean(axis=1)


class Block(nn.Layer):
    def __init__(self, balancing: Balancing) -> None:
        super().__init__()
        self.loss_weight = balancing.loss_weight
        self.attention_norm, self.moe_norm = nn.LayerNorm(HIDDEN), nn.LayerNorm(HIDDEN)
        self.attention = nn.MultiHeadAttention(HIDDEN, HEADS)
        self.moe = MoELayer(
            HIDDEN,
            EXPERT_WIDTH,
            EXPERTS,
            TOP_K,
            scoring="sigmoid",
            renormalize=True,
            selection_bias=balancing.bias_rate > 0,
            count_load=True,
        )

    def forward(self, x: Tensor, causal_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the new states and this block's auxiliary loss."""
        x = x + self.attention(self.attention_norm(x), attn_mask=causal_mask)
        y, logits, expert_ids = self.moe(self.moe_norm(x), return_routing=True)
        return x + y, self.moe.router.loss(logits, expert_ids, balance=self.loss_weight)


class LanguageModel(nn.Layer):
    def __init__(self, balancing: Balancing) -> None:
        super().__init__()
        self.characters = nn.Embedding(VOCABULARY, HIDDEN)
        self.positions = nn.Embedding(LENGTH, HIDDEN)
        self.blocks = nn.LayerList([Block(balancing) for _ in range(BLOCKS)])
        self.head = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, VOCABULARY))
        self.causal_mask = paddle.triu(paddle.full([LENGTH, LENGTH], -1e9), 1)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The cross-entropy of each next one of tokens [B, LENGTH + 1], and the auxiliary loss."""
        x = self.characters(tokens[:, :-1]) + self.positions.weight
        auxiliary = paddle.zeros([])
        for block in self.blocks:
            x, block_loss = block(x, self.causal_mask)
            auxiliary = auxiliary + block_loss
        return nn.functional.cross_entropy(self.head(x), tokens[:, 1:]), auxiliary


def read_text() -> np.ndarray:
    """The language reference that comes with Python, as ASCII codes."""
    words = " ".join(topics.values()).split()
    return np.frombuffer(" ".join(words).encode("ascii", "ignore"), np.uint8).astype(np.int64)


def train(text: np.ndarray, balancing: Balancing, steps: int, seed: int) -> History:
    paddle.seed(seed)
    random = np.random.default_rng(seed)
    model = LanguageModel(balancing)
    routers = [block.moe.router for block in model.blocks]
    optimizer = paddle.optimizer.AdamW(LEARNING_RATE, parameters=model.parameters())
    losses, loads = [], []
    progress = trange(steps, desc=f"{balancing.name:17}")
    for _ in progress:
        starts = random.integers(len(text) - LENGTH, size=(BATCH, 1))
        loss, auxiliary = model(paddle.to_tensor(text[starts + np.arange(LENGTH + 1)]))
        (loss + auxiliary).backward()
        optimizer.step()
        optimizer.clear_grad()

        losses.append(float(loss))
        loads.append([router.expert_load.numpy() for router in routers])
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        if balancing.bias_rate > 0:
            update_selection_bias(model, balancing.bias_rate)  # which also resets the load
        else:
            for router in routers:
                router.reset_load()
    return History(np.array(losses), np.array(loads) / np.mean(loads))


def running_mean(values: np.ndarray) -> list[float]:
    return [values[max(0, i + 1 - SMOOTHING_STEPS) : i + 1].mean() for i in range(len(values))]


def plot(histories: dict[str, History]) -> Figure:
    figure = Figure(figsize=(13, 4), layout="constrained")
    loss, busiest, final = (figure.add_subplot(1, 3, place) for place in (1, 2, 3))
    for name, history in histories.items():
        loss.plot(running_mean(history.losses), label=name)
        busiest.plot(running_mean(history.busiest_load()))
        last_block = history.loads[-SMOOTHING_STEPS:, -1].mean(axis=0)
        final.plot(range(1, EXPERTS + 1), np.sort(last_block)[::-1], marker="o")
    loss.set(title="Training loss", xlabel="step", ylabel="nats per character")
    busiest.set(title="Busiest expert", xlabel="step", ylabel="load / mean load")
    final.set(title="Last block, at the end", xlabel="expert, by load", ylabel="load / mean load")
    loss.legend()
    return figure


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200, help="optimiser steps of each run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("train.png"), help="where to save it")
    parser.add_argument("--overwrite", action="store_true", help="replace the plot if it exists")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be positive, got {args.steps}")
    if args.seed < 0:
        parser.error(f"--seed must not be negative, got {args.seed}")
    if args.plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        parser.error(f"--plot must name an image, such as a .png or .svg file, got {args.plot}")
    if not args.plot.parent.is_dir():
        parser.error(f"the folder {args.plot.parent} does not exist")
    if args.plot.exists() and not args.overwrite:
        parser.error(f"{args.plot} exists: pass --overwrite, or another --plot")
    return args


def main() -> None:
    args = parse_arguments()
    # Experts this small gain little from threads, which on a busy machine wait for each other.
    os.environ.setdefault("PADDLE_MOE_THREADS", "1")
    text = read_text()
    histories = {each.name: train(text, each, args.steps, args.seed) for each in METHODS}
    for name, history in histories.items():
        loss, busiest = running_mean(history.losses)[-1], running_mean(history.busiest_load())[-1]
        print(f"{name}: loss {loss:.3f}, busiest expert {busiest:.2f} times the mean load")
    with args.plot.open("wb" if args.overwrite else "xb") as file:
        plot(histories).savefig(file, format=args.plot.suffix[1:], dpi=120)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
