"""A router keeps its width, and loads its entries however they were saved."""

import copy

import numpy as np
import paddle
import pytest
from support import assert_same_bits, assert_same_state, call, load, normal, state_of
from support.checkpoints import EXPERTS, HIDDEN, deepseek_tensors, write_checkpoint
from support.fp8_checkpoints import fp8_config, in_fp8, plain_tensors
from support.layers import auto_cast, decorate

from paddle_moe import MoELayer, reference
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor

TENSORS = deepseek_tensors("bfloat16", "float32")
WEIGHT = TENSORS["model.layers.1.mlp.gate.weight"]
BIAS_NAME = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path, tensors=TENSORS)


def test_a_float32_router_chooses_the_checkpoints_experts(device, random, folder):
    layer = MoELayer.from_pretrained(folder, 1, "bfloat16")
    x = normal(random, "bfloat16", 2000, HIDDEN)
    logits = reference.router_gemm(x, WEIGHT)
    _, ids = reference.route(logits, 2, "sigmoid", True, TENSORS[BIAS_NAME], num_groups=2)
    assert np.array_equal(call(layer, x, None, True)[2], ids)


def test_it_stays_float32_under_amp_and_when_quantised(random, folder):
    layer = MoELayer.from_pretrained(folder, 1, "bfloat16")
    x = normal(random, "bfloat16", 9, HIDDEN)
    logits = call(layer, x, None, True)[1]
    decorate(paddle.nn.Sequential(layer), "bfloat16")
    for each in (layer, layer.quantize("int8")):
        assert_same_bits(to_numpy(each.router.weight), WEIGHT)
        with auto_cast("O2", "bfloat16"):
            assert_same_bits(call(each, x, None, True)[1], logits)


def test_it_stays_float32_beside_fp8(tmp_path):
    tensors = in_fp8(plain_tensors(inner=128))[0]
    name = "model.layers.1.mlp.gate.weight"
    tensors[name] = tensors[name].astype(np.float32)
    write_checkpoint(tmp_path, fp8_config(inner=128), tensors)
    layer = MoELayer.from_pretrained(tmp_path, 1, "bfloat16")
    assert_same_bits(to_numpy(layer.router.weight), tensors[name])


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize(("stored", "asked"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_router_dtype_decides(tmp_path, dtype, stored, asked):
    write_checkpoint(tmp_path, tensors=deepseek_tensors("bfloat16", stored))
    layer = MoELayer.from_pretrained(tmp_path, 1, dtype, router_dtype=asked)
    expected = WEIGHT.astype(FLOATS["bfloat16"]).astype(FLOATS[asked])
    assert_same_bits(to_numpy(layer.router.weight), expected)
    with pytest.raises(ValueError, match="router_dtype must be float32 or bfloat16, got float16"):
        MoELayer.from_pretrained(tmp_path, 1, dtype, router_dtype="float16")


@pytest.mark.parametrize("return_numpy", [False, True])
def test_a_state_dict_with_a_rounded_router_loads(folder, return_numpy):
    model, path = paddle.nn.Sequential(MoELayer.from_pretrained(folder, 1)), str(folder / "state")
    rounded = WEIGHT.astype(FLOATS["bfloat16"])
    paddle.save({**model.state_dict(), "0.router.weight": to_tensor(rounded)}, path)
    assert model.set_state_dict(paddle.load(path, return_numpy=return_numpy)) == ([], [])
    assert_same_bits(to_numpy(model[0].router.weight), rounded.astype(np.float32))


def new_layer(_folder):
    return MoELayer(HIDDEN, 8, EXPERTS, 2, selection_bias=True)


MAKERS = {
    "new": new_layer,
    "pretrained": lambda folder: MoELayer.from_pretrained(folder, 1),
    "copied": lambda folder: copy.deepcopy(new_layer(folder)),
    "quantised": lambda folder: new_layer(folder).quantize("int8"),
    "moved": lambda folder: new_layer(folder).to("cpu", "float16"),
}
SWAPS = {
    "data": lambda router, tensor: setattr(router.selection_bias, "data", tensor),
    "buffer": lambda router, tensor: setattr(router, "selection_bias", tensor),
    "row": lambda router, tensor: setattr(router, "selection_bias", tensor.reshape([1, -1])),
}


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("swap", SWAPS)
def test_a_swapped_selection_bias_loads_in_every_form(random, folder, maker, swap):
    layer = MAKERS[maker](folder)
    SWAPS[swap](layer.router, paddle.ones([EXPERTS]))
    for dtype in FLOATS:
        for shape in ([EXPERTS], [1, EXPERTS]):
            bias = normal(random, dtype, *shape)
            load(layer, state_of(layer) | {"router.selection_bias": bias})
            actual = to_numpy(layer.router.selection_bias)
            assert_same_bits(actual.ravel(), bias.astype(np.float32).ravel())


def test_a_half_precision_bias_loads_by_its_tensors_name(random):
    router, bias = new_layer(None).router, normal(random, "float16", EXPERTS)
    state = {router.weight.name: router.weight, router.selection_bias.name: bias}
    assert router.set_state_dict(state, use_structured_name=False) == ([], [])
    assert_same_bits(to_numpy(router.selection_bias), bias.astype(np.float32))


def test_a_checkpoints_selection_bias_may_be_a_row(folder):
    write_checkpoint(folder / "row", tensors=TENSORS | {BIAS_NAME: TENSORS[BIAS_NAME][None]})
    row, plain = (state_of(MoELayer.from_pretrained(each, 1)) for each in (folder / "row", folder))
    assert_same_state(row, plain)
