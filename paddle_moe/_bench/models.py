"""The models that the command takes: by name, by shape, or by a checkpoint's config.json."""

from __future__ import annotations

import inspect
import os
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints._config import Config
from ..checkpoints._families import find_family
from ..checkpoints._files import Folder
from ..checkpoints._quantized import declared_quantization
from ..layers import MoELayer
from ..ops._arguments import MAX_CHOICES, MAX_EXPERTS, positive_int
from .cases import Shape

MODELS = {
    "granite-1b": Shape(1024, 512, 32, 8),
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "ernie-21b": Shape(2560, 1536, 64, 6),
    "qwen3-next": Shape(2048, 512, 512, 10),
    "mixtral": Shape(4096, 14336, 8, 2),
    "deepseek-v3": Shape(7168, 2048, 256, 8),
    "fine-7b": Shape(1536, 256, 128, 8),
}
_SIZES = "hidden_size", "intermediate_size", "num_experts", "top_k"


class Model(NamedTuple):
    shape: Shape
    unapplied: dict[str, Any]  # a checkpoint's settings that differ from what is timed


def find_model(text: str, dtype: str, shared_width: int) -> Model:
    """A name or a shape comes before a path that is spelt alike."""
    if shape := parse_shape(text):
        return Model(shape, {})
    path = Path(os.path.expanduser(text))
    if not text or not path.exists():
        raise ValueError(
            f"{text!r} is neither H,I,E,K nor one of {', '.join(MODELS)}, and there is no "
            "checkpoint's folder or config.json of that name"
        )
    if path.is_dir():
        path = Folder(path).fetch("config.json")
    elif path.suffix.lower() != ".json":  # or a file of weights would be read whole
        raise ValueError(f"{path} is not a .json file: give the checkpoint's folder or config.json")
    return _from_config(Config(path), dtype, shared_width)


def parse_shape(text: str) -> Shape | None:
    """A model's name, or H,I,E,K. Anything else gives None."""
    if text.lower() in MODELS:
        return MODELS[text.lower()]
    try:
        shape = Shape(*map(int, text.lower().replace("x", ",").split(",")))
    except (TypeError, ValueError):
        return None
    positive_int("H", shape.hidden)
    positive_int("I", shape.inner)
    positive_int("E", shape.experts, MAX_EXPERTS)
    positive_int("K", shape.top_k, min(shape.experts, MAX_CHOICES))
    return shape


def _from_config(config: Config, dtype: str, shared_width: int) -> Model:
    family = find_family(config)
    arguments = family.arguments(config)
    shape = Shape(*(arguments.pop(name) for name in _SIZES))
    config.integer("num_experts_per_tok", most=MAX_CHOICES)

    defaults = {name: each.default for name, each in inspect.signature(MoELayer).parameters.items()}
    timed = defaults | dict(renormalize=True, shared_intermediate_size=shared_width, dtype=dtype)
    settings = defaults | arguments
    settings["dtype"] = config.get("dtype") or config.get("torch_dtype") or dtype
    unapplied = {name: value for name, value in settings.items() if value != timed[name]}
    if quantization := _quantization(config):
        unapplied["quantization"] = quantization
    return Model(shape, unapplied)


def _quantization(config: Config) -> str | None:
    try:
        declared = declared_quantization(config)
    except ValueError:  # No weight is read, so the shape can still be timed.
        return "a method that paddle_moe does not read"
    return declared.name if declared else None


def note_on_unapplied(name: str, model: Model) -> str:
    settings = ", ".join(f"{key}={value!r}" for key, value in model.unapplied.items())
    return (
        f"{name} gives only the shape {','.join(map(str, model.shape))}. These settings of its "
        f"config are not applied: {settings}. The benchmark times SwiGLU experts behind a "
        "renormalised softmax router, as --dtype, --format and --shared-expert say."
    )
