"""What each family's config means for the layer, and which of its layers have experts."""

from __future__ import annotations

from typing import Any

from ..ops._activations import Activation
from ..ops._arguments import MAX_EXPERTS
from ._config import Config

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


def mixtral(config: Config) -> dict[str, Any]:
    return _experts(config, "intermediate_size") | {"renormalize": True}


def olmoe(config: Config) -> dict[str, Any]:
    return _experts(config, "intermediate_size") | {"renormalize": config.flag("norm_topk_prob")}


def qwen3(config: Config) -> dict[str, Any]:
    renormalize = config.flag("norm_topk_prob")
    return _experts(config, "moe_intermediate_size") | {"renormalize": renormalize}


def _gated_shared_expert(config: Config) -> dict[str, Any]:
    width = config.integer("shared_expert_intermediate_size", least=0)
    return {"shared_intermediate_size": width, "shared_gate": width > 0}


def qwen2(config: Config) -> dict[str, Any]:
    return qwen3(config) | _gated_shared_expert(config)


def qwen3_vl(config: Config) -> dict[str, Any]:
    return _experts(config, "moe_intermediate_size") | {"renormalize": True}


def qwen3_5(config: Config) -> dict[str, Any]:
    return qwen3_vl(config) | _gated_shared_expert(config)


def granite_hybrid(config: Config) -> dict[str, Any]:
    return mixtral(config) | {
        "shared_intermediate_size": config.integer("shared_intermediate_size", least=0)
    }


def minimax(config: Config) -> dict[str, Any]:
    return mixtral(config) | {"scoring": "sigmoid", "selection_bias": True}


def hunyuan(config: Config) -> dict[str, Any]:
    config.narrow(
        "num_experts", "num_experts_per_tok", "moe_intermediate_size", "num_shared_expert"
    )
    # transformers reads none of these three, which in Tencent's configs agree with it.
    width = (
        "intermediate_size"
        if config.get("moe_intermediate_size") is None
        else "moe_intermediate_size"
    )
    shared = (
        1 if config.get("num_shared_expert") is None else config.integer("num_shared_expert", 0)
    )
    shared *= config.get("use_mixed_mlp_moe") is not False
    return _experts(config, width) | {
        "renormalize": True,
        "shared_intermediate_size": shared * config.integer("intermediate_size"),
    }


def llama4(config: Config) -> dict[str, Any]:
    return _experts(config, "intermediate_size") | {
        "scoring": "sigmoid",
        "weight_on_input": True,
        "shared_intermediate_size": config.integer("intermediate_size"),
    }


def _groups(config: Config) -> dict[str, Any]:
    groups = config.integer("n_group")
    if config.integer("num_experts") % groups:
        raise config.error("n_group", "a divisor of the number of experts")
    return {"num_groups": groups, "top_groups": config.integer("topk_group", most=groups)}


def _deepseek_experts(config: Config) -> dict[str, Any]:
    return _experts(config, "moe_intermediate_size") | {
        "scale": config.number("routed_scaling_factor"),
        "shared_intermediate_size": _shared_width(config, "n_shared_experts"),
    }


def deepseek_v2(config: Config) -> dict[str, Any]:
    config.require("moe_layer_freq", 1)
    config.require("norm_topk_prob", False)  # transformers and DeepSeek's code disagree on it.
    if config.choice("topk_method", {"greedy": False, "group_limited_greedy": True}):
        return _deepseek_experts(config) | _groups(config) | {"group_score": "max"}
    config.get("n_group"), config.get("topk_group")  # They have no effect on a greedy choice.
    return _deepseek_experts(config)


def deepseek_v4(config: Config) -> dict[str, Any]:
    config.require("topk_method", "noaux_tc")
    config.require("hidden_act", "silu")
    config.require("norm_topk_prob", True)
    if (kinds := config.names("mlp_layer_types")) is None:
        is_hashed = config.layer < min(
            config.integer("num_hash_layers", 0), config.integer("num_hidden_layers")
        )
    else:
        is_hashed = kinds[config.layer :][:1] == ["hash_moe"]
    scorings = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid", "softmax": "softmax"}
    return _deepseek_experts(config) | {
        "activation": Activation("swiglu_limit_before", limit=config.positive("swiglu_limit")),
        "scoring": config.choice("scoring_func", scorings),
        "renormalize": True,
        "selection_bias": not is_hashed,
        "hash_vocab_size": config.integer("vocab_size") if is_hashed else 0,
    }


def nemotron(config: Config) -> dict[str, Any]:
    if config.get("moe_latent_size") is not None:
        raise config.error("moe_latent_size", "null, because the layer has no latent projections")
    ungated = {"relu2": "relu2", "relu": "relu", "silu": "silu", "gelu": "gelu"}
    return (
        _sizes(config, "moe_intermediate_size")
        | _deepseek_routing(config)
        | {
            "activation": config.choice("mlp_hidden_act", ungated),
            "shared_intermediate_size": config.integer(
                "moe_shared_expert_intermediate_size", least=0
            ),
        }
    )


def deepseek(config: Config) -> dict[str, Any]:
    return _deepseek_routing(config) | _deepseek_experts(config)


def _deepseek_routing(config: Config) -> dict[str, Any]:
    # transformers ignores these three, but the code that DeepSeek ships obeys them.
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    config.require("moe_layer_freq", 1)
    return _groups(config) | {
        "scoring": "sigmoid",
        "selection_bias": True,
        "renormalize": config.flag("norm_topk_prob"),
        "scale": config.number("routed_scaling_factor"),
    }


def ernie(config: Config) -> dict[str, Any]:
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


def gpt_oss(config: Config) -> dict[str, Any]:
    # Like transformers, this does not read hidden_act.
    alpha, limit = config.positive("swiglu_alpha"), config.positive("swiglu_limit")
    activation = Activation("clamped_swiglu", alpha=alpha, limit=limit)
    return _sizes(config, "intermediate_size") | {
        "activation": activation.name if activation == Activation(activation.name) else activation,
        "bias": True,
        "router_bias": True,
        "renormalize": True,
    }


def all_layers(config: Config, layers: range) -> list[int]:
    return list(layers)


def qwen_layers(config: Config, layers: range) -> list[int]:
    if config.integer("num_experts", least=0) == 0:
        return []
    step, dense = config.integer("decoder_sparse_step"), set(config.integers("mlp_only_layers"))
    return [i for i in layers if (i + 1) % step == 0 and i not in dense]


def deepseek_layers(config: Config, layers: range) -> list[int]:
    return list(layers[config.integer("first_k_dense_replace", least=0) :])


def ernie_layers(config: Config, layers: range) -> list[int]:
    step = config.integer("moe_layer_interval")
    first = config.integer("moe_layer_start_index", least=0)
    last = config.integer("moe_layer_end_index", least=-1)
    return [i for i in layers[first : None if last == -1 else last + 1] if (i + 1) % step == 0]


def listed_layers(config: Config, layers: range) -> list[int]:
    if (kinds := config.names("mlp_layer_types")) is None:
        return deepseek_layers(config, layers)
    return [i for i in layers[: len(kinds)] if kinds[i] == "sparse"]


def layers_if_experts(config: Config, layers: range) -> list[int]:
    return list(layers) if config.integer("num_experts", least=0) else []


def hunyuan_layers(config: Config, layers: range) -> list[int]:
    key = "moe_layer_num_skipped"
    return list(layers[config.integer(key) if config.get(key) else 0 :])


def llama4_layers(config: Config, layers: range) -> list[int]:
    if config.get("moe_layers") is not None:
        return sorted(set(layers) & set(config.integers("moe_layers")))
    step = config.integer("interleave_moe_layer_step")
    return list(layers[step - 1 :: step])


def nemotron_kinds(config: Config) -> list[str]:
    """What each layer is. Older configs spell that as letters, where E stands for experts."""
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        return ["moe" if letter == "E" else letter for letter in pattern]
    if not (kinds := config.names("layers_block_type")):
        raise config.error("layers_block_type", "a list of names")
    return kinds


def nemotron_layers(config: Config, layers: range) -> list[int]:
    return [i for i, kind in enumerate(nemotron_kinds(config)) if kind == "moe"]
