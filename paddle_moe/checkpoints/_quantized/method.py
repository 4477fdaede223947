"""What every method of quantisation has, and how its settings are checked."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol

from .._pieces import Matrix, Piece
from .._tensors import Tensors


class Method(Protocol):
    name: str  # for messages

    @property
    def suffixes(self) -> tuple[str, ...]:
        """Of the tensors that mark it."""

    def format_of(self, tensors: Tensors, matrix: Matrix) -> str | None:
        """Our format for this matrix, or None if it is stored unquantised."""

    def pieces(self, tensors: Tensors, matrix: Matrix, format: str) -> Iterable[Piece]: ...


def refusal(method: object, evidence: str) -> ValueError:
    return ValueError(
        f"the checkpoint is quantised with {method} (see {evidence}); only these can be read: "
        "float32, float16, bfloat16, FP8 in blocks or for each output, MXFP4, and int4 in groups "
        "of 32, 64 or 128 from GPTQ, AWQ or compressed-tensors"
    )


class Settings:
    """One object of `quantization_config`. It remembers which keys have been asked for."""

    def __init__(self, label: str, stored: Any, evidence: str) -> None:
        self._label, self._evidence = label, evidence
        self._asked = {"quant_method"}
        if not isinstance(stored, Mapping):
            raise refusal(f"{label}, which is {json.dumps(stored)}", evidence)
        self._stored = stored

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return default if self._stored.get(key) is None else self._stored[key]

    def nested(self, label: str, stored: Any) -> Settings:
        return Settings(f"{self._label} {label}", stored, self._evidence)

    def one_of(self, key: str, *supported: Any, default: Any = None) -> Any:
        value = self.get(key, default)
        value = value.lower() if isinstance(value, str) else value
        if value not in supported:
            wanted = " or ".join(map(json.dumps, supported))
            raise self.refusal(f"whose {key} is {json.dumps(value)}, not {wanted}")
        return value

    def refuse_the_rest(self, harmless: Collection[str]) -> None:
        """Any key that is set, and that we do not know, may change what the tensors mean."""
        for key, value in self._stored.items():
            if value and key not in self._asked and key not in harmless:
                raise self.refusal(f"whose {key} is {json.dumps(value)}, which we do not read")

    def refusal(self, detail: str) -> ValueError:
        return refusal(f"{self._label} {detail}", self._evidence)
