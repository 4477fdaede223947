"""`fuse_main_grad` under Fleet's own `MixPrecisionLayer` and `MixPrecisionOptimizer`."""

import copy
import gc
import weakref
from collections import Counter

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)
from paddle.static import InputSpec
from support import (
    assert_rows_close,
    assert_same_bits,
    assert_same_state,
    call,
    each_route,
    normal,
    random_layer,
    randomize,
)
from support.layers import auto_cast

from paddle_moe import MoELayer, SharedExpert, ops, reference_gradients
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor
from paddle_moe._paddle import IS_PADDLE_2

SIZES = HIDDEN, _, _, TOP_K = 72, 40, 6, 2
SHARED = {"shared_intermediate_size": 24, "shared_gate": True}
TOKENS = 19


def wrapped(random, dtype="bfloat16", composed=False, **options):
    """A fusing layer whose parameters have a `main_grad`, and its state."""
    options = SHARED | {"fuse_main_grad": True} | options
    layer, state = random_layer(random, SIZES, composed, dtype=dtype, **options)
    MixPrecisionLayer(layer, "bfloat16")
    return layer, state


def batches(random, count, dtype="bfloat16"):
    return normal(random, dtype, count, 2, TOKENS, HIDDEN)


def run(function, micro_batches, x_wants_gradient=False):
    for x, dy in micro_batches:
        leaf = to_tensor(x)
        leaf.stop_gradient = not x_wants_gradient
        function(leaf).backward(to_tensor(dy))


def trained(layer):
    return {name: each for name, each in layer.named_parameters() if not each.stop_gradient}


def main_grads(layer):
    assert all(each.grad is None for each in layer.parameters())
    return {name: to_numpy(each.main_grad) for name, each in trained(layer).items()}


def forget(layer):
    for parameter in layer.parameters():
        parameter.main_grad = None


def is_rounded(gradient):
    return np.array_equal(gradient.astype(FLOATS["bfloat16"]).astype(np.float32), gradient)


@each_route
def test_micro_batches_add_up_unrounded(device, random, composed):
    (layer, state), micro_batches = wrapped(random, composed=composed), batches(random, 3)
    assert all(each.main_grad is None for each in layer.parameters())
    parts = []
    for each in micro_batches:
        run(layer, [each])
        parts.append(main_grads(layer))
        forget(layer)
    run(layer, micro_batches)
    expected = [reference_gradients.moe_layer(dy, x, state, TOP_K) for x, dy in micro_batches]
    for name, total in main_grads(layer).items():
        assert not is_rounded(parts[0][name])
        assert_rows_close(total, sum(each[name] for each in parts), "float32")
        exact = sum(each[name] for each in expected)
        assert np.linalg.norm(total - exact) < 1e-2 * np.linalg.norm(exact)


@pytest.mark.parametrize("set_to_zero", [True, False])
@pytest.mark.parametrize("between_passes", [False, True])
def test_clear_grad_starts_a_new_sum(random, set_to_zero, between_passes):
    (layer, _), (first, second) = wrapped(random), batches(random, 2)
    optimizer = MixPrecisionOptimizer(paddle.optimizer.SGD(parameters=layer.parameters()))
    run(layer, [second])
    expected = main_grads(layer)
    run(layer, [first])
    y = layer(to_tensor(second[0])) if between_passes else None
    optimizer.clear_grad(set_to_zero)
    (layer(to_tensor(second[0])) if y is None else y).backward(to_tensor(second[1]))
    for name, actual in main_grads(layer).items():
        np.testing.assert_array_equal(actual, expected[name])


@pytest.mark.parametrize("lora", [False, True])
def test_steps_follow_those_without_it(random, lora):
    """In float32, where Fleet's own way rounds nothing either. The biases take that way in both."""
    fused, _ = random_layer(random, SIZES, bias=True, router_bias=True, **SHARED)
    if lora:
        fused.add_lora(4)
    plain, micro_batches = copy.deepcopy(fused), batches(random, 6, "float32")
    fused.fuse_main_grad = True
    for layer in (fused, plain):
        model = MixPrecisionLayer(layer, "bfloat16")
        optimizer = MixPrecisionOptimizer(paddle.optimizer.SGD(2e-3, layer.parameters()))
        for pair in micro_batches.reshape(3, 2, *micro_batches.shape[1:]):
            run(model, pair)
            optimizer.step()
            optimizer.clear_grad()
    assert (fused.experts.w_in.main_grad is None) == lora
    for name, parameter in trained(fused).items():
        assert_rows_close(to_numpy(parameter), to_numpy(trained(plain)[name]))


def recomputed(layer, reentrant):
    return lambda x: recompute(layer, x, use_reentrant=reentrant, preserve_rng_state=False)


CALLS = {
    "once": lambda layer: layer,
    "twice": lambda layer: lambda x: layer(layer(x)),
    "reentrant": lambda layer: recomputed(layer, True),
    "not reentrant": lambda layer: recomputed(layer, False),
}


@each_route
@pytest.mark.parametrize("how", CALLS)
def test_hooks_fire_once_when_the_sum_is_whole(random, composed, how):
    (layer, _), micro_batches = wrapped(random, "float32", composed), batches(random, 2, "float32")
    run(CALLS["twice" if how == "twice" else "once"](layer), micro_batches, True)
    expected, seen, calls, given = main_grads(layer), {}, Counter(), []
    forget(layer)
    for name, parameter in layer.named_parameters():

        def hook(name=name, parameter=parameter):
            calls[name] += 1
            seen[name] = to_numpy(parameter.main_grad)

        parameter._register_backward_hook(hook)
    layer.experts.w_in.register_hook(lambda g: given.append(g is not None and g._is_initialized()))
    run(CALLS[how](layer), micro_batches, True)
    assert calls == dict.fromkeys(expected, 2)
    assert given == [False, False]
    assert_same_state(seen, expected)


def test_the_router_loss_alone_reaches_main_grad(random):
    (layer, _), x = wrapped(random, "float32"), normal(random, "float32", TOKENS, HIDDEN)
    found = []
    for layer.fuse_main_grad in (True, False):
        forget(layer)
        _, logits, ids = layer(to_tensor(x), return_routing=True)
        assert ids.stop_gradient
        layer.router.loss(logits, ids, balance=1.0, z=0.1).backward()
        found.append(main_grads(layer))
    assert found[0]["router.weight"].any() and not found[0]["experts.w_in"].any()
    assert_rows_close(found[0]["router.weight"], found[1]["router.weight"])


@each_route
def test_amps_copies_write_to_their_weights_main_grad(random, composed):
    (half, state), micro_batches = wrapped(random, composed=composed), batches(random, 2)
    layer, _ = wrapped(random, "float32", composed)
    layer.set_state_dict({name: each.astype(np.float32) for name, each in state.items()})

    def under_amp(x):
        with auto_cast("O1", "bfloat16"):
            return layer(x)

    run(half, micro_batches)
    run(under_amp, micro_batches)
    assert_same_state(main_grads(layer), main_grads(half))


@each_route
def test_without_a_main_grad_nothing_changes(device, random, composed):
    layer, _ = random_layer(random, SIZES, composed, dtype="bfloat16", **SHARED)
    micro_batches, found = batches(random, 1), []
    for layer.fuse_main_grad in (False, True):
        for parameter in layer.parameters():
            parameter.clear_gradient(False)
        run(layer, micro_batches)
        found.append({name: to_numpy(each.grad) for name, each in trained(layer).items()})
    assert_same_state(*found)
    assert not any(hasattr(each, "main_grad") for each in layer.parameters())


@pytest.mark.parametrize("sublayer", ["router", "experts", "shared_expert"])
def test_a_sublayer_may_fuse_alone(random, sublayer):
    layer, _ = wrapped(random, fuse_main_grad=False)
    getattr(layer, sublayer).fuse_main_grad = True
    run(layer, batches(random, 1))
    for name, gradient in main_grads(layer).items():
        assert is_rounded(gradient) != name.startswith(sublayer)


def test_a_fused_buffer_is_written_where_it_is(device, random):
    """Sharding gives each parameter a view of one buffer, which it then reduces."""
    (layer, _), micro_batches = wrapped(random), batches(random, 2)
    run(layer, micro_batches)
    expected, w_in = main_grads(layer)["experts.w_in"], layer.experts.w_in
    buffer = to_tensor(np.zeros(expected.size + 128, np.float32))
    w_in.main_grad = buffer._slice(64, 64 + expected.size)
    w_in.main_grad.get_tensor()._set_dims(w_in.shape)
    run(layer, micro_batches)
    np.testing.assert_array_equal(to_numpy(buffer), np.pad(expected.ravel(), 64))


def test_an_empty_batch_adds_nothing(random):
    layer, _ = wrapped(random, "float32")
    run(layer, batches(random, 1, "float32"))
    expected = main_grads(layer)
    run(layer, np.zeros((1, 2, 0, HIDDEN), np.float32))
    for name, actual in main_grads(layer).items():
        np.testing.assert_array_equal(actual, expected[name])


@pytest.mark.parametrize("retain_graph", [False, True])
@pytest.mark.parametrize("second", ["y", "logits"])
def test_a_second_backward_pass_is_refused(random, retain_graph, second):
    (layer, _), ((x, dy),) = wrapped(random, "float32"), batches(random, 1, "float32")
    y, logits, _ = layer(to_tensor(x), return_routing=True)
    y.backward(to_tensor(dy), retain_graph=retain_graph)
    with pytest.raises((RuntimeError, OSError), match="add the losses and call backward once"):
        {"y": y, "logits": logits}[second].sum().backward()


def test_a_graph_that_is_dropped_is_freed(random):
    layer, _ = wrapped(random)
    x = to_tensor(batches(random, 1)[0, 0])
    alive = weakref.ref(x)
    outputs = layer(x, return_routing=True)
    del x, outputs
    gc.collect()
    assert alive() is None


def test_the_ops_take_it(device, random):
    x, dy = (to_tensor(normal(random, "bfloat16", TOKENS, 16)) for _ in range(2))
    expert = SharedExpert(16, 16, "bfloat16", activation=None)
    randomize(expert, random)
    w_in, w_out = MixPrecisionLayer(expert, "bfloat16").parameters()
    ops.shared_expert(x, w_in, w_out, activation=None, fuse_main_grad=True).backward(dy)
    assert w_out.grad is None and not is_rounded(to_numpy(w_out.main_grad))
    w_in.main_grad = None
    ops.router_gemm(x, w_in, fuse_main_grad=True).backward(dy)
    expected = to_numpy(dy).astype(np.float64).T @ to_numpy(x).astype(np.float64)
    assert_rows_close(to_numpy(w_in.main_grad), expected)


def sharded_main_grads(group):
    random = np.random.default_rng(0)
    (whole, state), micro_batches = wrapped(random, "float32"), batches(random, 4, "float32")
    layer = MoELayer(*SIZES, **SHARED, expert_group=group, fuse_main_grad=True)
    layer.set_state_dict(state)
    given = []
    layer.experts.w_in.register_hook(lambda g: given.append(g is not None and g._is_initialized()))
    run(MixPrecisionLayer(layer, "bfloat16"), micro_batches[group.rank :: 2], True)
    run(whole, micro_batches)
    assert given == [False, False]
    for name in ("experts.w_in", "experts.w_out"):
        expected = main_grads(whole)[name][list(layer.experts.local_experts)]
        assert_rows_close(main_grads(layer)[name], expected)


def test_sharded_experts(on_ranks):
    on_ranks(2, sharded_main_grads)


@each_route
@pytest.mark.skipif(IS_PADDLE_2, reason="Paddle 2.6's SOT does not trace the layers")
def test_sot_leaves_the_op_out_of_its_graph(random, composed):
    (layer, _), micro_batches = wrapped(random, composed=composed), batches(random, 2)
    run(layer, micro_batches)
    expected = main_grads(layer)
    forget(layer)
    run(paddle.jit.to_static(layer, full_graph=False), micro_batches)
    assert_same_state(main_grads(layer), expected)


@each_route
def test_a_full_graph_refuses_only_to_train_with_a_main_grad(random, tmp_path, composed):
    layer, _ = random_layer(random, SIZES, composed, fuse_main_grad=True)
    micro_batches = batches(random, 1, "float32")
    run(paddle.jit.to_static(copy.deepcopy(layer), full_graph=True), micro_batches)
    other = copy.deepcopy(layer)
    MixPrecisionLayer(other, "bfloat16")
    with pytest.raises(NotImplementedError, match="static graph cannot add to a main_grad"):
        run(paddle.jit.to_static(other, full_graph=True), micro_batches)
    MixPrecisionLayer(layer, "bfloat16")
    layer.eval()
    model, x = paddle.nn.Sequential(layer), micro_batches[0, 0]
    paddle.jit.save(model, str(tmp_path / "model"), input_spec=[InputSpec([None, HIDDEN])])
    assert_same_bits(call(paddle.jit.load(str(tmp_path / "model")), x), call(layer, x))


# Paddle decides the type of an error that leaves a PyLayer's backward.
@pytest.mark.parametrize(
    ("main_grad", "message"),
    [
        (lambda w: to_tensor(np.zeros(w.shape, np.float16)), "main_grad of w_in in float32"),
        (lambda w: paddle.zeros([5]), r"of shape \[6, 72, 80\], got .* \[5\]"),
        (lambda w: np.zeros(w.shape, np.float32), "main_grad of w_in must be a paddle.Tensor"),
        (lambda w: paddle.zeros([6, 80, 72]).transpose([0, 2, 1]), "w_in to be contiguous"),
    ],
    ids=["dtype", "shape", "array", "strided"],
)
def test_a_main_grad_that_cannot_be_added_to_is_refused(random, main_grad, message):
    layer, _ = wrapped(random)
    layer.experts.w_in.main_grad = main_grad(layer.experts.w_in)
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        run(layer, batches(random, 1))
    assert layer.experts.w_out.main_grad is None


def test_a_backward_pass_that_would_be_wrong_is_refused(random):
    (layer, _), ((x, dy),) = wrapped(random, "float32"), batches(random, 1, "float32")
    leaf, dy = to_tensor(x), to_tensor(dy)
    leaf.stop_gradient = False
    with pytest.raises((ValueError, OSError), match="paddle.grad and create_graph need fuse"):
        paddle.grad(layer(leaf), leaf, dy)
    assert layer.experts.w_in.main_grad is None
    changed = 2 * leaf
    y = layer(changed)
    changed.scale_(2.0)
    with pytest.raises((RuntimeError, OSError), match="x was changed in place"):
        y.backward(dy)
