"""GPTQ and AWQ checkpoints load without requantising, and save back."""

import numpy as np
import pytest
from support import assert_rows_close, assert_same_state, call, normal, state_of
from support.checkpoints import deepseek_state, write_checkpoint
from support.fp8_checkpoints import BLOCK, fp8_config, plain_tensors
from support.int4_checkpoints import HIDDEN, INNER, in_int4, int4_settings

from paddle_moe import MoELayer
from paddle_moe._dtypes import FLOATS, to_numpy
from paddle_moe.checkpoints import save_layers

UP = f"{BLOCK}experts.3.up_proj."
CASES = [
    ("gptq", 128, True, "int4"),
    ("gptq", 32, True, "int4_g32"),
    ("gptq", 64, False, "int4_g64_zp"),
    ("gptq_v2", 32, False, "int4_g32_zp"),
    ("gptq_v2", 64, True, "int4_g64"),
    ("awq", 128, False, "int4_g128_zp"),
    ("awq", 32, False, "int4_g32_zp"),
]
each_case = pytest.mark.parametrize(("method", "size", "symmetric", "format"), CASES)


def write(
    folder, method="gptq", size=64, symmetric=False, settings=None, tensors=None, part="_proj"
):
    stored, twin = in_int4(method, size, symmetric, part)
    config = fp8_config(
        HIDDEN,
        INNER,
        int4_settings(method, size, symmetric) | (settings or {}),
        torch_dtype="float16",
    )
    stored = {
        name: array for name, array in (stored | (tensors or {})).items() if array is not None
    }
    return write_checkpoint(folder, config, stored), twin


def dequantized(layer, name):
    sublayer, matrix = name.split(".")
    return call(getattr(getattr(layer, sublayer), matrix).dequantize)


@each_case
def test_the_weights_are_exact_and_no_larger_than_on_disk(
    device, random, method, size, symmetric, format, tmp_path
):
    folder, twin = write(tmp_path / "int4", method, size, symmetric)
    layer, expected = MoELayer.from_pretrained(folder, 1), deepseek_state(twin, 1)
    for name in (name for name in expected if ".w_" in name):
        np.testing.assert_array_equal(dequantized(layer, name), expected[name])
    weights = layer.experts.w_in, layer.experts.w_out
    assert {each.format for each in (*weights, layer.shared_expert.w_in)} == {format}
    held = sum(to_numpy(each.values).nbytes + to_numpy(each.scales).nbytes for each in weights)
    on_disk = sum(
        a.nbytes for n, a in in_int4(method, size, symmetric)[0].items() if ".experts." in n
    )
    assert held <= on_disk

    plain = {name: np.ascontiguousarray(array, np.float32) for name, array in twin.items()}
    wide = MoELayer.from_pretrained(
        write_checkpoint(tmp_path / "plain", fp8_config(HIDDEN, INNER, None), plain), 1
    )
    x = normal(random, "float16", 9, HIDDEN)
    assert_rows_close(call(layer, x), call(wide, x.astype(np.float32)))


@each_case
def test_saving_gives_the_same_bytes_and_takes_a_new_layer(
    random, method, size, symmetric, format, tmp_path
):
    source, _ = write(tmp_path / "source", method, size, symmetric)
    copy = save_layers({1: MoELayer.from_pretrained(source, 1)}, source, tmp_path / "same")
    assert (copy / "model.safetensors").read_bytes() == (source / "model.safetensors").read_bytes()

    plain = write_checkpoint(
        tmp_path / "plain", fp8_config(HIDDEN, INNER, None), plain_tensors(HIDDEN, INNER)
    )
    layer = MoELayer.from_pretrained(plain, 1, "float16")
    with pytest.raises(ValueError, match=f"save the result of quantize\\('{format}'\\)"):
        save_layers({1: layer}, source, tmp_path / "new")
    small = layer.quantize("int4", group_size=size, zero_point=not symmetric)
    loaded = MoELayer.from_pretrained(
        save_layers({1: small}, source, tmp_path / "new"), 1, "float16"
    )
    assert_same_state(state_of(loaded), state_of(small))


@pytest.mark.parametrize(
    ("dtype", "part", "expected"),
    [(None, ".experts.", "bfloat16"), ("float32", "_proj", "float32")],
)
def test_the_scales_take_the_layers_dtype(dtype, part, expected, tmp_path):
    folder, _ = write(tmp_path, part=part)
    scales = state_of(MoELayer.from_pretrained(folder, 1, dtype))["experts.w_in.scales"][3, INNER:]
    stored = in_int4("gptq", 64, False, part)[0][UP + "scales"]
    np.testing.assert_array_equal(scales, stored.T.astype(FLOATS[expected]), strict=True)


def test_what_older_tools_add_is_accepted(tmp_path):
    settings = {
        "desc_act": True,
        "static_groups": True,
        "dynamic": {"-:.*attn.*": {}},
        "meta": {"a": 1},
    }
    tensors = {UP + "bias": np.zeros(INNER, np.float16), UP + "g_idx": None}
    MoELayer.from_pretrained(write(tmp_path, settings=settings, tensors=tensors)[0], 1)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("gptq", {"desc_act": True}, "gptq whose desc_act is true"),
        ("gptq", {"bits": 8}, "whose bits is 8, not 4"),
        ("gptq", {"group_size": -1}, "whose group_size is -1, not 32 or 64 or 128"),
        ("gptq", {"group_size": 32}, r"scales must have shape \[8, 128\]"),
        ("gptq", {"checkpoint_format": "marlin"}, 'whose checkpoint_format is "marlin"'),
        ("gptq", {"dynamic": {"+:.*up_proj": {"bits": 8}}}, "whose dynamic changes the settings"),
        ("gptq", {"rotation": "hadamard"}, 'whose rotation is "hadamard", which we do not read'),
        ("gptq", {"sym": True}, "qzeros has zero points, although config.json says"),
        ("awq", {"version": "gemv"}, 'awq whose version is "gemv"'),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "with modelopt NVFP4"),
    ],
    ids=str,
)
def test_settings_that_we_do_not_read(method, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        MoELayer.from_pretrained(write(tmp_path, method, settings=settings)[0], 1)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (
            {UP + "g_idx": np.arange(HIDDEN, dtype=np.int32) % 4},
            r"g_idx reorders the inputs \(desc_act",
        ),
        ({UP + "bias": np.ones(INNER, np.float16)}, "up_proj.bias is not zero"),
        ({UP + "qzeros": np.full((4, INNER // 8), -1, np.int32)}, "qzeros holds a 15"),
        ({UP + "qzeros": None}, "has no tensor .*up_proj.qzeros"),
        (
            {UP + "qweight": np.zeros((32, INNER), np.int16)},
            "qweight must be stored as I32, got I16",
        ),
        (
            {UP + "qweight": None, UP + "weight": np.zeros((INNER, HIDDEN), np.float16)},
            "is in INT4_G64_ZP, but .* is F16",
        ),
        ({BLOCK + "gate.qweight": np.zeros((32, 8), np.int32)}, "the router must not be quantised"),
    ],
)
def test_tensors_that_we_do_not_read(tensors, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        MoELayer.from_pretrained(write(tmp_path, tensors=tensors)[0], 1)
