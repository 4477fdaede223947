"""Refuses a key of config.json that changes the block's maths, but that its family lacks."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ._config import Config

# What MoELayer computes if a family does not say.
LAYER_DEFAULTS: dict[str, Any] = {
    "scoring": "softmax",
    "renormalize": False,
    "num_groups": 1,
    "top_groups": 1,
    "group_score": "top2",
    "scale": 1.0,
    "weight_on_input": False,
}
# These give the option that a key stands for, or None if the layer has no such option.
_OPTION_BY_KEY = {
    **dict.fromkeys(("scoring_func", "score_func", "score_function"), "scoring"),
    **dict.fromkeys(("norm_topk_prob", "route_norm", "moe_renormalize"), "renormalize"),
    "moe_norm_gate_logits": "renormalize",
    "n_group": "num_groups",
    "topk_group": "top_groups",
    **dict.fromkeys(("mlp_bias", "zero_expert_num", "group_limited_greedy", "moe_drop_tokens")),
    "moe_group_experts": None,
}
# Configs that began as another family's keep these, and their own models ignore them.
_OFTEN_LEFT_OVER = "n_group", "topk_group", "routed_scaling_factor", "norm_topk_prob"
# Any other key counts if it has one of these words, and one of the next.
_SUBJECTS = {
    "moe",
    "expert",
    "experts",
    "route",
    "routed",
    "router",
    "routing",
    "gate",
    "mlp",
    "swiglu",
}
_OPTION_BY_WORD = {
    **dict.fromkeys(("scale", "scaling", "multiplier"), "scale"),
    **dict.fromkeys(("score", "scoring"), "scoring"),
    **dict.fromkeys(
        ("act", "activation", "alpha", "clamp", "clip", "limit", "limits"), "activation"
    ),
    **dict.fromkeys(("softcap", "softcapping", "latent", "temperature")),
}


def refuse_unread_keys(
    config: Config, arguments: Mapping[str, Any], overridden: Mapping[str, Any], is_own_type: bool
) -> None:
    """A key may stand if it says what the layer does anyway, or if the caller gave its option."""
    options = LAYER_DEFAULTS | dict(arguments)
    for key, value in config.unread().items():
        words = set(key.split("_"))
        if is_own_type and key in _OFTEN_LEFT_OVER:
            continue
        if key in _OPTION_BY_KEY:
            option = _OPTION_BY_KEY[key]
        elif words & _SUBJECTS and words & _OPTION_BY_WORD.keys() and "loss" not in words:
            option = _OPTION_BY_WORD[min(words & _OPTION_BY_WORD.keys())]
        else:
            continue
        is_off = not any(value) if isinstance(value, list) else not value
        if value is None or (is_off and option != "renormalize") or option in overridden:
            continue
        # A router's "act" is its scoring.
        if option and value in (options[option], options["scoring"]):
            continue
        remedy = f": pass {option} yourself, to say what it means" if option else ""
        raise ValueError(
            f"{config.path}: {key} is {json.dumps(value)}, which would change the layer's maths "
            f"in a way that this family does not have{remedy}"
        )
