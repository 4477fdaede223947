"""What from_pretrained returns: values, dtypes, and a layer like any other."""

import tracemalloc

import numpy as np
import pytest
from support import assert_same_state, state_of
from support.checkpoints import (
    HIDDEN,
    INDEX,
    TOP_K,
    deepseek_config,
    deepseek_state,
    deepseek_tensors,
    worst_row_error,
    write_checkpoint,
)

from paddle_moe import MoELayer, reference
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor

# isort: split
import paddle


def tokens(dtype="float32"):
    return np.random.default_rng(1).standard_normal((19, HIDDEN)).astype(FLOATS[dtype])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("index", [1, np.int64(2)])
def test_output_equals_the_reference(index, sharded, tmp_path):
    layer = MoELayer.from_pretrained(str(write_checkpoint(tmp_path, sharded=sharded)), index)
    state, x = deepseek_state(deepseek_tensors(), index), tokens()
    logits = reference.router_gemm(x, state["router.weight"])
    weights, ids = reference.route(
        logits, TOP_K, "sigmoid", True, state["router.selection_bias"], num_groups=2, scale=1.5
    )
    y = reference.fused_experts(x, ids, weights, state["experts.w_in"], state["experts.w_out"])
    y += reference.shared_expert(x, state["shared_expert.w_in"], state["shared_expert.w_out"])
    assert worst_row_error(to_numpy(layer(to_tensor(x))), y) < 1e-4


@pytest.mark.parametrize(
    ("stored", "stored_router", "asked", "experts", "router"),
    [
        ("float32", "float32", None, "float32", "float32"),
        ("float16", "float16", None, "float16", "float16"),
        ("bfloat16", "bfloat16", None, "bfloat16", "bfloat16"),
        ("bfloat16", "float32", None, "bfloat16", "float32"),
        ("float16", "float32", None, "float16", "float32"),
        ("float16", "bfloat16", None, "float16", "float32"),
        ("bfloat16", "float32", "bfloat16", "bfloat16", "float32"),
        ("bfloat16", "float32", "float16", "float16", "float32"),
        ("bfloat16", "bfloat16", "float32", "float32", "float32"),
        ("bfloat16", "bfloat16", np.float16, "float16", "float16"),
        ("float16", "float16", "bfloat16", "bfloat16", "bfloat16"),
        ("float32", "float32", paddle.bfloat16, "bfloat16", "bfloat16"),
    ],
    ids=str,
)
def test_dtypes(stored, stored_router, asked, experts, router, tmp_path):
    tensors = deepseek_tensors(stored, stored_router)
    layer = MoELayer.from_pretrained(write_checkpoint(tmp_path, tensors=tensors), 1, asked)
    dtypes = {"router.weight": router, "router.selection_bias": "float32"}
    expected = {
        name: array.astype(np.float32).astype(FLOATS[dtypes.get(name, experts)])
        for name, array in deepseek_state(tensors, 1).items()
    }
    assert_same_state(state_of(layer), expected)
    assert to_numpy(layer(to_tensor(tokens(experts)))).dtype == FLOATS[experts]


def test_paddles_default_dtype_is_ignored(tmp_path):
    paddle.set_default_dtype("float16")
    try:
        layer = MoELayer.from_pretrained(write_checkpoint(tmp_path), 1)
    finally:
        paddle.set_default_dtype("float32")
    assert_same_state(state_of(layer), deepseek_state(deepseek_tensors(), 1))


def test_parameters_are_trainable_and_on_the_current_device(tmp_path):
    layer = MoELayer.from_pretrained(write_checkpoint(tmp_path), 1)
    x = to_tensor(tokens())
    assert len(layer.parameters()) == 5
    assert layer.router.selection_bias.stop_gradient
    for parameter in layer.parameters():
        assert parameter.trainable
        assert str(parameter.place) == str(x.place)
        assert not parameter.stop_gradient
        gradient = np.full(parameter.shape, 3, np.float32)
        parameter.backward(to_tensor(gradient))
        np.testing.assert_array_equal(to_numpy(parameter.grad), gradient)


@pytest.mark.parametrize("dtype", FLOATS)
def test_state_dict_round_trips(dtype, tmp_path):
    folder = write_checkpoint(tmp_path, tensors=deepseek_tensors(dtype, "float32"))
    saved, other = (MoELayer.from_pretrained(folder, index) for index in (1, 2))
    paddle.save(saved.state_dict(), str(tmp_path / "layer.pdparams"))
    other.set_state_dict(paddle.load(str(tmp_path / "layer.pdparams")))
    assert_same_state(state_of(other), state_of(saved))


def test_a_subclass_initialises_its_own_parameters(tmp_path):
    class Custom(MoELayer):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.gain = self.create_parameter([3])

    layer = Custom.from_pretrained(write_checkpoint(tmp_path), 1)
    assert to_numpy(layer.gain).shape == (3,)


def test_other_layers_shards_are_not_needed(tmp_path):
    write_checkpoint(tmp_path, sharded=True)
    (tmp_path / "model-2a.safetensors").unlink()
    (tmp_path / "model-2b.safetensors").write_bytes(b"corrupt")
    layer = MoELayer.from_pretrained(tmp_path, 1)
    assert_same_state(state_of(layer), deepseek_state(deepseek_tensors(), 1))


def test_host_arrays_peak_near_one_copy(tmp_path):
    tensors = deepseek_tensors("bfloat16", hidden=520, inner=250)
    config = deepseek_config(hidden_size=520, moe_intermediate_size=250)
    write_checkpoint(tmp_path, config, tensors)
    tracemalloc.start()
    try:
        layer = MoELayer.from_pretrained(tmp_path, 1, "float32")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    expected = {name: a.astype(np.float32) for name, a in deepseek_state(tensors, 1).items()}
    assert_same_state(state_of(layer), expected)
    assert peak < 1.2 * sum(array.nbytes for array in expected.values())


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_as_windows_saves_it(encoding, newline, tmp_path):
    write_checkpoint(tmp_path, sharded=True)
    for path in (tmp_path / "config.json", tmp_path / INDEX):
        path.write_text(path.read_text(), encoding, newline=newline)
    layer = MoELayer.from_pretrained(tmp_path, 1)
    assert layer.router.scale == 1.5
    assert_same_state(state_of(layer), deepseek_state(deepseek_tensors(), 1))
