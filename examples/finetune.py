"""Fine-tunes Granite's experts with QLoRA, and saves a checkpoint that transformers loads.

python examples/finetune.py granite-alice

The experts stay quantised and frozen, and only their adapters train. The end of the text is held
out. The checkpoint has the adapters merged into the original, unquantised experts.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import numpy as np
from granite import MODEL, Granite, find_model, load_tokenizer, read_text
from perplexity import FORMATS, VARIANTS, predict
from tqdm import tqdm

from paddle_moe import MoELayer
from paddle_moe.checkpoints import save_layers

# isort: split
import paddle

ALPHA_PER_RANK = 2


def train(model: Granite, tokens: list[int], args: argparse.Namespace) -> None:
    """Each step takes one window, in a random order. None repeats until all have been used."""
    for layer in model.moe:
        layer.add_lora(rank=args.rank, alpha=ALPHA_PER_RANK * args.rank)
        layer.train()
    adapters = [each for layer in model.moe for each in layer.parameters() if each.trainable]
    rate = paddle.optimizer.lr.PolynomialDecay(args.learning_rate, args.steps, end_lr=0.0)
    optimizer = paddle.optimizer.Adam(rate, parameters=adapters)
    starts = np.random.default_rng(args.seed).permutation(
        range(0, len(tokens) - args.window, args.window)
    )
    progress = tqdm(np.resize(starts, args.steps), desc="training", unit="step")
    for start in progress:
        window = tokens[start : start + args.window + 1]
        logits = model.logits(model.states(window[:-1], 0, {}))
        loss = paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(window[1:]))
        if not math.isfinite(float(loss)):
            raise SystemExit(f"the loss is {float(loss)}: try a lower --learning-rate")
        loss.backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        rate.step()
        progress.set_postfix(loss=f"{float(loss):.3f}", refresh=False)


def save(model: Granite, source: Path, destination: Path, rank: int) -> None:
    merged = {}
    for index, trained in enumerate(tqdm(model.moe, desc="merging", unit="block")):
        merged[index] = layer = MoELayer.from_pretrained(source, index, "float32")
        layer.add_lora(rank=rank, alpha=ALPHA_PER_RANK * rank)
        layer.set_lora_state_dict(trained.lora_state_dict())
        layer.merge_lora()
    save_layers(merged, source, destination)


@paddle.no_grad()
def report(label: str, model: Granite, tokens: list[int], window: int) -> None:
    print(f"held-out loss {label}: {predict(model, tokens, window)[0].mean():.4f}", flush=True)


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="a new folder for the checkpoint")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("alice.txt"))
    parser.add_argument("--model", default=MODEL, help="a folder or a Hugging Face name")
    formats = [each for each in FORMATS + VARIANTS if each != "bf12"]  # It needs bfloat16.
    parser.add_argument("--format", default="int4_g32", choices=formats, help="of the experts")
    parser.add_argument("--rank", type=int, default=8, help="of the adapters")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--window", type=int, default=256, help="tokens in a step")
    parser.add_argument(
        "--held-out", type=int, default=512, help="tokens that are never trained on"
    )
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="at the first step")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def check_arguments(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    for name, least in {"rank": 1, "steps": 1, "window": 1, "held_out": 2, "seed": 0}.items():
        if (value := getattr(args, name)) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}, got {value}")
    if not 0 < args.learning_rate < math.inf:
        parser.error(f"--learning-rate must be positive and finite, got {args.learning_rate}")
    # Saving would refuse it too, but only after all the training.
    if args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir())):
        parser.error(f"{args.output} exists: name a new folder")
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {args.output}: {error}")


def main() -> None:
    parser = new_parser()
    args = parser.parse_args()
    check_arguments(parser, args)
    text = read_text(parser, args.text)
    folder = find_model(args.model)
    tokens = load_tokenizer(folder).encode(text).ids
    if len(tokens) <= args.held_out + args.window:
        parser.error(
            f"{args.text} must hold more tokens than --held-out and --window together, "
            f"{args.held_out + args.window}, got {len(tokens)}"
        )
    training, held_out = tokens[: -args.held_out], tokens[-args.held_out :]

    paddle.seed(args.seed)
    print(f"loading {args.model}, with its experts in {args.format}", flush=True)
    model = Granite(folder, "float32", args.format)
    report("before", model, held_out, args.window)
    train(model, training, args)
    report("after", model, held_out, args.window)
    save(model, folder, args.output, args.rank)
    del model  # One model in memory at a time.
    print(f"saved {args.output}", flush=True)
    report("of the saved checkpoint", Granite(args.output, "float32"), held_out, args.window)


if __name__ == "__main__":
    main()
