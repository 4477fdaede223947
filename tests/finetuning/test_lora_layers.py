"""`add_lora` and `merge_lora`, and adapters under AMP, recomputation, tracers and sharding."""

import copy

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec
from support import (
    assert_rows_close,
    assert_same_bits,
    assert_same_state,
    call,
    each_dtype,
    each_route,
    normal,
    random_layer,
    state_of,
)
from support.backward import each_tracer
from support.finetuning import ADAPTER_KEYS
from support.layers import EVERYTHING, auto_cast, decorate, expected_output

from paddle_moe import ExpertChoiceLayer, Experts, MoELayer, ops
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor

SIZES = HIDDEN, INNER, EXPERTS, TOP_K = 72, 40, 12, 3
OWN = [f"experts.{name}" for name in ("w_in", "w_out", "b_in", "b_out")]


def trained(layer, random, rank=8):
    """Adds adapters, of the scale 1.5, whose b's are not zero."""
    layer.add_lora(rank, 1.5 * rank)
    for b in (layer.experts.lora_in_b, layer.experts.lora_out_b):
        values = normal(random, to_numpy(b).dtype.name, *b.shape, scale=0.2)
        to_tensor(values)._share_buffer_to(b)
    return layer


def adapted(random, dtype="float32", composed=False, format=None):
    layer, _ = random_layer(random, SIZES, composed, dtype=dtype, **EVERYTHING)
    return trained(layer.quantize(format) if format else layer, random)


def merged_state(state):
    """In float64."""
    state = {name: each.astype(np.float64) for name, each in state.items()}
    for matrix in ("in", "out"):
        a, b = (state.pop(f"experts.lora_{matrix}_{half}") for half in "ab")
        state[f"experts.w_{matrix}"] += 1.5 * a @ b
    return state


def trainable(layer):
    return {name for name, each in layer.named_parameters() if not each.stop_gradient}


def step(function, layer, x, dy):
    """y, and the gradients of x and of whatever the layer trains."""
    for parameter in layer.parameters():
        parameter.clear_gradient(False)
    leaf = to_tensor(x)
    leaf.stop_gradient = False
    y = function(leaf)
    y.backward(to_tensor(dy))
    found = {name: p.grad for name, p in layer.named_parameters() if not p.stop_gradient}
    return {name: to_numpy(each) for name, each in {"y": y, "x": leaf.grad, **found}.items()}


@each_dtype
def test_new_adapters_change_nothing_and_freeze_the_experts(device, random, dtype):
    layer, state = random_layer(random, SIZES, dtype=dtype, **EVERYTHING)
    before = trainable(layer)
    assert layer.add_lora() is None
    assert trainable(layer) == before - {*OWN} | {*ADAPTER_KEYS}
    in_a, in_b, out_a, out_b = (state_of(layer)[name] for name in ADAPTER_KEYS)
    assert (in_a.shape, in_b.shape) == ((EXPERTS, HIDDEN, 16), (EXPERTS, 16, 2 * INNER))
    assert (out_a.shape, out_b.shape) == ((EXPERTS, INNER, 16), (EXPERTS, 16, HIDDEN))
    assert {each.dtype.name for each in (in_a, in_b, out_a, out_b)} == {dtype}
    assert not in_b.any() and not out_b.any()
    for a in (in_a, out_a):
        assert a.astype(np.float64).std() == pytest.approx((3 * a.shape[1]) ** -0.5, rel=0.05)
        assert not np.array_equal(a[0], a[1])
    assert "lora_rank=16, lora_scale=2.0" in repr(layer)
    x = normal(random, dtype, 19, HIDDEN)
    assert_rows_close(call(layer, x), expected_output(state, x, TOP_K, EVERYTHING))


def test_paddles_seed_decides_the_adapters():
    def first_adapter(seed):
        experts = Experts(16, 8, 4)
        paddle.seed(seed)
        experts.add_lora(2)
        return experts.lora_in_a.tolist()

    assert first_adapter(1) == first_adapter(1) != first_adapter(2)


@each_dtype
def test_merging_rounds_once_in_place(device, random, dtype):
    layer, x = adapted(random, dtype), normal(random, dtype, 19, HIDDEN)
    expected, address = merged_state(state_of(layer)), layer.experts.w_in.data_ptr()
    y = expected_output(expected, x, TOP_K, EVERYTHING)
    assert_rows_close(call(layer, x), y)
    assert layer.merge_lora() is None
    assert layer.experts.w_in.data_ptr() == address
    assert trainable(layer) >= {*OWN} and "lora" not in repr(layer)
    state = state_of(layer)
    assert state.keys() == expected.keys()
    for name in OWN[:2]:
        half_step = {"float32": 2**-24, "float16": 2**-11, "bfloat16": 2**-8}[dtype]
        np.testing.assert_allclose(state[name].astype(np.float64), expected[name], half_step, 1e-7)
    assert_rows_close(call(layer, x), y)
    layer.add_lora(4)  # A merged layer can have new adapters.
    assert_rows_close(call(layer, x), y)


def test_merging_leaves_frozen_what_the_user_froze(random):
    layer = MoELayer(*SIZES, bias=True)
    layer.experts.w_out.trainable = False
    before = trainable(layer)
    trained(layer, random).merge_lora()
    assert trainable(layer) == before


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_merging_dequantises_and_keeps_the_function(device, random, format):
    layer, x = adapted(random, format=format), normal(random, "float32", 19, HIDDEN)
    assert trainable(layer) == {*ADAPTER_KEYS}
    ids, weights = np.tile(np.arange(TOP_K), (19, 1)), np.ones((19, TOP_K), np.float32)
    before = call(layer.experts, x, ids, weights)
    shared = to_numpy(layer.shared_expert.w_in.dequantize())
    layer.merge_lora()
    assert_rows_close(call(layer.experts, x, ids, weights), before)
    assert_same_bits(to_numpy(layer.shared_expert.w_in), shared)
    assert not trainable(layer)
    assert layer.state_dict().keys() == MoELayer(*SIZES, **EVERYTHING).state_dict().keys()
    assert layer.quantize(format).experts.w_in.format == format


def test_a_quantised_copy_has_its_own_unmerged_adapters(device, random):
    base, _ = random_layer(random, SIZES, **EVERYTHING)
    expected, x = base.quantize("int8"), normal(random, "float32", 19, HIDDEN)
    small = trained(base, random).quantize("int8")
    expected.set_lora_state_dict(base.lora_state_dict())
    base.merge_lora()
    assert trainable(small) == {*ADAPTER_KEYS}
    assert_same_bits(call(small, x), call(expected, x))


def test_a_moved_quantised_layer_remembers_its_dtype():
    small = MoELayer(16, 8, 4, 2).quantize("int8")
    small.to(dtype="bfloat16")
    for _ in range(2):
        small.to("cpu")
    small.add_lora()
    assert small.experts.lora_in_a.dtype == paddle.bfloat16


def test_an_optimiser_fits_the_adapters_of_a_quantised_layer(random):
    paddle.seed(0)
    layer = MoELayer(16, 8, 4, 2).quantize("int4")
    x = to_tensor(normal(random, "float32", 32, 16))
    target = trained(copy.deepcopy(layer), random, 2)(x).detach()
    layer.add_lora(4)
    optimizer, losses = paddle.optimizer.Adam(3e-3, parameters=layer.parameters()), []
    for _ in range(60):
        loss = (layer(x) - target).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 5


@each_route
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_amp_casts_the_adapters(random, composed, level):
    layer = adapted(random, composed=composed)
    half = copy.deepcopy(layer)
    decorate(half, "bfloat16")
    x, dy = normal(random, "bfloat16", 2, 19, HIDDEN)
    # The CPU cannot add two half-precision gradients of x, so x gets none.
    half(to_tensor(x)).backward(to_tensor(dy))
    if level == "O2":
        decorate(layer, "bfloat16")
    with auto_cast(level, "bfloat16"):
        y = layer(to_tensor(x.astype(np.float32)))
    y.backward(to_tensor(dy))
    assert_same_bits(to_numpy(y), call(half, x))
    for name in ADAPTER_KEYS:
        actual, expected = (to_numpy(each.state_dict()[name].grad) for each in (layer, half))
        assert actual.dtype == FLOATS["float32" if level == "O1" else "bfloat16"]
        assert_same_bits(actual, expected.astype(actual.dtype))


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("method", ["option", "reentrant", "not reentrant"])
def test_recomputation_gives_the_same_step(random, format, method):
    layer, (x, dy) = adapted(random, format=format), normal(random, "float32", 2, 19, HIDDEN)
    layer.train()
    expected = step(layer, layer, x, dy)

    def recomputed(x):
        return recompute(layer, x, use_reentrant=method == "reentrant", preserve_rng_state=False)

    layer.recompute = method == "option"
    assert_same_state(step(layer if layer.recompute else recomputed, layer, x, dy), expected)


@each_tracer
@each_route
@pytest.mark.parametrize("format", [None, "int4"])
def test_a_traced_step_equals_an_eager_one(random, to_static, composed, format):
    layer = adapted(random, composed=composed, format=format)
    layer.train()  # Paddle traces no backward pass in eval mode.
    x, dy = normal(random, "float32", 2, 19, HIDDEN)
    expected, actual = step(layer, layer, x, dy), step(to_static(layer), layer, x, dy)
    assert actual.keys() == expected.keys()
    for name, each in expected.items():
        assert_rows_close(actual[name], each)


@pytest.mark.parametrize(("merged", "format"), [(True, None), (False, None), (False, "int4")])
def test_export(random, tmp_path, merged, format):
    layer, x = adapted(random, format=format), normal(random, "float32", 7, HIDDEN)
    if merged:
        layer.merge_lora()
    layer.eval()
    expected = call(layer, x)
    model = paddle.nn.Sequential(layer)
    paddle.jit.save(model, str(tmp_path / "model"), input_spec=[InputSpec([None, HIDDEN])])
    loaded = paddle.jit.load(str(tmp_path / "model"))
    with paddle.no_grad():
        assert_same_bits(call(loaded, x), expected)


@pytest.mark.parametrize("training", [False, True])
def test_a_traced_model_trains_through_a_quantised_layer(random, training):
    """The layer is in eval mode unless its model is put into training mode."""
    small = random_layer(random, SIZES, **EVERYTHING)[0].quantize("int4")
    model = paddle.nn.Sequential(paddle.nn.Linear(HIDDEN, HIDDEN), small)
    if training:
        model.train()
    x, dy = normal(random, "float32", 2, 19, HIDDEN)
    expected = step(model, model, x, dy)
    actual = step(paddle.jit.to_static(model, full_graph=True), model, x, dy)
    assert_rows_close(actual["0.weight"], expected["0.weight"])


def test_expert_choice_uses_its_experts_adapters(random):
    layer, x = ExpertChoiceLayer(16, 8, 4), normal(random, "float32", 2, 9, 16)
    layer.add_lora = layer.experts.add_lora
    before = call(layer, x)
    after = call(trained(layer, random), x)
    layer.experts.merge_lora()
    assert np.abs(after - before).max() > 0.01
    assert_rows_close(after, call(layer, x))


def sharded_step(group, format):
    """The sharded layer beside a whole one, which takes all ranks' tokens."""
    random = np.random.default_rng(0)
    whole, state = random_layer(random, (24, 16, 5, 2), bias=True)
    layer = MoELayer(24, 16, 5, 2, bias=True, expert_group=group)
    layer.set_state_dict(state)
    if format:
        whole, layer = whole.quantize(format), layer.quantize(format)
    held = list(layer.experts.local_experts)
    for each in (whole, layer):
        paddle.seed(0)
        each.add_lora(4)
    assert layer.experts.lora_in_a.tolist() == whole.experts.lora_in_a.numpy()[held].tolist()
    assert all(each.no_sync and each.expert for each in layer.experts.parameters())

    state = whole.lora_state_dict()
    whole.set_lora_state_dict(
        {k: normal(random, "float32", *v.shape) / 4 for k, v in state.items()}
    )
    layer.set_lora_state_dict(whole.lora_state_dict())
    x, dy = normal(random, "float32", 2, group.nranks, 9, 24)
    expected, actual = step(whole, whole, x, dy), step(layer, layer, x[group.rank], dy[group.rank])
    for name in ("y", "x"):
        assert_rows_close(actual[name], expected[name][group.rank])
    for name in ADAPTER_KEYS:
        assert_rows_close(actual[name], expected[name][held])

    own = layer.lora_state_dict()
    assert own["experts.local_experts"].tolist() == held
    layer.set_lora_state_dict(own)
    with pytest.raises(ValueError, match="but this rank holds"):
        layer.set_lora_state_dict(own | {"experts.local_experts": np.array(held) + 1})
    if hasattr(paddle.distributed, "ShardedWeight"):
        entry = layer.sharded_state_dict()["experts.lora_in_b"]
        assert (entry.global_shape[0], entry.global_offset[0]) == (5, held[0])

    for each in (whole, layer):
        each.merge_lora()
    assert_same_bits(to_numpy(layer.experts.w_out), to_numpy(whole.experts.w_out)[held])
    assert layer.experts.w_out.no_sync


@pytest.mark.parametrize("format", [None, "int8"])
def test_sharded_experts(on_ranks, format):
    on_ranks(2, sharded_step, format=format)


def test_bad_requests_are_named(random):
    plain, layer, foreign = MoELayer(8, 8, 4, 2), MoELayer(8, 8, 4, 2), MoELayer(8, 8, 4, 2)
    layer.add_lora()
    foreign.experts = paddle.nn.Identity()
    with paddle.LazyGuard():
        lazy = MoELayer(8, 8, 4, 2)
    lazy.add_lora()
    for action, error, message in [
        (lambda: plain.add_lora(0), ValueError, "rank must be from 1"),
        (lambda: plain.add_lora(2.0), TypeError, "rank must be an int"),
        (lambda: plain.add_lora(2, 0), ValueError, "alpha must be positive"),
        (plain.merge_lora, ValueError, "no adapters to merge"),
        (plain.lora_state_dict, ValueError, "no adapters to save"),
        (layer.add_lora, ValueError, "already have adapters"),
        (foreign.add_lora, TypeError, "experts must be an Experts .* Identity"),
        (lazy.merge_lora, ValueError, "w_in holds no data"),
    ]:
        with pytest.raises(error, match=message):
            action()
    assert trainable(plain) == {"router.weight", *OWN[:2]}


def test_bad_adapters_of_the_op_are_named(random):
    experts = Experts(128, 8, 4)
    experts.add_lora(2)
    lora = ops.LoRA(*experts.parameters()[2:], 2.0)
    x = to_tensor(normal(random, "float32", 3, 128))
    routing = to_tensor(np.zeros((3, 1), np.int32)), to_tensor(np.ones((3, 1), np.float32))
    for given, error, message in [
        (tuple(lora), TypeError, "lora must be an ops.LoRA or None, got tuple"),
        (lora._replace(in_b=None), ValueError, "lora_in_a and lora_in_b must both be given"),
        (ops.LoRA(None, None, None, None, 1.0), ValueError, "at least one matrix"),
        (lora._replace(out_a=np.ones((4, 8, 2))), TypeError, "lora_out_a must be a paddle.Tensor"),
        (lora._replace(scale=None), TypeError, "lora_scale must be a number"),
        (lora._replace(scale=np.inf), ValueError, "lora_scale must be finite"),
        (lora._replace(in_b=lora.out_b), ValueError, "lora_in_b must have shape"),
    ]:
        with pytest.raises(error, match=message):
            ops.fused_experts(x, *routing, experts.w_in, experts.w_out, lora=given)
    small = experts.quantize("fp8")
    with pytest.raises(TypeError, match="lora needs x unquantised"):
        ops.fused_experts(ops.quantize_rows(x), *routing, small.w_in, small.w_out, lora=lora)
