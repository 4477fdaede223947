"""Checkpoints go both ways unchanged."""

import gc
import weakref

import numpy as np
import paddle
import pytest
import safetensors.numpy
from paddleformers.transformers.model_utils import faster_set_state_dict
from support import assert_same_bits, assert_same_state
from tiny_models import (
    KINDS,
    in_our_layout,
    last_block,
    loss_of,
    model_class,
    patched_model,
    snapshot,
    tiny_model,
)

from paddle_moe._dtypes import to_numpy
from paddle_moe.integrations.paddleformers import patch

# Contiguous pieces, half matrices, interleaved columns, and the stock model's own stacks.
each_layout = pytest.mark.parametrize(
    "kind", ["qwen3_moe", "deepseek_v3", "gpt_oss", "glm4_moe+stacked"]
)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
FORMATS = {
    "flex": ({}, {}),
    "hf": ({"save_checkpoint_format": ""}, {"load_checkpoint_format": ""}),
    "paddle": (
        {"save_checkpoint_format": "", "save_to_hf": False},
        {"load_checkpoint_format": "", "convert_from_hf": False},
    ),
}


def assert_holds(patched, stock_state):
    """In the parameters that the kernels read, and not just in what `state_dict` shows."""
    expected = in_our_layout(stock_state)
    for name, parameter in patched.named_parameters():
        assert_same_bits(to_numpy(parameter), expected[name])
    assert_same_state(snapshot(patched), stock_state)


def shapes(sharded):
    return [(key, each.key, each.global_shape, each.local_shape) for key, each in sharded.items()]


@each_dtype
@pytest.mark.parametrize("kind", KINDS)
def test_the_state_dict_is_the_stock_one(kind, dtype):
    model = tiny_model(kind, dtype=dtype)
    state, sharded = snapshot(model), shapes(model.sharded_state_dict())
    names = [each.name for each in model.state_dict().values()]
    patch(model)
    assert list(model.state_dict()) == list(state)
    assert [each.name for each in model.state_dict().values()] == names
    assert shapes(model.sharded_state_dict()) == sharded
    assert_holds(model, state)


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
def test_biases_keep_their_entries(kind):
    patched = patched_model(kind, seed=1, mlp_bias=True)
    stock = tiny_model(kind, mlp_bias=True)
    assert list(patched.state_dict()) == list(stock.state_dict())
    patched.set_state_dict(stock.state_dict())
    assert_holds(patched, snapshot(stock))


@each_dtype
@each_layout
@pytest.mark.parametrize("as_arrays", [False, True])
def test_set_state_dict_goes_both_ways(kind, dtype, as_arrays, tmp_path):
    stock, patched = tiny_model(kind, 0, dtype), patched_model(kind, 1, dtype)
    path = str(tmp_path / "model.pdparams")
    paddle.save(stock.state_dict(), path)
    assert patched.set_state_dict(paddle.load(path, return_numpy=as_arrays)) == ([], [])
    assert_holds(patched, snapshot(stock))

    other = tiny_model(kind, 2, dtype)
    paddle.save(patched.state_dict(), path)
    assert other.set_state_dict(paddle.load(path, return_numpy=as_arrays)) == ([], [])
    assert_same_state(snapshot(other), snapshot(stock))


@each_layout
def test_one_patched_model_loads_anothers_state_dict_and_its_own(kind):
    source, target = patched_model(kind), patched_model(kind, seed=1)
    target.set_state_dict(source.state_dict())
    target.set_state_dict(target.state_dict())
    assert_holds(target, snapshot(tiny_model(kind)))


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_a_partial_load_changes_only_its_entry():
    model = patched_model("deepseek_v3")
    state, key = snapshot(model), "model.layers.1.mlp.experts.3.up_proj.weight"
    state[key] += 1
    missing, unexpected = model.set_state_dict({key: state[key]})
    assert set(missing) == state.keys() - {key} and not unexpected
    assert_holds(model, state)


def test_a_wrong_dtype_is_refused():
    model = patched_model("deepseek_v3")
    state, key = snapshot(model), "model.layers.1.mlp.experts.3.up_proj.weight"
    with pytest.raises(ValueError, match=r"experts.3.up_proj.weight must be .*float32"):
        model.set_state_dict({**state, key: state[key].astype(np.float16)})
    assert_holds(model, state)


@each_dtype
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", [*KINDS[:6], "qwen3_moe+stacked"])
def test_save_pretrained_writes_what_the_stock_model_would(kind, format, dtype, tmp_path):
    saving, loading = FORMATS[format]
    stock, patched = tiny_model(kind, 0, dtype), patched_model(kind, 1, dtype)
    patched.set_state_dict(stock.state_dict())  # so that nothing from before patching would do
    folders = tmp_path / "stock", tmp_path / "patched"
    for model, folder in zip((stock, patched), folders, strict=True):
        model.save_pretrained(str(folder), **saving)
    theirs, ours = ({p.name: p.read_bytes() for p in folder.iterdir()} for folder in folders)
    assert theirs.keys() == ours.keys()
    for name in theirs:
        if not name.endswith(".pdparams"):  # a pickle, which holds this process's tensor names
            assert ours[name] == theirs[name], name

    loaded = model_class(kind).from_pretrained(str(folders[1]), **loading)
    patch(loaded)
    expected, actual = snapshot(stock), snapshot(loaded)
    # PaddleFormers changes the dtype of some routers, with or without us.
    for key in (key for key in expected if ".experts." in key):
        assert_same_bits(actual[key], expected[key])


@each_layout
def test_safetensors_saves_the_entries_as_they_are(kind):
    arrays = {key: each.numpy() for key, each in patched_model(kind).state_dict().items()}
    saved = safetensors.numpy.load(safetensors.numpy.save(arrays))
    assert_same_state(saved, snapshot(tiny_model(kind)))


@each_dtype
@each_layout
@pytest.mark.parametrize("method", ["state_dict", "sharded_state_dict"])
def test_distributed_checkpoints_go_both_ways(kind, dtype, method, tmp_path):
    stock, patched = tiny_model(kind, 0, dtype), patched_model(kind, 1, dtype)
    paddle.distributed.save_state_dict(getattr(stock, method)(), str(tmp_path / "stock"))
    paddle.distributed.load_state_dict(getattr(patched, method)(), str(tmp_path / "stock"))
    assert_holds(patched, snapshot(stock))

    other = tiny_model(kind, 2, dtype)
    paddle.distributed.save_state_dict(getattr(patched, method)(), str(tmp_path / "patched"))
    paddle.distributed.load_state_dict(getattr(other, method)(), str(tmp_path / "patched"))
    assert_same_state(snapshot(other), snapshot(stock))


@each_dtype
@each_layout
def test_the_loader_for_large_models(kind, dtype):
    """PaddleFormers takes it for more than 4000 tensors."""
    patched, stock = patched_model(kind, 1, dtype), tiny_model(kind, 0, dtype)
    expected = snapshot(stock)
    assert faster_set_state_dict(patched, stock.state_dict()) == []
    assert_holds(patched, expected)


@each_layout
@pytest.mark.parametrize(
    "write",
    [
        lambda entry, value: entry.set_value(value),
        lambda entry, value: entry.copy_(value, True),
        lambda entry, value: paddle.assign(value, entry),
        lambda entry, value: entry.__setitem__(..., value),
    ],
    ids=["set_value", "copy_", "assign", "setitem"],
)
def test_writing_to_a_held_state_dict_reaches_the_next_forward_pass(kind, write):
    source, model = patched_model(kind), patched_model(kind, seed=1)
    held = model.state_dict()
    with paddle.no_grad():
        for key, value in source.state_dict().items():
            write(held[key], value)
    assert loss_of(model).item() == loss_of(source).item()
    assert_same_state({key: each.numpy() for key, each in held.items()}, snapshot(source))


@each_layout
def test_a_held_state_dict_does_not_undo_training(kind):
    model = patched_model(kind)
    held, w_in = model.state_dict(), last_block(model).experts.w_in
    before = w_in.numpy().copy()
    loss_of(model).backward()
    paddle.optimizer.SGD(0.1, parameters=model.parameters()).step()
    trained = w_in.numpy().copy()
    del held
    assert not np.array_equal(trained, before)
    assert_same_bits(w_in.numpy(), trained)
    assert_holds(model, snapshot(model))


@each_layout
def test_a_state_dict_between_forward_and_backward_is_harmless(kind):
    models = patched_model(kind), patched_model(kind)
    losses = [loss_of(model) for model in models]
    models[0].state_dict()
    for loss in losses:
        loss.backward()
    assert_same_bits(*(last_block(model).experts.w_in.grad.numpy() for model in models))


@each_layout
def test_casting_after_patching(kind):
    model = patched_model(kind)
    model.to(dtype="bfloat16")
    assert_holds(model, snapshot(tiny_model(kind, dtype="bfloat16")))


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_held_once(kind):
    model = tiny_model(kind)
    size = sum(each.size for each in model.parameters())
    stock = [weakref.ref(each) for each in model.parameters()]
    patch(model)
    entries = [weakref.ref(each) for each in model.state_dict().values()]
    gc.collect()
    own = {id(each) for each in [*model.parameters(), *model.buffers()]}
    assert all(each() is None or id(each()) in own for each in stock + entries)
    assert sum(each.size for each in model.parameters()) == size


def test_contiguous_entries_are_views():
    experts = last_block(patched_model("qwen3_moe")).experts
    entry = experts.state_dict()["3.up_gate_proj.weight"]
    assert entry._is_shared_buffer_with(experts.w_in)
