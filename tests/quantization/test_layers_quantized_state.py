"""Saving and loading quantised layers."""

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import StateDictHook
from support import (
    assert_same_bits,
    assert_same_state,
    call,
    forget_failed_launches,
    normal,
    randomize,
    state_of,
)
from support.layers import EVERYTHING, HIDDEN, new_layer, quantized_layer
from support.quantized import each_format, weight_dtype

from paddle_moe import Experts, MoELayer, reference
from paddle_moe._dtypes import to_numpy


def new_model(random, format):
    return paddle.nn.Sequential(*(quantized_layer(random, format) for _ in range(2)))


def empty_layer(format):
    with paddle.LazyGuard():
        return MoELayer(HIDDEN, 40, 12, 3, weight_dtype(format), **EVERYTHING).quantize(format)


@each_format
def test_the_state_dict_holds_the_stored_form(device, random, format):
    layer, state = new_layer(random, weight_dtype(format))
    expected = {name: array for name, array in state.items() if ".w_" not in name}
    for block in ("experts", "shared_expert"):
        expected[f"{block}.quant_version"] = np.int32([1])
        expected[f"{block}.quant_format"] = np.int32(VERSION_1[format]["quant_format"])
        for name in (f"{block}.w_in", f"{block}.w_out"):
            stored = reference.quantize_weight(state[name], format, gated=name.endswith("w_in"))
            expected[f"{name}.values"], expected[f"{name}.scales"] = stored
    assert_same_state(state_of(layer.quantize(format)), expected)


@each_format
@pytest.mark.parametrize("return_numpy", [False, True])
@pytest.mark.parametrize("empty", [False, True])
def test_a_parent_saves_and_loads(device, random, tmp_path, format, empty, return_numpy):
    saved, path = new_model(random, format), str(tmp_path / "model.pdparams")
    paddle.save(saved.state_dict(), path)
    if empty:
        loaded = paddle.nn.Sequential(empty_layer(format), empty_layer(format))
    else:
        loaded = new_model(random, format)
    assert loaded.set_state_dict(paddle.load(path, return_numpy=return_numpy)) == ([], [])
    assert_same_state(state_of(loaded), state_of(saved))
    x = normal(random, weight_dtype(format), 19, HIDDEN)
    assert_same_bits(call(loaded, x), call(saved, x))


def test_loading_keeps_the_weights_addresses(device, random):
    model = new_model(random, "int8")
    weight = model[0].experts.w_in
    before = weight.values.data_ptr(), weight.scales.data_ptr()
    model.set_state_dict(new_model(random, "int8").state_dict())
    weight = model[0].experts.w_in
    assert (weight.values.data_ptr(), weight.scales.data_ptr()) == before


def test_an_empty_layer_holds_no_values_and_says_so(device):
    layer = empty_layer("int4")
    forget_failed_launches()
    layer.to(paddle.get_device())
    assert not layer.experts.w_in.values._is_initialized()
    with pytest.raises(ValueError, match="w_in holds no data"):
        call(layer, np.ones((3, HIDDEN), np.float32))
    with pytest.raises(ValueError, match="experts.w_in holds no data: load a state dict"):
        layer.state_dict()


LAST = "1.shared_expert."


@pytest.mark.parametrize(
    ("key", "change", "error", "message"),
    [
        ("quant_version", lambda a: a + 1, ValueError, "is 2, but .* reads only version 1"),
        ("quant_format", lambda a: a + 1, ValueError, "says int4, but the layer is in int8"),
        ("quant_format", lambda a: a + 97, ValueError, "says the unknown format 99"),
        ("w_out.values", lambda a: a.T, ValueError, r"must be uint8 of shape \[136, 56\]"),
        ("w_out.scales", lambda a: a[1:], ValueError, r"must be float32 of shape \[136, 1\]"),
        ("w_out.scales", lambda a: a.astype("f2"), ValueError, "must be float32 .*, got float16"),
        ("w_out.scales", lambda a: a.tolist(), TypeError, "must be a paddle.Tensor or an array"),
        ("w_out.scales", None, ValueError, "which a quantised layer needs"),
        ("quant_version", None, ValueError, "which a quantised layer needs"),
    ],
)
def test_a_bad_entry_is_refused_and_nothing_changes(device, random, key, change, error, message):
    model, state = new_model(random, "int8"), state_of(new_model(random, "int8"))
    before, entry = state_of(model), state.pop(LAST + key)
    if change:
        state[LAST + key] = change(entry)
    with pytest.raises(error, match=f"{LAST}{key},? {message}"):
        model.set_state_dict(state)
    assert_same_state(state_of(model), before)


def test_the_wrong_kind_of_state_is_refused_and_nothing_changes(device, random):
    plain, small = new_layer(random)[0], new_layer(random)[0].quantize("fp8")
    for target, source, options, message in [
        (plain, small, {}, "experts.w_in is quantised in the state dict, but not in the layer"),
        (small, plain, {}, "experts.w_in is quantised in the layer, but not in the state dict"),
        (small, plain.quantize("int4"), {}, "says int4, but the layer is in fp8"),
        (small, plain.quantize("fp8"), {"use_structured_name": False}, "use_structured_name=True"),
    ]:
        before = state_of(target)
        with pytest.raises(ValueError, match=message):
            target.set_state_dict(source.state_dict(), **options)
        assert_same_state(state_of(target), before)


def test_a_partial_load_may_leave_out_a_whole_layer(device, random):
    model, state = new_model(random, "fp8"), state_of(new_model(random, "fp8"))
    before, first = state_of(model), {n: a for n, a in state.items() if n.startswith("0.")}
    with pytest.warns(UserWarning, match="Skip loading"):
        missing, _ = model.set_state_dict(first)
    assert set(missing) == state.keys() - first.keys()
    assert_same_state(state_of(model), before | first)


def test_a_save_dtype_may_not_round_the_scales(random):
    layer = Experts(8, 8, 2)
    randomize(layer, random)
    small = layer.quantize("int8")
    small.register_state_dict_hook(StateDictHook("float32"))  # as `amp.decorate` does
    assert_same_state(state_of(small), state_of(layer.quantize("int8")))
    small.register_state_dict_hook(StateDictHook("float16"))
    with pytest.raises(ValueError, match="save_dtype=float16 would cast"):
        small.state_dict()


# Version 1 of the stored form, for one gated expert with H = 3 and I = 1. Never edit these.
W_IN = [[[1, 6], [-2, 0], [3.5, -3]]]
W_IN_E2M1 = [[[1, 6], [-2, 0], [3, -3]]]  # It has no 3.5.
W_OUT = [[[2, -1, 0.5]]]
VERSION_1 = {
    "fp8": {
        "quant_format": [1],
        "w_in.values": [[[0x40, 0xC8, 0x4E], [0x40, 0x00, 0xB8]]],
        "w_in.scales": [[[0.5], [3]]],
        "w_out.values": [[[0x50], [0xC8], [0x40]]],
        "w_out.scales": [[[0.25]]],
    },
    "int8": {
        "quant_format": [2],
        "w_in.values": [[[0x02, 0xFC, 0x07], [0x02, 0x00, 0xFF]]],
        "w_in.scales": [[[0.5], [3]]],
        "w_out.values": [[[0x40], [0x80], [0x01]]],
        "w_out.scales": [[[2**-5], [2**-7], [0.5]]],
    },
    "int4": {
        "quant_format": [3],
        "w_in.values": [[[0xC2, 0x07], [0x02, 0x0F]]],
        "w_in.scales": [[[0.5], [3]]],
        "w_out.values": [[[0x08], [0x0F], [0x01]]],
        "w_out.scales": [[[-0.25], [1], [0.5]]],
    },
    "mxfp4": {
        "quant_format": [4],
        "w_in.values": [[[0xC2, 0x05], [0x05, 0x0B]]],
        "w_in.scales": [[[127], [128]]],
        "w_out.values": [[[0x06], [0x09], [0x02]]],
        "w_out.scales": [[[126], [128], [126]]],
    },
    "bf12": {
        "quant_format": [5],
        "w_in.values": [[[0x00, 0x07, 0xF8, 0xE0, 0x07], [0xC0, 0x07, 0x00, 0x40, 0x0F]]],
        "w_in.scales": [[[2], [4]]],
        "w_out.values": [[[0x80, 0x07], [0x80, 0x0F], [0x80, 0x07]]],
        "w_out.scales": [[[2], [1], [0.5]]],
    },
    "int4_g32_zp": {
        "quant_format": [8],
        "w_in.values": [[[0xA0, 0x05, 0xFE], [0x35, 0x02, 0x03]]],
        "w_in.scales": [[[0.5], [3]]],
        "w_out.values": [[[0x00, 0xF8], [0x06, 0x07], [0x01, 0x00]]],
        "w_out.scales": [[[0.25], [1], [0.5]]],
    },
}


@each_format
def test_version_1_is_read_for_ever(device, format):
    dtypes = {"values": np.uint8, "scales": np.uint8 if format == "mxfp4" else np.float32}
    state = {
        name: np.array(entry, dtypes.get(name.partition(".")[2], np.int32))
        for name, entry in {"quant_version": [1], **VERSION_1[format]}.items()
    }
    with paddle.LazyGuard():
        experts = Experts(3, 1, 1, weight_dtype(format)).quantize(format)
    assert experts.set_state_dict(state) == ([], [])
    assert to_numpy(experts.w_in.dequantize()).tolist() == (
        W_IN_E2M1 if format == "mxfp4" else W_IN
    )
    assert to_numpy(experts.w_out.dequantize()).tolist() == W_OUT
    assert_same_state(state_of(experts), state)
