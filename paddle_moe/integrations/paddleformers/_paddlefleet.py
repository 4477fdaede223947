"""Lets PaddleFormers' models be imported where PaddleFleet is not installed.

The Qwen, DeepSeek and GLM modules import it, even for the classes that use none of it.
"""

from __future__ import annotations

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

_PROVIDER, _OPS = "paddleformers.transformers.gpt_provider", "paddlefleet_ops"
_OPS_USER, _DEEP_EP = "paddleformers.transformers.fused_a2a", f"{_OPS}.deep_ep"


class GPTModelProvider:
    """The base of the classes that build a model on PaddleFleet."""

    transform_rules: dict[str, str] = {}

    @classmethod
    def from_config(cls, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise ImportError(
            "this model is built on PaddleFleet, which is not installed. For Qwen and GLM, build "
            "it with PaddleFormers' class that ends in ForCausalLMDeprecated",
            name="paddlefleet",
        )


class Buffer:
    """DeepEP's exchange. Expert-parallel blocks demand it, but do not use it once patched."""

    @staticmethod
    def get_dispatch_config(_ranks: int) -> NoReturn:
        raise ImportError(
            "this expert-parallel block needs PaddleFleet's DeepEP, which is not installed. "
            "Call paddle_moe's patch(model) to run it without",
            name=_DEEP_EP,
        )


_CONTENTS: dict[str, dict[str, Any]] = {
    _PROVIDER: {"GPTModelProvider": GPTModelProvider},
    _OPS: {"is_deep_ep_available": lambda: True, "__path__": []},
    _DEEP_EP: {"Buffer": Buffer},
}


class _StandIns(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Until PaddleFormers needs the ops, other libraries still see that they are missing.
        lacks_ops = name == _OPS and _OPS_USER in sys.modules and not PathFinder.find_spec(name)
        lacks_deep_ep = name == _DEEP_EP and sys.modules[_OPS].__loader__ is self
        return ModuleSpec(name, self) if name == _PROVIDER or lacks_ops or lacks_deep_ep else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_CONTENTS[module.__name__])


def is_installed(package: str) -> bool:
    """`find_spec` raises for a module that a program has put into `sys.modules` by hand."""
    return package in sys.modules or find_spec(package) is not None


def stand_in_if_missing() -> None:
    """Imports nothing, and changes only imports that would have failed."""
    if is_installed("paddleformers") and not is_installed("paddlefleet"):
        sys.meta_path.insert(0, _StandIns())
