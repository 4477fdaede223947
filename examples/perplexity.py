"""Granite's perplexity on a text, with its experts unquantised and in each quantised format.

python examples/perplexity.py

alice.txt is chapters I and II of Lewis Carroll's Alice's Adventures in Wonderland (1865), which is
in the public domain. It comes from the Canterbury Corpus's alice29.txt, with its lines unwrapped,
its opening quotes straightened and its rows of asterisks removed.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from granite import MODEL, Granite, find_model, load_tokenizer, read_text

from paddle_moe import MoELayer

# isort: split
import paddle

FORMATS = ["fp8", "int8", "int4", "mxfp4", "bf12"]
VARIANTS = ["int4_g64", "int4_g32", "int4_g128_zp", "int4_g64_zp", "int4_g32_zp"]
VARIANTS += ["fp8_per_output", "fp8_ue8m0"]


def predict(model: Granite, tokens: list[int], window: int) -> tuple[np.ndarray, np.ndarray]:
    """The loss of each token but the first, and the model's own best guess at it.

    The text is cut into windows that do not overlap, and each starts with no context.
    """
    losses, guesses = [], []
    for start in range(0, len(tokens) - 1, window):
        piece = tokens[start : start + window + 1]
        logits = model.logits(model.states(piece[:-1], 0, {}))
        targets = paddle.to_tensor(piece[1:])
        losses.append(paddle.nn.functional.cross_entropy(logits, targets, reduction="none").numpy())
        guesses.append(logits.argmax(-1).numpy())
    return np.concatenate(losses).ravel().astype(np.float64), np.concatenate(guesses)


def in_bf12(folder: Path, count: int, dtype: str) -> tuple[list[MoELayer], float]:
    """The layers with bf12 experts, and the share of their weights that this changes.

    bf12 is made from bfloat16, in which Granite is published. The rest of a layer gets `dtype`.
    """
    layers, changed, total = [], 0, 0
    for index in range(count):
        layer = MoELayer.from_pretrained(folder, index, "bfloat16")
        small = layer.quantize("bf12")
        for name in ("w_in", "w_out"):
            before = getattr(layer.experts, name).numpy()
            after = getattr(small.experts, name).dequantize("bfloat16").numpy()
            changed, total = changed + int(np.count_nonzero(before != after)), total + before.size
        layers.append(small.to(dtype=dtype))
    return layers, changed / total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("alice.txt"))
    parser.add_argument("--window", type=int, default=1024, help="tokens in a forward pass")
    parser.add_argument("--model", default=MODEL, help="a folder or a Hugging Face name")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS + VARIANTS, default=FORMATS)
    args = parser.parse_args()
    if args.window < 1:
        parser.error(f"--window must be at least 1, got {args.window}")
    text = read_text(parser, args.text)

    folder = find_model(args.model)
    tokens = load_tokenizer(folder).encode(text).ids
    if len(tokens) < 2:
        parser.error(f"{args.text} must hold at least 2 tokens, got {len(tokens)}")
    model = Granite(folder, args.dtype)
    unquantized = model.moe
    print(f"{len(tokens) - 1} predictions, in windows of {args.window}")
    print(f"{'experts':<16}{'perplexity':>12}{'same best token':>18}")
    losses, first_guesses = predict(model, tokens, args.window)
    print(f"{args.dtype:<16}{np.exp(losses.mean()):>12.3f}", flush=True)
    for format in args.formats:
        note = ""
        if format != "bf12":
            model.moe = [layer.quantize(format) for layer in unquantized]
        elif args.dtype == "float16":
            print(f"{format:<16}is not for float16")
            continue
        else:
            model.moe, changed = in_bf12(folder, len(unquantized), args.dtype)
            note = f"  ({changed:.4%} of the weights change)"
        losses, guesses = predict(model, tokens, args.window)
        same = np.mean(guesses == first_guesses)
        print(f"{format:<16}{np.exp(losses.mean()):>12.3f}{same:>18.1%}{note}", flush=True)


if __name__ == "__main__":
    main()
