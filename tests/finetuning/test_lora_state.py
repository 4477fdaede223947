"""Saving and loading adapters, and the options and pickles of layers that may have them."""

import copy

import numpy as np
import paddle
import pytest
from support import (
    assert_same_bits,
    assert_same_state,
    call,
    normal,
    random_layer,
    randomize,
    state_of,
)
from support.checkpoints import write_checkpoint
from support.finetuning import ADAPTER_KEYS
from support.layers import EVERYTHING, each_copier

from paddle_moe import ExpertChoiceLayer, Experts, MoELayer, Router, SharedExpert, ops
from paddle_moe._bench.memory import peak_bytes
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor
from paddle_moe.checkpoints import save_layers

SIZES = HIDDEN, _, _, _ = 24, 16, 12, 3
SCALE = "experts.lora_scale"
OPTIONS = ["fuse_main_grad", "batch_invariant"]


def base(dtype="float32"):
    return random_layer(np.random.default_rng(1), SIZES, dtype=dtype, **EVERYTHING)[0]


def adapters(random, dtype="float32", rank=4):
    shapes = (12, 24, rank), (12, rank, 32), (12, 16, rank), (12, rank, 24)
    arrays = (normal(random, dtype, *shape, scale=0.2) for shape in shapes)
    return dict(zip(ADAPTER_KEYS, arrays, strict=True)) | {SCALE: np.array([0.75], np.float32)}


def adapted(random, dtype="float32"):
    layer = base(dtype)
    layer.set_lora_state_dict(adapters(random, dtype))
    return layer


def saved(layer):
    return {name: to_numpy(each) for name, each in layer.lora_state_dict().items()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("has_adapters", [False, True])
def test_adapters_pass_through_a_file_with_their_scale(
    device, random, tmp_path, dtype, has_adapters
):
    state, source, target = adapters(random, dtype), base(dtype), base(dtype)
    source.set_lora_state_dict(state)
    assert_same_state(saved(source), state)
    paddle.save(source.lora_state_dict(), str(tmp_path / "adapters"))
    x = normal(random, dtype, 7, HIDDEN)
    if has_adapters:
        target.add_lora(4, 32)
        addresses = [each.data_ptr() for each in target.parameters()]
    assert not np.array_equal(call(target, x), call(source, x))
    target.set_lora_state_dict(paddle.load(str(tmp_path / "adapters"), return_numpy=has_adapters))
    assert_same_bits(call(target, x), call(source, x))
    assert target.experts.w_in.stop_gradient and not target.experts.lora_in_b.stop_gradient
    if has_adapters:
        assert [each.data_ptr() for each in target.parameters()] == addresses


def test_loaded_adapters_are_copies_in_the_layers_dtype(device, random):
    source, same, half = adapted(random), base(), base("bfloat16")
    for layer in (same, half):
        layer.set_lora_state_dict(source.lora_state_dict())
    assert same.experts.lora_in_a.data_ptr() != source.experts.lora_in_a.data_ptr()
    for name in ADAPTER_KEYS:
        assert_same_bits(saved(half)[name], saved(source)[name].astype(FLOATS["bfloat16"]))


def test_experts_use_their_own_keys_and_may_adapt_one_matrix(random):
    state = {name.removeprefix("experts."): each for name, each in adapters(random).items()}
    del state["lora_in_a"], state["lora_in_b"]
    experts = Experts(24, 16, 12)
    w_in, w_out = to_numpy(experts.w_in), to_numpy(experts.w_out)
    experts.set_lora_state_dict(state)
    assert_same_state(saved(experts), state)
    experts.merge_lora()
    assert_same_bits(to_numpy(experts.w_in), w_in)
    expected = w_out + 0.75 * state["lora_out_a"] @ state["lora_out_b"]
    np.testing.assert_allclose(to_numpy(experts.w_out), expected, atol=1e-7)


def without(state, *names):
    return {name: each for name, each in state.items() if name not in names}


@pytest.mark.parametrize("has_adapters", [False, True])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda s: list(s), TypeError, "state must be a dict of tensors, got list"),
        (lambda s: {}, ValueError, "lacks experts.lora_in_a"),
        (lambda s: without(s, SCALE), ValueError, "lacks experts.lora_scale"),
        (lambda s: without(s, ADAPTER_KEYS[3]), ValueError, "lora_out_b"),
        (lambda s: s | {"router.weight": 0}, ValueError, "no place for .* router.weight"),
        (lambda s: s | {SCALE: np.array([np.nan])}, ValueError, "lora_scale must be finite"),
        (lambda s: s | {ADAPTER_KEYS[3]: [1.0]}, TypeError, "lora_out_b must be a paddle.Tensor"),
        (
            lambda s: s | {ADAPTER_KEYS[3]: s[ADAPTER_KEYS[3]][:, :2]},
            ValueError,
            r"shape \[12, 4, 24\]",
        ),
        (
            lambda s: s | {ADAPTER_KEYS[3]: s[ADAPTER_KEYS[3]].astype(int)},
            ValueError,
            "got paddle.int64",
        ),
    ],
)
def test_a_bad_state_changes_nothing(random, has_adapters, spoil, error, message):
    layer = adapted(random) if has_adapters else base()
    before = state_of(layer)
    with pytest.raises(error, match=message):
        layer.set_lora_state_dict(spoil(adapters(random)))
    assert_same_state(state_of(layer), before)


@pytest.mark.parametrize("format", [None, "int4"])
def test_a_whole_state_dict_never_loses_its_adapters(random, format):
    source, target, other = (
        each.quantize(format) if format else each for each in (adapted(random), base(), base())
    )
    state = paddle.nn.Sequential(source).state_dict()
    with pytest.raises(ValueError, match=r"has 0.experts.lora_in_a, .* call add_lora\(\) first"):
        paddle.nn.Sequential(target).set_state_dict(state)
    other.add_lora(2)
    with pytest.raises(ValueError, match=r"lora_in_a must have shape \[12, 24, 2\]"):
        paddle.nn.Sequential(other).set_state_dict(state)
    target.add_lora(4, 3)
    assert paddle.nn.Sequential(target).set_state_dict(state) == ([], [])
    x = normal(random, "float32", 7, HIDDEN)
    assert_same_bits(call(target, x), call(source, x))


def test_a_checkpoint_takes_only_merged_adapters(device, random, tmp_path):
    source = write_checkpoint(tmp_path / "source")
    layer = MoELayer.from_pretrained(source, 1, batch_invariant=True, fuse_main_grad=True)
    assert layer.batch_invariant and layer.fuse_main_grad
    layer.add_lora(4)
    randomize(layer, random)
    with pytest.raises(ValueError, match=r"layer 1 has adapters, .* call merge_lora\(\) first"):
        save_layers({1: layer}, source, tmp_path / "copy")
    layer.merge_lora()
    loaded = MoELayer.from_pretrained(save_layers({1: layer}, source, tmp_path / "copy"), 1)
    assert_same_state(state_of(loaded), state_of(layer))


def test_merging_copies_one_expert_at_a_time():
    experts = Experts(256, 128, 32)
    experts.add_lora(4)
    assert peak_bytes(experts.merge_lora) < to_numpy(experts.w_out).nbytes / 2


@each_copier
def test_a_copy_has_its_own_adapters(random, copier):
    layer, x = adapted(random), normal(random, "float32", 7, HIDDEN)
    expected, other = call(layer, x), copier(layer)
    layer.set_lora_state_dict(adapters(random))
    assert_same_bits(call(other, x), expected)


def test_a_layer_that_an_earlier_release_pickled_has_the_defaults(random):
    layer, x = base(), normal(random, "float32", 7, HIDDEN)
    expected = call(layer, x)
    for sublayer in layer.sublayers():  # A pickle holds the attributes, the cached ones included.
        for name in OPTIONS:
            del vars(sublayer)[name], sublayer._snapshot.settings[name]
    old, composed = copy.deepcopy(layer), copy.deepcopy(layer)
    composed.router.register_forward_post_hook(lambda *_: None)
    assert old.fuse_main_grad is old.batch_invariant is False
    assert_same_bits(call(old, x), expected)
    np.testing.assert_allclose(call(composed, x), expected, atol=1e-5)
    old.batch_invariant = True
    old.set_lora_state_dict(adapters(random))
    assert not np.array_equal(call(old, x), expected)


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_reaches_every_sublayer(name):
    layer = MoELayer(8, 8, 4, 2, shared_intermediate_size=8, **{name: True})
    for value in (True, False):
        assert [getattr(each, name) for each in layer.sublayers(True)] == [value] * 4
        assert getattr(layer.quantize("int8"), name) is value
        setattr(layer, name, np.False_)
    for make in (lambda **o: Router(8, 4, 2, **o), lambda **o: SharedExpert(8, 8, **o)):
        with pytest.raises(TypeError, match=f"{name} must be True or False"):
            make(**{name: "yes"})


def test_batch_invariance_is_refused_where_the_batch_decides():
    capped = MoELayer(8, 8, 4, 2, capacity_factor=1.0)
    invariant = MoELayer(8, 8, 4, 2, batch_invariant=True)
    x = to_tensor(np.ones((1, 4, 8), np.float32))
    weights, ids = capped.router(x)
    tensors = x, ids, weights, capped.experts.w_in, capped.experts.w_out
    for action in (
        lambda: MoELayer(8, 8, 4, 2, capacity_factor=1.0, batch_invariant=True),
        lambda: setattr(capped, "batch_invariant", True),
        lambda: setattr(invariant, "capacity_factor", 1.0),
        lambda: ops.fused_experts(*tensors, capacity_factor=1.0, batch_invariant=True),
    ):
        with pytest.raises(ValueError, match="batch_invariant cannot be combined with capacity"):
            action()
    assert not capped.router.batch_invariant and invariant.capacity_factor is None
    choosing = ExpertChoiceLayer(8, 8, 4)
    choosing.experts.batch_invariant = True
    with pytest.raises(ValueError, match="batch_invariant is for token choice"):
        choosing(x)
