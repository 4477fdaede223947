"""gpt-oss in MXFP4, with the tensor names and the config that OpenAI publishes."""

import tracemalloc

import numpy as np
import pytest
from support import (
    assert_rows_close,
    assert_same_bits,
    assert_same_state,
    call,
    each_dtype,
    normal,
    state_of,
)
from support.checkpoints import deepseek_config, worst_row_error, write_checkpoint
from support.layers import expected_output

from paddle_moe import Activation, MoELayer, reference
from paddle_moe.checkpoints import read_layer

HIDDEN, INNER, EXPERTS, TOP_K = 96, 160, 6, 2
BLOCK = "model.layers.0.mlp."
CONFIG = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 1,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "swiglu_limit": 3.0,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}


def block_tensors(random, experts=EXPERTS, hidden=HIDDEN):
    tensors = {
        "router.weight": normal(random, "bfloat16", experts, hidden, scale=hidden**-0.5),
        "router.bias": normal(random, "bfloat16", experts, scale=0.2),
    }
    for name, inputs, outputs in ("gate_up_proj", hidden, 2 * INNER), ("down_proj", INNER, hidden):
        groups = experts, outputs, inputs // 32
        tensors[f"experts.{name}_blocks"] = random.integers(0, 256, (*groups, 16), np.uint8)
        tensors[f"experts.{name}_scales"] = random.integers(120, 124, groups, np.uint8)
        tensors[f"experts.{name}_bias"] = normal(random, "bfloat16", experts, outputs)
    return {BLOCK + name: array for name, array in tensors.items()}


def expected_state(tensors):
    state = {name: tensors[BLOCK + name] for name in ("router.weight", "router.bias")}
    gate_first = np.r_[0 : 2 * INNER : 2, 1 : 2 * INNER : 2]
    for side, name, rows in ("in", "gate_up_proj", gate_first), ("out", "down_proj", slice(None)):
        values, scales, bias = (
            tensors[f"{BLOCK}experts.{name}_{part}"][:, rows]
            for part in ("blocks", "scales", "bias")
        )
        state[f"experts.w_{side}.values"] = values.reshape(*values.shape[:2], -1)
        state[f"experts.w_{side}.scales"], state[f"experts.b_{side}"] = scales, bias
    return state


@pytest.mark.parametrize("sharded", [False, True])
def test_the_layer_holds_the_checkpoints_bytes(device, random, tmp_path, sharded):
    tensors = block_tensors(random)
    layer = MoELayer.from_pretrained(write_checkpoint(tmp_path, CONFIG, tensors, sharded), 0)
    header = {"experts.quant_version": np.int32([1]), "experts.quant_format": np.int32([4])}
    assert_same_state(state_of(layer), expected_state(tensors) | header)
    assert (layer.experts.w_in.format, layer.experts.w_out.format) == ("mxfp4", "mxfp4")
    assert all(len(each.shape) < 3 for each in layer.parameters())


@each_dtype
@pytest.mark.parametrize("tokens", [5, 211])
def test_output_equals_the_reference(device, random, tmp_path, dtype, tokens):
    layer = MoELayer.from_pretrained(
        write_checkpoint(tmp_path, CONFIG, block_tensors(random)), 0, dtype
    )
    state = state_of(layer)
    for name in ("w_in", "w_out"):
        stored = (state[f"experts.{name}.{part}"] for part in ("values", "scales"))
        shape = getattr(layer.experts, name).shape
        state[f"experts.{name}"] = reference.dequantize_weight(*stored, "mxfp4", shape)
    x = normal(random, dtype, tokens, HIDDEN)
    options = {"activation": Activation("clamped_swiglu", limit=3), "renormalize": True}
    assert_rows_close(call(layer, x), expected_output(state, x, TOP_K, options))


def test_output_equals_transformers(random, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    attention = {"vocab_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    tensors = block_tensors(random)
    folder = write_checkpoint(tmp_path, CONFIG | attention | {"pad_token_id": 0}, tensors)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=transformers.Mxfp4Config(dequantize=True),
        output_loading_info=True,
    )
    assert not [name for name in report["missing_keys"] if name.startswith(BLOCK)]
    x = normal(random, "float32", 2, 37, HIDDEN)
    with torch.no_grad():
        expected, _ = model.float().model.layers[0].mlp(torch.from_numpy(x))
    actual = call(MoELayer.from_pretrained(folder, 0, "float32"), x)
    assert worst_row_error(actual, expected.numpy()) < 1e-4


def test_a_rank_reads_only_its_experts(random, tmp_path):
    tensors = block_tensors(random)
    _, arrays = read_layer(
        write_checkpoint(tmp_path, CONFIG, tensors), 0, held=lambda _: range(2, 5)
    )
    for name, whole in expected_state(tensors).items():
        assert_same_bits(arrays[name], whole[2:5] if name.startswith("experts.") else whole)


def test_no_unquantised_copy_is_made(random, tmp_path):
    tensors = block_tensors(random, 32, 1024)
    write_checkpoint(tmp_path, CONFIG | {"num_local_experts": 32, "hidden_size": 1024}, tensors)
    tracemalloc.start()
    try:
        MoELayer.from_pretrained(tmp_path, 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * sum(array.nbytes for array in tensors.values())


def test_a_layer_that_was_not_converted_stays_unquantised(random, tmp_path):
    tensors = {n: a for n, a in block_tensors(random).items() if a.dtype != np.uint8}
    tensors[f"{BLOCK}experts.gate_up_proj"] = normal(random, "bfloat16", EXPERTS, HIDDEN, 2 * INNER)
    w_out = tensors[f"{BLOCK}experts.down_proj"] = normal(
        random, "bfloat16", EXPERTS, INNER, HIDDEN
    )
    layer = MoELayer.from_pretrained(write_checkpoint(tmp_path, CONFIG, tensors), 0)
    assert_same_bits(state_of(layer)["experts.w_out"], w_out)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("down_proj_scales", None, "has no tensor .*down_proj_scales"),
        ("down_proj_blocks", None, "has no tensor .*down_proj_blocks"),
        ("down_proj_scales", np.float32, "down_proj_scales must be stored as U8, got F32"),
        ("down_proj_blocks", lambda a: a[:, 1:].copy(), r"must have shape \[6, 96, 5, 16\]"),
        ("down_proj_bias", np.uint8, "down_proj_bias is stored as U8"),
    ],
)
def test_bad_tensors(random, tmp_path, name, change, message):
    tensors = block_tensors(random)
    array = tensors.pop(f"{BLOCK}experts.{name}")
    if change:
        tensors[f"{BLOCK}experts.{name}"] = change(np.zeros_like(array))
    with pytest.raises(ValueError, match=message):
        MoELayer.from_pretrained(write_checkpoint(tmp_path, CONFIG, tensors), 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": None}, "MXFP4 that config.json does not describe"),
        ({"hidden_size": 100}, "100 inputs by config.json, .* a multiple of 32"),
        (
            deepseek_config(first_k_dense_replace=0, n_routed_experts=EXPERTS, swiglu_limit=None),
            "only for gpt_oss",
        ),
    ],
)
def test_bad_configs(random, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        MoELayer.from_pretrained(
            write_checkpoint(tmp_path, CONFIG | changes, block_tensors(random)), 0
        )
