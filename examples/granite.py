"""Chat with IBM's Granite MoE in Paddle, with paddle_moe's layer in every block.

python examples/granite.py "Why is the sky blue?"
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from huggingface_hub import snapshot_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from safetensors import safe_open
from tokenizers import Tokenizer

from paddle_moe import MoELayer

# isort: split
# Paddle 2.6 must come after zlib, which paddle_moe imports first.
import paddle

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Granite:
    """One sequence at a time. The MoE blocks run in `dtype`, the rest in float32.

    With `format`, the experts are quantised as they are loaded. All weights are frozen.
    """

    def __init__(self, folder: Path, dtype: str, format: str | None = None) -> None:
        self.config = SimpleNamespace(**json.loads((folder / "config.json").read_bytes()))
        if self.config.model_type != "granitemoe":
            raise ValueError(f"expected a granitemoe model, got {self.config.model_type}")
        self.dtype = dtype
        self.moe: list[MoELayer] = []
        for index in range(self.config.num_hidden_layers):
            layer = MoELayer.from_pretrained(folder, index, dtype)
            for parameter in layer.parameters():
                parameter.trainable = False
            self.moe.append(layer.quantize(format) if format else layer)
        self.weights = {}
        for shard in folder.glob("model*.safetensors"):
            with safe_open(shard, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118  It is not a dict.
                    if "block_sparse_moe" not in name:
                        array = file.get_tensor(name).astype(np.float32)
                        self.weights[name.removesuffix(".weight")] = paddle.to_tensor(array)
        self.weights.setdefault("lm_head", self.weights["model.embed_tokens"])

    def linear(self, name: str, x: paddle.Tensor) -> paddle.Tensor:
        return paddle.matmul(x, self.weights[name], transpose_y=True)

    def norm(self, name: str, x: paddle.Tensor) -> paddle.Tensor:
        mean_square = (x * x).mean(-1, keepdim=True)
        return x * paddle.rsqrt(mean_square + self.config.rms_norm_eps) * self.weights[name]

    def rotate(self, x: paddle.Tensor, start: int) -> paddle.Tensor:
        """Rotary position embedding of x [..., tokens, head size]."""
        tokens, size = x.shape[-2:]
        rope = getattr(self.config, "rope_parameters", vars(self.config))  # transformers 5, or 4
        rates = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        angles = paddle.to_tensor(np.outer(np.arange(start, start + tokens), rates), "float32")
        cos, sin = angles.cos(), angles.sin()
        first, second = x.chunk(2, axis=-1)
        return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def attend(self, name: str, x: paddle.Tensor, start: int, cache: dict) -> paddle.Tensor:
        tokens, hidden = x.shape
        groups, size = self.config.num_key_value_heads, hidden // self.config.num_attention_heads
        # [group, head in group, token, size]: a group's query heads share its one key and value.
        q, k, v = (
            self.linear(f"{name}.{part}_proj", x)
            .reshape([tokens, groups, -1, size])
            .transpose([1, 2, 0, 3])
            for part in "qkv"
        )
        q, k = self.rotate(q, start), self.rotate(k, start)
        if name in cache:
            past_k, past_v = cache[name]
            k, v = paddle.concat([past_k, k], axis=2), paddle.concat([past_v, v], axis=2)
        cache[name] = k, v
        scores = paddle.matmul(q, k, transpose_y=True) * self.config.attention_multiplier
        future = paddle.triu(paddle.full([tokens, start + tokens], -np.inf), start + 1)
        mixed = paddle.matmul(paddle.nn.functional.softmax(scores + future), v)
        return self.linear(f"{name}.o_proj", mixed.transpose([2, 0, 1, 3]).reshape(x.shape))

    def states(self, tokens: list[int], start: int, cache: dict) -> paddle.Tensor:
        """The last block's output, [tokens, H].

        `cache` holds the keys and values of the `start` tokens before these, and grows.
        """
        config = self.config
        x = paddle.gather(self.weights["model.embed_tokens"], paddle.to_tensor(tokens))
        x = x * config.embedding_multiplier
        for index, moe in enumerate(self.moe):
            layer = f"model.layers.{index}"
            normed = self.norm(f"{layer}.input_layernorm", x)
            attended = self.attend(f"{layer}.self_attn", normed, start, cache)
            x = x + attended * config.residual_multiplier
            normed = self.norm(f"{layer}.post_attention_layernorm", x)
            x = x + moe(normed.astype(self.dtype)).astype("float32") * config.residual_multiplier
        return x

    def logits(self, states: paddle.Tensor) -> paddle.Tensor:
        return self.linear("lm_head", self.norm("model.norm", states)) / self.config.logits_scaling

    def generate(self, tokens: list[int], steps: int) -> Iterator[int]:
        """Greedy, until the end-of-text token or for `steps` tokens."""
        cache: dict = {}
        start = 0
        for _ in range(steps):
            best = int(self.logits(self.states(tokens, start, cache)[-1:]).argmax())
            if best == self.config.eos_token_id:
                return
            yield best
            start, tokens = start + len(tokens), [best]


def find_model(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.safetensors"]))


def load_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # From tokenizers 1.0 on, only a compiled one encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def read_text(parser: argparse.ArgumentParser, path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {path} as UTF-8 text: {error}")


def chat_prompt(folder: Path, question: str) -> str:
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text("utf-8")
    else:
        template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        messages=[{"role": "user", "content": question}],
        add_generation_prompt=True,
        strftime_now=time.strftime,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="What is a mixture of experts?")
    parser.add_argument("--steps", type=int, default=100, help="the most tokens to generate")
    parser.add_argument("--model", default=MODEL, help="a folder or a Hugging Face name")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    args = parser.parse_args()

    folder = find_model(args.model)
    model = Granite(folder, args.dtype)
    tokenizer = load_tokenizer(folder)
    prompt = tokenizer.encode(chat_prompt(folder, args.prompt)).ids
    pending: list[int] = []
    for token in model.generate(prompt, args.steps):
        pending.append(token)
        text = tokenizer.decode(pending)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # a character may span tokens
            print(text, end="", flush=True)
            pending.clear()
    print()


if __name__ == "__main__":
    main()
