"""What each model type calls its tensors, and what its config means, as transformers has it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..ops._activations import Activation
from ..ops._arguments import MAX_EXPERTS
from ._config import Config
from ._pieces import Layout, Storage

_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu",
    "gelu_pytorch_tanh": "geglu_tanh",
}


def _sizes(config: Config, width_key: str) -> dict[str, Any]:
    experts = config.integer("num_experts", most=MAX_EXPERTS)
    return {
        "hidden_size": config.integer("hidden_size"),
        "intermediate_size": config.integer(width_key),
        "num_experts": experts,
        "top_k": config.integer("num_experts_per_tok", most=experts),
    }


def _experts(config: Config, width_key: str) -> dict[str, Any]:
    return _sizes(config, width_key) | {"activation": config.choice("hidden_act", _ACTIVATIONS)}


def _shared_width(config: Config, count_key: str) -> int:
    count = 0 if config.get(count_key) is None else config.integer(count_key, least=0)
    return count * config.integer("moe_intermediate_size")


def _mixtral(config: Config) -> dict[str, Any]:
    return _experts(config, "intermediate_size") | {"renormalize": True}


def _olmoe(config: Config) -> dict[str, Any]:
    return _experts(config, "intermediate_size") | {"renormalize": config.flag("norm_topk_prob")}


def _qwen3(config: Config) -> dict[str, Any]:
    renormalize = config.flag("norm_topk_prob")
    return _experts(config, "moe_intermediate_size") | {"renormalize": renormalize}


def _qwen2(config: Config) -> dict[str, Any]:
    width = config.integer("shared_expert_intermediate_size", least=0)
    return _qwen3(config) | {"shared_intermediate_size": width, "shared_gate": width > 0}


def _deepseek(config: Config) -> dict[str, Any]:
    # transformers ignores these three, but the code that DeepSeek ships obeys them.
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    config.require("moe_layer_freq", 1)
    groups = config.integer("n_group")
    if config.integer("num_experts") % groups:
        raise config.error("n_group", "a divisor of the number of experts")
    return _experts(config, "moe_intermediate_size") | {
        "scoring": "sigmoid",
        "selection_bias": True,
        "num_groups": groups,
        "top_groups": config.integer("topk_group", most=groups),
        "renormalize": config.flag("norm_topk_prob"),
        "scale": config.number("routed_scaling_factor"),
        "shared_intermediate_size": _shared_width(config, "n_shared_experts"),
    }


def _ernie(config: Config) -> dict[str, Any]:
    config.require("moe_gate_act", "softmax")
    if config.flag("use_bias"):
        raise config.error("use_bias", "false, because a shared expert has no biases")
    if config.number("moe_norm_min") > 1e-12:
        raise config.error("moe_norm_min", "at most 1e-12, because the weights' sum has no floor")
    return _experts(config, "moe_intermediate_size") | {
        "selection_bias": True,
        "renormalize": True,
        "shared_intermediate_size": _shared_width(config, "moe_num_shared_experts"),
    }


def _gpt_oss(config: Config) -> dict[str, Any]:
    # Like transformers, this does not read hidden_act.
    alpha, limit = config.positive("swiglu_alpha"), config.positive("swiglu_limit")
    activation = Activation("clamped_swiglu", alpha=alpha, limit=limit)
    return _sizes(config, "intermediate_size") | {
        "activation": activation.name if activation == Activation(activation.name) else activation,
        "bias": True,
        "router_bias": True,
        "renormalize": True,
    }


def _all_layers(config: Config, layers: range) -> list[int]:
    return list(layers)


def _qwen_layers(config: Config, layers: range) -> list[int]:
    if config.integer("num_experts", least=0) == 0:
        return []
    step, dense = config.integer("decoder_sparse_step"), set(config.integers("mlp_only_layers"))
    return [i for i in layers if (i + 1) % step == 0 and i not in dense]


def _deepseek_layers(config: Config, layers: range) -> list[int]:
    return list(layers[config.integer("first_k_dense_replace", least=0) :])


def _ernie_layers(config: Config, layers: range) -> list[int]:
    step = config.integer("moe_layer_interval")
    first = config.integer("moe_layer_start_index", least=0)
    last = config.integer("moe_layer_end_index", least=-1)
    return [i for i in layers[first : None if last == -1 else last + 1] if (i + 1) % step == 0]


@dataclass(frozen=True)
class Family:
    arguments: Callable[[Config], dict[str, Any]]  # MoELayer's, without the dtypes
    moe_layers: Callable[[Config, range], list[int]]
    # As published, then as transformers 5 holds it in memory and, on request, saves it.
    layouts: tuple[Layout, ...]
    defaults: Mapping[str, Any]

    def layout_of(self, names: set[str]) -> Layout:
        """The layout that most of a layer's tensor names belong to; the published one on a tie."""
        return max(self.layouts, key=lambda layout: len(names & layout.landmarks()))


def _defaults(layers: int, hidden: int, experts: int, top_k: int, **rest: Any) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "hidden_act": "silu",
        **rest,
    }


_SEPARATE = Layout(Storage.SEPARATE, ("gate_proj", "up_proj", "down_proj"))
_STACKED = Layout(Storage.STACKED, ("experts.gate_up_proj", "experts.down_proj"))
_PLAIN = (_SEPARATE, _STACKED)
_QWEN = tuple(replace(layout, shared="shared_expert") for layout in _PLAIN)
_GRANITE = (
    Layout(
        Storage.STACKED,
        ("input_linear.weight", "output_linear.weight"),
        block="block_sparse_moe.",
        router="router.layer",
    ),
    replace(_STACKED, block="block_sparse_moe.", router="router"),
)
_MIXTRAL = (Layout(Storage.SEPARATE, ("w1", "w3", "w2"), block="block_sparse_moe."), _STACKED)
_ERNIE = tuple(
    replace(layout, selection_bias=f"{owner}.e_score_correction_bias")
    for owner in ("moe_statics", "gate.moe_statics")
    for layout in _PLAIN
)
_GPT_OSS = (replace(_STACKED, storage=Storage.INTERLEAVED, router="router"),)

_QWEN_DEFAULTS = {"decoder_sparse_step": 1, "norm_topk_prob": False}
_DEEPSEEK_DEFAULTS = {"n_shared_experts": 1, "norm_topk_prob": True}

_FAMILIES = {
    "granitemoe": Family(
        _mixtral, _all_layers, _GRANITE, _defaults(32, 4096, 8, 2, intermediate_size=11008)
    ),
    "mixtral": Family(
        _mixtral, _all_layers, _MIXTRAL, _defaults(32, 4096, 8, 2, intermediate_size=14336)
    ),
    "olmoe": Family(
        _olmoe,
        _all_layers,
        _PLAIN,
        _defaults(16, 2048, 64, 8, intermediate_size=2048, norm_topk_prob=False),
    ),
    "qwen3_moe": Family(
        _qwen3,
        _qwen_layers,
        _PLAIN,
        _QWEN_DEFAULTS | _defaults(24, 2048, 128, 8, moe_intermediate_size=768),
    ),
    "qwen2_moe": Family(
        _qwen2,
        _qwen_layers,
        _QWEN,
        _QWEN_DEFAULTS
        | _defaults(24, 2048, 60, 4, moe_intermediate_size=1408)
        | {"shared_expert_intermediate_size": 5632},
    ),
    "qwen3_next": Family(
        _qwen2,
        _qwen_layers,
        _QWEN,
        _QWEN_DEFAULTS
        | _defaults(48, 2048, 512, 10, moe_intermediate_size=512)
        | {"shared_expert_intermediate_size": 512, "norm_topk_prob": True},
    ),
    "deepseek_v3": Family(
        _deepseek,
        _deepseek_layers,
        _PLAIN,
        _DEEPSEEK_DEFAULTS
        | _defaults(61, 7168, 256, 8, moe_intermediate_size=2048, first_k_dense_replace=3)
        | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
    ),
    "glm4_moe": Family(
        _deepseek,
        _deepseek_layers,
        _PLAIN,
        _DEEPSEEK_DEFAULTS
        | _defaults(46, 4096, 128, 8, moe_intermediate_size=1408, first_k_dense_replace=1)
        | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0},
    ),
    "ernie4_5_moe": Family(
        _ernie,
        _ernie_layers,
        _ERNIE,
        _defaults(28, 2560, 64, 6, moe_intermediate_size=1536, moe_num_shared_experts=2)
        | {"moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1}
        | {"moe_norm_min": 1e-12},
    ),
    "gpt_oss": Family(
        _gpt_oss,
        _all_layers,
        _GPT_OSS,
        _defaults(36, 2880, 128, 4, intermediate_size=2880, swiglu_alpha=1.702, swiglu_limit=7.0),
    ),
}


def find_family(config: Config) -> Family:
    return config.choice("model_type", _FAMILIES)
