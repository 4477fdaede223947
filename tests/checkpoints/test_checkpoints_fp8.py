"""Block-FP8 checkpoints load bit for bit."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support import assert_same_bits, assert_same_state, call, normal, state_of
from support.checkpoints import EXPERTS, write_checkpoint
from support.fp8_checkpoints import (
    BLOCK,
    FP8,
    HIDDEN,
    INNER,
    fp8_config,
    in_fp8,
    plain_tensors,
    renamed,
    stacked,
)

from paddle_moe import MoELayer
from paddle_moe._dtypes import FLOATS, to_numpy

UP = f"{BLOCK}experts.3.up_proj.weight"


def family_tensors(family):
    tensors = plain_tensors()
    bias = f"{BLOCK}gate.e_score_correction_bias"
    if family in ("deepseek_v3", "glm4_moe"):
        return tensors
    if family == "ernie4_5_moe":
        return {f"{BLOCK}moe_statics.e_score_correction_bias": tensors.pop(bias)[None]} | tensors
    if family in ("qwen2_moe", "qwen3_next"):
        gate = {f"{BLOCK}shared_expert_gate.weight": tensors[f"{BLOCK}gate.weight"][:1]}
        return renamed(tensors, ("shared_experts", "shared_expert"), without=[bias]) | gate
    return renamed(tensors, without=[bias, "shared"])


def assert_equals_twin(folder, config, stored, twin, quantized=("experts", "shared_expert")):
    layer = MoELayer.from_pretrained(write_checkpoint(folder / "fp8", config, stored, True), 1)
    config = config | {"quantization_config": None}
    plain = MoELayer.from_pretrained(write_checkpoint(folder / "twin", config, twin), 1, "float32")
    state = state_of(layer)
    for name, expected in state_of(plain).items():
        sublayer, _, matrix = name.partition(".")
        if sublayer in quantized and matrix in ("w_in", "w_out"):
            actual = to_numpy(getattr(getattr(layer, sublayer), matrix).dequantize())
        else:
            actual = state[name].astype(np.float32)
        assert_same_bits(actual, expected)
    assert not layer.training and all(each.stop_gradient for each in layer.parameters())
    x = normal(np.random.default_rng(2), "bfloat16", 19, config["hidden_size"])
    y, expected = call(layer, x).astype(np.float32), call(plain, x.astype(np.float32))
    # Four roundings of the activations to e4m3, at 2.6% each, make 5%.
    assert np.linalg.norm(y - expected) < 0.06 * np.linalg.norm(expected)
    return layer


@pytest.mark.parametrize(
    "family",
    "deepseek_v3 glm4_moe ernie4_5_moe qwen2_moe qwen3_next qwen3_moe olmoe mixtral".split(),  # noqa: SIM905
)
def test_each_family(device, family, tmp_path):
    config = fp8_config(
        model_type=family, shared_expert_intermediate_size=INNER, moe_num_shared_experts=1
    )
    both = in_fp8(family_tensors(family))
    if family == "mixtral":
        names = ("mlp", "block_sparse_moe"), ("gate_proj", "w1"), ("up_proj", "w3")
        both = [renamed(each, *names, ("down_proj", "w2")) for each in both]
    assert_equals_twin(tmp_path, config, *both)


def test_stacked_experts_and_bfloat16_scales(device, tmp_path):
    both = in_fp8(stacked(plain_tensors(inner=256)), scale_dtype="bfloat16")
    assert_equals_twin(tmp_path, fp8_config(inner=256), *both)


@pytest.mark.parametrize(
    ("part", "quantized"), [(".experts.", "experts"), (".shared_experts.", "shared_expert")]
)
def test_a_sublayer_may_be_unquantized(device, part, quantized, tmp_path):
    assert_equals_twin(tmp_path, fp8_config(), *in_fp8(plain_tensors(), part), [quantized])


def test_a_block_may_be_unquantized(tmp_path):
    layer = MoELayer.from_pretrained(write_checkpoint(tmp_path, fp8_config(), plain_tensors()), 1)
    assert layer.experts.w_in.trainable


def test_values_and_scales_are_kept_and_load_into_an_empty_layer(tmp_path):
    stored, twin = in_fp8(plain_tensors())
    layer = assert_equals_twin(tmp_path, fp8_config(), stored, twin)
    state = state_of(layer)
    assert_same_bits(state["experts.w_in.values"][3, INNER:], stored[UP].view(np.uint8))
    assert_same_bits(state["experts.w_in.scales"][3, 2:], stored[f"{UP}_scale_inv"])
    other = MoELayer.from_pretrained(tmp_path / "twin", 1, "bfloat16").quantize("fp8")
    other.set_state_dict(layer.state_dict())
    assert_same_state(state_of(other), state)


@pytest.mark.parametrize(
    ("declared", "asked", "expected"),
    [
        ({}, None, "bfloat16"),
        ({"torch_dtype": "float16"}, None, "float16"),
        ({"dtype": "float32"}, None, "float32"),
        ({"dtype": "float32"}, "float16", "float16"),
    ],
)
def test_dtype_is_the_activations(declared, asked, expected, tmp_path):
    write_checkpoint(tmp_path, fp8_config(**declared), in_fp8(plain_tensors())[0])
    layer = MoELayer.from_pretrained(tmp_path, 1, asked)
    assert layer.experts._dtype == expected
    assert call(layer, np.ones((1, HIDDEN), FLOATS[expected])).dtype == FLOATS[expected]


def test_no_unquantized_copy_is_made(tmp_path):
    stored = in_fp8(plain_tensors(520, 250))[0]
    write_checkpoint(tmp_path, fp8_config(520, 250), stored)
    tracemalloc.start()
    try:
        MoELayer.from_pretrained(tmp_path, 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * sum(array.nbytes for array in stored.values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_block_size": [64, 64]}, r"fp8 whose weight_block_size is \[64, 64\]"),
        ({"weight_block_size": None}, "fp8 whose weight_block_size is null"),
        ({"fmt": "e5m2"}, 'fp8 whose fmt is "e5m2"'),
        ({"activation_scheme": "static"}, 'fp8 whose activation_scheme is "static"'),
    ],
)
def test_other_kinds_of_fp8_are_refused(changes, message, tmp_path):
    with pytest.raises(ValueError, match=f"quantised with {message}"):
        MoELayer.from_pretrained(write_checkpoint(tmp_path, fp8_config(settings=FP8 | changes)), 1)


ROUTER = f"{BLOCK}gate.weight"


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        (f"{UP}_scale_inv", None, f"has no tensor {UP}_scale_inv"),
        (f"{UP}_scale_inv", np.ones((2, 1), "f4"), r"_inv must have shape \[2, 2\] .* \[2, 1\]"),
        (
            f"{UP}_scale_inv",
            np.ones((2, 2), "u1"),
            "_scale_inv must be stored as F32 or .*, got U8",
        ),
        (UP, np.ones((INNER, HIDDEN), "f4"), f"is in FP8, but {UP} is F32"),
        (UP, np.ones((INNER, HIDDEN), ml_dtypes.float8_e5m2), f"but {UP} is F8_E5M2"),
        (
            ROUTER,
            np.ones((EXPERTS, HIDDEN), ml_dtypes.float8_e4m3fn),
            "weight is stored as F8_E4M3",
        ),
        (
            f"{ROUTER}_scale_inv",
            np.ones((1, 2), "f4"),
            "_scale_inv: the router must not be quantised",
        ),
    ],
)
def test_bad_tensor(name, array, message, tmp_path):
    tensors = in_fp8(plain_tensors())[0] | {name: array}
    tensors = {name: array for name, array in tensors.items() if array is not None}
    with pytest.raises(ValueError, match=message):
        MoELayer.from_pretrained(write_checkpoint(tmp_path, fp8_config(), tensors), 1)


def test_scales_that_span_gate_and_up_are_refused(tmp_path):
    write_checkpoint(tmp_path, fp8_config(inner=72), in_fp8(stacked(plain_tensors(inner=72)))[0])
    with pytest.raises(ValueError, match="width 72, so a block of scales spans both"):
        MoELayer.from_pretrained(tmp_path, 1)
