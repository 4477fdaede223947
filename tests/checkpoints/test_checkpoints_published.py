"""Published models at their real sizes. The weights are holes in a sparse file.

Each config has the published keys that bear on the block, or that look as if they might.
"""

import json
import math

import pytest

from paddle_moe import Activation
from paddle_moe._formats import FORMATS
from paddle_moe.checkpoints import read_layer

GATE_UP_DOWN, NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
BLOCK_FP8 |= {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}


def bf16(module, outputs, inputs):
    return {f"{module}.weight": ("BF16", outputs, inputs)}


def fp8(scales, dtype):
    return lambda module, outputs, inputs: {
        f"{module}.weight": ("F8_E4M3", outputs, inputs),
        f"{module}.{scales}": (dtype, outputs // 128, inputs // 128),
    }


def fp4(module, outputs, inputs):
    return {
        f"{module}.weight": ("I8", outputs, inputs // 2),
        f"{module}.scale": ("F8_E8M0", outputs, inputs // 32),
    }


def mlp(module, hidden, width, store=bf16, names=GATE_UP_DOWN):
    tensors = store(f"{module}.{names[-1]}", hidden, width)
    for name in names[:-1]:
        tensors |= store(f"{module}.{name}", width, hidden)
    return tensors


def deepseek_block(hidden, width, experts, store=bf16, names=GATE_UP_DOWN, shared_width=None):
    return {
        **bf16("gate", experts, hidden),
        "gate.e_score_correction_bias": ("F32", experts),
        **mlp("experts.0", hidden, width, store, names),
        **mlp("shared_experts", hidden, shared_width or width, store, names),
    }


def deepseek_v4_block(routing):
    return {
        **bf16("gate", 256, 4096),
        **routing,
        **mlp("experts.0", 4096, 2048, fp4, NUMBERED),
        **mlp("shared_experts", 4096, 2048, fp8("scale", "F8_E8M0"), NUMBERED),
    }


def stacks(hidden, width, experts):
    return {
        "experts.gate_up_proj": ("BF16", experts, hidden, 2 * width),
        "experts.down_proj": ("BF16", experts, width, hidden),
    }


def qwen_block(hidden, width, experts):
    return {
        **bf16("gate", experts, hidden),
        **mlp("experts.0", hidden, width),
        **mlp("shared_expert", hidden, width),
        **bf16("shared_expert_gate", 1, hidden),
    }


def deepseek_keys(model_type, layers, dense, hidden, width, experts, top_k, scale, **more):
    return dict(
        model_type=model_type,
        num_hidden_layers=layers,
        first_k_dense_replace=dense,
        hidden_size=hidden,
        moe_intermediate_size=width,
        n_routed_experts=experts,
        n_shared_experts=1,
        num_experts_per_tok=top_k,
        routed_scaling_factor=scale,
        torch_dtype="bfloat16",
        **more,
    )


def qwen_keys(model_type, layers, hidden, width, experts, top_k, **more):
    return dict(
        model_type=model_type,
        num_hidden_layers=layers,
        hidden_size=hidden,
        moe_intermediate_size=width,
        num_experts=experts,
        num_experts_per_tok=top_k,
        hidden_act="silu",
        mlp_only_layers=[],
        **more,
    )


def options(hidden, width, experts, top_k, activation="swiglu", **more):
    sizes = dict(hidden_size=hidden, intermediate_size=width, num_experts=experts, top_k=top_k)
    return sizes | dict(activation=activation, dtype="bfloat16", router_dtype="bfloat16") | more


def deepseek_options(hidden, width, experts, top_k, scale, **more):
    routing = dict(scoring="sigmoid", selection_bias=True, renormalize=True, scale=scale)
    routing |= dict(num_groups=1, top_groups=1, shared_intermediate_size=width)
    return options(hidden, width, experts, top_k, **routing | more)


def qwen_options(hidden, width, experts, top_k):
    shared = dict(shared_intermediate_size=width, shared_gate=True)
    return options(hidden, width, experts, top_k, renormalize=True, **shared)


def deepseek_v4_options(**routing):
    activation = Activation("swiglu_limit_before", limit=10.0)
    routing |= dict(scoring="sqrt_softplus", renormalize=True, scale=1.5)
    return options(4096, 2048, 256, 6, activation, shared_intermediate_size=2048, **routing)


NOAUX = dict(hidden_act="silu", topk_method="noaux_tc", norm_topk_prob=True)
NOAUX |= dict(num_nextn_predict_layers=1, quantization_config=BLOCK_FP8)
V31 = deepseek_keys("deepseek_v3", 61, 3, 7168, 2048, 256, 8, 2.5, **NOAUX)
V31 |= dict(n_group=8, topk_group=4, scoring_func="sigmoid", moe_layer_freq=1, ep_size=1)
V31_BLOCK = deepseek_block(7168, 2048, 256, fp8("weight_scale_inv", "F32"))
V31_OPTIONS = deepseek_options(7168, 2048, 256, 8, 2.5, num_groups=8, top_groups=4)
V4 = deepseek_keys("deepseek_v4", 43, None, 4096, 2048, 256, 6, 1.5, **NOAUX)
del V4["first_k_dense_replace"]
V4 |= dict(expert_dtype="fp4", num_hash_layers=3, vocab_size=129280, hc_mult=4, index_topk=512)
V4 |= dict(scoring_func="sqrtsoftplus", swiglu_limit=10.0, o_groups=8)
K2 = deepseek_keys("kimi_k2", 61, 1, 7168, 2048, 384, 8, 2.827, moe_layer_freq=1)
NEMOTRON = dict(
    model_type="nemotron_h",
    num_hidden_layers=52,
    hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    hidden_size=2688,
    moe_intermediate_size=1856,
    moe_shared_expert_intermediate_size=3712,
    n_routed_experts=128,
    n_shared_experts=1,
    num_experts_per_tok=6,
    routed_scaling_factor=2.5,
    norm_topk_prob=True,
    n_group=1,
    n_groups=8,
    topk_group=1,
    mlp_hidden_act="relu2",
    mamba_hidden_act="silu",
    mlp_bias=False,
    use_bias=False,
)
SCOUT = dict(model_type="llama4_text", num_hidden_layers=48, hidden_size=5120, hidden_act="silu")
SCOUT |= dict(intermediate_size=8192, intermediate_size_mlp=16384, interleave_moe_layer_step=1)
SCOUT |= dict(num_local_experts=16, num_experts_per_tok=1, router_aux_loss_coef=0.001)
QWEN35 = qwen_keys("qwen3_5_moe_text", 48, 3072, 1024, 256, 8, shared_expert_intermediate_size=1024)
QWEN35 |= dict(mtp_num_hidden_layers=1, attn_output_gate=True, router_aux_loss_coef=0.001)
SPARSE = dict(decoder_sparse_step=1, norm_topk_prob=True)
QWEN_VL = qwen_keys("qwen3_vl_moe_text", 94, 4096, 1536, 128, 8, intermediate_size=12288, **SPARSE)
NEXT = qwen_keys("qwen3_next", 48, 2048, 512, 512, 10, intermediate_size=5120, **SPARSE)
NEXT |= dict(shared_expert_intermediate_size=512, output_router_logits=False)
GPT_OSS = dict(model_type="gpt_oss", num_hidden_layers=24, hidden_size=2880, hidden_act="silu")
GPT_OSS |= dict(intermediate_size=2880, num_local_experts=32, swiglu_limit=7.0)
GPT_OSS |= dict(num_experts_per_tok=4, experts_per_token=4, router_aux_loss_coef=0.9)
GPT_OSS |= dict(
    quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
)
GPT_OSS_BLOCK = bf16("router", 32, 2880) | {"router.bias": ("BF16", 32)}
for name, rows in (("gate_up_proj", 5760), ("down_proj", 2880)):
    GPT_OSS_BLOCK[f"experts.{name}_blocks"] = "U8", 32, rows, 90, 16
    GPT_OSS_BLOCK[f"experts.{name}_scales"] = "U8", 32, rows, 90
    GPT_OSS_BLOCK[f"experts.{name}_bias"] = "BF16", 32, rows

# The config, a layer, its block's name and tensors, its options, and its experts' formats.
MODELS = {
    "DeepSeek-V3.1": (V31, 3, "model.layers.3.mlp", V31_BLOCK, V31_OPTIONS, ["fp8_ue8m0"] * 2),
    "DeepSeek-V3.1, multi-token prediction": (
        *(V31, 61, "model.layers.61.mlp"),
        *(V31_BLOCK, V31_OPTIONS, ["fp8_ue8m0"] * 2),
    ),
    "DeepSeek-V4-Flash, hashed": (
        *(V4, 2, "layers.2.ffn", deepseek_v4_block({"gate.tid2eid": ("I64", 129280, 6)})),
        *(
            deepseek_v4_options(selection_bias=False, hash_vocab_size=129280),
            ["mxfp4", "fp8_ue8m0"],
        ),
    ),
    "DeepSeek-V4-Flash, multi-token prediction": (
        *(V4, 43, "mtp.0.ffn", deepseek_v4_block({"gate.bias": ("F32", 256)})),
        *(deepseek_v4_options(selection_bias=True, hash_vocab_size=0), ["mxfp4", "fp8_ue8m0"]),
    ),
    "Kimi-K2": (
        *(K2, 1, "model.layers.1.mlp", deepseek_block(7168, 2048, 384)),
        *(deepseek_options(7168, 2048, 384, 8, 2.827), []),
    ),
    "Kimi-K2.5": (
        {"model_type": "kimi_k25", "text_config": K2},
        *(60, "language_model.model.layers.60.mlp", deepseek_block(7168, 2048, 384)),
        *(deepseek_options(7168, 2048, 384, 8, 2.827), []),
    ),
    "GLM-4.7": (
        deepseek_keys("glm4_moe", 92, 3, 5120, 1536, 160, 8, 2.5),
        *(3, "model.layers.3.mlp", deepseek_block(5120, 1536, 160)),
        *(deepseek_options(5120, 1536, 160, 8, 2.5), []),
    ),
    "GLM-4.7-Flash": (
        deepseek_keys("glm4_moe_lite", 47, 1, 2048, 1536, 64, 4, 1.8),
        *(1, "model.layers.1.mlp", deepseek_block(2048, 1536, 64)),
        *(deepseek_options(2048, 1536, 64, 4, 1.8), []),
    ),
    "Nemotron-3-Nano": (
        *(NEMOTRON, 51, "backbone.layers.51.mixer"),
        deepseek_block(2688, 1856, 128, names=GATE_UP_DOWN[1:], shared_width=3712),
        deepseek_options(
            2688, 1856, 128, 6, 2.5, activation="relu2", shared_intermediate_size=3712
        ),
        [],
    ),
    "Llama-4-Scout": (
        *({"model_type": "llama4", "text_config": SCOUT}, 0),
        "language_model.model.layers.0.feed_forward",
        bf16("router", 16, 5120) | stacks(5120, 8192, 16) | mlp("shared_expert", 5120, 8192),
        options(5120, 8192, 16, 1, scoring="sigmoid", weight_on_input=True)
        | {"shared_intermediate_size": 8192},
        [],
    ),
    "Qwen3.5-122B, multi-token prediction": (
        *({"model_type": "qwen3_5_moe", "text_config": QWEN35}, 48, "mtp.layers.0.mlp"),
        *(qwen_block(3072, 1024, 256), qwen_options(3072, 1024, 256, 8), []),
    ),
    "Qwen3-VL-235B": (
        *({"model_type": "qwen3_vl_moe", "text_config": QWEN_VL}, 93),
        *("model.language_model.layers.93.mlp", bf16("gate", 128, 4096) | stacks(4096, 1536, 128)),
        *(options(4096, 1536, 128, 8, renormalize=True), []),
    ),
    "Qwen3-Next-80B": (
        *(NEXT, 0, "model.layers.0.mlp"),
        *(qwen_block(2048, 512, 512), qwen_options(2048, 512, 512, 10), []),
    ),
    "gpt-oss-20b": (
        *(GPT_OSS, 23, "model.layers.23.mlp", GPT_OSS_BLOCK),
        options(2880, 2880, 32, 4, "clamped_swiglu", bias=True, router_bias=True, renormalize=True),
        ["mxfp4"],
    ),
}


def write_zeros(folder, config, block, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    header, end = {}, 0
    for name, (dtype, *shape) in tensors.items():
        size = math.prod(shape) * {"I64": 8, "F32": 4, "BF16": 2}.get(dtype, 1)
        header[f"{block}.{name}"] = dict(dtype=dtype, shape=shape, data_offsets=[end, end + size])
        end += size
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder


@pytest.mark.parametrize("model", MODELS)
def test_it_gives_the_right_options_and_formats(model, tmp_path):
    config, index, block, tensors, expected, formats = MODELS[model]
    write_zeros(tmp_path, config, block, tensors)
    arguments, arrays = read_layer(tmp_path, index, held=lambda _: range(1))
    assert arguments == expected
    codes = [array.item() for name, array in arrays.items() if name.endswith("quant_format")]
    assert codes == [FORMATS[format].code for format in formats]


@pytest.mark.parametrize(
    ("config", "index", "message"),
    [
        (V31, 2, "layer 2 is dense; the MoE layers are: 3 to 60"),
        (V31, 61, "layer 61 is for multi-token prediction, but the checkpoint has no experts"),
        (V31, 62, "layer_index must be .* 61, got 62"),
        (NEMOTRON, 5, "layer 5 is dense; the MoE layers are: 1, 3, 6, 8,"),
        (NEMOTRON | {"moe_latent_size": 1024}, 1, "moe_latent_size .* no latent projections"),
        (
            K2 | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}},
            1,
            "NVFP4",
        ),
    ],
)
def test_what_it_refuses(config, index, message, tmp_path):
    write_zeros(tmp_path, config, "model.layers.3.mlp", V31_BLOCK)
    with pytest.raises(ValueError, match=message):
        read_layer(tmp_path, index)
