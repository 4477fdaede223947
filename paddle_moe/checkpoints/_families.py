"""The model types that we read. Their defaults are those of transformers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from . import _layouts as layouts
from . import _options as options
from ._config import Config
from ._layouts import Layout


@dataclass(frozen=True)
class Family:
    arguments: Callable[[Config], dict[str, Any]]  # MoELayer's, without the dtypes
    moe_layers: Callable[[Config, range], list[int]]
    layouts: tuple[Layout, ...]
    defaults: Mapping[str, Any]
    layer_kinds: Callable[[Config], list[str]] | None = None  # if these count the layers
    usual_mtp_layers: int = 0  # if the config does not say
    layers_per_prediction: int = 1

    def layer_count(self, config: Config, most: int) -> int:
        if self.layer_kinds:
            return len(self.layer_kinds(config))
        return config.integer("num_hidden_layers", most=most)

    def mtp_layers(self, config: Config) -> int:
        """Those for multi-token prediction, which follow the others."""
        key = "num_nextn_predict_layers"
        count = self.usual_mtp_layers if config.get(key) is None else config.integer(key, least=0)
        return count * self.layers_per_prediction


def _defaults(
    layers: int, hidden: int, experts: int, top_k: int | None, **rest: Any
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "hidden_act": "silu",
        **rest,
    }


def _like_deepseek(
    sizes: tuple[int, int, int, int], width: int, dense: int, groups: tuple[int, int], scale: float
) -> Family:
    routing: dict[str, Any] = {
        "n_group": groups[0],
        "topk_group": groups[1],
        "routed_scaling_factor": scale,
    }
    defaults = _defaults(
        *sizes, moe_intermediate_size=width, first_k_dense_replace=dense, **routing
    )
    defaults |= {"n_shared_experts": 1, "norm_topk_prob": True}
    return Family(options.deepseek, options.listed_layers, layouts.PLAIN, defaults)


_QWEN_DEFAULTS = {"decoder_sparse_step": 1, "norm_topk_prob": False}

_FAMILIES = {
    "granitemoe": Family(
        options.mixtral,
        options.all_layers,
        layouts.GRANITE,
        _defaults(32, 4096, 8, 2, intermediate_size=11008),
    ),
    "mixtral": Family(
        options.mixtral,
        options.all_layers,
        layouts.MIXTRAL,
        _defaults(32, 4096, 8, 2, intermediate_size=14336),
    ),
    "olmoe": Family(
        options.olmoe,
        options.all_layers,
        layouts.PLAIN,
        _defaults(16, 2048, 64, 8, intermediate_size=2048, norm_topk_prob=False),
    ),
    "qwen3_moe": Family(
        options.qwen3,
        options.qwen_layers,
        layouts.PLAIN,
        _QWEN_DEFAULTS | _defaults(24, 2048, 128, 8, moe_intermediate_size=768),
    ),
    "qwen2_moe": Family(
        options.qwen2,
        options.qwen_layers,
        layouts.QWEN,
        _QWEN_DEFAULTS
        | _defaults(24, 2048, 60, 4, moe_intermediate_size=1408)
        | {"shared_expert_intermediate_size": 5632},
    ),
    "qwen3_next": Family(
        options.qwen2,
        options.qwen_layers,
        layouts.QWEN,
        _QWEN_DEFAULTS
        | _defaults(48, 2048, 512, 10, moe_intermediate_size=512)
        | {"shared_expert_intermediate_size": 512, "norm_topk_prob": True},
        usual_mtp_layers=1,
    ),
    "qwen3_vl_moe": Family(
        options.qwen3_vl,
        options.qwen_layers,
        layouts.QWEN_EITHER_WAY,
        _defaults(24, 2048, 60, 4, moe_intermediate_size=1408, decoder_sparse_step=1),
    ),
    "qwen3_5_moe": Family(
        options.qwen3_5,
        options.all_layers,
        layouts.QWEN_EITHER_WAY,
        _defaults(40, 2048, 256, 8, moe_intermediate_size=512, shared_expert_intermediate_size=512),
    ),
    "deepseek_v2": Family(
        options.deepseek_v2,
        options.deepseek_layers,
        layouts.PLAIN,
        _defaults(32, 4096, 64, None, moe_intermediate_size=1407, first_k_dense_replace=0)
        | {"n_shared_experts": 2, "routed_scaling_factor": 1.0, "topk_method": "greedy"},
    ),
    "deepseek_v3": _like_deepseek((61, 7168, 256, 8), 2048, dense=3, groups=(8, 4), scale=2.5),
    "deepseek_v32": _like_deepseek((61, 7168, 256, 8), 2048, dense=3, groups=(8, 4), scale=2.5),
    "glm4_moe": _like_deepseek((46, 4096, 128, 8), 1408, dense=1, groups=(1, 1), scale=1.0),
    "glm4_moe_lite": _like_deepseek((47, 2048, 64, 4), 1536, dense=1, groups=(1, 1), scale=1.8),
    "glm_moe_dsa": _like_deepseek((78, 6144, 256, 8), 2048, dense=3, groups=(1, 1), scale=2.5),
    # transformers has no such type, so these are the published model's values.
    "kimi_k2": _like_deepseek((61, 7168, 384, 8), 2048, dense=1, groups=(1, 1), scale=2.827),
    "deepseek_v4": Family(
        options.deepseek_v4,
        options.all_layers,
        layouts.DEEPSEEK_V4,
        _defaults(43, 4096, 256, 6, moe_intermediate_size=2048, n_shared_experts=1)
        | {"routed_scaling_factor": 1.5, "scoring_func": "sqrtsoftplus", "swiglu_limit": 10.0}
        | {"num_hash_layers": 3, "vocab_size": 129280},
    ),
    "minimax_m2": Family(
        options.minimax,
        options.all_layers,
        layouts.MINIMAX,
        _defaults(62, 3072, 256, 8, intermediate_size=1536),
    ),
    "hunyuan_v1_moe": Family(
        options.hunyuan,
        options.hunyuan_layers,
        layouts.HUNYUAN,
        _defaults(32, 4096, 1, 1, intermediate_size=11008),
    ),
    "granitemoehybrid": Family(
        options.granite_hybrid,
        options.layers_if_experts,
        layouts.GRANITE,
        _defaults(32, 4096, 8, 2, intermediate_size=11008, shared_intermediate_size=1024),
    ),
    "llama4": Family(
        options.llama4,
        options.llama4_layers,
        layouts.LLAMA4,
        _defaults(48, 5120, 16, 1, intermediate_size=8192, interleave_moe_layer_step=1),
    ),
    "nemotron_h": Family(
        options.nemotron,
        options.nemotron_layers,
        layouts.NEMOTRON,
        {"hidden_size": 4096, "num_experts": 8, "num_experts_per_tok": 2, "mlp_hidden_act": "relu2"}
        | {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688}
        | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": True},
        layer_kinds=options.nemotron_kinds,
        layers_per_prediction=2,
    ),
    "ernie4_5_moe": Family(
        options.ernie,
        options.ernie_layers,
        layouts.ERNIE,
        _defaults(28, 2560, 64, 6, moe_intermediate_size=1536, moe_num_shared_experts=2)
        | {"moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1}
        | {"moe_norm_min": 1e-12},
    ),
    "gpt_oss": Family(
        options.gpt_oss,
        options.all_layers,
        layouts.GPT_OSS,
        _defaults(36, 2880, 128, 4, intermediate_size=2880, swiglu_alpha=1.702, swiglu_limit=7.0),
    ),
}
_FAMILIES |= {
    "kimi_k25": _FAMILIES["kimi_k2"],
    **{f"{name}_text": _FAMILIES[name] for name in ("qwen3_5_moe", "qwen3_vl_moe", "llama4")},
}


def find_family(config: Config, model_type: str | None = None) -> Family:
    """It also gives the config the family's defaults."""
    names = ", ".join(sorted(_FAMILIES))
    if model_type is None:
        types = [str(each) for each in (config.get("model_type"), config.outer_type)]
        if (model_type := next(filter(_FAMILIES.__contains__, types), None)) is None:
            error = config.error("model_type", f"one of {names}")
            raise ValueError(
                f"{error}. If its blocks are like one of these, pass that as model_type"
            )
    elif not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise ValueError(f"model_type must be one of {names}; got {model_type!r}")
    config.defaults = _FAMILIES[model_type].defaults
    return _FAMILIES[model_type]
