"""`model_type=`, keywords that override the config, and keys that a family does not read."""

import pytest
from support.checkpoints import deepseek_config, write_checkpoint

from paddle_moe import Activation, MoELayer

CLAMPED = Activation("swiglu_limit_after", limit=7.0)


def load(folder, changes, **options):
    return MoELayer.from_pretrained(
        write_checkpoint(folder, deepseek_config(**changes)), 1, **options
    )


def test_keywords_override_the_config(tmp_path):
    layer = load(tmp_path, {}, top_k=3, scale=0.5, renormalize=False, capacity_factor=1.25)
    assert (layer.top_k, layer.scale, layer.renormalize) == (3, 0.5, False)
    assert (layer.capacity_factor, layer.num_groups) == (1.25, 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"topk": 3}, TypeError, "topk"),
        ({"top_k": 99}, ValueError, "top_k must be"),
        ({"intermediate_size": 12}, ValueError, "must have shape"),
        ({"shared_intermediate_size": 0}, ValueError, "shared_experts.* has no use for"),
        ({"model_type": "deepseek"}, ValueError, "model_type must be one of .*; got 'deepseek'"),
    ],
    ids=str,
)
def test_a_bad_keyword_is_refused(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        load(tmp_path, {}, **options)


def test_an_unknown_type_names_the_way_out(tmp_path):
    with pytest.raises(ValueError, match='got "novel". If .* pass that as model_type'):
        load(tmp_path, {"model_type": "novel"})
    assert load(tmp_path, {"model_type": "novel"}, model_type="deepseek_v3").scoring == "sigmoid"


@pytest.mark.parametrize(
    ("key", "value", "option"),
    [
        ("swiglu_limit", 7.0, {"activation": CLAMPED}),
        ("expert_swiglu_limits", [0, 7, 7], {"activation": CLAMPED}),
        ("moe_router_scaling_factor", 3.0, {"scale": 3.0}),
        ("score_function", "softmax", {"scoring": "softmax"}),
        ("route_norm", False, {"renormalize": False}),
        ("router_logit_softcapping", 30.0, None),
        ("moe_norm_gate_logits", False, {"renormalize": False}),
        ("moe_group_experts", True, None),
        ("zero_expert_num", 4, None),
        ("moe_latent_size", 8, None),
    ],
)
def test_an_unread_key_that_changes_the_maths_is_refused_by_name(tmp_path, key, value, option):
    with pytest.raises(ValueError, match=f"{key} is .*, which would change the layer's maths"):
        load(tmp_path, {key: value})
    if option:
        layer = load(tmp_path, {key: value}, **option)
        assert {name: getattr(layer, name) for name in option} == option


@pytest.mark.parametrize(
    "changes",
    [
        {"moe_router_scaling_factor": 1.5, "score_function": "sigmoid", "route_norm": True},
        {"swiglu_limit": None, "zero_expert_num": 0, "expert_swiglu_limits": [0, 0, 0]},
        {"router_aux_loss_alpha": 0.1, "attn_logit_softcapping": 30.0, "rope_scaling": {"a": 1}},
    ],
    ids=["agree", "off", "elsewhere"],
)
def test_other_unread_keys_may_stand(tmp_path, changes):
    assert load(tmp_path, changes).scale == 1.5
