"""Exports a small model with an MoE layer, and runs it in `paddle.inference` in another process.

    python examples/export.py save exported --format int8
    python examples/export.py run exported

Both print the size of the results for the same inputs.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np

import paddle_moe  # isort: skip  (it must come before Paddle 2.6.2 on Python 3.12)
import paddle
from paddle import inference

HIDDEN = 256


class Block(paddle.nn.Layer):
    def __init__(self, format: str | None) -> None:
        super().__init__()
        # bf12 is made from bfloat16 weights. Like the other formats, it then takes float32 tokens.
        dtype = "bfloat16" if format == "bf12" else "float32"
        moe = paddle_moe.MoELayer(HIDDEN, 128, 16, 2, dtype, shared_intermediate_size=128)
        self.moe = moe.quantize(format).to(dtype="float32") if format else moe

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return x + self.moe(x)


def report(model: Callable[[paddle.Tensor], paddle.Tensor]) -> None:
    random = np.random.default_rng(0)
    for tokens in (1, 7, 300):
        y = model(paddle.to_tensor(random.standard_normal((tokens, HIDDEN), np.float32)))
        print(f"{tokens} tokens: |y| = {np.linalg.norm(y.numpy()):.4f}")


def save(folder: Path, format: str | None) -> None:
    model = Block(format)
    model.eval()
    report(model)
    any_tokens = paddle.static.InputSpec([None, HIDDEN], "float32", "x")
    paddle.jit.save(model, str(folder / "model"), input_spec=[any_tokens])


def run(program: Path) -> None:
    paddle_moe.load_ops()  # before the predictor reads the program
    config = inference.Config(str(program), str(program.with_suffix(".pdiparams")))
    if paddle.get_device().startswith("gpu"):
        config.enable_use_gpu(256, 0)
    predictor = inference.create_predictor(config)
    report(lambda x: predictor.run([x])[0])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["save", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--format", help="quantise to this format, such as int8, before saving")
    arguments = parser.parse_args()
    folder = arguments.folder
    # Paddle 3 writes the first kind of program, and 2.6 the second.
    programs = [*folder.glob("model.json"), *folder.glob("model.pdmodel")]
    if arguments.action == "save":
        if folder.exists():
            parser.error(f"{folder} already exists")
        save(folder, arguments.format)
    elif programs:
        run(programs[0])
    else:
        parser.error(f"{folder} holds no exported model: run `save` first")


if __name__ == "__main__":
    main()
