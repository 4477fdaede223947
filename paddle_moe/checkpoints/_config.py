"""Checked values from config.json."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..ops._arguments import FLOAT32_MAX, INT32_MAX
from ._files import read_json_object

# These differ by family, and within one by the version of transformers that wrote the file.
_SPELLINGS = {
    "num_experts": ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("num_experts_per_tok", "moe_k", "moe_topk"),
    "num_nextn_predict_layers": ("num_nextn_predict_layers", "mtp_num_hidden_layers"),
    "layers_block_type": ("layers_block_type", "layer_types"),
}
# A multimodal model has its text's settings in `text_config`, but may have these outside it.
_OUTER_KEYS = "quantization_config", "compression_config", "quantization", "dtype", "torch_dtype"


class Config:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.defaults: Mapping[str, Any] = {}
        self.layer = 0
        self._asked: set[str] = set()
        self._stored = outer = read_json_object(path)
        self.outer_type = outer.get("model_type")
        if isinstance(text := outer.get("text_config"), dict):
            inherited = {
                key: outer[key] for key in _OUTER_KEYS if key in outer and not text.get(key)
            }
            self._stored = {"model_type": self.outer_type, **text, **inherited}

    def of_layer(self, index: int) -> Config:
        config = copy.copy(self)
        config.layer, config._stored = index, dict(self._stored)
        return config

    def narrow(self, *keys: str) -> None:
        """Each of these keys may be a list with a value for each layer."""
        for key in map(self._spelling, keys):
            if isinstance(values := self._stored.get(key), list):
                if self.layer >= len(values):
                    raise self.error(key, f"a list with a value for layer {self.layer}")
                self._stored[key] = values[self.layer]

    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self._stored.items() if key not in self._asked}

    def get(self, key: str) -> Any:
        self._asked.add(spelling := self._spelling(key))
        return self._stored.get(spelling, self.defaults.get(key))

    def integer(self, key: str, least: int = 1, most: int = INT32_MAX) -> int:
        value = self.get(key)
        if type(value) is not int or not least <= value <= most:
            only_least = most == INT32_MAX and not (type(value) is int and value > most)
            bounds = f"of at least {least}" if only_least else f"from {least} to {most}"
            raise self.error(key, f"an integer {bounds}")
        return value

    def integers(self, key: str) -> list[int]:
        values = self.get(key)
        if values is None:
            return []
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise self.error(key, "a list of integers")
        return values

    def names(self, key: str) -> list[str] | None:
        values = self.get(key)
        if values is not None and not (
            isinstance(values, list) and all(isinstance(each, str) for each in values)
        ):
            raise self.error(key, "a list of names")
        return values

    def number(self, key: str) -> float:
        value = self.get(key)
        if type(value) not in (int, float) or not abs(value) <= FLOAT32_MAX:
            raise self.error(key, "a finite number that float32 can hold")
        return float(value)

    def positive(self, key: str) -> float:
        if (value := self.number(key)) <= 0:
            raise self.error(key, "positive")
        return value

    def flag(self, key: str) -> bool:
        value = self.get(key)
        if value not in (True, False, None):
            raise self.error(key, "true or false")
        return bool(value)

    def choice(self, key: str, choices: Mapping[str, Any]) -> Any:
        value = self.get(key)
        if not isinstance(value, str) or value not in choices:
            raise self.error(key, f"one of {', '.join(sorted(choices))}")
        return choices[value]

    def require(self, key: str, supported: Any) -> None:
        """Refuses an option that the layer cannot honour, unless it is absent."""
        self._asked.add(key)
        if self._stored.get(key, supported) != supported:
            raise self.error(key, f"{json.dumps(supported)}, the only value supported")

    def error(self, key: str, expected: str) -> ValueError:
        spelling = self._spelling(key)
        found = f"got {json.dumps(self.get(key))}"
        if spelling not in self._stored:
            found = f"{found} by default" if key in self.defaults else "but it is missing"
        return ValueError(f"{self.path}: {spelling} must be {expected}, {found}")

    def _spelling(self, key: str) -> str:
        present = [name for name in _SPELLINGS.get(key, ()) if name in self._stored]
        if any(self._stored[name] != self._stored[present[0]] for name in present[1:]):
            values = " and ".join(f"{name} = {self._stored[name]}" for name in present)
            raise ValueError(f"{self.path}: {values} are one setting, but disagree")
        return present[0] if present else key
