"""PaddleFormers' own MoE models, small enough for a CPU."""

import importlib

import numpy as np
import paddle
import pytest
from paddleformers.peft import LoRAConfig, LoRAModel

from paddle_moe._dtypes import to_numpy, to_tensor
from paddle_moe.integrations.paddleformers import patch

VOCABULARY, HIDDEN, INNER, EXPERTS, CHOICES = 64, 32, 12, 8, 2

_COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=HIDDEN,
    intermediate_size=48,
    moe_intermediate_size=INNER,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
    fuse_rms_norm=False,
    tie_word_embeddings=False,
    use_cache=False,
)
_QWEN = dict(num_experts=EXPERTS, num_experts_per_tok=CHOICES, router_aux_loss_coef=0.05)
_GROUPED = dict(
    n_routed_experts=EXPERTS,
    num_experts_per_tok=CHOICES,
    n_shared_experts=1,
    n_group=2,
    topk_group=1,
    routed_scaling_factor=2.5,
    norm_topk_prob=True,
    num_hidden_layers=3,
    first_k_dense_replace=1,
)
_DEEPSEEK = dict(
    num_key_value_heads=4,
    q_lora_rank=16,
    kv_lora_rank=16,
    qk_rope_head_dim=4,
    qk_nope_head_dim=8,
    v_head_dim=8,
    num_nextn_predict_layers=0,
    rope_scaling={"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32},
)
_ERNIE = dict(
    moe_num_experts=EXPERTS,
    moe_k=CHOICES,
    moe_num_shared_experts=1,
    moe_group="dummy",
    num_hidden_layers=3,
    num_nextn_predict_layers=0,
)
_GPT_OSS = dict(
    num_experts=EXPERTS,
    num_local_experts=EXPERTS,
    num_experts_per_tok=CHOICES,
    intermediate_size=INNER,
    head_dim=8,
    layer_types=["full_attention"] * 2,
)
# By PaddleFormers' module. The Qwen and GLM classes without "Deprecated" build PaddleFleet models.
FAMILIES = {
    "qwen2_moe": (
        "Qwen2MoeForCausalLMDeprecated",
        {**_QWEN, "shared_expert_intermediate_size": 20},
    ),
    "qwen3_moe": (
        "Qwen3MoeForCausalLMDeprecated",
        {**_QWEN, "norm_topk_prob": True, "head_dim": 8},
    ),
    "deepseek_v3": ("DeepseekV3ForCausalLM", {**_GROUPED, **_DEEPSEEK}),
    "glm4_moe": ("Glm4MoeForCausalLMDeprecated", {**_GROUPED, "head_dim": 8}),
    "ernie4_5_moe": ("Ernie4_5_MoeForCausalLM", _ERNIE),
    "gpt_oss": ("GptOssForCausalLM", _GPT_OSS),
}
# "+stacked" is a family with fd_fallback=True.
STACKED = [f"{family}+stacked" for family in list(FAMILIES)[:4]]
KINDS = [*FAMILIES, *STACKED]
ORDERS = ["patch_first", "lora_first"]
RUN_STOCK = [kind for kind in KINDS if kind != "ernie4_5_moe"]


def modeling(kind):
    return importlib.import_module(f"paddleformers.transformers.{kind.split('+')[0]}.modeling")


def model_class(kind):
    return getattr(modeling(kind), FAMILIES[kind.split("+")[0]][0])


def tiny_config(kind, **options):
    family, _, stacked = kind.partition("+")
    settings = {**_COMMON, **FAMILIES[family][1], "fd_fallback": bool(stacked), **options}
    config = model_class(kind).config_class(**settings)
    for name in options:
        if name.startswith(("recompute", "moe_subbatch", "use_unified_moe")):
            setattr(config, name, options[name])  # Some families' constructors forget these.
    return config


def tiny_model(kind, seed=0, dtype="float32", **options):
    """Its weights are at unit scale, so that the experts matter to the loss."""
    model = model_class(kind)(tiny_config(kind, **options))
    random = np.random.default_rng(seed)
    for name, tensor in model.state_dict().items():
        values = random.standard_normal(tensor.shape, np.float32)
        if "bias" in name:
            values *= 0.05
        elif "norm" in name:
            values = 1 + 0.1 * values
        elif "embed" not in name:
            values *= HIDDEN**-0.5
        tensor.set_value(values)
    if dtype != "float32":
        model.to(dtype=dtype)
        model.config.dtype = dtype
    return model


def batch(step, shape=(2, 12)):
    """Token ids, and labels that a model can learn."""
    ids = np.random.default_rng(step).integers(3, VOCABULARY, shape)
    return {"input_ids": to_tensor(ids), "labels": to_tensor((ids * 5 + 1) % VOCABULARY)}


def loss_of(model, step=0):
    return model(**batch(step), return_dict=True).loss


def patched_model(kind, seed=0, dtype="float32", **options):
    model = tiny_model(kind, seed, dtype, **options)
    patch(model)
    return model


def with_lora(model, targets=None, seed=0, **options):
    """By default on attention, and on every expert's matrices in either layout."""
    if targets is None:
        targets = [".*o_proj", ".*(gate|up|down)_proj"]
        targets += [".*mlp.experts"] if model.config.fd_fallback else []
    paddle.seed(seed)
    options = {"r": 4, "lora_alpha": 12, "dtype": "float32", **options}
    return LoRAModel(model, LoRAConfig(target_modules=targets, **options))


def lora_model(kind, order, targets=None, seed=0, model_options=None, **options):
    """`order` is "stock", or one of ORDERS."""
    model = (patched_model if order == "patch_first" else tiny_model)(kind, **model_options or {})
    model = with_lora(model, targets, seed, **options)
    if order == "lora_first":
        patch(model)
    return model


def blocks_of(model):
    layers = model.named_sublayers()
    return {name: layer for name, layer in layers if "experts" in layer._sub_layers}


def last_block(model):
    return list(blocks_of(model).values())[-1]


def structure(model):
    return [
        (name, id(layer), "forward" in vars(layer), getattr(layer, "fd_fallback", None))
        for name, layer in model.named_sublayers()
    ]


def assert_refused(model, message):
    before = structure(model)
    with pytest.raises(ValueError, match=message):
        patch(model)
    assert structure(model) == before


def snapshot(model):
    return {key: to_numpy(tensor).copy() for key, tensor in model.state_dict().items()}


def in_our_layout(arrays):
    """Stock tensors or gradients by key, with each block's experts stacked as ours are."""
    result = {key: array for key, array in arrays.items() if ".experts." not in f".{key}"}
    blocks = {key.rpartition("experts.")[0] for key in arrays.keys() - result.keys()}
    for prefix in (f"{block}experts." for block in blocks):
        own = {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}
        result |= {prefix + name: array for name, array in _stacked(own).items()}
    return result


def _stacked(own):
    if "gate_up_proj_bias" in own:
        w, b = own["gate_up_proj"], own["gate_up_proj_bias"]
        w, b = (np.concatenate([a[..., 0::2], a[..., 1::2]], -1) for a in (w, b))
        return dict(w_in=w, w_out=own["down_proj"], bias_in=b, bias_out=own["down_proj_bias"])
    if "gate_up_proj" in own:
        return dict(w_in=own["gate_up_proj"], w_out=own["down_proj"])

    def stack(kind, *linears):
        rows = [[own[f"{e}.{linear}.{kind}"] for linear in linears] for e in range(EXPERTS)]
        return np.stack([np.concatenate(row, -1) for row in rows])

    first = ["up_gate_proj"] if "0.up_gate_proj.weight" in own else ["gate_proj", "up_proj"]
    stacks = dict(w_in=stack("weight", *first), w_out=stack("weight", "down_proj"))
    if "0.down_proj.bias" in own:
        stacks |= dict(bias_in=stack("bias", *first), bias_out=stack("bias", "down_proj"))
    return stacks


def gradients_of(model):
    """Zeros for a trainable parameter that got none."""
    return {
        name: np.zeros(each.shape, np.float32) if each.grad is None else each.grad.numpy()
        for name, each in model.named_parameters()
        if not each.stop_gradient
    }


def largest_difference(actual, expected):
    """Over the arrays, each relative to its own largest expected magnitude."""
    assert actual.keys() == expected.keys()
    return np.max(
        [
            np.abs(actual[key] - array).max() / max(np.abs(array).max(), 1e-6)
            for key, array in expected.items()
        ]
    )
